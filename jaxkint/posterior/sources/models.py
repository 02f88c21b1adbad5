"""From a model with named sites, and its constrained draws, to unconstrained ones."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkint.inputs.numbers import as_numbers, require_finite
from jaxkint.posterior.sources.batches import Batched, differentiated
from jaxkint.posterior.sources.draws import (
    Draws,
    Run,
    Source,
    read_log_weights,
    require_finite_density,
    require_size,
)
from jaxkint.posterior.sources.labelled import is_labelled, read_labelled
from jaxkint.results.status import Flag, Status, flag_if

type Sites = dict[str, Any]
#: A transform and its inverse agree to this in float32, even close to a bound.
ROUND_TRIP = 0.02
# An angle that stays this close to its mean, in radians, may be treated as a real number.
_MAX_SWING = 2.0


class Model(abc.ABC):
    """One model with its data.

    Attributes
    ----------
    latent
        The unconstrained shape of each continuous latent site, in the model's order.
    inert
        For some of those, the entries that the density does not depend on.
    draws
        The given draws of the latent and deterministic sites, chain after chain.
    chains
        The length of each chain, if the draws had an axis for them.
    improper
        Why the density's integral is not the evidence, by site.
    circular
        The latent sites that are angles.
    summed_out
        The discrete sites that the density sums over.
    """

    def __init__(self) -> None:
        self.latent: dict[str, tuple[int, ...]] = {}
        self.inert: dict[str, np.ndarray] = {}
        self.draws: Sites = {}
        self.chains: tuple[int, ...] = ()
        self.improper: dict[str, str] = {}
        self.circular: list[str] = []
        self.summed_out: list[str] = []

    @abc.abstractmethod
    def log_density(self, free: Sites) -> Any:
        """The log joint with the Jacobian, at one unconstrained draw."""

    @abc.abstractmethod
    def constrain(self, free: Sites) -> Sites:
        """The latent sites of one unconstrained draw, and the deterministic ones that it fixes."""

    @abc.abstractmethod
    def unconstrain(self, draw: Sites) -> tuple[Sites, Sites]:
        """One draw's unconstrained sites, and how far each is inside its bounds, in roundings."""

    def keep(self, name: str, values: Any, value: Any) -> None:
        """Store a site's draws as rows. `value` has the structure and the shapes of one draw."""

        def rows(one: Any, many: Any) -> np.ndarray:
            array, shape = np.asarray(many), jnp.shape(one)
            array = array if array.dtype.kind in "biufc" else as_numbers(many, f"The site {name!r}")
            leading = array.shape[: max(array.ndim - len(shape), 0)]
            if len(leading) not in (1, 2) or array.shape[len(leading) :] != shape:
                raise ValueError(
                    f"The site {name!r} has shape {shape} in the model, but its draws have "
                    f"{array.shape}."
                )
            if name in self.latent:
                self.chains = leading[-1:] * math.prod(leading[:-1])
            return np.array(array.reshape(math.prod(leading), *shape))

        self.draws[name] = jax.tree.map(rows, value, values)

    def require_draws(self) -> None:
        """Refuse latent draws that are missing, uneven or not finite."""
        if not sum(map(math.prod, self.latent.values())):
            raise ValueError("The model has no continuous latent site.")
        lengths = {name: len(self.draws[name]) for name in self.latent}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The sites have different numbers of draws: {lengths}.")
        for name in self.latent:
            require_finite(self.draws[name], f"The site {name!r}")

    def free_draws(self) -> tuple[Sites, Sites, Sites]:
        """Each site's unconstrained draws, which are outside its support, and which on its edge.

        A support may depend on other sites, so the model is run draw by draw.
        """

        def one(draw: Sites) -> tuple[Sites, Sites, Sites]:
            free, gaps = self.unconstrain(draw)
            outside = {name: jnp.any(gaps[name] < -1) for name in draw}
            edge = {n: jnp.any(gaps[n] <= 1) | ~jnp.isfinite(free[n]).all() for n in draw}
            return free, outside, edge

        latent = {name: 1.0 * self.draws[name] for name in self.latent}
        return Batched(one, latent, "transforms")(latent)

    def _active(self) -> np.ndarray:
        masks = [self.inert.get(name, np.zeros(shape, bool)) for name, shape in self.latent.items()]
        return ~np.concatenate([mask.ravel() for mask in masks])

    def flatten(self, free: Sites) -> np.ndarray:
        """Many unconstrained draws as the rows of one array."""
        n = max(np.size(free[name]) // max(math.prod(s), 1) for name, s in self.latent.items())
        parts = [np.reshape(free[name], (n, math.prod(s))) for name, s in self.latent.items()]
        return np.concatenate(parts, axis=1).compress(self._active(), axis=1)

    def unflatten(self, vector: Any) -> Sites:
        """One such row as sites."""
        if self.inert:
            vector = jnp.zeros(len(self._active()), vector.dtype).at[self._active()].set(vector)
        parts = jnp.split(vector, np.cumsum([math.prod(s) for s in self.latent.values()])[:-1])
        return {n: a.reshape(s) for (n, s), a in zip(self.latent.items(), parts, strict=True)}


def read_saved(samples: Any, coords: Mapping | None = None) -> tuple[Sites, Run]:
    """The draws by site, and what was recorded of their run. `coords` are the model's own."""
    if is_labelled(samples) and not hasattr(samples, "dtype"):
        return read_labelled(samples, coords)[:2]
    if isinstance(samples, Mapping):
        return dict(samples), Run()
    if isinstance(samples, list | tuple) and {isinstance(c, Mapping) for c in samples} == {True}:
        joined = {
            name: jax.tree.map(lambda *parts: np.concatenate(parts), *(c[name] for c in samples))
            for name in samples[0]
        }
        return joined, Run(tuple(len(jax.tree.leaves(dict(chain))[0]) for chain in samples))
    raise TypeError(
        "samples must be a dict of arrays by site, a list of such dicts, or ArviZ data with a "
        f"posterior group; got {type(samples).__name__}."
    )


def model_draws(model: Model, run: Run, free: Sites, edge: Sites, *, redo: bool = False) -> Draws:
    """From the unconstrained draws, and those on an `edge`. With `redo`, stored sites are wrong."""
    can_reweight = True
    for name in model.circular:
        centre = np.angle(np.exp(1j * free[name]).mean(0))
        swing = (free[name] - centre + np.pi) % (2 * np.pi) - np.pi
        free[name] = (centre + swing).astype(free[name].dtype)
        can_reweight &= bool(np.abs(swing).max() < _MAX_SWING)
    points = model.flatten(free)
    require_size(*points.shape)
    log_weights = read_log_weights(run.log_weights, len(points))
    # A draw that was rounded onto its bound goes to the furthest place that the others reach.
    finite = np.isfinite(points)
    low, high = points.min(0, where=finite, initial=0), points.max(0, where=finite, initial=0)
    points = np.clip(np.nan_to_num(points), low, high)
    points = points.astype(jax.dtypes.canonicalize_dtype(points.dtype))

    density, values, scores = differentiated(
        lambda x: model.log_density(model.unflatten(x)), points
    )
    rounded = np.any(list(edge.values()), axis=0)
    least = np.min(values, where=np.isfinite(values), initial=0)
    values = np.where(rounded & ~np.isfinite(values), least, values)
    require_finite_density(values, log_weights)
    scores = scores if scores is not None and np.isfinite(scores).all() else None

    constrain = Batched(lambda x: model.constrain(model.unflatten(x)), points, "sites")
    computed = {name: a for name, a in constrain(points).items() if name not in model.inert}
    sites = model.draws | {n: a for n, a in computed.items() if redo or n not in model.draws}
    # A stored site that the model does not reproduce is random, or was made with other data.
    fixed = [
        name
        for name, found in computed.items()
        if name in model.latent or jax.tree.all(jax.tree.map(_agree, found, sites[name]))
    ]

    on_bound = ", ".join(f"{a.sum()} draws of {name!r}" for name, a in edge.items() if a.any())
    improper = ", ".join(f"{name!r} {why}" for name, why in model.improper.items())
    source = Source(
        density,
        float(np.finfo(values.dtype).eps),
        evidence_faults=((Flag.IMPROPER, improper),) if improper else (),
        summed_out=tuple(model.summed_out),
    )
    return Draws(
        sites,
        points,
        values,
        scores,
        lambda new: {name: a for name, a in constrain(new).items() if name in fixed},
        source,
        Status(flag_if(rounded.any(), Flag.ON_BOUND), ((Flag.ON_BOUND, on_bound),)),
        dataclasses.replace(run, chains=run.chains or model.chains, log_weights=log_weights),
        scored=None if scores is None else density,
        can_reweight=can_reweight,
    )


def require_inside(outside: Sites, remedy: str) -> None:
    """Refuse draws that lie outside their site's support."""
    for name, rows in outside.items():
        if rows.any():
            raise ValueError(
                f"{rows.sum()} stored draws of {name!r} do not fit its support. {remedy}"
            )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays differ by no more than rounding, beside their spread over the draws."""
    with np.errstate(all="ignore"):
        gap, spread = 1.0 * first - second, np.std(second, axis=0) + 1e-3 * np.abs(second).mean(0)
        noise, shift = gap.std(0), np.abs(gap.mean(0)) * len(gap) ** 0.5 / 4
        return bool(np.all(np.maximum(noise, shift) <= ROUND_TRIP * spread))
