"""Bounds and bandwidths, checked against the sample that they go with."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxkint.inputs.numbers import as_numbers
from jaxkint.inputs.sample import Form
from jaxkint.numerics import Numbers, is_traced, namespace


def read_bounds(bounds: Any, form: Form, what: str = "bounds") -> tuple[Numbers, Numbers]:
    """``(lower, upper)``, or a dict of such pairs, as two vectors. ``None`` is no bound."""
    if bounds is None:
        bounds = (None, None)
    if isinstance(bounds, Mapping) and all(
        isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in bounds.values()
    ):
        bounds = [{name: pair[side] for name, pair in bounds.items()} for side in (0, 1)]
    if isinstance(bounds, Mapping | str) or not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(
            f"{what} must be a pair (lower, upper), each a number or one number an axis, or a "
            f"dict of such pairs by name; got {bounds!r}."
        )
    _refuse_two_readings(bounds, form, what)
    lower, upper = (
        _per_axis(side, form, f"the {name} side of {what}", default)
        for side, name, default in zip(bounds, ("lower", "upper"), (-np.inf, np.inf), strict=True)
    )
    if not is_traced((lower, upper)) and not (lower < upper).all():
        k = int(np.argmin(lower < upper))
        raise ValueError(
            f"{what} must be (lower, upper) with lower < upper, but column {form.columns[k]} "
            f"has lower {lower[k]} and upper {upper[k]}."
        )
    return lower, upper


def _refuse_two_readings(bounds: Any, form: Form, what: str) -> None:
    """SciPy lists a (low, high) for each axis. With two axes that looks like (lower, upper)."""
    if len(form.columns) != 2 or not isinstance(bounds, list) or is_traced(bounds):
        return
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in bounds):
        return
    (a, b), (c, d) = bounds

    def below(low: Any, high: Any) -> bool:
        return low is None or high is None or low < high

    if below(a, b) and below(c, d) and (b != c or b is None):
        raise ValueError(
            f"{what}={bounds!r} looks like a (low, high) for each axis, but is read as (lower, "
            f"upper). For the first, write the tuple {([a, c], [b, d])}; for the second, "
            f"{([a, b], [c, d])}."
        )


def inside_bounds(points: Numbers, lower: Numbers, upper: Numbers) -> Numbers:
    """Which points lie in the closed box. A point that rounds onto a side counts as on it."""
    if not is_traced((lower, upper)):
        lower, upper = lower.astype(points.dtype), upper.astype(points.dtype)
    return ((points >= lower) & (points <= upper)).all(axis=1)


def read_bandwidth(bandwidth: Any, form: Form, what: str = "bandwidth") -> Numbers:
    """A vector of d widths, or a ``(d, d)`` scale matrix."""
    d = len(form.columns)
    if not _is_named(bandwidth, form) and np.ndim(as_numbers(bandwidth, what)) == 2:
        scale = as_numbers(bandwidth, what)
        if scale.shape != (d, d):
            raise ValueError(f"A {what} matrix must have shape {(d, d)}; got {scale.shape}.")
        remedy = "a finite, invertible matrix with a positive diagonal"
    else:
        scale = _per_axis(bandwidth, form, what, np.nan)
        remedy = "positive and finite on every axis"
    if not is_traced(scale) and not is_valid_scale(scale):
        raise ValueError(f"{what} must be {remedy}; got {bandwidth!r}.")
    return scale


def is_valid_scale(scale: Numbers) -> Numbers:
    """Whether a bandwidth describes a kernel of positive volume."""
    xp = namespace(scale)
    finite = xp.isfinite(scale).all()
    if scale.ndim == 1:
        return finite & (scale > 0).all()
    safe = xp.where(finite & (xp.diag(scale) > 0).all(), scale, 1)
    rank = xp.linalg.matrix_rank(safe / abs(safe).max(axis=1, keepdims=True))
    return finite & (xp.diag(scale) > 0).all() & (rank == len(scale))


def _is_named(value: Any, form: Form) -> bool:
    """Whether `value` is a dict, or a Series indexed by the sample's column labels."""
    if isinstance(value, Mapping):
        return True
    return bool(form.labels) and hasattr(value, "keys") and set(value.keys()) <= set(form.labels)


def _per_axis(value: Any, form: Form, what: str, default: float) -> Numbers:
    d = len(form.columns)
    if _is_named(value, form):
        unknown = [key for key in dict(value) if key not in form.labels]
        if unknown:
            raise ValueError(f"{what} names {unknown}, but the sample has {list(form.labels)}.")
        parts = [
            _broadcast(value.get(label), shape, f"{what}[{label!r}]", default)
            for label, shape in form.groups
        ]
        return namespace(*parts).concatenate(parts)
    vector = _broadcast(value, (d,), what, default)
    if form.reordered and not is_traced(vector) and (vector != vector[0]).any():
        raise ValueError(
            f"The order of {what} is ambiguous, since JAX sorts a dict's keys. "
            f"Give it as a dict with the keys {list(form.labels)}."
        )
    return vector


def _broadcast(value: Any, shape: tuple[int, ...], what: str, default: float) -> Numbers:
    if isinstance(value, list | tuple):
        value = [default if entry is None else entry for entry in value]
    array = as_numbers(default if value is None else value, what)
    if array.shape not in ((), shape):
        raise ValueError(
            f"{what} must be one number, or one for each of the {math.prod(shape)} axes; got "
            f"shape {array.shape}. To try several values, use jax.vmap."
        )
    return namespace(array).broadcast_to(array, shape).ravel()
