"""The posterior times a ratio r, from the same fit: a mean becomes E[f r] / E[r]."""

import math

import jax

from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.answers import Functions, answer
from jaxkint.posterior.fit import Fit, Ratio
from jaxkint.posterior.importance import judge_weights, normalised
from jaxkint.results.status import Status

# In averages of r. A point with more has no weight, or the ratio is flagged.
_MAX_LOG_RATIO = math.log(1e9)


def reweighted(
    fit: Fit, at_draws: Numbers, at_proposals: Numbers | None, plain: bool
) -> tuple[Fit, Status]:
    """From log r, of the same kind as `fit`. It has no proposals if r is unknown there."""
    xp, layout = namespace(fit, at_draws), fit.layout
    slots, _ = normalised(xp.log(layout.weights) + at_draws[layout.rows])
    weights, level = normalised(xp.log(fit.weights) + at_draws)

    def ratio(log_ratio: Numbers) -> Numbers:
        # It may be undefined at a proposal, where the target then has no mass.
        return xp.exp(xp.minimum(xp.nan_to_num(log_ratio - level, nan=0), _MAX_LOG_RATIO))

    own, new = jax.tree.map(ratio, (at_draws, at_proposals))
    mean = answer(Functions.mean, fit, own[:, None], None if new is None else new[:, None], plain)
    mass, before = mean.value[0], fit.ratio or Ratio(1.0, 1.0, 0.0, 0.0)
    after = Ratio(
        before.at_draws * own / mass,
        None if new is None else before.at_proposals * new / mass,
        before.log_mass + level + xp.log(mass),
        xp.hypot(before.stderr, mean.stderr[0] / mass),
    )
    fit = fit._replace(layout=layout._replace(weights=slots), weights=weights, ratio=after)
    return fit, judge_weights(fit.plain_weights).status
