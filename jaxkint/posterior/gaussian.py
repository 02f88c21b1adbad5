"""Robust centres, spreads and normal laws for points ``(d, n)``."""

import numpy as np

from jaxkint.linalg import cholesky, solve_lower
from jaxkint.loops import iterate
from jaxkint.numerics import Numbers, namespace

# Points this many standard deviations out count half, so that tails do not set the scale.
_OUTLYING = 5.0
# A d x d matrix needs this many points for each dimension, and costs too much beyond this size.
_POINTS_PER_DIMENSION, _MAX_MATRIX = 4, 512


def can_fit_matrix(d: int, n: int) -> bool:
    """Whether n points are enough, and d small enough, for a d x d matrix."""
    return d <= min(_MAX_MATRIX, n // _POINTS_PER_DIMENSION)


def standardise(x: Numbers, weights: Numbers) -> tuple[Numbers, Numbers]:
    """A centre and a spread ``(d, 1)``: a normal law's own, and little moved by outliers."""
    xp, weights = namespace(x, weights), weights[:, None].astype(x.dtype)
    centre = x @ weights

    def refine(_: Numbers, state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        clipped = xp.clip((x - state[0]) / state[1], -_OUTLYING, _OUTLYING)
        shift = clipped @ weights
        spread = xp.sqrt((clipped - shift) ** 2 @ weights) + 1e-6
        return state[0] + state[1] * shift, state[1] * spread

    return iterate(5, refine, (centre, abs(x - centre) @ weights + 1e-15))


def damped(weights: Numbers, u: Numbers) -> Numbers:
    """`weights` that sum to one, lowered where the standardised points `u` are far out."""
    weights = weights / (1 + ((u * u).mean(0) / _OUTLYING**2) ** 2)
    return weights / weights.sum()


def whitener(centred: Numbers, weights: Numbers) -> Numbers:
    """The lower triangular matrix that gives `centred` the identity for its covariance."""
    covariance = (centred * weights) @ centred.T
    eye, eps = np.eye(len(centred), dtype=covariance.dtype), np.finfo(covariance.dtype).eps
    jitter = len(centred) * eps * (covariance + eps) * eye
    return solve_lower(cholesky(covariance + jitter), eye)
