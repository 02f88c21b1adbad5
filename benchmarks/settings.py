"""Each setting away from its default: the factors on the error and the time, and the coverage."""

import argparse
import functools

import numpy as np
from scipy.stats import gmean

import jaxkint as jk
from benchmarks.chains import nuts
from benchmarks.harness import show, show_machine, timed
from benchmarks.posterior_truths import LEVELS
from benchmarks.posteriors import CASES
from benchmarks.random_integrals import FLOOR, problems

MODELS = (
    "logistic_2",
    "two_modes",
    "log_gammas",
    "spline",
    "poisson_regression",
    "crossed_effects",
)
RUNS = 3

#: For each class and setting: the problems that it is meant for, and the values to try.
TRIALS = {
    jk.Balanced: {
        "passes": ("weights, open", (2, 8, 96)),
        "open_width": ("weights, open", (0.4, 1.6)),
        "growth": ("weights, unequal clusters", (0, 0.1)),
        "boxed_width": ("weights, box", (0.6, 2.5)),
        "polynomials": ("weights, box", (0, 64, 1024)),
        "noise_budget": ("weights, box", (0.015, 1.5)),
    },
    jk.Surrogate: {
        "search_points": ("smooth", (256,)),
        "degree": ("product", (4, 24)),
        "points": ("open, large", (512, 4096)),
    },
    jk.Transport: {
        "layers": ("posteriors", (1, 8)),
        "steps": ("posteriors", (200, 6000)),
        "learning_rate": ("posteriors", (0.0125, 0.2)),
    },
}


def of_integrals(method, family):
    """Each answer, its truth and its seconds."""
    for estimate, truth in problems(family):
        result, seconds = timed(functools.partial(estimate, method=method))
        yield result, truth, seconds


def of_posteriors(transport):
    """The evidence, and the quantiles of a few coordinates."""
    for name in MODELS:
        case = CASES[name]()
        columns = np.unique(np.linspace(0, case.d - 1, 4).astype(int))
        for chains in nuts(name, "float32", 12)[:RUNS]:
            build = functools.partial(jk.from_draws, chains, case.log_density, transport=transport)
            posterior, seconds = timed(build)
            yield posterior.log_evidence(), case.truth.log_evidence, seconds
            quantiles = posterior.quantile(lambda point, columns=columns: point[columns], LEVELS)
            yield quantiles, np.array(case.truth[2:4])[:, columns], seconds


@functools.cache
def measure(holder, family):
    answers = of_posteriors(holder) if family == "posteriors" else of_integrals(holder, family)
    errors, times, flags, covered = [], [], [], []
    for result, truth, seconds in answers:
        low, high = result.interval()
        errors.append(gmean(abs(result.value - truth) + FLOOR, axis=None))
        times.append(seconds)
        flags.append(1 - np.mean(result.ok))
        covered.extend(np.ravel((low <= truth) & (truth <= high))[np.ravel(result.ok)])
    return gmean(errors), np.median(times), np.mean(flags), np.mean(covered)


def rows(kind):
    for name, (family, values) in TRIALS[kind].items():
        usual = measure(kind(), family)
        for value in sorted([*values, getattr(kind(), name)]):
            error, seconds, flagged, covered = measure(kind(**{name: value}), family)
            factors = {"error": error / usual[0], "time": seconds / usual[1]}
            yield {"setting": f"{name}={value}", **factors, "flagged": flagged, "covered": covered}


if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in TRIALS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    name = parser.parse_args().kind
    show_machine()
    show(name, rows(kinds[name]))
