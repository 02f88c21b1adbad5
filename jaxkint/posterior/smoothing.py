"""The paper's part: each draw's volume, from balanced kernel weights, times its density.

It needs no gradient and no new density value. It works in the map's coordinates, where the draws
are nearly a round normal cloud and one bandwidth suits them all.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.bandwidth.silverman import silverman_factor
from jaxkint.kernels import Gaussian
from jaxkint.loops import compiled
from jaxkint.numerics import Numbers, namespace, pad_rows, padded_size
from jaxkint.results.replicates import REPLICATES, SEGMENTS
from jaxkint.sums.cells import find_cells
from jaxkint.sums.operator import kernel_operator
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.calibration import Weighting
from jaxkint.weights.nodes import CAPACITY, MAX_UNPOOLED
from jaxkint.weights.passes import balance

# In more dimensions almost every draw is in a sparse region, and smoothing changes nothing.
_MAX_DIMENSION = 4
_MIN_DRAWS, _MAX_DRAWS_UNPOOLED = 100, 8192
# Where a draw expects this many neighbours, its weight is half smoothed and half 1/n.
_SPARSE_COUNT = 3.0


def can_smooth(d: int, n: int) -> bool:
    """Whether smoothing can help, in near-linear time."""
    return d <= _MAX_DIMENSION and n >= _MIN_DRAWS and (d in CAPACITY or n <= _MAX_DRAWS_UNPOOLED)


def smooth(z: Numbers, log_density: Numbers, equal: Numbers, count: Numbers) -> Weighting:
    """Weights for the points `z`, which are worth `count` independent ones, from their density."""
    xp, (d, n) = namespace(z), z.shape
    run = np.arange(n) * REPLICATES // n
    kept = (equal > 0) & (run != np.arange(-1, REPLICATES)[:, None])
    bandwidth = silverman_factor(count, d)
    scaled = xp.clip(xp.nan_to_num(z / bandwidth), -1e4, 1e4).astype(np.float32)
    volumes = _volumes(*(pad_rows(a.T, padded_size(n)) for a in (scaled, kept)))[:n].T
    density = xp.exp(log_density - log_density.max())
    masses, kept = volumes * density, _normalised(xp.concatenate([kept, kept[:1]]))
    neighbours = (2 * np.pi) ** (d / 2) * count * density / masses[0].sum()
    dense = neighbours**2 / (neighbours**2 + _SPARSE_COUNT**2)
    # The dense part keeps the share of the draws that it has, and is spread by volume.
    weights = _normalised(dense * masses) * (kept @ dense)[:, None] + (1 - dense) * kept
    moves = (weights[:1] - weights[1:-1]) * (1 - 1 / REPLICATES)
    blocks = xp.pad(moves[:, None], ((0, 0), (0, SEGMENTS // REPLICATES - 1), (0, 0)))
    maps = [weights[:1], blocks.reshape(SEGMENTS, n), weights[-1:] - weights[:1]]
    return Weighting(xp.concatenate(maps)[None].astype(equal.dtype))


def _normalised(weights: Numbers) -> Numbers:
    return weights / weights.sum(1, keepdims=True)


@compiled
def _volumes(z: Array, present: Array) -> Array:
    """The volume that each point stands for, with `z` in bandwidths.

    The columns are those of `present`, then the first again after half of the passes.
    """
    n, d = z.shape
    kept = counts = present.astype(z.dtype)
    nodes, spreads, index, widening = z, None, jnp.arange(n), jnp.ones((), z.dtype)
    if n > MAX_UNPOOLED.get(d, n):
        cells = find_cells(z, jnp.ones_like(z[:, 0]), present[:, 0], CAPACITY[d])
        nodes, index, widening = cells.mean(z), cells.index, cells.widening
        spreads = cells.spreads(z)
        counts = jax.ops.segment_sum(kept, index, len(nodes))
    widths = jnp.full_like(nodes, widening)
    smooth = kernel_operator(Gaussian(), nodes, widths, spreads=spreads, reused=True)
    mass, centre = widths.prod(1), jnp.zeros_like(nodes)
    found = balance(Gaussian(), smooth, nodes, widths, counts, mass, centre, Balanced().passes)
    each = jnp.c_[found.weights, found.early] / jnp.maximum(jnp.c_[counts, counts[:, 0]], 1)
    return each[index] * jnp.c_[kept, kept[:, 0]]
