"""Piecewise polynomials on a tensor grid, and their exact convolution with a product kernel.

A function is sampled once. The kernel then meets its interpolant one axis at a time, so neither a
narrow bandwidth nor a kernel with jumps asks for a finer grid.
"""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkint.batching import in_batches
from jaxkint.kernels import ProductKernel
from jaxkint.numerics import gauss_legendre, legendre_table, matmul, safe_divide

NODES_PER_INTERVAL = 16


class Axis(eqx.Module):
    """The edges of the intervals along one axis; or, stacked for ``vmap``, along each."""

    edges: Array

    @staticmethod
    def between(lower: Array, upper: Array, centre: Array, spread: Array, shares: Array) -> "Axis":
        """Intervals that are even within about a `spread` of the `centre`, and widen beyond.

        The `shares` rise from 0 to 1, and place the edges. Intervals past the first 1 are empty.
        """
        ends = jnp.arcsinh((jnp.stack([lower, upper]) - centre) / spread)
        edges = centre + spread * jnp.sinh(ends[0] + shares * (ends[1] - ends[0]))
        return Axis(jnp.where(shares == 0, lower, jnp.where(shares == 1, upper, edges)))

    def rule(self, parts: int = 1) -> tuple[Array, Array]:
        """Gauss-Legendre nodes and weights, with each interval cut into `parts`."""
        cuts = jnp.linspace(self.edges[:-1], self.edges[1:], parts + 1, axis=1)
        nodes, weights = gauss_legendre(cuts[:, :-1], cuts[:, 1:], NODES_PER_INTERVAL)
        return nodes.ravel(), weights.ravel()

    def functional(self, places: Array, weights: Array) -> Array:
        """Row i maps values at the nodes to ``sum_q weights[i, q] * interpolant(places[i, q])``."""
        places = places.clip(self.edges[0], self.edges[-1])
        interval = jnp.searchsorted(self.edges[1:-1], places, method="scan_unrolled")
        low, high = self.edges[interval], self.edges[interval + 1]
        t = jnp.clip(safe_divide(2 * places - low - high, high - low), -1, 1)
        legendre = jnp.moveaxis(legendre_table(t, NODES_PER_INTERVAL) * weights, 0, -1)
        moments = jnp.zeros((len(places), len(self.edges) - 1, NODES_PER_INTERVAL), t.dtype)
        rows = jnp.arange(len(places))[:, None]
        moments = moments.at[rows, interval].add(legendre)
        return matmul(moments, jnp.asarray(_to_coefficients(), t.dtype)).reshape(len(places), -1)

    def smoother(self, kernel: ProductKernel, width: Array, points: Array, piece: Array) -> Array:
        """Row i maps values at the nodes to ``(K_h * interpolant)(points[i])``.

        `piece` holds the nodes and the weights of a rule on [0, 1].
        """
        # The kernel's support in four pieces, since it may have a kink at its centre.
        cuts = jnp.linspace(-1, 1, 5, dtype=points.dtype) * kernel.reach
        sides = (self.edges[jnp.array([0, -1])] - points[:, None]) / width
        cuts = jnp.clip(cuts, sides[:, :1], sides[:, 1:])
        starts, lengths = cuts[:, :-1, None], jnp.diff(cuts)[..., None]
        u, weights = (
            a.reshape(len(points), -1) for a in (starts + lengths * piece[0], lengths * piece[1])
        )
        return self.functional(points[:, None] + width * u, weights * kernel.profile(u))


@functools.cache
def _to_coefficients() -> np.ndarray:
    """From values at the nodes of an interval to Legendre coefficients."""
    nodes = np.polynomial.legendre.leggauss(NODES_PER_INTERVAL)[0]
    return np.linalg.inv(np.polynomial.legendre.legvander(nodes, NODES_PER_INTERVAL - 1))


def grid_points(axes: Axis) -> tuple[Array, Array]:
    """All nodes ``(m^d, d)`` and their weights."""
    nodes, weights = jax.vmap(Axis.rule)(axes)
    points = jnp.stack(jnp.meshgrid(*nodes, indexing="ij"), axis=-1).reshape(-1, len(nodes))
    return points, functools.reduce(lambda a, b: jnp.outer(a, b).ravel(), weights)


def transform_axes(values: Array, inner: Array, outer: Array) -> Array:
    """Apply ``outer[k].T @ inner[k]`` along each axis k of values ``(m^d,)``."""
    for first, second in zip(inner, outer, strict=True):
        factors = [second.T, first, values.reshape(first.shape[1], -1)]
        values = jnp.linalg.multi_dot(factors, precision=lax.Precision.HIGHEST).T
    return values.ravel()


def contract_rows(values: Array, matrices: Array) -> Array:
    """For values ``(m^d, k)``: row i of every axis's matrix applied together, ``(n, k)``."""

    def one(rows: Sequence[Array]) -> Array:
        return functools.reduce(
            lambda rest, row: matmul(row, rest.reshape(len(row), -1)), rows, values
        )

    return in_batches(one, 8 * values.size // matrices[0].shape[1], list(matrices))
