import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close

import jaxkint as jk


class OwnPlugIn(jk.CustomMethod):
    def weights(self, x, keep, kernel, bandwidth, bounds):
        return 1 / jk.kernel_sum(x, bandwidth, weights=keep, kernel=kernel)


class OwnMean(jk.CustomMethod):
    factor: float = 1.0
    smooths = False

    def weights(self, x, keep, kernel, bandwidth, bounds):
        return self.factor * jnp.prod(bounds[1] - bounds[0]) * keep / keep.sum()


@pytest.mark.parametrize("bandwidth", [None, np.array([30.0, 0.002]), np.diag([30.0, 0.002])])
def test_it_sees_the_users_own_units_and_gets_the_papers_error_bar(bandwidth, rng):
    z = rng.normal(size=(300, 2))
    x, y = z * [100, 0.01] + [500, 0], np.exp(-2 * (z * z).sum(1))
    own, built_in = (
        jk.quadrature(x, method=method, bandwidth=bandwidth)
        for method in (OwnPlugIn(), jk.PlugIn())
    )
    np.testing.assert_allclose(own.weights, built_in.weights, 1e-4)
    np.testing.assert_allclose(own.bandwidth, built_in.bandwidth)
    results = [jax.jit(jk.Quadrature.integrate)(rule, y) for rule in (own, built_in)]
    assert results[0].stderr == close(results[1].stderr, rel=0.01)


@pytest.mark.slow
def test_it_runs_in_studies_selection_and_gradients(rng):
    methods = {"own": OwnPlugIn(), "built in": jk.PlugIn()}
    problem = jk.catalogue(1)["bump"]
    data = jk.study(0, problem, sizes=[100], bandwidths=[0.2, 0.4], replicates=3, methods=methods)
    np.testing.assert_allclose(*data.error.values, atol=1e-5)

    x = rng.normal(size=200)
    choices = [
        jk.select_bandwidth(x, phi=np.exp(-2 * x**2), method=method, candidates=[0.01, 0.1, 0.3, 3])
        for method in methods.values()
    ]
    np.testing.assert_allclose(choices[0].criterion, choices[1].criterion, atol=0.01)

    x = rng.uniform(2, 5, 200)

    def estimate(factor):
        return jk.integrate(x, x, bounds=(2, 5), method=OwnMean(factor)).value

    assert jax.grad(estimate)(1.0) == close(3 * x.mean(), rel=1e-5)


class Given(jk.CustomMethod):
    function: object
    size: int = 1

    def weights(self, x, keep, *_):
        return self.function(x, keep) * jnp.ones(self.size)[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, keep: x, r"Given.weights must return one .* 50 points; got \[\(50, 1\)\]"),
        (lambda x, keep: x[:, 0], "ignores keep"),
        (lambda x, keep: np.asarray(keep), "jax.numpy"),
        (lambda x, keep: x[keep, 0], "as a mask"),
    ],
)
def test_mistakes_are_refused_by_name(function, message, rng):
    with pytest.raises((ValueError, TypeError), match=message):
        jk.quadrature(rng.normal(size=50), method=Given(function))


def test_nan_weights_are_named_and_numpys_integers_may_be_sizes(rng):
    x = rng.normal(size=50)
    rule = jk.quadrature(x, method=Given(lambda x, keep: keep / 4, np.int64(3)))
    np.testing.assert_allclose(rule.weights, 0.25)
    with pytest.warns(jk.AccuracyWarning, match="^NOT_FINITE.*method of your own"):
        jk.integrate(x, x, method=Given(lambda x, keep: keep * jnp.log(x[:, 0])))
