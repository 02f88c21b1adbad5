"""How often a posterior's intervals cover, by the number of draws and by what it was given."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import signal, stats

import jaxkint as jk
from benchmarks.harness import show

# A law and its log density. None of them guided a setting.
LAWS = [
    (stats.lognorm(0.4), lambda x: -jnp.log(x) - jnp.log(x) ** 2 / 0.32),
    (stats.weibull_min(1.5), lambda x: jnp.log(x) / 2 - x**1.5),
    (stats.skewnorm(3), lambda x: jax.scipy.special.log_ndtr(3 * x) - x * x / 2),
    (stats.truncnorm(-2, np.inf), lambda x: -x * x / 2),
    (stats.beta(2, 3), lambda x: jnp.log(x) + 2 * jnp.log1p(-x)),
    (stats.t(12), lambda x: -6.5 * jnp.log1p(x * x / 12)),
    (stats.gumbel_r(), lambda x: -x - jnp.exp(-x)),
    (stats.norm(1, 2), lambda x: -((x - 1) ** 2) / 8),
]


def questions(z, xp):
    smooth = [z, z**2, z**3, xp.tanh(z - 1), xp.logaddexp(0, 2 * z), xp.sqrt(1 + z * z)]
    return xp.stack([*smooth, (z > 1) * 1.0], axis=-1)


def trials(law, log_density, d, n, runs, rng):
    """The first coordinate has the `law`, and shifts the others. Every other run is a chain."""
    mean, spread = float(law.mean()), float(law.std())
    edges = np.sort(np.r_[np.linspace(law.ppf(1e-13), law.isf(1e-13), 400_001), mean + spread])
    truth = np.diff(law.cdf(edges)) @ questions(((edges[1:] + edges[:-1]) / 2 - mean) / spread, np)
    bounds = tuple([end, *[None] * (d - 1)] for end in law.support())

    def joint(p):
        return log_density(p[0]) - jnp.sum((p[1:] - (p[0] - mean) / spread / 2) ** 2) / 2

    def asked(p):
        return questions((p[0] - mean) / spread, jnp)

    for run in range(runs):
        lag = 0.6 * (run % 2)
        x = signal.lfilter([(1 - lag**2) ** 0.5], [1, -lag], rng.normal(size=(n + 50, d)), 0)[50:]
        x[:, 0] = law.ppf(stats.norm.cdf(x[:, 0]))
        z = (x[:, 0] - mean) / spread
        x[:, 1:] += z[:, None] / 2
        values, scores = jax.device_get(jax.vmap(jax.value_and_grad(joint))(x))
        for given, (density, gradients) in {
            "a JAX function": (joint, None),
            "values and scores": (values, scores),
            "values": (values, None),
        }.items():
            posterior = jk.from_draws(x, density, scores=gradients, bounds=bounds)
            for form, fn in {"function": asked, "values": questions(z, np)}.items():
                found = posterior.expect(fn)
                low, high = found.interval()
                covered = (low <= truth) & (truth <= high)
                for hit in covered[np.broadcast_to(found.ok, covered.shape)]:
                    yield {"density": given, "asked with": form, "n": n, "covered": hit}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4)
    runs, rng = parser.parse_args().runs, np.random.default_rng(0)
    cases = itertools.product(LAWS, (1, 3), (100, 1000, 4000))
    rows = pd.DataFrame(row for law, d, n in cases for row in trials(*law, d, n, runs, rng))
    shares = rows.pivot_table("covered", ["density", "asked with"], "n")
    show("The share of 95% intervals that cover", shares.reset_index())
