"""A smooth split of the density into modes, each of which is then a problem of its own.

Mode k has the density p * r_k, where the r_k are positive and sum to one. Every identity that
holds for p so holds for each mode, even where two modes touch.
"""

from typing import NamedTuple

from jaxkint.loops import each
from jaxkint.numerics import Numbers, namespace, special_functions


class Partition(NamedTuple):
    """The r_k are the chances of each part under a mixture of normal laws."""

    means: Numbers  # (modes, d, 1)
    #: Shape ``(modes, d, d)``, or ``(modes, d, 1)`` for the diagonals.
    whiteners: Numbers
    #: The log of each part's weight times its whitener's determinant.
    log_heights: Numbers

    def log_shares(self, x: Numbers) -> Numbers:
        """Shape ``(modes, n)``: log r_k at the points ``(d, n)``."""
        terms = each(lambda m, w, top: top - (_times(w, x - m) ** 2).sum(0) / 2, *self)
        return special_functions(terms).log_softmax(terms, axis=0)

    def scores(self, x: Numbers, k: Numbers) -> Numbers:
        """The gradient of log r_k."""
        xp = namespace(self, x)
        own = each(lambda m, w: -_times(w, _times(w, x - m), transposed=True), *self[:2])
        return own[k] - (xp.exp(self.log_shares(x))[:, None] * own).sum(0)


def _times(matrix: Numbers, x: Numbers, *, transposed: bool = False) -> Numbers:
    if matrix.shape[1] == 1:
        return matrix * x
    return (matrix.T if transposed else matrix) @ x
