"""Evaluate a model over many draws: in bounded memory, at full precision, and compiled once."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.integrand import in_enough_precision
from jaxkint.loops import careful_arithmetic, of_one_kind, progress
from jaxkint.numerics import Numbers, is_traced, namespace

# The intermediate values of one batch hold about this many numbers.
_NUMBERS_PER_BATCH = 1 << 24
_MAX_BATCH = 1024
# From here on, rounding a float32 log density would be felt beside the other errors.
_MAX_ROUNDING = 1e-3


class Batched:
    """A JAX `function` of one draw as a function of many, which are NumPy's unless traced.

    `example` holds draws of the right shapes and types along its first axis.
    """

    def __init__(self, function: Callable[[Any], Any], example: Any, label: str) -> None:
        self.function, self.label = function, label
        self.first = jax.eval_shape(lambda draws: jax.tree.map(lambda a: a[0], draws), example)
        # Later calls keep the precision of the first, and so its compilation.
        self.double = jax.dtypes.canonicalize_dtype(float) == np.float64
        with careful_arithmetic():
            equations = self._one.trace(self.first).jaxpr.eqns
        numbers = sum(out.aval.size for equation in equations for out in equation.outvars)
        self.size = int(np.clip(_NUMBERS_PER_BATCH // max(numbers, 1), 1, _MAX_BATCH))

    @functools.cached_property
    def _one(self) -> Any:
        return jax.jit(self.function)

    @functools.cached_property
    def _many(self) -> Any:
        def many(draws: Any) -> Any:
            try:
                return jax.vmap(self._one)(draws)
            except NotImplementedError:
                # A callback to other code may have no rule for batches.
                return jax.lax.map(self._one, draws)

        return jax.jit(many)

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __call__(self, draws: Any) -> Any:
        with jax.enable_x64(self.double), careful_arithmetic():
            draws = jax.tree.map(lambda a, b: a.astype(b.dtype), of_one_kind(draws), self.first)
            if namespace(draws) is not np:
                return jax.lax.map(self._one, draws, batch_size=self.size)
            n, results = len(jax.tree.leaves(draws)[0]), []
            for start in progress(range(0, n, self.size), self.label):
                rows = np.minimum(np.arange(start, start + self.size), n - 1)
                results.append(of_one_kind(self._many(jax.tree.map(lambda a, r=rows: a[r], draws))))
            return jax.tree.map(lambda *parts: namespace(parts).concatenate(parts)[:n], *results)


def differentiated(
    log_density: Callable, points: Numbers, differentiate: bool = True
) -> tuple[Callable, Numbers, Numbers | None]:
    """A function from points ``(m, d)`` to log densities and any scores; and those at `points`."""

    def evaluated(points: Numbers) -> tuple[Callable, Numbers, Numbers | None]:
        density = _with_scores(log_density, points) if differentiate else None
        density = density or Batched(lambda x: (log_density(x), None), points, "log density")
        values, scores = density(points)
        return density, values, scores

    found = in_enough_precision(evaluated, points)
    values = found[1]
    if (
        not is_traced(values)
        and np.finfo(values.dtype).eps * np.median(abs(values)) > _MAX_ROUNDING
    ):
        # A function may not run in float64. Its rounding is in the error bar either way.
        with contextlib.suppress(TypeError, ValueError), jax.enable_x64(True):
            return evaluated(points.astype(float))
    return found


def _with_scores(log_density: Callable, points: Numbers) -> Batched | None:
    """A while loop has derivatives in forward mode only, and a callback has none."""
    forward = jax.jacfwd(log_density)
    for both in (jax.value_and_grad(log_density), lambda x: (log_density(x), forward(x))):
        with contextlib.suppress(ValueError, NotImplementedError):
            return Batched(both, points, "log density")
    return None
