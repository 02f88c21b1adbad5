"""How much of each point's kernel lies within the domain, and where that part is centred."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.bandwidth.scale import as_matrix, axis_widths, to_kernel_frame, volume
from jaxkint.batching import in_batches
from jaxkint.kernels import NODES_PER_SIDE, Gaussian, Kernel, ProductKernel
from jaxkint.numerics import gauss_legendre, matmul, safe_divide
from jaxkint.sums.operator import kernel_operator

# A kernel that does not factor along the axes is integrated on a grid of about this many nodes.
_GRID_NODES = 16384
_MAX_GRID_DIMENSION = 4
# A kernel that covers fewer of a region's nodes than this is too narrow for them to measure.
_MIN_REGION_NODES = 16


def is_plain_gaussian(kernel: Kernel) -> bool:
    """Whether the kernel is a product in every rotated frame."""
    return isinstance(kernel, Gaussian) and kernel.order == 2


def box_moments(
    kernel: Kernel, scale: Array, factor: Array, below: Array, above: Array, *, separable: bool
) -> tuple[Array, Array]:
    """The mass ``(n,)`` of each row's kernel in the box, and that part's mean offset ``(n, d)``.

    Row i has the bandwidth ``factor[i] * scale``, and the box runs from ``below[i]`` to
    ``above[i]`` as seen from it. `separable` promises that a matrix scale does not couple two
    bounded axes. The offset is in the kernel's own coordinates.
    """
    extent = jnp.abs(as_matrix(scale)).sum(1) * kernel.reach
    # Clipping before dividing keeps infinite sides out of the gradient.
    below, above = (
        jnp.clip(side, -extent * factor[:, None], extent * factor[:, None]) / factor[:, None]
        for side in (below, above)
    )
    if isinstance(kernel, ProductKernel) and (separable or scale.ndim == 1):
        widths = axis_widths(scale)
        mass, mean = _on_each_axis(kernel, below / widths, above / widths)
        return mass.prod(1), matmul(mean, as_matrix(scale) / widths[:, None])
    return _on_a_grid(kernel, as_matrix(scale), below, above, extent)


def region_moments(
    kernel: Kernel,
    scale: Array,
    z: Array,
    widths: Array,
    region: tuple[Array, Array],
    otherwise: tuple[Array, Array],
) -> tuple[Array, Array]:
    """As `box_moments`, from a region's nodes and volumes, for kernels at `z` of `widths`."""
    nodes, unit_widths = to_kernel_frame(scale, region[0])
    terms = region[1][:, None] * jnp.concatenate([jnp.ones_like(nodes[:, :1]), nodes], axis=1)
    sums = kernel_operator(kernel, nodes, widths, at=z, backend="exact")(terms)
    size = volume(scale) * jnp.prod(widths / unit_widths, axis=-1)
    measured = sums[:, 0] > _MIN_REGION_NODES * region[1].max() * kernel(0 * z[0])
    centre = (safe_divide(sums[:, 1:], sums[:, :1]) - z) / widths
    return (
        jnp.where(measured, sums[:, 0] / size, otherwise[0]),
        jnp.where(measured[:, None], centre, otherwise[1]),
    )


def _on_each_axis(kernel: ProductKernel, below: Array, above: Array) -> tuple[Array, Array]:
    """One half-line at a time, since many kernels have a kink at the origin."""
    ends = jnp.clip(jnp.stack([-below, above]), 0, kernel.reach)
    nodes, weights = gauss_legendre(jnp.zeros_like(ends), ends, NODES_PER_SIDE)
    density = weights * kernel.profile(nodes)
    mass, moment = density.sum((0, -1)), (density * nodes).sum(-1)
    return mass, (moment[1] - moment[0]) / mass


def _on_a_grid(
    kernel: Kernel, scale: Array, below: Array, above: Array, extent: Array
) -> tuple[Array, Array]:
    d = len(scale)
    if d > _MAX_GRID_DIMENSION:
        raise ValueError(
            f"With bounds in {d} dimensions, Balanced needs a product kernel and one bandwidth "
            f"an axis; other shapes work up to {_MAX_GRID_DIMENSION} dimensions."
        )
    count = min(round(_GRID_NODES ** (1 / d) / 2), 2 * NODES_PER_SIDE)
    grid = np.array(list(itertools.product(range(2 * count), repeat=d)))
    inverse = jnp.linalg.inv(scale)

    def moments(sides: tuple[Array, Array]) -> tuple[Array, Array]:
        ends = jnp.stack(sides, axis=1)
        nodes, weights = (
            a.reshape(d, -1)[np.arange(d), grid] for a in gauss_legendre(0 * ends, ends, count)
        )
        offsets = matmul(nodes, inverse.T)
        density = jnp.abs(weights.prod(1)) * kernel(offsets)
        return density.sum(), matmul(density, offsets) / density.sum()

    mass, mean = in_batches(moments, 8 * grid.size, (below, above))
    # Dividing by the same rule on the whole kernel makes interior rows exact.
    return mass / moments((-extent, extent))[0], mean
