"""A bandwidth for each point: narrow where the sample is dense, and changing slowly."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxkint.bandwidth.metric import neighbour_scale, rounding_step
from jaxkint.bandwidth.scale import axis_widths, to_kernel_frame
from jaxkint.bandwidth.silverman import silverman_factor
from jaxkint.inputs.design import Distinct
from jaxkint.numerics import ball_volume, safe_sqrt, squared_distances

# The density is measured at this many rows, among at most this many neighbours.
_LANDMARKS = 256
_REFERENCES = 4096
# Between the widest and the narrowest kernel: an outlier's must not overflow float32.
_MAX_VOLUME_RATIO = 1e16
# A bound matters when the sample comes within this many of its own spreads of it.
_REACHED = 0.25


class LocalBandwidth(NamedTuple):
    """Row i has the bandwidth ``factor[i] * scale``."""

    scale: Array  # (d, d), or (d,)
    factor: Array  # (n,), at least 1
    step: Array  # (d,), what each column is rounded to
    rounded: Array  # whether every column is


def fixed_bandwidth(distinct: Distinct, scale: Array) -> LocalBandwidth:
    """The same `scale` for every row."""
    landmarks, counts = distinct.thinned(_LANDMARKS)
    return LocalBandwidth(
        scale, jnp.ones_like(distinct.counts), *rounding_step(landmarks, counts > 0)
    )


def local_bandwidth(
    distinct: Distinct,
    lower: Array,
    upper: Array,
    *,
    open_width: float,
    boxed_width: float,
    growth: float,
    may_tilt: bool,
) -> LocalBandwidth:
    """Choose the bandwidths of `Balanced`, whose settings these are, for a Gaussian kernel.

    `may_tilt` says that the kernel's mass behind one side is known for any scale. Behind two
    sides it never is, so there the scale is diagonal.
    """
    points, d = distinct.points, distinct.points.shape[1]
    landmarks, landmark_counts = distinct.thinned(_LANDMARKS)
    live = landmark_counts > 0
    step, rounded = rounding_step(landmarks, live)

    gaps = jnp.stack([points.min(0) - lower, upper - points.max(0)])
    reached = gaps < _REACHED * jnp.std(landmarks, axis=0, where=live[:, None])
    boxed = reached.mean(dtype=points.dtype) ** 2
    diagonal = jnp.isfinite(gaps).any(0).sum() > (1 if may_tilt else 0)
    scale = neighbour_scale(landmarks, live, step, diagonal)

    references, counts = distinct.thinned(_REFERENCES)
    z, z_landmarks, z_references = (
        to_kernel_frame(scale, a)[0] for a in (points, landmarks, references)
    )
    # Repeats that come from rounding are separate draws; those of a Metropolis chain are not.
    size = jnp.where(rounded, distinct.counts.sum(), distinct.size)
    width = (open_width + boxed * (boxed_width - open_width)) * silverman_factor(size, d)
    wanted = jnp.where(live, width * _local_spread(z_landmarks, z_references, counts), jnp.inf)
    widths = _lower_envelope(z, z_landmarks, wanted, d * growth)
    # A kernel narrower than the rounding step would see the gaps in the lattice.
    widths = jnp.maximum(widths, jnp.max(step / axis_widths(scale)))
    factor = jnp.minimum(widths / widths.min(), _MAX_VOLUME_RATIO ** (1 / max(d, 2)))
    return LocalBandwidth(scale * widths.min(), factor, step, rounded)


def _local_spread(z: Array, references: Array, counts: Array) -> Array:
    """At each row, the standard deviation of a normal law whose peak is the density there."""
    d = z.shape[1]
    distances = jnp.where(counts > 0, squared_distances(z, references), jnp.inf)
    most = math.isqrt(len(references)) + 1
    # XLA's fast selection on the CPU is for float32 alone.
    nearest = lax.top_k(-lax.stop_gradient(distances).astype(jnp.float32), most)[1]
    k = jnp.sqrt(jnp.sum(counts > 0)).astype(jnp.int32)
    share = jnp.sum(counts[nearest] * (jnp.arange(most) < k), axis=1) / counts.sum()
    radius = safe_sqrt(jnp.sum((z - references[nearest[:, k]]) ** 2, axis=1))
    return radius * ball_volume(d) ** (1 / d) / (math.sqrt(2 * math.pi) * share ** (1 / d))


def _lower_envelope(z: Array, landmarks: Array, wanted: Array, slope: float) -> Array:
    """min over landmarks j of ``wanted[j] + slope * |z - landmark j|``, for each row."""

    def lower(best: Array, landmark: tuple[Array, Array]) -> tuple[Array, None]:
        distance = safe_sqrt(squared_distances(landmark[0][None], z)[0])
        return jnp.minimum(best, landmark[1] + slope * distance), None

    return lax.scan(lower, jnp.full_like(z[:, 0], jnp.inf), (landmarks, wanted))[0]
