"""Saved draws, as a dict or as ArviZ data of any version. ArviZ itself is never imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def read_saved(samples: Any) -> tuple[dict[str, np.ndarray], int]:
    """The arrays by site, and the number of divergent transitions that was recorded."""
    divergences = 0
    if not isinstance(samples, dict) and hasattr(samples, "posterior"):
        statistics = getattr(samples, "sample_stats", None)
        if statistics is not None and "diverging" in statistics.data_vars:
            divergences = int(np.nansum(statistics["diverging"].values))
        samples = samples.posterior
    if hasattr(samples, "data_vars"):
        return _from_xarray(samples), divergences
    if (
        isinstance(samples, list | tuple)
        and samples
        and all(isinstance(c, Mapping) for c in samples)
    ):
        return {name: np.concatenate([chain[name] for chain in samples]) for name in samples[0]}, 0
    if not isinstance(samples, Mapping):
        raise TypeError(
            "samples must be a dict of arrays by site, a list of such dicts, or ArviZ data with a "
            f"posterior group; got {type(samples).__name__}."
        )
    return {name: np.asarray(values) for name, values in samples.items()}, 0


def _from_xarray(dataset: Any) -> dict[str, np.ndarray]:
    leading = [name for name in ("chain", "draw") if name in dataset.dims] or ["sample"]
    arrays = {}
    for name in dataset.data_vars:
        values = dataset[name].transpose(*leading, ...).values
        arrays[name] = values.reshape(-1, *values.shape[len(leading) :])
    # Chains of unequal length are padded with rows that are NaN throughout.
    floats = [a.reshape(len(a), -1) for a in arrays.values() if a.dtype.kind == "f"]
    real = ~np.all([np.isnan(a).all(1) for a in floats], axis=0) if floats else slice(None)
    return {name: values[real] for name, values in arrays.items()}
