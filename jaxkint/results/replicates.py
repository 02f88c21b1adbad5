"""The error bar, and estimates that carry the replicates to make one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkint.loops import iterate, stack, take
from jaxkint.numerics import Numbers, namespace, safe_divide, safe_sqrt

#: The draws are cut into this many runs, and the new points come in this many independent sets.
REPLICATES = 16
#: Each run is cut again, which steadies the choice between estimates. The error bar needs the
#: longer runs, as neighbouring draws are correlated.
SEGMENTS = 3 * REPLICATES
# Two estimates disagree when they are this many standard errors apart. Setting a far better one
# aside by chance is costly, so that is made very rare.
_DISAGREEMENT = 6.0


def squared_error(replicates: Sequence[Numbers], probes: Numbers) -> Numbers:
    """The variance plus the squared bias. Every error bar is the root of this.

    Parameters
    ----------
    replicates
        For each independent source of noise, how leaving out each block of it (first axis) moves
        the estimate. Their variance is the jackknife's.
    probes
        Along the first axis, the size of each source of bias.
    """
    return sum(jackknife_variance(moves) for moves in replicates) + (abs(probes) ** 2).sum(0)


def jackknife_variance(deviations: Numbers) -> Numbers:
    """The variance of an estimate, from how leaving out each block (first axis) moves it."""
    return (len(deviations) - 1) * deviations.var(0)


class Replicated(NamedTuple):
    """Estimates ``(k,)``, with what each part of the data adds to their errors.

    `errors` is ``(k, SEGMENTS + REPLICATES + 3)``: the blocks of draws, the sets of new points, and
    three probes. These are the bias of fitting, that of what the draws do not resolve, and that
    of inexact arithmetic or gradients. It is linear in the estimate, so the two combine alike.
    """

    value: Numbers
    errors: Numbers

    @classmethod
    def of(
        cls,
        value: Numbers,
        blocks: Numbers,
        sets: Numbers | float = 0.0,
        *,
        fitting: Numbers | float = 0.0,
        unresolved: Numbers | float = 0.0,
    ) -> "Replicated":
        """From each block's and each set's sum of residuals, along the last axis."""
        xp = namespace(value, blocks, sets, fitting, unresolved)
        zero = xp.zeros_like(value)
        parts = [blocks, sets + zero[..., None] * np.ones(REPLICATES, np.float32)]
        # Leaving out one part in 16 moves an average by 16 / 15 of that part's share.
        moves = [(a - a.mean(-1, keepdims=True)) * (REPLICATES / (REPLICATES - 1)) for a in parts]
        probes = xp.stack([zero + fitting, zero + unresolved, zero], axis=-1)
        return cls(value, xp.concatenate([*moves, probes], axis=-1))

    @property
    def stderr(self) -> Numbers:
        """Shape ``(k,)``."""
        rows = namespace(self).moveaxis(self.errors, -1, 0)
        runs = rows[:SEGMENTS].reshape(REPLICATES, -1, *rows.shape[1:]).sum(1)
        return safe_sqrt(squared_error([runs, rows[SEGMENTS:-3]], rows[-3:]))

    def with_bias(self, *, unresolved: Numbers = 0.0, inexact: Numbers = 0.0) -> "Replicated":
        """The same estimates, with further errors that no average removes."""
        xp, errors = namespace(self, unresolved, inexact), self.errors
        last = [xp.hypot(errors[..., -2], unresolved), xp.hypot(errors[..., -1], inexact)]
        return Replicated(self.value, xp.concatenate([errors[..., :-2], xp.stack(last, -1)], -1))

    def weighted_sum(self, weights: Numbers) -> "Replicated":
        """Over a first axis of independent estimates, whose biases need not cancel."""
        xp, errors = namespace(self, weights), weights[..., None] * self.errors
        probes = xp.sqrt((errors[..., -3:] ** 2).sum(0))
        joined = xp.concatenate([errors[..., :-3].sum(0), probes], axis=-1)
        return Replicated((weights * self.value).sum(0), joined)

    def agrees_with(self, other: "Replicated") -> Numbers:
        """Whether the difference is within chance."""
        noise = (self.errors[..., :-3] - other.errors[..., :-3]) ** 2
        bias = self.errors[..., -3:] ** 2 + other.errors[..., -3:] ** 2
        return (self.value - other.value) ** 2 <= _DISAGREEMENT**2 * (noise.sum(-1) + bias.sum(-1))


def combine(trusted: Replicated, others: Sequence[Replicated]) -> Replicated:
    """The mixture of least held-out error, of `trusted` and of some of the `others`.

    They come in order of trust. As in Lepski's method, each must agree with those kept before it.
    """
    xp, every = namespace(trusted, others), stack([trusted, *others])
    claims = xp.nan_to_num((every.errors**2).sum(-1), nan=np.inf, posinf=np.inf)
    kept: list[Numbers] = []
    for k, agreed in enumerate(take(every, np.s_[:, None]).agrees_with(every)):
        objections = [kept[j] & ~agreed[j] for j in range(1, k)]
        kept.append(agreed[0] & (claims[k] < np.inf) & (sum(objections) == 0))
    usable = xp.stack(kept)
    values = xp.where(usable, every.value, trusted.value)
    errors = xp.where(usable[..., None], every.errors, trusted.errors)
    # A probe gives the size of a bias and not its sign, so two must not cancel.
    errors = xp.concatenate([errors[..., :-3], abs(errors[..., -3:])], axis=-1)
    best, column = xp.argmin((errors**2).sum(-1), axis=0), np.arange(values.shape[1])

    def move_towards(step: Numbers, found: Replicated) -> Replicated:
        k = step % len(values)
        change = errors[k] - found.errors
        share = xp.clip(safe_divide(-(change * found.errors).sum(-1), (change**2).sum(-1)), 0, 1)
        value = found.value + share * (values[k] - found.value)
        return Replicated(value, found.errors + share[:, None] * change)

    start = Replicated(values[best, column], errors[best, column])
    found = iterate(len(values), move_towards, start)
    # If the one that claimed the least error was set aside, either may be at fault.
    surest = claims.argmin(0), column
    return found.with_bias(
        unresolved=xp.where(usable[surest], 0, (every.value[surest] - found.value) / 2)
    )


def block_sums(terms: Numbers, count: int = SEGMENTS) -> Numbers:
    """The sums over `count` equal runs of the last axis."""
    return terms.reshape(*terms.shape[:-1], count, -1).sum(-1)


def replicated_mean(weights: Numbers, values: Numbers) -> Replicated:
    """The weighted average of each row of `values`, whose columns are in blocks."""
    value = values @ weights
    return Replicated.of(value, block_sums((values - value[..., None]) * weights))
