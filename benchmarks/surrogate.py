"""The default method of `integrate` and `average`, beside its rivals on the same samples."""

import argparse
import functools
import itertools
import warnings

import numpy as np
import pandas as pd
from scipy import spatial
from scipy.stats import gmean, qmc
from threadpoolctl import threadpool_limits

import jaxkint as jk
from benchmarks import integrals, simulators
from benchmarks.harness import first_and_warm, peak_gigabytes, rmse, show, show_machine, timed, warm
from benchmarks.quadrature_rivals import gaussian_process, polynomial

BOX = (0, 1)


def generators(replicates):
    return (np.random.default_rng([2027, seed]) for seed in range(replicates))


def judge(results, truth, **rivals):
    """The gain over each rival's estimates, and how the error bars did."""
    errors = np.array([result.value - truth for result in results])
    ok = np.array([result.ok for result in results])
    covered = np.array([low <= truth <= high for low, high in (r.interval() for r in results)])
    return {
        name: rmse(np.subtract(values, truth)) / rmse(errors) for name, values in rivals.items()
    } | {
        "ok": ok.mean(),
        "covered": covered[ok].mean() if ok.any() else np.nan,
        "stderr / RMSE": np.median([result.stderr for result in results]) / rmse(errors),
    }


def summarise(title, table, by, gains):
    """Geometric means of the gains and the error bars' size, and the coverage of `ok` runs."""
    groups = table.assign(hits=table.covered.fillna(0) * table.ok).groupby(by)
    means = groups[gains].agg(gmean)
    means["ok"], means["covered"] = groups.ok.mean(), groups.hits.sum() / groups.ok.sum()
    means["stderr / RMSE"] = groups["stderr / RMSE"].agg(gmean)
    show(title, means.reset_index())


def smooth(replicates):
    rows = []
    for d in (3, 5, 8):
        for name, problem in integrals.held_out_problems(d).items():
            samples = [problem.draw(rng, 1000) for rng in generators(replicates)]
            cases = [(problem.phi(x), x) for x in samples]
            results = [jk.integrate(y, x, bounds=problem.bounds) for y, x in cases]
            rivals = {
                "IS": [np.mean(y / problem.density(x)) for y, x in cases],
                "GP": [gaussian_process(y, x, problem.bounds) for y, x in cases],
            }
            kind = {"domain": "box" if problem.bounds else "open", "product": name.endswith("*")}
            rows.append(
                {"problem": name, "d": d, **kind, **judge(results, problem.truth, **rivals)}
            )
    table = pd.DataFrame(rows)
    show(
        "Gain over importance sampling",
        table.pivot(index="problem", columns="d", values="IS").reset_index(),
    )
    show("The least coverage", table.nsmallest(4, "covered"))
    summarise("By domain", table, ["domain", "d"], ["IS", "GP"])
    summarise("With no products", table[~table["product"]], ["domain", "d"], ["IS", "GP"])


def engineering(replicates):
    rows = []
    for (name, simulator), n in itertools.product(simulators.REPORTED.items(), (256, 2000)):
        truth = simulators.mean(simulator)
        for design, draw in simulators.DESIGNS.items():
            samples = [draw(rng, n, simulator.d) for rng in generators(replicates)]
            cases = [(simulator(x), x) for x in samples]
            results = [jk.integrate(y, x, bounds=BOX) for y, x in cases]
            rivals = {
                "GP": [gaussian_process(y, x, BOX) for y, x in cases],
                "polynomial": [polynomial(y, x, BOX) for y, x in cases],
                "float32": [
                    jk.integrate(y.astype("f"), x.astype("f"), bounds=BOX).value for y, x in cases
                ],
            }
            error = rmse([result.value / truth - 1 for result in results])
            row = {"simulator": name, "n": n, "design": design, "error": error}
            rows.append(row | judge(results, truth, **rivals))
    table, gains = pd.DataFrame(rows), ["GP", "polynomial", "float32"]
    summarise("By simulator", table, ["simulator", "n"], ["error", *gains])
    summarise("By design", table, ["design"], gains)
    summarise("In all", table.assign(all="all"), ["all"], gains)
    show("The least gains", table.nsmallest(3, "GP"))
    show("Where float32 costs most", table.nlargest(3, "float32"))


def rough(replicates):
    rows = []
    for d, design in itertools.product((1, 2, 5), ("random", "Sobol")):
        near = np.linspace(0.37, 0.55, d)
        cusps = integrals.product(lambda t: 1 - abs(t) ** 0.5, near, 0, 1)
        bands = integrals.oscillatory(np.linspace(3, 2, d))
        cases = {
            "cusps": (*cusps, 0),
            "least coordinate": (lambda x: x.min(1), 1 / (d + 1), 0),
            "simplex": (
                lambda x: 1.0 * (x[:, :3].sum(1) < 0.9),
                0.9 ** min(d, 3) / [1, 2, 6][min(d, 3) - 1],
                0,
            ),
            "stairs": (lambda x: np.floor(3.3 * x).sum(1), d * 3.9 / 3.3, 0),
            "some noise": (*bands, 0.3),
            "mostly noise": (*bands, 5),
        }
        for name, (phi, truth, noise) in cases.items():
            runs = []
            for rng in generators(replicates):
                x = simulators.DESIGNS[design](rng, 512, d)
                runs.append((phi(x) + noise * rng.normal(size=512), x))
            results = [jk.integrate(y, x, bounds=BOX) for y, x in runs]
            balanced = [jk.integrate(y, x, bounds=BOX, method=jk.Balanced()).value for y, x in runs]
            row = judge(results, truth, Balanced=balanced, plain=[y.mean() for y, _ in runs])
            best = min(row["Balanced"], row["plain"])
            rows.append({"integrand": name, "d": d, "design": design, "best": best} | row)
    table = pd.DataFrame(rows)
    table["case"] = table.design + ", d = " + table.d.astype(str)
    gains = table.pivot(index="integrand", columns="case", values="best")
    show("Gain over the better", gains.reset_index())
    summarise("By design", table, ["design"], ["best", "Balanced", "plain"])


def at_sea(point):
    """A bay with a curved coast and two islands."""
    east, north = point[..., 0], point[..., 1]
    off_coast = north < 0.95 - 1.6 * (east - 0.5) ** 2
    large, small = (east - 0.4) ** 2 + (north - 0.35) ** 2, (east - 0.75) ** 2 + (north - 0.55) ** 2
    return off_coast & (large > 0.15**2) & (small > 0.07**2)


def kriging(x, y):
    """A fitted Gaussian process. Its two lengths and its noise are the likeliest for 400 points."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = 1.0 * kernels.RBF([0.2, 0.2], (0.02, 2)) + kernels.WhiteKernel(1e-4, (1e-10, 1))
    some = np.random.default_rng(0).permutation(len(x))[:400]
    with warnings.catch_warnings(action="ignore"):
        search = GaussianProcessRegressor(
            kernel, normalize_y=True, n_restarts_optimizer=3, random_state=0
        )
        kernel = search.fit(x[some], y[some]).kernel_
    return GaussianProcessRegressor(kernel, normalize_y=True, optimizer=None).fit(x, y)


def tracks(replicates):
    fields = {
        "waves": lambda p: 15 + 6 * np.cos(2.5 * p[:, 1]) + np.sin(7 * p[:, 0] + 2 * p[:, 1] ** 2),
        "front": lambda p: 15 + 3 * np.tanh(6 * (p[:, 1] - 0.4 - 0.2 * np.sin(5 * p[:, 0]))),
        "eddy": lambda p: 15 + 2 * p[:, 0] + 4 * np.exp(-((p - [0.7, 0.25]) ** 2).sum(1) / 0.02),
    }
    grid = qmc.Sobol(2, rng=1).random(1 << 22)
    grid, rows = grid[at_sea(grid)], []
    for (name, field), noise in itertools.product(fields.items(), (0, 0.05)):
        results, nearest, kriged, truth = [], [], [], field(grid).mean()
        for rng in generators(replicates):
            path = rng.random((30, 1, 2)) + np.cumsum(0.04 * rng.normal(size=(30, 50, 2)), axis=1)
            x = (1 - abs(path % 2 - 1)).reshape(-1, 2)
            x = x[at_sea(x)]
            y = field(x) + noise * rng.normal(size=len(x))
            results.append(jk.average(y, x, bounds=BOX, region=at_sea))
            nearest.append(y[spatial.KDTree(x).query(grid[: 1 << 16])[1]].mean())
            # Only its misfit is summed on nodes, so that they cost it next to nothing.
            kriged.append(truth + np.mean(kriging(x, y).predict(grid[:8192]) - field(grid[:8192])))
        gains = judge(results, truth, nearest=nearest, kriging=kriged)
        rows.append({"field": name, "noise": noise} | gains)
    show("Gain over nearest-neighbour areas, and over kriging", rows)


def million():
    x = np.random.default_rng(0).random((1_000_000, 3))
    jk.integrate(x.max(1), x, bounds=BOX)


def sizes(replicates):
    # First, as a new process starts from the peak of this one.
    gigabytes, rows = peak_gigabytes("benchmarks.surrogate", "million"), []
    for d in (2, 3):
        problems = {
            "smooth": integrals.tuning_problems(d)["Student"],
            "kink": integrals.hard_problems(d)["box: kink"],
        }
        for (name, problem), n in itertools.product(
            problems.items(), (2000, 20_000, 200_000, 10**6)
        ):
            samples = (problem.draw(rng, n) for rng in generators(replicates))
            solve = functools.partial(jk.integrate, bounds=problem.bounds)
            runs = [timed(solve, problem.phi(x), x) for x in samples]
            error = rmse([result.value / problem.truth - 1 for result, _ in runs])
            row = {"integrand": name, "d": d, "n": n, "error": error, "seconds": runs[-1][1]}
            rows.append(row | judge([result for result, _ in runs], problem.truth))
    show("Relative error and warm time", rows)
    print(f"Peak at a million points: {gigabytes:.2f} GB")


def times(replicates):
    rng, rows = np.random.default_rng(0), []
    box, normal = rng.random((2000, 3)), rng.normal(size=(2000, 3))
    for name, y, x, bounds in [
        ("smooth, box", np.exp(box.prod(1)), box, BOX),
        ("rough, box", box.max(1), box, BOX),
        ("open", integrals.tuning_problems(3)["Student"].phi(normal), normal, None),
    ]:
        first, later = first_and_warm(lambda: jk.integrate(y, x, bounds=bounds))  # noqa: B023
        rows.append({"integrand": name, "first": first, "warm": later})
    show("Seconds at n = 2,000", rows)
    rows = []
    for (name, simulator), n in itertools.product(simulators.REPORTED.items(), (256, 2000)):
        for x in (rng.random((n, simulator.d)) for rng in generators(replicates)):
            y = simulator(x)
            ours = warm(lambda: jk.integrate(y, x, bounds=BOX), repeats=2)  # noqa: B023
            threaded = warm(gaussian_process, y, x, BOX, repeats=2)
            with threadpool_limits(1):
                rival = min(threaded, warm(gaussian_process, y, x, BOX, repeats=2))
            rows.append({"simulator": name, "n": n, "ours": ours, "GP": rival})
    means = pd.DataFrame(rows).groupby("n")[["ours", "GP"]].agg(gmean)
    show(
        "Warm seconds on the simulators. The GP gets its faster number of threads",
        means.reset_index(),
    )


if __name__ == "__main__":
    parts = {smooth: 16, engineering: 6, rough: 40, tracks: 20, sizes: 2, times: 1}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[part.__name__ for part in parts])
    parser.add_argument("--replicates", type=int)
    options = parser.parse_args()
    show_machine()
    chosen = globals()[options.part]
    chosen(options.replicates or parts[chosen])
