"""The balancing passes: u <- u * b / (K u), until the weights integrate each kernel."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxkint.kernels import Kernel
from jaxkint.numerics import safe_divide
from jaxkint.sums.operator import Operator

# A row whose neighbours' centre is this many bandwidths off moves half as far: no weights can
# balance a kernel that hangs over the sample's edge, and trying makes the rest ring.
_HALF_STEP_SHIFT = 0.25
# Such rows also fall back towards the first pass at this rate, or momentum would win in the end.
_RELAXATION = 0.08
# Limits, in e-folds, on one step and on the whole change. They bind only for signed kernels
# and for rows that cannot be balanced.
_MAX_STEP = 1.5
_MAX_CHANGE = 12.0


class Balance(NamedTuple):
    """What the passes found, for each node."""

    weights: Array  # (m, c), one column for each column of `counts`
    early: Array  # (m,), the first column halfway through
    shift: Array  # (m,), squared distance in bandwidths to the centre of the neighbours
    own_share: Array  # (m,), what one point adds to the first sum at its own position
    variance: Array  # (m,), of the error in the weight, up to a factor


def balance(
    kernel: Kernel,
    smooth: Operator,
    z: Array,
    widths: Array,
    counts: Array,
    mass: Array,
    centre: Array,
    passes: int,
) -> Balance:
    """Solve ``smooth(u) = mass`` approximately, for positive u.

    Parameters
    ----------
    z, widths
        The nodes and their bandwidths, ``(m, d)``.
    counts
        Shape ``(m, c)``: the points at each node, in the full sample and in each replicate.
    mass, centre
        The integral ``(m,)`` of each node's kernel, and its mean offset in bandwidths.
    passes
        Two or more. The change over the later half of them probes the bias that is left.
    """
    halfway = min(passes // 2, passes - 2)
    target = mass[:, None]
    own = kernel(jnp.zeros_like(z[0]))
    crowd = jnp.maximum(smooth(counts), own)
    first = counts * target / crowd

    moments = smooth(first[:, :1] * jnp.concatenate([jnp.ones_like(target), z], axis=1))
    offset = (safe_divide(moments[:, 1:], moments[:, :1]) - z) / widths - centre
    shift = jnp.sum(offset**2, axis=1)
    step_size = 1 / (1 + (shift[:, None] / _HALF_STEP_SHIFT**2) ** 2)

    def one_pass(state: tuple, t: Array) -> tuple[tuple, None]:
        change, previous, early = state
        # Nesterov's momentum on log u, which keeps u positive.
        ahead = change + (t - 1) / (t + 2) * (change - previous)
        ahead = jnp.clip(ahead, -_MAX_CHANGE, _MAX_CHANGE)
        u = first * jnp.exp(ahead)
        step = -jnp.log(jnp.clip(smooth(u) / target, math.exp(-_MAX_STEP), math.exp(_MAX_STEP)))
        if not kernel.positive_definite:
            # Smoothing twice squares the spectrum, whose negative part would otherwise grow.
            step = smooth(u * step) / target
        updated = ahead + step_size * step - _RELAXATION * (1 - step_size) * ahead
        return (updated, change, jnp.where(t == halfway, updated[:, 0], early)), None

    zero = jnp.zeros_like(first)
    later = jnp.arange(1, passes, dtype=z.dtype)
    change, _, early = lax.scan(one_pass, (zero, zero, zero[:, 0]), later)[0]
    weights = first * jnp.exp(change)

    variance = weights[:, :1] / crowd[:, :1] * target
    return Balance(weights, first[:, 0] * jnp.exp(early), shift, own / crowd[:, 0], variance[:, 0])
