"""Split the target into separated modes, each of which is then a problem of its own.

The split is soft: mode k has the density p * r_k, where the r_k are smooth and sum to one. Every
identity that holds for p so holds for each mode, even where two modes touch.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from jaxkint.posterior.chains import effective_size, first_occurrences, kept_in_blocks
from jaxkint.posterior.gaussian import Gaussian, fit_gaussian, tail_damping
from jaxkint.posterior.target import Target

_MAX_MODES = 32
_ROWS_SEARCHED = 8192
# Beyond this many dimensions only the axes are tried, as other directions would fit noise.
_MAX_ROTATED_DIMENSION = 256
_MIN_MODE_SIZE = 10
_CANDIDATES = 3
_REFINEMENTS = 2
_RUNS = 32
# Between two modes the draws thin to this share of the lower peak: 4.5 deviations apart.
_MAX_VALLEY = 0.17
_VALLEY_BY_CHANCE = 0.01
# The draws that face a valley, this many on each side, lie lower than their side's median.
_FACING = 4
# The density falls away from the centre of a real mode, but not from a clump in a tail.
_MAX_RADIAL_CORRELATION = -0.3
_NEGLIGIBLE_MEMBERSHIP = 1e-6
_COLUMNS_FOR_SIZE = 64
# The effective draws that count as outermost: more axes have more tails, up to a point.
_OUTERMOST_PER_AXIS, _MAX_OUTERMOST = 4, 16
_MAX_OUTERMOST_SHARE = 0.02
# In draws. It only keeps a density that is flat in some direction from a singular fit.
_DIRECTION_RIDGE = 1e-6


@dataclass(frozen=True, eq=False)
class Mode:
    """The draws of one mode, in chain order, with the density p * r_k."""

    rows: np.ndarray
    points: np.ndarray
    log_density: np.ndarray
    scores: np.ndarray | None
    membership: np.ndarray
    #: The law of these draws, far outliers apart.
    frame: Gaussian
    log_membership: Callable[[np.ndarray], np.ndarray | float]

    @functools.cached_property
    def first(self) -> np.ndarray:
        """The first occurrence of each row."""
        return first_occurrences(self.points)

    @functools.cached_property
    def distinct(self) -> np.ndarray:
        """The rows that mostly belong here, without repeats."""
        return np.flatnonzero((self.first == np.arange(len(self.first))) & (self.membership > 0.5))

    @functools.cached_property
    def kept(self) -> np.ndarray:
        """Shape ``(n, 1 + blocks)``: the count of each row in the sample and each replicate."""
        return kept_in_blocks(self.membership, self.first)

    @functools.cached_property
    def z(self) -> np.ndarray:
        """The points in the frame."""
        return self.frame.whiten(self.points)

    @functools.cached_property
    def block(self) -> np.ndarray:
        """The block of each row."""
        return np.argmin(self.kept[:, 1:], axis=1)

    @functools.cached_property
    def outermost(self) -> np.ndarray:
        """Which rows are the few effective draws of lowest density."""
        count = min(_OUTERMOST_PER_AXIS * self.points.shape[1], _MAX_OUTERMOST)
        share = min(count / self.effective_size, _MAX_OUTERMOST_SHARE)
        return self.log_density < np.quantile(self.log_density[self.membership > 0.5], share)

    @functools.cached_property
    def t(self) -> np.ndarray:
        """Each original coordinate, standardised."""
        return self.frame.along_axes(self.z)

    def slopes(self, scores: np.ndarray) -> np.ndarray:
        """For each coordinate of `t`, the score along a direction in which it grows at rate 1.

        The direction is the one that makes this score track -t best. It is fitted without the
        row's own block, as otherwise every identity built on it would be off by d / n.
        """
        g = self.frame.whiten_scores(scores)
        if self.frame.factor.ndim == 1 or g.shape[1] == 1:
            return g
        axes = self.frame.along_axes(np.eye(g.shape[1]))
        weighted = g * (self.membership * tail_damping(g) * tail_damping(self.t))[:, None]
        rows = [np.flatnonzero(self.block == b) for b in range(self.kept.shape[1] - 1)]
        sums = np.array(
            [weighted[r].T @ np.c_[g[r] - g.mean(0), self.t.mean(0) - self.t[r]] for r in rows]
        )
        sums = sums.sum(0) - sums + _DIRECTION_RIDGE * np.c_[np.eye(len(axes)), axes]
        slopes = np.empty_like(g)
        for some, both in zip(rows, sums, strict=True):
            directions = np.linalg.solve(*np.split(both, 2, axis=1))
            slopes[some] = g[some] @ (directions / np.sum(directions * axes, axis=0))
        return slopes

    @functools.cached_property
    def effective_size(self) -> float:
        """Of the coordinate that mixes worst."""
        own = self.t[self.membership > 0.5]
        columns = own[:, :: -(-own.shape[1] // _COLUMNS_FOR_SIZE)]
        return float(effective_size(np.tanh(columns)).min())


def find_modes(target: Target, order: np.ndarray, *, split: bool = True) -> list[Mode]:
    """The modes, whose rows follow `order`. Most targets have one."""
    points, log_density = target.points[order], target.log_density[order]
    scores = None if target.scores is None else target.scores[order]
    clusters = _clusters(points, log_density) if split else []
    if len(clusters) < 2:
        frame = fit_gaussian(points, tail_damping(points))
        return [Mode(order, points, log_density, scores, np.ones(len(order)), frame, lambda _: 0.0)]

    frames = [fit_gaussian(points[rows], tail_damping(points[rows])) for rows in clusters]

    def log_memberships(y: np.ndarray) -> np.ndarray:
        terms = [f.log_density(y) + np.log(len(c)) for f, c in zip(frames, clusters, strict=True)]
        return special.log_softmax(terms, axis=0)

    logs = log_memberships(points)
    shares = np.exp(logs)
    if (np.sum(shares > 0.5, axis=1) < _MIN_MODE_SIZE / 2).any():
        return find_modes(target, order, split=False)
    if scores is not None:
        scores = scores - sum(
            r[:, None] * f.scores(points) for r, f in zip(shares, frames, strict=True)
        )

    def mode(k: int) -> Mode:
        rows = np.flatnonzero(shares[k] > _NEGLIGIBLE_MEMBERSHIP)
        own = None if scores is None else scores[rows] + frames[k].scores(points[rows])
        tempered = (log_density + logs[k])[rows]
        return Mode(
            order[rows],
            points[rows],
            tempered,
            own,
            shares[k, rows],
            frames[k],
            lambda y: log_memberships(y)[k],
        )

    return [mode(k) for k in range(len(frames))]


def _clusters(points: np.ndarray, log_density: np.ndarray) -> list[np.ndarray]:
    """Rows without repeats, cut in two for as long as a valley can be found."""
    waiting = [np.unique(first_occurrences(points))]
    done: list[np.ndarray] = []
    while waiting:
        rows = waiting.pop()
        some = rows[:: -(-len(rows) // _ROWS_SEARCHED)]
        room = len(waiting) + len(done) + 2 <= _MAX_MODES
        side = _find_valley(points[some], log_density[some]) if room else None
        if side is None:
            done.append(rows)
        else:
            waiting += [some[side], some[~side]]
    return done


def _find_valley(points: np.ndarray, log_density: np.ndarray) -> np.ndarray | None:
    """Which rows lie past a valley in some projection, if there is one."""
    n, d = points.shape
    least = max(_MIN_MODE_SIZE, min(2 * d + 2, n // 20))
    if n < 2 * least + 2:
        return None
    frame = fit_gaussian(points, np.ones(n))
    z = frame.whiten(points)
    projections = _projections(z, frame, log_density)
    cuts, gains = _best_cuts(projections, least)
    for k in np.argsort(-gains)[:_CANDIDATES]:
        values, cut = projections[:, k], cuts[k]
        for _ in range(1 + _REFINEMENTS * (1 < d <= _MAX_ROTATED_DIMENSION)):
            side = values > cut
            if min(side.sum(), (~side).sum()) < least:
                break
            halves = (side, ~side)
            if _has_valley(values, cut, log_density) and all(
                _is_peak(points[s], log_density[s]) for s in halves
            ):
                return side
            # In whitened coordinates the difference of the means is Fisher's discriminant.
            values = z @ (z[side].mean(0) - z[~side].mean(0))
            cut = _best_cuts(values[:, None], least)[0][0]
    return None


def _projections(z: np.ndarray, frame: Gaussian, log_density: np.ndarray) -> np.ndarray:
    """The axes, the density, and the directions that are slow, skewed, flat or correlated."""
    axes = frame.along_axes(z)
    if not 1 < z.shape[1] <= _MAX_ROTATED_DIMENSION:
        return np.c_[axes, log_density]
    squared = np.sum(z * z, axis=1)
    run_means = np.array([run.mean(0) for run in np.array_split(z, min(_RUNS, len(z)))])
    slow = np.linalg.svd(run_means, full_matrices=False)[2][:2].T
    kurtosis = np.linalg.eigh((z.T * squared) @ z)[1][:, [0, -1]]
    principal = np.linalg.eigh(axes.T @ axes)[1][:, -2:]
    return np.c_[axes, log_density, z @ np.c_[slow, kurtosis, squared @ z], axes @ principal]


def _best_cuts(projections: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the cut at which two Gaussians fit best, and the log likelihood gained."""
    n = len(projections)
    ordered = np.sort(projections, axis=0)
    centred = ordered - ordered[n // 2]
    count = np.arange(1, n + 1)[:, None]

    def cost(values: np.ndarray) -> np.ndarray:
        variance = np.cumsum(values**2, axis=0) / count - (np.cumsum(values, axis=0) / count) ** 2
        return count * (np.log(np.maximum(variance, 1e-200)) / 2 - np.log(count / n))

    below = cost(centred)
    gains = (below[-1] - below[:-1] - cost(centred[::-1])[-2::-1])[least - 1 : n - least]
    last, columns = gains.argmax(0) + least - 1, np.arange(ordered.shape[1])
    return (ordered[last, columns] + ordered[last + 1, columns]) / 2, gains.max(0)


def _has_valley(values: np.ndarray, cut: float, log_density: np.ndarray) -> bool:
    descents = []
    for side in (values <= cut, values > cut):
        facing = np.argsort(np.abs(values[side] - cut))[:_FACING]
        descents.append(np.median(log_density[side]) - log_density[side][facing].mean())
    # Of two nested modes, cut by density, only the inner one descends.
    if min(descents) < 0 and not np.array_equal(values, log_density):
        return False
    sides = [values[values <= cut], values[values > cut]]
    widths = np.array([np.subtract(*np.quantile(side, [0.75, 0.25])) for side in sides])
    if not widths.all():
        return False
    peak = min(len(side) / 2 / width for side, width in zip(sides, widths, strict=True))
    low, high = min(cut - widths[0] / 4, sides[0].max()), max(cut + widths[1] / 4, sides[1].min())
    found, expected = np.sum((values > low) & (values < high)), peak * (high - low)
    return bool(
        found < _MAX_VALLEY * expected and special.pdtr(found, expected) < _VALLEY_BY_CHANCE
    )


def radial_correlation(points: np.ndarray, log_density: np.ndarray) -> float:
    """The rank correlation between the density and the distance from the centre."""
    z = fit_gaussian(points, tail_damping(points)).whiten(points)
    if np.ptp(log_density) == 0:
        return 0.0
    ranks = np.argsort(np.argsort([np.sum(z * z, axis=1), log_density]))
    return float(np.cov(ranks)[0, 1] / np.var(ranks[0], ddof=1))


def _is_peak(points: np.ndarray, log_density: np.ndarray) -> bool:
    """Whether the draws surround a maximum, or else hold several modes themselves."""
    if radial_correlation(points, log_density) < _MAX_RADIAL_CORRELATION:
        return True
    return _find_valley(points, log_density) is not None
