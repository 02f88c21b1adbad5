"""The sample as the methods see it: of order one, padded, with its repeats found."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxkint.numerics import Numbers, namespace, scramble

# With the full sample that makes 16 weight columns, a whole number of vector registers.
BLOCKS = 15


class Design(eqx.Module):
    """Points and bounds in the sample's own frame.

    Attributes
    ----------
    points
        Shape ``(N, d)``: the n points, then padding.
    present, inside
        Shape ``(N,)``: the rows that are not padding, and those of them within the bounds.
    lower, upper
        Shape ``(d,)``, possibly infinite.
    groups
        Shape ``(N,)``: each row's group, or -1 if there are none.
    region
        Nodes ``(m, d)`` and their volumes ``(m,)``, if the domain is less than the bounds.
    bounded
        False if the bounds are known to be all infinite.
    mesh
        The devices for exact sums, if several.
    """

    points: Array
    present: Array
    inside: Array
    lower: Array
    upper: Array
    groups: Array
    region: tuple[Array, Array] | None
    bounded: bool = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)


class Distinct(eqx.Module):
    """The distinct rows in sorted order, which neither row order nor units can change.

    Attributes
    ----------
    points
        Shape ``(N, d)``: the distinct rows, then copies of the first.
    counts
        Shape ``(N,)``: how often each occurs, and zero for the copies.
    index
        Shape ``(N,)``: the position here of each original row.
    """

    points: Array
    counts: Array
    index: Array

    @property
    def size(self) -> Array:
        """The number of distinct rows."""
        return jnp.sum(self.counts > 0, dtype=jnp.int32)

    def blocks(self, labels: Array) -> Array:
        """A block for each integer label, as if drawn at random.

        The draw depends on the sample, or an unlucky one would recur in every sample of a size.
        """
        live = self.counts[:, None] > 0
        salt = jnp.sum(live & (self.points > jnp.mean(self.points, 0, where=live)))
        return (scramble(scramble(salt) + labels.astype(jnp.uint32)) % BLOCKS).astype(jnp.int32)

    def thinned(self, most: int) -> tuple[Array, Array]:
        """The points and counts of at most `most` rows, evenly spaced in the order."""
        if most >= len(self.points):
            return self.points, self.counts
        slot, size = jnp.arange(most), self.size
        # Split so that the product cannot overflow 32 bits.
        spaced = (2 * slot + 1) * (size // most) // 2 + slot * (size % most) // most
        rows = jnp.where(size > most, spaced, slot)
        return self.points[rows], self.counts[rows]


def find_distinct(points: Array, used: Array) -> Distinct:
    """Merge the repeats among the `used` rows."""
    keys = lax.stop_gradient(points)
    if keys.shape[1] > 1:
        keys = keys[:, jnp.argsort(_skewness(keys, used))]
    keys = jnp.where(used[:, None], keys, jnp.inf)
    rows = jnp.arange(len(points), dtype=jnp.int32)
    *columns, order = lax.sort((*keys.T, rows), num_keys=keys.shape[1], is_stable=False)
    changes = jnp.any(jnp.stack([column[1:] != column[:-1] for column in columns]), axis=0)
    rank = jnp.cumsum(jnp.concatenate([jnp.zeros(1, bool), changes]), dtype=jnp.int32)
    counts = jax.ops.segment_sum(used[order].astype(points.dtype), rank, len(points))
    first = jnp.zeros_like(rows).at[rank].max(order)
    merged = points[jnp.where(counts > 0, first, order[0])]
    return Distinct(merged, counts, jnp.zeros_like(rows).at[order].set(rank))


def _skewness(points: Array, used: Array) -> Array:
    """A statistic to order the columns by, so that their given order does not matter."""
    centred = jnp.where(used[:, None], points - jnp.mean(points, 0, where=used[:, None]), 0)
    centred /= jnp.max(jnp.abs(centred), axis=0)
    return jnp.sum(centred**3, axis=0) / jnp.sum(centred**2, axis=0) ** 1.5


def block_by_group(groups: Numbers, otherwise: Numbers) -> Numbers:
    """The block of each row: a group is left out whole."""
    return namespace(groups, otherwise).where(groups >= 0, groups % BLOCKS, otherwise)


def random_blocks(design: Design, used: Array) -> Array:
    """The block of each row, as if drawn at random. Repeats of a point share theirs."""
    distinct = find_distinct(design.points, used)
    return block_by_group(design.groups, distinct.blocks(distinct.index))


def kept_rows(block: Numbers, blocks: int) -> Numbers:
    """Shape ``(N, 1 + blocks)``: every row, then the rows outside each block."""
    return block[:, None] != np.arange(-1, blocks)
