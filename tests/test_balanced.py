import functools

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from scipy.stats import norm
from sklearn.datasets import load_breast_cancer

import jaxkint as jk
from jaxkint.weights.passes import balance

N = 1000
integrate = functools.partial(jk.integrate, method=jk.Balanced())


def bump(point):
    """Its integral is 1 in any dimension."""
    return jnp.prod(jax.scipy.stats.norm.pdf(point, 0.1, 0.5))


def covers(result, truth):
    low, high = result.interval()
    return low <= truth <= high


DESIGNS = {
    "gaussian": lambda rng, d: rng.normal(size=(N, d)),
    "heavy tails": lambda rng, d: rng.standard_cauchy((N, d)),
    "far cluster": lambda rng, d: rng.normal(size=(N, d)) + 1e3 * (rng.random((N, 1)) < 0.3),
    "outlier": lambda rng, d: np.r_[rng.normal(size=(N - 1, d)), np.full((1, d), 1e30)],
    "rounded": lambda rng, d: rng.normal(size=(N, d)).round(1),
    "repeated": lambda rng, d: np.repeat(rng.normal(size=(N, d)), rng.geometric(0.6, N), 0)[:N],
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("d", "most"), [(1, 2e-4), (2, 2e-3)])
@pytest.mark.parametrize(
    "integrate", [integrate, pytest.param(jk.integrate, marks=pytest.mark.slow)]
)
def test_accurate_with_honest_intervals(design, d, most, integrate, rng):
    results = [integrate(bump, DESIGNS[design](rng, d)) for _ in range(20)]
    rmse = np.sqrt(np.mean([(r.value - 1) ** 2 for r in results]))
    assert rmse < most  # importance sampling: 2e-2 and 4e-2
    assert np.mean([covers(r, 1) for r in results]) >= 0.9
    assert np.median([r.stderr for r in results]) < 2 * most


@pytest.mark.parametrize(("d", "most"), [(2, 1e-5), (3, 1e-4)])
def test_sine_on_the_cube(d, most, rng):
    truth = (((np.exp(3j / d) - 1) / (3j / d)) ** d).imag
    for x in rng.random((5, N, d)):
        assert integrate(np.sin(3 * x.mean(1)), x, bounds=(0, 1)).value == close(truth, abs=most)


def test_the_passes_follow_their_formula(rng, double):
    x, h = rng.normal(size=(60, 1)), 0.4
    matrix = np.exp(-(((x - x.T) / h) ** 2) / 2) / np.sqrt(2 * np.pi)
    first, ones = 1 / matrix.sum(1), np.ones((60, 1))
    offsets = (matrix @ (first * x[:, 0]) / (matrix @ first) - x[:, 0]) / h
    rate, change, previous = 1 / (1 + (4 * offsets) ** 4), 0, 0
    for t in range(1, 24):
        ahead = change + (t - 1) / (t + 2) * (change - previous)
        step = -np.log(matrix @ (first * np.exp(ahead)))
        change, previous = ahead + rate * step - 0.08 * (1 - rate) * ahead, change
    found = balance(jk.Gaussian(), lambda u: matrix @ u, x, h * ones, ones, ones[:, 0], 0 * x, 24)
    np.testing.assert_allclose(found.weights[:, 0], first * np.exp(change), rtol=1e-8)


def test_the_weights_integrate_each_kernel_far_better_than_the_first_pass(rng):
    x, h = rng.normal(size=(N, 2)), 0.35
    kernels = dense.matrix(x, h)[(x**2).sum(1) < 1.5**2]
    balanced, first = (
        abs(kernels @ jk.quadrature(x, bandwidth=h, method=method).weights - 1).max()
        for method in (jk.Balanced(), jk.PlugIn())
    )
    assert balanced < 0.02
    assert first > 5 * balanced


@pytest.mark.parametrize(
    "integrate", [integrate, pytest.param(jk.integrate, marks=pytest.mark.slow)]
)
def test_noise_in_the_values_is_in_the_error_bar(integrate, rng):
    for digits in (2, 9):
        samples = rng.random((60, N)).round(digits)
        results = [integrate(x + rng.normal(size=N), x, bounds=(0, 1)) for x in samples]
        assert np.mean([covers(r, 0.5) for r in results]) >= 0.9
        assert np.std([r.value for r in results]) < 1.6 / np.sqrt(N)


def test_half_line_and_points_outside_it(rng):
    x = rng.normal(size=N)
    rule = jk.quadrature(x, bounds=(0, np.inf))
    assert rule.integrate(lambda t: jnp.sqrt(t) ** 2 * jnp.exp(-2 * t**2)).value == close(
        0.25, rel=2e-3
    )
    assert (rule.weights[x < 0] == 0).all()
    assert (rule.weights[x > 0] > 0).all()


@pytest.mark.parametrize("name", ["gaussian4", "epanechnikov", "rectangular", "radial"])
def test_other_kernels(name, rng):
    result = integrate(bump, rng.normal(size=(N, 2)), kernel=dense.KERNELS[name][0])
    assert result.value == close(1, abs=0.01)
    assert covers(result, 1)


def test_a_given_bandwidth_is_balanced_even_as_a_matrix_against_a_corner(rng):
    x, scale = abs(rng.normal(size=(N, 2))), np.array([[0.25, 0], [0.1, 0.2]])
    rule = jk.quadrature(x, bounds=(0, np.inf), bandwidth=scale)
    np.testing.assert_allclose(rule.bandwidth, scale, rtol=1e-6)
    assert rule.integrate(bump).value == close(norm.cdf(0.2) ** 2, rel=3e-3)


@pytest.mark.slow
def test_order_and_units_do_not_matter(rng, double):
    x = rng.normal(size=(N, 2)) @ [[1, 0.5], [0, 1]]
    values = np.asarray(jax.vmap(bump)(x))
    base, order = integrate(values, x), np.argsort(values)
    for other, factor in [
        (integrate(values[order], x[order]), 1),
        (integrate(values, x[:, ::-1]), 1),
        (integrate(values, x * [3e-9, 7e4] + [0, 1e6]), 21e-5),
        (integrate(np.tile(values, 2), np.tile(x, (2, 1))), 1),
    ]:
        assert other.value == close(factor * base.value, rel=1e-9)
        assert other.stderr == close(factor * base.stderr, rel=1e-5)


def test_one_rule_serves_arrays_pytrees_and_complex_values(rng):
    x = rng.random(N)
    rule = jk.quadrature(x, bounds=(0, 1))
    result = rule.integrate(lambda t: {"powers": t ** jnp.arange(3), "wave": jnp.exp(1j * t)})
    np.testing.assert_allclose(result.value["powers"], [1, 1 / 2, 1 / 3], rtol=1e-5)
    np.testing.assert_allclose(result.value["wave"], (np.exp(1j) - 1) / 1j, rtol=1e-5)
    assert result.ok
    assert rule.weights @ x == close(rule.integrate(x).value, rel=1e-5)


@pytest.mark.parametrize("integrate", [integrate, jk.integrate])
@pytest.mark.parametrize(
    "phi", [lambda t: 1.0, lambda t: 1 / (1 + t**2), lambda t: jnp.exp(-(t**2) / 8)]
)
def test_mass_beyond_the_sample_is_flagged_with_one_warning(phi, integrate, rng):
    with pytest.warns(jk.AccuracyWarning, match="edge") as caught:
        assert not integrate(phi, rng.normal(size=N)).ok
    assert [w.filename for w in caught] == [__file__]


@pytest.mark.parametrize("integrate", [integrate, jk.integrate])
def test_an_integrand_that_no_point_sees_is_flagged(integrate, rng):
    with pytest.warns(jk.AccuracyWarning, match="UNSEEN"):
        integrate(lambda t: t > 9, rng.normal(size=N))


@pytest.mark.parametrize("d", [12, 60])
@pytest.mark.parametrize("integrate", [integrate, jk.integrate])
def test_too_many_dimensions_are_flagged_quoting_n_and_d(d, integrate, rng):
    with pytest.warns(jk.AccuracyWarning, match=f"n = 200, d = {d}"):
        integrate(lambda p: jnp.exp(-p @ p / 2), rng.normal(size=(200, d)))


def test_vmap_spoils_only_the_bad_elements(rng):
    x = rng.normal(size=(4, N, 2)).astype(np.float32)
    x[1, 5, 0], x[2, :, 1] = np.nan, 3 * x[2, :, 0]
    results = jax.jit(jax.vmap(lambda x: integrate(bump, x)))(x)
    assert results.ok.tolist() == [True, False, False, True]
    assert np.isnan(results.value[1:3]).all()
    assert jk.Flag.NOT_FINITE in results.status[1]
    assert jk.Flag.DEGENERATE in results.status[2]
    assert results.value[3] == close(integrate(bump, x[3]).value, rel=1e-5)


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.slow
def test_gradients_match_finite_differences(bounded, rng, double):
    x = rng.uniform(-2, 2, (120, 2))
    direction = rng.normal(size=x.shape)

    @jax.jit
    def estimate(x, side):
        return integrate(bump, x, bounds=(-side, side) if bounded else None).value

    in_x, in_side = jax.jit(jax.grad(estimate, (0, 1)))(x, 2.01)
    change = estimate(x + 1e-7 * direction, 2.01 + 1e-7) - estimate(
        x - 1e-7 * direction, 2.01 - 1e-7
    )
    assert np.sum(in_x * direction) + in_side == close(change / 2e-7, rel=1e-4)


def test_near_sizes_share_one_compilation(rng, monkeypatch):
    jk.quadrature(rng.normal(size=N))
    monkeypatch.setattr(jk.Balanced, "rule", None)
    assert jk.quadrature(rng.normal(size=N + 7)).weights.shape == (N + 7,)


def test_real_measurements():
    table = load_breast_cancer(as_frame=True).data[["mean radius", "mean texture"]]

    def density(row):
        pdf = jax.scipy.stats.norm.pdf
        return pdf(row["mean radius"], 13.5, 1.5) * pdf(row["mean texture"], 19, 2.5)

    result = integrate(density, table)
    assert result.value == close(1, abs=0.01)
    assert covers(result, 1)
