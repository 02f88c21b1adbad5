"""Bandwidths that follow from the sample's size and spread alone."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_NORMAL_INTERQUARTILE_RANGE = 1.349
# The standard deviation is capped at this multiple of its estimate from the quartiles. Ordinary
# samples stay below the cap, and one outlier cannot set the bandwidth.
_MAX_SPREAD_RATIO = 2.0


def silverman_factor(n: ArrayLike, d: int) -> Array:
    """The bandwidth of a Gaussian kernel in standard deviations: 1.06 n^(-1/5) in d = 1."""
    return (4 / ((d + 2) * jnp.asarray(n))) ** (1 / (d + 4))


def column_spread(points: Array, used: Array) -> Array:
    """The standard deviation of each column over the `used` rows, capped against outliers."""
    count = used.sum(dtype=jnp.int32)
    ordered = jnp.sort(jnp.where(used[:, None], points, jnp.inf), axis=0)
    quartile_range = ordered[count - 1 - count // 4] - ordered[count // 4]
    cap = _MAX_SPREAD_RATIO * quartile_range / _NORMAL_INTERQUARTILE_RANGE
    deviation = jnp.std(points, axis=0, ddof=1, where=used[:, None])
    return jnp.where((cap > 0) & (cap < deviation), cap, deviation)
