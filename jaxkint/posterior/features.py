"""Stein features that every question shares: ``div v + v . score`` has mean zero for any field v.

Polynomial fields give the zero-variance control variates of Mira, Solgi and Imparato, and kernel
fields the control functionals of Oates, Girolami and Chopin.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxkint.numerics import Numbers, namespace, safe_divide

# Each feature adds 1/n to the relative variance of whatever it does not explain.
_DRAWS_PER_FEATURE = 3
# The cost is cubic. It pays only in few dimensions, where the features reach a high degree.
_MAX_FEATURES, _MAX_FEATURES_WIDE, _WIDE = 1330, 600, 18
# Features x draws: 240 MB.
_MAX_ENTRIES = 30_000_000
_MAX_DEGREE, _MAX_LEADER_POWER = 10, 2
_KNOTS = np.linspace(-2.5, 2.5, 6)
_KERNELS, _MIN_KERNELS = 400, 20
_MAX_NARROW_DIMENSION = 5
# How many nested sets of features each question chooses among.
_SIZES = 4


def shared_features(
    z: Numbers, g: Numbers, x: Numbers, slopes: Numbers, leaders: Numbers, weights: Numbers
) -> tuple[Numbers, list[int]]:
    """The constant 1, then as many groups as the draws support; and the sizes to choose among.

    Parameters
    ----------
    z, g
        Whitened points ``(d, n)`` and their scores.
    x, slopes
        Standardised points, and the score along a direction in which each coordinate grows.
    leaders
        Rows u for which u . z is a coordinate that shapes the law of the others, most first.
    """
    xp, n = namespace(z), z.shape[1]
    affordable = _MAX_FEATURES if len(z) <= _WIDE else _MAX_FEATURES_WIDE
    most = min(n // _DRAWS_PER_FEATURE, affordable, _MAX_ENTRIES // n)
    groups = [xp.ones((1, n), z.dtype)]
    for group in _groups(z, g, x, slopes, leaders, lambda: most + 1 - sum(map(len, groups))):
        groups.append(safe_divide(group, xp.sqrt(group**2 @ weights)[:, None]))
    ends = np.cumsum([len(group) for group in groups[1:]], dtype=int)
    chosen = np.unique(np.linspace(len(ends) - 1, 0, _SIZES, endpoint=False).astype(int))
    return xp.concatenate(groups), ends[chosen].tolist() if len(ends) else []


def _groups(
    z: Numbers, g: Numbers, x: Numbers, slopes: Numbers, leaders: Numbers, room: Callable[[], int]
) -> Iterator[Numbers]:
    d, of_degree = len(z), _polynomials(z, g)
    degrees = iter(range(1, _MAX_DEGREE + 1))

    def polynomials(count: int) -> Iterator[Numbers]:
        for degree in itertools.islice(degrees, count):
            if math.comb(d + degree - 1, degree) <= room():
                yield next(of_degree)

    def kernels(squared_length: float, offset: float) -> Iterator[Numbers]:
        if room() >= _MIN_KERNELS and d <= room():
            count = min(room(), _KERNELS, 15 * d * d)
            centres = z[:, ((np.arange(count) + offset) * z.shape[1] / count).astype(int)]
            yield _kernels(z, g, centres.T, squared_length)

    def scaled(u: Numbers) -> Iterator[Numbers]:
        # A scale parameter t multiplies the others' scores. These fields are not gradients.
        t = u @ z
        for power in range(1, _MAX_LEADER_POWER + 1):
            if 1 < d <= room():
                yield t ** (power - 1) * (t * g + power * u[:, None])

    yield from polynomials(1)
    quadratic = d * (d + 1) // 2 <= room()
    yield from polynomials(1)
    yield from scaled(leaders[0])
    if not quadratic and d <= room():
        yield x * slopes + 1
    if d * len(_KNOTS) <= room():
        u = x - _KNOTS.astype(x.dtype)[:, None, None]
        yield (namespace(u).exp(-u * u / 2) * (slopes - u)).reshape(-1, z.shape[1])
    yield from polynomials(_MAX_DEGREE)
    for u in leaders[1:]:
        yield from scaled(u)
    yield from kernels(d, 0.25)
    if d <= _MAX_NARROW_DIMENSION:
        yield from kernels(d / 6, 0.75)


def _polynomials(z: Numbers, g: Numbers) -> Iterator[Numbers]:
    """For each degree in turn, the features of the monomials' gradients.

    With L the operator from a function to its gradient's feature, the product rule gives
    ``L(Q z_a) = z_a L(Q) + Q g_a + 2 dQ/dz_a``.
    """
    older, last, features = namespace(z).ones_like(z[:1]), z, g
    older_index: dict[tuple, int] = {(): 0}
    index: dict[tuple, int] = {(a,): a for a in range(len(z))}
    for degree in itertools.count(2):
        yield features
        terms = list(itertools.combinations_with_replacement(range(len(z)), degree))
        axis, q = np.array([[t[-1], index[t[:-1]]] for t in terms]).T
        power = np.array([t[:-1].count(t[-1]) for t in terms], z.dtype)[:, None]
        derivative = power * older[np.array([older_index[t[:-2]] for t in terms])]
        features = z[axis] * features[q] + last[q] * g[axis] + 2 * derivative
        older, last = last, last[q] * z[axis]
        older_index, index = index, {t: k for k, t in enumerate(terms)}


def _kernels(z: Numbers, g: Numbers, centres: Numbers, squared_length: float) -> Numbers:
    """The features of the gradients of Gaussian bumps."""
    xp = namespace(z)
    squared = ((z * z).sum(0) - 2 * centres @ z + (centres**2).sum(1)[:, None]) / squared_length
    inward = centres @ g - (z * g).sum(0)
    return xp.exp(xp.maximum(-squared / 2, -60)) * (squared - len(z) + inward)
