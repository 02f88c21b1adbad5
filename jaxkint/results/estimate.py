"""The result type: a value with its error bar and its flags."""

import html
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from scipy.special import stdtrit

from jaxkint.numerics import is_traced
from jaxkint.results.status import Status

_MAX_ROWS_SHOWN = 24


class Estimate(eqx.Module):
    """A value, its standard error, and the reasons not to trust them, if any.

    Index it as you would its value, and format it as you would a number.

    Attributes
    ----------
    value
        An array, or a pytree when the function returned one.
    stderr
        Like `value`. It covers bias as well as noise.
    status
        The flags: one set for each element of an array, one for the whole of a pytree.
    degrees_of_freedom
        Of the Student distribution behind `interval`.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).random(500)
    >>> moments = jk.average(lambda t: t ** np.arange(1, 3), x, bounds=(0, 1))
    >>> f"{moments[1]:.3f}", bool(moments.ok.all())
    ('0.333 ± 0.000', True)
    """

    value: Any
    stderr: Any
    status: Status
    degrees_of_freedom: int = eqx.field(static=True)

    @property
    def ok(self) -> Array:
        """True where no flag is raised."""
        return self.status.code == 0

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """A confidence interval, from Student's law.

        Parameters
        ----------
        level
            Its coverage, between 0 and 1.

        Returns
        -------
        ``(low, high)``, each like `value`.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).random(500)
        >>> low, high = jk.integrate(np.abs(x - 0.5), x, bounds=(0, 1)).interval(0.99)
        >>> bool(low < 0.25 < high)
        True
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}.")
        factor = float(stdtrit(self.degrees_of_freedom, (1 + level) / 2))
        return (
            jax.tree.map(lambda value, error: value - factor * error, self.value, self.stderr),
            jax.tree.map(lambda value, error: value + factor * error, self.value, self.stderr),
        )

    def __getitem__(self, index: Any) -> "Estimate":
        """Elements of an array, with their own flags; or a part of a pytree, with all of them."""
        code = self.status.code
        own = hasattr(self.value, "shape") and np.shape(code) == self.value.shape
        status = self.status[index] if own else self.status
        return Estimate(self.value[index], self.stderr[index], status, self.degrees_of_freedom)

    def __iter__(self) -> Iterator[Any]:
        """A dict's keys, or else the estimates along the first axis."""
        if isinstance(self.value, Mapping):
            return iter(self.value)
        return (self[k] for k in range(len(self.value)))

    def __format__(self, spec: str) -> str:
        """``f"{estimate:.3f}"`` gives ``value ± stderr``, each in that format."""
        if not spec or is_traced(self):
            return repr(self)
        cells = self._rows(lambda value, error: f"{value:{spec}} ± {error:{spec}}")
        flagged = f" (flagged {self.status.flags.name})" if self.status.flags else ""
        return ", ".join(f"{name}: {text}" if name else text for name, text in cells) + flagged

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        if is_traced(self):
            return "Estimate(traced)"
        cells = [f"{name}: {text}" if name else text for name, text in self._rows(plus_minus)]
        flags = [f"flagged {self.status}"] if self.status.flags else []
        return f"Estimate({', '.join(cells + flags)})"

    def _repr_html_(self) -> str:
        rows = [*self._rows(plus_minus), ("status", str(self.status))]
        body = "".join(
            f"<tr><th>{html.escape(name or 'estimate')}</th>"
            f'<td style="text-align: left">{html.escape(text)}</td></tr>'
            for name, text in rows
        )
        return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'

    def _rows(self, show: Callable[[Any, Any], str]) -> list[tuple[str, str]]:
        rows: list[tuple[str, str]] = []
        leaves = jax.tree.leaves_with_path(self.value)
        for (path, value), error in zip(leaves, jax.tree.leaves(self.stderr), strict=True):
            value, error = np.asarray(value), np.asarray(error)
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            for index in np.ndindex(value.shape):
                if len(rows) == _MAX_ROWS_SHOWN:
                    return [*rows, ("...", "...")]
                label = name + (str(list(index)) if index else "")
                rows.append((label, show(value[index], error[index])))
        return rows


def plus_minus(value: Any, error: Any) -> str:
    """``value ± error``, with the digits of `value` that two digits of `error` justify."""
    digits = 6
    if 0 < error < np.inf and 0 < abs(value) < np.inf:
        digits = int(np.clip(np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 2, 2, 15))
    return f"{value:#.{digits}g} ± {error:.2g}"
