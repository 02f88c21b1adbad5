"""The shape of the kernel: a scale in which differences between neighbours are round.

The sample's covariance would describe the gaps between clusters, or one outlier, instead.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxkint.bandwidth.rules import column_spread
from jaxkint.numerics import matmul, squared_distances

# Small neighbourhoods come first: they stay inside a cluster however squashed the start is.
# Large ones then converge faster. Each number is a share of the rows.
_NEIGHBOUR_SHARES = (1 / 32,) * 5 + (1 / 8,) * 9
_MIN_NEIGHBOURS_PER_AXIS = 4
# Halvings of a log range of e^80, which leave a radius known to about 2%.
_BISECTIONS = 11
_LOG_RANGE = 80.0


def rounding_step(points: Array, live: Array) -> Array:
    """The median gap between the distinct values of each column: near zero unless rounded."""
    ordered = jnp.sort(jnp.where(live[:, None], points, points[0]), axis=0)
    gaps = jnp.diff(ordered, axis=0)
    middle = jnp.sum(gaps > 0, axis=0) // 2
    gaps = jnp.sort(jnp.where(gaps > 0, gaps, jnp.inf), axis=0)
    step = jnp.take_along_axis(gaps, middle[None], axis=0)[0]
    return jnp.where(jnp.isfinite(step), step, 0)


def neighbour_scale(points: Array, live: Array, step: Array, diagonal: Array) -> Array:
    """A lower triangular ``(d, d)`` scale, found from a few hundred distinct `points`."""
    d = points.shape[1]
    start = jnp.diag(column_spread(points, live))
    if d == 1:
        return start
    identity = jnp.eye(d, dtype=points.dtype)
    pairs = live[:, None] & live & ~jnp.eye(len(points), dtype=bool)
    size = live.sum(dtype=points.dtype)

    def refine(scale: Array, share: Array) -> tuple[Array, None]:
        inverse = solve_triangular(scale, identity, lower=True)
        z = matmul(points, inverse.T)
        # Two rounded values that agree hide a difference with this covariance.
        hidden = matmul(inverse * step**2 / 6, inverse.T)
        distances = squared_distances(z, z) + jnp.trace(hidden)
        count = jnp.minimum(jnp.maximum(share * size, _MIN_NEIGHBOURS_PER_AXIS * d), size / 2)
        radius = _squared_radius(distances, pairs, count)[:, None]
        links = jnp.where(pairs, jnp.maximum(1 - distances / radius, 0) / radius, 0)
        links += links.T
        # The sum of link * difference * difference', with one difference taken exactly.
        pull = jnp.stack([(links * (z[:, k, None] - z[:, k])).sum(1) for k in range(d)], axis=1)
        scatter = 2 * matmul(z.T, pull) + links.sum() * hidden
        scatter = jnp.where(diagonal, scatter * identity, scatter) * d / jnp.trace(scatter)
        ridge = float(jnp.finfo(z.dtype).eps) ** 0.5
        return matmul(scale, jnp.linalg.cholesky(scatter + ridge * identity)), None

    return lax.scan(refine, start, jnp.array(_NEIGHBOUR_SHARES, points.dtype))[0]


def _squared_radius(distances: Array, pairs: Array, count: Array) -> Array:
    """For each row, twice the mean of its roughly `count` smallest squared distances."""
    masked = lax.stop_gradient(jnp.where(pairs, distances, jnp.inf))

    def halve(log_radius: Array, width: Array) -> tuple[Array, None]:
        within = jnp.sum(masked <= jnp.exp(log_radius - width)[:, None], axis=1, dtype=count.dtype)
        return jnp.where(within >= count, log_radius - width, log_radius), None

    widths = _LOG_RANGE / 2.0 ** jnp.arange(1, _BISECTIONS + 1, dtype=distances.dtype)
    log_radius = lax.scan(halve, jnp.full_like(masked[0], _LOG_RANGE / 2), widths)[0]
    near = masked <= jnp.exp(log_radius)[:, None]
    total = jnp.sum(jnp.where(near, distances, 0), axis=1)
    return jnp.where(total > 0, 2 * total / jnp.maximum(near.sum(1), 1), 1)
