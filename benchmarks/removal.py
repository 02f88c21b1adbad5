"""What each part of the defaults earns: the error without it, over the error with it.

A tuned rule stays only if it earns a tenth on the problems that it is meant for, or if a test of a
wrong answer fails without it.
"""

import argparse
import contextlib
import functools
from unittest import mock

import jax
import numpy as np
from scipy.stats import gmean

import jaxkint as jk
from benchmarks.chains import nuts
from benchmarks.harness import show, show_machine
from benchmarks.posterior_truths import LEVELS
from benchmarks.posteriors import CASES
from benchmarks.random_integrals import FLOOR, problems

SMALL_MODELS = ("logistic_2", "two_modes", "regression_3")
MODELS = ("log_gammas", "spline", "poisson_regression", "regression_60", "crossed_effects")
# At 2,000 rows this caps the log amplitude at 2, as every other log variance is.
LOOSE_ROWS = 2000 * np.e


def unchanged(first, *_):
    return first


#: For each rule: its family of problems, the name that holds it, and what turns it off.
OF_INTEGRALS = {
    "the metric's second run": ("weights, many clusters", "bandwidth.metric._MIN_TIGHTENING", 1e30),
    "slower passes at the edge": ("weights, open", "weights.passes._HALF_STEP_SHIFT", 1e3),
    "relaxation at the edge": ("weights, open", "weights.passes._RELAXATION", 0.0),
    "bumps and products": ("table, weights", "weights.matching._MAX_CROSSED_COLUMNS", 0),
} | {
    rule: (family, f"integrals.surrogate.{name}", off)
    for rule, (family, name, off) in {
        "weights' share of the answer": ("rough", "integral._blend", unchanged),
        "weights' sum of residuals": ("open", "integral._with_held_out", lambda *given: given[-1]),
        "shorter first lengths": ("detailed", "regression.best_start", unchanged),
        "product trend": ("product", "regression.multiplied_if_better", unchanged),
        "significant terms only": ("smooth", "product._SIGNIFICANT", 0.0),
        "amplitude by rows": ("smooth, large", "likelihood._ROWS_AT_UNIT_AMPLITUDE", LOOSE_ROWS),
        "lower degrees on grids": ("grid", "regression.below_levels", unchanged),
        "envelope's shape": ("open product", "envelope._GAIN_TO_SHAPE", 0.0),
        "turned axes": ("open", "envelope._MAX_TURNED_AXES", 1),
        "envelope's powers": ("open", "process.Process._power_scales", lambda _: np.zeros(3)),
    }.items()
}
OF_POSTERIORS = {
    rule: (models, f"posterior.{name}", off)
    for rule, (models, name, off) in {
        "kernel smoothing": (SMALL_MODELS, "smoothing._MAX_DIMENSION", 0),
        "shared Stein features": (MODELS, "mode_weights.shared_features", lambda *_: (None, [])),
        "a question's own features": (MODELS, "answers.find_lines", lambda *_: None),
        "nested sets of features": (SMALL_MODELS, "features._SIZES", 1),
        "a second scale parameter": (MODELS, "mode_weights._LEADERS", 1),
        "faster decays": (MODELS, "stein._DECAYS", 1),
        "wider proposals": (SMALL_MODELS, "mode._WIDENING", 0.0),
        "points in the tails": (MODELS, "fit.tail_points", lambda *_: None),
        "lasso on the margins": (MODELS, "transport.train._MARGIN_LASSO", 0.0),
        "lasso on the matrices": (MODELS, "transport.train._MATRIX_LASSO", 0.0),
        "warm-up": (MODELS, "transport.train._WARM_UP", 1e-9),
        "steps by the misfit": (MODELS, "transport.growth._RATE_PER_MISFIT", 1e9),
        "hidden units": (MODELS, "transport.conditional._HIDDEN", 0),
    }.items()
}


@contextlib.contextmanager
def without(name, replacement):
    """Compiled code holds the old value, so it is dropped on the way in and on the way out."""
    jax.clear_caches()
    with mock.patch(f"jaxkint.{name}", replacement):
        yield
    jax.clear_caches()


def errors_of_integrals(family):
    return {"error": [abs(estimate().value - truth) for estimate, truth in problems(family)]}


def errors_of_posteriors(models):
    """On one run of each model. Each error is joined with its error bar, which steadies it."""
    rows = [errors_of_model(name) for name in models]
    return {question: [gmean(row[question], axis=None) for row in rows] for question in rows[0]}


def errors_of_model(name):
    case, chains = CASES[name](), nuts(name, "float32", 12)[0]
    columns = np.unique(np.linspace(0, case.d - 1, 10).astype(int))
    means, _, *ends = np.array(case.truth[:4])[:, columns]
    posterior = jk.from_draws(chains, case.log_density)
    x = posterior.draws
    stored = jk.from_draws(x, np.asarray(jax.vmap(case.log_density)(x)))
    answers = {
        "means": (posterior.expect(lambda point: point[columns]), means),
        "quantiles": (posterior.quantile(lambda point: point[columns], LEVELS), np.array(ends)),
        "evidence": (posterior.log_evidence(), case.truth.log_evidence),
        "means, from values alone": (stored.expect(x[:, columns]), means),
    }
    return {key: np.hypot(a.value - truth, a.stderr) for key, (a, truth) in answers.items()}


def measure(rules, errors, only):
    with_rule = functools.cache(errors)
    for rule, (cases, name, replacement) in rules.items():
        if only and rule not in only:
            continue
        before = with_rule(cases)
        with without(name, replacement):
            after = errors(cases)
        yield {"without": rule, "on": cases} | {
            key: gmean(np.add(after[key], FLOOR) / np.add(before[key], FLOOR)) for key in before
        }


if __name__ == "__main__":
    parts = {
        "integrals": (OF_INTEGRALS, errors_of_integrals),
        "posteriors": (OF_POSTERIORS, errors_of_posteriors),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", nargs="+", choices=[*OF_INTEGRALS, *OF_POSTERIORS])
    options = parser.parse_args()
    show_machine()
    show("The factor on the error", measure(*parts[options.part], options.only))
