"""The posterior times a ratio r, from the same fit: a mean becomes E[f r] / E[r]."""

import math

import jax

from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.answers import Functions, answer
from jaxkint.posterior.fit import PosteriorFit, Ratio
from jaxkint.posterior.importance import diagnose_weights, normalised, tail_of
from jaxkint.results.status import Status
from jaxkint.results.tails import UNRELIABLE_SHAPE

# In averages of r. A point with more has no weight, or the ratio is flagged.
_MAX_LOG_RATIO = math.log(1e9)
# Past this variance of the fitted rows' average, over that of all rows, only the latter is used.
_MAX_THINNING = 2.0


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
    shape = xp.clip(tail_of(whole[fit.modes.mode.layout.rows].ravel())[0], 0, UNRELIABLE_SHAPE)
    before = before._replace(excess=shape / (1 - shape))

    fit = fit._replace(trusted=trusted, ratio=before)
    mean = answer(Functions.mean, fit, own[:, None], None if new is None else new[:, None], plain)
    mass = mean.value[0]
    after = before._replace(
        at_draws=whole / mass,
        at_proposals=None if new is None else before.at_proposals * new / mass,
        log_mass=before.log_mass + level + xp.log(mass),
        stderr=xp.hypot(before.stderr, mean.stderr[0] / mass),
    )
    weights = xp.where(trusted, weights, plainly)
    moved = moved._replace(trusted=trusted, weights=weights, ratio=after)
    return moved, diagnose_weights(plainly).status
