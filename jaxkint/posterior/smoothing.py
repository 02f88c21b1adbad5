"""Stage one: balanced kernel weights times the density. It needs no gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.kernels import Gaussian
from jaxkint.numerics import pad_rows, padded_size
from jaxkint.posterior.chains import mean_error, normalised
from jaxkint.posterior.modes import Mode
from jaxkint.sums.cells import find_cells
from jaxkint.sums.operator import kernel_operator
from jaxkint.weights.nodes import CAPACITY, MAX_UNPOOLED
from jaxkint.weights.passes import balance

# In more dimensions almost every draw is in a sparse region, and the stage changes nothing.
MAX_DIMENSION = 4
_MAX_DRAWS_UNPOOLED = 8192
_MIN_DRAWS = 100
# Multiples of Silverman's bandwidth, tried in turn until the weights agree with the draws.
_WIDTHS = (0.9, 0.55)
# Where a draw expects this many neighbours, its weight is half smoothed and half 1/n.
_SPARSE_COUNT = 3.0
# Smoothed averages must stay within this many standard errors of the plain ones.
_AGREEMENT = 3.5


def smoothed_weights(mode: Mode) -> np.ndarray | None:
    """Shape ``(n, blocks + 2)``: weights, replicates, and the weights after half of the passes.

    ``None`` where the stage does not apply, or its kernel does not resolve the target.
    """
    d = mode.z.shape[1]
    nodes, node_of_row, repeats = np.unique(mode.first, return_inverse=True, return_counts=True)
    too_many = d not in CAPACITY and len(nodes) > _MAX_DRAWS_UNPOOLED
    if d > MAX_DIMENSION or too_many or len(mode.distinct) < _MIN_DRAWS:
        return None
    kept = np.c_[mode.kept, mode.membership]
    density = np.exp(mode.log_density - mode.log_density.max())[:, None]
    ranks = np.argsort(np.argsort(np.c_[mode.z, density], axis=0), axis=0) / len(density) - 0.5
    probes = np.c_[ranks, ranks[:, :d] ** 2]
    plain = normalised(mode.membership)
    probes -= plain @ probes
    allowed = _AGREEMENT * mean_error(probes * (plain * len(plain))[:, None])

    size = padded_size(len(nodes))
    present = pad_rows(mode.kept[nodes] > 0, size)
    for width in _WIDTHS:
        bandwidth = width * (4 / ((d + 2) * len(mode.distinct))) ** (1 / (d + 4))
        volumes = _volumes(pad_rows(mode.z[nodes] / bandwidth, size).astype(np.float32), present)
        masses = (np.asarray(volumes, float)[: len(nodes)] / repeats[:, None])[
            node_of_row
        ] * density
        neighbours = (2 * np.pi) ** (d / 2) * len(mode.distinct) * density / masses[:, 0].sum()
        dense = neighbours**2 / (neighbours**2 + _SPARSE_COUNT**2)
        # The dense part keeps the share of the draws that it has, and is spread by volume.
        weights = normalised(dense * masses) * np.sum(dense * kept, axis=0) + (1 - dense) * kept
        weights = normalised(weights)
        if np.all(np.abs(weights[:, 0] @ probes) <= allowed):
            return weights
    return None


@jax.jit
def _volumes(z: Array, present: Array) -> Array:
    """The volume that each point stands for, with `z` in bandwidths. Float32 is ample for it."""
    n, d = z.shape
    kept = counts = present.astype(z.dtype)
    nodes, spreads, index, widening = z, None, jnp.arange(n), jnp.ones((), z.dtype)
    if n > MAX_UNPOOLED.get(d, n):
        cells = find_cells(z, jnp.ones_like(z[:, 0]), present[:, 0], CAPACITY[d])
        nodes, index, widening = cells.mean(z), cells.index, cells.widening
        spreads = cells.mean(jnp.mean((z - nodes[index]) ** 2, axis=1))
        counts = jax.ops.segment_sum(kept, index, len(nodes))
    widths = jnp.full_like(nodes, widening)
    smooth = kernel_operator(Gaussian(), nodes, widths, spreads=spreads, reused=True)
    found = balance(
        Gaussian(), smooth, nodes, widths, counts, widths.prod(1), jnp.zeros_like(nodes)
    )
    each = jnp.c_[found.weights, found.early] / jnp.maximum(jnp.c_[counts, counts[:, 0]], 1)
    return each[index] * jnp.c_[kept, kept[:, 0]]
