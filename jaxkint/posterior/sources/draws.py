"""Draws and their density, in coordinates with no constraints: what every way in produces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxkint.numerics import Numbers, is_traced
from jaxkint.results.status import Flag, Status

# One n x d array of float64 stays within 800 MB. Sobol points end at 21,201 dimensions.
MAX_ENTRIES = 100_000_000
MAX_DIMENSION = 20_000
# About two draws for each replicate of the error bar.
MIN_DRAWS = 30


@dataclass(frozen=True, eq=False)
class Source:
    """What a posterior keeps of where its draws came from."""

    #: The log density and the scores at new points ``(m, d)``, if it can be called.
    density: Callable[[Numbers], tuple[Numbers, Numbers | None]] | None
    #: The relative rounding error of the log density.
    epsilon: float
    #: The names of the columns, if the draws were a DataFrame.
    labels: tuple = ()
    #: Flags for the evidence alone, each with the facts to quote.
    evidence_faults: tuple[tuple[Flag, str], ...] = ()


@dataclass(frozen=True, eq=False)
class Draws:
    """n draws in d unconstrained coordinates, chain after chain."""

    #: The draws as the user knows them: a pytree of arrays with n rows.
    sites: Any
    points: Numbers
    #: Up to the constant that is the evidence, with the Jacobian of `points`.
    log_density: Numbers
    scores: Numbers | None
    #: From new points to their `sites`, or to those of them that a point fixes.
    constrain: Callable[[Numbers], Any]
    source: Source
    #: The flags that reading the draws raised.
    status: Status
    #: The length of each chain, if that is known.
    chains: tuple[int, ...] = ()
    divergences: int = 0
    #: The sampler ran on this very density, so only its convergence is in doubt.
    from_sampler: bool = False
    #: False where the identities behind the methods fail, though the plain average holds.
    can_reweight: bool = True


def require_size(n: int, d: int) -> None:
    """Refuse too few draws for an error bar, or more numbers than fit in memory."""
    if n < MIN_DRAWS:
        hint = " Each row must be one draw: did you mean the transpose?" if d > n else ""
        raise ValueError(
            f"Got {n} draws of {d} numbers, but at least {MIN_DRAWS} are needed.{hint}"
        )
    if n * d > MAX_ENTRIES or d > MAX_DIMENSION:
        raise ValueError(
            f"Got {n} draws of {d} parameters; the limits are {MAX_DIMENSION:,} parameters and "
            f"{MAX_ENTRIES:,} numbers in all. Thin the draws."
        )


def require_finite_density(log_density: Numbers) -> None:
    """Refuse a density that rules out one of its own draws."""
    if is_traced(log_density):
        return
    bad = np.flatnonzero(~np.isfinite(log_density))
    if len(bad):
        raise ValueError(
            f"The log density is {log_density[bad[0]]} at the draw with index {bad[0]} (and is not "
            f"finite at {len(bad)} draws in all), so these draws cannot come from it."
        )
