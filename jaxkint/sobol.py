"""Evenly spread points, in independent sets."""

import functools

import numpy as np

from jaxkint.numerics import Numbers, scramble, special_functions

# Every point of this lattice, moved by half a step, is exact in float32.
_BITS = 23


@functools.lru_cache(maxsize=8)
def _lattice(d: int, power: int) -> np.ndarray:
    from scipy.stats import qmc

    points = qmc.Sobol(d, bits=_BITS, rng=0).random_base2(power)
    return np.ascontiguousarray((points.T * 2**_BITS).astype(np.uint32))


def _shifted(d: int, size: int, seed: Numbers) -> Numbers:
    """Shape ``(d, size)``: scrambled Sobol points under the digital shift that `seed` names."""
    shift = scramble(scramble(seed[None]) + np.arange(d, dtype=np.uint32)[:, None]) >> 32 - _BITS
    digits = _lattice(d, max(size - 1, 1).bit_length())[:, :size] ^ shift
    return (digits.astype(np.float32) + 0.5) / 2**_BITS


def uniform_points(d: int, size: int, sets: int = 1) -> np.ndarray:
    """Shape ``(size, d)``: always the same points in the unit cube, one set after another."""
    parts = [_shifted(d, size // sets, seed) for seed in np.arange(sets, dtype=np.uint32)]
    return np.concatenate(parts, axis=1).T.astype(float, order="C")


def normal_points(d: int, size: int, seed: Numbers) -> Numbers:
    """Shape ``(d, size)``: one set of normal points."""
    return special_functions(seed).ndtri(_shifted(d, size, seed))


def seeds(entropy: Numbers, shape: tuple[int, ...]) -> Numbers:
    """Unrelated 32-bit seeds, from a vector of 32-bit numbers."""
    mixed = scramble(scramble(entropy) + np.arange(len(entropy), dtype=np.uint32))
    counter = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    return scramble(mixed.sum(dtype=np.uint32) + counter)
