"""One mode's mass from the stored density values alone.

For any density q, the draws average q / p to 1 / Z. The closer q is to p the smaller the error,
so q is a regression of log p, fitted on other draws and cut off where it would extrapolate.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from jaxkint.posterior.bridge import SCRAMBLES, LogMass
from jaxkint.posterior.chains import chance_of_means
from jaxkint.posterior.gaussian import sobol_normal, standard_log_density
from jaxkint.posterior.modes import Mode

_FOLDS = 3
_DRAWS_PER_TERM = 5
_MAX_QUADRATIC_TERMS = 700
_KERNELS = 100
_ROWS_FITTED = 8192
_POINTS_PER_SCRAMBLE = 1024
_RIDGE = 1e-9
# q leaves out this share of the draws by each of three measures: density, radius and leverage.
_CUT = 0.005
# Beyond this error in log p, q may hold mass that no draw has seen, and no error bar shows it.
_MAX_MISFIT = 0.5
# Below this the regression is good enough to test the draws against.
_MAX_MISFIT_TO_TEST = 0.1
_FALSE_ALARM = 1e-3
_TESTED_AXES = 32


@dataclass(frozen=True, eq=False)
class Regression:
    """A model of the log density in the mode's frame: a quadratic plus Gaussian bumps."""

    pairs: tuple[np.ndarray, np.ndarray]
    centres: np.ndarray
    squared_lengths: np.ndarray
    coefficients: np.ndarray
    #: Whitens the terms, so that their squared norm is the leverage.
    whitener: np.ndarray

    def terms(self, z: np.ndarray) -> np.ndarray:
        """Shape ``(terms, n)``."""
        squared = (
            np.sum(z * z, axis=1)
            - 2 * self.centres @ z.T
            + np.sum(self.centres**2, axis=1)[:, None]
        )
        bumps = np.exp(np.maximum(squared / (-2 * self.squared_lengths[:, None]), -60))
        return np.r_[np.ones((1, len(z))), z.T, z.T[self.pairs[0]] * z.T[self.pairs[1]], bumps]

    def gradient(self, z: np.ndarray) -> np.ndarray:
        """Of the log density, at each row."""
        d, count = z.shape[1], len(self.pairs[0])
        linear, quadratic, heights = np.split(self.coefficients[1:], [d, d + count])
        curvature = np.zeros((d, d))
        curvature[self.pairs] = quadratic
        pulls = self.terms(z)[1 + d + count :].T * (heights / self.squared_lengths)
        return (
            linear
            + z @ (curvature + curvature.T)
            + pulls @ self.centres
            - z * pulls.sum(1)[:, None]
        )

    def predict(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and the leverage at each row."""
        parts = [self.terms(some) for some in np.array_split(z, -(-len(z) // _ROWS_FITTED))]
        values = np.concatenate([self.coefficients @ terms for terms in parts])
        return values, np.concatenate(
            [np.sum((self.whitener @ terms) ** 2, axis=0) for terms in parts]
        )


def fit_regression(z: np.ndarray, log_density: np.ndarray, rng: np.random.Generator) -> Regression:
    """Least squares on distinct draws, the outermost apart."""
    radius = np.sum(z * z, axis=1)
    rows = np.flatnonzero(radius <= np.quantile(radius, 1 - _CUT / 2))
    rows = rows[:: -(-len(rows) // _ROWS_FITTED)]
    d, room = z.shape[1], len(rows) // _DRAWS_PER_TERM
    full = d * (d + 3) // 2 <= min(room, _MAX_QUADRATIC_TERMS)
    pairs = np.triu_indices(d) if full else (np.arange(d), np.arange(d))
    count = int(np.clip(room - d - len(pairs[0]), 0, min(_KERNELS, 20 * d * d)))
    lengths = d * np.array([2.0, 0.5, 2.0, 0.125 if d <= 2 else 0.5])[np.arange(count) % 4]
    shape = Regression(
        pairs, z[rng.choice(rows, count, replace=False)], lengths, np.empty(0), np.empty(0)
    )
    terms = shape.terms(z[rows])
    gram = terms @ terms.T
    factor = linalg.cholesky(gram + _RIDGE * np.diag(np.diag(gram) + 1), lower=True)
    whitener = linalg.solve_triangular(factor, np.eye(len(gram)), lower=True)
    coefficients = whitener.T @ (whitener @ (terms @ log_density[rows]))
    return Regression(pairs, shape.centres, lengths, coefficients, whitener)


@dataclass(frozen=True, eq=False)
class Reciprocal:
    """The cross-fitted ratio q / p at each draw, and what it says about the draws."""

    log_ratio: np.ndarray
    #: The variance of the log of q's normalising constant.
    variance: float
    #: The root mean square error of the regression on unseen draws.
    misfit: float
    #: The p-value of the draws' moments, reweighted by the ratio, against those of q.
    chance: float
    #: The regression's gradient at each draw, where it is good enough to stand for the true one.
    scores: np.ndarray | None

    @property
    def is_close(self) -> bool:
        """Whether the regression is so good that a small `chance` must be the draws' fault."""
        return self.misfit < _MAX_MISFIT_TO_TEST

    def log_mass(self, weights: np.ndarray) -> LogMass:
        """The estimate under each column of `weights`."""
        top = self.log_ratio.max()
        if top == -np.inf:
            return LogMass(np.full(weights.shape[1], np.nan), np.inf, "too few draws")
        values = -top - np.log(np.maximum(np.exp(self.log_ratio - top) @ weights, 1e-300))
        poor = self.misfit > _MAX_MISFIT or self.chance < _FALSE_ALARM
        doubt = (
            "the stored values do not pin the density down; pass it as a function" if poor else ""
        )
        return LogMass(values, self.variance, doubt)


def reciprocal(mode: Mode, rng: np.random.Generator) -> Reciprocal:
    """Fit q on all folds but one, and evaluate it on that one."""
    z, (n, d) = mode.z, mode.z.shape
    top = mode.log_density.max()
    log_density = mode.log_density - top
    fold = mode.block * _FOLDS // (mode.kept.shape[1] - 1)
    log_ratio, errors = np.full(n, -np.inf), np.zeros(n)
    scores = np.zeros_like(z)
    statistics, variance = _statistics(mode, z), 0.0
    for k in range(_FOLDS):
        train, test = mode.distinct[fold[mode.distinct] != k], np.flatnonzero(fold == k)
        if len(train) <= 2 * d + 1 or not len(test):
            continue
        model = fit_regression(z[train], log_density[train], rng)
        new, log_proposal = _cover(z[train], rng)
        (fitted, leverage), (at_new, new_leverage) = model.predict(z[test]), model.predict(new)
        limits = (
            np.quantile(log_density[train], _CUT),
            np.quantile(np.sum(z[train] ** 2, axis=1), 1 - _CUT),
            np.quantile(model.predict(z[train[:: -(-len(train) // _ROWS_FITTED)]])[1], 1 - _CUT),
        )
        log_q = _cut_off(fitted, z[test], leverage, limits)
        mass = _cut_off(at_new, new, new_leverage, limits) - log_proposal
        if mass.max() == -np.inf:
            continue
        share = special.softmax(mass)
        log_constant = special.logsumexp(mass) - np.log(len(new)) + mode.frame.log_volume
        variance += np.var(share.reshape(SCRAMBLES, -1).sum(1), ddof=1) * SCRAMBLES / _FOLDS**2
        log_ratio[test] = log_q - log_constant - mode.log_density[test]
        errors[test] = fitted - log_density[test]
        scores[test] = model.gradient(z[test])
        statistics[test] -= share @ _statistics(mode, new)
    ratio = np.exp(log_ratio - max(log_ratio.max(), -1e300)) * mode.membership
    misfit = float(np.sqrt(np.average(errors**2 * np.isfinite(log_ratio), weights=mode.membership)))
    identities = ratio[:, None] * statistics / max(ratio.mean(), 1e-300)
    good = np.sqrt(np.mean(errors**2)) < _MAX_MISFIT_TO_TEST / 3 and np.isfinite(log_ratio).any()
    return Reciprocal(
        log_ratio,
        variance,
        misfit,
        chance_of_means(identities),
        mode.frame.colour_scores(scores) if good else None,
    )


def _statistics(mode: Mode, z: np.ndarray) -> np.ndarray:
    t = mode.frame.along_axes(z)[:, :: -(-z.shape[1] // _TESTED_AXES)]
    return np.c_[t, np.log1p(np.sum(z * z, axis=1))]


def _cut_off(values: np.ndarray, z: np.ndarray, leverage: np.ndarray, limits: tuple) -> np.ndarray:
    trusted = (values > limits[0]) & (np.sum(z * z, axis=1) < limits[1]) & (leverage < limits[2])
    return np.where(trusted, np.minimum(values, 0), -np.inf)


def _cover(z: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Even points that cover the draws, and their log density: a Gaussian with longer tails."""
    d = z.shape[1]
    standard = sobol_normal(d, _POINTS_PER_SCRAMBLE, SCRAMBLES, rng)
    spread = 1 + 0.3 / np.sqrt(d)
    # The map a sinh(x / a) takes three deviations as far out as the draws go, on each axis.
    reach = np.maximum(np.quantile(np.abs(z), 1 - _CUT, axis=0) / (3 * spread), 1.001)
    rate = np.log(reach + np.sqrt(reach**2 - 1)) * 1.6 / 3
    log_slope = np.sum(np.log(spread * np.cosh(rate * standard)), axis=1)
    return spread * np.sinh(rate * standard) / rate, standard_log_density(standard) - log_slope
