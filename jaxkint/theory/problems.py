"""Integration problems whose answers are known, to run studies on."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from jaxkint.numerics import is_traced
from jaxkint.theory.decomposition import as_one_function
from jaxkint.weights.baselines import check_density

_BUMP_POWER = 6
# Of the two chains: the correlation of successive points, and the longest step along an axis.
_MEMORY, _LONGEST_STEP = 0.75, 0.2


@dataclass(frozen=True, eq=False)
class Problem:
    """An integrand, the law of the sample, and the true integral.

    Attributes
    ----------
    phi
        A JAX function of one point. For a class Φ, one that returns a vector, or a list of them.
    density
        A numpyro distribution. One draw of it is one point.
    integral
        The true value; for a class, one for each member.
    support
        ``(lower, upper)``, outside which φ is zero. The methods get it as their `bounds`.
    sampler
        For points that are not independent: a JAX function of a key and n that gives n of them.
        `density` is then the law of each, such as a Markov chain's stationary one.

    Examples
    --------
    >>> import jax.numpy as jnp, numpyro.distributions as dist, jaxkint as jk
    >>> problem = jk.Problem(jnp.sin, dist.Uniform(-1, 4), 2.0, support=(0, jnp.pi))
    >>> jk.study(0, problem, sizes=[200], replicates=5).error.size
    5
    """

    phi: Any
    density: Any
    integral: Any
    support: Any = None
    sampler: Callable[[Array, int], Array] | None = None

    def __post_init__(self) -> None:
        check_density(self.density)
        object.__setattr__(self, "phi", as_one_function(self.phi))

    def sample(self, key: Array, n: int) -> Array:
        """One sample of the problem.

        Parameters
        ----------
        key
            A JAX key.
        n
            How many points.

        Returns
        -------
        An array with `n` rows.

        Examples
        --------
        >>> import jax, jaxkint as jk
        >>> jk.catalogue(2)["cube"].sample(jax.random.key(0), 50).shape
        (50, 2)
        """
        if self.sampler is None:
            return self.density.sample(key, (n,))
        points = self.sampler(key, n)
        shape = (n, *getattr(self.density, "shape", lambda: jnp.shape(points)[1:])())
        if jnp.shape(points) != shape or (is_traced(key) and not is_traced(points)):
            raise ValueError(
                f"sampler(key, {n}) must draw points of shape {shape} from its key, with "
                f"jax.random; got a {type(points).__name__} of shape {jnp.shape(points)}."
            )
        return points


def _bump(centre: Any, radius: float) -> Callable[[Array], Array]:
    """A product of (1 - t²)⁶ on the axes: five times differentiable, with unit integral."""
    mass = radius * special.beta(0.5, _BUMP_POWER + 1)

    def bump(point: Array) -> Array:
        t = (point - centre) / radius
        return jnp.prod(jnp.maximum(1 - t * t, 0) ** _BUMP_POWER / float(mass), axis=-1)

    return bump


def _autoregression(d: int, key: Array, n: int) -> Array:
    """A Markov chain with a standard normal law on each axis."""
    start, shocks = jnp.split(jax.random.normal(key, (n + 1, d)), [1])

    def step(point: Array, shock: Array) -> tuple[Array, Array]:
        return _MEMORY * point + math.sqrt(1 - _MEMORY**2) * shock, point

    return lax.scan(step, start[0], shocks)[1]


def _metropolis(d: int, key: Array, n: int) -> Array:
    """A random walk with a uniform law on the unit cube. A step that would leave it is refused."""
    start, draws = jnp.split(jax.random.uniform(key, (n + 1, d)), [1])

    def step(point: Array, draw: Array) -> tuple[Array, Array]:
        proposal = point + _LONGEST_STEP * (2 * draw - 1)
        return jnp.where(((proposal >= 0) & (proposal <= 1)).all(), proposal, point), point

    return lax.scan(step, start[0], draws)[1]


def catalogue(d: int = 1) -> dict[str, Problem]:
    """Problems in `d` dimensions, by name. Build a `Problem` to add your own.

    ``bump``, ``bumps`` (a class of seven), ``skewed``, ``heavy tails`` and ``mixture`` meet the
    assumptions of Theorem 1 up to β = 6. ``gaussian`` has no compact support, and ``cube`` has a
    density that jumps at the sides of the box.

    ``autoregression`` is ``bump``, and ``metropolis`` is ``cube``, on a Markov chain that starts
    in its stationary law. Azaïs, Delyon and Portier (2018) extend the estimator to such designs.

    Parameters
    ----------
    d
        The dimension.

    Returns
    -------
    A dict from each name to its `Problem`.

    Examples
    --------
    >>> import jaxkint as jk
    >>> jk.catalogue(2)["cube"].integral
    0.25
    """
    import numpyro.distributions as dist

    if not isinstance(d, int | np.integer) or d < 1:
        raise ValueError(f"d must be a positive whole number; got {d!r}.")

    def on_each_axis(law: Any) -> Any:
        return law.expand([d]).to_event(1)

    normal = on_each_axis(dist.Normal())
    mixture = dist.MixtureSameFamily(
        dist.Categorical(np.array([0.4, 0.6])),
        dist.Normal(np.array([-1.0, 1.0]), np.array([0.6, 0.8])),
    )
    shifts = np.linspace(-0.4, 0.4, 7)[:, None]
    problems = {
        "bump": Problem(_bump(0.0, 1.5), normal, 1.0, (-1.5, 1.5)),
        "bumps": Problem(_bump(shifts, 1.2), normal, np.ones(len(shifts)), (-1.6, 1.6)),
        "skewed": Problem(_bump(4.5, 2.5), on_each_axis(dist.Gamma(5.0)), 1.0, (2.0, 7.0)),
        "heavy tails": Problem(_bump(0.2, 1.8), on_each_axis(dist.StudentT(3.0)), 1.0, (-1.6, 2.0)),
        "mixture": Problem(_bump(0.0, 2.0), on_each_axis(mixture), 1.0, (-2.0, 2.0)),
        "gaussian": Problem(
            lambda x: jnp.exp(-2 * jnp.sum(x * x)), normal, (math.pi / 2) ** (d / 2)
        ),
        "cube": Problem(
            lambda x: jnp.prod(jnp.sin(jnp.pi * x) ** 2),
            on_each_axis(dist.Uniform()),
            0.5**d,
            (0.0, 1.0),
        ),
    }
    return problems | {
        "autoregression": replace(problems["bump"], sampler=functools.partial(_autoregression, d)),
        "metropolis": replace(problems["cube"], sampler=functools.partial(_metropolis, d)),
    }
