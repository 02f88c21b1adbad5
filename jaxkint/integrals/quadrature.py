"""Integrals from a sample: check the input, build the rule once, apply it to any integrand."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxkint.inputs.design import BLOCKS, Design
from jaxkint.inputs.integrand import read_values
from jaxkint.inputs.options import inside_bounds, is_valid_scale, read_bandwidth, read_bounds
from jaxkint.inputs.rank import is_flat, require_rows
from jaxkint.inputs.sample import Frame, Sample, read_sample
from jaxkint.kernels import Gaussian, Kernel, check_kernel
from jaxkint.numerics import Numbers, is_traced, namespace, one_at_a_time, pad_rows, padded_size
from jaxkint.results.estimate import Estimate
from jaxkint.results.rule import Rule, apply_to_leaves
from jaxkint.results.status import Flag, Status, spoil_invalid
from jaxkint.sums.budget import metered
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.base import Method

# No sample that fits in memory fills more dimensions, and compile time grows with them.
MAX_DIMENSION = 128
# Keeps every index within 32 bits, and the replicate weights within a few gigabytes.
MAX_POINTS = 30_000_000
# In spreads. A point further out, such as a file's fill value, would overflow float32 when squared.
_FURTHEST = 1e12


class Quadrature(eqx.Module):
    """Weights for one sample, ready to integrate any number of functions.

    Attributes
    ----------
    bandwidth
        The one that was given, or else the one chosen: a width for each axis, in the data's
        units. Where each point has its own, this is the narrowest. ``None`` for the baselines.
    """

    sample: Sample
    inside: Numbers | None
    rule: Rule
    bandwidth: Array | None

    @property
    def weights(self) -> Array:
        """Shape ``(n,)``, in the order of the rows: the integral is ``weights @ values``."""
        weights = self.rule.weights[..., : self.sample.points.shape[-2]]
        return spoil_invalid(weights, self.rule.code[..., None])

    @property
    def doubtful(self) -> Array:
        """Shape ``(n,)``: the points that raise a flag if an integrand is large at them."""
        levels = [jnp.zeros_like(self.rule.weights), *self.rule.suspicion.values()]
        return jnp.stack(levels).sum(0)[..., : self.sample.points.shape[-2]] > 0

    def integrate(self, phi: Any) -> Estimate:
        """The integral of `phi`: a function of one point, or its n values. See `integrate`."""
        return self._estimate(read_values(phi, self.sample, "phi", self.inside))

    def _estimate(self, values: Any) -> Estimate:
        n, d = self.sample.points.shape
        padded = jax.tree.map(lambda leaf: pad_rows(leaf, len(self.rule.weights)), values)
        value, stderr, code = _apply(self.rule, padded)
        status = Status(code, ((Flag.SPARSE | Flag.TOO_FEW, f"n = {n}, d = {d}"),))
        status.warn()
        return Estimate(value, stderr, status, BLOCKS - 1)

    def __repr__(self) -> str:
        n, d = self.sample.points.shape[-2:]
        return f"Quadrature(n={n}, d={d}, bandwidth={self.bandwidth})"


def integrate(
    phi: Any,
    x: Any,
    *,
    bounds: Any = None,
    method: Method = Balanced(),
    kernel: Kernel = Gaussian(),
    bandwidth: Any = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """The integral of `phi` over space, from points `x` whose density need not be known.

    Parameters
    ----------
    phi
        A JAX function of one point, in the form that `x` holds it, which returns an array or a
        pytree. Or its n values.
    x
        The sample: ``(n,)``, ``(n, d)``, a DataFrame, or a dict of arrays with n rows each.
    bounds
        ``(lower, upper)``, to integrate over that box alone. Each side is a number, one number
        an axis, or a dict by name, and may be infinite. `phi` is ignored outside.
    method
        How to weight the points.
    kernel
        The K of ``K_h(x) = K(x / h) / h^d``.
    bandwidth
        The h, in the data's units: a number, one number an axis, or a ``(d, d)`` matrix H for
        ``K(inv(H) @ x) / |det H|``. By default it is chosen from the sample.
    mesh
        A ``jax.sharding.Mesh`` whose devices share out the rows of large exact sums.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, jaxkint as jk
    >>> x = jax.random.uniform(jax.random.key(0), (500,), maxval=jnp.pi)
    >>> round(float(jk.integrate(jnp.sin, x, bounds=(0, jnp.pi)).value), 4)
    2.0
    """
    setup = read_setup(x, bounds, method, kernel, bandwidth, mesh)
    # Faults in the integrand are reported before any long sum starts.
    values = read_values(phi, setup.sample, "phi", setup.inside)
    return setup.build()._estimate(values)


def quadrature(
    x: Any,
    *,
    bounds: Any = None,
    method: Method = Balanced(),
    kernel: Kernel = Gaussian(),
    bandwidth: Any = None,
    mesh: Mesh | None = None,
) -> Quadrature:
    """The weights behind `integrate`, so that many integrands cost one set of kernel sums.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> rule = jk.quadrature(jax.random.uniform(jax.random.key(0), (500,)), bounds=(0, 1))
    >>> [round(float(rule.integrate(lambda t: t**k).value), 4) for k in range(3)]
    [1.0, 0.5, 0.3333]
    """
    return read_setup(x, bounds, method, kernel, bandwidth, mesh).build()


class Setup(eqx.Module):
    """Checked input, ready for the kernel sums."""

    sample: Sample
    frame: Frame
    inside: Numbers | None
    design: Design
    method: Method
    kernel: Kernel
    scale: Numbers | None
    code: Numbers

    def weights(self) -> Array:
        """The weights alone, for use under ``jit``: no replicate is computed."""
        scale = None if self.scale is None else self.frame.measure(self.scale)
        weights = eqx.filter_jit(self.method.rule)(self.design, self.kernel, scale, 0)[0].weights
        return weights[: len(self.sample.points)] * self.frame.unit.prod().astype(weights.dtype)

    def build(self) -> Quadrature:
        """Run the method."""
        n, d = self.sample.points.shape
        scale = None if self.scale is None else self.frame.measure(self.scale)
        pairs = self.method.exact_pairs(n, d, self.kernel, scale)
        remedy = "Use fewer points or columns: the defaults are near linear in n up to d = 3."
        with metered(pairs, remedy, traced=is_traced(self), mesh=self.design.mesh):
            unit = self.frame.unit.astype(self.frame.dtype)
            rule, bandwidth = _build(self.design, self.method, self.kernel, scale, unit, self.code)
        if not is_traced(rule.code) and int(rule.code) & Flag.TOO_FEW:
            rows = self.sample.points if self.inside is None else self.sample.points[self.inside]
            raise ValueError(
                f"x has only {len(np.unique(rows, axis=0))} distinct points in {d} dimensions, "
                f"but at least {Balanced().min_points(d)} are needed."
            )
        return Quadrature(self.sample, self.inside, rule, bandwidth)


def read_setup(
    x: Any, bounds: Any, method: Method, kernel: Kernel, bandwidth: Any, mesh: Mesh | None = None
) -> Setup:
    """Refuse bad input whose values are known, and turn the rest into flags."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be an instance such as jk.LeaveOneOut(); got {method!r}.")
    check_kernel(kernel)
    sample = read_sample(x)
    points, (n, d) = sample.points, sample.points.shape
    require_rows(n, d, max(method.min_points(d), d + 1))
    if d > MAX_DIMENSION or n > MAX_POINTS:
        raise ValueError(
            f"x has n = {n} points in d = {d} dimensions; the limits are {MAX_POINTS:,} points "
            f"and {MAX_DIMENSION} dimensions. Use fewer rows or columns."
        )
    frame = sample.frame()
    lower, upper = read_bounds(bounds, sample.form)
    method.check(lower, upper)
    scale = None if bandwidth is None else read_bandwidth(bandwidth, sample.form)

    xp = namespace(points, lower, upper)
    inside = inside_bounds(points, lower, upper)
    if not is_traced(inside) and not inside.any():
        raise ValueError(
            f"No point of x lies within the bounds {lower} to {upper}: the points run from "
            f"{points.min(0)} to {points.max(0)}. Bounds are (lower, upper)."
        )
    faults = {
        Flag.NOT_FINITE: ~xp.isfinite(points).all(),
        Flag.DEGENERATE: is_flat(sample, frame),
        Flag.BAD_BOUNDS: ~((lower < upper).all() & inside.any()),
        Flag.BAD_BANDWIDTH: np.False_ if scale is None else ~is_valid_scale(scale),
    }
    code = sum(fault.astype(np.int32) * np.int32(flag) for flag, fault in faults.items())

    size = padded_size(n)
    bounded = is_traced((lower, upper)) or bool(np.isfinite([lower, upper]).any())
    design = Design(
        pad_rows(frame.place(points).clip(-_FURTHEST, _FURTHEST), size),
        np.arange(size) < n,
        pad_rows(inside, size),
        frame.place(lower),
        frame.place(upper),
        bounded,
        mesh,
    )
    bound = method.bind(sample, frame)
    return Setup(sample, frame, inside if bounded else None, design, bound, kernel, scale, code)


@eqx.filter_jit
@one_at_a_time
def _build(
    design: Design, method: Method, kernel: Kernel, scale: Array | None, unit: Array, code: Array
) -> tuple[Rule, Array | None]:
    """The method's rule and bandwidth, back in the user's units."""
    rule, bandwidth = method.rule(design, kernel, scale, BLOCKS)
    size = jnp.prod(unit)
    changes = (rule.weights * size, rule.replicates * size, rule.probes * size)
    if bandwidth is not None:
        bandwidth *= unit if bandwidth.ndim == 1 else unit[:, None]
        bandwidth = bandwidth.reshape(()) if bandwidth.size == 1 else bandwidth
    return Rule(*changes, rule.suspicion, jnp.where(code != 0, code, rule.code)), bandwidth


@eqx.filter_jit
def _apply(rule: Rule, values: Any) -> tuple[Any, Any, Array]:
    return apply_to_leaves(rule.apply, values)
