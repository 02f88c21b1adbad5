"""On a GPU: sums beside PyKeOps, which needs PyTorch there, and whole jobs beside two CPU cores."""

import argparse
import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxkint as jk
from benchmarks.harness import show, show_machine, timed, warm
from benchmarks.sums import BANDWIDTH, equation_4, keops_sum


def beside_keops(n, d, columns):
    """Both start and end with arrays on the device."""
    import torch

    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(n, d)).astype("f"), rng.random((n, columns)).astype("f")
    mine, theirs = jax.device_put(arrays), [torch.tensor(a, device="cuda") for a in arrays]

    def ours(x, weights):
        return jk.kernel_sum(x, BANDWIDTH, weights=weights, backend="exact")

    def rival():
        return keops_sum(*theirs, BANDWIDTH, "torch"), torch.cuda.synchronize()

    calls = {"eager": ours, "jit": jax.jit(ours)}
    jobs = {name: functools.partial(call, *mine) for name, call in calls.items()}
    speeds = {name: n * n / warm(job) / 1e9 for name, job in (jobs | {"PyKeOps": rival}).items()}
    difference = abs(np.asarray(jobs["jit"]()) / rival()[0].cpu().numpy() - 1).max()
    ratio = speeds["jit"] / speeds["PyKeOps"]
    return {"d": d, "columns": columns, **speeds, "ratio": ratio, "difference": difference}


def jobs(shrink):
    rng, problem = np.random.default_rng(0), jk.catalogue(2)["gaussian"]
    points = rng.normal(size=(131_072 // shrink, 4)).astype(np.float32)
    values = np.exp(-2 * (points**2).sum(1))
    draws = np.log(rng.gamma(3, size=(4000 // shrink, 32 // shrink)))
    sweep = {"sizes": [8000 // shrink], "bandwidths": np.geomspace(0.3, 1, 32)}

    def log_density(p):
        return jnp.sum(3 * p - jnp.exp(p))

    return {
        "equation (4)": lambda: jk.integrate(values, points, method=jk.LeaveOneOut()).value,
        "default integral": lambda: jk.integrate(values[:20_000], points[:20_000]).value,
        "study": lambda: jk.study(jax.random.key(0), problem, **sweep).error.median().item(),
        "evidence": lambda: jk.from_draws(draws, log_density).log_evidence().value,
    }


def million_points(shrink):
    """Once padded, they are just enough for the grid."""
    x = jax.random.normal(jax.random.key(0), (1_000_000 // shrink, 3))
    estimate = jax.jit(equation_4)
    seconds, value = warm(estimate, x, 0.3, repeats=3), estimate(x, 0.3)
    print(f"\nEquation (4) at {len(x):,} points in d = 3: {value:.4f}, in {seconds:.3g} s")
    exact = jax.jit(lambda x: jk.kernel_sum(x, 0.3, backend="exact"))
    print(f"Their exact sum: {warm(exact, x, repeats=3):.3g} s")


def measure(shrink):
    """For each job: its answer, and the seconds of a first and a second call."""
    runs = {name: (timed(job), timed(job)) for name, job in jobs(shrink).items()}
    return {name: (float(first[0]), first[1], again[1]) for name, (first, again) in runs.items()}


def on_two_cores(shrink):
    code = (
        "import os, json; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2]); "
        f"from benchmarks.accelerator import measure; print(json.dumps(measure({shrink})))"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes")
    shrink = 16 if parser.parse_args().quick else 1
    # JAX would otherwise take most of the memory, and leave PyTorch none.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    show_machine()
    rows = [beside_keops(262_144 // shrink, d, columns) for d in (3, 8) for columns in (1, 16)]
    show("Billions of pairs a second", rows)
    million_points(shrink)
    here, cpu = measure(shrink), on_two_cores(shrink)
    rows = [
        {"job": name, "first": first, "again": again, "two cores, again": cpu[name][2]}
        | {"ratio": cpu[name][2] / again, "relative difference": abs(value / cpu[name][0] - 1)}
        for name, (value, first, again) in here.items()
    ]
    show("Seconds", rows)
