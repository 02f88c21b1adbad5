import dense
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.signal import lfilter
from scipy.stats import norm

import jaxkint as jk

unflagged = pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")


def bump(x):
    return np.exp(-2 * (x**2).reshape(len(x), -1).sum(1))


@unflagged
@pytest.mark.parametrize("name", ["gaussian", "gaussian4", "epanechnikov", "radial"])
def test_equation_4_exactly(name, rng, double):
    x = rng.random((200, 2))
    result = jk.integrate(
        bump(x), x, method=jk.LeaveOneOut(), kernel=dense.KERNELS[name][0], bandwidth=0.3
    )
    assert result.value == pytest.approx(
        np.mean(bump(x) / dense.loo_density(x, 0.3, name)), rel=1e-11
    )


@unflagged
def test_plug_in_corrected_and_trimmed(rng, double):
    n, h = 200, np.array([40.0, 0.5])
    x = rng.normal(size=(n, 2)) * [100, 1]
    kernel, f = dense.matrix(x, h), dense.loo_density(x, h)
    v = ((kernel - f[:, None]) ** 2 * (1 - np.eye(n))).sum(1) / ((n - 1) * (n - 2))
    expected = [
        (jk.PlugIn(), 1 / kernel.mean(1)),
        (jk.Corrected(), (1 - v / f**2) / f),
        (jk.LeaveOneOut(trim=3e-4), (f > 3e-4) / f),
    ]
    assert 10 < (f <= 3e-4).sum() < 100
    for method, terms in expected:
        np.testing.assert_allclose(
            jk.quadrature(x, method=method, bandwidth=h).weights, terms / n, rtol=1e-9
        )


@unflagged
def test_three_points_by_hand():
    result = jk.integrate(
        [1, 2, 3], [0, 1, 2], method=jk.LeaveOneOut(), kernel=jk.Rectangular(), bandwidth=1
    )
    assert result.value == pytest.approx((1 / 0.25 + 2 / 0.5 + 3 / 0.25) / 3)


@unflagged
def test_points_outside_the_bounds_still_inform_the_density(rng):
    x = rng.normal(size=500)
    result = jk.integrate(jnp.sqrt, x, bounds=(0, 1), method=jk.LeaveOneOut(), bandwidth=0.3)
    terms = np.sqrt(abs(x)) * (x >= 0) * (x <= 1) / dense.loo_density(x, 0.3)
    assert result.value == pytest.approx(terms.mean(), rel=1e-5)


def test_default_bandwidth_is_silvermans(rng):
    x = 7 * rng.normal(size=500)
    chosen = jk.quadrature(x, method=jk.LeaveOneOut()).bandwidth
    assert chosen == pytest.approx(1.06 * x.std(ddof=1) * 500**-0.2, rel=1e-3)


def test_an_isolated_point_adds_zero_or_is_flagged(rng):
    x = np.r_[rng.normal(size=499), 1e3]
    rule = jk.quadrature(x, method=jk.LeaveOneOut())
    harmless = rule.integrate(bump(x))
    assert harmless.ok
    assert harmless.value == pytest.approx(np.sqrt(np.pi / 2), rel=0.05)
    with pytest.warns(jk.AccuracyWarning, match="DENOMINATOR"):
        assert rule.integrate(bump(x) + 1e-3).value == np.inf


@pytest.mark.parametrize(("far", "kernel"), [(4.0, jk.Gaussian()), (2.0, jk.Gaussian(4))])
def test_a_dominating_or_negative_denominator_is_flagged(far, kernel, rng):
    x = np.r_[rng.random(499), far]
    with pytest.warns(jk.AccuracyWarning):
        result = jk.integrate(
            np.ones(500), x, method=jk.LeaveOneOut(), kernel=kernel, bandwidth=0.5
        )
    assert jk.Flag.DENOMINATOR in result.status


@unflagged
def test_gradient_of_equation_4(rng, double):
    x = rng.normal(size=(60, 2))

    def ours(x, values, h):
        return jk.integrate(values, x, method=jk.LeaveOneOut(), bandwidth=h).value

    def plain(x, values, h):
        kernel = jax.scipy.stats.norm.pdf(x[:, None] - x, scale=h).prod(-1) * (1 - np.eye(60))
        return jnp.mean(values * 59 / kernel.sum(1))

    gradients = [jax.jit(jax.grad(f, (0, 1, 2)))(x, bump(x), 0.6) for f in (ours, plain)]
    for found, expected in zip(*gradients, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12)


def test_baselines_match_their_formulas(rng):
    u, x = rng.uniform(1, 4, (500, 2)), rng.normal(size=(500, 2))
    plain = jk.integrate(u[:, 0], u, bounds=(1, 4), method=jk.MonteCarlo())
    assert plain.value == pytest.approx(9 * u[:, 0].mean(), rel=1e-5)
    assert plain.stderr == pytest.approx(9 * u[:, 0].std() / 500**0.5, rel=0.5)
    terms = bump(x) / norm.pdf(x).prod(1)
    for density in (dist.Normal(), dist.MultivariateNormal(np.zeros(2), np.eye(2))):
        weighted = jk.integrate(bump(x), x, method=jk.ImportanceSampling(density))
        assert weighted.value == pytest.approx(terms.mean(), rel=1e-5)


def test_monte_carlo_needs_a_box_that_is_evenly_filled(rng):
    x = rng.beta(2, 5, 500)
    with pytest.raises(ValueError, match="finite bounds"):
        jk.integrate(x, x, method=jk.MonteCarlo())
    with pytest.warns(jk.AccuracyWarning, match="MISMATCH"):
        jk.integrate(x, x, bounds=(0, 1), method=jk.MonteCarlo())


@unflagged
@pytest.mark.parametrize(
    "method", [jk.LeaveOneOut(), jk.PlugIn(), jk.Corrected(), jk.ImportanceSampling(dist.Normal())]
)
@pytest.mark.parametrize("memory", [0.0, 0.8])
def test_intervals_cover(method, memory, rng):
    chains = lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(100, 550)))[:, 50:]
    results = [jk.integrate(bump(x), x, method=method) for x in chains]
    errors = np.array([r.value for r in results]) - np.sqrt(np.pi / 2)
    half_widths = np.array([r.interval()[1] - r.value for r in results])
    assert np.mean([r.ok for r in results]) > 0.9
    assert np.mean(abs(errors) < half_widths) >= 0.9
    assert np.median([r.stderr for r in results]) < 3 * np.sqrt(np.mean(errors**2))
