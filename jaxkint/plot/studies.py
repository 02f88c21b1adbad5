"""Figures of a study: its errors and the four terms, on log-log axes."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkint.plot.style import COLOURS, GREY, MARKERS, add_legend, given_or_new, styles
from jaxkint.theory.decomposition import TERMS, Decomposition
from jaxkint.theory.rates import fit_rates, swept, typical_size

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

_STATISTIC_LABELS = {"rmse": "root mean squared", "median": "median absolute"}


def error_by_size(
    data: "xr.Dataset", *, statistic: str = "rmse", ax: "Axes | None" = None
) -> "Axes":
    """A study's error against n, for each method, kernel and bandwidth, with its fitted rate.

    Parameters
    ----------
    data
        From `study`, with two sizes or more.
    statistic
        Over the replicates: ``"rmse"`` or ``"median"``.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import jaxkint as jk
    >>> data = jk.study(0, jk.catalogue(1)["bump"], sizes=[100, 400], replicates=10)
    >>> ax = jk.plot.error_by_size(data)
    """
    if data.sizes.get("size", 0) < 2:
        raise ValueError("A rate needs a study of two sizes or more.")
    series = list(_series(data, "size"))
    ax, handles = given_or_new(ax, len(series)), {}
    for label, part, style in series:
        fit, n = fit_rates(part, statistic=statistic), part["size"]
        ax.plot(n, np.exp(fit.intercept) * n**fit.rate, color=style["color"], lw=1)
        label = f"{label or 'error'}: rate {_with_error(fit)}"
        (handles[label],) = ax.plot(n, typical_size(part, "error", statistic), ls="", **style)
    return _finish_log_log(ax, "sample size n", _error_label(data, statistic), handles)


def error_by_bandwidth(
    data: "xr.Dataset", *, statistic: str = "rmse", ax: "Axes | None" = None
) -> "Axes":
    """A study's error against h, for each method, kernel and size.

    The error with the automatic bandwidth, if the study has it, is a dashed line.

    Parameters
    ----------
    data
        From `study`, with a list of bandwidths.
    statistic
        Over the replicates: ``"rmse"`` or ``"median"``.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import jaxkint as jk
    >>> data = jk.study(0, jk.catalogue(1)["bump"], sizes=[100], bandwidths=[0.2, 0.4, 0.8])
    >>> ax = jk.plot.error_by_bandwidth(data)
    """
    if "bandwidth" not in data.dims or data.bandwidth.isnull().all():
        raise ValueError("The study has no sweep to draw. Run it with a list of bandwidths.")
    series = list(_series(data, "bandwidth"))
    ax, handles = given_or_new(ax, len(series) + bool(data.bandwidth.isnull().any())), {}
    for label, part, style in series:
        errors = typical_size(part, "error", statistic)
        sweep = swept(errors).sortby("h")
        (handles[label or "error"],) = ax.plot(sweep.h, sweep, ms=4, **style)
        for error in errors[errors.bandwidth.isnull() & (errors != sweep[0])]:
            ax.axhline(float(error), color=style["color"], ls="--", lw=1)
    if data.bandwidth.isnull().any():
        (handles["automatic bandwidth"],) = ax.plot([], color=GREY, ls="--", lw=1)
    return _finish_log_log(ax, "bandwidth h", _error_label(data, statistic), handles)


def terms(
    result: "Decomposition | xr.Dataset", *, statistic: str = "rmse", ax: "Axes | None" = None
) -> "Axes":
    """The four terms and their total, the error of equation (4).

    Parameters
    ----------
    result
        One `decompose` gives bars. A study with ``terms=True`` that varies n or h gives curves,
        with their fitted slopes.
    statistic
        Over the replicates: ``"rmse"`` or ``"median"``.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, numpyro.distributions as dist, jaxkint as jk
    >>> x = dist.Normal().sample(jax.random.key(0), (500,))
    >>> ax = jk.plot.terms(jk.decompose(jnp.cos, x, dist.Normal(), 0.3, support=(-1, 1)))
    """
    if isinstance(result, Decomposition):
        heights = [np.asarray(getattr(result, name)) for name in (*TERMS, "error")]
        if heights[0].size != 1:
            raise ValueError("Bars show one integrand on one sample. For more, plot a study.")
        ax = given_or_new(ax)
        ax.bar([*TERMS, "error"], np.ravel(heights), color=[*COLOURS[: len(TERMS)], GREY])
        ax.axhline(0, color="black", lw=0.8)
        ax.set(xlabel="term", ylabel="contribution to the error")
        return ax
    typical_size(result, "M", statistic)
    data = swept(result[list(TERMS)])
    data = data.squeeze([dim for dim in data.dims if data.sizes[dim] == 1 and dim != "replicate"])
    varied = [dim for dim in data.dims if dim not in ("replicate", "phi")]
    if varied not in (["size"], ["bandwidth"]):
        raise ValueError(
            f"Either the size or the bandwidth must vary, and nothing else; here {varied} do. "
            "Select as in data.sel(size=1000)."
        )
    data, (along,) = data.sortby(varied), map(str, varied)
    data["total"] = sum(data[name] for name in TERMS)
    ax, handles = given_or_new(ax, len(TERMS) + 1), {}
    total = {"color": "black", "lw": 2, "zorder": 1}
    for name, style in zip((*TERMS, "total"), [*itertools.islice(styles(), 4), total], strict=True):
        slope = _with_error(fit_rates(data, name, along=along, statistic=statistic))
        (handles[f"{name}: slope {slope}"],) = ax.plot(
            data["size" if along == "size" else "h"], typical_size(data, name, statistic), **style
        )
    xlabel = "sample size n" if along == "size" else "bandwidth h"
    return _finish_log_log(ax, xlabel, f"{_STATISTIC_LABELS[statistic]} value", handles)


def _series(data: "xr.Dataset", along: str) -> Iterator[tuple[str, "xr.Dataset", dict[str, Any]]]:
    """A label, a selection and a style for each curve.

    A method that ignores the kernel or the bandwidth has one curve for all of them.
    """
    dims = [dim for dim in ("estimator", "kernel", "size", "bandwidth") if dim in data.dims]
    dims.remove(along)
    shape = [data.sizes[dim] for dim in dims]
    # The last dimension that varies gets markers and shades, and those before it get colours.
    shades = [size for size in shape if size > 1][1:][-1:] or [1]
    for number, index in enumerate(np.ndindex(*shape)):
        where = dict(zip(dims, index, strict=True))
        ignored = [
            dim
            for dim in ("kernel", "bandwidth")
            if dim in where and _is_constant(data.error.isel({**where, dim: slice(None)}), dim)
        ]
        if any(where[dim] for dim in ignored):
            continue
        part = data.isel(where)
        varied = [dim for dim in dims if data.sizes[dim] > 1 and dim not in ignored]
        colour, shade = divmod(number, shades[0])
        style = {
            "color": _lighter(COLOURS[colour % len(COLOURS)], shade / shades[0]),
            "marker": MARKERS[(number if shades == [1] else shade) % len(MARKERS)],
        }
        labels = [_label(part, dim) for dim in dims if dim == "estimator" or dim in varied]
        yield ", ".join(labels), part, style


def _is_constant(errors: "xr.DataArray", dim: str) -> bool:
    return bool((errors == errors.isel({dim: 0})).all())


def _lighter(colour: str, share: float) -> tuple:
    from matplotlib.colors import to_rgb

    return tuple(value + 0.7 * share * (1 - value) for value in to_rgb(colour))


def _label(part: "xr.Dataset", dim: str) -> str:
    if dim != "bandwidth":
        return "n = " * (dim == "size") + str(part[dim].item())
    first, last = (f"{h:.3g}" for h in np.ravel(part.h)[[0, -1]])
    return "automatic h" if first == "nan" else f"h = {first}" + f" to {last}" * (first != last)


def _with_error(fit: "xr.Dataset") -> str:
    return f"{float(fit.rate):z.2f} ± {float(fit.stderr):.2f}"


def _error_label(data: "xr.Dataset", statistic: str) -> str:
    return f"{_STATISTIC_LABELS[statistic]} error" + ", worst in the class" * ("phi" in data.dims)


def _finish_log_log(ax: "Axes", xlabel: str, ylabel: str, handles: dict) -> "Axes":
    from matplotlib import ticker

    ax.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    ax.grid(alpha=0.25)
    add_legend(ax, handles)
    return ax
