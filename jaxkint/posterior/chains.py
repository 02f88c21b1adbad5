"""What the order of the draws says: effective sizes, tests of means, and the layout in blocks."""

from typing import NamedTuple

import numpy as np

from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.results.replicates import SEGMENTS

# Longer series are averaged in runs first, which keeps the variance of their mean.
_MAX_SERIES = 4096
# Interleaved walkers hide their correlation from the first lags. It shows in a series this short,
# as a larger variance. By chance one row's is larger by this share, at four standard errors.
_COARSE_SERIES, _BY_CHANCE = 128, 1.4
# Rows are correlated, so they count as no more than this many independent ones.
_MAX_ROWS = 8


class Layout(NamedTuple):
    """Some of the draws, in order, spread evenly over the slots of equal blocks."""

    #: The draw in each slot. Spare slots repeat their neighbour's.
    rows: Numbers
    #: Equal and summing to one, but zero in the spare slots.
    weights: Numbers


def lay_out(rows: np.ndarray, longest: int) -> Layout:
    """A layout for `rows`, of the size that `longest` rows need."""
    slots = SEGMENTS * -(-longest // SEGMENTS)
    index = np.arange(slots) * len(rows) // slots
    return Layout(rows[index], (np.diff(index, prepend=-1) > 0) / len(rows))


def _autocovariance(series: Numbers) -> Numbers:
    xp, n = namespace(series), series.shape[-1]
    size = 1 << (2 * n - 1).bit_length()
    power = abs(xp.fft.rfft(series - series.mean(-1, keepdims=True), size)) ** 2
    return xp.fft.irfft(power, size)[..., :n] / n


def variance_of_mean(series: Numbers, weights: Numbers) -> Numbers:
    """For each row's weighted mean, and at least that of independent draws.

    It sums the autocovariances over Geyer's initial positive sequence.
    """
    xp, terms = namespace(series), (series - (series @ weights)[:, None]) * weights
    fine = xp.maximum(_geyer(terms, _MAX_SERIES), (terms**2).sum(1))
    coarse = _geyer(terms, _COARSE_SERIES)
    hidden = safe_divide(coarse, fine).mean()
    shown = hidden > 1 + _BY_CHANCE / min(len(series), _MAX_ROWS) ** 0.5
    return xp.where(shown, xp.maximum(coarse, hidden * fine), fine)


def _geyer(terms: Numbers, longest: int) -> Numbers:
    xp, n = namespace(terms), terms.shape[1]
    run = -(-n // longest)
    pairs = n // run // 2
    covariance = _autocovariance(terms[:, : 2 * pairs * run].reshape(-1, 2 * pairs, run).sum(2))
    sums = covariance[:, 0::2] + covariance[:, 1::2]
    return (2 * (sums * xp.cumprod(sums > 0, axis=1)).sum(1) - covariance[:, 0]) * n / run


def effective_size(series: Numbers, weights: Numbers) -> Numbers:
    """The number of independent draws that each row's mean is worth."""
    variance = (series - (series @ weights)[:, None]) ** 2 @ weights
    return safe_divide(variance, variance_of_mean(series, weights))


def z_scores(series: Numbers, weights: Numbers, other_variance: Numbers = 0.0) -> Numbers:
    """Standard normal, for each row whose mean should be zero."""
    xp, mean = namespace(series), series @ weights
    centred, error = series - mean[:, None], xp.sqrt(variance_of_mean(series, weights) + 1e-18)
    squares, t = centred * centred, mean / xp.sqrt(error**2 + other_variance)
    # Hall's cubic transformation removes the first effect of skewness on a t statistic.
    a = safe_divide((squares * centred) @ weights * error, 3 * (squares @ weights) ** 2)
    return t + a * t**2 + a**2 * t**3 / 3 + a / 2
