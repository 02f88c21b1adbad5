"""Bandwidths that follow from the sample's size and spread alone."""

import jax.numpy as jnp
from jax import Array

from jaxkint.inputs.design import Design
from jaxkint.kernels import Kernel
from jaxkint.numerics import Numbers

_NORMAL_INTERQUARTILE_RANGE = 1.349
# Values this many standard deviations from the median, as the quartiles measure them, do not
# count towards the spread. Ordinary samples have none, and an outlier cannot set the bandwidth.
_OUTLYING = 10.0


def silverman_factor(n: Numbers, d: int) -> Numbers:
    """The bandwidth of a Gaussian kernel in standard deviations: 1.06 n^(-1/5) in d = 1."""
    return (4 / ((d + 2) * n)) ** (1 / (d + 4))


def silverman_bandwidth(design: Design, kernel: Kernel) -> Array:
    """One width an axis, rescaled for the kernel."""
    d, dtype = design.points.shape[1], design.points.dtype
    factor = silverman_factor(design.present.sum(dtype=dtype), d) * kernel.relative_width(d)
    return column_spread(design.points, design.present) * factor.astype(dtype)


def column_spread(points: Array, used: Array) -> Array:
    """The standard deviation of each column over the `used` rows, far outliers apart."""
    count = used.sum(dtype=jnp.int32)
    ordered = jnp.sort(jnp.where(used[:, None], points, jnp.inf), axis=0)
    quartile_range = ordered[count - 1 - count // 4] - ordered[count // 4]
    reach = _OUTLYING * quartile_range / _NORMAL_INTERQUARTILE_RANGE
    near = used[:, None] & ((jnp.abs(points - ordered[count // 2]) <= reach) | (reach == 0))
    return jnp.std(jnp.where(near, points, 0), axis=0, ddof=1, where=near)
