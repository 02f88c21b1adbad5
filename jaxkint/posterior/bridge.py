"""The identity between draws and new points, which gives the evidence and every expectation.

With l = log p - log Z - log q, any function g, and any odds s > 0,

    E_p[a g] = E_q[b g],   a = (1 + s) / (1 + s exp(l)),   b = a exp(l).

For g = 1 this is Meng and Wong's bridge, and fixes Z. Where q is close to p, a and b are close to
1: then E_q[g] needs no density values, and only b - 1 and a - 1 are left to average.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxkint.loops import iterate
from jaxkint.numerics import Numbers, namespace
from jaxkint.results.replicates import REPLICATES, SEGMENTS, Replicated, block_sums, replicated_mean

_NEWTON_STEPS = 24
# The odds follow the two samples' precisions, within limits that keep a and b bounded. The lower
# one falls further where the draws are fewer than the new points.
_ODDS = (1 / 16, 4.0)
# The bridge needs this many draws and new points where the two laws overlap.
_MIN_OVERLAP = 5.0


class Bridge(NamedTuple):
    """Both sides of the identity. Each half of the draws has the law fitted to the other."""

    #: a at each draw.
    at_draws: Numbers
    #: The weight of each proposal in E_q[b g], one set after another.
    at_proposals: Numbers
    #: Its weight in E_q[g].
    shares: Numbers
    log_mass: Replicated
    #: Two masses for each proposal: that which may lie past it, and that which is left to the
    #: draws where none may have fallen.
    missed: Numbers
    #: Its mass under p, if it lies where a diverging sampler did not go.
    unexplored: Numbers
    #: The mass that q may have where p has none, unseen.
    leak: Numbers
    #: Whether the two laws overlap too little for an error bar.
    rough: Numbers

    def correct(self, weights: Numbers, f: Numbers, g: Numbers, proposed: Numbers) -> Replicated:
        """The mean of each row of `f`, with the identity for `g` as a control variate.

        `g` is given at the draws, and as `proposed` at the proposals.
        """
        # Centred so that an error in Z has no effect, to first order.
        overlap = self.at_draws * weights
        centre = (g @ overlap / overlap.sum())[:, None]
        sets = block_sums((proposed - centre) * self.at_proposals, REPLICATES)
        found = both_sides(weights, f - self.at_draws * (g - centre), sets)
        sizes = abs(proposed - centre)
        # The sets may all agree on which side of a step their nearest points fall.
        tails = (sizes * (self.missed[0] + self.shares)).max(1) + sizes @ self.missed[1]
        reach = abs(g - centre).max(1) * (self.leak + self.rough)
        return found.with_bias(unresolved=reach + tails)


def both_sides(weights: Numbers, terms: Numbers, sets: Numbers) -> Replicated:
    """The average of `terms` over the draws, plus the sum over the `sets` of proposals."""
    # Each half has its own q, so its two sides differ from the other's and only their sum agrees.
    xp, halves = namespace(terms, sets), block_sums(sets, 2)
    moved = replicated_mean(weights, terms + 2 * xp.repeat(halves, len(weights) // 2, axis=-1))
    within = sets - xp.repeat(halves, REPLICATES // 2, axis=-1) / (REPLICATES // 2)
    noise = Replicated.of(moved.value, 0 * moved.errors[..., :SEGMENTS], within)
    return Replicated(terms @ weights + sets.sum(-1), moved.errors + noise.errors)


def bridge(
    weights: Numbers,
    at_draws: Numbers,
    at_new: Numbers,
    importance: Numbers,
    barred: Numbers = np.False_,
    outermost: Numbers = 0.0,
    count: Numbers = np.inf,
) -> Bridge:
    """From log p - log q at the draws, and at new points ``(REPLICATES, m)``.

    The new points are the first m of each set of proposals, whose `importance` weights under q
    have the same layout. `barred` marks new points where the sampler may have been unable to go.
    Where weights leave the draws' tails thin, one draw there stands for the mass `outermost`.
    The draws are worth `count` independent ones.
    """
    xp, m = namespace(at_draws, at_new), at_new.shape[1]
    of_new = importance[:, :m] / importance[:, :m].mean()
    at_new = xp.where(at_new < np.inf, at_new, -np.inf)

    def sides(level: Numbers, odds: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        a = (1 + odds) / (1 + odds * xp.exp(at_draws - level))
        b = (1 + odds) / (odds + xp.exp(level - at_new))
        slope = (a * (1 + odds - a)) @ weights + (of_new * b * (1 + odds - odds * b)).mean()
        return a, b, slope / (1 + odds) + 1e-30

    def solve(level: Numbers, odds: Numbers) -> Numbers:
        def step(k: Numbers, level: Numbers) -> Numbers:
            a, b, slope = sides(level, odds)
            # Newton's method on the log of the ratio, which is nearly linear far from the root.
            left, right = a @ weights + 1e-30, (of_new * b).mean() + 1e-30
            reach = 64 * 0.75**k
            return level - xp.clip(xp.log(left / right) * (left + right) / 2 / slope, -reach, reach)

        return iterate(_NEWTON_STEPS, step, level)

    level = solve(xp.median(at_draws), 1.0)
    a, b, _ = sides(level, 1.0)
    overlap = xp.minimum((a * (2 - a)) @ weights / weights.max(), (b * (2 - b)).sum())
    noise = (
        block_sums((a - a @ weights) * weights, REPLICATES).var(),
        (of_new * (b - 1)).mean(1).var(),
    )
    odds = xp.clip(
        (noise[1] / REPLICATES**2 + 1e-30) / (noise[0] + 1e-30),
        _ODDS[0] * xp.minimum(1 / (b.size * weights.max()), 1),
        # Meng and Wong's choice. Draws that seem to deserve more have missed a tail by chance.
        xp.minimum(count / b.size, _ODDS[1]),
    )
    # Such draws understate their own noise.
    odds = xp.where(outermost > 0, 1 / b.size, odds)
    level = solve(level, odds)
    a, b, slope = sides(level, odds)
    excess = of_new * (b - 1) / b.size
    padding = (0, 0), (0, importance.shape[1] - m)
    shares = importance / importance.sum()
    at_proposals = shares + xp.pad(excess, padding)
    log_mass = both_sides(weights, -a / slope, excess.sum(1) / slope)._replace(value=level)
    # Past an outermost point lies about as much again as it corrects. More than one draw's
    # chance would have shown in the draws.
    chance = xp.maximum(weights.max(), outermost)
    past = xp.minimum(of_new * abs(xp.expm1(at_new - level)) / b.size, chance)
    # Where b has levelled off, the draws carry the mass, if any of them fell there.
    left = past * (b * odds > (1 + odds) / 2)
    left = left * xp.exp(-left.sum() / chance)
    ratio = xp.exp(xp.minimum(at_new - level, math.log(b.size) / 2))
    left = left + barred * of_new * abs(ratio - 1) / b.size
    # Past thin tails the density is as smooth as before, which it is not past a divergence.
    unexplored = barred * (outermost == 0) * of_new * ratio / b.size
    missed = xp.pad(xp.stack([past, left]), ((0, 0), *padding))
    # The new points may all have missed a small place where the draws show more density.
    unmatched = -(a * xp.expm1(xp.minimum(at_new.max() - at_draws, 0))) @ weights
    log_mass = log_mass.with_bias(unresolved=xp.maximum(past.max(), unmatched) + left.sum())
    return Bridge(
        at_draws=a,
        at_proposals=at_proposals.ravel(),
        shares=shares.ravel(),
        log_mass=log_mass,
        missed=missed.reshape(2, -1),
        unexplored=xp.pad(unexplored, padding).ravel(),
        leak=xp.zeros_like(level),
        rough=~(overlap >= _MIN_OVERLAP),
    )
