"""`average`, and the options that it shares with `integrate`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from dense import close
from scipy import special, stats

import jaxkint as jk

BOX = {"bounds": (0, 1)}


def right(result, truth):
    return result.ok and abs(result.value - truth) <= 4 * result.stderr


def disc(point):
    return ((point - 0.5) ** 2).sum() < 0.25


def tracks(rng, step=0.04):
    path = rng.random((20, 1, 2)) + np.cumsum(step * rng.normal(size=(20, 25, 2)), axis=1)
    return (1 - abs(path % 2 - 1)).reshape(-1, 2)


@pytest.mark.parametrize("method", [jk.Surrogate(), jk.Balanced()])
@pytest.mark.parametrize("target", ["uniform", "law", "sample"])
def test_an_offset_moves_the_value_and_nothing_else(target, method, rng):
    x = rng.random((500, 2))
    y = np.sin(3 * x.sum(1)) + 0.1 * rng.normal(size=500)
    over = {"uniform": None, "law": dist.Normal(0.5, 0.2), "sample": x[:200] ** 1.3}[target]
    base, moved, constant = jk.average(
        np.c_[y, y + 273.15, 0 * y + 7], x, over=over, method=method, **BOX
    )
    assert moved.value - 273.15 == close(base.value, abs=1e-3 * base.stderr)
    assert moved.stderr == close(base.stderr, rel=1e-3)
    assert constant.value == close(7, rel=1e-12)


@pytest.mark.parametrize(
    ("over", "options", "truth", "most"),
    [
        (dist.Normal(0.3, 0.5), {}, 0.34 + 0.09, 1e-5),
        (dist.Normal(jnp.array([0.0, 1]), 0.5).to_event(1), {}, 0.25, 1e-5),
        ([dist.Uniform(-1, 0.5), dist.Beta(2, 3)], {}, 0.25 - 0.1, 3e-5),
        (dist.Normal(0, 0.5), {"bounds": (0, None)}, 0.25 + 0.5 / np.pi, 1e-5),
        (dist.MultivariateNormal(0.0, jnp.array([[0.4, 0.2], [0.2, 0.3]])), {}, 0.6, 2e-3),
        (dist.Normal(0, 0.5), {"region": lambda p: p[0] > 0}, 0.25, 1e-2),
        (dist.Bernoulli(0.3), {}, 0.39, 1e-2),
    ],
)
def test_distributions(over, options, truth, most, rng):
    x = rng.normal(size=(600, 2))
    result = jk.average(lambda p: p[0] * p.sum(), x, over=over, **options)
    assert right(result, truth)
    assert result.stderr < most


def test_a_heavy_tail_and_a_parameter_with_more_digits_than_float32(rng):
    x, share = rng.lognormal(0, 1.5, 300), rng.random(300)
    assert jk.average(x, x, over=dist.LogNormal()).value == close(np.exp(0.5), rel=1e-5)
    result = jk.average(share, 1.7e9 + 3600 * share, over=dist.Normal(1.7e9 + 1000, 200))
    assert result.value == close(1000 / 3600, rel=1e-5)


def test_distributions_by_name(rng):
    table = pd.DataFrame({"b": rng.normal(size=400), "a": rng.uniform(-3, 3, 400)})
    over = {"a": dist.Normal(1, 0.5), "b": dist.Normal(0, 0.5)}
    result = jk.average(lambda row: row["a"] ** 2 + row["b"], table, over=over)
    assert result.value == close(1.25, rel=1e-5)


@pytest.mark.slow
def test_a_derivative_in_a_distributions_parameter(rng):
    x = rng.uniform(-3, 3, 128)
    slope = jax.grad(lambda centre: jk.average(jnp.sin, x, over=dist.Normal(centre, 0.5)).value)
    assert slope(1.0) == close(np.cos(1) * np.exp(-0.125), rel=1e-4)


@pytest.mark.parametrize(("d", "most"), [(3, 1e-3), (100, 0.03)])
def test_the_mean_over_another_sample(d, most, rng):
    train, test = rng.normal(size=(800, d)), rng.normal(size=(2500, d)) + 0.7 * np.eye(d)[0]

    def loss(x):
        return (x[:, 0] + np.sin(x[:, 1])) ** 2

    result = jk.average(loss(train), train, over=test)
    assert right(result, loss(test).mean())
    assert result.stderr < most  # the true density ratio: 0.15


def test_tables_with_text_categories_integers_and_a_constant(rng):
    def table(n, shares):
        town = rng.choice(["north", "<b>south", None], n, p=shares)
        columns = {"town": town, "rooms": rng.integers(1, 5, n), "age": rng.random(n), "year": 2020}
        return pd.DataFrame(columns | {"floor": pd.Categorical(rng.choice([3, 1, 2], n))})

    def loss(table):
        return (table.town == "north") * table.rooms + table.age + (table.floor == 1)

    train, test = table(600, [0.2, 0.5, 0.3]), table(400, [0.6, 0.3, 0.1])
    result = jk.average(loss(train), train, over=test[test.columns[::-1]])
    assert result.value == close(loss(test).mean(), rel=1e-4)
    weights = jk.shift_weights(train, test)
    assert np.mean(weights * (train.town == "north")) == close(
        (test.town == "north").mean(), abs=0.01
    )
    with pytest.warns(jk.AccuracyWarning, match="UNREACHED"):
        jk.shift_weights(train, test.assign(town=np.where(np.arange(400) < 4, "east", test.town)))


@pytest.mark.parametrize("method", [jk.Surrogate(), jk.Balanced(), jk.MonteCarlo()])
def test_a_region(method, rng):
    x = rng.random((500, 2))
    values = np.where(jax.vmap(disc)(x), 1 + ((x - 0.5) ** 2).sum(1), np.nan)
    result = jk.integrate(values, x, region=disc, method=method, **BOX)
    assert right(result, np.pi / 4 * 1.125)
    assert result.stderr < (3e-4 if isinstance(method, jk.Surrogate) else 5e-3)


def test_a_region_needs_neither_bounds_nor_jax(rng):
    def triangle(row):
        return row["east"] > 0 and row["north"] > 0 and row["east"] + row["north"] < 1

    table = pd.DataFrame(rng.random((400, 2)), columns=["east", "north"])
    assert right(jk.average(table.east**2, table, region=triangle), 1 / 6)


def test_a_field_on_tracks_round_an_island(rng):
    def sea(point):
        return ((point - 0.5) ** 2).sum() > 0.04

    def field(x):
        return 288 + np.sin(5 * (x[:, 0] - 0.5)) * np.cos(3 * x[:, 1]) + 4 * (x[:, 1] - 0.5) ** 3

    results = [jk.average(field(x), x, region=sea, **BOX) for x in (tracks(rng) for _ in range(4))]
    assert all(right(result, 288) and result.stderr < 2e-3 for result in results)


def test_the_time_of_day_and_the_sphere(rng):
    hours = {"hour": np.r_[rng.uniform(2, 22, 100), 24 * 3 + rng.uniform(2, 22, 100)]}
    daily = np.exp(np.cos(2 * np.pi * hours["hour"] / 24))
    result = jk.average(daily, hours, bounds=(0, 24), periodic="hour", groups=np.arange(200) % 20)
    assert result.value == close(special.i0(1), abs=1e-3)

    x = rng.uniform([-180, -1], [180, 1], (400, 2))
    east = np.cos(np.radians(x[:, 0])) * np.sqrt(1 - x[:, 1] ** 2)
    result = jk.average(np.exp(east), x, bounds=([0, -1], [360, 1]), periodic=[0])
    assert right(result, np.sinh(1))
    assert result.stderr < 1e-3


@pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
@pytest.mark.parametrize("method", [jk.Surrogate(), jk.Balanced()])
@pytest.mark.parametrize("named", [True, False])
def test_each_sensors_offset_is_in_the_error_bar(named, method, rng):
    covered = 0
    for _ in range(15):
        x, offsets = tracks(rng, 0.12), np.repeat(0.3 * rng.normal(size=20), 25)
        sensors, order = np.repeat([f"float {k}" for k in range(20)], 25), rng.permutation(500)
        given = (offsets[order], x[order], sensors[order]) if named else (offsets, x, None)
        low, high = jk.average(*given[:2], groups=given[2], method=method, **BOX).interval()
        covered += low < 0 < high
    assert covered >= 12  # taking the rows as independent: 4


X = np.random.default_rng(0).random((100, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "finite bounds or a region"),
        ({"region": lambda p: p[0] > 0.2}, "goes on past the points"),
        ({"region": lambda p: p > 0.2, **BOX}, "one true or false"),
        ({"region": lambda p: p[0] - 0.2, **BOX}, "not a number"),
        ({"region": lambda p: p[0] > 2, **BOX}, "No point of x.*region"),
        ({"region": X[:, 0] > 0.2, **BOX}, "must be a function"),
        ({"periodic": [0], "over": X}, "Column 0 is periodic"),
        ({"periodic": ["hour"], **BOX}, "'hour'.*axes 0 to 1"),
        ({"groups": np.arange(99), **BOX}, "each of the 100 points"),
        ({"groups": ["a"] * 100, **BOX}, "at least 2 labels"),
        ({"groups": ["a", None] * 50, **BOX}, "no label in row 1"),
        ({"over": X[:, :1]}, "1 columns but the sample has 2"),
        ({"over": X + 5, **BOX}, "No point of over"),
        ({"over": stats.norm()}, "SciPy"),
        ({"over": dist.Normal(jnp.zeros(3))}, r"shape \(3,\) for 2 columns"),
        ({"over": dist.Uniform(2, 3), **BOX}, "no mass within the bounds"),
        ({"over": X, "method": jk.LeaveOneOut()}, "must be a distribution"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jk.average(X[:, 0], X, **options)


@pytest.mark.filterwarnings("ignore:IMPRECISE")
def test_an_outlying_test_row_widens_the_error_bar_and_does_not_decide_the_mean(rng):
    train, test = rng.normal(size=(2, 200, 4))
    losses = (train[:, 0] + rng.normal(size=200)) ** 2
    usual = jk.average(losses, train, over=test)
    test[0, 0] = 20
    result = jk.average(losses, train, over=test)
    assert result.value == close(usual.value, abs=losses.max() / 150)
    assert abs(result.value - np.mean(test[:, 0] ** 2) - 1) < 2 * result.stderr


def test_a_narrow_law_is_flagged_only_if_the_model_fits_poorly(rng):
    x, law = rng.random((200, 2)), dist.Normal(0.5, 0.02)
    result = jk.average(np.exp(x.sum(1)), x, over=law)
    assert result.ok
    assert result.value == close(np.exp(1 + 0.02**2), rel=1e-5)
    with pytest.warns(jk.AccuracyWarning, match="UNREACHED"):
        jk.average(np.exp(x.sum(1)) + rng.normal(size=200), x, over=law)


@pytest.mark.parametrize(("width", "ok"), [(1, True), (3, False)])
def test_groups_do_not_hide_an_empty_part_of_the_box(width, ok, rng):
    x = rng.random((400, 2))
    values = np.sin(4 * x[:, 0]) * np.cos(3 * x[:, 1]) + 0.02 * rng.normal(size=400)
    with warnings.catch_warnings(action="ignore", category=jk.AccuracyWarning):
        found = jk.average(values, x, bounds=([0, 0], [width, 1]), groups=np.arange(400) % 20)
    assert found.ok == ok and (jk.Flag.UNREACHED in found.status) != ok


def test_bounds_that_the_points_fill_as_pairs_by_axis_are_refused(rng):
    x = rng.random((200, 2)) * [1, 10] + [0, 2]
    with pytest.raises(ValueError, match=r"write \(\[0.0, 2.0\], \[1.0, 12.0\]\)"):
        jk.average(x[:, 0], x, bounds=((0, 1), (2, 12)))
    with pytest.raises(TypeError, match="arguments in order"):
        jk.average(x, jnp.sin, bounds=(0, 12))


@pytest.mark.parametrize("n", [400, 5000])
@pytest.mark.parametrize("as_sample", [False, True])
def test_a_close_fit_counts_the_targets_mass_past_the_data(rng, n, as_sample):
    x, rows = rng.uniform(-2.5, 2.5, (n, 2)), 0.25 + 0.9 * rng.normal(size=(2000, 2))

    def phi(x):
        return np.cos(x[:, 0]) + x[:, 1] ** 2

    result = jk.average(phi(x), x, over=rows if as_sample else dist.Normal(0.25, 0.9))
    truth = phi(rows).mean() if as_sample else np.cos(0.25) * np.exp(-0.405) + 0.8725
    assert right(result, truth)
    assert result.stderr < 2e-3


def test_a_cubic_is_continued_exactly_past_the_data(rng):
    x = rng.uniform(-2, 2, 300)
    result = jk.average(x**3, x, over=dist.Normal(0.5, 0.8))
    assert result.value == close(0.125 + 1.5 * 0.64, rel=1e-6)


def additive(x):
    return (np.hypot(1, x) + np.tanh(x + 0.5)).sum(1)


def additive_mean(weights):
    """For one axis."""
    nodes = np.linspace(-8, 8, 16000, endpoint=False) + 0.0005
    return np.average(additive(nodes[:, None]), weights=weights(nodes))


@pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
@pytest.mark.parametrize("empty", [(1.6, 2), (-0.3, 0.3)], ids=["at a side", "in the middle"])
def test_a_close_fit_counts_its_guess_in_an_empty_slab_of_a_box(rng, empty):
    samples = [
        x[(x[:, 0] < empty[0]) | (x[:, 0] > empty[1])][:200]
        for x in rng.uniform(-2, 2, (20, 400, 3))
    ]
    results = [jk.average(additive(x), x, bounds=(-2, 2)) for x in samples]
    truth = 3 * additive_mean(lambda nodes: abs(nodes) < 2)
    scores = [abs(result.value - truth) / result.stderr for result in results if result.ok]
    assert len(scores) >= 10
    assert np.sqrt(np.mean(np.square(scores))) < 1.3


def test_a_grid_says_little_between_its_levels_and_all_on_them(rng):
    axis = np.linspace(-3, 3, 7)
    x = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    between = jk.average(additive(x), x, over=dist.Normal(0.3, 0.7))
    assert right(between, 2 * additive_mean(stats.norm(0.3, 0.7).pdf))
    rows = rng.choice(axis[1:], (500, 2))
    outside = np.full((100, 2), 9.5)
    on_them = jk.average(additive(x), x, over=np.r_[outside, rows], bounds=(-4, 4))
    assert right(on_them, additive(rows).mean())
    assert on_them.stderr < between.stderr / 100
