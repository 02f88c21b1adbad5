"""The one interface to kernel sums: build the operator, then apply it to weights."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxkint.kernels import Gaussian, Kernel, ProductKernel
from jaxkint.numerics import matmul
from jaxkint.sums import grid
from jaxkint.sums.budget import in_steps, pairs_per_second
from jaxkint.sums.exact import Rows, exact_sum, kernel_matrix
from jaxkint.sums.sharded import across_devices
from jaxkint.sums.symmetric import self_sum

BACKENDS = ("auto", "exact", "grid")
# A matrix that is applied repeatedly is stored up to this many entries (256 MB in float32).
MAX_STORED_PAIRS = 8192**2
# Exactness is worth this long: 50,000² pairs on a CPU, and a million squared on an accelerator.
_MAX_SECONDS_BEFORE_GRID = 1.25

type Operator = Callable[[Array], Array]


def uses_grid(backend: str, kernel: Kernel, m: int, n: int, d: int) -> bool:
    """Whether a sum over n sources at m rows, with one bandwidth for all, goes on the grid."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}; got {backend!r}.")
    if backend == "grid" and (d > grid.MAX_GRID_DIMENSION or not isinstance(kernel, ProductKernel)):
        raise ValueError(
            f"backend='grid' needs a product kernel and at most {grid.MAX_GRID_DIMENSION} "
            f"dimensions; got {type(kernel).__name__} in {d}. Use backend='exact'."
        )
    # A lattice resolves a kernel with a kink or a jump too coarsely to be chosen unasked.
    suits = kernel.smooth and d <= grid.MAX_GRID_DIMENSION
    slow = m * n > _MAX_SECONDS_BEFORE_GRID * pairs_per_second()
    return backend == "grid" or (backend == "auto" and suits and slow)


def kernel_operator(
    kernel: Kernel,
    sources: Array,
    widths: Array,
    *,
    at: Array | None = None,
    leave_out: bool = False,
    spreads: Array | None = None,
    reused: bool = False,
    backend: str = "auto",
    mesh: Mesh | None = None,
) -> Operator:
    """The map from weights ``(n, c)`` to ``sum_j w_j K((at_i - x_j) / width_i)``, ``(m, c)``.

    The sums are not divided by the kernel's volume.

    Parameters
    ----------
    sources
        Shape ``(n, d)``.
    widths
        Shape ``(d,)``, or ``(m, d)`` for one that each row multiplies by a factor.
    at
        Shape ``(m, d)``. By default, the sources.
    leave_out
        Skip the term j = i, such that a tiny remainder keeps its precision.
    spreads
        Shape ``(n,)``, for sources that are cells: the variance of their points along an axis.
    reused
        Whether the operator will be applied many times.
    mesh
        Devices that share out the rows of an exact sum.
    """
    points = sources if at is None else at
    (m, d), n = points.shape, len(sources)
    skipped = jnp.arange(m, dtype=jnp.int32) if leave_out else None
    rows = Rows(points, jnp.broadcast_to(1 / widths, points.shape), skipped)
    if spreads is not None:
        matrix = _between_cells(rows, sources, spreads)
    elif widths.ndim == 1 and uses_grid(backend, kernel, m, n, d):
        return lambda weights: grid.grid_sum(kernel, rows, sources, weights)
    elif reused and m * n <= MAX_STORED_PAIRS:
        matrix = kernel_matrix(kernel, rows, sources)
    elif mesh is not None:
        return lambda weights: across_devices(
            lambda block, *shared: exact_sum(kernel, block, *shared), mesh, rows, sources, weights
        )
    elif at is None and widths.ndim == 1:
        own = 0 if leave_out else kernel(jnp.zeros_like(widths))
        return lambda weights: self_sum(kernel, sources, 1 / widths, weights) + own * weights
    else:
        return lambda weights: in_steps(
            lambda block: exact_sum(kernel, block, sources, weights), rows, n
        )
    return lambda weights: matmul(matrix, weights)


def _between_cells(rows: Rows, centres: Array, spreads: Array) -> Array:
    """A round Gaussian kernel averaged over a Gaussian cloud is a wider, lower Gaussian."""
    d, inverse = centres.shape[1], rows.inverse_widths[:, :1]
    shrink = 1 / jnp.sqrt(1 + spreads * inverse**2)
    offsets = [(rows.points[:, k, None] - centres[:, k]) * inverse * shrink for k in range(d)]
    return Gaussian().at(offsets) * shrink**d
