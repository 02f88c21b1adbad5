"""A numpyro model as a density on unconstrained vectors. Only this file knows numpyro's insides."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.util import constrain_fn, potential_energy

from jaxkint.inputs.numbers import as_numbers, require_finite
from jaxkint.posterior.sources.batches import batched

Sites = dict[str, np.ndarray]


def run_arguments(mcmc: Any) -> tuple[tuple, dict]:
    """The model's arguments in a finished run, which numpyro keeps only in private fields."""
    return tuple(mcmc._args), dict(mcmc._kwargs)


class Model:
    """One model with its data, and what a trace at one draw shows of its sites.

    Attributes
    ----------
    latent
        The unconstrained shape of each continuous latent site, in the model's order.
    draws
        The given draws of the latent and deterministic sites, chain after chain.
    chains
        The length of each chain, if the draws had an axis for them.
    improper
        Why the density's integral is not the evidence, by site.
    """

    def __init__(self, model: Callable, args: tuple, kwargs: dict, samples: Sites) -> None:
        self.args, self.kwargs = args, kwargs
        self.model = model
        self.latent: dict[str, tuple[int, ...]] = {}
        self.improper: dict[str, str] = {}
        self.circular: list[str] = []
        self.deterministic: list[str] = []
        self.draws: Sites = {}
        self._summed_out: list[str] = []
        self._plate_depth = 0
        # An abstract trace costs no compilation, and the data that it closes over stay concrete.
        jax.eval_shape(lambda: self._survey(samples))
        if not self.latent:
            raise ValueError("The model has no continuous latent site.")
        lengths = {name: len(self.draws[name]) for name in self.latent}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The sites have different numbers of draws: {lengths}.")
        name = next(iter(self.latent))
        leading = np.shape(samples[name])[: np.ndim(samples[name]) - self.draws[name].ndim + 1]
        self.chains = leading[1:] * leading[0] if len(leading) == 2 else ()

    def _seeded(self, *args: Any, **kwargs: Any) -> Any:
        return handlers.seed(self.model, 0)(*args, **kwargs)

    def _survey(self, samples: Sites) -> None:
        def stand_in(site: dict) -> Any:
            name = site["name"]
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(
                    f"The plate {name!r} is subsampled, so the model gives only a random estimate "
                    "of its density. Pass the model with the full data."
                )
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if site["fn"].support.is_discrete:
                return None
            if name not in samples:
                raise _missing(name)
            shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
            return site["fn"].support.feasible_like(jnp.zeros(shape))

        traced = handlers.trace(handlers.substitute(self._seeded, substitute_fn=stand_in))
        sites = traced.get_trace(*self.args, **self.kwargs)
        has_data = any(s["type"] == "sample" and s["is_observed"] for s in sites.values())
        for name, site in sites.items():
            if site["type"] == "deterministic":
                self.deterministic.append(name)
            elif site["type"] == "sample":
                self._note(name, site, samples, has_data)
            else:
                continue
            if name in samples and (name in self.latent or name in self.deterministic):
                self.draws[name] = _rows(samples[name], jnp.shape(site["value"]), name)
        for name in self.latent:
            require_finite(self.draws[name], f"The site {name!r}")

    def _note(self, name: str, site: dict, samples: Sites, has_data: bool) -> None:
        law = site["fn"]
        depths = [-frame.dim for frame in site["cond_indep_stack"] if frame.dim is not None]
        self._plate_depth = max([self._plate_depth, *depths])
        if site["scale"] is not None and not _all_equal(site["scale"], 1):
            self.improper[name] = "is scaled"
        if site["is_observed"]:
            return
        if law.support.is_discrete:
            if name in samples:
                raise ValueError(
                    f"The discrete site {name!r} was sampled, and the weights need a density on "
                    "continuous space. Enumerate it instead, and leave it out of the draws."
                )
            if not law.has_enumerate_support or not (has_data or site["infer"].get("enumerate")):
                raise _missing(name)
            self._summed_out.append(name)
            return
        self.latent[name] = dist.biject_to(law.support).inverse_shape(jnp.shape(site["value"]))
        for layer in _layers(law):
            if isinstance(layer, dist.MaskedDistribution) and not _all_equal(layer._mask, True):
                self.improper[name] = "has a masked prior"
            if isinstance(layer, dist.ImproperUniform):
                self.improper[name] = "has an improper prior"
                if name.endswith("_unwrapped"):
                    self.improper[name] = "is unwrapped by CircularReparam"
                    self.circular.append(name)

    def flatten(self, sites: Sites) -> np.ndarray:
        """Unconstrained sites as rows of one array."""
        parts = [
            np.reshape(sites[name], (-1, math.prod(shape))) for name, shape in self.latent.items()
        ]
        return np.concatenate(parts, axis=1)

    def _unflatten(self, vector: Any) -> dict[str, Any]:
        ends = np.cumsum([math.prod(shape) for shape in self.latent.values()])
        parts = jnp.split(vector, ends[:-1])
        return {
            name: part.reshape(self.latent[name])
            for name, part in zip(self.latent, parts, strict=True)
        }

    def unconstrain(self) -> tuple[Sites, Sites, Sites]:
        """For each draw: its unconstrained sites, whether each is in its support, and on its edge.

        A support may depend on other sites, so the model is traced draw by draw.
        """

        def one(draw: dict[str, Any]) -> tuple[dict, dict, dict]:
            traced = handlers.trace(handlers.substitute(self._seeded, data=draw))
            sites = traced.get_trace(*self.args, **self.kwargs)
            supports = {name: sites[name]["fn"].support for name in draw}
            free = {name: dist.biject_to(supports[name]).inv(draw[name]) for name in draw}
            gaps = {name: _gap_to_bounds(supports[name], draw[name]) for name in draw}
            outside = {name: jnp.any(gaps[name] < -1) for name in draw}
            edge = {
                name: jnp.any(gaps[name] <= 1) | ~jnp.isfinite(free[name]).all() for name in draw
            }
            return free, outside, edge

        latent = {name: self.draws[name] for name in self.latent}
        return batched(one, latent, "transforms")(latent)

    def constrainer(self, example: np.ndarray) -> Callable:
        """From unconstrained points to the latent sites, and the deterministic ones they fix."""
        # None is fixed where it may use a summed-out site.
        names = [*self.latent, *([] if self._summed_out else self.deterministic)]

        def one(vector: Any) -> dict[str, Any]:
            sites = constrain_fn(
                self._seeded, self.args, self.kwargs, self._unflatten(vector), True
            )
            return {name: sites[name] for name in names}

        return batched(one, example, "sites")

    def log_density(self) -> Callable:
        """The log joint with the Jacobian, as a function of one unconstrained point."""
        model = self._seeded
        if self._summed_out:
            from numpyro.contrib.funsor import config_enumerate, enum

            model = enum(config_enumerate(model), -self._plate_depth - 1)

        def log_density(vector: Any) -> Any:
            sites = self._unflatten(vector)
            return -potential_energy(
                model, self.args, self.kwargs, sites, enum=bool(self._summed_out)
            )

        return log_density


def _missing(name: str) -> ValueError:
    return ValueError(
        f"The model samples {name!r}, which is neither observed nor in the draws. If it is the "
        "data, pass it in model_args or model_kwargs; if it is latent, include its draws."
    )


def _rows(values: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """One row a draw, whether or not the chains have their own axis."""
    array = np.asarray(values)
    array = array if array.dtype.kind in "biuf" else as_numbers(values, f"The site {name!r}")
    leading = array.ndim - len(shape)
    if leading not in (1, 2) or array.shape[leading:] != shape:
        raise ValueError(
            f"The site {name!r} has shape {shape} in the model, but its draws have {array.shape}."
        )
    return np.array(array.reshape(math.prod(array.shape[:leading]), *shape))


def _layers(law: Any) -> Iterator[Any]:
    while law is not None:
        yield law
        law = getattr(law, "base_dist", None)


def _all_equal(value: Any, expected: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and bool(np.all(np.asarray(value) == expected))


def _gap_to_bounds(support: Any, value: Any) -> Any:
    """The distance to the nearer bound of a box or a simplex, in roundings; negative outside."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    info = jnp.finfo(jnp.result_type(value, float))
    lower = 0.0 if support is dist.constraints.simplex else getattr(support, "lower_bound", None)
    gap = jnp.full(jnp.shape(value), jnp.inf)
    for sign, bound in ((1, lower), (-1, getattr(support, "upper_bound", None))):
        if bound is not None:
            finite = jnp.where(jnp.isfinite(bound), bound, 0)
            gap = jnp.minimum(
                gap, sign * (value - bound) / (2 * (info.eps * jnp.abs(finite) + info.tiny))
            )
    return gap
