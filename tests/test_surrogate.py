"""The default method of `integrate`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from scipy import stats
from scipy.stats import qmc

import jaxkint as jk
from jaxkint.integrals.surrogate import likelihood
from jaxkint.integrals.surrogate.closed_form import integrate_exactly
from jaxkint.integrals.surrogate.regression import Data, fit_values
from jaxkint.integrals.targets import Box

BOX = {"bounds": (0, 1)}
quiet = pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")


def right(result, truth):
    return abs(result.value - truth) <= 4 * result.stderr


def rmse(results, truth):
    return np.sqrt(np.mean([(result.value - truth) ** 2 for result in results]))


def fitted(x, values, box, groups, periodic):
    data = Data(x, np.ones(len(x), bool), groups, Box(*box), periodic, True, True, True)
    with np.errstate(all="ignore"):
        return fit_values(data, values, jk.Surrogate().size), data


def test_the_likelihoods_gradient_matches_finite_differences(rng):
    x, groups = np.c_[rng.random(80), rng.normal(size=80)], np.arange(80) // 8
    values = np.exp(np.sin(2 * np.pi * x[:, 0]) - x[:, 1] ** 2) + 0.05 * rng.normal(size=80)
    box = np.array([[0, -np.inf], [1, np.inf]])
    fit, _ = fitted(x, values, box, groups, (True, False))

    def at(vector):
        process = fit.process._replace(settings=likelihood._as_settings(vector))
        return likelihood._evaluate(process, fit.inputs, values[fit.rows], groups[fit.rows])

    start = likelihood._table(2)[0] + rng.uniform(0.1, 0.5, 17)
    start[-3:] = -5
    steps = 1e-5 * np.eye(17)
    slopes = [(at(start + step).deviance - at(start - step).deviance) / 2e-5 for step in steps]
    np.testing.assert_allclose(at(start).gradient, slopes, rtol=1e-4, atol=1e-5)


def test_the_integral_and_the_held_out_residuals_match_their_definitions(rng):
    x, groups = rng.random((60, 2)), np.arange(60) // 6
    values = np.sin(4 * x[:, 0] * x[:, 1]) + 0.01 * rng.normal(size=60)
    fit, data = fitted(x, values, np.array([[0.0, 0], [1, 1]]), groups, (False, False))
    nodes, weights = np.polynomial.legendre.leggauss(40)
    grid = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2) / 2 + 0.5
    shares, process = np.outer(weights, weights).ravel() / 4, fit.process
    assert integrate_exactly(fit, data.box).value == close(shares @ fit.predict(grid), rel=1e-8)
    prior = shares @ process.covariance(process.inputs(grid, shares > 0)) @ shares
    assert process.integrals(fit.inputs, process.chart.rule(data.box))[1] == close(prior, rel=1e-8)

    y, labels = (values[fit.rows] - fit.level) / fit.scale, groups[fit.rows]
    matrix = likelihood.with_noise(
        fit.process, fit.inputs, fit.process.covariance(fit.inputs), labels
    )
    for found, out in ((fit.held_out, np.arange(60) == 7), (fit.group_held_out, labels == 3)):
        predicted = matrix[out][:, ~out] @ np.linalg.solve(matrix[~out][:, ~out], y[~out])
        np.testing.assert_allclose(found[out], y[out] - predicted, rtol=1e-5)
        together = fit.held_out_together(np.flatnonzero(out))
        np.testing.assert_allclose(together, y[out] - predicted, rtol=1e-5)


SMOOTH = {
    "ridge": (lambda x: np.sin(x.sum(1)), lambda d: ((np.exp(1j) - 1) ** d / 1j**d).imag, 3e-4),
    "peak": (lambda x: 5 + np.exp(-4 * x).prod(1) * 4**5, lambda d: 5 + (-np.expm1(-4)) ** d, 1e-3),
    "fast": (lambda x: np.cos(40 * x[:, 0]), lambda d: np.sin(40) / 40, 1e-4),
}


@pytest.mark.parametrize(("name", "d"), [("ridge", 3), ("ridge", 6), ("peak", 5), ("fast", 1)])
def test_smooth_functions_in_a_box(name, d, rng):
    phi, truth, most = SMOOTH[name]
    results = [jk.integrate(phi(x), x, **BOX) for x in rng.random((8, 400, d))]
    assert rmse(results, truth(d)) < most  # the plain average: 2e-2 and more
    assert all(result.ok for result in results)
    assert sum(right(result, truth(d)) for result in results) >= 7
    assert np.median([result.stderr for result in results]) < 3 * most


@pytest.mark.parametrize(
    ("density", "most"),
    [
        (lambda x: stats.skewnorm(2, -0.5, 0.9).pdf(x).prod(1), 1e-3),
        (stats.multivariate_normal([0.1, 0.2], [[0.5, 0.3], [0.3, 0.4]]).pdf, 1e-6),
        (lambda x: 2 * stats.norm(0, 0.7).pdf(x).prod(1) * stats.norm.cdf(x @ [1, -2]), 1e-3),
        (stats.multivariate_t([0, 0], 0.4, df=12).pdf, 1e-3),
    ],
)
def test_open_domains(density, most, rng):
    results = [jk.integrate(density(x), x) for x in rng.normal(size=(5, 1000, 2))]
    assert rmse(results, 1) < most  # importance sampling: 2e-2
    assert all(result.ok and right(result, 1) for result in results)


@pytest.mark.parametrize("gap", [5, 10])
def test_two_peaks_in_two_clusters_are_left_to_the_weights(gap, rng):
    x = np.r_[rng.normal(0, 1, (700, 2)), rng.normal(gap, 0.4, (300, 2))]
    result = jk.integrate(
        stats.norm(0.2, 0.5).pdf(x).prod(1) + stats.norm(gap, 0.22).pdf(x).prod(1), x
    )
    assert result.ok
    assert result.value == close(2, abs=0.01)


@pytest.mark.parametrize(("power", "order"), [(1, -0.95), (3, -1.7)])
@pytest.mark.slow
def test_the_error_falls_faster_for_a_smoother_function(power, order, rng):
    # The plain average has the order -1/2 for both.
    sizes, truth = [64, 256, 1024], 2 / ((power + 1) * (power + 2))
    errors = [
        rmse(
            [jk.integrate(abs(x @ [1, -1]) ** power, x, **BOX) for x in rng.random((8, n, 2))],
            truth,
        )
        for n in sizes
    ]
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] < order


def test_an_exact_fit_needs_few_points(rng):
    x = rng.normal(size=(40, 3))
    result = jk.integrate(stats.norm(0, 0.5).pdf(x).prod(1), x)
    assert result.ok
    assert result.value == close(1, abs=1e-4)


def test_a_half_line_and_a_box_far_wider_than_the_sample(rng):
    x = rng.lognormal(size=(1000, 2))
    for upper in (None, 1000):
        result = jk.integrate(np.exp(-2 * x.sum(1)), x, bounds=(0, upper))
        assert result.ok
        assert result.value == close(0.25, rel=1e-4)


@pytest.mark.slow
def test_constants_are_exact_and_an_offset_changes_no_error(rng):
    x = rng.random((256, 10))
    y = np.exp(x[:, 0] * x[:, 1]) + x[:, 2]
    for method in (jk.Surrogate(), jk.Balanced()):
        one, base, moved = jk.integrate(np.c_[1 + 0 * y, y, y + 300], x, method=method, **BOX)
        assert one.value == close(1, abs=1e-6)
        assert one.stderr < 1e-6
        assert moved.value - 300 == close(base.value, abs=0.1 * base.stderr)
        assert moved.stderr == close(base.stderr, rel=0.1)


@pytest.mark.parametrize("method", [jk.Surrogate(), jk.Balanced()])
def test_tiny_and_huge_values(method, rng):
    x = rng.random((1000, 2))
    sizes = np.array([1, 1e-35, 1e-200, 1e200])
    result = jk.integrate(np.exp(x.sum(1))[:, None] * sizes, x, method=method, **BOX)
    np.testing.assert_allclose(result.value / sizes, (np.e - 1) ** 2, rtol=1e-5)
    assert (result.stderr > 0).all()


def test_float32_costs_only_its_rounding(rng):
    x = rng.random((300, 3)).astype(np.float32)
    result = jk.integrate(lambda p: jnp.exp(p.sum()), x, **BOX)
    assert result.value == close((np.e - 1) ** 3, rel=1e-6)


@pytest.mark.slow
def test_noise_does_not_lose_to_the_plain_average(rng):
    cases = [(x, rng.normal(size=256)) for x in rng.random((20, 256, 2))]
    plain = np.sqrt(np.mean([y.mean() ** 2 for _, y in cases]))
    assert rmse([jk.integrate(y, x, **BOX) for x, y in cases], 0) < plain / 0.9


@quiet
def test_sharp_cusps_on_a_sobol_design_do_not_lose_to_the_plain_average(rng):
    designs = [qmc.Sobol(6, rng=rng).random(256) for _ in range(20)]
    cases = [(x, abs(x - 0.3).prod(1) ** 0.5) for x in designs]
    truth = (2 / 3 * (0.3**1.5 + 0.7**1.5)) ** 6
    plain = np.sqrt(np.mean([(y.mean() - truth) ** 2 for _, y in cases]))
    assert rmse([jk.integrate(y, x, **BOX) for x, y in cases], truth) < plain / 0.9


@quiet
def test_points_that_are_thin_near_every_side(rng):
    for x in rng.beta(2, 2, (4, 300, 10)):
        values = ((x - 0.5) ** 4).sum(1) + 0.02 * rng.normal(size=300)
        assert right(jk.integrate(values, x, **BOX), 0.125)  # the plain average is near 0.054


def test_a_box_that_is_mostly_empty_is_flagged_unless_the_fit_is_close(rng):
    x = rng.beta(2, 2, (300, 30))
    with pytest.warns(jk.AccuracyWarning, match="UNREACHED"):
        jk.integrate(x.max(1), x, **BOX)
    assert jk.integrate(x.sum(1), x, **BOX).ok
    x = rng.random((300, 30))
    assert jk.integrate(x.max(1), x, **BOX).ok


@pytest.mark.parametrize(("levels", "d", "most"), [(5, 2, 1e-3), (7, 3, 1e-5), (4, 4, 3e-3)])
def test_a_full_grid(levels, d, most):
    x = np.stack(np.meshgrid(*[np.linspace(0, 1, levels)] * d), -1).reshape(-1, d)
    result = jk.integrate(np.exp(x.sum(1)), x, **BOX)
    assert result.ok
    assert result.value == close((np.e - 1) ** d, rel=most)
    assert right(result, (np.e - 1) ** d)


@pytest.mark.slow
def test_row_order_and_units_do_not_matter(rng):
    x = rng.random((600, 2))
    values = np.sqrt(0.1 + x[:, 0] * x[:, 1]) + 0.01 * rng.normal(size=600)
    base, order = jk.integrate(values, x, **BOX), np.argsort(values)
    for other, factor in [
        (jk.integrate(values[order], x[order], **BOX), 1),
        (jk.integrate(values, x[:, ::-1], **BOX), 1),
        (jk.integrate(values, 1e6 + x * [3e-3, 7], bounds=(1e6, [1e6 + 3e-3, 1e6 + 7])), 21e-3),
        (jk.integrate(np.tile(values, 2), np.tile(x, (2, 1)), **BOX), 1),
    ]:
        assert other.value / factor == close(base.value, abs=0.1 * base.stderr)
        assert other.stderr / factor == close(base.stderr, rel=0.1)


def hole(rng):
    x = rng.random((2000, 2))
    return x[((x - 0.5) ** 2).sum(1) > 0.04][:1000]


def curve(rng):
    t = rng.normal(size=1000)
    return np.c_[t, t * t - 1 + 0.01 * rng.normal(size=1000)]


def squares(x):
    return (x * x).sum(1)


HARD = {
    "pole": (lambda rng: rng.random((1000, 2)), lambda x: x[:, 0] ** -0.8, 5, BOX),
    "no integral": (lambda rng: rng.random((1000, 2)), lambda x: 1 / x[:, 0], np.inf, BOX),
    "hole": (hole, lambda x: 1 + np.exp(-squares(x - 0.5) / 0.02), 1 + np.pi / 50, BOX),
    "four levels": (
        lambda rng: np.c_[rng.integers(0, 4, 1000) / 3, rng.random(1000)],
        lambda x: 1 / (1 + 25 * (2 * x[:, 0] - 1) ** 2),
        np.arctan(5) / 5,
        BOX,
    ),
    "thin curve": (curve, lambda x: np.exp(-2 * squares(x)), np.pi / 2, {}),
    "power tail": (
        lambda rng: rng.normal(size=(1000, 2)),
        lambda x: (1 + 4 * squares(x)) ** -2,
        np.pi / 4,
        {},
    ),
}


@quiet
@pytest.mark.parametrize("name", HARD)
def test_what_the_sample_cannot_see_is_covered_or_flagged(name, rng):
    draw, phi, truth, options = HARD[name]
    for x in (draw(rng) for _ in range(5)):
        result = jk.integrate(phi(x), x, **options)
        assert not result.ok or right(result, truth)


def test_a_function_that_hides_a_region_is_flagged(rng):
    def sea(point):
        return (2 + point[0]) * (((point - 0.5) ** 2).sum() > 0.04)

    with pytest.warns(jk.AccuracyWarning, match="with region") as caught:
        jk.integrate(lambda point: jnp.sign(sea(point)), hole(rng), **BOX)
    assert [warning.filename for warning in caught] == [__file__]
    assert jk.integrate(sea, rng.random((1000, 2)), **BOX).ok


def test_pytrees_complex_values_and_many_outputs(rng):
    x, rates = rng.random(200), np.linspace(0.1, 5, 300)
    result = jk.integrate(lambda t: {"wave": jnp.exp(1j * t), "many": jnp.exp(t * rates)}, x, **BOX)
    assert result.ok
    np.testing.assert_allclose(result.value["wave"], (np.exp(1j) - 1) / 1j, rtol=1e-6)
    np.testing.assert_allclose(result.value["many"], np.expm1(rates) / rates, rtol=2e-6)


@pytest.mark.slow
def test_the_weights_sum_the_rows_that_the_model_was_not_fitted_to(rng):
    x = rng.random((1000, 2))
    y, method = abs(x[:, 0] - x[:, 1]), jk.Surrogate(points=64)
    result, few = jk.integrate(y, x, method=method, **BOX), jk.integrate(y[:64], x[:64], **BOX)
    assert right(result, 1 / 3)
    assert result.stderr < few.stderr / 3
    slope = jax.grad(lambda a: jk.integrate(a * y, x, method=method, **BOX).value)(1.0)
    assert slope == close(result.value, abs=0.1 * result.stderr)
    with pytest.raises(ValueError, match="points must be"):
        jk.Surrogate(points=3)
    with pytest.raises(TypeError, match="no weights"):
        jk.quadrature(x, method=method)


def test_many_noisy_rows_in_six_dimensions_all_count(rng):
    x = rng.beta(1, 1.2, (20_000, 6))
    values = x.sum(1) + rng.normal(size=len(x))
    result = jk.integrate(values, x, method=jk.Surrogate(points=256), **BOX)
    assert result.ok
    assert right(result, 3)
    assert result.stderr < 0.015  # the fitted rows alone: 0.07


@pytest.mark.slow
def test_jit_sums_many_rows_in_six_dimensions_as_an_eager_call_does(rng):
    x = rng.beta(1, 1.2, (3000, 6)).astype(np.float32)
    values = x.sum(1) + rng.normal(size=len(x)).astype(np.float32)

    def integral(values, x):
        return jk.integrate(values, x, method=jk.Surrogate(points=128), **BOX)

    eager, traced = integral(values, x), jax.jit(integral)(values, x)
    assert traced.value == close(eager.value, abs=0.1 * eager.stderr)


def test_derivatives_in_a_parameter(rng):
    x = rng.random((128, 2))

    def integral(a):
        return jk.integrate(lambda p: jnp.exp(a * p[0]) * p[1], x, **BOX).value

    assert jax.grad(integral)(1.0) == close(0.5, rel=1e-4)
    assert jax.grad(jax.grad(integral))(1.0) == close((np.e - 2) / 2, rel=1e-4)


@pytest.mark.slow
def test_jit_and_vmap_agree_with_an_eager_call_and_spoil_only_bad_elements(rng):
    x = rng.normal(size=(3, 128, 2)).astype(np.float32)
    x[1, 5, 0] = np.nan

    def integral(x):
        return jk.integrate(lambda p: jnp.exp(-p @ p) * (2 + jnp.tanh(p[0] * p[1])), x)

    results, eager = jax.jit(jax.vmap(integral))(x), integral(x[2])
    assert results.ok.tolist() == [True, False, True]
    assert np.isnan(results.value[1])
    assert jk.Flag.NOT_FINITE in results.status[1]
    assert results.value[2] == close(eager.value, abs=0.1 * eager.stderr)
    assert right(eager, 2 * np.pi)


@pytest.mark.slow
def test_derivatives_in_the_points_and_the_bounds(rng):
    x = rng.random((128, 2))

    def integral(x, side):
        return jk.integrate(lambda p: jnp.exp(p.sum()), x, bounds=(0, side)).value

    in_x, in_side = jax.jit(jax.grad(integral, (0, 1)))(x, 1.0)
    assert abs(in_x).max() < 1e-3  # holding the values instead would give 2e-2
    assert in_side == close(2 * np.e * (np.e - 1), rel=1e-4)


@quiet
@pytest.mark.slow
def test_a_pole_that_no_point_came_near_is_in_the_error_bar(rng):
    x = rng.random((520, 2))
    radii = np.hypot(*(x - 0.5).T)
    # One sample in twenty has no point this near.
    far = radii > (3 / 520 / np.pi) ** 0.5
    result = jk.integrate(1 / radii[far], x[far], bounds=(0, 1))
    assert result.stderr / 4 < abs(result.value - 4 * np.arcsinh(1)) < 2.5 * result.stderr


def test_a_sharp_peak_in_the_plane_is_not_left_to_the_products_polynomials(rng):
    x = rng.random((400, 2))
    result = jk.integrate(np.exp(-50 * ((x - 0.5) ** 2).sum(1)), x, bounds=(0, 1))
    assert result.value == close(np.pi / 50 * math.erf(50**0.5 / 2) ** 2, abs=5e-6)


@pytest.mark.slow
def test_the_models_guess_between_clusters_does_not_widen_the_weights_answer(rng):
    x = np.r_[rng.normal(0, 1, (1400, 2)), rng.normal(5, 0.4, (600, 2))]
    values = stats.norm.pdf(x, 0.2, 0.5).prod(1) + stats.norm.pdf(x, 5, 0.22).prod(1)
    result = jk.integrate(values, x)
    assert right(result, 2)
    assert result.stderr < 2 * jk.integrate(values, x, method=jk.Balanced()).stderr
