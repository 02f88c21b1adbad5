"""From checked input to a method's weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkint.batching import side_by_side
from jaxkint.inputs.design import BLOCKS, Design
from jaxkint.inputs.domain import Domain, read_domain
from jaxkint.inputs.options import is_valid_scale, read_bandwidth
from jaxkint.inputs.rank import is_flat, require_rows
from jaxkint.inputs.sample import read_sample
from jaxkint.integrals.clouds import Region, measure_region
from jaxkint.kernels import Kernel, check_kernel
from jaxkint.loops import vectorised_jit
from jaxkint.numerics import Numbers, is_traced, pad_rows, padded_size
from jaxkint.results.rule import Rule
from jaxkint.results.status import Flag, flag_if
from jaxkint.sums.budget import budgeted, require_feasible
from jaxkint.weights.base import Method

# No sample that fits in memory fills more dimensions, and compile time grows with them.
MAX_DIMENSION = 128
# Keeps every index within 32 bits, and the replicate weights within a few gigabytes.
MAX_POINTS = 30_000_000
_REMEDY = "Use fewer points or columns: the defaults are near linear in n up to d = 3."


class Setup(eqx.Module):
    """Checked input, ready for the kernel sums."""

    domain: Domain
    region: Region | None
    design: Design
    method: Method
    kernel: Kernel
    #: The bandwidth in the sample's frame, if one was given.
    scale: Numbers | None

    @property
    def _pairs(self) -> float:
        n, d = self.domain.sample.points.shape
        return self.method.exact_pairs(n, d, self.kernel, self.scale)

    def weights(self) -> Array:
        """The weights alone, for use under ``jit``: no replicate is computed."""
        sample, frame = self.domain.sample, self.domain.frame
        rule = eqx.filter_jit(_rule)(self.design, self.method, self.kernel, self.scale, 0)[0]
        return rule.weights[: len(sample.points)] * frame.unit.prod().astype(rule.weights.dtype)

    def build(self) -> tuple[Rule, Array | None]:
        """The method's rule and bandwidth, in the sample's frame. A known rule is NumPy's."""
        n = len(self.domain.sample.points)
        with budgeted(self._pairs, _REMEDY, traced=is_traced(self), mesh=self.design.mesh):
            found = _build(self.design, self.method, self.kernel, self.scale, self.domain.code)
        if self.design.mesh is not None and not is_traced(found):
            # Rows may lie on another host, and each needs all of them.
            everywhere = NamedSharding(self.design.mesh, PartitionSpec())
            found = jax.jit(lambda same: same, out_shardings=everywhere)(found)
        rule, bandwidth = found if is_traced(found) else jax.device_get(found)
        return jax.tree.map(lambda leaf: leaf[:n] if leaf.ndim else leaf, rule), bandwidth

    def refuse_too_many(self) -> None:
        """Raise now if `build` would, so that no other work comes first."""
        require_feasible(self._pairs, _REMEDY, self.design.mesh)

    def refuse_too_few(self, code: Numbers) -> None:
        """Raise if `code` is known to say that the sample has too few distinct points."""
        if is_traced(code) or not (np.asarray(code) & Flag.TOO_FEW).any():
            return
        rows = self.domain.sample.points[self.domain.inside]
        where = "" if self.domain.inside.all() else " within the bounds and any region,"
        raise ValueError(
            f"x has only {len(np.unique(rows, axis=0))} distinct points{where} in {rows.shape[1]} "
            f"dimensions, but at least {self.method.min_points(rows.shape[1])} are needed."
        )


def read_setup(
    x: Any,
    bounds: Any,
    method: Method,
    kernel: Kernel,
    bandwidth: Any,
    mesh: Mesh | None = None,
    *,
    region: Callable | None = None,
    periodic: Any = None,
    groups: Any = None,
) -> Setup:
    """Refuse bad input whose values are known, and turn the rest into flags."""
    check_method(method)
    sample = read_sample(x)
    n, d = sample.points.shape
    check_kernel(kernel, d)
    require_rows(n, d, max(method.min_points(d), d + 1))
    if d > MAX_DIMENSION or n > MAX_POINTS:
        raise ValueError(
            f"x has n = {n} points in d = {d} dimensions; the limits are {MAX_POINTS:,} points "
            f"and {MAX_DIMENSION} dimensions. Use fewer rows or columns."
        )
    domain = read_domain(sample, bounds, region, periodic, groups)
    sample, frame = domain.sample, domain.frame
    method.check(domain.lower, domain.upper)
    scale = None if bandwidth is None else read_bandwidth(bandwidth, sample.form)
    code = domain.code | flag_if(is_flat(sample, frame), Flag.DEGENERATE)
    if scale is not None:
        code |= flag_if(~is_valid_scale(scale), Flag.BAD_BANDWIDTH)
        scale = frame.measure(scale)

    measured = nodes = None
    if region is not None:
        measured = measure_region(domain, region)
        volumes = measured.cloud.weights.ravel() * (measured.volume / frame.unit.prod())
        nodes = (
            measured.cloud.nodes.reshape(-1, d).astype(frame.dtype),
            volumes.astype(frame.dtype),
        )
        code |= measured.code
    size = padded_size(n)
    design = Design(
        pad_rows(frame.locate(sample.points).astype(frame.dtype), size),
        np.arange(size) < n,
        pad_rows(domain.inside, size),
        frame.place(domain.lower),
        frame.place(domain.upper),
        pad_rows(domain.groups + 1, size) - 1,
        nodes,
        domain.bounded,
        mesh,
    )
    domain = dataclasses.replace(domain, code=code)
    return Setup(domain, measured, design, method.bind(sample, frame), kernel, scale)


def check_method(method: object) -> None:
    """Refuse anything but a method instance."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be an instance such as jk.LeaveOneOut(); got {method!r}.")


def _rule(design: Design, method: Method, *options: Any) -> tuple[Rule, Array | None]:
    entries = method.entries(*design.points.shape)
    return side_by_side(type(method).rule, entries)(method, design, *options)


@vectorised_jit
def _build(
    design: Design, method: Method, kernel: Kernel, scale: Array | None, code: Array
) -> tuple[Rule, Array | None]:
    rule, bandwidth = _rule(design, method, kernel, scale, BLOCKS)
    return dataclasses.replace(rule, code=jnp.where(code != 0, code, rule.code)), bandwidth
