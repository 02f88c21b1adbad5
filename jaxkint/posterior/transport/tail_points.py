"""Points past the draws, which show the map the tails that a chain has not visited."""

from collections.abc import Callable

import jax
import numpy as np

from jaxkint.loops import choose, iterate, of_one_kind, take
from jaxkint.numerics import Numbers, namespace, resampled
from jaxkint.posterior.transport.train import ScoredDraws

_POINTS = 64
# A tail is this share of the draws, and its length is their mean excess over the next one.
_TAIL_SHARE = 0.02
# Tails share the points by this power of their lengths, so that one that is three times as long
# as a few hundred normal ones gets most.
_FOCUS = 6
# In lengths of the tail. A scale parameter's tail flattens past the draws, so they understate it.
_REACH = 16.0
# A point whose log density falls by more than this has left the ridge that holds the mass.
_MAX_FALL = 30.0


def tail_points(rows: ScoredDraws, evaluate: Callable, smooth: Numbers) -> ScoredDraws:
    """The outermost `rows` of the longest tails, moved further out, in order of their steps.

    Each moves along one axis. The other coordinates follow their regression on it, and then take a
    Newton step back to the scores that they had, if that gains density. A point that still loses
    too much stays where it was. So do all if the density is not `smooth`, as a map that follows
    far jumps fits the draws worse. `evaluate` gives the log density and the scores.
    """
    xp, x = namespace(rows), rows.points
    starts, axes, steps = _moves(x)
    centred, begun = x - x.mean(1, keepdims=True), take(rows, np.s_[..., starts])
    regression = centred @ centred[axes].T / ((centred[axes] ** 2).sum(1) + 1e-30)

    def attempt(_: Numbers, state: tuple) -> tuple:
        points, best, to_beat = state
        found = ScoredDraws(points, *evaluate(points))
        found = of_one_kind(found if xp is np else jax.lax.stop_gradient(found))
        found = jax.tree.map(lambda a: a.astype(np.float32), found)
        better = xp.isfinite(xp.vstack(found)).all(0) & (found.log_density > to_beat)
        # The draws' covariance stands in for the inverse Hessian.
        step = centred @ (centred.T @ (found.scores - begun.scores)) / x.shape[1]
        step = xp.nan_to_num(step - regression * step[axes, np.arange(_POINTS)], posinf=0, neginf=0)
        return points + step, *choose(better, (found, found.log_density), (best, to_beat))

    first = begun.points + smooth * steps * regression, begun, begun.log_density - _MAX_FALL
    return iterate(2, attempt, first)[1]


def _moves(x: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """For each point: the draw that it starts from, its axis, and its step along that."""
    xp, (d, n) = namespace(x), x.shape
    size, ordered = int(_TAIL_SHARE * n), xp.sort(x, axis=1)
    lower = ordered[:, size] - ordered[:, :size].mean(1)
    upper = ordered[:, -size:].mean(1) - ordered[:, -size - 1]
    lengths = xp.concatenate([lower, upper])
    shuffled = np.random.default_rng(0).permutation(_POINTS)
    tails = resampled((lengths / (lengths.max() + 1e-30)) ** _FOCUS, _POINTS)[shuffled]
    axes, signs = tails % d, xp.where(tails < d, -1, 1)
    starts = xp.argsort(-signs[:, None] * x[axes], axis=1)[np.arange(_POINTS), shuffled % size]
    steps = signs * lengths[tails] * np.linspace(0, _REACH, _POINTS)
    return starts, axes, steps.astype(x.dtype)
