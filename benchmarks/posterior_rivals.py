"""Published estimators of posterior means and of the evidence, in float64."""

import numpy as np
from scipy import linalg, special, stats

#: Squared kernel lengths, as multiples of the mean squared distance between draws.
_LENGTHS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
#: Shares of the kernel's diagonal that are added to it.
_NUGGETS = (1e-11, 1e-7, 1e-3)
_VALIDATION_DRAWS = 1000


def _quadratic_features(x, scores):
    i, j = np.triu_indices(x.shape[1])
    z = x - x.mean(0)
    return np.c_[
        np.ones(len(x)), scores, z[:, i] * scores[:, j] + z[:, j] * scores[:, i] + 2 * (i == j)
    ]


def _stein_kernel(z, g, squared_length):
    """The operator Laplacian + g . grad, on both arguments of 1 / (1 + |x - y|^2 / length^2)."""
    d, squares, along = z.shape[1], np.sum(z * z, 1), np.sum(z * g, 1)
    kernel = np.empty((len(z), len(z)))
    for start in range(0, len(z), 64):
        i, j = slice(start, start + 64), slice(start, None)
        distance = np.maximum(squares[i, None] + squares[j] - 2 * z[i] @ z[j].T, 0)
        # Each point's score, along the difference of the two points.
        left, right = along[i, None] - g[i] @ z[j].T, z[i] @ g[j].T - along[j]
        q = 1 / (squared_length + distance)
        u = distance * q
        bracket = (
            48 * u * u + (d + 2) * (d - 12 * u) + (d + 2 - 6 * u) * (left - right) - left * right
        )
        kernel[i, j] = 2 * squared_length * q * q * (4 * q * bracket + g[i] @ g[j].T)
        kernel[j, i] = kernel[i, j].T
    return kernel


def _polynomials(z, g):
    """Second-order features if there are two draws for each, and otherwise first-order ones."""
    n, d = z.shape
    return _quadratic_features(z, g) if (d + 1) * (d + 2) <= n else np.c_[np.ones(n), g]


def _root(kernel, nugget):
    """A Cholesky factor, with a larger nugget if rounding calls for one."""
    padded = kernel.copy()
    np.fill_diagonal(padded, (1 + nugget) * np.diag(kernel))
    root, failed = linalg.lapack.dpotrf(padded.T, lower=1, overwrite_a=1)
    if failed and nugget >= 1:
        raise np.linalg.LinAlgError("The Stein kernel is not positive definite.")
    return _root(kernel, 100 * nugget) if failed else root


def _leave_one_out(root, basis, values):
    """The mean squared leave-one-out error of each column of values."""
    inverse = linalg.lapack.dtrtri(root, lower=1)[0]
    q = linalg.qr(inverse @ basis, mode="economic")[0]
    inverse -= q @ (q.T @ inverse)
    errors = inverse.T @ (inverse @ values) / np.sum(inverse**2, axis=0)[:, None]
    return np.mean(errors**2, axis=0)


def _weights(root, basis):
    whitened = linalg.solve_triangular(root, basis, lower=True)
    r = np.linalg.qr(whitened, mode="r")
    first = linalg.cho_solve((r, False), np.eye(len(r))[0])
    return linalg.solve_triangular(root, whitened @ first, lower=True, trans="T")


def semi_exact(x, scores, values):
    """Semi-exact control functionals (South, Karvonen, Nemeth, Girolami and Oates).

    It fits all the distinct draws, whitened, with the second-order Stein operator on a rational
    quadratic kernel. Each column of values gets its own length and nugget, by leave-one-out error
    on 1,000 draws. As the cost is cubic, the columns share a shortlist of three settings, or
    fewer in high dimensions.
    """
    x, scores, values = (np.asarray(a, float) for a in (x, scores, values))
    rows = np.sort(np.unique(x, axis=0, return_index=True)[1])
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(x.T)))
    z, g = np.linalg.solve(factor, (x[rows] - x.mean(0)).T).T, scores[rows] @ factor
    basis, values = _polynomials(z, g), values[rows]
    lengths = 2 * z.shape[1] * np.array(_LENGTHS)

    # The subset may be too small for the quadratic terms, so they are taken out beforehand.
    few = np.linspace(0, len(z) - 1, min(len(z), _VALIDATION_DRAWS)).astype(int)
    fit = np.linalg.solve(basis.T @ basis, basis.T @ values)
    residuals, small_basis = values[few] - basis[few] @ fit, _polynomials(z[few], g[few])
    settings, errors = [], []
    for length in lengths:
        kernel = _stein_kernel(z[few], g[few], length)
        for nugget in _NUGGETS:
            settings.append((length, nugget))
            errors.append(_leave_one_out(_root(kernel, nugget), small_basis, residuals))
    losses = np.log(np.array(errors) + 1e-20 * values.var(0) + np.finfo(float).tiny)

    shortlist, best, width = [], np.inf, basis.shape[1] + 3 * z.shape[1]
    for _ in range(3 if width < 500 else 2 if width < 1100 else 1):
        shortlist.append(np.argmin(np.minimum(losses, best).sum(1)))
        best = losses[shortlist].min(0)
    choices = np.array(shortlist)[np.argmin(losses[shortlist], axis=0)]
    estimates = np.empty(values.shape[1])
    for k in np.unique(choices):
        length, nugget = settings[k]
        weights = _weights(_root(_stein_kernel(z, g, length), nugget), basis)
        estimates[choices == k] = weights @ values[:, choices == k]
    return estimates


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


def warp_bridge(x, values, log_density, evaluations, effective, rng):
    """Bridge sampling for the symmetrised density (Warp-III), against a normal law."""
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
