"""Coverage where the model fits closely, and the target has mass where there are no points."""

import numpy as np
import numpyro.distributions as dist
from scipy import special
from scipy.stats import gmean

import jaxkint as jk
from benchmarks.harness import show, show_machine
from benchmarks.random_integrals import FLOOR, PROFILES, pick

SHAPES = (*PROFILES, np.square, lambda s: s**3 / 3, lambda s: np.exp(s / 2))
PROBLEMS, SIDE, NODES = 150, 2, 100


def _with_a_slab_missing(rng, n, d):
    x = rng.uniform(-SIDE, SIDE, (2 * n, d))
    return x[abs(x[:, 0] - 0.4 * rng.normal()) > rng.uniform(0.2, 0.7)][:n]


def _grid(rng, *_):
    axis = np.linspace(-1, 1, rng.integers(6, 20)) * rng.uniform(2, 3)
    return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)


#: How to draw the points, and whether the target is a normal law or the box.
CASES = {
    "Normal points, under another normal law": (lambda rng, n, d: rng.normal(size=(n, d)), True),
    "A grid, under a normal law": (_grid, True),
    "A box with an empty slab": (_with_a_slab_missing, False),
    "A box whose points stop short of its sides": (
        lambda rng, n, d: rng.uniform(-SIDE, rng.uniform(1, 1.9, d), (n, d)),
        False,
    ),
}


def one_problem(rng, draw, is_normal):
    """A sum or a product of one smooth function an axis."""
    x = draw(rng, pick(rng, (200, 600)), pick(rng, (1, 2, 3, 5)))
    d, join = x.shape[1], pick(rng, (np.sum, np.sum, np.prod))
    parts = [(pick(rng, SHAPES), rng.uniform(0.4, 1.5), 0.5 * rng.normal()) for _ in range(d)]

    def terms(x):
        return np.array([2 + f(a * t + b) for (f, a, b), t in zip(parts, x.T, strict=True)])

    if is_normal:
        (nodes, weights), scale = special.roots_hermitenorm(NODES), rng.uniform(0.5, 1)
        centre = 0.4 * rng.normal(size=d)
        nodes, target = centre + scale * nodes[:, None], {"over": dist.Normal(centre, scale)}
    else:
        nodes, weights = special.roots_legendre(NODES)
        nodes, target = SIDE * nodes[:, None] * np.ones(d), {"bounds": (-SIDE, SIDE)}
    result = jk.average(join(terms(x), axis=0), x, **target)
    truth, (low, high) = join(terms(nodes) @ weights / weights.sum()), result.interval()
    return result.ok, low <= truth <= high, abs(result.value - truth), result.stderr


def row(name):
    found = [one_problem(np.random.default_rng([7, k]), *CASES[name]) for k in range(PROBLEMS)]
    ok, covered, error, stderr = map(np.array, zip(*found, strict=True))
    return {
        "points and target": name,
        "ok": ok.mean(),
        "covered": covered[ok].mean(),
        "off by 4 bars": (error > 4 * stderr)[ok].mean(),
        "stderr / error": gmean(((stderr + FLOOR) / (error + FLOOR))[ok]),
    }


if __name__ == "__main__":
    show_machine()
    show("Where there are no points", map(row, CASES))
