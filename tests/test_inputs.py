import subprocess
import sys
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from dense import close

import jaxkint as jk

X = np.random.default_rng(1).normal(size=(500, 2))
WHOLE = (X[:, 0] * 1000).round()


def bump(point):
    return jnp.exp(-2 * jnp.sum(point**2))


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        jnp.asarray,
        pd.Series,
        pd.DataFrame,
        np.ma.masked_invalid,
        lambda a: a[:, None],
        lambda a: a.astype(np.int16),
        lambda a: pd.Series(a, index=np.arange(500)[::-1], dtype="Int64"),
        lambda a: [Decimal(v) for v in a],
    ],
)
def test_every_form_of_one_column(form):
    expected = jk.integrate(lambda t: bump(t / 1000), WHOLE).value
    assert jk.integrate(lambda t: bump(t / 1000), form(WHOLE)).value == close(expected, rel=1e-6)


def test_named_columns_and_named_bounds():
    before = X.copy()
    expected = jk.integrate(bump, X, bounds=([0, None], None)).value
    table, named = pd.DataFrame(X, columns=["z", "a"]), {"z": X[:, 0], "a": X[:, 1]}

    def by_name(point):
        return bump(point["z"]) * bump(point["a"])

    for result in (
        jk.integrate(bump, table, bounds=([0, -np.inf], np.inf)),
        jk.integrate(by_name, table, bounds=({"z": 0}, None)),
        jk.integrate(by_name, named, bounds=({"z": 0}, None)),
        jk.integrate(lambda p: bump(p["w"]), {"w": X}, bounds=([0, None], None)),
    ):
        assert result.value == close(expected, rel=1e-5)
    np.testing.assert_array_equal(X, before)
    with pytest.raises(ValueError, match="ambiguous"):
        jk.integrate(by_name, named, bounds=([0, None], None))


def test_whole_numbers_as_labels_win_over_positions():
    table = pd.DataFrame(X % 1, columns=[1, 2])
    for phi in (lambda row: row[1] ** 2 * row[2], lambda row: row.prod() * jnp.sum(row[:1])):
        assert jk.integrate(phi, table, bounds=(0, 1)).value == close(1 / 6, rel=1e-5)


@pytest.mark.slow
def test_a_far_origin_costs_nothing_with_x64_off():
    expected = jk.integrate(bump, X).value
    assert jk.integrate(lambda p: bump(p - 1e9), X + 1e9).value == close(expected, rel=1e-5)
    assert jk.integrate(lambda p: bump(p - 1e4), (X + 1e4).astype("f")).value == close(
        expected, rel=1e-3
    )
    slope = jax.grad(lambda a: jk.integrate(lambda p: a * bump(p - 1e9), X + 1e9).value)(2.0)
    assert slope == close(expected, rel=1e-5)


def test_extreme_units_in_float32():
    values = np.asarray(jax.vmap(bump)(X))
    base, scaled = jk.integrate(values, X), jk.integrate(values * 1e-25, X * [1e25, 1e-25])
    assert float(scaled.value) * 1e25 == close(base.value, rel=1e-5)
    assert float(scaled.stderr) * 1e25 == close(base.stderr, rel=0.05)


def with_entry(value):
    table = pd.DataFrame(X, columns=["a", "b"]).astype(object)
    table.loc[7, "b"] = value
    return table


SHARES = np.random.default_rng(2).dirichlet([2, 2, 2], 500)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X.T, {}, "2 points in 500 dimensions.*transpose"),
        (X[:9], {}, "9 points.*at least 16"),
        (np.tile(X[:5], (100, 1)), {}, "5 distinct.*at least 16"),
        (X.reshape(2, 250, 2), {}, r"\(2, 250, 2\)"),
        ([], {}, "empty"),
        ([[1, 2], [3]], {}, "different lengths"),
        ({"a": X[:, 0], "b": X[:9, 1]}, {}, "share their first axis"),
        (pd.DataFrame({"a": X[:, 0], "b": 4.2}), {}, "'b' of x is constant"),
        (np.c_[X, 0.3 * X[:, 0] + 5], {}, "Columns 0, 2 of x are collinear"),
        (SHARES.astype("f"), {}, "Columns 0, 1, 2 of x are collinear"),
        (with_entry(None), {}, "NaN in row 7, column 'b'"),
        (with_entry(pd.NA), {}, "NaN in row 7, column 'b'"),
        (with_entry(np.inf), {}, "infinite in row 7, column 'b'"),
        (with_entry("n/a"), {}, "column 'b'.*text 'n/a' in row 7"),
        (pd.DataFrame({"t": pd.date_range("2020", periods=50)}), {}, "column 't'.*dates"),
        (np.ma.masked_greater(X, 2.5), {}, "NaN in row"),
        (X, {"bandwidth": 0}, "positive"),
        (X, {"bandwidth": [1, -1]}, "positive"),
        (X, {"bandwidth": np.ones((2, 2))}, "invertible"),
        (X, {"bandwidth": [1, 2, 3]}, "2 axes.*vmap"),
        (X, {"bandwidth": "silverman"}, "numeric"),
        (X, {"bounds": (1, 0)}, "lower < upper"),
        (X, {"bounds": (np.nan, 0)}, "lower < upper"),
        (X, {"bounds": (50, 60)}, "No point"),
        (X, {"bounds": [(0, 1)] * 3}, r"pair \(lower, upper\)"),
        (X, {"bounds": [(-1, 1), (0, 2)]}, r"each axis.*\(\[-1, 0\], \[1, 2\]\)"),
        (X, {"method": jk.LeaveOneOut}, "instance"),
        (X, {"kernel": "gaussian"}, "instance"),
    ],
)
def test_bad_input_is_refused_by_name(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jk.quadrature(x, **options)


@pytest.mark.parametrize(
    ("phi", "message"),
    [
        (np.ones(499), "499 values.*500 points"),
        (np.where(np.arange(500) == 3, np.nan, 1), "NaN in row 3"),
        (lambda p: jnp.log(p[0]), "NaN in row"),
        (lambda p: np.exp(p), "jax.numpy.*values"),
        (lambda p: 1 if p[0] > 0 else 0, "jax.numpy.*values"),
        (lambda p: None, "no values"),
    ],
)
def test_bad_integrands_are_refused_by_name(phi, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jk.integrate(phi, X)


def test_traced_faults_give_nan_and_a_flag():
    def estimate(h, upper):
        return jk.integrate(bump, X, bounds=(-1, upper), method=jk.PlugIn(), bandwidth=h)

    results = jax.vmap(estimate)(jnp.array([0.3, 0.0, 0.3]), jnp.array([1.0, 1.0, -2.0]))
    assert np.isnan(results.value).tolist() == [False, True, True]
    assert jk.Flag.BAD_BANDWIDTH in results.status[1]
    assert jk.Flag.BAD_BOUNDS in results.status[2]


def test_users_text_stays_text():
    page = jk.integrate(lambda p: {"<b>x</b>": bump(p)}, X)._repr_html_()
    assert "&lt;b&gt;x" in page
    assert "<b>" not in page


def test_importing_is_light():
    heavy = "{'numpyro', 'matplotlib', 'xarray', 'pandas', 'optax'}"
    code = f"import sys, jaxkint; sys.exit(len({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
