"""Engineering simulators on the unit cube, and designs to run them on.

`REPORTED` holds five standard ones, as Surjanovic and Bingham's Virtual Library of Simulation
Experiments defines them. Settings were chosen on `TUNING` and on the integrals of `integrals.py`.
"""

import functools

import numpy as np
from scipy.stats import beta, qmc


def on(*ranges):
    """Make a formula of physical inputs a function of rows in the unit cube."""
    low, high = np.array(ranges, float).T

    def wrap(formula):
        def simulator(u):
            return formula(*(low + u * (high - low)).T)

        simulator.d = len(ranges)
        return simulator

    return wrap


@on(*[(-np.pi, np.pi)] * 3)
def ishigami(a, b, c):
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


@on((50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300))
def otl_circuit(rb1, rb2, rf, rc1, rc2, gain):
    load = gain * (rc2 + 9)
    base = 12 * rb2 / (rb1 + rb2)
    return ((base + 0.74) * load + 11.35 * rf + 0.74 * rf * load / rc1) / (load + rf)


@on((30, 60), (0.005, 0.02), (0.002, 0.01), (1e3, 5e3), (9e4, 11e4), (290, 296), (340, 360))
def piston(mass, area, volume, spring, pressure, ambient, filling):
    force = pressure * area + 19.62 * mass - spring * volume / area
    gas = pressure * volume * ambient / filling
    swept = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * gas) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * gas / swept**2))


@on(
    *[(0.05, 0.15), (100, 5e4), (63070, 115600), (990, 1110)],
    *[(63.1, 116), (700, 820), (1120, 1680), (9855, 12045)],
)
def borehole(rw, r, tu, hu, tl, hl, length, kw):
    log = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log * (1 + tu / tl) + 2 * length * tu / (rw**2 * kw))


@on(
    *[(150, 200), (220, 300), (6, 10), (-10, 10), (16, 45)],
    *[(0.5, 1), (0.08, 0.18), (2.5, 6), (1700, 2500), (0.025, 0.08)],
)
def wing_weight(area, fuel, aspect, sweep, pressure, taper, chord, load, gross, paint):
    cos = np.cos(np.radians(sweep))
    shape = (aspect / cos**2) ** 0.6 * taper**0.04 * (100 * chord / cos) ** -0.3
    size = area**0.758 * fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return 0.036 * size * shape + area * paint


@on(*[(0, 1)] * 5)
def friedman(a, b, c, d, e):
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


@on((2, 4), (2, 4), (2.5e7, 3.3e7), (300, 700), (800, 1200), (80, 120))
def cantilever(width, depth, modulus, sideways, downwards, length):
    load = np.hypot(downwards / depth**2, sideways / width**2)
    return 4 * length**3 / (modulus * width * depth) * load


@on((0.8, 1.2), (0.7, 1.3), (0.05, 0.15), (0.4, 0.6), (0.6, 1.4), (0.6, 1.4))
def oscillator(mass, first, second, limit, force, pulse):
    rate = np.sqrt((first + second) / mass)
    return 3 * limit - 2 * force / (mass * rate**2) * np.sin(rate * pulse / 2)


@on((0.02, 0.12), (7, 13), (0.5, 2), (10, 40))
def spill(diffusion, mass, place, time):
    return mass / np.sqrt(4 * np.pi * diffusion * time) * np.exp(-(place**2) / 4 / diffusion / time)


@on(*[(0.5, 1)] * 4, *[(0, 1.2)] * 3)
def arm(a, b, c, d, first, second, third):
    turn = np.exp(1j * np.cumsum([first, second, third], axis=0))
    return abs(a + b * turn[0] + c * turn[1] + d * turn[2])


@on((500, 3000), (20, 40), (49, 51), (54, 56), (7, 9), (55, 56), (4900, 5100), (280, 320))
def flood(flow, friction, downstream, upstream, dyke, bank, length, width):
    slope = np.sqrt((upstream - downstream) / length)
    return downstream + (flow / (width * friction * slope)) ** 0.6 - dyke - bank


REPORTED = {
    "Ishigami": ishigami,
    "OTL circuit": otl_circuit,
    "piston": piston,
    "borehole": borehole,
    "wing weight": wing_weight,
}
TUNING = {
    "Friedman": friedman,
    "cantilever": cantilever,
    "oscillator": oscillator,
    "spill": spill,
    "arm": arm,
    "flood": flood,
}
DESIGNS = {
    "random": lambda rng, n, d: rng.random((n, d)),
    "skewed": lambda rng, n, d: beta(1, 1.3).rvs((n, d), random_state=rng),
    "Latin": lambda rng, n, d: qmc.LatinHypercube(d, rng=rng).random(n),
    "Sobol": lambda rng, n, d: qmc.Sobol(d, rng=rng).random_base2((n - 1).bit_length())[:n],
}


@functools.cache
def mean(simulator):
    """By a product of Gauss rules, each lengthened until its axis is resolved to rounding."""
    d = simulator.d

    def rule(count):
        nodes, weights = np.polynomial.legendre.leggauss(count)
        return (nodes + 1) / 2, weights / 2

    def product(counts):
        (first, shares), *rest = map(rule, counts)
        grid = np.stack(np.meshgrid(*[r[0] for r in rest], indexing="ij"), -1).reshape(-1, d - 1)
        weights = functools.reduce(np.kron, [r[1] for r in rest])
        return shares @ [weights @ simulator(np.c_[np.full(len(grid), t), grid]) for t in first]

    def enough(axis):
        along = functools.cache(lambda count: product(np.where(np.arange(d) == axis, count, 2)))
        return next(q for q in range(2, 400) if abs(along(q) / along(400) - 1) < 1e-12)

    return product([enough(axis) for axis in range(d)])
