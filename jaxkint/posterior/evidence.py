"""The log evidence: the sum of the modes' masses."""

import numpy as np

from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.bridge import Bridge
from jaxkint.posterior.mode import Mode
from jaxkint.results.replicates import REPLICATES, Replicated

DEFAULT_EVALUATIONS = 4096
# A mode whose mass has no error bar of its own is taken to be this uncertain, in its log. The
# total is flagged if such modes hold more than this share of it.
_ROUGH_ERROR, _MAX_ROUGH_SHARE = 0.5, 0.1


def set_size(points: int, modes: int) -> int:
    """The size of each set of new points, for no more than this many in all."""
    return points // (REPLICATES * modes)


def mode_masses(
    modes: Mode, bridges: Bridge, epsilon: float
) -> tuple[Replicated, Replicated, Numbers]:
    """The log mass of each mode, their total, and whether it is too rough for an error bar.

    `epsilon` is the relative rounding of the log density.
    """
    xp, targets, d = namespace(modes, bridges), modes.target, modes.draws.x.shape[1]
    value, errors = bridges.log_mass.value + targets.offset, xp.nan_to_num(bridges.log_mass.errors)
    # Beside modes that are sound, a rough one is better judged by its number of draws.
    sound, counts = ~bridges.rough, 1 / modes.layout.weights.max(1)
    per_draw = _log_sum(xp.where(sound, value, -np.inf)) - xp.log(counts @ sound)
    counted = ~sound & sound.any()
    masses = Replicated(
        xp.where(counted, per_draw + xp.log(counts), value), errors * ~counted[:, None]
    )
    # Rounding, in the model and in the map, is partly the same at every point.
    rounding = epsilon * (1 + abs(targets.offset)) + np.finfo(np.float32).eps * (4 + d)
    masses = masses.with_bias(unresolved=_ROUGH_ERROR * bridges.rough, inexact=rounding)
    total = _log_sum(masses.value)
    shares = xp.exp(masses.value - total)
    rough = ~(shares @ bridges.rough <= _MAX_ROUGH_SHARE)
    return masses, masses.weighted_sum(shares)._replace(value=total), rough


def _log_sum(logs: Numbers) -> Numbers:
    xp = namespace(logs)
    return logs.max() + xp.log(xp.exp(logs - logs.max()).sum())
