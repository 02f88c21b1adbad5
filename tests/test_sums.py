import sys

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jaxkint as jk
from jaxkint.sums import budget, exact


@pytest.mark.parametrize("name", dense.KERNELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_sums_match_the_definition(name, dtype, tolerance, rng, double):
    kernel = dense.KERNELS[name][0]
    x, at, weights = (rng.normal(size=s).astype(dtype) for s in ((301, 2), (17, 2), (301, 3)))
    h = np.array([0.7, 1.1])
    density = jk.loo_density(x, h, kernel=kernel)
    sums = jk.kernel_sum(x, h, at=at, weights=weights, kernel=kernel)
    assert density.dtype == sums.dtype == dtype
    np.testing.assert_allclose(density, dense.loo_density(x, h, name), atol=tolerance / 10)
    np.testing.assert_allclose(sums, dense.matrix(x, h, name, at) @ weights, atol=tolerance)


@given(st.sampled_from([(1, 1), (2, 5), (257, 1), (33, 9), (4099, 2)]), st.integers(0, 2**31))
def test_any_size_and_a_matrix_bandwidth(shape, seed):
    rng, d = np.random.default_rng(seed), shape[1]
    x, weights = rng.normal(size=shape), rng.random(shape[0])
    scale = np.eye(d) + 0.2 * rng.uniform(-1, 1, (d, d))
    expected = dense.matrix(x, scale, at=x[:40]) @ weights
    np.testing.assert_allclose(
        jk.kernel_sum(x, scale, at=x[:40], weights=weights), expected, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("m", "n", "d", "columns"), [(3, 5, 1, 1), (1100, 1500, 3, 1), (700, 2100, 6, 17)]
)
def test_rows_with_their_own_widths_and_sources_left_out(m, n, d, columns, rng):
    at, x, weights = rng.normal(size=(2, m, d)), rng.normal(size=(n, d)), rng.random((n, columns))
    widths = rng.uniform(0.5, 2, (m, 1)) * rng.uniform(1, 2, d)
    skipped = np.sort(rng.integers(n, size=m))

    def sums(at):
        rows = exact.Rows(at, jnp.asarray(1 / widths), jnp.asarray(skipped))
        return exact.exact_sum(jk.Gaussian(), rows, jnp.asarray(x), jnp.asarray(weights))

    matrix = dense.KERNELS["gaussian"][1]((at[:, :, None] - x) / widths[:, None])
    matrix[:, np.arange(m), skipped] = 0
    np.testing.assert_allclose(jax.jit(jax.vmap(sums))(at), matrix @ weights, rtol=2e-5)


def test_a_tiny_leave_one_out_density_keeps_its_digits(rng):
    x = np.r_[rng.normal(size=299), 12.0]
    assert jk.loo_density(x, 1.0)[-1] == pytest.approx(
        dense.loo_density(x, 1.0)[-1], rel=1e-4, abs=0
    )


def test_a_long_float32_sum_does_not_drift(rng):
    x = np.sort(rng.normal(size=1_000_000)).astype(np.float32)
    at = np.linspace(-1, 1, 256)
    sums = jk.kernel_sum(x, 0.05, at=at, backend="exact")
    np.testing.assert_allclose(sums[::64], dense.matrix(x, 0.05, at=at[::64]).sum(1), rtol=1e-6)


def test_points_exactly_one_bandwidth_apart_count():
    sums = jk.kernel_sum(np.arange(40) * 3 + 1000, 3, kernel=jk.Rectangular())
    np.testing.assert_allclose(sums[1:-1], 3 / 6, rtol=1e-6)


def test_one_evaluation_point(rng):
    x = rng.normal(size=(50, 2))
    np.testing.assert_allclose(
        jk.kernel_sum(x, 1, at=x[0]), dense.matrix(x, 1)[:1].sum(1), rtol=1e-5
    )
    with pytest.raises(ValueError, match="3 columns but the sample has 2"):
        jk.kernel_sum(x, 1, at=np.ones((4, 3)))


@pytest.mark.parametrize("n", [20, 270])
def test_derivatives_in_every_argument(n, rng, double):
    def total(x, at, weights, h):
        return jk.kernel_sum(x, h, at=at, weights=weights) + jk.loo_density(x, h)

    x, at = rng.normal(size=(2, n, 2))
    arguments = (x, at, rng.normal(size=n), np.array([0.6, 0.9]))
    check_grads(jax.jit(total), arguments, order=1, eps=1e-6)


def test_vmap_over_samples_and_bandwidths_isolates_a_bad_element(rng):
    x, h = rng.normal(size=(3, 300, 2)), np.array([0.3, -1, 0.8])
    density = jax.jit(jax.vmap(jk.loo_density))(x, h)
    assert np.isnan(density[1]).all()
    for k in (0, 2):
        np.testing.assert_allclose(density[k], dense.loo_density(x[k], h[k]), rtol=1e-4)


@pytest.mark.slow
def test_gradient_memory_is_far_below_a_matrix():
    def estimate(h, x):
        return jk.integrate(x[:, 0], x, method=jk.LeaveOneOut(), bandwidth=h).value

    sweep = jax.jit(jax.vmap(jax.grad(estimate, (0, 1)), (0, None)))
    compiled = sweep.lower(jnp.ones(8), jnp.ones((20_000, 4))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400e6


def test_a_hopeless_call_is_refused_at_once(rng, limits_of_a_cpu):
    with pytest.raises(ValueError, match=r"kernel evaluations.*fewer points"):
        jk.quadrature(rng.normal(size=(1_000_000, 4)))


def test_a_long_call_shows_progress_and_gives_the_same_sums(rng, monkeypatch, capsys):
    monkeypatch.setattr(budget, "MIN_SECONDS_FOR_BAR", 0)
    monkeypatch.setattr(budget, "pairs_per_second", lambda: 1e4)
    monkeypatch.setattr(budget, "_MIN_ROWS_PER_STEP", 100)
    steps = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(budget.tqdm, "update", lambda _, pairs: steps.append(pairs))
    x = rng.normal(size=(333, 1))
    np.testing.assert_allclose(jk.kernel_sum(x, 0.5, at=x), dense.matrix(x, 0.5).sum(1), rtol=1e-4)
    assert "kernel sums" in capsys.readouterr().err
    assert len(steps) == 4
    assert sum(steps) == pytest.approx(333**2)

    steps.clear()
    monkeypatch.setattr(budget, "pairs_per_second", lambda: 1.5e6)
    x = rng.normal(size=(3001, 1))
    np.testing.assert_allclose(jk.loo_density(x, 0.5), dense.loo_density(x, 0.5), rtol=1e-4)
    if jax.default_backend() == "cpu":
        assert 0.6 < sum(steps) / (3001**2 / 2) <= 1


def test_no_progress_bar_in_a_log(rng, monkeypatch, capsys):
    monkeypatch.setattr(budget, "MIN_SECONDS_FOR_BAR", 0)
    jk.loo_density(rng.normal(size=50), 0.5)
    assert capsys.readouterr().err == ""
