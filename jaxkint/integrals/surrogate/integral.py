"""The answer from a fit: its exact integral, plus the weights' sum of what it misses."""

from collections.abc import Callable
from typing import NamedTuple

from jaxkint.integrals.surrogate import diagnostics
from jaxkint.integrals.surrogate.closed_form import Exact, integrate_exactly, sum_covariances
from jaxkint.integrals.surrogate.extrapolation import across_gaps, between_levels, up_to_the_sides
from jaxkint.integrals.surrogate.regression import WELL_FITTED, Data, SurrogateFit
from jaxkint.integrals.target_weights import of_few_points
from jaxkint.integrals.targets import Box, Cloud, Target
from jaxkint.loops import choose, put, when
from jaxkint.numerics import Numbers, namespace, safe_divide, sum_by_label
from jaxkint.results.replicates import squared_error
from jaxkint.results.rule import MAX_RELATIVE_ERROR, Rule
from jaxkint.results.status import Flag, flag_if

#: In more dimensions kernel weights lean towards the sample, and their replicates do not show it.
MAX_WEIGHTED_DIMENSION = 4
# An error bar past this share of the values' spread rests on under 16 effective points.
_MAX_SHARE_OF_SPREAD = 0.25
# The model is mostly a guess if the weights find less of the envelope than this; or if they are
# unflagged, and it differs from them by this share of the integral and by more than their error.
_MIN_SHARE_FOUND, _MAX_EXCESS = 0.5, 0.1


class Integral(NamedTuple):
    """`weights` ``(n,)`` are the derivatives of `value` in the values, if the settings are held."""

    value: Numbers
    stderr: Numbers
    code: Numbers
    weights: Numbers


class _Partial(NamedTuple):
    """An `Integral` in the fit's units, whose error bar is not yet whole.

    `guessed` is the model's error in empty places. It joins `stderr` last, by the model's share.
    """

    value: Numbers
    stderr: Numbers
    code: Numbers
    weights: Numbers
    guessed: Numbers


def integrate_fit(
    fit: SurrogateFit,
    data: Data,
    values: Numbers,
    target: Target,
    weigh: Callable[[], Rule],
    *,
    differentiated: bool,
) -> Integral:
    """The integral of `values` under `target`, for which `weigh` builds a rule on demand."""
    xp, is_open = namespace(values), fit.opened.any()
    y = safe_divide(values - fit.level, fit.scale) * data.used
    exact = integrate_exactly(fit, target)
    code = when(is_open, lambda _: diagnostics.of_envelope(fit, data), flag_if(is_open, Flag(0)))
    stderr = xp.sqrt(_variance(fit, data, exact))
    guessed = across_gaps(fit, exact.weights) if data.spans_domain else xp.zeros(())
    if isinstance(target, Box):
        guessed = xp.hypot(guessed, up_to_the_sides(fit, target))
    alone = _Partial(exact.value, stderr, code, _on_all_rows(fit, exact.weights), guessed)
    found = when(
        _needs_weights(fit, data),
        lambda _: _with_weights(fit, data, y, weigh(), alone, differentiated),
        alone,
    )
    stderr, code = _judge(fit, data, y, target, exact, xp.hypot(found.stderr, found.guessed))
    # The level is the mean of the values, so its derivative makes the weights sum to 1.
    shortfall = ~is_open * (1 - found.weights.sum()) / fit.distinct.sum()
    value, weights = fit.level + fit.scale * found.value, found.weights + shortfall * fit.distinct
    return Integral(value, fit.scale * stderr, code | found.code, weights)


def _needs_weights(fit: SurrogateFit, data: Data) -> Numbers:
    xp, (n, d), misfit = namespace(fit.alpha), data.points.shape, fit.misfit
    no_help = diagnostics.is_even(fit, data) | (d > MAX_WEIGHTED_DIMENSION)
    enough = (misfit < WELL_FITTED) | xp.isfinite(misfit) & no_help
    return ~enough | fit.opened.any() | (n > len(fit.rows)) | (not data.spans_domain)


def _with_weights(
    fit: SurrogateFit, data: Data, y: Numbers, rule: Rule, alone: _Partial, differentiated: bool
) -> _Partial:
    """The model with its residuals' sum, blended with the weights alone."""
    xp, is_open = namespace(y), fit.opened.any()
    found = when(is_open, lambda _: diagnostics.share_found(fit, data, rule.weights), xp.ones(()))
    if len(y) > len(fit.rows):
        joint = _with_other_rows(fit, data, rule, alone, differentiated)
    else:
        # In a closed domain the fit has no bias to speak of, and the sum only adds noise.
        weights = rule.weights / xp.maximum(found, 1)
        summed = _with_held_out(fit, weights, alone)
        # A target far from the sample's own law can show a bias, though too noisily to remove it.
        probed = (fit.misfit > WELL_FITTED) & (not data.spans_domain)
        joint = choose(probed, alone._replace(stderr=summed.stderr), alone)
        joint = choose(is_open, summed, joint)

    value, stderr, code = rule.apply(y)
    # Where events are rare, the points that the weights favour may happen to show none.
    noise = xp.exp(fit.process.settings.log_noise[:2]).sum() * (rule.weights @ rule.weights)
    # A difference that the model's error bar cannot explain is a bias of the weights.
    bias = xp.nan_to_num(xp.maximum((value - joint.value) ** 2 - joint.stderr**2, 0))
    # The flags that a rule gives the values depend on an offset, so a closed domain has none.
    closed = xp.sqrt(xp.maximum(stderr**2, noise) + bias), rule.code
    stderr, code = choose(is_open, (stderr, code), closed)
    plain = _Partial(value, stderr, code, rule.weights, xp.zeros(()))

    unseen = ~(found > _MIN_SHARE_FOUND)

    def without_model(_: _Partial) -> _Partial:
        return plain._replace(code=plain.code | diagnostics.of_unseen_envelope(fit, y) * unseen)

    excess = abs(joint.value - value) - _MAX_EXCESS * abs(rule.weights) @ abs(y) - 4 * stderr
    is_guess = unseen | is_open & (code == 0) & (excess > 0)
    blended = _blend(joint._replace(code=joint.code | rule.code), plain)
    if not data.spans_domain:
        # A close fit needs no points under the target itself, so long as they lie round it.
        blended = blended._replace(
            code=blended.code | of_few_points(rule) * (fit.misfit > WELL_FITTED)
        )
    return when(is_guess, without_model, blended)


def _judge(
    fit: SurrogateFit, data: Data, y: Numbers, target: Target, exact: Exact, stderr: Numbers
) -> tuple[Numbers, Numbers]:
    """The error bar with what no weights on the sample can correct, and the flags."""
    xp, (code, excess) = namespace(y), diagnostics.of_values(fit, data, y, exact.weights)

    def beyond(_: tuple) -> tuple[Numbers, Numbers]:
        limit = MAX_RELATIVE_ERROR * diagnostics.envelope_mass(fit, data)
        return diagnostics.mass_past_the_sample(fit, data, y), limit

    past, limit = when(fit.opened.any(), beyond, (xp.zeros(()), xp.full((), _MAX_SHARE_OF_SPREAD)))
    probes = [stderr, exact.misplaced, past, excess, between_levels(fit, y, target)]
    if isinstance(target, Cloud) and target.is_sample:
        # What the model misses at the target's own points does not average out entirely.
        local = safe_divide(abs(exact.weights) @ fit.held_out**2, abs(exact.weights).sum())
        probes.append(xp.sqrt(local * (target.weights**2).sum()))
    stderr = xp.sqrt(squared_error([], xp.stack(probes)))
    code |= flag_if(stderr > limit, Flag.IMPRECISE) | flag_if(past > limit / 2, Flag.EDGE)
    return stderr, code | diagnostics.of_voids(fit, data, y, target, stderr)


def _variance(fit: SurrogateFit, data: Data, exact: Exact) -> Numbers:
    """Of the model's integral: the jackknife's, or the process's own if that sees wider gaps."""
    xp, groups = namespace(fit.alpha), data.groups[fit.rows]
    labels = xp.where(groups >= 0, groups, xp.arange(len(groups)))
    # Leaving out a point or a group moves the integral by its weights times its residuals.
    moves = sum_by_label(exact.weights * fit.group_held_out, labels, len(data.groups))
    return xp.maximum(squared_error([moves], moves[:0]), exact.variance)


def _with_held_out(fit: SurrogateFit, weights: Numbers, alone: _Partial) -> _Partial:
    """Add the sum of each row's held-out residual. It measures a bias, so it is also an error."""
    xp, on_rows = namespace(weights), weights[fit.rows] * fit.inputs.live
    # A row stands for its repeats.
    on_rows *= safe_divide(weights.sum(), on_rows.sum())
    added = on_rows @ fit.held_out
    slopes = fit.solve(on_rows / xp.einsum("ij,ij->j", fit.root, fit.root))
    total = alone.weights + _on_all_rows(fit, slopes)
    # The sum may be small by chance, so its own noise counts too.
    stderr = xp.sqrt(alone.stderr**2 + added**2 + on_rows**2 @ fit.held_out**2)
    return alone._replace(value=alone.value + added, stderr=stderr, weights=total)


def _with_other_rows(
    fit: SurrogateFit, data: Data, rule: Rule, alone: _Partial, differentiated: bool
) -> _Partial:
    """Add the sum of the residuals where most rows were not fitted.

    The fitted rows keep their ordinary residuals, so that the weights sum one smooth function.
    """
    xp, fitted = namespace(fit.alpha), fit.inputs.live.sum() / fit.distinct.sum()
    added, error, _ = rule.apply(fit.residuals)
    stderr = xp.hypot(error, fitted * alone.stderr)
    total = alone.weights
    if differentiated:
        pull = sum_covariances(fit, data.points[None], rule.weights[None])[0]
        total = total + rule.weights - _on_all_rows(fit, fit.solve(pull))
    return alone._replace(value=alone.value + added, stderr=stderr, weights=total)


def _blend(joint: _Partial, plain: _Partial) -> _Partial:
    """Mostly the one with the smaller error bar, or wholly one that alone is unflagged.

    The two share most of their error, so the shares go with the fourth power and not the square.
    """
    xp = namespace(joint, plain)
    share = xp.nan_to_num(1 / (1 + (plain.stderr / joint.stderr) ** 4))
    agree = abs(plain.value - joint.value) < 2 * plain.stderr
    share = xp.where((plain.code == 0) & (joint.code != 0) & agree, 1, share)
    share = xp.where((plain.code != 0) & (joint.code == 0), 0, share)
    joint = choose(xp.isfinite(joint.stderr + joint.value), joint, plain)
    mixed = _Partial(*(a + share * (b - a) for a, b in zip(joint, plain, strict=True)))
    return mixed._replace(code=xp.where(share > 0.5, plain.code, joint.code))


def _on_all_rows(fit: SurrogateFit, on_rows: Numbers) -> Numbers:
    return put(namespace(on_rows).zeros(len(fit.distinct)), fit.rows, on_rows)
