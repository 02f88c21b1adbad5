"""Normal laws for points ``(d, n)``."""

import numpy as np

from jaxkint.linalg import cholesky, solve_lower
from jaxkint.moments import robust_moments
from jaxkint.numerics import Numbers

# Points this many standard deviations out count half, so that tails do not set the scale.
_OUTLYING = 5.0
# A d x d matrix needs this many points for each dimension, and costs too much beyond this size.
_POINTS_PER_DIMENSION, _MAX_MATRIX = 4, 512


def can_fit_matrix(d: int, n: int) -> bool:
    """Whether n points are enough, and d small enough, for a d x d matrix."""
    return d <= min(_MAX_MATRIX, n // _POINTS_PER_DIMENSION)


def centre_and_spread(x: Numbers) -> tuple[Numbers, Numbers]:
    """Both ``(d, 1)``. The spread is positive even for a chain that never moved."""
    centre, spread = robust_moments(x.T)
    return centre[:, None], spread[:, None] + 1e-15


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
