"""The default method: weights that integrate the kernel itself correctly."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkint.bandwidth.local import local_bandwidth
from jaxkint.bandwidth.scale import axis_widths, to_kernel_frame, volume
from jaxkint.design import Design, find_distinct, kept_rows, scattered_blocks
from jaxkint.kernels import Kernel
from jaxkint.methods.base import TOLERATED_SHARE, Method
from jaxkint.methods.box import box_moments, is_round
from jaxkint.methods.passes import EXTRA_SUMS, PASSES, balance
from jaxkint.methods.polynomials import fit_polynomials
from jaxkint.numerics import safe_divide
from jaxkint.rule import Rule, jackknife_bias
from jaxkint.status import Flag, flag_if
from jaxkint.sums.operator import kernel_operator

# A point is at the sample's edge when its neighbours' centre is this many bandwidths off.
_EDGE_SHIFT = 0.3
# The share of the edge points' weight that counts as error.
_EDGE_DOUBT = 0.1
# A point is alone when it makes up this share of the kernel sum at its own position.
_ALONE_SHARE = 0.5
# Below this there are too few points for the blocks of the error bar.
_MIN_POINTS = 16


class Balanced(Method):
    """The default: weights u such that ``sum_j u_j K_i(x_j)`` is the integral of each K_i.

    K_i is the kernel centred on point i, and its integral within the bounds is known. The first
    of the passes ``u <- u * b / (K u)`` is the paper's estimator with its own term kept, and
    the rest remove its smoothing bias. Unless a bandwidth is given, each point gets its own.
    In a box that the sample fills, the weights are then made exact for polynomials, and a few
    may turn negative; everywhere else they are positive.
    """

    def min_points(self, d: int) -> int:
        return max(_MIN_POINTS, 2 * d)

    def exact_pairs(self, n: int, d: int, kernel: Kernel, scale: Array | None) -> float:
        return float(n) ** 2 * (PASSES * (1 if kernel.positive_definite else 2) + EXTRA_SUMS)

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, Array]:
        distinct = find_distinct(design.points, design.inside)
        points, live = distinct.points, distinct.counts > 0
        n, d = points.shape
        chosen = scale is None
        if scale is None:
            scale, factor = local_bandwidth(
                distinct, design.lower, design.upper, may_tilt=is_round(kernel)
            )
            scale *= kernel.relative_width(d).astype(points.dtype)
        else:
            factor = jnp.ones_like(points[:, 0])

        z, unit_widths = to_kernel_frame(scale, points)
        widths = factor[:, None] * unit_widths
        mass, centre = jnp.ones_like(factor), jnp.zeros_like(z)
        if design.bounded:
            sides = (design.lower - points, design.upper - points)
            mass, centre = box_moments(kernel, scale, factor, *sides, separable=chosen)
        smooth = kernel_operator(kernel, z, widths, reused=True)
        counts = (kept_rows(scattered_blocks(jnp.arange(n)), blocks) & live[:, None]).astype(z.dtype)
        found = balance(kernel, smooth, z, widths, counts, mass * factor**d, centre)

        others = jnp.concatenate([found.weights[:, 1:], found.early[:, None]], axis=1)
        weights = found.weights[:, :1]
        columns = jnp.concatenate([weights, others - weights], axis=1) * volume(scale)
        missed, filled = jnp.zeros_like(factor), jnp.array(False)
        if design.bounded:
            columns, missed, filled = _polish_in_box(design, points, columns, found.doubt)

        weights, replicates, since_early = columns[:, 0], columns[:, 1:-1], columns[:, -1]
        edge = (found.shift > _EDGE_SHIFT**2) & ~filled
        alone = (found.own_share > _ALONE_SHARE) & ~filled
        probes = [jackknife_bias(replicates), since_early, missed, _EDGE_DOUBT * weights * edge]
        rule = Rule(
            weights,
            replicates,
            jnp.stack(probes, axis=1),
            {Flag.EDGE: edge / TOLERATED_SHARE, Flag.SPARSE: alone / TOLERATED_SHARE},
            flag_if(distinct.size < self.min_points(d), Flag.TOO_FEW),
        )
        share = safe_divide(design.inside, distinct.counts[distinct.index])
        return rule.take(distinct.index, share), axis_widths(scale) if chosen else scale


def _polish_in_box(
    design: Design, points: Array, columns: Array, doubt: Array
) -> tuple[Array, Array, Array]:
    """`fit_polynomials` in the design's box, if that is finite and the sample fills it."""
    finite = jnp.isfinite(design.upper - design.lower).all()
    lower = jnp.where(finite, design.lower, points.min(0))
    sides = jnp.where(finite, design.upper, points.max(0)) - lower
    size = jnp.prod(sides)

    def fit() -> tuple[Array, Array, Array]:
        fitted, missed, filled = fit_polynomials(2 * (points - lower) / sides - 1, columns / size, doubt)
        return jnp.where(filled, fitted * size, columns), jnp.where(filled, missed * size, 0), filled

    return lax.cond(finite, fit, lambda: (columns, jnp.zeros_like(doubt), jnp.array(False)))
