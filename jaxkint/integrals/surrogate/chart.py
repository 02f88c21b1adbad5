"""The surrogate's coordinates t, in which what matters lies within ±1, and its envelope.

A stationary process has no integral over an open domain. There the model is multiplied by a
Gaussian envelope, fitted to the size of the integrand.
"""

from typing import NamedTuple

import numpy as np

from jaxkint.integrals.targets import Box, Product, line_rule, nodes_per_axis
from jaxkint.linalg import eigenvectors
from jaxkint.loops import choose, when
from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.weights.tilt import tilt

# t = ±1 lies this many standard deviations out on the envelope.
_DEVIATIONS = 3.0
# In t: where the rules on open axes end, and where far points are held, clear of overflow.
_LAST_NODE, _FURTHEST = 10.0, 30.0
# An envelope that is this many times wider than the points that carry it is no longer measured.
_MAX_WIDENING = 3.0
# Turning the axes hides any product structure, so it must cut the envelope's misfit to this.
_GAIN_TO_TURN = 0.7
_MAX_TURNED_AXES = 12
# The share of the points at each end that may be outliers.
_TRIMMED = 0.005


class Chart(NamedTuple):
    """``t = (x - origin) @ matrix``, and the envelope ``exp(Σ slope t - curvature t² / 2)``.

    The product of `unit` is the volume in x of a unit cube in t.
    """

    origin: Numbers
    matrix: Numbers
    unit: Numbers
    slope: Numbers
    curvature: Numbers

    @classmethod
    def spanning(cls, lower: Numbers, upper: Numbers) -> "Chart":
        """The chart with no envelope in which this box runs from -1 to 1."""
        xp = namespace(lower, upper)
        unit = xp.where(upper > lower, (upper - lower) / 2, 1)
        return cls((lower + upper) / 2, xp.diag(1 / unit), unit, 0 * unit, 0 * unit)

    def place(self, points: Numbers) -> Numbers:
        """The t of each row."""
        return ((points - self.origin) @ self.matrix).clip(-_FURTHEST, _FURTHEST)

    def log_envelope(self, t: Numbers) -> Numbers:
        """Each axis's term, shaped like `t`."""
        return t * (self.slope - self.curvature * t / 2)

    def rule(self, target: Box | Product) -> Product:
        """The target as a rule for each axis of t."""
        if isinstance(target, Product):
            return target._replace(nodes=self.place(target.nodes))
        xp, finite = namespace(self, target), is_finite(target)
        # Twice the scale, so that the nodes thin out from where the envelope falls.
        ends = [
            2 * ((side - self.origin) / self.unit).clip(-_LAST_NODE, _LAST_NODE) for side in target
        ]
        nodes, weights = line_rule(*ends, nodes_per_axis(len(finite)))
        sides = xp.where(finite, target.upper - target.lower, 1)
        return Product(nodes / 2, weights / 2 * self.unit / sides, xp.zeros(()))


def is_finite(box: Box) -> Numbers:
    """For each axis."""
    return namespace(box).isfinite(box.upper - box.lower)


def extent(points: Numbers, used: Numbers, trimmed: float = 0.0) -> Box:
    """The box that holds the `used` rows, less a share at each end of any axis that can spare it."""
    xp, count = namespace(points, used), used.sum()
    ordered = xp.sort(xp.where(used[:, None], points, np.inf), axis=0)
    skipped = (trimmed * count).astype(int)
    lower, upper = ordered[skipped], ordered[count - 1 - skipped]
    return choose(upper > lower, Box(lower, upper), Box(ordered[0], ordered[count - 1]))


def chart_of_sample(points: Numbers, used: Numbers, box: Box, periodic: np.ndarray) -> Chart:
    """The chart that spans the points, and one turn of each periodic axis."""
    return Chart.spanning(*choose(periodic, box, extent(points, used, _TRIMMED)))


def chart_of_envelope(
    points: Numbers, sizes: Numbers, used: Numbers, box: Box, opened: Numbers
) -> Chart:
    """On the `opened` axes, the Gaussian that fits `sizes` by Poisson regression; else the box."""
    xp, d = namespace(points, sizes, box), points.shape[1]
    shares = safe_divide(sizes, sizes.sum())
    centre = shares @ points
    spread = xp.sqrt(shares @ (points - centre) ** 2)
    z = safe_divide(points - centre, spread).clip(-_FURTHEST, _FURTHEST)
    unbounded = xp.isinf(box.lower) & xp.isinf(box.upper)

    def fit(rows: np.ndarray, columns: np.ndarray) -> tuple[Numbers, Numbers, Numbers]:
        """The slope, the precision with these entries, and the misfit."""
        free = (rows == columns) | (unbounded[rows] & unbounded[columns])
        features = xp.concatenate([z, -z[:, rows] * z[:, columns] * free / 2], axis=1)
        start = xp.asarray(np.r_[np.zeros(d), (rows == columns) / 2])
        found = tilt(features, used, shares @ features, xp.full_like(start, 1e-9), start)
        half = (np.eye(d)[rows].T * found.coefficients[d:]) @ np.eye(d)[columns] / 2
        return found.coefficients[:d], half + half.T, ((found.weights - shares) ** 2).sum()

    slope, precision, misfit = fit(np.arange(d), np.arange(d))
    if 1 < d <= _MAX_TURNED_AXES:

        def turn(upright: tuple) -> tuple:
            *turned, left = fit(*np.triu_indices(d))
            return choose(left < _GAIN_TO_TURN * misfit, tuple(turned), upright)

        slope, precision = when(unbounded.sum() > 1, turn, (slope, precision))

    # The symmetric root turns the axes least.
    vectors = eigenvectors(precision)
    values = xp.maximum(((vectors @ precision) * vectors).sum(1), _MAX_WIDENING**-2)
    peak = centre + spread * (vectors.T @ (vectors @ slope / values))
    root = (vectors.T * xp.sqrt(values)) @ vectors
    # Where the peak lies past a side, the envelope falls from that side, and more steeply.
    origin = peak.clip(box.lower, box.upper)
    fall = (peak - origin) / spread * xp.diag(root)
    deviations = _DEVIATIONS / (1 + abs(fall) / _DEVIATIONS)
    alone = xp.diag(root) * ~unbounded
    # The determinant of the turned block, shared out among its axes.
    log_turned = xp.log(values).sum() / 2 - xp.log(xp.where(unbounded, 1, alone)).sum()
    stretch = xp.where(unbounded, xp.exp(log_turned / xp.maximum(unbounded.sum(), 1)), alone)
    unit = spread * deviations / stretch
    closed = Chart.spanning(*(xp.where(opened, 0, side) for side in box))
    matrix = root / spread[:, None] / deviations
    return choose(opened, Chart(origin, matrix, unit, fall * deviations, deviations**2), closed)
