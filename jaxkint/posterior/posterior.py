"""The object that users query: weighted draws, with every answer's error bar."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.inputs.design import BLOCKS
from jaxkint.inputs.integrand import check_values, map_over_rows
from jaxkint.inputs.numbers import as_numbers
from jaxkint.numerics import Numbers, is_traced
from jaxkint.posterior import answers
from jaxkint.posterior.bridge import SCRAMBLES
from jaxkint.posterior.evidence import log_evidence
from jaxkint.posterior.summary import summary_table
from jaxkint.posterior.target import Target
from jaxkint.posterior.weights import DEFAULT_EVALUATIONS, Fit, fit_posterior
from jaxkint.results.estimate import Estimate
from jaxkint.results.rule import Rule, apply_to_leaves
from jaxkint.results.status import Status

if TYPE_CHECKING:
    import pandas as pd


class Posterior(eqx.Module):
    """Posterior draws with weights that make their averages more accurate.

    Build one with `from_numpyro`, `from_model` or `from_draws`.

    Attributes
    ----------
    draws
        A pytree of arrays with n rows, chain after chain. For a numpyro model, the constrained
        and the deterministic sites.
    """

    draws: Any
    rule: Rule
    plain_rule: Rule
    fit: Fit = eqx.field(static=True)

    @property
    def weights(self) -> Numbers:
        """Shape ``(n,)``. None is negative, and they sum to 1."""
        return self.rule.weights

    @property
    def stages(self) -> tuple[str, ...]:
        """Those of ``"modes"``, ``"smoothing"`` and ``"calibration"`` that shaped the weights."""
        return self.fit.stages

    @property
    def status(self) -> Status:
        """The flags that every answer carries."""
        return Status(self.rule.code, tuple(self.fit.faults.items()))

    @property
    def ok(self) -> Array:
        """True if the draws passed every check."""
        return self.rule.code == 0

    @property
    def plain(self) -> "Posterior":
        """The same draws with equal weights, to compare with."""
        fit = dataclasses.replace(self.fit, stages=())
        return Posterior(self.draws, self.plain_rule, self.plain_rule, fit)

    def expect(self, fn: Any) -> Estimate:
        """The posterior mean of `fn`: a JAX function of one draw, or its n values.

        The function may return an array or a pytree. This runs under ``jit``, ``vmap`` and
        ``grad``.
        """
        return self._answer(functools.partial(answers.mean, self.rule), fn)

    def quantile(self, fn: Any, q: Any) -> Estimate:
        """Posterior quantiles of `fn`, elementwise. The axes of `q`, if any, come first."""
        levels = as_numbers(q, "q")
        if not is_traced(levels) and not np.all((levels >= 0) & (levels <= 1)):
            raise ValueError(f"q must lie between 0 and 1, as in 0.95; got {q!r}.")
        return self._answer(lambda values: answers.quantile(self.rule, values, levels), fn)

    def log_evidence(self, key: Any = None, *, evaluations: int = DEFAULT_EVALUATIONS) -> Estimate:
        """The log of the density's integral: the marginal likelihood, if its constants were kept.

        Parameters
        ----------
        key
            A JAX key or an integer. Left out, the same points are used in every call.
        evaluations
            How many new density values to use. With 0, or when only stored values were given,
            the estimate rests on the values at the draws alone.
        """
        least = 2 * SCRAMBLES * len(self.fit.modes)
        if not isinstance(evaluations, int | np.integer) or (
            evaluations != 0 and evaluations < least
        ):
            raise ValueError(
                f"evaluations must be 0, or a whole number from {least}; got {evaluations!r}."
            )
        if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.key_data(key)
        rng = np.random.default_rng(np.ravel(0 if key is None else key).tolist())
        result = log_evidence(self.fit, int(evaluations), rng)
        result.status.warn()
        return result

    def resample(self, key: Array, n: int) -> Any:
        """`n` equally weighted draws, in the form of `draws`, by systematic resampling."""
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be a positive whole number; got {n!r}.")
        offset, shuffle = jax.random.split(key)
        edges = jnp.asarray(self.weights.cumsum())
        rows = jnp.searchsorted(
            edges, (jnp.arange(n) + 1 - jax.random.uniform(offset)) / n * edges[-1]
        )
        rows = jax.random.permutation(shuffle, jnp.minimum(rows, len(edges) - 1))
        return jax.tree.map(lambda a: (jnp.asarray(a) if is_traced(rows) else a)[rows], self.draws)

    def summary(
        self, sites: str | Sequence[str] | None = None, *, prob: float = 0.9
    ) -> "pd.DataFrame":
        """A row for each scalar, of every site or of the named `sites`.

        The columns are ``mean`` and its ``stderr``; ``sd``; the median and the ends of the
        central interval that holds `prob`; ``plain_mean`` and ``plain_stderr``; and ``ok``.
        """
        labels = self.fit.target.labels
        draws = dict(zip(labels, self.draws.T, strict=True)) if labels else self.draws
        table, code = summary_table(draws, self.rule, self.plain_rule, sites, prob)
        Status(code, self.status.details).warn()
        return table

    def _answer(self, apply: Callable, fn: Any) -> Estimate:
        computed = callable(fn)
        values = map_over_rows(fn, self.draws, self.fit.target.labels, "fn") if computed else fn
        values = check_values(values, len(self.weights), "fn", computed=computed)
        value, stderr, code = apply_to_leaves(apply, values)
        status = Status(code, self.status.details)
        status.warn()
        return Estimate(value, stderr, status, BLOCKS - 1)

    def __repr__(self) -> str:
        n, d = self.fit.target.points.shape
        stages = " + ".join(self.stages) or "plain average"
        return f"Posterior({n} draws of {d} parameters, {stages}, {self.status})"


def build_posterior(target: Target, *, smooth: bool, calibrate: bool) -> Posterior:
    """Check the target, weight its draws, and warn if it is flagged."""
    fit, *rules = fit_posterior(target, smooth=smooth, calibration=calibrate)
    code = np.asarray(sum(fit.faults), np.int32)
    rule, plain = (dataclasses.replace(rule, code=code) for rule in rules)
    posterior = Posterior(target.draws, rule, plain, fit)
    posterior.status.warn()
    return posterior
