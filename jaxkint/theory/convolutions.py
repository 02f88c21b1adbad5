"""The integrals that the decomposition needs, by deterministic quadrature."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkint.bandwidth.scale import as_matrix
from jaxkint.batching import side_by_side
from jaxkint.integrals.targets import Box
from jaxkint.kernels import Kernel, ProductKernel
from jaxkint.moments import robust_moments
from jaxkint.numerics import Numbers, matmul
from jaxkint.results.rule import weighted_sum
from jaxkint.theory.piecewise import (
    NODES_PER_INTERVAL,
    Axis,
    contract_rows,
    grid_points,
    transform_axes,
)
from jaxkint.theory.rays import PLACES_AT_ONCE, convolve_along_rays

#: By dimension, the intervals of 16 nodes along each axis.
INTERVALS = {1: 36, 2: 21, 3: 8, 4: 3}
# Along rays every node of the grid needs a convolution of its own, so the grid is coarser.
_INTERVALS_ALONG_RAYS = {1: 36, 2: 9, 3: 3, 4: 1}
_NODES_PER_PIECE = 24
# The integral over x of K_h * f is taken on about this many intervals, to resolve its edges.
_OUTER_INTERVALS = 72
# An infinite side is cut at this multiple of the distance to the furthest point.
_EXTENT = 3.0
_EVEN_SPREADS = 2.0


class Convolutions(NamedTuple):
    """With g = φ / f, for k integrands."""

    integral: Array  # (k,), of φ
    expected: Array  # (k,), of g (K_h * f)
    smoothed_density: Array  # (n,), K_h * f at the sample
    smoothed_ratio: Array  # (n, k), K_h * g at the sample


def grid_entries(d: int, integrands: int) -> int:
    """About how many numbers `convolutions` holds on grids or rays, for one sample and one h."""
    places = max((NODES_PER_INTERVAL * INTERVALS.get(d, 0)) ** d, PLACES_AT_ONCE)
    return places * 2 * (d + integrands)


def convolutions(
    evaluate: Callable[[Array], tuple[Array, Array]],
    density: Callable[[Array], Array],
    points: Array,
    kernel: Kernel,
    scale: Array,
    support: Box,
    density_support: Box,
    refine: float,
    share: float,
) -> Convolutions:
    """`evaluate` gives φ and g, ``(m, k)`` each. Both factors scale every number of nodes.

    For a product kernel, the nodes that `share` leaves out stay as padding, so it compiles nothing.
    """
    (n, d), fineness = points.shape, refine * share
    separable = isinstance(kernel, ProductKernel) and scale.ndim == 1
    usual = (INTERVALS if separable else _INTERVALS_ALONG_RAYS)[d]
    intervals, room = (max(1, round(factor * usual)) for factor in (fineness, refine))
    shares = np.minimum(np.arange((room if separable else intervals) + 1) / intervals, 1)
    extent = np.array(1 + (_EXTENT - 1) * fineness, points.dtype)
    axes, wide_axes, (nodes, weights), wide_nodes = _grids(
        points, kernel, scale, support, density_support, shares.astype(points.dtype), extent
    )
    phi, ratio = evaluate(nodes)
    if separable:
        count, room = (max(1, round(factor * _NODES_PER_PIECE)) for factor in (fineness, refine))
        piece = (np.stack(np.polynomial.legendre.leggauss(count)) + [[1], [0]]) / 2
        piece = np.pad(piece, ((0, 0), (0, room - count))).astype(points.dtype)
        grids = axes, wide_axes, weights, phi, ratio, density(wide_nodes)
        # The Legendre terms at each point's nodes, and the arrays on the grid.
        entries = n * d * 8 * room * NODES_PER_INTERVAL + 4 * phi.size
        return _side_by_side(entries, *grids, points, kernel, scale, piece)

    def convolve(function: Callable, at: Array, some_axes: Axis) -> Array:
        box = (some_axes.edges[:, 0], some_axes.edges[:, -1])
        return convolve_along_rays(function, kernel, as_matrix(scale), at, box, fineness)

    smoothed = convolve(lambda y: density(y)[:, None], jnp.concatenate([points, nodes]), wide_axes)[
        :, 0
    ]
    return Convolutions(
        matmul(weights, phi),
        matmul(weights * smoothed[len(points) :], ratio),
        smoothed[: len(points)],
        convolve(lambda y: evaluate(y)[1], points, axes),
    )


@eqx.filter_jit
def _grids(
    points: Array,
    kernel: Kernel,
    scale: Array,
    support: Box,
    density_support: Box,
    shares: Numbers,
    extent: Numbers,
) -> tuple[Axis, Axis, tuple[Array, Array], Array]:
    """One grid over φ's support, and one a kernel wider for the density."""
    points, scale = lax.stop_gradient((points, scale))
    centre = jnp.median(points, axis=0)
    spread = _EVEN_SPREADS * robust_moments(points)[1]
    far = extent * jnp.maximum(jnp.abs(points - centre).max(0), _EVEN_SPREADS * spread)
    lower = jnp.maximum(support[0], density_support[0])
    upper = jnp.minimum(support[1], density_support[1])
    lower = jnp.where(jnp.isinf(lower), jnp.minimum(centre, upper) - far, lower)
    upper = jnp.where(jnp.isinf(upper), jnp.maximum(centre, lower) + far, upper)
    reach = kernel.reach * jnp.abs(as_matrix(scale)).sum(1)
    wide = (
        jnp.maximum(lower - reach, density_support[0]),
        jnp.minimum(upper + reach, density_support[1]),
    )
    between = jax.vmap(functools.partial(Axis.between, shares=shares))
    axes, wide_axes = between(lower, upper, centre, spread), between(*wide, centre, spread)
    return axes, wide_axes, grid_points(axes), grid_points(wide_axes)[0]


@eqx.filter_jit
def _side_by_side(entries: int, *arguments: Any) -> Convolutions:
    return side_by_side(_separable, entries)(*arguments)


def _separable(
    axes: Axis,
    wide_axes: Axis,
    weights: Array,
    phi: Array,
    ratio: Array,
    density: Array,
    points: Array,
    kernel: ProductKernel,
    widths: Array,
    piece: Array,
) -> Convolutions:
    @jax.vmap
    def along_axis(axis: Axis, wide_axis: Axis, width: Array, x: Array) -> tuple[Array, ...]:
        nodes, outer = axis.rule(-(-_OUTER_INTERVALS // (len(axis.edges) - 1)))
        of_density = wide_axis.smoother(kernel, width, jnp.concatenate([x, nodes]), piece)
        of_ratio = axis.smoother(kernel, width, x, piece)
        return (
            *jnp.split(of_density, [len(x)]),
            of_ratio,
            axis.functional(nodes[:, None], outer[:, None]),
        )

    at_sample, at_nodes, of_ratio, outer = along_axis(axes, wide_axes, widths, points.T)
    paired = transform_axes(density, at_nodes, outer)
    return Convolutions(
        weighted_sum(weights, phi)[0],
        weighted_sum(paired, ratio)[0],
        contract_rows(density[:, None], at_sample)[:, 0],
        contract_rows(ratio, of_ratio),
    )
