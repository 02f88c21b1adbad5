"""The two estimators that know the density: plain Monte Carlo and importance sampling."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.inputs.design import BLOCKS, Design, block_by_group, kept_rows, random_blocks
from jaxkint.inputs.integrand import map_over_points
from jaxkint.inputs.sample import Frame, Sample
from jaxkint.kernels import Kernel
from jaxkint.numerics import is_traced, namespace, pad_rows, safe_divide
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, flag_if
from jaxkint.weights.base import Method

# Evidence of serial correlation, or against uniformity, in standard errors.
_SERIAL_SCORE = 3.0
_UNEVEN_SCORE = 5.0


class MonteCarlo(Method):
    """The mean of φ times the volume of the bounds, for points drawn uniformly within them.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).random(500)
    >>> result = jk.integrate(x, x, bounds=(0, 1), method=jk.MonteCarlo())
    >>> bool(np.isclose(result.value, x.mean()))
    True
    """

    smooths: ClassVar[bool] = False

    def min_points(self, d: int) -> int:
        return 2

    def check(self, lower: Any, upper: Any) -> None:
        if not is_traced((lower, upper)) and not np.isfinite(upper - lower).all():
            raise ValueError("MonteCarlo needs finite bounds: the box that the points fill evenly.")

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, None]:
        sides, used = design.upper - design.lower, design.inside
        if design.region is not None:
            return _mean_rule(design, used, design.region[1].sum() * used, blocks), None
        rule = _mean_rule(design, used, jnp.prod(sides) * used, blocks)
        # The first two Legendre polynomials average zero over a uniform sample.
        t = 2 * (design.points - design.lower) / sides - 1
        value, stderr, _ = rule.apply(jnp.concatenate([t, 3 * t**2 - 1], axis=1))
        code = flag_if(jnp.any(jnp.abs(value) > _UNEVEN_SCORE * stderr), Flag.MISMATCH)
        code |= flag_if(~jnp.isfinite(sides).all(), Flag.BAD_BOUNDS)
        return eqx.tree_at(lambda r: r.code, rule, code), None


class ImportanceSampling(Method):
    """The mean of ``φ(X_i) / f(X_i)``, for points drawn from a known density f.

    Parameters
    ----------
    density
        A numpyro distribution, or anything with its ``log_prob``.

    Examples
    --------
    >>> from numpyro.distributions import Normal
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> result = jk.integrate(np.exp(-2 * x**2), x, method=jk.ImportanceSampling(Normal()))
    >>> round(float(result.value), 1)
    1.3
    """

    density: Any
    smooths: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_density(self.density)

    def bind(self, sample: Sample, frame: Frame) -> Method:
        log_density = log_density_at(self.density, sample, of_sample=True)
        xp = namespace(log_density, frame.unit)
        return _KnownDensity(xp.exp(-log_density - xp.log(frame.unit).sum()).astype(frame.dtype))

    def min_points(self, d: int) -> int:
        return 2


class _KnownDensity(Method):
    reciprocal: Array

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, None]:
        terms = jnp.where(design.inside, pad_rows(self.reciprocal, len(design.points)), 0)
        rule = _mean_rule(design, design.present, terms, blocks)
        code = flag_if(~jnp.isfinite(terms).all(), Flag.NOT_FINITE)
        return eqx.tree_at(lambda r: r.code, rule, code), None


def check_density(density: Any) -> None:
    """Refuse anything without ``log_prob``."""
    if not hasattr(density, "log_prob"):
        raise TypeError(
            f"density must have a log_prob method, as numpyro's distributions do; got {density!r}."
        )


def log_density_at(density: Any, sample: Sample, *, of_sample: bool = False) -> Any:
    """Shape ``(n,)``. A distribution of one coordinate applies to each independently.

    With `of_sample`, known points that the density rules out are refused.
    """
    values = map_over_points(lambda point: jnp.sum(density.log_prob(point)), sample, "log_prob")
    if is_traced(values) or not of_sample:
        return values
    possible = np.asarray(values) > -np.inf
    if not possible.all():
        raise ValueError(
            f"The density is zero or NaN at row {possible.argmin()} of x, so x is not from it."
        )
    return np.asarray(values)


def _mean_rule(design: Design, used: Array, terms: Array, blocks: int) -> Rule:
    kept = (kept_rows(_blocks(design, used), blocks) & used[:, None]).astype(terms.dtype)
    columns = terms[:, None] * safe_divide(kept, kept.sum(0))
    rule = Rule.without_errors(columns[:, 0])
    return dataclasses.replace(rule, replicates=columns[:, 1:] - columns[:, :1])


def _blocks(design: Design, used: Array) -> Array:
    """Runs of rows if these look like a Markov chain and not like a sorted table."""
    points, n = design.points, used.sum()
    centred = jnp.where(used[:, None], points - jnp.mean(points, 0, where=used[:, None]), 0)
    correlation = jnp.sum(centred[1:] * centred[:-1], axis=0) / jnp.sum(centred**2, axis=0)
    steps = jnp.where((used[1:] & used[:-1])[:, None], jnp.diff(points, axis=0), 0)
    is_sorted = jnp.any(jnp.all(steps >= 0, axis=0) | jnp.all(steps <= 0, axis=0))
    is_chain = jnp.any(correlation * jnp.sqrt(n) > _SERIAL_SCORE) & ~is_sorted
    runs = (jnp.cumsum(used) - 1) * BLOCKS // jnp.maximum(n, 1)
    return jnp.where(is_chain, block_by_group(design.groups, runs), random_blocks(design, used))
