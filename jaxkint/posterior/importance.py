"""Draws that have weights of their own."""

from typing import NamedTuple

import numpy as np

from jaxkint.numerics import Numbers, namespace, special_functions
from jaxkint.results.status import Flag, Status, flag_if
from jaxkint.results.tails import MIN_EFFECTIVE_SIZE, UNRELIABLE_SHAPE, pareto_shape, tail_excesses

# A tail whose largest weight is below this many average ones does no harm, whatever its shape.
_HARMLESS = 10.0
# Bounded weights have a shape below zero, and its estimate errs by about half of this.
_UNBOUNDED_SHAPE = 0.2
# Weights follow a schedule if their steps are this small beside their spread, in squares.
_SMOOTH = 0.02


def normalised(log_weights: Numbers) -> tuple[Numbers, Numbers]:
    """Weights that sum to one, and the log of their sum before."""
    special = special_functions(log_weights)
    return special.softmax(log_weights), special.logsumexp(log_weights)


def exchangeable_order(weights: Numbers) -> Numbers:
    """The rows as they come; but shuffled if they follow a schedule, as nested sampling's do."""
    xp, n = namespace(weights), len(weights)
    scheduled = (xp.diff(weights) ** 2).mean() < _SMOOTH * weights.var()
    return xp.where(scheduled, np.random.default_rng(0).permutation(n), np.arange(n))


def tail_of(weights: Numbers) -> tuple[Numbers, Numbers]:
    """The Pareto shape of some weights, and the largest."""
    ordered = namespace(weights).sort(weights)
    return pareto_shape(len(weights) * tail_excesses(ordered)[None])[0], ordered[-1]


class WeightDiagnosis(NamedTuple):
    """The verdict on some weights."""

    status: Status
    #: The largest, if they seem to grow without bound towards the tails; and otherwise zero.
    outermost: Numbers


def diagnose_weights(weights: Numbers) -> WeightDiagnosis:
    """Flag weights that sum to one, if a few of them may dominate."""
    xp, n, size = namespace(weights), len(weights), 1 / (weights @ weights)
    shape, largest = tail_of(weights)
    heavy = (shape > UNRELIABLE_SHAPE) & (n * largest > _HARMLESS)
    few = size < min(MIN_EFFECTIVE_SIZE, n / 2)
    code = flag_if(heavy | few, Flag.HEAVY_WEIGHTS) | flag_if(xp.isnan(size), Flag.NOT_FINITE)
    facts = f"Pareto k {shape:.2f}, effective size {size:.0f}" if xp is np and code else ""
    status = Status(code, ((Flag.HEAVY_WEIGHTS, facts),) if facts else ())
    return WeightDiagnosis(status, largest * ((shape > _UNBOUNDED_SHAPE) | few))
