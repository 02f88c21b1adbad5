"""The functions that make a `Posterior`."""

from collections.abc import Callable
from typing import Any

from jaxkint.posterior.posterior import Posterior, build_posterior
from jaxkint.posterior.sources.arrays import read_arrays
from jaxkint.posterior.sources.models import read_run, read_samples


def from_numpyro(
    mcmc: Any,
    *,
    model_args: tuple | None = None,
    model_kwargs: dict | None = None,
    smooth: bool = True,
    calibrate: bool = True,
) -> Posterior:
    """The posterior of a finished ``numpyro.infer.MCMC``, from the draws of every chain.

    Parameters
    ----------
    model_args, model_kwargs
        The model's arguments. By default, those given to ``mcmc.run``.
    smooth, calibrate
        As for `from_draws`.
    """
    draws = read_run(mcmc, model_args, model_kwargs)
    return build_posterior(draws, smooth=smooth, calibrate=calibrate)


def from_model(
    model: Callable,
    samples: Any,
    *,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    smooth: bool = True,
    calibrate: bool = True,
) -> Posterior:
    """The posterior of a numpyro model, from saved draws.

    Parameters
    ----------
    samples
        The constrained draws of every latent site: a dict as from ``mcmc.get_samples()``, with or
        without a chain axis; a list of such dicts, one a chain; or ArviZ data.
    model_args, model_kwargs
        The arguments that the model was fitted with, its observations included.
    smooth, calibrate
        As for `from_draws`.
    """
    draws = read_samples(model, samples, model_args, model_kwargs)
    return build_posterior(draws, smooth=smooth, calibrate=calibrate)


def from_draws(
    draws: Any, log_density: Any, *, bounds: Any = None, smooth: bool = True, calibrate: bool = True
) -> Posterior:
    """The posterior of draws from any sampler.

    With a JAX function or stored values this runs under ``jit`` and ``vmap``. Separated modes are
    then flagged, as only known values can be searched for them.

    Parameters
    ----------
    draws
        In the sampler's order: ``(n,)``, ``(n, d)``, a DataFrame or a dict of arrays. Several
        chains may be a list of these, or an array ``(chains, steps, d)`` or ``(steps, chains, d)``.
    log_density
        A function of one draw, or its stored values, shaped like the draws. It must be the
        density of the draws as given, Jacobian included. A JAX function is also differentiated,
        which gives the largest gains.
    bounds
        ``(lower, upper)``, as for `integrate`, if the density is confined to a box.
    smooth
        False turns kernel smoothing off.
    calibrate
        False turns Stein features off, in the weights and in each answer.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
    >>> round(float(posterior.expect(lambda t: t**2).value), 4)
    1.0
    """
    draws = read_arrays(draws, log_density, bounds)
    return build_posterior(draws, smooth=smooth, calibrate=calibrate)
