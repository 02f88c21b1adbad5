"""Fit the envelope of an open domain: a Gaussian, and for a product, each factor's shape."""

import numpy as np

from jaxkint.integrals.surrogate.chart import FURTHEST, Chart, Shape, extent
from jaxkint.integrals.targets import Box
from jaxkint.linalg import eigenvectors, solve
from jaxkint.loops import choose, when
from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.weights.tilt import tilt

# t = ±1 lies this many standard deviations out on the Gaussian.
_DEVIATIONS = 3.0
# A Gaussian that is this many times wider than the points that carry it is no longer measured.
_MAX_WIDENING = 3.0
# Past this a full precision has more entries than a sample of ordinary size can fix.
_MAX_TURNED_AXES = 12
# A shape's terms for each axis, and the rows that each term needs.
_MAX_TERMS, _ROWS_PER_TERM = 16, 8
# Smaller values, beside the largest, have no say in a shape.
_NEGLIGIBLE = 1e-8
# A shape must leave this share of the log values' misfit. Less exact products go to the trend.
_GAIN_TO_SHAPE = 2e-3
# A shape whose tails put this share of the mass in question is wild, and is dropped.
_MAX_IN_QUESTION = 0.01


def chart_of_envelope(
    points: Numbers, sizes: Numbers, used: Numbers, box: Box, opened: Numbers
) -> Chart:
    """On the `opened` axes, the envelope that fits `sizes`; on the others, the box.

    The Gaussian is twice the Poisson regression of their roots, which gives more points a say.
    """
    xp, d = namespace(points, sizes, box), points.shape[1]
    shares = safe_divide(xp.sqrt(sizes), xp.sqrt(sizes).sum())
    centre = shares @ points
    spread = xp.sqrt(shares @ (points - centre) ** 2)
    z = safe_divide(points - centre, spread).clip(-FURTHEST, FURTHEST)
    unbounded = xp.isinf(box.lower) & xp.isinf(box.upper)

    def fit(rows: np.ndarray, columns: np.ndarray) -> tuple[Chart, Numbers]:
        """The chart whose precision has these entries, and its cross-validated misfit."""
        free = (rows == columns) | (unbounded[rows] & unbounded[columns])
        features = xp.concatenate([z, -z[:, rows] * z[:, columns] * free / 2], axis=1)
        start = xp.asarray(np.r_[np.zeros(d), (rows == columns) / 2])
        base, ridge = xp.where(used, 0.0, -np.inf), xp.full_like(start, 1e-9)
        found = tilt(features, base, shares @ features, ridge, start)
        upper = (np.eye(d)[rows].T * found.coefficients[d:]) @ np.eye(d)[columns]
        gaussian = 2 * found.coefficients[:d], upper + upper.T
        misfit = ((found.weights - shares) ** 2).sum() / _spare(d + free.sum(), shares) ** 2
        principal = unbounded.all() & (rows != columns).any()
        chart = _chart_of_gaussian(centre, spread, *gaussian, box, opened, principal)
        return chart._replace(shape=_shape(chart, points, sizes, shares, box)), misfit

    chart, misfit = fit(np.arange(d), np.arange(d))
    if not 1 < d <= _MAX_TURNED_AXES:
        return chart

    def turn(chart: Chart) -> Chart:
        turned, left = fit(*np.triu_indices(d))
        return choose((left < misfit) | turned.is_shaped(), turned, chart)

    return when((unbounded.sum() > 1) & ~chart.is_shaped(), turn, chart)


def _spare(parameters: Numbers, shares: Numbers) -> Numbers:
    """The share of the effective points that a fit leaves to measure its misfit by."""
    return (1 - parameters * (shares @ shares)).clip(0.1, 1)


def _chart_of_gaussian(
    centre: Numbers,
    spread: Numbers,
    slope: Numbers,
    precision: Numbers,
    box: Box,
    opened: Numbers,
    principal: Numbers,
) -> Chart:
    xp = namespace(centre, box)
    unbounded = xp.isinf(box.lower) & xp.isinf(box.upper)
    vectors = eigenvectors(precision)
    values = xp.maximum(((vectors @ precision) * vectors).sum(1), _MAX_WIDENING**-2)
    peak = centre + spread * (vectors.T @ (vectors @ slope / values))
    # The symmetric root leaves alone the axes that have a side.
    root = (vectors.T * xp.sqrt(values)) @ vectors
    # Where the peak lies past a side, the envelope falls from that side, and more steeply.
    origin = peak.clip(box.lower, box.upper)
    fall = (peak - origin) / spread * xp.diag(root)
    deviations = _DEVIATIONS / (1 + abs(fall) / _DEVIATIONS)
    # The determinant of the turned block, shared out among its axes.
    alone = xp.where(unbounded, 1, xp.diag(root))
    log_turned = xp.log(values).sum() / 2 - xp.log(alone).sum()
    stretch = xp.where(unbounded, xp.exp(log_turned / xp.maximum(unbounded.sum(), 1)), alone)
    # Otherwise the principal axes are best, as a skew or a ridge tends to lie along one.
    root = xp.where(principal, vectors.T * xp.sqrt(values), root)
    matrix, unit = root / spread[:, None] / deviations, spread * deviations / stretch
    closed = Chart.spanning(*(xp.where(opened, 0, side) for side in box))
    return choose(opened, Chart(origin, matrix, unit, fall * deviations, deviations**2), closed)


def no_shape(rows: int, like: Numbers) -> Shape:
    """A shape of zero, with as many terms as these rows can afford."""
    xp, d = namespace(like), len(like)
    terms = min(_MAX_TERMS, max(rows // (_ROWS_PER_TERM * d), 3))
    ones = xp.ones((d, terms - 1))
    return Shape(xp.zeros((d, terms)), ones, ones, xp.zeros(()))


def _shape(chart: Chart, points: Numbers, sizes: Numbers, shares: Numbers, box: Box) -> Shape:
    """What the log sizes add to the Gaussian on each axis, if they are such a sum; else zero."""
    xp, t, none = namespace(points, sizes), chart.place(points), no_shape(len(points), chart.unit)
    counted, count = sizes > _NEGLIGIBLE * sizes.max(), none.knots.shape[1]
    # The knots thin out into the tails, as the nodes of the rules do.
    first, last = (xp.arcsinh(2 * side)[:, None] for side in extent(t, counted))
    places = first + (last - first) * np.linspace(0, 1, count)
    widths = 0.75 * xp.cosh(places) * (last - first) / (count - 1)
    shape = none._replace(knots=xp.sinh(places) / 2, widths=widths)

    logs = xp.log(xp.where(counted, sizes, 1)) - chart.log_envelope(t).sum(1)
    table = xp.concatenate([shape.terms(t).reshape(len(t), -1), logs[:, None]], axis=1)
    weights = shares * counted
    table = (table - weights @ table / weights.sum()) * xp.sqrt(weights)[:, None]
    gram = table.T @ table
    found = solve(gram[:-1, :-1] + 1e-12 * xp.diag(xp.diag(gram)[:-1]), gram[:-1, -1])
    misfit = (gram[-1, -1] - gram[-1, :-1] @ found) / _spare(len(found), shares) ** 2
    shape = shape._replace(coefficients=found.reshape(none.coefficients.shape))

    # Past the last knots the data no longer say whether the tails bend, or fall as a power.
    shaped = chart._replace(shape=shape)
    nodes, weights, _ = shaped.rule(box)
    inner = nodes.clip(shape.knots[:, 0], shape.knots[:, -1])
    back = inner - 1e-4 * xp.sign(nodes - inner)
    bent, edge, before = (shaped.log_envelope(at) for at in (nodes, inner, back))
    reach = xp.maximum(abs(inner), 1)
    power = edge + (edge - before) / 1e-4 * reach * xp.log1p(abs(nodes - inner) / reach)
    masses = [(weights * xp.exp(logs)).sum(0) for logs in (bent, power)]
    in_question = abs(masses[1] / masses[0] - 1).sum()
    kept = (misfit < _GAIN_TO_SHAPE * gram[-1, -1]) & (in_question < _MAX_IN_QUESTION)
    # Factors of two peaks each would multiply to further peaks, where there may be no points.
    heights = xp.exp(bent - bent.max(0))
    travel = abs(xp.diff(heights, axis=0)).sum(0) + heights[0] + heights[-1]
    kept &= (travel > 2.001).sum() < 2
    # Nor may its peak lie far above what any point saw, beyond the distance that d axes explain.
    seen = xp.where(counted, shaped.log_envelope(t).sum(1), -np.inf).max()
    kept &= bent.max(0).sum() < seen + 0.75 * t.shape[1]
    # A Gaussian that is right to rounding needs no shape.
    return choose(kept & (gram[-1, -1] > 1e-12), shape._replace(in_question=in_question), none)
