"""Posterior summaries and the evidence against true values, beside rivals on the same draws."""

import argparse
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import jax
import numpy as np
import pandas as pd
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import jaxkint as jk
from benchmarks import posterior_rivals as rivals
from benchmarks.chains import nuts, stored
from benchmarks.harness import rmse, show, show_machine
from benchmarks.posterior_truths import LEVELS
from benchmarks.posteriors import CASES, TUNING
from benchmarks.shapes import SHAPES

EVALUATIONS = 4096
# Summaries are asked of at most this many coordinates: both ends of the vector, and an even spread.
COLUMNS = 24
# Semi-exact control functionals take longer than all the rest, so they get only the first runs.
RIVAL_RUNS = 4


def judged(result, truth):
    low, high = result.interval()
    return result.value - truth, result.stderr, (low <= truth) & (truth <= high), result.ok


def coverage(runs):
    """Of the intervals that are not flagged."""
    ok = runs[3] > 0
    return runs[2][ok].mean() if ok.any() else np.nan


def warp(x, log_density, seed):
    batch = jax.jit(jax.vmap(log_density))

    def evaluate(points):
        return np.asarray(batch(points.astype(x.dtype)), float)

    rng = np.random.default_rng(seed)
    return rivals.warp_bridge(x.astype(float), evaluate(x), evaluate, EVALUATIONS, len(x), rng)


def one_run(name, case, chains, columns, seed):
    """For the mean, the variance and both quantiles: our errors, and the plain average's."""
    truth = np.array(case.truth[:4])[:, columns]
    truth[1] **= 2
    posterior = jk.from_draws(chains, case.log_density)
    x, centre = posterior.draws, truth[0].astype(chains.dtype)
    truth[1] += (truth[0] - centre) ** 2
    moments = posterior.expect(lambda p: jax.numpy.stack([p[columns], (p[columns] - centre) ** 2]))
    ends = posterior.quantile(lambda p: p[columns], LEVELS)
    some = x[:, columns].astype(float)
    plain = [some.mean(0), ((some - centre) ** 2).mean(0), *np.quantile(some, LEVELS, axis=0)]
    run = {
        "ours": np.concatenate([judged(moments, truth[:2]), judged(ends, truth[2:])], axis=1),
        "plain": plain - truth,
        "evidence": judged(posterior.log_evidence(), case.truth.log_evidence),
        "warp": warp(x, case.log_density, seed) - case.truth.log_evidence,
        "flagged": not posterior.ok,
        "SECF": np.full(len(columns), np.nan),
    }
    if seed < RIVAL_RUNS and chains.dtype == np.float32:
        scores = np.asarray(jax.vmap(jax.grad(case.log_density))(x), float)
        rival = partial(rivals.semi_exact, x.astype(float), scores, some)
        run["SECF"] = stored(f"{name} SECF {zlib.crc32(x.tobytes())}", rival) - truth[0]
    return run


def model(name, dtype, count):
    case = CASES[name]()
    spread = np.linspace(0, case.d - 1, COLUMNS - 4).astype(int)
    columns = np.unique(np.r_[spread, 1, 2, -2, -3] % case.d)
    with jax.enable_x64(dtype == "float64"), threadpool_limits(1):
        draws = nuts(name, dtype, count)
        found = [one_run(name, case, chains, columns, seed) for seed, chains in enumerate(draws)]
    runs = {key: np.array([run[key] for run in found], float) for key in found[0]}
    ours, evidence = runs["ours"].swapaxes(0, 1), runs["evidence"].T
    gains, first = rmse(runs["plain"]) / rmse(ours[0]), np.s_[:RIVAL_RUNS]
    return {
        "model": name + "*" * (name in TUNING),
        "d": case.d,
        "means": gmean(gains[0]),
        "variances": gmean(gains[1]),
        "quantiles": gmean(gains[2:], axis=None),
        "least": gains.min(),
        "means / SECF": gmean(rmse(runs["SECF"][first]) / rmse(ours[0, first, 0])),
        "covered": coverage(ours),
        "stderr / RMSE": gmean(rmse(ours[1]) / rmse(ours[0]), axis=None),
        "evidence RMSE": rmse(evidence[0]),
        "evidence / warp": rmse(runs["warp"]) / rmse(evidence[0]),
        "evidence covered": coverage(evidence),
        "evidence stderr / RMSE": rmse(evidence[1]) / rmse(evidence[0]),
        "flagged": runs["flagged"].mean(),
    }


def shape(name, dtype, count):
    target, runs = SHAPES[name](), []
    with jax.enable_x64(dtype == "float64"), threadpool_limits(1):
        for seed in range(count):
            x = target.sample(np.random.default_rng(seed), 4000).astype(dtype)
            values, start = np.asarray(jax.vmap(target.log_density)(x)), time.process_time()
            posterior = jk.from_draws(x, target.log_density, bounds=target.bounds)
            new, seconds = posterior.log_evidence(), time.process_time() - start
            old = jk.from_draws(x, values, bounds=target.bounds).log_evidence()
            means = posterior.expect(lambda point: point).value, x.mean(0)
            runs.append(
                (
                    *judged(new, target.log_z),
                    *judged(old, target.log_z),
                    warp(x, target.log_density, seed) - target.log_z,
                    rivals.thames(x.astype(float), values) - target.log_z,
                    *(rmse(mean - target.mean) for mean in means),
                    seconds,
                )
            )
    new, old, (by_warp, by_thames, ours, plain, seconds) = np.split(np.array(runs).T, [4, 8])
    return {
        "shape": name,
        "RMSE": rmse(new[0]),
        "warp": rmse(by_warp),
        "ok": new[3].mean(),
        "covered": coverage(new),
        "CPU s": np.median(seconds),
        "gain for means": rmse(plain) / rmse(ours),
        "stored RMSE": rmse(old[0]),
        "THAMES": rmse(by_thames),
        "stored ok": old[3].mean(),
        "stored covered": coverage(old),
    }


def geometric_means(table):
    gains = ["means", "variances", "quantiles", "means / SECF", "evidence / warp"]
    held_out = ~table["model"].str.endswith("*")
    groups = {"d < 10": table["d"] < 10, "d ≥ 10": table["d"] >= 10}
    groups |= {f"{label}, not tuned on": rows & held_out for label, rows in groups.items()}
    return [
        {"models": label, **table.loc[rows, gains].agg(gmean)}
        for label, rows in groups.items()
        if rows.any()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["models", "shapes"])
    parser.add_argument("--runs", type=int, default=12)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--only", nargs="+", choices=[*CASES, *SHAPES])
    options = parser.parse_args()
    measure, names = (model, CASES) if options.part == "models" else (shape, SHAPES)
    show_machine()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = [pool.submit(measure, n, options.dtype, options.runs) for n in options.only or names]
        table = pd.DataFrame(job.result() for job in jobs)
    show(f"{options.runs} runs in {options.dtype}", table)
    if options.part == "models":
        show("Geometric means", geometric_means(table))
