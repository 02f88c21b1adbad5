"""One mode's weights: smoothed, calibrated, and the one set that serves typical questions best."""

from typing import NamedTuple

import numpy as np

from jaxkint.linalg import solve_lower
from jaxkint.loops import take
from jaxkint.numerics import Numbers, namespace, safe_divide, thinning
from jaxkint.posterior.features import shared_features
from jaxkint.posterior.gaussian import can_fit_matrix, damped, whitener
from jaxkint.posterior.mode import Mode
from jaxkint.posterior.smoothing import can_smooth, smooth
from jaxkint.posterior.stein import Directions
from jaxkint.posterior.transport.layer import normal_log_density
from jaxkint.posterior.transport.start import leadership
from jaxkint.posterior.transport.train import ScoredDraws
from jaxkint.results.replicates import Replicated, replicated_mean
from jaxkint.weights.calibration import Weighting, calibrate

EQUAL, SMOOTHED, CALIBRATED = range(3)
_TYPICAL_AXES = 12
# The coordinates that get features as scale parameters: most models have a noise and a group scale.
_LEADERS = 2
# An error this far below the plain average's counts as none, or one exact answer would decide.
_NEGLIGIBLE_ERROR = 3e-3
# The effective draws of lowest density that stand for the tail beyond them all: one at each end
# of each axis, up to this many and this share.
_MAX_OUTERMOST, _MAX_OUTERMOST_SHARE = 16, 0.03


class ModeWeights(NamedTuple):
    """The sets that each question chooses among, and the best that is not negative."""

    smoothed: Weighting | None
    calibrated: Weighting | None
    best: Numbers
    #: Which kind `best` is.
    stage: Numbers


def weigh(
    mode: Mode, rows: ScoredDraws, directions: Directions | None, defect: Numbers, smoothing: bool
) -> ModeWeights:
    """From the standardised `rows`, in the widest type. Calibration needs `directions`."""
    xp, equal, (d, n) = namespace(rows), mode.layout.weights, rows.points.shape
    typical = _typical_questions(rows.points, equal)
    plain = replicated_mean(equal, typical)
    options, errors, stages = [equal[None]], [plain.stderr[None]], [EQUAL]

    def offer(found: Replicated, weights: Numbers, stage: int) -> None:
        options.append(weights)
        errors.append(xp.where(found.agrees_with(plain).all(1)[:, None], found.stderr, np.inf))
        stages.extend([stage] * len(weights))

    smoothed = calibrated = None
    if smoothing and can_smooth(d, n):
        image = take(mode.maps, 0).at(mode.draws.x)
        log_density = mode.log_density - image.log_density + normal_log_density(image.z)
        log_density = xp.where(image.log_density > -1e30, log_density, -np.inf)
        smoothed = smooth(image.z, log_density, equal, mode.count)
        offer(smoothed.apply(typical), smoothed.maps[:, 0], SMOOTHED)
    if directions is not None and can_fit_matrix(d, n // 2):
        x, whiten = rows.points, whitener(rows.points, damped(equal, rows.points))
        g = solve_lower(whiten, rows.scores, transposed=True)
        slopes = directions.slopes(np.eye(d, dtype=x.dtype), rows.scores)
        first = xp.argsort(-leadership(x, rows.scores, damped(equal, x)))[:_LEADERS]
        leaders = solve_lower(whiten, np.eye(d, dtype=x.dtype))[first]
        features, sizes = shared_features(whiten @ x, g, x, slopes, leaders, equal)
        if sizes:
            share = xp.minimum(min(2 * d, _MAX_OUTERMOST) * mode.outer_draw, _MAX_OUTERMOST_SHARE)
            ordered = xp.sort(mode.log_density)
            outermost = (mode.log_density <= xp.quantile(ordered, share)) & (
                mode.log_density < ordered[n // 16]
            )
            calibrated, positive = calibrate(features, sizes, equal, outermost)
            found = calibrated.apply(typical)
            found = found.with_bias(unresolved=positive @ typical.T - found.value, inexact=defect)
            offer(found, positive, CALIBRATED)
    scores = xp.log(xp.concatenate(errors) ** 2 + _NEGLIGIBLE_ERROR**2 / n).mean(1)
    best = xp.nan_to_num(scores, nan=np.inf).argmin()
    return ModeWeights(
        smoothed, calibrated, xp.concatenate(options)[best], xp.asarray(stages)[best]
    )


def _typical_questions(x: Numbers, weights: Numbers) -> Numbers:
    """Means, squares, tails and joint events, each standardised."""
    xp, t = namespace(x), x[thinning(len(x), _TYPICAL_AXES)]
    events = [t < -1.5, t > 0.75, t * xp.roll(t, 1, axis=0) > 0.3]
    questions = xp.concatenate([t, t * t, *events]).astype(weights.dtype)
    questions = questions - questions @ weights[:, None]
    return safe_divide(questions, xp.sqrt(questions**2 @ weights[:, None]))
