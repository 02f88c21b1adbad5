"""Twelve smooth integration problems in any dimension, half of them in the unit box.

The integrands are Genz's families and bumps. Each is a product of one-dimensional factors, or
has a closed form, so the true values are exact to rounding.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import integrate, signal, stats


class Integral(NamedTuple):
    draw: Callable  # (generator, n) -> (n, d)
    density: Callable
    phi: Callable
    truth: float
    bounds: tuple | None = None


def independent(law, d):
    return lambda rng, n: law.rvs((n, d), random_state=rng), lambda x: law.pdf(x).prod(1)


def mixture(share, first, second):
    def draw(rng, n):
        return np.where(rng.random((n, 1)) < share, first[0](rng, n), second[0](rng, n))

    return draw, lambda x: share * first[1](x) + (1 - share) * second[1](x)


def markov(law, d, memory=0.75):
    """An autoregression, mapped so that its marginal is `law`."""

    def draw(rng, n):
        chain = signal.lfilter(
            [math.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(d, n + 99))
        )
        return law.ppf(stats.norm.cdf(chain[:, 99:].T))

    return draw, independent(law, d)[1]


def product(factor, centres, low, high):
    """The product over axes of ``factor(t - centre)``, and its integral over [low, high]^d."""
    parts = [
        integrate.quad(factor, low - c, high - c, epsabs=1e-14, epsrel=1e-12, limit=500)[0]
        for c in centres
    ]
    return lambda x: factor(x - centres).prod(1), math.prod(parts)


def gaussian(width):
    return lambda t: np.exp(-((t / width) ** 2) / 2)


def bump(radius):
    return lambda t: np.maximum(1 - (t / radius) ** 2, 0) ** 4


def oscillatory(rates):
    truth = np.exp(0.9j) * np.prod((np.exp(1j * rates) - 1) / (1j * rates))
    return lambda x: np.cos(0.9 + x @ rates), truth.real


def corner_peak(d, rate):
    truth = 1 / math.prod(1 + k * rate for k in range(1, d + 1))
    return lambda x: (1 + rate * x.sum(1)) ** -(d + 1.0), truth


def problems(d):
    near_zero, mid, box = np.linspace(0.15, -0.25, d), np.linspace(0.42, 0.6, d), (0, 1)
    normal, uniform = independent(stats.norm(), d), independent(stats.uniform(), d)
    covariance = 0.3 * np.eye(d) + 0.7
    tilted = stats.multivariate_normal(np.zeros(d), covariance)
    student = stats.multivariate_t(np.zeros(d), df=4)
    left, right = (
        product(gaussian(0.55), near_zero, -9, 9),
        product(gaussian(0.25), np.full(d, 5.0), 0, 9),
    )
    cluster = independent(stats.truncnorm(-7 / 1.2, 3 / 1.2, 0.7, 0.12), d)
    return {
        "Gaussian, bump": Integral(*normal, *product(bump(1.8), near_zero, -3, 3)),
        "correlated, Gaussian": Integral(
            lambda rng, n: tilted.rvs(n, random_state=rng).reshape(n, d),
            tilted.pdf,
            stats.multivariate_normal(np.full(d, 0.15), 0.35 * covariance).pdf,
            1.0,
        ),
        "skewed, bump": Integral(
            *independent(stats.gamma(4), d), *product(bump(2.8), near_zero + 3.9, 0, 8)
        ),
        "heavy-tailed, peak": Integral(
            lambda rng, n: student.rvs(n, random_state=rng).reshape(n, d),
            student.pdf,
            *product(lambda t: (1 + t**2 / 2.5) ** -5, near_zero, -99, 99),
        ),
        "clustered, two bumps": Integral(
            *mixture(0.65, normal, independent(stats.norm(5, 0.45), d)),
            lambda x: left[0](x) + 3 * right[0](x),
            left[1] + 3 * right[1],
        ),
        "Markov, wave packet": Integral(
            *markov(stats.norm(), d),
            *product(lambda t: gaussian(0.6)(t) * np.cos(1.3 * t), near_zero, -9, 9),
        ),
        "box: uniform, oscillatory": Integral(*uniform, *oscillatory(np.linspace(6, 3, d)), box),
        "box: uniform, product peak": Integral(
            *uniform, *product(lambda t: 1 / (1 + 6 * t**2), mid, 0, 1), box
        ),
        "box: skewed, corner peak": Integral(
            *independent(stats.beta(1, 1.3), d), *corner_peak(d, 0.8), box
        ),
        "box: Cauchy, Gaussian": Integral(
            *independent(stats.cauchy(0.5, 0.25), d), *product(gaussian(0.27), mid, 0, 1), box
        ),
        "box: clustered, bump": Integral(
            *mixture(0.35, cluster, uniform), *product(bump(0.55), mid, 0, 1), box
        ),
        "box: Markov, Gaussian": Integral(
            *markov(stats.uniform(), d), *product(gaussian(0.2), mid, 0, 1), box
        ),
    }


def hard_problems(d):
    """Rough integrands and awkward samples: here the interval must cover, or be flagged."""
    smooth, mid, box = problems(d)["Gaussian, bump"], np.linspace(0.42, 0.6, d), (0, 1)
    normal, uniform, zero = smooth[:2], independent(stats.uniform(), d), np.zeros(d)
    return {
        "box: kink": Integral(*uniform, *product(lambda t: np.exp(-4 * abs(t)), mid, 0, 1), box),
        "box: jump": Integral(
            *uniform, lambda x: np.exp(x.sum(1)) * (x < 0.57).all(1), math.expm1(0.57) ** d, box
        ),
        "box: empty corners": Integral(
            *independent(stats.beta(2, 2), d), *oscillatory(np.full(d, 2.0)), box
        ),
        "indicator": Integral(*normal, lambda x: 1.0 * (abs(x) < 0.9).all(1), 1.8**d),
        "as wide as the sample": Integral(*normal, *product(gaussian(0.9), zero, -12, 12)),
        "wider than the sample": Integral(*normal, *product(gaussian(1.6), zero, -20, 20)),
        "rounded": smooth._replace(draw=lambda rng, n: smooth.draw(rng, n).round(1)),
        "repeated": smooth._replace(
            draw=lambda rng, n: np.repeat(smooth.draw(rng, n), rng.geometric(0.3, n), axis=0)[:n]
        ),
    }


def ridge(profile, rates):
    """``profile(x @ rates)``, and its integral over the unit cube by a Gauss rule for the sum."""
    nodes, weights = np.zeros(1), np.ones(1)
    steps, shares = np.polynomial.legendre.leggauss(60)
    for rate in rates:
        nodes = np.add.outer(nodes, rate * (steps + 1) / 2).ravel()
        weights = np.outer(weights, shares / 2).ravel()
        # Lanczos's method condenses the rule to 60 nodes with the same 120 moments.
        basis = [np.sqrt(weights)]
        for _ in range(59):
            raised = nodes * basis[-1]
            for _ in range(2):
                raised -= np.transpose(basis) @ (basis @ raised)
            basis.append(raised / np.linalg.norm(raised))
        nodes, vectors = np.linalg.eigh(basis * nodes @ np.transpose(basis))
        weights = vectors[0] ** 2
    return lambda x: profile(x @ rates), weights @ profile(nodes)


def tuning_problems(d):
    """Settings were chosen on these and the above. A * marks a product of one factor an axis."""
    box, zero, fading = (0, 1), np.zeros(d), 0.75 ** np.arange(d)
    normal, uniform = independent(stats.norm(), d), independent(stats.uniform(), d)
    skewed, mid = independent(stats.beta(1.25, 1), d), np.linspace(0.35, 0.55, d)
    left, right = product(gaussian(0.45), mid - 0.15, 0, 1), product(gaussian(0.6), mid + 0.3, 0, 1)
    chain = 0.5 * 0.5 ** abs(np.subtract.outer(range(d), range(d)))
    linked, narrow = stats.multivariate_normal(zero, chain), stats.norm(0, 0.75)
    student = stats.multivariate_t(zero, 0.4, df=12)

    def bent(x):
        return narrow.pdf(x - np.eye(d)[1] * 0.25 * (x[:, :1] ** 2 - 0.5)).prod(1)

    return {
        "box: rational peak*": Integral(
            *uniform, *product(lambda t: 1 / (1 + 9 * t**2), mid, 0, 1), box
        ),
        "box: offset exponential*": Integral(
            *skewed,
            lambda x: 30 + np.exp(2 * x @ fading),
            30 + np.prod(np.expm1(2 * fading) / (2 * fading)),
            box,
        ),
        "box: logistic ridge": Integral(
            *uniform, *ridge(lambda s: 1 / (1 + np.exp(2 * fading.sum() - s)), 3 * fading), box
        ),
        "box: logarithm": Integral(*skewed, *ridge(np.log1p, np.linspace(1, 2, d)), box),
        "box: sine": Integral(*uniform, *ridge(np.sin, np.full(d, 4 / d**0.5)), box),
        "box: two peaks": Integral(
            *uniform, lambda x: left[0](x) + right[0](x), left[1] + right[1], box
        ),
        "logistic densities*": Integral(
            *normal, lambda x: stats.logistic(0.1, 0.35).pdf(x).prod(1), 1.0
        ),
        "quadratic times Gaussian": Integral(
            *independent(stats.t(6), d),
            lambda x: (1 + (x @ fading) ** 2) * linked.pdf(x),
            1 + fading @ chain @ fading,
        ),
        "skew normal": Integral(
            *normal, lambda x: 2 * narrow.pdf(x).prod(1) * stats.norm.cdf(2 * x @ fading), 1.0
        ),
        "Student": Integral(*normal, student.pdf, 1.0),
        "banana": Integral(*independent(stats.skewnorm(2, -0.8, 1.4), d), bent, 1.0),
        "two normals": Integral(
            *normal,
            lambda x: narrow.pdf(x - 0.4 * fading).prod(1) + linked.pdf(x + 0.4 * fading),
            2.0,
        ),
    }


def held_out_problems(d):
    """No setting was chosen on these."""
    box, zero, fading = (0, 1), np.zeros(d), 1 / np.arange(1, d + 1) ** 0.5
    normal, uniform = independent(stats.norm(), d), independent(stats.uniform(), d)
    skewed, wide = independent(stats.beta(1, 1.2), d), independent(stats.logistic(0, 0.65), d)
    mid, signs = np.linspace(0.6, 0.4, d), (-1.0) ** np.arange(d)
    bell = product(gaussian(0.5), mid, 0, 1)
    wave = oscillatory(3 * fading)
    equal = stats.multivariate_normal(zero, 0.35 * np.eye(d) + 0.15)
    narrow, nodes = stats.norm(0, 0.7), np.polynomial.hermite_e.hermegauss(200)

    def along_a_line(profile):
        """A normal density times a function of one direction, which is itself normal."""
        truth = nodes[1] @ profile(0.7 * np.linalg.norm(fading) * nodes[0]) / nodes[1].sum()
        return lambda x: narrow.pdf(x).prod(1) * profile(x @ fading), truth

    def funnel(x):
        widths = np.where(np.arange(d) == 1, np.exp(0.25 * x[:, :1]), 1)
        return (narrow.pdf(x / widths) / widths).prod(1)

    return {
        "box: hyperbolic peak*": Integral(
            *skewed, *product(lambda t: 1 / np.cosh(4 * t), mid, 0, 1), box
        ),
        "box: roots*": Integral(*uniform, *product(lambda t: np.sqrt(1 + t), mid, 0, 1), box),
        "box: Gaussian ridge": Integral(
            *uniform, *ridge(lambda s: np.exp(-(s**2)), 1.5 * signs * fading), box
        ),
        "box: reciprocal": Integral(*skewed, *ridge(lambda s: 1 / (0.5 + s), fading), box),
        "box: cosine": Integral(*skewed, *wave, box),
        "box: bell and wave": Integral(
            *uniform, lambda x: 4 * bell[0](x) + wave[0](x), 4 * bell[1] + wave[1], box
        ),
        "skew normal factors*": Integral(
            *normal, lambda x: stats.skewnorm(-2, 0.5, 0.85).pdf(x).prod(1), 1.0
        ),
        "hyperbolic factors*": Integral(
            *wide, lambda x: stats.hypsecant(0.1, 0.45).pdf(x).prod(1), 1.0
        ),
        "logistic likelihood": Integral(
            *normal, *along_a_line(lambda s: 1 / (1 + np.exp(1 - 2 * s)))
        ),
        "mean of a square": Integral(*wide, lambda x: (x * x).sum(1) * equal.pdf(x), d / 2),
        "funnel": Integral(*normal, funnel, 1.0),
        "unequal normals": Integral(
            *normal, lambda x: equal.pdf(x + 0.2) + 0.5 * narrow.pdf(x - 0.3 * signs).prod(1), 1.5
        ),
    }
