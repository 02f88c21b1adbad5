"""Other ways to integrate from scattered points of unknown density."""

import numpy as np
from scipy import linalg, optimize, spatial, special

_NUGGET = 1e-8
_TUNING_POINTS = 500


def gaussian_process(values, x, bounds):
    """Bayesian quadrature with a Gaussian covariance, whose length maximises the likelihood."""
    spread = np.subtract(*np.percentile(x, [75, 25], axis=0))
    squared = spatial.distance.cdist(x / spread, x / spread, "sqeuclidean")

    def factor(length, m):
        covariance = np.exp(np.maximum(-squared[:m, :m] / (2 * length**2), -60))
        return linalg.cho_factor(covariance + _NUGGET * np.eye(len(covariance)), check_finite=False)

    def deviance(log_length):
        chol, y = factor(np.exp(log_length), _TUNING_POINTS), values[:_TUNING_POINTS]
        return len(y) * np.log(y @ linalg.cho_solve(chol, y)) + 2 * np.log(np.diag(chol[0])).sum()

    length = np.exp(optimize.minimize_scalar(deviance, bounds=(-4, 1.5), options={"xatol": 0.05}).x)
    low, high = (-np.inf, np.inf) if bounds is None else bounds
    width = length * spread
    inside = special.ndtr((high - x) / width) - special.ndtr((low - x) / width)
    mass = (inside * width * np.sqrt(2 * np.pi)).prod(1)
    return mass @ linalg.cho_solve(factor(length, len(x)), values)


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
