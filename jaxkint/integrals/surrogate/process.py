"""The Gaussian process's covariance, and its integrals against a target.

Between two points it is::

    h h' (a₀ E + a₁ E⁴) + Σ_j v_j F_j F_j',     E = exp(-|z - z'|² / 2)

F are the trend's features and three powers of the envelope, h is another, and z is t with
each axis bent and divided by its length. The term E⁴ has half the lengths, for what is less smooth
than a Gaussian.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxkint.integrals.surrogate.chart import Chart
from jaxkint.integrals.surrogate.trend import Trend
from jaxkint.integrals.targets import Product
from jaxkint.loops import each, in_chunks
from jaxkint.numerics import Numbers, namespace

# Correlations below e to minus this would reach denormal numbers, which are slow.
_MAX_EXPONENT = 40.0
# A bend follows log(1 + bend t) until that argument falls to about this, and then goes straight.
_BEND_FLOOR = 0.02
# The share of a variance that rounding adds for each point factored. No noise may be less.
_ROUNDING = 1e-16
# The variance of a coefficient that the data alone decide, for values of variance 1.
_FREE_VARIANCE = 0.01
#: Further features: the envelope to these powers, for a sharper peak and a longer tail than its
#: own. Smaller powers fit the sample better, but cancel in it and not past it.
POWERS = np.array([0.3, 0.6, 2.0])


class Settings(NamedTuple):
    """What the likelihood chooses. Each entry is ``(d,)``, unless it says otherwise."""

    log_length: Numbers
    bend: Numbers
    log_variance: Numbers  # of the first-degree polynomial
    log_decay: Numbers  # from each degree's variance to the next
    log_amplitude: Numbers  # (2,), a₀ and a₁
    log_noise: Numbers  # (3,): even, in proportion to h², and shared within a group
    power: Numbers  # (1,), of the envelope
    log_powers: Numbers  # (3,), the variances of the envelope's `POWERS`


class Inputs(NamedTuple):
    """Points as the process sees them. A row that is not `live` has no covariance."""

    t: Numbers
    log_envelope: Numbers
    features: Numbers
    live: Numbers


class Process(NamedTuple):
    """The prior for the integrand."""

    chart: Chart
    trend: Trend
    settings: Settings
    periodic: Numbers | None  # (d,), or None if no axis is

    def inputs(self, points: Numbers, live: Numbers) -> Inputs:
        """For rows in the sample's frame."""
        t = self.chart.place(points) * live[:, None]
        xp, log_envelope = namespace(t), self.chart.log_envelope(t).sum(1)
        powers = xp.exp(log_envelope[:, None] * POWERS) * self._power_scales()
        features = xp.concatenate([self.trend.features(self.chart, t), powers], axis=1)
        return Inputs(t, log_envelope, features * live[:, None], live)

    def heights(self, inputs: Inputs) -> Numbers:
        """h."""
        return namespace(inputs).exp(self.settings.power * inputs.log_envelope) * inputs.live

    def embed(self, t: Numbers) -> tuple[Numbers, Numbers]:
        """z and its derivative in the bends: ``(n, d, 1)``, or ``(n, d, 2)`` with circles."""
        xp = namespace(t)
        # The quotients below have a limit at zero, which this stays close to.
        bend = xp.tanh(xp.where(abs(self.settings.bend) < 1e-3, 1e-3, self.settings.bend))
        argument = (1 + bend * t) / _BEND_FLOOR
        z = (xp.arcsinh(argument) - np.arcsinh(1 / _BEND_FLOOR)) / bend
        slope = (t / _BEND_FLOOR / xp.sqrt(1 + argument**2) - z) / bend * (1 - bend**2)
        z, slope = z[..., None], slope[..., None]
        if self.periodic is not None:
            wraps, first = self.periodic[:, None], np.array([1.0, 0.0])
            circle = xp.stack([xp.cos(np.pi * t), xp.sin(np.pi * t)], axis=-1) / np.pi
            z, slope = xp.where(wraps, circle, z * first), slope * first * ~wraps
        inverse_length = xp.exp(-self.settings.log_length)[:, None]
        return z * inverse_length, slope * inverse_length

    def variances(self) -> tuple[Numbers, Numbers]:
        """The part of v that the settings choose, ``(d, degree)``; and all of v."""
        xp, settings, fitted = namespace(self.settings), self.settings, self.trend.coefficients != 0
        degrees = np.arange(fitted.shape[1])
        chosen = xp.exp(settings.log_variance[:, None] + settings.log_decay[:, None] * degrees)
        # Coefficients already fitted to these values are free, so held-out errors count them.
        free = xp.concatenate([fitted.ravel() / xp.maximum(fitted.sum(), 1), np.ones(2)])
        guarded = self.trend.unshrunk / len(fitted)
        v = xp.pad((chosen + guarded).ravel(), (0, 2)) + _FREE_VARIANCE * free
        return chosen, xp.concatenate([v, xp.exp(settings.log_powers)])

    def noise(self, inputs: Inputs) -> Numbers:
        """The variance that each point has by itself."""
        xp, squared = namespace(inputs), self.heights(inputs) ** 2
        even, relative, _ = xp.exp(self.settings.log_noise)
        far = 1 + (self.embed(inputs.t)[0] ** 2).sum((1, 2))
        total = xp.exp(self.settings.log_amplitude).sum() * squared * far
        total += inputs.features**2 @ self.variances()[1]
        rounding = _ROUNDING * (len(total) + 512) * total
        return xp.where(inputs.live, even + relative * squared + rounding, 1)

    def covariance(self, inputs: Inputs) -> Numbers:
        """Between all pairs of `inputs`, with no noise."""
        xp, z, heights = namespace(inputs), self._flat(inputs), self.heights(inputs)
        first, second = xp.exp(self.settings.log_amplitude)

        def rows(some: Numbers, their_heights: Numbers) -> Numbers:
            wide, narrow = correlations(some, z)
            narrow *= second
            narrow += first * wide
            narrow *= their_heights[:, None] * heights
            return narrow

        rooted = inputs.features * xp.sqrt(self.variances()[1])
        matrix = rooted @ rooted.T
        matrix += _in_blocks(rows, len(z), z, heights)
        return matrix

    def apply(self, at: Inputs, sources: Inputs, weights: Numbers) -> Numbers:
        """The covariances of each row of `at` with `sources`, summed with `weights`."""
        xp, z = namespace(self, at, sources, weights), self._flat(sources)
        first, second = xp.exp(self.settings.log_amplitude)[:, None] * (
            self.heights(sources) * weights
        )

        def rows(some: Numbers) -> Numbers:
            wide, narrow = correlations(some, z)
            return wide @ first + narrow @ second

        trend = at.features @ (self.variances()[1] * (weights @ sources.features))
        return trend + self.heights(at) * _in_blocks(rows, len(z), self._flat(at))

    def integrals(self, inputs: Inputs, rule: Product) -> tuple[Numbers, Numbers]:
        """The integral of each row's covariance under `rule`; and the variance of the integral."""
        xp, means = namespace(self, inputs, rule), self.trend.means(self.chart, rule)
        powers = xp.exp(self.chart.log_envelope(rule.nodes)[..., None] * POWERS)
        powers = (rule.weights[..., None] * powers).sum(0).prod(0) * self._power_scales()
        means = xp.concatenate([means, powers])
        weights = rule.weights * xp.exp(self.settings.power * self.chart.log_envelope(rule.nodes))

        def one_axis(z: Numbers, nodes: Numbers, weights: Numbers) -> tuple[Numbers, Numbers]:
            def rows(some: Numbers) -> Numbers:
                return xp.stack([part @ weights for part in correlations(some, nodes)], axis=1)

            return _in_blocks(rows, len(nodes), z), weights @ _in_blocks(rows, len(nodes), nodes)

        points, nodes = (self.embed(t)[0].swapaxes(0, 1) for t in (inputs.t, rule.nodes))
        once, twice = each(one_axis, points, nodes, weights.T)
        amplitudes, spread = xp.exp(self.settings.log_amplitude), self.variances()[1] * means
        integrals = self.heights(inputs) * (once.prod(0) @ amplitudes) + inputs.features @ spread
        return integrals, twice.prod(0) @ amplitudes + means @ spread

    def _power_scales(self) -> Numbers:
        """None has more mass than the envelope, or a higher peak."""
        open_axes = (self.chart.curvature > 0).sum()
        return np.minimum(POWERS, 1) ** (open_axes / 2) * ~self.trend.has_constant

    def _flat(self, inputs: Inputs) -> Numbers:
        return self.embed(inputs.t)[0].reshape(len(inputs.t), -1)


def correlations(a: Numbers, b: Numbers) -> tuple[Numbers, Numbers]:
    """E and E⁴ between the rows of `a` and of `b`."""
    xp = namespace(a, b)
    halves = [-(z * z).sum(1, keepdims=True) / 2 for z in (a, b)]
    left = xp.concatenate([a, halves[0], xp.ones_like(halves[0])], axis=1)
    right = xp.concatenate([b, xp.ones_like(halves[1]), halves[1]], axis=1)
    wide = xp.exp(xp.maximum(left @ right.T, -_MAX_EXPONENT))
    narrow = wide * wide
    narrow *= narrow
    return wide, narrow


def _in_blocks(function: Callable[..., Numbers], columns: int, *rows: Numbers) -> Numbers:
    if namespace(rows) is not np:
        function = jax.checkpoint(function)
    return in_chunks(function, 4 * columns, *rows, least=64)
