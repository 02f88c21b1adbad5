"""Plain draws with a log density, from blackjax, emcee or any other sampler."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.integrand import NOT_JAX, call_on_point
from jaxkint.inputs.numbers import as_numbers, is_table
from jaxkint.inputs.options import inside_bounds, read_bounds
from jaxkint.inputs.rank import is_flat
from jaxkint.inputs.sample import Sample, read_sample
from jaxkint.loops import progress
from jaxkint.numerics import Numbers, is_traced, namespace
from jaxkint.posterior.sources.batches import differentiated
from jaxkint.posterior.sources.box import Box
from jaxkint.posterior.sources.draws import (
    MIN_DRAWS,
    Draws,
    Source,
    require_finite_density,
    require_size,
)
from jaxkint.results.status import Flag, Status, flag_if

# The check for collinear columns costs n d², and needs several rows for each column.
_MAX_RANK_DIMENSION = 256


def read_arrays(draws: Any, log_density: Any, bounds: Any) -> Draws:
    """Draws in any layout, with a function of one draw or its stored values."""
    stored = not callable(log_density)
    draws, values, chains = _merge_chains(draws, log_density if stored else None)
    sample = read_sample(draws, "draws")
    points, form = sample.points, sample.form
    (n, d), xp = points.shape, namespace(points)
    require_size(n, d)
    code = flag_if(~xp.isfinite(points).all(), Flag.NOT_FINITE)
    if 2 * d < n and d <= _MAX_RANK_DIMENSION:
        code = code | flag_if(is_flat(sample, sample.frame(), "draws"), Flag.DEGENERATE)
    box = Box(*read_bounds(bounds, form))
    inside = inside_bounds(points, *box)
    if not is_traced(inside) and not inside.all():
        raise ValueError(
            f"{np.sum(~inside)} draws lie outside the bounds, first at index {np.argmin(inside)}."
        )

    call, scores = None, None
    if values is None:
        call, values, scores = _evaluated(log_density, sample)
    if values.size != n:
        raise ValueError(f"log_density has {values.size} values but there are {n} draws.")
    values, epsilon = values.ravel(), float(np.finfo(values.dtype).eps)
    require_finite_density(values)
    if not is_traced(scores) and scores is not None and not np.isfinite(scores).all():
        scores = None
    code = code | flag_if(~inside.all(), Flag.BAD_BOUNDS)
    code = code | flag_if(~namespace(values).isfinite(values).all(), Flag.NOT_FINITE)

    def restore(rows: Numbers) -> Any:
        return form.restore(rows.astype(points.dtype, copy=False))

    sites = restore(points)
    if bounds is None:
        source = Source(call, epsilon, form.table_labels)
        return Draws(sites, points, values, scores, restore, source, Status(code), chains)

    def density(new: Numbers) -> tuple[Numbers, Numbers | None]:
        return box.with_jacobian(new, *call(box.constrain(new)))  # type: ignore[misc]

    free, on_bound = box.unconstrain(points)
    counts = [] if is_traced(on_bound) else zip(form.columns, on_bound, strict=True)
    named = ", ".join(f"{count} of {name}" for name, count in counts if count)
    return Draws(
        sites,
        free,
        *box.with_jacobian(free, values, scores),
        lambda new: restore(box.constrain(new)),
        Source(None if call is None else density, epsilon, form.table_labels),
        Status(
            code | flag_if(on_bound.any(), Flag.ON_BOUND),
            ((Flag.ON_BOUND, f"draws in columns: {named}"),) if named else (),
        ),
        chains,
    )


def _merge_chains(draws: Any, values: Any) -> tuple[Any, Numbers | None, tuple[int, ...]]:
    """Put chains end to end, in the draws and in their stored values alike; and their lengths."""
    lengths: tuple[int, ...] = ()
    if isinstance(draws, list | tuple) and _is_list_of_chains(draws):
        if isinstance(values, list | tuple):
            xp = namespace(values)
            values = xp.concatenate([xp.ravel(xp.asarray(chain)) for chain in values])
        if is_table(draws[0]):
            import pandas as pd

            draws, lengths = pd.concat(draws), tuple(map(len, draws))
        else:
            chains = [dict(c) if isinstance(c, Mapping) else as_numbers(c, "draws") for c in draws]
            # Many entries that are each too short for a chain are single draws.
            shapes = [np.shape(leaf)[:1] for leaf in jax.tree.leaves(chains[0])]
            single = len(chains) >= MIN_DRAWS and min(shapes) < (MIN_DRAWS,)
            single, xp = single and isinstance(chains[0], dict), namespace(chains)
            join = xp.stack if single else xp.concatenate
            lengths = () if single else tuple(len(jax.tree.leaves(c)[0]) for c in chains)
            draws = jax.tree.map(lambda *parts: join(parts), *chains)
    if isinstance(draws, tuple) and hasattr(draws, "_asdict"):
        raise TypeError("draws is a named tuple. Pass its positions, or draws._asdict().")
    values = None if values is None else as_numbers(values, "log_density")
    if not isinstance(draws, Mapping) and not is_table(draws):
        draws = as_numbers(draws, "draws")
    is_array = isinstance(draws, np.ndarray | jax.Array)
    leaves = jax.tree.leaves(draws) if is_array or isinstance(draws, dict) else []
    grouped = is_array and draws.ndim == 3
    if isinstance(draws, dict) and len(leading := {np.shape(a)[:2] for a in leaves}) == 1:
        first_two = leading.pop()
        grouped = len(first_two) == 2 and first_two[0] < MIN_DRAWS <= first_two[1]
    if values is not None and values.ndim == 2 and values.shape[1] > 1:
        grouped = bool(leaves) and all(np.shape(leaf)[:2] == values.shape for leaf in leaves)
    if not grouped:
        return draws, values, lengths
    shape = np.shape(leaves[0])[:2]

    def merge(array: Any) -> Numbers:
        array = array if is_traced(array) else np.asarray(array)
        # There are fewer chains than steps, whichever axis the sampler put first.
        array = array.swapaxes(0, 1) if shape[0] > shape[1] else array
        return array.reshape(-1, *array.shape[2:])

    if values is not None and values.size == shape[0] * shape[1]:
        if values.ndim == 2 and values.shape != shape:
            raise ValueError(f"log_density has shape {values.shape} but the draws have {shape}.")
        values = merge(values.reshape(shape))
    return jax.tree.map(merge, draws), values, (max(shape),) * min(shape)


def _is_list_of_chains(draws: list | tuple) -> bool:
    """A list of points is long and each is short; a list of chains is the other way round."""
    if not draws or hasattr(draws, "_asdict"):
        return False
    first = draws[0]
    if isinstance(first, Mapping) or is_table(first):
        return True
    return np.ndim(first) == 2 or (np.ndim(first) == 1 and len(draws) < MIN_DRAWS <= len(first))


def _evaluated(log_density: Callable, sample: Sample) -> tuple[Callable, Numbers, Numbers | None]:
    """As `differentiated`, but a function that is not JAX's is called point by point."""
    form = sample.form

    def at(point: Any) -> Any:
        value = call_on_point(log_density, form.restore(point), form.table_labels)
        if np.size(value) != 1:
            raise ValueError(
                f"log_density must return one number a draw; got shape {np.shape(value)}."
            )
        return value.reshape(()) if np.ndim(value) else value

    def at_new(point: np.ndarray) -> Any:
        # A new point may lie where the formula is undefined, and so where there is no density.
        try:
            return at(point)
        except (ValueError, ArithmeticError):
            return -np.inf

    def one_by_one(points: np.ndarray, at: Callable = at_new) -> tuple[np.ndarray, None]:
        return np.array([at(p) for p in progress(points.astype(float), "log density")], float), None

    try:
        return differentiated(at, sample.points)
    except NOT_JAX as error:
        if is_traced(sample.points):
            raise TypeError(
                "Under jit or vmap, log_density must be written with jax.numpy, or be its values."
            ) from error
        return one_by_one, *one_by_one(sample.points, at)
