"""Coordinates without bounds for draws in a box: a log for one side, and a logit for two."""

from typing import NamedTuple

import numpy as np

from jaxkint.numerics import Numbers, namespace


class Box(NamedTuple):
    """Its sides, which may be infinite. Points are rows."""

    lower: Numbers
    upper: Numbers

    def unconstrain(self, points: Numbers) -> tuple[Numbers, Numbers]:
        """The free coordinates, and how many draws of each column lie on a bound."""
        xp, points = namespace(self, points), points.astype(float)
        free, on_bound = xp.where(xp.isfinite(self.lower) | xp.isfinite(self.upper), 0, points), 0
        for sign, side in ((1, self.lower), (-1, self.upper)):
            gap = xp.where(xp.isfinite(side), sign * (points - side), 1)
            on_bound += (gap <= 0).sum(0)
            free += sign * xp.log(xp.maximum(gap, xp.where(gap > 0, gap, 1).min(0)))
        return free, on_bound

    def constrain(self, free: Numbers) -> Numbers:
        """The inverse of `unconstrain`."""
        return self._constrained(free)[0]

    def with_jacobian(
        self, free: Numbers, values: Numbers, scores: Numbers | None
    ) -> tuple[Numbers, Numbers | None]:
        """The log density and the scores of the free coordinates, from those in the box."""
        _, log_stretch, drift = self._constrained(free)
        stretch = namespace(log_stretch).exp(log_stretch)
        return values + log_stretch.sum(1), None if scores is None else scores * stretch + drift

    def _constrained(self, free: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The points, the log of each one's derivative, and the derivative of that."""
        xp = namespace(self, free)
        has_lower, has_upper = xp.isfinite(self.lower), xp.isfinite(self.upper)
        both, sign = has_lower & has_upper, has_lower * 1.0 - has_upper * 1.0
        with np.errstate(over="ignore", invalid="ignore"):
            width = xp.where(both, self.upper - self.lower, 1)
            log_share, log_rest = -xp.logaddexp(0, -free), -xp.logaddexp(0, free)
            one_side = xp.where(has_lower, self.lower, self.upper) + sign * xp.exp(sign * free)
            points = xp.where(sign == 0, free, one_side)
            return (
                xp.where(both, self.lower + width * xp.exp(log_share), points),
                xp.where(both, xp.log(width) + log_share + log_rest, sign * free),
                xp.where(both, 1 - 2 * xp.exp(log_share), sign),
            )
