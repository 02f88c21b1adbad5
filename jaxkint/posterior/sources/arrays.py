"""Plain draws with a log density, from blackjax, emcee or any other sampler."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxkint.inputs.numbers import is_table
from jaxkint.inputs.options import inside_bounds, read_bounds
from jaxkint.inputs.rank import is_flat
from jaxkint.inputs.sample import Form, Sample, read_sample, read_tree
from jaxkint.numerics import Numbers, is_traced, namespace
from jaxkint.posterior.sources.draws import (
    Draws,
    Run,
    Source,
    read_log_weights,
    require_finite_density,
    require_size,
)
from jaxkint.posterior.sources.functions import evaluate_density, evaluate_scores, value_if_accepted
from jaxkint.posterior.sources.labelled import is_labelled, read_labelled
from jaxkint.posterior.sources.readings import (
    BY_CHAIN,
    BY_STEP,
    Reading,
    find_reading,
    table_chains,
)
from jaxkint.posterior.sources.support import Support
from jaxkint.results.status import Flag, Status, flag_if

# The check for collinear columns costs n d², and needs several rows for each column.
_MAX_RANK_DIMENSION = 256
# What Stan and PyMC call the density of their unconstrained draws.
_SAMPLERS_NAMES = ("lp__", "lp", "logp")
_NOT_THE_DRAWS_DENSITY = (
    "The stored values are named {name!r}, so they are the density of the sampler's unconstrained "
    "draws, and may lack its constants. For PyMC, call jk.from_pymc(idata, model). For Stan, write "
    "the model with `target +=` and pass the unconstrained draws, with these values as a bare "
    "array."
)


def read_arrays(
    draws: Any, log_density: Any, *, scores: Any, log_weights: Any, axes: Any, bounds: Any
) -> Draws:
    """Draws in any layout. The density and the scores are functions of one draw, or values."""
    rows, run, merge = _read_rows(draws, axes, log_density)
    sample = _as_sample(rows, "draws")
    points, form = sample.points, sample.form
    require_size(*points.shape)
    support = Support(*read_bounds(bounds, form))
    code = _check_points(sample, support)
    own = run.log_weights
    own = own if log_weights is None else _numbers(merge(log_weights, "log_weights"), "log_weights")
    run = dataclasses.replace(run, log_weights=read_log_weights(own, len(points)))

    density, gradients, name = None, None, getattr(log_density, "name", None)
    if callable(log_density):
        density, values, gradients = evaluate_density(log_density, form, points, scores is None)
    else:
        values = _numbers(merge(log_density, "log_density"), "log_density")
    scored = None if gradients is None else density
    if callable(scores):
        gradient, gradients = evaluate_scores(scores, form, points)
        scored = density and (lambda new: (density(new)[0], gradient(new)))
    elif scores is not None:
        gradients = _stored_scores(merge(scores, "scores"), form, len(points))
    require_finite_density(values, run.log_weights)
    automatic = scores is None and gradients is not None and not is_traced(gradients)
    if automatic and not np.isfinite(np.asarray(gradients)).all():
        gradients = scored = None
    finite = namespace(values).isfinite(values)
    finite = finite if run.log_weights is None else finite | (run.log_weights == -np.inf)
    code = code | flag_if(~finite.all(), Flag.NOT_FINITE)

    def restore(rows: Numbers) -> Any:
        return form.restore(rows.astype(points.dtype, copy=False))

    source = Source(density, float(np.finfo(values.dtype).eps), form.table_labels)
    found = Draws(restore(points), points, values, gradients, restore, source, Status(code), run)
    found = dataclasses.replace(found, scored=scored)
    if density is None and name in _SAMPLERS_NAMES:
        found = _from_a_sampler(found, name)
    elif density is None and gradients is None and not is_traced((points, values)):
        found = dataclasses.replace(found, jacobians=support.usual_jacobians(form, points))
    found = found if bounds is None else _unbounded(found, support, form)
    if scores is not None:
        _require_uphill(found.points, found.scores, run.log_weights)
    return found


def _read_rows(draws: Any, axes: Any, log_density: Any) -> tuple[Any, Run, Callable]:
    """The draws with one row each, their run, and what gives other data the same rows."""
    if is_labelled(draws):
        rows, run, of_labelled = read_labelled(draws)
        reading = Reading(BY_CHAIN, run.chains)

        def merge(data: Any, what: str) -> Any:
            return of_labelled(data, what) if is_labelled(data) else reading.merge(data, what)

        return rows, run, merge
    if is_table(draws):
        draws, lengths = table_chains(draws)
        return draws, Run(lengths), Reading(BY_CHAIN, lengths).merge
    reading = find_reading(draws, axes, log_density, partial(value_if_accepted, log_density))
    run = Run(reading.chains, by_step=reading.axes == BY_STEP)
    return reading.merge(draws, "draws"), run, reading.merge


def _as_sample(rows: Any, what: str) -> Sample:
    return read_sample(rows, what) if is_table(rows) else read_tree(rows, what)


def _numbers(rows: Any, what: str) -> Numbers:
    """One number a draw."""
    leaves = [np.asarray(rows, float)] if is_table(rows) else jax.tree.leaves(rows)
    if len(leaves) != 1 or leaves[0].size != len(leaves[0]):
        shapes = [leaf.shape for leaf in leaves]
        raise ValueError(f"{what} must hold one number a draw; got shapes {shapes}.")
    return leaves[0].ravel()


def _check_points(sample: Sample, support: Support) -> Numbers:
    """Refuse known points that are flat or out of bounds, and flag traced ones."""
    points, (n, d) = sample.points, sample.points.shape
    code = flag_if(~namespace(points).isfinite(points).all(), Flag.NOT_FINITE)
    if 2 * d < n and d <= _MAX_RANK_DIMENSION:
        code = code | flag_if(is_flat(sample, sample.frame(), "draws"), Flag.DEGENERATE)
    inside = inside_bounds(points, *support)
    if not is_traced(inside) and not inside.all():
        raise ValueError(
            f"{np.sum(~inside)} draws lie outside the bounds, first at index {np.argmin(inside)}. "
            f"They were read as lower {support.lower} and upper {support.upper}."
        )
    return code | flag_if(~inside.all(), Flag.BAD_BOUNDS)


def _stored_scores(rows: Any, form: Form, n: int) -> Numbers:
    """Matched by name where they share the draws' names, and otherwise by position."""
    if form.is_table and is_table(rows) and set(form.labels) <= set(rows.columns):
        rows = rows[list(form.labels)]
    found = _as_sample(rows, "scores")
    if form.labels and not form.is_table and found.form.groups != form.groups:
        raise ValueError(
            f"scores must have the draws' parts, {form.groups}; got {found.form.groups or 'one'}."
        )
    (count, columns), d = found.points.shape, len(form.columns)
    if (count, columns) != (n, d):
        raise ValueError(f"scores has {count} rows of {columns} columns, for {n} draws of {d}.")
    return found.points


def _require_uphill(points: Numbers, scores: Numbers, log_weights: Any) -> None:
    """By Stein's identity, a coordinate and its score have the covariance -1."""
    if is_traced((points, scores, log_weights)):
        return
    if not np.isfinite(scores).all():
        row = np.argmin(np.isfinite(scores).all(1))
        raise ValueError(f"The scores are not finite at the draw with index {row}.")
    weights = None if log_weights is None else np.exp(log_weights)
    mean = partial(np.average, axis=0, weights=weights)
    if np.median(mean((points - mean(points)) * scores)) > 0.5:
        raise ValueError(
            "The scores point away from the draws. If they are gradients of a potential energy, as "
            "Stan's are, pass their negatives."
        )


def _from_a_sampler(draws: Draws, name: str) -> Draws:
    """With scores the draws can be tested against the values. Without, nothing rests on those."""
    refusal = _NOT_THE_DRAWS_DENSITY.format(name=name)
    source = dataclasses.replace(draws.source, no_evidence=refusal)
    if draws.scores is not None:
        return dataclasses.replace(draws, source=source)
    note = Flag(0), f"{name!r} is not the density of constrained draws, and was not used"
    status = Status(draws.status.code, (note,))
    return dataclasses.replace(draws, source=source, status=status, can_reweight=False)


def _unbounded(draws: Draws, support: Support, form: Form) -> Draws:
    """The same draws, in coordinates in which the support is the whole space."""

    def freed(density: Callable | None) -> Callable | None:
        return density and (
            lambda new: support.with_jacobian(new, *density(support.constrain(new)))
        )

    (free, on_bound), constrain = support.unconstrain(draws.points), draws.constrain
    values, scores = support.with_jacobian(free, draws.log_density, draws.scores)
    counts = [] if is_traced(on_bound) else zip(form.columns, on_bound, strict=True)
    named = ", ".join(f"{count} of {name}" for name, count in counts if count)
    details = ((Flag.ON_BOUND, f"draws in columns: {named}"),) if named else ()
    code = draws.status.code | flag_if(on_bound.any(), Flag.ON_BOUND)
    return dataclasses.replace(
        draws,
        points=free,
        log_density=values,
        scores=scores,
        scored=freed(draws.scored),
        constrain=lambda new: constrain(support.constrain(new)),
        source=dataclasses.replace(draws.source, density=freed(draws.source.density)),
        status=Status(code, draws.status.details + details),
    )
