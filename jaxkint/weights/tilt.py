"""Exponential tilting: the least change of weights, in entropy, that gives features set means.

As a way to weight a sample this is entropy balancing (Hainmueller 2012).
"""

from typing import NamedTuple

import numpy as np

from jaxkint.linalg import solve
from jaxkint.loops import iterate, when
from jaxkint.numerics import Numbers, first_largest, matmul, namespace

_MAX_STEPS = 20
# Newton's method doubles its digits at each step, so the step after this gain would be idle.
_CONVERGED = 1e-7
_HALVINGS = 10


class Tilt(NamedTuple):
    """Weights ``(n,)`` that sum to 1, in proportion to ``exp(features @ coefficients)``."""

    coefficients: Numbers
    weights: Numbers


def curvature(features: Numbers, weights: Numbers, penalty: Numbers) -> Numbers:
    """The Hessian of the loss: the features' covariance under the weights, plus the ridge."""
    xp = namespace(features, weights)
    rooted = (features - matmul(weights, features)) * xp.sqrt(weights)[:, None]
    return matmul(rooted.T, rooted) + xp.diag(penalty)


def tilt(
    features: Numbers, base: Numbers, means: Numbers, penalty: Numbers, start: Numbers
) -> Tilt:
    """Tilt the log weights `base` until `features` ``(n, p)`` have `means`, by Newton's method.

    `penalty` ``(p,)`` is a ridge on the coefficients: the larger, the more a mean may be missed.
    """
    xp = namespace(features, means, start)

    def best_of(candidates: Numbers) -> tuple[Tilt, Numbers]:
        logs = features @ candidates.T + base[:, None]
        weights = xp.exp(logs - logs.max(0))
        loss = logs.max(0) + xp.log(weights.sum(0)) - candidates @ means
        loss = xp.nan_to_num(loss + candidates**2 @ penalty / 2, nan=np.inf)
        best = first_largest(-loss)
        found = Tilt(candidates[best], weights[:, best] / weights[:, best].sum())
        return found, loss[-1] - loss[best]

    def newton(state: tuple[Tilt, Numbers]) -> tuple[Tilt, Numbers]:
        coefficients, weights = state[0]
        shortfall = means - weights @ features - penalty * coefficients
        step = solve(curvature(features, weights, penalty), shortfall)
        sizes = np.r_[0.5 ** np.arange(_HALVINGS), 0]
        return best_of(coefficients + sizes[:, None] * xp.nan_to_num(step))

    first = best_of(start[None])[0], xp.ones(())
    last = iterate(_MAX_STEPS, lambda _, state: when(state[1] > _CONVERGED, newton, state), first)
    return last[0]
