"""The replicates of a study at one size: what each computes, and how many run at once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxkint.batching import in_batches
from jaxkint.inputs.domain import read_domain
from jaxkint.inputs.integrand import read_values
from jaxkint.inputs.sample import read_sample
from jaxkint.integrals.integrate import integrate
from jaxkint.integrals.setup import read_setup
from jaxkint.integrals.surrogate.method import Surrogate
from jaxkint.kernels import Kernel
from jaxkint.loops import stack, take, vectorised_jit
from jaxkint.results.rule import weighted_sum
from jaxkint.sums.sharded import across_devices
from jaxkint.theory.convolutions import grid_entries
from jaxkint.theory.decomposition import TERMS, decompose
from jaxkint.theory.problems import Problem
from jaxkint.weights.base import ENTRIES_PER_POINT, Method


class Trial(NamedTuple):
    """What to compute on each sample of shape (n, d). A bandwidth of NaN is automatic."""

    problem: Problem
    methods: list[Method]
    kernels: list[Kernel]
    n: int
    d: int
    bandwidths: np.ndarray
    terms: bool
    error_bars: bool

    @property
    def entries(self) -> int:
        """About how many numbers one sample needs at one bandwidth."""
        integrands = np.size(self.problem.integral)
        grids = grid_entries(self.d, integrands) if self.terms else 0
        return self.n * (ENTRIES_PER_POINT + integrands) + grids

    def on_sample(self, key: Array) -> dict[str, Array]:
        """Arrays over (method, kernel, bandwidth, phi). The terms have no first axis."""
        problem, x = self.problem, self.problem.sample(key, self.n)
        domain = read_domain(read_sample(x), problem.support, None, None, None)
        values = read_values(problem.phi, domain.sample, "phi", domain.used).reshape(self.n, -1)

        def over_kernels(function: Callable[..., Any], entries: int) -> dict[str, Array]:
            return stack(
                [self._sweep(functools.partial(function, k), x, entries) for k in self.kernels]
            )

        def sweeps(method: Method) -> dict[str, Array]:
            estimate = functools.partial(self._estimate, x, values, method)
            if method.smooths:
                return over_kernels(estimate, self.n * ENTRIES_PER_POINT)
            shape = (len(self.kernels), len(self.bandwidths), 1)
            return jax.tree.map(lambda a: jnp.tile(a, shape), estimate(self.kernels[0], None))

        def split(kernel: Kernel, h: Array | None) -> dict[str, Array]:
            if h is None:
                return dict.fromkeys(TERMS, jnp.full(values.shape[1], jnp.nan, x.dtype))
            parts = decompose(
                problem.phi, x, problem.density, h, support=problem.support, kernel=kernel
            )
            return {name: getattr(parts, name).ravel() for name in TERMS}

        results = stack([sweeps(method) for method in self.methods])
        if self.terms:
            results |= over_kernels(split, self.entries)
        return results

    def _estimate(
        self, x: Array, values: Array, method: Method, kernel: Kernel, h: Array | None
    ) -> dict[str, Array]:
        bounds, truth = self.problem.support, np.ravel(self.problem.integral)
        if self.error_bars or isinstance(method, Surrogate):
            result = integrate(values, x, bounds=bounds, method=method, kernel=kernel, bandwidth=h)
            bars = {"stderr": result.stderr, "ok": result.ok} if self.error_bars else {}
            return {"error": result.value - truth, **bars}
        weights = read_setup(x, bounds, method, kernel, h).weights()
        return {"error": weighted_sum(weights, values)[0] - truth}

    def _sweep(self, function: Callable[[Array | None], Any], x: Array, entries: int) -> Any:
        """`function` of each bandwidth, stacked. It holds so many `entries` for one."""
        automatic, parts = np.isnan(self.bandwidths), []
        if not automatic.all():
            given = jnp.asarray(self.bandwidths[~automatic], x.dtype)
            parts.append(in_batches(function, entries, given))
        if automatic.any():
            parts.append(stack([function(None)]))
        order = np.where(automatic, -1, np.cumsum(~automatic) - 1)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[order], *parts)

    def run(
        self, key: Array, replicates: int, batch: int, mesh: Mesh | None
    ) -> Iterator[dict[str, np.ndarray]]:
        """The results of up to `batch` replicates on each device at a time."""
        devices = 1 if mesh is None else mesh.size
        steps = -(-replicates // (batch * devices))
        size = -(-replicates // (steps * devices)) * devices
        entries = len(self.bandwidths) * self.entries

        def some(numbers: Array, words: Array) -> dict[str, Array]:
            own = jax.random.fold_in(jax.random.wrap_key_data(words, impl=kind), self.n)
            return in_batches(
                lambda k: self.on_sample(jax.random.fold_in(own, k)), entries, numbers
            )

        kind, words = jax.random.key_impl(key), np.asarray(jax.random.key_data(key))
        run = vectorised_jit(
            some if mesh is None else functools.partial(across_devices, some, mesh)
        )
        for start in range(0, replicates, size):
            found = jax.device_get(run(np.arange(start, start + size), words))
            yield take(found, slice(replicates - start))
