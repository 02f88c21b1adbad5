"""The draws of numpyro models, from a finished run or from saved draws."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.integrand import in_enough_precision
from jaxkint.posterior.sources.draws import Draws, Run
from jaxkint.posterior.sources.models import (
    ROUND_TRIP,
    Sites,
    model_draws,
    read_saved,
    require_inside,
)
from jaxkint.posterior.sources.sites import NumpyroModel, run_arguments
from jaxkint.results.status import Flag, Status

_WELL_INSIDE = 10.0
# The sampler's own energy may differ from ours by this share, as a long float32 sum can, and by
# this many times what a change of a few roundings in the draw does.
_SAME_ENERGY, _ROUNDINGS = 1e-3, 10
_NEIGHBOURS = 32


def read_run(mcmc: Any, model_args: tuple | None, model_kwargs: dict | None) -> Draws:
    """The draws of a finished ``numpyro.infer.MCMC``."""
    _require_finished(mcmc)
    args, kwargs = run_arguments(mcmc)
    args = args if model_args is None else tuple(model_args)
    kwargs = kwargs if model_kwargs is None else model_kwargs
    samples, extra = jax.device_get((mcmc.get_samples(True), mcmc.get_extra_fields(True)))
    recorded = [np.ravel(rows) for name, rows in extra.items() if name.endswith("diverging")]
    run = Run(diverging=np.any(recorded, axis=0) if recorded else None)
    # A Gibbs step is the user's own code, and keeps its sites constrained.
    gibbs = hasattr(mcmc.last_state, "block_states")
    own = model_args is None and model_kwargs is None and not gibbs

    def read(samples: Sites) -> Draws:
        model = NumpyroModel(mcmc.sampler.model, args, kwargs, samples)
        free, outside, edge = model.free_draws()
        raw = {name: extra[f"z.{name}"] for name in model.latent if f"z.{name}" in extra and own}
        misread = _misread_sites(mcmc, free, samples) if own else []
        misread += [name for name in model.latent if outside[name].any() and name not in misread]
        if own and set(misread) - set(raw):
            raw = _undo_postprocessing(mcmc, samples, misread) | raw
        for name, values in raw.items():
            free[name] = np.reshape(values, free[name].shape)
            outside[name] = edge[name] = np.zeros_like(edge[name])
        for name in set(misread) - set(raw):
            outside[name] = outside[name] if outside[name].any() else np.ones_like(outside[name])
        require_inside(outside, _raw_draws_remedy(model))
        draws = model_draws(model, run, free, edge, redo=bool(misread))
        if own and hasattr(mcmc.last_state, "potential_energy"):
            _require_same_density(draws, model, mcmc.last_state)
        return dataclasses.replace(draws, from_sampler=own)

    draws = in_enough_precision(read, samples)
    if hasattr(mcmc.last_state, "hmc_state") and not recorded:
        note = Flag(0), 'divergences are unknown without extra_fields=("hmc_state.diverging",)'
        status = Status(draws.status.code, (*draws.status.details, note))
        return dataclasses.replace(draws, status=status)
    return draws


def read_samples(
    model: Callable, samples: Any, model_args: tuple, model_kwargs: dict | None
) -> Draws:
    """Saved draws of a numpyro model."""
    if not isinstance(model_args, tuple | list):
        raise TypeError("model_args must be a tuple: for one argument, write model_args=(x,).")
    sites, run = read_saved(samples)

    def read(sites: Sites) -> Draws:
        traced = NumpyroModel(model, tuple(model_args), model_kwargs or {}, sites)
        free, outside, edge = traced.free_draws()
        require_inside(outside, _raw_draws_remedy(traced))
        return model_draws(traced, run, free, edge)

    return in_enough_precision(read, sites)


def _require_finished(mcmc: Any) -> None:
    if not hasattr(mcmc, "get_samples"):
        raise TypeError(
            f"mcmc must be a numpyro MCMC; got {type(mcmc).__name__}. For saved draws use "
            "jk.from_model(model, samples), and for PyMC's jk.from_pymc(idata, model)."
        )
    if mcmc.last_state is None:
        raise ValueError("This MCMC has no draws yet: call mcmc.run first.")
    steps = getattr(getattr(mcmc.last_state, "hmc_state", mcmc.last_state), "i", np.inf)
    if mcmc.post_warmup_state is mcmc.last_state and np.max(steps) == mcmc.num_warmup:
        raise ValueError("This MCMC has only warmed up, and has no draws yet: call mcmc.run too.")
    if getattr(mcmc.sampler, "model", None) is None:
        raise ValueError(
            "This MCMC ran on a potential function and not on a model. Use jk.from_draws("
            'mcmc.get_samples(True), lambda draw: -potential_fn(draw), axes=("chain", "draw")).'
        )


def _raw_draws_remedy(model: NumpyroModel) -> str:
    fields = ", ".join(f'"z.{site}"' for site in model.latent)
    return (
        "If that support depends on another site, numpyro may have stored them wrongly: run the "
        f"sampler with extra_fields=({fields},) and use jk.from_numpyro."
    )


def _require_same_density(draws: Draws, model: NumpyroModel, state: Any) -> None:
    """The sampler kept the energy of its last draw, which ours must match."""
    last = model.flatten(jax.device_get(state.z))[:1]
    nudges = np.random.default_rng(0).normal(size=(_NEIGHBOURS, last.shape[1]))
    near = last + 4 * np.finfo(last.dtype).eps * (1 + abs(last)) * nudges
    ours = -draws.source.density(near)[0]  # type: ignore[misc]
    theirs = np.ravel(state.potential_energy)[0]
    if abs(ours.mean() - theirs) > _SAME_ENERGY * (10 + abs(theirs)) + _ROUNDINGS * np.ptp(ours):
        raise ValueError(
            f"The sampler's last draw had the potential energy {theirs:.6g}, but the model now "
            f"gives it {ours.mean():.6g}. Its data or a global variable changed since the run, or "
            "it uses random numbers of its own."
        )


def _misread_sites(mcmc: Any, free: Sites, samples: Sites) -> list[str]:
    """The sites whose last stored draw is not the sampler's last state.

    numpyro can miss that a support depends on another site, and then stores wrong values.
    """
    state: Any = getattr(mcmc.last_state, "z", None)
    misread = []
    for name, values in free.items() if isinstance(state, dict) else ():
        last = values.reshape(*samples[name].shape[:2], np.size(state[name]) // len(samples[name]))
        true = np.reshape(state[name], last[:, -1].shape)
        same = abs(last[:, -1] - true) <= ROUND_TRIP * (1 + abs(true))
        if np.any(~same & (abs(true) < _WELL_INSIDE)):
            misread.append(name)
    return misread


def _undo_postprocessing(mcmc: Any, samples: Sites, misread: list[str]) -> Sites:
    """The raw draws of those `misread` sites that inverting the sampler's transforms recovers."""
    try:
        stored = {name: samples[name] for name in misread}
        raw = jax.device_get(mcmc.sampler.postprocess_fn(*run_arguments(mcmc))(stored, invert=True))
    except (TypeError, ValueError, jax.errors.UnexpectedTracerError):  # fmt: skip
        return {}
    wrong = _misread_sites(mcmc, raw, samples)
    return {name: a for name, a in raw.items() if name not in wrong and np.isfinite(a).all()}
