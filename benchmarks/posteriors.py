"""Twelve numpyro models whose posterior summaries and evidence are known exactly.

Each has one latent vector, in unconstrained coordinates. Truths are closed forms, or sums over a
fine deterministic grid in one or two dimensions.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

TAIL = 0.9


class Truth(NamedTuple):
    means: np.ndarray
    squares: np.ndarray
    #: The level that each coordinate exceeds with probability 1 - TAIL.
    thresholds: np.ndarray
    log_evidence: float


class Case(NamedTuple):
    d: int
    log_density: Callable
    truth: Truth

    def model(self):
        x = numpyro.sample("x", dist.Normal(0, 5).expand([self.d]).to_event(1))
        numpyro.factor("rest", self.log_density(x) - dist.Normal(0, 5).log_prob(x).sum())


def _summaries(grid, mass):
    mass = mass / mass.sum()
    return mass @ grid, mass @ grid**2, np.interp(TAIL, np.cumsum(mass) - mass / 2, grid)


def on_grid(log_density, *ranges, nodes=2001):
    axes = [np.linspace(*ends, nodes if len(ranges) > 1 else 200_001) for ends in ranges]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    with jax.enable_x64(True):
        logs = np.asarray(jax.lax.map(log_density, points.reshape(-1, len(axes)), batch_size=65536))
    mass = special.softmax(logs).reshape(points.shape[:-1])
    margins = [np.moveaxis(mass, k, 0).reshape(len(axis), -1).sum(1) for k, axis in enumerate(axes)]
    cell = np.prod([axis[1] - axis[0] for axis in axes])
    summaries = np.transpose([_summaries(*pair) for pair in zip(axes, margins, strict=True)])
    return Case(len(axes), log_density, Truth(*summaries, special.logsumexp(logs) + np.log(cell)))


def of_laws(laws, log_density, log_evidence):
    rows = [(law.mean(), law.moment(2), law.ppf(TAIL)) for law in laws]
    return Case(len(laws), log_density, Truth(*np.transpose(rows), log_evidence))


def poisson_rate():
    return of_laws(
        [stats.loggamma(3, loc=-np.log(2))], lambda x: 3 * x[0] - 2 * jnp.exp(x[0]), np.log(2 / 8)
    )


def logistic():
    rng = np.random.default_rng(1)
    t = rng.normal(size=30)
    signs = np.where(rng.random(30) < special.expit(0.5 + 1.5 * t), 1, -1)
    return on_grid(
        lambda x: jax.nn.log_sigmoid(signs * (x[0] + x[1] * t)).sum() - x @ x / 18,
        (-5, 7),
        (-4, 14),
    )


def banana():
    return on_grid(lambda x: -(x[0] ** 2) / 2 - (x[1] - 0.6 * x[0] ** 2) ** 2, (-7, 7), (-5, 34))


def two_modes():
    def log_density(x):
        left, right = (
            dist.Normal(-1.7, 0.7).log_prob(x).sum(),
            dist.Normal(0.9, 1.0).log_prob(x).sum(),
        )
        return jnp.logaddexp(left + np.log(0.3), right + np.log(0.7))

    return on_grid(log_density, (-8, 9), (-8, 9))


def student(d, freedom):
    shape = 0.5 + 0.5 * np.eye(d)
    law = dist.MultivariateStudentT(freedom, np.zeros(d), np.linalg.cholesky(shape))
    return of_laws([stats.t(freedom)] * d, lambda x: law.log_prob(x), 0.0)


def regression(p, n):
    """Conjugate linear regression: p coefficients and the log precision."""
    rng = np.random.default_rng(p)
    design = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    y = design @ rng.normal(size=p) + rng.normal(size=n)
    covariance = np.linalg.inv(design.T @ design + np.eye(p))
    centre = covariance @ design.T @ y
    shape, rate = 2 + n / 2, 2 + (y @ y - y @ design @ centre) / 2
    laws = [
        stats.t(2 * shape, m, np.sqrt(v * rate / shape))
        for m, v in zip(centre, np.diag(covariance), strict=True)
    ]

    def log_density(x):
        spread = jnp.exp(-x[-1] / 2)
        prior = (
            dist.Gamma(2, 2).log_prob(jnp.exp(x[-1]))
            + x[-1]
            + dist.Normal(0, spread).log_prob(x[:-1]).sum()
        )
        return prior + dist.Normal(design @ x[:-1], spread).log_prob(y).sum()

    evidence = stats.multivariate_t(np.zeros(n), np.eye(n) + design @ design.T, df=4).logpdf(y)
    return of_laws([*laws, stats.loggamma(shape, loc=-np.log(rate))], log_density, evidence)


def log_gammas(d):
    shapes = np.linspace(2, 8, d)
    laws = [stats.loggamma(a) for a in shapes]
    return of_laws(laws, lambda x: jnp.sum(shapes * x - jnp.exp(x)), special.gammaln(shapes).sum())


def hierarchy(groups):
    """Normal means, not centred: the log spread, the overall mean, then each group's effect."""
    rng = np.random.default_rng(groups)
    noise = rng.uniform(0.8, 1.6, groups)
    y = 1 + rng.normal(size=groups) * np.hypot(0.8, noise)

    def log_density(x):
        prior = dist.Normal(-0.5, 0.7).log_prob(x[0]) + dist.Normal(0, 2).log_prob(x[1])
        fit = dist.Normal(x[1] + jnp.exp(x[0]) * x[2:], noise).log_prob(y).sum()
        return prior + dist.Normal().log_prob(x[2:]).sum() + fit

    # Given the spread, everything else is Gaussian.
    grid = np.linspace(-6, 3, 20_001)
    spread = np.exp(grid)[:, None]
    variance = spread**2 + noise**2
    overall_variance = 1 / (1 / 4 + np.sum(1 / variance, 1, keepdims=True))
    overall = overall_variance * np.sum(y / variance, 1, keepdims=True)
    logs = stats.norm.logpdf(y, overall, np.sqrt(variance)).sum(1) + stats.norm.logpdf(
        grid, -0.5, 0.7
    )
    logs += (stats.norm.logpdf(overall, 0, 2) + np.log(2 * np.pi * overall_variance) / 2)[:, 0]
    mass, pull = special.softmax(logs), spread / variance
    means = np.c_[overall, pull * (y - overall)]
    deviations = np.sqrt(np.c_[overall_variance, noise**2 / variance + pull**2 * overall_variance])
    level = mass @ means
    for _ in range(12):
        law = stats.norm(means, deviations)
        level -= (mass @ law.cdf(level) - TAIL) / (mass @ law.pdf(level))
    rest = [mass @ means, mass @ (means**2 + deviations**2), level]
    evidence = special.logsumexp(logs) + np.log(grid[1] - grid[0])
    return Case(
        groups + 2, log_density, Truth(*np.c_[list(_summaries(grid, mass)), rest], evidence)
    )


CASES = {
    "Poisson rate": poisson_rate,
    "logistic regression": logistic,
    "banana": banana,
    "two modes": two_modes,
    "linear regression": lambda: regression(2, 25),
    "Student, 6 degrees": lambda: student(4, 6.0),
    "log gammas": lambda: log_gammas(5),
    "wider regression": lambda: regression(7, 40),
    "8 groups": lambda: hierarchy(8),
    "30 groups": lambda: hierarchy(30),
    "widest regression": lambda: regression(59, 300),
    "198 groups": lambda: hierarchy(198),
}
