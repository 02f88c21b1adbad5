"""Plain draws with a log density, from blackjax, emcee or any other sampler."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxkint.inputs.integrand import NOT_JAX, call_on_point, precision_for
from jaxkint.inputs.numbers import as_numbers, is_table
from jaxkint.inputs.options import inside_bounds, read_bounds
from jaxkint.inputs.rank import is_flat
from jaxkint.inputs.sample import Sample, read_sample
from jaxkint.posterior.batches import batched, progress
from jaxkint.posterior.posterior import Posterior, build_posterior
from jaxkint.posterior.target import MIN_DRAWS, Target, require_finite_density, require_size
from jaxkint.results.status import Flag

# The check for collinear columns costs n d², and needs several rows for each column.
_MAX_RANK_DIMENSION = 256


def from_draws(
    draws: Any, log_density: Any, *, bounds: Any = None, smooth: bool = True, calibrate: bool = True
) -> Posterior:
    """Weight draws from any sampler.

    Parameters
    ----------
    draws
        In the sampler's order: ``(n,)``, ``(n, d)``, a DataFrame or a dict of arrays. Several
        chains may be a list of these, or an array ``(chains, steps, d)`` or ``(steps, chains, d)``.
    log_density
        A function of one draw, or its stored values, shaped like the draws. It must be the
        density of the draws as given, Jacobian included. A JAX function is also differentiated,
        which gives most of the gain.
    bounds
        ``(lower, upper)``, as for `integrate`, if the density is confined to a box.
    smooth, calibrate
        False turns that stage off.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> posterior = jk.from_draws(x, lambda t: -t**2 / 2)
    >>> round(float(posterior.expect(lambda t: t**2).value), 4)
    1.0
    """
    stored = not callable(log_density)
    draws, values = _merge_chains(draws, log_density if stored else None)
    sample = read_sample(draws, "draws")
    points, form = sample.points.astype(float), sample.form
    n, d = points.shape
    require_size(n, d)
    if 2 * d < n and d <= _MAX_RANK_DIMENSION:
        is_flat(sample, sample.frame(), "draws")
    box = _Box(*(side.astype(float) for side in read_bounds(bounds, form)))
    inside = inside_bounds(sample.points, box.lower, box.upper)
    if not inside.all():
        raise ValueError(
            f"{np.sum(~inside)} draws lie outside the bounds, first at index {np.argmin(inside)}."
        )

    scores = None
    if values is None:
        call = _as_function(log_density, sample)
        values, scores = call(points)
    if values.size != n:
        raise ValueError(f"log_density has {values.size} values but there are {n} draws.")
    values, epsilon = values.ravel().astype(float), float(np.finfo(values.dtype).eps)
    require_finite_density(values)

    free, on_bound = box.unconstrain(points)
    _, log_jacobian, stretch, jacobian_scores = box.constrain(free)
    usable = scores is not None and np.isfinite(scores).all()

    def evaluate(new: np.ndarray) -> np.ndarray:
        bounded, log_jacobian, *_ = box.constrain(new)
        return call(bounded)[0] + log_jacobian

    counts = [
        f"{count} of {name}" for name, count in zip(form.columns, on_bound, strict=True) if count
    ]
    target = Target(
        form.restore(sample.points),
        free,
        values + log_jacobian,
        scores * stretch + jacobian_scores if usable else None,
        None if stored else evaluate,
        labels=form.table_labels,
        epsilon=epsilon,
        faults={Flag.ON_BOUND: "draws in columns: " + ", ".join(counts)} if counts else {},
    )
    return build_posterior(target, smooth=smooth, calibrate=calibrate)


def _merge_chains(draws: Any, values: Any) -> tuple[Any, np.ndarray | None]:
    """Put chains one after the other, in the draws and in their stored values alike."""
    if isinstance(draws, list | tuple) and _is_list_of_chains(draws):
        if isinstance(values, list | tuple):
            values = np.concatenate([np.ravel(chain) for chain in values])
        if is_table(draws[0]):
            import pandas as pd

            draws = pd.concat(draws)
        else:
            chains = [dict(c) if isinstance(c, Mapping) else as_numbers(c, "draws") for c in draws]
            # Many entries that are each too short for a chain are single draws.
            shapes = [np.shape(leaf)[:1] for leaf in jax.tree.leaves(chains[0])]
            single = len(chains) >= MIN_DRAWS and min(shapes) < (MIN_DRAWS,)
            join: Callable = np.stack if single and isinstance(chains[0], dict) else np.concatenate
            draws = jax.tree.map(lambda *parts: join(parts), *chains)
    if isinstance(draws, tuple) and hasattr(draws, "_asdict"):
        raise TypeError("draws is a named tuple. Pass its positions, or draws._asdict().")
    values = None if values is None else as_numbers(values, "log_density")
    if not isinstance(draws, Mapping) and not is_table(draws):
        draws = as_numbers(draws, "draws")
    leaves = jax.tree.leaves(draws) if isinstance(draws, dict | np.ndarray) else []
    grouped = isinstance(draws, np.ndarray) and draws.ndim == 3
    if isinstance(draws, dict) and len(leading := {np.shape(a)[:2] for a in leaves}) == 1:
        first_two = leading.pop()
        grouped = len(first_two) == 2 and first_two[0] < MIN_DRAWS <= first_two[1]
    if values is not None and values.ndim == 2 and values.shape[1] > 1:
        grouped = bool(leaves) and all(np.shape(leaf)[:2] == values.shape for leaf in leaves)
    if not grouped:
        return draws, values
    shape = np.shape(leaves[0])[:2]

    def merge(array: Any) -> np.ndarray:
        array = np.asarray(array)
        # There are fewer chains than steps, whichever axis the sampler put first.
        array = array.swapaxes(0, 1) if shape[0] > shape[1] else array
        return array.reshape(-1, *array.shape[2:])

    if values is not None and values.size == shape[0] * shape[1]:
        if values.ndim == 2 and values.shape != shape:
            raise ValueError(f"log_density has shape {values.shape} but the draws have {shape}.")
        values = merge(values.reshape(shape))
    return jax.tree.map(merge, draws), values


def _is_list_of_chains(draws: list | tuple) -> bool:
    """A list of points is long and each is short; a list of chains is the other way round."""
    if not draws or hasattr(draws, "_asdict"):
        return False
    first = draws[0]
    if isinstance(first, Mapping) or is_table(first):
        return True
    return np.ndim(first) == 2 or (np.ndim(first) == 1 and len(draws) < MIN_DRAWS <= len(first))


def _as_function(log_density: Callable, sample: Sample) -> Callable:
    """From points ``(m, d)`` to their log densities and, for a JAX function, their scores."""
    form = sample.form

    def at(point: Any) -> Any:
        value = call_on_point(log_density, form.restore(point), form.table_labels)
        if np.size(value) != 1:
            raise ValueError(
                f"log_density must return one number a draw; got shape {np.shape(value)}."
            )
        return value.reshape(()) if np.ndim(value) else value

    try:
        with precision_for(sample.points):
            return batched(
                jax.value_and_grad(at), sample.points.astype(sample.dtype), "log density"
            )
    except NOT_JAX:
        return lambda points: (
            np.array([at(p) for p in progress(points, "log density")], float),
            None,
        )


class _Box:
    """Each bounded coordinate as a log or a logit."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        self.lower, self.upper = lower, upper
        self.has_lower, self.has_upper = np.isfinite(lower), np.isfinite(upper)

    def unconstrain(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The free coordinates, and how many draws of each column lie on a bound."""
        free, on_bound = points * ~(self.has_lower | self.has_upper), np.zeros(len(self.lower), int)
        for sign, side, bounded in (
            (1, self.lower, self.has_lower),
            (-1, self.upper, self.has_upper),
        ):
            gap = sign * (points[:, bounded] - side[bounded])
            on_bound[bounded] += np.sum(gap <= 0, axis=0)
            least = np.min(gap, axis=0, where=gap > 0, initial=1.0)
            free[:, bounded] += sign * np.log(np.maximum(gap, least))
        return free, on_bound

    def constrain(self, free: np.ndarray) -> tuple[np.ndarray, ...]:
        """The points, the log Jacobian, each derivative, and the log Jacobian's gradient."""
        points, stretch, pull = free.copy(), np.ones_like(free), np.zeros_like(free)
        both = self.has_lower & self.has_upper
        for sign, side, bounded in (
            (1, self.lower, self.has_lower),
            (-1, self.upper, self.has_upper),
        ):
            one = bounded & ~both
            stretch[:, one] = np.exp(np.clip(sign * free[:, one], -700, 700))
            points[:, one], pull[:, one] = side[one] + sign * stretch[:, one], sign
        share, width = special.expit(free[:, both]), self.upper[both] - self.lower[both]
        points[:, both], pull[:, both] = self.lower[both] + width * share, 1 - 2 * share
        stretch[:, both] = np.maximum(width * share * special.expit(-free[:, both]), 1e-300)
        return points, np.log(stretch).sum(1), stretch, pull
