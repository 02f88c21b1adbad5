"""Many outputs: a model for each of their leading combinations, and weights for the rest."""

import numpy as np

from jaxkint.integrals.surrogate.method import Job, integrate_model
from jaxkint.linalg import eigenvectors
from jaxkint.numerics import Numbers, held, matmul, namespace, safe_sqrt, thinning
from jaxkint.results.status import Flag, flag_if

# Up to this many outputs each get their own model, and more share this many.
MAX_MODELS = 16
# The combinations are found from this many rows.
_ROWS = 256


def integrate_outputs(job: Job) -> tuple[Numbers, Numbers, Numbers]:
    """`integrate_model` for a job of one target, with results ``(k,)``."""
    values, used = job.values, job.data.used[:, None]
    if values.shape[1] <= MAX_MODELS:
        value, stderr, code = integrate_model(job)
        return value[:, 0], stderr[:, 0], code[:, 0]
    xp, rule = namespace(values, job.weigh(None)), job.weigh(None)
    finite = xp.isfinite(values).all(0)
    values = xp.where(finite, values, 0)
    some = held(values)[xp.argsort(~job.data.used, stable=True)[thinning(len(values), _ROWS)]]
    # Eigenvectors over the rows, as there may be far more outputs.
    axes = xp.linalg.qr(matmul(eigenvectors(matmul(some, some.T))[:MAX_MODELS], some).T)[0]
    combined = matmul(values, axes)
    value, stderr, code = (part[:, 0] for part in integrate_model(job._replace(values=combined)))
    rest, rest_error, _ = rule.apply((values - matmul(combined, axes.T)) * used)

    total_error = safe_sqrt(matmul(axes**2, stderr**2) + rest_error**2)
    # An output has the flags of each combination that makes up a tenth of its squares.
    sizes = axes**2 * (held(combined) ** 2).sum(0)
    matters = sizes > (held(values) ** 2).sum(0)[:, None] / 10
    codes = xp.bitwise_or.reduce(xp.where(matters, code, 0), axis=1) | rule.code
    codes |= flag_if(~finite, Flag.NOT_FINITE) | flag_if((values == 0).all(0), Flag.UNSEEN)
    return matmul(axes, value) + rest, total_error, codes.astype(np.int32)
