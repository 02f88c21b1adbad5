"""Stein features of a question's own, along the one line on which its function varies most.

For t = u . x and a direction v with u . v = 1, ``h'(t) + h(t) v . score`` has mean zero for any h.
A few h then suffice in any dimension. Each half of the draws uses what was fitted to the other.
"""

from typing import NamedTuple

import numpy as np

from jaxkint.linalg import solve
from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.posterior.gaussian import can_fit_matrix, damped, whitener

# On each side of the kink, h is a sum of exponentials that each decay twice as fast as the last.
_SLOWEST_DECAY, _DECAYS = 0.5, 3
# Well above the rounding of a float32 Gram matrix.
_RIDGE = 1e-5


def halves(values: Numbers) -> Numbers:
    """``(k, n)`` as ``(2, k, n / 2)``."""
    return values.reshape(len(values), 2, -1).swapaxes(0, 1)


def _joined(values: Numbers) -> Numbers:
    return values.swapaxes(0, 1).reshape(values.shape[1], -1)


class Directions(NamedTuple):
    """What finds u and v. Without enough draws for the matrices, both are a coordinate's axis."""

    whiten: Numbers | None
    #: For each half, the regression of the points on the other half's scores.
    regression: Numbers | None

    def slopes(self, u: Numbers, scores: Numbers) -> Numbers:
        """``v . score`` for each row of `u`, with the v that makes it track -t best."""
        if self.regression is None:
            return u @ scores
        v = u @ self.regression
        return _joined(safe_divide(v, (v * u).sum(2, keepdims=True)) @ halves(scores))

    def line(self, x: Numbers, weights: Numbers, f: Numbers) -> Numbers:
        """For each row of `f`, the u along which it is smoothest, and grows."""
        xp, axes = namespace(x, f), np.arange(len(x))
        centred = (f - (f @ weights)[:, None]) * weights
        linear, squares = centred @ x.T, xp.minimum(x * x, 25)
        even = centred @ squares.T / (squares.std(1) + 1e-30)
        options = [axes == (linear**2 + even**2).argmax(1)[:, None]]
        if self.whiten is not None and len(x) > 1:
            whitened = linear @ self.whiten.T
            u = safe_divide(whitened, xp.linalg.norm(whitened, axis=1, keepdims=True)) @ self.whiten
            options += [axes == abs(u).argmax(1)[:, None], u]
        u = xp.stack(options).astype(x.dtype)
        along = xp.take_along_axis(f[None], (u @ x).argsort(2), 2)
        u = u[(xp.diff(along) ** 2).sum(2).argmin(0), np.arange(len(f))]
        return xp.where((u * linear).sum(1, keepdims=True) < 0, -u, u)


def find_directions(x: Numbers, scores: Numbers, weights: Numbers) -> Directions:
    """For standardised points ``(d, n)``, in the widest type at hand."""
    xp, (d, n) = namespace(x), x.shape
    if not can_fit_matrix(d, n // 2):
        return Directions(None, None)
    weights = damped(weights, x)
    whiten = whitener(x, weights)
    weights = damped(weights, scores / (abs(scores) @ weights[:, None] + 1e-30))

    def regress(x: Numbers, g: Numbers, weights: Numbers) -> Numbers:
        x, g = (a - a @ weights[:, None] / weights.sum() for a in (x, g))
        root = whitener(g, weights)
        return -((x * weights) @ (root @ g).T) @ root

    parts = zip(halves(x), halves(scores), weights.reshape(2, -1), strict=True)
    regression = xp.stack([regress(*part) for part in parts][::-1])
    return Directions(whiten.astype(np.float32), regression.astype(np.float32))


def _features(t: Numbers, kink: Numbers, slopes: Numbers) -> Numbers:
    """Shape ``(2, k, features, n / 2)``. The kink in h lets them follow a step in the function."""
    xp, t, slopes = namespace(t), halves(t), halves(slopes)
    u = t - kink[:, None]
    sign, decay = xp.sign(u), xp.exp(-_SLOWEST_DECAY * abs(u))
    features, rate = [slopes, 1 + t * slopes], _SLOWEST_DECAY
    for _ in range(_DECAYS):
        even = decay * (slopes - rate * sign)
        features += [even, sign * (even - slopes)]
        decay, rate = decay * decay, 2 * rate
    return xp.stack(features, axis=2)


class ControlVariate(NamedTuple):
    """For each half and each question, a combination of the features."""

    kink: Numbers
    coefficients: Numbers

    def at(self, t: Numbers, slopes: Numbers) -> Numbers:
        """Its values ``(k, n)``, which have mean zero under the law whose slopes are given."""
        return self.of(_features(t, self.kink, slopes))

    def of(self, features: Numbers) -> Numbers:
        """The same, from the features."""
        return _joined((self.coefficients[:, :, None] @ features)[:, :, 0])


def fit_control_variate(
    t: Numbers, kink: Numbers, slopes: Numbers, weights: Numbers, f: Numbers
) -> tuple[ControlVariate, Numbers]:
    """The least squares fit to each row of `f`, and its held-out values."""
    xp, features = namespace(t, f), _features(t, kink, slopes)
    weights = weights.reshape(2, 1, 1, -1)
    centred = features - features @ weights.swapaxes(2, 3) / weights.sum(3, keepdims=True)
    weighted = centred * weights
    gram, eye = weighted @ centred.swapaxes(2, 3), np.eye(features.shape[2], dtype=f.dtype)
    gram = xp.nan_to_num(gram * (1 + _RIDGE * eye)) + 1e-20 * eye
    coefficients = solve(gram, weighted @ halves(f)[..., None])[::-1, :, :, 0]
    model = ControlVariate(kink, coefficients)
    return model, model.of(features)
