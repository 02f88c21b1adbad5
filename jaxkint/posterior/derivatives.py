"""How answers change with their functions, for ``grad``.

The estimators choose and fit, which is no help in a derivative. So each answer takes the
derivative of a fixed weighted sum: a mean's is the mean of the function's, and a quantile's is
the mean of the function's among the points at that quantile. The weights change too, after
`Posterior.reweight`.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkint.numerics import Numbers, matmul, safe_divide
from jaxkint.posterior.fit import PosteriorFit, Ratio

# A quantile's derivative is a local linear fit over about this share of the nearer tail.
_TAIL_SHARE = 0.5


def _change(values: Array) -> Array:
    """Zero, with the derivative of `values`."""
    values = jnp.where(jnp.isfinite(values), values, 0)
    return values - jax.lax.stop_gradient(values)


def mean_change(fit: PosteriorFit, values: Array) -> Array:
    """Zero, with the derivative of the mean of each column of `values`."""
    return _change(matmul(jnp.asarray(fit.weights), jnp.where(jnp.isfinite(values), values, 0)))


def quantile_change(
    fit: PosteriorFit, values: Array, proposed: Array | None, levels: Numbers, found: Numbers
) -> Array:
    """The same for the quantiles `found`, of shape ``(k, levels)``."""
    moving = _change(jnp.asarray(fit.weights))
    fit, fixed, middle = jax.lax.stop_gradient((fit._replace(proposals=None), values, levels))
    weights, order = jnp.asarray(fit.weights), jnp.argsort(fixed, axis=0)
    reach = _TAIL_SHARE * jnp.minimum(middle, 1 - middle)
    ranked = weights[order].cumsum(0), jnp.take_along_axis(fixed, order, axis=0)
    low, high = (
        jax.vmap(jnp.interp, (None, 1, 1), 1)(middle + s * reach, *ranked) for s in (-1, 1)
    )
    if proposed is not None:
        # The bridge's identity moves most of the draws' weight onto the many proposals.
        modes = fit.modes
        shares = fit.trusted * jnp.exp(fit.log_shares.value)[:, None]
        moved = shares * modes.mode.layout.weights * modes.bridge.at_draws
        kept = (
            jnp.zeros_like(weights)
            .at[modes.mode.layout.rows]
            .add(shares * modes.mode.layout.weights - moved)
        )
        ratio = fit.ratio or Ratio()
        kept = jnp.where(fit.trusted, kept * ratio.at_draws, weights)
        new = (shares * modes.bridge.at_proposals).ravel() * ratio.at_proposals
        weights = jnp.concatenate([kept, new])
        values = jnp.concatenate([values, proposed])

    def one(quantile: Array, width: Array) -> Array:
        gap = jax.lax.stop_gradient(values) - quantile
        u = jnp.clip(jnp.nan_to_num(gap / (width + 1e-30), nan=9), -9, 9)
        kernel = weights[:, None] * jnp.exp(-2 * u * u)
        s0, s1, s2 = ((kernel * u**power).sum(0) for power in range(3))
        local = jnp.where(width > 0, safe_divide(s2 - s1 * u, s0 * s2 - s1**2), safe_divide(1, s0))
        return (kernel * local * _change(values)).sum(0)

    below = jnp.einsum("n,nkl->kl", moving, fixed[..., None] <= found)
    of_level = safe_divide((high - low).T, 2 * reach) * (_change(jnp.asarray(levels)) - below)
    return jax.vmap(one, out_axes=1)(found.T, high - low) + of_level
