"""Twenty-two posteriors whose summaries and evidence are known exactly.

``CASES`` maps a name to a function that builds the ``Case``. Each has one unconstrained vector:
scales appear as logarithms, and group effects are not centred. All data are simulated.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import cauchy, norm
from jax.scipy.stats import t as student_t
from scipy import interpolate, special, stats

from benchmarks.posterior_truths import (
    Case,
    Truth,
    generalised_linear,
    independent_groups,
    linear_gaussian,
    of_laws,
    on_grid,
)

__all__ = ["CASES", "TUNING", "Case", "Truth"]


def _half(law, log_scale, width=1.0):
    """The log density of the logarithm of a scale with a half-normal or half-Cauchy prior."""
    return jnp.sum(law.logpdf(jnp.exp(log_scale), 0, width) + log_scale + np.log(2))


def _columns(rng, n, p, correlation):
    """Standard normal covariates, whose correlations decay with the distance between columns."""
    lags = np.abs(np.arange(p) - np.arange(p)[:, None])
    return rng.normal(size=(n, p)) @ np.linalg.cholesky(correlation**lags).T


def poisson_rate():
    return of_laws(
        [stats.loggamma(3, loc=-np.log(2))], lambda x: 3 * x[0] - 2 * jnp.exp(x[0]), np.log(2 / 8)
    )


def small_logistic():
    rng = np.random.default_rng(1)
    t = rng.normal(size=30)
    signs = np.where(rng.random(30) < special.expit(0.5 + 1.5 * t), 1, -1)
    return on_grid(
        lambda x: jax.nn.log_sigmoid(signs * (x[0] + x[1] * t)).sum() + norm.logpdf(x, 0, 3).sum(),
        (-8, 10),
        (-5, 18),
    )


def banana():
    return on_grid(lambda x: -(x[0] ** 2) / 2 - (x[1] - 0.6 * x[0] ** 2) ** 2, (-9, 9), (-7, 55))


def two_modes():
    def log_density(x):
        left, right = norm.logpdf(x, -1.7, 0.7).sum(), norm.logpdf(x, 0.9, 1.0).sum()
        return jnp.logaddexp(left + np.log(0.3), right + np.log(0.7))

    return on_grid(log_density, (-8, 9), (-8, 9))


def student(d, freedom):
    shape = 0.5 + 0.5 * np.eye(d)
    precision = np.linalg.inv(shape)
    peak = stats.multivariate_t(shape=shape, df=freedom).logpdf(np.zeros(d))
    return of_laws(
        [stats.t(freedom)] * d,
        lambda x: peak - (freedom + d) / 2 * jnp.log1p(x @ precision @ x / freedom),
        0.0,
    )


def log_gammas(d):
    shapes = np.linspace(2, 8, d)
    laws = [stats.loggamma(a) for a in shapes]
    return of_laws(laws, lambda x: jnp.sum(shapes * x - jnp.exp(x)), special.gammaln(shapes).sum())


def regression(p, n):
    """Conjugate linear regression: p coefficients, then the log of a Gamma(2, 2) precision."""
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
        prior = np.log(4) + 2 * (x[-1] - jnp.exp(x[-1])) + norm.logpdf(x[:-1], 0, spread).sum()
        return prior + norm.logpdf(y, design @ x[:-1], spread).sum()

    evidence = stats.multivariate_t(np.zeros(n), np.eye(n) + design @ design.T, df=4).logpdf(y)
    return of_laws([*laws, stats.loggamma(shape, loc=-np.log(rate))], log_density, evidence)


def _normal_groups(y, noise, log_prior, width, at):
    return linear_gaussian(
        y,
        lambda h, z: z[0] + jnp.exp(h[0]) * z[1:],
        lambda h: noise,
        log_prior,
        np.r_[width, np.ones(len(y))],
        at,
    )


def schools():
    """Eight noisy effects: their mean, the log of their half-Cauchy spread, then each effect."""
    rng = np.random.default_rng(8)
    noise = rng.uniform(9, 18, 8)
    y = 6 + rng.normal(size=8) * np.hypot(5, noise)
    return _normal_groups(y, noise, lambda h: _half(cauchy, h, 5), 5, at=[1])


def groups(count, at):
    """A meta-analysis: the mean, then each study's effect, with the log spread put in at ``at``."""
    rng = np.random.default_rng(count)
    noise = rng.uniform(0.8, 1.6, count)
    y = 1 + rng.normal(size=count) * np.hypot(0.8, noise)
    return _normal_groups(y, noise, lambda h: norm.logpdf(h[0], -0.5, 0.7), 2, [at])


def varying_intercepts():
    """An intercept, a slope, 85 unbalanced groups, then the logs of their spread and the noise."""
    rng = np.random.default_rng(85)
    group = np.repeat(np.arange(85), np.ceil(rng.lognormal(1.2, 0.9, 85)).astype(int))
    t = (rng.random(len(group)) < 0.25).astype(float)
    y = 1.4 - 0.7 * t + rng.normal(0, 0.35, 85)[group] + rng.normal(0, 0.75, len(group))
    return linear_gaussian(
        y,
        lambda h, z: z[0] + z[1] * t + jnp.exp(h[0]) * z[2:][group],
        lambda h: jnp.exp(h[1]),
        partial(_half, norm),
        np.r_[5, 5, np.ones(85)],
        at=[-2, -1],
    )


def crossed_effects():
    """An intercept, a log spread and the effects of 50 subjects, then the same for 20 items."""
    rng = np.random.default_rng(70)
    subject, item = np.nonzero(rng.random((50, 20)) < 0.4)
    y = rng.normal(0.5 + rng.normal(0, 0.6, 50)[subject] + rng.normal(0, 0.4, 20)[item])
    return linear_gaussian(
        y,
        lambda h, z: z[0] + jnp.exp(h[0]) * z[1:51][subject] + jnp.exp(h[1]) * z[51:][item],
        lambda h: 1.0,
        partial(_half, norm),
        np.r_[5, np.ones(70)],
        at=[1, 52],
    )


def ridge():
    """An intercept, 40 correlated columns, then the logs of their prior scale and the noise."""
    rng = np.random.default_rng(40)
    design = _columns(rng, 100, 40, 0.8)
    y = rng.normal(1 + design @ rng.normal(0, 0.2, 40))
    return linear_gaussian(
        y,
        lambda h, z: z[0] + jnp.exp(h[0]) * (design @ z[1:]),
        lambda h: jnp.exp(h[1]),
        lambda h: _half(norm, h[0]) + _half(norm, h[1], 2),
        np.r_[5, np.ones(40)],
        at=[-2, -1],
    )


def spline():
    """A penalised cubic spline: a line, 15 second differences, then log amplitude and log noise."""
    rng = np.random.default_rng(17)
    t = np.sort(rng.uniform(-1, 1, 80))
    y = rng.normal(np.sin(3 * t) + 0.5 * t**2, 0.5)
    basis = interpolate.BSpline.design_matrix(t, np.arange(-10, 11) / 7, 3).toarray()
    wiggles = basis @ np.linalg.pinv(np.diff(np.eye(17), 2, axis=0))
    # As in mixed-model software, the penalised columns are rotated to be orthogonal.
    wiggles = wiggles @ np.linalg.eigh(wiggles.T @ wiggles)[1]
    wiggles *= np.sign(wiggles[0])
    return linear_gaussian(
        y,
        lambda h, z: z[0] + z[1] * t + jnp.exp(h[0]) * (wiggles @ z[2:]),
        lambda h: jnp.exp(h[1]),
        partial(_half, norm),
        np.r_[2, 2, np.ones(15)],
        at=[-2, -1],
    )


def state_space():
    """A stationary AR(1) state in unit noise: logit persistence, log scale, 150 innovations."""
    rng = np.random.default_rng(150)

    def states(persistence, shocks):
        def step(state, shock):
            return (persistence * state + shock,) * 2

        first = shocks[0] / jnp.sqrt(1 - persistence**2)
        return jnp.append(first, jax.lax.scan(step, first, shocks[1:])[1])

    with jax.enable_x64(True):
        y = rng.normal(states(0.85, rng.normal(0, 0.5, 150)))
    return linear_gaussian(
        y,
        lambda h, z: states(jax.nn.sigmoid(h[0]), jnp.exp(h[1]) * z),
        lambda h: 1.0,
        lambda h: norm.logpdf(h[0], 1.5, 1) + _half(norm, h[1]),
        np.ones(150),
        at=[0, 1],
    )


def _location_and_scale(h):
    return norm.logpdf(h[0], 0, 2.5) + _half(norm, h[1])


def binomial_groups():
    """The mean and log spread of 30 groups' log odds, then each group's effect."""
    rng = np.random.default_rng(30)
    trials = rng.integers(8, 40, 30)
    y = rng.binomial(trials, special.expit(rng.normal(-1.5, 0.7, 30)))
    base = np.log(special.comb(trials, y))

    def log_groups(h, z):
        eta = h[0] + jnp.exp(h[1]) * z
        return norm.logpdf(z) + base + y * eta - trials * jax.nn.softplus(eta)

    return independent_groups(log_groups, _location_and_scale, at=[0, 1], reach=9)


def poisson_groups():
    """The effects of 120 areas on counts with exposures, then their mean and log spread."""
    rng = np.random.default_rng(120)
    offset = rng.normal(1, 0.7, 120)
    y = rng.poisson(np.exp(offset + rng.normal(0, 0.5, 120)))
    base = -special.gammaln(y + 1)

    def log_groups(h, z):
        eta = offset + h[0] + jnp.exp(h[1]) * z
        return norm.logpdf(z) + base + y * eta - jnp.exp(eta)

    return independent_groups(log_groups, _location_and_scale, at=[-2, -1], reach=9)


def sparse_means():
    """200 means in unit noise, all but ten of them zero, with Student priors; then a log scale."""
    rng = np.random.default_rng(200)
    y = rng.normal(rng.permutation(np.r_[rng.normal(0, 4, 10), np.zeros(190)]))
    return independent_groups(
        lambda h, z: student_t.logpdf(z, 3) + norm.logpdf(y, jnp.exp(h[0]) * z),
        partial(_half, cauchy),
        at=[-1],
        reach=2000,
    )


def logistic_regression():
    """An intercept, eight correlated covariates and three binary ones."""
    rng = np.random.default_rng(12)
    design = np.c_[np.ones(500), _columns(rng, 500, 8, 0.5), rng.random((500, 3)) < 0.4]
    y = rng.binomial(1, special.expit(design @ np.r_[-0.5, rng.normal(0, 0.4, 11)]))
    return generalised_linear(design, y, jax.nn.softplus, 0.0, 2.5)


def poisson_regression():
    """An intercept, 20 correlated covariates and four binary ones."""
    rng = np.random.default_rng(25)
    design = np.c_[np.ones(400), _columns(rng, 400, 20, 0.5), rng.random((400, 4)) < 0.4]
    y = rng.poisson(np.exp(design @ np.r_[1, rng.normal(0, 0.15, 24)]))
    return generalised_linear(design, y, jnp.exp, -special.gammaln(y + 1).sum(), 2.5)


#: In order of dimension. A number in a name is the dimension.
CASES = {
    "poisson_rate": poisson_rate,
    "logistic_2": small_logistic,
    "banana": banana,
    "two_modes": two_modes,
    "regression_3": partial(regression, 2, 25),
    "student": partial(student, 4, 6.0),
    "log_gammas": partial(log_gammas, 5),
    "regression_8": partial(regression, 7, 40),
    "schools": schools,
    "logistic_12": logistic_regression,
    "spline": spline,
    "poisson_regression": poisson_regression,
    "binomial_groups": binomial_groups,
    "ridge": ridge,
    "regression_60": partial(regression, 59, 300),
    "crossed_effects": crossed_effects,
    "varying_intercepts": varying_intercepts,
    "groups_102": partial(groups, 100, at=-1),
    "poisson_groups": poisson_groups,
    "state_space": state_space,
    "sparse_means": sparse_means,
    "groups_300": partial(groups, 298, at=0),
}
#: The cases on which defaults may be chosen. The others are for reporting only.
TUNING = (
    "poisson_rate",
    "banana",
    "student",
    "regression_8",
    "schools",
    "logistic_12",
    "binomial_groups",
    "ridge",
    "varying_intercepts",
    "groups_102",
    "sparse_means",
)
