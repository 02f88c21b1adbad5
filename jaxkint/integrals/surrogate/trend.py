"""The trend: a polynomial in each axis, added together or, where that fits far better, multiplied.

With ``g(t) = Π_k (1 + Σ_j c_kj P_kj(t_k))``, the features are 1, g, and the derivative of g in
each c_kj. All but the first are multiplied by the envelope. With c = 0 the trend is additive.
"""

from typing import NamedTuple

import numpy as np

from jaxkint.integrals.surrogate.chart import Chart
from jaxkint.integrals.targets import Box, Product
from jaxkint.loops import scan
from jaxkint.numerics import Numbers, namespace

# More take too long.
_MAX_FEATURES = 160
# Past the data each polynomial goes on as the parabola through three points this far apart in t.
# Its own high degrees would explode, and closer points would follow their last wiggle.
_STEP_BACK = 0.15
# Enough for a bowl with steep sides. More only added noise.
_GUARDED_DEGREE = 4
# An even axis passes this once in some hundreds of samples.
_UNEVEN = 12.0


class Trend(NamedTuple):
    """Orthonormal polynomials for each axis, by their recurrence, and the coefficients c."""

    recurrence: Numbers  # (degree, 3, d)
    reach: Box  # of the data
    coefficients: Numbers  # (d, degree)
    unshrunk: Numbers  # (d, degree), the terms that the likelihood may not drop
    has_constant: Numbers  # false on an open domain, where a constant has no integral

    def polynomials(self, t: Numbers) -> Numbers:
        """Shape ``(n, d, degree)``, from the first degree on."""
        return self.continuations(t, 2)[-1]

    def continuations(self, t: Numbers, degree: int) -> list[Numbers]:
        """The polynomials, going on past the data as a line, a parabola, and so to this degree."""
        xp = namespace(t)

        def raise_degree(state: tuple, step: Numbers) -> tuple[tuple, Numbers]:
            (previous, current), (centre, back, inverse_norm) = state, step
            raised = ((inward - centre) * current - back * previous) * inverse_norm
            return (current, raised), raised

        edge = t.clip(*self.reach)
        past = abs(t - edge) / _STEP_BACK
        inward = edge - xp.sign(t - edge) * _STEP_BACK * np.arange(degree + 1.0)[:, None, None]
        differences = scan(raise_degree, (0 * inward, 1 + 0 * inward), self.recurrence)
        # The partial sums of Newton's backward formula.
        sums, binomial = [differences[:, 0]], xp.ones_like(past)
        for k in range(degree):
            differences = differences[:, :-1] - differences[:, 1:]
            binomial = binomial * (past + k) / (k + 1)
            sums.append(sums[-1] + binomial * differences[:, 0])
        return [xp.moveaxis(table, 0, -1) for table in sums[1:]]

    def features(self, chart: Chart, t: Numbers) -> Numbers:
        """Shape ``(n, d * degree + 2)``."""
        envelope = namespace(self, t).exp(chart.log_envelope(t))
        return self.multiply(envelope, envelope[..., None] * self.polynomials(t))

    def means(self, chart: Chart, rule: Product) -> Numbers:
        """The integral of each feature."""
        weights = rule.weights * namespace(self, rule).exp(chart.log_envelope(rule.nodes))
        moments = (weights[..., None] * self.polynomials(rule.nodes)).sum(0)
        return self.multiply(weights.sum(0)[None], moments[None])[0]

    def multiply(self, zeroth: Numbers, higher: Numbers) -> Numbers:
        """The features, from each axis's term of degree 0 ``(n, d)`` and its `higher` ones."""
        xp = namespace(self, zeroth, higher)
        factors = zeroth + xp.einsum("nkj,kj->nk", higher, self.coefficients)
        one = xp.ones_like(factors[:, :1])
        before = xp.cumprod(xp.concatenate([one, factors], axis=1), axis=1)
        after = xp.cumprod(xp.concatenate([one, factors[:, :0:-1]], axis=1), axis=1)[:, ::-1]
        slopes = ((before[:, :-1] * after)[..., None] * higher).reshape(len(one), -1)
        return xp.concatenate([slopes, before[:, -1:], one * self.has_constant], axis=1)


def below_levels(trend: Trend, t: Numbers, live: Numbers) -> Trend:
    """Drop the degrees that an axis with few distinct values, as on a grid, cannot tell apart."""
    xp = namespace(t)
    ordered = xp.sort(xp.where(live[:, None], t, np.inf), axis=0)
    steps = ((ordered[1:] > ordered[:-1]) & (ordered[1:] < np.inf)).sum(0)
    kept = np.arange(len(trend.recurrence))[:, None] < steps
    return trend._replace(recurrence=trend.recurrence * kept[:, None])


def guard_uneven_axes(trend: Trend, t: Numbers, live: Numbers) -> Trend:
    """Keep the low degrees of each axis along which the points are not spread as the target is.

    Terms too small to be noticed one by one would otherwise add up to a bias.
    """
    (d, degree), count = trend.coefficients.shape, live.sum()
    means = (trend.polynomials(t)[..., :2] * live[:, None, None]).sum(0) / count
    # By chance each is chi-squared with 2 degrees of freedom.
    imbalance = count * (means**2).sum(1)
    uneven = (imbalance > _UNEVEN) | (imbalance.mean() > 2 + _UNEVEN / d**0.5)
    guarded = uneven[:, None] & (np.arange(degree) < _GUARDED_DEGREE) & trend.has_constant
    return trend._replace(unshrunk=guarded)


def additive_trend(
    nodes: Numbers, weights: Numbers, reach: Box, n: int, most: int, closed: Numbers
) -> Trend:
    """Stieltjes's procedure, for the measure with these `nodes` and `weights` on each axis.

    The degree is as high as n points can afford, up to `most`.
    """
    xp, d = namespace(nodes, weights), nodes.shape[1]
    degree = max(min(most, _MAX_FEATURES // d, n // (2 * d)), 2)
    weights = weights / weights.sum(0)

    def raise_degree(state: tuple, _: Numbers) -> tuple[tuple, Numbers]:
        previous, current, back = state
        centre = (weights * nodes * current**2).sum(0)
        raised = (nodes - centre) * current - back * previous
        norm = xp.sqrt((weights * raised**2).sum(0))
        # A column of few levels has no polynomials past that many.
        inverse = (norm > 1e-6) / xp.maximum(norm, 1e-6)
        return (current, raised * inverse, norm), xp.stack([centre, back, inverse])

    recurrence = scan(raise_degree, (0 * nodes, 1 + 0 * nodes, xp.zeros(d)), xp.arange(degree))
    return Trend(recurrence, reach, xp.zeros((d, degree)), xp.zeros((d, degree), bool), closed)
