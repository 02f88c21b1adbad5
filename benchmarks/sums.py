"""Exact Gaussian sums beside PyKeOps, on whichever device JAX and PyKeOps find."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxkint as jk
from benchmarks.harness import peak_gigabytes, show, show_machine, warm

BANDWIDTH = 0.5


def keops_sum(x, weights, bandwidth):
    from pykeops.numpy import LazyTensor

    z = x / (bandwidth * 2**0.5)
    sums = (-LazyTensor(z[:, None]).sqdist(LazyTensor(z[None]))).exp() @ weights
    return sums / (2 * np.pi * bandwidth**2) ** (x.shape[1] / 2)


def compare(n, d, columns, dtype):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(n, d)).astype(dtype), rng.random((n, columns)).astype(dtype)

    def ours():
        return jk.kernel_sum(x, BANDWIDTH, weights=weights, backend="exact")

    with jax.enable_x64(dtype == "float64"):
        seconds, found = warm(ours), np.asarray(ours())
    rival = warm(keops_sum, x, weights, BANDWIDTH, repeats=3)
    return {
        "n": n,
        "d": d,
        "columns": columns,
        "type": dtype,
        "jaxkint": n * n / seconds / 1e9,
        "PyKeOps": n * n / rival / 1e9,
        "ratio": rival / seconds,
        "largest relative difference": abs(found / keops_sum(x, weights, BANDWIDTH) - 1).max(),
    }


def equation_4(x, bandwidth):
    return jk.integrate(
        jnp.exp(-2 * (x**2).sum(1)), x, method=jk.LeaveOneOut(), bandwidth=bandwidth
    ).value


def gradient_sweep():
    x = jax.random.normal(jax.random.key(0), (20_000, 4))
    sweep = jax.jit(jax.vmap(jax.grad(equation_4, (0, 1)), (None, 0)))
    return jax.block_until_ready(sweep(x, jnp.linspace(0.3, 0.8, 8)))


def on_cpu():
    gigabytes = peak_gigabytes("benchmarks.sums", "gradient_sweep")
    cases = [(14_321, 3, c, dtype) for dtype in ("float32", "float64") for c in (1, 16)]
    show("Billions of pairs a second", [compare(*case) for case in cases])
    print(f"\njit(vmap(grad)) of equation (4), 8 bandwidths, n = 20,000, d = 4: {gigabytes:.2f} GB")


def on_gpu():
    cases = [(131_072, d, columns, "float32") for d in (3, 8) for columns in (1, 16)]
    show("Billions of pairs a second", [compare(*case) for case in cases])
    x = jax.random.normal(jax.random.key(0), (1_000_000, 3))
    seconds = warm(jax.jit(equation_4), x, 0.2)
    print(f"\nEquation (4), n = 1,000,000, d = 3: {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    device = parser.parse_args().device
    show_machine()
    {"cpu": on_cpu, "gpu": on_gpu}[device]()
