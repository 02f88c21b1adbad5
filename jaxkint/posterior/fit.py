"""From draws to everything that answers need: fit and check each mode, and weigh the modes."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkint.loops import choose, each, of_one_kind, stack, take
from jaxkint.numerics import Numbers, namespace, resampled, sum_by_label
from jaxkint.posterior.bridge import Bridge
from jaxkint.posterior.chains import Layout, lay_out
from jaxkint.posterior.checks import FALSE_ALARM, FALSE_ALARM_FROM_SAMPLER, Findings, check_mode
from jaxkint.posterior.clustering import find_modes
from jaxkint.posterior.evidence import DEFAULT_EVALUATIONS, mode_masses, set_size
from jaxkint.posterior.gaussian import can_fit_matrix
from jaxkint.posterior.importance import (
    WeightDiagnosis,
    diagnose_weights,
    exchangeable_order,
    normalised,
)
from jaxkint.posterior.jumps import MAX_DEFECT, score_defect, stored_score_defect
from jaxkint.posterior.mode import Mode, fit_mode, locate
from jaxkint.posterior.mode_weights import ModeWeights, weigh
from jaxkint.posterior.partition import Partition
from jaxkint.posterior.sources.draws import Draws
from jaxkint.posterior.stein import Directions, find_directions
from jaxkint.posterior.transport.growth import Transport
from jaxkint.posterior.transport.tail_points import tail_points
from jaxkint.posterior.transport.train import ScoredDraws
from jaxkint.posterior.verdict import is_stuck, judge
from jaxkint.results.replicates import REPLICATES, Replicated, replicated_mean
from jaxkint.results.status import Status
from jaxkint.sobol import seeds

# Proposals cost no density values, only time and memory: there are as many as this, or as make
# this many numbers with their sites.
_MAX_PROPOSALS, _MAX_PROPOSED_ENTRIES = 1 << 15, 1 << 22


class ModeFit(NamedTuple):
    """A mode, and the estimators that its questions choose among."""

    mode: Mode
    bridge: Bridge
    #: ``None`` if the scores are not to be used.
    directions: Directions | None
    #: See `score_defect`.
    defect: Numbers
    weights: ModeWeights


class Ratio(NamedTuple):
    """What a posterior was reweighted by, scaled to a mean of one."""

    at_draws: Numbers = 1.0
    at_proposals: Numbers | None = 1.0
    #: The log of its mean before that, and the error of this log.
    log_mass: Numbers = 0.0
    stderr: Numbers = 0.0
    #: The part of its mean that may lie past every point, over the largest draw's part.
    excess: Numbers = 0.0


class PosteriorFit(NamedTuple):
    """A posterior as arrays."""

    #: Stacked along a first axis.
    modes: ModeFit
    partition: Partition | None
    #: The log of each mode's share.
    log_shares: Replicated
    #: The proposals in the user's form, mode after mode; ``None`` if they are of no use.
    proposals: Any
    #: Every draw with its own weight, for the plain average.
    layout: Layout
    #: False where nothing but the plain average holds.
    trusted: Numbers
    weights: Numbers
    ratio: Ratio | None = None

    @property
    def plain_weights(self) -> Numbers:
        """Shape ``(n,)``: those of the plain average."""
        return sum_by_label(self.layout.weights, self.layout.rows, len(self.weights))

    @property
    def size(self) -> Numbers:
        """The number of equally weighted draws that the plain average is worth."""
        return 1 / (self.layout.weights @ self.layout.weights)


def fit_posterior(
    draws: Draws, *, smooth: bool, calibrate: bool, transport: Transport
) -> tuple[PosteriorFit, Status]:
    """The fit, and the flags that every answer carries."""
    arrays = of_one_kind((draws.points, draws.log_density, draws.scores, draws.run.log_weights))
    searched = namespace(arrays) is np
    *arrays, log_weights = arrays if searched else jax.lax.stop_gradient(arrays)
    xp, (n, d), density = namespace(arrays), draws.points.shape, draws.source.density
    even = everyone = jax.tree.map(xp.asarray, lay_out(np.arange(n), n))
    picked, diagnosis = xp.arange(n), WeightDiagnosis(Status(np.int32(0)), np.float32(0))
    if log_weights is not None:
        # Each draw is repeated as its weight asks. The fit then sees a chain that lingers.
        given = normalised(log_weights)[0]
        order, diagnosis = exchangeable_order(given), diagnose_weights(given)
        picked = order[resampled(given[order], n)]
        everyone = Layout(order[even.rows], given[order[even.rows]] * (even.weights > 0))
        arrays = take(arrays, picked)
    points, values, scores = arrays
    partition, labels = None, np.zeros(n, int)
    if searched and draws.can_reweight:
        partition, labels = find_modes(points, values, density)
    groups = [np.flatnonzero(labels == k) for k in range(labels.max() + 1)]
    layouts = stack([lay_out(rows, max(map(len, groups))) for rows in groups])
    layouts = jax.tree.map(xp.asarray, layouts)

    scalars = max(d, sum(np.size(leaf) for leaf in jax.tree.leaves(draws.sites)) // n)
    free = set_size(min(_MAX_PROPOSALS, _MAX_PROPOSED_ENTRIES // scalars), len(groups))
    new = set_size(DEFAULT_EVALUATIONS, len(groups))
    sizes = max(1 << max(free, 1).bit_length() - 1, new), new
    false_alarm = (
        FALSE_ALARM_FROM_SAMPLER if draws.from_sampler and not draws.divergences else FALSE_ALARM
    )

    def one(index: Numbers, layout: Layout, seeds: Numbers) -> tuple[ModeFit, Findings]:
        target, own = locate(index, layout, points, values), points[layout.rows]
        # Linear algebra gets the widest type, unless the draws are too many to afford it.
        wide = float if can_fit_matrix(d, len(own) // 2) else points.dtype
        own_scores = None if scores is None else scores[layout.rows].astype(wide, copy=False)
        log_density, own_scores = target.restrict(partition, own, values[layout.rows], own_scores)
        x = (own.T - target.centre.astype(wide)) / target.scale.astype(wide)
        rows = ScoredDraws(x, log_density, own_scores)
        evaluate = None if density is None else target.function(partition, density)
        scored = None if draws.scored is None else target.function(partition, draws.scored)
        directions, defect = None, xp.zeros(())
        if rows.scores is not None:
            directions = find_directions(rows.points, rows.scores, layout.weights)
            defect = draws.source.epsilon + (
                stored_score_defect(*rows)
                if scored is None
                else score_defect(x, log_density, scored)
            )

        def tails(fitted: ScoredDraws) -> ScoredDraws | None:
            return None if scored is None else tail_points(fitted, scored, defect < MAX_DEFECT)

        effort = min(1, 2 / len(groups))
        mode = fit_mode(
            layout,
            target,
            rows,
            evaluate,
            tails,
            seeds,
            sizes,
            transport,
            effort,
            diagnosis.outermost,
        )
        mode = mode._replace(diverged=np.bool_(draws.divergences > 0))
        bridge = mode.bridge(mode.proposals)
        findings = check_mode(
            mode,
            bridge,
            directions,
            defect,
            evaluate,
            share=xp.sum(layout.weights > 0) / n,
            false_alarm=false_alarm / len(groups),
            searched=searched,
        )
        directions = directions if calibrate else None
        weights = weigh(mode, rows, directions, defect, smooth)
        mode = mode._replace(layout=layout._replace(rows=picked[layout.rows]))
        return ModeFit(mode, bridge, directions, defect, weights), findings

    # The draws choose the points, so that replicate runs do not share one set's luck.
    entropy = points[n // 2].astype(np.float32).view(np.uint32)
    starts = seeds(entropy, (len(groups), REPLICATES))
    modes, findings = each(one, xp.arange(len(groups)), layouts, starts)
    log_shares, rough = _log_shares(modes, even, labels, draws.source.epsilon)

    stuck = len(groups) > 1 and is_stuck(labels, draws.run.chains)
    status, trusted = judge(draws, jax.tree.map(xp.any, findings), stuck, rough, diagnosis)
    shares = xp.exp(log_shares.value)[:, None] * modes.weights.best
    weights = sum_by_label(shares.ravel(), modes.mode.layout.rows.ravel(), n)
    proposed = each(lambda mode: mode.target.points(mode.proposals.placed.x), modes.mode)
    proposals = draws.constrain(proposed.reshape(-1, d))
    weights = xp.where(trusted, weights, sum_by_label(everyone.weights, everyone.rows, n))
    return PosteriorFit(modes, partition, log_shares, proposals, everyone, trusted, weights), status


def _log_shares(
    modes: ModeFit, everyone: Layout, labels: np.ndarray, epsilon: float
) -> tuple[Replicated, Numbers]:
    """From the modes' masses, or from their counts where those agree and are the more exact."""
    xp = namespace(modes)
    masses, total, rough = mode_masses(modes.mode, modes.bridge, epsilon)
    by_mass = Replicated(masses.value - total.value, masses.errors)
    if len(masses.value) == 1:
        return Replicated(xp.zeros_like(by_mass.value), xp.zeros_like(by_mass.errors)), np.False_
    counts = replicated_mean(
        everyone.weights, labels[everyone.rows] == np.arange(labels.max() + 1)[:, None]
    )
    by_count = Replicated(xp.log(counts.value), counts.errors / counts.value[:, None])
    errors = [xp.sum((xp.exp(a.value) * a.stderr) ** 2) for a in (by_count, by_mass)]
    # Interleaved walkers that never cross give every block the same counts.
    errors[0] = xp.maximum(errors[0], counts.value @ (1 - counts.value) / len(labels))
    use_counts = ~(errors[0] > errors[1]) & (rough | by_count.agrees_with(by_mass).all())
    return choose(use_counts, by_count, by_mass), rough & ~use_counts


def unconstrained_draws(fit: PosteriorFit) -> np.ndarray:
    """Shape ``(n, d)``: the draws in the coordinates that were fitted; NaN if they were not."""
    modes = jax.tree.map(np.asarray, fit.modes.mode)
    points = np.full((len(fit.weights), modes.draws.x.shape[1]), np.nan)
    points[modes.layout.rows] = each(lambda mode: mode.target.points(mode.draws.x), modes)
    return points
