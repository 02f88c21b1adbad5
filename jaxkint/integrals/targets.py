"""The measures that an integrand is summed against, as nodes and weights."""

import functools
from typing import NamedTuple

import equinox as eqx
from scipy.special import roots_legendre

from jaxkint.numerics import Numbers, namespace


class Box(NamedTuple):
    """Volume between two corners ``(d,)``, divided by the length of each side that is finite."""

    lower: Numbers
    upper: Numbers


class Product(NamedTuple):
    """Independent axes: column k of `nodes` and of `weights` ``(q, d)`` is the rule for axis k.

    `missed` is the share of the mass that the rules are known to misplace.
    """

    nodes: Numbers
    weights: Numbers
    missed: Numbers


class Cloud(eqx.Module):
    """Sets of nodes ``(sets, m, d)``, whose weights ``(sets, m)`` together sum to 1.

    Attributes
    ----------
    is_sample
        Whether the nodes are the measure itself. If not, each set is an independent
        approximation to it, and they differ by their errors.
    """

    nodes: Numbers
    weights: Numbers
    is_sample: bool = eqx.field(static=True)


type Target = Box | Product | Cloud


def nodes_per_axis(d: int) -> int:
    """In more dimensions the points are further apart, so a fit has less detail to resolve."""
    return {1: 1024, 2: 256, 3: 256}.get(d, 128)


_gauss_legendre = functools.cache(roots_legendre)


def line_rule(lower: Numbers, upper: Numbers, count: int) -> tuple[Numbers, Numbers]:
    """Nodes and weights ``(count, d)`` on each interval: even near 0, and geometric past ±1."""
    xp, (nodes, weights) = namespace(lower, upper), _gauss_legendre(count)
    # New arrays: JAX remembers the precision in which it first read an old one.
    nodes, weights = (nodes[:, None] + 1) / 2, weights[:, None] / 2
    start, length = xp.arcsinh(lower), xp.arcsinh(upper) - xp.arcsinh(lower)
    return xp.sinh(start + length * nodes), length * weights * xp.cosh(start + length * nodes)
