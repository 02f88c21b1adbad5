"""One layer of the map: a rotation, free-form margins, an autoregressive step, and two bends.

Scores go through it by the chain rule written out, which serves NumPy arrays as well.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxkint.linalg import solve
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.transport.conditional import Conditional, Step
from jaxkint.posterior.transport.margins import KNOTS, Image, Spline, bend, unbend

# The radial bend is singular at the centre, which holds no mass to speak of from here on.
MIN_RADIAL_DIMENSION = 4


class Affine(NamedTuple):
    """The fixed start of a layer: ``turn @ ((x - centre) / scale)[order]``."""

    order: Numbers
    centre: Numbers
    scale: Numbers
    #: ``None`` where there are too few draws for a d x d matrix.
    turn: Numbers | None
    unturn: Numbers | None
    log_determinant: Numbers

    def forward(self, x: Numbers) -> Numbers:
        """The image of `x`."""
        u = ((x - self.centre) / self.scale)[self.order]
        return u if self.turn is None else self.turn @ u

    def inverse(self, u: Numbers) -> Numbers:
        """The inverse of `forward`."""
        u = u if self.unturn is None else self.unturn @ u
        return u[self.order.argsort()] * self.scale + self.centre

    def push(self, scores: Numbers) -> Numbers:
        """Gradients with respect to the image."""
        g = (scores * self.scale)[self.order]
        return g if self.unturn is None else self.unturn.T @ g

    def pull(self, g: Numbers) -> Numbers:
        """The inverse of `push`."""
        return (g if self.turn is None else self.turn.T @ g)[self.order.argsort()] / self.scale


class Warp(NamedTuple):
    """The trained part of a layer."""

    #: The strict triangles of two factors of a matrix of determinant one; ``None`` if it is large.
    mixing: Numbers | None
    #: The margins' log slopes, in a cosine basis.
    log_slopes: Numbers
    conditional: Conditional
    tails: Numbers  # (2, d, 1)
    #: For the log radius: a bend, a log scale and a shift.
    radial: Numbers | None

    def forward(self, u: Numbers) -> "Pass":
        """At `u`, of shape ``(d, n)``."""
        xp, d, mixing = namespace(self, u), len(u), self._mixing()
        margin = self._spline().forward(u if mixing is None else mixing @ u)
        step = self.conditional.forward(margin.value)
        tail = bend(self.tails, step.shifted * step.scale)
        z, radial = tail.value, None
        log_determinant = xp.sum(xp.log(margin.slope * tail.slope) + step.log_scale, axis=0)
        if self.radial is not None:
            radius, gain = _log_radius(z), xp.exp(self.radial[2])
            bent = bend(self.radial[:2], radius)
            stretch = (bent.value * gain + self.radial[3] - radius) / math.sqrt(2 * d)
            radial = Image(xp.exp(stretch), bent.slope * gain, bent.drift)
            z = z * radial.value
            log_determinant = log_determinant + d * stretch + xp.log(radial.slope)
        return Pass(z, log_determinant, mixing, margin, step, tail, radial)

    def inverse(self, z: Numbers) -> Numbers:
        """The `u` whose image is `z`."""
        xp, mixing = namespace(self, z), self._mixing()
        if self.radial is not None:
            bent = _log_radius(z)
            radius = unbend(self.radial[:2], (bent - self.radial[3]) * xp.exp(-self.radial[2]))
            z = z * xp.exp((radius - bent) / math.sqrt(2 * len(z)))
        u = self._spline().inverse(self.conditional.inverse(unbend(self.tails, z)))
        return u if mixing is None else solve(mixing, u)

    def _mixing(self) -> Numbers | None:
        if self.mixing is None:
            return None
        eye = np.eye(len(self.mixing), dtype=np.float32)
        lower = np.tri(len(eye), k=-1, dtype=np.float32)
        return (eye + self.mixing * lower) @ (eye + self.mixing * lower.T)

    def _spline(self) -> Spline:
        # Shrunk with frequency, so that steps of one size change the scores by about as much.
        frequency = np.arange(len(KNOTS))[:, None]
        places = (frequency.T + 0.5) / len(KNOTS)
        waves = np.cos(np.pi * frequency * places) / (1 + frequency / 2)
        return Spline(namespace(self).exp(self.log_slopes @ waves.astype(np.float32)))


class Pass(NamedTuple):
    """A warp at some points: their image, and each stage on the way."""

    z: Numbers
    log_determinant: Numbers
    mixing: Numbers | None
    margin: Image
    step: Step
    tail: Image
    #: The factor on the radius, and the slope and drift of the log radius's map.
    radial: Image | None

    def pull(self, scores: Numbers) -> Numbers:
        """The scores at the points, of the law that has `scores` at their image."""
        if self.radial is not None:
            d, inner = len(scores), self.tail.value
            outward = (self.radial.slope - 1) * ((scores * self.z).sum(0) + d)
            outward = (outward + math.sqrt(2 * d) * self.radial.drift) / _squared_radius(inner)
            scores = scores * self.radial.value + inner * outward
        scores = self.step.pull(scores * self.tail.slope + self.tail.drift)
        scores = scores * self.margin.slope + self.margin.drift
        return scores if self.mixing is None else self.mixing.T @ scores

    def push(self, scores: Numbers) -> Numbers:
        """The inverse of `pull`."""
        gap = scores - self.pull(-self.z)
        if self.mixing is not None:
            gap = solve(self.mixing.T, gap)
        gap = self.step.push(gap / self.margin.slope) / self.tail.slope
        if self.radial is not None:
            inner = self.tail.value
            outward = (1 / self.radial.slope - 1) * (gap * inner).sum(0) / _squared_radius(inner)
            gap = (gap + inner * outward) / self.radial.value
        return gap - self.z


class Layer(NamedTuple):
    """The fixed part, and the trained one."""

    affine: Affine
    warp: Warp

    def forward(self, x: Numbers) -> Pass:
        """At `x`. The result's `pull` and `push` stop short of `affine`."""
        found = self.warp.forward(self.affine.forward(x))
        return found._replace(log_determinant=found.log_determinant + self.affine.log_determinant)

    def inverse(self, z: Numbers) -> Numbers:
        """The `x` whose image is `z`."""
        return self.affine.inverse(self.warp.inverse(z))


def _squared_radius(z: Numbers) -> Numbers:
    return (z * z).sum(0) + 1e-20


def _log_radius(z: Numbers) -> Numbers:
    """Close to standard normal, if `z` is."""
    return namespace(z).log(_squared_radius(z) / len(z)) * math.sqrt(len(z) / 2)


def normal_log_density(z: Numbers) -> Numbers:
    """Of the standard normal law."""
    return -(_squared_radius(z) + len(z) * math.log(2 * math.pi)) / 2
