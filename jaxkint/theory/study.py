"""Replicated experiments over sizes, bandwidths and methods."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from tqdm import tqdm

from jaxkint.inputs.integrand import read_values
from jaxkint.inputs.numbers import as_numbers
from jaxkint.integrals.entries import integrate
from jaxkint.integrals.setup import read_setup
from jaxkint.integrals.surrogate.method import Surrogate
from jaxkint.kernels import Gaussian, Kernel
from jaxkint.results.rule import weighted_sum
from jaxkint.sums.budget import PAIRS_PER_STEP, require_feasible
from jaxkint.sums.sharded import across_devices
from jaxkint.theory.decomposition import TERMS, decompose
from jaxkint.theory.problems import Problem
from jaxkint.weights.base import Method
from jaxkint.weights.paper import DensityMethod, LeaveOneOut

if TYPE_CHECKING:
    import xarray as xr

# Bandwidths x points that are summed together: enough to keep the cores busy at small n.
_ROWS_AT_ONCE = 1 << 16
_MAX_BATCH = 64


def study(
    key: Array,
    problem: Problem,
    *,
    sizes: Sequence[int],
    bandwidths: Sequence[float] | None = None,
    replicates: int = 100,
    methods: Sequence[Method] | Mapping[str, Method] = (LeaveOneOut(),),
    kernel: Kernel = Gaussian(),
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
    problem
        From `catalogue`, or your own.
    bandwidths
        Each is one h for all axes. Left out, every method chooses its own.
    methods
        A list, labelled by class, or a dict from labels to methods.
    bandwidth_rate
        At size n, use ``bandwidth * n ** -bandwidth_rate``.
    terms
        Also split the error of equation (4) with `decompose`.
    error_bars
        Also compute each estimate's ``stderr`` and ``ok``, which takes several times longer.
    batch_size
        The replicates between two steps of the progress bar. It does not change the results.
    mesh
        Devices that share out the replicates.

    Returns
    -------
    ``error`` over ``(estimator, size, bandwidth, replicate)``, and ``phi`` for a class;
    ``sup_error``, its largest absolute value over the class, equation (6); and ``h``, the
    bandwidths used. On request ``M``, ``W``, ``B``, ``R``, ``stderr`` and ``ok``.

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
    counts = _whole_numbers(sizes, "sizes")
    replicates = _whole_numbers(replicates, "replicates")[0]
    labelled = _labelled(methods)
    chosen = bandwidths is None
    given = (
        np.array([np.nan])
        if chosen
        else np.atleast_1d(as_numbers(bandwidths, "bandwidths")).astype(float)
    )
    if not chosen and not (
        given.ndim == 1 and given.size and np.all((given > 0) & (given < np.inf))
    ):
        raise ValueError(f"bandwidths must be a list of positive numbers; got {bandwidths!r}.")
    if terms and chosen:
        raise ValueError("terms=True needs bandwidths, since the terms are functions of h.")
    h = given * np.array(counts, float)[:, None] ** -bandwidth_rate

    point = jax.eval_shape(lambda: problem.sample(key, 1)[0])
    shape = jax.eval_shape(problem.phi, point).shape
    if np.size(problem.integral) != math.prod(shape) or len(shape) > 1:
        raise ValueError(
            f"phi must return a number or a vector, with one integral for each entry; it has shape "
            f"{shape} and the integral has {np.shape(problem.integral)}."
        )
    pairs = [
        len(given)
        * (sum(m.exact_pairs(n, point.size, kernel, None) for m in labelled.values()) + n)
        for n in counts
    ]
    require_feasible(
        replicates * sum(pairs) / 2, "Use fewer replicates, bandwidths or points.", mesh
    )

    results = []
    with tqdm(
        total=replicates * sum(pairs),
        desc="study",
        unit_scale=True,
        unit="pair",
        delay=1,
        mininterval=1,
        leave=False,
    ) as bar:
        for n, widths, cost in zip(counts, h, pairs, strict=True):
            one = functools.partial(
                _replicate,
                problem,
                list(labelled.values()),
                kernel,
                n,
                None if chosen else widths,
                terms,
                error_bars,
            )
            batch = batch_size or int(np.clip(PAIRS_PER_STEP // cost, 1, _MAX_BATCH))
            results.append(
                _in_batches(one, jax.random.fold_in(key, n), replicates, batch, mesh, bar, cost)
            )

    def variable(name: str) -> tuple[tuple[str, ...], np.ndarray]:
        values = np.stack([result[name] for result in results])
        dims = (
            "size",
            "replicate",
            *["estimator"] * (name not in TERMS),
            "bandwidth",
            *["phi"] * len(shape),
        )
        return dims, values.reshape(values.shape[:-1] + shape)

    # Not "method", which is a keyword of xarray's sel and would select nothing.
    coords = {
        "estimator": list(labelled),
        "size": counts,
        "bandwidth": given,
        "replicate": np.arange(replicates),
    }
    data = xr.Dataset({name: variable(name) for name in results[0]}, coords)
    data["sup_error"] = abs(data.error).max("phi", skipna=False) if shape else abs(data.error)
    return data.assign_coords(h=(("size", "bandwidth"), h)).transpose(*coords, ...)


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


def _labelled(methods: Any) -> dict[str, Method]:
    methods = [methods] if isinstance(methods, Method) else methods
    members = list(methods.values() if isinstance(methods, Mapping) else methods)
    if not members or not all(isinstance(method, Method) for method in members):
        raise TypeError(f"methods must be instances such as jk.LeaveOneOut(); got {methods!r}.")
    labels = list(methods) if isinstance(methods, Mapping) else [type(m).__name__ for m in members]
    if len(set(labels)) < len(labels):
        raise ValueError("Two methods are of one class: pass a dict from labels to methods.")
    return dict(zip(labels, members, strict=True))


def _in_batches(
    one: Callable,
    key: Array,
    replicates: int,
    batch: int,
    mesh: Mesh | None,
    bar: tqdm,
    cost: float,
) -> dict[str, np.ndarray]:
    """Replicates run one after another within a batch, so its size changes no arithmetic."""
    devices = 1 if mesh is None else mesh.size
    steps = -(-replicates // (batch * devices))
    size = -(-replicates // (steps * devices)) * devices

    def some(numbers: Array, key: Array) -> dict[str, Array]:
        return lax.map(
            lambda number: one(jax.random.fold_in(jax.random.wrap_key_data(key), number)), numbers
        )

    run = jax.jit(some if mesh is None else functools.partial(across_devices, some, mesh))
    parts, bits = [], np.asarray(jax.random.key_data(key))
    for start in range(0, replicates, size):
        parts.append(jax.device_get(run(np.arange(start, start + size), bits)))
        bar.update(cost * min(size, replicates - start))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:replicates], *parts)


def _replicate(
    problem: Problem,
    methods: list[Method],
    kernel: Kernel,
    n: int,
    bandwidths: np.ndarray | None,
    terms: bool,
    error_bars: bool,
    key: Array,
) -> dict[str, Array]:
    x, truth = problem.sample(key, n), np.ravel(problem.integral)
    checked = read_setup(x, problem.support, LeaveOneOut(), kernel, None).domain
    values = read_values(problem.phi, checked.sample, "phi", checked.used).reshape(n, -1)

    def estimate(method: Method, h: Array | None) -> dict[str, Array]:
        if error_bars or isinstance(method, Surrogate):
            result = integrate(
                values, x, bounds=problem.support, method=method, kernel=kernel, bandwidth=h
            )
            bars = {"stderr": result.stderr, "ok": result.ok} if error_bars else {}
            return {"error": result.value - truth, **bars}
        weights = read_setup(x, problem.support, method, kernel, h).weights()
        return {"error": weighted_sum(weights, values)[0] - truth}

    def sweep(method: Method) -> dict[str, Array]:
        if bandwidths is None or not method.smooths:
            count = 1 if bandwidths is None else len(bandwidths)
            return jax.tree.map(lambda a: jnp.tile(a, (count, 1)), estimate(method, None))
        # Only the paper's methods hold no matrix, and so may run side by side.
        together = math.gcd(len(bandwidths), 1 << max(_ROWS_AT_ONCE // n, 1).bit_length() - 1)
        batch = together if isinstance(method, DensityMethod) and together > 1 else None
        return lax.map(
            functools.partial(estimate, method), jnp.asarray(bandwidths, x.dtype), batch_size=batch
        )

    def split(h: Array) -> dict[str, Array]:
        parts = decompose(
            problem.phi, x, problem.density, h, support=problem.support, kernel=kernel
        )
        return {name: getattr(parts, name).ravel() for name in TERMS}

    results = jax.tree.map(lambda *arrays: jnp.stack(arrays), *map(sweep, methods))
    return results | (lax.map(split, jnp.asarray(bandwidths, x.dtype)) if terms else {})
