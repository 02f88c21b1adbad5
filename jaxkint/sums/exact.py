"""Every pair evaluated, in bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkint.kernels import Kernel
from jaxkint.numerics import matmul, pad_rows, padded_size, safe_divide
from jaxkint.sums import hopper

# A CPU tile spans every source, as XLA runs an inner loop over sources on one core.
_CPU_TILE_PAIRS = 1 << 22
_CPU_TILE_ROWS = (16, 256)
# Rows x sources. A larger tile stalls XLA's GPU autotuner.
_ACCELERATOR_TILE = (4096, 4096)
# Coordinates of sources unrolled in one step of a sweep: more only lengthens compilation.
_UNROLLED_COORDINATES = 48
_MAX_UNROLLED_SOURCES = 16
# A sweep is vectorised across rows, so it needs this many to keep the cores busy.
_MIN_SWEEP_ROWS = 256
# A long float32 total swallows small terms, so a long sweep adds up runs of sources first.
_SOURCES_PER_RUN, _MAX_RUNS_UNSETTLED = 4096, 8


class Rows(NamedTuple):
    """Where a sum is evaluated."""

    points: Array  # (m, d)
    inverse_widths: Array  # (m, d), whose rows differ by a factor alone
    skipped: Array | None = None  # (m,), the index of the source that each row leaves out


def kernel_matrix(kernel: Kernel, rows: Rows, sources: Array, first: Array | int = 0) -> Array:
    """K((row - source) / width) for every pair. `first` is the index of ``sources[0]``."""
    offsets = [
        (rows.points[:, k, None] - sources[None, :, k]) * rows.inverse_widths[:, k, None]
        for k in range(sources.shape[1])
    ]
    values = kernel.at(offsets)
    if rows.skipped is None:
        return values
    index = jnp.arange(len(sources), dtype=rows.skipped.dtype)
    return jnp.where((rows.skipped - first)[:, None] == index, 0, values)


def _chunks(array: Array, size: int) -> Array:
    count = -(-len(array) // size)
    return pad_rows(array, count * size).reshape(count, size, *array.shape[1:])


def even_size(n: int, most: int) -> int:
    """The multiple of 16, at most `most`, that splits n with the least padding."""
    return -(-n // (16 * -(-n // most))) * 16


def _tiled(kernel: Kernel, rows: Rows, sources: Array, weights: Array, tile: tuple) -> Array:
    """Matrix products tile by tile. The backward pass recomputes each tile."""
    m, n = len(rows.points), len(sources)
    height, width = even_size(m, tile[0]), even_size(n, tile[1])
    columns = (_chunks(sources, width).mT, _chunks(weights, width), jnp.arange(0, n, width))

    def row_block(block: Rows) -> Array:
        @jax.checkpoint
        def product(chunk: tuple[Array, Array, Array]) -> Array:
            return matmul(kernel_matrix(kernel, block, chunk[0].T, chunk[2]), chunk[1])

        return lax.map(product, columns).sum(0)

    sums = lax.map(row_block, jax.tree.map(lambda a: _chunks(a, height), rows))
    return sums.reshape(-1, weights.shape[1])[:m]


def _swept(kernel: Kernel, rows: Rows, sources: Array, weights: Array) -> Array:
    """One weight column on a CPU: every row adds up a few sources at a time, with no matrix."""
    (m, d), n = rows.points.shape, len(sources)
    unrolled = max(1, min(_MAX_UNROLLED_SOURCES, _UNROLLED_COORDINATES // d))
    rows = jax.tree.map(lambda a: pad_rows(a, padded_size(m)), rows)
    points, inverse_widths = list(rows.points.T), list(rows.inverse_widths.T)

    def add_sources(sums: tuple[Array, Array], chunk: tuple) -> tuple[tuple[Array, Array], None]:
        some_sources, some_weights, first = chunk
        terms = []
        for j in range(unrolled):
            value = kernel.at(
                [(points[k] - some_sources[j, k]) * inverse_widths[k] for k in range(d)]
            )
            if rows.skipped is not None:
                value = jnp.where(rows.skipped - first == j, 0, value)
            terms.append(value * some_weights[j])
        settled, recent = sums
        if n > _SOURCES_PER_RUN * _MAX_RUNS_UNSETTLED:
            full = first // unrolled % (_SOURCES_PER_RUN // unrolled) == 0
            settled, recent = settled + jnp.where(full, recent, 0), jnp.where(full, 0, recent)
        return (settled, recent + functools.reduce(jnp.add, terms)), None

    firsts = jnp.arange(0, n, unrolled, dtype=jnp.int32)
    chunks = (_chunks(sources, unrolled), _chunks(weights[:, 0], unrolled), firsts)
    settled, recent = lax.scan(add_sources, (jnp.zeros_like(points[0]),) * 2, chunks)[0]
    return (settled + recent)[:m, None]


def _tiled_for_device(kernel: Kernel, rows: Rows, sources: Array, weights: Array) -> Array:
    tiled = functools.partial(_tiled, kernel, rows, sources, weights)
    height = int(np.clip(_CPU_TILE_PAIRS // len(sources) // 16 * 16, *_CPU_TILE_ROWS))
    return lax.platform_dependent(
        cpu=lambda: tiled((height, len(sources))), default=lambda: tiled(_ACCELERATOR_TILE)
    )


@eqx.filter_custom_jvp
def exact_sum(kernel: Kernel, rows: Rows, sources: Array, weights: Array) -> Array:
    """``kernel_matrix(kernel, rows, sources) @ weights``, without the matrix."""
    paths: dict[str, Callable] = {}
    if weights.shape[1] == 1 and len(rows.points) >= _MIN_SWEEP_ROWS:
        paths["cpu"] = functools.partial(_swept, kernel)
    if hopper.suits(kernel, sources, weights):
        paths["cuda"] = lambda rows, *rest: hopper.gaussian_sum(*rows, *rest)
    tiled = functools.partial(_tiled_for_device, kernel)
    return lax.platform_dependent(rows, sources, weights, default=tiled, **paths)


class _Slope(Kernel):
    """The derivative of a kernel along one axis, times that coordinate if `stretched`."""

    kernel: Kernel
    axis: int = eqx.field(static=True)
    stretched: bool = eqx.field(static=True, default=False)

    def at(self, offsets: Sequence[Array]) -> Array:
        def along(u: Array) -> Array:
            return self.kernel.at([*offsets[: self.axis], u, *offsets[self.axis + 1 :]])

        u = offsets[self.axis]
        return jax.jvp(along, (u,), (u if self.stretched else jnp.ones_like(u),))[1]


@exact_sum.def_jvp
def _derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Each derivative is again a kernel sum. A tangent that is known to be zero is ``None``.

    Sums over tangents are tiled, since reverse mode has to transpose them.
    """
    kernel, rows, sources, weights = primals
    d_kernel, d_rows, d_sources, d_weights = tangents
    total = exact_sum(*primals)
    change = jnp.zeros_like(total)
    if d_weights is not None:
        change += _tiled_for_device(kernel, rows, sources, d_weights)
    if jax.tree.leaves(d_kernel):
        change += eqx.filter_jvp(
            lambda k: _tiled_for_device(k, *primals[1:]), (kernel,), (d_kernel,)
        )[1]
    for k in range(sources.shape[1]):
        slope, inverse = _Slope(kernel, k), rows.inverse_widths[:, k, None]
        if d_rows.points is not None:
            change += exact_sum(slope, *primals[1:]) * inverse * d_rows.points[:, k, None]
        if d_sources is not None:
            moved = weights * d_sources[:, k, None]
            change -= _tiled_for_device(slope, rows, sources, moved) * inverse
        if d_rows.inverse_widths is not None:
            stretch = safe_divide(
                exact_sum(_Slope(kernel, k, stretched=True), *primals[1:]), inverse
            )
            change += stretch * d_rows.inverse_widths[:, k, None]
    return total, change
