"""Draws and their density, in coordinates with no constraints: what every way in produces."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import equinox as eqx
import numpy as np

from jaxkint.numerics import Numbers, is_traced, namespace
from jaxkint.results.status import Flag, Status

# One n x d array of float64 stays within 800 MB. Sobol points end at 21,201 dimensions.
MAX_NUMBERS = 100_000_000
MAX_PARAMETERS = 20_000
# About two draws for each replicate of the error bar.
MIN_DRAWS = 30


class Run(eqx.Module):
    """What is known of a run besides its draws. Each array has a row for each draw."""

    #: The length of each chain.
    chains: tuple[int, ...] = eqx.field(static=True, default=())
    diverging: Numbers | None = None
    #: The draws' own, once read so that the largest is zero.
    log_weights: Numbers | None = None
    #: From `Posterior.reweight`.
    log_ratio: Numbers | None = None
    #: Whether the user's arrays have the draw axis before the chain axis.
    by_step: bool = eqx.field(static=True, default=False)
    #: For sites that came with them, the name and the labels of each axis.
    labelled: tuple[tuple[str, tuple], ...] = eqx.field(static=True, default=())

    def axes_of(self, site: str, shape: tuple[int, ...], stem: str = "") -> dict[str, Any]:
        """The labels along each axis of a site: its own, or else numbers."""
        own = dict(dict(self.labelled).get(site, ()))
        if tuple(map(len, own.values())) == shape:
            return own
        return {f"{stem}_dim_{k}": range(size) for k, size in enumerate(shape)}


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
    #: Why the evidence is refused, if it is.
    no_evidence: str = ""
    #: The discrete sites that the density sums over.
    summed_out: tuple[str, ...] = ()

    def __getstate__(self) -> dict:
        # Only fresh points need the density, so a posterior travels even where that cannot.
        density = None
        with contextlib.suppress(Exception):
            density = cloudpickle.dumps(self.density)
        return vars(self) | {"density": density}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state, density=None)
        with contextlib.suppress(Exception):
            vars(self).update(density=cloudpickle.loads(state["density"]))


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
    run: Run
    #: As `source.density`, if that can be had with the scores.
    scored: Callable | None = None
    #: Log Jacobians that stored values may hold by mistake, by name, as functions of the sites.
    jacobians: tuple[tuple[str, ...], Callable[[Any], Numbers]] | None = None
    #: The sampler ran on this very density, so only its convergence is in doubt.
    from_sampler: bool = False
    #: False where the identities behind the methods fail, though the plain average holds.
    can_reweight: bool = True

    @property
    def divergences(self) -> int:
        """How many transitions are known to have diverged."""
        return 0 if self.run.diverging is None else int(self.run.diverging.sum())


def require_size(n: int, d: int) -> None:
    """Refuse too few draws for an error bar, or more numbers than fit in memory."""
    if n < MIN_DRAWS:
        hint = " Each row must be one draw: did you mean the transpose?" if d > n else ""
        raise ValueError(
            f"Got {n} draws of {d} numbers, but at least {MIN_DRAWS} are needed.{hint}"
        )
    if n * d > MAX_NUMBERS or d > MAX_PARAMETERS:
        raise ValueError(
            f"Got {n} draws of {d} parameters; the limits are {MAX_PARAMETERS:,} parameters and "
            f"{MAX_NUMBERS:,} numbers in all. Thin the draws."
        )


def read_log_weights(values: Numbers | None, n: int, what: str = "log_weights") -> Numbers | None:
    """Less the largest. Minus infinity is no weight; NaN and infinity are refused."""
    if values is None:
        return None
    if values.shape != (n,):
        raise ValueError(f"{what} must be one number for each of {n} draws; got {values.shape}.")
    if not is_traced(values):
        bad = np.flatnonzero(~(values < np.inf))
        if len(bad):
            raise ValueError(f"{what} is {values[bad[0]]} at the draw with index {bad[0]}.")
        if values.max() == -np.inf:
            raise ValueError(f"{what} is minus infinity at every draw, so none has any weight.")
    return namespace(values).asarray(values, float) - values.max()


def require_finite_density(log_density: Numbers, log_weights: Numbers | None) -> None:
    """Refuse a density that rules out one of its own draws, unless that has no weight."""
    if is_traced((log_density, log_weights)):
        return
    counted = True if log_weights is None else log_weights > -np.inf
    bad = np.flatnonzero(~np.isfinite(log_density) & counted)
    if len(bad):
        raise ValueError(
            f"The log density is {log_density[bad[0]]} at the draw with index {bad[0]} (and is not "
            f"finite at {len(bad)} draws in all), so these draws cannot come from it."
        )
