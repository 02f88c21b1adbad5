"""Long exact sums show their progress, and hopeless ones are refused."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from tqdm import tqdm

from jaxkint.loops import progress
from jaxkint.numerics import pad_rows, padded_size
from jaxkint.sums.exact import Rows

# About what two cores do, and one recent GPU.
PAIRS_PER_SECOND = {"cpu": 2e9, "accelerator": 8e11}
# A call may take this long, and shows a bar from this long on. The bar moves once a second.
MAX_SECONDS, MIN_SECONDS_FOR_BAR = 2500, 10
_MIN_ROWS_PER_STEP = 16384

_open_bars: list[tqdm] = []


def pairs_per_second() -> float:
    """Kernel evaluations on the default device."""
    return PAIRS_PER_SECOND["cpu" if jax.default_backend() == "cpu" else "accelerator"]


def require_feasible(pairs: float, remedy: str, mesh: Mesh | None) -> None:
    """Refuse a call of more kernel evaluations than the limit."""
    limit = MAX_SECONDS * pairs_per_second() * (1 if mesh is None else mesh.size)
    if pairs > limit:
        raise ValueError(
            f"This call needs {pairs:.1e} kernel evaluations and the limit on this device is "
            f"{limit:.0e}. {remedy}"
        )


def pair_bar(label: str, pairs: float, **options: float) -> tqdm:
    """A progress bar that counts kernel evaluations."""
    return progress(None, label, pairs, unit="pair", unit_scale=True, mininterval=1, **options)


@contextlib.contextmanager
def budgeted(
    pairs: float, remedy: str, *, traced: bool, mesh: Mesh | None = None
) -> Iterator[None]:
    """Refuse a call of too many `pairs`, or show one bar for all the sums made inside."""
    require_feasible(pairs, remedy, mesh)
    if traced or mesh is not None or pairs < MIN_SECONDS_FOR_BAR * pairs_per_second():
        yield
        return
    with pair_bar("kernel sums", pairs, delay=0) as bar:
        _open_bars.append(bar)
        try:
            yield
            jax.effects_barrier()
        finally:
            _open_bars.pop()


def in_steps(total: Callable[[Rows], Array], rows: Rows, sources: int) -> Array:
    """``total(rows)``, in steps that each advance the open bar."""
    m = len(rows.points)
    if m * sources < pairs_per_second() / 4 or not _open_bars:
        return total(rows)
    steps = -(-m // max(int(pairs_per_second() / sources), _MIN_ROWS_PER_STEP))
    height = padded_size(-(-m // steps))

    def step(block: Rows) -> Array:
        sums = total(block)
        jax.debug.callback(functools.partial(_advance, m * sources / steps), jnp.ravel(sums)[0])
        return sums

    blocks = jax.tree.map(
        lambda a: pad_rows(a, steps * height).reshape(steps, height, *a.shape[1:]), rows
    )
    return lax.map(step, blocks).reshape(steps * height, -1)[:m]


def report_steps(
    step: Callable[[Array, Array], Array], state: Array, entries: Array, pairs: float
) -> Array:
    """``state = step(state, entry)`` for each entry, while the open bar advances by `pairs`."""
    every = math.ceil(len(entries) * pairs_per_second() / pairs)

    def advance(finished: Array) -> None:
        jax.debug.callback(functools.partial(_advance, pairs_per_second()), finished)

    def reported(k: Array, state: Array) -> Array:
        if _open_bars and every < len(entries):
            lax.cond(k % every == every - 1, advance, lambda _: None, k)
        return step(state, entries[k])

    return lax.fori_loop(0, len(entries), reported, state)


def _advance(pairs: float, _finished: Array) -> None:
    for bar in _open_bars[-1:]:
        bar.update(min(pairs, bar.total - bar.n))
