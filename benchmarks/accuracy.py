"""Error and coverage of `integrate`, beside its rivals on the same samples."""

import argparse

import numpy as np
import pandas as pd
from scipy.stats import gmean

import jaxkint as jk
from benchmarks import quadrature_rivals
from benchmarks.harness import rmse, show, show_machine, timed
from benchmarks.integrals import hard_problems, problems

SIZE = 2000
# Published for control neighbors (Leluc, Portier, Segers and Zhuman) on the sine problem.
CONTROL_NEIGHBORS = {2: 1.09e-3, 3: 3.03e-3, 4: 5.14e-3}
RIVALS = {"GP": quadrature_rivals.gaussian_process, "Voronoi": quadrature_rivals.voronoi}


def samples(problem, replicates):
    """Each sample with its values, which rows are in bounds, and importance sampling's error."""
    for seed in range(replicates):
        x = problem.draw(np.random.default_rng([2027, seed]), SIZE)
        low, high = problem.bounds or (-np.inf, np.inf)
        inside = ((x >= low) & (x <= high)).all(1)
        values = problem.phi(x) * inside
        yield x, values, inside, np.mean(values / problem.density(x)) - problem.truth


def measure(problem, replicates, method):
    rows = []
    for x, values, _, baseline in samples(problem, replicates):
        result = jk.integrate(values, x, bounds=problem.bounds, method=method)
        low, high = result.interval()
        covered = low <= problem.truth <= high
        rows.append(
            [baseline, float(result.value) - problem.truth, result.stderr, result.ok, covered]
        )
    baseline, error, stderr, ok, covered = np.array(rows).T
    return {
        "gain": rmse(baseline) / rmse(error),
        "flagged": 1 - ok.mean(),
        "covered or flagged": np.mean((covered > 0) | (ok == 0)),
        "stderr / RMSE": np.median(stderr) / rmse(error),
    }


def against_importance_sampling(replicates, method):
    for title, catalogue in (("Smooth problems", problems), ("Hard problems", hard_problems)):
        table = pd.DataFrame(
            {"problem": name, "d": d, **measure(problem, replicates, method)}
            for d in (1, 2, 3)
            for name, problem in catalogue(d).items()
        )
        show(title, table)
        if catalogue is problems:
            table["domain"] = np.where(table.problem.str.startswith("box"), "box", "open")
            means = table.pivot_table("gain", "d", "domain", gmean)
            means["all"] = table.groupby("d").gain.agg(gmean)
            show("Geometric mean gain", means.reset_index())


def sine_on_the_cube(replicates):
    rows = []
    for d, published in CONTROL_NEIGHBORS.items():
        draws = np.random.default_rng(d).random((replicates, 1129, d))
        errors = [
            jk.quadrature(x, bounds=(0, 1)).integrate(np.sin(np.pi * (2 * x.mean(1) - 1))).value
            for x in draws
        ]
        rows.append({"d": d, "Balanced": rmse(errors), "control neighbors": published})
    show("RMSE for the sine on the cube, n = 1,129", rows)


def against_rivals(replicates):
    def ours(values, x, bounds):
        return jk.integrate(values, x, bounds=bounds).value

    def weights(values, x, bounds):
        return jk.integrate(values, x, bounds=bounds, method=jk.Balanced()).value

    rows = []
    for d in (1, 2, 3):
        for problem in problems(d).values():
            cases = list(samples(problem, replicates))
            for name, rule in {"Surrogate": ours, "Balanced": weights, **RIVALS}.items():
                runs = [
                    timed(rule, v[inside], x[inside], problem.bounds) for x, v, inside, _ in cases
                ]
                error = rmse([float(value) - problem.truth for value, _ in runs])
                rows.append(
                    {
                        "d": d,
                        "domain": "box" if problem.bounds else "open",
                        "rule": name,
                        "gain": rmse([case[3] for case in cases]) / error,
                        "ms": 1e3 * min(seconds for _, seconds in runs),
                    }
                )
    table = pd.DataFrame(rows).pivot_table(["gain", "ms"], ["d", "domain"], "rule", gmean)
    table.columns = [f"{rule} {what}" for what, rule in table.columns]
    show("Gain over importance sampling, and time", table.reset_index())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gain", "sine", "rivals"])
    parser.add_argument("--replicates", type=int, default=40)
    parser.add_argument("--method", default="Balanced", help="the class in jaxkint, for `gain`")
    options = parser.parse_args()
    show_machine()
    if options.part == "gain":
        against_importance_sampling(options.replicates, getattr(jk, options.method)())
    else:
        {"sine": sine_on_the_cube, "rivals": against_rivals}[options.part](options.replicates)
