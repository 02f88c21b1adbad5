"""Do the draws belong to the density? Every stage assumes so, and would be confidently wrong."""

from collections.abc import Callable

import numpy as np
from scipy import special

from jaxkint.posterior.chains import mean_error
from jaxkint.posterior.modes import Mode, radial_correlation

# Chances of a false flag. Draws straight from the sampler can only have failed to converge.
FALSE_ALARM = 0.015
FALSE_ALARM_FROM_SAMPLER = 5e-4
# With fewer effective draws the tests mean nothing, and the error bar is flagged instead.
MIN_EFFECTIVE_SIZE = 40
_MAX_RADIAL_CORRELATION = 0.3
_COLUMNS_AT_ONCE = 64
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


def worst_deviation(features: np.ndarray) -> float:
    """The largest z-score among columns that should average zero, allowing for their skew."""
    worst = 0.0
    for start in range(0, features.shape[1], _COLUMNS_AT_ONCE):
        some = features[:, start : start + _COLUMNS_AT_ONCE]
        centred = some - some.mean(0)
        squares = centred * centred
        error = mean_error(some) + 1e-9
        t = some.mean(0) / error
        # Hall's cubic transformation removes the first effect of skewness on a t statistic.
        a = np.mean(squares * centred, axis=0) * error / (3 * squares.mean(0) ** 2 + 1e-100)
        worst = max(worst, float(np.abs(t + a * t**2 + a**2 * t**3 / 3 + a / 2).max()))
    return worst


def is_off_centre(features: np.ndarray, false_alarm: float) -> bool:
    """Whether some column's mean is further from zero than chance allows."""
    return worst_deviation(features) > -special.ndtri(false_alarm / (2 * features.shape[1]))


def breaks_stein_identities(mode: Mode, scores: np.ndarray, false_alarm: float) -> bool:
    """Under its own density a score averages 0, and its product with the position -1."""
    whitened, weight = mode.frame.whiten_scores(scores), mode.membership[:, None]
    shifts = mode.frame.along_axes(whitened)
    scales = mode.frame.along_axes(mode.z) * shifts + 1
    overall = np.sum(mode.z * whitened + 1, axis=1)
    # A wrong Jacobian moves the draws more than it scales them, so shifts get most of the power.
    return is_off_centre(weight * shifts, 0.9 * false_alarm) or is_off_centre(
        weight * np.c_[scales, overall], 0.1 * false_alarm
    )


def has_wrong_sign(mode: Mode) -> bool:
    """Whether the density grows away from the centre of the draws."""
    rows = mode.distinct
    return radial_correlation(mode.points[rows], mode.log_density[rows]) > _MAX_RADIAL_CORRELATION


def stops_short(mode: Mode, scores: np.ndarray, false_alarm: float) -> bool:
    """Whether the draws end where the density goes on.

    Past any cut in a real tail, (distance past the cut) * (inward score) averages 1 and is
    nearly exponential. Against a wall it is much smaller.
    """
    own = mode.membership > 0.5
    axes = slice(None, None, -(-mode.z.shape[1] // _MAX_AXES))
    t = mode.frame.along_axes(mode.z[own])[:, axes]
    g = mode.frame.along_axes(mode.frame.whiten_scores(scores[own]))[:, axes]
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


def meets_a_wall(mode: Mode, evaluate: Callable, rng: np.random.Generator) -> bool:
    """Whether the density falls off a cliff just beyond the outermost draws."""
    z, d = mode.z[mode.distinct], mode.z.shape[1]
    picked = np.eye(d)[:: -(-d // _MAX_AXES)]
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
