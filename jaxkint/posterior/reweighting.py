"""The posterior times a ratio r, from the same fit: a mean becomes E[f r] / E[r]."""

import math

import jax

from jaxkint.loops import each
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.answers import Functions, answer
from jaxkint.posterior.fit import PosteriorFit, Ratio
from jaxkint.posterior.importance import diagnose_weights, normalised, tail_of
from jaxkint.posterior.mode import Mode, evaluated
from jaxkint.results.status import Flag, Status, flag_if
from jaxkint.results.tails import UNRELIABLE_SHAPE, excess_of_power_law, tail_size

# In averages of r. A point with more has no weight, or the ratio is flagged.
_MAX_LOG_RATIO = math.log(1e9)
# Past this variance of the fitted rows' average, over that of all rows, only the latter is used.
_MAX_THINNING = 2.0
# If log p - log q averages this much at the few outermost new points, q misses what lies past them.
_OUTERMOST, _TOO_LIGHT = 4, 0.1
# A ratio whose own mean is known no better than this share rests on what no point has seen.
_MAX_ERROR = 0.05


def reweighted(
    fit: PosteriorFit, at_draws: Numbers, at_proposals: Numbers | None, plain: bool
) -> tuple[PosteriorFit, Status]:
    """From log r, of the same kind as `fit`. It has no proposals if r is unknown there."""
    xp, layout = namespace(fit, at_draws), fit.layout
    slots, _ = normalised(xp.log(layout.weights) + at_draws[layout.rows])
    weights, level = normalised(xp.log(fit.weights) + at_draws)

    def ratio(log_ratio: Numbers) -> Numbers:
        # It may be undefined at a proposal, where the target then has no mass.
        return xp.exp(xp.minimum(xp.nan_to_num(log_ratio - level, nan=0), _MAX_LOG_RATIO))

    (own, new), before = jax.tree.map(ratio, (at_draws, at_proposals)), fit.ratio or Ratio()
    moved = fit._replace(layout=layout._replace(weights=slots))
    whole, plainly = before.at_draws * own, moved.plain_weights
    # Weighted draws were fitted without most of their light rows, which the ratio may now need.
    trusted = fit.trusted & (plainly @ whole < _MAX_THINNING * len(whole) * (plainly @ plainly))
    whole_new = None if new is None else before.at_proposals * new
    before = before._replace(excess=_excess(fit.modes.mode, whole, whole_new))

    fit = fit._replace(trusted=trusted, ratio=before)
    mean = answer(Functions.mean, fit, own[:, None], None if new is None else new[:, None], plain)
    mass = mean.value[0]
    after = before._replace(
        at_draws=whole / mass,
        at_proposals=None if whole_new is None else whole_new / mass,
        log_mass=before.log_mass + level + xp.log(mass),
        stderr=xp.hypot(before.stderr, mean.stderr[0] / mass),
    )
    weights = xp.where(trusted, weights, plainly)
    moved = moved._replace(trusted=trusted, weights=weights, ratio=after)
    unsure = flag_if(mean.stderr[0] > _MAX_ERROR * mass, Flag.HEAVY_WEIGHTS)
    return moved, diagnose_weights(plainly).status | Status(unsure)


def _excess(modes: Mode, at_draws: Numbers, at_proposals: Numbers | None) -> Numbers:
    """The part of a ratio's mean that may lie past every point, over the largest draw's part."""
    xp, values = namespace(modes, at_draws), at_draws[modes.layout.rows].ravel()
    ordered, count = xp.sort(values), tail_size(len(values))
    shape = tail_of(values)[0]
    power, growth = excess_of_power_law(ordered)
    # The draws' largest is often far short of what a power law through their whole tail expects.
    expected = ordered[-count - 1] * count**power / ordered[-1]
    excess = (shape > 0) * expected * growth
    if at_proposals is None:
        shape = xp.clip(shape, 0, UNRELIABLE_SHAPE)
        return xp.maximum(excess, shape / (1 - shape))
    ratios = at_proposals.reshape(len(modes.count), -1)
    return excess * each(_shortfall_in_tail, modes, ratios).max()


def _shortfall_in_tail(mode: Mode, ratio: Numbers) -> Numbers:
    """From 0 to 1: how surely the fitted law is too light where the `ratio` is largest."""
    xp, at_new = namespace(mode, ratio), mode.proposals.at_new
    if at_new is None:
        return xp.ones(())
    largest = xp.argsort(-evaluated(ratio, at_new.shape[1]))[:_OUTERMOST]
    shortfall = at_new.ravel()[largest].mean() - mode.level_and_misfit[0]
    return xp.nan_to_num(shortfall / _TOO_LIGHT).clip(0, 1)
