"""The draws of numpyro models, from a finished run or from saved draws."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxkint.posterior.sources.batches import differentiated
from jaxkint.posterior.sources.draws import Draws, Source, require_finite_density, require_size
from jaxkint.posterior.sources.saved import read_saved
from jaxkint.results.status import Flag, Status, flag_if

if TYPE_CHECKING:
    from jaxkint.posterior.sources.sites import Model, Sites

# A transform and its inverse agree to this in float32, even close to a bound.
_ROUND_TRIP = 0.02
_WELL_INSIDE = 10.0
# An angle that stays this close to its mean, in radians, may be treated as a real number.
_MAX_SWING = 2.0


def read_run(mcmc: Any, model_args: tuple | None, model_kwargs: dict | None) -> Draws:
    """The draws of a finished ``numpyro.infer.MCMC``."""
    from jaxkint.posterior.sources.sites import Model, run_arguments

    if not hasattr(mcmc, "get_samples"):
        raise TypeError(
            f"mcmc must be a numpyro MCMC; got {type(mcmc).__name__}. For saved draws use "
            "jk.from_model(model, samples)."
        )
    if mcmc.last_state is None:
        raise ValueError("This MCMC has no draws yet: call mcmc.run first.")
    if getattr(mcmc.sampler, "model", None) is None:
        raise ValueError(
            "This MCMC ran on a potential function and not on a model. Use "
            "jk.from_draws(mcmc.get_samples(), lambda draw: -potential_fn(draw))."
        )
    own = model_args is None and model_kwargs is None
    args, kwargs = run_arguments(mcmc)
    args, kwargs = (
        (args if model_args is None else model_args),
        (kwargs if model_kwargs is None else model_kwargs),
    )
    samples, extra = jax.device_get((mcmc.get_samples(True), mcmc.get_extra_fields(True)))
    model = Model(mcmc.sampler.model, tuple(args), kwargs, samples)
    free, outside, edge = model.unconstrain()

    raw = {name: extra[f"z.{name}"] for name in model.latent if f"z.{name}" in extra}
    misread = _misread_sites(mcmc, free, samples) if own else []
    misread += [name for name in model.latent if outside[name].any() and name not in misread]
    if own and set(misread) - set(raw):
        raw = _undo_postprocessing(mcmc, samples, misread) | raw
    for name, values in raw.items():
        free[name] = np.reshape(values, free[name].shape)
        outside[name] = edge[name] = np.zeros_like(edge[name])
    for name in set(misread) - set(raw):
        outside[name] = outside[name] if outside[name].any() else np.ones_like(outside[name])
    divergences = int(np.sum(extra.get("diverging", 0)))
    return _draws(model, free, outside, edge, divergences, from_sampler=own, redo=bool(misread))


def read_samples(
    model: Callable, samples: Any, model_args: tuple, model_kwargs: dict | None
) -> Draws:
    """Saved draws of a numpyro model."""
    from jaxkint.posterior.sources.sites import Model

    if not isinstance(model_args, tuple | list):
        raise TypeError("model_args must be a tuple: for one argument, write model_args=(x,).")
    draws, divergences = read_saved(samples)
    traced = Model(model, tuple(model_args), model_kwargs or {}, draws)
    return _draws(traced, *traced.unconstrain(), divergences, from_sampler=False, redo=False)


def _misread_sites(mcmc: Any, free: "Sites", samples: "Sites") -> list[str]:
    """The sites whose last stored draw is not the sampler's last state.

    numpyro can miss that a support depends on another site, and then stores wrong values.
    """
    state: Any = getattr(mcmc.last_state, "z", None)
    misread = []
    for name, values in free.items() if isinstance(state, dict) else ():
        last = values.reshape(*samples[name].shape[:2], -1)[:, -1]
        true = np.reshape(state[name], last.shape)
        if np.any(
            ~(np.abs(last - true) <= _ROUND_TRIP * (1 + np.abs(true)))
            & (np.abs(true) < _WELL_INSIDE)
        ):
            misread.append(name)
    return misread


def _undo_postprocessing(mcmc: Any, samples: "Sites", misread: list[str]) -> "Sites":
    """The raw draws of those `misread` sites that inverting the sampler's transforms recovers."""
    from jaxkint.posterior.sources.sites import run_arguments

    try:
        stored = {name: samples[name] for name in misread}
        raw = jax.device_get(mcmc.sampler.postprocess_fn(*run_arguments(mcmc))(stored, invert=True))
    except (TypeError, ValueError, jax.errors.UnexpectedTracerError):
        return {}
    wrong = _misread_sites(mcmc, raw, samples)
    return {name: a for name, a in raw.items() if name not in wrong and np.isfinite(a).all()}


def _draws(
    model: "Model",
    free: "Sites",
    outside: "Sites",
    edge: "Sites",
    divergences: int,
    *,
    from_sampler: bool,
    redo: bool,
) -> Draws:
    for name, rows in outside.items():
        if rows.any():
            fields = ", ".join(f'"z.{site}"' for site in model.latent)
            raise ValueError(
                f"{rows.sum()} stored draws of {name!r} do not fit its support. If that support "
                "depends on another site, numpyro may have stored them wrongly: run the sampler "
                f"with extra_fields=({fields},) and use jk.from_numpyro."
            )
    can_reweight = True
    for name in model.circular:
        centre = np.angle(np.exp(1j * free[name]).mean(0))
        swing = (free[name] - centre + np.pi) % (2 * np.pi) - np.pi
        free[name] = (centre + swing).astype(free[name].dtype)
        can_reweight &= bool(np.abs(swing).max() < _MAX_SWING)
    points = model.flatten(free)
    require_size(*points.shape)
    # A draw that was rounded onto its bound goes to the furthest place that the others reach.
    finite = np.isfinite(points)
    low, high = points.min(0, where=finite, initial=0), points.max(0, where=finite, initial=0)
    points = np.clip(np.nan_to_num(points), low, high).astype(
        jax.dtypes.canonicalize_dtype(points.dtype)
    )

    density, values, scores = differentiated(model.log_density(), points)
    rounded = np.any(list(edge.values()), axis=0)
    values = np.where(
        rounded & ~np.isfinite(values), np.min(values, where=np.isfinite(values), initial=0), values
    )
    require_finite_density(values)
    constrain = model.constrainer(points)
    computed = constrain(points)
    sites = model.draws | {n: a for n, a in computed.items() if redo or n not in model.draws}
    # A stored site that the model does not reproduce is random, or was made with other data.
    fixed = [n for n, a in computed.items() if n in model.latent or _agree(a, sites[n])]

    on_bound = ", ".join(f"{a.sum()} draws of {name!r}" for name, a in edge.items() if a.any())
    improper = ", ".join(f"{name!r} {why}" for name, why in model.improper.items())
    faults = ((Flag.IMPROPER, improper),) if improper else ()
    return Draws(
        sites,
        points,
        values,
        scores if np.isfinite(scores).all() else None,
        lambda new: {name: a for name, a in constrain(new).items() if name in fixed},
        Source(density, float(np.finfo(values.dtype).eps), evidence_faults=faults),
        Status(flag_if(rounded.any(), Flag.ON_BOUND), ((Flag.ON_BOUND, on_bound),)),
        chains=model.chains,
        divergences=divergences,
        from_sampler=from_sampler,
        can_reweight=can_reweight,
    )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays differ by no more than rounding, beside their spread over the draws."""
    with np.errstate(all="ignore"):
        gap, spread = 1.0 * first - second, np.std(second, axis=0) + 1e-3 * np.abs(second).mean(0)
        noise, shift = gap.std(0), np.abs(gap.mean(0)) * len(gap) ** 0.5 / 4
        return bool(np.all(np.maximum(noise, shift) <= _ROUND_TRIP * spread))
