"""Weights for a sample: built once, and applied to any integrand."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxkint.inputs.domain import Domain
from jaxkint.inputs.integrand import read_values
from jaxkint.inputs.sample import Sample
from jaxkint.integrals.setup import Setup, read_setup
from jaxkint.integrals.surrogate.method import Surrogate
from jaxkint.kernels import Gaussian, Kernel
from jaxkint.loops import careful_arithmetic
from jaxkint.numerics import Numbers, namespace
from jaxkint.results.estimate import Estimate
from jaxkint.results.rule import Rule, apply_to_leaves
from jaxkint.results.status import Flag, Status, spoil_invalid
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.base import Method


class Quadrature(eqx.Module):
    """Weights for one sample, ready to integrate any number of functions. `quadrature` makes one.

    Attributes
    ----------
    bandwidth
        The one that was given, or else the one chosen: a width for each axis, in the data's
        units. Where each point has its own, this is the narrowest. ``None`` for the baselines.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).random(500)
    >>> rule = jk.quadrature(x, bounds=(0, 1))
    >>> round(float(rule.weights @ x**2), 4)
    0.3333
    """

    domain: Domain
    rule: Rule
    bandwidth: Array | None

    @classmethod
    def of(cls, setup: Setup) -> "Quadrature":
        """Run the method, and return to the user's units."""
        rule, bandwidth = setup.build()
        setup.refuse_too_few(rule.code)
        unit = setup.domain.frame.unit
        if bandwidth is not None:
            bandwidth = bandwidth * (unit if bandwidth.ndim == 1 else unit[:, None])
            bandwidth = bandwidth.reshape(()) if bandwidth.size == 1 else bandwidth
        rule = rule.times(unit.prod().astype(rule.weights.dtype))
        if setup.region is not None:
            rule = rule.with_probe(rule.weights * setup.region.error)
        return cls(setup.domain, rule, bandwidth)

    @property
    def sample(self) -> Sample:
        """The points."""
        return self.domain.sample

    @property
    def weights(self) -> Numbers:
        """Shape ``(n,)``, in the order of the rows: the integral is ``weights @ values``."""
        return spoil_invalid(self.rule.weights, self.rule.code[..., None])

    @property
    def doubtful(self) -> Numbers:
        """Shape ``(n,)``: the points that raise a flag if an integrand is large at them."""
        return sum(self.rule.flag_levels.values(), np.zeros(self.rule.weights.shape)) > 0

    def integrate(self, phi: Any) -> Estimate:
        """The integral under these weights.

        Parameters
        ----------
        phi
            A JAX function of one point, or its n values.

        Returns
        -------
        An `Estimate`.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).random(500)
        >>> f"{jk.quadrature(x, bounds=(0, 1)).integrate(np.exp(x)):.3f}"
        '1.718 ± 0.000'
        """
        return self._estimate(read_values(phi, self.sample, "phi", self.domain.used))

    @careful_arithmetic()
    def _estimate(self, values: Any) -> Estimate:
        def apply(leaf: Numbers) -> tuple[Numbers, Numbers, Numbers]:
            known = namespace(self.rule, leaf) is np
            return self.rule.apply(leaf.astype(np.result_type(leaf, float)) if known else leaf)

        return report(self.domain, *apply_to_leaves(apply, values))

    def __repr__(self) -> str:
        n, d = self.sample.points.shape[-2:]
        return f"Quadrature(n={n}, d={d}, bandwidth={self.bandwidth})"


def report(domain: Domain, value: Any, stderr: Any, code: Numbers, *details: tuple) -> Estimate:
    """The result, with one warning if it is flagged."""
    n, d = domain.sample.points.shape
    status = Status(code, ((Flag.SPARSE | Flag.TOO_FEW, f"n = {n}, d = {d}"), *details))
    status.warn()
    return Estimate(value, stderr, status, domain.blocks - 1)


def quadrature(
    x: Any,
    *,
    bounds: Any = None,
    region: Callable | None = None,
    periodic: Any = None,
    groups: Any = None,
    method: Method = Balanced(),
    kernel: Kernel = Gaussian(),
    bandwidth: Any = None,
    mesh: Mesh | None = None,
) -> Quadrature:
    """Weights that serve any integrand, for one set of kernel sums.

    `integrate` also fits a model to each integrand, which is slower and far more accurate.

    Parameters
    ----------
    x, bounds, region, periodic, groups, kernel, bandwidth, mesh
        As for `integrate`.
    method
        Any but `Surrogate`.

    Returns
    -------
    A `Quadrature`.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> rule = jk.quadrature(jax.random.uniform(jax.random.key(0), (500,)), bounds=(0, 1))
    >>> [round(float(rule.integrate(lambda t: t**k).value), 4) for k in range(3)]
    [1.0, 0.5, 0.3333]
    """
    if isinstance(method, Surrogate):
        raise TypeError("Surrogate is fitted to an integrand, so it has no weights: use integrate.")
    options = {"region": region, "periodic": periodic, "groups": groups}
    return Quadrature.of(read_setup(x, bounds, method, kernel, bandwidth, mesh, **options))
