"""Draws with weights of their own, and posteriors that are reweighted."""

import warnings

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from scipy import special, stats
from test_posterior_draws import LOG_ROOT_2PI, covers, log_gamma, normal

import jaxkint as jk

N = 2000
MEAN = special.digamma(3)


@pytest.fixture(scope="module")
def nested():
    with warnings.catch_warnings(action="ignore"):
        import dynesty

        sampler = dynesty.NestedSampler(
            lambda x: np.sum(3 * x - np.exp(x)),
            lambda u: 20 * u - 14,
            2,
            nlive=250,
            rstate=np.random.default_rng(0),
        )
        sampler.run_nested(print_progress=False)
    return sampler.results


@pytest.mark.parametrize("stored", [False, True])
def test_a_real_nested_sampling_run(nested, stored):
    density = nested.logl if stored else log_gamma
    posterior = jk.from_draws(nested.samples, density, log_weights=nested.logwt)
    ours, plain = (p.expect(lambda x: x) for p in (posterior, posterior.plain))
    np.testing.assert_allclose(plain.value, nested.importance_weights() @ nested.samples, rtol=1e-5)
    assert covers(ours, MEAN) and (ours.stderr < plain.stderr / (3 if stored else 100)).all()
    assert covers(posterior.log_evidence(), 2 * np.log(2))
    table = posterior.summary()
    np.testing.assert_allclose(table["5%"], np.log(stats.gamma(3).ppf(0.05)), atol=0.02)
    assert table["r_hat"].isna().all() and (table["ess"] < len(nested.logl)).all()


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_nested_points_without_their_weights_are_flagged(nested, stored, shuffled, rng):
    rows = rng.permutation(len(nested.logl)) if shuffled else slice(None)
    with pytest.warns(jk.AccuracyWarning):
        jk.from_draws(
            nested.samples[rows], nested.logl[rows] if stored else log_gamma, smooth=False
        )


def test_real_smc_particles():
    def walk(key, state, log_density):
        step = blackjax.mcmc.random_walk.normal(jnp.ones(2))
        return blackjax.additive_step_random_walk.build_kernel()(key, state, log_density, step)

    smc = blackjax.tempered_smc(
        lambda x: normal(x / 3),
        lambda x: log_gamma(x) - normal(x / 3),
        walk,
        blackjax.additive_step_random_walk.init,
        {},
        blackjax.smc.resampling.systematic,
    )
    keys = jax.random.split(jax.random.key(0), 5)
    state = jax.lax.scan(
        lambda state, step: (smc.step(step[0], state, step[1])[0], None),
        smc.init(3 * jax.random.normal(keys[0], (N, 2))),
        (keys[1:], jnp.array([0.02, 0.1, 0.4, 1.0])),
    )[0]
    posterior = jk.from_draws(state.particles, log_gamma, log_weights=jnp.log(state.weights))
    ours, plain = (p.expect(lambda x: x) for p in (posterior, posterior.plain))
    assert covers(ours, MEAN) and (ours.stderr < plain.stderr / 5).all()


def test_weights_of_zero_and_weights_that_are_too_uneven(rng):
    x = rng.normal(0, 1.5, N)
    log_weights = np.where(x > 0, -(x**2) / 2 + x**2 / 4.5, -np.inf) + 1e4
    values = np.where(x > 0, -(x**2) / 2, -np.inf)
    with pytest.warns(jk.AccuracyWarning, match="WALL"):
        half = jk.from_draws(x, values, log_weights=log_weights, smooth=False)
    assert (half.weights[x < 0] == 0).all()
    narrow = rng.normal(0, 0.3, N)
    with pytest.warns(jk.AccuracyWarning, match="HEAVY_WEIGHTS.*Pareto k"):
        jk.from_draws(narrow, normal, log_weights=narrow**2 * (1 / 0.18 - 0.5), smooth=False)


def test_weighted_draws_can_be_traced():
    def analyse(x):
        posterior = jk.from_draws(x, -(x**2) / 2, scores=-x, log_weights=-(x**2) / 4, smooth=False)
        return posterior.expect(jnp.cos).value

    assert jax.eval_shape(analyse, jnp.zeros(300)).shape == ()


@pytest.fixture(scope="module")
def gaussian():
    return jk.from_draws(np.random.default_rng(0).normal(size=(4, N // 4, 2)), normal, smooth=False)


@pytest.mark.parametrize("as_values", [False, True])
def test_another_prior(gaussian, as_values):
    def log_ratio(x):
        return 7 + 0.6 * x[0] - x[0] ** 2 / 2

    law, x = stats.norm(0.3, 0.5**0.5), gaussian.draws
    moved = gaussian.reweight(jax.vmap(log_ratio)(x).reshape(4, -1) if as_values else log_ratio)
    for found, plain, truth in [
        (moved.expect(lambda x: x[0]), moved.plain.expect(x[:, 0]), 0.3),
        (moved.expect(lambda x: x[0] > 1), moved.plain.expect(x[:, 0] > 1), law.sf(1)),
        (moved.quantile(lambda x: x[0], 0.9), moved.plain.quantile(x[:, 0], 0.9), law.ppf(0.9)),
    ]:
        assert covers(found, truth) and covers(plain, truth) and found.stderr < plain.stderr / 3
    weights = special.softmax(np.asarray(jax.vmap(log_ratio)(x), float))
    np.testing.assert_allclose(moved.plain.weights, weights, rtol=1e-4)
    assert covers(moved.log_evidence(), 2 * LOG_ROOT_2PI + 7.09 - np.log(2) / 2)
    row = moved.summary().loc["x[0]"]
    assert abs(row["sd"] - 0.5**0.5) < min(3 * row["sd_stderr"], 0.003)
    assert row["sd_stderr"] < (0.005 if as_values else 0.002)
    assert moved.resample(0, 20_000)[:, 0].mean() == close(0.3, abs=0.01)
    back = moved.reweight(lambda x: -log_ratio(x))
    assert covers(back.expect(lambda x: x**2), 1)
    assert covers(back.log_evidence(), 2 * LOG_ROOT_2PI)


@pytest.mark.parametrize("as_values", [False, True])
@pytest.mark.parametrize("width", [1.2, 1.4])
def test_a_wider_prior_has_honest_errors(gaussian, width, as_values):
    def log_ratio(x):
        return x[0] ** 2 / 2 * (1 - width**-2)

    moved = gaussian.reweight(jax.vmap(log_ratio)(gaussian.draws) if as_values else log_ratio)
    assert covers(moved.expect(lambda x: x[0] ** 2), width**2)
    assert covers(moved.log_evidence(), 2 * LOG_ROOT_2PI + np.log(width))


def test_a_ratio_may_rest_on_the_light_rows_of_weighted_draws(rng):
    x = 2 * rng.normal(size=(N, 2))
    weighted = jk.from_draws(x, normal, log_weights=-3 / 8 * np.sum(x**2, 1), smooth=False)
    moved = weighted.reweight(lambda x: 3 / 8 * x[0] ** 2)
    assert covers(moved.expect(lambda x: x[0] ** 2), 4)
    assert covers(moved.quantile(lambda x: x[0], 0.98), stats.norm.ppf(0.98, 0, 2))
    assert covers(moved.log_evidence(), 2 * LOG_ROOT_2PI + np.log(2))
    assert weighted.reweight(lambda x: x[0] / 2).expect(lambda x: x[0]).value == close(
        0.5, abs=1e-3
    )


def test_a_ratio_that_the_draws_cannot_bear_is_flagged(gaussian):
    for log_ratio in (lambda x: 0.49 * x @ x, lambda x: 4 * x[0], lambda x: jnp.log(x[0] > 2.5)):
        with pytest.warns(jk.AccuracyWarning, match="HEAVY_WEIGHTS"):
            moved = gaussian.reweight(log_ratio)
        with pytest.warns(jk.AccuracyWarning, match="HEAVY_WEIGHTS"):
            assert not moved.log_evidence().ok
    assert covers(gaussian.reweight(lambda x: jnp.log(x[0] > 0)).expect(lambda x: x[0]), 0.797885)
    with pytest.raises(ValueError, match="log_ratio is nan"):
        gaussian.reweight(lambda x: jnp.log(x[0]))
    with pytest.raises(ValueError, match="log_ratio must be one number"):
        gaussian.reweight(lambda x: x)


@pytest.mark.slow
def test_reweighting_under_vmap_and_grad(gaussian):
    def mean(shift):
        found = gaussian.reweight(lambda x: shift * x[0]).expect(lambda x: x[0])
        return found.value, found

    shifts = jnp.array([-0.3, 0.5, 5.0, np.nan])
    slopes, found = jax.jit(jax.vmap(jax.grad(mean, has_aux=True)))(shifts)
    np.testing.assert_array_equal(found.ok, [True, True, False, False])
    np.testing.assert_allclose(found.value[:2], shifts[:2], atol=1e-3)
    np.testing.assert_allclose(slopes[:2], 1, atol=0.01)
    assert jk.Flag.HEAVY_WEIGHTS in found[2].status and np.isnan(found.value[3])


@pytest.mark.slow
def test_a_ratio_that_grows_into_an_exponential_tail_is_covered_or_flagged():
    def log_gammas(p):
        return jnp.sum(2 * p - jnp.exp(p))

    for rng in map(np.random.default_rng, range(10, 13)):
        posterior = jk.from_draws(np.log(rng.gamma(2, size=(2000, 6))), log_gammas)
        with warnings.catch_warnings(action="ignore", category=jk.AccuracyWarning):
            evidence = posterior.reweight(lambda p: -1.1 * p[0]).log_evidence()
        assert abs(evidence.value - special.gammaln(0.9)) < 3 * evidence.stderr
        assert evidence.stderr < 0.051 or not evidence.ok
        with pytest.warns(jk.AccuracyWarning, match="HEAVY_WEIGHTS"):
            posterior.reweight(lambda p: -1.8 * p[0])
