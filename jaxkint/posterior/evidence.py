"""The log evidence of one model, and the comparison of several."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from jaxkint.posterior.bridge import SCRAMBLES, mass_faults
from jaxkint.posterior.replicates import squared_error_of
from jaxkint.posterior.weights import Fit
from jaxkint.results.estimate import Estimate
from jaxkint.results.status import Status

if TYPE_CHECKING:
    import pandas as pd

# Rounding in a model's log density is partly the same at every point, and no average removes it.
_ROUNDINGS = 4


def log_evidence(fit: Fit, evaluations: int, rng: np.random.Generator) -> Estimate:
    """The sum of the modes' masses, with the errors of the draws and of the new points."""
    masses = fit.log_masses(evaluations, rng)
    values = np.array([mass.values for mass in masses])
    totals = special.logsumexp(values, axis=0)
    from_draws = squared_error_of(totals)[0]
    from_points = np.exp(2 * (values[:, 0] - totals[0])) @ [mass.variance for mass in masses]
    rounding = _ROUNDINGS * fit.target.epsilon * (1 + np.abs(fit.target.log_density).mean())
    variance = from_draws + from_points + rounding**2
    faults = fit.faults | fit.target.evidence_faults
    faults |= mass_faults(masses)
    status = Status(np.asarray(sum(faults), np.int32), tuple(faults.items()))
    # The fewer replicates of the two parts set the interval.
    return Estimate(totals[0], np.sqrt(variance), status, SCRAMBLES - 1)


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
