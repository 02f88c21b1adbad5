"""Every estimator of a posterior mean, and their combination by held-out error."""

from typing import NamedTuple

import numpy as np

from jaxkint.loops import each, stack, take, when
from jaxkint.numerics import Numbers, interpolate, namespace
from jaxkint.posterior.fit import Fit, ModeFit
from jaxkint.posterior.mode import Mode
from jaxkint.posterior.stein import Directions, fit_model
from jaxkint.results.replicates import Replicated, average, combine

# In draws: the finest probability that a sample resolves by counting.
_RESOLUTION = 0.5
# The map and a question's own features work in float32.
_SINGLE_ROUNDING = float(np.finfo(np.float32).eps)


class Lines(NamedTuple):
    """For each of k functions, the line that its own Stein features lie along, in one mode."""

    t: Numbers
    slopes: Numbers
    #: The fitted law's slopes at the draws, and the line and those slopes at the proposals.
    fitted: tuple[Numbers, Numbers, Numbers] | None
    #: The function's values and t at the draws, each sorted. They pair off if it rises along t.
    ranked: tuple[Numbers, Numbers]


class Question(NamedTuple):
    """k functions, centred and of order one."""

    at_draws: Numbers  # (k, n)
    #: ``None`` if they came as values.
    at_proposals: Numbers | None
    #: Which are events: a step, where the function that the lines follow reaches `threshold`.
    is_event: Numbers
    threshold: Numbers
    #: Whether the step is known to lie at the threshold, and not just between two draws.
    located: bool


def find_lines(fit: Fit, values: Numbers, proposed: bool) -> Lines | None:
    """For the functions with these `values` at the draws, stacked over the modes."""
    if fit.modes.directions is None:
        return None

    def one(mode: Mode, directions: Directions) -> Lines:
        xp, slopes = namespace(mode), directions.slopes
        f, x = values[:, mode.layout.rows], mode.draws.x
        u = directions.line(x, mode.layout.weights.astype(x.dtype), f.astype(x.dtype))
        t, new = u @ x, mode.proposals.placed
        fitted = (
            (slopes(u, mode.draws.scores), u @ new.x, slopes(u, new.scores)) if proposed else None
        )
        return Lines(t, slopes(u, mode.scores), fitted, (xp.sort(f, axis=1), xp.sort(t, axis=1)))

    return each(one, fit.modes.mode, fit.modes.directions)


def plain_mean(fit: Fit, question: Question) -> Replicated:
    """The average with equal weights."""
    found = average(fit.layout.weights, question.at_draws[:, fit.layout.rows])
    return found.with_bias(unresolved=question.is_event * _RESOLUTION * fit.layout.weights.max())


def posterior_mean(fit: Fit, lines: Lines | None, question: Question) -> Replicated:
    """The best mean of each function: within each mode, and then over the modes."""
    xp, proposed = namespace(fit, question), question.at_proposals
    if proposed is not None:
        proposed = proposed.reshape(len(proposed), len(fit.log_shares.value), -1).swapaxes(0, 1)

    def best(plain: Replicated) -> Replicated:
        means = each(lambda *own: _mode_mean(question, *own), fit.modes, lines, proposed)
        shares = xp.exp(fit.log_shares.value)[:, None]
        total = means.weighted_sum(shares)
        unsure = Replicated(0 * shares, fit.log_shares.errors[:, None])
        of_shares = unsure.weighted_sum(shares * (means.value - total.value))
        return stack([total, of_shares]).weighted_sum(xp.ones_like(shares, shape=(2, 1)))

    return when(fit.trusted, best, plain_mean(fit, question))


def _mode_mean(
    question: Question, part: ModeFit, lines: Lines | None, proposed: Numbers | None
) -> Replicated:
    """Estimators from density values come first, and those from gradients must agree with them."""
    xp, weights = namespace(part, question), part.mode.layout.weights
    f = question.at_draws[:, part.mode.layout.rows]
    counting = question.is_event * _RESOLUTION / xp.minimum(part.mode.count, 1 / weights.max())
    plain = average(weights, f)
    spread = xp.sqrt((f - plain.value[:, None]) ** 2 @ weights)
    rounding = _SINGLE_ROUNDING * (spread + abs(plain.value))
    from_values: list[Replicated] = []
    from_scores: list[Replicated] = []

    for weighting, found in (
        (part.weights.smoothed, from_values),
        (part.weights.calibrated, from_scores),
    ):
        if weighting is not None:
            sets = weighting.apply(f).with_bias(unresolved=counting)
            found += [take(sets, k) for k in range(len(weighting.maps))]
    if proposed is not None:
        finest = question.is_event * (not question.located) * _RESOLUTION / proposed.shape[1]
        mapped = part.bridge.correct(weights, f, f, proposed)
        from_values.append(mapped.with_bias(unresolved=finest, inexact=rounding))
    if lines is not None:
        kink = xp.where(
            question.is_event, interpolate(question.threshold, *lines.ranked), 0
        ).astype(np.float32)
        model, fitted = fit_model(
            lines.t, kink, lines.slopes, *(a.astype(np.float32) for a in (weights, f))
        )
        own = average(weights, f - fitted)
        from_scores.append(
            own.with_bias(unresolved=counting * (not question.located), inexact=rounding)
        )
        if proposed is not None and lines.fitted is not None:
            # The same model with q's scores has mean zero under q, and takes from the proposals
            # what it takes from the draws. Only the product of the two misfits is then left.
            slopes, new_t, new_slopes = lines.fitted
            rest = f - model.at(lines.t, slopes), proposed - model.at(new_t, new_slopes)
            both = part.bridge.correct(weights, f - fitted, *rest)
            from_scores.append(both.with_bias(unresolved=finest, inexact=rounding))

    trusted = combine(plain.with_bias(unresolved=counting), from_values)
    return combine(trusted, [one.with_bias(inexact=part.defect * spread) for one in from_scores])
