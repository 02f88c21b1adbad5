"""Covariate shift: the risk in a region, and weights that make one sample look like another."""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jax.sharding import Mesh

from jaxkint.inputs.domain import read_domain
from jaxkint.inputs.integrand import read_values
from jaxkint.inputs.options import is_valid_scale, read_bandwidth
from jaxkint.inputs.rank import require_rows
from jaxkint.inputs.sample import Form, read_points
from jaxkint.inputs.table import read_tables
from jaxkint.integrals import means
from jaxkint.integrals.integrate import describe_unreached, sample_target
from jaxkint.integrals.laws import normal_target
from jaxkint.integrals.quadrature import report
from jaxkint.integrals.setup import read_setup
from jaxkint.integrals.surrogate.method import Job, Surrogate, integrate_model
from jaxkint.integrals.target_weights import of_few_points, under_density
from jaxkint.kernels import Gaussian, Kernel
from jaxkint.loops import careful_arithmetic, each, of_one_kind
from jaxkint.numerics import Numbers, is_traced, matmul, namespace
from jaxkint.results.estimate import Estimate
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, Status, flag_if, spoil_invalid
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.base import Method


@careful_arithmetic()
def region_risk(
    x: Any,
    loss: Any,
    centers: Any,
    dispersion: Any,
    *,
    bounds: Any = None,
    groups: Any = None,
    method: Method = Surrogate(),
    kernel: Kernel = Gaussian(),
    bandwidth: Any = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """Equation (10): the mean loss if the covariates came from ``N(center, dispersion)``.

    Parameters
    ----------
    x
        The covariates that define the regions, in any form that `integrate` takes.
    loss
        The n losses, such as squared residuals. Their noise is in the error bar.
    centers
        One point or several, in the form of `x`. The result has one element, and one flag, each.
    dispersion
        The paper's Γ, a variance: a number, one number an axis, or a covariance matrix.
    method
        ``LeaveOneOut()`` is the paper's estimator, ``LeaveOneOut(trim=...)`` its trimmed form, and
        ``ImportanceSampling(density)`` its oracle. These, and a `CustomMethod`, give the sum as
        printed. `Surrogate` and `Balanced` give the mean under the part of the normal law that lies
        within the bounds, as `average` does.
    bounds, groups, kernel, bandwidth, mesh
        As for `integrate`.

    Returns
    -------
    An `Estimate` with one element for each centre.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (2000,))
    >>> risk = jk.region_risk(x, x**2, [0.0, 1.0], 0.25)
    >>> [round(float(value), 2) for value in risk.value]
    [0.25, 1.25]
    """
    setup = read_setup(x, bounds, method, kernel, bandwidth, mesh, groups=groups)
    domain, (n, _) = setup.domain, setup.domain.sample.points.shape
    losses = read_values(loss, domain.sample, "loss", domain.used)
    if np.shape(losses) not in ((n,), (n, 1)):
        raise ValueError(f"loss must hold one number a point; got shape {np.shape(losses)}.")
    places, single = read_points(centers, "centers", domain.sample.form)
    root = _read_dispersion(dispersion, domain.sample.form)
    root = root / (domain.frame.unit if root.ndim == 1 else domain.frame.unit[:, None])
    data = means.model_data(domain, is_volume=False)
    places, root, box, points = of_one_kind(
        (domain.frame.locate(places), root, data.box, data.points)
    )
    targets, masses = each(lambda centre: normal_target(centre, root, *box), places)
    rule = setup.build()[0]

    def solve(column: Numbers) -> means.Result:
        if isinstance(method, Surrogate):
            weigh = eqx.Partial(_mean_in_region, rule, points, root)
            return integrate_model(
                Job(data, column, targets, (places, masses), weigh, method.size, 0)
            )

        def one(region: tuple[Numbers, Numbers]) -> means.Result:
            in_region = _in_region(rule, points, root, region)
            in_region = in_region.flagged(of_few_points(in_region))
            if isinstance(method, Balanced):
                return means.mean_by_rule(in_region, column)
            value, stderr, code = in_region.apply(column)
            # Noisy losses make wide error bars that are still right.
            return value, stderr, code & ~np.int32(Flag.IMPRECISE)

        return tuple(part.T for part in each(one, (places, masses)))

    code = domain.code | flag_if(~is_valid_scale(root), Flag.BAD_BANDWIDTH)
    results = means.by_columns(solve, losses.ravel(), code)
    return report(domain, *(part[0] if single else part for part in results))


def _in_region(rule: Rule, points: Numbers, root: Numbers, region: tuple) -> Rule:
    (centre, mass), xp = region, namespace(points, root, region)
    if root.ndim == 1:
        z, diagonal = (points - centre) / root, root
    else:
        z, diagonal = matmul(points - centre, xp.linalg.inv(root).T), xp.diag(root)
    log_density = -(z * z).sum(1) / 2 - xp.log(math.sqrt(2 * math.pi) * diagonal).sum()
    return under_density(rule, xp.exp(log_density), mass)


def _mean_in_region(*args: Any) -> Rule:
    return _in_region(*args).normalised()


def _read_dispersion(dispersion: Any, form: Form) -> Numbers:
    """Its square root: standard deviations, or a Cholesky factor."""
    variance = read_bandwidth(dispersion, form, "dispersion")
    xp = namespace(variance)
    if variance.ndim == 1:
        return xp.sqrt(variance)
    if xp is np:
        deviation = np.sqrt(np.diag(variance))
        correlation = variance / deviation / deviation[:, None]
        if (
            not np.allclose(correlation, correlation.T, atol=1e-5)
            or np.linalg.eigvalsh(correlation)[0] <= 0
        ):
            raise ValueError("A dispersion matrix must be symmetric and positive definite.")
    return xp.linalg.cholesky(variance)


@careful_arithmetic()
def shift_weights(x_train: Any, x_test: Any) -> Numbers:
    """The weights of equation (9): test density over training density.

    They are the positive weights nearest to 1 under which the training sample has the test
    sample's means, for the features in which the two differ by more than chance. For the mean of a
    loss, ``average(loss, x_train, over=x_test)`` is more accurate, and has an error bar.

    Parameters
    ----------
    x_train, x_test
        Two samples with the same columns, which may hold text or categories.

    Returns
    -------
    One weight for each training row, with mean 1. scikit-learn takes them as ``sample_weight``.

    Examples
    --------
    >>> import jax, jaxkint as jk
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> weights = jk.shift_weights(x, 0.5 * x + 0.5)
    >>> round(float((weights * x).mean()), 1)
    0.5
    """
    train, test, _ = read_tables(x_train, x_test, ("x_train", "x_test"))
    require_rows(len(train.points), train.points.shape[1], 3, "x_train")
    domain = read_domain(train, None, None, None, None)
    _, rule, unreached = means.match_target(domain, sample_target(domain, test, "x_test"))
    if not is_traced(unreached) and math.isclose(unreached, 1):
        raise ValueError("x_test lies wholly away from x_train, so no weights can match it.")
    Status(
        rule.code | of_few_points(rule), describe_unreached(unreached, "x_test", "x_train")
    ).warn()
    return spoil_invalid(rule.weights * len(rule.weights), domain.code)
