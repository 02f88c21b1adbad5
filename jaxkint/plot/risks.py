"""The paper's two figures, of the risk in a region."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkint.inputs.sample import Sample, read_sample
from jaxkint.plot.style import COLOURS, add_legend, given_or_new, styles
from jaxkint.results.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def region_risk(
    centers: Any,
    risks: Estimate | Mapping[str, Estimate],
    *,
    truth: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Figure 1: risk against the centre, dotted where flagged.

    Parameters
    ----------
    centers
        As given to `jaxkint.region_risk`. Two columns give a map of one estimate, with crosses
        where it is flagged.
    risks
        Its result, or a dict of results by label. The first gets its 95% band.
    truth
        The true risk at each centre, if it is known.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> centers = np.linspace(-1, 1, 9)
    >>> ax = jk.plot.region_risk(centers, jk.region_risk(x, x**2, centers, 0.25))
    """
    series = {"estimate": risks} if isinstance(risks, Estimate) else risks
    places, ax = (
        read_sample(centers, "centers"),
        given_or_new(ax, len(series) + (truth is not None)),
    )
    for risk in series.values():
        if np.shape(risk.value) != (len(places.points),):
            raise ValueError(
                f"Got {len(places.points)} centres, but risks of shape {np.shape(risk.value)}."
            )
    if places.points.shape[1] > 1:
        return _risk_map(places, series, truth, ax)
    centers = places.points[:, 0]
    handles = (
        {} if truth is None else {"true risk": ax.plot(centers, truth, color="black", lw=2)[0]}
    )
    for k, ((label, risk), style) in enumerate(zip(series.items(), styles(), strict=False)):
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
    for risk, style in zip(series.values(), styles(), strict=False):
        ax.plot(centers, risk.value, ":", color=style["color"], lw=1)
    ax.set(xlabel="centre of the region", ylabel="risk in the region")
    add_legend(ax, handles)
    return ax


def risk_errors(centers: Any, errors: Mapping[str, Any], *, ax: "Axes | None" = None) -> "Axes":
    """Figure 2: boxes of the errors at each centre, with outliers hidden.

    Parameters
    ----------
    centers
        One number each.
    errors
        A dict from each method's label to its errors, ``(replicates, centres)``.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> errors = np.random.default_rng(0).normal(size=(100, 3))
    >>> ax = jk.plot.risk_errors([-1, 0, 1], {"wide": errors, "narrow": errors / 2})
    """
    ax, centers, handles = given_or_new(ax, len(errors)), np.ravel(centers), {}
    width = 0.8 / len(errors)
    for k, ((label, values), style) in enumerate(zip(errors.items(), styles(), strict=False)):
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
    add_legend(ax, handles)
    return ax


def _risk_map(centers: Sample, series: Mapping[str, Estimate], truth: Any, ax: "Axes") -> "Axes":
    if centers.points.shape[1] > 2 or len(series) > 1 or truth is not None:
        raise ValueError(
            "A map shows one estimate over centres with two columns. Pass the two that vary, and "
            "draw any truth or further estimate on axes of its own."
        )
    (risk,), (across, up) = series.values(), centers.points.T
    values, ok = np.asarray(risk.value), np.asarray(risk.ok)
    # Flagged values can be huge, and must not set the scale.
    dots = ax.scatter(across[ok], up[ok], c=values[ok], s=np.clip(2e4 / len(ok), 4, 200), lw=0)
    ax.figure.colorbar(dots, ax=ax, label="risk in the region")
    if not ok.all():
        crosses = ax.scatter(across[~ok], up[~ok], marker="x", s=20, lw=1, color=COLOURS[1])
        ax.legend([crosses], ["flagged"], loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    for axis, name in zip((ax.xaxis, ax.yaxis), centers.form.titles, strict=True):
        axis.set_label_text(f"centre: {name}", parse_math=False)
    return ax
