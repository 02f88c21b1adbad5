"""Arithmetic that keeps its precision and its gradients on every device."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax
from jax.typing import ArrayLike

#: A NumPy array where the values are known, so that no precision is lost, or else a JAX array.
type Numbers = Any


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*arrays: Any) -> Any:
    """``jax.numpy`` if any leaf is JAX's; else NumPy, which compiles nothing and keeps float64."""
    return jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(arrays)) else np


def special_functions(*arrays: Any) -> Any:
    """``scipy.special``, or JAX's copy of it, to go with `namespace`."""
    return scipy.special if namespace(arrays) is np else jax.scipy.special


def known_in_double(tree: Any) -> Any:
    """Known arrays as NumPy's, with floats as float64. A traced tree is left as it is."""
    if is_traced(tree):
        return tree
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda a: a.astype(float, copy=False) if a.dtype.kind == "f" else a, arrays)


def held(tree: Any) -> Any:
    """With no derivative. Under an eager ``grad`` the values are then known, and so NumPy's."""

    def hold(leaf: Any) -> Any:
        if not is_traced(leaf):
            return leaf
        leaf = lax.stop_gradient(leaf)
        return leaf if is_traced(leaf) else np.array(leaf)

    return jax.tree.map(hold, tree)


def matmul(a: Numbers, b: Numbers) -> Numbers:
    """``a @ b``. GPUs and TPUs round the factors to 10 bits or fewer unless asked not to."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    # On a CPU, XLA's loop for a lone row or column is several times slower than that for two.
    if min(np.ndim(a), np.ndim(b)) > 1 and jax.default_backend() == "cpu":
        if b.shape[-1] == 1:
            return matmul(a, jnp.concatenate([b, b], axis=-1))[..., :1]
        if a.shape[-2] == 1:
            return matmul(jnp.concatenate([a, a], axis=-2), b)[..., :1, :]
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def safe_sqrt(x: Numbers) -> Numbers:
    """The square root, with a zero gradient at zero."""
    xp = namespace(x)
    return xp.where(x == 0, 0, xp.sqrt(xp.where(x == 0, 1, x)))


def safe_divide(numerator: Numbers, denominator: Numbers) -> Numbers:
    """The quotient, or zero where the denominator is zero."""
    xp = namespace(numerator, denominator)
    return xp.where(denominator == 0, 0, numerator / xp.where(denominator == 0, 1, denominator))


def sum_by_label(values: Numbers, labels: Numbers, count: int) -> Numbers:
    """The sum of the `values` that have each label from 0 to `count` - 1."""
    if namespace(values, labels) is np:
        return np.bincount(labels, values, count)
    return jax.ops.segment_sum(values, labels, count)


def first_largest(values: Numbers) -> Numbers:
    """``argmax``, which itself fails to lower from a float64 region of a float32 program."""
    return namespace(values).argsort(-values, stable=True)[0]


def interpolate(at: Numbers, xs: Numbers, ys: Numbers) -> Numbers:
    """Row by row, `ys` where the increasing `xs` reach `at`. It is constant past their ends."""
    xp = namespace(at, xs, ys)
    above = xp.clip((xs <= at[:, None]).sum(1, keepdims=True), 1, xs.shape[1] - 1)
    (x0, y0), (x1, y1) = (
        [xp.take_along_axis(a, k, 1)[:, 0] for a in (xs, ys)] for k in (above - 1, above)
    )
    return xp.minimum(y0 + xp.clip(safe_divide(at - x0, x1 - x0), 0, 1) * (y1 - y0), y1)


def squared_distances(a: Array, b: Array) -> Array:
    """Between every row of `a` and of `b`, free of the cancellation in |a|² + |b|² - 2ab."""
    return functools.reduce(
        jnp.add, [(a[:, k, None] - b[None, :, k]) ** 2 for k in range(a.shape[1])]
    )


def scramble(index: Numbers) -> Numbers:
    """A fixed pseudo-random 32-bit number for each integer: two rounds of multiply and fold."""
    bits = index.astype(np.uint32) + 1
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        bits = bits * np.uint32(multiplier)
        bits = bits ^ (bits >> 15)
    return bits


def thinning(count: int, most: int) -> slice:
    """Evenly spaced rows: all `count` of them, or at most `most`."""
    return slice(None, None, -(-count // most))


def resampled(weights: Numbers, count: int, offset: Numbers = 0.5) -> Numbers:
    """Rows in increasing order, each as often as its weight asks: systematic resampling."""
    xp, edges = namespace(weights, offset), weights.cumsum()
    rows = xp.searchsorted(edges, (np.arange(count) + offset) / count * edges[-1])
    return xp.minimum(rows, len(weights) - 1)


def ball_volume(d: int) -> float:
    """Of the unit ball."""
    return math.pi ** (d / 2) / math.gamma(d / 2 + 1)


def gauss_legendre(lower: ArrayLike, upper: ArrayLike, count: int) -> tuple[Array, Array]:
    """Nodes and weights for each interval, along a new last axis."""
    start, width = jnp.asarray(lower)[..., None], jnp.subtract(upper, lower)[..., None]
    nodes, weights = (a.astype(width.dtype) for a in np.polynomial.legendre.leggauss(count))
    return start + width * (nodes + 1) / 2, width * weights / 2


def legendre_table(t: Array, count: int) -> Array:
    """The first `count` Legendre polynomials at `t`, along a new first axis."""

    def recur(last_two: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        previous, current = last_two
        return (current, ((2 * k + 1) * t * current - k * previous) / (k + 1)), current

    return lax.scan(recur, (jnp.zeros_like(t), jnp.ones_like(t)), jnp.arange(count, dtype=t.dtype))[
        1
    ]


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
