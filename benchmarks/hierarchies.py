"""Coverage on hierarchies whose log spread has a long lower tail, which chains often miss."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import jaxkint as jk
from benchmarks.harness import rmse, show, show_machine
from benchmarks.removal import without

RUNS = 12
#: The number of groups and the width of their data, for which 0.1% of the log spread's mass lies
#: five or more standard deviations below its mean.
PROBLEMS = ((16, 1.8), (35, 1.45), (70, 1.3))
LOG_SPREADS, STEP = np.linspace(-16, 3, 20_000, retstep=True)


def log_density(y, x):
    """The log of a half-normal spread, then each group's standardised effect."""
    spread, offsets = jnp.exp(x[0]), x[1:]
    prior = np.log(2) + norm.logpdf(spread) + x[0] + norm.logpdf(offsets).sum()
    return prior + norm.logpdf(y, spread * offsets).sum()


def exact(y):
    """The mean of the log spread, and the log evidence."""
    spreads = np.exp(LOG_SPREADS)
    logs = stats.norm.logpdf(y[:, None], 0, np.hypot(1, spreads)).sum(0)
    logs += stats.halfnorm.logpdf(spreads) + LOG_SPREADS
    return LOG_SPREADS @ special.softmax(logs), special.logsumexp(logs) + np.log(STEP)


@jax.jit
def sample(key, y):
    sampler = NUTS(potential_fn=lambda x: -log_density(y, x))
    mcmc = MCMC(sampler, num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(key, init_params=jnp.zeros(len(y) + 1))
    return mcmc.get_samples()


def errors_and_bars(y):
    for seed in range(RUNS):
        posterior = jk.from_draws(sample(jax.random.key(seed), y), partial(log_density, y))
        answers = posterior.expect(lambda x: x[0]), posterior.log_evidence()
        yield [
            (a.value - truth, a.stderr, a.ok) for a, truth in zip(answers, exact(y), strict=True)
        ]


def measure(label, setting):
    data = [width * stats.norm.ppf((np.arange(n) + 0.5) / n) for n, width in PROBLEMS]
    with setting:
        runs = np.array([run for y in data for run in errors_and_bars(y)], float)
    for name, (error, bar, ok) in zip(
        ("mean log spread", "log evidence"), runs.transpose(1, 2, 0), strict=True
    ):
        bars = abs(error / bar)[ok > 0]
        yield {
            "tail points": label,
            "answer": name,
            "RMSE": rmse(error),
            "not flagged": len(bars),
            "off by 2 bars": (bars > 2).sum(),
            "off by 3 bars": (bars > 3).sum(),
            "worst": bars.max(),
        }


if __name__ == "__main__":
    show_machine()
    rows = [
        *measure("with", contextlib.nullcontext()),
        *measure("without", without("posterior.fit.tail_points", lambda *_: None)),
    ]
    show(f"Of {RUNS * len(PROBLEMS)} runs", rows)
