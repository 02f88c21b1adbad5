"""Monotone maps of single coordinates, each with its derivatives and an exact inverse."""

from typing import NamedTuple

import numpy as np

from jaxkint.numerics import Numbers, namespace

# Beyond this angle a bend is flat, which keeps its exponentials finite in float32.
_MAX_ANGLE = 20.0
#: In standard deviations: 0.23 apart in the middle, and wider out to six.
KNOTS = 2 * np.sinh(np.linspace(-1.8, 1.8, 33, dtype=np.float32))


class Image(NamedTuple):
    """A monotone map's value and slope, and the derivative of its log slope."""

    value: Numbers
    slope: Numbers
    drift: Numbers


def _arcsinh(x: Numbers, root: Numbers) -> Numbers:
    """Given ``root = sqrt(1 + x²)``. Only its absolute error matters, so one logarithm will do."""
    xp = namespace(x)
    sign = xp.copysign(np.float32(1), x)
    return sign * xp.log(sign * x + root)


def _sinh_cosh(angle: Numbers) -> tuple[Numbers, Numbers]:
    xp = namespace(angle)
    growth = xp.exp(xp.clip(angle, -_MAX_ANGLE, _MAX_ANGLE))
    decay = 1 / growth
    return (growth - decay) / 2, (growth + decay) / 2


def bend(shape: Numbers, u: Numbers) -> Image:
    """The sinh-arcsinh map of Jones and Pewsey. `shape` is the log tail weight, and the skew."""
    xp = namespace(shape, u)
    tail, skew, half = xp.exp(shape[0]), shape[1], u / 2
    root = xp.sqrt(1 + half * half)
    sinh, cosh = _sinh_cosh(tail * _arcsinh(half, root) - skew)
    drift = (tail * sinh / cosh - half / root) / (2 * root)
    return Image((sinh + skew) * (2 / tail), cosh / root, drift)


def unbend(shape: Numbers, y: Numbers) -> Numbers:
    """The inverse of `bend`."""
    xp = namespace(shape, y)
    tail, skew = xp.exp(shape[0]), shape[1]
    sinh = y * (tail / 2) - skew
    return 2 * _sinh_cosh((_arcsinh(sinh, xp.sqrt(1 + sinh * sinh)) + skew) / tail)[0]


class Spline(NamedTuple):
    """For each coordinate, the map whose slope is linear between `KNOTS` and constant past them.

    The slopes are ``(d, knots)``. Zero is sent to zero.
    """

    slopes: Numbers

    def forward(self, u: Numbers) -> Image:
        """At `u`, of shape ``(d, n)``."""
        knot, height, slope, curvature = self._pieces(KNOTS, u)
        step = u - knot
        local = slope + curvature * step
        return Image(height + step * (slope + local) / 2, local, curvature / local)

    def inverse(self, y: Numbers) -> Numbers:
        """The inverse of `forward`."""
        xp = namespace(self, y)
        knot, height, slope, curvature = self._pieces(self._heights(), y)
        rise = y - height
        local = xp.sqrt(xp.maximum(slope * slope + 2 * curvature * rise, 1e-20))
        return knot + 2 * rise / (slope + local)

    def _heights(self) -> Numbers:
        k = len(KNOTS)
        below = np.triu(np.ones((k - 1, k), np.float32), 1)
        rises = np.diff(KNOTS) * (self.slopes[:, 1:] + self.slopes[:, :-1]) / 2
        return rises @ (below - below[:, k // 2, None])

    def _pieces(self, edges: Numbers, at: Numbers) -> Numbers:
        """The left knot of the piece that holds each entry, and its height, slope and curvature."""
        xp, (d, k) = namespace(self, at), self.slopes.shape
        curvatures = xp.pad(xp.diff(self.slopes) / np.diff(KNOTS), ((0, 0), (0, 1)))
        knots = xp.broadcast_to(KNOTS, (d, k))
        table = xp.stack([knots, self._heights(), self.slopes, curvatures], axis=-1)
        passed = xp.sum(at[:, None] > edges[..., None], axis=1, dtype=np.int8)
        rows = xp.maximum(passed - 1, 0) + k * np.arange(d, dtype=np.int32)[:, None]
        found = xp.take(table.reshape(-1, 4), rows, axis=0, mode="clip")
        return found[..., 0], found[..., 1], found[..., 2], found[..., 3] * (passed > 0)
