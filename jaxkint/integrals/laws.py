"""Distributions as targets."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from jaxkint.inputs.domain import Domain, wrap
from jaxkint.inputs.sample import Form
from jaxkint.integrals.clouds import FINE_POINTS, SETS, condense
from jaxkint.integrals.targets import Cloud, Product, line_rule, nodes_per_axis
from jaxkint.loops import is_staged
from jaxkint.numerics import Numbers, held, is_traced, known_in_double, matmul, namespace
from jaxkint.sobol import uniform_points

_DRAWS_TO_LOCATE = 4096
# The rules reach from this to this many times as far as those draws did: more for heavy tails.
_REACH = (4.0, 1000.0)
_MIN_NODES = 256
_MIN_DRAWS_INSIDE = 1024
NODES_TO_MATCH = 4096
# Enough for the second moments in two dimensions.
_MOMENTS_MATCHED = 6


class Law(NamedTuple):
    """Independent numpyro distributions, each for the next `width` columns."""

    parts: list[tuple[Any, int]]

    @property
    def is_product(self) -> bool:
        """Whether each column is independent of the others, and has a density."""
        return not any(part.event_shape or part.is_discrete for part, _ in self.parts)

    def draw(self, count: int) -> Numbers:
        """Always the same ``(count, d)`` draws."""
        blocks: list[Numbers] = []
        for part, width in self.parts:
            k = sum(block.shape[1] for block in blocks)
            if type(part).__name__ == "MultivariateNormal":
                standard = ndtri(uniform_points(k + width, count, SETS)[:, k:])
                blocks.append(part.loc + matmul(standard, part.scale_tril.T))
            else:
                blocks.append(part.sample(jax.random.key(k), (count,)).reshape(count, width))
        return known_in_double(jnp.concatenate(blocks, axis=1) * 1.0)

    def support(self) -> tuple[Numbers, Numbers]:
        """The corners ``(d,)`` of the box outside which the density is zero, as far as it says."""
        sides = [
            [jnp.broadcast_to(side, part.shape()).ravel() for side in support_of(part)]
            for part, _ in self.parts
        ]
        lower, upper = (
            known_in_double(jnp.concatenate(side) * 1.0) for side in zip(*sides, strict=True)
        )
        return lower, upper

    def log_densities(self, points: Numbers) -> Numbers:
        """For each row, a column for each independent factor of the density."""
        blocks = namespace(points).split(points, np.cumsum([w for _, w in self.parts])[:-1], axis=1)
        logs = []
        for (part, _), block in zip(self.parts, blocks, strict=True):
            shaped = block.reshape(len(points), *part.shape())
            possible = part.support(shaped)
            stand_in = part.support.feasible_like(shaped)
            mask = possible.reshape(possible.shape + (1,) * len(part.event_shape))
            found = jnp.where(possible, part.log_prob(jnp.where(mask, shaped, stand_in)), -np.inf)
            logs.append(found.reshape(len(points), -1))
        return known_in_double(jnp.concatenate(logs, axis=1))


def support_of(density: Any) -> tuple[Any, Any]:
    """The box outside which a numpyro distribution is zero, as far as it says."""
    support = getattr(density, "support", None)
    while hasattr(support, "base_constraint"):
        support = getattr(support, "base_constraint", None)
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def is_law(over: Any) -> bool:
    """Whether `over` is a distribution, or a list or a dict of them."""
    parts = over.values() if isinstance(over, Mapping) else over
    parts = list(parts)[:1] if isinstance(over, Mapping | list | tuple) else [over]
    if any(hasattr(part, "rvs") for part in parts):
        raise TypeError(
            "over must be a numpyro distribution or a sample. For one of SciPy's, pass the same "
            "from numpyro.distributions, or many draws from its rvs."
        )
    return any(hasattr(part, "log_prob") for part in parts)


def read_law(over: Any, form: Form) -> Law:
    """One distribution for all columns, a list with one each, or a dict by name."""
    d = len(form.columns)
    if isinstance(over, Mapping):
        if set(over) != set(form.labels):
            raise ValueError(f"over names {list(over)}, but the sample has {list(form.labels)}.")
        given = [(over[label], math.prod(shape)) for label, shape in form.groups]
    elif isinstance(over, list | tuple):
        if len(over) != d:
            raise ValueError(
                f"over lists {len(over)} distributions, but the sample has {d} columns."
            )
        given = [(part, 1) for part in over]
    else:
        given = [(over, d)]
    if form.reordered and not isinstance(over, Mapping) and (len(given) > 1 or over.shape()):
        raise ValueError(
            "The order of over is ambiguous, since JAX sorts a dict's keys. Give it as a dict "
            f"with the keys {list(form.labels)}, or give x as an array."
        )
    parts = []
    for part, width in given:
        while type(part).__name__ == "Independent":
            part = part.base_dist
        part = part if part.shape() else part.expand((width,))
        if math.prod(part.shape()) != width:
            raise ValueError(
                f"over has a distribution of shape {part.shape()} for {width} columns of x."
            )
        parts.append((part, width))
    return Law(parts)


def target_of(law: Law, domain: Domain) -> tuple[Product | Cloud, Numbers]:
    """The part of `law` within the domain, in the sample's frame; and that part's mass."""
    if is_staged((law.parts, domain)):
        return _target_of(law, domain)
    # A parameter such as a timestamp has more digits than float32.
    with jax.enable_x64(True):
        return _target_of(law, domain)


def _target_of(law: Law, domain: Domain) -> tuple[Product | Cloud, Numbers]:
    if domain.region is not None or not law.is_product:
        draws, inside = domain.admit(law.draw(FINE_POINTS))
        if not is_traced(inside) and inside.sum() < _MIN_DRAWS_INSIDE:
            raise ValueError(
                f"Only {inside.mean():.1e} of the distribution lies within the bounds and the "
                "region, which is too little to measure. Pass a sample of that part as over."
            )
        return condense(domain.frame.locate(draws), inside, _MOMENTS_MATCHED), inside.mean()

    draws = held(law.draw(_DRAWS_TO_LOCATE))
    xp = namespace(draws)
    first, low, centre, high, last = xp.quantile(draws, xp.asarray([0, 0.25, 0.5, 0.75, 1]), axis=0)
    spread, furthest = high - low, xp.maximum(centre - first, last - centre)
    reach = furthest * ((furthest / spread) ** 1.5).clip(*_REACH)
    start, end = law.support()
    nodes, weights = _rules(law.log_densities, centre, spread, reach, start, end)
    missed = abs(weights.sum(0) - 1).sum()
    if domain.bounded:
        xp, wraps = namespace(start, domain.lower, domain.upper), np.array(domain.periodic)
        start = xp.where(wraps, start, xp.maximum(start, domain.lower))
        end = xp.where(wraps, end, xp.minimum(end, domain.upper))
        if not is_traced((start, end)) and (start >= end).any():
            raise ValueError("The distribution in over has no mass within the bounds.")
        nodes, weights = _rules(law.log_densities, centre, spread, reach, start, end)
    nodes = domain.frame.locate(wrap(nodes, domain.lower, domain.upper, domain.periodic))
    return Product(nodes, weights / weights.sum(0), held(missed)), weights.sum(0).prod()


def normal_target(
    centre: Numbers, root: Numbers, lower: Numbers, upper: Numbers
) -> tuple[Any, Numbers]:
    """As `target_of`, for a normal law with standard deviations or a Cholesky factor `root`."""
    xp = namespace(centre, root, lower, upper)
    if root.ndim == 2:
        nodes = centre + matmul(ndtri(uniform_points(len(centre), 4096, 4)), root.T)
        inside = ((nodes >= lower) & (nodes <= upper)).all(1).reshape(4, -1)
        weights = inside / xp.maximum(inside.sum(1, keepdims=True), 1) / 4
        return Cloud(nodes.reshape(4, 1024, -1), weights, is_sample=False), inside.mean()

    def log_densities(nodes: Numbers) -> Numbers:
        return -(((nodes - centre) / root) ** 2) / 2 - xp.log(math.sqrt(2 * math.pi) * root)

    nodes, weights = _rules(log_densities, held(centre), held(root), 8 * held(root), lower, upper)
    mass = weights.sum(0)
    return Product(nodes, weights / xp.where(mass > 0, mass, 1), xp.zeros(())), mass.prod()


def as_nodes(target: Product | Cloud) -> tuple[Numbers, Numbers]:
    """Nodes ``(m, d)`` and shares ``(m,)`` that stand for the target, if only roughly."""
    d = target.nodes.shape[-1]
    if isinstance(target, Cloud):
        return target.nodes.reshape(-1, d), target.weights.ravel()
    xp, levels = namespace(target), uniform_points(d, NODES_TO_MATCH)
    below = xp.cumsum(target.weights, axis=0)[:-1]
    nodes = xp.asarray(target.nodes)
    columns = [nodes[xp.searchsorted(below[:, k], levels[:, k]), k] for k in range(d)]
    return xp.stack(columns, axis=1), xp.ones(len(levels)) / len(levels)


def _rules(
    log_densities: Callable[[Numbers], Numbers],
    centre: Numbers,
    spread: Numbers,
    reach: Numbers,
    start: Numbers,
    end: Numbers,
) -> tuple[Numbers, Numbers]:
    """For each axis, nodes from `start` to `end`, and the mass that each stands for."""
    xp = namespace(centre, start, end)
    centre = held(xp.clip(centre, start, end))
    first, last = xp.maximum(start, centre - reach), xp.minimum(end, centre + reach)
    count = max(nodes_per_axis(len(centre)), _MIN_NODES)
    steps, lengths = line_rule((first - centre) / spread, (last - centre) / spread, count)
    logs = log_densities(centre + spread * steps)
    xp = namespace(logs)
    # Rounding can put the outermost node on a side, where a density may be infinite.
    return centre + spread * steps, spread * lengths * xp.exp(
        xp.where(logs < np.inf, logs, -np.inf)
    )
