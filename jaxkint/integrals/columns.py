"""A wide table, cut down to the few columns that a Gaussian process can be fitted on.

These are the columns that say most about the values, a regression on all of them, and the log
density ratio. Only the part of the values that follows that ratio differs between two samples.
"""

import numpy as np

from jaxkint.linalg import eigenvectors
from jaxkint.numerics import Numbers, held, matmul, namespace, safe_divide, thinning
from jaxkint.weights.matching import Match, standardiser

#: A table with more columns than this is cut down.
MAX_MODELLED_COLUMNS = 32
# The columns that are kept as they are, and the rows that choose them.
_KEPT = 16
_MAX_ROWS = 8192
# Ridge penalties, for each row.
_PENALTIES = 10.0 ** np.arange(-4, 1.6, 0.5, dtype=np.float32)


def narrow(
    points: Numbers, used: Numbers, values: Numbers, nodes: Numbers, found: Match
) -> tuple[Numbers, Numbers]:
    """The new columns, at the points and at the nodes."""
    xp, standard = namespace(points, values, nodes, found), standardiser(points, used)
    rows = thinning(len(points), _MAX_ROWS)
    z, live = standard(held(points[rows])), used[rows, None]
    y = standardiser(values[rows, None], live[:, 0])(held(values[rows, None])) * live

    # A column that acts only together with another shows in the size of the deviations.
    features = xp.concatenate([z, z * z], axis=1)
    features = standardiser(features, live[:, 0])(features) * live
    scores = matmul(features.T, xp.concatenate([y, abs(y)], axis=1)) ** 2
    kept = xp.argsort(-scores.reshape(2, -1, 2).sum((0, 2)))[:_KEPT]

    z = z * live
    axes = eigenvectors(matmul(z.T, z))
    turned = matmul(z, axes.T)
    shrunk = 1 / ((turned**2).sum(0)[:, None] + live.sum() * _PENALTIES)
    slopes = matmul(turned.T, y) * shrunk
    residuals = safe_divide(y - matmul(turned, slopes), 1 - matmul(turned**2, shrunk))
    best = xp.argmin((residuals**2).sum(0))
    slope = matmul(slopes[:, best], axes)
    # A row's own value must not leak into its prediction.
    leak = xp.zeros(len(points) + rows.step)[: len(z) * rows.step].reshape(len(z), -1)
    own = matmul(z, slope) - (y[:, 0] - residuals[:, best])
    leak = (leak + own[:, None] * (np.arange(rows.step) == 0)).ravel()[: len(points)]

    def columns(rows: Numbers, leak: Numbers, log_ratio: Numbers) -> Numbers:
        summaries = xp.stack([matmul(standard(rows), slope) - leak, log_ratio], axis=1)
        return xp.concatenate([rows[:, kept], summaries], axis=1)

    return columns(points, leak, found.log_ratio), columns(nodes, 0, found.target_log_ratio)
