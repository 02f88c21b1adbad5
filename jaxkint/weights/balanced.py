"""Weights that integrate the kernel itself correctly."""

import math

import jax.numpy as jnp
from jax import Array

from jaxkint.bandwidth.local import fixed_bandwidth, local_bandwidth
from jaxkint.bandwidth.scale import axis_widths, to_kernel_frame, volume
from jaxkint.inputs.design import Design, find_distinct
from jaxkint.inputs.settings import check_settings, setting
from jaxkint.kernels import Kernel
from jaxkint.numerics import safe_divide
from jaxkint.results.rule import Rule, jackknife_bias
from jaxkint.results.status import Flag, flag_if
from jaxkint.sums.operator import MAX_STORED_PAIRS, Operator, kernel_operator, uses_grid
from jaxkint.weights.base import TOLERATED_SHARE, Method, stops_short
from jaxkint.weights.kernel_mass import box_moments, is_plain_gaussian, region_moments
from jaxkint.weights.nodes import MAX_UNPOOLED, Nodes, plain_nodes, pooled_nodes
from jaxkint.weights.passes import balance
from jaxkint.weights.polynomials import fit_polynomials

# A point is at the sample's edge when its neighbours' centre is this many bandwidths off.
_EDGE_SHIFT = 0.3
# What edge points carry counts as error, and past this share of the total it is flagged. The
# edge holds d² times more of a well-covered integrand in d dimensions, so both scale with that.
_EDGE_SHARE = 0.01
# A point is alone when it makes up this share of the kernel sum at its own position.
_ALONE_SHARE = 0.5
# Passes that bring the weights near enough for measuring the error of pooling.
_ROUGH_PASSES = 4
# Below this there are too few points for the blocks of the error bar.
_MIN_POINTS = 16


class Balanced(Method):
    """Weights u such that ``sum_j u_j K_i(x_j)`` is the integral of each K_i.

    K_i is the kernel centred on point i, and its integral within the bounds is known. The first
    of the passes ``u <- u * b / (K u)`` is the paper's estimator with its own term kept, and
    the rest remove its smoothing bias. Unless a bandwidth is given, each point gets its own.
    In a box that the sample fills, the weights are then made exact for polynomials, and a few
    may turn negative. In any finite domain that it spans, they sum to the volume.

    Parameters
    ----------
    passes : 2 to 1,000
        With momentum, 24 do the work of about a hundred plain ones. For one pass, use `PlugIn`.
    open_width, boxed_width : 0.1 to 10
        The bandwidth, as a multiple of Silverman's for the density at each point. Where the sample
        simply ends, a wide kernel reaches past it and the weights ring. Against declared sides
        nothing is missed, and wider is smoother. A given `bandwidth` replaces these and `growth`.
    growth : 0 to 1
        The most that the bandwidth grows per unit of distance, for each dimension. With 0 every
        point has the same.
    polynomials : 0 to 2,048
        About how many polynomials, at most, the weights are made exact for in a box. Any number
        but 0 includes those of the first degree.
    noise_budget : 0 to 10
        The share that those may add to the sum of squared weights, which is what noise costs.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).random(500)
    >>> result = jk.integrate(np.exp(x), x, bounds=(0, 1), method=jk.Balanced())
    >>> round(float(result.value), 4)
    1.7183
    """

    passes: int = setting(24, 2, 1000)
    open_width: float = setting(0.8, 0.1, 10)
    boxed_width: float = setting(1.25, 0.1, 10)
    growth: float = setting(0.025, 0, 1)
    polynomials: int = setting(256, 0, 2048)
    noise_budget: float = setting(0.15, 0, 10)

    __check_init__ = check_settings

    def min_points(self, d: int) -> int:
        return max(_MIN_POINTS, 2 * d)

    def entries(self, n: int, d: int) -> int:
        # The stored kernel, and the polynomials.
        return min(n * n, MAX_STORED_PAIRS) + 16 * super().entries(n, d)

    def exact_pairs(self, n: int, d: int, kernel: Kernel, scale: Array | None) -> float:
        if _is_pooled(n, d, kernel, scale) or (
            scale is not None and uses_grid("auto", kernel, n, n, d)
        ):
            return 0.0
        # One more sum finds the edge.
        return float(n) ** 2 * (self.passes * (1 if kernel.positive_definite else 2) + 1)

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, Array]:
        distinct = find_distinct(design.points, design.inside)
        points = distinct.points
        n, d = points.shape
        chosen, pooled = scale is None, _is_pooled(n, d, kernel, scale)
        if scale is None:
            local = local_bandwidth(
                distinct,
                design.lower,
                design.upper,
                open_width=self.open_width,
                boxed_width=self.boxed_width,
                growth=self.growth,
                may_tilt=is_plain_gaussian(kernel),
            )
            scale = local.scale * kernel.relative_width(d).astype(points.dtype)
        else:
            local = fixed_bandwidth(distinct, scale)
        groups = jnp.full_like(design.groups, -1).at[distinct.index].max(design.groups)
        if pooled:
            nodes = pooled_nodes(distinct, local, to_kernel_frame(scale, points)[0], groups, blocks)
        else:
            nodes = plain_nodes(distinct, local, groups, blocks)

        z, unit_widths = to_kernel_frame(scale, nodes.points)
        widths = nodes.factor[:, None] * unit_widths if chosen else unit_widths
        mass, centre = jnp.ones_like(nodes.factor), jnp.zeros_like(z)
        if design.bounded:
            sides = (design.lower - nodes.points, design.upper - nodes.points)
            mass, centre = box_moments(kernel, scale, nodes.factor, *sides, separable=chosen)
        if design.region is not None:
            mass, centre = region_moments(kernel, scale, z, widths, design.region, (mass, centre))
        smooth = kernel_operator(
            kernel, z, widths, spreads=nodes.spreads, reused=True, mesh=design.mesh
        )
        mass *= nodes.factor**d
        if pooled:
            sources = to_kernel_frame(scale, points)[0]
            exact = kernel_operator(kernel, sources, widths, at=z, mesh=design.mesh)
            mass *= _pooling_error(smooth, exact, nodes, mass)
        found = balance(kernel, smooth, z, widths, nodes.counts, mass, centre, self.passes)

        others = jnp.concatenate([found.weights[:, 1:], found.early[:, None]], axis=1)
        columns = jnp.concatenate([found.weights[:, :1], others - found.weights[:, :1]], axis=1)
        columns = (columns * volume(scale))[nodes.index] * nodes.share[:, None]
        columns += columns[:, :1] * jnp.pad(nodes.hidden, ((0, 0), (1, 1)))
        missed, filled = jnp.zeros_like(columns[:, :0]), jnp.array(False)
        variance = found.variance[nodes.index] * nodes.share
        if design.bounded and design.region is None and self.polynomials:
            columns, missed, filled = _polish_in_box(self, design, points, columns, variance)
        weights, replicates, since_early = columns[:, 0], columns[:, 1:-1], columns[:, -1]
        edge = (found.shift > _EDGE_SHIFT**2)[nodes.index] & ~filled
        alone = (found.own_share > _ALONE_SHARE)[nodes.index] & ~filled
        bias = jackknife_bias(replicates)
        beyond = weights * (edge | alone) / d**2
        probes = jnp.stack([bias, since_early, beyond, *missed.T], axis=1)
        if design.bounded:
            weights, replicates, probes = _exact_for_constants(
                design, points, variance, weights, replicates, probes
            )
        edge_share = min(_EDGE_SHARE * d**2, TOLERATED_SHARE)
        rule = Rule(
            weights,
            replicates,
            probes,
            {Flag.EDGE: (edge | alone) / edge_share, Flag.SPARSE: alone / TOLERATED_SHARE},
            flag_if(distinct.size < self.min_points(d), Flag.TOO_FEW),
        )
        share = safe_divide(design.inside, distinct.counts[distinct.index])
        return rule.take(distinct.index, share), axis_widths(scale) if chosen else scale


def _is_pooled(n: int, d: int, kernel: Kernel, scale: Array | None) -> bool:
    return scale is None and is_plain_gaussian(kernel) and n > MAX_UNPOOLED.get(d, math.inf)


def _pooling_error(pooled: Operator, exact: Operator, nodes: Nodes, mass: Array) -> Array:
    """Pooled over exact sums, for rough weights. Scaling the targets by this cancels the error."""
    weights = nodes.counts[:, :1]
    for _ in range(_ROUGH_PASSES):
        weights *= safe_divide(mass[:, None], pooled(weights))
    ratio = safe_divide(pooled(weights), exact(weights[nodes.index] * nodes.share[:, None]))[:, 0]
    return jnp.where(ratio > 0, ratio, 1)


def _exact_for_constants(
    design: Design, points: Array, variance: Array, weights: Array, *changes: Array
) -> tuple[Array, ...]:
    """If the sample spans a finite domain, give any missed volume to the least sure weights."""
    below, above = stops_short((points.min(0), points.max(0)), (design.lower, design.upper))
    spanned, size = ~(below | above).any(), design.upper - design.lower
    if design.region is not None:
        spanned, size = jnp.array(True), design.region[1].sum()
    shares = jnp.where(spanned, variance / variance.sum(), 0)
    missed = jnp.prod(jnp.where(spanned, size, 0)) - weights.sum()
    return weights + shares * missed, *(c - shares[:, None] * c.sum(0) for c in changes)


def _polish_in_box(
    method: Balanced, design: Design, points: Array, columns: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """`fit_polynomials` in the design's box, if that is finite and the sample fills it."""
    finite = jnp.isfinite(design.upper - design.lower).all()
    lower = jnp.where(finite, design.lower, points.min(0))
    sides = jnp.where(finite, design.upper, points.max(0)) - lower
    size = jnp.prod(sides)

    t = 2 * (points - lower) / sides - 1
    fitted, missed, filled = fit_polynomials(
        t, columns / size, variance, method.polynomials, method.noise_budget
    )
    # Not a branch, which has no gradient once it is batched.
    filled &= finite
    return jnp.where(filled, fitted * size, columns), jnp.where(filled, missed * size, 0), filled
