"""Do the draws belong to the density? Every method assumes so, and would be confidently wrong."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxkint.loops import in_chunks
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.bridge import Bridge
from jaxkint.posterior.chains import effective_size, z_scores
from jaxkint.posterior.cuts import has_large_modes, has_stray_mode, projections
from jaxkint.posterior.jumps import MAX_DEFECT
from jaxkint.posterior.mode import Mode, evaluated, some_axes
from jaxkint.posterior.reciprocal import CLOSE
from jaxkint.posterior.stein import Directions
from jaxkint.results.tails import MIN_EFFECTIVE_SIZE

# Chances of a false flag. Draws straight from the sampler can only have failed to converge.
FALSE_ALARM, FALSE_ALARM_FROM_SAMPLER = 0.01, 5e-4
# Between this and a flag the draws may just be unlucky, so the answers still use the density.
_BEYOND_DOUBT = 1e-5
# A mode with less of the draws than this needs effective draws only in proportion.
_MAJOR_SHARE = 0.2
# New points from a map with a misfit below this are near the draws.
_NEAR = 0.5
# This share of the draws is too many for chance, if it lies where the density has no mass.
_LOW_SHARE = 0.02
# This many new points must have no density, and this many draws make the edge of the sample.
_LOST_POINTS, _EDGE_DRAWS = 8, 16
# Users write minus infinity, NaN or a huge negative number for no density.
_NO_DENSITY = 1e5
# In standard deviations past the outermost draw.
_JUST_PAST = 1.0


class Findings(NamedTuple):
    """What is wrong with one mode, if anything."""

    unmixed: Numbers
    flipped: Numbers
    #: New points near the draws have no density.
    wall: Numbers
    #: The draws end sharply, or thin out too soon, where the density goes on.
    cut_off: Numbers
    narrow: Numbers
    mismatch: Numbers
    clear_mismatch: Numbers
    other_modes: Numbers


def check_mode(
    mode: Mode,
    bridge: Bridge,
    directions: Directions | None,
    defect: Numbers,
    evaluate: Callable | None,
    *,
    share: Numbers,
    false_alarm: float,
    searched: bool,
) -> Findings:
    """Test a mode that holds `share` of the draws. `searched` says if others were looked for."""
    xp, (level, misfit) = namespace(mode), mode.level_and_misfit
    testable, close = mode.count >= MIN_EFFECTIVE_SIZE, misfit < CLOSE
    unmixed = ~testable & (mode.count < MIN_EFFECTIVE_SIZE * share / _MAJOR_SHARE)
    # Under a fitted law or any other, the draws of higher density are the more central ones.
    central = -xp.minimum(abs(mode.draws.x), 5).sum(0)
    flipped = testable & ~close & (xp.corrcoef(central, mode.log_density)[0, 1] < -0.5)

    wall, (placed, importance, at_new) = np.False_, mode.proposals
    if at_new is not None:
        of_new = evaluated(importance / importance.mean(), at_new.shape[1]).reshape(at_new.shape)
        # Far out, a steep density is as low as none.
        reach = abs(mode.draws.x).max(1, keepdims=True) + _JUST_PAST
        near = (abs(evaluated(placed.x, at_new.shape[1])) < reach).all(0).reshape(at_new.shape)
        lost = near & ~(at_new > level - _NO_DENSITY)
        wall = (misfit < _NEAR) & (xp.sum(of_new * lost) >= _LOST_POINTS)
    short, sharp = _stops_short(mode, level, xp.maximum(1 - misfit / CLOSE, 0), false_alarm / 4)

    z = mode.z_scores(bridge) * (close | (at_new is not None))
    tests = 2 * len(z)
    if directions is not None:
        by_scores, trusted = _z_from_scores(mode, directions), defect < MAX_DEFECT
        z, tests = xp.concatenate([z * ~trusted, by_scores * trusted]), 2 * len(by_scores)
    worst = xp.nan_to_num(abs(z)).max()
    mismatch = worst > -special.ndtri(false_alarm * 3 / 4 / tests)
    clear = worst > -special.ndtri(_BEYOND_DOUBT / tests)

    stranded = _lie_too_low(mode, bridge)

    return Findings(
        unmixed,
        flipped,
        testable & wall,
        testable & short & sharp,
        testable & short & ~sharp,
        testable & mismatch | stranded,
        testable & clear | stranded,
        _has_other_modes(mode, directions, evaluate, searched),
    )


def _lie_too_low(mode: Mode, bridge: Bridge) -> Numbers:
    """Whether many draws have so little density that the whole of their box could not hold them."""
    xp, x = namespace(mode), mode.draws.x
    log_volume = xp.log((x.max(1) - x.min(1))[:, None] * mode.target.scale).sum()
    low = xp.quantile(mode.log_density, _LOW_SHARE)
    return low + log_volume - bridge.log_mass.value < math.log(_LOW_SHARE * _BEYOND_DOUBT)


def _z_from_scores(mode: Mode, directions: Directions) -> Numbers:
    """Of Stein's identities: a score averages 0, and times the position, -1."""
    xp, x, weights = namespace(mode), mode.draws.x, mode.layout.weights

    def along(axes: Numbers) -> Numbers:
        slopes = directions.slopes(
            (axes[:, None] == np.arange(len(x))).astype(x.dtype), mode.scores
        )
        # A bounded field, so that the feature has the moments that its test needs.
        field = xp.tanh(x[axes] / 2)
        scales = 2 * field * slopes + 1 - field**2
        return xp.stack([z_scores(slopes, weights), z_scores(scales, weights)], axis=1)

    overall = (x * mode.scores).sum(0, keepdims=True) + len(x)
    each = in_chunks(along, x.shape[1], xp.arange(len(x)))
    return xp.concatenate([each.ravel(), z_scores(overall, weights)])


def _stops_short(
    mode: Mode, level: Numbers, belief: Numbers, false_alarm: float
) -> tuple[Numbers, Numbers]:
    """Whether too many new points lie past the last draw on some axis, and whether at a sharp edge.

    Each counts for at most its share of the target, times the `belief` in q if it has no value. If
    draws and points follow one law, each next outermost one is a new point by a fixed chance, so
    their number is geometric.
    """
    xp, (placed, importance, at_new) = namespace(mode), mode.proposals
    x, new = some_axes(mode.draws.x), some_axes(placed.x)
    importance = importance / importance.mean()
    worth = xp.where(placed.log_density < np.inf, belief, 0.0) * importance
    if at_new is not None:
        new, importance = (evaluated(a, at_new.shape[1]) for a in (new, importance))
        worth = xp.nan_to_num(xp.exp(xp.minimum(at_new - level, 0))).ravel() * importance
    count = xp.minimum(effective_size(xp.minimum(x * x, 9), mode.layout.weights).min(), mode.count)
    ordered, new = xp.sort(xp.concatenate([x, -x]), axis=1), xp.concatenate([new, -new])
    edge = min(_EDGE_DRAWS, x.shape[1] // 4)
    beyond, near = ((new < ordered[:, k, None]) @ worth for k in (0, edge))
    short = beyond * xp.log1p(count / len(worth)) > np.log(len(new) / false_alarm)
    sharp = (near - beyond) / len(worth) < 2.5 * edge / x.shape[1]
    return short.any(), (short & sharp).sum() > (short & ~sharp).sum()


def _has_other_modes(
    mode: Mode, directions: Directions | None, evaluate: Callable | None, searched: bool
) -> Numbers:
    xp, x = namespace(mode), mode.draws.x
    z = x if directions is None or directions.whiten is None else directions.whiten @ x
    rows = xp.concatenate([x, projections(x, z)])
    values = None if evaluate is None else lambda points: evaluate(points)[0]
    stray = has_stray_mode(x, rows, mode.log_density, values)
    if searched:
        return stray
    return stray | has_large_modes(xp.concatenate([rows, mode.log_density[None].astype(x.dtype)]))
