"""Whether stored values are the density of transformed draws, and not of those given.

Values that hold a log Jacobian t describe the draws' law times exp(t). Under them t averages more
than it does over the draws, by about its variance. Testing for just that shift finds smaller
mistakes than the general checks do, and a small one can still spoil the evidence.
"""

import numpy as np

from jaxkint.loops import take
from jaxkint.numerics import is_traced
from jaxkint.posterior.chains import variance_of_mean
from jaxkint.posterior.fit import PosteriorFit
from jaxkint.posterior.sources.draws import Draws

# The likelihood ratio that convicts one suspect. By chance it is reached in under 0.4% of runs.
_ODDS = 40.0


def stray_jacobian(draws: Draws, fit: PosteriorFit) -> str | None:
    """The name of the transform whose Jacobian the values seem to hold, if any."""
    if draws.jacobians is None or is_traced(fit):
        return None
    (names, at), largest = draws.jacobians, fit.log_shares.value.argmax()
    modes = take(fit.modes, largest)
    (rows, weights), bridge = modes.mode.layout, modes.bridge
    new = at(fit.proposals).reshape(len(fit.log_shares.value), -1, len(names))[largest].T
    t = at(draws.sites)[rows].T.astype(float)
    mean = t @ weights
    # A proposal may fall past a side that no draw reaches, and then has no weight.
    by_values = bridge.correct(weights, t, t, np.where(np.isfinite(new), new, mean[:, None]))
    shift, gap = (t - mean[:, None]) ** 2 @ weights, by_values.value - mean
    # Its probes of bias are left out, as they assume that the draws follow the values.
    noise = variance_of_mean(t, weights) + (by_values.errors[:, :-3] ** 2).sum(1)
    log_odds = shift * (gap - shift / 2) / noise
    # A far larger gap has some other cause.
    log_odds = np.where(gap < 1.5 * shift + 3 * np.sqrt(noise), log_odds, 0)
    worst = np.nan_to_num(log_odds).argmax()
    return names[worst] if log_odds[worst] > np.log(_ODDS * len(names)) else None
