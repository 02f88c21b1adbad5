"""Draws in xarray's containers, as ArviZ of any version holds them. ArviZ is never imported."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxkint.posterior.sources.draws import Run

#: The version of what `Posterior.to_xarray` writes, and the attribute that holds it.
FORMAT, FORMAT_KEY = 1, "jaxkint_format"
#: The attribute with a site's own name, where netCDF does not allow that name.
SITE_KEY = "jaxkint_site"
#: The attribute that marks draws whose own weights or ratio are in another group.
WEIGHTED_KEY = "jaxkint_weighted"


def is_labelled(data: Any) -> bool:
    """Whether `data` is a DataArray, a Dataset, a DataTree or an InferenceData."""
    return not hasattr(data, "columns") and (hasattr(data, "dims") or hasattr(data, "groups"))


def read_labelled(
    data: Any, coords: Mapping[Any, Any] | None = None
) -> tuple[Any, Run, Callable[[Any, str], Any]]:
    """The draws with one row each, their run, and what reads other labelled data to match.

    The draws are an array for a DataArray, and otherwise a dict of arrays. Their axes follow any
    `coords` that a model has for them.
    """
    statistics: Any = None
    if hasattr(data, "groups") and hasattr(data, "posterior"):
        statistics, data = getattr(data, "sample_stats", None), data.posterior
    version = data.attrs.get(FORMAT_KEY)
    if version is not None and version > FORMAT:
        raise ValueError(
            f"These draws were stored in format {version}, and this jaxkint reads up to format "
            f"{FORMAT}. Upgrade jaxkint."
        )
    if data.attrs.get(WEIGHTED_KEY) and statistics is None:
        raise ValueError("These draws have weights, in another group. Pass the whole tree.")
    data = _in_order(_by_chain(data), coords or {})
    # Chains of unequal length are padded with rows that are NaN throughout.
    arrays = [a for a in _variables(data).values() if a.size]
    real = ~np.all([a.isnull().values.reshape(*a.shape[:2], -1).all(2) for a in arrays], axis=0)

    def rows(other: Any, what: str) -> Any:
        other = _by_chain(other)
        try:
            other = other.sel(
                {name: data[name] for name in ("chain", "draw") if name in data.coords}
            )
        except KeyError as error:
            raise ValueError(f"{what} lacks some of the chains or draws.") from error
        other = _in_order(other, data.coords)
        found = {name: array.values[real] for name, array in _variables(other).items()}
        return found if hasattr(other, "data_vars") else found[None]

    def statistic(name: str) -> Any:
        held = statistics is not None and name in statistics.data_vars
        return rows(statistics[name], name) if held else None

    weights, ratio = (statistic(name) if version else None for name in ("log_weights", "log_ratio"))
    diverging = statistic("diverging")
    chains = tuple(int(length) for length in real.sum(1) if length)
    run = Run(chains, None if diverging is None else np.nan_to_num(diverging) > 0, weights, ratio)
    labelled = tuple(
        (name, tuple((dim, tuple(_labels(array[dim].values))) for dim in array.dims[2:]))
        for name, array in _variables(data).items()
    )
    run = dataclasses.replace(run, labelled=labelled)
    return rows(data, "draws"), run, rows


def _in_order(data: Any, coords: Mapping[Any, Any]) -> Any:
    """Each axis of `data` that has the same labels as one of `coords` takes that one's order."""
    for dim, wanted in coords.items():
        own, wanted = data.indexes.get(dim), np.ravel(wanted)
        if own is not None and own.is_unique and len(own) == len(wanted) and own.isin(wanted).all():
            data = data.sel({dim: wanted})
    return data


def _labels(values: np.ndarray) -> list:
    """Numbers as they are, and anything else as text, which netCDF can hold."""
    return values.tolist() if values.dtype.kind in "iuf" else list(map(str, values))


def _variables(data: Any) -> dict[Any, Any]:
    """Those that hold draws, under their own names, with the chain and the draw first."""
    arrays = dict(data.data_vars) if hasattr(data, "data_vars") else {None: data}
    return {
        name and array.attrs.get(SITE_KEY, name): array.transpose("chain", "draw", ...)
        for name, array in arrays.items()
        if "draw" in array.dims
    }


def _by_chain(data: Any) -> Any:
    """With the dimensions ``chain`` and ``draw``, whatever they were called or stacked into."""
    data = data.to_dataset() if hasattr(data, "children") else data
    if "draw" in data.coords and "draw" not in data.dims and data["draw"].ndim == 1:
        (stacked,) = data["draw"].dims
        levels = [name for name in ("chain", "draw") if name in data.coords and data[name].ndim]
        data = data.reset_index(stacked) if stacked in data.indexes else data
        order = np.lexsort([data[name].values for name in levels[::-1]])
        if len(levels) > 1 and (np.diff(order) > 0).all():
            data = data.set_index({stacked: levels}).unstack(stacked)
        else:
            # Rows in any other order keep it, as bare values that go with them have it too.
            data = data.drop_vars(levels).rename({stacked: "draw"})
    if "draw" not in data.dims:
        arrays = list(data.data_vars.values()) if hasattr(data, "data_vars") else [data]
        shared = [
            name for name in data.dims if all(name in a.dims for a in arrays) and name != "chain"
        ]
        shared = ["sample"] if "sample" in shared else shared
        if len(shared) != 1 or not arrays:
            raise ValueError(
                f"No dimension is named 'draw', and the variables have {list(data.dims)}. Rename "
                "the one that counts the draws, or pass a tree with a posterior group."
            )
        data = data.rename({shared[0]: "draw"})
    return data if "chain" in data.dims else data.expand_dims("chain")
