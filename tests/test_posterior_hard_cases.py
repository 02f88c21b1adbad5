"""Densities and draws on which an answer can look sure and be wrong."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from scipy import special, stats
from test_posterior_draws import LOG_ROOT_2PI, covers, log_gamma, normal

import jaxkint as jk
from jaxkint.posterior.cuts import has_stray_mode

N = 2000


def on_grid(log_density, low, high, rng):
    """Exact draws from a density of one number, its mean, and its log integral."""
    edges = np.linspace(low, high, 200_001)
    grid = (edges[1:] + edges[:-1]) / 2
    mass = np.exp(np.asarray(jax.vmap(log_density)(grid), float))
    draws = np.interp(rng.random(N), np.r_[0, mass.cumsum()] / mass.sum(), edges)
    return draws, mass @ grid / mass.sum(), np.log(mass.sum() * (edges[1] - edges[0]))


def change_point(a, height):
    times = (np.arange(20) + 0.5) / 20
    y = height * (times > 0.5) + np.random.default_rng(1).normal(size=20)
    return normal(y - jnp.where(times > a, height, 0))


@pytest.mark.parametrize(
    ("log_density", "bounds"),
    [
        (lambda a: change_point(a, 0.3), (0, 1)),
        (lambda a: change_point(a, 2.0), (0, 1)),
        (lambda a: normal(a) - (a > 1.7), None),
        (lambda a: normal(a) - 0.01 * (a > 0.2), None),
        (lambda a: normal(a) + jax.lax.stop_gradient(0.06 * a), None),
    ],
    ids=["change point", "strong change", "step", "tiny step", "stop_gradient"],
)
def test_values_win_where_the_gradient_misses_part_of_the_density(log_density, bounds, rng):
    x, mean, log_mass = on_grid(log_density, *(bounds or (-8, 8)), rng)
    posterior = jk.from_draws(x, log_density, bounds=bounds, smooth=False)
    assert posterior.stages == () or abs(posterior.weights @ x - mean) < 0.005
    assert covers(posterior.expect(x), mean)
    assert covers(posterior.expect(lambda a: a), mean)
    assert posterior.expect(lambda a: a).stderr < posterior.plain.expect(x).stderr / 3
    assert covers(posterior.log_evidence(), log_mass)


def two_modes(x):
    return jnp.logaddexp(normal(x - 6 * np.eye(len(x))[0]), normal(x + 6 * np.eye(len(x))[0]))


@pytest.mark.parametrize(("d", "visits", "stored"), [(1, 2, False), (1, 7, True), (10, 9, False)])
def test_a_mode_of_a_few_draws_is_flagged(d, visits, stored, rng):
    x = rng.normal(size=(N, d))
    x[:, 0] += np.where((np.arange(N) - 700) % N < visits, -6, 6)
    with pytest.warns(jk.AccuracyWarning, match="MODES"):
        jk.from_draws(x, jax.vmap(two_modes)(x) if stored else two_modes, smooth=False)


@pytest.mark.parametrize("weight", [0.004, 0.5])
def test_a_small_mode_that_is_visited_often_is_flagged_only_if_starved(weight, rng):
    def log_density(x):
        return np.logaddexp(-(x[0] ** 2) / 2, np.log(weight) - (x[0] - 12) ** 2 / 2)

    x = rng.normal(size=(1, 10_000)) + 12 * (rng.random(10_000) < 0.004)
    assert has_stray_mode(x, x, log_density(x), log_density) == (weight == 0.5)


@pytest.mark.parametrize("joined", [False, True])
def test_chains_that_never_cross_are_flagged_and_still_reweighted(joined, rng):
    x = rng.normal(size=(4, 600, 1)) + np.array([6, 6, -6, 6])[:, None, None]
    with pytest.warns(jk.AccuracyWarning, match="no chain crosses"):
        posterior = jk.from_draws(x.reshape(-1, 1) if joined else x, two_modes, smooth=False)
    assert posterior.weights @ (x.ravel() > 0) == close(0.5, abs=1e-3)


def test_two_modes_under_a_huge_float32_density(rng):
    share, m = special.expit(0.8), 10**6
    x = np.where(rng.random(N) < 0.5, 2, -2) + rng.normal(size=N) / 4000
    x = x.astype(np.float32)
    posterior = jk.from_draws(
        x, lambda t: -m * 1.4189385 - m * (t * t - 4) ** 2 / 2 - (t - 0.2) ** 2 / 2, smooth=False
    )
    assert posterior.expect(x > 0).value == close(share, abs=1e-3)


@pytest.fixture(scope="module")
def gaussian():
    return jk.from_draws(np.random.default_rng(0).normal(size=(N, 2)), normal)


def test_events_that_are_always_or_never_seen_are_not_certain(gaussian):
    with pytest.warns(jk.AccuracyWarning, match="IMPRECISE"):
        assert covers(gaussian.expect(lambda x: x[0] < 4.2), stats.norm.cdf(4.2))
    with pytest.warns(jk.AccuracyWarning, match="UNSEEN"):
        assert covers(gaussian.expect(lambda x: x > 4.2), stats.norm.sf(4.2))
    assert covers(gaussian.expect(gaussian.draws[:, 0] < 4.2), stats.norm.cdf(4.2))
    assert gaussian.expect(lambda x: {"zero": 0 * x, "x": x}).ok
    assert gaussian.expect(lambda x: 2.5).stderr == 0


def test_noise_is_averaged_no_worse_than_plainly(gaussian, rng):
    noise = rng.normal(size=(N, 400))
    assert np.linalg.norm(gaussian.expect(noise).value) < 1.03 * np.linalg.norm(noise.mean(0))


def test_a_large_loss_past_the_draws_counts(gaussian):
    edge = gaussian.draws[:, 0].max() + 0.05
    loss = gaussian.expect(lambda x: x[1] + 1e4 * (x[0] > edge))
    assert covers(loss, 1e4 * stats.norm.sf(edge))


def test_quantiles_hold_their_error_bars_and_their_ties(gaussian):
    levels = np.linspace(0.05, 0.95, 19)
    smooth = gaussian.quantile(lambda x: x[0], levels)
    assert covers(smooth, stats.norm.ppf(levels)) and smooth.stderr.max() < 1e-3
    counts = gaussian.quantile(lambda x: jnp.floor(3 * x[0] + 0.3), levels)
    np.testing.assert_allclose(counts.value, np.floor(3 * stats.norm.ppf(levels) + 0.3), atol=1e-9)


def test_a_formula_that_is_undefined_past_the_draws_shows_a_wall(rng):
    with pytest.warns(jk.AccuracyWarning, match="WALL"):
        jk.from_draws(rng.exponential(size=N), lambda t: 0 * math.log(t) - t, smooth=False)


def test_the_derivative_of_a_quantile(gaussian):
    slope = jax.grad(lambda a: gaussian.quantile(lambda x: x[0] + a * x[1], 0.9).value)(1.0)
    assert slope == close(stats.norm.ppf(0.9) / np.sqrt(2), abs=0.02)
    slope = jax.grad(lambda q: gaussian.quantile(lambda x: x[0], q).value)(0.9)
    assert slope == close(1 / stats.norm.pdf(stats.norm.ppf(0.9)), rel=0.15)


def test_the_plain_evidence_owes_nothing_to_the_weights(gaussian):
    unweighted = jk.from_draws(gaussian.draws, normal, smooth=False, calibrate=False)
    np.testing.assert_array_equal(gaussian.plain.weights, 1 / N)
    assert gaussian.plain.log_evidence(3).value == unweighted.log_evidence(3).value


def test_the_variance_under_a_heavy_tail(rng):
    for x in rng.standard_t(8, size=(6, N)):
        posterior = jk.from_draws(x, lambda t: -4.5 * jnp.log1p(t * t / 8), smooth=False)
        assert posterior.summary()["sd"].item() == close(np.sqrt(4 / 3), rel=1e-4)


def test_curved_and_steep_densities_have_no_wall(rng):
    a = rng.normal(size=N)
    banana = np.c_[a, a * a + 0.3 * rng.normal(size=N)]
    posterior = jk.from_draws(banana, lambda x: normal(x[0]) - (x[1] - x[0] ** 2) ** 2 / 0.18)
    mean = posterior.expect(lambda x: x[1])
    assert covers(mean, 1) and mean.stderr < 0.016  # half of the plain error
    steep = np.log(rng.gamma(0.1, size=(N, 2)))
    posterior = jk.from_draws(steep, lambda x: jnp.sum(0.1 * x - jnp.exp(x)))
    np.testing.assert_allclose(posterior.expect(lambda x: x).value, special.digamma(0.1), atol=0.02)


def test_variational_draws_are_called_too_narrow(rng):
    with pytest.warns(jk.AccuracyWarning, match="MISMATCH.*too narrow") as caught:
        jk.from_draws(0.6 * rng.normal(size=(N, 2)), normal)
    assert "WALL" not in str(caught[0].message)


def test_many_modes_use_the_density_values_that_were_asked_for(rng):
    calls, centres = [], 10.0 * np.arange(5)

    def log_density(x):
        calls.append(x)
        return special.logsumexp(-((float(x) - centres) ** 2) / 2)

    posterior = jk.from_draws(
        rng.choice(centres, N) + rng.normal(size=N), log_density, smooth=False
    )
    assert posterior.expect(lambda x: x).value == close(20, abs=0.05)
    assert len(calls) < N + 4096 + 100
    calls.clear()
    assert covers(posterior.log_evidence(0, evaluations=1000), np.log(5) + LOG_ROOT_2PI)
    assert 900 < len(calls) <= 1000


def test_the_model_runs_at_full_precision(gaussian):
    asked = set()

    def log_density(x):
        asked.add(jax.config.jax_default_matmul_precision)
        return -x @ x / 2

    jk.from_draws(gaussian.draws, log_density, smooth=False).log_evidence(0)
    assert asked == {"highest"}


@pytest.mark.slow
def test_replicate_chains_under_jit_and_vmap(rng):
    def log_density(x, gap):
        return jnp.logaddexp(log_gamma(x), log_gamma(x - gap))

    def analyse(x, gap, key):
        posterior = jk.from_draws(x, lambda t: log_density(t, gap), smooth=False)
        return posterior.expect(jnp.exp), posterior.log_evidence(key)

    x, gaps = np.log(rng.gamma(3, size=(4, N))), np.array([0, 0, 9.0, 0])
    x[2] += 9 * (rng.random(N) < 0.3)
    x[3, 5] = np.nan
    keys = jax.random.split(jax.random.key(0), 4)
    mean, evidence = jax.jit(jax.vmap(analyse))(x, gaps, keys)
    np.testing.assert_array_equal(mean.ok, [True, True, False, False])
    np.testing.assert_allclose(mean.value[:2], 3, atol=5e-4)
    np.testing.assert_allclose(evidence.value[:2], np.log(4), atol=5e-4)
    assert jk.Flag.MODES in evidence.status[2]
    assert jk.Flag.NOT_FINITE in evidence.status[3] and np.isnan(evidence.value[3])


@pytest.mark.parametrize(("wide", "d", "stored"), [(True, 4, False), (False, 70, True)])
def test_every_kind_of_fit_can_be_traced(wide, d, stored):
    def analyse(x):
        density = jax.vmap(normal)(x) if stored else normal
        posterior = jk.from_draws(x, density, bounds=(-20, None))
        ends = posterior.quantile(lambda p: p[:2], [0.1, 0.9])
        return ends.value, posterior.log_evidence(0).stderr

    with jax.enable_x64(wide):
        ends, error = jax.eval_shape(analyse, jnp.zeros((1000, d)))
        assert (ends.shape, error.shape, ends.dtype) == ((2, 2), (), jnp.zeros(()).dtype)


def test_the_map_reaches_a_scale_parameters_tail_that_no_draw_entered(rng):
    y = stats.norm.ppf((np.arange(30) + 0.5) / 30) * 1.5

    def log_density(x):
        return x[0] + normal(jnp.exp(x[0])) + normal(x[1:]) + normal(y - jnp.exp(x[0]) * x[1:])

    logs = np.linspace(-14, 2, 20_001)
    variances = 1 + np.exp(2 * logs)
    mass = special.softmax(logs - variances / 2 - 15 * np.log(variances) - y @ y / 2 / variances)
    # A chain enters this tail in a few long visits, or not at all.
    t = np.interp(rng.uniform(0.002, 1, 4000), mass.cumsum(), logs)[:, None]
    spread = np.sqrt(1 + np.exp(2 * t))
    offsets = (np.exp(t) * y / spread + rng.normal(size=(4000, 30))) / spread
    posterior = jk.from_draws(np.c_[t, offsets], log_density)
    assert np.mean(posterior.fit.proposals[:, 0] < t.min()) == close(
        mass @ (logs < t.min()), rel=0.4
    )
    assert covers(posterior.expect(lambda x: x[0]), mass @ logs)
