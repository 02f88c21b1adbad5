"""Fit the trend's coefficients c, where the values are nearly a constant plus a product."""

from typing import NamedTuple

import numpy as np

from jaxkint.integrals.surrogate.chart import Chart
from jaxkint.integrals.surrogate.trend import Trend
from jaxkint.linalg import solve
from jaxkint.loops import choose, iterate, when
from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.weights.tilt import tilt

# On held-out points a product must leave this share of a sum's squared residuals.
_GAIN_OVER_SUM = 0.25
_HELD_OUT_ONE_IN = 5
_MAX_STEPS = 12
# A step that changes the misfit by less than this share is the last.
_STALLED = 0.1
# A coefficient is kept when it lies this many standard errors from zero.
_SIGNIFICANT = 4.0


class _Attempt(NamedTuple):
    coefficients: Numbers
    ends: Numbers  # the multiples of g and of the constant
    misfit: Numbers


def multiplied_if_better(
    trend: Trend, chart: Chart, measure: tuple, t: Numbers, y: Numbers, live: Numbers
) -> Trend:
    """The trend with c from Gauss-Newton steps, if that beats the sum.

    `measure` holds the nodes and weights that make the trend's polynomials orthonormal.
    """
    xp, shape = namespace(y), trend.coefficients.shape
    envelope, polynomials = xp.exp(chart.log_envelope(t)), trend.polynomials(t)
    higher = envelope[..., None] * polynomials
    is_held_out = np.arange(len(y)) % _HELD_OUT_ONE_IN == 0
    # Errors shrink with the envelope, so the outer points say more than their size suggests.
    evening = live / xp.sqrt(envelope.prod(1) + 1e-4)
    weights, rows = evening * ~is_held_out, (live & ~is_held_out).sum()
    weighted = y * weights

    def features_at(coefficients: Numbers) -> Numbers:
        return trend._replace(coefficients=coefficients).multiply(envelope, higher)

    def attempt(coefficients: Numbers) -> _Attempt:
        ends = xp.stack([_product(envelope, higher, coefficients), 0 * y + trend.has_constant], 1)
        found, misfit = _regress(ends * weights[:, None], weighted, rows)
        return _Attempt(coefficients, found, xp.nan_to_num(misfit, nan=np.inf))

    def improve(state: tuple[_Attempt, Numbers]) -> tuple[_Attempt, Numbers]:
        last, stride = state
        features = features_at(last.coefficients) * weights[:, None]
        scaled = last.ends[0] * last.coefficients.ravel()
        # Regressing on the new coefficients, and not on their change, lets them return to zero.
        found = _regress(features, weighted + features[:, :-2] @ scaled, rows)[0]
        change = safe_divide(found[:-2] - scaled, found[-2]).reshape(shape)
        change = xp.where(found[:-2].reshape(shape) == 0, -last.coefficients, change)
        new = attempt(last.coefficients + stride * change)
        better = new.misfit < last.misfit
        stalled = abs(new.misfit - last.misfit) < _STALLED * last.misfit
        return choose(better, new, last), xp.where(stalled, 0, xp.where(better, 1, stride / 3))

    # With c = 0 and no envelope, the constant only repeats g.
    additive = features_at(trend.coefficients)
    additive *= np.arange(additive.shape[1]) < additive.shape[1] - 1
    left = y - additive @ _regress(additive * weights[:, None], weighted, rows)[0]
    start = attempt(_from_peak(trend, measure, envelope, polynomials, y, weights > 0)), xp.ones(())
    best = iterate(_MAX_STEPS, lambda _, state: when(state[1] > 0.1, improve, state), start)[0]

    missed = y - best.ends[0] * _product(envelope, higher, best.coefficients) - best.ends[1]
    ours, sums = xp.stack([missed, left]) ** 2 @ (evening**2 * is_held_out)
    return trend._replace(coefficients=xp.where(ours < _GAIN_OVER_SUM * sums, best.coefficients, 0))


def _product(envelope: Numbers, higher: Numbers, coefficients: Numbers) -> Numbers:
    return (envelope + namespace(higher).einsum("nkj,kj->nk", higher, coefficients)).prod(1)


def _regress(features: Numbers, y: Numbers, rows: Numbers) -> tuple[Numbers, Numbers]:
    """The significant coefficients and the last two; and the squares that all of them leave."""
    xp, gram, along = namespace(y), features.T @ features, features.T @ y
    gram += xp.diag(1e-12 * xp.diag(gram) + 1e-30)
    inverse = solve(gram, xp.eye(len(gram)))
    found = inverse @ along
    misfit = ((y - features @ found) ** 2).sum()
    if len(gram) == 2:
        return found, misfit
    variances = xp.diag(inverse) * misfit / xp.maximum(rows - len(gram), 1)
    kept = (found**2 > _SIGNIFICANT**2 * variances) | (np.arange(len(gram)) >= len(gram) - 2)
    return solve(xp.where(kept & kept[:, None], gram, xp.eye(len(gram))), along * kept), misfit


def _from_peak(
    trend: Trend, measure: tuple, envelope: Numbers, polynomials: Numbers, y: Numbers, live: Numbers
) -> Numbers:
    """A first c: that of the Gaussian which fits the distance from the flat side of `y`."""
    xp, (nodes, weights) = namespace(y), measure
    upright = y * xp.where(live @ y**3 > 0, 1, -1)
    sizes = xp.where(trend.has_constant, upright - xp.where(live, upright, np.inf).min(), abs(y))
    features = polynomials[..., :2].reshape(len(y), -1)
    means, zero = safe_divide(sizes * live, sizes @ live) @ features, 0 * features[0]
    logs = tilt(features, xp.log(envelope.prod(1) * live), means, zero + 1e-4, zero).coefficients
    at_nodes = trend.polynomials(nodes)
    factors = weights * xp.exp(xp.einsum("nkj,kj->nk", at_nodes[..., :2], logs.reshape(-1, 2)))
    return xp.nan_to_num(xp.einsum("nk,nkj->kj", factors / factors.sum(0), at_nodes))
