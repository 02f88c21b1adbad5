"""``vmap`` runs members side by side within a budget, and changes no result."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkint as jk
from jaxkint import batching
from jaxkint.batching import MAX_ENTRIES, in_batches
from jaxkint.sums import symmetric
from jaxkint.theory import trials

BANDWIDTHS = np.array([0.3, 0.5, 0.9], np.float32)


@pytest.mark.parametrize(("n", "columns"), [(2, 1), (257, 1), (700, 1), (1025, 1), (2100, 3)])
def test_a_sample_on_itself_with_any_number_of_blocks(n, columns, rng, monkeypatch):
    monkeypatch.setattr(symmetric, "_PAIRS_AT_ONCE", 100_000)
    x, weights = rng.normal(size=(n, 2)), rng.random((n, columns))
    sums = jk.kernel_sum(x, [0.4, 0.7], weights=weights)
    np.testing.assert_allclose(sums, dense.matrix(x, np.array([0.4, 0.7])) @ weights, rtol=2e-5)


@pytest.mark.parametrize("name", dense.KERNELS)
@pytest.mark.parametrize("samples_outside", [True, False])
def test_samples_and_bandwidths_nested_either_way(name, samples_outside, rng, double):
    x, h = rng.normal(size=(2, 300, 2)), BANDWIDTHS.astype(float)

    def density(x, h):
        return jk.loo_density(x, h, kernel=dense.KERNELS[name][0])

    if samples_outside:
        found = jax.jit(jax.vmap(jax.vmap(density, (None, 0)), (0, None)))(x, h)
    else:
        found = jax.jit(jax.vmap(jax.vmap(density, (0, None)), (None, 0), 1))(x, h)
    expected = [[dense.loo_density(sample, width, name) for width in h] for sample in x]
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_sweeps_that_cannot_share_distances(rng):
    x, h = rng.normal(size=(300, 2)), rng.uniform(0.3, 1, (2, 3, 2))
    found = jax.jit(jax.vmap(jax.vmap(lambda h: jk.loo_density(x, h))))(h)
    expected = [[dense.loo_density(x, widths) for widths in row] for row in h]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    found = jax.jit(jax.vmap(lambda h: jk.loo_density(x, h)))(jnp.array([0.5, jnp.nan, 0.0]))
    np.testing.assert_allclose(found[0], dense.loo_density(x, 0.5), rtol=1e-4)
    assert np.isnan(found[1:]).all()


def test_the_path_for_accelerators_gives_the_same_sums(rng, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x = rng.normal(size=(411, 2))
    found = jax.vmap(lambda h: jk.loo_density(x, h))(BANDWIDTHS)
    np.testing.assert_allclose(found, [dense.loo_density(x, h) for h in BANDWIDTHS], rtol=1e-4)


def test_nested_batches_share_one_budget():
    def outer_product(row):
        return jnp.sort(jnp.outer(row, row), axis=1)[:, 7].sum()

    def temporary_entries(members):
        bounded = batching.side_by_side(outer_product, batching.MAX_ENTRIES // members)
        nested = jax.jit(jax.vmap(jax.vmap(bounded)))
        np.testing.assert_allclose(nested(rows), jax.vmap(jax.vmap(outer_product))(rows), 1e-5)
        return nested.lower(rows).compile().memory_analysis().temp_size_in_bytes / 4 / 200**2

    rows = jax.random.normal(jax.random.key(0), (7, 5, 200))
    one, ten, all_at_once = map(temporary_entries, (1, 10, 35))
    assert one < 2.5
    assert 5 < ten / one <= 10.5
    assert all_at_once / one > 25


def test_the_default_counts_the_stored_kernel_of_its_weights():
    assert jk.Surrogate().entries(2048, 2) > 2048**2


@pytest.mark.slow
def test_a_study_of_the_terms_keeps_few_grids_at_once(monkeypatch):
    def measure(function):
        def run(*arguments):
            compiled = jax.jit(function).lower(*arguments).compile()
            raise MemoryError(compiled.memory_analysis().temp_size_in_bytes)

        return run

    monkeypatch.setattr(trials, "vectorised_jit", measure)
    with pytest.raises(MemoryError) as measured:
        jk.study(0, jk.catalogue(3)["bump"], sizes=[100], bandwidths=BANDWIDTHS, terms=True)
    assert measured.value.args[0] < 500e6  # each of the 300 members has 2 million nodes


@pytest.mark.parametrize("method", [jk.LeaveOneOut(), jk.Corrected(), jk.Balanced()])
def test_a_sweep_of_estimates_equals_separate_calls(method, rng):
    x = rng.random((200, 2)).astype(np.float32)

    def integral(h):
        return jk.integrate(np.cos(x[:, 0]), x, bounds=(0, 1), method=method, bandwidth=h / 3)

    swept, last = jax.jit(jax.vmap(integral))(BANDWIDTHS), jax.jit(integral)(BANDWIDTHS[-1])
    np.testing.assert_allclose(swept.value[-1], last.value, rtol=1e-5)
    np.testing.assert_allclose(swept.stderr[-1], last.stderr, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("method", [jk.LeaveOneOut(), jk.Corrected()])
def test_the_gradient_of_a_sweep_even_with_an_isolated_point(method, rng):
    x = np.r_[rng.normal(size=199), 6.0].astype(np.float32)

    def integral(h):
        return jk.integrate(np.exp(-4 * x * x), x, method=method, bandwidth=h).value

    swept = jax.jit(jax.vmap(integral))
    slopes = jax.jit(jax.grad(lambda h: jax.vmap(integral)(h).sum()))(BANDWIDTHS)
    differences = (swept(BANDWIDTHS + 0.003) - swept(BANDWIDTHS - 0.003)) / 0.006
    np.testing.assert_allclose(slopes, differences, rtol=0.01)


def test_batches_in_several_steps_may_return_empty_arrays():
    x = np.arange(14.0).reshape(7, 2)
    sums, empty = in_batches(lambda row: (row.sum(), row[:0]), MAX_ENTRIES // 3, x)
    np.testing.assert_array_equal(sums, x.sum(1))
    assert empty.shape == (7, 0)
