"""The rule for each kind of target: from the weights for volume, or by matching means."""

import dataclasses
import math

import numpy as np

from jaxkint.inputs.design import BLOCKS, block_by_group, kept_rows
from jaxkint.numerics import Numbers, held, matmul, namespace, safe_divide, safe_sqrt, scramble
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, flag_if
from jaxkint.weights.matching import Match

# A target is reached when the weights are worth this many points, which skewed values need for an
# error bar, and when all but this share of it lies among the points.
_MIN_EFFECTIVE_POINTS = 25
_MAX_MISSING_MASS = 0.03
# Past the points by this share of their range is far away.
_NEAR = 0.1


def under_density(rule: Rule, density: Numbers, mass: Numbers) -> Rule:
    """The rule for volume times a `density` ``(n,)``, whose integral over the domain is `mass`."""
    xp = namespace(rule, density, mass)
    # The edge is judged by the mass that is found, and a few levels of a covariate are enough.
    flag_levels: dict = {
        flag: level for flag, level in rule.flag_levels.items() if flag != Flag.EDGE
    }
    code = rule.code & ~np.int32(Flag.TOO_FEW)
    rule = dataclasses.replace(rule, flag_levels=flag_levels, code=code).times(density)
    finite = dataclasses.replace(rule, weights=xp.where(xp.isinf(rule.weights), 0, rule.weights))
    found, error, _ = finite.apply(xp.ones_like(density))
    short = ~(mass - found < _MAX_MISSING_MASS * mass + 3 * error)
    return rule.flagged(flag_if(short, Flag.UNREACHED))


def unreached_share(
    found: Match, points: Numbers, used: Numbers, nodes: Numbers, shares: Numbers
) -> Numbers:
    """The share of the target that lies past every point: on some column, or in density ratio.

    It is zero unless it matters.
    """
    xp, n = namespace(found, points, nodes), used.sum()
    own = xp.concatenate([points, found.clear_log_ratios[0][:, None]], axis=1)
    others = xp.concatenate([nodes, found.clear_log_ratios[1][:, None]], axis=1)
    lowest = xp.where(used[:, None], own, np.inf).min(0)
    highest = xp.where(used[:, None], own, -np.inf).max(0)
    slack = 1e-9 + _NEAR * (highest - lowest)
    past = matmul(shares, ((others < lowest - slack) | (others > highest + slack)) * 1.0)
    # With no shift, 2 / n of a column is past its ends. Chance adds to that.
    chance = (2 + math.log(len(past))) * (2 / n + matmul(shares, shares))
    # A level that no point has is wholly unknown, so it matters unless it is too rare to be seen.
    tolerated = xp.where(highest > lowest, xp.maximum(chance, _MAX_MISSING_MASS), 1.5 / n)
    return xp.where(past > tolerated, past, 0).max()


def rule_of_match(found: Match, unreached: Numbers, groups: Numbers) -> Rule:
    """Leaving a block out moves a weighted average by the block's sum of weighted deviations."""
    weights = found.weights
    block = block_by_group(groups, (scramble(np.arange(len(weights))) % BLOCKS).astype(np.int32))
    moves = -weights[:, None] * ~kept_rows(block, BLOCKS)[:, 1:] * (BLOCKS / (BLOCKS - 1))
    code = flag_if(unreached > 0, Flag.UNREACHED)
    return Rule(weights, moves, found.imbalance[:, None], {}, code).normalised()


def with_noise_of_sample(rule: Rule, shares: Numbers) -> Rule:
    """For a target of rows with these `shares`, whose values vary as the weighted points' do."""
    growth = safe_sqrt(1 + safe_divide((shares**2).sum(), held(rule.weights)))
    return dataclasses.replace(rule, replicates=rule.replicates * growth[:, None])


def of_few_points(rule: Rule) -> Numbers:
    """The flag for weights that rest on few points."""
    weights = namespace(rule).where(abs(rule.weights) == np.inf, 0, rule.weights)
    shares = safe_divide(weights, weights.sum())
    return of_effective_size(safe_divide(1, matmul(shares, shares)), len(weights))


def of_effective_size(size: Numbers, n: int) -> Numbers:
    """The flag for n points that are worth only so many. A small sample may lose half its worth."""
    return flag_if(~(size >= min(_MIN_EFFECTIVE_POINTS, n / 2)), Flag.UNREACHED)
