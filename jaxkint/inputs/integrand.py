"""The values of a user's function at the points, whether it came as a function or as values."""

import contextlib
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.numbers import as_numbers, require_finite
from jaxkint.inputs.sample import FRAME_ROWS, Sample
from jaxkint.numerics import Numbers, is_traced, namespace, thinning

# Points this many spreads from zero would lose two digits of their spread in float32.
_FAR_FROM_ORIGIN = 100
# Rounding by this share of the spread is a noise that the error bar still shows.
MAX_ROUNDING = 0.02
#: What a function that needs concrete numbers raises when JAX traces it.
NOT_JAX = (jax.errors.JAXTypeError, jax.errors.TracerIntegerConversionError)


def read_values(function: Any, sample: Sample, what: str, used: Numbers | None = None) -> Any:
    """A pytree of arrays with one row a point, zero in the rows that are not `used`."""
    if callable(function):
        if used is not None:
            # The function may be undefined at an unused point, and its gradient with it.
            xp = namespace(sample.points, used)
            stand_in = xp.asarray(sample.points)[xp.argmax(used)]
            sample = Sample(xp.where(used[:, None], sample.points, stand_in), sample.form)
        function = map_over_points(function, sample, what)
        return check_values(function, len(sample.points), what, used, computed=True)
    return check_values(function, len(sample.points), what, used)


def check_values(
    values: Any, n: int, what: str, used: Numbers | None = None, *, computed: bool = False
) -> Any:
    """Refuse values that do not have n finite rows. A plain list counts as one array."""

    def is_array(node: Any) -> bool:
        nested = isinstance(node, tuple) and all(np.ndim(entry) for entry in node)
        return not (isinstance(node, Mapping) or nested)

    def check(path: Any, leaf: Any) -> Numbers:
        name = what + jax.tree_util.keystr(path)
        array = as_numbers(leaf, name, allow_complex=True)
        if array.shape[:1] != (n,):
            found = f"{len(array)} values" if array.ndim else "a single number"
            raise ValueError(
                f"{name} has {found} but the sample has {n} points. Pass one value for each "
                "point, or a function of one point."
            )
        if used is not None:
            mask = used.reshape(-1, *[1] * (array.ndim - 1))
            array = namespace(array, used).where(mask, array, 0)
        require_finite(array, name)
        return array

    if not jax.tree.leaves(values, is_leaf=None if computed else lambda node: node is not None):
        raise TypeError(f"{what} gave no values. It must return an array or a pytree of arrays.")
    return jax.tree.map_with_path(check, values, is_leaf=None if computed else is_array)


def map_over_points(function: Callable, sample: Sample, what: str) -> Any:
    """`function` at each point of a sample."""
    return map_over_rows(
        function, sample.form.restore(sample.points), sample.form.table_labels, what
    )


def map_over_rows(function: Callable, rows: Any, labels: tuple, what: str) -> Any:
    """`function` at each row of a pytree. `labels` name the columns, if it was a DataFrame."""
    narrow = jax.dtypes.canonicalize_dtype(float)

    def kept(value: Numbers) -> Numbers:
        # Outside the call, only NumPy can hold on to the digits of a wider type.
        if value.dtype != np.float64 or narrow == np.float64:
            return value
        return value.astype(narrow) if is_traced(value) else np.asarray(value)

    def run(rows: Any) -> Any:
        values = jax.vmap(lambda row: call_on_point(function, row, labels))(jax.device_put(rows))
        return jax.tree.map(kept, values)

    try:
        return in_enough_precision(run, rows)
    except NOT_JAX as error:
        raise TypeError(
            f"{what} must be written with jax.numpy, without NumPy, math or Python's `if` on "
            "its argument. Otherwise pass its values at the points instead."
        ) from error


def call_on_point(function: Callable, point: Any, labels: tuple) -> Any:
    """A DataFrame's row is a vector, or a dict for a function that indexes it by name."""
    if (
        labels
        and labels != tuple(range(len(labels)))
        and any(isinstance(k, Integral) for k in labels)
    ):
        # A vector would take such labels for positions, so they come first.
        with contextlib.suppress(TypeError, KeyError, AttributeError, ValueError):
            return function(dict(zip(labels, point, strict=True)))
    try:
        return function(point)
    except AttributeError as error:
        if any(repr(label) in str(error) or str(error).endswith(f" {label}") for label in labels):
            error.add_note("Index a row by name, as in row['age'], and not row.age.")
        raise
    except (TypeError, IndexError) as error:
        if not labels or isinstance(error, NOT_JAX):
            raise
        return function(dict(zip(labels, point, strict=True)))


def in_enough_precision(run: Callable[[Any], Any], rows: Any) -> Any:
    """``run(rows)``, in float64 if JAX's float32 would round away what separates the rows."""
    distance = 0.0
    if jax.dtypes.canonicalize_dtype(float) == np.float32:
        distance = max(map(_distance_from_origin, jax.tree.leaves(rows)), default=0.0)
    if distance <= _FAR_FROM_ORIGIN:
        return run(rows)
    try:
        with jax.enable_x64(True):
            return run(rows)
    except TypeError as error:
        if isinstance(error, NOT_JAX):
            raise
        # A scan or a cond with float32 constants of its own runs only in float32.
        found = run(rows)
        if distance * np.finfo(np.float32).eps > MAX_ROUNDING:
            raise ValueError(
                f"The points lie {distance:.0e} of their spreads from zero, which float32 cannot "
                "resolve, and the function does not run in float64. Remove its float32 constants, "
                "or centre the points."
            ) from error
        return found


def _distance_from_origin(leaf: Any) -> float:
    """In spreads, for the furthest column of known float64 rows."""
    if not (isinstance(leaf, np.ndarray) and leaf.dtype == float and leaf.size and leaf.ndim):
        return 0.0
    # Chains may come first, so the longer of two leading axes counts the rows.
    rows = leaf.swapaxes(0, 1) if leaf.ndim > 1 and len(leaf) < min(leaf.shape[1], 30) else leaf
    with np.errstate(all="ignore"):
        low, high = np.quantile(rows[thinning(len(rows), FRAME_ROWS)], [0.25, 0.75], axis=0)
        return float(np.max(np.abs(low) / (high - low), where=high > low, initial=0))
