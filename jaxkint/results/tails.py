"""Whether a sample is too small, or its tails too heavy, for an error bar."""

import numpy as np

from jaxkint.numerics import Numbers, namespace, safe_divide

#: With fewer events, or fewer effective draws, an error bar says little about itself.
MIN_EVENTS, MIN_EFFECTIVE_SIZE = 8, 40
#: Past this Pareto shape, a mean needs more draws than anyone has (Vehtari, Simpson, Gelman, Yao
#: and Gabry).
UNRELIABLE_SHAPE = 0.7
# From this Pareto shape on the variance is infinite, and an error bar means nothing.
_NO_VARIANCE_SHAPE = 0.5
# A fitted shape is believed only if one draw holds this share of the squared deviations.
_DOMINANT_SHARE = 0.08
# From a shape of 1 on, a tail has no mean.
_MAX_SHAPE = 0.8


def tail_size(n: int) -> int:
    """How many of n values make a tail, by the rule of Pareto smoothed importance sampling."""
    return max(min(n // 5, int(3 * n**0.5)), 5)


def tail_excesses(ordered: Numbers) -> Numbers:
    """Along the last, sorted axis: how far each value of the upper tail lies past its start."""
    tail = ordered[..., -tail_size(ordered.shape[-1]) - 1 :]
    return tail[..., 1:] - tail[..., :1]


def has_heavy_tail(ordered: Numbers, most: float = _NO_VARIANCE_SHAPE) -> Numbers:
    """For each sorted, centred row: whether either tail's Pareto shape seems over `most`."""
    total = (ordered**2).sum(1)
    heavy = [
        (side[:, -1] ** 2 > _DOMINANT_SHARE * total) & (pareto_shape(tail_excesses(side)) > most)
        for side in (ordered, -ordered[:, ::-1])
    ]
    return heavy[0] | heavy[1]


def hill_shape(ordered: Numbers) -> Numbers:
    """For sorted sizes: the shape of the power law through their tail (Hill 1975).

    This is steadier than `pareto_shape`, but takes a bounded peak for a power law too.
    """
    tail = ordered[-tail_size(len(ordered)) - 1 :]
    return namespace(tail).log(tail[1:] / tail[0]).mean()


def falls_like_a_pole(ordered: Numbers) -> Numbers:
    """For sorted sizes: whether the power law through their tail has no variance."""
    return hill_shape(ordered) > _NO_VARIANCE_SHAPE


def excess_of_power_law(ordered: Numbers) -> tuple[Numbers, Numbers]:
    """For sorted sizes: their tail's shape, and the share by which a larger one would pass them.

    Both are zero if the tail holds zeros, as that of an event does.
    """
    shape = namespace(ordered).nan_to_num(hill_shape(ordered), posinf=0).clip(0, _MAX_SHAPE)
    return shape, shape / (1 - shape)


def pareto_shape(excesses: Numbers) -> Numbers:
    """Zhang and Stephens's estimate for rows of sorted excesses; zero where most are tied."""
    xp, m = namespace(excesses), excesses.shape[1]
    quartile = excesses[:, m // 4, None]
    spread = quartile > 1e-30
    x = xp.where(spread, excesses / xp.where(spread, quartile, 1), 1)
    grid = (1 - np.sqrt(30 / (np.arange(30) + 0.5))).astype(x.dtype)
    rates = 1 / x[:, -1] + grid[:, None] / 3
    shapes = xp.mean(xp.log1p(-rates[..., None] * x), axis=2)
    likelihood = m * (xp.log(abs(safe_divide(rates, shapes)) + 1e-30) - shapes)
    posterior = xp.exp(likelihood - likelihood.max(0))
    return spread[:, 0] * xp.sum(posterior * shapes, axis=0) / posterior.sum(0)
