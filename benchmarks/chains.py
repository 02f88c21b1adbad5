"""Replicate runs of real samplers on the benchmark posteriors, kept on disk as they are slow."""

import pickle
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from benchmarks.posteriors import CASES

CHAINS, DRAWS = 4, 1000
STORE = Path(__file__).parent / "output"


class Runs(NamedTuple):
    #: Shape (runs, chains, draws, d).
    draws: np.ndarray
    divergences: np.ndarray
    #: For one run, compilation included.
    seconds: float


def stored(name, compute):
    path = STORE / f"{name}.pickle"
    if not path.exists():
        STORE.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def nuts(name, dtype, runs):
    """`runs` independent runs of four chains each, from random starts."""

    def compute():
        case = CASES[name]()
        sampler = NUTS(potential_fn=lambda x: -case.log_density(x), target_accept_prob=0.9)
        mcmc = MCMC(sampler, num_warmup=500, num_samples=DRAWS, progress_bar=False)

        def chain(key):
            start, moves = jax.random.split(key)
            mcmc.run(moves, init_params=jax.random.uniform(start, (case.d,), minval=-1))
            return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"].sum()

        with jax.enable_x64(dtype == "float64"):
            one_run = jax.jit(lambda keys: jax.lax.map(chain, keys))
            keys, start = jax.random.split(jax.random.key(0), (runs, CHAINS)), time.perf_counter()
            found = [jax.device_get(one_run(keys[0]))]
            seconds = time.perf_counter() - start
            found += [jax.device_get(one_run(key)) for key in keys[1:]]
        draws, divergences = map(np.array, zip(*found, strict=True))
        return Runs(draws, divergences.sum(1), seconds)

    return stored(f"{name} {dtype} {runs}", compute)
