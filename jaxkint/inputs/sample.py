"""A sample in any of the forms that users hold, as one checked (n, d) array."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkint.inputs.numbers import as_numbers, is_table, require_finite, working_dtype
from jaxkint.numerics import Numbers, held, is_traced, namespace, thinning

#: Rows that fix the origin and the unit. These only guard against rounding, so few will do.
FRAME_ROWS = 255
# In spreads. A point further out, such as a file's fill value, would overflow float32 when squared.
_FURTHEST = 1e12


class Form(eqx.Module):
    """How the user holds one point, and so how the d columns are named and regrouped.

    Attributes
    ----------
    structure, shapes
        The pytree of one point and the shapes of its leaves.
    labels
        The column labels of a DataFrame, or the names of a dict's leaves.
    is_table
        Whether the sample was a DataFrame.
    reordered
        Whether a dict's keys were out of the sorted order that JAX gives them.
    """

    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    labels: tuple[Any, ...] = eqx.field(static=True, default=())
    is_table: bool = eqx.field(static=True, default=False)
    reordered: bool = eqx.field(static=True, default=False)

    @property
    def table_labels(self) -> tuple[Any, ...]:
        """The labels, if they are a DataFrame's."""
        return self.labels if self.is_table else ()

    @property
    def groups(self) -> list[tuple[Any, tuple[int, ...]]]:
        """The label and shape of each part of a point; empty for a plain array."""
        shapes = [()] * len(self.labels) if self.is_table else self.shapes
        return list(zip(self.labels, shapes, strict=False))

    @property
    def columns(self) -> list[str]:
        """A name for each column, for messages."""
        if not self.labels:
            return [str(k) for k in range(math.prod(self.shapes[0]))]
        return [repr(name) for label, shape in self.groups for name in element_names(label, shape)]

    @property
    def titles(self) -> list[str]:
        """A name for each column, for the axes of a figure."""
        return [name.strip("'") if self.labels else f"column {name}" for name in self.columns]

    def restore(self, flat: Numbers) -> Any:
        """Regroup the last axis of `flat` as the user's pytree."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        leaves = [
            flat[..., end - math.prod(shape) : end].reshape(flat.shape[:-1] + shape)
            for end, shape in zip(ends, self.shapes, strict=True)
        ]
        return self.structure.unflatten(leaves)


class Sample(eqx.Module):
    """Checked points ``(n, d)``, at the precision that they came in, and their form."""

    points: Numbers
    form: Form

    @property
    def dtype(self) -> np.dtype:
        """The type to compute in."""
        return working_dtype(self.points)

    def frame(self) -> "Frame":
        """A typical point and spread, which one far outlier does not move."""
        points = held(self.points)
        xp = namespace(points)
        some = points[thinning(len(points), FRAME_ROWS)]
        origin = xp.sort(some, axis=0)[len(some) // 2]
        deviation = xp.sort(abs(some - origin), axis=0)
        typical = deviation[3 * len(some) // 4]
        spread = xp.where(typical > 0, typical, xp.where(deviation[-1] > 0, deviation[-1], 1))
        return Frame(origin, xp.ldexp(xp.ones_like(spread), xp.frexp(spread)[1]), self.dtype)


class Frame(eqx.Module):
    """Coordinates in which the sample is of order one. The unit is a power of two, so exact."""

    origin: Numbers
    unit: Numbers
    dtype: np.dtype = eqx.field(static=True)

    def place(self, points: Numbers) -> Numbers:
        """Positions in this frame: centred first, and only then rounded to the working type."""
        if is_traced(points) and not is_traced(self.origin):
            # The rounded origin is what traced points can subtract; the rest follows it.
            coarse = self.origin.astype(points.dtype)
            return (((points - coarse) - (self.origin - coarse)) / self.unit).astype(self.dtype)
        if is_traced((points, self.origin)):
            return ((points - self.origin) / self.unit).astype(self.dtype)
        # Column by column, as NumPy is several times slower along a short last axis.
        placed = np.empty(points.shape, self.dtype)
        for k, (origin, unit) in enumerate(zip(self.origin, self.unit, strict=True)):
            np.multiply(points[..., k] - origin, 1 / unit, out=placed[..., k], casting="same_kind")
        return placed

    def locate(self, points: Numbers, *, held_in: bool = True) -> Numbers:
        """As `place`, but known points stay in float64. Far outliers may be `held_in`."""
        known = not is_traced((points, self.origin))
        placed = (
            (np.asarray(points, float) - self.origin) / self.unit if known else self.place(points)
        )
        return placed.clip(-_FURTHEST, _FURTHEST) if held_in else placed

    def measure(self, scale: Numbers) -> Numbers:
        """A bandwidth, vector or matrix, in this frame's units."""
        return (scale / (self.unit if scale.ndim == 1 else self.unit[:, None])).astype(self.dtype)


def element_names(label: Any, shape: tuple[int, ...]) -> list[str]:
    """``label`` for a scalar; else ``label[0]``, ``label[1]`` and so on."""
    return [f"{label}{list(index) if index else ''}" for index in np.ndindex(shape)]


def read_sample(data: Any, what: str = "x", *, like: Form | None = None) -> Sample:
    """Read ``(n,)``, ``(n, d)``, a DataFrame or a dict of arrays, and refuse what is not finite.

    With `like`, the data must have that form's columns, which are matched by name if named.
    """
    if callable(data):
        raise TypeError(f"{what} must be points, but is a function. Are the arguments in order?")
    if like is not None and like.labels and (is_table(data) or isinstance(data, Mapping)):
        data = _select_like(data, what, like)
    if isinstance(data, Mapping):
        points, form = _flatten(dict(data), what, lambda node: not isinstance(node, dict))
    else:
        array = as_numbers(data, what)
        if array.ndim not in (1, 2):
            raise ValueError(
                f"{what} must have shape (n,) or (n, d), one point a row; got {array.shape}."
                + (" Merge any chain axis into the rows." if array.ndim > 2 else "")
            )
        labels = tuple(data.columns) if is_table(data) else ()
        form = Form(jax.tree.structure(0), (array.shape[1:],), labels, is_table(data))
        points = array[:, None] if array.ndim == 1 else array
    if points.size == 0:
        raise ValueError(f"{what} is empty: it has shape {points.shape}.")
    if like is not None and points.shape[1] != len(like.columns):
        raise ValueError(
            f"{what} has {points.shape[1]} columns but the sample has {len(like.columns)}."
        )
    require_finite(points, what, form.columns)
    return Sample(points, form)


def read_tree(tree: Any, what: str) -> Sample:
    """Any pytree of arrays with n rows, each of any shape."""
    points, form = _flatten(tree, what)
    require_finite(points, what, form.columns)
    return Sample(points, form)


def read_points(data: Any, what: str, like: Form) -> tuple[Numbers, bool]:
    """Points ``(m, d)`` in a sample's form, and whether they were one bare point."""
    if isinstance(data, Mapping) or is_table(data):
        return read_sample(data, what, like=like).points, False
    if like.labels and hasattr(data, "keys") and set(data.keys()) == set(like.labels):
        data = [data[label] for label in like.labels]
    array = as_numbers(data, what)
    single = array.ndim < min(len(like.columns), 2)
    return read_sample(array[None] if single else array, what, like=like).points, single


def _select_like(data: Any, what: str, like: Form) -> Any:
    missing = [label for label in like.labels if label not in data]
    if missing:
        raise ValueError(f"{what} lacks the sample's columns {missing}.")
    if is_table(data):
        return data[list(like.labels)]
    parts = [as_numbers(data[label], f"{what}[{label!r}]") for label in like.labels]
    columns = [
        part.reshape(-1, math.prod(s)) for part, (_, s) in zip(parts, like.groups, strict=True)
    ]
    return namespace(*columns).concatenate(columns, axis=1)


def _flatten(data: Any, what: str, is_leaf: Callable | None = None) -> tuple[Numbers, Form]:
    paths, structure = jax.tree.flatten_with_path(data, is_leaf=is_leaf)
    labels = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    leaves = [
        as_numbers(leaf, f"{what}[{label!r}]")
        for label, (_, leaf) in zip(labels, paths, strict=True)
    ]
    lengths = {label: leaf.shape[:1] for label, leaf in zip(labels, leaves, strict=True)}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise ValueError(f"The entries of {what} must share their first axis; got {lengths}.")
    columns = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves]
    shapes = tuple(leaf.shape[1:] for leaf in leaves)
    reordered = isinstance(data, dict) and list(data) != sorted(data)
    form = Form(structure, shapes, tuple(labels) if any(labels) else (), reordered=reordered)
    return namespace(*columns).concatenate(columns, axis=1), form
