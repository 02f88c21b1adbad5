"""The table of a posterior's scalars."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxkint.inputs.sample import element_names
from jaxkint.posterior import answers
from jaxkint.posterior.batches import progress
from jaxkint.results.rule import Rule

if TYPE_CHECKING:
    import pandas as pd

# Draws x scalars in one step, so that a large deterministic site needs little memory.
_ENTRIES_AT_ONCE = 1 << 21


def summary_table(
    draws: Any, rule: Rule, plain: Rule, sites: str | Sequence[str] | None, prob: float
) -> tuple["pd.DataFrame", np.ndarray]:
    """The table, and the flags of each row."""
    import pandas as pd

    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9; got {prob}.")
    named = draws if isinstance(draws, dict) else {"x": draws}
    # Top-level names keep their order, which JAX's own traversal would sort.
    leaves = {
        f"{name}{'.' * bool(path)}{jax.tree_util.keystr(path, simple=True, separator='.')}": leaf
        for name, part in named.items()
        for path, leaf in jax.tree.leaves_with_path(part)
    }
    chosen = list(leaves) if sites is None else [sites] if isinstance(sites, str) else list(sites)
    if not chosen or not set(chosen) <= set(leaves):
        raise ValueError(f"sites must be among {list(leaves)}; got {sites!r}.")

    levels = np.array([(1 - prob) / 2, 0.5, (1 + prob) / 2])
    width = max(1, _ENTRIES_AT_ONCE // len(rule.weights))
    flat = [np.asarray(leaves[name]).reshape(len(rule.weights), -1) for name in chosen]
    pieces = [a[:, start : start + width] for a in flat for start in range(0, a.shape[1], width)]
    table = pd.concat(
        [pd.DataFrame(_rows(a, rule, plain, levels)) for a in progress(pieces, "summary")]
    )
    table.index = [
        label for name in chosen for label in element_names(name, leaves[name].shape[1:])
    ]
    code = table.pop("code").to_numpy()
    return table.assign(ok=code == 0), code


def _rows(values: np.ndarray, rule: Rule, plain: Rule, levels: np.ndarray) -> dict[str, np.ndarray]:
    values = values if values.dtype.kind == "f" else values.astype(float)
    # A deterministic site may overflow at some draws. Its row is then NaN, and flagged.
    with np.errstate(invalid="ignore", over="ignore"):
        mean, stderr, code = answers.mean(rule, values)
        plain_mean, plain_stderr, _ = answers.mean(plain, values)
        quantiles = answers.quantile(rule, values, levels)[0]
        return {
            "mean": mean,
            "stderr": stderr,
            "sd": np.sqrt(rule.weights @ (values - mean) ** 2),
            **{f"{100 * level:.4g}%": row for level, row in zip(levels, quantiles, strict=True)},
            "plain_mean": plain_mean,
            "plain_stderr": plain_stderr,
            "code": code,
        }
