"""``python -m jaxkint``: an integral and a posterior, each beside its exact value."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC, NUTS

import jaxkint as jk
from jaxkint.results.estimate import plus_minus


def show(label: str, result: jk.Estimate, exact: float) -> None:
    text = plus_minus(float(result.value), float(result.stderr))
    flag = "" if result.ok else f"  flagged {result.status}"
    print(f"  {label:<42}{text:<24}error {abs(float(result.value) - exact):.1e}{flag}")


def integral() -> None:
    def phi(point: Array) -> Array:
        return jnp.exp(-2 * point @ point) * jnp.cos(point[0])

    x, exact = np.random.default_rng(0).normal(size=(2000, 2)), math.pi / 2 * math.exp(-1 / 8)
    print("The integral of exp(-2|x|^2) cos(x_1) over the plane, from 2,000 Gaussian points")
    print(f"  {'exact':<42}{exact:.7f}")
    for label, method in {
        "jaxkint, density unknown": jk.Balanced(),
        "the paper's estimator, density unknown": jk.LeaveOneOut(),
        "importance sampling, density known": jk.ImportanceSampling(dist.Normal()),
    }.items():
        show(label, jk.integrate(phi, x, method=method), exact)


def posterior() -> None:
    def model(counts: np.ndarray) -> None:
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)

    counts = np.array([2, 0, 3, 1, 4, 2])
    shape, rate = 2 + int(counts.sum()), 1 + len(counts)
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), counts)
    fitted = jk.from_numpyro(mcmc)

    print("\nA Poisson rate with a Gamma prior, from 2,000 NUTS draws")
    for name, fn, exact in (
        ("mean rate", lambda sites: sites["rate"], shape / rate),
        ("chance of a zero count", lambda sites: jnp.exp(-sites["rate"]), (1 + 1 / rate) ** -shape),
    ):
        print(f"  {name + ', exact':<42}{exact:.7f}")
        show(f"{name}, jaxkint", fitted.expect(fn), exact)
        show(f"{name}, plain average", fitted.plain.expect(fn), exact)
    exact = math.lgamma(shape) - shape * math.log(rate) - sum(math.lgamma(k + 1) for k in counts)
    print(f"  {'log evidence, exact':<42}{exact:.7f}")
    show("log evidence, jaxkint", fitted.log_evidence(jax.random.key(1)), exact)


if __name__ == "__main__":
    integral()
    posterior()
