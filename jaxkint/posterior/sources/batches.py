"""Evaluate a model over many draws: in bounded memory, at full precision, and compiled once."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.integrand import precision_for
from jaxkint.loops import careful_arithmetic, of_one_kind, progress
from jaxkint.numerics import Numbers, is_traced, namespace

# The intermediate values of one batch hold about this many numbers.
_NUMBERS_PER_BATCH = 1 << 24
_MAX_BATCH = 1024
# From here on, rounding a float32 log density would be felt beside the other errors.
_MAX_ROUNDING = 1e-3


def batched(function: Callable[[Any], Any], example: Any, label: str) -> Callable[[Any], Any]:
    """Turn a JAX `function` of one draw into a function of many, NumPy's unless they are traced.

    `example` holds draws of the right shapes and types along its first axis.
    """
    one = jax.jit(function)
    first = jax.eval_shape(lambda draws: jax.tree.map(lambda a: a[0], draws), example)
    with careful_arithmetic():
        equations = one.trace(first).jaxpr.eqns
    numbers = sum(out.aval.size for equation in equations for out in equation.outvars)
    size = int(np.clip(_NUMBERS_PER_BATCH // max(numbers, 1), 1, _MAX_BATCH))
    many, double = jax.jit(jax.vmap(one)), jax.dtypes.canonicalize_dtype(float) == np.float64

    # Later calls keep the precision of the first, and so its compilation.
    @jax.enable_x64(double)
    @careful_arithmetic()
    def run(draws: Any) -> Any:
        draws = jax.tree.map(lambda a, like: a.astype(like.dtype), of_one_kind(draws), first)
        if namespace(draws) is not np:
            return jax.lax.map(one, draws, batch_size=size)
        n, results = len(jax.tree.leaves(draws)[0]), []
        for start in progress(range(0, n, size), label):
            rows = np.minimum(np.arange(start, start + size), n - 1)
            results.append(of_one_kind(many(jax.tree.map(lambda a, r=rows: a[r], draws))))
        return jax.tree.map(lambda *parts: namespace(parts).concatenate(parts)[:n], *results)

    return run


def differentiated(log_density: Callable, points: Numbers) -> tuple[Callable, Numbers, Numbers]:
    """A function from points ``(m, d)`` to log densities and scores; and those at `points`."""

    def evaluated(points: Numbers) -> tuple[Callable, Numbers, Numbers]:
        try:
            density = batched(jax.value_and_grad(log_density), points, "log density")
        except ValueError as error:
            # A while loop can be differentiated in forward mode only.
            if "Reverse-mode differentiation" not in str(error):
                raise
            forward = jax.jacfwd(log_density)
            density = batched(lambda x: (log_density(x), forward(x)), points, "log density")
        values, scores = density(points)
        return density, values, scores

    with precision_for(points):
        found = evaluated(points)
    values = found[1]
    if (
        not is_traced(values)
        and np.finfo(values.dtype).eps * np.median(abs(values)) > _MAX_ROUNDING
    ):
        # A function may not run in float64. Its rounding is in the error bar either way.
        with contextlib.suppress(TypeError, ValueError), jax.enable_x64(True):
            return evaluated(points.astype(float))
    return found
