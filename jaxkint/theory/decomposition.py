"""The error of equation (4), split into the four terms of the proof of Theorem 1."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.bandwidth.scale import to_kernel_frame, volume
from jaxkint.inputs.integrand import map_over_points, read_values
from jaxkint.inputs.options import read_bandwidth, read_bounds
from jaxkint.inputs.sample import Sample
from jaxkint.integrals.laws import support_of
from jaxkint.integrals.setup import read_setup
from jaxkint.integrals.targets import Box
from jaxkint.kernels import Gaussian, Kernel
from jaxkint.numerics import is_traced, namespace, safe_divide
from jaxkint.results.rule import weighted_sum
from jaxkint.results.status import Flag, Status, flag_if, spoil_invalid
from jaxkint.sums.budget import budgeted
from jaxkint.sums.operator import kernel_operator
from jaxkint.theory.convolutions import INTERVALS, Convolutions, convolutions
from jaxkint.weights.baselines import check_density, log_density_at
from jaxkint.weights.paper import LeaveOneOut

TERMS = ("M", "W", "B", "R")
# The quadrature's error is its gap to a rule with this share of the nodes.
_COARSE = 2 / 3
_ROUNDINGS = 4
# That error is flagged beyond this share of the largest term.
_MAX_QUADRATURE_SHARE = 0.01


class Decomposition(eqx.Module):
    """``M + W + B + R == error``, each shaped like φ's value. Below, g is φ / f.

    Attributes
    ----------
    M
        The centred mean ``2 mean(g) - T - S - 2 B``.
    W
        *Minus* the degenerate part of U, ``-(U - T - S + E[U])``. The paper prints a plus, with
        which the terms do not add up.
    B
        The smoothing bias ``integral - E[U]``, equation (7).
    R
        The remainder, equation (8).
    U, T, S
        The U-statistic and its two projections.
    error, estimate, integral
        Equation (4) minus the true integral, and those two.
    quadrature_error
        The most that any of these moved from a coarser quadrature, plus rounding.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, numpyro.distributions as dist, jaxkint as jk
    >>> x = dist.Normal().sample(jax.random.key(0), (500,))
    >>> terms = jk.decompose(jnp.cos, x, dist.Normal(), 0.3, support=(-1, 1))
    >>> round(float(terms.integral), 3)  # 2 sin(1)
    1.683
    """

    M: Array
    W: Array
    B: Array
    R: Array
    U: Array
    T: Array
    S: Array
    error: Array
    estimate: Array
    integral: Array
    quadrature_error: Array
    status: Status

    @property
    def ok(self) -> Array:
        """True where no flag is raised."""
        return self.status.code == 0

    def __repr__(self) -> str:
        if is_traced(self):
            return "Decomposition(traced)"
        names = (*TERMS, "error", "quadrature_error")
        shown = (
            np.array2string(
                np.asarray(getattr(self, name)), formatter={"all": "{:.3g}".format}, threshold=8
            )
            for name in names
        )
        fields = ", ".join(f"{name}={text}" for name, text in zip(names, shown, strict=True))
        return f"Decomposition({fields}, {self.status})"


def decompose(
    phi: Any,
    x: Any,
    density: Any,
    bandwidth: Any,
    *,
    support: Any,
    kernel: Kernel = Gaussian(),
    refine: float = 1.0,
) -> Decomposition:
    """The terms of the error of equation (4), each from its own definition.

    Parameters
    ----------
    phi
        A JAX function of one point. For a class Φ, one that returns an array, or a list of them.
    x
        A sample from `density`, in up to 4 dimensions.
    density
        A numpyro distribution, or anything with its ``log_prob``.
    bandwidth, kernel
        As for `integrate`.
    support
        ``(lower, upper)``: φ is taken as zero outside. Sides may be infinite, and ``None`` is
        all of space. The quadrature is exact for jumps at these sides and at the density's own.
    refine
        Multiplies the quadrature's nodes along each axis, for a φ that is rough inside.

    Returns
    -------
    A `Decomposition`.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, numpyro.distributions as dist, jaxkint as jk
    >>> x = dist.Normal().sample(jax.random.key(0), (500,))
    >>> terms = jk.decompose(jnp.cos, x, dist.Normal(), 0.3, support=(-1, 1))
    >>> bool(abs(terms.M + terms.W + terms.B + terms.R - terms.error) < 1e-5)
    True
    """
    check_density(density)
    phi = as_one_function(phi)
    if bandwidth is None or not refine > 0:
        raise ValueError("decompose needs a bandwidth, and a positive refine.")
    setup = read_setup(x, support, LeaveOneOut(), kernel, bandwidth)
    sample, dtype = setup.domain.sample, setup.domain.sample.dtype
    n, d = sample.points.shape
    if d not in INTERVALS:
        raise ValueError(f"decompose works in up to {max(INTERVALS)} dimensions; x has {d}.")
    values = read_values(phi, sample, "phi", setup.domain.used)
    log_density = log_density_at(density, sample, of_sample=True)

    def density_at(points: Array) -> Array:
        return _from_logs(log_density_at(density, Sample(points, sample.form)))

    def phi_and_ratio(points: Array) -> tuple[Array, Array]:
        return _with_ratio(
            map_over_points(phi, Sample(points, sample.form), "phi"), density_at(points)
        )

    points = jnp.asarray(sample.points, dtype)
    scale = jnp.asarray(read_bandwidth(bandwidth, sample.form), dtype)
    box, density_box = (
        Box(*(namespace(side).broadcast_to(side, d).astype(dtype) for side in sides))
        for sides in (read_bounds(support, sample.form, "support"), support_of(density))
    )
    fine, coarse = (
        convolutions(
            phi_and_ratio, density_at, points, kernel, scale, box, density_box, refine, share
        )
        for share in (1, _COARSE)
    )
    with budgeted(n**2 / 2, "Use fewer points.", traced=is_traced((points, scale, values))):
        fields = _terms(points, values, log_density, kernel, scale, fine, coarse, setup.domain.code)
    status = Status(fields.pop("code"))
    status.warn()
    return Decomposition(**fields, status=status)


@jax.jit
def _from_logs(logs: Array) -> Array:
    return jnp.exp(jnp.nan_to_num(logs, nan=-jnp.inf))


@jax.jit
def _with_ratio(values: Array, density: Array) -> tuple[Array, Array]:
    columns = values.reshape(len(density), -1)
    return columns, safe_divide(columns, density[:, None])


def as_one_function(phi: Any) -> Callable:
    """A class given as several functions becomes one that stacks their values."""
    members = list(phi.values()) if isinstance(phi, Mapping) else phi
    if isinstance(members, list | tuple) and members and all(map(callable, members)):
        return lambda point: jnp.stack([member(point) for member in members])
    if not callable(phi):
        raise TypeError("phi must be a function here, as it is also needed between the points.")
    return phi


@eqx.filter_jit
def _terms(
    points: Array,
    values: Array,
    log_density: Array,
    kernel: Kernel,
    scale: Array,
    fine: Convolutions,
    coarse: Convolutions,
    code: Array,
) -> dict[str, Array]:
    n, f = len(points), jnp.exp(log_density)
    phi = values.reshape(n, -1)
    total = kernel_operator(
        kernel, *to_kernel_frame(scale, points), leave_out=True, backend="exact"
    )
    estimated = total(jnp.ones_like(phi[:, :1], points.dtype))[:, 0] / ((n - 1) * volume(scale))
    weights = jnp.where(estimated == 0, jnp.inf, safe_divide(1 / n, estimated))
    ratio = safe_divide(phi, f[:, None])

    def from_quadrature(known: Convolutions) -> dict[str, Array]:
        U = jnp.mean(ratio * safe_divide(estimated, f)[:, None], axis=0)
        T = jnp.mean(ratio * safe_divide(known.smoothed_density, f)[:, None], axis=0)
        S = jnp.mean(known.smoothed_ratio, axis=0)
        B = known.integral - known.expected
        M = 2 * jnp.mean(ratio, axis=0) - T - S - 2 * B
        W = -(U - T - S + known.expected)
        return {"M": M, "W": W, "B": B, "U": U, "T": T, "S": S, "integral": known.integral}

    fields, rough = from_quadrature(fine), from_quadrature(coarse)
    gap = jnp.max(jnp.stack([jnp.abs(fields[name] - rough[name]) for name in fields]), axis=0)
    fields["R"] = weighted_sum(weights, phi * safe_divide(f - estimated, f)[:, None] ** 2)[0]
    fields["estimate"], blowup = weighted_sum(weights, phi)
    fields["error"] = fields["estimate"] - fine.integral
    fields["quadrature_error"] = gap + _ROUNDINGS * jnp.finfo(gap.dtype).eps * jnp.abs(ratio).mean(
        0
    )

    largest = jnp.max(jnp.abs(jnp.stack([fields[name] for name in TERMS])), axis=0)
    fields = {name: spoil_invalid(field, code) for name, field in fields.items()}
    too_rough = ~(gap <= _MAX_QUADRATURE_SHARE * largest) & (code == 0)
    fields["code"] = (
        code | flag_if(blowup != 0, Flag.DENOMINATOR) | flag_if(too_rough, Flag.QUADRATURE)
    )
    return jax.tree.map(lambda field: field.reshape(values.shape[1:]), fields)
