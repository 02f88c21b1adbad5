"""The columns that every posterior weight, and every answer, is carried through.

Column 0 is the estimate and the next `BLOCKS` each leave a block of draws out. Then come two
variants: the smoothing stopped halfway, and the outermost draws left out.
"""

import numpy as np

from jaxkint.inputs.design import BLOCKS
from jaxkint.posterior.chains import normalised
from jaxkint.results.rule import Rule, jackknife_bias, jackknife_variance

# The share of each variant's change that counts as error. The outermost draws are several, and
# the unseen tail beyond them is worth about one.
_VARIANT_SHARES = np.array([1.0, 0.6])


def plain_columns(kept: np.ndarray) -> np.ndarray:
    """The plain average's columns. It has no bias to probe, so its variants are itself."""
    return normalised(np.c_[kept, kept[:, 0], kept[:, 0]])


def as_rule(columns: np.ndarray, *probes: np.ndarray) -> Rule:
    """The rule whose weights are column 0."""
    replicates, variants = np.split(columns[:, 1:] - columns[:, :1], [BLOCKS], axis=1)
    every = np.column_stack([jackknife_bias(replicates), variants * _VARIANT_SHARES, *probes])
    return Rule(columns[:, 0].copy(), replicates, every, {}, np.zeros((), np.int32))


def squared_error_of(answers: np.ndarray) -> np.ndarray:
    """For each row of answers under all the columns: its variance plus its squared biases."""
    rule = as_rule(np.atleast_2d(answers))
    return jackknife_variance(rule.replicates.T) + np.sum(rule.probes**2, axis=1)
