"""Every estimator of a posterior mean, and their combination by held-out error."""

from typing import NamedTuple

import numpy as np

from jaxkint.loops import each, stack, take, when
from jaxkint.numerics import Numbers, interpolate, namespace
from jaxkint.posterior.fit import ModeFit, PosteriorFit, Ratio
from jaxkint.posterior.lines import Lines, past_range
from jaxkint.posterior.stein import fit_control_variate
from jaxkint.results.replicates import Replicated, combine, replicated_mean
from jaxkint.weights.calibration import Weighting

# In draws: the finest probability that a sample resolves by counting.
_RESOLUTION = 0.5
# The map and a question's own features work in float32.
_SINGLE_ROUNDING = float(np.finfo(np.float32).eps)


class Question(NamedTuple):
    """k functions, centred and of order one."""

    at_draws: Numbers  # (k, n)
    #: ``None`` if they came as values.
    at_proposals: Numbers | None
    #: Which are events: a step, where the function that the lines follow reaches `threshold`.
    is_event: Numbers
    threshold: Numbers
    #: Whether the step is known to lie at the threshold, and not just between two draws.
    located: Numbers
    #: The value between the step's two sides, if that is not the threshold.
    between: Numbers | None = None


def plain_mean(fit: PosteriorFit, question: Question) -> Replicated:
    """The average with equal weights, or with the draws' own."""
    found = replicated_mean(fit.layout.weights, question.at_draws[:, fit.layout.rows])
    return found.with_bias(unresolved=question.is_event * _RESOLUTION * fit.layout.weights.max())


def posterior_mean(fit: PosteriorFit, lines: Lines | None, question: Question) -> Replicated:
    """The best mean of each function: within each mode, and then over the modes."""
    xp, fallback, centre = namespace(fit, question), plain_mean(fit, question), 0
    if fit.ratio is not None:
        # Centred so that an error in the ratio's own mean has no effect, to first order.
        centre = question.at_draws @ fit.weights
        question = _times_ratio(question, centre[:, None], fit.ratio)
    proposed = question.at_proposals
    if proposed is not None:
        proposed = proposed.reshape(len(proposed), len(fit.log_shares.value), -1).swapaxes(0, 1)

    def best(_: Replicated) -> Replicated:
        means = each(lambda *own: _mode_mean(question, fit.ratio, *own), fit.modes, lines, proposed)
        shares = xp.exp(fit.log_shares.value)[:, None]
        total = means.weighted_sum(shares)
        unsure = Replicated(0 * shares, fit.log_shares.errors[:, None])
        of_shares = unsure.weighted_sum(shares * (means.value - total.value))
        found = stack([total, of_shares]).weighted_sum(xp.ones_like(shares, shape=(2, 1)))
        return found._replace(value=centre + found.value)

    return when(fit.trusted, best, fallback)


def _times_ratio(question: Question, centre: Numbers, ratio: Ratio) -> Question:
    own, new = (question.at_draws - centre) * ratio.at_draws, question.at_proposals
    new = None if new is None else ((new - centre) * ratio.at_proposals).astype(new.dtype)
    return question._replace(at_draws=own, at_proposals=new, between=0 * question.threshold)


def _mode_mean(
    question: Question,
    ratio: Ratio | None,
    part: ModeFit,
    lines: Lines | None,
    proposed: Numbers | None,
) -> Replicated:
    """Estimators from density values come first, and those from gradients must agree with them."""
    xp, weights, bridge = namespace(part, question), part.mode.layout.weights, part.bridge
    f = question.at_draws[:, part.mode.layout.rows]
    plain = replicated_mean(weights, f)
    centred = f - plain.value[:, None]
    spread = xp.sqrt(centred**2 @ weights)
    rounding = _SINGLE_ROUNDING * (spread + abs(plain.value))
    # An event's edge lies somewhere between two draws, or between two proposals.
    counting = question.is_event * _RESOLUTION / xp.minimum(part.mode.count, 1 / weights.max())
    finest = question.is_event * ~question.located * _RESOLUTION * bridge.shares.max()

    # What a diverging sampler missed, every sum over its draws misses. And weights alone know
    # nothing of values past those of the draws.
    barred, past = bridge.unexplored.sum() * abs(centred).max(1), 0
    from_values: list[Replicated] = []
    if proposed is not None:
        barred = abs(proposed @ bridge.unexplored - plain.value * bridge.unexplored.sum())
        past = abs(abs(past_range(proposed, f)) @ bridge.at_proposals)
        mapped = bridge.correct(weights, f, f, proposed)
        from_values.append(mapped.with_bias(unresolved=finest, inexact=rounding))
    elif lines is not None:
        past = lines.depth * lines.at_ends(centred) * ~question.is_event
    from_values += _weighted(part.weights.smoothed, f, counting + barred + past)
    trusted = combine(plain.with_bias(unresolved=counting + barred + past), from_values)

    from_scores: list[Replicated] = []
    if lines is not None and lines.slopes is not None:
        own, *both = _with_own_features(question, part, lines, f, proposed)
        own = own.with_bias(unresolved=counting * ~question.located + barred, inexact=rounding)
        from_scores += [own, *(b.with_bias(unresolved=finest, inexact=rounding) for b in both)]
        # Weights may grow faster in the tails than the shared features can follow.
        steep = (ratio is not None) | (part.mode.outermost > 0)
        growth = xp.maximum(lines.exposure / part.mode.outer_draw, 1)
        unresolved = counting + barred + steep * past * (proposed is not None)
        from_scores += _weighted(part.weights.calibrated, f, unresolved, growth)
    found = combine(trusted, [one.with_bias(inexact=part.defect * spread) for one in from_scores])
    if ratio is None:
        return found
    return found.with_bias(unresolved=ratio.excess * abs(centred).max(1) * weights.max())


def _weighted(
    weighting: Weighting | None, f: Numbers, unresolved: Numbers, growth: Numbers = 1.0
) -> list[Replicated]:
    if weighting is None:
        return []
    sets = weighting.apply(f, growth).with_bias(unresolved=unresolved)
    return [take(sets, k) for k in range(len(weighting.maps))]


def _with_own_features(
    question: Question, part: ModeFit, lines: Lines, f: Numbers, proposed: Numbers | None
) -> list[Replicated]:
    """The estimate from a question's own features alone, and then with the map if it can be."""
    xp, weights = namespace(part, question), part.mode.layout.weights
    kink = xp.where(question.is_event, interpolate(question.threshold, *lines.ranked), 0)
    if proposed is not None and lines.fitted is not None:
        kink = _sharpened(kink, lines.fitted[1], proposed, question)
    single = (xp.asarray(a, np.float32) for a in (lines.t, kink, lines.slopes, weights, f))
    model, fitted = fit_control_variate(*single)
    own = replicated_mean(weights, f - fitted)
    if proposed is None or lines.fitted is None:
        outermost = lines.at_ends(f - fitted - own.value[:, None])
        return [own.with_bias(unresolved=lines.exposure * outermost)]
    # The same model with q's scores has mean zero under q, and takes from the proposals what it
    # takes from the draws. Only the product of the two misfits is then left.
    slopes, new_t, new_slopes, is_past = lines.fitted
    rest = proposed - model.at(new_t, new_slopes)
    both = part.bridge.correct(weights, f - fitted, f - model.at(lines.t, slopes), rest)
    # Past the last draw on the line, only the proposals show how the model extrapolates.
    outside = (rest - own.value[:, None].astype(rest.dtype)) * is_past
    return [one.with_bias(unresolved=outside @ part.bridge.at_proposals) for one in (own, both)]


def _sharpened(kink: Numbers, t: Numbers, proposed: Numbers, question: Question) -> Numbers:
    """The proposals are denser than the draws, so they place an event's edge better."""
    between = question.threshold if question.between is None else question.between
    xp, above = namespace(kink, proposed), proposed > between[:, None]
    last, first = xp.where(above, -np.inf, t).max(1), xp.where(above, t, np.inf).min(1)
    clean = question.is_event & ~question.located & (last < first) & xp.isfinite(first - last)
    return xp.where(clean, (last + first) / 2, kink)
