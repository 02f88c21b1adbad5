"""From a target to weights: check each mode, run the stages on it, and weigh the modes."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from jaxkint.posterior.bridge import LogMass, bridge_log_mass, mass_faults
from jaxkint.posterior.calibration import calibrate
from jaxkint.posterior.chains import chain_order, first_occurrences, kept_in_blocks
from jaxkint.posterior.checks import check_mode
from jaxkint.posterior.features import Features, stein_features
from jaxkint.posterior.modes import Mode, find_modes
from jaxkint.posterior.reciprocal import reciprocal
from jaxkint.posterior.replicates import as_rule, plain_columns
from jaxkint.posterior.smoothing import smoothed_weights
from jaxkint.posterior.target import Target
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag

DEFAULT_EVALUATIONS = 4096
_MIN_EVALUATIONS_PER_MODE = 256


@dataclass(frozen=True, eq=False)
class Fit:
    """Everything about a posterior that its evidence needs."""

    target: Target
    modes: list[Mode]
    #: For each mode, the columns that `replicates` describes.
    weights: list[np.ndarray]
    stages: tuple[str, ...]
    faults: dict[Flag, str]

    def log_masses(self, evaluations: int, rng: np.random.Generator) -> list[LogMass]:
        """Of each mode, from this many new density values in all."""
        evaluate = self.target.evaluate
        pairs = zip(self.modes, self.weights, strict=True)
        if evaluate is None or evaluations == 0:
            return [reciprocal(mode, rng).log_mass(weights) for mode, weights in pairs]
        each = evaluations // len(self.modes)
        return [bridge_log_mass(mode, weights, evaluate, each, rng) for mode, weights in pairs]


def fit_posterior(target: Target, *, smooth: bool, calibration: bool) -> tuple[Fit, Rule, Rule]:
    """The fit, its rule, and the rule of the plain average."""
    rng = np.random.default_rng(0)
    n, order = len(target.points), chain_order(target.points)
    modes = find_modes(target, order, split=target.can_reweight)
    faults = dict(target.faults)
    reweight = target.can_reweight and Flag.ON_BOUND not in faults
    for mode in modes if reweight else ():
        verdict = check_mode(mode, target, len(modes), rng)
        faults, reweight = verdict.faults | faults, reweight and verdict.may_reweight

    stages: set[str] = set()
    weights = [
        _reweight(mode, smooth, calibration, stages, rng) if reweight else plain_columns(mode.kept)
        for mode in modes
    ]
    plain = np.empty_like(weights[0], shape=(n, weights[0].shape[1]))
    plain[order] = plain_columns(
        kept_in_blocks(np.ones(n), first_occurrences(target.points[order]))
    )
    columns, uncertain = plain, []
    if reweight:
        shares = np.ones((1, plain.shape[1]))
        if len(modes) > 1:
            stages.add("modes")
            evaluations = max(DEFAULT_EVALUATIONS, _MIN_EVALUATIONS_PER_MODE * len(modes))
            masses = Fit(target, modes, weights, (), faults).log_masses(evaluations, rng)
            shares = special.softmax([mass.values for mass in masses], axis=0)
            faults |= mass_faults(masses)
        if np.isfinite(shares).all():
            columns = np.zeros_like(plain)
            for mode, own, share in zip(modes, weights, shares, strict=True):
                columns[mode.rows] += own * share
            if len(modes) > 1:
                uncertain = [
                    _shift_towards(mode, own, columns) * share[0] * np.sqrt(mass.variance)
                    for mode, own, share, mass in zip(modes, weights, shares, masses, strict=True)
                ]
    used = tuple(stage for stage in ("modes", "smoothing", "calibration") if stage in stages)
    return Fit(target, modes, weights, used, faults), as_rule(columns, *uncertain), as_rule(plain)


def _shift_towards(mode: Mode, own: np.ndarray, columns: np.ndarray) -> np.ndarray:
    shift = -columns[:, 0]
    shift[mode.rows] += own[:, 0]
    return shift


def _reweight(
    mode: Mode, smooth: bool, calibration: bool, stages: set[str], rng: np.random.Generator
) -> np.ndarray:
    """One mode's weights. The stages that they use are added to `stages`."""
    smoothed = smoothed_weights(mode) if smooth else None
    starts = [plain_columns(mode.kept)[:, :-1]] + ([] if smoothed is None else [smoothed])
    features = Features(np.ones((1, len(mode.rows))), np.zeros(1), [1])
    if calibration and mode.scores is not None:
        features = stein_features(mode, mode.scores, rng)
    result = calibrate(mode, starts, features)
    stages.update(["smoothing"] * (result.start > 0) + ["calibration"] * (result.features > 0))
    return result.weights
