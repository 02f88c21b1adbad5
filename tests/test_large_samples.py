import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxkint as jk
from jaxkint.sums import operator
from jaxkint.weights import balanced

N = 20_000


def awkward(rng, d):
    """Heavy tails, a far cluster and an outlier: no one lattice holds them."""
    x = rng.standard_t(2, (N, d))
    x[::3] += 500
    x[1] = 1e7
    return x


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.slow
def test_grid_matches_the_exact_sum(d, rng):
    weights = rng.random((N, 2))
    for x in (rng.normal(size=(N, d)), awkward(rng, d)):
        grid, exact = (jk.kernel_sum(x, 0.3, weights=weights, backend=b) for b in ("grid", "exact"))
        np.testing.assert_allclose(grid, exact, rtol=6e-3)
        assert np.linalg.norm(grid - exact) < 10.0 ** (d - 6.5) * np.linalg.norm(exact)


@pytest.mark.parametrize(("name", "tolerance"), [("gaussian4", 1e-4), ("epanechnikov", 5e-3)])
def test_grid_with_other_kernels_at_other_points(name, tolerance, rng):
    x, at, scale = rng.normal(size=(N, 2)), rng.normal(size=(50, 2)), [[0.5, 0], [0.2, 0.4]]
    sums = jk.kernel_sum(x, scale, at=at, kernel=dense.KERNELS[name][0], backend="grid")
    expected = dense.matrix(x, scale, name, at).sum(1)
    np.testing.assert_allclose(sums, expected, atol=tolerance * expected.max())


def test_grid_refuses_what_it_cannot_do(rng):
    with pytest.raises(ValueError, match="at most 3 dimensions"):
        jk.kernel_sum(rng.normal(size=(50, 4)), 1, backend="grid")
    with pytest.raises(ValueError, match="backend must be one of"):
        jk.kernel_sum([1, 2], 1, backend="fft")


@pytest.mark.slow
def test_grid_under_jit_vmap_and_grad(rng):
    x = jnp.asarray(rng.standard_t(2, 3000))

    def sweep(backend):
        def total(x, h):
            return jnp.log(jk.kernel_sum(x, h, backend=backend)).mean()

        return jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1)), (None, 0)))(
            x, jnp.array([0.1, 0.4])
        )

    for grid, exact in zip(*(jax.tree.leaves(sweep(b)) for b in ("grid", "exact")), strict=True):
        np.testing.assert_allclose(grid, exact, atol=5e-3 * abs(exact).max())


@pytest.mark.slow
def test_the_gradient_of_a_sweep_on_the_grid(rng):
    x = jnp.asarray(rng.standard_t(2, 1000))

    def slopes(backend):
        sweep = jax.vmap(lambda h: jnp.log(jk.kernel_sum(x, h, backend=backend)).mean())
        return jax.grad(lambda h: sweep(h).sum())(jnp.array([0.1, 0.4]))

    np.testing.assert_allclose(slopes("grid"), slopes("exact"), rtol=5e-3)


def test_small_leave_one_out_densities_stay_right_on_the_grid(rng, limits_of_a_cpu):
    x = rng.standard_t(4, (60_000, 2))
    assert operator.uses_grid("auto", jk.Gaussian(), len(x), len(x), 2)
    density = np.asarray(jk.loo_density(x, 0.2))
    rows = np.argsort(density)[np.r_[0:400:4, 400:60_000:600]]
    kernel = dense.matrix(x, 0.2, at=x[rows])
    kernel[np.arange(len(rows)), rows] = 0
    expected = kernel.sum(1) / (len(x) - 1)
    assert ((expected > 1e-30) & (expected < 1e-12)).any()
    np.testing.assert_allclose(density[rows], expected, rtol=2e-3, atol=1e-32)


@pytest.mark.slow
def test_pooling_changes_the_result_by_less_than_its_error_bar(rng, monkeypatch):
    x = rng.standard_t(5, (8000, 2))
    values = np.c_[norm.pdf(x, 0.1, 0.5).prod(1), (abs(x) < 1).all(1)]
    pooled = jk.integrate(values, x, method=jk.Balanced())
    monkeypatch.setattr(balanced, "MAX_UNPOOLED", {})
    exact = jax.jit(lambda x: jk.integrate(values, x, method=jk.Balanced()))
    jax.clear_caches()
    difference = abs(pooled.value - exact(x).value)
    assert (difference > 0).any()
    assert (difference < 0.5 * pooled.stderr).all()


@pytest.mark.parametrize(("d", "most"), [(1, 1e-4), (2, 2e-4), (3, 3e-3)])
@pytest.mark.slow
def test_default_stays_robust_when_pooled(d, most, rng):
    for x in (rng.normal(size=(N, d)), awkward(rng, d), rng.normal(size=(N, d)).round(1)):
        result = jk.integrate(norm.pdf(x, 0.1, 0.5).prod(1), x)
        assert abs(result.value - 1) < min(most, 3 * result.stderr)
        assert result.stderr < 3 * most


@pytest.mark.slow
def test_a_large_box_with_smooth_and_noisy_values(rng):
    x = rng.random((N, 2))
    smooth, noise = np.exp(x.sum(1)), rng.normal(size=(N, 200))
    rule = jk.quadrature(x, bounds=(0, 1))
    assert rule.integrate(smooth).value == pytest.approx((np.e - 1) ** 2, rel=3e-6)
    noisy = rule.integrate(noise)
    assert 0.8 < np.median(noisy.stderr) / np.std(noisy.value) < 2


@pytest.mark.slow
def test_memory_is_linear_at_a_million_points():
    compiled = jax.jit(lambda x: jk.integrate(x[:, 0], x)).lower(jnp.ones((1_000_000, 2))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e9
