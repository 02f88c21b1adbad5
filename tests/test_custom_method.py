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


def test_weights_of_the_wrong_shape_are_refused_by_name(rng):
    class Column(jk.CustomMethod):
        def weights(self, x, *_):
            return x

    with pytest.raises(ValueError, match=r"Column.weights must .* 50 points; got shape \(50, 1\)"):
        jk.quadrature(rng.normal(size=50), method=Column())
