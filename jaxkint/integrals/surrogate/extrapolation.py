"""Past the data the trend goes on as a parabola. This adds the terms that a parabola leaves out."""

from jaxkint.integrals.surrogate.regression import WELL_FITTED, Data, SurrogateFit
from jaxkint.integrals.targets import Cloud, Product
from jaxkint.loops import each, when
from jaxkint.numerics import Numbers, namespace


def past_the_data(
    fit: SurrogateFit, data: Data, target: Product | Cloud
) -> tuple[Numbers, Numbers]:
    """What to add to the integral of each row's covariance; and the error of the parabola.

    The cubic and the quartic term are both errors, as either may vanish by chance where the data
    end. They join the answer only if they shrink. In a poor fit they are noise, which the
    process's variance already holds.
    """
    xp, process = namespace(fit.alpha), fit.process

    def terms(_: tuple) -> tuple[Numbers, Numbers]:
        changes = xp.diff(_mean_features(fit, data, target), axis=0)
        count = changes.shape[1]
        covariances = changes * process.variances()[1][:count] @ fit.inputs.features[:, :count].T
        square, cubic, quartic = abs(covariances @ fit.alpha)
        # A term larger than those before it shows that the series diverges, and no more.
        error = xp.hypot(cubic, xp.minimum(quartic, xp.maximum(square, cubic)))
        return covariances[1:].sum(0) * (quartic < cubic), error

    return when(fit.misfit < WELL_FITTED, terms, (xp.zeros_like(fit.alpha), xp.zeros(())))


def _mean_features(fit: SurrogateFit, data: Data, target: Product | Cloud) -> Numbers:
    """Those of the trend under the target: going on past the data with degrees 1 to 4."""
    xp, chart, trend = namespace(fit.alpha), fit.process.chart, fit.process.trend
    points = chart.place(xp.where(data.used[:, None], data.points, data.points[fit.rows[0]]))
    lower, upper = points.min(0), points.max(0)

    def polynomials(t: Numbers) -> Numbers:
        # Among points that were not fitted, the weights sum what the parabola misses.
        tables = xp.stack(trend.continuations(t, 4))
        return xp.where(((t < lower) | (t > upper))[..., None], tables, tables[1])

    if isinstance(target, Product):
        rule = chart.rule(target)
        moments = (rule.weights[..., None] * polynomials(rule.nodes)).sum(1)
        return trend.multiply(xp.tile(rule.weights.sum(0), (len(moments), 1)), moments)

    def one_set(nodes: Numbers, weights: Numbers) -> Numbers:
        tables = polynomials(chart.place(nodes))
        return each(lambda table: weights @ trend.multiply(xp.ones_like(nodes), table), tables)

    return each(one_set, target.nodes, target.weights).sum(0)
