"""A user's log density and scores over many draws, whether written in JAX or in NumPy."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.integrand import call_on_point, in_enough_precision
from jaxkint.inputs.numbers import as_numbers
from jaxkint.inputs.sample import Form
from jaxkint.loops import careful_arithmetic, is_staged, progress
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.sources.batches import Batched, differentiated


def value_at_draw(log_density: Callable, draw: Any, labels: tuple = ()) -> Any:
    """Its value at one draw. Whatever it returns after that, as emcee's blobs, is dropped."""
    value = call_on_point(log_density, draw, labels)
    value = value[0] if isinstance(value, tuple | list) else value
    if np.size(value) != 1:
        raise ValueError(
            f"log_density must return one number a draw; got shape {np.shape(value)}. If the "
            "draws have an axis for chains, name it in axes."
        )
    return value.reshape(()) if np.ndim(value) else value


def value_if_accepted(log_density: Callable, draw: Any) -> Any:
    """The function's value at a draw that may have the wrong form for it; then ``None``."""
    # JAX's arrays forgive an index out of range, so they are tried only for their `at`.
    for convert in (np.array, jax.numpy.asarray):
        try:
            return value_at_draw(log_density, jax.tree.map(convert, draw))
        except (AttributeError, jax.errors.JAXTypeError):  # fmt: skip
            continue
        except Exception:  # A user's function may object to the wrong shape in any way.
            break
    return None


def evaluate_density(
    log_density: Callable, form: Form, points: Numbers, differentiate: bool
) -> tuple[Callable, Numbers, Numbers | None]:
    """A function from points ``(m, d)`` to log densities and any scores; and those at `points`."""

    def at(point: Any) -> Any:
        return value_at_draw(log_density, form.restore(point), form.table_labels)

    def in_numpy() -> tuple[Callable, Numbers, None]:
        values = _one_by_one(at, points, "log density")
        return lambda new: (_one_by_one(at, new, "log density", -np.inf), None), values, None

    return _jax_or_numpy(lambda: differentiated(at, points, differentiate), in_numpy, at, points)


def evaluate_scores(scores: Callable, form: Form, points: Numbers) -> tuple[Callable, Numbers]:
    """A function from points ``(m, d)`` to their scores; and those at `points`."""

    def at(point: Any) -> Any:
        found = call_on_point(scores, form.restore(point), form.table_labels)
        if form.is_table and hasattr(found, "keys"):
            found = [found[label] for label in form.labels]
        parts = [as_numbers(leaf, "scores").ravel() for leaf in jax.tree.leaves(found)]
        if sum(map(len, parts)) != len(point):
            raise ValueError(
                f"scores must return one number for each of the {len(point)} parameters; got "
                f"{sum(map(len, parts))}."
            )
        return namespace(parts).concatenate(parts)

    def in_jax() -> tuple[Callable, Numbers]:
        many = in_enough_precision(lambda rows: Batched(at, rows, "scores"), points)
        return many, many(points)

    def in_numpy() -> tuple[Callable, Numbers]:
        undefined = np.full(points.shape[1], np.nan)
        found = _one_by_one(at, points, "scores")
        return lambda new: _one_by_one(at, new, "scores", undefined), found

    return _jax_or_numpy(in_jax, in_numpy, at, points)


@careful_arithmetic()
def _jax_or_numpy(in_jax: Callable, in_numpy: Callable, at: Callable, points: Numbers) -> Any:
    # NumPy code fails on a tracer in many ways. A real fault fails again on plain numbers.
    try:
        jax.eval_shape(at, jax.ShapeDtypeStruct(points.shape[1:], np.float32))
    except Exception as error:
        if not is_staged(points):
            with contextlib.suppress(Exception), jax.enable_x64(True):
                jax.eval_shape(at, jax.ShapeDtypeStruct(points.shape[1:], float))
                return in_jax()
            return in_numpy()
        if isinstance(error, jax.errors.JAXTypeError):
            raise TypeError(
                "Under jit or vmap, log_density and scores must be written with jax.numpy, or be "
                "their values."
            ) from error
    return in_jax()


def _one_by_one(at: Callable, points: np.ndarray, label: str, undefined: Any = None) -> np.ndarray:
    """A new point may lie where a formula fails, and then gets the value for `undefined`."""
    results, failures = [], () if undefined is None else (ValueError, ArithmeticError)
    for point in progress(points, label):
        try:
            # Copies, as the function may change its argument or reuse its result.
            results.append(np.array(at(np.array(point, float)), float))
        except failures:
            results.append(undefined)
        except (IndexError, TypeError) as error:
            error.add_note(f"The {label} is given one draw at a time, as its only argument.")
            raise
    return np.array(results)
