"""Where the training of a layer starts: its rotation and its linear part."""

import enum

import jax
import numpy as np

from jaxkint.linalg import cholesky, eigenvectors, nearest_rotation, solve_lower
from jaxkint.loops import choose, iterate, switch
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.gaussian import can_fit_matrix, centre_and_spread, damped, whitener
from jaxkint.posterior.transport.conditional import MAX_DENSE, Conditional
from jaxkint.posterior.transport.layer import MIN_RADIAL_DIMENSION, Affine, Layer, Warp
from jaxkint.posterior.transport.margins import KNOTS

_ICA_STEPS, _ICA_DAMPING = 60, 0.05
# The coordinates whose sizes are compared with each candidate for a leader.
_MAX_FOLLOWERS = 256


class Rotation(enum.IntEnum):
    """The coordinates that a layer works in."""

    #: The given ones as they come, which in a model is parents first.
    GIVEN = 0
    #: The given ones, with those that shape the others' law first.
    AXES = 1
    #: The eigenvectors of the squared gap between the scores and a normal law's.
    PRINCIPAL = 2
    #: Independent components.
    INDEPENDENT = 3


def start_layer(x: Numbers, scores: Numbers | None, rotation: Numbers) -> Layer:
    """An untrained layer for the points `x`."""
    xp, (d, n) = namespace(x), x.shape
    wide = float if xp is np else x.dtype
    x, scores = jax.tree.map(lambda a: a.astype(wide), (x, scores))
    affine = _affine(x, scores, rotation)
    regression, offsets = None, np.zeros((2, d, 1))
    if d <= MAX_DENSE:
        u, g = affine.forward(x), None if scores is None else affine.push(scores)
        mean, whiten = _gaussian(u, g, damped(xp.full(n, 1 / n, wide), u))
        diagonal = xp.diag(whiten)[:, None]
        regression = whiten / diagonal
        offsets = xp.stack([-regression @ mean, xp.log(diagonal)])
    warp = Warp(
        np.zeros((d, d)) if 1 < d <= MAX_DENSE else None,
        np.zeros((d, len(KNOTS))),
        Conditional.linear(regression, offsets),
        np.zeros((2, d, 1)),
        np.zeros(4) if d >= MIN_RADIAL_DIMENSION else None,
    )
    return jax.tree.map(
        lambda a: xp.asarray(a, np.float32 if a.dtype.kind == "f" else np.int32),
        Layer(affine, warp),
    )


def _gaussian(u: Numbers, g: Numbers | None, weights: Numbers) -> tuple[Numbers, Numbers]:
    """The mean and the lower triangular whitening matrix of a normal law fitted to `u`.

    Regressing the scores `g` on `u` is exact for a normal target, where moments are not. It is
    used if its residuals are smaller than the scores of a normal law, which is the moments' noise.
    """
    xp, mean = namespace(u), u @ weights[:, None]
    whiten = whitener(u - mean, weights)
    if g is None:
        return mean, whiten
    z, g = whiten @ (u - mean), solve_lower(whiten, g, transposed=True)
    # The later coordinates have the more linear scores, so their rows are the ones to believe.
    lower = xp.tril(-(g * weights) @ z.T)
    precision = lower + xp.tril(lower, -1).T
    root = cholesky(precision[::-1, ::-1])[::-1, ::-1].T
    noise = (g + precision @ z) ** 2 @ weights
    shift = solve_lower(root @ whiten, solve_lower(root, g @ weights[:, None], transposed=True))
    better = xp.isfinite(root).all() & (xp.minimum(noise, 4).mean() < 1)
    return choose(better, (mean + shift, root @ whiten), (mean, whiten))


def _affine(x: Numbers, scores: Numbers | None, rotation: Numbers) -> Affine:
    xp, (d, n) = namespace(x), x.shape
    equal = xp.full(n, 1 / n, x.dtype)
    centre, scale = centre_and_spread(x)
    u, g = (x - centre) / scale, None if scores is None else scores * scale
    weights, log_determinant = damped(equal, u), -xp.log(scale).sum()
    order = xp.argsort(-leadership(u, g, weights))
    order = xp.where(rotation == Rotation.GIVEN, np.arange(d), order)
    if d == 1 or not can_fit_matrix(d, n):
        return Affine(order, centre, scale, None, None, log_determinant)

    u, g, eye = u[order], None if g is None else g[order], np.eye(d, dtype=x.dtype)
    mean, whiten = _gaussian(u, g, weights)
    colour, z = solve_lower(whiten, eye), whiten @ (u - mean)
    turns = [lambda: eye, lambda: _principal(z, None if g is None else colour.T @ g)]
    turn = switch(rotation, [lambda: eye, *turns] + [lambda: _independent(z)] * (d <= MAX_DENSE))
    turned = Affine(
        order,
        centre + mean[order.argsort()] * scale,
        scale,
        turn @ whiten,
        colour @ turn.T,
        log_determinant + xp.log(xp.diag(whiten)).sum(),
    )
    # Small layers learn their own linear part, after the margins. Without scores, the noise in
    # a large whitening matrix may be more than it removes.
    bare = (rotation <= Rotation.AXES) & (d <= MAX_DENSE or g is None)
    return choose(bare, Affine(order, centre, scale, eye, eye, log_determinant), turned)


def leadership(u: Numbers, g: Numbers | None, weights: Numbers) -> Numbers:
    """How much each coordinate shapes the law of the others, as the scale of a group does."""
    xp, d = namespace(u), len(u)
    if g is None:
        followers = np.arange(0, d, -(-d // _MAX_FOLLOWERS))
        sizes = xp.log(0.1 + u[followers] ** 2)
        links = (u * weights) @ (sizes - sizes @ weights[:, None]).T
        return (links**2 * (np.arange(d)[:, None] != followers)).sum(1)
    if can_fit_matrix(*u.shape):
        z = whitener(u, weights) @ u
        return abs(g - ((g * weights) @ z.T) @ z) @ weights
    return abs(g - (g * u) @ weights[:, None] * u) @ weights


def _principal(z: Numbers, g: Numbers | None) -> Numbers:
    """Rows are directions, those in which the law is least normal first."""
    gap = z * (z * z).sum(0) ** 0.5 if g is None else g + z
    squares = (gap * gap).sum(0)
    return eigenvectors((gap / (squares + squares.mean() + 1e-30)) @ gap.T)


def _independent(z: Numbers) -> Numbers:
    """Hyvärinen's symmetric FastICA, for the skewness."""
    xp = namespace(z)

    def step(_: Numbers, turn: Numbers) -> Numbers:
        y = turn @ z
        return nearest_rotation(xp.sqrt(1 + y * y) @ z.T / z.shape[1] + _ICA_DAMPING * turn)

    return iterate(_ICA_STEPS, step, xp.eye(len(z), dtype=z.dtype))
