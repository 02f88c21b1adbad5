"""The trend: a polynomial in each axis, added together or, where that fits far better, multiplied.

With ``g(t) = Π_k (1 + Σ_j c_kj P_kj(t_k))``, the features are 1, g, and the derivative of g in
each c_kj. All but the first are multiplied by the envelope. With c = 0 the trend is additive.
"""

from typing import NamedTuple

import numpy as np

from jaxkint.integrals.surrogate.chart import Chart
from jaxkint.integrals.targets import Box, Product
from jaxkint.linalg import solve
from jaxkint.loops import choose, iterate, when
from jaxkint.numerics import Numbers, namespace, safe_divide

_MAX_DEGREE = 12
_MAX_FEATURES = 160
# Past the data only this degree continues, as higher ones would explode.
_EXTRAPOLATED_DEGREE = 2
# A product must leave this share of the sum's squared residuals, or it only blurs the rest.
_GAIN_TO_MULTIPLY = 0.25
_MAX_STEPS = 12
# A coefficient is kept when it lies this many standard errors from zero.
_SIGNIFICANT = 8.0
# What the trend misses is taken to follow its size, down to this share of the typical one.
_LEAST_SIZE = 0.1


class Trend(NamedTuple):
    """Orthonormal polynomials for each axis, by their recurrence, and the coefficients c."""

    centres: Numbers  # (degree, d)
    norms: Numbers  # (degree, d)
    reach: Box  # past which the higher degrees are constant
    coefficients: Numbers  # (d, degree)
    has_constant: Numbers  # false on an open domain, where a constant has no integral

    def polynomials(self, t: Numbers) -> Numbers:
        """Shape ``(n, d, degree)``, from the first degree on."""
        xp, degree = namespace(self, t), len(self.centres)

        def run(t: Numbers, count: int) -> list[Numbers]:
            table, back = [0 * t, 1 + 0 * t], 0
            for centre, norm in zip(self.centres[:count], self.norms[:count], strict=True):
                raised = (t - centre) * table[-1] - back * table[-2]
                table, back = [*table, raised * safe_divide(1, norm)], norm
            return table[2:]

        low = run(t, min(_EXTRAPOLATED_DEGREE, degree))
        return xp.stack(low + run(t.clip(*self.reach), degree)[len(low) :], axis=-1)

    def features(self, chart: Chart, t: Numbers) -> Numbers:
        """Shape ``(n, d * degree + 2)``."""
        envelope = namespace(self, t).exp(chart.log_envelope(t))
        return self._multiply(envelope, envelope[..., None] * self.polynomials(t))

    def log_sizes(self, chart: Chart, t: Numbers) -> Numbers:
        """Each axis's term of the log of the envelope times |g|, shaped like `t`."""
        xp = namespace(t)
        factors = 1 + xp.einsum("nkj,kj->nk", self.polynomials(t), self.coefficients)
        typical = 1 + (self.coefficients**2).sum(1)
        return chart.log_envelope(t) + xp.log(factors**2 / typical + _LEAST_SIZE**2) / 2

    def means(self, chart: Chart, rule: Product) -> Numbers:
        """The integral of each feature."""
        weights = rule.weights * namespace(self, rule).exp(chart.log_envelope(rule.nodes))
        moments = (weights[..., None] * self.polynomials(rule.nodes)).sum(0)
        return self._multiply(weights.sum(0)[None], moments[None])[0]

    def _multiply(self, zeroth: Numbers, higher: Numbers) -> Numbers:
        xp = namespace(self, zeroth, higher)
        factors = zeroth + xp.einsum("nkj,kj->nk", higher, self.coefficients)
        one = xp.ones_like(factors[:, :1])
        before = xp.cumprod(xp.concatenate([one, factors], axis=1), axis=1)
        after = xp.cumprod(xp.concatenate([one, factors[:, :0:-1]], axis=1), axis=1)[:, ::-1]
        slopes = ((before[:, :-1] * after)[..., None] * higher).reshape(len(one), -1)
        return xp.concatenate([slopes, before[:, -1:], one * self.has_constant], axis=1)


def additive_trend(nodes: Numbers, weights: Numbers, reach: Box, n: int, closed: Numbers) -> Trend:
    """Stieltjes's procedure, for the measure with these `nodes` and `weights` on each axis."""
    xp, d = namespace(nodes, weights), nodes.shape[1]
    degree = max(min(_MAX_DEGREE, _MAX_FEATURES // d, n // (2 * d)), _EXTRAPOLATED_DEGREE)
    weights = weights / weights.sum(0)
    previous, current, norm, found = 0 * nodes, 1 + 0 * nodes, 0, []
    for _ in range(degree):
        centre = (weights * nodes * current**2).sum(0)
        raised = (nodes - centre) * current - norm * previous
        norm = xp.sqrt((weights * raised**2).sum(0))
        # A column of few levels has no polynomials past that many.
        norm = xp.where(norm > 1e-6, norm, 0)
        previous, current = current, raised * safe_divide(1, norm)
        found.append(xp.stack([centre, norm]))
    centres, norms = xp.stack(found, axis=1)
    return Trend(centres, norms, reach, xp.zeros((d, degree)), closed)


class _Attempt(NamedTuple):
    coefficients: Numbers
    size: Numbers  # the multiple of g
    level: Numbers  # the constant
    misfit: Numbers


def multiplied_if_better(
    trend: Trend, chart: Chart, t: Numbers, y: Numbers, live: Numbers
) -> Trend:
    """Fit ``level + size * g`` to `y` by Gauss-Newton steps, and keep c if that beats a sum."""
    xp, shape = namespace(trend, t, y), trend.coefficients.shape
    envelope = xp.exp(chart.log_envelope(t))
    higher = envelope[..., None] * trend.polynomials(t)

    def features_at(coefficients: Numbers) -> Numbers:
        return trend._replace(coefficients=coefficients)._multiply(envelope, higher) * live[:, None]

    def regress(features: Numbers, y: Numbers) -> tuple[Numbers, Numbers]:
        """The significant coefficients, and the squared residuals' sum that all of them leave."""
        gram, along = features.T @ features, features.T @ y
        gram += xp.diag(1e-10 * xp.diag(gram) + 1e-30)
        inverse = solve(gram, xp.eye(len(gram)))
        misfit = ((y - features @ (inverse @ along)) ** 2).sum()
        variances = xp.diag(inverse) * misfit / xp.maximum(live.sum() - len(gram), 1)
        kept = (inverse @ along) ** 2 > _SIGNIFICANT**2 * variances
        kept |= np.arange(len(gram)) >= len(gram) - 2
        return solve(xp.where(kept & kept[:, None], gram, xp.eye(len(gram))), along * kept), misfit

    def attempt(coefficients: Numbers) -> _Attempt:
        ends = features_at(coefficients)[:, -2:]
        size, level = solve(ends.T @ ends * (1 + 1e-12 * np.eye(2)) + 1e-30 * np.eye(2), ends.T @ y)
        misfit = ((y - ends @ xp.stack([size, level])) ** 2).sum()
        return _Attempt(coefficients, size, level, xp.nan_to_num(misfit, nan=np.inf))

    def improve(state: tuple[_Attempt, Numbers]) -> tuple[_Attempt, Numbers]:
        last, stride = state
        features = features_at(last.coefficients)
        # Regressing on the new coefficients, and not on their change, lets them return to zero.
        found = regress(features, y + last.size * features[:, :-2] @ last.coefficients.ravel())[0]
        scaled = safe_divide(found[:-2].reshape(shape) - last.size * last.coefficients, found[-2])
        change = xp.where(found[:-2].reshape(shape) == 0, -last.coefficients, scaled)
        new = attempt(last.coefficients + stride * change)
        better = new.misfit < last.misfit
        stalled = abs(new.misfit - last.misfit) < 0.1 * last.misfit
        return choose(better, new, last), xp.where(stalled, 0, xp.where(better, 1, stride / 3))

    additive = features_at(trend.coefficients)
    additive = xp.concatenate([additive[:, :-1], 0 * additive[:, -1:]], axis=1)
    found, additive_misfit = regress(additive, y)
    slopes = found[:-2].reshape(shape)
    # A sum is a product whose size is huge. Its interactions say which size fits.
    effects = xp.einsum("nkj,kj->nk", higher, slopes) * live[:, None]
    pairs = (effects.sum(1) ** 2 - (effects**2).sum(1)) / 2
    inverse_size = safe_divide(pairs @ (y - additive @ found), pairs @ pairs)
    start = attempt(slopes * xp.where(trend.has_constant, inverse_size, safe_divide(1, found[-2])))
    best = iterate(
        _MAX_STEPS, lambda _, state: when(state[1] > 0.1, improve, state), (start, xp.ones(()))
    )[0]
    multiplied = best.misfit < _GAIN_TO_MULTIPLY * additive_misfit
    return trend._replace(coefficients=best.coefficients * multiplied)
