"""The default method, and how it runs: in float64, for any outputs, under any transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.inputs.design import Design
from jaxkint.inputs.settings import check_settings, setting
from jaxkint.integrals.surrogate.closed_form import model_mean
from jaxkint.integrals.surrogate.integral import Integral, integrate_fit
from jaxkint.integrals.surrogate.regression import Data, ModelSize, SurrogateFit, fit_values
from jaxkint.integrals.targets import Target
from jaxkint.kernels import Kernel
from jaxkint.loops import careful_arithmetic, compiled, each, is_staged, one_blas_thread
from jaxkint.numerics import Numbers, held, is_traced, known_in_double, matmul, namespace
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, flag_if
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.base import Method


class Surrogate(Method):
    """The default: integrate a model of φ exactly, and let `Balanced` weights sum what it misses.

    The model is a polynomial trend and a Gaussian process with a length an axis, as in Bayesian
    quadrature (O'Hagan 1991). Its held-out residuals give the error bar. Where they show that it
    does not help, the answer is that of the weights.

    Parameters
    ----------
    points : 16 to 16,384
        The most points that the model is fitted to. The time grows with the cube of this. The
        weights use every point. At the limit the matrix takes 2 GB and minutes to factor.
    search_points : 256 to 4,096
        The most of those points on which the process's lengths, variances and noise are chosen.
    degree : 2 to 24
        The highest degree of the trend's polynomials. Few points or many axes lower it.
    weights
        What sums the residuals over a domain. Under another target, in a box of over four
        dimensions, or where the model fits closely, they may not be used.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).random(500)
    >>> result = jk.integrate(np.exp(x), x, bounds=(0, 1), method=jk.Surrogate(points=256))
    >>> round(float(result.value), 6)
    1.718282
    """

    points: int = setting(2048, Balanced().min_points(1), 16384)
    search_points: int = setting(512, 256, 4096)
    degree: int = setting(12, 2, 24)
    weights: Balanced = Balanced()

    def __check_init__(self) -> None:
        check_settings(self)
        if not isinstance(self.weights, Balanced):
            raise TypeError(f"weights must be an instance of jk.Balanced; got {self.weights!r}.")

    @property
    def size(self) -> ModelSize:
        """The settings that shape the model."""
        return ModelSize(self.points, self.search_points, self.degree)

    def min_points(self, d: int) -> int:
        return self.weights.min_points(d)

    def entries(self, n: int, d: int) -> int:
        return self.weights.entries(n, d)

    def exact_pairs(self, n: int, d: int, kernel: Kernel, scale: Array | None) -> float:
        return self.weights.exact_pairs(n, d, kernel, scale)

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, Array]:
        return self.weights.rule(design, kernel, scale, blocks)


class Job(NamedTuple):
    """Every column of `values` ``(n, k)`` under every one of some stacked `targets`.

    `details` is stacked like them. The rule for one target is ``weigh(detail)``. The model
    needs `least_rows` distinct rows.
    """

    data: Data
    values: Numbers
    targets: Target
    details: Any
    weigh: Callable[[Any], Rule]
    size: ModelSize
    least_rows: int


def integrate_model(job: Job) -> tuple[Numbers, Numbers, Numbers]:
    """The values, standard errors and flags, each ``(k, targets)``."""
    return _differentiable(job) if is_traced(job) else _in_double(_answers, job)[0][:3]


def _answers(job: Job, *, in_values: bool = False, in_places: bool = False) -> tuple[Integral, Any]:
    """The answers; with their weights if `in_values`, and with `_slopes` if `in_places`."""

    def one_output(values: Numbers) -> tuple[Integral, Any]:
        fit = fit_values(job.data, values, job.size)

        def one_target(target: Target, detail: Any) -> Integral:
            rule = functools.partial(job.weigh, detail)
            found = integrate_fit(fit, job.data, values, target, rule, differentiated=in_values)
            return found if in_values else found._replace(weights=None)

        found = each(one_target, job.targets, job.details, label="targets", threads=False)
        too_few = flag_if(fit.distinct.sum() < job.least_rows, Flag.TOO_FEW)
        with jax.enable_x64(True):
            slopes = in_places and _slopes(fit, job.data.points, job.targets, found.weights)
        return found._replace(code=found.code | too_few), slopes or None

    found, slopes = each(one_output, job.values.T, label="outputs", threads=False)
    bad = flag_if(~namespace(job.values).isfinite(job.values).all(0), Flag.NOT_FINITE)
    return found._replace(code=found.code | bad[:, None]), slopes


@compiled
def _slopes(
    fit: SurrogateFit, points: Array, targets: Target, weights: Array
) -> tuple[Array, Target]:
    """The derivatives of the answers in the points and in the targets, for the model as fitted."""
    gradients = jax.grad(lambda points: fit.predict(points).sum())(points)
    moved = each(jax.grad(functools.partial(model_mean, fit)), targets)
    return -fit.scale * weights[..., None] * gradients, jax.tree.map(jnp.nan_to_num, moved)


@eqx.filter_custom_jvp
def _differentiable(job: Job) -> tuple[Array, Array, Array]:
    return _on_device(_in_double(_answers, job)[0][:3])


@_differentiable.def_jvp
def _derivative(primals: tuple[Job], tangents: tuple[Job]) -> tuple[tuple, tuple]:
    """With the model held, an answer is its integral plus fixed weights times its residuals."""
    (job,), (change,) = primals, tangents
    fixed, moved = held(job), bool(jax.tree.leaves((change.data.points, change.targets)))
    function = _with_slopes if moved else _with_weights
    (value, stderr, code, weights), slopes = _on_device(_in_double(function, fixed))
    step = jnp.zeros_like(value)
    if change.values is not None:
        step += matmul(weights, change.values.T[..., None])[..., 0]
        # This is zero, but carries the derivatives of higher order.
        value += matmul(weights, (job.values - fixed.values).T[..., None])[..., 0]
    if moved:
        parts = jax.tree.map(
            lambda slope, move: None if move is None else (slope * move).reshape(*step.shape, -1),
            slopes,
            (change.data.points, change.targets),
        )
        step += sum(part.sum(-1) for part in jax.tree.leaves(parts))
    return (value, stderr, code), (step, 0 * step, np.zeros(code.shape, jax.dtypes.float0))


_with_weights = functools.partial(_answers, in_values=True)
_with_slopes = functools.partial(_with_weights, in_places=True)


def _in_double(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)`` in float64, whatever JAX is set to: in NumPy if the values are known."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    if not is_staged(arrays):
        with careful_arithmetic(), one_blas_thread():
            return function(*eqx.combine(known_in_double(arrays), rest))
    dtype = jax.dtypes.canonicalize_dtype(float)

    @jax.custom_batching.sequential_vmap
    def run(arrays: Any) -> Any:
        with jax.enable_x64(True), careful_arithmetic():
            return _cast(_staged(function, eqx.combine(_cast(arrays, np.float64), rest)), dtype)

    return run(jax.tree.map(jnp.asarray, arrays))


@eqx.filter_jit
def _staged(function: Callable[..., Any], args: tuple) -> Any:
    return function(*args)


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, tree)


def _on_device(tree: Any) -> Any:
    return jax.tree.map(jnp.asarray, tree)
