"""Weights that give a sample the means of a target, for the features in which the two differ.

The features are the columns, their squares and, in a few dimensions, their products and Gaussian
bumps. Those whose means differ by more than chance are balanced exactly. If there is any shift, so
are all the columns, as far as the sample can afford. With no shift the weights stay equal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxkint.batching import one_at_a_time
from jaxkint.linalg import solve
from jaxkint.loops import in_chunks, is_staged, iterate, when
from jaxkint.numerics import (
    Numbers,
    held,
    is_traced,
    matmul,
    namespace,
    safe_divide,
    special_functions,
    thinning,
)
from jaxkint.weights.tilt import Tilt, curvature, tilt

# In standard deviations: no outlier may stand in for a shift.
_FURTHEST = 6.0
# These keep the features under about a thousand, as balancing costs their cube.
_MAX_SQUARED_COLUMNS = 500
_MAX_CROSSED_COLUMNS = 10
_BUMPS = 48
# Numbers in the table of features that the coefficients are fitted to.
_MAX_ENTRIES = 1 << 24
_MAX_ROUNDS = 8
# Each round takes the features whose differences are this share of the largest. The rest may
# only be echoes of these.
_LEADING = 0.7
# The prior variance of a balanced feature's coefficient. It binds only out of the sample's reach.
_FREE_VARIANCE = 25.0
# Balancing differences that are only chance may cost this much of the log of the effective size.
_AFFORDABLE = 0.5
# The probe's ridge, in features for each point. It keeps the probe's noise near the estimate's.
_PROBE_RIDGE = 0.25


class Match(NamedTuple):
    """Weights ``(n,)`` that sum to 1, and the log density ratio at the points and at the nodes."""

    weights: Numbers
    log_ratio: Numbers
    target_log_ratio: Numbers
    #: Both, from only the features that clearly differ. The rest also fit each sample's noise.
    clear_log_ratios: tuple[Numbers, Numbers]
    #: To first order, how the weights would change if every feature were balanced.
    imbalance: Numbers


def standardiser(points: Numbers, used: Numbers) -> Callable[[Numbers], Numbers]:
    """The map that gives the `used` rows mean 0 and variance 1, and holds outliers in."""
    xp, shares, points = namespace(points, used), used / used.sum(), held(points)
    centre = matmul(shares, points)
    spread = xp.sqrt(matmul(shares, (points - centre) ** 2))
    return lambda rows: ((rows - centre) / xp.where(spread > 1e-6, spread, 1)).clip(
        -_FURTHEST, _FURTHEST
    )


def match(points: Numbers, used: Numbers, nodes: Numbers, shares: Numbers) -> Match:
    """For the `used` rows of `points`, and a target of `nodes` whose `shares` sum to 1."""
    xp, standard = namespace(points, nodes, shares), standardiser(points, used)
    centres = np.linspace(0, len(nodes) - 1, _BUMPS).astype(int)
    features = _feature_map(held(standard(nodes[centres])))
    count = features(points[:1]).shape[1]
    own, others = (thinning(len(a), _MAX_ENTRIES // count) for a in (points, nodes))
    raw = features(standard(points[own]))
    rescale = standardiser(raw, used[own])
    tables = rescale(raw), used[own], rescale(features(standard(nodes[others]))), shares[others]
    # Side by side, every member would take every round that any could need.
    select: Callable = (
        one_at_a_time(_select_and_balance) if is_staged(tables) else _select_and_balance
    )
    found, penalty, clear = select(*held(tables), points.shape[1])
    coefficients, further = found.coefficients, _balancing_step(found, *held(tables))
    if is_traced(tables):
        coefficients += _derivative(found, penalty, tables[0], tables[2], tables[3])

    def linear(rows: Numbers) -> Numbers:
        return matmul(
            rescale(features(standard(rows))), xp.stack([coefficients, further, clear], 1)
        )

    logs, steps, own_clear = in_chunks(linear, count, points).T
    at_nodes, _, target_clear = in_chunks(linear, count, nodes).T
    weights = special_functions(logs).softmax(xp.where(used, logs, -np.inf))
    imbalance = held(weights * (steps - matmul(weights, steps)))
    return Match(weights, logs, at_nodes, (own_clear, target_clear), imbalance)


def _feature_map(centres: Numbers) -> Callable[[Numbers], Numbers]:
    d = centres.shape[1]
    first, second = np.triu_indices(d, 1)
    # Two points of a standard normal sample are then from one to a few widths apart.
    widths = np.resize(np.array([0.4, 0.8], np.float32), _BUMPS) * math.sqrt(d)

    def features(z: Numbers) -> Numbers:
        xp, parts = namespace(z, centres), [z, z * z][: 1 + (d <= _MAX_SQUARED_COLUMNS)]
        if d <= _MAX_CROSSED_COLUMNS:
            distances = (z * z).sum(1)[:, None] + (centres**2).sum(1) - 2 * matmul(z, centres.T)
            parts += [z[:, first] * z[:, second], xp.exp(-distances / (2 * widths**2))]
        return xp.concatenate(parts, axis=1)

    return features


def _derivative(
    found: Tilt, penalty: Numbers, features: Numbers, target: Numbers, shares: Numbers
) -> Numbers:
    """Zero, but it changes as the coefficients must to keep the same features balanced."""
    xp, logs = namespace(features, target, shares), matmul(features, found.coefficients)
    weights = found.weights * xp.exp(logs - held(logs))
    own = matmul(weights, features) / weights.sum()
    gap = matmul(shares, target) / shares.sum() - own
    inverse = solve(curvature(held(features), found.weights, penalty), xp.diag(1 + 0 * penalty))
    return matmul(xp.nan_to_num(inverse), gap - held(gap))


def _balancing_step(
    found: Tilt, features: Numbers, used: Numbers, target: Numbers, shares: Numbers
) -> Numbers:
    """Newton's step in the coefficients, towards the target's mean of every feature."""
    gap = matmul(shares, target) / shares.sum() - matmul(found.weights, features)
    ridge = _PROBE_RIDGE * len(gap) / used.sum() + 0 * gap
    return solve(curvature(features, found.weights, ridge), gap)


def _select_and_balance(
    features: Numbers, used: Numbers, target: Numbers, shares: Numbers, d: int
) -> tuple[Tilt, Numbers, Numbers]:
    """The tilt, each coefficient's penalty, and the coefficients for the clear differences alone.

    The first `d` features are the columns.
    """
    xp, p = namespace(features, target, shares), features.shape[1]
    shares = shares / shares.sum()
    means = matmul(shares, target)
    target_noise = matmul(shares**2, (target - means) ** 2)
    base = xp.where(used, 0.0, -np.inf)
    size = 1 / (1 / used.sum() + matmul(shares, shares))
    # The largest of p normal scores seldom passes this.
    threshold = math.sqrt(2 * math.log(p)) + 0.7

    def scores(found: Tilt) -> Numbers:
        own = matmul(found.weights, features)
        noise = matmul(found.weights**2, (features - own) ** 2) + target_noise
        return safe_divide(abs(means - own), xp.sqrt(noise))

    def penalty(balanced: Numbers, others: Numbers) -> Numbers:
        return 1 / (size * xp.where(balanced, _FREE_VARIANCE, xp.maximum(others, 1e-12)))

    def refit(found: Tilt, balanced: Numbers, others: Numbers) -> Tilt:
        return tilt(features, base, means, penalty(balanced, others), found.coefficients)

    def one_round(_: int, state: tuple[Tilt, Numbers, Numbers]) -> tuple[Tilt, Numbers, Numbers]:
        def add(state: tuple[Tilt, Numbers, Numbers]) -> tuple[Tilt, Numbers, Numbers]:
            found, balanced, left = state
            balanced = balanced | (left > xp.maximum(_LEADING * left.max(), threshold))
            found = refit(found, balanced, xp.zeros(()))
            return found, balanced, scores(found) * ~balanced

        return when(state[2].max() > threshold, add, state)

    equal = Tilt(xp.zeros_like(means), (used / used.sum()).astype(means.dtype))
    found, balanced, left = iterate(_MAX_ROUNDS, one_round, (equal, means > np.inf, scores(equal)))
    count = xp.maximum((left[:d] > 0).sum(), 1)
    shifted = balanced.any() | ((left[:d] ** 2).sum() > count + 2 * xp.sqrt(2 * count))
    # A shift that is spread thinly over the columns shows in none, and still moves a loss.
    share = xp.sqrt(_AFFORDABLE * size / d)
    variance = share / xp.maximum((1 - share) * size, share / _FREE_VARIANCE)
    others = shifted * variance * (np.arange(p) < d)
    final = when(shifted, lambda found: refit(found, balanced, others), found)
    return final, penalty(balanced, others), found.coefficients
