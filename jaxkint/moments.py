"""The centre and the spread of a sample, which a few far outliers do not move."""

import numpy as np

from jaxkint.numerics import Numbers, namespace, special_functions

# Values this many standard deviations from the median, as the quartiles measure them, do not
# count. Ordinary samples have none, and so keep their ordinary moments.
_OUTLYING = 10.0


def robust_moments(points: Numbers, used: Numbers | None = None) -> tuple[Numbers, Numbers]:
    """The mean and the standard deviation of each column, over all rows or the `used` ones."""
    xp = namespace(points, used)
    rows = (xp.ones(len(points), bool) if used is None else used)[:, None]
    count, ordered = rows.sum(dtype=np.int32), xp.sort(xp.where(rows, points, np.inf), axis=0)
    quartile_range = ordered[count - 1 - count // 4] - ordered[count // 4]
    reach = quartile_range * float(_OUTLYING / (2 * special_functions().ndtri(0.75)))
    near = rows & ((abs(points - ordered[count // 2]) <= reach) | (reach == 0))
    kept = xp.where(near, points, 0)
    return kept.mean(0, where=near), kept.std(0, ddof=1, where=near)
