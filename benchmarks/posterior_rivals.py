"""Published estimators of posterior means and of the evidence, in float64."""

import numpy as np
from scipy import linalg, special, stats

_LANDMARKS = 2000
_NUGGETS = (1e-7, 1e-3, 1.0)


def _quadratic_features(x, scores):
    i, j = np.triu_indices(x.shape[1])
    z = x - x.mean(0)
    return np.c_[
        np.ones(len(x)), scores, z[:, i] * scores[:, j] + z[:, j] * scores[:, i] + 2 * (i == j)
    ]


def zero_variance(x, scores, values):
    """Second-order zero-variance control variates, by least squares."""
    return np.linalg.lstsq(_quadratic_features(x, scores), values)[0][0]


def semi_exact(x, scores, values):
    """Semi-exact control functionals: second order, a Gaussian Stein kernel, the median length.

    The cost is cubic, so the distinct draws are thinned to 2,000. Each function gets the nugget
    with the least leave-one-out error.
    """
    rows = np.sort(np.unique(x, axis=0, return_index=True)[1])
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _LANDMARKS)).astype(int)]
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(x.T)))
    z, g = np.linalg.solve(factor, (x[rows] - x.mean(0)).T).T, scores[rows] @ factor
    squares, along = np.sum(z * z, 1), np.sum(z * g, 1)
    distance = squares[:, None] + squares - 2 * z @ z.T
    length = np.median(distance) / 2
    drift = along[:, None] + along - z @ g.T - g @ z.T
    kernel = np.exp(-distance / (2 * length)) * (
        (z.shape[1] + drift - distance / length) / length + g @ g.T
    )
    basis = _quadratic_features(z, g)
    estimates, errors = [], []
    for nugget in _NUGGETS:
        factor = linalg.cholesky(kernel + nugget * np.diag(np.diag(kernel)), lower=True)
        root = linalg.lapack.dtrtri(factor, lower=1)[0]
        solved = root.T @ (root @ basis)
        projection = np.linalg.solve(basis.T @ solved, solved.T)
        fit = projection @ values[rows]
        residual = root.T @ (root @ (values[rows] - basis @ fit))
        diagonal = np.sum(root**2, axis=0) - np.sum(solved * projection.T, axis=1)
        estimates.append(fit[0])
        errors.append(np.mean((residual / diagonal[:, None]) ** 2, axis=0))
    return np.choose(np.argmin(errors, axis=0), estimates)


def _bridge(at_draws, at_new, effective):
    share = effective / (effective + len(at_new))
    level = np.median(at_draws)
    for _ in range(200):
        top = np.mean(1 / (share + (1 - share) * np.exp(np.minimum(level - at_new, 700))))
        bottom = np.mean(1 / (share * np.exp(np.minimum(at_draws - level, 700)) + 1 - share))
        level += np.log(top / bottom)
    return level


def _halves(x, values):
    half = len(x) // 2
    return stats.multivariate_normal(x[:half].mean(0), np.cov(x[:half].T)), x[half:], values[half:]


def bridge(x, values, log_density, evaluations, effective, rng):
    """Bridge sampling against a Gaussian fitted to the other half of the draws."""
    law, x, values = _halves(x, values)
    new = law.rvs(evaluations, random_state=rng).reshape(evaluations, -1)
    return _bridge(values - law.logpdf(x), log_density(new) - law.logpdf(new), effective / 2)


def warp_bridge(x, values, log_density, evaluations, effective, rng):
    """The same for the symmetrised density (Warp-III), which needs each draw's mirror image."""
    law, x, values = _halves(x, values)
    step = -(-2 * len(x) // evaluations)
    x, values = x[::step], values[::step]
    new = law.rvs((evaluations - len(x)) // 2, random_state=rng).reshape(-1, x.shape[1])

    def ratio(points, own):
        return (
            np.logaddexp(own, log_density(2 * law.mean - points)) - np.log(2) - law.logpdf(points)
        )

    return _bridge(ratio(x, values), ratio(new, log_density(new)), min(effective / 2, len(x)))


def thames(x, values):
    """Reciprocal importance sampling, uniform on the ellipsoid of squared radius d + 1."""
    law, x, values = _halves(x, values)
    d = x.shape[1]
    inside = 2 * (law.logpdf(law.mean) - law.logpdf(x)) < d + 1
    log_volume = (
        d / 2 * np.log(np.pi * (d + 1))
        - special.gammaln(d / 2 + 1)
        + np.linalg.slogdet(law.cov)[1] / 2
    )
    return log_volume + np.log(len(x)) - special.logsumexp(-values[inside])
