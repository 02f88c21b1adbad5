import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkint as jk

quiet = pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
RANGES = [
    pytest.param(kind, field.name, *field.metadata["in"], id=field.name)
    for kind in (jk.Balanced, jk.Surrogate, jk.Transport)
    for field in dataclasses.fields(kind)
    if "in" in field.metadata
]


@pytest.mark.parametrize(("kind", "name", "least", "most"), RANGES)
def test_a_setting_takes_its_range_and_refuses_the_rest(kind, name, least, most):
    assert re.search(rf"\b{name}(, \w+)? : {least:,} to {most:,}\n", kind.__doc__)
    for value in (least, np.array([most])[0], jnp.asarray(most), float(most)):
        assert kind(**{name: value}) in (kind(**{name: least}), kind(**{name: most}))
    for value in (least - 1, most + 1, np.nan, None, "4", np.array([least, most])):
        with pytest.raises(ValueError, match=f"{name} must be a"):
            kind(**{name: value})


def test_settings_of_the_wrong_kind_are_refused():
    with pytest.raises(ValueError, match="passes must be a whole number from 2 to 1,000; got 2.5"):
        jk.Balanced(passes=2.5)
    with pytest.raises(ValueError, match="traced"):
        jax.vmap(lambda growth: jk.Balanced(growth=growth).growth)(jnp.zeros(2))
    with pytest.raises(TypeError, match="jk.Balanced"):
        jk.Surrogate(weights=jk.PlugIn())
    with pytest.raises(TypeError, match="jk.Transport"):
        jk.from_draws(np.linspace(-2, 2, 100), lambda t: -(t**2) / 2, transport=jk.Transport)


def test_more_passes_leave_less_error_and_the_bar_follows(rng):
    x = rng.normal(size=1000)
    few, many = (
        jk.integrate(np.exp(-2 * x**2), x, method=jk.Balanced(passes=passes)) for passes in (2, 24)
    )
    errors = [abs(result.value - np.sqrt(np.pi / 2)) for result in (few, many)]
    assert 10 * errors[1] < errors[0] < 3 * few.stderr


@pytest.mark.slow
@quiet
def test_the_widths_scale_the_bandwidth_where_they_apply(rng):
    x = rng.random(500)

    def bandwidth(bounds, **settings):
        return jk.quadrature(x, bounds=bounds, method=jk.Balanced(growth=0, **settings)).bandwidth

    for bounds, ratio in ((None, 2), ((0, 1), 3)):
        wider = bandwidth(bounds, open_width=1.6, boxed_width=3.75)
        np.testing.assert_allclose(wider / bandwidth(bounds), ratio, rtol=1e-5)


@pytest.mark.slow
def test_the_surrogate_sums_its_residuals_with_the_weights_that_it_is_given(rng):
    x = rng.random((1000, 2))
    values, truth = np.cos(9 * x).prod(1), (np.sin(9) / 9) ** 2
    poor, usual = (
        jk.integrate(values, x, bounds=(0, 1), method=jk.Surrogate(points=16, weights=weights))
        for weights in (jk.Balanced(passes=2, polynomials=0), jk.Balanced())
    )
    assert abs(poor.value - truth) < 3 * poor.stderr
    assert 10 * abs(usual.value - truth) < abs(poor.value - truth)


def test_a_trend_of_higher_degree_integrates_what_a_low_one_misses(rng):
    x = rng.random((400, 6))
    values = np.polynomial.Legendre.basis(8, (0, 1))(x).sum(1) + 1
    low, high = (
        jk.integrate(values, x, bounds=(0, 1), method=jk.Surrogate(degree=degree))
        for degree in (4, 8)
    )
    assert abs(high.value - 1) < 1e-6
    assert 1e-4 < abs(low.value - 1) < 3 * low.stderr


@pytest.mark.slow
def test_a_map_that_is_hardly_trained_has_a_wider_bar_that_still_covers(rng):
    first, second = rng.normal(size=(2, 2000))
    draws = np.c_[first, second + np.sin(2 * first)]

    def log_density(p):
        return -(p[0] ** 2 + (p[1] - jnp.sin(2 * p[0])) ** 2) / 2

    poor, usual = (
        jk.from_draws(draws, log_density, transport=transport).log_evidence()
        for transport in (jk.Transport(layers=1, steps=1), jk.Transport())
    )
    assert abs(poor.value - np.log(2 * np.pi)) < 3 * poor.stderr
    assert poor.stderr > 5 * usual.stderr
