"""A region, given as a function that is true inside it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.integrand import call_on_point, map_over_points
from jaxkint.inputs.sample import Form, Sample
from jaxkint.loops import in_chunks, is_staged, progress, take
from jaxkint.numerics import Numbers


def contains(region: Callable, form: Form, points: Numbers) -> Numbers:
    """Which rows lie inside. A function that JAX cannot trace is called on each in turn."""
    if not callable(region):
        raise TypeError(
            "region must be a function of one point that is true inside, as it is also asked "
            f"about new points; got {type(region).__name__}."
        )

    def at_once(some: Numbers) -> Any:
        found = map_over_points(region, Sample(some, form), "region")
        return found if is_staged(found) else jax.device_get(found)

    try:
        # In chunks, so that a polygon of a thousand sides needs only some hundred megabytes.
        answers = at_once(points) if is_staged(points) else in_chunks(at_once, 8, points)
    # Other libraries fail on a tracer in many ways. A real fault fails again on plain numbers.
    except Exception:
        if is_staged(points):
            raise
        restored, rows = form.restore(np.asarray(points)), progress(range(len(points)), "region")
        answers = np.array(
            [call_on_point(region, take(restored, k), form.table_labels) for k in rows]
        )
    if np.size(answers) != len(points):
        raise ValueError(
            f"region must return one true or false a point; got shape {np.shape(answers)[1:]}. "
            "Join conditions with & or .all()."
        )
    if answers.dtype != bool and not is_staged(answers) and not np.isin(answers, (0, 1)).all():
        raise ValueError(
            "region must return true or false, such as distance < 1, and not a number."
        )
    return answers.ravel() != 0
