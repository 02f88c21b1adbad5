"""A numpyro model as a density on unconstrained sites."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.util import constrain_fn, potential_energy
from numpyro.primitives import Messenger

from jaxkint.posterior.sources.models import Model, Sites


def run_arguments(mcmc: Any) -> tuple[tuple, dict]:
    """The model's arguments in a finished run, which numpyro keeps only in private fields."""
    return tuple(mcmc._args), dict(mcmc._kwargs)


class _KindsOfSite(Messenger):
    """Notes every kind of message. A trace leaves out requests for a key."""

    def __init__(self) -> None:
        super().__init__()
        self.kinds: set[str] = set()

    def process_message(self, msg: dict) -> None:
        self.kinds.add(msg["type"])


class NumpyroModel(Model):
    """What a trace at one draw shows of a model's sites."""

    def __init__(self, model: Callable, args: tuple, kwargs: dict, samples: Sites) -> None:
        super().__init__()
        self.model, self.args, self.kwargs = model, args, kwargs
        self._deterministic: list[str] = []
        self._masked: list[str] = []
        self._plate_depth, seen = 0, _KindsOfSite()
        # An abstract trace costs no compilation, and the data that it closes over stay concrete.
        with seen:
            jax.eval_shape(lambda: self._survey(samples))
        self.require_draws()
        if seen.kinds & {"param", "prng_key", "mutable"}:
            self._require_no_chance()
        if self._masked:
            self._judge_masks()

    def _seeded(self, *args: Any, **kwargs: Any) -> Any:
        return handlers.seed(self.model, 0)(*args, **kwargs)

    def _trace(self, draw: Sites, seed: int = 0) -> dict:
        model = handlers.substitute(handlers.seed(self.model, seed), data=draw)
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def _first(self) -> Sites:
        return {name: jnp.asarray(self.draws[name][0]) for name in self.latent}

    def _survey(self, samples: Sites) -> None:
        def stand_in(site: dict) -> Any:
            name = site["name"]
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(
                    f"The plate {name!r} is subsampled, so the model gives only a random estimate "
                    "of its density. Pass the model with the full data."
                )
            if site["type"] != "sample" or site["is_observed"] or site["fn"].support.is_discrete:
                return None
            if name not in samples:
                raise _missing(name)
            shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
            return site["fn"].support.feasible_like(jnp.zeros(shape))

        traced = handlers.trace(handlers.substitute(self._seeded, substitute_fn=stand_in))
        for name, site in traced.get_trace(*self.args, **self.kwargs).items():
            if site["type"] == "deterministic":
                self._deterministic.append(name)
            elif site["type"] == "sample":
                self._note(name, site, samples)
            if name in samples and (name in self.latent or name in self._deterministic):
                self.keep(name, samples[name], site["value"])

    def _note(self, name: str, site: dict, samples: Sites) -> None:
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
            if not site["infer"].get("enumerate"):
                raise _missing(name, 'mark it with infer={"enumerate": "parallel"}')
            self.summed_out.append(name)
            return
        self.latent[name] = dist.biject_to(law.support).inverse_shape(jnp.shape(site["value"]))
        for layer in _layers(law):
            # NeuTraReparam masks its base law, and adds the model's own priors as factors.
            if isinstance(layer, dist.MaskedDistribution) and not name.endswith("_shared_latent"):
                self._masked += [] if _all_equal(layer._mask, True) else [name]
            if isinstance(layer, dist.ImproperUniform):
                self.improper[name] = "has an improper prior"
                if name.endswith("_unwrapped"):
                    self.improper[name] = "is unwrapped by CircularReparam"
                    self.circular.append(name)

    def _require_no_chance(self) -> None:
        """Refuse a density that depends on the seed: the sampler's own is not known."""
        free = self.unconstrain(self._first())[0]
        if self.log_density(free, 0) != self.log_density(free, 1):
            raise ValueError(
                "The model's density depends on its seed, through a random numpyro.param, a "
                "network's weights that have no prior, or numpyro.prng_key. Give each a prior, or "
                "fix them by sampling from numpyro.handlers.seed(model, 0)."
            )

    def _judge_masks(self) -> None:
        """A masked prior is no fault where it marks missing data."""
        sites = self._trace(self._first())
        data = [s["value"] for s in sites.values() if s["type"] == "sample" and s["is_observed"]]
        observed = np.concatenate([np.zeros(0), *map(np.ravel, data)])
        for name in self._masked:
            law, value = sites[name]["fn"], sites[name]["value"]
            # With obs_mask, the entries that were observed are left as dummies.
            if name.removesuffix("_unobserved") + "_observed" in sites and hasattr(law, "_mask"):
                mask = np.reshape(law._mask, np.shape(law._mask) + (1,) * law.event_dim)
                self.inert[name] = ~np.broadcast_to(mask, self.latent[name])
            elif not np.isin(value, observed).all():
                self.improper.setdefault(name, "has a masked prior")

    def unconstrain(self, draw: Sites) -> tuple[Sites, Sites]:
        sites = self._trace(draw)
        supports = {name: sites[name]["fn"].support for name in draw}
        free = {name: dist.biject_to(supports[name]).inv(draw[name]) for name in draw}
        gaps = {name: _gap_to_bounds(supports[name], draw[name]) for name in draw}
        for name, dummy in self.inert.items():
            free[name] = jnp.where(dummy, 0, free[name])
            gaps[name] = (
                jnp.where(dummy, jnp.inf, gaps[name])
                if dummy.shape == gaps[name].shape
                else gaps[name]
            )
        return free, gaps

    def constrain(self, free: Sites) -> Sites:
        sites = constrain_fn(self._seeded, self.args, self.kwargs, free, True)
        # None is fixed where it may use a summed-out site.
        return {
            n: sites[n] for n in [*self.latent, *([] if self.summed_out else self._deterministic)]
        }

    def log_density(self, free: Sites, seed: int = 0) -> Any:
        model = handlers.seed(self.model, seed)
        if self.summed_out:
            from numpyro.contrib.funsor import config_enumerate, enum

            model = enum(config_enumerate(model), -self._plate_depth - 1)
        return -potential_energy(model, self.args, self.kwargs, free, enum=bool(self.summed_out))


def _missing(name: str, if_latent: str = "include its draws") -> ValueError:
    return ValueError(
        f"The model samples {name!r}, which is neither observed nor in the draws. If it is the "
        f"data, pass it in model_args or model_kwargs; if it is latent, {if_latent}."
    )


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
