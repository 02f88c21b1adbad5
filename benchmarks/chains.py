"""Replicate runs of real samplers on the benchmark posteriors, kept on disk as they are slow."""

import pickle
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from benchmarks.posteriors import CASES

CHAINS, DRAWS = 4, 1000
STORE = Path(__file__).parent / "output"


def stored(name, compute):
    path = STORE / f"{name}.pickle"
    if not path.exists():
        STORE.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def nuts(name, dtype, runs):
    """`runs` independent runs of four chains each, from random starts: (runs, chains, draws, d)."""

    def compute():
        case = CASES[name]()
        sampler = NUTS(potential_fn=lambda x: -case.log_density(x), target_accept_prob=0.9)
        mcmc = MCMC(sampler, num_warmup=500, num_samples=DRAWS, progress_bar=False)

        def chain(key):
            start, moves = jax.random.split(key)
            mcmc.run(moves, init_params=jax.random.uniform(start, (case.d,), minval=-1))
            return mcmc.get_samples()

        with jax.enable_x64(dtype == "float64"):
            one_run = jax.jit(lambda keys: jax.lax.map(chain, keys))
            keys = jax.random.split(jax.random.key(0), (runs, CHAINS))
            return np.array([one_run(key) for key in keys])

    return stored(f"{name} {dtype} {runs}", compute)
