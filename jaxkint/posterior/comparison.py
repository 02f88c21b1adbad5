"""The comparison of several models by their evidences."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from jaxkint.results.estimate import Estimate
from jaxkint.results.status import Status

if TYPE_CHECKING:
    import pandas as pd


def compare(
    evidences: Mapping[str, Estimate], *, prior: Mapping[str, float] | None = None
) -> "pd.DataFrame":
    """Bayes factors and posterior probabilities of models, best first, with their errors.

    Parameters
    ----------
    evidences
        Each model's name and its `Posterior.log_evidence`, for the same data.
    prior
        Each model's prior probability, up to a factor. By default they are equal.

    Returns
    -------
    A row for each model. Bayes factors are against the model of highest evidence. Every
    probability rests on every evidence, so one flagged model makes ``ok`` false in all rows, and
    ``status`` says which it is.

    Examples
    --------
    >>> import numpy as np, jaxkint as jk
    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> densities = {"a": lambda t: -t**2 / 2, "b": lambda t: np.log(3) - t**2 / 2}
    >>> evidences = {name: jk.from_draws(x, p).log_evidence() for name, p in densities.items()}
    >>> jk.compare(evidences)["probability"].round(3).to_dict()
    {'b': 0.75, 'a': 0.25}
    """
    import pandas as pd

    if not isinstance(evidences, Mapping) or not evidences:
        raise TypeError("compare needs a dict from each model's name to its log_evidence().")
    for name, evidence in evidences.items():
        if not isinstance(evidence, Estimate) or np.ndim(evidence.value) != 0:
            raise TypeError(f"The entry {name!r} must be the result of posterior.log_evidence().")
    odds = np.array(
        [1.0 if prior is None else prior.get(name, np.nan) for name in evidences], float
    )
    if not np.all(np.isfinite(odds) & (odds > 0)):
        raise ValueError(f"prior must give a positive number for each of {list(evidences)}.")

    value, error = np.array([[e.value, e.stderr] for e in evidences.values()], float).T
    best = np.argmax(np.nan_to_num(value, nan=-np.inf))
    log_factor = value - value[best]
    factor_error = np.hypot(error, error[best]) * (np.arange(len(value)) != best)
    probability = special.softmax(log_factor + np.log(odds))
    sensitivity = np.diag(probability) - np.outer(probability, probability)
    flagged = {name: e.status.flags for name, e in evidences.items() if not e.ok}
    inherited = f"compared with flagged {', '.join(map(repr, flagged))}" if flagged else "ok"
    details = tuple((flags, f"model {name!r}") for name, flags in flagged.items())
    Status(np.array(list(flagged.values()), np.int32), details).warn()
    table = pd.DataFrame(
        {
            "log_evidence": value,
            "stderr": error,
            "log_bayes_factor": log_factor,
            "log_bayes_factor_stderr": factor_error,
            "bayes_factor": np.exp(log_factor),
            "probability": probability,
            "probability_stderr": np.linalg.norm(sensitivity * error, axis=1),
            "ok": not flagged,
            "status": [inherited if e.ok else str(e.status) for e in evidences.values()],
        },
        index=pd.Index(list(evidences), name="model", tupleize_cols=False),
    )
    return table.sort_values("probability", ascending=False, kind="stable")
