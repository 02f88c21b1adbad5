"""The object that users query."""

import dataclasses
from collections.abc import Callable, Mapping
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.inputs.integrand import check_values
from jaxkint.inputs.numbers import as_numbers
from jaxkint.loops import careful_arithmetic, is_staged, of_one_kind
from jaxkint.numerics import Numbers, is_traced, namespace, resampled
from jaxkint.posterior.answers import Answer, Functions, answer
from jaxkint.posterior.derivatives import mean_change, quantile_change
from jaxkint.posterior.evidence import DEFAULT_EVALUATIONS, log_mass
from jaxkint.posterior.fit import PosteriorFit, fit_posterior
from jaxkint.posterior.jacobians import stray_jacobian
from jaxkint.posterior.mode_weights import CALIBRATED, SMOOTHED
from jaxkint.posterior.questions import at_draws, at_proposals
from jaxkint.posterior.reweighting import reweighted
from jaxkint.posterior.sources.draws import Draws, Run, Source, read_log_weights
from jaxkint.posterior.storage import as_datatree
from jaxkint.posterior.summary import named_leaves, summary_table, top_level
from jaxkint.posterior.transport.growth import Transport
from jaxkint.results.estimate import Estimate
from jaxkint.results.replicates import REPLICATES
from jaxkint.results.rule import apply_to_leaves
from jaxkint.results.status import Flag, Status, flag_if, spoil_invalid

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Posterior(eqx.Module):
    """Posterior draws, and what makes their answers more accurate than their averages.

    Build one with `from_numpyro`, `from_pymc`, `from_model` or `from_draws`. It is a pytree of
    arrays, and pickles, to pass between processes. To keep one, use `to_xarray`.

    Attributes
    ----------
    draws
        A pytree of arrays with n rows, chain after chain. For a model, the constrained and the
        deterministic sites.
    status
        The flags that every answer carries.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
    >>> posterior.draws.shape, bool(posterior.ok)
    ((1000,), True)
    """

    draws: Any
    status: Status
    fit: PosteriorFit
    run: Run
    source: Source = eqx.field(static=True)
    uncorrected: bool = eqx.field(static=True, default=False)

    @property
    def weights(self) -> Numbers:
        """Shape ``(n,)``: one set for all questions. None is negative, and they sum to 1.

        `expect` and `quantile` go further, with a correction for each question.
        """
        return self.fit.weights

    @property
    def chains(self) -> tuple[int, ...]:
        """The number of draws in each chain."""
        return self.run.chains

    @property
    def stages(self) -> tuple[str, ...]:
        """Those of ``"modes"``, ``"smoothing"`` and ``"calibration"`` that shaped the weights."""
        used = np.asarray(self.fit.modes.weights.stage)
        stages = {
            "modes": used.size > 1,
            "smoothing": SMOOTHED in used,
            "calibration": CALIBRATED in used,
        }
        corrected = np.any(self.fit.trusted) and not self.uncorrected
        return tuple(name for name, ran in stages.items() if ran and corrected)

    @property
    def ok(self) -> Array:
        """True if the draws passed every check."""
        return self.status.code == 0

    @property
    def plain(self) -> "Posterior":
        """The same draws with no corrections, to compare with: equal weights, or their own."""
        fit = self.fit._replace(weights=self.fit.plain_weights, proposals=None)
        return dataclasses.replace(self, fit=fit, uncorrected=True)

    def expect(self, fn: Any) -> Estimate:
        """A posterior mean. This runs under ``jit``, ``vmap`` and ``grad``.

        Parameters
        ----------
        fn
            A JAX function of one draw, which returns an array or a pytree; or a site's name. Or its
            values, with n rows or an axis each for the chains and the draws. Values gain less, as a
            function can also be evaluated at new points.

        Returns
        -------
        An `Estimate`, shaped like the value of `fn` at one draw.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).normal(size=1000)
        >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
        >>> round(float(posterior.expect(lambda t: t > 1).value), 3)
        0.159
        """

        def mean(values: Numbers, proposed: Numbers | None) -> Answer:
            if values.dtype.kind == "c":
                parts = attrgetter("real"), attrgetter("imag")
                real, imaginary = (mean(*jax.tree.map(part, (values, proposed))) for part in parts)
                error = namespace(real).hypot(real.stderr, imaginary.stderr)
                return Answer(real.value + 1j * imaginary.value, error, real.code | imaginary.code)
            found = answer(Functions.mean, self.fit, values, proposed, self.uncorrected)
            change = mean_change(self.fit, values) if is_traced((values, self.weights)) else 0
            return found._replace(value=found.value + change)

        return self._estimate(mean, fn, (), if_zero=Flag.UNSEEN)

    def quantile(self, fn: Any, q: Any) -> Estimate:
        """Posterior quantiles, elementwise.

        Parameters
        ----------
        fn
            As for `expect`.
        q
            A level between 0 and 1, or an array of them.

        Returns
        -------
        An `Estimate`. The axes of `q`, if any, come first.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).normal(size=1000)
        >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
        >>> posterior.quantile(lambda t: t, [0.05, 0.95]).value.round(2).tolist()
        [-1.64, 1.64]
        """
        levels = as_numbers(q, "q")
        if not is_traced(levels) and not np.all((levels >= 0) & (levels <= 1)):
            raise ValueError(f"q must lie between 0 and 1, as in 0.95; got {q!r}.")

        def quantiles(values: Numbers, proposed: Numbers | None) -> Answer:
            if values.dtype.kind == "c":
                raise TypeError("fn is complex, and has no quantiles. Ask for its two parts.")
            flat = levels.ravel()
            found = answer(Functions.quantiles, self.fit, values, proposed, self.uncorrected, flat)
            if is_traced((values, flat, self.weights)):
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

        Returns
        -------
        An `Estimate`, which `compare` takes.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).normal(size=1000)
        >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
        >>> round(float(np.exp(2 * posterior.log_evidence().value)), 2)  # 2 pi
        6.28
        """
        if self.source.no_evidence:
            raise ValueError(self.source.no_evidence)
        evidence = self._evidence(key, evaluations)
        evidence.status.warn()
        return evidence

    def reweight(self, log_ratio: Any) -> "Posterior":
        """The posterior whose density is this one's times ``exp(log_ratio)``, without a new run.

        Its `log_evidence` includes the ratio. It is flagged ``HEAVY_WEIGHTS`` if a few draws carry
        the ratio. This runs under ``jit``, ``vmap`` and ``grad``.

        Parameters
        ----------
        log_ratio
            A JAX function of one draw, or its values, which gain less. For another prior, the new
            log prior less the old; to leave an observation out, minus its log likelihood.

        Returns
        -------
        A new `Posterior`.

        Examples
        --------
        >>> import jax, jaxkint as jk
        >>> x = jax.random.normal(jax.random.key(0), (1000,))
        >>> shifted = jk.from_draws(x, lambda t: -t**2 / 2).reweight(lambda t: t / 2)
        >>> f"{shifted.expect(lambda t: t).value:.3f}"
        '0.500'
        """
        given = at_draws(log_ratio, self.draws, self.source, self.run, "log_ratio")
        new = at_proposals(log_ratio, self.fit.proposals, self.source, given)
        values = as_numbers(given, "log_ratio")
        values = values[:, 0] if values.shape[1:] == (1,) else values
        read_log_weights(values, self.weights.shape[-1], "log_ratio")
        bare = self.fit._replace(proposals=None)
        with careful_arithmetic():
            bare, values, new = of_one_kind((bare, values, None if new is None else new.ravel()))
            fit, status = reweighted(bare, values, new, self.uncorrected)
        fit = fit._replace(proposals=None if new is None else self.fit.proposals)
        before = 0 if self.run.log_ratio is None else self.run.log_ratio
        run = dataclasses.replace(self.run, log_ratio=before + values.astype(fit.weights.dtype))
        status.warn()
        return dataclasses.replace(self, fit=fit, run=run, status=self.status | status)

    def resample(self, key: Any, n: int) -> Any:
        """Equally weighted draws, by systematic resampling under `weights`.

        Parameters
        ----------
        key
            A JAX key or an integer.
        n
            How many.

        Returns
        -------
        A pytree like `draws`, with `n` rows.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).normal(size=1000)
        >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
        >>> posterior.resample(0, 200).shape
        (200,)
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be a positive whole number; got {n!r}.")
        is_seed = np.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer)
        offset, shuffle = jax.random.split(jax.random.key(key) if is_seed else key)
        weights, offset = of_one_kind((self.weights, 1 - jax.random.uniform(offset)))
        rows = jax.random.permutation(shuffle, resampled(weights, n, offset))
        return jax.tree.map(lambda a: (jnp.asarray(a) if is_traced(rows) else a)[rows], self.draws)

    def summary(self, sites: Any = None, *, prob: float = 0.9) -> "pd.DataFrame":
        """A row for each scalar, of every site or of the given `sites`.

        Parameters
        ----------
        sites
            A site's name; a dict from new names to functions of one draw, or to their values; a
            function that returns such a dict; or a list of these.
        prob
            The mass of the central interval.

        Returns
        -------
        ``mean`` and its ``stderr``; ``sd``; the interval's ends and the median; ``plain_mean`` and
        ``plain_stderr``; the error bars of ``sd`` and of the quantiles; the plain average's
        effective sample size ``ess``, and split ``r_hat``; and ``ok``.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).normal(size=1000)
        >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
        >>> table = posterior.summary({"square": lambda t: t**2})
        >>> round(float(table.loc["square", "mean"]), 3)
        1.0
        """
        table, code = self._summary(sites, prob)
        Status(code, self.status.details).warn()
        return table

    def to_xarray(self) -> "xr.DataTree":
        """The draws, the weights and the summary, as a tree that ArviZ reads.

        Keep it with ``.to_netcdf(path)``. Every later release reads it back, through `from_model`,
        `from_pymc` or `from_draws`. ArviZ ignores weights, so plot the group ``resampled``
        where there is one. ArviZ 0.x takes the tree through its ``from_datatree``.

        Returns
        -------
        An ``xarray.DataTree``.

        Examples
        --------
        >>> import numpy as np, jaxkint as jk
        >>> x = np.random.default_rng(0).normal(size=1000)
        >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
        >>> sorted(posterior.to_xarray().children)
        ['posterior', 'sample_stats', 'summary']
        """
        facts: dict[str, Any] = {"status": str(self.status)}
        if not self.source.no_evidence:
            evidence = self._evidence(None, DEFAULT_EVALUATIONS)
            facts["log_evidence"] = float(evidence.value)
            facts["log_evidence_stderr"] = float(evidence.stderr)
            facts["log_evidence_status"] = str(evidence.status)
        sites = named_leaves(top_level(self.draws, self.source.labels))
        table, uneven = self._summary(None, 0.9)[0], "modes" in self.stages
        return as_datatree(sites, np.asarray(self.weights), self.run, table, facts, resample=uneven)

    def _evidence(self, key: Any, evaluations: int) -> Estimate:
        fit, source = self.fit, self.source
        total, rough = log_mass(
            fit.modes.mode, fit.modes.bridge, fit.partition, source, key, evaluations
        )
        value, stderr = total.value, total.stderr
        if fit.ratio is not None:
            value = value + fit.ratio.log_mass
            stderr = namespace(stderr, fit.ratio).hypot(stderr, fit.ratio.stderr)
        faults = sum(int(flag) for flag, _ in source.evidence_faults)
        status = self.status | Status(
            flag_if(rough, Flag.ROUGH_MASS) | faults, source.evidence_faults
        )
        value, stderr = (spoil_invalid(a, status.code) for a in (value, stderr))
        return Estimate(value, stderr, status, REPLICATES - 1)

    def _summary(self, sites: Any, prob: float) -> tuple["pd.DataFrame", np.ndarray]:
        if is_staged(self):
            raise TypeError(
                "A table cannot be made under jit or vmap. Use expect or quantile there."
            )
        own, new = (top_level(a, self.source.labels) for a in (self.draws, self.fit.proposals))
        draws: dict[str, np.ndarray] = {}
        proposals: dict[str, np.ndarray] = {}
        listed = np.iterable(sites) and not isinstance(sites, str | Mapping)
        for entry in list(own) if sites is None else sites if listed else [sites]:
            if callable(entry) or isinstance(entry, Mapping):
                for name, fn in entry.items() if isinstance(entry, Mapping) else [("", entry)]:
                    values, proposed = self._values(fn)
                    name = name or (
                        "" if isinstance(values, dict) else getattr(fn, "__name__", "fn")
                    )
                    draws |= named_leaves({name: values})
                    proposals |= named_leaves({name: proposed})
            elif entry in own:
                draws |= named_leaves({entry: own[entry]})
                proposals |= named_leaves({entry: new.get(entry)})
            else:
                raise ValueError(f"sites must be among {list(own)}, or functions; got {entry!r}.")
        table, code = summary_table(self.fit, self.run, draws, proposals, prob, self.uncorrected)
        code = code | np.asarray(self.status.code)
        return table.assign(ok=code == 0), code

    def _values(self, fn: Any) -> tuple[Any, Any]:
        """At the draws, and at the proposals if it can be."""
        fn = itemgetter(fn) if isinstance(fn, str) else fn
        values = at_draws(fn, self.draws, self.source, self.run, "fn")
        values = check_values(values, self.weights.shape[-1], "fn", computed=callable(fn))
        return values, at_proposals(fn, self.fit.proposals, self.source, values)

    def _estimate(
        self, apply: Callable, fn: Any, leading: tuple[int, ...], if_zero: Flag = Flag(0)
    ) -> Estimate:
        values, proposed = self._values(fn)

        def one(leaf: Numbers, new: Numbers | None = None) -> tuple[Numbers, ...]:
            shape = leading + leaf.shape[1:]
            if not leaf.size:
                return np.zeros(shape), np.zeros(shape), np.zeros(shape, np.int32)
            flat = jax.tree.map(lambda a: a.reshape(len(a), -1), (leaf, new))
            value, stderr, code = apply(*flat)
            xp = namespace(value, leaf)
            code = code | self.status.code | flag_if(~xp.isfinite(flat[0]).all(0), Flag.NOT_FINITE)
            # The values' own rounding is partly the same at every draw.
            varies = (flat[0] != flat[0][0]).any(0)
            stderr = xp.hypot(stderr, float(np.finfo(leaf.dtype).eps) * abs(value) * varies)
            parts = spoil_invalid(value, code), spoil_invalid(stderr, code), code
            return tuple(part.reshape(shape)[()] for part in parts)

        both = (values,) if proposed is None else (values, proposed)
        value, stderr, code = apply_to_leaves(one, *both)
        zero = sum((leaf != 0).any() * 1 for leaf in jax.tree.leaves(values)) == 0
        status = Status(code | flag_if(zero, if_zero), self.status.details)
        status.warn()
        return Estimate(value, stderr, status, REPLICATES - 1)

    def __repr__(self) -> str:
        if is_traced(self):
            return "Posterior(traced)"
        n, d = self.weights.shape[-1], self.fit.modes.mode.draws.x.shape[-2]
        mapped = np.any(self.fit.trusted) and not self.uncorrected
        methods = " + ".join(["transport map", *self.stages]) if mapped else "plain average"
        kind = "weighted " * (self.run.log_weights is not None)
        kind = "reweighted " if self.run.log_ratio is not None else kind
        chains = f" in {len(self.chains)} chains" * (len(self.chains) > 1)
        return f"Posterior({n} {kind}draws of {d} parameters{chains}, {methods}, {self.status})"


def build_posterior(
    draws: Draws, *, smooth: bool, calibrate: bool, transport: Transport
) -> Posterior:
    """Fit and check the draws, and warn if they are flagged."""
    if not isinstance(transport, Transport):
        raise TypeError(f"transport must be an instance of jk.Transport; got {transport!r}.")
    with careful_arithmetic():
        fit, status = fit_posterior(draws, smooth=smooth, calibrate=calibrate, transport=transport)
        transform = stray_jacobian(draws, fit)
    if transform:
        fact = f"the values seem to be the density of {transform}: take its log Jacobian off them"
        others = [detail for detail in status.details if detail[0] != Flag.MISMATCH]
        status = Status(status.code | int(Flag.MISMATCH), (*others, (Flag.MISMATCH, fact)))
        fit = fit._replace(trusted=np.False_, weights=fit.plain_weights)
    status.warn()
    run, ratio = dataclasses.replace(draws.run, log_ratio=None), draws.run.log_ratio
    posterior = Posterior(draws.sites, status, fit, run, draws.source)
    return posterior if ratio is None else posterior.reweight(ratio)
