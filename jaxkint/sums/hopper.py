"""Gaussian sums in float32 on an NVIDIA Hopper GPU, as a Pallas kernel.

Each thread keeps a few rows in its registers while the sources stream past. Plain XLA can neither
do that nor ask for the hardware's exponential, which is one instruction in place of eight.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkint.batching import joined_members
from jaxkint.kernels import Gaussian, Kernel

_THREADS = 128
# Of a thread's 255 registers, half hold its rows and their sums.
_REGISTERS, _MAX_ROWS = 128, 8
# Sources that are added up before their sum joins the total, and in one step of the inner loop.
_RUN, _UNROLLED = 512, 4
# Enough thread blocks to keep every multiprocessor busy to the end.
_BLOCKS = 16384


def suits(kernel: Kernel, sources: Array, weights: Array) -> bool:
    """Whether `gaussian_sum` can do this sum on the default device, and faster than XLA."""
    return (
        _is_default_device()
        and type(kernel) is Gaussian
        and kernel.order == 2
        and sources.dtype == weights.dtype == jnp.float32
        and _most_rows(sources.shape[1], weights.shape[1]) > 1
    )


def _is_default_device() -> bool:
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def _most_rows(d: int, columns: int) -> int:
    return min(_REGISTERS // (d + 1 + columns), _MAX_ROWS)


def gaussian_sum(
    points: Array, inverse_widths: Array, skipped: Array | None, sources: Array, weights: Array
) -> Array:
    """As `exact.exact_sum`, for the fields of its rows."""
    # The rows' widths differ by a factor alone, so one change of units makes every kernel round.
    unit = jnp.where(jnp.isfinite(inverse_widths), inverse_widths, 0).max(0)
    rates = (inverse_widths[:, :1] / unit[0]) ** 2 * (-math.log2(math.e) / 2)
    rows, table = jnp.hstack([points * unit, rates]), jnp.hstack([sources * unit, weights])
    sums = _stacked_sums(*jax.tree.map(lambda a: a[None], (rows, skipped, table)))[0]
    return sums * (2 * math.pi) ** (-len(unit) / 2)


class _Plan(NamedTuple):
    """How a sum is shared out. A thread block takes one tile of rows and one share of the runs."""

    d: int
    columns: int
    rows_per_thread: int
    tiles: int
    shares: int
    runs_per_share: int


@jax.custom_batching.custom_vmap
def _stacked_sums(rows: Array, skipped: Array | None, table: Array) -> Array:
    """For each member, from rows of coordinates and a rate, and sources with their weights."""
    from jax.experimental.pallas import mosaic_gpu

    (members, m), n, d = rows.shape[:2], table.shape[1], rows.shape[2] - 1
    columns, runs = table.shape[2] - d, -(-n // _RUN)
    rows_per_thread = min(_most_rows(d, columns), -(-m // _THREADS))
    height = rows_per_thread * _THREADS
    tiles = -(-m // height)
    runs_per_share = -(-runs // -(-_BLOCKS // (members * tiles)))
    plan = _Plan(d, columns, rows_per_thread, tiles, -(-runs // runs_per_share), runs_per_share)

    spare_rows, spare_sources = tiles * height - m, plan.shares * runs_per_share * _RUN - n
    rows = jnp.pad(rows.mT, ((0, 0), (0, 0), (0, spare_rows)))
    # A source's numbers are read four at a time.
    table = jnp.pad(table, ((0, 0), (0, spare_sources), (0, -(d + columns) % 4)))
    skips: tuple[Array, ...] = ()
    if skipped is not None:
        skipped = jnp.pad(skipped, ((0, 0), (0, spare_rows)), "edge")
        met = skipped.reshape(-1, height) // _RUN
        skips = (skipped, met.min(1), met.max(1))
    with jax.enable_x64(False):
        totals = mosaic_gpu.kernel(
            functools.partial(_thread_block, plan),
            out_type=jax.ShapeDtypeStruct((members, plan.shares, columns, tiles * height), "f4"),
            grid=(members * tiles * plan.shares,),
            grid_names=("blocks",),
            # The other semantics infer layouts, which takes up to minutes for this kernel.
            compiler_params=mosaic_gpu.CompilerParams(
                approx_math=True, lowering_semantics=mosaic_gpu.LoweringSemantics.Lane
            ),
        )(rows, table, skips)
    return totals.sum(1).mT[:, :m]


@_stacked_sums.def_vmap
def _more_members(count: int, is_batched: Sequence[Any], *arrays: Any) -> tuple[Array, bool]:
    sums = _stacked_sums(*joined_members(count, arrays, is_batched))
    return sums.reshape(count, -1, *sums.shape[1:]), True


def _thread_block(plan: _Plan, rows: Any, table: Any, skips: Any, totals: Any) -> None:
    """`skips` has the source that each row leaves out, and each tile's first and last such run."""
    from jax.experimental.pallas import ds

    tile, share = _divided(lax.axis_index("blocks"), plan.shares)
    member, place = _divided(tile, plan.tiles)
    # One row a thread at a time: wider loads tie registers to banks, which costs a tenth.
    places = [
        ds((place * plan.rows_per_thread + k) * _THREADS, _THREADS)
        for k in range(plan.rows_per_thread)
    ]
    own = [[rows[member, k, at] for k in range(plan.d + 1)] for at in places]
    zeros = [[0 * row[-1]] * plan.columns for row in own]

    def add_source(masked: bool, index: Array, sums: list[list[Array]]) -> list[list[Array]]:
        source = [table[member, index, k] for k in range(plan.d + plan.columns)]
        added = []
        for at, (*point, rate), before in zip(places, own, sums, strict=True):
            offsets = [a - b for a, b in zip(point, source, strict=False)]
            value = jnp.exp2(rate * functools.reduce(jnp.add, [u * u for u in offsets]))
            if masked:
                value = jnp.where(skips[0][member, at] == index, 0, value)
            added.append([a + value * w for a, w in zip(before, source[plan.d :], strict=True)])
        return added

    def add_run(k: Array, _: None) -> None:
        run = share * plan.runs_per_share + k

        def summed(masked: bool) -> list[list[Array]]:
            def step(j: Array, sums: list[list[Array]]) -> list[list[Array]]:
                return add_source(masked, run * _RUN + j, sums)

            return lax.fori_loop(0, _RUN, step, zeros, unroll=1 if masked else _UNROLLED)

        if skips:
            meets = (skips[1][tile] <= run) & (run <= skips[2][tile])
            sums = lax.cond(meets, lambda: summed(True), lambda: summed(False))
        else:
            sums = summed(False)
        for at, row in zip(places, sums, strict=True):
            for column, sum_ in enumerate(row):
                totals[member, share, column, at] += sum_

    for at, row in zip(places, zeros, strict=True):
        for column, zero in enumerate(row):
            totals[member, share, column, at] = zero
    lax.fori_loop(0, plan.runs_per_share, add_run, None)


def _divided(number: Array, divisor: int) -> tuple[Array, Array]:
    return lax.div(number, jnp.int32(divisor)), lax.rem(number, jnp.int32(divisor))
