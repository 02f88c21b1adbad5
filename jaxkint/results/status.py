"""Why a result should not be trusted: flags that survive ``jit`` and ``vmap``."""

import enum
import sys
import warnings
from typing import Any

import equinox as eqx
import numpy as np

from jaxkint.numerics import Numbers, is_traced, namespace


class Flag(enum.IntFlag):
    """The reasons that a `Status` can hold. ``docs/flags.md`` gives the remedy for each.

    Examples
    --------
    >>> import jaxkint as jk
    >>> bool(jk.Flag.EDGE & (jk.Flag.EDGE | jk.Flag.SPARSE))
    True
    """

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
    WALL = enum.auto()
    ON_BOUND = enum.auto()
    DIVERGENT = enum.auto()
    UNMIXED = enum.auto()
    HEAVY_TAIL = enum.auto()
    IMPROPER = enum.auto()
    ROUGH_MASS = enum.auto()
    UNREACHED = enum.auto()
    SEARCH_EDGE = enum.auto()
    QUADRATURE = enum.auto()
    MODES = enum.auto()
    HEAVY_WEIGHTS = enum.auto()


INVALID = Flag.NOT_FINITE | Flag.DEGENERATE | Flag.TOO_FEW | Flag.BAD_BANDWIDTH | Flag.BAD_BOUNDS

_MESSAGES = {
    Flag.NOT_FINITE: "the input, or a weight from a method of your own, is NaN or infinite",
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
    Flag.WALL: "the draws end at a hard edge that was not declared in bounds",
    Flag.ON_BOUND: "draws were rounded onto the bound of their support",
    Flag.DIVERGENT: "the sampler had divergent transitions",
    Flag.UNMIXED: "the chains have too few effective draws for an error bar",
    Flag.HEAVY_TAIL: "the function's tail looks too heavy for it to have a variance",
    Flag.IMPROPER: "the model is not normalised, so its evidence has an arbitrary constant",
    Flag.ROUGH_MASS: "the mass under the density could not be measured reliably",
    Flag.UNREACHED: "too few points lie where the target does",
    Flag.SEARCH_EDGE: "the best bandwidth lies at the edge of those searched",
    Flag.QUADRATURE: "the quadrature's error is not small beside the terms",
    Flag.MODES: "the density has several modes, and the draws may not give each its share",
    Flag.HEAVY_WEIGHTS: "a few draws carry the importance weights",
}


class AccuracyWarning(UserWarning):
    """Issued once by an eager call whose result is flagged.

    Examples
    --------
    >>> import warnings
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> with warnings.catch_warnings(action="error", category=jk.AccuracyWarning):
    ...     jk.integrate(np.zeros(1000), x)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    jaxkint.results.status.AccuracyWarning: ...UNSEEN...
    """


class Status(eqx.Module):
    """The flags of a result. ``str`` gives the reasons and ``Flag.EDGE in status`` tests one.

    Attributes
    ----------
    code
        The flags as bits, zero where all is well.
    details
        Facts to quote when a flag is raised, such as the name of a site. Those under
        ``Flag(0)`` are always quoted.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=jk.AccuracyWarning):
    ...     result = jk.integrate(np.ones(1000), x)
    >>> jk.Flag.EDGE in result.status
    True
    """

    code: Numbers
    details: tuple[tuple[Flag, str], ...] = eqx.field(static=True, default=())

    @property
    def flags(self) -> Flag:
        """Every flag that any element holds."""
        return Flag(int(np.bitwise_or.reduce(np.ravel(self.code))))

    def __contains__(self, item: Flag | str) -> bool:
        return item in str(self) if isinstance(item, str) else item in self.flags

    def __getitem__(self, index: Any) -> "Status":
        return Status(self.code[index], self.details)

    def __or__(self, other: "Status") -> "Status":
        return Status(self.code | other.code, self.details + other.details)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.code, dtype)

    def __repr__(self) -> str:
        if is_traced(self.code):
            return "traced"
        notes = "".join(f" ({text})" for key, text in self.details if not key)
        return ("; ".join(self._reason(flag) for flag in self.flags) or "ok") + notes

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


_OWN_FRAMES = ("jaxkint.", "equinox.", "contextlib")


def flag_if(condition: Numbers, flag: Flag) -> Numbers:
    """The code of `flag` where `condition` holds, and zero elsewhere."""
    return namespace(condition).where(condition, np.int32(flag), np.int32(0))


def spoil_invalid(value: Numbers, code: Numbers) -> Numbers:
    """Multiply by NaN where the input was invalid, so that gradients show the fault too."""
    return value * namespace(code).where(code & int(INVALID), np.float32("nan"), np.float32(1))
