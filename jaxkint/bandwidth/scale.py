"""A bandwidth as a linear map: one width an axis, or a full matrix."""

import jax.numpy as jnp
from jax import Array

from jaxkint.numerics import matmul


def to_kernel_frame(scale: Array, points: Array) -> tuple[Array, Array]:
    """Points and per-axis widths such that K's argument is ``(a - b) / widths``.

    A vector leaves the points alone, so that a pair exactly one bandwidth apart stays so.
    """
    if scale.ndim == 1:
        return points, scale
    return matmul(points, jnp.linalg.inv(scale).T), jnp.ones_like(scale[0])


def volume(scale: Array) -> Array:
    """The h^d of K_h."""
    return jnp.prod(scale) if scale.ndim == 1 else jnp.abs(jnp.linalg.det(scale))


def axis_widths(scale: Array) -> Array:
    """The extent along each axis of the image of the unit ball."""
    return scale if scale.ndim == 1 else jnp.linalg.norm(scale, axis=1)


def as_matrix(scale: Array) -> Array:
    """The scale as a ``(d, d)`` matrix."""
    return jnp.diag(scale) if scale.ndim == 1 else scale
