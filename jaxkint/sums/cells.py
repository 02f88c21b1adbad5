"""The grid path for local bandwidths: a ladder of grids, whose occupied cells stand for the points.

Each point falls in a cube about as wide as its own bandwidth, so clusters, heavy tails and
outliers each get cubes of their own size. A cell keeps its points' mean and spread, which fix a
Gaussian kernel's average over them to third order. A cell of one point is exact.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkint.numerics import safe_divide, scramble

# The sides of the cubes, in bandwidths: the finest that is of use, and a size that always fits.
_FINEST, _COARSEST = 0.25, 64.0
_BISECTIONS = 6
# Occupied cells are counted in a hash table, which collisions make a few percent low.
_TABLE_SIZE = 1 << 18
_FILL = 0.95
# A kernel narrower than this share of a cell's side would see the gaps between the cells.
_WIDTH_PER_SIDE = 0.7


class Cells(eqx.Module):
    """An assignment of n rows to at most m cells."""

    index: Array  # (n,), the cell of each row
    sizes: Array  # (m,), the rows in each cell
    share: Array  # (n,), 1 / the size of the row's cell, or 0 for a row that is not live
    widening: Array  # the factor on the bandwidths that makes the kernels span the cells

    def mean(self, values: Array) -> Array:
        """The mean of `values` ``(n, ...)`` in each cell. An empty cell copies the first row."""
        rows = jnp.arange(len(values), dtype=self.index.dtype) * (self.share > 0)
        # Averaging differences from one member loses nothing to a far origin.
        member = values[jnp.zeros_like(self.sizes, rows.dtype).at[self.index].max(rows)]
        differences = ((values - member[self.index]).T * self.share).T
        return member + jax.ops.segment_sum(differences, self.index, len(self.sizes))

    def spreads(self, z: Array) -> Array:
        """The variance of each cell's points `z`, along an average axis."""
        return jnp.maximum(self.mean(jnp.mean((z - self.mean(z)[self.index]) ** 2, axis=1)), 0)


def find_cells(z: Array, widths: Array, live: Array, capacity: int) -> Cells:
    """The finest ladder for which the `live` rows occupy at most `capacity` cells."""
    z, widths = lax.stop_gradient((z - z[live.sum() // 2], widths))
    level = jnp.floor(jnp.log2(widths))
    unit_steps = z / jnp.exp2(level)[:, None]

    def label(side: Array, salt: int) -> Array:
        key = scramble(level.astype(jnp.int32) * 2 + salt)
        for column in jnp.floor(unit_steps / side).astype(jnp.int32).T:
            key = scramble(key + column.astype(jnp.uint32))
        return key

    def halve(side: Array, ratio: Array) -> tuple[Array, None]:
        slots = (label(side / ratio, 0) % _TABLE_SIZE).astype(jnp.int32)
        occupied = jnp.zeros(_TABLE_SIZE, bool).at[slots].set(True).sum()
        return jnp.where(occupied <= _FILL * capacity, side / ratio, side), None

    ratios = jnp.exp(
        math.log(_COARSEST / _FINEST) / 2 ** jnp.arange(1, _BISECTIONS + 1, dtype=z.dtype)
    )
    side = lax.scan(halve, jnp.array(_COARSEST, z.dtype), ratios)[0]

    # Two 32-bit labels, since one would merge two cells in about one call in a hundred.
    rows = jnp.arange(len(z), dtype=jnp.int32)
    first, second, order = lax.sort(
        (label(side, 0), label(side, 1), rows), num_keys=2, is_stable=False
    )
    changes = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    rank = jnp.cumsum(jnp.concatenate([jnp.zeros(1, bool), changes]), dtype=jnp.int32)
    index = jnp.zeros_like(rows).at[order].set(jnp.minimum(rank, capacity - 1))
    sizes = jax.ops.segment_sum(live.astype(z.dtype), index, capacity)
    return Cells(
        index, sizes, safe_divide(live, sizes[index]), jnp.maximum(1, _WIDTH_PER_SIDE * side)
    )
