"""``python -m jaxkint``: an integral and two posteriors, each beside its exact values."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import jaxkint as jk
from jaxkint.results.estimate import plus_minus


def show(label: str, result: jk.Estimate, exact: float) -> None:
    text = plus_minus(float(result.value), float(result.stderr))
    flag = "" if result.ok else f"  flagged {result.status}"
    print(f"  {label:<44}{text:<24}error {abs(float(result.value) - exact):.1e}{flag}")


def integral() -> None:
    def phi(point: Array) -> Array:
        return jnp.exp(-2 * point @ point) * jnp.cos(point[0])

    x, exact = np.random.default_rng(0).normal(size=(2000, 2)), math.pi / 2 * math.exp(-1 / 8)
    print("The integral of exp(-2|x|^2) cos(x_1) over the plane, from 2,000 Gaussian points")
    print(f"  {'exact':<44}{exact:.7f}")
    for label, method in {
        "jaxkint, density unknown": jk.Surrogate(),
        "the paper's estimator, density unknown": jk.LeaveOneOut(),
        "importance sampling, density known": jk.ImportanceSampling(dist.Normal()),
    }.items():
        show(label, jk.integrate(phi, x, method=method), exact)


def show_posterior(
    posterior: jk.Posterior, questions: dict[str, tuple[Callable, float]], evidence: float
) -> None:
    for name, (fn, exact) in questions.items():
        print(f"  {name + ', exact':<44}{exact:.7f}")
        show(f"{name}, jaxkint", posterior.expect(fn), exact)
        show(f"{name}, plain average", posterior.plain.expect(fn), exact)
    print(f"  {'log evidence, exact':<44}{evidence:.7f}")
    show("log evidence, jaxkint", posterior.log_evidence(), evidence)


def fitted(model: Callable, draws: int) -> jk.Posterior:
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return jk.from_numpyro(mcmc)


def poisson_rate() -> None:
    counts = np.array([2, 0, 3, 1, 4, 2])

    def model() -> None:
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)

    print("\nA Poisson rate with a Gamma prior, from 2,000 NUTS draws")
    shape, rate = 2 + int(counts.sum()), 1 + len(counts)
    questions = {
        "mean rate": (lambda sites: sites["rate"], shape / rate),
        "chance of a zero count": (lambda sites: jnp.exp(-sites["rate"]), (1 + 1 / rate) ** -shape),
    }
    evidence = math.lgamma(shape) - shape * math.log(rate) - special.gammaln(counts + 1).sum()
    show_posterior(fitted(model, 2000), questions, evidence)


def hierarchy() -> None:
    rng = np.random.default_rng(0)
    noise = rng.uniform(0.5, 1.5, 98)
    y = 1 + np.hypot(0.7, noise) * rng.normal(size=98)

    def model() -> None:
        centre = numpyro.sample("centre", dist.Normal(0, 2))
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        offsets = numpyro.sample("offsets", dist.Normal().expand([len(y)]))
        effects = numpyro.deterministic("effects", centre + spread * offsets)
        numpyro.sample("y", dist.Normal(effects, noise), obs=y)

    # Given the spread everything is normal, so a sum over spreads gives the exact values.
    spreads, step = np.linspace(0, 4, 4001, retstep=True)
    variances = spreads[:, None] ** 2 + noise**2
    precision = 1 / 4 + np.sum(1 / variances, axis=1)
    centres = np.sum(y / variances, axis=1) / precision
    logs = stats.norm.logpdf(y, centres[:, None], variances**0.5).sum(1)
    logs += stats.halfnorm.logpdf(spreads) - centres**2 / 8 - np.log(4 * precision) / 2
    mass, first = special.softmax(logs), centres + spreads**2 / variances[:, 0] * (y[0] - centres)
    above = stats.norm.sf(1.1, centres, precision**-0.5)

    print("\nA hierarchical model of 98 groups and 100 parameters, from 4,000 NUTS draws")
    questions = {
        "first group's mean": (lambda sites: sites["effects"][0], mass @ first),
        "chance of a centre over 1.1": (lambda sites: sites["centre"] > 1.1, mass @ above),
    }
    show_posterior(fitted(model, 4000), questions, special.logsumexp(logs) + math.log(step))


if __name__ == "__main__":
    integral()
    poisson_rate()
    hierarchy()
