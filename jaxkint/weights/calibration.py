"""Calibration: the least change of equal weights that gives some features their known means.

An answer under these weights is the intercept of its regression on the features, so its held-out
residuals come from the same matrices (Deville and Särndal's regression estimator).
"""

from typing import NamedTuple

import numpy as np

from jaxkint.linalg import cholesky, solve_lower
from jaxkint.loops import each, iterate
from jaxkint.numerics import Numbers, namespace
from jaxkint.results.replicates import REPLICATES, SEGMENTS, Replicated

_POSITIVE_STEPS = 40
# The outermost points' residuals are summed in groups, so that they seldom cancel by chance.
_TAIL_GROUPS = 4


class Weighting(NamedTuple):
    """Several sets of weights for n points in blocks, and the linear maps to their errors.

    `maps` is ``(sets, 1 + SEGMENTS + probes, n)``: the weights, each block's sum of weighted
    held-out residuals, and probes whose sizes add up to what the points do not resolve.
    """

    maps: Numbers

    def apply(self, values: Numbers, growth: Numbers = 1.0) -> Replicated:
        """Estimates ``(sets, k)`` for `values` ``(k, n)``. The probes count `growth` times."""
        flat = values @ self.maps.reshape(-1, values.shape[1]).T
        sums = flat.reshape(len(values), len(self.maps), -1).swapaxes(0, 1)
        blocks, probed = sums[..., 1 : 1 + SEGMENTS], abs(sums[..., 1 + SEGMENTS :]).sum(-1)
        # Held-out residuals average to minus the bias that fitting on the same points brings.
        return Replicated.of(
            sums[..., 0], blocks, fitting=blocks.sum(-1), unresolved=growth * probed
        )


def calibrate(
    features: Numbers, sizes: list[int], equal: Numbers, outermost: Numbers
) -> tuple[Weighting, Numbers]:
    """Weights under which the first 1 + `size` features average (1, 0, 0, ...), for each size.

    Parameters
    ----------
    features
        Shape ``(p, n)``, each of unit mean square. The first is the constant 1.
    equal
        The weights to start from: equal, or zero for padding.
    outermost
        A mask of a few points to leave out together. How far that moves an answer shows how far
        the tail beyond all the points may.

    Returns
    -------
    The weights, of either sign; and the nearest ones ``(sizes, n)`` that are not negative.
    """
    xp, (p, n) = namespace(features), features.shape
    used = np.arange(p)[:, None] <= np.array(sizes)
    rooted = features * xp.sqrt(equal)
    runs = rooted.reshape(p, REPLICATES, -1).swapaxes(0, 1)
    grams = each(lambda run: run @ run.T, runs)
    # The least ridge that survives the rounding of the factorisation.
    ridge = (100 + p) * np.finfo(features.dtype).eps * (np.arange(p) > 0)
    gram = grams.sum(0) + np.diag(ridge).astype(features.dtype)

    def solve(factor: Numbers, right: Numbers) -> Numbers:
        # The leading rows of a Cholesky factor are the factor for the leading features.
        half = solve_lower(factor, right.reshape(p, -1)).reshape(p, -1, len(sizes)) * used[:, None]
        return solve_lower(factor, half.reshape(p, -1), transposed=True).reshape(right.shape)

    factor, target = cholesky(gram), used * (np.arange(p) == 0)[:, None].astype(features.dtype)
    weights = equal * (solve(factor, target).T @ features)

    def held_out(left_out: Numbers, parts: Numbers) -> Numbers:
        """For each part ``(parts, n)`` of some left-out points: its sum of weighted residuals."""
        own = (parts[:, None] * weights).reshape(-1, n)
        fitted = solve(cholesky(gram - left_out), features @ own.T).T @ features
        return (own - fitted * equal * ~parts.any(0)).reshape(len(parts), len(sizes), n)

    blocks = (np.arange(n) * SEGMENTS // n == np.arange(SEGMENTS)[:, None]).reshape(
        REPLICATES, -1, n
    )
    residuals = each(held_out, grams, blocks).reshape(SEGMENTS, len(sizes), n)
    few = xp.argsort(~outermost)[: n // REPLICATES]
    outer = rooted[:, few] * outermost[few]
    group = (outermost.cumsum() - 1) * _TAIL_GROUPS // xp.maximum(outermost.sum(), 1)
    tail = held_out(outer @ outer.T, outermost & (group == np.arange(_TAIL_GROUPS)[:, None]))
    maps = xp.concatenate([weights[None], residuals, tail]).swapaxes(0, 1)

    def ascend(step: Numbers, state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        # Accelerated ascent on the dual, whose curvature the full Gram matrix bounds.
        ahead = state[0] + step / (step + 3) * (state[0] - state[1])
        shortfall = target - features @ (equal * xp.maximum(ahead.T @ features, 0)).T
        return ahead + solve(factor, shortfall), state[0]

    dual = iterate(_POSITIVE_STEPS, ascend, (solve(factor, target),) * 2)[0]
    positive = equal * xp.maximum(dual.T @ features, 0)
    return Weighting(maps), positive / positive.sum(1, keepdims=True)
