"""Stein features: functions ``div v + v . score``, whose mean is zero for any vector field v.

Polynomial fields give the zero-variance control variates of Mira, Solgi and Imparato, and kernel
fields the control functionals of Oates, Girolami and Chopin. The fields along one coordinate
serve what users ask for most: its tail probabilities, quantiles and transforms.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxkint.posterior.modes import Mode

# Each feature adds 1/n to the relative variance of whatever it does not explain.
_DRAWS_PER_FEATURE = 8
_MAX_FEATURES = 600
# Features x draws: 240 MB.
_MAX_ENTRIES = 30_000_000
# Penalties on standardised features. The first leaves a Gaussian target's moments exact.
_RIDGE_EXACT, _RIDGE_POLYNOMIAL, _RIDGE_KERNEL = 1e-12, 1e-7, 1e-6
# With a draw this many deviations out, high moments may not exist: fields then grow linearly.
_HEAVY_TAIL = 9.0
_MAX_DEGREE = 6
_COARSE_KNOTS = np.array([0.04, 0.25, 0.75, 0.96])
_FINE_KNOTS = np.array(
    [0.008, 0.02, 0.04, 0.07, 0.12, 0.25, 0.42, 0.58, 0.75, 0.88, 0.93, 0.96, 0.98, 0.992]
)
_KERNELS = 120
_MIN_KERNELS = 20
_MAX_NARROW_DIMENSION = 5


@dataclass(frozen=True, eq=False)
class Features:
    """Nested groups of features, simplest first. The first feature is the constant 1."""

    values: np.ndarray  # (p, n), each of unit mean square
    ridge: np.ndarray  # (p,)
    ends: list[int]  # where each group ends


def stein_features(mode: Mode, scores: np.ndarray, rng: np.random.Generator) -> Features:
    """As many groups as the number of distinct draws supports."""
    n, d = mode.z.shape
    affordable = max(min(_MAX_FEATURES, _MAX_ENTRIES // n), 2 * d)
    room = min(len(mode.distinct) // _DRAWS_PER_FEATURE, affordable)
    values, ridge, ends = np.empty((room + 1, n)), np.zeros(room + 1), [1]
    values[0] = 1
    for group, penalty in _groups(mode, scores, rng, lambda: room + 1 - ends[-1]):
        size = np.sqrt(
            np.einsum("pi,pi,i->p", group, group, mode.membership) / mode.membership.sum()
        )
        rows = slice(ends[-1], ends[-1] + len(group))
        values[rows], ridge[rows] = group / np.where(size > 0, size, 1)[:, None], penalty
        ends.append(rows.stop)
    return Features(values[: ends[-1]], ridge[: ends[-1]], ends)


def _groups(
    mode: Mode, scores: np.ndarray, rng: np.random.Generator, room: Callable[[], int]
) -> Iterator[tuple[np.ndarray, float]]:
    d = mode.z.shape[1]
    whitened = mode.frame.whiten_scores(scores)
    z, g, t, slope = (
        np.ascontiguousarray(a.T) for a in (mode.z, whitened, mode.t, mode.slopes(scores))
    )
    heavy = np.abs(t[:, mode.distinct]).max() > _HEAVY_TAIL

    def polynomials(degree: int) -> Iterator[tuple[np.ndarray, float]]:
        if math.comb(d + degree - 1, degree) <= room():
            yield (
                _polynomials(z, g, degree, heavy),
                _RIDGE_EXACT if degree <= 2 else _RIDGE_POLYNOMIAL,
            )

    def marginals(knots: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
        if d * len(knots) <= room():
            yield (
                _marginals(t, slope, np.quantile(t[:, mode.distinct], knots, axis=1)),
                _RIDGE_KERNEL,
            )

    def kernels(squared_length: float) -> Iterator[tuple[np.ndarray, float]]:
        if room() >= _MIN_KERNELS:
            centres = mode.z[
                rng.choice(mode.distinct, min(room(), _KERNELS, 15 * d * d), replace=False)
            ]
            yield _kernels(z, g, centres, squared_length), _RIDGE_KERNEL

    yield from polynomials(1)
    if d <= room() < d * (d + 1) // 2:
        yield t * slope + 1, _RIDGE_EXACT
    yield from polynomials(2)
    yield from marginals(_COARSE_KNOTS)
    yield from polynomials(3)
    yield from marginals(_FINE_KNOTS)
    yield from polynomials(4)
    yield from kernels(d)
    for degree in range(5, _MAX_DEGREE + 1):
        yield from polynomials(degree)
    if d <= _MAX_NARROW_DIMENSION:
        yield from kernels(d / 6)


def _polynomials(z: np.ndarray, g: np.ndarray, degree: int, damped: bool) -> np.ndarray:
    """Fields that are the gradients of the monomials of one degree."""
    if degree == 1:
        return g
    d, n = z.shape
    monomials: dict[tuple[int, ...], np.ndarray] = {(): np.ones(n)}

    def monomial(axes: tuple[int, ...]) -> np.ndarray:
        if axes not in monomials:
            monomials[axes] = monomial(axes[:-1]) * z[axes[-1]]
        return monomials[axes]

    # The damping (1 + |z|² / scale)^(1 - degree / 2) brings the field's growth down to linear.
    scale = 4 * (d + 2)
    growth = scale + np.sum(z * z, axis=0)
    features = np.zeros((math.comb(d + degree - 1, degree), n))
    for feature, axes in zip(
        features, itertools.combinations_with_replacement(range(d), degree), strict=True
    ):
        for axis, power in Counter(axes).items():
            k = axes.index(axis)
            feature += power * monomial(axes[:k] + axes[k + 1 :]) * g[axis]
            if power > 1:
                feature += power * (power - 1) * monomial(axes[:k] + axes[k + 2 :])
        if damped:
            feature -= degree * (degree - 2) * monomial(axes[:-1]) * z[axes[-1]] / growth
    return features * (growth / scale) ** (1 - degree / 2) if damped else features


def _marginals(t: np.ndarray, slope: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Bumps of one coordinate, pushing along the direction in which that coordinate grows."""
    widths = np.maximum(np.gradient(knots, axis=0), 1e-6)[:, :, None]
    u = (t - knots[:, :, None]) / widths
    return (np.exp(np.maximum(-u * u / 2, -60)) * (slope - u / widths)).reshape(-1, t.shape[1])


def _kernels(
    z: np.ndarray, g: np.ndarray, centres: np.ndarray, squared_length: float
) -> np.ndarray:
    """Fields that are the gradients of Gaussian bumps."""
    squared = (
        np.sum(z * z, axis=0) - 2 * centres @ z + np.sum(centres**2, axis=1)[:, None]
    ) / squared_length
    inward = centres @ g - np.sum(z * g, axis=0)
    return np.exp(np.maximum(-squared / 2, -60)) * (squared - len(z) + inward)
