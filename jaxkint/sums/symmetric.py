"""A sample summed on itself with one bandwidth, where each pair of points is evaluated once.

The points are cut into blocks. A tile is the kernel between two blocks, and serves the rows of
both. A batch of samples only adds tiles, and a sweep over bandwidths shares each tile's distances.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkint.batching import joined_members
from jaxkint.kernels import Kernel
from jaxkint.numerics import matmul
from jaxkint.sums.budget import report_steps
from jaxkint.sums.exact import Rows, even_size, exact_sum

# Points in a block, for one column of weights and for several. Smaller blocks slow the matrix
# products, and larger ones repeat more pairs on the diagonal.
_BLOCK, _BLOCK_FOR_COLUMNS = 256, 1024
# The tiles of one step stay in the cache, and are worth waking the other cores for.
_PAIRS_AT_ONCE = 1 << 20
# Bandwidths are multiples of one another if their ratios agree to this many roundings.
_ROUNDINGS = 4


@eqx.filter_custom_jvp
def self_sum(kernel: Kernel, points: Array, inverse_widths: Array, weights: Array) -> Array:
    """``sum_{j != i} weights[j] * K((points[i] - points[j]) * inverse_widths)``, ``(n, c)``."""
    # An accelerator evaluates a pair in less time than it needs to store the value and reread it.
    if jax.default_backend() != "cpu" or any(map(eqx.is_array, jax.tree.leaves(kernel))):
        return _by_rows(kernel, points, inverse_widths, weights)
    return _batchable(kernel)(points[None], inverse_widths[None, None], weights[None])[0, 0]


@self_sum.def_jvp
def _derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return self_sum(*primals), eqx.filter_jvp(_by_rows, primals, tangents)[1]


def _by_rows(kernel: Kernel, points: Array, inverse_widths: Array, weights: Array) -> Array:
    own = jnp.arange(len(points), dtype=jnp.int32)
    rows = Rows(points, jnp.broadcast_to(inverse_widths, points.shape), own)
    return exact_sum(kernel, rows, points, weights)


def _batchable(kernel: Kernel) -> Callable[[Array, Array, Array], Array]:
    """`_sweeps`, for which ``vmap`` lengthens the axis of samples or that of bandwidths."""
    sweeps = jax.custom_batching.custom_vmap(functools.partial(_sweeps, kernel))

    @sweeps.def_vmap
    def rule(count: int, is_batched: Sequence[bool], *arrays: Array) -> tuple[Array, bool]:
        points, inverse, weights = arrays
        if not (is_batched[0] or is_batched[2]):
            sums = sweeps(points, lax.collapse(inverse.swapaxes(0, 1), 1, 3), weights)
            return sums.reshape(len(sums), count, -1, *sums.shape[2:]).swapaxes(0, 1), True
        sums = sweeps(*joined_members(count, arrays, is_batched))
        return sums.reshape(count, -1, *sums.shape[1:]), True

    return sweeps


def _sweeps(kernel: Kernel, points: Array, inverse: Array, weights: Array) -> Array:
    """From shapes ``(samples, n, d)``, ``(samples, bandwidths, d)`` and ``(samples, n, c)``."""
    (samples, n, columns), sweep = weights.shape, inverse.shape[1]
    size = even_size(n, _BLOCK if columns == 1 else _BLOCK_FOR_COLUMNS)
    blocks = -(-n // size)
    schedule = _schedule(samples, blocks, max(_PAIRS_AT_ONCE // size**2, 1))

    # Bandwidths that are all multiples of the first share a pass. Otherwise each has its own.
    shared, shapes = sweep > 1 and kernel.is_round, inverse / inverse[..., :1]
    alike = abs(shapes / shapes[:, :1] - 1) < _ROUNDINGS * jnp.finfo(shapes.dtype).eps
    in_a_pass = jnp.where(alike.all(), sweep, 1) if shared else 1

    def one_pass(start: Array, sums: Array) -> Array:
        scales = (shapes if shared else inverse)[:, start]
        # Scaling first saves a product for each pair, but could round one across a kernel's jump.
        table = jnp.concatenate(
            [points * scales[:, None] if kernel.continuous else points, weights], 2
        )
        # One array, as each gather in the loop costs more than the numbers that it moves.
        table = jnp.pad(table, ((0, 0), (0, blocks * size - n), (0, 0)))
        table = table.reshape(samples * blocks, size, -1).mT

        def add_tiles(sums: Array, pairs: Array) -> Array:
            tiles, sample = _Tiles.of(table, pairs, columns), lax.div(pairs[0], jnp.int32(blocks))
            offsets = tiles.offsets(None if kernel.continuous else scales[sample])
            if not shared:
                return tiles.add(sums, start, jnp.where(tiles.own, 0, kernel.at(offsets)))
            radius = jnp.sqrt(functools.reduce(jnp.add, [u * u for u in offsets]))
            radius, multiples = jnp.where(tiles.own, jnp.inf, radius), inverse[sample, :, 0].T
            zeros = [jnp.zeros((), radius.dtype)] * (len(offsets) - 1)

            def add_one(k: Array, sums: Array) -> Array:
                return tiles.add(sums, k, kernel.at([radius * multiples[k, :, None, None], *zeros]))

            return lax.fori_loop(start, start + in_a_pass, add_one, sums)

        return report_steps(add_tiles, sums, schedule, float(n) ** 2 / 2)

    sums = jnp.zeros((sweep, samples * blocks, columns, size), weights.dtype)
    sums = lax.fori_loop(0, sweep // in_a_pass, one_pass, sums)
    return sums.mT.reshape(sweep, samples, -1, columns).swapaxes(0, 1)[:, :, :n]


class _Tiles(NamedTuple):
    """Some pairs of blocks. A block has a row for each coordinate, then one for each weight."""

    pairs: Array  # (2, tiles)
    first: Array
    second: Array
    d: int

    @classmethod
    def of(cls, table: Array, pairs: Array, columns: int) -> "_Tiles":
        first, second = jnp.split(table.at[pairs.ravel()].get(mode="clip"), 2)
        return cls(pairs, first, second, table.shape[1] - columns)

    @property
    def own(self) -> Array:
        """Where a point meets itself."""
        rows = jnp.arange(self.first.shape[2])
        return jnp.where((self.pairs[0] == self.pairs[1])[:, None], rows, -1)[..., None] == rows

    def offsets(self, scales: Array | None) -> list[Array]:
        offsets = [self.first[:, k, :, None] - self.second[:, k, None] for k in range(self.d)]
        if scales is None:
            return offsets
        return [u * scales[:, k, None, None] for k, u in enumerate(offsets)]

    def add(self, sums: Array, bandwidth: Array, values: Array) -> Array:
        """Sum the `values` along their rows and, off the diagonal, along their columns."""
        weights = self.second[:, self.d :]
        if weights.shape[1] == 1:
            along = (values * weights).sum(2)[:, None]
        else:
            along = matmul(values, weights.mT).mT
        down = matmul(self.first[:, self.d :], values)
        down *= (self.pairs[0] != self.pairs[1])[:, None, None]
        return sums.at[bandwidth, self.pairs.ravel()].add(jnp.vstack([along, down]), mode="drop")


def _schedule(samples: int, blocks: int, most: int) -> Array:
    """The two blocks of each tile, ``(steps, 2, tiles)``. Spare tiles lie past the last sample.

    Each block meets itself, then the next one round a circle, and so on for half a turn.
    """
    tiles = blocks * (blocks + 1) // 2
    steps = -(-samples * tiles // most)
    numbers = jnp.arange(steps * -(-samples * tiles // steps), dtype=jnp.uint32).reshape(steps, -1)
    sample, tile = jnp.divmod(numbers, tiles)
    apart, block = jnp.divmod(tile, blocks)
    pairs = jnp.stack([block, (block + apart) % blocks], axis=1) + sample[:, None] * blocks
    return pairs.astype(jnp.int32)
