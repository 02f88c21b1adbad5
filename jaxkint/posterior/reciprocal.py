"""The bridge's identity without new values: a = exp(-l) and b = 1 in some region, and 0 outside.

This is Gelfand and Dey's estimator. The draws cannot show mass of q where p has none. So unless q
is close to p, the region is kept to where draws were seen, and to a ball in the map's coordinates.
"""

import numpy as np
from scipy import special

from jaxkint.loops import put
from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.posterior.bridge import Bridge, both_sides
from jaxkint.posterior.transport.growth import level_and_misfit
from jaxkint.results.replicates import REPLICATES, block_sums, replicated_mean
from jaxkint.results.tails import UNRELIABLE_SHAPE, pareto_shape, tail_excesses

#: The squared radius that stands for a point where no draw was seen.
UNSEEN = 1e30
_BINS = 64
# The masses of the balls to choose among.
_BALLS = np.array([0.1, 0.3, 0.6, 0.9, 0.99, 1.0])
# With a misfit below the first, q needs no region. Past the second, most of the variance lies in
# weights that a few thousand draws never see.
CLOSE, _TOO_FAR = 0.1, 2.0
_MIN_EFFECTIVE = 20.0


def seen(fitted: Numbers, points: Numbers) -> Numbers:
    """Which `points` fall, on every axis, into a bin that holds one of the points `fitted`."""
    xp, axis = namespace(fitted, points), np.arange(len(fitted))[:, None]
    low, high = fitted.min(1, keepdims=True), fitted.max(1, keepdims=True)

    def bins(x: Numbers) -> Numbers:
        place = xp.nan_to_num((x - low) * (_BINS / (high - low + 1e-30)))
        return xp.clip(place, 0, _BINS - 1).astype(np.int32)

    filled = put(xp.zeros((len(fitted), _BINS), bool), (axis, bins(fitted)), True)
    return (filled[axis, bins(points)] & (points >= low) & (points <= high)).all(0)


def reciprocal(
    weights: Numbers, at_draws: Numbers, radii: tuple[Numbers, Numbers], importance: Numbers, d: int
) -> Bridge:
    """From log p - log q at the draws, and the squared radii of the draws and the proposals."""
    xp, (level, misfit) = namespace(at_draws), level_and_misfit(at_draws)
    balls = xp.where(misfit < CLOSE, np.inf, np.minimum(special.chdtri(d, 1 - _BALLS), UNSEEN / 2))
    inside, covered = (r.reshape(2, 1, -1) < balls[:, None] for r in radii)
    halves = weights.reshape(2, 1, -1)
    a = xp.where(inside, xp.exp(xp.minimum(level - at_draws, 30)).reshape(2, 1, -1), 0)
    spread = ((a * a * halves).sum(2) + 1e-30) / (a * halves).sum(2) ** 2
    # Each half takes the ball that served the other best, so that its own luck plays no part.
    best = spread.argmin(1)[::-1, None, None]
    a, b = (xp.take_along_axis(side, best, 1).ravel() for side in (a, covered))
    importance = importance / importance.sum()
    b = b * importance
    mass, shift = b.sum(), safe_divide(b.sum(), a @ weights)
    a = a * shift
    log_mass = both_sides(weights, -a / mass, block_sums(b - mass * importance, REPLICATES) / mass)

    # Each half's extremes bound the other's region, which correlates the halves' errors there.
    unseen = radii[0] >= UNSEEN
    shared = replicated_mean(weights, unseen * (misfit >= CLOSE)).stderr
    # Beyond the largest weight lies about one draw's chance, at the tail's mean excess.
    excesses = tail_excesses(xp.sort(a * (weights > 0)))
    # However heavy the tail looks, it must end somewhere.
    shape = xp.clip(pareto_shape(excesses[None])[0], 0, UNRELIABLE_SHAPE)
    beyond = excesses[-1] * weights.max() / (mass * (1 - shape))
    # Where no draw was fitted, q is as wrong as it is at the held-out draws that fell there.
    wrong = xp.sqrt(safe_divide((a - 1) ** 2 @ (weights * unseen), weights @ unseen))
    extrapolated = b * (radii[1] >= UNSEEN) * wrong
    unresolved = xp.sqrt(shared**2 + beyond**2 + extrapolated.sum() ** 2)
    log_mass = log_mass.with_bias(unresolved=unresolved)._replace(value=level + xp.log(shift))
    effective = mass**2 / ((a * weights) ** 2).sum()
    sound = (effective >= _MIN_EFFECTIVE) & (misfit < _TOO_FAR)
    return Bridge(
        a, b, importance, log_mass, xp.stack([0 * b, extrapolated]), 0 * b, beyond, ~sound
    )
