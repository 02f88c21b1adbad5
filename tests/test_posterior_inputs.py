"""Draws, densities and scores in the forms that samplers give them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dense import close
from scipy import special, stats
from test_posterior_draws import LOG_ROOT_2PI, covers, log_gamma, normal
from test_posterior_hard_cases import on_grid

import jaxkint as jk
from jaxkint.posterior.sources.arrays import read_arrays

N = 2000
BY_CHAIN, BY_STEP = ("chain", "draw"), ("draw", "chain")


class Layer(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray


def read(draws, density, scores=None, log_weights=None, axes=None, bounds=None):
    options = {"scores": scores, "log_weights": log_weights, "axes": axes, "bounds": bounds}
    return read_arrays(draws, density, **options)


def summed(tree):
    return sum(normal(leaf) for leaf in jax.tree.leaves(tree))


X = np.random.default_rng(0).normal(size=(4, 200, 3))
ROWS, VALUES = X.reshape(-1, 3), -np.sum(X**2, 2) / 2
LABELLED = xr.Dataset({"a": (BY_CHAIN, X[..., 0]), "b": ((*BY_CHAIN, "k"), X[..., 1:])})


def by_name(p):
    return -(p["a"] ** 2 + p["b"] @ p["b"]) / 2


@pytest.mark.parametrize(
    ("draws", "density", "axes"),
    [
        (X, summed, None),
        (X, VALUES, None),
        (X, VALUES.ravel(), None),
        (X.swapaxes(0, 1), lambda x: -x @ x / 2, None),
        (X.swapaxes(0, 1), summed, BY_STEP),
        (X.swapaxes(0, 1), VALUES.T, None),
        (X.swapaxes(0, 1), VALUES.T.ravel(), None),
        (list(X), normal, None),
        (list(X), list(VALUES), None),
        (list(X), lambda x: -(x[0] ** 2 + x[1] ** 2 + x[2] ** 2) / 2, None),
        (X.tolist(), normal, None),
        ([pd.DataFrame(chain) for chain in X], normal, None),
        ({"a": X[..., 0], "b": X[..., 1:]}, by_name, None),
        ({"a": X[..., 0].T, "b": X[..., 1:].swapaxes(0, 1)}, by_name, None),
        ([{"a": chain[:, 0], "b": chain[:, 1:]} for chain in X], by_name, None),
        (Layer(X[..., :2], X[..., 2]), summed, None),
        ([X[..., :1], (X[..., 1], X[..., 2])], summed, BY_CHAIN),
        (pd.DataFrame(ROWS).assign(chain=np.arange(800) // 200, draw=0), VALUES, None),
        (
            pd.DataFrame(ROWS, pd.MultiIndex.from_product([range(4), range(200)], names=BY_CHAIN)),
            normal,
            None,
        ),
        (LABELLED, by_name, None),
        (LABELLED.transpose("k", "draw", "chain"), xr.DataArray(VALUES.T, dims=BY_STEP), None),
        (LABELLED.stack(pooled=BY_CHAIN), VALUES, None),
        (xr.DataTree.from_dict({"posterior": LABELLED}), by_name, None),
    ],
)
def test_every_layout_gives_the_same_chains(draws, density, axes):
    found = read(draws, density, axes=axes)
    assert found.run.chains == (200,) * 4
    np.testing.assert_array_equal(found.points, ROWS)
    np.testing.assert_allclose(found.log_density, VALUES.ravel(), rtol=1e-5)


@pytest.mark.parametrize(
    ("draws", "density"),
    [
        (ROWS.tolist(), normal),
        (list(ROWS), normal),
        ([{"a": row[0], "b": row[1:]} for row in ROWS], by_name),
        ({"a": ROWS[:, 0].tolist(), "b": list(ROWS[:, 1:])}, by_name),
        ({"a": ROWS}, lambda p: -p["a"] @ p["a"] / 2),
        ({"a": ROWS}, lambda p: normal(p["a"] - np.arange(3.0))),
        ({"net": [Layer(ROWS[:, :2, None], ROWS[:, 2])]}, summed),
        (ROWS[:, :, None], VALUES.ravel()),
        (tuple(ROWS.T), lambda p: -(p[0] ** 2 + p[1] ** 2 + p[2] ** 2) / 2),
        (LABELLED.stack(s=BY_CHAIN).reset_index("s", drop=True), by_name),
    ],
)
def test_every_form_of_one_chain(draws, density):
    found = read(draws, density)
    assert found.run.chains == (800,)
    np.testing.assert_array_equal(found.points, ROWS)


@pytest.mark.parametrize(
    ("shape", "pack", "as_one", "as_chains"),
    [
        ((400, 2, 2), lambda x: x, 4, (BY_STEP, 2)),
        ((400, 10, 3), lambda x: x, 30, (BY_STEP, 3)),
        ((2, 400, 2), list, 4, (BY_CHAIN, 2)),
        ((400, 4), lambda x: {"a": x, "b": x**3}, 8, (BY_STEP, 2)),
        ((64, 50, 2), lambda x: x, 100, (BY_CHAIN, 2)),
    ],
)
def test_two_valid_readings_are_refused_until_axes_says_which(shape, pack, as_one, as_chains, rng):
    draws = pack(rng.normal(size=shape))
    with pytest.raises(ValueError, match="Say which with axes"):
        read(draws, summed)
    assert read(draws, summed, axes=["draw"]).points.shape[1] == as_one
    assert read(draws, summed, axes=as_chains[0]).points.shape[1] == as_chains[1]


def test_shuffled_stacked_draws_keep_their_order(rng):
    rows = rng.permutation(800)[:500]
    found = read(LABELLED.stack(sample=BY_CHAIN).isel(sample=rows), VALUES.ravel()[rows])
    np.testing.assert_array_equal(found.points, ROWS[rows])


def test_long_lists_are_arrays(rng):
    x = rng.normal(size=(32, 200, 2))
    assert read(list(x), normal).run.chains == read(x, normal).run.chains == (200,) * 32
    assert read(list(x[..., 0].T), normal).points.shape == (200, 32)
    blocks = read([x[..., 0], x[..., 1]], np.zeros((32, 200)), axes=BY_CHAIN)
    np.testing.assert_array_equal(blocks.points, x.reshape(-1, 2))


def test_many_short_chains_are_not_read_the_other_way_round(rng):
    x = 0.1 * rng.normal(size=(300, 40, 1)) + rng.normal(size=(300, 1, 1))
    with pytest.raises(ValueError, match="300 chains"):
        read(x, lambda t: -t @ t / 2)


def test_a_matrix_parameter_has_its_evidence(rng):
    posterior = jk.from_draws(rng.normal(size=(N, 2, 1)), normal, axes=("draw",), smooth=False)
    assert posterior.log_evidence().value == close(2 * LOG_ROOT_2PI, abs=1e-4)
    assert list(posterior.summary().index) == ["x[0, 0]", "x[1, 0]"]


def into_a_buffer(t, out=np.empty(3)):
    out[:] = t
    return -out @ out / 2


def changes_its_argument(t):
    t[0] = float(t[0]) * 2
    t[0] /= 2
    t *= t
    return -t.sum() / 2


@pytest.mark.parametrize(
    ("density", "scored"),
    [
        (into_a_buffer, False),
        (changes_its_argument, False),
        (lambda t: -(np.sum(t[t > 0] ** 2) + np.sum(t[t <= 0] ** 2)) / 2, False),
        (lambda t: (float(-t @ t / 2), "blob"), False),
        (lambda t: (normal(t), t), True),
        (lambda t: jax.lax.while_loop(lambda c: c > 0, lambda c: normal(t), 1.0), True),
    ],
)
def test_densities_of_every_style(density, scored):
    found = read(ROWS, density)
    np.testing.assert_array_equal(found.points, X.reshape(-1, 3))
    np.testing.assert_allclose(found.log_density, VALUES.ravel(), rtol=1e-5)
    assert (found.scores is not None) == scored


def test_a_fault_in_the_density_is_its_own_error():
    with pytest.raises(NameError, match="forgotten"):
        read(ROWS, lambda t: eval("forgotten"))


def test_float32_constants_far_from_the_origin(rng):
    def log_density(x, centre=1000.0):
        return jax.lax.scan(lambda s, t: (s - (t - centre) ** 2 / 2, None), np.float32(0), x)[0]

    x = 1000 + rng.normal(size=(N, 2))
    posterior = jk.from_draws(x, log_density, smooth=False)
    assert covers(posterior.expect(log_density), -1)
    assert covers(posterior.log_evidence(), 2 * LOG_ROOT_2PI)
    with pytest.raises(ValueError, match="float32 constants"):
        jk.from_draws(x + 1e8, lambda t: log_density(t, 1e8 + 1000))


def test_one_far_column_does_not_make_the_others_collinear(rng):
    a, b, c = rng.normal(size=(3, N))
    x = np.c_[7.8 + 0.002 * a, b, b + 0.005 * c].astype(np.float32)
    assert read(x, np.zeros(N)).status.code == 0
    with pytest.raises(ValueError, match="1, 2 of draws are collinear"):
        read(np.c_[x[:, :2], 3 * x[:, 1]], np.zeros(N))


def in_numpy(x):
    return float(np.sum(3 * x - np.exp(x)))


@pytest.mark.parametrize("kind", ["stored", "functions", "stored scores", "stored values"])
def test_scores_give_numpy_users_the_full_gain(kind):
    x = np.log(np.random.default_rng(0).gamma(3, size=(N, 2)))
    values, scores = np.sum(3 * x - np.exp(x), 1), 3 - np.exp(x)
    density = values if kind in ("stored", "stored values") else in_numpy
    scores = scores if kind in ("stored", "stored scores") else lambda t: 3 - np.exp(t)
    posterior = jk.from_draws(x, density, scores=scores, smooth=False)
    mean = posterior.expect(x)
    assert covers(mean, special.digamma(3)) and mean.stderr.max() < 1e-5  # plain: 1.4e-2
    assert covers(posterior.log_evidence(), 2 * np.log(2))


def test_scores_follow_the_draws_layout_names_and_bounds():
    names, by_step = ["c", "a", "b"], X.swapaxes(0, 1)
    table = pd.DataFrame(ROWS, columns=names)
    for draws, values, scores in [
        (by_step, VALUES.T, -by_step),
        (table, VALUES.ravel(), -table[sorted(names)]),
        (table, VALUES.ravel(), lambda row: {name: -float(row[name]) for name in sorted(names)}),
        (LABELLED, VALUES, -LABELLED),
        (LABELLED, by_name, jax.grad(by_name)),
    ]:
        np.testing.assert_allclose(read(draws, values, scores).scores, -ROWS, rtol=1e-6)
    x = np.exp(ROWS[:, 0])
    found = read({"sigma": x}, -x, {"sigma": -np.ones(800)}, bounds={"sigma": (0, None)})
    np.testing.assert_allclose(found.scores[:, 0], 1 - x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": ROWS}, "pass their negatives"),
        ({"scores": -ROWS[:, :2]}, "2 columns"),
        ({"scores": -ROWS[:700]}, "700 values"),
        ({"scores": lambda t: -t[:2]}, "each of the 3 parameters"),
        ({"log_weights": np.where(np.arange(800) == 5, np.nan, 0)}, "nan at the draw with index 5"),
        ({"log_weights": np.full(800, -np.inf)}, "none has any weight"),
        ({"log_weights": np.zeros(7)}, "7 values"),
        ({"axes": ("walker", "step")}, "axes must be"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        read(ROWS, VALUES.ravel(), **options)


def test_stored_scores_that_miss_a_step_do_not_decide(rng):
    def log_density(a):
        return normal(a) - 0.05 * (a > 0.2)

    x, mean, _ = on_grid(log_density, -8, 8, rng)
    found = jk.from_draws(x, np.asarray(jax.vmap(log_density)(x)), scores=-x).expect(x)
    assert covers(found, mean) and found.stderr < 0.01


def test_a_samplers_own_values_do_not_give_the_evidence(rng):
    sigma = rng.gamma(900, 1 / 6000, N)
    table = pd.DataFrame({"sigma": sigma, "lp__": 900 * np.log(sigma) - 6000 * sigma})
    posterior = jk.from_draws(table[["sigma"]], table["lp__"], smooth=False)
    assert posterior.expect(sigma).value == close(sigma.mean(), rel=1e-9)
    with pytest.raises(ValueError, match="'lp__'.*from_pymc.*unconstrained"):
        posterior.log_evidence()


@pytest.mark.parametrize(
    ("law", "jacobian", "name"),
    [
        (stats.gamma(80), np.log, "log of column 0"),
        (stats.beta(60, 6), lambda p: np.log(p * (1 - p)), "of column 0"),
    ],
)
def test_a_jacobian_in_bare_values_is_found(law, jacobian, name, rng):
    x = law.rvs(2 * N, random_state=rng)
    assert jk.from_draws(x, law.logpdf(x), smooth=False).ok
    with pytest.warns(jk.AccuracyWarning, match=f"MISMATCH.*{name}"):
        posterior = jk.from_draws(x, law.logpdf(x) + jacobian(x), smooth=False)
    np.testing.assert_allclose(posterior.weights, 1 / len(x))


def test_values_may_be_laid_out_in_chains():
    posterior = jk.from_draws(X[..., :2].swapaxes(0, 1), normal, axes=BY_STEP, smooth=False)
    values = np.exp(X[..., 0])
    expected = posterior.expect(values.ravel()).value
    for laid_out in (values, values.T, list(values), xr.DataArray(values.T, dims=BY_STEP)):
        assert posterior.expect(laid_out).value == expected
    np.testing.assert_array_equal(
        posterior.resample(0, 5), posterior.resample(jax.random.key(0), 5)
    )
    assert posterior.expect(lambda x: jnp.zeros((0, 2))).value.shape == (0, 2)


def test_an_ensembles_rows_move_alone():
    walkers = np.log(np.random.default_rng(0).gamma(3, size=(300, 8, 2)))
    walkers[1::2, ::2] = walkers[:-1:2, ::2]
    assert read(walkers, log_gamma).run.chains == (300,) * 8


def test_labelled_scores_are_matched_to_the_draws_by_label(rng):
    x = rng.normal(size=(100, 3)) * [1, 2, 3]
    draws = xr.DataArray(x, {"part": ["c", "a", "b"]}, ("draw", "part"))
    scores = -draws / np.array([1, 4, 9])
    options = {"log_weights": None, "axes": None, "bounds": None}
    found = read_arrays(
        draws, (draws * scores).sum("part") / 2, scores=scores.sortby("part"), **options
    )
    np.testing.assert_array_equal(found.scores, scores)
