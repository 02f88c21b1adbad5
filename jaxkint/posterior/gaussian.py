"""Gaussians fitted to draws: the frame for kernels and features, and the evidence's proposal."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from scipy import special

# Draws this many robust standard deviations out count half, so that tails do not set the scale.
_OUTLYING = 5.0
_MAD_TO_SD = 1.4826
_ROWS_FOR_MEDIAN = 4096
# With fewer rows than this for each dimension, a full covariance is mostly noise.
_ROWS_PER_DIMENSION = 5
_MAX_FULL_DIMENSION = 1024
_JITTER = 1e-13


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A normal law: `factor` is a lower triangular root of its covariance, or its diagonal."""

    mean: np.ndarray
    factor: np.ndarray

    @functools.cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.factor) if self.factor.ndim == 2 else 1 / self.factor

    @property
    def log_volume(self) -> float:
        """The log determinant of `factor`."""
        return float(np.log(np.diag(self.factor) if self.factor.ndim == 2 else self.factor).sum())

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Points in the coordinates in which this law is standard."""
        return _times(points - self.mean, self._inverse.T)

    def colour(self, standard: np.ndarray) -> np.ndarray:
        """The inverse of `whiten`."""
        return self.mean + _times(standard, self.factor.T)

    def whiten_scores(self, scores: np.ndarray) -> np.ndarray:
        """Gradients with respect to the whitened coordinates."""
        return _times(scores, self.factor)

    def colour_scores(self, whitened: np.ndarray) -> np.ndarray:
        """The inverse of `whiten_scores`."""
        return _times(whitened, self._inverse)

    def along_axes(self, standard: np.ndarray) -> np.ndarray:
        """Whitened vectors projected on the direction in which each original coordinate grows."""
        if self.factor.ndim == 1:
            return standard
        return standard @ (self.factor / np.linalg.norm(self.factor, axis=1, keepdims=True)).T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """At each row."""
        return standard_log_density(self.whiten(points)) - self.log_volume

    def scores(self, points: np.ndarray) -> np.ndarray:
        """The gradient of `log_density` at each row."""
        return self.colour_scores(-self.whiten(points))


def _times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return rows @ matrix if matrix.ndim == 2 else rows * matrix


def standard_log_density(standard: np.ndarray) -> np.ndarray:
    """Of the standard normal law, at each row."""
    return (
        -(np.einsum("ij,ij->i", standard, standard) + standard.shape[1] * math.log(2 * math.pi)) / 2
    )


def tail_damping(points: np.ndarray) -> np.ndarray:
    """A weight for each row: near 1, but for far outliers."""
    some = points[:: -(-len(points) // _ROWS_FOR_MEDIAN)]
    centre = np.median(some, axis=0)
    spread = _MAD_TO_SD * np.median(np.abs(some - centre), axis=0)
    spread = np.where(spread > 0, spread, np.ptp(points, axis=0) + (np.ptp(points, axis=0) == 0))
    squared = np.mean(((points - centre) / spread) ** 2, axis=1)
    return 1 / (1 + (squared / _OUTLYING**2) ** 2)


def fit_gaussian(points: np.ndarray, weights: np.ndarray, shrinkage: float = 0.0) -> Gaussian:
    """Match the weighted moments, with correlations scaled by ``1 - shrinkage``."""
    weights = weights / weights.sum()
    mean = weights @ points
    scaled = (points - mean) * np.sqrt(np.maximum(weights, 0))[:, None]
    spread = np.sqrt(np.einsum("ij,ij->j", scaled, scaled)) + _JITTER * np.abs(mean) + 1e-150
    most = min(np.count_nonzero(weights) / _ROWS_PER_DIMENSION, _MAX_FULL_DIMENSION)
    if shrinkage == 1 or points.shape[1] > most:
        return Gaussian(mean, spread)
    scaled /= spread
    correlation = (1 - shrinkage) * (scaled.T @ scaled)
    np.fill_diagonal(correlation, 1 + _JITTER * len(mean))
    return Gaussian(mean, spread[:, None] * np.linalg.cholesky(correlation))


def fit_to_scores(points: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Gaussian:
    """The law whose scores are the regression of `scores` on `points`, if there is one.

    It is exact for a Gaussian target, where moments from n draws in d dimensions are not.
    """
    rough = fit_gaussian(points, weights)
    if rough.factor.ndim == 1:
        return rough
    weights = weights / weights.sum()
    z, g = rough.whiten(points), rough.whiten_scores(scores)
    precision = -(z * weights[:, None]).T @ g
    values, vectors = np.linalg.eigh((precision + precision.T) / 2)
    if values[0] <= 0:
        return rough
    covariance = vectors / values @ vectors.T
    return Gaussian(
        rough.colour(covariance @ (weights @ g)), rough.factor @ np.linalg.cholesky(covariance)
    )


def sobol_normal(d: int, size: int, copies: int, rng: np.random.Generator) -> np.ndarray:
    """Shape ``(copies * size, d)``: independently scrambled sets of even standard normal points."""
    from scipy.stats import qmc

    power = max(size - 1, 1).bit_length()
    sets = [qmc.Sobol(d, rng=rng.spawn(1)[0]).random_base2(power)[:size] for _ in range(copies)]
    # Half a step of the generator's 30-bit lattice keeps the points off zero.
    return special.ndtri(np.concatenate(sets) + 2.0**-31)
