"""Ways to cut the draws in two, and the check for modes that were not split off."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxkint.linalg import eigenvectors
from jaxkint.loops import in_chunks
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.gaussian import can_fit_matrix

_RUNS = 24
# Two groups are apart when their means differ by this many deviations of the wider. One normal
# or exponential law gives under 3.3, wherever it is cut with a twentieth of it on each side.
_APART, _LARGE_SHARE = 4.5, 0.05
# A smaller group must lie past a gap of this many deviations, and reach a density this many
# deviations below the average or better. Then the density must dip by this much on the way.
_GAP, _TYPICAL, _DIP = 3.0, 2.0, 2.0
_STEPS_ACROSS = 16
# A group that is entered this often shows its own luck in the error bar.
_MANY_VISITS = 4


class Cuts(NamedTuple):
    """For each of the n - 1 cuts between sorted values, along the last axis."""

    place: Numbers
    gap: Numbers
    #: From the mean below to the mean above.
    distance: Numbers
    #: The standard deviations below and above.
    spreads: tuple[Numbers, Numbers]


def cuts(values: Numbers) -> Cuts:
    """Every cut of the last axis."""
    xp, n = namespace(values), values.shape[-1]
    ordered, count = xp.sort(values, axis=-1), np.arange(1, n, dtype=values.dtype)

    def moments(run: Numbers) -> tuple[Numbers, Numbers]:
        steps = run[..., :-1] - run[..., :1]
        mean = steps.cumsum(-1) / count
        return mean + run[..., :1], xp.sqrt(xp.maximum((steps**2).cumsum(-1) / count - mean**2, 0))

    (low, below), (high, above) = moments(ordered), moments(ordered[..., ::-1])
    gap = xp.diff(ordered)
    return Cuts(ordered[..., 1:] - gap / 2, gap, high[..., ::-1] - low, (below, above[..., ::-1]))


def projections(x: Numbers, z: Numbers) -> Numbers:
    """The points along slow, skewed, flat and correlated directions. `z` is `x` whitened."""
    xp, (d, n) = namespace(z), z.shape
    if d == 1 or not can_fit_matrix(d, n):
        return z[:0]
    squared, u = (z * z).sum(0), (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-30)
    runs = min(_RUNS, n)
    run_means = z[:, : n // runs * runs].reshape(d, runs, -1).mean(2)
    slow, flat, principal = (
        eigenvectors(a @ b.T) for a, b in ((run_means, run_means), (z * squared, z), (u, u))
    )
    directions = xp.concatenate([slow[:2], flat[:1], flat[-1:], (z @ squared)[None]])
    return xp.concatenate([directions @ z, principal[:2] @ u])


def has_large_modes(values: Numbers) -> Numbers:
    """Whether any row falls into two large groups that are well apart."""
    xp, n = namespace(values), values.shape[1]
    inner = np.s_[:, int(_LARGE_SHARE * n) : n - 1 - int(_LARGE_SHARE * n)]

    def apart(rows: Numbers) -> Numbers:
        found = cuts(rows)
        return (found.distance > _APART * xp.maximum(*found.spreads))[inner].any(1)

    return in_chunks(apart, n, values).any()


def has_stray_mode(
    x: Numbers, values: Numbers, log_density: Numbers, evaluate: Callable | None
) -> Numbers:
    """Whether, in some row of `values`, a few draws of ordinary density lie far from the rest.

    Heavy tails can look the same, but their density does not dip on the way back. Without a
    function to show that, the group must be a single visit, as tails are visited often.
    """
    xp, n = namespace(x), x.shape[1]
    typical = log_density > log_density.mean() - _TYPICAL * log_density.std()
    few = np.minimum(np.arange(1, n), np.arange(n - 1, 0, -1)) < _LARGE_SHARE * n
    below = np.arange(1, n) < n / 2

    def widest(rows: Numbers) -> tuple[Numbers, Numbers]:
        found = cuts(rows)
        ends = [xp.where(typical, sign * rows, -np.inf).max(1, keepdims=True) for sign in (1, -1)]
        reached = (found.place < ends[0]) & (-found.place < ends[1])
        # The repeats of one draw have no spread, and are no group.
        real = few & reached & (xp.minimum(*found.spreads) > 0)
        widths = xp.where(real, found.gap / (xp.maximum(*found.spreads) + 1e-30), 0)
        best = widths.argmax(1)
        place = xp.take_along_axis(found.place, best[:, None], 1)
        return widths.max(1), (rows < place) == xp.asarray(below)[best][:, None]

    widths, groups = in_chunks(widest, n, values)
    row, stray = values[widths.argmax()], groups[widths.argmax()]
    crossings = xp.sum(stray[1:] != stray[:-1])
    if evaluate is None:
        return (widths.max() > _GAP) & (crossings <= 2)
    # From the group's best draw, along the regression of the points on this row, to the middle.
    start, centred = xp.where(stray, log_density, -np.inf).argmax(), row - row.mean()
    way = -centred[start] * (x @ centred) / (centred @ centred)
    steps = np.linspace(0, 1, _STEPS_ACROSS, dtype=x.dtype)
    along = xp.nan_to_num(evaluate(x[:, start, None] + way[:, None] * steps), nan=-np.inf)
    apart = (widths.max() > _GAP) & (along.min() < xp.minimum(along[0], along[-1]) - _DIP)
    return apart & ((crossings < 2 * _MANY_VISITS) | _may_be_starved(x, log_density, stray))


def _may_be_starved(x: Numbers, log_density: Numbers, group: Numbers) -> Numbers:
    """Whether the group's height and width could stand for several times its share of the draws."""
    xp = namespace(x)

    def log_mass_per_draw(members: Numbers) -> Numbers:
        weights = members / members.sum()
        variances = (x - (x @ weights)[:, None]) ** 2 @ weights
        return log_density @ weights + xp.log(variances).sum() / 2 - xp.log(members.sum())

    # Both the height and the width vary by about d / 2, for one draw.
    noise = xp.sqrt(len(x) / group.sum())
    return ~(log_mass_per_draw(group) - log_mass_per_draw(~group) + 3 * noise < 1)
