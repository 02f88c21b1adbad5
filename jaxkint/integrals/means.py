"""Each kind of question, put to the surrogate or to the weights alone."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkint.inputs.domain import Domain
from jaxkint.integrals.clouds import cloud_of_sample
from jaxkint.integrals.columns import MAX_MODELLED_COLUMNS, narrow
from jaxkint.integrals.laws import NODES_TO_MATCH, as_nodes
from jaxkint.integrals.setup import Setup
from jaxkint.integrals.surrogate.chart import TRIMMED, extent
from jaxkint.integrals.surrogate.integral import MAX_WEIGHTED_DIMENSION
from jaxkint.integrals.surrogate.method import Job, Surrogate
from jaxkint.integrals.surrogate.outputs import integrate_outputs
from jaxkint.integrals.surrogate.regression import Data
from jaxkint.integrals.target_weights import rule_of_match, unreached_share
from jaxkint.integrals.targets import Box, Cloud, Product
from jaxkint.loops import is_staged, stack
from jaxkint.numerics import Numbers, held, is_traced, matmul, namespace
from jaxkint.results.rule import Rule, apply_to_leaves, in_own_units
from jaxkint.results.status import Flag, flag_if, spoil_invalid
from jaxkint.sobol import uniform_points
from jaxkint.weights.base import stops_short
from jaxkint.weights.matching import Match, match

#: The values, standard errors and flags.
type Result = tuple[Any, Any, Numbers]
# In float64, the Gauss rules and the long sums that follow them err by up to this share.
_ROUNDING_OF_RULES = 1e-12


def by_columns(solve: Callable[[Numbers], Result], values: Any, code: Numbers) -> Result:
    """Apply `solve`, which maps real columns ``(n, k)`` to results ``(k, ...)``, to any values."""

    def one(leaf: Numbers) -> Result:
        xp, flat = namespace(leaf), leaf.reshape(len(leaf), -1)
        flat, unit = in_own_units(flat.astype(np.result_type(flat, float)) if xp is np else flat)
        value, stderr, flags = solve(flat.real)
        if leaf.dtype.kind == "c":
            other = solve(flat.imag)
            value, stderr = value + 1j * other[0], namespace(stderr).hypot(stderr, other[1])
            flags = (flags | other[2]) & ~np.int32(Flag.UNSEEN) | flags & other[2]
        flags, per_column = flags | code, (-1,) + (1,) * (value.ndim - 1)
        # Some rounding errs alike in all the values, so that no average removes it.
        rounding = max(np.finfo(leaf.dtype).eps, np.finfo(stderr.dtype).eps, _ROUNDING_OF_RULES)
        stderr = held(namespace(stderr).hypot(stderr, float(rounding) * abs(value)))
        scaled = [spoil_invalid(part * unit.reshape(per_column), flags) for part in (value, stderr)]
        return tuple(a.reshape(leaf.shape[1:] + a.shape[1:])[()] for a in (*scaled, flags))

    return apply_to_leaves(one, values)


def model_data(domain: Domain, *, is_volume: bool, may_decay: bool = False) -> Data:
    """The sample as the surrogate takes it."""
    frame, spans_box = domain.frame, is_volume and domain.region is None
    box = Box(*(frame.locate(side, held_in=False) for side in (domain.lower, domain.upper)))
    points, periodic = frame.locate(domain.sample.points), domain.periodic
    kind = {"spans_box": spans_box, "spans_domain": is_volume, "may_decay": may_decay and spans_box}
    return Data(points, domain.inside, domain.groups, box, periodic, **kind)


def _on_demand(build: Callable[[], Rule], arrays: Any) -> Callable[[], Rule]:
    """A good fit needs no weights, and then an eager call neither compiles nor builds them."""
    return eqx.Partial(_given, build()) if is_staged(arrays) else functools.cache(build)


def _given(rule: Rule, _: Any = None) -> Rule:
    return rule


def _per_volume(rule: Callable[[], Rule], size: Numbers, _: None) -> Rule:
    return rule().times(1 / size)


def _is_matched(domain: Domain, data: Data, most_rows: int) -> bool:
    """Whether the sample spans a box of many dimensions.

    A traced sample is taken to, if the box is finite and the model leaves rows for weights to sum.
    If it does not, the result is flagged.
    """
    sides = domain.upper - domain.lower
    if len(sides) <= MAX_WEIGHTED_DIMENSION or not data.spans_box or is_traced(sides):
        return False
    if is_traced(data):
        return len(data.points) > most_rows and bool(np.isfinite(sides).all())
    return not np.any(stops_short(extent(data.points, data.used, TRIMMED), data.box))


def _rule_for_volume(
    setup: Setup, data: Data, values: Any, most_rows: int
) -> Callable[[None], Rule]:
    """Kernel weights; or in a box of many dimensions, matched means."""
    domain, (lower, upper) = setup.domain, data.box
    if _is_matched(domain, data, most_rows):

        def matched() -> Rule:
            nodes = lower + uniform_points(len(lower), NODES_TO_MATCH) * (upper - lower)
            return match_target(domain, cloud_of_sample(nodes, np.ones(len(nodes), bool)))[1]

        return eqx.Partial(_per_volume, _on_demand(matched, (setup, values)), np.ones(()))
    setup.refuse_too_many()
    size = finite_volume(setup) / domain.frame.unit.prod()
    return eqx.Partial(_per_volume, _on_demand(lambda: setup.build()[0], (setup, values)), size)


def mean_by_model(setup: Setup, method: Surrogate, values: Any, *, may_decay: bool) -> Result:
    """The integral, over the volume of the region or of the axes that are finite."""
    domain, data = setup.domain, model_data(setup.domain, is_volume=True, may_decay=may_decay)
    target = data.box if setup.region is None else setup.region.cloud
    weigh = _rule_for_volume(held(setup), held(data), held(values), method.points)
    least = method.min_points(len(domain.periodic))

    def solve(columns: Numbers) -> Result:
        job = Job(data, columns, stack([target]), None, weigh, method.size, least)
        return integrate_outputs(job)

    found = by_columns(solve, values, domain.code)
    setup.refuse_too_few(found[2])
    return found


def finite_volume(setup: Setup) -> Numbers:
    """What `mean_by_model` divides by, in the user's units."""
    if setup.region is not None:
        return setup.region.volume
    sides = setup.domain.upper - setup.domain.lower
    xp = namespace(sides, setup.domain.frame.unit)
    return xp.where(xp.isfinite(sides), sides, setup.domain.frame.unit).prod()


def mean_by_rule(rule: Rule, columns: Numbers) -> Result:
    """The weighted average. The rule sees only the deviations, so that no offset matters."""
    xp, rule = namespace(rule, columns), rule.normalised()
    member = columns[xp.argmax(abs(rule.weights))]
    level = member + matmul(rule.weights, columns - member)
    shift, stderr, code = rule.apply(columns - level)
    # Noisy values make wide error bars that are still right, and any constant but zero was seen.
    return (
        level + shift,
        stderr,
        code & ~(np.int32(Flag.IMPRECISE) | flag_if(level != 0, Flag.UNSEEN)),
    )


def match_target(domain: Domain, target: Product | Cloud) -> tuple[Match, Rule, Numbers]:
    """Weights for a target that is not volume; their rule; and the share that is out of reach."""
    points, (nodes, shares) = domain.frame.locate(domain.sample.points), as_nodes(target)
    arrays = points, domain.inside, nodes, shares
    if is_traced(arrays):
        return _compiled_match(*arrays, domain.groups)
    return _match(*jax.device_get((*arrays, domain.groups)))


def _match(*arrays: Numbers) -> tuple[Match, Rule, Numbers]:
    found = match(*arrays[:-1])
    unreached = unreached_share(found, *arrays[:-1])
    return found, rule_of_match(found, unreached, arrays[-1]), unreached


_compiled_match = jax.jit(_match)


def mean_over(
    domain: Domain,
    target: Product | Cloud,
    found: Match,
    rule: Rule,
    method: Surrogate,
    values: Any,
) -> Result:
    """The surrogate's mean under a distribution or over a sample."""
    data, weigh = model_data(domain, is_volume=False), eqx.Partial(_given, rule)

    def solve(data: Data, target: Product | Cloud, columns: Numbers) -> Result:
        job = Job(data, columns, stack([target]), None, weigh, method.size, 0)
        return integrate_outputs(job)

    d = len(domain.periodic)
    if d <= MAX_MODELLED_COLUMNS or isinstance(target, Product):
        return by_columns(functools.partial(solve, data, target), values, domain.code)

    def narrowed(column: Numbers) -> Result:
        points, nodes = narrow(data.points, data.used, column, target.nodes.reshape(-1, d), found)
        kept = points.shape[1]
        box = Box(np.full(kept, -np.inf), np.full(kept, np.inf))
        few = Data(points, data.used, data.groups, box, (False,) * kept)
        cloud = Cloud(nodes.reshape(*target.weights.shape, kept), target.weights, target.is_sample)
        return tuple(part[0] for part in solve(few, cloud, column[:, None]))

    return by_columns(lambda columns: stack(list(map(narrowed, columns.T))), values, domain.code)
