"""Fit the model to one column of values."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import numpy as np

from jaxkint.integrals.surrogate.chart import (
    TRIMMED,
    Chart,
    chart_of_sample,
    extent,
    is_finite,
)
from jaxkint.integrals.surrogate.envelope import chart_of_envelope, no_shape
from jaxkint.integrals.surrogate.likelihood import (
    best_start,
    first_settings,
    leave_one_out,
    most_likely,
    same_group,
    smoother_if_better,
    with_noise,
)
from jaxkint.integrals.surrogate.process import Inputs, Process
from jaxkint.integrals.surrogate.product import multiplied_if_better
from jaxkint.integrals.surrogate.trend import additive_trend, below_levels, guard_uneven_axes
from jaxkint.integrals.targets import Box
from jaxkint.linalg import add_diagonal, inverse_from_root, inverse_root, solve
from jaxkint.loops import choose, in_chunks, iterate, take, when
from jaxkint.numerics import Numbers, is_traced, namespace, safe_divide, scramble
from jaxkint.weights.base import stops_short

# Each stage of the search: its share of the search's points, and its most steps. It starts where
# the last ended.
_STAGES = ((0.25, 9), (0.5, 4), (1, 4))
# Tables of covariates are wide and noisy, so their settings need more rows.
_TABLE_STAGE = (2, 3)
# Enough rows for the few coefficients of the envelope, and of the product.
_ENVELOPE_ROWS, _PRODUCT_ROWS = 16384, 1024
# With more, a product has more coefficients than those rows can test.
_MAX_MULTIPLIED_AXES = 20
# The integrand has died away when the outermost points hold this share of its largest value.
_DIED_AWAY = 0.05
# Held-out squares past this share of the values' mean noise or jumps, which more points keep.
_ROUGH = 0.002
#: Held-out residuals under this share of the values' spread leave the weights nothing to add.
WELL_FITTED = 0.02
# The share of each variance that is added if rounding still keeps the matrix from factoring.
_JITTER = 1e-11
# And the share that keeps a block of the inverse positive.
_SAFELY_POSITIVE = 1e-13


class Data(eqx.Module):
    """The sample, in its own frame.

    Attributes
    ----------
    points, used, groups
        The n rows; those that count; and each one's group, negative if there are none.
    spans_box
        Whether the model must serve the whole box, and not only where the points are.
    spans_domain
        Whether the target is volume, which the process's own variance can judge the points by.
    may_decay
        Whether an integrand that is zero where the points end may be taken to stay so.
    """

    points: Numbers
    used: Numbers
    groups: Numbers
    box: Box
    periodic: tuple[bool, ...] = eqx.field(static=True)
    spans_box: bool = eqx.field(static=True, default=False)
    spans_domain: bool = eqx.field(static=True, default=False)
    may_decay: bool = eqx.field(static=True, default=False)


class ModelSize(NamedTuple):
    """The settings of `Surrogate` that shape its model."""

    points: int
    search_points: int
    degree: int


class SurrogateFit(NamedTuple):
    """The model of ``(values - level) / scale``, from the m `rows` of the n."""

    process: Process
    level: Numbers
    scale: Numbers
    span: Numbers  # (2,), the least and the greatest of those fitted
    opened: Numbers  # (d,), the axes along which the model dies away
    distinct: Numbers  # (n,), the used rows, less any that only repeat another
    log_envelope: Numbers  # (n,)
    sample_box: Box  # in t, round all the used rows
    rows: Numbers
    inputs: Inputs
    root: Numbers  # (m, m), of the inverse covariance
    alpha: Numbers  # (m,)
    held_out: Numbers  # (m,), each row's residual when it is left out
    group_held_out: Numbers  # (m,), and when its whole group is
    residuals: Numbers | None = None  # (n,), the ordinary ones, if some rows were not fitted

    @property
    def misfit(self) -> Numbers:
        """The size of the held-out residuals, as a share of the values' spread."""
        return (self.held_out @ self.held_out / self.inputs.live.sum()) ** 0.5

    def predict(self, points: Numbers) -> Numbers:
        """The model at each row."""

        def some(points: Numbers) -> Numbers:
            at = self.process.inputs(points, namespace(points).ones(len(points), bool))
            return self.process.apply(at, self.inputs, self.alpha)

        return in_chunks(some, self.inputs.features.shape[1], points, label="surrogate")

    def held_out_together(self, rows: Numbers) -> Numbers:
        """The residuals of some fitted rows, when all of them are left out."""
        columns = self.root[:, rows]
        inverse = columns.T @ columns
        return solve(add_diagonal(inverse, _SAFELY_POSITIVE * inverse.diagonal()), self.alpha[rows])

    def solve(self, right: Numbers) -> Numbers:
        """The inverse covariance times `right`."""
        return self.root.T @ (self.root @ right)


def fit_values(data: Data, values: Numbers, size: ModelSize) -> SurrogateFit:
    """The model for `values` ``(n,)``."""
    xp = namespace(data, values)
    distinct, waits = _distinct_rows(data, values)
    opened = _open_axes(data, values)
    closed = ~opened.any()
    level = closed * (values @ distinct / distinct.sum())
    centred = (values - level) * distinct
    # A constant's only deviations are those of rounding.
    centred *= abs(centred).max() > 8 * np.finfo(float).eps * abs(level)

    some = xp.argsort(waits)[:_ENVELOPE_ROWS]
    sizes = abs(centred[some])
    chart = _chart(data, some, distinct[some], sizes + ~sizes.any() * distinct[some], opened)
    log_envelope = chart.log_envelope_at(data.points)
    # The values are then of the size of the envelope.
    scale = xp.sqrt(centred @ centred / (xp.exp(2 * log_envelope) @ distinct))
    preference = _log_preference(data, chart, log_envelope, size.points)
    rows = xp.argsort(waits - preference * ~closed)[: size.points]
    points, live, groups = take((data.points, distinct, data.groups), rows)
    y = safe_divide(centred[rows], scale)

    process = _first_process(data, chart, points, live, y, size.degree, closed)

    def search(process: Process) -> tuple[Process, Numbers]:
        sample = process.inputs(points, live), y, groups
        return _with_settings(process, *sample, size.search_points, is_table=not data.spans_domain)

    process = _product_or_sum(search, process)
    inputs = process.inputs(points, live)
    root = _factor(process, inputs, groups)
    alpha, held_out = leave_one_out(root, y)

    def without_groups(_: Numbers) -> Numbers:
        inverse = inverse_from_root(root)
        inverse *= same_group(groups, live) | xp.eye(len(live), dtype=bool)
        blocks = inverse_root(add_diagonal(inverse, _SAFELY_POSITIVE * xp.diag(inverse)))
        return blocks.T @ (blocks @ alpha)

    by_group = when((groups >= 0).any(), without_groups, held_out)
    span = xp.stack([y.min(), y.max()])
    sample = opened, distinct, log_envelope, extent(chart.place(data.points), data.used)
    fit = SurrogateFit(
        process, level, scale, span, *sample, rows, inputs, root, alpha, held_out, by_group
    )
    if len(values) == len(rows):
        return fit
    missed = safe_divide(values - level, scale) - fit.predict(data.points)
    return fit._replace(residuals=missed * data.used)


def _log_preference(data: Data, chart: Chart, log_envelope: Numbers, most_rows: int) -> Numbers:
    """Under an envelope the points near its peak say the most, until there are points to spare.

    Then the rows are spread evenly over a wider envelope, so that the model also sees the tails.
    """
    if len(log_envelope) <= most_rows:
        return log_envelope / 2
    t, shares = chart.place(data.points), data.used / data.used.sum()
    squares = (t - shares @ t) ** 2
    rarity = safe_divide(squares, shares @ squares).sum(1) / 2
    return log_envelope / 4 + rarity.clip(0, 2 * np.log(len(t) / most_rows))


def _product_or_sum(
    search: Callable[[Process], tuple[Process, Numbers]], first: Process
) -> Process:
    """`search` from the first process, and in the plane also without its product; then the better.

    There the process alone may resolve a sharp peak, round which the product's polynomials ring.
    """
    xp, coefficients = namespace(first), first.trend.coefficients
    if len(coefficients) != 2:
        return search(first)[0]

    def attempt(k: Numbers, best: tuple[Process, Numbers]) -> tuple[Process, Numbers]:
        def searched(_: tuple) -> tuple[Process, Numbers]:
            trend = first.trend._replace(coefficients=coefficients * (k == 0))
            found = search(first._replace(trend=trend))
            return choose((k == 0) | (found[1] < best[1]), found, best)

        return when((k == 0) | coefficients.any(), searched, best)

    return iterate(2, attempt, (first, xp.ones(())))[0]


def _with_settings(
    process: Process, inputs: Inputs, y: Numbers, groups: Numbers, points: int, *, is_table: bool
) -> tuple[Process, Numbers]:
    """With the held-out residuals' share of the values' squares."""
    shares = _STAGES + (_TABLE_STAGE,) * (is_table and inputs.t.shape[1] > 3)
    stages = [(int(share * points), steps) for share, steps in shares]
    process = best_start(process, *take((inputs, y, groups), slice(stages[0][0])))
    for size, steps in stages[: 1 + sum(size < len(y) for size, _ in stages)]:
        stage: tuple[Inputs, Numbers, Numbers] = take((inputs, y, groups), slice(size))
        process, misfit = most_likely(process, *stage, steps, len(y))
    rough = misfit > _ROUGH
    return when(rough, lambda found: smoother_if_better(found, *stage, misfit), process), misfit


def _factor(process: Process, inputs: Inputs, groups: Numbers) -> Numbers:
    xp = namespace(inputs)

    def attempt(count: Numbers, root: Numbers) -> Numbers:
        def with_jitter(_: Numbers) -> Numbers:
            covariance = with_noise(process, inputs, process.covariance(inputs), groups)
            return inverse_root(add_diagonal(covariance, count * _JITTER * xp.diag(covariance)))

        return when(xp.isnan(root[-1, -1]), with_jitter, root)

    return iterate(2, attempt, xp.broadcast_to(xp.full((), np.nan), (len(groups), len(groups))))


def _distinct_rows(data: Data, values: Numbers) -> tuple[Numbers, Numbers]:
    """The rows to fit; and a log waiting time for each, whose order is as good as random.

    Neither depends on the order of the rows or on their units. Repeated points count once, unless
    their values differ anywhere, which shows that they are separate measurements.
    """
    xp, d = namespace(data, values), data.points.shape[1]
    t = Chart.spanning(*extent(data.points, data.used)).place(data.points)
    # The first key ignores the order of the columns, and the second breaks its ties.
    keys = [xp.where(data.used, xp.exp(t).sum(1), np.inf), (t * np.sqrt(np.arange(d) + 2.5)).sum(1)]
    order = xp.lexsort(keys[::-1])
    ordered, used = data.points[order], data.used[order]
    repeats = (ordered[1:] == ordered[:-1]).all(1) & used[1:]
    repeats &= ~(repeats & (xp.diff(values[order]) != 0)).any()
    kept = used & ~xp.concatenate([xp.zeros(1, bool), repeats])
    waits = xp.log(-xp.log((scramble(xp.cumsum(kept)) + 0.5) / 2.0**32))
    return take((kept, xp.where(kept, waits, np.inf)), xp.argsort(order))


def _open_axes(data: Data, values: Numbers) -> Numbers:
    xp, box = namespace(data, values), data.box
    if not data.may_decay:
        return xp.zeros(len(data.periodic), bool)
    lower, upper = extent(data.points, data.used, TRIMMED)
    below, above = (side & ~np.array(data.periodic) for side in stops_short((lower, upper), box))
    outermost = ((data.points <= lower) & below | (data.points >= upper) & above).any(1)
    sizes = abs(values) * data.used
    died = (sizes * outermost).max() < _DIED_AWAY * sizes.max()
    return (below | above) & (died | ~is_finite(box).all())


def _chart(data: Data, rows: Numbers, live: Numbers, sizes: Numbers, opened: Numbers) -> Chart:
    points = data.points[rows]
    if not data.spans_box:
        return chart_of_sample(points, live, data.box, np.array(data.periodic))
    closed = Chart.spanning(*data.box)
    if not data.may_decay:
        return closed
    # Both branches of a traced condition must give the same structure.
    if is_traced(opened):
        closed = closed._replace(shape=no_shape(len(points), closed.unit))
    return when(
        opened.any(), lambda _: chart_of_envelope(points, sizes, live, data.box, opened), closed
    )


def _first_process(
    data: Data,
    chart: Chart,
    points: Numbers,
    live: Numbers,
    y: Numbers,
    degree: int,
    closed: Numbers,
) -> Process:
    xp, (m, d), t = namespace(points, y), points.shape, chart.place(points)
    if data.spans_box:
        nodes, weights, _ = chart.rule(data.box)
        weights, reach = weights * xp.exp(chart.log_envelope(nodes)), Box(nodes[0], nodes[-1])
    else:
        nodes, weights, reach = t, live[:, None] * xp.ones(d), extent(t, live)
    trend = additive_trend(nodes, weights, reach, m, degree, closed)
    if data.spans_box:
        trend = guard_uneven_axes(below_levels(trend, t, live), t, live)
    if 1 < d <= _MAX_MULTIPLIED_AXES:
        trend = multiplied_if_better(
            trend, chart, (nodes, weights), *take((t, y, live), slice(_PRODUCT_ROWS))
        )
    periodic = xp.asarray(data.periodic) if any(data.periodic) else None
    settings = first_settings(d, y)
    # An envelope fills less of its chart than a box does.
    settings = settings._replace(log_length=settings.log_length - 1.0 * ~closed)
    return Process(chart, trend, settings, periodic)
