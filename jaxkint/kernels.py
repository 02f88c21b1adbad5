"""Smoothing kernels. Each is a symmetric function K with unit integral."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkint.exponential import exp_negative
from jaxkint.numerics import ball_volume, gauss_legendre, is_traced, safe_sqrt

# Gauss-Legendre nodes on each side of the origin: exact to rounding for the Gaussians.
NODES_PER_SIDE = 32
# The midpoint rule on this many nodes errs by less than this, even across a jump.
_MASS_NODES, _MASS_TOLERANCE = 1 << 15, 1e-3


class Kernel(eqx.Module):
    """What the sums need of a kernel. Call one at points ``(..., d)`` for its values.

    For one that depends on |u| alone, subclass this and define `at`. Otherwise see `ProductKernel`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxkint as jk
    >>> class Disc(jk.Kernel):
    ...     continuous = False
    ...     def at(self, offsets):
    ...         return (sum(u * u for u in offsets) <= 1) / jnp.pi
    >>> round(float(Disc()([0.5, 0.5])), 3)
    0.318
    """

    #: K is zero, or below rounding, where any coordinate exceeds this.
    reach: ClassVar[float] = 1.0
    #: Whether the Fourier transform of K is positive, which halves the work of `Balanced`.
    positive_definite: ClassVar[bool] = False
    #: Whether K is a product of smooth profiles, so that large sums may go on a grid.
    smooth: ClassVar[bool] = False
    #: Whether K has no jump, so that the gradient in the bandwidth is the whole change.
    continuous: ClassVar[bool] = True

    @property
    def is_round(self) -> bool:
        """Whether K depends on |u| alone, so that a sweep over bandwidths can share distances."""
        return False

    @abc.abstractmethod
    def at(self, offsets: Sequence[Array]) -> Array:
        """K at the points whose coordinates are the d arrays in `offsets`."""

    def roughness(self, d: int) -> Array:
        """The integral of K² in `d` dimensions, for a kernel that depends on |u| alone."""
        radius, weights = gauss_legendre(0.0, self.reach, NODES_PER_SIDE)
        values = self.at([radius] + [0 * radius] * (d - 1))
        return d * ball_volume(d) * jnp.sum(weights * radius ** (d - 1) * values**2)

    def __call__(self, u: ArrayLike) -> Array:
        """K(u), for `u` of shape ``(..., d)``."""
        points = jnp.atleast_1d(jnp.asarray(u) * 1.0)
        return self.at(jnp.unstack(points, axis=-1))

    def relative_width(self, d: int) -> Array:
        """The bandwidth at which K averages as many points as the Gaussian does at 1."""
        return self.roughness(d) ** (1 / d) * (2 * math.sqrt(math.pi))


class ProductKernel(Kernel):
    """The product across axes of one function, `profile`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxkint as jk
    >>> class Triangular(jk.ProductKernel):
    ...     def profile(self, u):
    ...         return jnp.maximum(1 - jnp.abs(u), 0)
    >>> float(Triangular()([0.5, 0.5]))
    0.25
    """

    @abc.abstractmethod
    def profile(self, u: Array) -> Array:
        """The kernel in one dimension, elementwise. Set `reach` unless it ends at ±1."""

    def at(self, offsets: Sequence[Array]) -> Array:
        return functools.reduce(jnp.multiply, map(self.profile, offsets))

    def roughness(self, d: int) -> Array:
        nodes, weights = gauss_legendre(0.0, self.reach, NODES_PER_SIDE)
        return (2 * jnp.sum(weights * self.profile(nodes) ** 2)) ** d

    def relative_width(self, d: int) -> Array:
        return super().relative_width(1)


class Gaussian(ProductKernel):
    """The normal density, times the polynomial that cancels its moments below `order`.

    Parameters
    ----------
    order
        2, 4 or 6. The factors are 1, (3 - u²)/2 and (15 - 10u² + u⁴)/8 on each axis.

    Examples
    --------
    >>> import jaxkint as jk
    >>> [round(float(jk.Gaussian(order)(0.0)), 3) for order in (2, 4)]
    [0.399, 0.598]
    """

    order: int = eqx.field(static=True, default=2)
    reach: ClassVar[float] = 9.0
    positive_definite: ClassVar[bool] = True
    smooth: ClassVar[bool] = True

    def __check_init__(self) -> None:
        _check_order(self, self.order, (2, 4, 6))

    @property
    def is_round(self) -> bool:
        return self.order == 2

    def profile(self, u: Array) -> Array:
        return self.at([u])

    def at(self, offsets: Sequence[Array]) -> Array:
        squares = [u * u for u in offsets]
        exponent = -0.5 * functools.reduce(jnp.add, squares)
        value = exp_negative(exponent) * (2 * math.pi) ** (-len(offsets) / 2)
        if self.order == 2:
            return value
        for square in squares:
            # Far out the exponential is zero, and the polynomial must not overflow against it.
            s = jnp.minimum(square, 1e4)
            value *= 1.5 - 0.5 * s if self.order == 4 else 1.875 + s * (0.125 * s - 1.25)
        return value


class Epanechnikov(ProductKernel):
    """A parabola on [-1, 1] on each axis.

    Parameters
    ----------
    order
        2 for (3/4)(1 - u²), or 4 for (15/32)(1 - u²)(3 - 7u²).

    Examples
    --------
    >>> import jaxkint as jk
    >>> float(jk.Epanechnikov()(0.5))
    0.5625
    """

    order: int = eqx.field(static=True, default=2)

    def __check_init__(self) -> None:
        _check_order(self, self.order, (2, 4))

    def profile(self, u: Array) -> Array:
        parabola = jnp.maximum(1 - u * u, 0)
        return 0.75 * parabola if self.order == 2 else 15 / 32 * parabola * (7 * parabola - 4)


class Rectangular(ProductKernel):
    """1/2 on [-1, 1] on each axis.

    Examples
    --------
    >>> import jaxkint as jk
    >>> float(jk.Rectangular()([0.5, -0.9]))
    0.25
    """

    continuous: ClassVar[bool] = False

    def profile(self, u: Array) -> Array:
        return jnp.where(jnp.abs(u) <= 1, 0.5, jnp.zeros_like(u))


class Radial(Kernel):
    """(d + 1)(d + 2 - (d + 3)|u|) / (2 c) on the unit ball, whose volume is c.

    Its second moments are zero. The formula is attributed to Delyon and Portier (2016).

    Examples
    --------
    >>> import jaxkint as jk
    >>> round(float(jk.Radial()(0.5)), 3)
    0.5
    """

    continuous: ClassVar[bool] = False

    @property
    def is_round(self) -> bool:
        return True

    def at(self, offsets: Sequence[Array]) -> Array:
        d = len(offsets)
        radius = safe_sqrt(functools.reduce(jnp.add, [u * u for u in offsets]))
        height = (d + 1) / (2 * ball_volume(d))
        return jnp.where(radius <= 1, height * (d + 2 - (d + 3) * radius), 0)


def check_kernel(kernel: object, d: int) -> None:
    """Refuse anything but a kernel instance whose mass within its reach is 1."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as jk.Gaussian(); got {kernel!r}.")
    if type(kernel).__module__ == __name__ or is_traced(kernel):
        return
    with jax.ensure_compile_time_eval():
        if isinstance(kernel, ProductKernel):
            u = kernel.reach * ((np.arange(_MASS_NODES) + 0.5) / _MASS_NODES * 2 - 1)
            mass = 2 * kernel.reach * float(kernel.profile(jnp.asarray(u)).mean())
        else:
            u = kernel.reach * (np.arange(_MASS_NODES) + 0.5) / _MASS_NODES
            values = np.asarray(kernel.at([jnp.asarray(u)] + [jnp.zeros(len(u))] * (d - 1)))
            mass = d * ball_volume(d) * kernel.reach * np.mean(u ** (d - 1) * values)
    if not abs(mass - 1) < _MASS_TOLERANCE:
        raise ValueError(
            f"{type(kernel).__name__} has mass {mass:.4g} within its reach of {kernel.reach}, and "
            "not 1. Normalise it, or set reach to where it has died away."
        )


def _check_order(kernel: Kernel, order: int, allowed: tuple[int, ...]) -> None:
    if order not in allowed:
        raise ValueError(f"{type(kernel).__name__} has the orders {allowed}; got order={order!r}.")
