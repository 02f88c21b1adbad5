"""`integrate` and `average`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkint.inputs.domain import Domain, read_domain
from jaxkint.inputs.integrand import map_over_points, read_values
from jaxkint.inputs.rank import require_rows
from jaxkint.inputs.sample import Sample, read_sample
from jaxkint.inputs.table import read_tables
from jaxkint.integrals import means
from jaxkint.integrals.clouds import cloud_of_sample
from jaxkint.integrals.laws import is_law, read_law, target_of
from jaxkint.integrals.quadrature import Quadrature, report
from jaxkint.integrals.setup import Setup, check_method, read_setup
from jaxkint.integrals.surrogate.method import Surrogate
from jaxkint.integrals.target_weights import of_few_points, under_density, with_noise_of_sample
from jaxkint.integrals.targets import Cloud
from jaxkint.kernels import Gaussian, Kernel
from jaxkint.loops import careful_arithmetic
from jaxkint.numerics import Numbers, held, is_traced, known_in_double, namespace
from jaxkint.results.estimate import Estimate
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, flag_if, spoil_invalid
from jaxkint.sobol import uniform_points
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.base import Method

# Where a function is also evaluated, to see whether the sample avoids a part of the box.
_NEW_POINTS = 128
_VOID_HINT = (Flag.UNREACHED, "if the empty part should not count, leave it out with region")


@careful_arithmetic()
def integrate(
    phi: Any,
    x: Any,
    *,
    bounds: Any = None,
    region: Callable | None = None,
    periodic: Any = None,
    groups: Any = None,
    method: Method = Surrogate(),
    kernel: Kernel = Gaussian(),
    bandwidth: Any = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """The integral of `phi` over space, from points `x` whose density need not be known.

    Parameters
    ----------
    phi
        A JAX function of one point, in the form that `x` holds it, which returns an array or a
        pytree. Or its n values.
    x
        The sample: ``(n,)``, ``(n, d)``, a DataFrame, or a dict of arrays with n rows each.
    bounds
        ``(lower, upper)``, to integrate over that box alone. Each side is a number, one number
        an axis, or a dict by name, and may be infinite. `phi` is ignored outside.
    region
        A function of one point that is true inside. It narrows the bounds.
    periodic
        The axes, by index or name, that wrap round their bounds.
    groups
        n labels, such as the ship or the sensor. Errors may be correlated within a group.
    method
        A model of `phi`, or a way to weight the points.
    kernel
        The K of ``K_h(x) = K(x / h) / h^d``, for the weights.
    bandwidth
        The h, in the data's units: a number, one number an axis, or a ``(d, d)`` matrix H for
        ``K(inv(H) @ x) / |det H|``. By default it is chosen from the sample.
    mesh
        A ``jax.sharding.Mesh`` whose devices share out the rows of large exact sums.

    Returns
    -------
    An `Estimate`, shaped like the value of `phi` at one point.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, jaxkint as jk
    >>> x = jax.random.uniform(jax.random.key(0), (500,), maxval=jnp.pi)
    >>> round(float(jk.integrate(jnp.sin, x, bounds=(0, jnp.pi)).value), 4)
    2.0
    """
    options = {"region": region, "periodic": periodic, "groups": groups}
    setup = read_setup(x, bounds, method, kernel, bandwidth, mesh, **options)
    # Faults in the integrand are reported before any long sum starts.
    values = read_values(phi, setup.domain.sample, "phi", setup.domain.used)
    if not isinstance(method, Surrogate):
        return Quadrature.of(setup)._estimate(values)
    mean, stderr, code = means.mean_by_model(setup, method, values, may_decay=True)
    code |= _flag_missing_region(phi, values, setup.domain)
    if setup.region is not None:
        error = setup.region.error
        stderr = jax.tree.map(
            lambda s, m: namespace(s, error).hypot(s, abs(m) * error), stderr, mean
        )
    volume = means.finite_volume(setup)
    value, stderr = jax.tree.map(lambda part: part * volume, (mean, stderr))
    return report(setup.domain, value, stderr, code, _VOID_HINT)


@careful_arithmetic()
def average(
    phi: Any,
    x: Any,
    *,
    over: Any = None,
    bounds: Any = None,
    region: Callable | None = None,
    periodic: Any = None,
    groups: Any = None,
    method: Method = Surrogate(),
    kernel: Kernel = Gaussian(),
    bandwidth: Any = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """The mean of `phi` under a target, from points `x` that need not follow it.

    Adding a constant to `phi` adds it to the value, and changes nothing else.

    Parameters
    ----------
    phi, x
        As for `integrate`.
    over
        By default the target is uniform within the bounds or the region. It may be a numpyro
        distribution, or a list or dict of them with one for each column. Or it may be another
        sample in the form of `x`, and then columns may also hold text or categories.
    bounds, region
        They cut the target down to their inside.
    periodic, groups, method, kernel, bandwidth, mesh
        As for `integrate`.

    Returns
    -------
    An `Estimate`, shaped like the value of `phi` at one point.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> train, test = np.random.default_rng(0).normal(size=(2, 500))
    >>> risk = jk.average(train**2, train, over=0.5 * test + 0.5)
    >>> bool(abs(risk.value - np.mean((0.5 * test + 0.5) ** 2)) < 1e-4)
    True
    """
    check_method(method)
    options = {"region": region, "periodic": periodic, "groups": groups}
    with_setup = functools.partial(
        read_setup, x, bounds, method, kernel, bandwidth, mesh, **options
    )
    if over is None:
        return _uniform_average(phi, with_setup(), method)
    if not is_law(over):
        if not isinstance(method, Surrogate | Balanced):
            raise TypeError(
                f"{type(method).__name__} needs a density: over must be a distribution."
            )
        sample, others, has_text = read_tables(x, over, ("x", "over"))
        if has_text and (callable(phi) or region is not None):
            raise TypeError("x holds text, which no JAX function takes. Pass the values of phi.")
        domain = read_domain(sample, bounds, **options)
        return _average_over(phi, domain, sample_target(domain, others, "over"), method)
    if isinstance(method, Surrogate):
        domain = read_domain(read_sample(x), bounds, **options)
        target = target_of(read_law(over, domain.sample.form), domain)[0]
        return _average_over(phi, domain, target, method)
    setup = with_setup()
    domain, law = setup.domain, read_law(over, setup.domain.sample.form)
    values = read_values(phi, domain.sample, "phi", domain.used)
    logs = law.log_densities(domain.sample.points).sum(1)
    density = namespace(logs, domain.frame.unit).exp(logs) * domain.frame.unit.prod()
    rule = under_density(setup.build()[0], density, target_of(law, domain)[1])
    return report(domain, *_average_by_rule(rule.flagged(of_few_points(rule)), values, domain))


def sample_target(domain: Domain, points: Numbers, what: str) -> Cloud:
    """Another sample's points within the domain."""
    points, inside = domain.admit(points)
    if not is_traced(inside) and not inside.any():
        raise ValueError(f"No point of {what} lies within the bounds and the region.")
    return cloud_of_sample(domain.frame.locate(points), inside)


def _flag_missing_region(phi: Any, values: Any, domain: Domain) -> Numbers:
    """A function that is zero or undefined at new points, and at no old one, hides a region."""
    sample, sides = domain.sample, domain.upper - domain.lower
    if not callable(phi) or domain.region or not (is_traced(sides) or np.isfinite(sides).all()):
        return np.int32(0)

    def sizes(values: Any) -> Numbers:
        leaves = jax.tree.leaves(known_in_double(held(values)))
        return sum(abs(leaf.reshape(len(leaf), -1)).sum(1) for leaf in leaves)

    points = held(domain.lower + uniform_points(len(sides), _NEW_POINTS) * sides)
    new = sizes(
        map_over_points(phi, Sample(points.astype(sample.points.dtype), sample.form), "phi")
    )
    old = sizes(values)
    xp = namespace(new, old, domain.inside)
    # Values that merely underflow have small neighbours among the old ones.
    never = xp.where(domain.inside, old, np.inf).min() > 1e-6 * old.max()
    # By chance alone, so many of the old points would have fallen there.
    expected = (~(new > 0)).mean() * domain.inside.sum()
    return flag_if(never & (expected > 10) & xp.isfinite(sides).all(), Flag.UNREACHED)


def _uniform_average(phi: Any, setup: Setup, method: Method) -> Estimate:
    domain = setup.domain
    sides = domain.upper - domain.lower
    endless = ~namespace(sides).isfinite(sides).all() & (setup.region is None)
    if not is_traced(endless) and endless:
        raise ValueError(
            "A uniform average needs finite bounds or a region. For the mean under a distribution "
            "or on another sample, give over."
        )
    values = read_values(phi, domain.sample, "phi", domain.used)
    if isinstance(method, Surrogate):
        value, stderr, code = means.mean_by_model(setup, method, values, may_decay=False)
    else:
        value, stderr, code = _average_by_rule(Quadrature.of(setup).rule, values, domain)
    fault = flag_if(endless, Flag.BAD_BOUNDS)
    code |= _flag_missing_region(phi, values, domain)
    value, stderr = jax.tree.map(lambda part: spoil_invalid(part, fault), (value, stderr))
    return report(domain, value, stderr, code | fault, _VOID_HINT)


def _average_over(phi: Any, domain: Domain, target: Any, method: Method) -> Estimate:
    n, d = domain.sample.points.shape
    require_rows(
        n if is_traced(domain.inside) else int(domain.inside.sum()), d, method.min_points(1)
    )
    values = read_values(phi, domain.sample, "phi", domain.used)
    found, rule, unreached = means.match_target(domain, target)
    if isinstance(method, Surrogate):
        result = means.mean_over(domain, target, found, rule, method, values)
    else:
        rule = with_noise_of_sample(rule, target.weights)
        result = _average_by_rule(rule.flagged(of_few_points(rule)), values, domain)
    return report(domain, *result, *describe_unreached(unreached, "over", "x"))


def _average_by_rule(rule: Rule, values: Any, domain: Domain) -> means.Result:
    return means.by_columns(functools.partial(means.mean_by_rule, rule), values, domain.code)


def describe_unreached(share: Numbers, target: str, sample: str) -> tuple[tuple[Flag, str], ...]:
    """The fact to quote with ``UNREACHED``, if it is known."""
    if is_traced(share) or not share:
        return ()
    return ((Flag.UNREACHED, f"{float(np.asarray(share)):.0%} of {target} is far from {sample}"),)
