import blackjax
import emcee
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from dense import close
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special, stats

import jaxkint as jk

N = 4000
LOG_ROOT_2PI = np.log(2 * np.pi) / 2


def normal(x):
    return -jnp.sum(x**2) / 2


def log_gamma(x):
    return jnp.sum(3 * x - jnp.exp(x))


def covers(result, truth, slack=1.0):
    return np.all(abs(result.value - truth) <= slack * (result.interval(0.99)[1] - result.value))


@pytest.fixture(scope="module")
def skewed():
    return jk.from_draws(np.log(np.random.default_rng(0).gamma(3, size=(N, 2))), log_gamma)


def test_means_tails_and_evidence_beat_the_plain_average(skewed):
    assert "calibration" in skewed.stages
    mean, tail = skewed.expect(jnp.exp), skewed.expect(lambda x: x > 1.5)
    np.testing.assert_allclose(mean.value, 3, atol=3e-4)  # the plain error is 3e-2
    assert covers(mean, 3)
    assert covers(tail, stats.gamma(3).sf(np.exp(1.5)))
    assert (tail.stderr < 0.5 * skewed.plain.expect(lambda x: x > 1.5).stderr).all()
    for evaluations, most in ((4096, 2e-3), (0, 6e-3)):
        evidence = skewed.log_evidence(jax.random.key(0), evaluations=evaluations)
        assert evidence.value == close(2 * np.log(2), abs=most)
        assert covers(evidence, 2 * np.log(2))


def test_quantiles_summary_and_resampling(skewed):
    levels = np.array([0.05, 0.5, 0.95])
    result = skewed.quantile(lambda x: {"g": jnp.exp(x[0])}, levels)
    low, high = result.interval(0.999)
    assert np.all(
        (low["g"] < stats.gamma(3).ppf(levels)) & (stats.gamma(3).ppf(levels) < high["g"])
    )
    assert (result.stderr["g"] < 0.01).all()  # the plain errors are 0.02 to 0.08
    table = skewed.summary()
    assert list(table.index) == ["x[0]", "x[1]"]
    np.testing.assert_allclose(table["sd"], np.sqrt(special.polygamma(1, 3)), rtol=2e-3)
    np.testing.assert_allclose(table["plain_mean"], skewed.draws.mean(0))
    np.testing.assert_allclose(table["95%"], np.log(stats.gamma(3).ppf(0.95)), atol=0.02)
    again = skewed.resample(jax.random.key(1), 40_000)
    np.testing.assert_allclose(again.mean(0), special.digamma(3), atol=2e-3)


@pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
@given(st.floats(-6, 4), st.integers(0, 2**31))
@pytest.mark.slow
def test_answers_stay_in_their_range(skewed, threshold, seed):
    event = skewed.draws[:, 0] > threshold
    assert skewed.weights.min() >= 0
    assert 0 <= skewed.expect(event).value <= 1
    levels = np.sort(np.random.default_rng(seed).random(6))
    assert (np.diff(skewed.quantile(skewed.draws[:, 1] * event, levels).value) >= 0).all()


@pytest.mark.slow
def test_expect_is_pure(skewed):
    def moment(posterior, power):
        return posterior.expect(lambda x: jnp.exp(power * x[0])).value

    slopes = jax.jit(jax.vmap(jax.grad(moment, 1), (None, 0)))(skewed, jnp.array([0.0, 1.0]))
    np.testing.assert_allclose(slopes, [special.digamma(3), 3 * special.digamma(4)], rtol=1e-3)
    median = jax.jit(lambda q: skewed.quantile(lambda x: x[0], q).value)(0.5)
    assert median == close(skewed.quantile(lambda x: x[0], 0.5).value, rel=1e-4)


def test_smoothing_alone_from_stored_values(rng):
    errors = []
    for x in rng.normal(size=(8, N)):
        posterior = jk.from_draws(x, -(x**2) / 2)
        assert posterior.stages == ("smoothing",)
        errors.append(posterior.expect(x > 1).value - stats.norm.sf(1))
    assert np.sqrt(np.mean(np.square(errors))) < 1.5e-3  # the plain error is 5.8e-3
    assert jk.from_draws(x, normal, calibrate=False).stages == ("smoothing",)
    assert jk.from_draws(x, normal, calibrate=False, smooth=False).stages == ()


def test_real_blackjax_chains():
    sampler = blackjax.nuts(lambda p: log_gamma(p["a"]), 0.4, jnp.ones(2))

    def step(state, key):
        state = sampler.step(key, state)[0]
        return state, state.position

    draws = jax.lax.scan(
        step, sampler.init({"a": jnp.ones(2)}), jax.random.split(jax.random.key(0), 2500)
    )[1]
    chains = [{"a": draws["a"][:1500]}, {"a": draws["a"][1500:]}]
    posterior = jk.from_draws(chains, lambda p: log_gamma(p["a"]))
    assert posterior.weights.shape == (2500,)
    np.testing.assert_allclose(posterior.expect(lambda p: jnp.exp(p["a"])).value, 3, atol=1e-3)


def test_a_thinned_flat_ensemble_and_an_antithetic_chain_pass_the_checks(rng):
    def series(correlation, shape):
        noise = rng.normal(size=shape) * np.sqrt(1 - correlation**2)
        return signal.lfilter([1], [1, -correlation], noise, axis=0)[50:]

    def ok(x):
        return jk.from_draws(x.reshape(-1, 2), normal, smooth=False, calibrate=False).ok

    assert all(ok(series(0.7, (250, 16, 2))) for _ in range(6))
    assert ok(series(-0.85, (N, 2)))


@pytest.mark.slow
def test_real_emcee_run_in_every_layout(rng):
    def log_density(x):
        return np.sum(3 * x - np.exp(x))

    sampler = emcee.EnsembleSampler(16, 2, log_density)
    sampler.random_state = np.random.RandomState(0).get_state()  # noqa: NPY002
    sampler.run_mcmc(rng.normal(1, 0.5, (16, 2)), 1200)
    results = [
        jk.from_draws(sampler.get_chain(discard=200, flat=flat), density).log_evidence(0)
        for flat, density in [
            (False, sampler.get_log_prob(discard=200)),
            (True, sampler.get_log_prob(discard=200, flat=True)),
            (False, log_density),
        ]
    ]
    assert all(covers(r, 2 * np.log(2)) and r.stderr < 0.02 for r in results)


@pytest.mark.slow
def test_a_sticky_chain_has_an_honest_error_bar(rng):
    covered = []
    for _ in range(20):
        chain = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(1100, 2)), axis=0)[100:]
        x = np.repeat(chain, rng.geometric(0.2, 1000), axis=0)[:N]
        result = jk.from_draws(x, normal, smooth=False).expect(lambda p: jnp.cos(2 * p))
        covered.append(abs(result.value - np.exp(-2)) < 2.15 * result.stderr)
        assert result.ok.all()
        assert (result.stderr < 0.02).all()  # the plain error is 4e-2
    assert np.mean(covered) >= 0.85


@pytest.mark.parametrize(
    ("d", "distance", "small", "visits"),
    [(2, 12, 0.2, 0.5), (8, 6, 0.2, 0.5), (3, 9, 0.01, 0.01), (3, 9, 0.01, 0.5)],
)
@pytest.mark.parametrize("stored", [False, True])
def test_modes_get_their_true_masses(d, distance, small, visits, stored, rng):
    centre = np.resize([1, -1], d) * distance / np.sqrt(d)

    def log_density(x):
        return jnp.logaddexp(np.log(1 - small) + normal(x), np.log(small) + normal(x - centre))

    # One chain, which leaves for the small mode and comes back.
    x = rng.normal(size=(N, d)) + centre * np.roll(np.arange(N) < visits * N, 333)[:, None]
    posterior = jk.from_draws(x, jax.vmap(log_density)(x) if stored else log_density, smooth=False)
    mass = posterior.expect(lambda p: p @ centre > distance**2 / 2)
    truth = small + (1 - 2 * small) * stats.norm.sf(distance / 2)
    assert "modes" in posterior.stages
    assert mass.value == close(truth, abs=0.005)
    assert covers(mass, truth)
    assert covers(posterior.log_evidence(0), d * LOG_ROOT_2PI)


@pytest.mark.parametrize("d", [1, 3, 10])
def test_evidence_of_concentric_modes(d, rng):
    def log_density(x):
        return jnp.logaddexp(normal(x), normal(x / 0.05) - d * np.log(0.05))

    x = rng.normal(size=(N, d)) * np.where(rng.random((N, 1)) < 0.5, 1, 0.05)
    posterior = jk.from_draws(x, log_density)
    # For some keys no new point falls where the two modes overlap.
    for evidence in map(posterior.log_evidence, range(4)):
        assert covers(evidence, np.log(2) + d * LOG_ROOT_2PI)
        assert evidence.stderr < 0.05


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "density", [lambda x: -normal(x), lambda x: normal(x) + 0.1 * x[0], lambda x: normal(x / 1.1)]
)
def test_a_density_that_is_not_the_draws_is_flagged(density, stored, rng):
    x = rng.normal(size=(N, 3))
    with pytest.warns(jk.AccuracyWarning, match="MISMATCH"):
        assert not jk.from_draws(x, jax.vmap(density)(x) if stored else density).ok


@pytest.mark.parametrize("kind", ["wall", "cut", "stored"])
def test_an_undeclared_edge_falls_back_and_a_declared_one_does_not(kind, rng):
    law = stats.truncnorm(-2.5, np.inf)
    x = np.c_[law.rvs(N, random_state=rng), rng.normal(size=N)]
    density = {
        "wall": lambda p: jnp.where(p[0] > -2.5, normal(p), -jnp.inf),
        "cut": normal,
        "stored": -np.sum(x**2, axis=1) / 2,
    }[kind]
    with pytest.warns(jk.AccuracyWarning, match="edge"):
        np.testing.assert_allclose(jk.from_draws(x, density).weights, 1 / N)
    declared = jk.from_draws(x, density, bounds=([-2.5, None], None))
    mean = declared.expect(lambda p: p[0])
    assert covers(mean, law.mean()) and mean.stderr < (8e-3 if kind == "stored" else 5e-4)
    assert covers(declared.log_evidence(0), 2 * LOG_ROOT_2PI + stats.norm.logsf(-2.5))


@pytest.mark.slow
def test_values_of_a_parameter_with_mass_at_its_bound_are_covered():
    law, covered = stats.truncnorm(-2.5, np.inf), []
    for rng in map(np.random.default_rng, range(10)):
        x = np.c_[law.rvs(N, random_state=rng), rng.normal(size=N)]
        posterior = jk.from_draws(x, normal, bounds=([-2.5, None], None))
        covered.append(covers(posterior.expect(x[:, 0]), law.mean()))
    assert sum(covered) >= 9


def test_the_error_of_values_counts_a_tail_that_the_draws_did_not_reach(rng):
    # About one sample of 200 in twenty ends as short as these, so they miss by about two bars.
    law, errors = stats.gumbel_r(), []
    truth = law.expect(lambda t: np.logaddexp(0, 2 * t), lb=-5)
    for x in law.ppf(rng.uniform(0, 1 - 3 / 200, size=(10, 200))):
        scores = np.exp(-x) - 1
        mean = jk.from_draws(x, law.logpdf(x), scores=scores).expect(np.logaddexp(0, 2 * x))
        errors.append(abs(mean.value - truth) / mean.stderr)
    assert 0.3 < np.median(errors) < 2.5


def test_bounds_on_both_sides_and_a_table(rng):
    table = pd.DataFrame({"p": rng.beta(1, 3, N), "loss": -rng.exponential(size=N)})
    posterior = jk.from_draws(
        table,
        lambda row: 2 * jnp.log1p(-row["p"]) + row["loss"],
        bounds=({"p": 0}, {"p": 1, "loss": 0}),
    )
    np.testing.assert_allclose(
        posterior.summary().loc[["p", "loss"], "mean"], [0.25, -1], rtol=2e-3
    )
    assert posterior.expect(lambda row: row["p"]).value == close(0.25, rel=2e-3)
    assert posterior.log_evidence(0).value == close(-np.log(3), abs=4e-3)


def test_a_far_origin_costs_nothing(rng):
    posterior = jk.from_draws(1e8 + rng.normal(size=N), lambda x: normal(x - 1e8))
    assert posterior.expect(lambda x: (x - 1e8) ** 2).value == close(1, rel=1e-4)
    assert posterior.summary()["mean"].item() == close(1e8, abs=1e-4)


def test_a_moment_without_a_variance_is_flagged(rng):
    posterior = jk.from_draws(rng.standard_t(2.5, N), lambda x: -1.75 * jnp.log1p(x**2 / 2.5))
    assert covers(posterior.expect(lambda x: abs(x) < 1), 1 - 2 * stats.t(2.5).sf(1))
    with pytest.warns(jk.AccuracyWarning, match="HEAVY_TAIL"):
        posterior.expect(lambda x: x**2)


@pytest.mark.parametrize("d", [2, 10])
def test_stored_evidence_on_a_funnel(d, rng):
    scale = 1.5 * rng.normal(size=(N, 1))
    x = np.c_[scale, np.exp(scale) * rng.normal(size=(N, d - 1))]
    values = stats.norm.logpdf(scale[:, 0], 0, 1.5) + stats.norm.logpdf(
        x[:, 1:], 0, np.exp(scale)
    ).sum(1)
    evidence = jk.from_draws(x, values).log_evidence(0)
    assert evidence.ok and covers(evidence, 0)


@pytest.mark.slow
def test_a_hierarchy_of_a_hundred_parameters(rng):
    def log_density(p):
        return -(p[-1] ** 2) / 0.18 + log_gamma(p[:-1] - p[-1])

    shift = 0.3 * rng.normal(size=(N, 1))
    x = np.c_[np.log(rng.gamma(3, size=(N, 99))) + shift, shift]
    posterior = jk.from_draws(x, log_density)
    centre, grid = special.digamma(3), 0.3 * stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    for fn, truth, gain in [
        (lambda p: p[:-1], centre, 5),
        (lambda p: (p[:-1] - centre) ** 2, special.polygamma(1, 3) + 0.09, 5),
        (lambda p: p[:-1] > 2, stats.gamma(3).sf(np.exp(2 - grid)).mean(), 4),
        (np.sin(40 * x) > 0, 0.5, 0.9),
    ]:
        ours, plain = posterior.expect(fn), posterior.plain.expect(fn)
        assert gain * np.linalg.norm(ours.value - truth) < np.linalg.norm(plain.value - truth)
        assert 0.6 < np.std((ours.value - truth) / ours.stderr) < 1.4
    assert covers(posterior.log_evidence(), 99 * np.log(2) + np.log(0.3) + LOG_ROOT_2PI)


def test_a_hundred_thousand_draws_are_smoothed_on_cells(rng):
    x = rng.normal(size=(100_000, 2))
    posterior = jk.from_draws(x, normal, calibrate=False)
    tail = posterior.expect(x[:, 0] > 1)
    assert posterior.stages == ("smoothing",)
    assert covers(tail, stats.norm.sf(1))
    assert tail.stderr < 4e-4  # the plain error is 1.2e-3


def test_unmixed_chains_are_flagged(rng):
    with pytest.warns(jk.AccuracyWarning, match="UNMIXED"):
        jk.from_draws(signal.lfilter([0.0447], [1, -0.999], rng.normal(size=N)), normal)


@pytest.mark.parametrize(
    ("draws", "density", "options", "message"),
    [
        (np.arange(50.0), np.where(np.arange(50) == 7, -np.inf, 0), {}, "index 7"),
        (np.arange(50.0), lambda x: jnp.log(x), {}, "index 0"),
        (np.arange(50.0), np.zeros(49), {}, "49 values.*50 draws"),
        (np.arange(50.0), lambda x: jnp.ones(3) * x, {}, "one number"),
        (np.arange(50.0), normal, {"bounds": (2, 99)}, "2 draws lie outside"),
        (np.ones((2, 500)), normal, {}, "transpose"),
        ({"a": np.arange(50.0), "b": np.ones(50)}, np.zeros(50), {}, "'b' of draws is constant"),
    ],
)
def test_bad_input_is_refused_by_name(draws, density, options, message):
    with pytest.raises(ValueError, match=message):
        jk.from_draws(draws, density, **options)


def test_compare():
    def evidence(value, stderr, code=0):
        return jk.Estimate(np.float64(value), np.float64(stderr), jk.Status(np.int32(code)), 7)

    table = jk.compare({"<b>": evidence(-10, 0.03), "best": evidence(-10 + np.log(3), 0.04)})
    assert list(table.index) == ["best", "<b>"]
    np.testing.assert_allclose(table[["probability", "bayes_factor"]], [[0.75, 1], [0.25, 1 / 3]])
    np.testing.assert_allclose(table["log_bayes_factor_stderr"], [0, 0.05])
    np.testing.assert_allclose(table["probability_stderr"], 0.05 * 0.75 * 0.25)
    assert "<b>" not in table._repr_html_()
    weighted = jk.compare({"a": evidence(0, 0), "b": evidence(0, 0)}, prior={"a": 1, "b": 4})
    assert weighted.loc["b", "probability"] == close(0.8, rel=1e-9)
    with pytest.warns(jk.AccuracyWarning, match="IMPROPER.*'b'"):
        flagged = jk.compare({"a": evidence(0, 0.1), "b": evidence(1, 0.1, jk.Flag.IMPROPER)})
    assert not flagged["ok"].any()
