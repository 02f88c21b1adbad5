"""The paper's probability bounds, as functions.

Hoeffding's bound and equation (3) are complete. Theorem 1 and its lemmas hold up to constants
that depend on δ, the class, the kernel and the density, and that the paper leaves unknown. The
``*_shape`` functions give only how those bounds change with n and h: they are not error bars.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkint.batching import in_batches
from jaxkint.inputs.numbers import as_numbers, require_finite
from jaxkint.numerics import is_traced, matmul


def _positive(**arguments: Any) -> list[Array]:
    arrays = {name: as_numbers(value, name) for name, value in arguments.items()}
    for name, array in arrays.items():
        limit = 1 if name == "delta" else np.inf
        if not is_traced(array) and not np.all((array > 0) & (array < limit)):
            raise ValueError(f"{name} must lie between 0 and {limit}; got {arguments[name]!r}.")
    return [jnp.asarray(array) for array in arrays.values()]


def hoeffding(n: ArrayLike, supremum: ArrayLike, delta: ArrayLike = 0.05) -> Array:
    """With probability 1 - `delta`, a mean of n terms within ±`supremum` errs by at most this.

    For an integral by plain Monte Carlo, each term is φ times the volume of the domain.

    Parameters
    ----------
    n
        The number of terms.
    supremum
        A bound on the size of every term.
    delta
        The chance that the bound fails.

    Returns
    -------
    The bound. The arguments broadcast.

    Examples
    --------
    >>> import jaxkint as jk
    >>> round(float(jk.bounds.hoeffding(1000, 1.0)), 3)
    0.086
    """
    n, supremum, delta = _positive(n=n, supremum=supremum, delta=delta)
    return supremum * jnp.sqrt(2 * jnp.log(2 / delta) / n)


def rademacher_average(key: Array, values: Any, draws: int = 1000) -> Array:
    """The mean over random signs of the largest ``|mean(signs * column)|``.

    Parameters
    ----------
    key
        A JAX key, for the signs.
    values
        Shape ``(n, k)``: the terms of each member of the class, on one sample.
    draws
        How many sets of signs to average over.

    Returns
    -------
    One number.

    Examples
    --------
    >>> import jax, numpy as np, jaxkint as jk
    >>> float(jk.bounds.rademacher_average(jax.random.key(0), np.eye(4)))
    0.25
    """
    table = as_numbers(values, "values")
    require_finite(table, "values")
    table = jnp.asarray(table).reshape(len(table), -1)

    def largest(key: Array) -> Array:
        return jnp.abs(matmul(jax.random.rademacher(key, (len(table),), table.dtype), table)).max()

    return in_batches(largest, 8 * len(table), jax.random.split(key, draws)).mean() / len(table)


def rademacher(key: Array, values: Any, supremum: ArrayLike, delta: ArrayLike = 0.05) -> Array:
    """Equation (3), with the expected Rademacher average estimated by this sample's own.

    Parameters
    ----------
    key
        A JAX key, for the signs.
    values
        Shape ``(n, k)``: the terms of each member of the class, on one sample.
    supremum
        A bound on the size of every term.
    delta
        The chance that the bound fails.

    Returns
    -------
    The bound on the largest error over the class.

    Examples
    --------
    >>> import jax, numpy as np, jaxkint as jk
    >>> round(float(jk.bounds.rademacher(jax.random.key(0), np.eye(4), 1.0)), 2)
    1.86
    """
    return 2 * rademacher_average(key, values) + hoeffding(len(values), supremum, delta)


def theorem_shape(n: ArrayLike, h: ArrayLike, d: int, beta: ArrayLike) -> Array:
    """Theorem 1, for the whole error: ``h^β + |log h^(d/2)| / (n h^d)``.

    Parameters
    ----------
    n, h, d, beta
        The sample size, the bandwidth, the dimension and the smoothness. They broadcast.

    Returns
    -------
    The bound, up to its unknown constant.

    Examples
    --------
    >>> import jaxkint as jk
    >>> round(float(jk.bounds.theorem_shape(1000, 0.1, 2, 4)), 3)
    0.23
    """
    n, h, beta = _positive(n=n, h=h, beta=beta)
    return h**beta + _log_factor(h, d) / (n * h**d)


def bias_shape(h: ArrayLike, beta: ArrayLike) -> Array:
    """Lemma 1, for B: ``h^β``.

    Parameters
    ----------
    h, beta
        The bandwidth and the smoothness. They broadcast.

    Returns
    -------
    The bound, up to its unknown constant.

    Examples
    --------
    >>> import jaxkint as jk
    >>> round(float(jk.bounds.bias_shape(0.1, 2)), 3)
    0.01
    """
    h, beta = _positive(h=h, beta=beta)
    return h**beta


def empirical_process_shape(n: ArrayLike, h: ArrayLike, beta: ArrayLike) -> Array:
    """Lemma 2, for M: ``h^β / √n``.

    Parameters
    ----------
    n, h, beta
        The sample size, the bandwidth and the smoothness. They broadcast.

    Returns
    -------
    The bound, up to its unknown constant.

    Examples
    --------
    >>> import jaxkint as jk
    >>> round(float(jk.bounds.empirical_process_shape(100, 0.1, 2)), 3)
    0.001
    """
    return bias_shape(h, beta) / jnp.sqrt(_positive(n=n)[0])


def degenerate_shape(n: ArrayLike, h: ArrayLike, d: int) -> Array:
    """Lemma 3, for W, as h tends to zero: ``|log h^(d/2)| / ((n - 1) h^(d/2))``.

    Parameters
    ----------
    n, h, d
        The sample size, the bandwidth and the dimension. They broadcast.

    Returns
    -------
    The bound, up to its unknown constant.

    Examples
    --------
    >>> import jaxkint as jk
    >>> round(float(jk.bounds.degenerate_shape(1000, 0.1, 2)), 3)
    0.023
    """
    n, h = _positive(n=n, h=h)
    return _log_factor(h, d) / ((n - 1) * h ** (d / 2))


def remainder_shape(n: ArrayLike, h: ArrayLike, d: int, beta: ArrayLike) -> Array:
    """Lemma 4, for R, as h tends to zero: ``|log h^(d/2)| / (n h^d) + h^(2β)``.

    Parameters
    ----------
    n, h, d, beta
        The sample size, the bandwidth, the dimension and the smoothness. They broadcast.

    Returns
    -------
    The bound, up to its unknown constant.

    Examples
    --------
    >>> import jaxkint as jk
    >>> round(float(jk.bounds.remainder_shape(1000, 0.1, 2, 1)), 3)
    0.24
    """
    return theorem_shape(n, h, d, 2 * _positive(beta=beta)[0])


def _log_factor(h: Array, d: int) -> Array:
    return jnp.abs(d / 2 * jnp.log(h))
