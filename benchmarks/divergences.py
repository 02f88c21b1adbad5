"""Coverage on centred funnels, in the runs whose few divergences raise no flag."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import jaxkint as jk
from benchmarks.harness import show, show_machine

RUNS, GROUPS = 16, 8
# The wider the data, the less of the posterior lies in the funnel's neck.
WIDTHS = (1.3, 1.7, 2.0, 2.3)
NECK = -0.5


def model(y):
    spread = numpyro.sample("spread", dist.LogNormal(0, 1))
    effects = numpyro.sample("effects", dist.Normal(0, spread).expand([GROUPS]))
    numpyro.sample("y", dist.Normal(effects, 1), obs=y)


def questions(sites):
    log_spread = jnp.log(sites["spread"])
    return jnp.stack([log_spread, log_spread**2, log_spread < NECK, sites["effects"][0]])


def exact(y):
    grid, step = np.linspace(-8, 6, 140_000, retstep=True)
    variance = 1 + np.exp(2 * grid)
    logs = stats.norm.logpdf(grid) + stats.norm.logpdf(y[:, None], 0, variance**0.5).sum(0)
    answers = [grid, grid**2, grid < NECK, y[0] * (1 - 1 / variance)]
    return np.array(answers) @ special.softmax(logs), special.logsumexp(logs) + np.log(step)


@jax.jit
def sample(key, y):
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)

    def chain(key):
        mcmc.run(key, y)
        return mcmc.get_samples(), mcmc.get_extra_fields()

    return jax.lax.map(chain, jax.random.split(key, 4))


def as_tree(groups):
    def dataset(arrays):
        return xr.Dataset({k: (("chain", "draw", "group")[: a.ndim], a) for k, a in arrays.items()})

    return xr.DataTree.from_dict(
        dict(zip(("posterior", "sample_stats"), map(dataset, groups), strict=True))
    )


def measure(width):
    y = width * stats.norm.ppf((np.arange(GROUPS) + 0.5) / GROUPS)
    truths, few, covered = exact(y), 0, []
    for seed in range(RUNS):
        run = jax.device_get(sample(jax.random.key(seed), y))
        if not 0 < run[1]["diverging"].sum() <= 12:
            continue
        few, posterior = few + 1, jk.from_model(model, as_tree(run), model_args=(y,))
        if posterior.ok:
            results = posterior.expect(questions), posterior.log_evidence()
            ends = [(*r.interval(), truth) for r, truth in zip(results, truths, strict=True)]
            covered.append(np.hstack([(low <= t) & (t <= high) for low, high, t in ends]))
    return {
        "width of the data": width,
        "runs with 1 to 12 divergences": few,
        "not flagged": len(covered),
        "covered": np.mean(covered) if covered else np.nan,
    }


if __name__ == "__main__":
    show_machine()
    show(f"Of {RUNS} runs each", [measure(width) for width in WIDTHS])
