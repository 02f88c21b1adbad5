"""Kernel sums and the leave-one-out density, for users."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxkint.bandwidth.scale import to_kernel_frame, volume
from jaxkint.inputs.integrand import check_values
from jaxkint.inputs.numbers import as_numbers, working_dtype
from jaxkint.inputs.options import is_valid_scale, read_bandwidth
from jaxkint.inputs.rank import require_rows
from jaxkint.inputs.sample import Frame, Sample, read_points, read_sample
from jaxkint.kernels import Gaussian, Kernel, check_kernel
from jaxkint.loops import vectorised_jit
from jaxkint.numerics import is_traced, namespace
from jaxkint.sums.budget import budgeted
from jaxkint.sums.operator import kernel_operator, uses_grid


def kernel_sum(
    x: Any,
    bandwidth: Any,
    *,
    at: Any = None,
    weights: Any = None,
    kernel: Kernel = Gaussian(),
    backend: str = "auto",
    mesh: Mesh | None = None,
) -> Array:
    """``sum_j weights[j] * K_h(at[i] - x[j])`` for each i, in bounded memory.

    Parameters
    ----------
    x, bandwidth, kernel, mesh
        As for `integrate`.
    at
        The m points to evaluate at, in the form of `x`. By default, `x` itself.
    weights
        Shape ``(n,)``, or ``(n, c)`` for several sums at once. By default, ones.
    backend
        ``"exact"`` evaluates every pair. ``"grid"``, for d ≤ 3, takes time near linear in n and
        errs by about 1e-4 of the largest sum with a Gaussian kernel. ``"auto"`` takes the grid
        for such kernels past 50,000² pairs, or a million squared on an accelerator.

    Returns
    -------
    Shape ``(m,)``, or ``(m, c)``.

    Examples
    --------
    >>> import jaxkint as jk
    >>> jk.kernel_sum([0.0, 0.5, 3.0], 1.0, kernel=jk.Rectangular()).tolist()
    [1.0, 1.0, 0.5]
    """
    sample = read_sample(x)
    if at is not None:
        at = read_points(at, "at", sample.form)[0]
    if weights is not None:
        weights = check_values(as_numbers(weights, "weights"), len(sample.points), "weights")
    return _checked_sum(sample, bandwidth, at, weights, kernel, backend, mesh, leave_out=False)


def loo_density(
    x: Any, bandwidth: Any, *, kernel: Kernel = Gaussian(), mesh: Mesh | None = None
) -> Array:
    """Equation (5) at each point: ``sum_{j != i} K_h(x[i] - x[j]) / (n - 1)``.

    Parameters
    ----------
    x, bandwidth, kernel, mesh
        As for `integrate`.

    Returns
    -------
    Shape ``(n,)``.

    Examples
    --------
    >>> import jaxkint as jk
    >>> jk.loo_density([0.0, 0.5, 3.0], 1.0, kernel=jk.Rectangular()).tolist()
    [0.25, 0.25, 0.0]
    """
    sample = read_sample(x)
    n, d = sample.points.shape
    require_rows(n, d, 2)
    weights = np.full(n, 1 / (n - 1), sample.dtype)
    return _checked_sum(sample, bandwidth, None, weights, kernel, "auto", mesh, leave_out=True)


def _checked_sum(
    sample: Sample,
    bandwidth: Any,
    at: Any,
    weights: Any,
    kernel: Kernel,
    backend: str,
    mesh: Mesh | None,
    *,
    leave_out: bool,
) -> Array:
    check_kernel(kernel, sample.points.shape[1])
    scale = read_bandwidth(bandwidth, sample.form)
    n, m = len(sample.points), len(sample.points if at is None else at)
    dtype = working_dtype(*(a for a in (sample.points, at, weights) if a is not None))
    weights = np.ones(n, dtype) if weights is None else weights.astype(dtype, copy=False)
    frame = sample.frame()
    frame = Frame(frame.origin, frame.unit, dtype)
    at = None if at is None else frame.place(at)
    traced = is_traced((sample, at, weights, scale, kernel))
    per_volume = (1 / namespace(frame.unit).prod(frame.unit, keepdims=True)).astype(dtype)
    pairs = 0.0 if uses_grid(backend, kernel, m, n, len(scale)) else n * m / (1 + (at is None))
    with budgeted(
        pairs, "Use fewer points, or backend='grid' up to d = 3.", traced=traced, mesh=mesh
    ):
        points, scale = frame.place(sample.points), frame.measure(scale)
        return _sum(kernel, points, scale, at, weights, per_volume, leave_out, backend, mesh)


@vectorised_jit
def _sum(
    kernel: Kernel,
    points: Array,
    scale: Array,
    at: Array | None,
    weights: Array,
    per_volume: Array,
    leave_out: bool,
    backend: str,
    mesh: Mesh | None,
) -> Array:
    z, widths = to_kernel_frame(scale, points)
    rows = None if at is None else to_kernel_frame(scale, at)[0]
    total = kernel_operator(
        kernel, z, widths, at=rows, leave_out=leave_out, backend=backend, mesh=mesh
    )
    sums = total(weights.reshape(len(z), -1)) * (per_volume / volume(scale))
    valid = is_valid_scale(scale) & jnp.isfinite(points).all()
    valid &= jnp.isfinite(points if at is None else at).all(1, keepdims=True)
    return (sums * jnp.where(valid, 1.0, jnp.nan)).reshape(-1, *weights.shape[1:])
