"""The table of a posterior's scalars."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxkint.inputs.sample import element_names
from jaxkint.posterior.answers import Functions, answer
from jaxkint.posterior.fit import Fit
from jaxkint.results.status import Flag, flag_if, spoil_invalid

if TYPE_CHECKING:
    import pandas as pd


def summary_table(
    fit: Fit,
    draws: Any,
    proposals: Any,
    sites: str | Sequence[str] | None,
    prob: float,
    plain: bool,
) -> tuple["pd.DataFrame", np.ndarray]:
    """The table without its flags, and the flags of each row."""
    import pandas as pd

    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9; got {prob}.")
    leaves, proposed = _named_leaves(draws), {} if plain else _named_leaves(proposals)
    chosen = list(leaves) if sites is None else [sites] if isinstance(sites, str) else list(sites)
    if not chosen or not set(chosen) <= set(leaves):
        raise ValueError(f"sites must be among {list(leaves)}; got {sites!r}.")
    levels = np.array([(1 - prob) / 2, 0.5, (1 + prob) / 2])

    def columns(functions: Functions) -> list[np.ndarray]:
        mean, equal = functions.mean(), functions._replace(plain=True).mean()
        sd, quantiles = functions.standard_deviation(mean.value), functions.quantiles(levels)
        # A constant site is no event that might have happened.
        varies = sd > 0
        errors = mean.stderr * varies, equal.stderr * varies
        return [
            mean.value,
            errors[0],
            sd,
            *quantiles.value.T,
            equal.value,
            errors[1],
            mean.code,
        ]

    def table(names: list[str]) -> "pd.DataFrame":
        values = np.concatenate([leaves[name] for name in names], axis=1)
        new = (
            np.concatenate([proposed[name] for name in names], 1) if names[0] in proposed else None
        )
        *numbers, code = answer(columns, fit, values, new, plain)
        # A deterministic site may overflow at some draws. Its row is then NaN, and flagged.
        code = code | flag_if(~np.isfinite(values).all(0), Flag.NOT_FINITE)
        percents = [f"{100 * level:.4g}%" for level in levels]
        titles = ["mean", "stderr", "sd", *percents, "plain_mean", "plain_stderr"]
        rows = [(name, k) for name in names for k in range(leaves[name].shape[1])]
        data = {title: spoil_invalid(a, code) for title, a in zip(titles, numbers, strict=True)}
        return pd.DataFrame(data | {"code": code}, index=rows)

    shapes = _named_leaves(draws, flat=False)
    groups = [
        [name for name in dict.fromkeys(chosen) if (name in proposed) == both]
        for both in (True, False)
    ]
    whole = pd.concat([table(names) for names in groups if names])
    whole = whole.loc[[(name, k) for name in chosen for k in range(leaves[name].shape[1])]]
    whole.index = [
        label for name in chosen for label in element_names(name, shapes[name].shape[1:])
    ]
    return whole, whole.pop("code").to_numpy()


def _named_leaves(tree: Any, flat: bool = True) -> dict[str, np.ndarray]:
    named = tree if isinstance(tree, dict) else {"x": tree}
    # Top-level names keep their order, which JAX's own traversal would sort.
    return {
        f"{name}{'.' * bool(path)}{jax.tree_util.keystr(path, simple=True, separator='.')}": (
            np.asarray(leaf).reshape(len(leaf), -1) if flat else leaf
        )
        for name, part in named.items()
        for path, leaf in jax.tree.leaves_with_path(part)
    }
