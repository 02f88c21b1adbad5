"""The log evidence: the sum of the modes' masses."""

from typing import Any

import jax
import numpy as np

from jaxkint.loops import careful_arithmetic, each, of_one_kind
from jaxkint.numerics import Numbers, namespace, special_functions
from jaxkint.posterior.bridge import Bridge
from jaxkint.posterior.mode import Mode, propose
from jaxkint.posterior.partition import Partition
from jaxkint.posterior.sources.draws import Source
from jaxkint.results.replicates import REPLICATES, Replicated
from jaxkint.sobol import seeds

DEFAULT_EVALUATIONS = 4096
# A mode whose mass has no error bar of its own is taken to be this uncertain, in its log. The
# total is flagged if such modes hold more than this share of it.
_ROUGH_ERROR, _MAX_ROUGH_SHARE = 0.5, 0.1


def set_size(points: int, modes: int) -> int:
    """The size of each set of new points, for no more than this many in all."""
    return points // (REPLICATES * modes)


def log_mass(
    modes: Mode,
    bridges: Bridge,
    partition: Partition | None,
    source: Source,
    key: Any,
    evaluations: int,
) -> tuple[Replicated, Numbers]:
    """The total and whether it is rough: from `bridges`, unless other points are asked for."""
    count, density = len(modes.count), source.density
    if not isinstance(evaluations, int | np.integer) or (
        evaluations != 0 and evaluations < REPLICATES * count
    ):
        raise ValueError(
            f"evaluations must be 0, or a whole number from {REPLICATES * count}; "
            f"got {evaluations!r}."
        )
    modes, bridges, partition, entropy = of_one_kind((modes, bridges, partition, _entropy(key)))

    def fresh(mode: Mode, seeds: Numbers) -> Bridge:
        if not evaluations or density is None:
            return mode.bridge(mode.proposals._replace(at_new=None))
        evaluate = mode.target.function(partition, density)
        sizes = (set_size(int(evaluations), count),) * 2
        return mode.bridge(propose(mode.maps, mode.draws.x, evaluate, seeds, sizes, scored=False))

    with careful_arithmetic():
        if density is not None and (key is not None or evaluations != DEFAULT_EVALUATIONS):
            bridges = each(fresh, modes, seeds(entropy, (count, REPLICATES)))
        return mode_masses(modes, bridges, source.epsilon)[1:]


def _entropy(key: Any) -> Numbers:
    """A key of any kind as a vector of 32-bit numbers."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    return namespace(key).ravel(0 if key is None else key).astype(np.uint32)


def mode_masses(
    modes: Mode, bridges: Bridge, epsilon: float
) -> tuple[Replicated, Replicated, Numbers]:
    """The log mass of each mode, their total, and whether it is too rough for an error bar.

    `epsilon` is the relative rounding of the log density.
    """
    xp, targets, d = namespace(modes, bridges), modes.target, modes.draws.x.shape[1]
    value, errors = bridges.log_mass.value + targets.offset, xp.nan_to_num(bridges.log_mass.errors)
    logsumexp = special_functions(value).logsumexp
    # Beside modes that are sound, a rough one is better judged by its number of draws.
    sound, counts = ~bridges.rough, 1 / modes.layout.weights.max(1)
    per_draw = logsumexp(xp.where(sound, value, -np.inf)) - xp.log(counts @ sound)
    counted = ~sound & sound.any()
    masses = Replicated(
        xp.where(counted, per_draw + xp.log(counts), value), errors * ~counted[:, None]
    )
    # Rounding, in the model and in the map, is partly the same at every point.
    rounding = epsilon * (1 + abs(targets.offset)) + np.finfo(np.float32).eps * (4 + d)
    masses = masses.with_bias(unresolved=_ROUGH_ERROR * bridges.rough, inexact=rounding)
    total = logsumexp(masses.value)
    shares = xp.exp(masses.value - total)
    rough = ~(shares @ bridges.rough <= _MAX_ROUGH_SHARE)
    return masses, masses.weighted_sum(shares)._replace(value=total), rough
