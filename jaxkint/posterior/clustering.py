"""The search for separated modes. Their number sets shapes, so it needs known values."""

from collections.abc import Callable

import numpy as np
from scipy import special

from jaxkint.numerics import scramble, thinning
from jaxkint.posterior.cuts import cuts, projections
from jaxkint.posterior.gaussian import can_fit_matrix, centre_and_spread, damped, whitener
from jaxkint.posterior.partition import Partition

_MAX_MODES = 32
_ROWS_SEARCHED = 8192
_MIN_MODE_SIZE = 10
# On average, a mode's draws belong to it at least this surely.
_MIN_PURITY = 0.75
_CANDIDATES, _REFINEMENTS = 8, 2
# Between two modes the draws thin to this share of the lower peak: 4.5 deviations apart.
_MAX_VALLEY = 0.17
# Very many cuts are tried, and a chain's visit to a tail leaves a clump there.
_VALLEY_BY_CHANCE = 1e-7
# The draws that face a valley, this many on each side, lie lower than their side's median.
_FACING = 4
# The density falls away from the centre of a real mode, but not from a clump in a tail.
_MAX_RADIAL_CORRELATION = -0.3
# A cluster with less than this share of the draws may be such a clump, and is walked from.
_MAX_CLUMP_SHARE, _STEPS = 0.05, 32


def find_modes(
    points: np.ndarray, log_density: np.ndarray, density: Callable | None = None
) -> tuple[Partition | None, np.ndarray]:
    """For `points` of shape ``(n, d)``: the split, if there is one, and the mode of each row."""
    clusters = _clusters(points, log_density)
    if density is not None:
        clusters = [rows for rows in clusters if not _is_slope(rows, clusters, points, density)]
    while len(clusters) > 1:
        partition = _partition([points[rows].T for rows in clusters])
        shares = np.exp(partition.log_shares(points.T))
        # A cut may have passed through a mode on its way to a valley. The piece then goes back.
        purity = (shares**2).sum(1) / np.maximum(shares.sum(1), _MIN_MODE_SIZE)
        if purity.min() > _MIN_PURITY:
            # A draw from p that goes to mode k with chance r_k is a draw from p * r_k.
            uniform = scramble(np.arange(len(points))) / 2.0**32
            return partition, np.sum(shares.cumsum(0)[:-1] < uniform, axis=0)
        del clusters[purity.argmin()]
    return None, np.zeros(len(points), int)


def _is_slope(
    rows: np.ndarray, clusters: list[np.ndarray], points: np.ndarray, density: Callable
) -> bool:
    """Whether a small cluster lies beside a larger one, with no dip in the density between."""
    if len(rows) >= _MAX_CLUMP_SHARE * sum(map(len, clusters)):
        return False

    def rises_to(larger: np.ndarray) -> bool:
        centre, scale = centre_and_spread(points[larger].T)
        offsets = (points[rows].T - centre) / scale
        # A wide mode round a narrow one has no dip either, but lies on every side of it.
        if (offsets.mean(1) @ offsets).min() < 0:
            return False
        values = density(np.linspace(points[rows].mean(0), centre[:, 0], _STEPS))[0]
        return bool((values[1:] > values[0]).all())

    return any(rises_to(other) for other in clusters if len(other) > len(rows))


def _partition(clusters: list[np.ndarray]) -> Partition:
    counts = [x.shape[1] for x in clusters]
    dense = can_fit_matrix(len(clusters[0]), max(counts))
    means, whiteners = map(np.stack, zip(*(_normal(x, dense) for x in clusters), strict=True))
    diagonals = np.diagonal(whiteners, 0, 1, 2) if dense else whiteners[..., 0]
    return Partition(means, whiteners, np.log(diagonals).sum(1) + np.log(counts))


def _normal(x: np.ndarray, dense: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a whitening matrix that is diagonal if the points are few."""
    (d, n), x = x.shape, x.astype(float)
    centre, scale = centre_and_spread(x)
    if not (dense and can_fit_matrix(d, n)):
        return centre, np.diag(1 / scale[:, 0]) if dense else 1 / scale
    u = (x - centre) / scale
    return centre, whitener(u, damped(np.full(n, 1 / n), u)) / scale.T


def _whiten(x: np.ndarray) -> np.ndarray:
    dense = can_fit_matrix(*x.shape)
    centre, whiten = _normal(x, dense)
    return whiten @ (x - centre) if dense else whiten * (x - centre)


def _clusters(points: np.ndarray, log_density: np.ndarray) -> list[np.ndarray]:
    """Rows without repeats, cut in two for as long as a valley can be found."""
    tags = points @ np.random.default_rng(0).normal(size=points.shape[1])
    waiting = [np.sort(np.unique(tags, return_index=True)[1])]
    done: list[np.ndarray] = []
    while waiting:
        rows = waiting.pop()
        some = rows[thinning(len(rows), _ROWS_SEARCHED)]
        room = len(waiting) + len(done) + 2 <= _MAX_MODES
        side = _find_valley(points[some].T, log_density[some]) if room else None
        if side is None:
            done.append(rows)
        else:
            waiting += [some[side], some[~side]]
    return done


def _find_valley(x: np.ndarray, log_density: np.ndarray) -> np.ndarray | None:
    """Which points lie past a valley in some projection, if there is one."""
    d, n = x.shape
    least = max(_MIN_MODE_SIZE, min(2 * d + 2, n // 20))
    if n < 2 * least + 2:
        return None
    z, refinements = _whiten(x), _REFINEMENTS * (d > 1 and can_fit_matrix(d, n))
    candidates = [*x, log_density, *projections(x, z)]
    places, gains = np.array([_best_cut(values, least) for values in candidates]).T
    for k in np.argsort(-gains)[:_CANDIDATES]:
        values, cut = candidates[k], places[k]
        for _ in range(1 + refinements):
            side = values > cut
            if min(side.sum(), (~side).sum()) < least:
                break
            if _has_valley(values, cut, log_density) and all(
                _is_peak(x[:, s], log_density[s]) for s in (side, ~side)
            ):
                return side
            # In whitened coordinates the difference of the means is Fisher's discriminant.
            values = (z[:, side].mean(1) - z[:, ~side].mean(1)) @ z
            cut = _best_cut(values, least)[0]
    return None


def _best_cut(values: np.ndarray, least: int) -> tuple[float, float]:
    """The cut at which two normal laws fit best, and the log likelihood that they gain."""
    # A few strays from another mode must not decide.
    values = np.clip(values, *np.sort(values)[[least // 3, -1 - least // 3]]).astype(float)
    found, n = cuts(values), len(values)
    share = np.arange(1, n) / n
    costs = [
        part * np.log((spread + 1e-100) / part)
        for part, spread in zip((share, 1 - share), found.spreads, strict=True)
    ]
    gains = (np.log(values.std() + 1e-100) - sum(costs))[least - 1 : n - least]
    return found.place[gains.argmax() + least - 1], gains.max()


def _has_valley(values: np.ndarray, cut: float, log_density: np.ndarray) -> bool:
    descents = []
    for side in (values <= cut, values > cut):
        facing = np.argsort(np.abs(values[side] - cut))[:_FACING]
        descents.append(np.median(log_density[side]) - log_density[side][facing].mean())
    # Of two nested modes, cut by density, only the inner one descends.
    if min(descents) < 0 and values is not log_density:
        return False
    sides = [np.sort(values[values <= cut]), np.sort(values[values > cut])]
    widths = np.array([_peak_width(side) for side in sides])
    if not widths.all():
        return False
    peak = min(len(side) / 2 / width for side, width in zip(sides, widths, strict=True))
    low, high = min(cut - widths[0] / 4, sides[0].max()), max(cut + widths[1] / 4, sides[1].min())
    found, expected = np.sum((values > low) & (values < high)), peak * (high - low)
    return bool(
        found < _MAX_VALLEY * expected and special.pdtr(found, expected) < _VALLEY_BY_CHANCE
    )


def _peak_width(ordered: np.ndarray) -> float:
    """The width that would hold half of the values, were it as dense as their densest third."""
    count = max(len(ordered) // 3, _MIN_MODE_SIZE * 2 // 3)
    return np.min(ordered[count:] - ordered[:-count]) * len(ordered) / (2 * count)


def _is_peak(x: np.ndarray, log_density: np.ndarray) -> bool:
    """Whether the draws surround a maximum, or else hold several modes themselves."""
    ranks = np.argsort(np.argsort([np.sum(_whiten(x) ** 2, axis=0), log_density]))
    falls = np.ptp(log_density) > 0 and np.corrcoef(ranks).min() < _MAX_RADIAL_CORRELATION
    return bool(falls) or _find_valley(x, log_density) is not None
