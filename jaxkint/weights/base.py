"""What a method is: a way from a sample to a rule."""

import math
from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
from jax import Array

from jaxkint.inputs.design import Design
from jaxkint.inputs.sample import Frame, Sample
from jaxkint.kernels import Kernel
from jaxkint.numerics import Numbers
from jaxkint.results.rule import Rule

# The share of the sum of |weight * value| that doubtful points may carry without a flag.
TOLERATED_SHARE = 0.08
#: The smoothing bias is probed at this multiple of the bandwidth, where it is twice as large.
WIDER = math.sqrt(2)
#: A few arrays, each with a column for every replicate.
ENTRIES_PER_POINT = 64
# A side is out of the sample's reach when the gap to it is this share of the sample's range.
_UNREACHED_GAP = 0.25


def stops_short(extent: Sequence[Numbers], sides: Sequence[Numbers]) -> tuple[Numbers, Numbers]:
    """For each axis, whether points of this `extent` end well before its lower and upper side."""
    gap = _UNREACHED_GAP * (extent[1] - extent[0])
    return ~(extent[0] - sides[0] < gap), ~(sides[1] - extent[1] < gap)


class Method(eqx.Module):
    """A way to weight the points of a sample. To write your own, subclass `CustomMethod`."""

    #: Whether the kernel and the bandwidth matter to it.
    smooths: ClassVar[bool] = True

    def rule(
        self, design: Design, kernel: Kernel, scale: Array | None, blocks: int
    ) -> tuple[Rule, Array | None]:
        """The rule and the bandwidth that it used, in the design's frame.

        `scale` is ``None`` to choose the bandwidth. With no `blocks` only the weights count.
        """
        raise NotImplementedError(f"{type(self).__name__} has a rule only once it is bound.")

    def bind(self, sample: Sample, frame: Frame) -> "Method":
        """This method, with whatever it needs of the points in the user's own units."""
        return self

    def check(self, lower: Numbers, upper: Numbers) -> None:
        """Refuse bounds that the method cannot work with."""

    def min_points(self, d: int) -> int:
        """The fewest points that the method works with."""
        return max(2, d + 1)

    def entries(self, n: int, d: int) -> int:
        """About how many numbers `rule` holds at once, which limits how many run side by side."""
        return n * (ENTRIES_PER_POINT + 4 * d)

    def exact_pairs(self, n: int, d: int, kernel: Kernel, scale: Array | None) -> float:
        """About how many kernel evaluations `rule` makes."""
        return 0.0
