"""One mode's mass from new density values: a bridge between weighted draws and Sobol points."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from jaxkint.design import BLOCKS
from jaxkint.posterior.gaussian import (
    Gaussian,
    fit_gaussian,
    fit_to_scores,
    sobol_normal,
    tail_damping,
)
from jaxkint.posterior.modes import Mode
from jaxkint.rule import jackknife_variance
from jaxkint.status import Flag

SCRAMBLES = 8
_ITERATIONS = 50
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
    size = evaluations // SCRAMBLES
    standard = sobol_normal(mode.points.shape[1], size, SCRAMBLES, rng)
    part = np.tile(np.arange(size) * BLOCKS // size, SCRAMBLES)
    block = np.argmin(mode.kept[:, 1:], axis=1)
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

    odds = np.log(mode.membership.sum() / len(new))
    level, tiny = np.median(at_draws[mode.distinct]), np.finfo(float).tiny
    for _ in range(_ITERATIONS):
        top = special.expit(at_new - level + odds).reshape(SCRAMBLES, -1).mean(1) + tiny
        bottom = np.maximum(special.expit(level - odds - at_draws) @ weights, tiny)
        values = level + np.log(top.mean() / bottom) - odds
        level, previous = values[0], level
        if abs(level - previous) < 1e-6:
            break
    without_one = np.log((top.sum() - top + tiny) / (SCRAMBLES - 1))
    overlap = bottom[0] * mode.effective_size
    doubt = "the draws are too far from any Gaussian" if overlap < _MIN_OVERLAP else ""
    return LogMass(values, float(jackknife_variance(without_one)), doubt)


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
