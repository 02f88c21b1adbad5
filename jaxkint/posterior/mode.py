"""One mode's fit: its maps, its new points, and the bridge between those and the draws."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxkint.loops import each, in_chunks, take
from jaxkint.numerics import Numbers, namespace, thinning
from jaxkint.posterior.bridge import Bridge, bridge
from jaxkint.posterior.chains import Layout, effective_size, z_scores
from jaxkint.posterior.gaussian import centre_and_spread
from jaxkint.posterior.partition import Partition
from jaxkint.posterior.reciprocal import UNSEEN, reciprocal, seen
from jaxkint.posterior.stein import halves
from jaxkint.posterior.transport.growth import MapData, Transport, fit_map, level_and_misfit
from jaxkint.posterior.transport.map import Map
from jaxkint.posterior.transport.train import ScoredDraws
from jaxkint.results.replicates import REPLICATES, block_sums
from jaxkint.sobol import normal_points

# A map is fitted to one of these numbers of rows, so that runs of any length share compilations.
_FEW_ROWS, _USUAL_ROWS, _MANY_ROWS = 256, 2048, 8192
_MAX_FITTED_ENTRIES = 1 << 22
_MAX_AXES = 48
# In few dimensions the proposals are this much wider than q, over d. They then reach tails that
# no draw has, and an integrand that fades in the tails suits Sobol points.
_WIDENING, _MAX_WIDENED = 0.7, 4
# Among that many axes, a z-score this large comes by chance once in a thousand runs.
_LOPSIDED = 4.5


class ModeDensity(NamedTuple):
    """One mode's share of the density, in coordinates in which its draws are standardised."""

    index: Numbers
    centre: Numbers  # (d, 1)
    scale: Numbers
    #: Taken off the log density, to keep its digits.
    offset: Numbers

    def points(self, x: Numbers) -> Numbers:
        """Standardised points ``(d, n)`` as the sampler's, ``(n, d)``."""
        return (self.centre + self.scale * x).T

    def restrict(
        self, partition: Partition | None, points: Numbers, values: Numbers, scores: Numbers | None
    ) -> tuple[Numbers, Numbers | None]:
        """From the whole density at the sampler's points, this mode's log density and scores."""
        values, scores = values - self.offset, None if scores is None else scores.T
        if partition is not None:
            values = values + partition.log_shares(points.T)[self.index]
            scores = None if scores is None else scores + partition.scores(points.T, self.index)
        return values, None if scores is None else scores * self.scale.astype(scores.dtype)

    def function(self, partition: Partition | None, density: Callable) -> Callable:
        """`restrict`, as a function of standardised points."""
        return lambda x: self.restrict(partition, self.points(x), *density(self.points(x)))


class Placed(NamedTuple):
    """Standardised points, and the fitted law there. Each half has its own map."""

    x: Numbers
    #: The scores of the fitted law, if the target has scores too.
    scores: Numbers | None
    #: The squared radius of the image, or `UNSEEN` away from the draws that were fitted.
    radii: Numbers
    log_density: Numbers


class Proposals(NamedTuple):
    """Points from the fitted laws, one set after another."""

    placed: Placed
    #: Their weights under those laws, up to a factor.
    importance: Numbers
    #: log p - log q at the first few of each set, if the density can be called.
    at_new: Numbers | None


class Mode(NamedTuple):
    """Everything that one mode's answers need, but its weights."""

    layout: Layout
    target: ModeDensity
    log_density: Numbers
    scores: Numbers | None
    #: The effective number of draws, for the coordinate that mixes worst.
    count: Numbers
    maps: Map
    draws: Placed
    proposals: Proposals
    #: See `Weighing`.
    outermost: Numbers
    #: Whether any of the sampler's transitions diverged.
    diverged: Numbers = np.False_

    @property
    def outer_draw(self) -> Numbers:
        """The mass that one independent draw in the tails stands for."""
        return namespace(self).maximum(1 / self.count, self.outermost)

    @property
    def log_ratio(self) -> Numbers:
        """log p - log q at the draws."""
        return self.log_density - self.draws.log_density

    @property
    def level_and_misfit(self) -> tuple[Numbers, Numbers]:
        """The mean and the standard deviation of `log_ratio`."""
        return level_and_misfit(self.log_ratio)

    def bridge(self, proposals: Proposals) -> Bridge:
        """With their new density values, if any. The mass leaves out the target's offset."""
        weights, (placed, importance, at_new) = self.layout.weights, proposals
        if at_new is None:
            radii = self.draws.radii, placed.radii
            found = reciprocal(weights, self.log_ratio, radii, importance, len(placed.x))
            # Mass that q has and p lacks shows where it is lopsided.
            found = found._replace(
                rough=found.rough | (abs(self.z_scores(found)).max() > _LOPSIDED)
            )
        else:
            barred = self._barred(placed, importance, at_new)
            found = bridge(
                weights,
                self.log_ratio,
                at_new,
                importance.reshape(REPLICATES, -1),
                barred,
                self.outermost,
                self.count,
            )
        xp = namespace(found)
        value = found.log_mass.value + xp.log(self.target.scale).sum()
        return found._replace(log_mass=found.log_mass._replace(value=value))

    def _barred(self, placed: Placed, importance: Numbers, at_new: Numbers) -> Numbers:
        """If the draws may stop short: the new points past them, on the side with most mass.

        A sampler diverges where the fitted law is poor too, so the side where it is worst counts.
        """
        xp, x = namespace(self, at_new), self.draws.x
        new, importance = (evaluated(a, at_new.shape[1]) for a in (placed.x, importance))
        past = xp.concatenate([new < x.min(1, keepdims=True), new > x.max(1, keepdims=True)])
        worth = xp.nan_to_num(xp.exp(xp.minimum(at_new - self.level_and_misfit[0], 0))).ravel()
        short = self.diverged | (self.outermost > 0)
        heaviest, worst = (past[(past @ (a * importance)).argmax()] for a in (worth, 1 - worth))
        return (short & heaviest | self.diverged & worst).reshape(REPLICATES, -1)

    def z_scores(self, bridge: Bridge) -> Numbers:
        """Of the identity, for some coordinates and their sizes: standard normal if it holds."""
        xp = namespace(self)

        def probes(x: Numbers) -> Numbers:
            bounded = xp.tanh(some_axes(x) / 3)
            return xp.concatenate([bounded, bounded**2])

        proposed = probes(self.proposals.placed.x)
        centre = (proposed @ bridge.at_proposals / bridge.at_proposals.sum())[:, None]
        sets = block_sums((proposed - centre) * bridge.at_proposals, REPLICATES)
        series = bridge.at_draws * (probes(self.draws.x) - centre)
        return z_scores(series, self.layout.weights, REPLICATES * sets.var(1, ddof=1))


def evaluated(of_proposals: Numbers, count: int) -> Numbers:
    """Along the last axis, the entries of the first `count` of each set, which have values."""
    sets = of_proposals.reshape(*of_proposals.shape[:-1], REPLICATES, -1)[..., :count]
    return sets.reshape(*of_proposals.shape[:-1], -1)


def some_axes(x: Numbers) -> Numbers:
    """The coordinates that checks look at: all, or an even selection."""
    return x[thinning(len(x), _MAX_AXES)]


def locate(index: Numbers, layout: Layout, points: Numbers, values: Numbers) -> ModeDensity:
    """The coordinates of the mode whose draws `layout` picks from `points`."""
    xp = namespace(points)
    some = layout.rows[thinning(len(layout.rows), _MANY_ROWS)]
    first = points[some[0]].astype(float)[:, None]
    centre, scale = centre_and_spread(points[some].T - first)
    return ModeDensity(index, first + centre, scale, xp.median(values[some]).astype(float))


def fit_mode(
    layout: Layout,
    target: ModeDensity,
    rows: ScoredDraws,
    evaluate: Callable | None,
    find_tails: Callable[[ScoredDraws], ScoredDraws | None],
    seeds: Numbers,
    sizes: tuple[int, int],
    transport: Transport,
    effort: float,
    outermost: Numbers,
) -> Mode:
    """Fit both maps to the standardised `rows`, and draw from them.

    `evaluate` gives new points their density values, and `find_tails` any `tail_points`.
    """
    single = jax.tree.map(lambda a: a.astype(np.float32, copy=False), rows)
    xp, x, (d, n) = namespace(rows), single.points, rows.points.shape
    count = effective_size(xp.tanh(some_axes(x)), layout.weights).min()
    size = _FEW_ROWS if n <= 2 * _FEW_ROWS else _USUAL_ROWS
    size = _MANY_ROWS if n > 2 * _MANY_ROWS and _MANY_ROWS * d <= _MAX_FITTED_ENTRIES else size
    shuffled = np.random.default_rng(0).permutation(np.arange(size) * (n // 2) // size)

    def fit(half: Numbers) -> Map:
        fitted, judged = (take(single, np.s_[..., shuffled + n // 2 * k]) for k in (1 - half, half))
        worth = xp.clip(count / 2, 1, size)
        data = MapData(fitted, find_tails(fitted), judged._replace(scores=None))
        return fit_map(data, worth, transport, effort)

    maps = each(fit, xp.arange(2), label="transport map")
    scored = rows.scores is not None
    draws = _place(maps, x, halves(x), Map.at, scored)._replace(x=x)
    proposals = propose(maps, x, evaluate, seeds, sizes, scored=scored)
    return Mode(
        layout, target, rows.log_density, single.scores, count, maps, draws, proposals, outermost
    )


def propose(
    maps: Map,
    x: Numbers,
    evaluate: Callable | None,
    seeds: Numbers,
    sizes: tuple[int, int],
    *,
    scored: bool,
) -> Proposals:
    """A set for each seed, of which the first ``sizes[1]`` of ``sizes[0]`` get density values."""
    xp, d = namespace(maps, seeds), len(x)
    z = each(lambda seed: normal_points(d, sizes[0], seed), seeds).swapaxes(0, 1).reshape(d, -1)
    width = 1 + _WIDENING / d * (d <= _MAX_WIDENED)
    importance = xp.exp((1 - width**2) / 2 * (z * z).sum(0)).astype(float)
    placed = _place(maps, x, halves(width * z), Map.draw, scored)
    if evaluate is None:
        return Proposals(placed, importance, None)
    values = evaluate(evaluated(placed.x, sizes[1]))[0].reshape(REPLICATES, -1)
    log_q = evaluated(placed.log_density, sizes[1]).reshape(REPLICATES, -1)
    # A point that was lost to overflow has no density, but shows no wall either.
    return Proposals(placed, importance, xp.where(log_q < np.inf, values - log_q, -1e3))


def _place(maps: Map, x: Numbers, inputs: Numbers, method: Callable, scored: bool) -> Placed:
    """Apply a method of each half's map to that half of `inputs`; `x` are the draws."""
    xp, d = namespace(maps, inputs), len(x)

    def half(map: Map, fitted: Numbers, inputs: Numbers) -> Placed:
        def some(rows: Numbers) -> Placed:
            found = method(map, rows.T.copy())
            radii = xp.where(abs(found.log_density) < 1e30, (found.z**2).sum(0), np.inf)
            return Placed(
                found.points.T, found.scores.T if scored else None, radii, found.log_density
            )

        found = in_chunks(some, 2 * d, inputs.T, least=256, label="new points")
        return found._replace(radii=found.radii + np.float32(UNSEEN) * ~seen(fitted, found.x.T))

    both = each(half, maps, halves(x)[::-1], inputs)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]).T, both)
