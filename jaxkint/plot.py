"""Figures from results. Each function draws on the axes that it is given, and returns them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkint.integrals.quadrature import Quadrature
from jaxkint.posterior.fit import unconstrained_draws
from jaxkint.posterior.posterior import Posterior
from jaxkint.results.estimate import Estimate
from jaxkint.theory.decomposition import TERMS, Decomposition
from jaxkint.theory.rates import fit_rates, typical_size

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

__all__ = [
    "comparison",
    "error_by_bandwidth",
    "error_by_size",
    "posterior",
    "region_risk",
    "risk_errors",
    "terms",
    "weights",
]

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>P"
_GREY = "#777777"
_STATISTIC_LABELS = {"rmse": "root mean squared", "median": "median absolute"}
_MAX_POINTS_DRAWN = 20_000
_MAX_ROWS_DRAWN = 40


def error_by_size(
    data: "xr.Dataset", *, statistic: str = "rmse", ax: "Axes | None" = None
) -> "Axes":
    """A study's error against n, for each method and bandwidth, with its fitted rate."""
    ax, rates = _axes(ax), fit_rates(data, statistic=statistic)
    handles = {}
    for (label, where), style in zip(_series(rates.rate), _styles(), strict=False):
        fit, errors = rates.isel(where), typical_size(data.isel(where), "error", statistic)
        ax.plot(
            data["size"],
            np.exp(fit.intercept) * data["size"] ** fit.rate,
            color=style["color"],
            lw=1,
        )
        label = f"{label or 'error'}: rate {float(fit.rate):.2f} ± {float(fit.stderr):.2f}"
        (handles[label],) = ax.plot(data["size"], errors, ls="", **style)
    return _finish_log_log(ax, "sample size n", _error_label(data, statistic), handles)


def error_by_bandwidth(
    data: "xr.Dataset", *, statistic: str = "rmse", ax: "Axes | None" = None
) -> "Axes":
    """A study's error against h, for each method and size."""
    ax, errors = _axes(ax), typical_size(data, "error", statistic)
    handles = {}
    for (label, where), style in zip(_series(errors.isel(bandwidth=0)), _styles(), strict=False):
        (handles[label],) = ax.plot(errors.isel(where).h, errors.isel(where), ms=4, **style)
    return _finish_log_log(ax, "bandwidth h", _error_label(data, statistic), handles)


def terms(
    result: "Decomposition | xr.Dataset", *, statistic: str = "rmse", ax: "Axes | None" = None
) -> "Axes":
    """The four terms: bars for one `decompose`, or curves for a study that varies n or h."""
    ax = _axes(ax)
    if isinstance(result, Decomposition):
        heights = [np.asarray(getattr(result, name)) for name in (*TERMS, "error")]
        if heights[0].size != 1:
            raise ValueError("Bars show one integrand on one sample. For more, plot a study.")
        ax.bar([*TERMS, "error"], np.ravel(heights), color=[*_COLOURS[: len(TERMS)], _GREY])
        ax.axhline(0, color="black", lw=0.8)
        ax.set(xlabel="term", ylabel="contribution to the error")
        return ax
    sizes = {name: typical_size(result, name, statistic).squeeze() for name in TERMS}
    if sizes["M"].ndim != 1:
        raise ValueError("Select one size or one bandwidth first, as in data.sel(size=1000).")
    by_size = "size" in sizes["M"].dims
    axis = sizes["M"]["size" if by_size else "h"]
    handles = {
        name: ax.plot(axis, size, ms=4, **style)[0]
        for (name, size), style in zip(sizes.items(), _styles(), strict=False)
    }
    ylabel = f"{_STATISTIC_LABELS[statistic]} value"
    return _finish_log_log(ax, "sample size n" if by_size else "bandwidth h", ylabel, handles)


def weights(
    result: Quadrature | Posterior, *, columns: Sequence[int] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """The weights over the sample, with crosses on the points that raise flags.

    In several dimensions, `columns` are the two to show. A posterior is shown unconstrained.
    """
    ax, size = _axes(ax), np.asarray(result.weights)
    if isinstance(result, Quadrature):
        points, marked = np.asarray(result.sample.points), np.asarray(result.doubtful)
        form = result.sample.form
        names = [name.strip("'") if form.labels else f"column {name}" for name in form.columns]
    else:
        points, marked = unconstrained_draws(result.fit), np.zeros(len(size), bool)
        names = [f"unconstrained coordinate {k}" for k in range(points.shape[1])]
    shown = np.arange(len(size)) % -(-len(size) // _MAX_POINTS_DRAWN) == 0
    if points.shape[1] == 1:
        across, up, labels = points[:, 0], size, (names[0], "weight")
        ax.scatter(across[shown], up[shown], s=8, color=_COLOURS[0])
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
        crosses = ax.scatter(across[marked], up[marked], marker="x", s=30, lw=1, color=_COLOURS[1])
        _legend(ax, {"flagged if the integrand is large here": crosses})
    return ax


def posterior(result: Posterior, sites: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The plain and the reweighted means of the first 40 scalars, with two standard errors."""
    ax, table = _axes(ax), result.summary(sites)
    table = table[table["sd"] > 0].head(_MAX_ROWS_DRAWN)
    rows, handles = np.arange(len(table)), {}
    for label, prefix, offset, colour in (
        ("plain average", "plain_", -0.17, _GREY),
        ("jaxkint", "", 0.17, _COLOURS[0]),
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
    _name_rows(ax, [f"{name} = {mean:.4g}" for name, mean in table["mean"].items()], table["ok"])
    ax.set(xlabel="(estimate - reweighted mean) / sd", ylabel="site")
    ax.set_ylim(top=-0.5 - max(1, len(table) / 6))  # room for the legend
    _legend(ax, handles)
    return ax


def comparison(table: "pd.DataFrame", *, ax: "Axes | None" = None) -> "Axes":
    """The table of `compare`: log Bayes factors with two standard errors, and probabilities."""
    ax = _axes(ax)
    errors = 2 * table["log_bayes_factor_stderr"]
    ax.errorbar(
        table["log_bayes_factor"], np.arange(len(table)), xerr=errors, fmt="o", color=_COLOURS[0]
    )
    ax.axvline(0, color="black", lw=0.5)
    _name_rows(
        ax,
        [f"{name} (probability {p:.2g})" for name, p in table["probability"].items()],
        table["ok"],
    )
    ax.set(xlabel="log Bayes factor against the best model", ylabel="model")
    return ax


def region_risk(
    centers: Any,
    risks: Estimate | Mapping[str, Estimate],
    *,
    truth: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Figure 1: risk against the centre, dotted where flagged. The first gets its 95% band."""
    ax, centers = _axes(ax), np.ravel(centers)
    handles = (
        {} if truth is None else {"true risk": ax.plot(centers, truth, color="black", lw=2)[0]}
    )
    series = {"estimate": risks} if isinstance(risks, Estimate) else risks
    for k, ((label, risk), style) in enumerate(zip(series.items(), _styles(), strict=False)):
        ok = np.asarray(risk.ok)
        (handles[label],) = ax.plot(
            centers,
            np.where(ok, risk.value, np.nan),
            ms=4,
            markevery=max(1, len(ok) // 12),
            **style,
        )
        if k == 0:
            ax.fill_between(
                centers, *risk.interval(), where=ok.tolist(), color=style["color"], alpha=0.2, lw=0
            )
    # Flagged values can be huge, and must not set the scale.
    if any(np.any(risk.ok) for risk in series.values()):
        ax.set_ylim(ax.get_ylim())
    for risk, style in zip(series.values(), _styles(), strict=False):
        ax.plot(centers, risk.value, ":", color=style["color"], lw=1)
    ax.set(xlabel="centre of the region", ylabel="risk in the region")
    _legend(ax, handles)
    return ax


def risk_errors(centers: Any, errors: Mapping[str, Any], *, ax: "Axes | None" = None) -> "Axes":
    """Figure 2: for each method, boxes of its errors ``(replicates, centres)``, outliers hidden."""
    ax, centers, handles = _axes(ax), np.ravel(centers), {}
    width = 0.8 / len(errors)
    for k, ((label, values), style) in enumerate(zip(errors.items(), _styles(), strict=False)):
        boxes = ax.boxplot(
            np.asarray(values),
            positions=np.arange(len(centers)) + (k - (len(errors) - 1) / 2) * width,
            widths=0.85 * width,
            showfliers=False,
            patch_artist=True,
            boxprops={"facecolor": style["color"], "linewidth": 0.5},
            medianprops={"color": "black"},
        )
        handles[label] = boxes["boxes"][0]
    ax.axhline(0, color="black", lw=0.5)
    ax.set_xticks(np.arange(len(centers)), [f"{center:.3g}" for center in centers])
    ax.set(xlabel="centre of the region", ylabel="error of the estimated risk")
    _legend(ax, handles)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if ax is None else ax


def _styles() -> Iterator[dict[str, Any]]:
    pairs = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    return ({"color": colour, "marker": marker} for colour, marker in pairs)


def _series(array: "xr.DataArray") -> Iterator[tuple[str, dict]]:
    """A label and a selection for each element."""
    formats = {"estimator": "{}", "size": "n = {}", "bandwidth": "h = {:.3g}"}
    for index in np.ndindex(array.shape):
        where = dict(zip(map(str, array.dims), index, strict=True))
        named = [dim for dim in where if dim == "estimator" or array.sizes[dim] > 1]
        yield ", ".join(formats[dim].format(array[dim].values[where[dim]]) for dim in named), where


def _error_label(data: "xr.Dataset", statistic: str) -> str:
    return f"{_STATISTIC_LABELS[statistic]} error" + ", worst in the class" * ("phi" in data.dims)


def _finish_log_log(ax: "Axes", xlabel: str, ylabel: str, handles: dict) -> "Axes":
    from matplotlib import ticker

    ax.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    ax.grid(alpha=0.25)
    _legend(ax, handles)
    return ax


def _legend(ax: "Axes", handles: dict) -> None:
    """Labels are set afterwards, so that neither a leading _ nor a $ is interpreted."""
    legend = ax.legend(list(handles.values()), ["label"] * len(handles), fontsize="small")
    for text, label in zip(legend.get_texts(), handles, strict=True):
        text.set(text=str(label), parse_math=False)


def _name_rows(ax: "Axes", names: list[str], ok: Any) -> None:
    labels = [name if fine else f"{name}, flagged" for name, fine in zip(names, ok, strict=True)]
    ax.set_yticks(np.arange(len(names)), labels, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
