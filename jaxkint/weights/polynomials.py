"""In a box that the sample fills, also make the weights exact for polynomials.

Kernel balance converges slowly against a side, and polynomials are at their best there.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkint.linalg import solve_positive
from jaxkint.numerics import legendre_table, matmul

_MAX_DEGREE = 32
_POINTS_PER_TERM = 6
# The cost is n * terms², so a huge sample gets fewer terms.
_MAX_GRAM_WORK = 1e10
_ROWS_PER_CHUNK = 16384
# A fit that can afford less than this degree is extrapolating into empty corners, and harms.
_MIN_DEGREE = 2.0
# On the last term the penalty is at least e to minus this.
_EXTRA_DEGREES = 8.0
_BISECTIONS = 5
# What the polynomials miss is probed by a fit this many degrees lower.
_PROBE_DEGREES = 2.0
# Added to the Gram matrix's diagonal, in roundings, so that it always factors.
_RIDGE_ROUNDINGS = 64


@functools.cache
def exponents_by_degree(d: int, count: int) -> np.ndarray:
    """Every exponent vector, up to the highest total degree at which there are at most `count`."""
    degrees = [k for k in range(_MAX_DEGREE + 1) if math.comb(d + k, k) <= count]
    terms = (itertools.combinations_with_replacement(range(d), k) for k in degrees)
    return np.array([np.bincount(axes, minlength=d) for axes in itertools.chain(*terms)])


def legendre_terms(t: Array, exponents: np.ndarray) -> Array:
    """Shape ``(terms, n)``: products of Legendre polynomials, orthonormal on [-1, 1]^d."""
    table = legendre_table(t.T, exponents.max() + 1)
    table *= jnp.sqrt(2 * jnp.arange(len(table), dtype=t.dtype) + 1)[:, None, None]
    return functools.reduce(jnp.multiply, [table[exponents[:, k], k] for k in range(t.shape[1])])


def _over_chunks(function: Callable, *arrays: Array) -> Array:
    """Stack `function` over runs of rows, so that n x terms numbers never exist at once."""
    n = len(arrays[0])
    if n <= _ROWS_PER_CHUNK:
        return function(*arrays)[None]
    size = math.gcd(n, _ROWS_PER_CHUNK)
    chunks = [array.reshape(n // size, size, *array.shape[1:]) for array in arrays]
    return lax.map(jax.checkpoint(lambda chunk: function(*chunk)), chunks)


def fit_polynomials(
    t: Array, columns: Array, freedom: Array, most_terms: int, noise_budget: float
) -> tuple[Array, Array, Array]:
    """Correct a rule towards averaging polynomials over [-1, 1]^d exactly.

    This is ridge regression whose penalty grows e-fold with each degree. The penalty is the
    weakest for which the correction stays within the noise budget.

    Parameters
    ----------
    t
        The points, ``(n, d)``.
    columns
        Shape ``(n, c)``: the weights, and then changes to them.
    freedom
        Shape ``(n,)``: in proportion to the variance allowed to each weight's correction.
    most_terms
        The most polynomials. Those of the first degree are always among them.
    noise_budget
        The share that the correction may add to the sum of squared weights.

    Returns
    -------
    The corrected columns; two probes of what the polynomials miss; and whether the box is filled
    well enough for any correction. The probes are the change under a stronger penalty, and a
    share of the correction itself that falls from all of it at the lowest degree.
    """
    n, d = t.shape
    affordable = min(most_terms, n // _POINTS_PER_TERM, int(math.sqrt(_MAX_GRAM_WORK / n)))
    exponents = exponents_by_degree(d, max(affordable, d + 1))
    degree = exponents.sum(1).astype(t.dtype)
    freedom = freedom / freedom.sum()

    def moments(t: Array, columns: Array, freedom: Array) -> Array:
        terms = legendre_terms(t, exponents)
        return jnp.concatenate([matmul(terms, columns), matmul(terms * freedom, terms.T)], axis=1)

    sums, gram = jnp.split(_over_chunks(moments, t, columns, freedom).sum(0), [columns.shape[1]], 1)
    shortfall = (-sums).at[0, 0].add(1)
    floor = _RIDGE_ROUNDINGS * jnp.finfo(t.dtype).eps * jnp.diag(gram)

    def solve(level: Array, shortfall: Array) -> Array:
        return solve_positive(gram + jnp.diag(floor + jnp.exp(degree - level)), shortfall)

    stride = -(-n // _ROWS_PER_CHUNK)
    some_terms = legendre_terms(t[::stride], exponents)

    def power(changes: Array) -> Array:
        squares = jnp.sum(changes**2, axis=0)
        return jnp.stack([squares[0], squares[1:].sum()])

    # To the replicates it may add as much as they hold: more means that the fit is unstable.
    allowed = power(columns[::stride]) * jnp.array([noise_budget, 1], t.dtype)

    def climb(level: Array, rise: Array) -> tuple[Array, None]:
        change = matmul(solve(level + rise, shortfall).T, some_terms) * freedom[::stride]
        return jnp.where(jnp.all(power(change.T) <= allowed), level + rise, level), None

    span = degree.max() + _EXTRA_DEGREES
    rises = span / 2.0 ** jnp.arange(1, _BISECTIONS + 1, dtype=t.dtype)
    level = lax.stop_gradient(lax.scan(climb, jnp.zeros((), t.dtype), rises)[0])
    fine = solve(level, shortfall)
    coarse = solve(jnp.minimum(level, degree.max()) - _PROBE_DEGREES, shortfall[:, :1])
    untrusted = fine[:, :1] * jnp.exp(_MIN_DEGREE - level)
    coefficients = jnp.concatenate([fine, coarse - fine[:, :1], untrusted], axis=1)
    fitted = _over_chunks(lambda t: matmul(coefficients.T, legendre_terms(t, exponents)).T, t)
    change = freedom[:, None] * fitted.reshape(n, -1)
    return columns + change[:, :-2], change[:, -2:], level >= _MIN_DEGREE
