import dense
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from dense import close
from scipy import stats
from sklearn.linear_model import LinearRegression

import jaxkint as jk

N = 1000


def test_equation_10_its_trimmed_form_and_its_oracle(rng):
    x, loss, centers = rng.normal(size=N), rng.random(N), np.array([-0.5, 0.0, 0.7])
    region, f = stats.norm.pdf(x, centers[:, None], np.sqrt(0.2)) * loss, dense.loo_density(x, 0.3)
    for method, weights in [
        (jk.LeaveOneOut(), 1 / f),
        (jk.LeaveOneOut(trim=0.05), (f > 0.05) / f),
        (jk.ImportanceSampling(dist.Normal()), 1 / stats.norm.pdf(x)),
    ]:
        risk = jk.region_risk(x, loss, centers, 0.2, method=method, bandwidth=0.3)
        np.testing.assert_allclose(risk.value, region @ weights / N, rtol=1e-5)


def test_several_covariates_by_name_with_a_covariance_matrix(rng):
    table = pd.DataFrame(rng.normal(size=(N, 2)), columns=["a", "b"])
    loss, covariance = (table.a + table.b) ** 2, [[0.2, 0.1], [0.1, 0.3]]
    risk = jk.region_risk(table, loss, pd.DataFrame({"b": [0.0, 0.2], "a": [0.0, 0.4]}), covariance)
    np.testing.assert_allclose(risk.value, [0.7, 0.7 + 0.6**2], rtol=0.01)
    assert jk.region_risk(table, loss, [0.4, 0.2], covariance).value == close(
        risk.value[1], rel=1e-5
    )
    with pytest.raises(ValueError, match="positive definite"):
        jk.region_risk(table, loss, [0, 0], [[1, 2], [2, 1]])


@pytest.mark.parametrize(
    "method", [jk.Balanced(), pytest.param(jk.Surrogate(), marks=pytest.mark.slow)]
)
def test_noisy_losses_are_covered_and_far_regions_flagged(method, rng):
    x, centers = rng.normal(size=(100, N)), np.array([0.0, 1.0, 3.0, 50.0])
    risks = jax.jit(jax.vmap(lambda x, loss: jk.region_risk(x, loss, centers, 0.5, method=method)))(
        x, rng.chisquare(1, x.shape)
    )
    low, high = risks.interval()
    assert risks.ok[:, :2].mean() > 0.95
    assert ((low < 1) & (high > 1))[:, :2].mean() >= 0.9
    assert not risks.ok[:, 2:].any()
    assert jk.Flag.UNREACHED in risks.status[0, 3]


@pytest.mark.parametrize("d", [1, 10])
def test_shift_weights(d, rng):
    train, test = rng.normal(size=(N, d)), rng.normal(size=(700, d)) + 0.8 * np.eye(d)[0]
    np.testing.assert_allclose(jk.shift_weights(train, train[::-1]), 1, atol=1e-4)
    assert np.std(jk.shift_weights(train, rng.normal(size=(700, d)))) < 0.35
    weights = jk.shift_weights(train, test)
    assert weights.mean() == close(1, rel=1e-5)
    assert np.corrcoef(weights, np.exp(0.8 * train[:, 0]))[0, 1] > (0.85 if d == 1 else 0.7)
    fit = LinearRegression().fit(train, train[:, 0] ** 2, sample_weight=weights)
    # Without weights the slope is near 0, and not 1.6.
    wanted = LinearRegression().fit(test, test[:, 0] ** 2)
    assert fit.coef_[0] == close(wanted.coef_[0], rel=0.1)
    assert weights @ train[:, 0] / N == close(test[:, 0].mean(), abs=2e-3)


@pytest.mark.parametrize("method", [jk.Surrogate(), jk.Balanced()])
def test_constant_losses_a_centre_out_of_bounds_and_a_covariate_of_few_levels(method, rng):
    x = rng.random(N)
    ones = jk.region_risk(x, np.ones(N), [0.0, 0.5, 1.1], 0.04, bounds=(0, 1), method=method)
    np.testing.assert_allclose(ones.value, 1, rtol=1e-12)
    outside = jk.region_risk(x, x, 1.1, 0.04, bounds=(0, 1), method=method)
    assert outside.value == close(stats.truncnorm(-5.5, -0.5, 1.1, 0.2).mean(), rel=1e-4)
    months = rng.integers(1, 13, N)
    risk = jk.region_risk(months, months + rng.normal(size=N), 6.5, 2.0, method=method)
    assert abs(risk.value - 6.5) < 4 * risk.stderr < 0.4


@pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
@pytest.mark.parametrize("rate", [0.005, 0.02])
def test_rare_losses_are_covered_or_flagged(rate, rng):
    for x in rng.normal(size=(8, N, 2)):
        risk = jk.region_risk(x, rng.random(N) < rate, [1.0, 0.0], 0.1)
        assert not risk.ok or abs(risk.value - rate) < 4 * risk.stderr


@pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
def test_large_losses_far_away_do_not_disturb_a_region(rng):
    for x in rng.normal(size=(4, 500)):
        risk = jk.region_risk(x, 1 + np.maximum(x - 1, 0) ** 4, -2.0, 0.5)
        assert risk.value == close(1, abs=0.01)


@pytest.mark.parametrize("d", [30, 300])
def test_one_shifted_column_among_many(d, rng):
    train, test = rng.normal(size=(2, 2000, d))
    assert np.std(jk.shift_weights(train, test)) < 0.1
    test[:, 0] += 1
    weights = jk.shift_weights(train, test)
    assert np.mean(weights * train[:, 0]) == close(test[:, 0].mean(), abs=0.02)
    test[:, 0] += 3
    with pytest.warns(jk.AccuracyWarning, match="UNREACHED"):
        jk.shift_weights(train, test)


def test_the_weights_follow_the_test_sample_under_grad(rng):
    train, test = rng.normal(size=(2, N))
    slope = jax.grad(lambda shift: (jk.shift_weights(train, test + shift) * train).mean())
    assert slope(0.6) == close(1, abs=0.01)


def test_test_points_out_of_reach(rng):
    train = rng.normal(size=N)
    with pytest.warns(jk.AccuracyWarning, match="far from x_train"):
        jk.shift_weights(train, train[:700] + 4)
    with pytest.raises(ValueError, match="wholly away"):
        jk.shift_weights(train, train[:700] + 99)


def test_a_shift_that_is_spread_over_many_columns_is_balanced(rng):
    train, test = rng.normal(size=(2, 1000, 100))
    test += 0.08
    weights = np.asarray(jk.shift_weights(train, test))
    np.testing.assert_allclose(weights @ train / 1000, test.mean(0), atol=1e-3)
    risk = jk.average(np.tanh(train.sum(1) / 10), train, over=test, method=jk.Balanced())
    assert risk.ok and abs(risk.value - np.tanh(test.sum(1) / 10).mean()) < 0.03


def test_the_error_of_matched_weights_counts_the_noise_of_both_samples(rng):
    train, test = rng.normal(size=(2000, 12)), rng.normal(size=(500, 12))
    noise = rng.normal(size=(2000, 100))
    found = jk.average(noise, train, over=test, method=jk.Balanced())
    assert np.median(found.stderr) == pytest.approx((1 / 2000 + 1 / 500) ** 0.5, rel=0.1)
