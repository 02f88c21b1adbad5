"""Which leading axes of some draws count the draws, and which the chains."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkint.inputs.numbers import as_numbers, is_table
from jaxkint.numerics import Numbers, is_traced, namespace
from jaxkint.posterior.sources.draws import MIN_DRAWS

DRAW, BY_CHAIN, BY_STEP = ("draw",), ("chain", "draw"), ("draw", "chain")
# The longer of two axes counts the draws, if the other is too short to or this much shorter.
_LONGER = 4
# Chains are independent, so their neighbours' correlation stays below this.
_MAX_CORRELATION = 0.1
# A block of chains is also one draw of a matrix, if there are this many for each of its entries.
_DRAWS_PER_ENTRY = 2
# Well above float32's error in a sum.
_ROUNDING = 1e-4


class Reading(NamedTuple):
    """One way to read the draws."""

    axes: tuple[str, ...]
    #: The length of each chain.
    chains: tuple[int, ...]
    #: Whether the outermost list holds the chains, or single draws, and not the parts of a draw.
    listed: bool = False

    def merge(self, data: Any, what: str) -> Any:
        """`data`, which is laid out as the draws are, as a pytree with one row a draw."""
        if self.listed and isinstance(data, list | tuple):
            if is_table(data[0]):
                import pandas as pd

                return pd.concat(data)
            join = namespace(data).stack if self.axes == DRAW else namespace(data).concatenate
            entries = [as_tree(entry, what) for entry in data]
            return _like(entries[0], jax.tree.map(lambda *parts: join(parts), *entries))
        if is_table(data):
            return data
        return _map_in_order(lambda leaf: self.merged(leaf, what), as_tree(data, what))

    def merged(self, array: Numbers, what: str) -> Numbers:
        """The same for one array, which may also be flat in the order of its own axes."""
        shape, n = (len(self.chains), self.chains[0]), sum(self.chains)
        shape = shape[::-1] if self.axes == BY_STEP else shape
        if self.axes != DRAW and array.shape[:2] == shape:
            array = array.swapaxes(0, 1) if self.axes == BY_STEP else array
            return array.reshape(n, *array.shape[2:])
        if self.axes == BY_STEP and array.shape[:1] == (n,):
            return self.merged(array.reshape(*shape, *array.shape[1:]), what)
        if array.shape[:1] != (n,):
            raise ValueError(
                f"{what} has {math.prod(array.shape[: len(self.axes)])} values, in shape "
                f"{array.shape}, but there are {n} draws"
                + (f", laid out as {shape}." if self.axes != DRAW else ".")
            )
        return array

    def __str__(self) -> str:
        count = f"{len(self.chains)} chains" if self.axes != DRAW else f"{self.chains[0]} draws"
        return f"as {count} (axes={self.axes})"


def as_tree(data: Any, what: str) -> Any:
    """A pytree of float arrays. A list of numbers, or of as many entries as draws, is one array."""

    def is_array(node: Any) -> bool:
        if not isinstance(node, list | tuple) or hasattr(node, "_fields") or not node:
            return False
        return (
            len(node) >= MIN_DRAWS or np.isscalar(node[0]) or node[0] is None or is_array(node[0])
        )

    def read(path: Any, leaf: Any) -> Numbers:
        return as_numbers(leaf, what + jax.tree_util.keystr(path))

    data = dict(data) if isinstance(data, Mapping) else data
    return _like(data, jax.tree.map_with_path(read, data, is_leaf=is_array))


def _map_in_order(function: Callable, tree: Any) -> Any:
    return _like(tree, jax.tree.map(function, tree))


def _like(tree: Any, mapped: Any) -> Any:
    """JAX sorts a dict's keys, and users expect their own order."""
    return {key: mapped[key] for key in tree} if isinstance(tree, dict) else mapped


def table_chains(table: Any) -> tuple[Any, tuple[int, ...]]:
    """A DataFrame without the columns that count its rows, and the lengths of its chains."""
    names = [name for name in ("chain", "chain__") if name in [*table.index.names, *table.columns]]
    if not names:
        return table, (len(table),)
    name = names[0]
    chain = np.asarray(table[name] if name in table else table.index.get_level_values(name))
    ends = np.r_[0, np.flatnonzero(chain[1:] != chain[:-1]) + 1, len(chain)]
    # Rows that come step by step count as one chain.
    lengths = np.diff(ends).tolist() if len(ends) - 1 == len(set(chain)) else [len(chain)]
    counters = [name, "draw", "draw__", "iter__"]
    return table.drop(columns=counters, errors="ignore"), tuple(lengths)


def find_reading(draws: Any, axes: Any, log_density: Any, accepts: Callable) -> Reading:
    """The one reading that fits `axes` and the density, which is a function or stored values.

    `accepts` gives the function's value at one draw, or ``None`` if it does not take that draw.
    """
    if hasattr(draws, "position") and hasattr(draws, "_fields") and len(draws._fields) > 1:
        raise TypeError("draws holds a sampler's whole state. Pass its positions: draws.position.")
    axes = axes if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
    if axes not in (None, DRAW, BY_CHAIN, BY_STEP):
        raise ValueError(f"axes must be {DRAW}, {BY_CHAIN} or {BY_STEP}; got {axes!r}.")
    readings = [r for r in _readings(draws, axes, log_density) if axes in (None, r.axes)]
    if not readings:
        shapes = jax.tree.map(np.shape, draws[:2] if isinstance(draws, list | tuple) else draws)
        wanted = f"the leading axes {axes}" if axes else "their first axis"
        raise ValueError(f"The arrays in draws must share {wanted}; got shapes {shapes}.")
    # Where nothing fits, the first reading goes on to the error that names the cause.
    readings = [r for r in readings if sum(r.chains) >= MIN_DRAWS] or readings[:1]
    if len(readings) > 1:
        if callable(log_density):
            readings = _that_suit(readings, draws, accepts)
        else:
            count = _count(log_density)
            readings = [r for r in readings if sum(r.chains) == count] or readings[:1]
    if axes is None and len(readings) == 1 and _may_be_transposed(readings[0], draws):
        chains = readings[0].chains
        other = BY_STEP if readings[0].axes == BY_CHAIN else BY_CHAIN
        readings.append(Reading(other, (len(chains),) * chains[0]))
    if axes is None and len(readings) > 1:
        raise ValueError(
            f"The draws can be read {', or '.join(map(str, readings))}, and the log density suits "
            "each. Say which with axes."
        )
    return readings[0]


def _readings(draws: Any, axes: tuple | None, log_density: Any) -> Iterator[Reading]:
    """Those that the shapes allow, the most usual first."""
    as_chains = False
    if _is_list_of_parts(draws):
        lengths = [_length(entry) for entry in draws]
        many, uneven = len(draws) >= MIN_DRAWS, is_table(draws[0]) or len(set(lengths)) > 1
        # A long list of equal arrays is one array.
        stacked = many and not uneven and (hasattr(draws[0], "shape") or type(draws[0]) is list)
        as_chains = all(lengths) and not stacked and (axes == BY_CHAIN or max(lengths) >= MIN_DRAWS)
        if as_chains:
            yield Reading(BY_CHAIN, tuple(lengths), listed=True)
        if many and not (stacked or uneven):
            yield Reading(DRAW, (len(draws),), listed=True)
        if uneven or (many and not stacked):
            return
    tree = as_tree(draws, "draws")
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        return
    if len({shape[:2] for shape in shapes}) == 1 and len(shapes[0]) > 1:
        first, second = shapes[0][:2]
        # A bare matrix is n draws of d numbers, unless something else says that it holds chains.
        matrix = isinstance(tree, np.ndarray | jax.Array) and tree.ndim == 2
        stored = not callable(log_density) and _count(log_density) == first * second > first
        if axes or not as_chains and (stored or not matrix):
            if axes == BY_CHAIN or (not axes and first <= second):
                yield Reading(BY_CHAIN, (second,) * first)
            else:
                yield Reading(BY_STEP, (first,) * second)
    yield Reading(DRAW, shapes[0][:1])


def _is_list_of_parts(draws: Any) -> bool:
    """Whether it lists arrays or pytrees, and not just the numbers of one array."""
    if not isinstance(draws, list | tuple) or hasattr(draws, "_fields") or not draws:
        return False
    return len(draws[0]) >= MIN_DRAWS if isinstance(draws[0], list) else not np.isscalar(draws[0])


def _length(entry: Any) -> int:
    """The length of the first axis that an entry's arrays share, or 0."""
    if is_table(entry):
        return len(entry)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(as_tree(entry, "draws"))}
    return sum(lengths.pop()) if len(lengths) == 1 else 0


def _count(values: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(as_tree(values, "log_density")))


def _that_suit(readings: list[Reading], draws: Any, accepts: Callable) -> list[Reading]:
    """Those under which the function takes a draw, less any that the draws themselves rule out."""
    rows = {reading: reading.merge(draws, "draws") for reading in readings}

    def at(reading: Reading, row: int) -> Any:
        return accepts(jax.tree.map(lambda leaf: leaf[row], rows[reading]))

    suited = [reading for reading in readings if at(reading, 0) is not None] or readings[:1]
    if len(suited) != 2 or suited[0].listed or suited[1].axes != DRAW:
        return suited
    (chains, whole), leaves = suited, jax.tree.leaves(rows[suited[1]])
    count, steps = len(chains.chains), chains.chains[0]
    if is_traced((leaves, at(whole, 0))):
        return suited
    if isinstance(rows[whole], np.ndarray):
        too_few = len(leaves[0]) < _DRAWS_PER_ENTRY * leaves[0][0].size
        return [chains] if too_few or _rows_move_alone(leaves[0]) else suited
    if chains.axes == BY_STEP:
        # Unless the function is a sum over the second axis, it was written for whole rows.
        totals = np.array([at(whole, k) for k in (0, steps - 1)], float)
        sums = [sum(at(chains, c * steps + k) for c in range(count)) for k in (0, steps - 1)]
        if np.ptp(totals - sums) > _ROUNDING * (1 + abs(totals).max()):
            return [whole]
    return suited


def _rows_move_alone(array: np.ndarray) -> bool:
    """Whether at some step a row stands still while another moves, as only separate chains do."""
    moved = (np.diff(array, axis=0) != 0).reshape(len(array) - 1, array.shape[1], -1).any(2)
    return bool(moved.any(0).all() and (moved.any(1) & ~moved.all(1)).mean() > 0.01)


def _may_be_transposed(reading: Reading, draws: Any) -> bool:
    """Whether the shorter axis could be the one that counts the draws."""
    count, steps = len(reading.chains), reading.chains[0]
    if reading.listed or reading.axes == DRAW or count < MIN_DRAWS:
        return False
    if steps < _LONGER * count or is_traced(draws):
        return steps < _LONGER * count
    first = jax.tree.leaves(reading.merge(draws, "draws"))[0].reshape(count, steps, -1)[..., 0]
    along, across = (np.var(np.diff(first, axis=axis)) for axis in (1, 0))
    return bool(across < (1 - _MAX_CORRELATION) * min(along, 2 * first.var(1).mean()))
