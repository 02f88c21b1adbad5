"""The shape of the kernel: a scale in which differences between neighbours are round.

The sample's covariance would describe the gaps between clusters, or one outlier, instead.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxkint.moments import robust_moments
from jaxkint.numerics import matmul, squared_distances

# Each step looks at this share of the closest pairs. The first run is the least noisy, and is
# enough for a few clusters. The second stays inside a cluster even when there are many.
_FIRST_RUN = (1 / 5,) * 10
_SECOND_RUN = (1 / 128,) * 4 + (1 / 16,) * 4
_MIN_PAIRS_PER_ENTRY = 16
# The second run is kept only if it packs this share of the pairs this many times tighter.
_JUDGING_SHARE = 1 / 32
_MIN_TIGHTENING = 1.5
# Halvings of a log range of e^80, which leave a squared radius known to 1%.
_BISECTIONS = 13
_LOG_RANGE = 80.0
# On a lattice the small gaps equal the typical one, up to the rounding of floats.
_EVEN_GAPS = 0.95


def rounding_step(points: Array, live: Array) -> tuple[Array, Array]:
    """The step that each column is rounded to, near zero if none, and whether all are rounded."""
    ordered = jnp.sort(jnp.where(live[:, None], points, points[0]), axis=0)
    gaps = jnp.diff(ordered, axis=0)
    ranks = jnp.sum(gaps > 0, axis=0) // jnp.array([[10], [2]])
    gaps = jnp.sort(jnp.where(gaps > 0, gaps, jnp.inf), axis=0)
    # The lowest decile, as a few values may have escaped the rounding.
    step, median = jnp.nan_to_num(jnp.take_along_axis(gaps, ranks, axis=0), posinf=0)
    return step, jnp.all(step > _EVEN_GAPS * median)


def neighbour_scale(points: Array, live: Array, step: Array, diagonal: Array) -> Array:
    """A lower triangular ``(d, d)`` scale, found from a few hundred distinct `points`."""
    d = points.shape[1]
    start = jnp.diag(robust_moments(points, live)[1])
    if d == 1:
        return start
    identity = jnp.eye(d, dtype=points.dtype)
    ridge = identity * float(jnp.finfo(points.dtype).eps) ** 0.5
    pairs = live[:, None] & live & ~jnp.eye(len(points), dtype=bool)
    total = pairs.sum(dtype=points.dtype)

    def refine(scale: Array, share: Array) -> tuple[Array, tuple[Array, Array]]:
        inverse = jnp.linalg.inv(scale)
        z = matmul(points, inverse.T)
        # Two rounded values that agree hide a difference with this covariance.
        hidden = matmul(inverse * step**2 / 6, inverse.T)
        distances = jnp.where(pairs, squared_distances(z, z) + jnp.trace(hidden), jnp.inf)
        counts = jnp.stack([share, _JUDGING_SHARE]) * total
        counts = jnp.minimum(jnp.maximum(counts, _MIN_PAIRS_PER_ENTRY * d * d), total / 2)
        log_reach, log_judged = _log_quantiles(lax.stop_gradient(distances), counts)

        links = jnp.maximum(1 - distances * jnp.exp(-log_reach), 0)
        # The sum of link * difference * difference', with one difference taken exactly.
        pull = jnp.stack([(links * (z[:, k, None] - z[:, k])).sum(1) for k in range(d)], axis=1)
        scatter = 2 * matmul(z.T, pull) + links.sum() * hidden
        scatter = jnp.where(diagonal, scatter * identity, scatter) * d / jnp.trace(scatter)
        refined = matmul(scale, jnp.linalg.cholesky(scatter + ridge))
        log_volume = jnp.log(jnp.diag(scale)).sum() + d / 2 * log_judged
        return jnp.where(jnp.isfinite(refined).all(), refined, scale), (scale, log_volume)

    shares = jnp.array(_FIRST_RUN + _SECOND_RUN, points.dtype)
    scales, log_volumes = lax.scan(refine, start, shares)[1]
    first = len(_FIRST_RUN)
    tighter = log_volumes[first] - log_volumes[-1] > math.log(_MIN_TIGHTENING)
    return jnp.where(tighter, scales[-1], scales[first])


def _log_quantiles(values: Array, counts: Array) -> Array:
    """The logs of levels with `counts` of the values below them. Sorting would be far slower."""

    def halve(levels: Array, width: Array) -> tuple[Array, None]:
        below = values.ravel() < jnp.exp(levels - width)[:, None]
        return levels - width * (below.sum(1, dtype=jnp.int32) >= counts), None

    widths = _LOG_RANGE / 2.0 ** jnp.arange(1, _BISECTIONS + 1, dtype=values.dtype)
    return lax.scan(halve, jnp.full_like(counts, _LOG_RANGE / 2), widths)[0]
