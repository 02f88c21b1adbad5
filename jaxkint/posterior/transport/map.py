"""The map as a stack of layers, and the law q that it takes to the standard normal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxkint.loops import iterate, put, take, when
from jaxkint.numerics import Numbers, namespace
from jaxkint.posterior.transport.layer import Layer, normal_log_density

# A point whose image misses its start by this much has run off the range of float32.
_MAX_ROUND_TRIP = 0.1


class Evaluated(NamedTuple):
    """Points ``(d, n)``, and the law q there."""

    points: Numbers
    #: Their image under the map.
    z: Numbers
    #: Infinite where a drawn point was lost to overflow, so that it counts as outside the target.
    log_density: Numbers
    scores: Numbers


class Map(NamedTuple):
    """Room for several layers along the first axis, of which the first `depth` are used."""

    layers: Layer
    depth: Numbers

    def at(self, x: Numbers) -> Evaluated:
        """The law at given points."""

        def forward(k: Numbers, state: tuple) -> tuple:
            return take(self.layers, k).forward(state[0]).z, put(state[1], k, state[0])

        empty = namespace(self, x).zeros((self._room, *x.shape), x.dtype)
        z, inputs = self._over_layers(forward, (x, empty))
        found = self._back(z, lambda k, _: inputs[k])
        finite = namespace(found).isfinite(found.log_density)
        return found._replace(log_density=namespace(found).where(finite, found.log_density, -1e30))

    def draw(self, z: Numbers) -> Evaluated:
        """The points whose image is `z`, and the law there."""
        return self._back(z, lambda k, image: take(self.layers, k).inverse(image))

    @property
    def _room(self) -> int:
        return len(self.layers.affine.order)

    def _over_layers(self, step: Callable, state: tuple) -> tuple:
        return iterate(
            self._room, lambda k, s: when(k < self.depth, lambda s: step(k, s), s), state
        )

    def _back(self, z: Numbers, source: Callable[[Numbers, Numbers], Numbers]) -> Evaluated:
        xp = namespace(self, z)

        def back(steps: Numbers, state: tuple) -> tuple:
            (image, log_density, scores), k = state, self.depth - 1 - steps
            layer, x = take(self.layers, k), source(k, image)
            found = layer.forward(x)
            returns = abs(found.z - image).max(0) < _MAX_ROUND_TRIP
            log_density = xp.where(returns, log_density + found.log_determinant, np.inf)
            return x, log_density, layer.affine.pull(found.pull(scores))

        x, log_density, scores = self._over_layers(back, (z, normal_log_density(z), -z))
        sound = xp.isfinite(log_density) & xp.isfinite(scores).all(0)
        x, scores = xp.where(sound, x, 0), xp.where(sound, scores, 0)
        return Evaluated(x, z, xp.where(sound, log_density, np.inf), scores)
