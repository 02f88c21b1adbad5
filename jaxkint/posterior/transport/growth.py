"""Grow the map layer by layer, for as long as that helps on draws that it is not fitted to."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxkint.inputs.settings import check_settings, setting
from jaxkint.loops import choose, iterate, put, stack, when
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.gaussian import can_fit_matrix
from jaxkint.posterior.transport.conditional import MAX_DENSE
from jaxkint.posterior.transport.layer import Affine, Layer, normal_log_density
from jaxkint.posterior.transport.map import Map
from jaxkint.posterior.transport.start import Rotation, start_layer
from jaxkint.posterior.transport.train import ScoredDraws, train

# Each is tried briefly for the first layer, and the best is trained in full.
_FIRST = (Rotation.AXES, Rotation.GIVEN, Rotation.INDEPENDENT)
# The later layers take these in turn.
_LATER = (Rotation.PRINCIPAL, Rotation.AXES)
_MIN_STEPS, _TRIAL_SHARE = 200, 0.2
# In more dimensions further steps were seen to gain little, so a layer's work stops growing.
_MAX_FULLY_TRAINED = 20
# Growth stops at a misfit this small, or when a layer takes off less than this many e-folds.
_CLOSE_ENOUGH, _WORTH_A_LAYER = 1e-3, 0.05
# Steps are about as large as one coordinate's misfit, or they would undo the fit so far.
_RATE_PER_MISFIT = 4
# A draw whose log ratio is further out than this has no weight, however much further.
_MAX_LOG_RATIO = 10.0


class Transport(eqx.Module):
    """How a posterior's map to a normal law is fitted.

    A poorer map gives wider error bars, and may be flagged. Each half of the draws gets a map.

    Parameters
    ----------
    layers : 1 to 16
        The most layers in a map. Each is kept only if it helps on held-out draws. Where there are
        many modes, or few draws for each parameter, there are two at most.
    steps : 1 to 100,000
        The steps of Adam that train one layer. There are fewer past 20 parameters or two modes.
    learning_rate : 0 to 1
        Adam's largest step size. A layer that starts close to its target takes smaller steps.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> quick = jk.Transport(layers=1, steps=200)
    >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2, transport=quick)
    >>> round(float(posterior.log_evidence().value), 3)
    0.919
    """

    layers: int = setting(4, 1, 16)
    steps: int = setting(1500, 1, 100_000)
    learning_rate: float = setting(0.05, 0, 1)

    __check_init__ = check_settings


class _Candidate(NamedTuple):
    layer: Layer
    #: Minus the held-out log likelihood of a draw and of its density value.
    loss: Numbers
    misfit: Numbers


class MapData(NamedTuple):
    """What a map is fitted to, and judged by."""

    #: Shuffled.
    fitted: ScoredDraws
    #: See `tail_points`; ``None`` where new points cannot get scores.
    tails: ScoredDraws | None
    held_out: ScoredDraws

    def moved(self, move: Callable[[ScoredDraws], ScoredDraws]) -> "MapData":
        """In other coordinates."""
        return jax.tree.map(move, self, is_leaf=lambda a: isinstance(a, ScoredDraws))


class _Growth(NamedTuple):
    map: Map
    last: _Candidate
    #: As they enter the last layer.
    data: MapData
    go_on: Numbers


def level_and_misfit(log_ratio: Numbers) -> tuple[Numbers, Numbers]:
    """The mean and the standard deviation of log p - log q, with far outliers brought in."""
    xp, log_ratio = namespace(log_ratio), namespace(log_ratio).nan_to_num(log_ratio, nan=np.inf)
    middle = xp.median(log_ratio)
    gaps = xp.nan_to_num(xp.clip(log_ratio - middle, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    return middle + gaps.mean(), gaps.std()


def _judge(layer: Layer, held_out: ScoredDraws) -> _Candidate:
    xp, found = namespace(layer), layer.forward(held_out.points)
    log_q = normal_log_density(found.z) + found.log_determinant
    level, misfit = level_and_misfit(held_out.log_density - log_q)
    loss = xp.nan_to_num(level + xp.log(misfit + _CLOSE_ENOUGH), nan=np.inf)
    return _Candidate(layer, loss, xp.where(xp.isfinite(level), misfit, _MAX_LOG_RATIO))


def _better(first: _Candidate, second: _Candidate) -> _Candidate:
    return choose(second.loss < first.loss, second, first)


def _turned(affine: Affine, rows: ScoredDraws) -> ScoredDraws:
    scores = None if rows.scores is None else affine.push(rows.scores)
    return ScoredDraws(affine.forward(rows.points), rows.log_density, scores)


def _through(layer: Layer, rows: ScoredDraws) -> ScoredDraws:
    """The same target, in the coordinates of the layer's image. Lost rows repeat a sound one."""
    xp, found = namespace(layer), layer.forward(rows.points)
    scores = None if rows.scores is None else found.push(layer.affine.push(rows.scores))
    moved = ScoredDraws(found.z, rows.log_density - found.log_determinant, scores)
    if scores is None:
        return moved
    sound = xp.isfinite(scores).all(0)
    return jax.tree.map(lambda a: xp.where(sound, a, a[..., xp.argmax(sound), None]), moved)


def fit_map(given: MapData, count: Numbers, transport: Transport, effort: float) -> Map:
    """Fit to draws that are worth `count` independent ones.

    `effort` scales the work: it is below one where many modes each need a map.
    """
    xp, d = namespace(given), len(given.fitted.points)
    # Past the dense layers' size, a coordinate costs about half as much.
    size = max(min(d, MAX_DENSE), d / 2)
    most = transport.steps
    steps = max(int(effort * min(most, most * _MAX_FULLY_TRAINED / size)), min(most, _MIN_STEPS))
    thorough = d > 1 and effort > 0.5 and can_fit_matrix(*given.fitted.points.shape)
    first = _FIRST if thorough and d <= MAX_DENSE else ()
    layers = transport.layers if thorough else min(transport.layers, 2)
    later = list(itertools.islice(itertools.cycle(_LATER), layers - 1))
    # One loop runs every round, so that its body is compiled once under jit.
    rotations = xp.asarray([*first, _FIRST[0], *later])

    def start(data: MapData, rotation: Numbers) -> _Candidate:
        return _judge(start_layer(data.fitted.points, data.fitted.scores, rotation), data.held_out)

    def improve(trial: _Candidate, data: MapData, steps: Numbers) -> _Candidate:
        affine, warp = trial.layer
        fitted, tails = _turned(affine, data.fitted), data.tails and _turned(affine, data.tails)
        rate = xp.minimum(_RATE_PER_MISFIT * trial.misfit / math.sqrt(d), 1).astype(np.float32)
        rate *= transport.learning_rate
        warp = train(warp, fitted, tails, count.astype(np.float32), steps.astype(np.int32), rate)
        return _better(trial, _judge(Layer(affine, warp), data.held_out))

    def one_round(k: Numbers, state: _Growth) -> _Growth:
        is_trial, is_later = xp.less(k, len(first)), xp.greater(k, len(first))
        data = when(is_later, lambda a: a.moved(partial(_through, state.last.layer)), state.data)
        trial = when(
            is_later | (is_trial & (k > 0)), lambda _: start(data, rotations[k]), state.last
        )
        length = xp.where(is_trial, _TRIAL_SHARE * steps, steps)
        trial = when(trial.misfit > _CLOSE_ENOUGH, lambda t: improve(t, data, length), trial)
        gain, best = state.last.loss - trial.loss, _better(state.last, trial)
        # A later layer is written past the end, and counts only if it helps.
        written = put(state.map.layers, state.map.depth * is_later, best.layer)
        grown = Map(written, state.map.depth + (is_later & (gain > 0)))
        go_on = (best.misfit > _CLOSE_ENOUGH) & (~is_later | (gain > _WORTH_A_LAYER))
        return _Growth(grown, best, data, go_on)

    begun = start(given, rotations[0])
    empty = Map(stack([begun.layer] * layers), np.int32(1))
    state = _Growth(empty, begun, given, begun.misfit > _CLOSE_ENOUGH)
    return iterate(len(rotations), lambda k, s: when(s.go_on, partial(one_round, k), s), state).map
