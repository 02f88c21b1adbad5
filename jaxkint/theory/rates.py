"""Slopes on log-log axes, fitted to a study."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

_RESAMPLES = 200
_STATISTICS = {
    "rmse": lambda sizes: np.sqrt(np.mean(sizes**2, axis=-1)),
    "median": lambda sizes: np.median(sizes, axis=-1),
}


def swept(data: Any) -> Any:
    """A study, or one of its variables, without the automatic bandwidth."""
    return data.isel(bandwidth=data.bandwidth.notnull()) if "bandwidth" in data.dims else data


def worst_case(data: "xr.Dataset", variable: str) -> "xr.DataArray":
    """The absolute value of a study's variable, at its largest over the class."""
    if not hasattr(data, "data_vars") or "replicate" not in data.dims:
        raise ValueError("data must be a study's Dataset, or a selection with several replicates.")
    if variable not in data:
        raise ValueError(
            f"The study has {list(data.data_vars)}, not {variable!r}. For M, W, B and R, run it "
            "with terms=True."
        )
    sizes = abs(data[variable]).astype(float)
    return sizes.max("phi", skipna=False) if "phi" in sizes.dims else sizes


def typical_size(
    data: "xr.Dataset", variable: str = "error", statistic: str = "rmse"
) -> "xr.DataArray":
    """`worst_case`, summarised over the replicates."""
    import xarray as xr

    if statistic not in _STATISTICS:
        raise ValueError(f"statistic must be one of {list(_STATISTICS)}; got {statistic!r}.")
    return xr.apply_ufunc(
        _STATISTICS[statistic], worst_case(data, variable), input_core_dims=[["replicate"]]
    )


def fit_rates(
    data: "xr.Dataset", variable: str = "error", *, along: str = "size", statistic: str = "rmse"
) -> "xr.Dataset":
    """The least-squares slope of log error against log size or log bandwidth.

    Parameters
    ----------
    data
        From `study`, or a selection from it.
    variable
        ``"error"`` or one of the four terms. For a class, its supremum is used.
    along
        ``"size"`` or ``"bandwidth"``.
    statistic
        Over the replicates: ``"rmse"``, or ``"median"``, which a rare huge error does not move.

    Returns
    -------
    ``rate``, ``intercept`` and the rate's ``stderr`` from resampling the replicates, over the
    other dimensions. A rate is NaN where an error is infinite or exactly zero.

    Examples
    --------
    >>> import jaxkint as jk
    >>> problem = jk.catalogue(1)["bump"]
    >>> data = jk.study(0, problem, sizes=[100, 400, 1600], bandwidths=[0.1], replicates=20)
    >>> bool(jk.fit_rates(data).rate < -0.5)
    True
    """
    import xarray as xr

    typical_size(data, variable, statistic)
    data = swept(data) if along == "bandwidth" else data
    if along not in ("size", "bandwidth"):
        raise ValueError(f"along must be 'size' or 'bandwidth'; got {along!r}.")
    if data.sizes.get(along, 0) < 2:
        raise ValueError(f"A rate needs two values or more of {along}, and the data hold one.")
    log_axis = np.log(data[along].values.astype(float))
    centred, rng = log_axis - log_axis.mean(), np.random.default_rng(0)

    def line(sizes: np.ndarray) -> tuple[Any, Any]:
        logs = np.log(_STATISTICS[statistic](sizes))
        slope = np.where(np.isfinite(logs).all(-1), logs @ centred / (centred @ centred), np.nan)
        return slope, logs.mean(-1) - slope * log_axis.mean()

    def fit(sizes: np.ndarray) -> tuple[Any, Any, Any]:
        count = sizes.shape[-1]
        with np.errstate(all="ignore"):
            slopes = [
                line(sizes[..., rng.integers(count, size=count)])[0] for _ in range(_RESAMPLES)
            ]
            return *line(sizes), np.std(slopes, axis=0) if count > 1 else np.nan * slopes[0]

    parts = xr.apply_ufunc(
        fit,
        worst_case(data, variable),
        input_core_dims=[[along, "replicate"]],
        output_core_dims=[[]] * 3,
    )
    return xr.Dataset(dict(zip(("rate", "intercept", "stderr"), parts, strict=True)))
