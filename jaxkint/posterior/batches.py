"""Evaluate a model over many draws, in bounded memory and with one compilation."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

# The intermediate values of one batch hold about this many numbers.
_NUMBERS_PER_BATCH = 1 << 24
_MAX_BATCH = 1024
_SECONDS_BEFORE_BAR = 2.0


def batched(function: Callable[[Any], Any], example: Any, label: str) -> Callable[[Any], Any]:
    """Turn a JAX `function` of one draw into a function of many, which returns NumPy arrays.

    `example` holds draws of the right shapes and types along its first axis.
    """
    one = jax.jit(function)
    first = jax.tree.map(lambda a: a[0], example)
    equations = one.trace(first).jaxpr.eqns
    numbers = sum(out.aval.size for equation in equations for out in equation.outvars)
    size = int(np.clip(_NUMBERS_PER_BATCH // max(numbers, 1), 1, _MAX_BATCH))
    many, double = jax.jit(jax.vmap(one)), jax.dtypes.canonicalize_dtype(float) == np.float64

    def run(draws: Any) -> Any:
        draws = jax.tree.map(lambda a, like: np.asarray(a, like.dtype), draws, first)
        n, results = len(jax.tree.leaves(draws)[0]), []
        # Later calls keep the precision of the first, and so its compilation.
        with jax.enable_x64(double):
            for start in progress(range(0, n, size), label):
                rows = np.minimum(np.arange(start, start + size), n - 1)
                results.append(jax.device_get(many(jax.tree.map(lambda a, r=rows: a[r], draws))))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:n], *results)

    return run


def progress(items: Any, label: str) -> Any:
    """Iterate, with a progress bar once it has taken a while."""
    return tqdm(items, desc=label, delay=_SECONDS_BEFORE_BAR, leave=False)
