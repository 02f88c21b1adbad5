"""Choose the process's settings by their likelihood.

The steps are Newton's, with the average information in place of the Hessian (Gilmour, Thompson
and Cullis 1995). It costs little beside the gradient.
"""

from typing import NamedTuple

import numpy as np

from jaxkint.integrals.surrogate.process import POWERS, Inputs, Process, Settings, correlations
from jaxkint.integrals.targets import nodes_per_axis
from jaxkint.linalg import add_diagonal, inverse_from_root, inverse_root, solve
from jaxkint.loops import choose, each, iterate, when
from jaxkint.numerics import Numbers, first_largest, namespace, safe_divide

# A step that gains less than this, in twice the log likelihood, is the last.
_CONVERGED = 2.0
# Damping passes this after four steps in a row that gain nothing, which ends the search.
_MAX_DAMPING = 200.0
# In twice the log likelihood of each point.
_CLEARLY = 0.5
# Rounding errs in proportion to the amplitude, and the trend can stand in for a larger one.
# The more rows are fitted in the end, the sooner that rounding is what limits the fit.
_ROWS_AT_UNIT_AMPLITUDE = 1500


def _table(d: int, rows: int = 1) -> np.ndarray:
    """For each setting: its start, its lowest and highest value, and its longest step."""
    # A shorter length would fall between the nodes that integrate it.
    shortest = np.log(10 / nodes_per_axis(d))
    table = Settings(
        log_length=[(np.log(d) / 2 + 0.3, shortest, 7, 0.7)] * d,
        bend=[(0, -2, 2, 0.3)] * d,
        log_variance=[(-3, -32, 2, 2.5)] * d,
        log_decay=[(-1.5, -6, 0, 0.7)] * d,
        log_amplitude=[(-1, -34, 2 * np.log(_ROWS_AT_UNIT_AMPLITUDE / rows), 2.5), (-5, -34, 4, 3)],
        # With less, the fit bends to follow the rounding of values far out in the tails.
        log_noise=[(-8, -29, 1, 3), (-8, -29, 3, 3), (-8, -36, 1, 3)],
        power=[(0.7, 0.15, 1.2, 0.15)],
        # From a higher start these stand in for other terms, before those have found their size.
        log_powers=[(-14, -36, 0, 3)] * len(POWERS),
    )
    return np.concatenate(table).T


def _as_settings(vector: Numbers) -> Settings:
    d = (len(vector) - 6 - len(POWERS)) // 4
    return Settings(*namespace(vector).split(vector, np.cumsum([d, d, d, d, 2, 3, 1])))


def first_settings(d: int, like: Numbers) -> Settings:
    """Where the search starts, in arrays of the same kind as `like`."""
    return _as_settings(namespace(like).asarray(_table(d)[0]))


def with_noise(process: Process, inputs: Inputs, covariance: Numbers, groups: Numbers) -> Numbers:
    """The covariance of the values. `groups` is negative for a point that belongs to none."""
    xp = namespace(covariance)
    shared = xp.exp(process.settings.log_noise[2])
    covariance = when(
        (groups >= 0).any(), lambda c: c + shared * same_group(groups, inputs.live), covariance
    )
    return add_diagonal(covariance, process.noise(inputs))


def same_group(groups: Numbers, live: Numbers) -> Numbers:
    """For each pair of rows."""
    return (groups[:, None] == groups) & (live & (groups >= 0))[:, None] & live


def leave_one_out(root: Numbers, y: Numbers) -> tuple[Numbers, Numbers]:
    """``K⁻¹ y``, and each value's residual when it is left out, from the root of ``K⁻¹``."""
    alpha = root.T @ (root @ y)
    return alpha, alpha / namespace(root).einsum("ij,ij->j", root, root)


class _Point(NamedTuple):
    vector: Numbers
    deviance: Numbers
    gradient: Numbers
    information: Numbers
    misfit: Numbers  # the held-out residuals' squares, over the values'


def _evaluate(process: Process, inputs: Inputs, y: Numbers, groups: Numbers) -> _Point:
    """For each setting, the gradient is ``tr(K⁻¹ dK) - α' dK α``, with ``α = K⁻¹ y``."""
    xp, settings, (m, d) = namespace(y), process.settings, inputs.t.shape
    z, bent = (a.reshape(m, -1) for a in process.embed(inputs.t))
    heights, (chosen, variances) = process.heights(inputs), process.variances()
    amplitudes, noises = xp.exp(settings.log_amplitude), xp.exp(settings.log_noise)
    wide, narrow = correlations(z, z)
    pairs = heights[:, None] * heights
    wide *= amplitudes[0] * pairs
    narrow *= amplitudes[1] * pairs
    rooted = inputs.features * xp.sqrt(variances)
    covariance = rooted @ rooted.T
    covariance += wide
    covariance += narrow
    root = inverse_root(with_noise(process, inputs, covariance, groups))
    inverse = inverse_from_root(root)
    alpha, held_out = leave_one_out(root, y)

    # Moving z by e changes the covariance by -steep * (z - z')(e - e').
    steep = wide + 4 * narrow
    z2, e = xp.concatenate([z, z], axis=1), xp.concatenate([z, -bent], axis=1)
    with_z, with_e, with_both = xp.split(
        steep @ (xp.concatenate([z2, e, z2 * e], axis=1) * alpha[:, None]), 3, axis=1
    )
    moves = z2 * e * (steep @ alpha)[:, None] - e * with_z - z2 * with_e + with_both
    steep *= inverse
    traces = 2 * (steep.sum(1) @ (z2 * e) - (z2 * (steep @ e)).sum(0))
    effects = [(moves.reshape(m, 2 * d, -1).sum(2), traces.reshape(2 * d, -1).sum(1))]

    terms = inputs.features[:, : chosen.size]
    moves = (terms * (alpha @ terms * chosen.ravel())).reshape(m, d, -1)
    traces = (terms * (inverse @ terms)).sum(0).reshape(d, -1) * chosen
    degrees = np.arange(float(chosen.shape[1]))
    effects += [(moves @ factor, traces @ factor) for factor in (degrees**0, degrees)]

    levels = inputs.log_envelope
    parts = xp.stack([part @ xp.stack([alpha, alpha * levels], 1) for part in (wide, narrow)], 1)
    traces = xp.stack([xp.einsum("ij,ij->i", part, inverse) for part in (wide, narrow)], 1)
    effects.append((parts[..., 0], traces.sum(0)))

    own = xp.stack([inputs.live * noises[0], heights**2 * noises[1]], 1)
    effects.append((own * alpha[:, None], xp.diag(inverse) @ own))

    def shared(_: tuple) -> tuple[Numbers, Numbers]:
        together = same_group(groups, inputs.live) * noises[2]
        return together @ alpha, (together * inverse).sum()

    move, trace = when((groups >= 0).any(), shared, (0 * alpha, xp.zeros(())))
    effects.append((move[:, None], trace[None]))
    move = levels * (parts[..., 0].sum(1) + 2 * own[:, 1] * alpha) + parts[..., 1].sum(1)
    trace = 2 * levels @ (traces.sum(1) + own[:, 1] * xp.diag(inverse))
    effects.append((move[:, None], trace[None]))

    terms = rooted[:, -len(POWERS) :]
    effects.append((terms * (alpha @ terms), (terms * (inverse @ terms)).sum(0)))

    moves, traces = (xp.concatenate(part, axis=-1) for part in zip(*effects, strict=True))
    whitened = root @ moves
    deviance = xp.nan_to_num(y @ alpha - 2 * xp.log(xp.diag(root)).sum(), nan=np.inf)
    gradient, misfit = traces - alpha @ moves, safe_divide(held_out @ held_out, y @ y)
    return _Point(xp.concatenate(settings), deviance, gradient, whitened.T @ whitened, misfit)


def best_start(process: Process, inputs: Inputs, y: Numbers, groups: Numbers) -> Process:
    """The first settings, with shorter lengths if those are more likely.

    From long lengths, fine detail looks like noise, and no small step says otherwise.
    """
    xp, shortest = namespace(y), _table(inputs.t.shape[1])[1, 0]

    def shortened(log_factor: Numbers) -> Process:
        lengths = xp.maximum(process.settings.log_length - log_factor, shortest)
        return process._replace(settings=process.settings._replace(log_length=lengths))

    def deviance(log_factor: Numbers, log_noise: Numbers) -> Numbers:
        tried = shortened(log_factor)
        covariance = add_diagonal(tried.covariance(inputs), xp.exp(log_noise) * inputs.live)
        root = inverse_root(with_noise(tried, inputs, covariance, groups))
        # With the overall scale that suits it best.
        squares = inputs.live.sum() * xp.log(((root @ y) ** 2).sum())
        return xp.nan_to_num(squares - 2 * xp.log(xp.diag(root)).sum(), nan=np.inf)

    # Short lengths also imitate noise, so they must clearly beat long ones with each level of it.
    factors = xp.asarray([0.0, 0, 0, 1, 2, 3])
    deviances = each(deviance, factors, xp.asarray([-np.inf, -4, -1.5] + 3 * [-np.inf]))
    return shortened(factors[first_largest(-deviances - _CLEARLY * len(y) * (factors > 0))])


def most_likely(
    process: Process, inputs: Inputs, y: Numbers, groups: Numbers, steps: int, rows: int
) -> tuple[Process, Numbers]:
    """The process with better settings for `y`, after at most `steps` steps from its own.

    `rows` is how many it will be fitted to. The second result is the held-out residuals' share of
    the values' squares.
    """
    xp, (_, lowest, highest, longest) = (
        namespace(process, inputs, y),
        _table(inputs.t.shape[1], rows),
    )

    def with_settings(vector: Numbers) -> Process:
        return process._replace(settings=_as_settings(vector))

    def step(state: tuple[_Point, Numbers]) -> tuple[_Point, Numbers]:
        here, damping = state
        free = xp.where(here.gradient > 0, here.vector > lowest, here.vector < highest)
        gradient = xp.nan_to_num(here.gradient) * free
        # The information vanishes with a variance, so the gradient's size also limits the step.
        ridge = xp.diag(damping * (0.3 + abs(gradient) / longest))
        move = -solve(xp.nan_to_num(here.information) * free * free[:, None] + ridge, gradient)
        vector = (here.vector + move.clip(-longest, longest)).clip(lowest, highest)
        there = _evaluate(with_settings(vector), inputs, y, groups)
        gain = here.deviance - there.deviance
        damping = xp.where(gain > 0, xp.maximum(damping / 2, 1), 5 * damping)
        return choose(gain > 0, there, here), xp.where(abs(gain) < _CONVERGED, np.inf, damping)

    # With no gradient the first step stays put, so that only one place evaluates and compiles.
    vector = xp.concatenate(process.settings)
    start = _Point(vector, xp.full((), np.inf), 0 * vector, xp.diag(0 * vector), xp.ones(()))
    found = iterate(
        steps + 1, lambda _, s: when(s[1] < _MAX_DAMPING, step, s), (start, xp.ones(()))
    )
    return with_settings(found[0].vector), found[0].misfit


def smoother_if_better(
    process: Process, inputs: Inputs, y: Numbers, groups: Numbers, misfit: Numbers
) -> Process:
    """The process with more noise, if that predicts held-out points better.

    At a jump the likelihood prefers to pass through every point, and the fit then rings.
    """
    xp, covariance = namespace(y), process.covariance(inputs)

    def noisier(share: Numbers) -> Process:
        more = share * misfit * np.array([0.0, 1.0, 0.0])
        log_noise = xp.log(xp.exp(process.settings.log_noise) + more)
        return process._replace(settings=process.settings._replace(log_noise=log_noise))

    def held_out(share: Numbers) -> Numbers:
        root = inverse_root(with_noise(noisier(share), inputs, 1 * covariance, groups))
        return xp.nan_to_num((leave_one_out(root, y)[1] ** 2).sum(), nan=np.inf)

    # Where the values are noise already, more of it changes little, and must not win by chance.
    shares = xp.asarray([0, 0.1, 0.4, 1.6])
    return noisier(shares[first_largest(-each(held_out, shares) * (1 + 0.02 * (shares > 0)))])
