"""Run the members of a batch side by side, as many as fit in a budget of memory."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkint.loops import even_chunks, joined_chunks

#: The numbers that the members of a batch may hold at once: 128 MB in float32. More was slower.
MAX_ENTRIES = 1 << 25


def in_batches(function: Callable[..., Any], entries: int, *stacked: Any) -> Any:
    """``vmap(function)(*stacked)``, in even steps, where each member holds so many `entries`."""
    count, size = len(jax.tree.leaves(stacked)[0]), members_at_once(entries)
    if count <= size:
        return jax.vmap(function)(*stacked)
    if size == 1:
        return lax.map(lambda member: function(*member), stacked)
    steps = jax.tree.map(lambda a: jnp.asarray(a)[even_chunks(count, size)], stacked)
    return joined_chunks(lax.map(lambda some: jax.vmap(function)(*some), steps), count)


def joined_members(count: int, arrays: tuple, is_batched: Sequence[Any]) -> tuple:
    """For a batching rule: `count` members, each with its own first axis, along one such axis."""

    def joined(array: Array, batched: bool) -> Array:
        whole = array if batched else jnp.broadcast_to(array, (count, *array.shape))
        return lax.collapse(whole, 0, 2)

    return jax.tree.map(joined, arrays, tuple(is_batched))


def members_at_once(entries: int) -> int:
    """How many fit, if each holds so many `entries`."""
    return max(MAX_ENTRIES // entries, 1)


def side_by_side(function: Callable[..., Any], entries: int) -> Callable[..., Any]:
    """`function`, which holds so many `entries`, within the budget under any nest of ``vmap``."""

    @eqx.filter_custom_jvp
    def bounded(*args: Any) -> Any:
        arrays, rest = eqx.partition(args, eqx.is_array)
        return _bounded(lambda given: function(*eqx.combine(given, rest)), entries)(arrays)

    # A batching rule has no transpose, so derivatives go through the function itself.
    @bounded.def_jvp
    def derivative(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        results, changes = eqx.filter_jvp(function, primals, tangents)
        return _batched_with(primals, results), changes

    return bounded


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``vmap`` loop over `function`, so that each member takes only its own branches."""
    return side_by_side(function, MAX_ENTRIES)


def _batched_with(arguments: Any, results: Any) -> Any:
    """The same `results`, all batched if any argument is, as the batching rule leaves them.

    JAX needs a function and its derivative rule to agree on that. XLA removes these selections.
    """
    leaves = [leaf for leaf in jax.tree.leaves(arguments) if eqx.is_array(leaf) and leaf.size]
    either = jnp.stack([jnp.ravel(leaf)[0] == 0 for leaf in leaves]).any()
    return jax.tree.map(lambda result: jnp.where(either, result, result), results)


def _bounded(function: Callable[[Any], Any], entries: int) -> Callable[[Any], Any]:
    batched = jax.custom_batching.custom_vmap(function)

    @batched.def_vmap
    def rule(count: int, is_batched: list, arrays: Any) -> tuple[Any, Any]:
        def members(arrays: Any) -> Any:
            varied, shared = eqx.partition(arrays, is_batched[0])
            return in_batches(lambda one: function(eqx.combine(one, shared)), entries, varied)

        results = _bounded(members, entries * min(count, members_at_once(entries)))(arrays)
        return results, jax.tree.map(lambda _: True, results)

    return batched
