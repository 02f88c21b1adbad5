"""Coordinates without bounds for draws in a box: a log for one side, and a logit for two."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkint.inputs.sample import Form
from jaxkint.numerics import Numbers, namespace

# A mistake that spoils more columns than these shows in the first ones too.
_MAX_SUSPECTS = 64


class Support(NamedTuple):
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

    def usual_jacobians(self, form: Form, points: np.ndarray) -> tuple[tuple, Callable] | None:
        """The log Jacobians of the transforms that a sampler may have used, named, as functions.

        An undeclared side is taken to be 0 for positive columns, and then 1 for those below that.
        """
        low, high = points.min(0), points.max(0)
        lower = np.where(np.isinf(self.lower) & (low > 0), 0, self.lower)
        upper = np.where(np.isinf(self.upper) & (lower == 0) & (high < 1), 1, self.upper)
        logs = np.flatnonzero(np.isfinite(lower))[:_MAX_SUSPECTS]
        logits = logs[np.isfinite(upper[logs])]
        names = [f"the log of column {form.columns[k]}" for k in logs]
        names += [f"the logit of column {form.columns[k]}" for k in logits]

        def at(sites: Any) -> np.ndarray:
            x = np.concatenate([a.reshape(len(a), -1) for a in jax.tree.leaves(sites)], axis=1)
            above, below = np.log(x - lower), np.log(upper - x)
            return np.c_[above[:, logs], (above + below)[:, logits]]

        return (tuple(names), at) if names else None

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
