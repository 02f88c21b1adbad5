"""The one interface to kernel sums: build the operator, then apply it to weights."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxkint.kernels import Kernel
from jaxkint.numerics import matmul
from jaxkint.sums.budget import in_steps
from jaxkint.sums.exact import Rows, exact_sum, kernel_matrix

# A matrix that is applied repeatedly is stored up to this many entries (256 MB in float32).
MAX_STORED_PAIRS = 8192**2

Operator = Callable[[Array], Array]


def kernel_operator(
    kernel: Kernel,
    sources: Array,
    widths: Array,
    *,
    at: Array | None = None,
    leave_out: bool = False,
    reused: bool = False,
) -> Operator:
    """The map from weights ``(n, c)`` to ``sum_j w_j K((at_i - x_j) / width_i)``, ``(m, c)``.

    The sums are not divided by the kernel's volume.

    Parameters
    ----------
    sources
        Shape ``(n, d)``.
    widths
        Broadcasts to ``(m, d)``: each row may have its own.
    at
        Shape ``(m, d)``. By default, the sources.
    leave_out
        Skip the term j = i. It is never added, so a tiny remainder keeps its precision.
    reused
        Whether the operator will be applied many times.
    """
    points = sources if at is None else at
    skipped = jnp.arange(len(points), dtype=jnp.int32) if leave_out else None
    rows = Rows(points, jnp.broadcast_to(1 / widths, points.shape), skipped)
    if reused and len(points) * len(sources) <= MAX_STORED_PAIRS:
        matrix = kernel_matrix(kernel, rows, sources)
        return lambda weights: matmul(matrix, weights)
    return lambda weights: in_steps(
        lambda block: exact_sum(kernel, block, sources, weights), rows, len(sources)
    )
