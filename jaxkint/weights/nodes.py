"""What the balancing passes run on: the distinct points, or cells of them in a large sample."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.bandwidth.local import LocalBandwidth
from jaxkint.inputs.design import BLOCKS, Distinct, block_by_group, kept_rows
from jaxkint.numerics import matmul, safe_divide
from jaxkint.sums.cells import find_cells

# By dimension: the cells that a large sample is pooled into, and the size from which it is.
CAPACITY = {1: 2048, 2: 4096, 3: 8192}
MAX_UNPOOLED = {1: 4096, 2: 4096, 3: 8192}
_RIDGE = 1e-4
# A lattice counts as full when its nodes hold this many points on average.
_FULL_LATTICE = 8


class Nodes(eqx.Module):
    """The m nodes that stand for n distinct points."""

    points: Array  # (m, d)
    factor: Array  # (m,), the local bandwidth
    counts: Array  # (m, 1 + blocks), the points at each node: all, then in each replicate
    spreads: Array | None  # (m,), the variance of those points along an axis of the kernel
    index: Array  # (n,), the node of each point
    share: Array  # (n,), each point's part of its node's weight
    hidden: Array  # (n, blocks), relative changes of weight that the replicates cannot see


def _on_full_lattice(distinct: Distinct, local: LocalBandwidth, blocks: int) -> tuple[Array, Array]:
    """For rounded data: the points that no replicate leaves out, and the changes made instead.

    Another sample would fill the same lattice. What a lattice misses of an integrand, noise
    included, shows in the integrand's highest frequencies.
    """
    points, counts = distinct.points, distinct.counts
    full = local.rounded & (counts.sum() > _FULL_LATTICE * distinct.size)
    block = jnp.arange(blocks, dtype=points.dtype)
    frequency = jnp.pi * (1 - (block + 0.5) / (2 * blocks))
    position = safe_divide(points - points[0], local.step)[:, np.arange(blocks) % points.shape[1]]
    ripples = jnp.cos(position * frequency + block) * math.sqrt(2 / max(blocks, 1))
    # They stand for noise alone, so they must cancel in the jackknife's estimate of bias.
    ripples -= ripples.sum(1, keepdims=True) / max(blocks, 1)
    return full & (counts > 1), jnp.where(full, ripples, 0)


def plain_nodes(distinct: Distinct, local: LocalBandwidth, groups: Array, blocks: int) -> Nodes:
    """One node for each distinct point."""
    rows, live = jnp.arange(len(distinct.points)), (distinct.counts > 0).astype(local.factor.dtype)
    fixed, ripples = _on_full_lattice(distinct, local, blocks)
    block = block_by_group(groups, jnp.where(fixed, BLOCKS, distinct.blocks(rows)))
    counts = kept_rows(block, blocks) * live[:, None]
    return Nodes(distinct.points, local.factor, counts, None, rows, live, ripples)


def pooled_nodes(
    distinct: Distinct, local: LocalBandwidth, z: Array, groups: Array, blocks: int
) -> Nodes:
    """One node for each cell. `z` holds the points in units of the narrowest bandwidth."""
    n, d = z.shape
    live = distinct.counts > 0
    cells = find_cells(z, local.factor, live, CAPACITY[d])
    offsets = z - cells.mean(z)[cells.index]
    covariance = cells.mean(offsets[:, :, None] * offsets[:, None, :])
    spreads = cells.spreads(z)

    # A cell whose count and mean say everything about its points is left out whole.
    crowded = cells.sizes > d + 1
    block = distinct.blocks(jnp.where(crowded[cells.index], jnp.arange(n), cells.index))
    fixed, ripples = _on_full_lattice(distinct, local, blocks)
    block = block_by_group(groups, jnp.where(fixed, BLOCKS, block))
    moments = jnp.concatenate([jnp.ones_like(z[:, :1]), offsets], axis=1) * live[:, None]
    by_block = (
        jnp.zeros((CAPACITY[d], blocks, d + 1), z.dtype)
        .at[cells.index, block]
        .add(moments, mode="drop")
    )
    counts = cells.sizes[:, None] - jnp.pad(by_block[..., 0], ((0, 0), (1, 0)))

    # The passes see how many points a cell holds and where their mean is. The rest of leaving a
    # block out is the residual of the block's indicator on those two.
    ridge = (_RIDGE * spreads + (spreads == 0))[:, None, None] * jnp.eye(d, dtype=z.dtype)
    slopes = matmul(by_block[..., 1:], jnp.linalg.inv(covariance + ridge))
    fitted = by_block[..., 0][cells.index] + sum(
        slopes[..., k][cells.index] * offsets[:, k, None] for k in range(d)
    )
    residual = fitted * cells.share[:, None] - (block[:, None] == jnp.arange(blocks))
    unbias = crowded * jnp.sqrt(cells.sizes / jnp.maximum(cells.sizes - d - 1, 1))
    hidden = residual * unbias[cells.index, None] + ripples

    points = cells.mean(distinct.points)
    return Nodes(
        points,
        cells.mean(local.factor) * cells.widening,
        counts,
        spreads,
        cells.index,
        cells.share,
        hidden,
    )
