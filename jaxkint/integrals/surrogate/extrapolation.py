"""What a fit guesses where it has no points, which no single held-out residual shows.

In a poor fit all but a grid's terms are noise, which the process's variance already holds.
"""

import numpy as np

from jaxkint.integrals.surrogate.chart import extent
from jaxkint.integrals.surrogate.regression import WELL_FITTED, SurrogateFit
from jaxkint.integrals.surrogate.trend import Trend
from jaxkint.integrals.targets import Box, Cloud, Product, Target
from jaxkint.linalg import solve
from jaxkint.loops import each, when
from jaxkint.numerics import Numbers, namespace, resampled, safe_divide

# The rows that are left out together: this many, or this share of few.
_HEAVIEST, _HEAVIEST_SHARE = 32, 1 / 6
# n times the sum of the squared shares of the weights. Points that fill a box stay below this.
_UNEVEN_WEIGHTS = 1.5
# So many nodes show what share of a target lies between a column's levels, by more than rounding.
_LEVEL_NODES, _SAME_LEVEL = 64, 1e-4


def across_gaps(fit: SurrogateFit, weights: Numbers) -> Numbers:
    """How the integral moves without the rows of most weight, which stand for empty places."""
    xp = namespace(weights)

    def without_them(_: Numbers) -> Numbers:
        rows = xp.argsort(-abs(weights))[: min(_HEAVIEST, int(_HEAVIEST_SHARE * len(weights)))]
        return weights[rows] @ fit.held_out_together(rows)

    uneven = fit.inputs.live.sum() * weights @ weights > _UNEVEN_WEIGHTS * weights.sum() ** 2
    return when(uneven & (fit.misfit < WELL_FITTED), without_them, xp.zeros(()))


def up_to_the_sides(fit: SurrogateFit, box: Box) -> Numbers:
    """In a box the trend keeps its high degrees past the data. This is how far they swing.

    That is their distance from a quartic, in so far as a quartic's last terms do not explain it.
    """
    xp, process = namespace(fit.alpha), fit.process

    def swing(_: Numbers) -> Numbers:
        ending = process.trend._replace(reach=extent(fit.inputs.t, fit.inputs.live))
        own = process.trend.means(process.chart, process.chart.rule(box))
        means = xp.concatenate([_mean_features(fit, ending, box)[1:], own[None]])
        steps = _covariances(fit, xp.diff(means, axis=0)) @ fit.alpha
        return safe_divide(steps[-1] ** 3, steps @ steps)

    return when((fit.misfit < WELL_FITTED) & ~fit.opened.any(), swing, xp.zeros(()))


def past_the_data(fit: SurrogateFit, target: Product | Cloud) -> tuple[Numbers, Numbers]:
    """For any other target the trend goes on as a parabola. These are the terms that it leaves out.

    The results are what to add to the integral of each row's covariance, and the error. The cubic
    and the quartic term are both errors, as either may vanish by chance where the data end. They
    join the answer only if they shrink.
    """
    xp = namespace(fit.alpha)

    def terms(_: tuple) -> tuple[Numbers, Numbers]:
        means = _mean_features(fit, fit.process.trend, target)
        covariances = _covariances(fit, xp.diff(means, axis=0))
        square, cubic, quartic = abs(covariances @ fit.alpha)
        # A term larger than those before it shows that the series diverges, and no more.
        error = xp.hypot(cubic, xp.minimum(quartic, xp.maximum(square, cubic)))
        return covariances[1:].sum(0) * (quartic < cubic), error

    return when(fit.misfit < WELL_FITTED, terms, (xp.zeros_like(fit.alpha), xp.zeros(())))


def between_levels(fit: SurrogateFit, y: Numbers, target: Target) -> Numbers:
    """On a grid no residual shows what lies between the levels, so extrapolate the coefficients."""
    xp, trend, live = namespace(y), fit.process.trend, fit.inputs.live
    resolved = (trend.recurrence[:, 2] != 0).T
    (d, degree), counts = resolved.shape, resolved.sum(1, keepdims=True)

    def off_the_levels() -> Numbers:
        if not isinstance(target, Cloud):
            return xp.ones(d)
        rows = resampled(abs(target.weights).ravel(), _LEVEL_NODES)
        nodes = fit.process.chart.place(target.nodes.reshape(-1, d)[rows])
        gaps = xp.where(live[:, None], abs(nodes[:, None] - fit.inputs.t), np.inf).min(1)
        return (gaps > _SAME_LEVEL).mean(0, dtype=y.dtype)

    def next_terms(_: Numbers) -> Numbers:
        terms = trend.polynomials(fit.inputs.t).reshape(len(live), -1)
        terms = (terms - live @ terms / live.sum()) * live[:, None]
        gram = terms.T @ terms + 1e-9 * xp.eye(d * degree)
        sizes = abs(solve(gram, terms.T @ y[fit.rows])).reshape(d, degree)
        degrees = np.arange(1, degree + 1)
        fall = safe_divide(sizes, sizes.max(1, keepdims=True)) ** (1 / np.maximum(degrees - 1, 1))
        # From the last two, as symmetry may make one of them zero.
        last = (degrees >= counts - 1) & (degrees > 1) & resolved & (counts < degree)
        return xp.where(last, sizes * fall ** (counts + 1 - degrees), 0).max(1) @ off_the_levels()

    return when((counts < degree).any() & trend.has_constant, next_terms, xp.zeros(()))


def _covariances(fit: SurrogateFit, features: Numbers) -> Numbers:
    """Of each row of the trend's `features`, with each fitted row."""
    count = features.shape[1]
    return features * fit.process.variances()[1][:count] @ fit.inputs.features[:, :count].T


def _mean_features(fit: SurrogateFit, trend: Trend, target: Target) -> Numbers:
    """Those of the `trend` under the target, going on past the data with degrees 1 to 4."""
    xp, chart = namespace(fit.alpha), fit.process.chart
    lower, upper = fit.sample_box

    def polynomials(t: Numbers) -> Numbers:
        # Among points that were not fitted, the weights sum what the parabola misses.
        tables = xp.stack(trend.continuations(t, 4))
        return xp.where(((t < lower) | (t > upper))[..., None], tables, tables[1])

    if not isinstance(target, Cloud):
        rule = chart.rule(target)
        moments = (rule.weights[..., None] * polynomials(rule.nodes)).sum(1)
        return trend.multiply(xp.tile(rule.weights.sum(0), (len(moments), 1)), moments)

    def one_set(nodes: Numbers, weights: Numbers) -> Numbers:
        tables = polynomials(chart.place(nodes))
        return each(lambda table: weights @ trend.multiply(xp.ones_like(nodes), table), tables)

    return each(one_set, target.nodes, target.weights).sum(0)
