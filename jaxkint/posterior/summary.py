"""The table of a posterior's scalars."""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxkint.posterior.answers import Functions, answer
from jaxkint.posterior.fit import PosteriorFit
from jaxkint.posterior.sources.draws import Run
from jaxkint.results.status import Flag, flag_if, spoil_invalid

if TYPE_CHECKING:
    import pandas as pd

# Split R-hat needs two draws in each half of a chain.
_MIN_CHAIN = 4


def summary_table(
    fit: PosteriorFit, run: Run, draws: dict, proposals: dict, prob: float, plain: bool
) -> tuple["pd.DataFrame", np.ndarray]:
    """The table without its flags, and the flags of each row. Both dicts are `named_leaves`."""
    import pandas as pd

    draws = {name: rows for name, rows in draws.items() if rows.size}
    if not draws:
        raise ValueError("sites must hold at least one number.")
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9; got {prob}.")
    levels = np.array([(1 - prob) / 2, 0.5, (1 + prob) / 2])
    percents = [f"{100 * level:.4g}%" for level in levels]

    def columns(functions: Functions) -> list[np.ndarray]:
        mean, equal = functions.mean(), functions._replace(plain=True).mean()
        sd, quantiles = functions.standard_deviation(mean.value), functions.quantiles(levels)
        # A constant site is no event that might have happened.
        varies = sd.value > 0
        values = [mean.value, mean.stderr * varies, sd.value, *quantiles.value.T]
        errors = [equal.value, equal.stderr * varies, sd.stderr, *quantiles.stderr.T]
        return [*values, *errors, mean.code]

    def table(names: list[str]) -> "pd.DataFrame":
        values, new = (
            joined(draws, names),
            joined(proposals, names) if names[0] in proposals else None,
        )
        *numbers, code = answer(columns, fit, values, new, plain)
        # A deterministic site may overflow at some draws. Its row is then NaN, and flagged.
        code = code | flag_if(~np.isfinite(values).all(0), Flag.NOT_FINITE)
        titles = ["mean", "stderr", "sd", *percents, "plain_mean", "plain_stderr"]
        titles += [f"{title}_stderr" for title in ("sd", *percents)]
        data = {title: spoil_invalid(a, code) for title, a in zip(titles, numbers, strict=True)}
        data |= _mixing(values, run, fit.size) | {"code": code}
        return pd.DataFrame(data, index=scalars(names))

    def joined(rows: dict, names: list[str]) -> np.ndarray:
        return np.concatenate([rows[name].reshape(len(rows[name]), -1) for name in names], axis=1)

    def scalars(names: Any) -> list[tuple[str, int]]:
        return [(name, k) for name in names for k in range(draws[name][0].size)]

    groups = [[name for name in draws if (name in proposals) == both] for both in (True, False)]
    whole = pd.concat([table(names) for names in groups if names]).loc[scalars(draws)]
    whole.index = [
        label for name, a in draws.items() for label in _row_names(name, a.shape[1:], run)
    ]
    return whole, whole.pop("code").to_numpy()


def _row_names(name: str, shape: tuple[int, ...], run: Run) -> list[str]:
    axes = run.axes_of(name, shape)
    return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in product(*axes.values())]


def _mixing(values: np.ndarray, run: Run, size: float) -> dict[str, Any]:
    """The plain average's effective size, and split R-hat. Weights leave it `size` of its draws."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    shortest, unknown = min(run.chains), np.full(values.shape[1], np.nan)
    if run.log_weights is not None or shortest < _MIN_CHAIN:
        return {"ess": unknown if run.log_weights is None else size, "r_hat": unknown}
    # Unequal chains are cut to the shortest.
    ends = np.cumsum(run.chains)[:, None]
    chains = values[ends - shortest + np.arange(shortest)].astype(float)
    with np.errstate(all="ignore"):
        share = effective_sample_size(chains) / (len(ends) * shortest)
        found = {"ess": share * size, "r_hat": split_gelman_rubin(chains)}
        return {name: np.where(np.ptp(chains, (0, 1)) > 0, a, np.nan) for name, a in found.items()}


def top_level(tree: Any, labels: tuple) -> dict:
    """Draws or proposals by the names that `summary` takes."""
    if tree is None or isinstance(tree, dict):
        return tree or {}
    if labels:
        return dict(zip(labels, tree.T, strict=True))
    return tree._asdict() if hasattr(tree, "_asdict") else {"x": tree}


def named_leaves(parts: dict) -> dict[str, np.ndarray]:
    """The real arrays in order, each under its path."""
    return dict(leaf for name, part in parts.items() for leaf in _leaves(str(name), part))


def _leaves(name: str, tree: Any) -> Iterator[tuple[str, np.ndarray]]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        inner, array = jax.tree_util.keystr(path, simple=True, separator="."), np.asarray(leaf)
        label = ".".join(filter(None, [name, inner]))
        if array.dtype.kind == "c":
            yield from _leaves(label, {"real": array.real})
            yield from _leaves(label, {"imag": array.imag})
        else:
            yield label, array
