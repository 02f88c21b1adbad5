"""Do the draws belong to the density? Every stage assumes so, and would be confidently wrong."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxkint.posterior.chains import chance_of_means
from jaxkint.posterior.modes import Mode, radial_correlation
from jaxkint.posterior.reciprocal import reciprocal
from jaxkint.posterior.target import Target
from jaxkint.results.status import Flag

# Chances of a false flag. Draws straight from the sampler can only have failed to converge.
_FALSE_ALARM = 0.015
_FALSE_ALARM_FROM_SAMPLER = 5e-4
# Between this and a flag the draws may just be unlucky, so the stages still run.
_BEYOND_DOUBT = 1e-5
# With fewer effective draws the tests mean nothing, and the error bar is flagged instead.
_MIN_EFFECTIVE_SIZE = 40
# A mode with less of the draws than this needs effective draws only in proportion.
_MAJOR_SHARE = 0.2
_MAX_RADIAL_CORRELATION = 0.3
# Tails are tested on this many effective draws, along at most this many axes.
_TAIL_SIZES = (8, 16, 32)
_MAX_AXES = 32
# Walls are sought along rays from the outermost draws, this many deviations out.
_RAY_STEPS = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0])
_RANDOM_RAYS = 32
# A ray meets a wall when one step loses this many e-folds more than this multiple of the last.
_WALL_DROP, _WALL_STEEPENING = 20.0, 20.0
# It matters if the density just before it is within this many e-folds of the draw's.
_MAX_DESCENT = 5.0


class Verdict(NamedTuple):
    """The flags of a mode with the facts to quote, and whether the stages may still run."""

    faults: dict[Flag, str]
    may_reweight: bool


def check_mode(mode: Mode, target: Target, modes: int, rng: np.random.Generator) -> Verdict:
    """Run every check that applies to one of the target's `modes`."""
    share = mode.membership.sum() / len(target.points)
    if mode.effective_size < _MIN_EFFECTIVE_SIZE:
        if mode.effective_size >= _MIN_EFFECTIVE_SIZE * share / _MAJOR_SHARE:
            return Verdict({}, True)
        return Verdict({Flag.UNMIXED: f"about {mode.effective_size:.0f} effective draws"}, False)
    if _has_wrong_sign(mode):
        return Verdict({Flag.MISMATCH: "it rises away from the draws: is its sign flipped?"}, False)
    if target.evaluate is not None and _meets_a_wall(mode, target.evaluate, rng):
        return Verdict({Flag.WALL: "the density drops to zero just past the draws"}, False)

    false_alarm = (_FALSE_ALARM_FROM_SAMPLER if target.from_sampler else _FALSE_ALARM) / modes
    scores = mode.scores
    if scores is None:
        regression = reciprocal(mode, rng)
        chance, scores = regression.chance if regression.is_close else 1.0, regression.scores
    else:
        chance = _chance_of_scores(mode, scores)
    if scores is not None and _stops_short(mode, scores, false_alarm / 3):
        return Verdict({Flag.WALL: "the draws stop where the density goes on"}, False)
    if chance < false_alarm:
        causes = "a missing Jacobian, other data, a hard edge, or unconverged draws"
        return Verdict({Flag.MISMATCH: causes}, chance > _BEYOND_DOUBT)
    return Verdict({}, True)


def _chance_of_scores(mode: Mode, scores: np.ndarray) -> float:
    """The p-value of Stein's identities: a score averages 0, and times the position, -1."""
    whitened, weight = mode.frame.whiten_scores(scores), mode.membership[:, None]
    shifts = mode.slopes(scores)
    scales = mode.t * shifts + 1
    overall = np.sum(mode.z * whitened + 1, axis=1)
    # A wrong Jacobian moves the draws more than it scales them, so shifts get most of the power.
    return min(
        chance_of_means(weight * shifts) / 0.9,
        chance_of_means(weight * np.c_[scales, overall]) / 0.1,
    )


def _has_wrong_sign(mode: Mode) -> bool:
    """Whether the density grows away from the centre of the draws."""
    rows = mode.distinct
    return radial_correlation(mode.points[rows], mode.log_density[rows]) > _MAX_RADIAL_CORRELATION


def _stops_short(mode: Mode, scores: np.ndarray, false_alarm: float) -> bool:
    """Whether the draws end where the density goes on.

    Past any cut in a real tail, (distance past the cut) * (inward score) averages 1 and is
    nearly exponential. Against a wall it is much smaller.
    """
    own = mode.membership > 0.5
    axes = slice(None, None, -(-mode.z.shape[1] // _MAX_AXES))
    t = mode.t[own][:, axes]
    g = mode.slopes(scores)[own][:, axes]
    t, g = np.c_[t, -t], np.c_[g, -g]
    order = np.argsort(t, axis=0)
    for effective in _TAIL_SIZES:
        k = int(effective * len(t) / mode.effective_size)
        if 8 * k > len(t):
            break
        tail, slope = (np.take_along_axis(a, order[: k + 1], axis=0) for a in (t, g))
        products = (tail[-1] - tail[:-1]) * slope[:-1]
        generous = np.maximum(products.mean(0) + products.std(0) / np.sqrt(effective), 0)
        # Noise in the scores widens the law of the mean, as fewer draws would.
        noise = np.mean(((tail[-1] - tail[:-1]) * (slope[:-1] - slope.mean(0))) ** 2, axis=0)
        shape = effective / (1 + 4 * noise)
        chance = special.gammainc(shape, shape * generous)
        if chance.min() < false_alarm / (t.shape[1] * len(_TAIL_SIZES)):
            return True
    return False


def _meets_a_wall(mode: Mode, evaluate: Callable, rng: np.random.Generator) -> bool:
    """Whether the density falls off a cliff just beyond the outermost draws."""
    z, d = mode.z[mode.distinct], mode.z.shape[1]
    picked = 1.0 * (np.arange(0, d, -(-d // _MAX_AXES))[:, None] == np.arange(d))
    axes = picked if mode.frame.factor.ndim == 1 else picked @ mode.frame.factor
    directions = np.r_[axes, -axes, rng.normal(size=(_RANDOM_RAYS * (d > 1), d))]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    starts = z[np.argmax(z @ directions.T, axis=0)]
    rays = starts[:, None] + np.r_[0, _RAY_STEPS][:, None] * directions[:, None]
    values = evaluate(mode.frame.colour(rays.reshape(-1, d))).reshape(len(rays), -1)
    values = np.maximum(np.nan_to_num(values - values[:, :1], nan=-np.inf), -1e30)
    drops = -np.diff(values, axis=1)
    before = np.abs(np.c_[np.zeros(len(rays)), drops[:, :-1]])
    cliff = drops > _WALL_DROP + _WALL_STEEPENING * before
    # On the first step there is no earlier slope, so a cliff must also be followed by a floor.
    cliff[:, 0] &= (drops[:, 1] < drops[:, 0] / _WALL_STEEPENING) | (drops[:, 0] > 1e20)
    return bool(np.any(cliff & (values[:, :-1] > -_MAX_DESCENT)))
