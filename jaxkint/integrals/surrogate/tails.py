"""On an open domain: how much of the integral may lie where the sample has no points."""

import math

import numpy as np

from jaxkint.integrals.surrogate.chart import extent, is_finite
from jaxkint.integrals.surrogate.fit import Data, Fit
from jaxkint.numerics import Numbers, namespace, safe_divide

# A tail that falls more slowly than this power of the radius is given this one.
_SLOWEST_DECAY = 0.25


def mass_out_of_reach(fit: Fit, data: Data) -> Numbers:
    """The share of the envelope that lies past the last point, on the axis where it is largest."""
    xp, chart = namespace(fit.alpha), fit.process.chart
    nodes, weights, _ = chart.rule(data.box)
    weights = weights * xp.exp(chart.log_envelope(nodes))
    lower, upper = extent(chart.place(data.points), data.used)
    shares = (weights * ((nodes < lower) | (nodes > upper))).sum(0) / weights.sum(0)
    return (shares * fit.opened).max()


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
