"""The definitions, written out in NumPy with whole matrices, to test the fast paths against."""

import math

import numpy as np
import pytest
from scipy.stats import norm

import jaxkint as jk


def close(expected, rel=None, abs=None):
    """``pytest.approx`` for JAX arrays too, with no absolute tolerance unless one is given."""
    return pytest.approx(np.asarray(expected).tolist(), rel=rel, abs=abs or 0)


def _radial(u):
    d, radius = u.shape[-1], np.linalg.norm(u, axis=-1)
    ball = math.pi ** (d / 2) / math.gamma(d / 2 + 1)
    return (d + 1) * (d + 2 - (d + 3) * radius) / (2 * ball) * (radius <= 1)


KERNELS = {
    "gaussian": (jk.Gaussian(), lambda u: norm.pdf(u).prod(-1)),
    "gaussian4": (jk.Gaussian(4), lambda u: (norm.pdf(u) * (3 - u**2) / 2).prod(-1)),
    "gaussian6": (jk.Gaussian(6), lambda u: (norm.pdf(u) * (15 - 10 * u**2 + u**4) / 8).prod(-1)),
    "epanechnikov": (jk.Epanechnikov(), lambda u: (0.75 * (1 - u**2) * (abs(u) <= 1)).prod(-1)),
    "epanechnikov4": (
        jk.Epanechnikov(4),
        lambda u: (15 / 32 * (3 - 10 * u**2 + 7 * u**4) * (abs(u) <= 1)).prod(-1),
    ),
    "rectangular": (jk.Rectangular(), lambda u: (0.5 * (abs(u) <= 1)).prod(-1)),
    "radial": (jk.Radial(), _radial),
}


def matrix(x, bandwidth, name="gaussian", at=None):
    x = np.asarray(x, float).reshape(len(x), -1)
    at = x if at is None else np.asarray(at, float).reshape(len(at), -1)
    scale = np.asarray(bandwidth, float)
    if scale.ndim < 2:
        scale = np.diag(np.broadcast_to(scale, x.shape[1]))
    u = (at[:, None] - x) @ np.linalg.inv(scale).T
    return KERNELS[name][1](u) / abs(np.linalg.det(scale))


def loo_density(x, bandwidth, name="gaussian"):
    return (matrix(x, bandwidth, name) * (1 - np.eye(len(x)))).sum(1) / (len(x) - 1)
