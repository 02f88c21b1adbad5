"""Figures of weights, of a posterior's means and of a comparison of models."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkint.integrals.quadrature import Quadrature
from jaxkint.numerics import thinning
from jaxkint.plot.style import COLOURS, GREY, add_legend, given_or_new
from jaxkint.posterior.fit import unconstrained_draws
from jaxkint.posterior.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MAX_POINTS_DRAWN = 20_000
_MAX_ROWS_DRAWN = 40


def weights(
    result: Quadrature | Posterior, *, columns: Sequence[int] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """The weights over the sample, with crosses on the points that raise flags.

    Parameters
    ----------
    result
        A `Quadrature`; or a `Posterior`, which is shown unconstrained.
    columns
        In several dimensions, the two to show.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).random(500)
    >>> ax = jk.plot.weights(jk.quadrature(x, bounds=(0, 1)))
    """
    ax, size = given_or_new(ax), np.asarray(result.weights)
    if isinstance(result, Quadrature):
        points, marked = np.asarray(result.sample.points), np.asarray(result.doubtful)
        names = result.sample.form.titles
    else:
        points, marked = unconstrained_draws(result.fit), np.zeros(len(size), bool)
        names = [f"unconstrained coordinate {k}" for k in range(points.shape[1])]
    shown = thinning(len(size), _MAX_POINTS_DRAWN)
    if points.shape[1] == 1:
        across, up, labels = points[:, 0], size, (names[0], "weight")
        ax.scatter(across[shown], up[shown], s=8, color=COLOURS[0])
    else:
        (across, up), labels = points[:, list(columns)].T, (names[columns[0]], names[columns[1]])
        positive = size[(size > 0) & np.isfinite(size)]
        colour = np.clip(size, *np.quantile(positive, [0.005, 1]))
        dots = ax.scatter(
            across[shown], up[shown], c=colour[shown], s=9, cmap="viridis", norm="log"
        )
        ax.figure.colorbar(dots, ax=ax, label="weight")
    ax.set_xlabel(labels[0], parse_math=False)
    ax.set_ylabel(labels[1], parse_math=False)
    if marked.any():
        crosses = ax.scatter(across[marked], up[marked], marker="x", s=30, lw=1, color=COLOURS[1])
        add_legend(ax, {"flagged if the integrand is large here": crosses})
    return ax


def posterior(result: Posterior, sites: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The plain means and jaxkint's, of the first 40 scalars, with two standard errors.

    Parameters
    ----------
    result
        A `Posterior`.
    sites
        As for `Posterior.summary`.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> ax = jk.plot.posterior(jk.from_draws(x, lambda t: -t**2 / 2))
    """
    ax, table = given_or_new(ax), result.summary(sites)
    table = table[table["sd"] > 0].head(_MAX_ROWS_DRAWN)
    rows, handles = np.arange(len(table)), {}
    for label, prefix, offset, colour in (
        ("plain average", "plain_", -0.17, GREY),
        ("jaxkint", "", 0.17, COLOURS[0]),
    ):
        gap, error = (
            (table[f"{prefix}mean"] - table["mean"]) / table["sd"],
            table[f"{prefix}stderr"] / table["sd"],
        )
        marker = "s" if prefix else "o"
        handles[label] = ax.errorbar(
            gap, rows + offset, xerr=2 * error, fmt=marker, ms=4, color=colour
        )
    ax.axvline(0, color="black", lw=0.5)
    digits = 4 + np.log10(np.fmax(abs(table["mean"]) / table["sd"], 1)).astype(int)
    means = zip(table.index, table["mean"], digits, strict=True)
    names = [f"{name} = {mean:.{count}g}" for name, mean, count in means]
    _name_rows(ax, names, table["ok"])
    ax.set(xlabel="(estimate - jaxkint's mean) / sd", ylabel="site")
    ax.set_ylim(top=-0.5 - max(1, len(table) / 6))  # room for the legend
    add_legend(ax, handles)
    return ax


def comparison(table: "pd.DataFrame", *, ax: "Axes | None" = None) -> "Axes":
    """Log Bayes factors with two standard errors, and the probabilities of the models.

    Parameters
    ----------
    table
        From `compare`.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> densities = {"a": lambda t: -t**2 / 2, "b": lambda t: 1 - t**2 / 2}
    >>> evidences = {name: jk.from_draws(x, p).log_evidence() for name, p in densities.items()}
    >>> ax = jk.plot.comparison(jk.compare(evidences))
    """
    ax = given_or_new(ax)
    errors = 2 * table["log_bayes_factor_stderr"]
    ax.errorbar(
        table["log_bayes_factor"], np.arange(len(table)), xerr=errors, fmt="o", color=COLOURS[0]
    )
    ax.axvline(0, color="black", lw=0.5)
    _name_rows(
        ax,
        [f"{name} (probability {p:.2g})" for name, p in table["probability"].items()],
        table["ok"],
    )
    ax.set(xlabel="log Bayes factor against the best model", ylabel="model")
    return ax


def _name_rows(ax: "Axes", names: list[str], ok: Any) -> None:
    labels = [name if fine else f"{name}, flagged" for name, fine in zip(names, ok, strict=True)]
    ax.set_yticks(np.arange(len(names)), labels, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
