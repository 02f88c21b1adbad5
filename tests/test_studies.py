from importlib.metadata import version

import dense
import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from dense import close
from scipy import stats

import jaxkint as jk

matplotlib.use("Agg")
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def problem():
    return jk.catalogue(1)["bumps"]


@pytest.fixture(scope="module")
def data(problem):
    methods = {"_$paper$": jk.LeaveOneOut(), "oracle": jk.ImportanceSampling(problem.density)}
    return jk.study(
        KEY,
        problem,
        sizes=[128, 1024],
        bandwidths=[0.15, 0.3],
        replicates=30,
        methods=methods,
        terms=True,
    )


def test_a_study_is_equation_4_on_the_keys_samples(data, problem):
    x = problem.sample(jax.random.fold_in(jax.random.fold_in(KEY, 128), 5), 128)
    expected = np.mean(jax.vmap(problem.phi)(x) / dense.loo_density(x, 0.3)[:, None], axis=0) - 1
    found = data.sel(estimator="_$paper$", size=128, bandwidth=0.3, replicate=5)
    np.testing.assert_allclose(found.error, expected, atol=2e-6)
    assert found.sup_error.item() == close(abs(expected).max(), rel=1e-3)
    np.testing.assert_allclose(found.M + found.W + found.B + found.R, expected, atol=1e-5)


def test_results_do_not_depend_on_the_batching(data, problem):
    again = jk.study(KEY, problem, sizes=[128], bandwidths=[0.15, 0.3], replicates=10, batch_size=3)
    np.testing.assert_allclose(again.error[0, 0], data.error[0, 0, :, :10], atol=1e-6)


def test_importance_sampling_has_the_monte_carlo_rate(data):
    fit = jk.fit_rates(data).sel(estimator="oracle", bandwidth=0.3)
    assert 0.01 < fit.stderr < 0.1
    assert abs(fit.rate + 0.5) < 3 * fit.stderr
    assert jk.fit_rates(data, "B", along="bandwidth").rate.values == close([2, 2], abs=0.1)


@pytest.mark.slow
def test_a_users_problem_with_the_default_and_error_bars():
    own = jk.Problem(jnp.sin, dist.Uniform(0, jnp.pi), 2.0, (0, np.pi))
    result = jk.study(
        KEY,
        own,
        sizes=[200],
        replicates=4,
        methods=[jk.Balanced(), jk.MonteCarlo()],
        error_bars=True,
    )
    assert abs(result.error.sel(estimator="Balanced")).max() < 1e-4
    assert (abs(result.error) < 4 * result.stderr).all()


@pytest.fixture(scope="module")
def wide(problem):
    return jk.study(
        7,
        problem,
        sizes=[100, 400],
        bandwidths=[1.0, None, 0.5, 2.0],
        bandwidth_rate=0.25,
        replicates=6,
        methods=[jk.LeaveOneOut(), jk.ImportanceSampling(problem.density)],
        kernel=[jk.Gaussian(), jk.Gaussian(4)],
    )


@pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
def test_kernels_and_the_automatic_bandwidth_beside_a_sweep(wide, problem):
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(wide.seed), 400), 3)
    x, options = problem.sample(key, 400), {"method": jk.LeaveOneOut(), "bounds": problem.support}
    errors = wide.error.sel(estimator="LeaveOneOut", size=400, replicate=3)
    for label, order, given, h in [
        ("Gaussian(order=4)", 4, 0.5, 0.5 * 400**-0.25),
        ("Gaussian", 2, np.nan, None),
    ]:
        direct = jk.integrate(problem.phi, x, kernel=jk.Gaussian(order), bandwidth=h, **options)
        np.testing.assert_allclose(
            errors.sel(kernel=label, bandwidth=given), direct.value - 1, 1e-3, 1e-6
        )
    assert np.isfinite(jk.fit_rates(wide, along="bandwidth").rate).all()


def test_a_study_records_its_settings_and_survives_a_file(wide, tmp_path):
    wide.to_netcdf(tmp_path / "study.nc")
    stored = xr.load_dataset(tmp_path / "study.nc")
    xr.testing.assert_identical(stored, wide)
    assert (stored.seed, stored.bandwidth_rate, stored.version) == (7, 0.25, version("jaxkint"))
    assert stored.attrs["kernel"] == "Gaussian, Gaussian(order=4)"
    assert jax.random.wrap_key_data(np.uint32(stored.key)) == jax.random.key(7)


def test_legends_give_the_h_that_was_used_and_each_curve_once(wide, data):
    def labels(ax):
        return [text.get_text().split(":")[0] for text in ax.get_legend().get_texts()]

    ax = jk.plot.error_by_size(wide)
    assert labels(ax)[:2] == [
        "LeaveOneOut, Gaussian, h = 0.316 to 0.224",
        "LeaveOneOut, Gaussian, automatic h",
    ]
    assert labels(ax)[8:] == ["ImportanceSampling"]
    ax.figure.canvas.draw()
    assert not ax.get_legend().get_window_extent().overlaps(ax.get_window_extent())
    assert labels(jk.plot.error_by_bandwidth(wide))[-1] == "automatic bandwidth"

    ax = jk.plot.terms(data.sel(size=128))
    assert labels(ax) == ["M", "W", "B", "R", "total"]
    assert "slope 1.9" in ax.get_legend().get_texts()[2].get_text()
    rmse = np.sqrt((data.sup_error**2).mean("replicate")).sel(size=128, estimator="_$paper$")
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), rmse, rtol=1e-3)
    plt.close("all")


def test_risks_at_centres_with_two_columns_are_a_map(rng):
    x, centers = rng.normal(size=(500, 2)), np.array([[0, 0], [0.5, 0], [9, 9]])
    with pytest.warns(jk.AccuracyWarning):
        risk = jk.region_risk(x, x[:, 0] ** 2, centers, 0.5, method=jk.PlugIn())
    dots, crosses = jk.plot.region_risk(centers, risk).collections
    np.testing.assert_allclose(dots.get_array(), risk.value[:2])
    assert crosses.get_offsets().tolist() == [[9, 9]]
    with pytest.raises(ValueError, match="one estimate"):
        jk.plot.region_risk(centers, {"a": risk, "b": risk})
    plt.close("all")


@pytest.mark.parametrize(("name", "memory"), [("autoregression", 0.75), ("metropolis", 0.93)])
def test_the_chains_start_and_stay_in_their_stationary_law(name, memory):
    problem = jk.catalogue(1)[name]
    chains = jax.vmap(lambda key: problem.sample(key, 50))(jax.random.split(KEY, 4000))[..., 0]
    for points in (chains[:, 0], chains[:, -1]):
        assert (
            stats.kstest(problem.density.base_dist.base_dist.cdf(points), "uniform").pvalue > 0.01
        )
    assert np.corrcoef(chains[:, -2:].T)[0, 1] == close(memory, abs=0.02)


@pytest.mark.parametrize("d", [1, 2])
def test_the_catalogues_integrals(d):
    for problem in jk.catalogue(d).values():
        t = np.linspace(*(problem.support or (-4, 4)), 201)
        points = np.stack(np.meshgrid(*[t] * d), -1).reshape(-1, d)
        total = np.asarray(jax.vmap(problem.phi)(points), float).sum(0) * (t[1] - t[0]) ** d
        np.testing.assert_allclose(total, problem.integral, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [2.5]}, "whole"),
        ({"bandwidths": [0]}, "positive"),
        ({"terms": True}, "needs bandwidths"),
        ({"sizes": [10**7], "kernel": jk.Radial()}, "limit"),
    ],
)
def test_bad_studies_are_refused(problem, options, message):
    with pytest.raises(ValueError, match=message):
        jk.study(KEY, problem, **{"sizes": [50], **options})


@pytest.mark.parametrize(
    "sampler", [lambda key, n: jax.random.normal(key, (n // 2,)), lambda key, n: np.ones(n)]
)
def test_a_sampler_must_draw_n_points_from_its_key(sampler):
    with pytest.raises(ValueError, match=r"sampler\(key, 50\)"):
        jk.study(KEY, jk.Problem(jnp.cos, dist.Normal(), 1.0, sampler=sampler), sizes=[50])


def test_rules_of_thumb_and_the_theorems_rate(rng):
    x = rng.normal(size=(500, 2)) * [1, 100]
    spread = x.std(0, ddof=1)
    np.testing.assert_allclose(
        jk.select_bandwidth(x, "scott").bandwidth, spread * 500 ** (-1 / 6), rtol=1e-4
    )
    np.testing.assert_allclose(
        jk.select_bandwidth(x, "theorem", beta=3).bandwidth, spread * 500**-0.2, rtol=1e-4
    )
    assert jk.select_bandwidth(x[:, 0], "silverman").bandwidth == close(
        1.06 * spread[0] * 500**-0.2, rel=1e-3
    )
    with pytest.raises(ValueError, match="beta = 2 and d = 2"):
        jk.select_bandwidth(x, "theorem")


def test_likelihood_curve_edge_and_repeats(rng):
    x, grid = rng.normal(size=300), np.geomspace(0.1, 1.5, 8)
    curve = [-np.log(dense.loo_density(x, h)).mean() for h in grid]
    choice = jk.select_bandwidth(x, candidates=grid)
    np.testing.assert_allclose(choice.criterion - choice.criterion[0], curve - curve[0], atol=1e-4)
    assert choice.bandwidth == close(grid[np.argmin(curve)], rel=1e-6)
    assert jk.select_bandwidth(np.repeat(x, 3), candidates=grid).bandwidth == close(
        choice.bandwidth, rel=1e-6
    )
    with pytest.warns(jk.AccuracyWarning, match="edge"):
        assert not jk.select_bandwidth(x, candidates=grid * 20).ok


def test_gradient_search_finds_the_tilt(rng):
    x = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 300)
    choice = jk.select_bandwidth(x, shape="matrix")
    covariance = np.asarray(choice.bandwidth @ choice.bandwidth.T)
    assert covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]) > 0.6
    assert choice.descent.min() < choice.criterion.min() - 0.01


@pytest.mark.slow
def test_simulation_validation_beats_the_rule_of_thumb():
    problem, errors = jk.catalogue(1)["bump"], []
    options = {"method": jk.LeaveOneOut(), "bounds": problem.support}
    for key in jax.random.split(KEY, 10):
        x = problem.sample(key, 500)
        h = jk.select_bandwidth(x, phi=problem.phi, **options).bandwidth
        errors.append(
            [jk.integrate(problem.phi, x, bandwidth=b, **options).value - 1 for b in (h, None)]
        )
    selected, default = np.linalg.norm(errors, axis=0)
    assert selected < 0.7 * default


def test_bounds(rng):
    assert jk.bounds.hoeffding(200, 3, 0.1) == close(3 * np.sqrt(2 * np.log(20) / 200), rel=1e-6)
    ones = np.ones((400, 2))
    average = np.sqrt(2 / np.pi / 400)
    assert jk.bounds.rademacher(KEY, ones, 1) == close(
        2 * average + np.sqrt(2 * np.log(40) / 400), rel=0.03
    )
    h, log = 0.1, np.log(10)
    assert jk.bounds.theorem_shape(100, h, 2, 3) == close(h**3 + log, rel=1e-5)
    assert jk.bounds.remainder_shape(100, h, 2, 1) == close(h**2 + log, rel=1e-5)
    assert jk.bounds.degenerate_shape(101, h, 2) == close(log / 10, rel=1e-5)
    assert jk.bounds.empirical_process_shape(100, h, 2) == close(1e-3, rel=1e-5)
    with pytest.raises(ValueError, match="delta"):
        jk.bounds.hoeffding(200, 3, 95)


def test_plots_show_the_results_and_keep_text_as_text(data, rng):
    ax = plt.subplots()[1]
    assert jk.plot.error_by_bandwidth(data.sel(size=128), ax=ax) is ax
    rmse = np.sqrt((data.sup_error**2).mean("replicate")).sel(size=128)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], rmse, rtol=1e-5)
    label = ax.get_legend().get_texts()[0]
    assert (label.get_text(), label.get_parse_math()) == ("_$paper$", False)

    x, centers, odd = rng.normal(size=500), np.linspace(-1, 1, 3), r"$\nonsense{$"
    posterior = jk.from_draws({odd: x}, lambda p: -(p[odd] ** 2) / 2, smooth=False)
    for ax in (
        jk.plot.error_by_size(data),
        jk.plot.terms(data.sel(size=128)),
        jk.plot.weights(jk.quadrature({odd: x}, method=jk.PlugIn())),
        jk.plot.posterior(posterior),
        jk.plot.comparison(jk.compare({odd: posterior.log_evidence()})),
        jk.plot.region_risk(
            centers, {odd: jk.region_risk(x, x**2, centers, 0.2, method=jk.PlugIn())}
        ),
        jk.plot.risk_errors(centers, {odd: rng.normal(size=(9, 3))}),
    ):
        assert ax.get_xlabel()
        assert ax.get_ylabel()
        ax.figure.canvas.draw()
    plt.close("all")


def test_a_problem_that_cannot_be_computed_names_the_cause():
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        jk.study(KEY, jk.Problem(np.sin, dist.Uniform(0, 3), 2.0), sizes=[50])
    with pytest.raises(ValueError, match="too far from zero"):
        jk.study(KEY, jk.Problem(jnp.sin, dist.Normal(1.7e9, 90), 2.0), sizes=[50])
