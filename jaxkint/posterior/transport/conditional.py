"""The autoregressive step: each coordinate is shifted and scaled by functions of earlier ones."""

from typing import NamedTuple

import numpy as np

from jaxkint.loops import iterate, put, when
from jaxkint.numerics import Numbers, namespace

#: Up to this dimension each coordinate depends on all that come before it.
MAX_DENSE = 64
# In more dimensions, only on the leaders: the first few, which also feed the hidden units.
_LEADERS, _HIDDEN = 8, 32
# The first leaders also multiply every later parent, so that correlations can change with them.
_GATES = 2
_PER_PARENT = 3 + _GATES
# These keep the inverse finite, however far a chain of conditionals would run away.
_MAX_PARENT, _MAX_LOG_SCALE = 10.0, 10.0
# Scores that move by less than this share of the largest have settled.
_SETTLED = 1e-4


def _parents(d: int) -> int:
    return d - 1 if d <= MAX_DENSE else _LEADERS


def _last_seen(d: int) -> np.ndarray:
    """The last leader that each hidden unit sees. Earlier leaders get more units."""
    share = np.linspace(0, 1, _HIDDEN * (d > 1), endpoint=False)
    return (share**1.5 * min(d - 1, _LEADERS)).astype(int)


class Conditional(NamedTuple):
    """``y = (v + shift) * exp(log scale)``, both linear in features of the earlier v.

    The features are three functions of each parent, then the hidden units.
    """

    hidden: Numbers  # (units, leaders + 1)
    coefficients: Numbers  # (2, d, features)
    offsets: Numbers  # (2, d, 1)

    @classmethod
    def linear(cls, regression: Numbers | None, offsets: Numbers) -> "Conditional":
        """The step whose shift is the strictly lower part of `regression`, times v."""
        d = offsets.shape[1]
        seen, count = _last_seen(d), _parents(d)
        hidden = np.random.default_rng(0).normal(size=(len(seen), min(d - 1, _LEADERS) + 1))
        hidden[:, :-1] /= np.sqrt(seen + 1)[:, None]
        coefficients = np.zeros((2, d, _PER_PARENT * count + len(seen)), np.float32)
        if regression is not None:
            lower = namespace(regression).tril(regression, -1)[:, :count]
            coefficients = put(coefficients, np.s_[0, :, :count], lower.astype(np.float32))
        return cls(hidden.astype(np.float32), coefficients, offsets)

    def forward(self, v: Numbers) -> "Step":
        """At `v`, of shape ``(d, n)``."""
        xp = namespace(self, v)
        parents = v[: _parents(len(v))]
        head = xp.clip(parents, -_MAX_PARENT, _MAX_PARENT)
        gates, gate_slopes = _gates(head)
        (own, own_slopes), (units, unit_slopes) = _of_parents(head, gates), self._units(head)
        table = self._table()
        shift, unclipped = table @ xp.concatenate([*own, units]) + self.offsets
        log_scale = xp.clip(unclipped, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
        return Step(
            shifted=v + shift,
            scale=xp.exp(log_scale),
            log_scale=log_scale,
            scale_is_free=log_scale == unclipped,
            head=head,
            head_is_free=head == parents,
            table=table,
            into=self._into(),
            own_slopes=xp.stack(own_slopes),
            gate_slopes=gate_slopes,
            unit_slopes=unit_slopes,
        )

    def inverse(self, y: Numbers) -> Numbers:
        """The v whose image is `y`."""
        xp, count, table = namespace(self, y), _parents(len(y)), self._table()
        split = _PER_PARENT * count

        def solve(own: Numbers, units: Numbers, rows: slice | Numbers) -> Numbers:
            chosen = table[:, rows]
            both = chosen[..., :split] @ own.reshape(split, y.shape[1]) + self.offsets[:, rows]
            shift, log_scale = both + chosen[..., split:] @ units
            return y[rows] * xp.exp(-xp.clip(log_scale, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)) - shift

        def one_parent(k: Numbers, features: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
            (own, units), head = features, xp.clip(solve(*features, k), -_MAX_PARENT, _MAX_PARENT)
            own = put(own, np.s_[:, k], xp.stack(_of_parents(head, _gates(own[0])[0])[0]))
            return own, when(k < _LEADERS, lambda _: self._units(own[0])[0], units)

        own = xp.zeros((_PER_PARENT, count, y.shape[1]), y.dtype)
        own, units = iterate(count, one_parent, (own, self._units(own[0])[0]))
        return solve(own, units, slice(None))

    def _table(self) -> Numbers:
        d = self.offsets.shape[1]
        parent = np.arange(_parents(d))
        gated = [np.where(parent > gate, parent, d) for gate in range(_GATES)]
        last = np.concatenate([parent, parent, parent, *gated, _last_seen(d)])
        return self.coefficients * (last < np.arange(d)[:, None])

    def _into(self) -> Numbers:
        weights = self.hidden[:, :-1]
        return weights * (np.arange(weights.shape[1]) <= _last_seen(self.offsets.shape[1])[:, None])

    def _units(self, head: Numbers) -> tuple[Numbers, Numbers]:
        into = self._into()
        before = into @ head[: into.shape[1]] + self.hidden[:, -1:]
        root = namespace(before).sqrt(1 + before * before)
        return root - 1.6, before / root


def _gates(head: Numbers) -> tuple[Numbers, Numbers]:
    """A bounded function of each of the first leaders, and its slope."""
    xp = namespace(head)
    first = xp.pad(head[:_GATES], ((0, max(_GATES - len(head), 0)), (0, 0)))
    shrink = 1 / xp.sqrt(1 + first * first / 9)
    return first * shrink, shrink * shrink * shrink


def _of_parents(head: Numbers, gates: Numbers) -> tuple[list[Numbers], list[Numbers]]:
    """Features that are nearly uncorrelated under a normal law, and their slopes."""
    xp, squares = namespace(head), head * head
    ones, shrink = xp.ones_like(head), 1 / xp.sqrt(1 + squares)
    values = [head, (squares - 1) / 2, head * (2 - 3 * shrink), *(head * gate for gate in gates)]
    return values, [ones, head, 2 - 3 * shrink * shrink * shrink, *(ones * gate for gate in gates)]


class Step(NamedTuple):
    """The step at some points, with what its derivatives need."""

    shifted: Numbers
    scale: Numbers
    log_scale: Numbers
    scale_is_free: Numbers
    head: Numbers
    head_is_free: Numbers
    table: Numbers
    into: Numbers
    own_slopes: Numbers
    gate_slopes: Numbers
    unit_slopes: Numbers

    def pull(self, scores: Numbers) -> Numbers:
        """The scores at v of the law that has `scores` at y."""
        direct = scores * self.scale
        return direct + self._through_parents(direct, 1)

    def push(self, gradient: Numbers) -> Numbers:
        """A function's gradient with respect to y, from that with respect to v."""

        # The system is triangular, so each sweep settles at least one more parent.
        def sweep(state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
            direct = gradient - self._through_parents(state[0], 0)
            return direct, (abs(direct - state[0]) > _SETTLED * abs(direct).max(0)).any()

        direct, _ = iterate(len(self.head), lambda _, s: when(s[1], sweep, s), (gradient, np.True_))
        return direct / self.scale

    def _through_parents(self, direct: Numbers, volume: int) -> Numbers:
        xp, d, count = namespace(self, direct), len(direct), len(self.head)
        if not count:
            return xp.zeros_like(direct)
        both = xp.concatenate([direct, (direct * self.shifted + volume) * self.scale_is_free])
        back = self.table.reshape(2 * d, -1).T @ both
        own = back[: _PER_PARENT * count].reshape(self.own_slopes.shape)
        parts = [
            (own * self.own_slopes).sum(0),
            ((own[-_GATES:] * self.head).sum(1) * self.gate_slopes)[:count],
            self.into.T @ (back[_PER_PARENT * count :] * self.unit_slopes),
        ]
        total = sum(xp.pad(part, ((0, count - len(part)), (0, 0))) for part in parts)
        return xp.pad(total * self.head_is_free, ((0, d - count), (0, 0)))
