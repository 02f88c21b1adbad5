"""A method of the user's own: they give the weights, and the jackknife gives the error bar."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkint.bandwidth.silverman import silverman_bandwidth
from jaxkint.batching import in_batches
from jaxkint.inputs.design import Design, kept_rows, random_blocks
from jaxkint.inputs.integrand import NOT_JAX
from jaxkint.inputs.sample import Frame, Sample
from jaxkint.kernels import Kernel
from jaxkint.numerics import Numbers, held, pad_rows
from jaxkint.results.rule import Rule, jackknife_bias
from jaxkint.results.status import Flag, flag_if
from jaxkint.weights.base import WIDER, Method


class CustomMethod(Method):
    """The base class for a method of your own. Define `weights`, and declare settings as fields.

    It then works in `integrate`, `quadrature`, `region_risk`, `study` and `select_bandwidth`, and
    in `average` unless the target is a sample. Its error bar holds the noise, any bias that falls
    like 1 / n, and the change at √2 times the bandwidth. No other bias shows in it, such as that of
    a kernel that hangs over a side of the bounds.

    Settings that are arrays are traced, and whole numbers may serve as sizes. Set the class
    attribute ``smooths = False`` if the bandwidth plays no part, and a study will not sweep it.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, jaxkint as jk
    >>> class Twicing(jk.CustomMethod):
    ...     def weights(self, x, keep, kernel, bandwidth, bounds):
    ...         def smooth(w):
    ...             return jk.kernel_sum(x, bandwidth, weights=w, kernel=kernel)
    ...         first = jnp.where(keep, 1 / smooth(keep), 0)
    ...         return first * (2 - smooth(first))
    >>> x = jax.random.normal(jax.random.key(0), (1000,))
    >>> result = jk.integrate(jax.scipy.stats.norm.pdf(x, 0, 0.5), x, method=Twicing())
    >>> round(float(result.value), 2)
    1.0
    """

    @abc.abstractmethod
    def weights(
        self, x: Array, keep: Array, kernel: Kernel, bandwidth: Array, bounds: tuple[Array, Array]
    ) -> Array:
        """The volume that each point stands for. It must be written with ``jax.numpy``.

        Parameters
        ----------
        x
            Shape ``(n, d)``: every point, within the bounds or not, in the data's units.
        keep
            Shape ``(n,)``: the rows to use, as the error bar leaves out blocks of them. The
            weights of the other rows are ignored, and so are those outside the bounds.
        kernel, bandwidth
            As given to `integrate`: d widths, or a matrix. By default, Silverman's widths.
        bounds
            ``(lower, upper)``, each ``(d,)`` and possibly infinite.

        Returns
        -------
        Shape ``(n,)``. The integral is ``weights @ values``.
        """

    def bind(self, sample: Sample, frame: Frame) -> Method:
        origin, unit = (a.astype(frame.dtype) for a in (frame.origin, frame.unit))
        # NumPy's integers would be traced, and so could not be sizes.
        method = jax.tree.map(lambda a: int(a) if isinstance(a, np.integer) else a, self)
        return _Jackknifed(method, origin, unit, len(sample.points))


class _Jackknifed(Method):
    """A custom method, and the way from a design back to the user's own rows and units."""

    method: CustomMethod
    origin: Numbers
    unit: Numbers
    n: int = eqx.field(static=True)

    def entries(self, n: int, d: int) -> int:
        # Nothing is known of the method, so it may hold a few tables of all pairs.
        return 4 * n * n

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, Array]:
        scale = silverman_bandwidth(design, kernel) if scale is None else scale
        bandwidth = scale * (self.unit if scale.ndim == 1 else self.unit[:, None])
        x, lower, upper = (
            self.origin + self.unit * a
            for a in (design.points[: self.n], design.lower, design.upper)
        )

        def own(keep: Array, factor: Any) -> Array:
            return self.method.weights(x, keep, kernel, factor * bandwidth, (lower, upper))

        def weigh(keep: Array, factor: Any) -> Array:
            weights = pad_rows(own(keep[: self.n], factor) / self.unit.prod(), len(keep))
            return jnp.where(keep & design.inside, weights, 0)

        _check_weights(own, f"{type(self.method).__name__}.weights", self.n)
        weights = weigh(design.present, 1)
        if not blocks:
            return Rule.without_errors(weights), scale
        kept = kept_rows(random_blocks(design, design.present), blocks) & design.present[:, None]
        # The column that keeps every row is the one with the wider bandwidth.
        factors = jnp.ones(1 + blocks, x.dtype).at[0].set(WIDER)
        others = in_batches(weigh, self.entries(*x.shape), kept.T, factors)
        changes = held(jnp.nan_to_num(others - weights, posinf=0, neginf=0)).T
        probes = jnp.stack([jackknife_bias(changes[:, 1:]), changes[:, 0]], axis=1)
        code = flag_if(jnp.isnan(weights).any(), Flag.NOT_FINITE)
        return Rule(weights, changes[:, 1:], probes, {}, code), scale


def _check_weights(weights: Callable[[Array, Any], Array], name: str, n: int) -> None:
    """Refuse a function that JAX cannot trace, that has the wrong shape, or that ignores `keep`."""
    try:
        traced = jax.make_jaxpr(lambda keep: weights(keep, 1))(np.ones(n, bool))
    except (*NOT_JAX, jax.errors.NonConcreteBooleanIndexError) as error:
        raise TypeError(
            f"{name} must be written with jax.numpy, and use keep as a mask, as in "
            "jnp.where(keep, ...), and not as an index."
        ) from error
    shapes = [result.shape for result in traced.out_avals]
    if shapes != [(n,)]:
        raise ValueError(f"{name} must return one number for each of the {n} points; got {shapes}.")
    (keep,) = traced.jaxpr.invars
    if not any(used is keep for equation in traced.eqns for used in equation.invars):
        raise ValueError(
            f"{name} ignores keep. The error bar needs the weights of the kept rows alone."
        )
