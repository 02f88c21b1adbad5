"""The values of a user's function at the points, whether it came as a function or as values."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.numbers import Numbers, as_numbers, namespace, require_finite
from jaxkint.inputs.sample import Sample
from jaxkint.status import is_traced

# Points this many spreads from zero would lose over three digits of their spread in float32.
_FAR_FROM_ORIGIN = 30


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
    """`function` at each point. A DataFrame's row is a vector, or a dict if indexed by name."""
    points, form = sample.points, sample.form
    if not _needs_double(sample):
        return _vectorised(function, points, form, what)
    with jax.enable_x64(True):
        values = _vectorised(function, points, form, what)
        return jax.tree.map(lambda v: v.astype(sample.dtype) if v.dtype == float else v, values)


def _needs_double(sample: Sample) -> bool:
    """Whether JAX, set to float32, would round away what separates these float64 points."""
    if is_traced(sample.points) or sample.points.dtype == sample.dtype:
        return False
    frame = sample.frame()
    return bool((abs(frame.origin) > _FAR_FROM_ORIGIN * frame.unit).any())


def _vectorised(function: Callable, points: Numbers, form: Any, what: str) -> Any:
    try:
        return jax.vmap(function)(jax.device_put(form.restore(points)))
    except (jax.errors.JAXTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{what} must be written with jax.numpy, without NumPy, math or Python's `if` on "
            "its argument. Otherwise pass its values at the points instead."
        ) from error
    except (TypeError, IndexError):
        if not form.is_table:
            raise
        rows = dict(zip(form.labels, points.T, strict=True))
        return jax.vmap(function)(jax.device_put(rows))
