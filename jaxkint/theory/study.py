"""Replicated experiments over sizes, bandwidths and methods."""

import math
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxkint.inputs.integrand import MAX_ROUNDING, NOT_JAX
from jaxkint.inputs.numbers import as_numbers
from jaxkint.kernels import Gaussian, Kernel
from jaxkint.sums.budget import pair_bar, pairs_per_second, require_feasible
from jaxkint.theory.decomposition import TERMS
from jaxkint.theory.problems import Problem
from jaxkint.theory.trials import Trial
from jaxkint.weights.base import Method
from jaxkint.weights.paper import LeaveOneOut

if TYPE_CHECKING:
    import xarray as xr

# Replicates between two steps of the progress bar, however little each one costs.
_MAX_BATCH = 64


def study(
    key: Array | int,
    problem: Problem,
    *,
    sizes: Sequence[int],
    bandwidths: Sequence[float | None] | None = None,
    replicates: int = 100,
    methods: Sequence[Method] | Mapping[str, Method] = (LeaveOneOut(),),
    kernel: Kernel | Sequence[Kernel] | Mapping[str, Kernel] = Gaussian(),
    bandwidth_rate: float = 0.0,
    terms: bool = False,
    error_bars: bool = False,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> "xr.Dataset":
    """The error of each method at each size and bandwidth, on the same replicated samples.

    A replicate's sample depends on `key`, its size and its number alone.

    Parameters
    ----------
    key
        A JAX key, or an integer seed.
    problem
        From `catalogue`, or your own.
    sizes, replicates
        The numbers of points, and how many samples to draw of each.
    bandwidths
        Each is one h for all axes, or ``None`` for the one that the method chooses, whose
        coordinate is NaN. By default there is only that one.
    methods
        A list, labelled by class, or a dict from labels to methods.
    kernel
        One kernel; or a list or a dict of them, which adds the dimension ``kernel``.
    bandwidth_rate
        At size n, use ``bandwidth * n ** -bandwidth_rate``.
    terms
        Also split the error of equation (4) with `decompose`.
    error_bars
        Also compute each estimate's ``stderr`` and ``ok``, which takes several times longer.
    batch_size
        The replicates between two steps of the progress bar. Results change by rounding at most.
    mesh
        Devices that share out the replicates.

    Returns
    -------
    ``error`` over ``(estimator, size, bandwidth, replicate)``, and ``phi`` for a class;
    ``sup_error``, its largest absolute value over the class, equation (6); and ``h``, the
    bandwidths used, or NaN if automatic. On request ``M``, ``W``, ``B``, ``R``, ``stderr`` and
    ``ok``. The attributes are the ``key``'s data and any ``seed`` that gives it, ``kernel``,
    ``bandwidth_rate``, and jaxkint's ``version``. The key is
    ``jax.random.wrap_key_data(np.uint32(data.key))``.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> problem = jk.catalogue(1)["bump"]
    >>> key = jax.random.key(0)
    >>> data = jk.study(key, problem, sizes=[200], bandwidths=[0.2, 0.4], replicates=5)
    >>> dict(data.error.sizes)
    {'estimator': 1, 'size': 1, 'bandwidth': 2, 'replicate': 5}
    """
    import xarray as xr

    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jk.Problem, as in jk.catalogue(d); got {problem!r}.")
    key = _read_key(key)
    counts = _whole_numbers(sizes, "sizes")
    replicates = _whole_numbers(replicates, "replicates")[0]
    labelled, kernels = _labelled(methods, Method, "methods"), _labelled(kernel, Kernel, "kernel")
    given = _read_bandwidths(bandwidths)
    if terms and np.isnan(given).all():
        raise ValueError("terms=True needs bandwidths, since the terms are functions of h.")
    h = given * np.array(counts, float)[:, None] ** -bandwidth_rate

    point = _first_point(problem, key, counts[0])
    shape = _shape_of_phi(problem, point)
    if np.size(problem.integral) != math.prod(shape) or len(shape) > 1:
        raise ValueError(
            f"phi must return a number or a vector, with one integral for each entry; it has shape "
            f"{shape} and the integral has {np.shape(problem.integral)}."
        )
    pairs = [
        len(given)
        * sum(
            m.exact_pairs(n, point.size, k, None) + n
            for m in labelled.values()
            for k in kernels.values()
        )
        for n in counts
    ]
    require_feasible(
        replicates * sum(pairs) / 2, "Use fewer replicates, bandwidths or points.", mesh
    )

    results, members = [], (list(labelled.values()), list(kernels.values()))
    with pair_bar("study", replicates * sum(pairs)) as bar:
        for n, widths, cost in zip(counts, h, pairs, strict=True):
            trial, parts = Trial(problem, *members, n, point.size, widths, terms, error_bars), []
            batch = batch_size or int(np.clip(pairs_per_second() // cost, 1, _MAX_BATCH))
            for part in trial.run(key, replicates, batch, mesh):
                parts.append(part)
                bar.update(cost * len(part["error"]))
            results.append(jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts))

    def variable(name: str) -> tuple[tuple[str, ...], np.ndarray]:
        values = np.stack([result[name] for result in results])
        dims = ("size", "replicate", *["estimator"] * (name not in TERMS), "kernel", "bandwidth")
        return dims + ("phi",) * len(shape), values.reshape(values.shape[:-1] + shape)

    # Not "method", which is a keyword of xarray's sel and would select nothing.
    coords = {
        "estimator": list(labelled),
        "kernel": list(kernels),
        "size": counts,
        "bandwidth": given,
        "replicate": np.arange(replicates),
    }
    attrs = _describe(key) | {"kernel": ", ".join(kernels), "bandwidth_rate": float(bandwidth_rate)}
    data = xr.Dataset({name: variable(name) for name in results[0]}, coords, attrs)
    data["sup_error"] = abs(data.error).max("phi", skipna=False) if shape else abs(data.error)
    data = data.assign_coords(h=(("size", "bandwidth"), h)).transpose(*coords, ...)
    return data.squeeze("kernel", drop=True) if isinstance(kernel, Kernel) else data


def _read_key(key: Any) -> Array:
    key = jax.random.key(key) if isinstance(key, int | np.integer) else key
    if jax.random.key_data(key).ndim != 1:
        raise ValueError(
            "key must be one JAX key or an integer. For more samples, raise replicates."
        )
    return key


def _first_point(problem: Problem, key: Array, n: int) -> np.ndarray:
    """Of a sample, which must not be spoilt by rounding."""
    points = np.asarray(jax.jit(lambda key: problem.sample(key, n))(key))
    steps = abs(np.spacing(np.median(points, axis=0)))
    if (steps > MAX_ROUNDING * points.std(0, dtype=float)).any():
        raise ValueError(
            f"The problem's points lie too far from zero for {points.dtype}, which rounds them by "
            f"{steps.max():.2g}. Centre the problem, or enable jax_enable_x64."
        )
    return points[0]


def _shape_of_phi(problem: Problem, point: np.ndarray) -> tuple[int, ...]:
    try:
        return jax.eval_shape(lambda point: problem.phi(point), point).shape
    except NOT_JAX as error:
        raise TypeError(
            "phi must be written with jax.numpy, without NumPy, math or Python's `if` on its "
            "argument."
        ) from error


def _describe(key: Array) -> dict[str, Any]:
    words = np.asarray(jax.random.key_data(key))
    # A key that was split from another has no seed of its own.
    seed = {} if words[:-1].any() else {"seed": int(words[-1])}
    # As floats, since classic netCDF files have no unsigned integers.
    return seed | {"key": words.astype(float), "version": metadata.version("jaxkint")}


def _read_bandwidths(bandwidths: Any) -> np.ndarray:
    """With NaN for the automatic one."""
    given = np.atleast_1d(as_numbers(bandwidths, "bandwidths")).astype(float)
    if given.ndim != 1 or not given.size or np.any((given <= 0) | (given == np.inf)):
        raise ValueError(
            "bandwidths must be a list of positive numbers, with None for the automatic one; got "
            f"{bandwidths!r}."
        )
    return given


def _whole_numbers(values: Any, what: str) -> list[int]:
    array = np.atleast_1d(as_numbers(values, what))
    whole = np.round(array)
    if (
        array.ndim != 1
        or not array.size
        or not np.all((whole >= 1) & np.isclose(array, whole, rtol=1e-9))
    ):
        raise ValueError(f"{what} must be positive whole numbers; got {values!r}.")
    return whole.astype(int).tolist()


def _labelled(given: Any, kind: type, what: str) -> dict[str, Any]:
    """Methods or kernels by their labels, which are their classes unless a dict gives others."""
    given = given if isinstance(given, Mapping | list | tuple) else [given]
    members = list(given.values() if isinstance(given, Mapping) else given)
    if not members or not all(isinstance(member, kind) for member in members):
        example = "LeaveOneOut" if kind is Method else "Gaussian"
        raise TypeError(f"{what} must be instances such as jk.{example}(); got {given!r}.")
    labels = list(map(str, given)) if isinstance(given, Mapping) else list(map(_label, members))
    if len(set(labels)) < len(labels):
        raise ValueError(f"{what} has one class twice: pass a dict that gives each its label.")
    return dict(zip(labels, members, strict=True))


def _label(member: Any) -> str:
    order = getattr(member, "order", 2)
    return type(member).__name__ + f"(order={order})" * (order != 2)
