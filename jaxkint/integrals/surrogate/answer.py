"""The answer from a fit: its exact integral, plus the weights' sum of what it misses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxkint.integrals.surrogate.fit import Data, Fit
from jaxkint.integrals.surrogate.tails import mass_out_of_reach, mass_past_the_sample
from jaxkint.integrals.targets import Cloud, Target
from jaxkint.loops import choose, each, put, take, when
from jaxkint.numerics import Numbers, namespace, safe_divide, sum_by_label
from jaxkint.results.replicates import squared_error
from jaxkint.results.rule import MAX_RELATIVE_ERROR, Rule
from jaxkint.results.status import Flag, flag_if
from jaxkint.results.tails import has_heavy_tail

# Held-out residuals under this share of the values' spread leave the weights nothing to correct.
_WELL_FITTED = 0.02
# The residuals' sum is added as far as it stands out from this many of its standard errors.
_SIGNIFICANT = 2.0
# The weights alone answer when their error bar is under this share of the model's.
_CLEARLY_BETTER = 0.7
# An error bar past this share of the values' spread rests on under 16 effective points.
_MAX_SHARE_OF_SPREAD = 0.25
# With fewer events than this, their number says little about its own error.
_MIN_EVENTS = 8
_MAX_MASS_OUT_OF_REACH = 0.02


class Answer(NamedTuple):
    """`weights` ``(n,)`` are the derivatives of `value` in the values, with the fit's settings held."""

    value: Numbers
    stderr: Numbers
    code: Numbers
    weights: Numbers


class _Integrals(NamedTuple):
    of_covariances: Numbers  # (m,)
    weights: Numbers  # (m,), with which the model's integral sums the values
    variance: Numbers  # of that integral, given the values
    misplaced: Numbers  # the error that the target's nodes make in it


def model_mean(fit: Fit, target: Target) -> Numbers:
    """The integral of the model, in the units of the values."""
    if isinstance(target, Cloud):
        fitted = fit.predict(target.nodes.reshape(-1, target.nodes.shape[-1]))
        return fit.level + fit.scale * (fitted @ target.weights.ravel())
    integrals = fit.process.integrals(fit.inputs, fit.process.chart.rule(target))[0]
    return fit.level + fit.scale * (integrals @ fit.alpha)


def answer(
    fit: Fit,
    data: Data,
    values: Numbers,
    target: Target,
    rule: Callable[[], Rule],
    *,
    differentiated: bool,
) -> Answer:
    """The integral of `values` under `target`, for which `rule` builds weights on demand."""
    xp, n, m = namespace(values), len(values), len(fit.rows)
    y = safe_divide(values - fit.level, fit.scale) * data.used
    exact, is_open = _integrate(fit, target), fit.opened.any()
    value = exact.of_covariances @ fit.alpha

    # Leaving out a point or a group moves the integral by its weights times its residuals.
    groups = data.groups[fit.rows]
    labels = xp.where(groups >= 0, groups, xp.arange(m))
    moves = sum_by_label(exact.weights * fit.group_held_out, labels, n)
    # The process's own variance sees gaps in the sample, which no residual does.
    variance = xp.maximum(squared_error([moves], moves[:0]), exact.variance)
    misfit = xp.sqrt(fit.held_out @ fit.held_out / fit.inputs.live.sum())
    others = [
        exact.misplaced,
        when(is_open, lambda _: mass_past_the_sample(fit, data, y), 0 * value),
    ]
    if isinstance(target, Cloud) and target.is_sample:
        # What the model misses at the target's own points does not average out entirely.
        local = safe_divide(abs(exact.weights) @ fit.held_out**2, abs(exact.weights).sum())
        others.append(xp.sqrt(local * (target.weights**2).sum()))
    further = squared_error([], xp.stack(others))

    def spread_out(on_rows: Numbers) -> Numbers:
        return put(xp.zeros(n), fit.rows, on_rows)

    code = when(
        is_open, lambda _: _flags_of_envelope(fit, data, y), flag_if(is_open & False, Flag(0))
    )
    alone = Answer(value, xp.sqrt(variance + further), code, spread_out(exact.weights))

    def with_weights(alone: Answer) -> Answer:
        weights = rule()
        if n > m:
            # The other rows are all held out. Ordinary residuals at the fitted ones keep the
            # residuals a smooth function, which is what the weights sum well.
            added, error, _ = weights.apply((y - fit.predict(data.points)) * data.used)
            left = (m / xp.maximum(fit.distinct.sum(), m)) ** 2
            share = xp.where(left < 1, 1.0, 0.0)
            stderr = xp.sqrt(share * error**2 + left * variance + further)
            total = alone.weights
            if differentiated:
                pull = _sum_covariances(fit, data.points[None], share * weights.weights[None])[0]
                total = total + share * weights.weights - spread_out(fit.solve(pull))
        else:
            merged = weights.weights[fit.rows] * fit.inputs.live
            merged *= safe_divide(weights.weights.sum(), merged.sum())
            terms = merged * fit.held_out
            added = terms.sum()
            share = (1 - _SIGNIFICANT**2 * safe_divide(terms @ terms, added**2)).clip(0, 1)
            stderr = xp.hypot(alone.stderr, share * added)
            leverage = xp.einsum("ij,ij->j", fit.root, fit.root)
            total = alone.weights + share * spread_out(fit.solve(merged / leverage))
        joint = Answer(value + share * added, stderr, alone.code | weights.code, total)

        plain = Answer(*weights.apply(y), weights.weights)
        # In a closed domain the model's flags, which no offset changes, stand for both.
        plain = plain._replace(code=xp.where(is_open, plain.code, weights.code))
        better = plain.stderr < _CLEARLY_BETTER * joint.stderr
        better &= (plain.code == 0) | (joint.code != 0)
        return choose(
            better | xp.isnan(joint.stderr) | (plain.code == 0) & (joint.code != 0), plain, joint
        )

    needed = is_open | (n > m) | ~(misfit < _WELL_FITTED) | (not data.spans_domain)
    found = when(needed, with_weights, alone)

    size = xp.where(is_open, MAX_RELATIVE_ERROR * abs(found.weights) @ abs(y), _MAX_SHARE_OF_SPREAD)
    code = found.code | flag_if(found.stderr > size, Flag.IMPRECISE) | _flags_of_values(fit, y)
    code |= flag_if((fit.scale == 0) & (fit.level == 0), Flag.UNSEEN)
    # The level is the mean of the values, so its derivative makes the weights sum to 1.
    weights = (
        found.weights + ~is_open * (1 - found.weights.sum()) * fit.distinct / fit.distinct.sum()
    )
    return Answer(fit.level + fit.scale * found.value, fit.scale * found.stderr, code, weights)


def _integrate(fit: Fit, target: Target) -> _Integrals:
    xp, process = namespace(fit.alpha), fit.process
    if isinstance(target, Cloud):
        sets = len(target.nodes)
        each_set = _sum_covariances(fit, target.nodes, target.weights)
        integrals, values = each_set.sum(0), each_set @ fit.alpha * sets
        misplaced = xp.zeros(()) if target.is_sample else values.std(ddof=1) / math.sqrt(sets)
        # All pairs of nodes would cost too much, and one set shows the same gaps.
        first, weights = each_set[0], target.weights[0]
        first, weights = first / weights.sum(), weights / weights.sum()
        nodes = process.inputs(target.nodes[0], weights != 0)
        prior = weights @ process.apply(nodes, nodes, weights)
    else:
        rule = process.chart.rule(target)
        integrals, prior = process.integrals(fit.inputs, rule)
        first, misplaced = integrals, rule.missed
    explained = ((fit.root @ first) ** 2).sum()
    # Less than this of the difference is rounding.
    variance = xp.maximum(prior * (1 - 32 * np.finfo(float).eps) - explained, 0)
    return _Integrals(integrals, fit.solve(integrals), variance, misplaced)


def _sum_covariances(fit: Fit, nodes: Numbers, weights: Numbers) -> Numbers:
    """For each set of weighted nodes, and each fitted row."""

    def one(nodes: Numbers, weights: Numbers) -> Numbers:
        return fit.process.apply(fit.inputs, fit.process.inputs(nodes, weights != 0), weights)

    return each(one, nodes, weights, label="surrogate")


def _flags_of_envelope(fit: Fit, data: Data, y: Numbers) -> Numbers:
    """The envelope must lie among the points, with two of them for each of its parameters."""
    xp, chart = namespace(y), fit.process.chart
    sizes = xp.exp(chart.log_envelope(fit.inputs.t).sum(1)) * fit.inputs.live
    effective = safe_divide(sizes.sum() ** 2, sizes @ sizes)
    sparse = flag_if(~(effective >= 4 * fit.opened.sum()), Flag.SPARSE)
    return sparse | flag_if(mass_out_of_reach(fit, data) > _MAX_MASS_OUT_OF_REACH, Flag.EDGE)


def _flags_of_values(fit: Fit, y: Numbers) -> Numbers:
    """A few values that dwarf the rest, and that the model cannot foresee, leave no error bar."""
    xp, live = namespace(y), fit.inputs.live
    fitted = y[fit.rows] * live
    typical = xp.sort(xp.where(live, fitted, np.inf))[live.sum() // 2]
    deviations = xp.where(fit.distinct, y - typical, 0)
    largest = take((fitted - typical, fit.held_out), xp.argsort(-abs(fitted - typical) * live)[:3])
    unforeseen = (largest[1] ** 2).sum() > 0.05 * (largest[0] ** 2).sum()
    events = (deviations != 0).sum()
    rare = (events > 0) & (events < _MIN_EVENTS)
    heavy = when(unforeseen, lambda _: has_heavy_tail(xp.sort(deviations)[None])[0], unforeseen)
    return flag_if(heavy, Flag.HEAVY_TAIL) | flag_if(rare, Flag.IMPRECISE)
