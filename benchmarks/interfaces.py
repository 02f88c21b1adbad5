"""Every public function through every interface: the first call and a warm one, in milliseconds."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxkint as jk
from benchmarks.harness import first_and_warm, show, show_machine, timed

BATCH = 4
KEY = jax.random.key(0)


def phi(point):
    return jnp.exp(-2 * point @ point)


def unit_square(x):
    return jax.scipy.special.ndtr(x)


PURE = {
    "integrate": lambda x: jk.integrate(phi, x),
    "average, in a box": lambda x: jk.average(phi, unit_square(x), bounds=(0, 1)),
    "average, over a sample": lambda x: jk.average(phi, x, over=0.8 * x + 0.2),
    "quadrature": lambda x: jk.quadrature(x).weights,
    "integrate, LeaveOneOut": lambda x: jk.integrate(phi, x, method=jk.LeaveOneOut()),
    "kernel_sum": lambda x: jk.kernel_sum(x, 0.3),
    "loo_density": lambda x: jk.loo_density(x, 0.3),
    "decompose": lambda x: jk.decompose(phi, x, dist.Normal(), 0.3, support=(-2, 2)).W,
    "region_risk": lambda x: jk.region_risk(x, x[:, 0] ** 2, jnp.zeros((20, 2)), 0.3),
    "shift_weights": lambda x: jk.shift_weights(x, 0.8 * x + 0.2),
}


def cell(function, *args):
    first, warm = first_and_warm(function, *args, repeats=1)
    warm = np.format_float_positional(1e3 * warm, 3, fractional=False, trim="-")
    return f"{1e3 * first:.0f} / {warm}"


def through_interfaces(function, x):
    def total(x):
        result = function(x)
        return jnp.sum(getattr(result, "value", result) ** 2)

    batch = jnp.stack([x * (1 + k / 10) for k in range(BATCH)])
    return {
        "eager": cell(function, x),
        "jit": cell(jax.jit(function), x),
        f"vmap of {BATCH}": cell(jax.jit(jax.vmap(function)), batch),
        "grad": cell(jax.jit(jax.grad(total)), x),
    }


def pure(sizes):
    rows = []
    for n in sizes:
        x = jax.random.normal(KEY, (n, 2))
        rows += [{"function": name, "n": n, **through_interfaces(f, x)} for name, f in PURE.items()]
    show("First call / warm, d = 2", rows)


def hosted(sizes):
    rows = []
    for n in sizes:
        x = np.random.default_rng(0).normal(size=(n, 2))
        posterior, rule = jk.from_draws(x, lambda p: -p @ p / 2), jk.quadrature(x)
        jobs = {
            "from_draws": lambda x=x: jk.from_draws(x, lambda p: -p @ p / 2),
            "from_draws, stored": lambda x=x: jk.from_draws(x, -np.sum(x * x, 1) / 2),
            "expect": lambda p=posterior: p.expect(phi),
            "quantile": lambda p=posterior: p.quantile(phi, [0.1, 0.9]),
            "summary": posterior.summary,
            "resample": lambda p=posterior: p.resample(KEY, 1000),
            "reweight": lambda p=posterior: p.reweight(lambda point: point[0] / 4).expect(phi),
            "to_xarray": posterior.to_xarray,
            "log_evidence": posterior.log_evidence,
            "Quadrature.integrate": lambda r=rule: r.integrate(phi),
            "select_bandwidth": lambda x=x: jk.select_bandwidth(x, phi=phi),
        }
        rows += [{"function": name, "n": n, "eager": cell(job)} for name, job in jobs.items()]
    show("First call / warm, d = 2", rows)


def beside_nuts():
    def model(design, y):
        slopes = numpyro.sample("slopes", dist.Normal().expand(design.shape[1:]))
        numpyro.sample("y", dist.Bernoulli(logits=design @ slopes), obs=y)

    def answers(mcmc):
        posterior = jk.from_numpyro(mcmc)
        return posterior.summary(), posterior.log_evidence(KEY)

    rng, rows = np.random.default_rng(0), []
    for d in (1, 10, 60, 300):
        mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=4000, progress_bar=False)
        data = rng.normal(size=(400, d)), rng.integers(2, size=400)
        nuts = timed(lambda m, data: m.run(KEY, *data) or m.get_samples(), mcmc, data)[1]
        rows.append({"d": d, "NUTS": nuts, "jaxkint": timed(answers, mcmc)[1]})
    show("Seconds for 4,000 draws, compilation included; the first row pays for imports too", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["pure", "hosted", "nuts"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 20_000])
    options = parser.parse_args()
    show_machine()
    if options.part == "nuts":
        beside_nuts()
    else:
        {"pure": pure, "hosted": hosted}[options.part](options.sizes)
