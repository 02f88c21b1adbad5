import jax.numpy as jnp
import numpy as np
import pytest
from dense import KERNELS
from scipy.integrate import quad

import jaxkint as jk
from jaxkint.exponential import exp_negative

ORDERS = {"gaussian4": 4, "gaussian6": 6, "epanechnikov4": 4, "radial": 4}


@pytest.mark.parametrize("name", KERNELS)
def test_moments_vanish_exactly_up_to_the_order(name, double):
    kernel, order = KERNELS[name][0], ORDERS.get(name, 2)
    nodes, weights = np.polynomial.legendre.leggauss(100)
    u = np.r_[nodes - 1, nodes + 1] * kernel.reach / 2
    mass = np.tile(weights, 2) * kernel.reach / 2 * np.asarray(kernel(u[:, None]))
    moments = [mass @ u**k for k in range(order + 1)]
    np.testing.assert_allclose(moments[:-1], np.eye(order)[0], atol=1e-10)
    assert abs(moments[-1]) > 0.01


@pytest.mark.parametrize(("d", "sphere"), [(2, 2 * np.pi), (3, 4 * np.pi)])
def test_radial_kernel_in_several_dimensions(d, sphere, double):
    def moment(k):
        return sphere * quad(lambda r: r ** (d - 1 + k) * jk.Radial()(r * np.eye(d)[0]), 0, 1)[0]

    assert moment(0) == pytest.approx(1)
    assert moment(2) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exponential_is_right_to_rounding(dtype, double):
    x = -np.geomspace(1e-9, 80, 20001).astype(dtype)
    error = np.abs(np.asarray(exp_negative(x), float) / np.exp(x.astype(float)) - 1)
    assert (error < np.finfo(dtype).eps * (4 + abs(x))).all()
    special = exp_negative(jnp.array([0, -1e4, -np.inf, np.nan], dtype))
    np.testing.assert_array_equal(special, [1, 0, 0, np.nan])


def test_a_users_kernel_works_everywhere(rng):
    class Triangular(jk.ProductKernel):
        def profile(self, u):
            return jnp.maximum(1 - jnp.abs(u), 0)

    np.testing.assert_allclose(jk.loo_density([0, 1, 9], 2, kernel=Triangular()), [1 / 8, 1 / 8, 0])
    result = jk.integrate(jnp.exp, rng.random(500), bounds=(0, 1), kernel=Triangular())
    assert result.value == pytest.approx(np.e - 1, rel=1e-5)


def test_unknown_order_is_refused():
    with pytest.raises(ValueError, match=r"\(2, 4, 6\).*3"):
        jk.Gaussian(order=3)


def test_a_kernel_whose_mass_lies_past_its_reach_is_refused(rng):
    class Logistic(jk.ProductKernel):
        def profile(self, u):
            return 0.25 / jnp.cosh(u / 2) ** 2

    with pytest.raises(ValueError, match="mass 0.4621 within its reach"):
        jk.integrate(jnp.exp, rng.random(500), bounds=(0, 1), kernel=Logistic())
