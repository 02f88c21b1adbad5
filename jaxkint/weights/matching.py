"""Weights that give a sample the means of a target, for the features in which the two differ.

The features are the columns, their squares and, in a few dimensions, their products and Gaussian
bumps. Those whose means differ by more than chance are balanced exactly. The others are balanced
as far as their differences, taken together, exceed chance. With no shift the weights stay equal.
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


class Match(NamedTuple):
    """Weights ``(n,)`` that sum to 1, and the log density ratio at the points and at the nodes."""

    weights: Numbers
    log_ratio: Numbers
    target_log_ratio: Numbers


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
    select = one_at_a_time(_select_and_balance) if is_staged(tables) else _select_and_balance
    found, penalty = select(*held(tables))
    coefficients = found.coefficients
    if is_traced(tables):
        coefficients += _derivative(found, penalty, tables[0], tables[2], tables[3])

    def log_ratio(rows: Numbers) -> Numbers:
        return matmul(rescale(features(standard(rows))), coefficients)

    logs, at_nodes = (in_chunks(log_ratio, count, rows) for rows in (points, nodes))
    return Match(special_functions(logs).softmax(xp.where(used, logs, -np.inf)), logs, at_nodes)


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


def _select_and_balance(
    features: Numbers, used: Numbers, target: Numbers, shares: Numbers
) -> tuple[Tilt, Numbers]:
    """The tilt, and the penalty on each coefficient that led to it."""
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
    count = xp.maximum((left > 0).sum(), 1)
    excess = (left**2).sum() / count - 1 - 2 * xp.sqrt(2 / count)
    found = when(excess > 0, lambda found: refit(found, balanced, excess / size), found)
    return found, penalty(balanced, excess / size)
