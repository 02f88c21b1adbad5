"""Means and quantiles under a rule. Known values stay in NumPy's float64, and tracers in JAX."""

from typing import Any

import numpy as np

from jaxkint.numerics import Numbers, matmul, namespace, safe_divide, safe_sqrt
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, flag_if, spoil_invalid

# From this Pareto shape on the variance is infinite, and an error bar means nothing.
_MAX_PARETO_SHAPE = 0.5
# A fitted shape is believed only if one draw holds this share of the squared deviations.
_DOMINANT_SHARE = 0.08
_MIN_TAIL = 5
# An event seen in fewer draws than this has no reliable error bar.
_MIN_EVENTS = 8
# The more the weights remove, the more of what is left comes from tails that few draws visit,
# and which the jackknife sees in part. So the bar grows with the gain, as coverage requires.
_GAINS_WIDENED = (5.0, 500.0)
_WIDENING_PER_DECADE = 0.5
# In draws: the finest probability that a sample resolves.
_RESOLUTION = 0.5
# A quantile's error is read off over at least this many draws on each side.
_QUANTILE_WINDOW = 4


def _flat(values: Numbers) -> Numbers:
    flat = values.reshape(len(values), -1)
    return flat.astype(np.result_type(flat, float)) if isinstance(flat, np.ndarray) else flat


def mean(rule: Rule, values: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """The weighted mean over the first axis, its standard error and its flags."""
    xp, flat = namespace(values, rule), _flat(values)
    ordered = xp.sort(flat.real, axis=0)
    median = ordered[len(flat) // 2]
    centred = flat - median
    unit = xp.maximum(abs(centred).max(0), np.finfo(flat.dtype).tiny ** 0.5)
    value = median + matmul(rule.weights, centred)
    if flat.dtype.kind != "c":
        value = xp.where(
            value < ordered[0], ordered[0], xp.where(value > ordered[-1], ordered[-1], value)
        )
    rounding = float(np.finfo(values.dtype).eps) * matmul(rule.weights, abs(flat)) / unit
    # An event cannot be resolved more finely than one draw, however well the rest is known.
    is_event = xp.all((flat == ordered[0]) | (flat == ordered[-1]), axis=0)
    floor = (rounding + is_event * _RESOLUTION / len(flat)) * (ordered[0] < ordered[-1])
    error = safe_sqrt(rule.squared_error(centred / unit))
    plain = safe_sqrt(matmul(rule.weights, abs((flat - value) / unit) ** 2) / len(flat))
    decades = xp.log10(xp.clip(safe_divide(plain, error), *_GAINS_WIDENED) / _GAINS_WIDENED[0])
    stderr = unit * safe_sqrt((error * (1 + _WIDENING_PER_DECADE * decades)) ** 2 + floor**2)

    events = xp.sum(centred != 0, axis=0)
    code = rule.code | flag_if(~xp.isfinite(flat).all(0), Flag.NOT_FINITE)
    code = code | flag_if((events > 0) & (events < _MIN_EVENTS), Flag.IMPRECISE)
    code = code | flag_if((events == 0) & (median == 0) & (values.ndim == 1), Flag.UNSEEN)
    code = code | flag_if(_has_heavy_tail((ordered - median) / unit), Flag.HEAVY_TAIL)
    return _shaped(
        (spoil_invalid(value, code), spoil_invalid(stderr, code), code), values.shape[1:]
    )


def quantile(rule: Rule, values: Numbers, levels: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Weighted quantiles, ``(*levels.shape, *values.shape[1:])``, with Woodruff's error bar.

    That is the error of the probability below the quantile, over the density there.
    """
    xp, flat = namespace(values, rule, levels), _flat(values)
    n = len(flat)
    order = xp.argsort(flat, axis=0)
    ordered, weights = xp.take_along_axis(flat, order, 0), xp.asarray(rule.weights)[order]
    midpoints = xp.cumsum(weights, axis=0) - weights / 2

    def at(level: Any) -> Numbers:
        above = xp.clip(xp.sum(midpoints <= level, axis=0, keepdims=True), 1, n - 1)
        (p0, x0), (p1, x1) = (
            [xp.take_along_axis(a, row, 0)[0] for a in (midpoints, ordered)]
            for row in (above - 1, above)
        )
        return xp.minimum(x0 + xp.clip(safe_divide(level - p0, p1 - p0), 0, 1) * (x1 - x0), x1)

    def one(level: Any) -> tuple[Numbers, ...]:
        value = at(level)
        error = safe_sqrt(
            rule.squared_error((flat <= value).astype(flat.dtype)) + (_RESOLUTION / n) ** 2
        )
        window = xp.maximum(2 * error, _QUANTILE_WINDOW / n)
        stderr = (at(level + window) - at(level - window)) * error / (2 * window)
        code = rule.code | flag_if(~xp.isfinite(flat).all(0), Flag.NOT_FINITE)
        code = code | flag_if(xp.minimum(level, 1 - level) * n < _MIN_EVENTS, Flag.IMPRECISE)
        code = code | flag_if(~((level >= 0) & (level <= 1)), Flag.NOT_FINITE)
        return spoil_invalid(value, code), spoil_invalid(stderr, code), code

    parts = [xp.stack(part) for part in zip(*map(one, levels.ravel()), strict=True)]
    return _shaped(parts, levels.shape + values.shape[1:])


def _shaped(parts: Any, shape: tuple[int, ...]) -> Any:
    return tuple(part.reshape(shape)[()] for part in parts)


def _has_heavy_tail(ordered: Numbers) -> Numbers:
    """For each sorted, centred column: whether either tail looks too heavy for a variance."""
    xp, n = namespace(ordered), len(ordered)
    size = max(min(n // 5, int(3 * n**0.5)), _MIN_TAIL)
    total = xp.sum(ordered**2, axis=0)
    heavy = [
        (side[-1] ** 2 > _DOMINANT_SHARE * total)
        & (_pareto_shape(side[1:] - side[0]) > _MAX_PARETO_SHAPE)
        for side in (ordered[-size - 1 :], -ordered[size::-1])
    ]
    return heavy[0] | heavy[1]


def _pareto_shape(excesses: Numbers) -> Numbers:
    """Zhang and Stephens's estimate for sorted excesses; zero where they are mostly tied."""
    xp, m = namespace(excesses), len(excesses)
    quartile = excesses[m // 4]
    spread = quartile > 1e-30
    x = xp.where(spread, excesses / xp.where(spread, quartile, 1), 1)
    grid = (1 - np.sqrt(30 / (np.arange(30) + 0.5))).astype(x.dtype)
    rates = 1 / x[-1] + grid[:, None] / 3
    shapes = xp.mean(xp.log1p(-rates[:, None] * x), axis=1)
    likelihood = m * (xp.log(abs(safe_divide(rates, shapes)) + 1e-30) - shapes)
    posterior = xp.exp(likelihood - likelihood.max(0))
    return spread * xp.sum(posterior * shapes, axis=0) / posterior.sum(0)
