"""A user's function of one draw, or its values, at the draws and at the proposals."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.integrand import map_over_rows
from jaxkint.inputs.numbers import as_numbers
from jaxkint.posterior.sources.draws import Run, Source
from jaxkint.posterior.sources.labelled import is_labelled, read_labelled
from jaxkint.posterior.sources.readings import BY_CHAIN, BY_STEP, Reading


def at_draws(fn: Any, draws: Any, source: Source, run: Run, what: str) -> Any:
    """With one row a draw, if the values were laid out in chains."""
    if not callable(fn):
        return _as_rows(fn, run, what)
    try:
        return map_over_rows(fn, draws, source.labels, what)
    except KeyError as error:
        name = error.args[0]
        if name in source.summed_out:
            raise ValueError(
                f"The site {name!r} was summed out, so the draws do not hold it. Ask for its "
                "conditional mean or probability, given the other sites."
            ) from error
        if source.labels or isinstance(draws, dict):
            error.add_note(f"The draws have {list(source.labels or draws)}.")
        raise


def at_proposals(fn: Any, proposals: Any, source: Source, like: Any) -> Any:
    """``None`` for values, and for a function that needs a site that only the draws have."""
    if not callable(fn) or proposals is None:
        return None
    try:
        found = map_over_rows(fn, proposals, source.labels, "fn")
    except KeyError:
        return None
    if len(jax.tree.leaves(found)) != len(jax.tree.leaves(like)):
        return None
    return jax.tree.map(lambda a: as_numbers(a, "fn", allow_complex=True), found)


def _as_rows(values: Any, run: Run, what: str) -> Any:
    if is_labelled(values):
        return read_labelled(values)[0]
    if isinstance(values, Mapping):
        return {name: _as_rows(part, run, what) for name, part in values.items()}
    listed = isinstance(values, list) and len(values) == len(run.chains)
    if listed and [np.shape(chain)[:1] for chain in values] == [(n,) for n in run.chains]:
        return Reading(BY_CHAIN, run.chains, listed=True).merge(values, what)
    if not hasattr(values, "shape") or len(set(run.chains)) != 1:
        return values
    shape = len(run.chains), run.chains[0]
    fits = [
        axes for axes, s in ((BY_CHAIN, shape), (BY_STEP, shape[::-1])) if values.shape[:2] == s
    ]
    if not fits or len(values) == sum(run.chains):
        return values
    # Where both fit, the values are laid out as the draws were.
    return Reading(fits[-1] if run.by_step else fits[0], run.chains).merged(values, what)
