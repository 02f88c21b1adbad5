"""Control flow for code that takes either kind of array: Python's for NumPy, and ``lax`` for JAX.

XLA needs some 25 ms to compile each fused operation, and a posterior has thousands that run once.
So known values stay in NumPy, and the very same code is traced under ``jit`` and ``vmap``.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from jaxkint.numerics import Numbers, is_traced, namespace

_SECONDS_BEFORE_BAR = 2.0
# NumPy holds Python's lock between operations, so more threads would only wait for it.
_MAX_THREADS = 4
# A megabyte or two.
_ENTRIES_IN_CACHE = 1 << 18


def iterate(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    """``state = step(k, state)`` for k from 0 to `count` - 1."""
    if count and namespace(state) is jnp:
        return lax.fori_loop(0, count, step, state)
    for k in range(count):
        state = step(k, state)
    return state


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, stacked: Numbers) -> Numbers:
    """The stacked outputs of ``state, output = step(state, entry)``, for each entry in turn."""
    if namespace(state, stacked) is jnp:
        return lax.scan(step, state, stacked)[1]
    outputs = []
    for entry in stacked:
        state, output = step(state, entry)
        outputs.append(output)
    return np.array(outputs)


def when(condition: Numbers, step: Callable[[Any], Any], state: Any) -> Any:
    """``step(state)`` if `condition` holds, and otherwise `state`."""
    if namespace(condition) is jnp:
        return lax.cond(condition, step, lambda same: same, state)
    return step(state) if condition else state


def switch(index: Numbers, branches: Sequence[Callable[[], Any]]) -> Any:
    """The result of one branch. An index past the end means the last."""
    if namespace(index) is jnp:
        return lax.switch(index, branches)
    return branches[min(index, len(branches) - 1)]()


def each(function: Callable[..., Any], *stacked: Any, label: str = "", threads: bool = True) -> Any:
    """`function` of each entry along the first axis of the pytrees, with its results stacked.

    A `label` marks a long loop. On NumPy arrays it then shows its progress and, with
    `threads`, uses every core.
    """
    if namespace(stacked) is jnp:
        return lax.map(lambda args: function(*args), stacked)
    entries = range(len(jax.tree.leaves(stacked)[0]))
    if len(entries) == 1:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], function(*take(stacked, 0)))
    if not (label and threads):
        return stack(
            [function(*take(stacked, k)) for k in (progress(entries, label) if label else entries)]
        )

    def one(k: int) -> Any:
        with careful_arithmetic():
            return function(*take(stacked, k))

    # The threads of BLAS would only fight with these.
    with one_blas_thread(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return stack(list(progress(pool.map(one, entries), label, len(entries))))


def one_blas_thread() -> contextlib.AbstractContextManager:
    """For small matrices, on which NumPy's and SciPy's threads only wait for each other."""
    return _blas()[0].limit(limits=1)


def every_blas_thread() -> contextlib.AbstractContextManager:
    """As many as before `one_blas_thread` was first used."""
    return _blas()[0].limit(limits=_blas()[1])


@functools.cache
def _blas() -> tuple[ThreadpoolController, int]:
    pools = ThreadpoolController().select(user_api="blas")
    return pools, min((pool["num_threads"] for pool in pools.info()), default=1)


def progress(items: Any, label: str, total: float | None = None, **options: Any) -> tqdm:
    """Iterate, with a progress bar once it has taken a while, in a terminal or a notebook."""
    hidden = False if "ipykernel" in sys.modules else None
    options = {"delay": _SECONDS_BEFORE_BAR, "leave": False, "disable": hidden} | options
    return tqdm(items, label, total, **options)


def stack(trees: Sequence[Any]) -> Any:
    """Pytrees of one structure as one, with a new first axis."""
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *trees)


def take(tree: Any, index: Any) -> Any:
    """Index every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put(tree: Any, index: Any, values: Any) -> Any:
    """Assign into every leaf. NumPy arrays are changed in place, so the caller must own them."""

    def assign(leaf: Numbers, value: Numbers) -> Numbers:
        if namespace(leaf, index, value) is not np:
            return jnp.asarray(leaf).at[index].set(value)
        leaf[index] = value
        return leaf

    return jax.tree.map(assign, tree, values)


def choose(condition: Numbers, chosen: Any, other: Any) -> Any:
    """``where``, over two pytrees."""
    return jax.tree.map(
        lambda a, b: namespace(condition, a, b).where(condition, a, b), chosen, other
    )


def in_chunks(
    function: Callable[..., Any], entries: int, *rows: Any, least: int = 1, label: str = ""
) -> Any:
    """`function` of some rows at a time, with its results joined.

    It holds so many `entries` for each row. A chunk fits in the cache, or has the `least` rows.
    """
    count, size = len(jax.tree.leaves(rows)[0]), max(_ENTRIES_IN_CACHE // entries, least)
    if count <= size:
        return function(*rows)
    index = namespace(rows).asarray(even_chunks(count, size))
    return joined_chunks(each(lambda some: function(*take(rows, some)), index, label=label), count)


def even_chunks(count: int, most: int) -> np.ndarray:
    """The rows of each chunk. The last repeats a row, so that one compilation serves all."""
    chunks = -(-count // most)
    return np.minimum(np.arange(chunks * -(-count // chunks)), count - 1).reshape(chunks, -1)


def joined_chunks(parts: Any, count: int) -> Any:
    """The `count` rows of results that are stacked as `even_chunks` are."""
    # Not -1, which an empty part cannot resolve.
    return jax.tree.map(lambda a: a.reshape(len(a) * a.shape[1], *a.shape[2:])[:count], parts)


def is_staged(tree: Any) -> bool:
    """Whether JAX code on `tree` gives tracers. Under ``jit``, it does even for known values."""
    return is_traced((tree, jax.device_put(0)))


def of_one_kind(tree: Any) -> Any:
    """Every leaf as a JAX array if anything is being traced, and otherwise as a NumPy array."""
    return jax.tree.map(jnp.asarray if is_staged(tree) else np.asarray, tree)


def vectorised_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """``eqx.filter_jit``, with a CPU's widest vectors unless it is part of a caller's program.

    By default XLA uses half of each AVX-512 register, and only an outermost call may say otherwise.
    """
    options: dict[str, Any] = {"compiler_options": {"xla_cpu_prefer_vector_width": 512}}
    nested, outermost = eqx.filter_jit(function), eqx.filter_jit(function, **options)
    return lambda *args: (nested if is_staged(args) else outermost)(*args)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under ``jit``, giving NumPy arrays back for NumPy arrays."""
    jitted = jax.jit(function)
    return lambda *args: jitted(*args) if namespace(args) is jnp else jax.device_get(jitted(*args))


@contextlib.contextmanager
def careful_arithmetic() -> Iterator[None]:
    """Matrix products at full precision on any device, and NumPy as silent on overflow as JAX."""
    with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        yield
