"""Exact Gaussian sums beside a C loop and PyKeOps, and a sweep beside separate calls."""

import argparse
import ctypes
import functools
import importlib
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxkint as jk
from benchmarks.harness import in_turns, peak_gigabytes, show, show_machine, warm

BANDWIDTH = 0.5


def keops_sum(x, weights, bandwidth, arrays="numpy"):
    lazy = importlib.import_module(f"pykeops.{arrays}").LazyTensor
    z = x / (bandwidth * 2**0.5)
    sums = (-lazy(z[:, None]).sqdist(lazy(z[None]))).exp() @ weights
    return sums / (2 * np.pi * bandwidth**2) ** (x.shape[1] / 2)


def compare(n, d, columns, dtype):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(n, d)).astype(dtype), rng.random((n, columns)).astype(dtype)

    def ours():
        return jk.kernel_sum(x, BANDWIDTH, weights=weights, backend="exact")

    with jax.enable_x64(dtype == "float64"):
        seconds, found = warm(ours), np.asarray(ours())
    theirs = functools.partial(keops_sum, x, weights, BANDWIDTH)
    rival = warm(theirs, repeats=3)
    return {
        "n": n,
        "d": d,
        "columns": columns,
        "type": dtype,
        "jaxkint": n * n / seconds / 1e9,
        "PyKeOps": n * n / rival / 1e9,
        "ratio": rival / seconds,
        "largest relative difference": abs(found / theirs() - 1).max(),
    }


def equation_4(x, bandwidth):
    return jk.integrate(
        jnp.exp(-2 * (x**2).sum(1)), x, method=jk.LeaveOneOut(), bandwidth=bandwidth
    ).value


def gradient_sweep():
    x = jax.random.normal(jax.random.key(0), (20_000, 4))
    sweep = jax.jit(jax.vmap(jax.grad(equation_4, (0, 1)), (None, 0)))
    return jax.block_until_ready(sweep(x, jnp.linspace(0.3, 0.8, 8)))


def beside_keops():
    cases = [(14_321, 3, c, dtype) for dtype in ("float32", "float64") for c in (1, 16)]
    show("Billions of pairs a second", [compare(*case) for case in cases])


def beside_c():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("self_sum.c"), Path(folder) / "self_sum.so"
        flags = ["-O3", "-march=native", "-ffast-math", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, "-c", source, "-o", f"{library}.o"], check=True)
        # Linked without -ffast-math, which would change the whole process's rounding.
        subprocess.run(["cc", *flags[3:], f"{library}.o", "-o", library, "-lm"], check=True)
        loop = ctypes.CDLL(library).self_sum

    def c_sum(x, weights):
        columns = np.ascontiguousarray(x.T / np.float32(BANDWIDTH * 2**0.5))
        sums = np.empty_like(weights)
        loop(len(x), *(a.ctypes for a in (*columns, weights, sums)))
        return sums / (2 * np.pi * BANDWIDTH**2) ** 1.5

    def ours(x, weights):
        return jk.kernel_sum(x, BANDWIDTH, weights=weights, backend="exact")

    rng, rows = np.random.default_rng(0), []
    for n in (2000, 14_321, 50_000):
        arguments = rng.normal(size=(n, 3)).astype("f"), rng.random(n).astype("f")
        np.testing.assert_allclose(ours(*arguments), c_sum(*arguments), rtol=1e-4)
        jobs = {"C": c_sum, "jaxkint": ours, "under jit": jax.jit(ours)}
        seconds = in_turns({name: functools.partial(job, *arguments) for name, job in jobs.items()})
        speeds = {name: n * n / time / 1e9 for name, time in seconds.items()}
        rows.append({"n": n, **speeds, "ratio": speeds["jaxkint"] / speeds["C"]})
    show("Billions of pairs a second", rows)


def sweep():
    gigabytes = peak_gigabytes("benchmarks.sums", "gradient_sweep")
    x, bandwidths = jax.random.normal(jax.random.key(0), (3000, 6)), jnp.geomspace(0.4, 1.2, 32)

    def with_error_bar(x, h):
        return jk.integrate(jnp.exp(-2 * (x**2).sum(1)), x, method=jk.LeaveOneOut(), bandwidth=h)

    rows, widths = [], list(bandwidths)
    for name, function in {
        "equation (4)": equation_4,
        "with its error bar": with_error_bar,
        "loo_density": jk.loo_density,
    }.items():
        one, swept = jax.jit(function), jax.jit(jax.vmap(function, (None, 0)))
        seconds = in_turns(
            {
                "eager calls": lambda f=function: [f(x, h) for h in widths],
                "jit calls": lambda f=one: [f(x, h) for h in widths],
                "jit(vmap)": functools.partial(swept, x, bandwidths),
            }
        )
        ratio = seconds["jit calls"] / seconds["jit(vmap)"]
        rows.append({"function": name, **{k: 1e3 * t for k, t in seconds.items()}, "ratio": ratio})
    show("Milliseconds for 32 bandwidths", rows)
    print(f"\njit(vmap(grad)) of equation (4), 8 bandwidths, n = 20,000, d = 4: {gigabytes:.2f} GB")


if __name__ == "__main__":
    parts = {"c": beside_c, "keops": beside_keops, "sweep": sweep}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    show_machine()
    part()
