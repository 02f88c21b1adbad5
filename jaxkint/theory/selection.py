"""Choosing the bandwidth of the paper's methods."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkint.bandwidth.scale import to_kernel_frame, volume
from jaxkint.bandwidth.silverman import silverman_bandwidth, silverman_factor
from jaxkint.batching import in_batches
from jaxkint.inputs.design import BLOCKS, Design, find_distinct, random_blocks
from jaxkint.inputs.integrand import read_values
from jaxkint.inputs.numbers import as_numbers
from jaxkint.integrals.setup import read_setup
from jaxkint.kernels import Epanechnikov, Gaussian, Kernel, Radial
from jaxkint.numerics import is_traced, pad_rows, safe_divide
from jaxkint.results.rule import weighted_sum
from jaxkint.results.status import Flag, Status, flag_if, spoil_invalid
from jaxkint.sums.budget import budgeted
from jaxkint.sums.operator import kernel_operator
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.base import Method
from jaxkint.weights.custom import CustomMethod
from jaxkint.weights.kernel_mass import box_moments
from jaxkint.weights.paper import DensityMethod, LeaveOneOut

_FORMULAS = ("silverman", "scott", "theorem")
_CRITERIA = ("likelihood", "simulation")
_SHAPES = ("scalar", "axes", "matrix")
# Multiples of Silverman's bandwidth. Kernels of high order do best far above it.
_GRID = np.geomspace(0.04, 6, 32)
# Copies of φ are smoothed at these multiples of Silverman's bandwidth, each with several draws.
_COPY_WIDTHS = (0.6, 0.9)
_COPIES_PER_WIDTH = 8
# Densities count as no less than this, in standard units, so that one outlier cannot decide.
_LEAST_DENSITY = 1e-12
_STEPS, _LEARNING_RATE = 60, 0.06
# A gradient search that ends this many e-folds from its start was still running away.
_MAX_TRAVEL = 1.7


class BandwidthChoice(eqx.Module):
    """A bandwidth, and the search that found it.

    Attributes
    ----------
    bandwidth
        In the data's units, to pass to `integrate`.
    candidates, criterion
        The bandwidths on the grid, and the criterion at each: lower is better. ``None`` for a
        formula.
    descent
        The criterion at each step of the gradient search, if there was one.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> choice = jk.select_bandwidth(x, candidates=[0.01, 0.3, 3])
    >>> round(float(choice.bandwidth), 1), choice.criterion.shape
    (0.3, (3,))
    """

    bandwidth: Array
    candidates: Array | None
    criterion: Array | None
    descent: Array | None
    status: Status

    @property
    def ok(self) -> Array:
        """False if the optimum lies at the edge of the search."""
        return self.status.code == 0

    def __repr__(self) -> str:
        return f"BandwidthChoice({self.bandwidth}, {self.status})"


def select_bandwidth(
    x: Any,
    rule: str | None = None,
    *,
    phi: Any = None,
    bounds: Any = None,
    method: Method = LeaveOneOut(),
    kernel: Kernel = Gaussian(),
    beta: float | None = None,
    candidates: Any = None,
    shape: str = "scalar",
) -> BandwidthChoice:
    """A bandwidth for `LeaveOneOut`, `PlugIn`, `Corrected` or a `CustomMethod`.

    Parameters
    ----------
    x
        The sample, as for `integrate`.
    rule
        ``"silverman"`` and ``"scott"`` are the rules of thumb, rescaled for the kernel.
        ``"theorem"`` is the spread times ``n ** (-1 / (beta + d))``, which balances the two terms
        of Theorem 1; the theorem gives no constant. ``"likelihood"`` maximises the leave-one-out
        likelihood. ``"simulation"`` best integrates several smoothed copies of `phi` whose
        integrals are known. The default is the last if `phi` is given, and else the likelihood.
    phi, bounds, method, kernel
        As they will be passed to `integrate`.
    beta
        The smoothness, for ``"theorem"``. By default, the order of the kernel.
    candidates
        The bandwidths to try, each one number. By default, multiples of the columns' spreads.
    shape
        ``"scalar"`` searches the grid alone. ``"axes"`` and ``"matrix"`` then descend by
        gradient, to one width an axis or to a full scale.

    Returns
    -------
    A `BandwidthChoice`.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> round(float(jk.select_bandwidth(x, "silverman").bandwidth), 1)
    0.3
    """
    rule = rule or ("likelihood" if phi is None else "simulation")
    if rule not in _FORMULAS + _CRITERIA or shape not in _SHAPES:
        raise ValueError(
            f"rule must be in {_FORMULAS + _CRITERIA} and shape in {_SHAPES}; "
            f"got {rule!r} and {shape!r}."
        )
    if not isinstance(method, DensityMethod | CustomMethod):
        raise TypeError(
            "method must be LeaveOneOut, PlugIn, Corrected or your own: Balanced finds its own."
        )
    setup = read_setup(x, bounds, method, kernel, None)
    (n, d), design = setup.domain.sample.points.shape, setup.design
    unit = jnp.asarray(setup.domain.frame.unit, setup.domain.frame.dtype)
    silverman = _silverman(design, kernel)

    def in_units(scale: Array, lead: int = 0) -> Array:
        scale = scale * (unit[:, None] if scale.ndim - lead == 2 else unit)
        return scale.reshape(scale.shape[:lead]) if d == 1 else scale

    if rule in _FORMULAS:
        bandwidth = in_units(
            silverman * (_formula(rule, n, d, kernel, beta) / silverman_factor(n, d))
        )
        return BandwidthChoice(
            spoil_invalid(bandwidth, setup.domain.code), None, None, None, Status(setup.domain.code)
        )

    if shape != "scalar" and not kernel.continuous:
        raise ValueError(
            f"{type(kernel).__name__} has jumps that a gradient cannot see: use shape='scalar'."
        )
    grid = jnp.asarray(_GRID, unit.dtype)[:, None] * silverman
    if candidates is not None:
        given = as_numbers(candidates, "candidates")
        if (
            given.ndim != 1
            or not given.size
            or not (is_traced(given) or np.all((given > 0) & (given < np.inf)))
        ):
            raise ValueError(f"candidates must be a list of positive numbers; got {candidates!r}.")
        grid = jnp.sort(jnp.asarray(given, unit.dtype))[:, None] / unit
    values = None
    if rule == "simulation":
        if phi is None:
            raise ValueError(
                "rule='simulation' needs phi, the integrand to choose the bandwidth for."
            )
        leaves = jax.tree.leaves(read_values(phi, setup.domain.sample, "phi", setup.domain.used))
        values = pad_rows(
            jnp.concatenate([jnp.reshape(a, (n, -1)) for a in leaves], axis=1), len(design.points)
        )

    sums = len(grid) + (shape != "scalar") * _STEPS * (d + 1)
    pairs = sums * method.exact_pairs(n, d, kernel, None) / 2 + (values is not None) * 2.0 * n * n
    with budgeted(pairs, "Select on a subsample.", traced=is_traced((design, values))):
        best, curve, descent, at_edge = _search(design, setup.method, kernel, values, grid, shape)
    status = Status(setup.domain.code | flag_if(at_edge, Flag.SEARCH_EDGE))
    status.warn()
    return BandwidthChoice(
        spoil_invalid(in_units(best), status.code), in_units(grid, 1), curve, descent, status
    )


_silverman = eqx.filter_jit(silverman_bandwidth)


def _formula(rule: str, n: int, d: int, kernel: Kernel, beta: float | None) -> Any:
    if rule != "theorem":
        return silverman_factor(n, d) if rule == "silverman" else n ** (-1 / (d + 4))
    smoothness = (
        getattr(kernel, "order", 4 if isinstance(kernel, Radial) else 2) if beta is None else beta
    )
    if not smoothness > d:
        raise ValueError(
            f"Theorem 1 leaves no bandwidth that beats Monte Carlo unless beta > d; here beta = "
            f"{smoothness} and d = {d}. Use a kernel of higher order, or another rule."
        )
    return n ** (-1 / (smoothness + d))


def _likelihood(design: Design, kernel: Kernel) -> Callable[[Array], Array]:
    """Minus the mean log density. Repeats are left out together, or h would shrink to zero."""
    distinct = find_distinct(design.points, design.present)
    counts, n = distinct.counts, distinct.counts.sum()

    def criterion(scale: Array) -> Array:
        total = kernel_operator(kernel, *to_kernel_frame(scale, distinct.points), leave_out=True)
        density = total(counts[:, None])[:, 0] / ((n - counts) * volume(scale))
        return -jnp.sum(counts * jnp.log(jnp.maximum(density, _LEAST_DENSITY))) / n

    return criterion


def _simulation(
    design: Design, method: Method, kernel: Kernel, values: Array
) -> Callable[[Array], Array]:
    """The log mean squared error over smoothed copies of φ: mixtures of kernels."""
    points, n = design.points, len(design.points)
    masses = Balanced().rule(design, Gaussian(), None, 0)[0].weights[:, None] * values
    masses = safe_divide(masses, jnp.abs(masses).sum(0))
    # Reweighting blocks at random makes copies whose errors do not cross zero together.
    draws = 1 + 0.5 * np.random.default_rng(0).normal(size=(BLOCKS, _COPIES_PER_WIDTH))
    factors = jnp.asarray(draws, points.dtype)[random_blocks(design, design.present)]
    masses = (masses[:, :, None] * factors[:, None]).reshape(n, -1)
    smoother = Epanechnikov()
    base = silverman_bandwidth(design, smoother)

    def smoothed(width: float) -> tuple[Array, Array]:
        sides = (design.lower - points, design.upper - points)
        inside = box_moments(
            smoother, width * base, jnp.ones_like(points[:, 0]), *sides, separable=True
        )[0]
        # Each kernel is scaled to keep its mass within the bounds.
        heights = safe_divide(masses, inside[:, None] * volume(width * base))
        return kernel_operator(smoother, points, width * base)(heights), masses.sum(0)

    copies, integrals = (
        jnp.concatenate(a, -1) for a in zip(*map(smoothed, _COPY_WIDTHS), strict=True)
    )

    def criterion(scale: Array) -> Array:
        weights = method.rule(design, kernel, scale, 0)[0].weights
        return jnp.log(jnp.mean((weighted_sum(weights, copies)[0] - integrals) ** 2))

    return criterion


@eqx.filter_jit
def _search(
    design: Design, method: Method, kernel: Kernel, values: Array | None, grid: Array, shape: str
) -> tuple[Array, Array, Array | None, Array]:
    criterion = (
        _likelihood(design, kernel)
        if values is None
        else _simulation(design, method, kernel, values)
    )
    curve = in_batches(criterion, method.entries(*design.points.shape), grid)
    best = jnp.argmin(jnp.nan_to_num(curve, nan=jnp.inf))
    if shape == "scalar":
        return grid[best], curve, None, (best == 0) | (best == len(grid) - 1)
    import optax

    def scale_at(change: Array) -> Array:
        if shape == "axes":
            return grid[best] * jnp.exp(change)
        return grid[best][:, None] * (jnp.diag(jnp.exp(jnp.diag(change))) + jnp.tril(change, -1))

    optimiser = optax.chain(
        optax.zero_nans(), optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _STEPS))
    )

    def step(state: tuple, _: None) -> tuple[tuple, tuple[Array, Array]]:
        change, memory = state
        value, gradient = jax.value_and_grad(lambda c: criterion(scale_at(c)))(change)
        update, memory = optimiser.update(gradient, memory)
        return (change + update, memory), (change, value)

    start = jnp.zeros(grid.shape[1:] * (1 if shape == "axes" else 2), grid.dtype)
    changes, descent = lax.scan(step, (start, optimiser.init(start)), length=_STEPS)[1]
    change = changes[jnp.argmin(jnp.nan_to_num(descent, nan=jnp.inf))]
    return scale_at(change), curve, descent, jnp.abs(change).max() > _MAX_TRAVEL
