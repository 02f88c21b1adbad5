"""Train one layer, on the draws, their density values and their scores."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxkint.loops import compiled
from jaxkint.numerics import Numbers
from jaxkint.posterior.transport.conditional import Conditional
from jaxkint.posterior.transport.layer import Warp, normal_log_density

# A batch holds this many draws, and then this many points past the draws if there are any.
_BATCH, _TAIL_BATCH = 64, 4
_WARM_UP = 0.08
# The lasso's strength, in standard errors of the gradient. Most entries of the matrices should be
# zero, and few of the margins' parameters.
_MATRIX_LASSO, _MARGIN_LASSO = 0.8, 0.15
# A misfit this small is float32's own rounding.
_ROUNDING = 1e-5


class ScoredDraws(NamedTuple):
    """Draws, with the target's log density and scores in the same coordinates."""

    points: Numbers
    log_density: Numbers
    scores: Numbers | None


def _size(residuals: Array) -> Array:
    """Along the last axis: the mean absolute value, which heavy tails do not dominate."""
    return jnp.sqrt(residuals**2 + _ROUNDING**2).mean(-1)


def _loss(warp: Warp, rows: ScoredDraws) -> tuple[Array, Array]:
    """Minus the log likelihood of a draw, of its density value, and of each of its scores.

    The last two have Laplace errors of unknown size, so whatever is fitted best counts most. The
    second result is the noise that one draw puts into the gradient.
    """
    found = warp.forward(rows.points)
    ratio = rows.log_density - normal_log_density(found.z) - found.log_determinant
    level = ratio[:_BATCH].mean()
    size = _size(ratio - level)
    loss, information = level + jnp.log(size), 1 + size**-2
    if rows.scores is not None:
        sizes = _size(found.pull(-found.z) - rows.scores)
        # Pooled in part, or the coordinates that are already right would hold up the rest.
        loss += jnp.log(sizes + sizes.mean()).sum()
        information += sizes.mean() ** -2
    return loss, jnp.sqrt(information)


def _per_parameter(warp: Warp, mixing: float, slopes: float, shifts: float, rest: float) -> Array:
    """One number for each kind of parameter, laid out as they are."""
    numbers = Warp(
        None if warp.mixing is None else mixing,
        slopes,
        Conditional(rest, shifts, rest),
        rest,
        None if warp.radial is None else rest,
    )
    filled = jax.tree.map(lambda a, number: np.full(a.size, number, a.dtype), warp, numbers)
    return jnp.asarray(np.concatenate(jax.tree.leaves(filled)))


@compiled
def train(
    warp: Warp,
    rows: ScoredDraws,
    tails: ScoredDraws | None,
    count: Array,
    steps: Array,
    rate: Array,
) -> Warp:
    """Adam on small batches of the shuffled `rows`, which are worth `count` independent ones.

    The `tails` are not draws, so only their density values and scores count.
    """
    import optax

    (d, n), features = rows.points.shape, warp.conditional.coefficients.shape[-1]
    # Entries of a matrix add up over its inputs, so each takes smaller steps.
    scale = _per_parameter(warp, 0.5 / math.sqrt(d), 0.5, 4 / math.sqrt(8 + features), 1)
    penalty = _per_parameter(warp, _MATRIX_LASSO, _MARGIN_LASSO, _MATRIX_LASSO, 0) / jnp.sqrt(count)
    (start, unravel), adam = ravel_pytree(warp), optax.scale_by_adam(b2=0.99)

    def step(t: Array, state: tuple) -> tuple:
        flat, moments = state
        first = t * (_BATCH + 3) % (n - _BATCH + 1)
        batch = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, _BATCH, -1), rows)
        if tails is not None:
            stride = len(tails.log_density) // _TAIL_BATCH
            some = t % stride + stride * np.arange(_TAIL_BATCH)
            batch = jax.tree.map(lambda a, b: jnp.concatenate([a, b[..., some]], -1), batch, tails)
        gradient, noise = jax.grad(lambda a: _loss(unravel(a), batch), has_aux=True)(flat)
        gradient += noise * penalty * jnp.sign(flat)
        # A batch with a far outlier counts no more than any other, or not at all if it overflows.
        gradient = jnp.nan_to_num(gradient / jnp.linalg.norm(gradient))
        direction, moments = adam.update(gradient, moments)
        done = ((t + 1) / steps).astype(flat.dtype)
        schedule = jnp.minimum(done / _WARM_UP, jnp.maximum(1 - done, 0) ** 1.5)
        return flat - rate * schedule * scale * direction, moments

    return unravel(lax.fori_loop(0, steps, step, (start, adam.init(start)))[0])
