"""One mode's mass from new density values: a bridge between weighted draws and Sobol points."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from jaxkint.inputs.design import BLOCKS
from jaxkint.posterior.gaussian import (
    Gaussian,
    fit_gaussian,
    fit_to_scores,
    sobol_normal,
    tail_damping,
)
from jaxkint.posterior.modes import Mode
from jaxkint.posterior.replicates import squared_error_of
from jaxkint.results.rule import jackknife_variance
from jaxkint.results.status import Flag

SCRAMBLES = 8
_ITERATIONS = 20
_LOG_ODDS = (-1.5, 0.0, 1.5)
_SHRINKAGES = (0.0, 0.1, 0.5, 1.0)
_ROWS_FITTED = 16384
# The bridge needs this many effective draws where the Gaussian has its mass.
_MIN_OVERLAP = 3.0


@dataclass(frozen=True, eq=False)
class LogMass:
    """The log of a mode's unnormalised mass."""

    #: The estimate, then its value under each further column of the weights.
    values: np.ndarray
    #: The variance that does not come from the draws.
    variance: float
    #: Why the error bar cannot be trusted, if it cannot.
    doubt: str = ""


def mass_faults(masses: list[LogMass]) -> dict[Flag, str]:
    """The flag for the first mass that is in doubt, if any."""
    doubts = [mass.doubt for mass in masses if mass.doubt]
    return {Flag.ROUGH_MASS: doubts[0]} if doubts else {}


def bridge_log_mass(
    mode: Mode, weights: np.ndarray, evaluate: Callable, evaluations: int, rng: np.random.Generator
) -> LogMass:
    """Meng and Wong's estimator, with both of its averages taken far better than at random."""
    size, d = evaluations // (2 * SCRAMBLES), mode.points.shape[1]
    # Mirror images cancel the skewness of the density, which is most of its gap from a Gaussian.
    standard = sobol_normal(d, size, SCRAMBLES, rng)
    standard = np.stack([standard, -standard], axis=1).reshape(-1, d)
    part = np.tile(np.arange(2 * size) // 2 * BLOCKS // size, SCRAMBLES)
    block = mode.block
    fit = _best_fit(mode, block)

    # Each block of draws, and its share of the new points, meets a law fitted without it.
    new = np.empty_like(standard)
    at_draws, at_new = mode.log_density.copy(), np.empty(len(standard))
    for b in range(BLOCKS):
        law = fit(weights[:, 1 + b])
        new[part == b] = law.colour(standard[part == b])
        at_new[part == b] = -law.log_density(new[part == b])
        at_draws[block == b] -= law.log_density(mode.points[block == b])
    at_new += np.nan_to_num(evaluate(new), nan=-np.inf, neginf=-np.inf) + mode.log_membership(new)

    start = np.median(at_draws[mode.distinct])
    level = functools.reduce(
        lambda level, _: _bridge(at_draws, weights[:, :1], at_new, level, 0.0)[0][0],
        range(_ITERATIONS),
        start,
    )
    # Whichever average is the more accurate should bear more of the mismatch between the laws.
    tries = [_bridge(at_draws, weights, at_new, level, odds) for odds in _LOG_ODDS]
    values, variance = min(tries, key=lambda found: found[1] + squared_error_of(found[0])[0])
    # The smallest of several error bars is too small, by about its gap to the even bridge.
    variance += (values[0] - level) ** 2 / 4
    overlap = special.expit(level - at_draws) @ weights[:, 0] * mode.effective_size
    doubt = "the draws are too far from any Gaussian" if overlap < _MIN_OVERLAP else ""
    return LogMass(values, variance, doubt)


def _bridge(
    at_draws: np.ndarray, weights: np.ndarray, at_new: np.ndarray, level: float, odds: float
) -> tuple[np.ndarray, float]:
    """The estimate for each column of weights, and its variance from the new points.

    The inputs are log p - log q. Any `level` is valid, and the log mass itself is best.
    """
    tiny = np.finfo(float).tiny
    top = special.expit(at_new - level + odds).reshape(SCRAMBLES, -1).mean(1) + tiny
    bottom = np.maximum(special.expit(level - odds - at_draws) @ weights, tiny)
    without_one = np.log((top.sum() - top + tiny) / (SCRAMBLES - 1))
    return level - odds + np.log(top.mean() / bottom), float(jackknife_variance(without_one))


def _best_fit(mode: Mode, block: np.ndarray) -> Callable[[np.ndarray], Gaussian]:
    """The way to fit a Gaussian under which the density ratio varies least on unseen draws."""
    rows = slice(None, None, -(-len(block) // _ROWS_FITTED))
    points, damping = mode.points[rows], tail_damping(mode.points[rows])
    fits: list[Callable] = [
        functools.partial(fit_gaussian, points, shrinkage=s) for s in _SHRINKAGES
    ]
    if mode.scores is not None:
        fits.append(functools.partial(fit_to_scores, points, mode.scores[rows]))
    held_out = (block[rows] % 3 == 1) & (mode.membership[rows] > 0.5)

    def spread(fit: Callable) -> float:
        law = fit(damping * mode.membership[rows] * ~held_out)
        ratio = mode.log_density[rows][held_out] - law.log_density(points[held_out])
        return float(np.mean(np.abs(ratio - np.median(ratio))))

    best = min(fits, key=spread) if held_out.any() else fits[0]
    return lambda weights: best(damping * np.maximum(weights[rows], 0))
