"""Other ways to integrate from scattered points of unknown density."""

import itertools

import numpy as np
from scipy import linalg, optimize, spatial, special

_TUNING_POINTS = 500
_POINTS_PER_TERM = 2
_MAX_TERMS = 1100


def gaussian_process(values, x, bounds):
    """Bayesian quadrature with a Gaussian covariance, a length an axis and a noise level.

    They maximise the likelihood of 500 points, by L-BFGS with exact gradients. The mean is a
    fitted constant in a box, and zero on an open domain.
    """
    spread, d = x.std(0), x.shape[1]
    z = (x - x.mean(0)) / spread
    level = 0.0 if bounds is None else values.mean()

    def covariance(z, logs):
        scaled = z / np.exp(logs[:d])
        smooth = np.exp(-np.minimum(spatial.distance.cdist(scaled, scaled, "sqeuclidean") / 2, 99))
        return scaled, smooth, linalg.cho_factor(smooth + np.exp(logs[d]) * np.eye(len(z)))

    def deviance(logs):
        y = values[:_TUNING_POINTS] - level
        scaled, smooth, factor = covariance(z[:_TUNING_POINTS], logs)
        inverse = np.triu(linalg.lapack.dpotri(factor[0])[0])
        a = linalg.cho_solve(factor, y)
        slope = inverse + np.triu(inverse, 1).T - np.outer(a, a) * len(y) / (y @ a)
        pull = slope * smooth
        lengths = 2 * (pull.sum(1) @ scaled**2 - np.sum(scaled * (pull @ scaled), 0))
        value = len(y) * np.log(y @ a) + 2 * np.log(np.diag(factor[0])).sum()
        return value / len(y), np.r_[lengths, np.exp(logs[d]) * np.trace(slope)] / len(y)

    start, limits = np.r_[np.full(d, np.log(d) / 2), -6], [(-4, 7)] * d + [(-27, 3)]
    logs = optimize.minimize(deviance, start, jac=True, bounds=limits, options={"ftol": 1e-5}).x
    low, high = (-np.inf, np.inf) if bounds is None else bounds
    width = np.exp(logs[:d]) * spread
    inside = special.erf((high - x) / width / 2**0.5) - special.erf((low - x) / width / 2**0.5)
    weights = linalg.cho_solve(
        covariance(z, logs)[2],
        np.c_[(inside * width * np.sqrt(np.pi / 2)).prod(1), np.ones(len(x))],
    )
    if bounds is None:
        return weights[:, 0] @ values
    shortfall = (high - low) ** d - weights[:, 0].sum()
    return (weights[:, 0] + shortfall * weights[:, 1] / weights[:, 1].sum()) @ values


def polynomial(values, x, bounds):
    """Least squares on Legendre polynomials in a box, of the degree that leave-one-out prefers."""
    (n, d), (low, high) = x.shape, bounds
    table = np.polynomial.legendre.legvander(2 * (x - low) / (high - low) - 1, 30)
    columns, sizes = [], []
    for degree in range(31):
        terms = list(itertools.combinations_with_replacement(range(d), degree))
        if len(columns) + len(terms) > min(n / _POINTS_PER_TERM, _MAX_TERMS):
            break
        powers = [np.bincount(np.array(term, int), minlength=d) for term in terms]
        columns += [table[:, range(d), power].prod(1) for power in powers]
        sizes.append(len(columns))
    q, r = linalg.qr(np.transpose(columns), mode="economic")
    along = q.T @ values
    residuals = (values[:, None] - np.cumsum(q * along, 1)) / (1 - np.cumsum(q**2, 1))
    best = min(sizes, key=lambda size: np.mean(residuals[:, size - 1] ** 2))
    return linalg.solve_triangular(r[:best, :best], along[:best])[0] * (high - low) ** d


def voronoi(values, x, bounds):
    """Each value times the volume of its Voronoi cell, within the bounds or the data's box."""
    n, d = x.shape
    low, high = (
        (x.min(0) - 1e-6, x.max(0) + 1e-6) if bounds is None else np.outer(bounds, np.ones(d))
    )
    if d == 1:
        order = np.argsort(x[:, 0])
        edges = np.r_[low, (x[order[1:], 0] + x[order[:-1], 0]) / 2, high]
        return np.diff(edges) @ values[order]
    # Mirror images make every side of the box a wall between cells.
    mirrors = [
        np.where(np.arange(d) == k, 2 * side[k] - x, x) for side in (low, high) for k in range(d)
    ]
    diagram = spatial.Voronoi(np.concatenate([x, *mirrors]))
    cells = (diagram.vertices[diagram.regions[region]] for region in diagram.point_region[:n])
    return (
        np.array([spatial.ConvexHull(cell, qhull_options="QJ").volume for cell in cells]) @ values
    )
