"""The draws of a PyMC model, with the JAX functions that PyMC makes of it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkint.posterior.sources.draws import Draws
from jaxkint.posterior.sources.labelled import is_labelled, read_labelled
from jaxkint.posterior.sources.models import Model, Sites, model_draws, read_saved, require_inside

# The sampler's stored log densities are ours if they agree to this.
_SAME_DENSITY = 1e-4


def read_pymc(idata: Any, model: Any) -> Draws:
    """From ArviZ data, and the model that was sampled or else the one in context."""
    import pymc as pm

    if isinstance(idata, pm.Model):
        raise TypeError("The draws come first: jk.from_pymc(idata, model).")
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not isinstance(model, pm.Model):
        raise TypeError(
            "from_pymc needs the PyMC model: pass it as model, or call this inside `with model:`."
        )
    sites, run = read_saved(idata, model.coords)
    with _own_settings():
        translated = PymcModel(model, sites)
        free, outside, edge = translated.free_draws()
        require_inside(outside, "Are they this model's?")
        draws = model_draws(translated, run, free, edge)
    return dataclasses.replace(draws, from_sampler=_has_these_values(idata, draws.log_density))


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """PyMC's precision. Importing its JAX back end changes global settings, which are put back."""
    import pytensor

    double, flags = jax.config.read("jax_enable_x64"), os.environ.get("XLA_FLAGS", "")
    import pymc.sampling.jax  # noqa: F401

    jax.config.update("jax_enable_x64", double)
    os.environ["XLA_FLAGS"] = flags
    with jax.enable_x64(pytensor.config.floatX == "float64"):
        yield


def _has_these_values(idata: Any, values: np.ndarray) -> bool:
    """Whether the sampler recorded this very density. Some of PyMC's samplers store minus it."""
    statistics = getattr(idata, "sample_stats", None) if is_labelled(idata) else None
    if statistics is None or "lp" not in statistics.data_vars:
        return False
    stored = read_labelled(idata)[2](statistics["lp"], "lp")
    return stored.shape == values.shape and np.abs(abs(stored) - abs(values)).max() < _SAME_DENSITY


class PymcModel(Model):
    """A model's free variables are its latent sites."""

    def __init__(self, model: Any, samples: Sites) -> None:
        from pytensor.graph.replace import clone_replace

        super().__init__()
        variables = model.free_RVs
        for variable in variables:
            self._note(variable, model.rvs_to_transforms[variable], samples)
        self._types = [variable.dtype for variable in variables]
        self._names = [variable.name for variable in [*variables, *model.deterministics]]

        inputs = [variable.type() for variable in variables]
        transforms = [model.rvs_to_transforms[variable] for variable in variables]
        free = [
            v if transform is None else transform.forward(v, *v.owner.inputs)
            for v, transform in zip(variables, transforms, strict=True)
        ]
        # Not graph_replace, as a variable must be cut off from its parents too.
        free = clone_replace(free, dict(zip(variables, inputs, strict=True)))
        self._unconstrain = _in_jax(inputs, free)
        sites = model.replace_rvs_by_values([*variables, *model.deterministics])
        self._constrain = _in_jax(model.value_vars, sites)
        self._log_density = _in_jax(model.value_vars, [model.logp()])

        shapes = {v.name: np.shape(samples[v.name]) for v in variables}
        draw = {
            v.name: jax.ShapeDtypeStruct(shapes[v.name][len(shapes[v.name]) - v.ndim :], v.dtype)
            for v in variables
        }
        self.latent = dict.fromkeys(draw, ())
        unconstrained = jax.eval_shape(self.unconstrain, draw)[0]
        self.latent = {name: unconstrained[name].shape for name in draw}
        values = jax.eval_shape(self.constrain, unconstrained)
        for name in self._names:
            if name in samples:
                self.keep(name, samples[name], values[name])
        self.require_draws()

    def _note(self, variable: Any, transform: Any, samples: Sites) -> None:
        name, kind = variable.name, getattr(transform, "name", "")
        if np.dtype(variable.dtype).kind != "f":
            raise ValueError(
                f"The variable {name!r} is discrete, and the weights need a density on continuous "
                "space. Sum it out of the model, as pm.Mixture does."
            )
        if name not in samples:
            raise ValueError(
                f"The model's free variable {name!r} is not in the draws. If it is the data, give "
                "it observed values; if not, sample again without leaving it out of var_names."
            )
        if getattr(variable.owner.op, "name", "") in ("flat", "half_flat"):
            self.improper[name] = "has an improper prior"
        if "LKJ" in type(variable.owner.op).__name__.upper():
            self.improper[name] = "has an LKJ prior, which PyMC does not normalise correctly"
        if kind in ("ordered", "chain", "sumto1"):
            self.improper[name] = "has a prior that its transform cuts off"
        if kind == "circular":
            self.improper[name] = "is an unwrapped angle"
            self.circular.append(name)

    def _ordered(self, sites: Sites) -> list[Any]:
        return [sites[n].astype(dtype) for n, dtype in zip(self.latent, self._types, strict=True)]

    def unconstrain(self, draw: Sites) -> tuple[Sites, Sites]:
        free = dict(zip(self.latent, self._unconstrain(*self._ordered(draw)), strict=True))
        return free, {name: jnp.where(jnp.isnan(a), -jnp.inf, jnp.inf) for name, a in free.items()}

    def constrain(self, free: Sites) -> Sites:
        return dict(zip(self._names, self._constrain(*self._ordered(free)), strict=True))

    def log_density(self, free: Sites) -> Any:
        return self._log_density(*self._ordered(free))[0]


def _in_jax(inputs: list, outputs: list) -> Callable:
    from pymc.sampling.jax import get_jaxified_graph

    try:
        return get_jaxified_graph(inputs, outputs)
    except NotImplementedError as error:
        raise ValueError(
            f"PyMC cannot translate this model to JAX ({error}). Pass its unconstrained draws to "
            "jk.from_draws, with model.compile_logp() and scores=model.compile_dlogp()."
        ) from error
