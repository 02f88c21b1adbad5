"""What the sample can say against a fit: its flags, and the mass that may lie past the points."""

import math

import numpy as np

from jaxkint.integrals.surrogate.chart import extent, is_finite
from jaxkint.integrals.surrogate.fit import Data, Fit
from jaxkint.loops import take, when
from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.results.status import Flag, flag_if
from jaxkint.results.tails import has_heavy_tail

# With fewer events than this, their number says little about its own error.
_MIN_EVENTS = 8
# The largest values are unforeseen when their held-out residuals hold this share of their squares.
_UNFORESEEN = 0.05
# The effective points that an envelope needs for each axis.
_MIN_POINTS_PER_AXIS = 10
_MAX_MASS_OUT_OF_REACH = 0.02
# A tail that falls more slowly than this power of the radius is given this one.
_SLOWEST_DECAY = 0.25
# The share of a random design's squared imbalance that a Latin or Sobol design stays under.
_EVEN = 0.02


def is_even(fit: Fit, data: Data) -> Numbers:
    """Whether the points fill the box more evenly than chance, so that no weights improve them."""
    if not data.spans_box:
        return np.False_
    count, polynomials = fit.inputs.live.sum(), fit.process.trend.polynomials(fit.inputs.t)
    means = (polynomials[..., :4] * fit.inputs.live[:, None, None]).sum(0) / count
    return count * (means**2).mean() < _EVEN


def of_values(fit: Fit, y: Numbers) -> Numbers:
    """A few values that dwarf the rest, and that the model cannot foresee, leave no error bar."""
    xp, live, fitted = namespace(y), fit.inputs.live, y[fit.rows]
    typical = xp.sort(xp.where(live, fitted, np.inf))[live.sum() // 2]
    sizes, deviations = abs(fitted - typical) * live, xp.where(fit.distinct, y - typical, 0)
    largest, missed = take((sizes, fit.held_out), xp.argsort(-sizes)[:3])
    unforeseen = missed @ missed > _UNFORESEEN * largest @ largest
    heavy = when(unforeseen, lambda _: has_heavy_tail(xp.sort(deviations)[None])[0], unforeseen)
    events = (deviations != 0).sum()
    code = flag_if(heavy, Flag.HEAVY_TAIL) | flag_if((fit.scale == 0) & (fit.level == 0), Flag.UNSEEN)
    return code | flag_if((events > 0) & (events < _MIN_EVENTS), Flag.IMPRECISE)


def of_envelope(fit: Fit, data: Data) -> Numbers:
    """The envelope must lie among the points, and rest on enough of them."""
    xp, chart = namespace(fit.alpha), fit.process.chart
    roots = xp.exp(fit.inputs.log_envelope / 2) * fit.inputs.live
    needed = xp.minimum(_MIN_POINTS_PER_AXIS * fit.opened.sum(), fit.inputs.live.sum())
    sparse = ~(safe_divide(roots.sum() ** 2, roots @ roots) >= needed)

    nodes, weights, _ = chart.rule(data.box)
    weights = weights * xp.exp(chart.log_envelope(nodes))
    lower, upper = extent(chart.place(data.points), data.used)
    past = (weights * ((nodes < lower) | (nodes > upper))).sum(0) / weights.sum(0)
    edge = (past * fit.opened).max() > _MAX_MASS_OUT_OF_REACH
    return flag_if(sparse, Flag.SPARSE) | flag_if(edge, Flag.EDGE)


def of_unseen_envelope(fit: Fit, y: Numbers) -> Numbers:
    """An envelope that lies mostly off the points is believed if it describes their values."""
    sizes = abs(y[fit.rows]) * fit.inputs.live
    misfit = sizes - namespace(y).exp(fit.inputs.log_envelope) * fit.inputs.live
    return flag_if(misfit @ misfit < sizes @ sizes / 2, Flag.UNREACHED)


def share_found(fit: Fit, data: Data, weights: Numbers) -> Numbers:
    """The sum of the envelope under `weights`, over its integral."""
    xp, chart = namespace(weights), fit.process.chart
    nodes, lengths, _ = chart.rule(data.box)
    found = weights @ xp.exp(chart.log_envelope(chart.place(data.points)).sum(1))
    return found / (lengths * xp.exp(chart.log_envelope(nodes))).sum(0).prod()


def mass_past_the_sample(fit: Fit, data: Data, y: Numbers) -> Numbers:
    """What a power law adds that continues the outermost values' excess over the envelope."""
    xp, chart, (n, d) = namespace(y), fit.process.chart, data.points.shape
    t = chart.place(data.points)
    envelope = xp.exp(chart.log_envelope(t).sum(1)) * data.used
    excess = y * xp.sign(y.sum()) - envelope * abs(y).sum() / envelope.sum()
    radius = xp.sqrt((t**2 * fit.opened).sum(1)) * fit.distinct
    count = max(math.isqrt(n) // 2, 4)
    order = xp.argsort(-radius)
    outer, inner = order[:count], order[count : 8 * count]

    opened = fit.opened.sum()
    balls = np.array([math.pi ** (k / 2) / math.gamma(k / 2 + 1) for k in range(d + 1)])
    halves = xp.where(xp.isfinite(data.box.lower) | xp.isfinite(data.box.upper), 0.5, 1)
    sides = xp.where(is_finite(data.box), data.box.upper - data.box.lower, 1)
    unit = xp.where(fit.opened, chart.unit / sides * xp.where(is_finite(data.box), 1, halves), 1)
    # The mass in each e-fold of the radius.
    shells = opened * xp.asarray(balls)[opened] * unit.prod() * radius**opened
    masses = (shells * excess)[outer]
    certain = xp.maximum(masses.mean() - 2 * masses.std() / math.sqrt(count), 0)
    fall = xp.log(safe_divide((shells * abs(y))[inner].mean(), (shells * abs(y))[outer].mean()))
    decay = xp.nan_to_num(fall / xp.log(radius[outer].mean() / radius[inner].mean()))
    return certain / xp.maximum(decay, _SLOWEST_DECAY)
