"""Why a result should not be trusted: flags that survive ``jit`` and ``vmap``."""

import enum
import sys
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


class Flag(enum.IntFlag):
    """The reasons that a `Status` can hold. ``docs/flags.md`` gives the remedy for each."""

    NOT_FINITE = enum.auto()
    DEGENERATE = enum.auto()
    TOO_FEW = enum.auto()
    BAD_BANDWIDTH = enum.auto()
    BAD_BOUNDS = enum.auto()
    IMPRECISE = enum.auto()
    UNSEEN = enum.auto()
    EDGE = enum.auto()
    SPARSE = enum.auto()
    DENOMINATOR = enum.auto()
    MISMATCH = enum.auto()


INVALID = Flag.NOT_FINITE | Flag.DEGENERATE | Flag.TOO_FEW | Flag.BAD_BANDWIDTH | Flag.BAD_BOUNDS

_MESSAGES = {
    Flag.NOT_FINITE: "the input holds NaN or infinity",
    Flag.DEGENERATE: "a column is constant or a combination of the others",
    Flag.TOO_FEW: "too few distinct points",
    Flag.BAD_BANDWIDTH: "the bandwidth is not positive",
    Flag.BAD_BOUNDS: "the bounds are reversed or hold no point",
    Flag.IMPRECISE: "the error bar is too large to be reliable itself",
    Flag.UNSEEN: "the integrand is zero at every point, so the sample says nothing about it",
    Flag.EDGE: "the integrand is large at the edge of the sample and may continue past it",
    Flag.SPARSE: "the sample is too sparse for its dimension where the integrand is large",
    Flag.DENOMINATOR: "an estimated density is zero, negative or so small that it dominates",
    Flag.MISMATCH: "the sample does not follow the density",
}


class AccuracyWarning(UserWarning):
    """Issued once by an eager call whose result is flagged."""


class Status(eqx.Module):
    """The flags of a result. ``str`` gives the reasons and ``Flag.EDGE in status`` tests one.

    Attributes
    ----------
    code
        The flags as bits, zero where all is well.
    details
        Facts to quote when a flag is raised, such as the name of a site.
    """

    code: Array
    details: tuple[tuple[Flag, str], ...] = eqx.field(static=True, default=())

    @property
    def flags(self) -> Flag:
        """Every flag that any element holds."""
        return Flag(int(np.bitwise_or.reduce(np.ravel(self.code))))

    def __contains__(self, item: Flag | str) -> bool:
        return item in str(self) if isinstance(item, str) else item in self.flags

    def __getitem__(self, index: Any) -> "Status":
        return Status(self.code[index], self.details)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.code, dtype)

    def __repr__(self) -> str:
        if is_traced(self.code):
            return "traced"
        return "; ".join(self._reason(flag) for flag in self.flags) or "ok"

    def _reason(self, flag: Flag) -> str:
        facts = ", ".join(text for key, text in self.details if flag in key)
        return f"{flag.name}: {_MESSAGES[flag]}" + (f" ({facts})" if facts else "")

    def warn(self) -> None:
        """Warn at the line that called into the package, unless all is well or this is traced."""
        if is_traced(self.code) or not self.flags:
            return
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
            frame, level = frame.f_back, level + 1
        warnings.warn(str(self), AccuracyWarning, stacklevel=level)


_OWN_FRAMES = ("jaxkint.", "equinox.")


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def flag_if(condition: ArrayLike, flag: Flag) -> Array:
    """The code of `flag` where `condition` holds, and zero elsewhere."""
    return jnp.where(condition, np.int32(flag), np.int32(0))


def spoil_invalid(value: Array, code: ArrayLike) -> Array:
    """Multiply by NaN where the input was invalid, so that gradients show the fault too."""
    return value * jnp.where(jnp.asarray(code) & int(INVALID), jnp.nan, 1.0)
