"""What the sample can say against a fit: its flags, and the mass that may lie past the points."""

import math

import numpy as np

from jaxkint.integrals.surrogate.chart import is_finite
from jaxkint.integrals.surrogate.regression import WELL_FITTED, Data, SurrogateFit
from jaxkint.integrals.target_weights import of_effective_size
from jaxkint.integrals.targets import Cloud, Target
from jaxkint.loops import take, when
from jaxkint.numerics import Numbers, ball_volume, namespace, safe_divide
from jaxkint.results.status import Flag, flag_if
from jaxkint.results.tails import (
    MIN_EVENTS,
    UNRELIABLE_SHAPE,
    excess_of_power_law,
    falls_like_a_pole,
    has_heavy_tail,
    tail_size,
)
from jaxkint.sobol import uniform_points
from jaxkint.weights.base import stops_short

# This many of the largest values are left out together, as near twins predict each other.
_PEAK_ROWS = 10
# They are unforeseen when their residuals are this share of them. Under an envelope a few large
# values are the rule, and against a side a pole may hide behind them.
_UNFORESEEN, _UNFORESEEN_PEAK, _UNFORESEEN_AT_SIDE = 0.05, 0.3, 0.02
# Most fits to a pole leave at least this misfit.
_MISFIT_OF_A_POLE = 0.1
# In t, the outer tenth of an axis.
_AT_SIDE = 0.8
# The effective points that an envelope needs for each axis, unless the misfit is this small.
_MIN_POINTS_PER_AXIS, _EXACT = 10, 1e-4
# The share of an envelope that may lie past the last point on an axis.
_MAX_MASS_OUT_OF_REACH = 0.02
# A tail that falls more slowly than this power of the radius is given this one.
_SLOWEST_DECAY = 0.25
# The share of a random design's squared imbalance that a Latin or Sobol design stays under.
_EVEN = 0.02
# A node is in a void when the empty ball round it has this many times the volume that holds the
# nearest point's nearest neighbours. In more dimensions all distances are alike.
_VOID_RATIO, _NEIGHBOURS, _MAX_VOID_DIMENSION = 4.0, 8, 4
# A void matters from this share of the domain on, which these nodes can just see.
_VOID_NODES, _MAX_VOID_SHARE = 256, 0.01


def is_even(fit: SurrogateFit, data: Data) -> Numbers:
    """Whether the points fill the box more evenly than chance, so that no weights improve them."""
    if not data.spans_box:
        return np.False_
    return (_imbalances(fit) ** 2).mean() * fit.inputs.live.sum() < _EVEN


def _imbalances(fit: SurrogateFit) -> Numbers:
    """The points' mean of each low polynomial of each axis. Under volume all are zero."""
    polynomials = fit.process.trend.polynomials(fit.inputs.t)[..., :4]
    return (polynomials * fit.inputs.live[:, None, None]).sum(0) / fit.inputs.live.sum()


def _of_thin_corners(fit: SurrogateFit, data: Data) -> Numbers:
    """In many dimensions, margins that are each a little uneven leave most of a box empty."""
    imbalances = _imbalances(fit)
    divergence = (imbalances**2).sum() - imbalances.size / fit.inputs.live.sum()
    worth = fit.distinct.sum() * namespace(divergence).exp(-divergence)
    matters = (fit.misfit > WELL_FITTED) & ~fit.opened.any()
    return of_effective_size(worth, len(data.points)) * matters


def of_values(
    fit: SurrogateFit, data: Data, y: Numbers, weights: Numbers
) -> tuple[Numbers, Numbers]:
    """The flags; and what values past the largest that any point found may add to the integral.

    Both need large values that the model cannot foresee, as at a singularity. `weights` are
    those of the fitted rows. On an open domain the second is how far the integral moves if the
    largest values are left out, as the peak that lies between them is then foreseen no better.
    """
    xp, live, fitted = namespace(y), fit.inputs.live, y[fit.rows]
    typical = xp.sort(xp.where(live, fitted, np.inf))[live.sum() // 2]
    sizes, deviations = abs(fitted - typical) * live, xp.where(fit.distinct, y - typical, 0)
    peak = xp.argsort(-sizes)[: min(_PEAK_ROWS, len(sizes) // 4)]
    residuals = fit.held_out_together(peak)
    largest, missed, theirs = take((sizes[peak], residuals, weights[peak]), slice(3))
    # A target other than volume may have far more or far less than its share where they are.
    share = 1.0 if data.spans_domain else abs(theirs).mean() * live.sum()
    surprise = xp.sqrt(safe_divide(missed @ missed, largest @ largest))
    is_open = fit.opened.any()
    at_side = (abs(fit.inputs.t[peak].mean(0)) > _AT_SIDE).any() & ~is_open & data.spans_box

    # A singularity is told from a bounded tail by two standard errors of the fitted shape.
    most = 0.3 + 2.7 / math.sqrt(tail_size(len(y))) if data.spans_domain else UNRELIABLE_SHAPE

    def tails(_: tuple) -> tuple[Numbers, Numbers]:
        ordered = xp.sort(abs(deviations))
        heavy = at_side & falls_like_a_pole(ordered)
        heavy |= has_heavy_tail(xp.sort(deviations)[None], most)[0] & (share > 0.5)
        # A peak that the model half foresees is the less likely to hide a pole. On a side, a smooth
        # one is hard to foresee too, but the model then fits closely.
        on_side = (abs(fit.inputs.t[peak[0]]) > _AT_SIDE).any()
        rough = xp.where(on_side, xp.minimum(fit.misfit / _MISFIT_OF_A_POLE, 1), 1)
        likely = (xp.minimum(surprise / _UNFORESEEN_PEAK, 1) * rough) ** 2
        hidden = likely * excess_of_power_law(ordered)[1]
        return heavy, share * hidden * ordered[-1] / fit.distinct.sum()

    closed = xp.where(at_side, _UNFORESEEN_AT_SIDE, _UNFORESEEN)
    unforeseen = surprise > xp.where(is_open, _UNFORESEEN_PEAK, closed)
    heavy, excess = when(unforeseen, tails, (unforeseen, 0 * surprise))
    excess = xp.where(is_open, weights[peak] @ residuals, excess)
    events, is_zero = ((y != typical) & data.used).sum(), (fit.scale == 0) & (fit.level == 0)
    code = flag_if(heavy, Flag.HEAVY_TAIL) | flag_if(is_zero, Flag.UNSEEN)
    return code | flag_if((events > 0) & (events < MIN_EVENTS), Flag.IMPRECISE), excess


def of_voids(fit: SurrogateFit, data: Data, y: Numbers, target: Target, stderr: Numbers) -> Numbers:
    """Flag an answer that rests on the model's guess in a hole, which no residual can test.

    Leaving out a group makes a hole too, so with groups only a far wider one counts.
    """
    xp, (m, d), live = namespace(y), fit.inputs.t.shape, fit.inputs.live
    if not data.spans_domain or d > _MAX_VOID_DIMENSION:
        return _of_thin_corners(fit, data) if data.spans_box else np.int32(0)

    def check(_: Numbers) -> Numbers:
        if isinstance(target, Cloud):
            nodes = target.nodes[0, :_VOID_NODES]
        else:
            lower, upper = data.box
            nodes = lower + uniform_points(d, _VOID_NODES) * (upper - lower)

        def distances(t: Numbers) -> Numbers:
            others = xp.where(live, (fit.inputs.t**2).sum(1), np.inf)
            return (t * t).sum(1, keepdims=True) + others - 2 * t @ fit.inputs.t.T

        def widest_between_groups(_: Numbers) -> Numbers:
            apart = xp.where(groups[:, None] == groups, np.inf, distances(fit.inputs.t))
            return xp.where(live, apart.min(1), 0).max()

        groups = xp.asarray(data.groups)[fit.rows]
        table = distances(fit.process.chart.place(nodes))
        nearest = ((table == table.min(1, keepdims=True)) * np.arange(m)).max(1)
        neighbours = distances(fit.inputs.t[nearest])
        spacing = xp.partition(neighbours, _NEIGHBOURS, axis=1)[:, _NEIGHBOURS]
        spacing = xp.maximum(spacing, when(groups.max() >= 0, widest_between_groups, xp.zeros(())))
        # The gaps of a fine lattice are no voids, however many points share a place on it.
        least = xp.maximum(_VOID_RATIO ** (2 / d) * spacing, (2 * _MAX_VOID_SHARE) ** (2 / d))
        void = table.min(1) > least

        def guessed(_: Numbers) -> Numbers:
            return (abs(fit.predict(nodes) - y[fit.rows[nearest]]) * void).mean()

        guess = when(void.mean() > _MAX_VOID_SHARE, guessed, xp.zeros(()))
        return flag_if(guess > xp.maximum(stderr, 1e-3), Flag.UNREACHED)

    return when(~fit.opened.any(), check, flag_if(live[0], Flag(0)))


def of_envelope(fit: SurrogateFit, data: Data) -> Numbers:
    """The envelope must lie among the points, and rest on enough of them."""
    xp, chart = namespace(fit.alpha), fit.process.chart
    roots = xp.exp(fit.inputs.log_envelope / 2) * fit.inputs.live
    needed = xp.minimum(_MIN_POINTS_PER_AXIS * fit.opened.sum(), fit.inputs.live.sum())
    sparse = ~(safe_divide(roots.sum() ** 2, roots @ roots) >= needed)

    nodes, weights, _ = chart.rule(data.box)
    weights = weights * xp.exp(chart.log_envelope(nodes))
    lower, upper = fit.sample_box
    below, above = stops_short((lower, upper), (nodes[0], nodes[-1]))
    beyond = (nodes < lower) & below | (nodes > upper) & above
    past = (weights * beyond).sum(0) / weights.sum(0)
    edge = (past * fit.opened).max() > _MAX_MASS_OUT_OF_REACH
    return flag_if(sparse & (edge | ~(fit.misfit < _EXACT)), Flag.SPARSE) | flag_if(edge, Flag.EDGE)


def of_unseen_envelope(fit: SurrogateFit, y: Numbers) -> Numbers:
    """An envelope that lies mostly off the points is believed if it fits their values closely."""
    sizes = abs(y[fit.rows]) * fit.inputs.live
    misfit = sizes - namespace(y).exp(fit.inputs.log_envelope) * fit.inputs.live
    return flag_if(misfit @ misfit < sizes @ sizes / 10, Flag.UNREACHED)


def envelope_mass(fit: SurrogateFit, data: Data) -> Numbers:
    """Its integral, which stands for that of the values' sizes."""
    nodes, lengths, _ = fit.process.chart.rule(data.box)
    return (lengths * namespace(nodes).exp(fit.process.chart.log_envelope(nodes))).sum(0).prod()


def share_found(fit: SurrogateFit, data: Data, weights: Numbers) -> Numbers:
    """The sum of the envelope under `weights`, over its integral."""
    envelope = namespace(weights).exp(fit.log_envelope)
    return weights @ envelope / envelope_mass(fit, data)


def mass_past_the_sample(fit: SurrogateFit, data: Data, y: Numbers) -> Numbers:
    """What a power law adds that continues the outermost values' excess over the envelope."""
    xp, chart, (n, d) = namespace(y), fit.process.chart, data.points.shape
    t = chart.place(data.points)
    envelope = xp.exp(fit.log_envelope) * data.used
    excess = y * xp.sign(y.sum()) - envelope * abs(y).sum() / envelope.sum()
    radius = xp.sqrt((t**2 * fit.opened).sum(1)) * fit.distinct
    count = max(math.isqrt(n) // 2, 4)
    order = xp.argsort(-radius)
    outer, inner = order[:count], order[count : 8 * count]

    opened = fit.opened.sum()
    balls = np.array([ball_volume(k) for k in range(d + 1)])
    halves = xp.where(xp.isfinite(data.box.lower) | xp.isfinite(data.box.upper), 0.5, 1)
    sides = xp.where(is_finite(data.box), data.box.upper - data.box.lower, 1)
    unit = xp.where(fit.opened, chart.unit / sides * xp.where(is_finite(data.box), 1, halves), 1)
    # The mass in each e-fold of the radius.
    shells = opened * xp.asarray(balls)[opened] * unit.prod() * radius**opened
    masses = (shells * excess)[outer]
    certain = xp.maximum(masses.mean() - 2 * masses.std() / math.sqrt(count), 0)
    fall = xp.log(safe_divide((shells * abs(y))[inner].mean(), (shells * abs(y))[outer].mean()))
    decay = xp.nan_to_num(fall / xp.log(radius[outer].mean() / radius[inner].mean()))
    return certain / xp.maximum(decay, _SLOWEST_DECAY)
