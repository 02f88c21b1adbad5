"""Covariate shift: the risk in a region, and weights that make one sample look like another."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxkint.bandwidth.rules import column_spread, silverman_factor
from jaxkint.bandwidth.scale import to_kernel_frame, volume
from jaxkint.inputs.design import BLOCKS, Design
from jaxkint.inputs.integrand import read_values
from jaxkint.inputs.options import is_valid_scale, read_bandwidth
from jaxkint.inputs.rank import require_rows
from jaxkint.inputs.sample import Form, read_points, read_sample
from jaxkint.integrals.quadrature import read_setup
from jaxkint.kernels import Gaussian, Kernel
from jaxkint.numerics import Numbers, is_traced, namespace, pad_rows, padded_size, safe_divide
from jaxkint.results.estimate import Estimate
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, Status, flag_if, spoil_invalid
from jaxkint.sums.budget import metered
from jaxkint.sums.operator import kernel_operator, uses_grid
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.base import Method
from jaxkint.weights.box import box_moments

# A region is reached when it holds this many effective points, which skewed losses need for an
# error bar, and when the weights find all but this share of its mass, give or take their error.
_MIN_EFFECTIVE_POINTS = 25
_MAX_MISSING_MASS = 0.03
_SKEW_ALLOWANCE = 1.2
# Points x centres in one step.
_ENTRIES_AT_ONCE = 1 << 22
# Enough passes to undo the blur of a wide kernel, and too few to fit the test sample's noise.
_SHIFT_PASSES = 6
_SHIFT_WIDTH = 1.5
# Test points with under this many training neighbours are out of reach, and this share may be.
_MIN_NEIGHBOURS = 0.1
_MAX_UNREACHED_SHARE = 0.1


def region_risk(
    x: Any,
    loss: Any,
    centers: Any,
    dispersion: Any,
    *,
    bounds: Any = None,
    method: Method = Balanced(),
    kernel: Kernel = Gaussian(),
    bandwidth: Any = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """Equation (10): the mean loss if the covariates came from ``N(center, dispersion)``.

    The other options are those of `integrate`. ``method=LeaveOneOut()`` is the paper's estimator,
    ``LeaveOneOut(trim=...)`` its trimmed form, and ``ImportanceSampling(density)`` its oracle.

    Parameters
    ----------
    x
        The covariates that define the regions, in any form that `integrate` takes.
    loss
        The n losses, such as squared residuals. Their noise is in the error bar.
    centers
        One point or several, in the form of `x`. The result has one element, and one flag, each.
    dispersion
        The paper's Γ, a variance: a number, one number an axis, or a covariance matrix.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (2000,))
    >>> risk = jk.region_risk(x, x**2, [0.0, 1.0], 0.25)
    >>> [round(float(value), 2) for value in risk.value]
    [0.25, 1.25]
    """
    setup = read_setup(x, bounds, method, kernel, bandwidth, mesh)
    sample, frame = setup.sample, setup.frame
    losses = read_values(loss, sample, "loss", setup.inside)
    n, d = sample.points.shape
    if np.shape(losses) not in ((n,), (n, 1)):
        raise ValueError(f"loss must hold one number a point; got shape {np.shape(losses)}.")
    places, single = read_points(centers, "centers", sample.form)
    root = frame.measure(_read_dispersion(dispersion, sample.form))
    rule = setup.build().rule
    losses, size = pad_rows(losses.ravel(), len(rule.weights)), frame.unit.prod(keepdims=True)
    results = _risks(
        rule, setup.design, losses, frame.place(places), root, size.astype(frame.dtype)
    )
    value, stderr, code = (part[0] if single else part for part in results)
    status = Status(code, ((Flag.SPARSE, f"n = {n}, d = {d}"),))
    status.warn()
    return Estimate(value, stderr, status, BLOCKS - 1)


def _read_dispersion(dispersion: Any, form: Form) -> Numbers:
    """Its square root: standard deviations, or a Cholesky factor."""
    variance = read_bandwidth(dispersion, form, "dispersion")
    xp = namespace(variance)
    if variance.ndim == 1:
        return xp.sqrt(variance)
    if xp is np:
        deviation = np.sqrt(np.diag(variance))
        correlation = variance / deviation / deviation[:, None]
        if (
            not np.allclose(correlation, correlation.T, atol=1e-5)
            or np.linalg.eigvalsh(correlation)[0] <= 0
        ):
            raise ValueError("A dispersion matrix must be symmetric and positive definite.")
    return xp.linalg.cholesky(variance)


@eqx.filter_jit
def _risks(
    rule: Rule, design: Design, losses: Array, centers: Array, root: Array, size: Array
) -> tuple[Array, Array, Array]:
    z, widths = to_kernel_frame(root, design.points)
    inside = jnp.ones_like(centers[:, 0])
    if design.bounded:
        sides = (design.lower - centers, design.upper - centers)
        inside = box_moments(Gaussian(), root, inside, *sides, separable=False)[0]
    # Noisy losses make wide error bars that are still right, and the edge is judged by mass.
    suspicion: dict = {flag: level for flag, level in rule.suspicion.items() if flag != Flag.EDGE}
    rule = dataclasses.replace(rule, suspicion=suspicion)

    def one(region: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        center, expected = region
        density = Gaussian()((z - center) / widths) / (volume(root) * size)
        (risk, mass), (error, mass_error), (code, _) = rule.apply(
            jnp.stack([density * losses, density], 1)
        )
        terms = jnp.where(jnp.isfinite(rule.weights), rule.weights, 0) * density
        effective = safe_divide(jnp.sum(terms) ** 2, jnp.sum(terms**2))
        reached = (effective >= _MIN_EFFECTIVE_POINTS) & (
            expected - mass < _MAX_MISSING_MASS + 3 * mass_error
        )
        # A few large losses skew the estimate, and a low one then has too low an error bar.
        parts = jnp.abs(terms * losses)
        parts = safe_divide(parts, parts.max())
        error *= 1 + _SKEW_ALLOWANCE * safe_divide(jnp.sum(parts**3), jnp.sum(parts**2) ** 1.5)
        code = code & ~np.int32(Flag.IMPRECISE | Flag.UNSEEN) | flag_if(~reached, Flag.UNREACHED)
        code |= flag_if(~is_valid_scale(root), Flag.BAD_BANDWIDTH)
        return spoil_invalid(risk, code), spoil_invalid(error, code), code

    regions = (to_kernel_frame(root, centers)[0], inside)
    return lax.map(one, regions, batch_size=max(1, min(len(centers), _ENTRIES_AT_ONCE // len(z))))


def shift_weights(x_train: Any, x_test: Any) -> Array:
    """The weights of equation (9), test density over training density, with mean 1.

    They are the positive weights under which the training sample has the kernel sums of the test
    sample, found by a few balancing passes. scikit-learn takes them as ``sample_weight``.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> weights = jk.shift_weights(x, 0.5 * x + 0.5)
    >>> round(float((weights * x).mean()), 1)
    0.5
    """
    train = read_sample(x_train, "x_train")
    test = read_sample(x_test, "x_test", like=train.form).points
    (n, d), m, frame = train.points.shape, len(test), train.frame()
    require_rows(n, d, 3, "x_train")
    pairs = 0.0 if uses_grid("auto", Gaussian(), n, n, d) else n * (_SHIFT_PASSES * n + 2.0 * m)
    samples = [pad_rows(frame.place(a), padded_size(len(a))) for a in (train.points, test)]
    used = [np.arange(padded_size(size)) < size for size in (n, m)]
    with metered(pairs, "Use fewer rows, or at most 3 columns.", traced=is_traced(samples)):
        weights, unreached = _density_ratio(*samples, *used)
    if not is_traced(unreached):
        if unreached == 1:
            raise ValueError("x_test lies wholly away from x_train, so no weights can match it.")
        detail = ((Flag.UNREACHED, f"{float(unreached):.0%} of x_test is far from x_train"),)
        Status(flag_if(unreached > _MAX_UNREACHED_SHARE, Flag.UNREACHED), detail).warn()
    return weights[:n]


@eqx.filter_jit
def _density_ratio(
    train: Array, test: Array, in_train: Array, in_test: Array
) -> tuple[Array, Array]:
    d, dtype = train.shape[1], train.dtype
    start, others = in_train.astype(dtype)[:, None], in_test.astype(dtype)[:, None]
    n, smaller = start.sum(), jnp.minimum(start.sum(), others.sum())
    # In many dimensions the kernel widens until a Gaussian sample has √n neighbours a point.
    share = jnp.maximum(smaller, math.e) ** (-1 / d)
    factor = jnp.maximum(
        _SHIFT_WIDTH * silverman_factor(smaller, d), jnp.sqrt(2 * share / (1 - share))
    )
    spread = column_spread(train, in_train)
    widths = factor * jnp.where(spread > 0, spread, 1)

    target = kernel_operator(Gaussian(), test, widths, at=train)(others * n / others.sum())
    smooth = kernel_operator(Gaussian(), train, widths, reused=True)

    def one_pass(_: int, weights: Array) -> Array:
        return weights * jnp.maximum(safe_divide(target, smooth(weights)), 0)

    weights = lax.fori_loop(0, _SHIFT_PASSES, one_pass, start)[:, 0]
    neighbours = kernel_operator(Gaussian(), train, widths, at=test)(start) / Gaussian()(
        train[0] * 0
    )
    return weights * n / weights.sum(), jnp.sum(
        others * (neighbours < _MIN_NEIGHBOURS)
    ) / others.sum()
