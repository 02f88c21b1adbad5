"""The line along which a function varies most, and the mass that lies past the draws on it."""

from typing import NamedTuple

from jaxkint.loops import each
from jaxkint.numerics import Numbers, namespace, safe_divide
from jaxkint.posterior.bridge import Bridge
from jaxkint.posterior.fit import PosteriorFit
from jaxkint.posterior.mode import Mode
from jaxkint.posterior.stein import Directions

# Past the draws, a residual is taken to grow by its size again in each half standard deviation.
_RESIDUAL_GROWTH = 2.0
# One sample in 300 leaves more draws' worth of mass than this past its two ends.
_MAX_UNSEEN_DRAWS = 8.0


class Lines(NamedTuple):
    """For each of k functions, the line that its own Stein features lie along, in one mode."""

    t: Numbers
    #: The first and the last draw along it, ``(k, 2)``.
    ends: Numbers
    #: The mass past the draws at both ends, times its mean distance from them.
    depth: Numbers
    #: That mass, with each part counted by how far a residual has grown there.
    exposure: Numbers
    slopes: Numbers | None
    #: The fitted law's slopes at the draws. Then, at the proposals: the line, those slopes, and
    #: whether they lie past the draws.
    fitted: tuple[Numbers, Numbers, Numbers, Numbers] | None
    #: The function's values and t at the draws, each sorted. They pair off if it rises along t.
    ranked: tuple[Numbers, Numbers]

    def at_ends(self, residuals: Numbers) -> Numbers:
        """For each row, the larger size at its two outermost draws."""
        return abs(namespace(self, residuals).take_along_axis(residuals, self.ends, 1)).max(1)


def find_lines(fit: PosteriorFit, values: Numbers, proposed: bool) -> Lines | None:
    """For the functions with these `values` at the draws, stacked over the modes."""
    if fit.modes.directions is None and proposed:
        return None

    def one(mode: Mode, bridge: Bridge, directions: Directions | None) -> Lines:
        xp, finder = namespace(mode), directions or Directions(None, None)
        f, x, new = values[:, mode.layout.rows], mode.draws.x, mode.proposals.placed
        u = finder.line(x, mode.layout.weights.astype(x.dtype), f.astype(x.dtype))
        t, new_t, slopes, fitted = u @ x, u @ new.x, None, None
        distances = abs(past_range(new_t, t))
        if directions is not None:
            slopes = directions.slopes(u, mode.scores)
            if proposed:
                own, new_slopes = (directions.slopes(u, at.scores) for at in (mode.draws, new))
                fitted = own, new_t, new_slopes, distances != 0
        mass, depth = _unseen(mode, bridge, distances)
        ranked = xp.sort(f, axis=1), xp.sort(t, axis=1)
        ends = xp.stack([t.argmin(1), t.argmax(1)], axis=1)
        return Lines(t, ends, depth, mass + _RESIDUAL_GROWTH * depth, slopes, fitted, ranked)

    return each(one, fit.modes.mode, fit.modes.bridge, fit.modes.directions)


def _unseen(mode: Mode, bridge: Bridge, distances: Numbers) -> tuple[Numbers, Numbers]:
    """The mass past the draws and its first moment, from each proposal's distance past them."""
    xp = namespace(mode)
    distances = xp.nan_to_num(distances, posinf=0)
    # Stored values say nothing of the density there, so the fitted law stands in for it.
    shares = bridge.shares if mode.proposals.at_new is None else bridge.at_proposals
    shares = shares.astype(distances.dtype)
    mass, depth = abs((distances > 0) @ shares), abs(distances @ shares)
    credible = xp.minimum(safe_divide(_MAX_UNSEEN_DRAWS * mode.outer_draw, mass), 1)
    return credible * mass, credible * depth


def past_range(new: Numbers, known: Numbers) -> Numbers:
    """Row by row, how far each of `new` lies outside the range of `known`."""
    ends = (end(1, keepdims=True).astype(new.dtype) for end in (known.min, known.max))
    return new - namespace(new, known).clip(new, *ends)
