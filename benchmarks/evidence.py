"""The log evidence beside published packages, on the same draws.

harmonic and bayesfast were made for an older Python and Cython, so give them their own environment:

    python -m pip install . morphz "cython<3.2" setuptools setuptools-scm extension-helpers
    python -m pip install numdifftools multiprocess flax distrax colorlog getdist scikit-learn
    python -m pip install --no-deps --no-build-isolation --ignore-requires-python harmonic bayesfast
"""

import argparse
import contextlib
import io
import time
from functools import partial

import jax
import numpy as np
import pandas as pd

import jaxkint as jk
from benchmarks import posterior_rivals
from benchmarks.chains import nuts, stored
from benchmarks.harness import rmse, show, show_machine
from benchmarks.posterior import EVALUATIONS, warp
from benchmarks.posteriors import CASES
from benchmarks.shapes import SHAPES

#: None of the models was tuned on. The shapes are from the rivals' own papers.
MODELS = ("two_modes", "spline", "poisson_regression", "crossed_effects", "state_space")
HARD_SHAPES = ("rosenbrock2", "eggbox2", "funnel16", "shells30", "banana32", "cauchy48")
TEMPERATURES = (0.7, 0.8, 0.9, 0.97)


def morphz(x, values, at_point):
    """Its default pairs of coordinates, with the bridge solved more closely than by default."""
    import morphZ

    options = {"n_resamples": EVALUATIONS, "tol": 1e-6, "show_progress": False}
    return morphZ.evidence(x, at_point, values, **options)[0][0]


def gaussianized_bridge(x, values, at_point):
    """Jia and Seljak's own code, which dates from before NumPy dropped these names."""
    vars(np).update(int=int, float=float, product=np.prod, asscalar=lambda array: array.item())
    import bayesfast

    bayesfast.utils.parallel.set_backend(1)
    estimator = bayesfast.evidence.GBS(n_q=EVALUATIONS)
    # Its worker processes cannot call JAX.
    estimator._map = lambda function, points: np.apply_along_axis(function, -1, points)
    return estimator(x, at_point, values)[0]


def learned_harmonic_mean(x, values):
    """harmonic's spline flow as in its examples, at each temperature."""
    import harmonic

    chains = harmonic.Chains(x.shape[1])
    chains.add_chains_2d(x, values, 40)
    fitted, held_out = harmonic.utils.split_data(chains, training_proportion=0.5)
    flow = harmonic.model.RQSplineModel(
        x.shape[1], n_layers=3, hidden_size=[32, 32], standardize=True
    )
    flow.fit(fitted.samples, epochs=30)
    for flow.temperature in TEMPERATURES:
        evidence = harmonic.Evidence(held_out.nchains, flow)
        evidence.add_chains(held_out)
        yield -float(evidence.ln_evidence_inv)


def with_seconds(function):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        return function(), time.perf_counter() - start


def rivals(label, x, log_density, seed):
    """Each one's estimates and seconds."""
    one, values = jax.jit(log_density), np.asarray(jax.vmap(log_density)(x), float)
    arguments = x.astype(float), values, lambda point: float(one(point.astype(x.dtype)))
    jobs = {
        "GBS": lambda: gaussianized_bridge(*arguments),
        "MorphZ": lambda: morphz(*arguments),
        "warp": lambda: warp(x, log_density, seed),
        "harmonic": lambda: list(learned_harmonic_mean(*arguments[:2])),
        "THAMES": lambda: posterior_rivals.thames(*arguments[:2]),
    }
    return {n: stored(f"{label} {n} {seed}", partial(with_seconds, job)) for n, job in jobs.items()}


def ours(x, log_density, bounds):
    values = np.asarray(jax.vmap(log_density)(x))
    return {
        name: with_seconds(
            lambda given=given: jk.from_draws(x, given, bounds=bounds).log_evidence().value
        )
        for name, given in (("jaxkint", log_density), ("jaxkint, stored", values))
    }


def measure(name, runs, only_rivals):
    if name in CASES:
        case, bounds = CASES[name](), None
        samples, truth = nuts(name, "float32", 12)[:runs], case.truth.log_evidence
    else:
        case = SHAPES[name]()
        samples = [case.sample(np.random.default_rng(seed), 4000) for seed in range(runs)]
        truth, bounds = case.log_z, case.bounds
    for seed, draws in enumerate(samples):
        x = draws.reshape(-1, draws.shape[-1]).astype(np.float32)
        found = rivals(name, x, case.log_density, seed)
        found |= {} if only_rivals else ours(x, case.log_density, bounds)
        for by, (value, seconds) in found.items():
            error = np.atleast_1d(value) - truth
            yield {"problem": name, "d": x.shape[1], "by": by, "error": error, "seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=[*CASES, *SHAPES])
    parser.add_argument("--only-rivals", action="store_true")
    options = parser.parse_args()
    show_machine()
    names = options.only or MODELS + HARD_SHAPES
    table = pd.DataFrame(
        row for name in names for row in measure(name, options.runs, options.only_rivals)
    )
    groups = table.groupby(["problem", "d", "by"], sort=False)
    # harmonic gets the temperature that is best in hindsight.
    errors = groups.error.agg(lambda runs: np.nanmin(rmse(np.stack(runs))))
    show("RMSE of the log evidence", errors.unstack(sort=False).reset_index())
    show("Median seconds", groups.seconds.median().unstack(sort=False).reset_index())
