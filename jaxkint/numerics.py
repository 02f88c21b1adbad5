"""Arithmetic that keeps its precision and its gradients on every device."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

# GPUs and TPUs round the factors of a product to 10 bits or fewer unless asked not to.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def safe_sqrt(x: Array) -> Array:
    """The square root, with a zero gradient at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def safe_divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is zero."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def squared_distances(a: Array, b: Array) -> Array:
    """Between every row of `a` and of `b`, free of the cancellation in |a|² + |b|² - 2ab."""
    return functools.reduce(
        jnp.add, [(a[:, k, None] - b[None, :, k]) ** 2 for k in range(a.shape[1])]
    )


def solve_positive(matrix: Array, right: Array) -> Array:
    """Solve a positive definite system of a few hundred rows, by block Gauss-Jordan steps.

    LAPACK would wake a second thread pool, whose spinning halves XLA's speed for 0.1 s after.
    """
    n, block = len(matrix), 16
    size = -(-n // block) * block
    padded = jnp.eye(size, dtype=matrix.dtype).at[:n, :n].set(matrix)

    def eliminate(k: Array, table: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(table, k * block, block, axis=0)
        rows = matmul(jnp.linalg.inv(lax.dynamic_slice_in_dim(rows, k * block, block, 1)), rows)
        table -= matmul(lax.dynamic_slice_in_dim(table, k * block, block, axis=1), rows)
        return lax.dynamic_update_slice_in_dim(table, rows, k * block, axis=0)

    table = jnp.concatenate([padded, pad_rows(right, size)], axis=1)
    return lax.fori_loop(0, size // block, eliminate, table)[:n, size:]


def gauss_legendre(lower: ArrayLike, upper: ArrayLike, count: int) -> tuple[Array, Array]:
    """Nodes and weights for each interval, along a new last axis."""
    start, width = jnp.asarray(lower)[..., None], jnp.subtract(upper, lower)[..., None]
    nodes, weights = (a.astype(width.dtype) for a in np.polynomial.legendre.leggauss(count))
    return start + width * (nodes + 1) / 2, width * weights / 2


def padded_size(n: int) -> int:
    """Round up to one of eight sizes an octave, each a multiple of 64.

    XLA's CPU loops run several times slower at odd lengths, and near sizes share a compilation.
    """
    step = max(64, 1 << max(int(n - 1).bit_length() - 4, 0))
    return -(-n // step) * step


def pad_rows(array: Any, size: int) -> Any:
    """Append rows of zeros, without moving a NumPy array to the device."""
    widths = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return (np if isinstance(array, np.ndarray) else jnp).pad(array, widths)


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``vmap`` loop over `function`, so that its large temporaries exist only once."""

    @eqx.filter_custom_jvp
    def looped(*args: Any) -> Any:
        arrays, rest = eqx.partition(args, eqx.is_array)
        return jax.custom_batching.sequential_vmap(lambda a: function(*eqx.combine(a, rest)))(
            arrays
        )

    # The loop has no rule for reverse mode, so derivatives go through the function itself.
    looped.def_jvp(lambda primals, tangents: eqx.filter_jvp(function, primals, tangents))
    return looped
