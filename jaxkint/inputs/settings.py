"""An algorithm's settings: fields with a default and a range, which are checked on construction."""

import dataclasses
import numbers
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkint.numerics import is_traced


def setting(default: float, least: float, most: float) -> Any:
    """A field that is fixed when code is compiled. It is whole if its `default` is."""

    def plain(value: Any) -> Any:
        """As a Python number, so that the entries of an array serve, and share compilations."""
        if is_traced(value):
            raise ValueError("A method's settings cannot be traced. Loop over them in Python.")
        if isinstance(value, np.generic | np.ndarray | jax.Array):
            value = value.tolist()
        whole = isinstance(default, int) and isinstance(value, float) and value.is_integer()
        return int(value) if whole else value

    return eqx.field(default=default, converter=plain, static=True, metadata={"in": (least, most)})


def check_settings(holder: Any) -> None:
    """Refuse any `setting` of a module that is outside its range."""
    for field in dataclasses.fields(holder):
        if "in" not in field.metadata:
            continue
        (least, most), value = field.metadata["in"], getattr(holder, field.name)
        whole = isinstance(field.default, int)
        if not (isinstance(value, int if whole else numbers.Real) and least <= value <= most):
            raise ValueError(
                f"{field.name} must be a {'whole ' * whole}number from {least:,} to {most:,}; got "
                f"{value!r}."
            )
