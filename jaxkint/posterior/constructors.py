"""The functions that make a `Posterior`."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxkint.posterior.posterior import Posterior, build_posterior
from jaxkint.posterior.sources.arrays import read_arrays
from jaxkint.posterior.sources.pymc import read_pymc
from jaxkint.posterior.transport.growth import Transport


def from_numpyro(
    mcmc: Any,
    *,
    model_args: tuple | None = None,
    model_kwargs: dict | None = None,
    smooth: bool = True,
    calibrate: bool = True,
    transport: Transport = Transport(),
) -> Posterior:
    """The posterior of a finished ``numpyro.infer.MCMC``, from the draws of every chain.

    Parameters
    ----------
    mcmc
        After its ``run``, on a model and not on a potential function.
    model_args, model_kwargs
        The model's arguments. By default, those given to ``mcmc.run``.
    smooth, calibrate, transport
        As for `from_draws`.

    Returns
    -------
    A `Posterior`.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist, jaxkint as jk
    >>> def model(count):
    ...     rate = numpyro.sample("rate", dist.Gamma(2, 1))
    ...     numpyro.sample("count", dist.Poisson(rate), obs=count)
    >>> sampler = numpyro.infer.NUTS(model)
    >>> mcmc = numpyro.infer.MCMC(sampler, num_warmup=200, num_samples=1000, progress_bar=False)
    >>> mcmc.run(jax.random.key(0), 4)
    >>> round(float(jk.from_numpyro(mcmc).expect("rate").value), 3)
    3.0
    """
    from jaxkint.posterior.sources.runs import read_run

    draws = read_run(mcmc, model_args, model_kwargs)
    return build_posterior(draws, smooth=smooth, calibrate=calibrate, transport=transport)


def from_model(
    model: Callable,
    samples: Any,
    *,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    smooth: bool = True,
    calibrate: bool = True,
    transport: Transport = Transport(),
) -> Posterior:
    """The posterior of a numpyro model, from saved draws.

    Parameters
    ----------
    model
        The function that was sampled.
    samples
        The constrained draws of every latent site: a dict as from ``mcmc.get_samples()``, with or
        without a chain axis; a list of such dicts, one a chain; ArviZ data; or what
        `Posterior.to_xarray` gave.
    model_args, model_kwargs
        The arguments that the model was fitted with, its observations included.
    smooth, calibrate, transport
        As for `from_draws`.

    Returns
    -------
    A `Posterior`.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist, jaxkint as jk
    >>> def model(count):
    ...     rate = numpyro.sample("rate", dist.Gamma(2, 1))
    ...     numpyro.sample("count", dist.Poisson(rate), obs=count)
    >>> saved = {"rate": np.random.default_rng(0).gamma(6, 0.5, 1000)}
    >>> round(float(jk.from_model(model, saved, model_args=(4,)).expect("rate").value), 3)
    3.0
    """
    from jaxkint.posterior.sources.runs import read_samples

    draws = read_samples(model, samples, model_args, model_kwargs)
    return build_posterior(draws, smooth=smooth, calibrate=calibrate, transport=transport)


def from_pymc(
    idata: Any,
    model: Any = None,
    *,
    smooth: bool = True,
    calibrate: bool = True,
    transport: Transport = Transport(),
) -> Posterior:
    """The posterior of a PyMC model, through PyMC's own translation of it to JAX.

    Parameters
    ----------
    idata
        What ``pm.sample`` returned, with any of its samplers; or what `Posterior.to_xarray` gave.
    model
        By default, the model of the enclosing ``with`` block. It must hold the data that it was
        fitted to, and have no discrete free variable.
    smooth, calibrate, transport
        As for `from_draws`.

    Returns
    -------
    A `Posterior`.

    Examples
    --------
    >>> import pymc as pm, jaxkint as jk
    >>> with pm.Model() as model:
    ...     rate = pm.Gamma("rate", 2, 1)
    ...     count = pm.Poisson("count", rate, observed=4)
    ...     idata = pm.sample(chains=2, cores=1, random_seed=0, progressbar=False)
    >>> round(float(jk.from_pymc(idata, model).expect("rate").value), 3)
    3.0
    """
    return build_posterior(
        read_pymc(idata, model), smooth=smooth, calibrate=calibrate, transport=transport
    )


def from_draws(
    draws: Any,
    log_density: Any,
    *,
    scores: Any = None,
    log_weights: Any = None,
    axes: Sequence[str] | None = None,
    bounds: Any = None,
    smooth: bool = True,
    calibrate: bool = True,
    transport: Transport = Transport(),
) -> Posterior:
    """The posterior of draws from any sampler.

    With a JAX function or stored values this runs under ``jit`` and ``vmap``. Separated modes are
    then flagged, as only known values can be searched for them.

    Parameters
    ----------
    draws
        In the sampler's order: an array, any pytree of arrays, a DataFrame or xarray data.
        Several chains may be a list of these, or have an axis of their own.
    log_density
        A function of one draw, in JAX or NumPy; or its stored values, laid out as the draws are.
        It must be the density of the draws as given, Jacobian included.
    scores
        Its gradients, which give the largest gains: a function of one draw, or stored in the form
        of the draws. A JAX density needs none.
    log_weights
        The draws' own, up to a constant, as from nested sampling, SMC or importance sampling.
    axes
        The leading axes: ``("draw",)``, ``("chain", "draw")`` or ``("draw", "chain")``. Needed
        only where the density suits two readings of the shapes.
    bounds
        ``(lower, upper)`` as for `integrate`, or a dict of such pairs by name, if the density is
        confined to a box.
    smooth
        False turns kernel smoothing off.
    calibrate
        False turns Stein features off, in the weights and in each answer.
    transport
        A `Transport`, which sets how long the map to a normal law is trained.

    Returns
    -------
    A `Posterior`.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
    >>> round(float(posterior.expect(lambda t: t**2).value), 4)
    1.0
    """
    draws = read_arrays(
        draws, log_density, scores=scores, log_weights=log_weights, axes=axes, bounds=bounds
    )
    return build_posterior(draws, smooth=smooth, calibrate=calibrate, transport=transport)
