"""The sample together with where it counts: bounds, a region, and axes that wrap round."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from jaxkint.inputs.groups import read_groups
from jaxkint.inputs.options import inside_bounds, read_bounds
from jaxkint.inputs.region import contains
from jaxkint.inputs.sample import Form, Frame, Sample
from jaxkint.numerics import Numbers, is_traced, namespace
from jaxkint.results.status import Flag, flag_if

# As a share of the points' range.
_NEAR_A_SIDE = 0.1


class Domain(eqx.Module):
    """Checked input, in the user's units.

    Attributes
    ----------
    sample
        With its periodic axes wrapped into their bounds.
    inside
        The rows within the bounds and the region.
    groups, blocks
        See `read_groups`.
    code
        The faults of traced input, which could not be refused.
    bounded
        False if there is no region, and the bounds are known to be all infinite.
    """

    sample: Sample
    frame: Frame
    lower: Numbers
    upper: Numbers
    inside: Numbers
    groups: Numbers
    code: Numbers
    region: Callable | None = eqx.field(static=True)
    periodic: tuple[bool, ...] = eqx.field(static=True)
    blocks: int = eqx.field(static=True)
    bounded: bool = eqx.field(static=True)

    @property
    def used(self) -> Numbers | None:
        """`inside`, or ``None`` where every row is known to be."""
        return self.inside if self.bounded else None

    def admit(self, points: Numbers) -> tuple[Numbers, Numbers]:
        """Other points, wrapped as the sample is; and which of them are inside."""
        return _admit(points, self.lower, self.upper, self.periodic, self.region, self.sample.form)


def read_domain(
    sample: Sample, bounds: Any, region: Callable | None, periodic: Any, groups: Any
) -> Domain:
    """Refuse bad input whose values are known, and turn the rest into flags."""
    lower, upper = read_bounds(bounds, sample.form)
    wraps = _read_periodic(periodic, sample.form)
    xp, endless = (
        namespace(sample.points, lower, upper),
        ~namespace(lower, upper).isfinite(upper - lower),
    )
    if not is_traced(endless) and (endless & wraps).any():
        raise ValueError(
            f"Column {sample.form.columns[np.argmax(endless & wraps)]} is periodic, so it needs "
            "finite bounds: one whole turn, such as 0 and 24."
        )
    _refuse_pairs_by_axis(sample.points, lower, upper)
    points, inside = _admit(sample.points, lower, upper, tuple(wraps), region, sample.form)
    if not is_traced(inside) and not inside.any():
        where = f"the bounds {lower} to {upper}" + (" and the region" if region else "")
        raise ValueError(
            f"No point of x lies within {where}: the points run from {points.min(0)} to "
            f"{points.max(0)}. Bounds are (lower, upper)."
        )
    code = flag_if(~xp.isfinite(points).all(), Flag.NOT_FINITE)
    code |= flag_if(
        ~((lower < upper).all() & inside.any()) | (endless & wraps).any(), Flag.BAD_BOUNDS
    )
    sample = Sample(points, sample.form)
    frame = sample.frame()
    numbers, blocks = read_groups(groups, frame.locate(points))
    bounded = (
        region is not None or is_traced((lower, upper)) or bool(np.isfinite([lower, upper]).any())
    )
    periodic = tuple(wraps.tolist())
    return Domain(
        sample, frame, lower, upper, inside, numbers, code, region, periodic, blocks, bounded
    )


def _refuse_pairs_by_axis(points: Numbers, lower: Numbers, upper: Numbers) -> None:
    """With two axes, SciPy's (low, high) for each looks like (lower, upper), but for the points."""
    if len(lower) != 2 or is_traced((points, lower, upper)) or np.isinf([lower, upper]).any():
        return
    given, ends = np.array([lower, upper]), np.array([points.min(0), points.max(0)])
    near = _NEAR_A_SIDE * (ends[1] - ends[0])
    if (abs(given.T - ends) < near).all() and (abs(given - ends) > 2 * near).any():
        raise ValueError(
            f"bounds are (lower, upper), but the points fill {given.tolist()} as a (low, high) for "
            f"each axis. For that box, write {tuple(given.T.tolist())}."
        )


def wrap(points: Numbers, lower: Numbers, upper: Numbers, periodic: tuple[bool, ...]) -> Numbers:
    """The same points, with each periodic axis within its bounds."""
    if not any(periodic):
        return points
    xp = namespace(points, lower, upper)
    start, turn = (xp.where(np.array(periodic), side, 1) for side in (lower, upper - lower))
    outside = np.array(periodic) & ((points < lower) | (points > upper))
    return xp.where(outside, start + (points - start) % turn, points).astype(points.dtype)


def _admit(
    points: Numbers,
    lower: Numbers,
    upper: Numbers,
    periodic: tuple[bool, ...],
    region: Callable | None,
    form: Form,
) -> tuple[Numbers, Numbers]:
    points = wrap(points, lower, upper, periodic)
    inside = inside_bounds(points, lower, upper)
    return points, inside if region is None else inside & contains(region, form, points)


def _read_periodic(periodic: Any, form: Form) -> np.ndarray:
    d = len(form.columns)
    wraps = np.zeros(d, bool)
    if isinstance(periodic, bool):
        return wraps | periodic
    axes = [] if periodic is None else [periodic] if np.isscalar(periodic) else list(periodic)
    if len(axes) == d and all(isinstance(axis, bool | np.bool_) for axis in axes):
        return np.array(axes)
    owners = [label for label, shape in form.groups for _ in np.ndindex(shape)]
    for axis in axes:
        if axis in owners:
            wraps |= [owner == axis for owner in owners]
        elif isinstance(axis, int | np.integer) and -d <= axis < d and not form.reordered:
            wraps[axis] = True
        else:
            known = f"the names {list(form.labels)}" if form.labels else f"the axes 0 to {d - 1}"
            raise ValueError(f"periodic lists {axis!r}, but the sample has {known}.")
    return wraps
