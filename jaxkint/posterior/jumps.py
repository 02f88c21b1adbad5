"""Whether the gradient tells the whole story of the density.

Stein's identity fails at a jump, at a wall, and where a term is hidden from differentiation. So
the scores are integrated along lines through the draws, and compared with the density's values.
"""

from collections.abc import Callable

import numpy as np

from jaxkint.loops import in_chunks
from jaxkint.numerics import Numbers, namespace, thinning

#: A density counts as smooth below this defect, which Stein's identities cannot resolve.
MAX_DEFECT = 3e-3
_LINES, _POINTS = 16, 64
# Lines run this share of their length past the draws at their ends.
_OVERSHOOT = 0.25
# Over a step this short, in lengths of the line, whatever is left unexplained is rounding.
_TINY_STEP, _TINY_STEPS = 1e-5, 32
# This far below the draws' log density, a defect has no weight.
_DEPTH = 5.0
# Without a function, this many draws are each compared with a near one.
_PAIRS = 4096


def score_defect(x: Numbers, log_density: Numbers, evaluate: Callable) -> Numbers:
    """The largest change of the density along a line that its scores do not account for.

    It is about the bias of an answer from gradients, in standard deviations, and is exactly zero
    for a smooth density. `evaluate` gives the log density and scores at points ``(d, m)``.
    """
    xp, (d, n) = namespace(x), x.shape
    axes = x[thinning(d, _LINES * 3 // 4)]
    others = np.linspace(0, n // 2 - 1, _LINES - len(axes)).astype(int)
    start = x[:, xp.concatenate([axes.argmin(1), others])]
    way = x[:, xp.concatenate([axes.argmax(1), others + n // 2])] - start
    grid = np.linspace(-_OVERSHOOT, 1 + _OVERSHOOT, _POINTS)
    twins = np.linspace(0, _POINTS - 1, _TINY_STEPS).astype(int)
    places = np.r_[grid, grid[twins] + _TINY_STEP].astype(x.dtype)
    values, scores = evaluate((start[..., None] + way[..., None] * places).reshape(d, -1))
    values = xp.nan_to_num(values, nan=-1e30, neginf=-1e30).reshape(_LINES, -1)
    slopes = (scores.reshape(d, _LINES, -1) * way[..., None]).sum(0)
    slopes = xp.where((values > -1e30) & xp.isfinite(slopes), slopes, 0)

    level = _low_level(log_density)
    tiny = values[:, _POINTS:] - values[:, twins] - _TINY_STEP * slopes[:, twins]
    # Each line has its own, as an ill-conditioned model is far noisier in some places.
    counted = xp.minimum(values[:, _POINTS:], values[:, twins]) > level - _DEPTH
    rounding = 4 * xp.where(counted, abs(tiny), 0).max(1, keepdims=True)
    values, slopes = values[:, :_POINTS], slopes[:, :_POINTS] * (grid[1] - grid[0])
    # The trapezoid rule errs by less than the slopes' second difference, even at a kink.
    bends = xp.pad(abs(xp.diff(slopes, 2)), ((0, 0), (1, 1)), "edge")
    gaps = abs(xp.diff(values) - (slopes[:, 1:] + slopes[:, :-1]) / 2)
    excess = xp.clip(gaps - (bends[:, 1:] + bends[:, :-1]) / 2 - rounding, 0, 1)
    height = xp.exp(xp.minimum(xp.maximum(values[:, 1:], values[:, :-1]) - level, 0))
    return (excess * height).sum(1).max()


def stored_score_defect(x: Numbers, values: Numbers, scores: Numbers) -> Numbers:
    """The same from the draws alone. It sees a jump only where some are close on both sides."""
    xp, some = namespace(x), thinning(len(values), _PAIRS)
    x, values, scores = (a[..., some] for a in (x, values, scores))
    single = x.astype(np.float32)
    squares, along = (single * single).sum(0), x.sum(0)

    def nearest(some: Numbers) -> Numbers:
        # Only those further along one direction, so that some pair spans every gap.
        distances = squares - 2 * single[:, some].T @ single
        return xp.where(along > along[some, None], distances, np.inf).argmin(1)

    other = in_chunks(nearest, len(values), xp.arange(len(values)))
    way, turn = x[:, other] - x, scores[:, other] - scores
    gaps = abs(values[other] - values - (way * (scores + turn / 2)).sum(0))
    # A smooth density bends by less than this. Stored values may also have been printed short.
    length = xp.linalg.norm(way, axis=0)
    allowed = length * (length + xp.linalg.norm(turn, axis=0)) + 8 * xp.quantile(gaps, 0.9)
    height = xp.exp(xp.minimum(xp.maximum(values[other], values) - _low_level(values), 0))
    return (xp.clip(gaps - allowed, 0, 1) * height).max()


def _low_level(log_density: Numbers) -> Numbers:
    return namespace(log_density).median(log_density) - 2 * log_density.std()
