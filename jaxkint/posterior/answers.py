"""Means and quantiles of some functions, with their error bars and flags; and their spreads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkint.loops import careful_arithmetic, each, in_chunks, iterate, of_one_kind, when
from jaxkint.numerics import Numbers, interpolate, is_traced, namespace, safe_divide, safe_sqrt
from jaxkint.posterior.estimators import Question, plain_mean, posterior_mean
from jaxkint.posterior.fit import PosteriorFit
from jaxkint.posterior.lines import Lines, find_lines
from jaxkint.results.replicates import Replicated
from jaxkint.results.status import Flag, flag_if
from jaxkint.results.tails import MIN_EVENTS, has_heavy_tail

# Below this share of an average weight, a draw is not among those that the sample stands for.
_LIGHT = 0.02
# The density at a quantile is read off over this many plain standard errors on each side.
_WINDOW = 5.0
# A slope that has settled is good to about this share, so that much of a step is left as error.
_LEFT_BY_A_STEP, _MAX_STEPS = 0.1, 5
# In ranges of the draws' values. Its fourth power, a variance's squared error, fits in float32.
_MAX_PROPOSED = 1e9


class Answer(NamedTuple):
    """For each function, along the first axis."""

    value: Numbers
    stderr: Numbers
    code: Numbers


class _Search(NamedTuple):
    """For a quantile: where it stands, and the probability below where it last stood."""

    value: Numbers
    step: Numbers
    #: The error that stopping here would leave.
    left: Numbers
    #: One over the density.
    slope: Numbers
    below: Numbers
    error: Numbers


class Functions(NamedTuple):
    """k functions, less their medians and in units that bring them within -1 and 1."""

    fit: PosteriorFit
    at_draws: Numbers  # (k, n)
    at_proposals: Numbers | None
    median: Numbers
    unit: Numbers
    #: The values at the draws in increasing order, and the share of the weights below each.
    ordered: Numbers
    levels: Numbers
    lines: Lines | None
    #: Whether to use the plain average and nothing else.
    plain: bool

    def mean(self) -> Answer:
        """Within the range of the values."""
        xp, f = namespace(self.at_draws), self.at_draws
        low, high = self.ordered[:, 0], self.ordered[:, -1]
        at_ends = ((f == low[:, None]) | (f == high[:, None])).all(1)
        # A function that is always 0 or always 1 may be an event that no draw has seen.
        is_event = at_ends & ((low < high) | (self.median == 0) | (self.median == 1))
        found = self._average(Question(f, self.at_proposals, is_event, (low + high) / 2, np.False_))
        if self.at_proposals is not None:
            low = xp.minimum(low, self.at_proposals.min(1))
            high = xp.maximum(high, self.at_proposals.max(1))
        rows, weights = self.fit.layout
        # A draw of little weight says little of the tail. The large weights are judged apart.
        terms = f[:, rows] * (weights * self.fit.size > _LIGHT)
        # Counted as the number of equally weighted draws that they are worth.
        events = safe_divide(((terms != 0) @ weights) ** 2, (terms != 0) @ weights**2) + 0.5
        code = flag_if(((events > 1) | (low < high)) & (events < MIN_EVENTS), Flag.IMPRECISE)
        code = code | flag_if(has_heavy_tail(xp.sort(terms, axis=1)), Flag.HEAVY_TAIL)
        value = self.median + self.unit * xp.clip(found.value, low, high)
        return Answer(value, self.unit * found.stderr, code)

    def standard_deviation(self, mean: Numbers) -> Answer:
        """About the given means."""
        xp, centre = namespace(self.at_draws), ((mean - self.median) / self.unit)[:, None]
        squares = jax.tree.map(
            lambda f: (f - centre.astype(f.dtype)) ** 2, (self.at_draws, self.at_proposals)
        )
        found = self._average(Question(squares[0], squares[1], np.False_, 0 * mean, np.False_))
        variance = xp.maximum(found.value, 0)
        stderr = safe_divide(found.stderr, safe_sqrt(4 * variance + found.stderr))
        code = xp.zeros(len(variance), np.int32)
        return Answer(self.unit * safe_sqrt(variance), self.unit * stderr, code)

    def quantiles(self, levels: Numbers) -> Answer:
        """Shape ``(k, levels)``. They increase with the level."""
        xp = namespace(self.at_draws, levels)
        found = jax.tree.map(lambda a: a.T, each(self._quantile, xp.asarray(levels)))
        return found._replace(value=xp.sort(found.value, axis=1)[:, levels.argsort().argsort()])

    def _quantile(self, level: Numbers) -> Answer:
        """The secant method on the probability below. Its error over the density is Woodruff's."""
        xp, n = namespace(self.at_draws), self.fit.size
        inner = xp.minimum(level, 1 - level)
        window = xp.maximum(xp.minimum(_WINDOW * safe_sqrt(inner / n), inner / 2), 4 / n)
        around = xp.stack([self._weighted_quantile(level + window * k / 2) for k in range(-2, 3)])
        # Where many draws share a value there is no density, so the steps are made in rank.
        tied = (xp.diff(around, axis=0) == 0).any(0)
        start = xp.where(tied, self._weighted_quantile(level, between=False), around[2])

        def step(search: _Search) -> _Search:
            value, slope = search.value, search.slope
            at_draws, at_proposals = jax.tree.map(
                lambda f: (f <= value[:, None].astype(f.dtype)).astype(f.dtype),
                (self.at_draws, self.at_proposals),
            )
            below = self._average(Question(at_draws, at_proposals, np.True_, value, ~tied))
            secant = safe_divide(search.step, below.value - search.below)
            settled = (secant > slope / 1.5) & (secant < slope * 1.5)
            slope = xp.where(secant > 0, xp.clip(secant, slope / 3, slope * 3), slope)
            shift = at_draws @ self.fit.weights - below.value
            in_rank = self._weighted_quantile(level + shift, between=False)
            moved = xp.where(tied, in_rank, value + (level - below.value) * slope)
            change = (moved - value) * ~tied
            left = abs(change) * xp.where(settled, _LEFT_BY_A_STEP, 1)
            return _Search(moved, change, left, slope, below.value, below.stderr)

        def refine(k: Numbers, search: _Search) -> _Search:
            unsettled = search.left > search.error * search.slope / 2
            return when((k < 2) | unsettled.any(), step, search)

        zero = 0 * start
        found = _Search(start, zero, zero, (around[-1] - around[0]) / (2 * window), zero, zero)
        found = (
            step(found)._replace(value=start, left=zero)
            if self.plain
            else iterate(_MAX_STEPS, refine, found)
        )
        # A probability that is known only roughly needs the density over its whole range.
        reach = 2 * found.error + tied / n
        low, high = (self._weighted_quantile(level + sign * reach) for sign in (-1, 1))
        stderr = xp.where(tied | (reach > window), (high - low) / 4, found.error * found.slope)
        stderr = xp.hypot(stderr, found.left)
        code = flag_if(inner * n < MIN_EVENTS, Flag.IMPRECISE)
        code = code | flag_if(~(inner >= 0), Flag.NOT_FINITE)
        value = self.median + self.unit * xp.clip(
            found.value, self.ordered[:, 0], self.ordered[:, -1]
        )
        return Answer(value, self.unit * stderr, code + xp.zeros(len(value), np.int32))

    def _weighted_quantile(self, level: Numbers, *, between: bool = True) -> Numbers:
        """Interpolated `between` the values, or else the nearest of them."""
        xp, level = namespace(self.ordered), level + 0 * self.median
        if between:
            return interpolate(level, self.levels, self.ordered)
        nearest = abs(self.levels - level[:, None]).argmin(1, keepdims=True)
        return xp.take_along_axis(self.ordered, nearest, 1)[:, 0]

    def _average(self, question: Question) -> Replicated:
        if self.plain:
            return plain_mean(self.fit, question)
        return posterior_mean(self.fit, self.lines, question)


def answer(
    ask: Callable,
    fit: PosteriorFit,
    values: Numbers,
    proposed: Numbers | None,
    plain: bool,
    *rest: Numbers,
) -> Any:
    """``ask(functions, *rest)`` for the columns of `values`, or `proposed` at the proposals."""
    given = (fit._replace(proposals=None), values, proposed, rest)
    given = of_one_kind(jax.lax.stop_gradient(given) if is_traced(given) else given)
    if namespace(given) is np:
        return _answer(ask, plain, *given)
    # XLA would otherwise work through the known arrays while it compiles, and slowly.
    return _traced(ask, plain, *jax.lax.optimization_barrier(given))


def _answer(
    ask: Callable,
    plain: bool,
    fit: PosteriorFit,
    values: Numbers,
    proposed: Numbers | None,
    rest: tuple,
) -> Any:
    xp, wide = namespace(values), fit.weights.dtype

    def some(f: Numbers, new: Numbers | None) -> Any:
        order = f.argsort(1)
        ordered = xp.take_along_axis(f, order, 1).astype(wide)
        shares = fit.weights[order]
        levels = shares.cumsum(1) - shares / 2
        median = xp.take_along_axis(ordered, (levels + shares / 2 >= 0.5).argmax(1)[:, None], 1)
        unit = abs(ordered[:, [0, -1]] - median).max(1, keepdims=True)
        unit = xp.where(unit > 0, unit, 1)
        f = xp.nan_to_num((f - median) / unit)
        if new is not None:
            # The function may be undefined at a proposal, where the target then has no mass.
            new = ((new - median) / unit).astype(np.float32)
            new = xp.where(xp.isfinite(new), xp.clip(new, -_MAX_PROPOSED, _MAX_PROPOSED), 0)
        lines = None if plain else find_lines(fit, f, new is not None)
        ordered = xp.nan_to_num((ordered - median) / unit)
        functions = Functions(fit, f, new, median[:, 0], unit[:, 0], ordered, levels, lines, plain)
        return ask(functions, *rest)

    entries = len(values) + (0 if proposed is None else len(proposed))
    with careful_arithmetic():
        rows = jax.tree.map(xp.transpose, (values, proposed))
        return in_chunks(some, entries, *rows, label="answers")


# Under vmap or grad without jit, its loops would otherwise be compiled anew in every call.
_traced = jax.jit(_answer, static_argnums=(0, 1))
