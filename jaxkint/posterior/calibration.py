"""Stage two: the smallest change of the weights that makes Stein features average zero.

More features help until they start to fit noise. The jackknife sees where that happens, so the
number of groups, and whether to start from smoothed weights, are chosen by it on typical questions.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from jaxkint.inputs.design import BLOCKS
from jaxkint.posterior.chains import normalised
from jaxkint.posterior.features import Features
from jaxkint.posterior.modes import Mode
from jaxkint.posterior.replicates import squared_error_of

_PANEL_AXES = 12
_PANEL_JOINT = 0.3
_PANEL_TAILS = (0.05, 0.2)
# An error this far below the plain average's counts as none, or one exact answer would decide.
_NEGLIGIBLE_ERROR = 3e-3
_NEGLIGIBLE_DISTANCE = 1e-3
_MAX_NEWTON_STEPS = 12
# The features ask for too much when keeping the weights positive makes the change this many
# times larger, in chi-square distance, or drops this share of the draws.
_MAX_STRAIN = 1.3
_MAX_DROPPED_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Calibrated:
    """The chosen weights, with the columns of the start that they came from."""

    weights: np.ndarray
    start: int
    features: int


def calibrate(mode: Mode, starts: list[np.ndarray], features: Features) -> Calibrated:
    """The best of `starts` after the best number of features, with no negative weight.

    Each start is ``(n, blocks + 2)``: weights, replicates, and a variant that probes bias. The
    result has a further variant, made without the outermost draws: how far that moves an answer
    shows how far the tail beyond all the draws may.
    """
    system = _System(mode, features)
    starts = [np.c_[start, normalised(start[:, 0] * ~mode.outermost)] for start in starts]
    scores = system.score(starts, _panel(mode))
    for choice in np.argsort(scores, axis=None, kind="stable"):
        start, level = map(int, np.unravel_index(choice, scores.shape))
        count = features.ends[level]
        weights = starts[start] if count == 1 else system.solve(starts[start], count)
        if weights is not None:
            return Calibrated(weights, start, count - 1)
    return Calibrated(starts[0], 0, 0)


def _panel(mode: Mode) -> np.ndarray:
    """Typical questions, ``(n, k)``: means, squares, tails, and joint events."""
    t = mode.t[:, :: -(-mode.z.shape[1] // _PANEL_AXES)]
    low, high = (np.quantile(sign * t[mode.distinct], _PANEL_TAILS, axis=0) for sign in (1, -1))
    events = [*(t < low[:, None]), *(-t < high[:, None]), t * np.roll(t, 1, axis=1) > _PANEL_JOINT]
    panel = np.column_stack([t, t * t, *events])
    panel -= normalised(mode.membership) @ panel
    return panel / np.maximum(np.sqrt(normalised(mode.membership) @ panel**2), 1e-100)


class _System:
    """The normal equations of the full sample and of each replicate."""

    def __init__(self, mode: Mode, features: Features) -> None:
        self.features, self.values = features, features.values
        self.outermost, own = mode.outermost, mode.membership
        self.metric = np.c_[mode.kept, own, own * ~mode.outermost] / own.sum()
        self.block = mode.block
        self.grams = self._block_grams(np.ones(len(self.block), bool), len(self.values))

    def _gram(self, rows: np.ndarray, count: int) -> np.ndarray:
        scaled = self.values[:count, rows] * np.sqrt(self.metric[rows, 0])
        return scaled @ scaled.T

    def _block_grams(self, used: np.ndarray, count: int) -> np.ndarray:
        return np.array(
            [self._gram(np.flatnonzero(used & (self.block == b)), count) for b in range(BLOCKS)]
        )

    def _factor(self, gram: np.ndarray) -> np.ndarray:
        ridge = self.features.ridge[: len(gram)]
        return linalg.cholesky(gram + np.diag(ridge), lower=True, check_finite=False)

    def _factors(self, grams: np.ndarray, used: np.ndarray | bool = True) -> list[np.ndarray]:
        """One for each column of a start."""
        total = grams.sum(0)
        full = self._factor(total)
        inner = total - self._gram(np.flatnonzero(self.outermost & used), len(total))
        return [full, *(self._factor(total - gram) for gram in grams), full, self._factor(inner)]

    def _shortfall(self, weights: np.ndarray, count: int) -> np.ndarray:
        shortfall = -(self.values[:count] @ weights)
        shortfall[0] += 1
        return shortfall

    def score(self, starts: list[np.ndarray], panel: np.ndarray) -> np.ndarray:
        """Shape ``(starts, groups)``: the mean log squared error over the panel."""
        count, ends = len(self.values), np.array(self.features.ends) - 1
        left_out = [*(self.block == b for b in range(BLOCKS)), self.outermost]
        parts = np.array(
            [self.values[:, rows] @ (self.metric[rows, :1] * panel[rows]) for rows in left_out]
        )
        crosses = parts[:-1].sum(0) - np.insert(parts, [0, BLOCKS], 0, axis=0)
        shortfalls = np.stack([self._shortfall(start, count) for start in starts], axis=-1)
        answers = np.array([start.T @ panel for start in starts])[:, :, None].repeat(len(ends), 2)
        # The leading rows of a Cholesky factor are the factor for the leading groups.
        for column, factor in enumerate(self._factors(self.grams)):
            right = np.c_[shortfalls[:, column], crosses[column]]
            solved = linalg.solve_triangular(factor, right, lower=True, check_finite=False)
            steps = solved[:, : len(starts)].T[:, :, None] * solved[:, len(starts) :]
            answers[:, column] += np.cumsum(steps, axis=1)[:, ends]
        columns = np.moveaxis(answers, 1, -1).reshape(-1, answers.shape[1])
        squared = squared_error_of(columns).reshape(len(starts), len(ends), -1)
        return np.log(squared + _NEGLIGIBLE_ERROR**2 / len(panel)).mean(-1)

    def solve(self, start: np.ndarray, count: int) -> np.ndarray | None:
        """Calibrate on the first `count` features. A weight that would turn negative is zero."""
        values, used = self.values[:count], np.ones(len(start), bool)
        total, distances = self.grams[:, :count, :count].sum(0), []
        try:
            for _ in range(_MAX_NEWTON_STEPS):
                factor = self._factor(total - self._gram(np.flatnonzero(~used), count))
                shortfall = self._shortfall(start[:, 0] * used, count)
                tilt = linalg.cho_solve((factor, True), shortfall) @ values
                change = self.metric[:, 0] * tilt
                distances.append(change[used] @ tilt[used] + start[~used, 0].sum())
                used, before = start[:, 0] + change >= 0, used
                strained = distances[-1] > _MAX_STRAIN * distances[0] + _NEGLIGIBLE_DISTANCE
                if strained or self.metric[~used, 0].sum() > _MAX_DROPPED_SHARE:
                    return None
                if np.array_equal(used, before):
                    break
            else:
                return None
            factors = self._factors(
                self.grams[:, :count, :count] - self._block_grams(~used, count), used
            )
        except linalg.LinAlgError:
            return None
        shortfalls = self._shortfall(start * used[:, None], count).T
        pairs = zip(factors, shortfalls, strict=True)
        coefficients = np.array(
            [linalg.cho_solve((f, True), s, check_finite=False) for f, s in pairs]
        )
        weights = (start + self.metric * (coefficients @ values).T) * used[:, None]
        weights[:, 0] = np.maximum(weights[:, 0], 0)
        return normalised(weights)
