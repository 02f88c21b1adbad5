"""What the order of the draws says: effective sizes, repeats, and blocks for the error bar."""

import numpy as np
from scipy import special

from jaxkint.inputs.design import BLOCKS

# Longer series are averaged in runs first, which keeps the variance of their mean.
_MAX_SERIES = 4096
_COLUMNS_AT_ONCE = 64
_MAX_WALKERS = 1024
# Rows are interleaved walkers if they agree this well at some lag, and this badly at lag one.
_SAME_WALKER, _OTHER_WALKER = 0.6, 0.3


def _autocovariance(series: np.ndarray) -> np.ndarray:
    n = len(series)
    size = 1 << (2 * n - 1).bit_length()
    power = np.abs(np.fft.rfft(series - series.mean(0), size, axis=0)) ** 2
    return np.fft.irfft(power, size, axis=0)[:n] / n


def mean_error(series: np.ndarray) -> np.ndarray:
    """The standard error of each column's mean, and at least that of independent draws.

    It sums the autocovariances over Geyer's initial positive sequence.
    """
    n, run = len(series), -(-len(series) // _MAX_SERIES)
    pairs = n // run // 2
    means = series[: 2 * pairs * run].reshape(2 * pairs, run, -1).mean(1)
    covariance = _autocovariance(means)
    sums = covariance[0::2] + covariance[1::2]
    variance = 2 * np.sum(sums * np.cumprod(sums > 0, axis=0), axis=0) - covariance[0]
    return np.sqrt(np.maximum(variance * run, series.var(0)) / n)


def effective_size(series: np.ndarray) -> np.ndarray:
    """The number of independent draws that each column's mean is worth."""
    error = mean_error(series)
    return np.divide(series.var(0), error**2, out=np.full_like(error, len(series)), where=error > 0)


def chance_of_means(features: np.ndarray) -> float:
    """The p-value, over all columns, of their means if each should be zero."""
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
    return float(2 * features.shape[1] * special.ndtr(-worst))


def first_occurrences(points: np.ndarray) -> np.ndarray:
    """For each row, the index of the first row that equals it."""
    rows = np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}")[:, 0]
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    return first[inverse]


def chain_order(points: np.ndarray) -> np.ndarray:
    """The rows walker by walker, if they came step by step, as an ensemble's flat chain does."""
    n = len(points)
    some = points[: _MAX_SERIES * 4, :8]
    covariance = _autocovariance(some)
    correlation = np.mean(covariance / np.maximum(covariance[0], np.finfo(float).tiny), axis=1)
    if correlation[1] < _OTHER_WALKER:
        for walkers in range(2, min(_MAX_WALKERS, len(some) // 8) + 1):
            if correlation[walkers] > _SAME_WALKER:
                return np.argsort(np.arange(n) % walkers, kind="stable")
    return np.arange(n)


def kept_in_blocks(membership: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Shape ``(n, 1 + BLOCKS)``: `membership`, then with each contiguous block set to zero.

    The blocks hold equal shares of the membership, and a repeat stays with its first occurrence.
    """
    position = (np.cumsum(membership) - membership / 2) / membership.sum()
    block = np.minimum((position * BLOCKS).astype(int), BLOCKS - 1)[first]
    return membership[:, None] * (block[:, None] != np.arange(-1, BLOCKS))


def normalised(weights: np.ndarray) -> np.ndarray:
    """Each column over its sum."""
    return weights / np.maximum(weights.sum(0), np.finfo(float).tiny)
