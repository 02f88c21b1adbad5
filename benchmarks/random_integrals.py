"""Families of integration problems with random parameters, on which no setting was chosen.

Each family maps a generator to a function that gives an estimate, and to the true value.
"""

import math
import zlib
from functools import partial

import numpy as np
from scipy import special, stats

import jaxkint as jk
from benchmarks import integrals
from benchmarks.simulators import DESIGNS

BOX = (0, 1)
# Smaller errors are rounding.
FLOOR = 1e-9
PROFILES = (np.cos, np.arctan, lambda s: np.hypot(1, s), lambda s: 1 / (1 + s * s), special.expit)
FACTORS = (np.cosh, lambda t: 2 + np.sin(2 * t), lambda t: 1 / (1 + t**2), integrals.gaussian(1.2))
ROUGH_FACTORS = (abs, lambda t: abs(t) ** 0.4, lambda t: 1.0 + (t > 0), lambda t: np.exp(-abs(t)))


def pick(rng, options):
    return options[rng.integers(len(options))]


def _product(rng, d, factors):
    factor, rate = pick(rng, factors), rng.uniform(2, 7) / d**0.5
    return integrals.product(lambda t: factor(rate * t), rng.uniform(0.2, 0.8, d), 0, 1)


def _smooth(rng, d):
    if rng.random() < 0.3:
        (first, a), (second, b) = _product(rng, d, FACTORS), _product(rng, d, FACTORS)
        return lambda x: first(x) / a + second(x) / b, 2.0
    profile, rates = pick(rng, PROFILES), rng.normal(size=d) * rng.uniform(1, 4) / d**0.5
    start = rng.normal() - rates.sum() / 2
    return integrals.ridge(lambda s: profile(s + start), rates)


def _detailed(rng, d):
    """Several waves, or a narrow peak on a slope."""
    if rng.random() < 0.5:
        return integrals.oscillatory(rng.uniform(0.3, 1, d) * 50 / d**1.5)
    width = rng.uniform(0.03, 0.06) * d
    peak, mass = integrals.product(integrals.gaussian(width), rng.uniform(0.2, 0.8, d), 0, 1)
    return lambda x: peak(x) + np.sin(x[:, 0]), mass + 1 - math.cos(1)


def _skewed_inputs(rng, d):
    """A function of a product of powers, as physical formulas are, over wide ranges."""
    starts, powers = rng.uniform(0.05, 1, d), rng.uniform(-1.5, 1.5, (3, d)) / d**0.5
    ends = [(starts + side) ** (powers + 1) / (powers + 1) for side in (0, 1)]
    return lambda x: np.exp(np.log(x + starts) @ powers.T).sum(1), (ends[1] - ends[0]).prod(1).sum()


def in_box(rng, function, designs, dimensions=(2, 3, 5, 8), sizes=(128, 512), noise=(0,)):
    d, n = pick(rng, dimensions), pick(rng, sizes)
    (phi, truth), x = function(rng, d), DESIGNS[pick(rng, designs)](rng, n, d)
    y = phi(x) + pick(rng, noise) * phi(x).std() * rng.normal(size=n)
    return partial(jk.integrate, y, x, bounds=BOX), truth


def on_grid(rng):
    d = pick(rng, (2, 3))
    axes = [(np.arange(count) + 0.5) / count for count in rng.integers(4, 9, d)]
    x, (phi, truth) = np.stack(np.meshgrid(*axes), -1).reshape(-1, d), _smooth(rng, d)
    return partial(jk.integrate, phi(x), x, bounds=BOX), truth


def _normal(rng, d):
    root = np.eye(d) + rng.uniform(0, 0.5) * rng.normal(size=(d, d)) / d**0.5
    return 0.25 * rng.normal(size=d), rng.uniform(0.2, 0.45) * root @ root.T


def _density(rng, d):
    """One that is not a product."""
    centre, covariance = _normal(rng, d)
    normal, slope = stats.multivariate_normal(centre, covariance), rng.normal(size=d) / d**0.5
    other = stats.multivariate_normal(*_normal(rng, d))
    bend = rng.uniform(0.1, 0.4) * np.eye(d)[-1] * (d > 1)
    return pick(
        rng,
        [
            stats.multivariate_t(centre, 0.8 * covariance, df=rng.uniform(8, 25)).pdf,
            lambda x: 2 * normal.pdf(x) * special.expit(3 * (x - centre) @ slope),
            lambda x: normal.pdf(x) * (1 + np.sin(2 * (x - centre) @ slope)),
            lambda x: 0.6 * normal.pdf(x) + 0.4 * other.pdf(x),
            lambda x: normal.pdf(x - bend * (x[:, :1] ** 2 - 0.4)),
        ],
    )


def _independent_density(rng, d):
    laws = stats.t(12), stats.loggamma(4, -2.4, 2), stats.gennorm(2.6, 0, 1.5), stats.skewnorm(1.5)
    law, centre, scale = pick(rng, laws), 0.2 * rng.normal(size=d), rng.uniform(0.4, 0.65, d)
    return lambda x: (law.pdf((x - centre) / scale) / scale).prod(1)


def on_open_domain(rng, density, dimensions=(2, 3, 4, 6), sizes=(512,)):
    d, law = pick(rng, dimensions), pick(rng, (stats.norm(), stats.t(7), stats.laplace(0, 0.8)))
    x = law.rvs((pick(rng, sizes), d), random_state=rng)
    return partial(jk.integrate, density(rng, d)(x), x), 1.0


def over_sample(rng):
    d, n = pick(rng, (2, 4, 8, 16)), 1024
    shift, first, second = rng.normal(size=(3, d)) * (rng.random((3, d)) < 3 / d**0.7) / d**0.35
    train, test = pick(rng, (stats.norm(), stats.t(9))).rvs((2, n, d), random_state=rng)
    test = rng.uniform(0.7, 1.05) * test + 0.5 * np.tanh(shift + rng.random() * test[:, ::-1])
    noise = pick(rng, (0, 0.2))
    losses = [
        (np.sin(x @ first) + 0.4 * x @ second + noise * rng.normal(size=n)) ** 2
        for x in (train, test)
    ]
    return partial(jk.average, losses[0], train, over=test), losses[1].mean()


def _by_weights(family, rng):
    estimate, truth = family(rng)
    return partial(estimate, method=jk.Balanced()), truth


def in_clusters(rng, counts, unequal=0.0):
    """The sample is tilted, and each of its clusters has a size of its own."""
    d, n = pick(rng, (1, 2, 3)), 1024
    count, turn = pick(rng, counts), np.linalg.cholesky(_normal(rng, d)[1])
    turn *= np.exp(rng.normal(size=d))
    centres, density = 6 * math.sqrt(count - 1) * rng.normal(size=(count, d)), _density(rng, d)
    sizes, labels = np.exp(-unequal * rng.random(count)), rng.integers(count, size=n)
    z = rng.normal(size=(n, d)) * sizes[labels, None] + centres[labels]
    y = sum(
        density(1.3 / s * (z - c)) * (1.3 / s) ** d for c, s in zip(centres, sizes, strict=True)
    )
    return partial(jk.integrate, y / np.linalg.det(turn), z @ turn.T), count


_rough = partial(_product, factors=ROUGH_FACTORS)
_SMOOTH_AND_LOW = partial(
    in_box, function=_smooth, designs=["random", "skewed"], dimensions=(1, 2, 3), sizes=(1024,)
)
#: Each with the number of problems to draw.
FAMILIES = {
    "smooth": (partial(in_box, function=_smooth, designs=list(DESIGNS)), 120),
    "smooth, large": (
        partial(
            in_box, function=_smooth, designs=list(DESIGNS), dimensions=(1, 2, 3, 5), sizes=(2000,)
        ),
        40,
    ),
    "detailed": (
        partial(in_box, function=_detailed, designs=list(DESIGNS), dimensions=(1, 2, 3)),
        80,
    ),
    "power laws": (partial(in_box, function=_skewed_inputs, designs=list(DESIGNS)), 80),
    "uneven": (partial(in_box, function=_smooth, designs=["skewed"], dimensions=(5, 8, 12)), 100),
    "product": (
        partial(in_box, function=partial(_product, factors=FACTORS), designs=list(DESIGNS)),
        80,
    ),
    "rough": (
        partial(
            in_box,
            function=_rough,
            designs=["random", "skewed"],
            dimensions=(1, 2, 3, 6),
            noise=(0, 0, 0.3),
        ),
        160,
    ),
    "rough, even": (
        partial(
            in_box,
            function=_rough,
            designs=["Latin", "Sobol"],
            dimensions=(1, 2, 3, 6),
            noise=(0, 0, 0.3),
        ),
        160,
    ),
    "grid": (on_grid, 80),
    "open": (partial(on_open_domain, density=_density), 140),
    "open product": (partial(on_open_domain, density=_independent_density), 80),
    "open, large": (
        partial(on_open_domain, density=_density, dimensions=(2, 3), sizes=(16384,)),
        40,
    ),
    "table": (over_sample, 80),
    "table, weights": (partial(_by_weights, over_sample), 200),
    "weights, box": (partial(_by_weights, _SMOOTH_AND_LOW), 200),
    "weights, open": (partial(_by_weights, partial(in_clusters, counts=(1, 1, 2, 8))), 300),
    "weights, many clusters": (partial(_by_weights, partial(in_clusters, counts=(8, 12))), 150),
    "weights, unequal clusters": (
        partial(_by_weights, partial(in_clusters, counts=(2, 3), unequal=2.5)),
        150,
    ),
}


def problems(family):
    """The same ones each time."""
    draw, count = FAMILIES[family]
    return (draw(np.random.default_rng([zlib.crc32(family.encode()), k])) for k in range(count))
