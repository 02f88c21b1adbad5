"""From what the checks found to a posterior's flags."""

import numpy as np

from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.checks import Findings
from jaxkint.posterior.importance import WeightDiagnosis
from jaxkint.posterior.sources.draws import Draws
from jaxkint.results.status import Flag, Status, flag_if

# Chains count as stuck if each spends all but this share of its draws in one mode.
_STRAYING = 0.005
# Draws that come without their chains may be this many equal ones, put end to end.
_MAX_JOINED_CHAINS = 16
# Divergences up to this share are harmless if the draws pass the stricter checks.
_FEW_DIVERGENCES = 0.003


def is_stuck(labels: np.ndarray, chains: tuple[int, ...]) -> bool:
    """Whether no chain crosses between modes."""
    n = len(labels)
    joined = [(n // count,) * count for count in range(2, _MAX_JOINED_CHAINS + 1) if n % count == 0]
    return any(
        all(
            np.bincount(chain).max() >= (1 - _STRAYING) * len(chain)
            for chain in np.split(labels, np.cumsum(lengths)[:-1])
        )
        for lengths in ([chains] if len(chains) > 1 else joined)
    )


def judge(
    draws: Draws, found: Findings, stuck: bool, rough: Numbers, diagnosis: WeightDiagnosis
) -> tuple[Status, Numbers]:
    """The flags, and whether anything beyond the plain average holds."""
    xp, n = namespace(found), len(draws.log_density)
    # Weights with a heavy tail explain why the draws fall short, and the density then helps most.
    sound, bounded = diagnosis.status.code == 0, diagnosis.outermost == 0
    found = found._replace(cut_off=found.cut_off & bounded, narrow=found.narrow & bounded)
    found = found._replace(
        mismatch=found.mismatch & sound, clear_mismatch=found.clear_mismatch & sound
    )
    edge = (found.wall | found.cut_off) & ~found.flipped
    causes = "a missing Jacobian, other data, a hard edge, or unconverged draws"
    unexplained = found.mismatch & ~(edge | found.flipped | found.narrow)
    checked = draws.can_reweight & (draws.status.code & int(Flag.ON_BOUND) == 0)
    reasons = [
        (found.unmixed, Flag.UNMIXED, "under 40 of them"),
        (found.flipped, Flag.MISMATCH, "it rises away from the draws: is its sign flipped?"),
        (edge & found.wall, Flag.WALL, "the density drops to zero just past the draws"),
        (edge & ~found.wall, Flag.WALL, "the draws stop where the density goes on"),
        (found.narrow & ~edge, Flag.MISMATCH, "the draws are too narrow, as variational ones are"),
        (unexplained, Flag.MISMATCH, causes),
        (found.other_modes, Flag.MODES, "some were too small to weigh, or the call was traced"),
        (stuck, Flag.MODES, "no chain crosses between them, so others may exist"),
        (rough, Flag.ROUGH_MASS, "of some modes"),
    ]
    code, details = draws.status.code, list(draws.status.details)
    for condition, flag, text in reasons:
        code = code | flag_if(condition & checked, flag)
        if xp is np and condition & checked:
            details.append((flag, text))
    if draws.divergences:
        harmless = (code == 0) & (draws.divergences <= _FEW_DIVERGENCES * n)
        code = code | flag_if(~harmless, Flag.DIVERGENT)
        count = f"{draws.divergences} of {n}"
        details.append(
            (Flag(0), f"{count} transitions diverged") if harmless else (Flag.DIVERGENT, count)
        )
    wrong = found.unmixed | found.flipped | edge | found.narrow | found.clear_mismatch
    return Status(code, tuple(details)) | diagnosis.status, checked & ~wrong
