"""Nodes for a measure that has no product form: many points, condensed to a few."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkint.inputs.domain import Domain
from jaxkint.inputs.region import contains
from jaxkint.integrals.targets import Cloud
from jaxkint.linalg import solve_positive
from jaxkint.numerics import (
    Numbers,
    held,
    is_traced,
    known_in_double,
    matmul,
    namespace,
    safe_divide,
)
from jaxkint.results.status import Flag, flag_if
from jaxkint.sobol import uniform_points
from jaxkint.weights.polynomials import exponents_by_degree, legendre_terms

#: The points that stand for a region or a distribution. A smooth border costs their number to
#: the power -3/4 in two dimensions, here 1e-4.
FINE_POINTS = 1 << 18
# Sets whose spread is their error; the nodes of each; and the moments that those match.
SETS, _NODES_PER_SET, _TERMS = 8, 1024, 96
# Where a side is not given, the region is sought this share of the sample's range past it.
_MARGIN = 0.25
# The outer part of that margin, in which the region must have ended.
_RIM = 0.02
# A sample is summed this many rows at a time.
_SAMPLE_SET = 2048


class Region(eqx.Module):
    """A region's nodes in the sample's frame, its volume, and that volume's relative error."""

    cloud: Cloud
    volume: Numbers
    error: Numbers
    code: Numbers


def measure_region(domain: Domain, region: Callable) -> Region:
    """From Sobol points in the bounds, or round the sample where these are infinite."""
    points, inside = domain.sample.points, domain.inside[:, None]
    xp, given = namespace(points, inside, domain.lower, domain.upper), (domain.lower, domain.upper)
    low, high = xp.where(inside, points, np.inf).min(0), xp.where(inside, points, -np.inf).max(0)
    margin = _MARGIN * (high - low)
    lower = xp.where(xp.isfinite(given[0]), given[0], low - margin)
    upper = xp.where(xp.isfinite(given[1]), given[1], high + margin)
    # The points inside stay the same under a small change, so nothing has a derivative.
    lower, upper = held((lower, upper))
    unit = uniform_points(len(lower), FINE_POINTS, SETS)
    fine = lower + unit * (upper - lower)
    within = contains(region, domain.sample.form, fine)
    xp = namespace(within, lower)

    rim = (xp.isinf(given[0]) & (unit < _RIM) | xp.isinf(given[1]) & (unit > 1 - _RIM)).any(1)
    shares = within.reshape(SETS, -1).mean(1)
    endless, unseen = (within & rim).any(), shares.min() == 0
    if not is_traced(within) and endless:
        raise ValueError("The region goes on past the points. Give finite bounds that close it.")
    if not is_traced(within) and unseen:
        raise ValueError("The region is too small a part of the bounds. Give tighter bounds.")
    error = safe_divide(shares.std(ddof=1), shares.mean()) / SETS**0.5
    volume, code = (
        shares.mean() * (upper - lower).prod(),
        flag_if(endless | unseen, Flag.BAD_BOUNDS),
    )
    return Region(condense(domain.frame.locate(fine), within), volume, error, code)


def condense(points: Numbers, used: Numbers, terms: int = _TERMS) -> Cloud:
    """In each set, the first `used` points, weighted to have the moments of all its used points.

    At most this many `terms` are matched. Those of high degree would rest on the tails, if any.
    """
    sets = points.reshape(SETS, -1, points.shape[1])
    rows, weights = known_in_double(_condense(sets, used.reshape(SETS, -1), terms))
    nodes = namespace(sets, rows).take_along_axis(sets, rows[..., None], axis=1)
    return Cloud(nodes, weights / weights.sum(1, keepdims=True) / SETS, is_sample=False)


@eqx.filter_jit
def _condense(sets: Array, used: Array, count: int) -> tuple[Array, Array]:
    exponents = exponents_by_degree(sets.shape[2], max(count, sets.shape[2] + 1))

    def one(arrays: tuple[Array, Array]) -> tuple[Array, Array]:
        points, used = lax.stop_gradient(arrays)
        shares = used / used.sum(dtype=points.dtype)
        centred = points - matmul(shares, points)
        # Bounded even where the tails are not.
        t = jnp.tanh(safe_divide(centred, 8 * matmul(shares, jnp.abs(centred))))
        terms = legendre_terms(safe_divide(t, jnp.abs(t * used[:, None]).max(0)), exponents)
        terms = jnp.where(used, terms, 0)
        rows = jnp.searchsorted(jnp.cumsum(used), jnp.arange(1, _NODES_PER_SET + 1))
        live, rows = rows < len(used), jnp.minimum(rows, len(used) - 1)
        equal, kept = live / live.sum(dtype=points.dtype), terms[:, rows]
        gram = matmul(kept * equal, kept.T)
        shortfall = matmul(terms, shares) - matmul(kept, equal)
        change = solve_positive(gram + 1e-3 * jnp.eye(len(gram)), shortfall[:, None])[:, 0]
        return rows, equal * (1 + matmul(change, kept))

    return lax.map(one, (sets, used))


def cloud_of_sample(points: Numbers, used: Numbers) -> Cloud:
    """The `used` rows with equal weights, dealt out into sets."""
    m, sets = len(points), -(-len(points) // _SAMPLE_SET)
    rows = np.arange(-(-m // sets) * sets).reshape(-1, sets).T
    return Cloud(points[rows % m], used[rows % m] * (rows < m) / used.sum(), is_sample=True)
