"""The surrogate's coordinates t, in which what matters lies within ±1, and its envelope.

A stationary process has no integral over an open domain. There the model is multiplied by an
envelope, fitted to the size of the integrand.
"""

from typing import NamedTuple

import numpy as np

from jaxkint.integrals.targets import Box, Product, line_rule, nodes_per_axis
from jaxkint.loops import choose, in_chunks
from jaxkint.numerics import Numbers, namespace

# In t: where the rules on open axes end, and where far points are held, clear of overflow.
_LAST_NODE, FURTHEST = 10.0, 30.0
# The share of the points at each end that may be outliers.
TRIMMED = 0.005


class Shape(NamedTuple):
    """For each axis, a sum of smoothed kinks, which continues as a straight line past the last."""

    coefficients: Numbers  # (d, terms)
    knots: Numbers  # (d, terms - 1)
    widths: Numbers  # (d, terms - 1)
    in_question: Numbers  # the share of the mass that other tails, as likely, would add or remove

    def terms(self, t: Numbers) -> Numbers:
        """Shape ``(n, d, terms)``, zero where `t` is."""
        xp, t = namespace(t), t[..., None]
        kinks = xp.sqrt((t - self.knots) ** 2 + self.widths**2) - xp.hypot(self.knots, self.widths)
        return xp.concatenate([t, kinks], axis=-1)


class Chart(NamedTuple):
    """``t = (x - origin) @ matrix``; the envelope is ``exp(Σ slope t - curvature t² / 2 + shape)``.

    The product of `unit` is the volume in x of a unit cube in t.
    """

    origin: Numbers
    matrix: Numbers
    unit: Numbers
    slope: Numbers
    curvature: Numbers
    shape: Shape | None = None

    @classmethod
    def spanning(cls, lower: Numbers, upper: Numbers) -> "Chart":
        """The chart with no envelope in which this box runs from -1 to 1."""
        xp = namespace(lower, upper)
        unit = xp.where(upper > lower, (upper - lower) / 2, 1)
        return cls((lower + upper) / 2, xp.diag(1 / unit), unit, 0 * unit, 0 * unit)

    def is_shaped(self) -> Numbers:
        """Whether the envelope is more than a Gaussian."""
        return self.shape is not None and self.shape.coefficients.any()

    def place(self, points: Numbers) -> Numbers:
        """The t of each row."""
        return ((points - self.origin) @ self.matrix).clip(-FURTHEST, FURTHEST)

    def log_envelope(self, t: Numbers) -> Numbers:
        """Each axis's term, shaped like `t`, and zero where `t` is."""
        logs = t * (self.slope - self.curvature * t / 2)
        if self.shape is None:
            return logs
        return logs + namespace(t).einsum(
            "nkj,kj->nk", self.shape.terms(t), self.shape.coefficients
        )

    def log_envelope_at(self, points: Numbers) -> Numbers:
        """The whole of it, for rows in the sample's frame."""
        terms = self.unit.size if self.shape is None else self.shape.coefficients.size
        return in_chunks(lambda some: self.log_envelope(self.place(some)).sum(1), terms, points)

    def rule(self, target: Box | Product) -> Product:
        """The target as a rule for each axis of t."""
        if isinstance(target, Product):
            return target._replace(nodes=self.place(target.nodes))
        xp, finite = namespace(self, target), is_finite(target)
        # Twice the scale, so that the nodes thin out from where the envelope falls.
        ends = [
            2 * ((side - self.origin) / self.unit).clip(-_LAST_NODE, _LAST_NODE) for side in target
        ]
        nodes, weights = line_rule(ends[0], ends[1], nodes_per_axis(len(finite)))
        sides = xp.where(finite, target.upper - target.lower, 1)
        missed = xp.zeros(()) if self.shape is None else self.shape.in_question
        return Product(nodes / 2, weights / 2 * self.unit / sides, missed)


def is_finite(box: Box) -> Numbers:
    """For each axis."""
    return namespace(box).isfinite(box.upper - box.lower)


def extent(points: Numbers, used: Numbers, trimmed: float = 0.0) -> Box:
    """The box round the `used` rows, less a share at each end of any axis that can spare it."""
    xp, count = namespace(points, used), used.sum()
    low, high = (xp.where(used[:, None], points, end) for end in (np.inf, -np.inf))
    whole = Box(low.min(0), high.max(0))
    if not trimmed:
        return whole
    ordered = xp.sort(low, axis=0)
    skipped = (trimmed * count).astype(int)
    lower, upper = ordered[skipped], ordered[count - 1 - skipped]
    return choose(upper > lower, Box(lower, upper), whole)


def chart_of_sample(points: Numbers, used: Numbers, box: Box, periodic: np.ndarray) -> Chart:
    """The chart that spans the points, and one turn of each periodic axis."""
    return Chart.spanning(*choose(periodic, box, extent(points, used, TRIMMED)))
