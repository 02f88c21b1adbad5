"""The exponential of a Gaussian kernel, which is most of the cost of a sum on the CPU."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The lowest degrees that match 2**t on [-1/2, 1/2] to about two roundings, by bits in the type.
_DEGREES = {32: 5, 64: 11}


@jax.custom_jvp
def exp_negative(x: Array) -> Array:
    """``exp(x)`` for ``x <= 0``. On the CPU it takes half the time of XLA's general one."""
    return lax.platform_dependent(x, cpu=_by_polynomial, default=jnp.exp)


@exp_negative.defjvp
def _derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = exp_negative(*primals)
    return value, value * tangents[0]


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Of 2**t, highest first. The constant term is exactly 1, so that exp(0) is."""
    nodes = np.cos(np.pi * (np.arange(4 * degree) + 0.5) / (4 * degree)) / 2
    powers = (2 * nodes[:, None]) ** np.arange(1, degree + 1)
    fit = np.linalg.lstsq(powers, np.expm1(nodes * math.log(2)))[0]
    return [*(fit * 2.0 ** np.arange(1, degree + 1))[::-1].tolist(), 1.0]


def _by_polynomial(x: Array) -> Array:
    info = jnp.finfo(x.dtype)
    exponent_bias = 1.0 - info.minexp
    power = x * math.log2(math.e)
    power = jnp.where(power < -exponent_bias, -exponent_bias, power)
    whole = jnp.round(power)
    fraction = power - whole
    top, *rest = _coefficients(_DEGREES[info.bits])
    mantissa = functools.reduce(
        lambda sum_, c: sum_ * fraction + c, rest[1:], top * fraction + rest[0]
    )
    # Adding 2**nmant leaves the biased exponent in the low bits; the shift moves it into place.
    bits = lax.bitcast_convert_type(whole + (2.0**info.nmant + exponent_bias), f"int{info.bits}")
    return mantissa * lax.bitcast_convert_type(bits << info.nmant, x.dtype)
