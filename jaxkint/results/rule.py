"""The weights of an integral, with their replicates and their flags."""

import dataclasses
import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxkint.numerics import Numbers, held, matmul, namespace, safe_divide, safe_sqrt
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
    flag_levels
        For some flags, shape ``(n,)``. The flag is raised when the mean of this, weighted by
        ``|weight * value|``, exceeds 1.
    code
        Flags that hold whatever is integrated.
    """

    weights: Numbers
    replicates: Numbers
    probes: Numbers
    flag_levels: dict[Flag, Array]
    code: Numbers

    @classmethod
    def without_errors(cls, weights: Array) -> "Rule":
        """For a caller that needs only the weights."""
        return cls(weights, weights[:, None][:, :0], weights[:, None][:, :0], {}, np.int32(0))

    def take(self, rows: Numbers, factor: Numbers) -> "Rule":
        """The rule whose row i is row ``rows[i]`` of this one, weighted by ``factor[i]``."""
        return jax.tree.map(lambda leaf: leaf[rows] if leaf.ndim else leaf, self).times(factor)

    def times(self, factor: Numbers) -> "Rule":
        """The rule for the values times `factor`, which is a number or ``(n,)``."""
        xp, column = namespace(self, factor), factor[..., None]
        # An infinite weight must add nothing where the factor is zero.
        weights = xp.where(factor == 0, 0, self.weights) * factor
        return Rule(
            weights, self.replicates * column, self.probes * column, self.flag_levels, self.code
        )

    def with_probe(self, probe: Numbers) -> "Rule":
        """The same rule with one more source of bias."""
        probes = namespace(self, probe).concatenate([self.probes, probe[:, None]], axis=1)
        return dataclasses.replace(self, probes=probes)

    def normalised(self) -> "Rule":
        """The rule for averages, whose weights sum to 1 with any block left out."""
        total = self.weights.sum()
        weights = safe_divide(self.weights, total)
        replicates, probes = (
            safe_divide(change - weights[:, None] * change.sum(0), total)
            for change in (self.replicates, self.probes)
        )
        return Rule(weights, replicates, probes, self.flag_levels, self.code)

    def flagged(self, code: Numbers) -> "Rule":
        """The same rule with further flags."""
        return dataclasses.replace(self, code=self.code | code)

    def squared_error(self, values: Numbers) -> Numbers:
        """The variance plus the squared biases of the weighted sum of each column of `values`."""
        return squared_error([matmul(self.replicates.T, values)], matmul(self.probes.T, values))

    def apply(self, values: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The weighted sum of `values` over its first axis, its standard error and its flags."""
        xp = namespace(self, values)
        flat, scale = in_own_units(values.reshape(len(values), -1))
        size = abs(flat)
        weights = xp.where(xp.isinf(self.weights), 0, self.weights)
        total, blowup = weighted_sum(self.weights, flat)
        mass = matmul(abs(weights), size)

        # Errors are squared relative to the mass, which keeps any unit clear of underflow.
        unit = held(xp.where(mass > 0, mass, 1))
        rounding = _ROUNDINGS * float(xp.finfo(weights.dtype).eps)
        relative_error = safe_sqrt(self.squared_error(flat / unit) + rounding**2)

        code = self.code | flag_if(~xp.isfinite(flat).all(0), Flag.NOT_FINITE)
        # Before the other flags, so that a program that wants only the value drops the error bar.
        value = spoil_invalid(total * scale, code)
        # In dozens of dimensions a kernel's volume leaves the range of floats.
        code |= flag_if(xp.isnan(total) & (code == 0), Flag.SPARSE)
        code |= flag_if(relative_error > MAX_RELATIVE_ERROR, Flag.IMPRECISE)
        code |= flag_if((mass == 0) & (blowup == 0), Flag.UNSEEN)
        code |= flag_if(blowup != 0, Flag.DENOMINATOR)
        for flag, level in self.flag_levels.items():
            code |= flag_if(matmul(level * abs(weights), size) > mass, flag)

        stderr = spoil_invalid((relative_error * unit * xp.sign(mass) + abs(blowup)) * scale, code)
        shape = values.shape[1:]
        return value.reshape(shape), stderr.reshape(shape), code.reshape(shape)


def in_own_units(columns: Numbers) -> tuple[Numbers, Numbers]:
    """Each column over a power of two near its largest size, and those powers."""
    xp = namespace(columns)
    largest = held(abs(columns).max(0))
    scale = 2 ** xp.floor(xp.log2(xp.where((largest > 0) & (largest < np.inf), largest, 1)))
    return columns / scale, scale


def apply_to_leaves(apply: Any, values: Any, *rest: Any) -> tuple[Any, Any, Array]:
    """Map `apply`, shaped like `Rule.apply`, over a pytree, whose leaves share their flags."""
    leaves, structure = jax.tree.flatten(values)
    results = [apply(*each) for each in zip(leaves, *map(jax.tree.leaves, rest), strict=True)]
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


def weighted_sum(weights: Numbers, values: Numbers) -> tuple[Numbers, Numbers]:
    """``weights @ values`` for values ``(n, k)``, and the part of it that is infinite.

    A zero density gives an infinite weight, which must add nothing where the value is zero.
    """
    xp = namespace(weights, values)
    infinite = xp.isinf(weights)
    unbounded = held(matmul(infinite.astype(weights.dtype), values.real))
    blowup = xp.where(unbounded == 0, 0, xp.sign(unbounded) * np.inf)
    # Short runs, as one long float32 run would lose several digits.
    run = math.gcd(len(weights), _RUN)
    runs = matmul(
        xp.where(infinite, 0, weights).reshape(-1, 1, run),
        values.reshape(-1, run, values.shape[1]),
    )
    return runs.sum((0, 1)) + blowup, blowup
