"""A posterior as a tree that ArviZ reads and netCDF holds. ``docs/storage.md`` has the format."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np

from jaxkint.numerics import resampled
from jaxkint.posterior.sources.draws import Run
from jaxkint.posterior.sources.labelled import FORMAT, FORMAT_KEY, SITE_KEY, WEIGHTED_KEY

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def as_datatree(
    sites: dict[str, np.ndarray],
    weights: np.ndarray,
    run: Run,
    table: "pd.DataFrame",
    facts: dict,
    *,
    resample: bool,
) -> "xr.DataTree":
    """`facts` become attributes of the summary. Weighted draws are resampled in any case."""
    import xarray as xr

    statistics = {
        "weights": weights,
        "log_weights": run.log_weights,
        "log_ratio": run.log_ratio,
        "diverging": run.diverging,
    }
    groups = {
        "posterior": _dataset(sites, run),
        "sample_stats": _dataset({k: a for k, a in statistics.items() if a is not None}, run),
        "summary": xr.Dataset(
            {title: ("label", column.to_numpy()) for title, column in table.items()},
            {"label": np.array(table.index, object)},
            facts,
        ).rename({title: f"q{title}" for title in table if title[0].isdigit()}),
    }
    weighted = run.log_weights is not None or run.log_ratio is not None
    groups["posterior"].attrs[WEIGHTED_KEY] = int(weighted)
    if weighted or resample:
        # ArviZ ignores weights.
        rows = np.random.default_rng(0).permutation(resampled(weights, len(weights)))
        groups["resampled"] = _dataset(
            {k: a[rows] for k, a in sites.items()}, replace(run, chains=(len(rows),))
        )
    marks = {FORMAT_KEY: FORMAT}
    # Some readers keep only the groups' attributes.
    marked = {name: group.assign_attrs(marks) for name, group in groups.items()}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=marks), **marked})


def _dataset(arrays: dict[str, Any], run: Run) -> "xr.Dataset":
    import xarray as xr

    real = np.arange(max(run.chains)) < np.array(run.chains)[:, None]
    variables, coords = {}, {"chain": range(len(real)), "draw": range(real.shape[1])}
    for site, rows in arrays.items():
        rows, name = np.asarray(rows), _storable(site)
        dtype = rows.dtype if real.all() else np.result_type(rows.dtype, np.float32)
        padded = np.full(real.shape + rows.shape[1:], 0 if real.all() else np.nan, dtype)
        padded[real] = rows
        axes = run.axes_of(site, rows.shape[1:], name)
        dims, coords = ["chain", "draw", *axes], coords | axes
        variables[name] = dims, padded, {} if name == site else {SITE_KEY: site}
    return xr.Dataset(variables, {name: np.array(labels) for name, labels in coords.items()})


def _storable(name: str) -> str:
    """netCDF allows no slash, and no name that starts with a sign or ends in a space."""
    name = "".join(c if c.isprintable() and c not in "/%" else quote(c, safe="") for c in name)
    sound = (name[:1].isalnum() or name[:1] == "_") and name == name.rstrip()
    return name if sound and name not in ("chain", "draw") else f"_{name}%"
