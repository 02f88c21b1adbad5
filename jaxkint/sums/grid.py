"""The grid path for one bandwidth: spread on a lattice, blur along each axis, interpolate.

The lattice has a fixed size, so it is a window. Windows are laid wherever many rows still wait,
and the few rows left over get exact sums. Clusters and heavy tails cost time, never accuracy.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import Array, lax

from jaxkint.batching import one_at_a_time
from jaxkint.kernels import ProductKernel
from jaxkint.numerics import matmul, pad_rows
from jaxkint.sums.exact import Rows, exact_sum

MAX_GRID_DIMENSION = 3
# By dimension: nodes along each axis, and the fewest nodes in a bandwidth. A pair's error is
# about 0.02 / nodes³ of the kernel's peak, and most of that cancels in a sum.
_NODES = {1: 2048, 2: 512, 3: 128}
_NODES_PER_WIDTH = {1: 12.0, 2: 4.0, 3: 2.5}
# In bandwidths. A Gaussian is below 1e-9 of its peak from here on.
_MAX_REACH = 6.5
# A window takes about as long as exact sums for this many rows.
_ROWS_PER_BATCH = 256
_WINDOWS_PER_GROUP = 8
_CANDIDATES = 256
_BATCH_GROUPS = 64
# The grid's error is a share of the own term, so a leave-one-out sum below this many own terms
# is computed exactly instead.
_MIN_NEIGHBOURS = 2.0


def _if_any(needed: Array, step: Callable[[], Any], otherwise: Any) -> Any:
    """Under ``vmap``, every member takes the `step` or none does, so it must be harmless.

    JAX would otherwise always take both branches, in a way that it cannot differentiate in reverse.
    """
    return lax.cond(unvmap_any(needed), step, lambda: otherwise)


def _locate(positions: list[Array], nodes: int) -> tuple[Array, list[dict[int, Array]]]:
    """The nearest node of the flattened lattice; and a quadratic B-spline's weights by axis."""
    clipped = [jnp.clip(position, 1, nodes - 2) for position in positions]
    nearest = [jnp.round(position) for position in clipped]
    offsets = [position - node for position, node in zip(clipped, nearest, strict=True)]
    splines = [{-1: (t - 0.5) ** 2 / 2, 0: 0.75 - t * t, 1: (t + 0.5) ** 2 / 2} for t in offsets]
    return _flat([node.astype(jnp.int32) for node in nearest], nodes), splines


def _flat(index: Sequence, nodes: int) -> Any:
    return functools.reduce(lambda total, k: total * nodes + k, index)


def _spread(positions: list[Array], weights: Array, nodes: int) -> Array:
    """A scatter is the slow step, so each adds to three nodes that lie side by side in memory."""
    (index, splines), columns = _locate(positions, nodes), weights.shape[1]
    along_last = jnp.hstack([spline[:, None] * weights for spline in splines[-1].values()])
    field = jnp.zeros(nodes ** len(positions) * columns, weights.dtype)
    runs = lax.ScatterDimensionNumbers((1,), (), (0,))
    for shift, share in _neighbours(splines[:-1]):
        first = (index + _flat((*shift, -1), nodes))[:, None] * columns
        field = lax.scatter_add(field, first, share * along_last, runs, mode="promise_in_bounds")
    return field


def _interpolate(positions: list[Array], field: Array, nodes: int) -> Array:
    index, splines = _locate(positions, nodes)
    known: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    terms = [
        share * field.at[index + _flat(shift, nodes)].get(**known)
        for shift, share in _neighbours(splines)
    ]
    return functools.reduce(jnp.add, terms)


def _neighbours(splines: list[dict[int, Array]]) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each step to a node around the nearest, and every point's weight there as a column."""
    for shift in itertools.product((-1, 0, 1), repeat=len(splines)):
        yield shift, math.prod(spline[k][:, None] for spline, k in zip(splines, shift, strict=True))


def _blur_matrix(kernel: ProductKernel, spacing: Array, nodes: int) -> Array:
    """The kernel between nodes, sharpened to undo the blur of spreading and of interpolating."""
    taps = kernel.profile(jnp.arange(-nodes - 1, nodes + 2, dtype=spacing.dtype) * spacing)
    second = jnp.diff(taps, 2)
    # The series of 1 / sinc⁶, the reciprocal of the two splines' transform.
    taps = taps[2:-2] - second[1:-1] / 4 + jnp.diff(second, 2) * (13 / 240)
    return taps[jnp.arange(nodes)[:, None] - jnp.arange(nodes) + nodes - 1]


def _window_sum(
    kernel: ProductKernel, rows: list[Array], sources: list[Array], weights: Array, spacing: Array
) -> Array:
    """Positions are in nodes from the window's corner, and `spacing` is in bandwidths."""
    d, columns = len(rows), weights.shape[1]
    nodes = _NODES[d]
    within = functools.reduce(jnp.logical_and, [(p >= 1) & (p <= nodes - 2) for p in sources])
    field = _spread(sources, jnp.where(within[:, None], weights, 0), nodes)
    for k in range(d):
        field = matmul(field.reshape(nodes, -1).T, _blur_matrix(kernel, spacing[k], nodes))
    field = field.reshape(columns, -1).T

    return _interpolate(rows, field, nodes)


def _busiest(points: Array, waiting: Array, half_width: Array) -> Array:
    """A waiting row with many other waiting rows within `half_width` of it."""
    run = -(-len(points) // _CANDIDATES)
    runs = pad_rows(waiting, run * _CANDIDATES).reshape(_CANDIDATES, run)
    candidates, counts = points[jnp.arange(_CANDIDATES) * run + runs.argmax(1)], runs.sum(1)
    distance = jnp.max(jnp.abs(candidates[:, None] - candidates) / half_width, axis=-1)
    score = jnp.sum(jnp.maximum(1 - distance, 0) * counts, axis=1) * (counts > 0)
    return candidates[score.argmax()]


def _on_windows(
    kernel: ProductKernel, points: Array, sources: Array, widths: Array, weights: Array
) -> tuple[Array, Array]:
    """The sums at the rows that windows cover, and which rows still wait."""
    d = points.shape[1]
    nodes = _NODES[d]
    low = jnp.minimum(points.min(0), sources.min(0))
    high = jnp.maximum(points.max(0), sources.max(0))
    coarsest = widths / _NODES_PER_WIDTH[d]
    # An axis that fits whole needs no margin, and gets a finer lattice for nothing.
    fits = high - low <= coarsest * (nodes - 5)
    step = jnp.clip((high - low) / (nodes - 5), coarsest / nodes, coarsest)
    reach = min(kernel.reach, _MAX_REACH) * widths
    half_width = jnp.where(fits, jnp.inf, step * (nodes - 5) / 2 - reach)
    step, half_width, middle = lax.stop_gradient((step, half_width, (low + high) / 2))

    def lay_window(total: Array, waiting: Array, wanted: Array) -> tuple[Array, Array, Array]:
        centre = jnp.where(fits, middle, lax.stop_gradient(_busiest(points, waiting, half_width)))
        covered = (wanted & waiting) & functools.reduce(
            jnp.logical_and, [jnp.abs(points[:, k] - centre[k]) <= half_width[k] for k in range(d)]
        )
        rows, others = (
            [(a[:, k] - centre[k]) / step[k] + (nodes - 1) / 2 for k in range(d)]
            for a in (points, sources)
        )
        sums = _window_sum(kernel, rows, others, weights, step / widths)
        left = waiting & ~covered
        worthwhile = jnp.minimum(covered.sum(), left.sum()) >= _ROWS_PER_BATCH
        return jnp.where(covered[:, None], sums, total), left, worthwhile

    @jax.checkpoint
    def next_window(state: tuple[Array, Array, Array], _: None) -> tuple[tuple, None]:
        return _if_any(state[2], lambda: lay_window(*state), state), None

    start = (
        jnp.zeros((len(points), weights.shape[1]), weights.dtype),
        jnp.ones(len(points), bool),
        jnp.array(True),
    )

    # Most calls need one window, and skipping the rest by the group saves copying the state.
    def next_group(state: tuple, _: None) -> tuple[tuple, None]:
        return _if_any(
            state[2], lambda: lax.scan(next_window, state, length=_WINDOWS_PER_GROUP)[0], state
        ), None

    return lax.scan(jax.checkpoint(next_group), start, length=_WINDOWS_PER_GROUP)[0][:2]


def _finish_exactly(
    kernel: ProductKernel, rows: Rows, sources: Array, weights: Array, total: Array, waiting: Array
) -> Array:
    """Exact sums for the waiting rows. Empty batches are skipped, in groups to keep that cheap."""
    m = len(waiting)
    per_group = -(-m // (_ROWS_PER_BATCH * _BATCH_GROUPS))
    shape = (_BATCH_GROUPS, per_group, _ROWS_PER_BATCH)
    index = jnp.flatnonzero(waiting, size=_BATCH_GROUPS * per_group * _ROWS_PER_BATCH, fill_value=m)

    def unless_empty(function: Callable, chosen: Array) -> Array:
        nothing = jnp.zeros((*chosen.shape, weights.shape[1]), weights.dtype)
        return _if_any(chosen.ravel()[0] < m, lambda: jax.checkpoint(function)(chosen), nothing)

    def batch(chosen: Array) -> Array:
        some = jax.tree.map(lambda a: a[jnp.minimum(chosen, m - 1)], rows)
        return exact_sum(kernel, some, sources, weights)

    def group(chosen: Array) -> Array:
        return lax.map(jax.checkpoint(functools.partial(unless_empty, batch)), chosen)

    sums = lax.map(jax.checkpoint(functools.partial(unless_empty, group)), index.reshape(shape))
    return total.at[index].set(sums.reshape(len(index), -1), mode="drop")


@one_at_a_time
def grid_sum(kernel: ProductKernel, rows: Rows, sources: Array, weights: Array) -> Array:
    """`exact_sum` in time near linear in the number of points, for rows of equal widths."""
    total, waiting = _on_windows(kernel, rows.points, sources, 1 / rows.inverse_widths[0], weights)
    if rows.skipped is not None:
        own = kernel(jnp.zeros_like(sources[0])) * weights
        total -= own
        waiting |= jnp.abs(total[:, 0]) < _MIN_NEIGHBOURS * jnp.abs(own[:, 0])
    finish = functools.partial(_finish_exactly, kernel, rows, sources, weights, total, waiting)
    return _if_any(waiting.any(), finish, total)
