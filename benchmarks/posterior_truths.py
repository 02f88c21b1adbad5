"""Exact posterior summaries for the families of models in ``posteriors``, in float64.

Every grid is uniform in some coordinate. For smooth densities the trapezoidal rule and sinc
interpolation then converge geometrically, so a few dozen nodes an axis are enough.
"""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import linalg, optimize, special, stats
from scipy.optimize.elementwise import find_root

LEVELS = np.array([0.05, 0.95])
#: The spacing of the hyperparameters' grid at the mode, in conditional standard deviations.
_STEP = 0.25
#: That grid ends where a node's log mass is this far below the mode's.
_DEPTH = 22
_GROUP_STEP = 0.05
#: Batches of 2,048 points for each coefficient.
_SOBOL_BATCHES = 21


class Truth(NamedTuple):
    means: np.ndarray
    sds: np.ndarray
    #: The 5% and 95% quantiles.
    lower: np.ndarray
    upper: np.ndarray
    log_evidence: float


class Case(NamedTuple):
    d: int
    log_density: Callable
    truth: Truth


def with_fresh_arrays(value):
    """A copy of a function that closes over new views of its NumPy arrays.

    JAX remembers a NumPy constant's precision by the array's identity, so a function that was
    traced in float32 otherwise fails in float64, and the reverse.
    """
    if isinstance(value, FunctionType) and value.__closure__:
        cells = tuple(CellType(with_fresh_arrays(cell.cell_contents)) for cell in value.__closure__)
        return FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    return value.view() if isinstance(value, np.ndarray) else value


def _case(log_density, rows, log_evidence):
    """Each row holds one coordinate's mean, standard deviation and two quantiles."""
    truth = Truth(*np.transpose(rows), float(log_evidence))
    return Case(len(rows), lambda x: with_fresh_arrays(log_density)(x), truth)


def _quantiles(cdf, low, high):
    return np.array([optimize.brentq(lambda t, p=p: cdf(t) - p, low, high) for p in LEVELS])


def _tabulated(nodes, mass, place=lambda t: t):
    """The summaries of ``place(t)``, from the masses of t at evenly spaced nodes."""
    mass, x, rate = mass / mass.sum(), place(nodes), np.pi / (nodes[1] - nodes[0])
    ends = _quantiles(
        lambda t: 0.5 + mass @ special.sici(rate * (t - nodes))[0] / np.pi, nodes[0], nodes[-1]
    )
    return [mass @ x, np.sqrt(mass @ (x - mass @ x) ** 2), *place(ends)]


def _stretch(t):
    """The identity near zero, with steps that grow in the tails."""
    return 3 * np.sinh(t / 3)


def _log_slope(t):
    return np.log(np.cosh(t / 3))


def of_laws(laws, log_density, log_evidence):
    """A case whose margins are SciPy distributions."""
    rows = [(law.mean(), law.std(), *law.ppf(LEVELS)) for law in laws]
    return _case(log_density, rows, log_evidence)


def on_grid(log_density, *ranges, nodes=801):
    """A case in one or two dimensions, with negligible mass outside the ranges."""
    axes = [np.linspace(*ends, nodes) for ends in ranges]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    with jax.enable_x64(True):
        logs = np.asarray(jax.lax.map(log_density, points.reshape(-1, len(axes)), batch_size=nodes))
    mass = special.softmax(logs).reshape(points.shape[:-1])
    rows = [
        _tabulated(axis, np.moveaxis(mass, k, 0).reshape(nodes, -1).sum(1))
        for k, axis in enumerate(axes)
    ]
    cell = np.prod([axis[1] - axis[0] for axis in axes])
    return _case(log_density, rows, special.logsumexp(logs) + np.log(cell))


def _explore(given, count):
    """Sum over ``count`` hyperparameters, on a grid that grows outwards from their mode.

    ``given(h)`` returns their unnormalised log density and an array. The result is their
    summaries, the nodes' masses, the nodes' arrays and the log evidence.
    """
    mode = optimize.minimize(lambda h: -given(h)[0], np.zeros(count), method="Nelder-Mead").x
    top = given(mode)[0]
    falls = [2 * top - given(mode + e)[0] - given(mode - e)[0] for e in 0.01 * np.eye(count)]
    scale = 0.01 / np.sqrt(falls)
    moves = np.r_[np.eye(count, dtype=int), -np.eye(count, dtype=int)]
    found, waiting = {}, [(0,) * count]
    while waiting:
        node = waiting.pop()
        if node not in found:
            t = _STEP * np.array(node)
            value, array = given(mode + scale * _stretch(t))
            found[node] = (value + _log_slope(t).sum(), array)
            if found[node][0] > top - _DEPTH:
                waiting += map(tuple, node + moves)
    logs, arrays = zip(*found.values(), strict=True)
    mass = special.softmax(logs)
    rows = [
        _tabulated(
            _STEP * np.arange(index.min(), index.max() + 1),
            np.bincount(index - index.min(), mass),
            lambda t, k=k: mode[k] + scale[k] * _stretch(t),
        )
        for k, index in enumerate(np.transpose(list(found)))
    ]
    return rows, mass, arrays, special.logsumexp(logs) + np.log(_STEP * scale).sum()


def _joined(joint, at, hyper_rows, rows, log_evidence):
    """The case of ``joint(h, z)``, with h at the positions ``at`` and z everywhere else."""
    d = len(at) + len(rows)
    at = np.array(at) % d
    rest = np.setdiff1d(np.arange(d), at)
    table = np.empty((d, 4))
    table[at], table[rest] = hyper_rows, rows
    return _case(lambda x: joint(x[at], x[rest]), table, log_evidence)


def linear_gaussian(y, predict, noise, log_prior, spreads, at):
    """The model y ~ N(predict(h, z), noise(h)) and z ~ N(0, spreads), with ``predict`` linear in z.

    The one or two hyperparameters h have the density ``log_prior`` and the positions ``at``.
    """

    def joint(h, z):
        fit = norm.logpdf(y, predict(h, z), noise(h)).sum()
        return log_prior(h) + norm.logpdf(z, 0, spreads).sum() + fit

    @jax.jit
    def conditional(h):
        design = jax.jacfwd(predict, 1)(h, jnp.zeros(len(spreads)))
        weighted = design.T / noise(h) ** 2
        root = jnp.linalg.cholesky(weighted @ design + jnp.diag(spreads**-2.0))
        inverse = jax.scipy.linalg.solve_triangular(root, jnp.eye(len(spreads)), lower=True)
        mean = inverse.T @ (inverse @ (weighted @ y))
        value = joint(h, mean) + jnp.log(np.sqrt(2 * np.pi) / jnp.diag(root)).sum()
        return value, jnp.stack([mean, jnp.linalg.norm(inverse, axis=0)])

    with jax.enable_x64(True):
        hyper_rows, mass, arrays, evidence = _explore(
            lambda h: jax.device_get(conditional(h)), len(at)
        )
    centres, widths = np.transpose(arrays, (1, 2, 0))
    means = centres @ mass
    sds = np.sqrt(((centres - means[:, None]) ** 2 + widths**2) @ mass)

    def excess(x, j, level):
        return special.ndtr((x[:, None] - centres[j]) / widths[j]) @ mass - level

    bracket, index = (means - 5 * sds, means + 5 * sds), np.arange(len(means))
    ends = [find_root(excess, bracket, args=(index, level)).x for level in LEVELS]
    return _joined(joint, at, hyper_rows, np.transpose([means, sds, *ends]), evidence)


def independent_groups(log_groups, log_prior, at, reach):
    """A model with one latent z for each group, independent given one or two hyperparameters h.

    ``log_groups(h, z)`` gives each group's joint log density of z and its data. It broadcasts, and
    its mass is negligible where ``abs(z) > reach``.
    """
    end = 3 * np.arcsinh(reach / 3)
    nodes = np.arange(-end, end, _GROUP_STEP)
    log_weights = _log_slope(nodes) + np.log(_GROUP_STEP)

    @jax.jit
    def conditional(h):
        logs = log_groups(h, _stretch(nodes)[:, None]).T + log_weights
        totals = jax.nn.logsumexp(logs, axis=1, keepdims=True)
        return log_prior(h) + totals.sum(), jnp.exp(logs - totals)

    with jax.enable_x64(True):
        hyper_rows, mass, points, evidence = _explore(
            lambda h: (float(conditional(h)[0]), h), len(at)
        )
        margins = sum(m * np.asarray(conditional(h)[1]) for m, h in zip(mass, points, strict=True))
    rows = [_tabulated(nodes, margin, _stretch) for margin in margins]
    return _joined(
        lambda h, z: log_prior(h) + log_groups(h, z).sum(), at, hyper_rows, rows, evidence
    )


def _laplace(log_density, d):
    gradient, hessian = jax.jit(jax.grad(log_density)), jax.jit(jax.hessian(log_density))
    mode = optimize.root(gradient, np.zeros(d), jac=hessian).x
    return mode, np.linalg.inv(-np.asarray(hessian(mode)))


def generalised_linear(design, y, cumulant, log_base, spread, seed=0):
    """Coefficients with N(0, spread) priors and a canonical link, by Sobol importance sampling.

    The log likelihood is ``log_base`` plus the sum of ``y * eta - cumulant(eta)``. The proposal is
    a Gaussian with the posterior's moments. The weights are nearly one plus a cubic Hermite
    polynomial whose integrals are known, so only the remainder has to be sampled.
    """
    d, edges = design.shape[1], np.linspace(-8, 8, 1601)

    def log_density(x):
        fit = (y @ design) @ x - cumulant(design @ x).sum() + log_base
        return fit + norm.logpdf(x, 0, spread).sum()

    def batches(count):
        sobol = stats.qmc.Sobol(d, rng=seed)
        for _ in range(count):
            yield special.ndtri(sobol.random(2048) + 2.0**-31)

    @jax.jit
    def log_ratio(z, centre, root):
        return jax.vmap(log_density)(centre + z @ root.T) - norm.logpdf(z).sum(1)

    with jax.enable_x64(True):
        centre, covariance = _laplace(log_density, d)
        for _ in range(2):
            root, z = linalg.cholesky(covariance, lower=True), np.vstack(list(batches(16)))
            logs, x = np.asarray(log_ratio(z, centre, root)), centre + z @ root.T
            mass, level = special.softmax(logs), special.logsumexp(logs) - np.log(len(z))
            centre, covariance = mass @ x, np.cov(x.T, aweights=mass)
        root, scale = linalg.cholesky(covariance, lower=True), np.sqrt(np.diag(covariance))
        loadings, axes = design @ root, root / scale[:, None]
        cubes = -np.asarray(jax.vmap(jax.grad(jax.grad(jax.grad(cumulant))))(design @ centre)) / 6
        drift = 3 * (cubes * np.sum(loadings**2, 1)) @ loadings

        @jax.jit
        def remainder(z):
            cubic = (z @ loadings.T) ** 3 @ cubes - z @ drift
            rest, t = jnp.exp(log_ratio(z, centre, root) - level) - 1 - cubic, z @ axes.T
            bins = jnp.ceil((t - edges[0]) / (edges[1] - edges[0])).astype(int)
            counts = jnp.zeros((d, len(edges))).at[np.arange(d), bins].add(rest[:, None])
            return jnp.c_[rest @ t, rest @ t**2, counts] / len(z)

        count = _SOBOL_BATCHES * d
        sums = sum(np.asarray(remainder(z)) for z in batches(count)) / count
    total, rows = 1 + sums[0, 2:].sum(), []
    for row, skew in zip(sums, cubes @ (loadings @ axes.T) ** 3, strict=True):

        def cdf(t, row=row, skew=skew):
            known = special.ndtr(t) - skew * (t * t - 1) * stats.norm.pdf(t)
            return (known + np.interp(t, edges, np.cumsum(row[2:]))) / total

        mean = row[0] / total
        rows.append([mean, np.sqrt((1 + row[1]) / total - mean**2), *_quantiles(cdf, -3, 3)])
    rows = np.array(rows) * scale[:, None] + np.outer(centre, [1, 0, 1, 1])
    return _case(log_density, rows, level + np.log(total * np.prod(np.diag(root))))
