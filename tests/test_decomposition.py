import dense
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from dense import close
from scipy import integrate, stats

import jaxkint as jk

pytestmark = pytest.mark.usefixtures("double")
WIDTH = 0.5


def gaussian_phi(point):
    return jnp.exp(-jnp.sum(point**2) / (2 * WIDTH**2))


def closed_forms(x, covariance):
    """Every term, for a standard normal sample and a Gaussian kernel of this covariance."""
    d = x.shape[1]

    def normal(variance, at=x):
        return stats.multivariate_normal(np.zeros(d), variance).pdf(at)

    eye, narrow = np.eye(d), 1 / (1 / WIDTH**2 - 1)
    f, phi = normal(eye), np.exp(-np.sum(x**2, 1) / (2 * WIDTH**2))
    height = (2 * np.pi) ** d * narrow ** (d / 2)  # phi / f is this times a normal density
    expected = height * normal((1 + narrow) * eye + covariance, np.zeros(d))
    kernel = normal(covariance, x[:, None] - x) * (1 - np.eye(len(x)))
    estimated = kernel.sum(1) / (len(x) - 1)
    first, second = (
        phi / f**2 * normal(eye + covariance),
        height * normal(narrow * eye + covariance),
    )
    pairs = (phi / f**2)[:, None] * kernel - first[:, None] - second + expected
    bias = (2 * np.pi * WIDTH**2) ** (d / 2) - expected
    return {
        "U": np.mean(phi / f**2 * estimated),
        "T": first.mean(),
        "S": second.mean(),
        "B": bias,
        "M": np.mean(2 * phi / f - first - second) - 2 * bias,
        "W": -pairs[~np.eye(len(x), dtype=bool)].mean(),
        "R": np.mean(phi * (f - estimated) ** 2 / (f**2 * estimated)),
    }


@pytest.mark.parametrize("bandwidth", [[0.08], [0.3, 0.5], [0.4] * 3, [[0.4, 0], [0.2, 0.3]]])
def test_every_term_matches_its_closed_form(bandwidth, rng):
    scale = np.array(bandwidth) if np.ndim(bandwidth) == 2 else np.diag(bandwidth)
    x = rng.normal(size=(150, len(scale)))
    terms = jk.decompose(gaussian_phi, x, dist.Normal(), bandwidth, support=(-np.inf, np.inf))
    for name, value in closed_forms(x, scale @ scale.T).items():
        assert getattr(terms, name) == close(value, rel=1e-12, abs=1e-7), name
        assert abs(getattr(terms, name) - value) < 10 * terms.quadrature_error + 1e-12
    assert close(terms.error, abs=1e-12) == terms.M + terms.W + terms.B + terms.R
    assert terms.quadrature_error < 1e-2 * min(abs(getattr(terms, name)) for name in "MWBR")


@pytest.mark.parametrize("name", ["rectangular", "epanechnikov4", "radial"])
def test_jumps_in_the_kernel_the_integrand_and_the_density(name, rng):
    x, h, (kernel, profile) = rng.exponential(size=150), 0.6, dense.KERNELS[name]

    def quad(function, low, high, *points):
        return integrate.quad(function, low, high, points=[p for p in points if low < p < high])[0]

    def convolved(function, t, high):
        return quad(
            lambda y: function(y) * profile(np.array([(t - y) / h])) / h, 0, high, t - h, t, t + h
        )

    terms = jk.decompose(jnp.cos, x, dist.Exponential(), h, support=(0, 1.5), kernel=kernel)
    smoothed = np.mean([convolved(lambda y: np.cos(y) * np.exp(y), t, 1.5) for t in x])
    expected = quad(
        lambda t: np.cos(t) * np.exp(t) * convolved(lambda y: np.exp(-y), t, 9), 0, 1.5, h
    )
    assert close(smoothed, abs=1e-7) == terms.S
    assert close(np.sin(1.5) - expected, abs=1e-6) == terms.B


@pytest.mark.slow
def test_the_radial_kernel_has_no_bias_of_order_two(rng):
    x = rng.random((150, 2)) * 2 - 1
    wide, narrow = (
        jk.decompose(gaussian_phi, x, dist.Normal(), h, support=(-1, 1), kernel=jk.Radial()).B
        for h in (1.0, 0.5)
    )
    assert np.log2(wide / narrow) == close(4, abs=0.2)


@pytest.mark.slow
def test_a_class_under_jit_and_vmap_has_centred_m_and_w():
    problem = jk.catalogue(1)["bumps"]

    def one(key):
        return jk.decompose(
            problem.phi, problem.sample(key, 100), problem.density, 0.4, support=problem.support
        )

    terms = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), 100))
    assert terms.M.shape == (100, 7)
    np.testing.assert_allclose(terms.integral, 1, atol=1e-9)
    for term in (terms.M, terms.W):
        assert (abs(term.mean(0)) < 3.5 * term.std(0) / np.sqrt(100)).all()


def test_the_bias_differentiates_in_the_bandwidth(rng):
    x = rng.normal(size=(150, 1))
    slope = jax.jit(
        jax.grad(lambda h: jk.decompose(gaussian_phi, x, dist.Normal(), h, support=None).B)
    )(0.3)
    low, high = (closed_forms(x, np.eye(1) * h**2)["B"] for h in (0.3 - 1e-5, 0.3 + 1e-5))
    assert slope == close((high - low) / 2e-5, rel=1e-6)


def test_a_rough_integrand_is_flagged_and_bad_input_refused(rng):
    x = rng.normal(size=150)
    with pytest.warns(jk.AccuracyWarning, match="QUADRATURE"):
        jk.decompose(
            lambda t: jnp.sign(jnp.sin(900 * t**2)), x, dist.Normal(), 0.6, support=(-1, 1)
        )
    with pytest.raises(TypeError, match="must be a function"):
        jk.decompose(x, x, dist.Normal(), 0.3, support=None)
    with pytest.raises(ValueError, match="not from it"):
        jk.decompose(jnp.cos, x, dist.Exponential(), 0.3, support=(0, 1))
