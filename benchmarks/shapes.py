"""Hard shapes for evidence estimators, with known log evidence, means and independent samplers.

``SHAPES`` maps a name, which ends in the dimension, to a function that builds the ``Shape``. Draws
are exact, except for ring64 and rosenbrock10: those are independent draws of a fine discretisation,
each then moved by its own Metropolis sweeps on the true density.
"""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from benchmarks.posterior_truths import with_fresh_arrays

LOG_2PI = np.log(2 * np.pi)


class Shape:
    """A likelihood times a flat prior, which is normalised if it has a finite box.

    ``formula(xp, x)`` is the log likelihood in the array module ``xp``, and ``log_integral`` is the
    log of its integral over the box. ``propose(rng, n)`` makes draws, which may ignore the box.
    ``bounds`` is the box's (lower, upper) if draws come near its walls, and otherwise None.
    """

    def __init__(self, dim, formula, propose, log_integral, mean, box=None, walls_matter=False):
        self._formula, self._propose = formula, propose
        self._box = tuple(np.full(dim, end, float) for end in box or (-np.inf, np.inf))
        widths = self._box[1] - self._box[0]
        self._log_volume = np.log(widths).sum() if np.isfinite(widths).all() else 0.0
        self.dim, self.mean = dim, mean
        self.log_z = float(log_integral - self._log_volume)
        self.bounds = self._box if walls_matter else None

    def _inside(self, x):
        lower, upper = np.array(self._box)
        return ((x >= lower) & (x <= upper)).all(-1)

    def log_density(self, x):
        x = jnp.asarray(x)
        value = with_fresh_arrays(self._formula)(jnp, x) - self._log_volume
        return jnp.where(self._inside(x), value, -jnp.inf)

    def sample(self, rng, n):
        kept = np.empty((0, self.dim))
        while len(kept) < n:
            x = self._propose(rng, n)
            kept = np.vstack([kept, x[self._inside(x)]])
        return kept[:n]


def _cells(low, high, count):
    step = (high - low) / count
    return low + step * (np.arange(count) + 0.5), step


def _line(log_f, low, high, count=400_000):
    """The log integral and an inverse-CDF sampler of a function of one variable."""
    grid, step = _cells(low, high, count)
    values = log_f(grid)
    total = special.logsumexp(values)
    cdf = np.concatenate([[0], np.cumsum(np.exp(values - total))])
    edges = np.linspace(low, high, count + 1)
    return total + np.log(step), lambda rng, shape: np.interp(rng.random(shape), cdf, edges)


def _choose(rng, rows):
    cdf = np.cumsum(rows, axis=1)
    return (cdf < rng.random((len(rows), 1)) * cdf[:, -1:]).sum(axis=1)


def _polish(rng, x, formula, step, sweeps):
    """Coordinate-wise Metropolis on each draw, which removes the trace of the grid."""
    current = formula(np, x)
    for _ in range(sweeps):
        for j in range(x.shape[1]):
            old = x[:, j].copy()
            x[:, j] += step * rng.normal(size=len(x))
            new = formula(np, x)
            keep = np.log(rng.random(len(x))) < new - current
            x[~keep, j] = old[~keep]
            current = np.where(keep, new, current)
    return x


# Jia and Seljak (2020), with the constants of bayesfast's example notebooks.


def funnel16():
    def formula(xp, x):
        v = x[..., 0]
        return -0.5 * (v**2 + xp.sum(x[..., 1:] ** 2, -1) * xp.exp(-v) + 15 * v + 16 * LOG_2PI)

    def propose(rng, n):
        x = rng.normal(size=(n, 16))
        x[:, 1:] *= np.exp(x[:, :1] / 2)
        return x

    def neck(v):
        return stats.norm.logpdf(v) + 15 * np.log(special.erf(30 * np.exp(-v / 2) / 2**0.5))

    high = np.r_[4.0, np.full(15, 30.0)]
    return Shape(16, formula, propose, _line(neck, -4, 4)[0], np.zeros(16), (-high, high))


def banana32():
    """Sixteen thin bananas, rotated. The box cuts off a negligible mass, which is ignored."""
    q, r = np.linalg.qr(np.random.RandomState(0).normal(size=(32, 32)))
    turn = q * np.sign(np.diag(r))

    def formula(xp, x):
        y = x @ turn.T
        u, v = y[..., ::2], y[..., 1::2]
        return -xp.sum(100 * (u**2 - v) ** 2 + (u - 1) ** 2, -1)

    def propose(rng, n):
        u = rng.normal(1, 0.5**0.5, (n, 16))
        return np.stack([u, rng.normal(u**2, 0.005**0.5)], -1).reshape(n, 32) @ turn

    mean = np.tile([1.0, 1.5], 16) @ turn
    return Shape(32, formula, propose, 16 * np.log(np.pi / 10), mean, (-15, 15))


def cauchy48():
    """Two Cauchy modes in every coordinate."""

    def formula(xp, x):
        return xp.sum(xp.log((1 / (1 + (x - 5) ** 2) + 1 / (1 + (x + 5) ** 2)) / (2 * np.pi)), -1)

    low, high = np.arctan(-105), np.arctan(95)

    def propose(rng, n):
        return (5 + np.tan(rng.uniform(low, high, (n, 48)))) * rng.choice([-1, 1], (n, 48))

    return Shape(
        48,
        formula,
        propose,
        48 * np.log((high - low) / np.pi),
        np.zeros(48),
        (-100, 100),
        walls_matter=True,
    )


def ring64():
    """A cyclic chain: Z is the trace of the 64th power of its transfer operator."""

    def formula(xp, x):
        return -xp.sum((x**2 + xp.roll(x, 1, -1) ** 2 - 2) ** 2, -1)

    grid, step = _cells(0, 2.6, 200)
    link = np.exp(-((grid[:, None] ** 2 + grid**2 - 2) ** 2)) * 2 * step
    powers = [np.eye(len(grid))]
    for _ in range(64):
        powers.append(powers[-1] @ link)

    def propose(rng, n):
        path = [_choose(rng, np.tile(np.diag(powers[64]), (n, 1)))]
        for left in range(63, 0, -1):
            path.append(_choose(rng, link[path[-1]] * powers[left][path[0]]))
        x = grid[np.stack(path, 1)] + step * rng.uniform(-0.5, 0.5, (n, 64))
        return _polish(rng, x * rng.choice([-1, 1], (n, 64)), formula, 0.3, 2)

    return Shape(64, formula, propose, np.log(np.trace(powers[64])), np.zeros(64), (-5, 5))


# Zahraoui and others (2025), with the constants of MorphZ's example notebooks.


def shells30():
    centre = np.r_[3.5, np.zeros(29)]

    def profile(r):
        return -50 * (r - 2) ** 2 - 0.5 * LOG_2PI - np.log(0.1)

    def formula(xp, x):
        return xp.logaddexp(
            *(profile(xp.sqrt(xp.sum((x - c) ** 2, -1))) for c in (centre, -centre))
        )

    radial, radius = _line(lambda r: profile(r) + 29 * np.log(r), 1, 3.2)

    def propose(rng, n):
        z = rng.normal(size=(n, 30))
        z *= radius(rng, (n, 1)) / np.linalg.norm(z, axis=1, keepdims=True)
        return z + rng.choice([-1, 1], (n, 1)) * centre

    total = np.log(4) + 15 * np.log(np.pi) - special.gammaln(15) + radial
    return Shape(30, formula, propose, total, np.zeros(30), (-6, 6))


def eggbox2():
    def formula(xp, x):
        return (2 + xp.cos(x[..., 0] / 2) * xp.cos(x[..., 1] / 2)) ** 5

    def propose(rng, n):
        x = rng.uniform(0, 10 * np.pi, (250 * n, 2))
        return x[np.log(rng.random(len(x))) < formula(np, x) - 243]

    grid, step = _cells(0, 10 * np.pi, 1500)
    total = special.logsumexp((2 + np.outer(np.cos(grid / 2), np.cos(grid / 2))) ** 5) + 2 * np.log(
        step
    )
    return Shape(
        2, formula, propose, total, np.full(2, 5 * np.pi), (0, 10 * np.pi), walls_matter=True
    )


def peak20():
    """Peak and plateau: two centred normals of widths 0.01 and 0.1, with equal masses."""

    def formula(xp, x):
        r2 = xp.sum(x**2, -1)
        return xp.logaddexp(
            *(-r2 / (2 * s**2) - 20 * np.log(s) - 10 * LOG_2PI for s in (0.01, 0.1))
        )

    def propose(rng, n):
        return rng.normal(size=(n, 20)) * rng.choice([0.01, 0.1], (n, 1))

    total = np.log1p(special.erf(5 / 2**0.5) ** 20)
    return Shape(20, formula, propose, total, np.zeros(20), (-0.5, 0.5))


# McEwen and others (2021) and Polanska and others (2024), after harmonic's example scripts.


def _rosenbrock(xp, x):
    return -xp.sum(100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2, -1)


def rosenbrock2():
    width = 0.005**0.5

    def propose(rng, n):
        u = rng.normal(1, 0.5**0.5, n)
        return np.stack([u, rng.normal(u**2, width)], 1)

    u, step = _cells(-10, 10, 200_000)
    cut, bell = (15 - u**2) / width, np.exp(-((u - 1) ** 2))
    mass = bell * stats.norm.cdf(cut)
    mean = np.array([mass @ u, mass @ u**2 - width * bell @ stats.norm.pdf(cut)]) / mass.sum()
    total = np.log(mass.sum() * step * np.pi**0.5 / 10)
    return Shape(2, _rosenbrock, propose, total, mean, ([-10, -5], [10, 15]))


def rosenbrock10():
    """The chained Rosenbrock function on [-5, 5]^10, by passing messages along the chain."""
    grid, step = _cells(-5, 5, 2000)
    link = np.exp(-100 * (grid - grid[:, None] ** 2) ** 2 - (1 - grid[:, None]) ** 2) * step
    link[link < 1e-200] = 0
    ahead, behind = [np.ones(len(grid))], [np.full(len(grid), step)]
    for _ in range(9):
        ahead.insert(0, link @ ahead[0])
        behind.append(behind[-1] @ link)
    margins = np.array(ahead) * np.array(behind)

    def propose(rng, n):
        path = [rng.choice(len(grid), n, p=margins[0] / margins[0].sum())]
        for j in range(1, 10):
            path.append(_choose(rng, link[path[-1]] * ahead[j]))
        x = grid[np.stack(path, 1)] + step * rng.uniform(-0.5, 0.5, (n, 10))
        return _polish(rng, x, _rosenbrock, 0.05, 20)

    return Shape(
        10, _rosenbrock, propose, np.log(margins[0].sum()), margins @ grid / margins.sum(1), (-5, 5)
    )


def rastrigin2():
    def formula(xp, x):
        return -xp.sum(10 + x**2 - 10 * xp.cos(2 * np.pi * x), -1)

    total, draw = _line(lambda u: formula(np, u[:, None]), -6, 6)
    return Shape(2, formula, lambda rng, n: draw(rng, (n, 2)), 2 * total, np.zeros(2), (-6, 6))


def normalgamma2():
    """The mean and precision of 100 normal observations, under a vague conjugate prior."""
    data, k0, a0, b0 = np.random.RandomState(1).normal(size=100), 1e-2, 1e-3, 1e-3
    k, a = k0 + 100, a0 + 50
    m = data.sum() / k
    b = b0 + 0.5 * (data @ data - k * m**2)
    front = a0 * np.log(b0) - special.gammaln(a0) + 0.5 * np.log(k0) - 50.5 * LOG_2PI

    def formula(xp, x):
        mu, tau = x[..., 0], x[..., 1]
        return front + (a - 0.5) * xp.log(tau) - tau * (b + 0.5 * k * (mu - m) ** 2)

    def propose(rng, n):
        tau = rng.gamma(a, 1 / b, n)
        return np.stack([rng.normal(m, (k * tau) ** -0.5), tau], 1)

    total = front + 0.5 * (LOG_2PI - np.log(k)) + special.gammaln(a) - a * np.log(b)
    return Shape(
        2, formula, propose, total, np.array([m, a / b]), ([-np.inf, 0], np.inf), walls_matter=True
    )


def gauss21():
    """Neighbours have correlations of plus and minus a half."""
    scale = np.sqrt(1 + 0.1 * np.random.RandomState(10).normal(size=21))
    side = np.diag(0.5 * (-1.0) ** np.arange(20), 1)
    root = np.linalg.cholesky((np.eye(21) + side + side.T) * np.outer(scale, scale))
    whiten = np.linalg.inv(root)
    total = 10.5 * LOG_2PI + np.log(np.diag(root)).sum()
    return Shape(
        21,
        lambda xp, x: -0.5 * xp.sum((x @ whiten.T) ** 2, -1),
        lambda rng, n: rng.normal(size=(n, 21)) @ root.T,
        total,
        np.zeros(21),
    )


# A product and a copula, which come from no paper.


def loggamma50():
    shape = np.linspace(1, 5, 50)
    return Shape(
        50,
        lambda xp, x: xp.sum(shape * x - xp.exp(x), -1),
        lambda rng, n: np.log(rng.gamma(shape, size=(n, 50))),
        special.gammaln(shape).sum(),
        special.digamma(shape),
    )


def skew20():
    """Sinh-arcsinh margins of alternating skew, on a normal copula with correlations 0.7^|i-j|."""
    skew = np.linspace(0.3, 0.9, 20) * (-1.0) ** np.arange(20)
    root = np.linalg.cholesky(0.7 ** np.abs(np.arange(20) - np.arange(20)[:, None]))
    whiten = np.linalg.inv(root)

    def formula(xp, x):
        s = xp.arcsinh(x) - skew
        return xp.sum(
            -0.5 * (xp.sinh(s) @ whiten.T) ** 2 + xp.log(xp.cosh(s)) - 0.5 * xp.log1p(x**2), -1
        )

    def propose(rng, n):
        return np.sinh(np.arcsinh(rng.normal(size=(n, 20)) @ root.T) + skew)

    z, step = _cells(-12, 12, 4000)
    mean = np.sinh(skew) * (np.sqrt(1 + z**2) @ stats.norm.pdf(z)) * step
    total = 10 * LOG_2PI + np.log(np.diag(root)).sum()
    return Shape(20, formula, propose, total, mean)


SHAPES = {
    build.__name__: build
    for build in (
        funnel16,
        banana32,
        cauchy48,
        ring64,
        shells30,
        eggbox2,
        peak20,
        rosenbrock2,
        rosenbrock10,
        rastrigin2,
        normalgamma2,
        gauss21,
        loggamma50,
        skew20,
    )
}
