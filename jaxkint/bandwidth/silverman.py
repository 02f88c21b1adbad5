"""Bandwidths that follow from the sample's size and spread alone."""

from jax import Array

from jaxkint.inputs.design import Design
from jaxkint.kernels import Kernel
from jaxkint.moments import robust_moments
from jaxkint.numerics import Numbers


def silverman_factor(n: Numbers, d: int) -> Numbers:
    """The bandwidth of a Gaussian kernel in standard deviations: 1.06 n^(-1/5) in d = 1."""
    return (4 / ((d + 2) * n)) ** (1 / (d + 4))


def silverman_bandwidth(design: Design, kernel: Kernel) -> Array:
    """One width an axis, rescaled for the kernel."""
    d, dtype = design.points.shape[1], design.points.dtype
    factor = silverman_factor(design.present.sum(dtype=dtype), d) * kernel.relative_width(d)
    return robust_moments(design.points, design.present)[1] * factor.astype(dtype)
