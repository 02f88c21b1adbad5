"""The paper's estimator and its two relatives: each point weighted by 1 / (n * density)."""

import abc
from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxkint.bandwidth.scale import to_kernel_frame, volume
from jaxkint.bandwidth.silverman import silverman_bandwidth
from jaxkint.inputs.design import Design, kept_rows, random_blocks
from jaxkint.inputs.sample import Frame, Sample
from jaxkint.kernels import Gaussian, Kernel, ProductKernel
from jaxkint.numerics import is_traced, safe_divide
from jaxkint.results.rule import Rule, jackknife_bias
from jaxkint.results.status import Flag
from jaxkint.sums.operator import kernel_operator, uses_grid
from jaxkint.weights.base import TOLERATED_SHARE, WIDER, Method

# A negative denominator is flagged unless its term is below this share of the total.
_NEGATIVE_SHARE = 1e-3
# A point is at the sample's edge when its neighbours' centre is this many widths off.
_EDGE_SHIFT = 0.5
# The sample is too sparse when most of the integral rests on points with no neighbour.
_SPARSE_SHARE = 0.5


def _over_tiny(numerator: Array, denominator: Array) -> Array:
    """`safe_divide`, whose derivative never squares the denominator, as that could underflow."""
    size = lax.stop_gradient(denominator)
    return safe_divide(safe_divide(numerator, size), safe_divide(denominator, size))


class _Squared(Kernel):
    kernel: Kernel
    continuous: ClassVar[bool] = False

    def at(self, offsets: Sequence[Array]) -> Array:
        return self.kernel.at(offsets) ** 2


class _SquaredSmooth(ProductKernel):
    """Kept as a product of smooth profiles, so that its sums can go on the grid too."""

    kernel: Kernel
    reach: ClassVar[float] = Gaussian.reach
    smooth: ClassVar[bool] = True

    @property
    def is_round(self) -> bool:
        return self.kernel.is_round

    def profile(self, u: Array) -> Array:
        return self.at([u])

    def at(self, offsets: Sequence[Array]) -> Array:
        return self.kernel.at(offsets) ** 2


class Neighbourhoods(eqx.Module):
    """Leave-one-out kernel sums over each column of `kept`, not divided by the volume."""

    kernel: Kernel
    z: Array
    widths: Array
    kept: Array
    mesh: Mesh | None = eqx.field(static=True)

    @property
    def sizes(self) -> Array:
        return self.kept.sum(0)

    @property
    def own(self) -> Array:
        return self.kernel(jnp.zeros_like(self.z[0]))

    def sums(self, kernel: Kernel | None = None, columns: Array | None = None) -> Array:
        total = kernel_operator(
            kernel or self.kernel, self.z, self.widths, leave_out=True, mesh=self.mesh
        )
        return total(self.kept if columns is None else columns)


class DensityMethod(Method):
    """The mean of φ(X_i) over an estimate of the density at X_i.

    Parameters
    ----------
    trim
        Drop the terms whose estimated density is at or below this. By default none is dropped.
    """

    trim: ArrayLike | None = None
    _sums_per_weight: ClassVar[int] = 1

    def __check_init__(self) -> None:
        trim = self.trim
        if (
            trim is not None
            and not is_traced(trim)
            and not (np.ndim(trim) == 0 and np.all(np.asarray(trim) >= 0))
        ):
            raise ValueError(f"trim must be one density, zero or more; got {trim!r}.")

    @abc.abstractmethod
    def _density(self, near: Neighbourhoods, sums: Array) -> tuple[Array, Array | float]:
        """The density times the kernel's volume, and a factor on each term."""

    def bind(self, sample: Sample, frame: Frame) -> Method:
        if self.trim is None:
            return self
        return type(self)(
            (self.trim * frame.unit.prod(keepdims=True)).astype(frame.dtype).reshape(())
        )

    def exact_pairs(self, n: int, d: int, kernel: Kernel, scale: Array | None) -> float:
        return (
            0.0
            if uses_grid("auto", kernel, n, n, d)
            else float(n) ** 2 * (0.5 + self._sums_per_weight)
        )

    def _weights(self, near: Neighbourhoods, sums: Array, size: Array) -> Array:
        """One column of weights for each column of `sums`, for a kernel of volume `size`."""
        density, factor = self._density(near, sums)
        weights = _over_tiny(factor * size / jnp.maximum(near.sizes, 1), density)
        weights = jnp.where(density == 0, jnp.inf, weights)
        if self.trim is not None:
            weights = jnp.where(density > self.trim * size, weights, 0)
        return jnp.where(near.kept > 0, weights, 0)

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, Array]:
        points, present = design.points, design.present
        d, dtype = points.shape[1], points.dtype
        scale = silverman_bandwidth(design, kernel) if scale is None else scale
        z, widths = to_kernel_frame(scale, points)
        # The weights have a sum of their own, so a program that wants only them drops the rest.
        whole = Neighbourhoods(kernel, z, widths, present[:, None].astype(dtype), design.mesh)
        sums = whole.sums()
        weights = jnp.where(design.inside[:, None], self._weights(whole, sums, volume(scale)), 0)
        if not blocks:
            return Rule.without_errors(weights[:, 0]), scale

        z, widths, size = lax.stop_gradient((z, widths, volume(scale)))
        kept = (kept_rows(random_blocks(design, present), blocks) & present[:, None]).astype(dtype)
        near = Neighbourhoods(kernel, z, widths, kept, design.mesh)
        columns = jnp.where(design.inside[:, None], self._weights(near, near.sums(), size), 0)

        # One wider sum gives the smoothing bias, and the neighbours' centre.
        wide = Neighbourhoods(kernel, z, WIDER * widths, kept[:, :1], design.mesh)
        moments = wide.sums(columns=wide.kept * jnp.concatenate([wide.kept, z], axis=1))
        wider = self._weights(wide, moments[:, :1], size * WIDER**d)
        offset = (safe_divide(moments[:, 1:], moments[:, :1]) - z) / wide.widths
        edge = jnp.sum(offset**2, axis=1) * kernel.relative_width(d) ** 2 > _EDGE_SHIFT**2

        finite = lax.stop_gradient(jnp.concatenate([columns, wider * design.inside[:, None]], 1))
        finite = jnp.where(jnp.isfinite(finite), finite, 0)
        replicates, smoothing = finite[:, 1:-1] - finite[:, :1], finite[:, -1] - finite[:, 0]
        # Against a side where the density jumps, the bias grows like h and not like h².
        gaps = jnp.minimum(points - design.lower, design.upper - points)
        at_side = jnp.any(gaps < 2 * jnp.abs(scale if scale.ndim == 1 else jnp.diag(scale)), axis=1)
        smoothing = jnp.where(at_side, smoothing / (WIDER - 1), smoothing)
        probes = jnp.stack([jackknife_bias(replicates), smoothing], axis=1)

        lonely = sums[:, 0] < near.own
        flag_levels = {
            Flag.DENOMINATOR: jnp.where(
                columns[:, 0] < 0, 1 / _NEGATIVE_SHARE, lonely / TOLERATED_SHARE
            ),
            Flag.SPARSE: lonely / _SPARSE_SHARE,
            Flag.EDGE: (edge & ~at_side) / TOLERATED_SHARE,
        }
        return Rule(weights[:, 0], replicates, probes, flag_levels, jnp.zeros((), jnp.int32)), scale


class LeaveOneOut(DensityMethod):
    """The paper's estimator, equations (4) and (5), exactly as defined.

    It is the mean of ``φ(X_i) / f_i``, where ``f_i = sum_{j != i} K_h(X_i - X_j) / (n - 1)``.
    Nothing is clipped: a zero ``f_i`` where φ is not zero gives an infinite, flagged value.

    Parameters
    ----------
    trim
        Drop the terms whose ``f_i`` is at or below this. By default none is dropped.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> result = jk.integrate(np.exp(-2 * x**2), x, method=jk.LeaveOneOut(), bandwidth=0.2)
    >>> round(float(result.value), 1)
    1.3
    """

    def _density(self, near: Neighbourhoods, sums: Array) -> tuple[Array, float]:
        return sums / jnp.maximum(near.sizes - 1, 1), 1.0


class PlugIn(DensityMethod):
    """`LeaveOneOut` with each point's own term kept: the ordinary kernel density estimate.

    Parameters
    ----------
    trim
        As for `LeaveOneOut`.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> result = jk.integrate(np.exp(-2 * x**2), x, method=jk.PlugIn(), bandwidth=0.2)
    >>> round(float(result.value), 1)
    1.3
    """

    def _density(self, near: Neighbourhoods, sums: Array) -> tuple[Array, float]:
        return (sums + near.own) / jnp.maximum(near.sizes, 1), 1.0


class Corrected(DensityMethod):
    """`LeaveOneOut` with each term times ``1 - v_i / f_i²``, for the bias of inverting ``f_i``.

    Here ``v_i = sum_{j != i} (K_h(X_i - X_j) - f_i)² / ((n - 1)(n - 2))``. The formula is
    attributed to Delyon and Portier (2016).

    Parameters
    ----------
    trim
        As for `LeaveOneOut`.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> result = jk.integrate(np.exp(-2 * x**2), x, method=jk.Corrected(), bandwidth=0.2)
    >>> round(float(result.value), 1)
    1.3
    """

    _sums_per_weight: ClassVar[int] = 2

    def min_points(self, d: int) -> int:
        return max(3, d + 1)

    def _density(self, near: Neighbourhoods, sums: Array) -> tuple[Array, Array]:
        others = jnp.maximum(near.sizes - 1, 1)
        squared = (_SquaredSmooth if near.kernel.smooth else _Squared)(near.kernel)
        concentration = _over_tiny(_over_tiny(near.sums(squared), sums), sums)
        return sums / others, 1 - (others * concentration - 1) / jnp.maximum(others - 1, 1)
