"""The object that users query."""

import dataclasses
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.inputs.integrand import check_values, map_over_rows
from jaxkint.inputs.numbers import as_numbers
from jaxkint.loops import careful_arithmetic, each, of_one_kind
from jaxkint.numerics import Numbers, is_traced, namespace
from jaxkint.posterior.answers import Answer, Functions, answer
from jaxkint.posterior.derivatives import mean_change, quantile_change
from jaxkint.posterior.evidence import DEFAULT_EVALUATIONS, mode_masses, set_size
from jaxkint.posterior.fit import Fit, fit_posterior
from jaxkint.posterior.mode import Mode, propose
from jaxkint.posterior.sobol import seeds
from jaxkint.posterior.sources.draws import Draws, Source
from jaxkint.posterior.summary import summary_table
from jaxkint.posterior.weights import CALIBRATED, SMOOTHED
from jaxkint.results.estimate import Estimate
from jaxkint.results.replicates import REPLICATES
from jaxkint.results.rule import apply_to_leaves
from jaxkint.results.status import Flag, Status, flag_if, spoil_invalid

if TYPE_CHECKING:
    import pandas as pd


class Posterior(eqx.Module):
    """Posterior draws, and what makes their answers more accurate than their averages.

    Build one with `from_numpyro`, `from_model` or `from_draws`. It is a pytree of arrays.

    Attributes
    ----------
    draws
        A pytree of arrays with n rows, chain after chain. For a numpyro model, the constrained
        and the deterministic sites.
    status
        The flags that every answer carries.
    """

    draws: Any
    status: Status
    fit: Fit
    source: Source = eqx.field(static=True)
    equally_weighted: bool = eqx.field(static=True, default=False)

    @property
    def weights(self) -> Numbers:
        """Shape ``(n,)``: one set for all questions. None is negative, and they sum to 1.

        `expect` and `quantile` go further, with a correction for each question.
        """
        return self.fit.weights

    @property
    def stages(self) -> tuple[str, ...]:
        """Those of ``"modes"``, ``"smoothing"`` and ``"calibration"`` that shaped the weights."""
        used = np.asarray(self.fit.modes.weights.stage)
        stages = {
            "modes": used.size > 1,
            "smoothing": SMOOTHED in used,
            "calibration": CALIBRATED in used,
        }
        reweighted = np.any(self.fit.trusted) and not self.equally_weighted
        return tuple(name for name, ran in stages.items() if ran and reweighted)

    @property
    def ok(self) -> Array:
        """True if the draws passed every check."""
        return self.status.code == 0

    @property
    def plain(self) -> "Posterior":
        """The same draws with equal weights and no corrections, to compare with."""
        equal = 0 * self.weights + 1 / self.weights.shape[-1]
        return dataclasses.replace(
            self, fit=self.fit._replace(weights=equal), equally_weighted=True
        )

    def expect(self, fn: Any) -> Estimate:
        """The posterior mean of `fn`: a JAX function of one draw, or its n values.

        The function may return an array or a pytree. It gains more than its values do, as it can
        also be evaluated at new points. This runs under ``jit``, ``vmap`` and ``grad``.
        """

        def mean(values: Numbers, proposed: Numbers | None) -> Answer:
            if values.dtype.kind == "c":
                parts = attrgetter("real"), attrgetter("imag")
                real, imaginary = (mean(*jax.tree.map(part, (values, proposed))) for part in parts)
                error = namespace(real).hypot(real.stderr, imaginary.stderr)
                return Answer(real.value + 1j * imaginary.value, error, real.code | imaginary.code)
            found = answer(Functions.mean, self.fit, values, proposed, self.equally_weighted)
            change = mean_change(self.fit, values) if is_traced(values) else 0
            return found._replace(value=found.value + change)

        return self._estimate(mean, fn, (), if_zero=Flag.UNSEEN)

    def quantile(self, fn: Any, q: Any) -> Estimate:
        """Posterior quantiles of `fn`, elementwise. The axes of `q`, if any, come first."""
        levels = as_numbers(q, "q")
        if not is_traced(levels) and not np.all((levels >= 0) & (levels <= 1)):
            raise ValueError(f"q must lie between 0 and 1, as in 0.95; got {q!r}.")

        def quantiles(values: Numbers, proposed: Numbers | None) -> Answer:
            flat = levels.ravel()
            found = answer(
                Functions.quantiles, self.fit, values, proposed, self.equally_weighted, flat
            )
            if is_traced((values, flat)):
                change = quantile_change(self.fit, values, proposed, flat, found.value)
                found = found._replace(value=found.value + change)
            return jax.tree.map(lambda a: a.T, found)

        return self._estimate(quantiles, fn, levels.shape)

    def log_evidence(self, key: Any = None, *, evaluations: int = DEFAULT_EVALUATIONS) -> Estimate:
        """The log of the density's integral: the marginal likelihood, if its constants were kept.

        Parameters
        ----------
        key
            A JAX key or an integer, for fresh points. Left out, the same points are used in every
            call: by default those that were evaluated when the posterior was built.
        evaluations
            At most how many new density values to use. With 0, or when only stored values were
            given, the estimate rests on the values at the draws alone.
        """
        count, density = len(self.fit.log_shares.value), self.source.density
        if not isinstance(evaluations, int | np.integer) or (
            evaluations != 0 and evaluations < REPLICATES * count
        ):
            raise ValueError(
                f"evaluations must be 0, or a whole number from {REPLICATES * count}; "
                f"got {evaluations!r}."
            )
        modes, partition, entropy = of_one_kind((self.fit.modes, self.fit.partition, _entropy(key)))

        def fresh(mode: Mode, seeds: Numbers) -> Any:
            if not evaluations or density is None:
                return mode.bridge(mode.proposals._replace(at_new=None))
            evaluate = mode.target.function(partition, density)
            sizes = (set_size(int(evaluations), count),) * 2
            return mode.bridge(
                propose(mode.maps, mode.draws.x, evaluate, seeds, sizes, scored=False)
            )

        with careful_arithmetic():
            bridges = modes.bridge
            if density is not None and (key is not None or evaluations != DEFAULT_EVALUATIONS):
                bridges = each(fresh, modes.mode, seeds(entropy, (count, REPLICATES)))
            _, total, rough = mode_masses(modes.mode, bridges, self.source.epsilon)
        code = self.status.code | flag_if(rough, Flag.ROUGH_MASS)
        code = code | sum(int(flag) for flag, _ in self.source.evidence_faults)
        status = Status(code, self.status.details + self.source.evidence_faults)
        status.warn()
        value, stderr = (spoil_invalid(a, code) for a in (total.value, total.stderr))
        return Estimate(value, stderr, status, REPLICATES - 1)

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
        draws, proposals = (
            dict(zip(self.source.labels, rows.T, strict=True)) if self.source.labels else rows
            for rows in (self.draws, self.fit.proposals)
        )
        table, code = summary_table(self.fit, draws, proposals, sites, prob, self.equally_weighted)
        code = code | np.asarray(self.status.code)
        Status(code, self.status.details).warn()
        return table.assign(ok=code == 0)

    def _estimate(
        self, apply: Callable, fn: Any, leading: tuple[int, ...], if_zero: Flag = Flag(0)
    ) -> Estimate:
        n, computed = self.weights.shape[-1], callable(fn)
        values = map_over_rows(fn, self.draws, self.source.labels, "fn") if computed else fn
        values = check_values(values, n, "fn", computed=computed)
        proposed = self._at_proposals(fn, values)

        def one(leaf: Numbers, new: Numbers | None = None) -> tuple[Numbers, ...]:
            flat = jax.tree.map(lambda a: a.reshape(len(a), -1), (leaf, new))
            value, stderr, code = apply(*flat)
            xp = namespace(value, leaf)
            code = code | self.status.code | flag_if(~xp.isfinite(flat[0]).all(0), Flag.NOT_FINITE)
            # The values' own rounding is partly the same at every draw.
            varies = (flat[0] != flat[0][0]).any(0)
            stderr = xp.hypot(stderr, float(np.finfo(leaf.dtype).eps) * abs(value) * varies)
            parts = spoil_invalid(value, code), spoil_invalid(stderr, code), code
            return tuple(part.reshape(leading + leaf.shape[1:])[()] for part in parts)

        value, stderr, code = apply_to_leaves(
            one, values, *([] if proposed is None else [proposed])
        )
        zero = sum((leaf != 0).any() * 1 for leaf in jax.tree.leaves(values)) == 0
        status = Status(code | flag_if(zero, if_zero), self.status.details)
        status.warn()
        return Estimate(value, stderr, status, REPLICATES - 1)

    def _at_proposals(self, fn: Any, values: Any) -> Any:
        """The function at the proposals, unless it needs a site that only the draws have."""
        if not callable(fn) or self.equally_weighted:
            return None
        try:
            found = map_over_rows(fn, self.fit.proposals, self.source.labels, "fn")
        except KeyError:
            return None
        if len(jax.tree.leaves(found)) != len(jax.tree.leaves(values)):
            return None
        return jax.tree.map(lambda a: as_numbers(a, "fn", allow_complex=True), found)

    def __repr__(self) -> str:
        if is_traced(self):
            return "Posterior(traced)"
        n, d = self.weights.shape[-1], self.fit.modes.mode.draws.x.shape[-2]
        mapped = np.any(self.fit.trusted) and not self.equally_weighted
        methods = (
            " + ".join(["transport map"] * bool(mapped) + list(self.stages)) or "plain average"
        )
        return f"Posterior({n} draws of {d} parameters, {methods}, {self.status})"


def _entropy(key: Any) -> Numbers:
    """A key of any kind as a vector of 32-bit numbers."""
    if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    return namespace(key).ravel(0 if key is None else key).astype(np.uint32)


def build_posterior(draws: Draws, *, smooth: bool, calibrate: bool) -> Posterior:
    """Fit and check the draws, and warn if they are flagged."""
    with careful_arithmetic():
        fit, status = fit_posterior(draws, smooth=smooth, calibrate=calibrate)
    status.warn()
    return Posterior(draws.sites, status, fit, draws.source)
