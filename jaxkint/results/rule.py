"""The weights of an integral, with their replicates and their flags."""

import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxkint.numerics import Numbers, matmul, namespace, safe_sqrt
from jaxkint.results.replicates import squared_error
from jaxkint.results.status import Flag, flag_if, spoil_invalid

# Past this share of the sum of |weight * value|, a few points make the error bar.
MAX_RELATIVE_ERROR = 0.1
# The error of a rule that is exact but for rounding, in units of that same sum.
_ROUNDINGS = 5
_RUN = 64


class Rule(eqx.Module):
    """A quadrature rule that can judge its own error.

    Attributes
    ----------
    weights
        Shape ``(n,)``.
    replicates
        Shape ``(n, blocks)``: the rule with one block of points left out, minus `weights`.
    probes
        Shape ``(n, k)``: changes of the rule whose effects each measure one source of bias.
    suspicion
        For some flags, shape ``(n,)``. The flag is raised when the mean of this, weighted by
        ``|weight * value|``, exceeds 1.
    code
        Flags that hold whatever is integrated.
    """

    weights: Numbers
    replicates: Numbers
    probes: Numbers
    suspicion: dict[Flag, Array]
    code: Numbers

    def take(self, rows: Array, factor: Array) -> "Rule":
        """The rule whose row i is row ``rows[i]`` of this one, weighted by ``factor[i]``."""
        return Rule(
            self.weights[rows] * factor,
            self.replicates[rows] * factor[:, None],
            self.probes[rows] * factor[:, None],
            {flag: level[rows] for flag, level in self.suspicion.items()},
            self.code,
        )

    def squared_error(self, values: Numbers) -> Numbers:
        """The variance plus the squared biases of the weighted sum of each column of `values`."""
        return squared_error([matmul(self.replicates.T, values)], matmul(self.probes.T, values))

    def apply(self, values: Array) -> tuple[Array, Array, Array]:
        """The weighted sum of `values` over its first axis, its standard error and its flags."""
        flat = values.reshape(len(values), -1)
        size = jnp.abs(flat)
        weights = jnp.where(jnp.isinf(self.weights), 0, self.weights)
        total, blowup = weighted_sum(self.weights, flat)
        mass = matmul(jnp.abs(weights), size)

        # Errors are squared relative to the mass, which keeps any unit clear of underflow.
        unit = jax.lax.stop_gradient(jnp.where(mass > 0, mass, 1))
        rounding = _ROUNDINGS * float(jnp.finfo(weights.dtype).eps)
        relative_error = safe_sqrt(self.squared_error(flat / unit) + rounding**2)

        code = self.code | flag_if(~jnp.isfinite(flat).all(0), Flag.NOT_FINITE)
        # In dozens of dimensions a kernel's volume leaves the range of floats.
        code |= flag_if(jnp.isnan(total) & (code == 0), Flag.SPARSE)
        code |= flag_if(relative_error > MAX_RELATIVE_ERROR, Flag.IMPRECISE)
        code |= flag_if((mass == 0) & (blowup == 0), Flag.UNSEEN)
        code |= flag_if(blowup != 0, Flag.DENOMINATOR)
        for flag, level in self.suspicion.items():
            code |= flag_if(matmul(level * jnp.abs(weights), size) > mass, flag)

        value = spoil_invalid(total, code)
        stderr = spoil_invalid(relative_error * unit * jnp.sign(mass) + jnp.abs(blowup), code)
        shape = values.shape[1:]
        return value.reshape(shape), stderr.reshape(shape), code.reshape(shape)


def apply_to_leaves(apply: Any, values: Any, *rest: Any) -> tuple[Any, Any, Array]:
    """Map `apply`, shaped like `Rule.apply`, over a pytree, whose leaves share their flags."""
    leaves, structure = jax.tree.flatten(values)
    results = list(map(apply, leaves, *map(jax.tree.leaves, rest)))
    if jax.tree_util.treedef_is_leaf(structure):
        return results[0]
    value, stderr, codes = zip(*results, strict=True)
    code = functools.reduce(
        operator.or_, [namespace(c).bitwise_or.reduce(c.ravel()) for c in codes]
    )
    return jax.tree.unflatten(structure, value), jax.tree.unflatten(structure, stderr), code


def jackknife_bias(replicates: Numbers) -> Numbers:
    """The probe for any bias that falls like 1/n, from `Rule.replicates`."""
    blocks = replicates.shape[1]
    return replicates.sum(1) * (blocks - 1) / max(blocks, 1)


def weighted_sum(weights: Array, values: Array) -> tuple[Array, Array]:
    """``weights @ values`` for values ``(n, k)``, and the part of it that is infinite.

    A zero density gives an infinite weight, which must add nothing where the value is zero.
    """
    infinite = jnp.isinf(weights)
    unbounded = jax.lax.stop_gradient(matmul(infinite.astype(weights.dtype), values.real))
    blowup = jnp.where(unbounded == 0, 0, jnp.sign(unbounded) * jnp.inf)
    # Short runs, as one long float32 run would lose several digits.
    run = math.gcd(len(weights), _RUN)
    runs = matmul(
        jnp.where(infinite, 0, weights).reshape(-1, 1, run),
        values.reshape(-1, run, values.shape[1]),
    )
    return runs.sum((0, 1)) + blowup, blowup
