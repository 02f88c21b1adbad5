"""Posterior summaries and the evidence against true values, beside rivals on the same chains."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import jaxkint as jk
from benchmarks import posterior_rivals as rivals
from benchmarks.harness import rmse, show, show_machine
from benchmarks.posteriors import CASES, TAIL

DRAWS = 4000
EVALUATIONS = 4096
SUMMARIES = ("means", "squares", "tails")
# Sampler, type, and the largest dimension that it is run on.
SETTINGS = (("NUTS", "float32", 200), ("Metropolis", "float64", 10), ("NUTS", "float64", 10))


def nuts(case, chains):
    run = MCMC(
        NUTS(case.model, target_accept_prob=0.9),
        num_warmup=500,
        num_samples=DRAWS,
        progress_bar=False,
    )

    def one(key):
        run.run(key)
        return run.get_samples()["x"]

    return np.asarray(jax.lax.map(one, jax.random.split(jax.random.key(0), chains)))


def metropolis(case, chains):
    """Random-walk steps of the optimal scale, keeping every d-th, after a burn-in."""
    spread = np.sqrt(case.truth.squares - case.truth.means**2) * 2.38 / np.sqrt(case.d)

    def step(x, key):
        jump, accept = jax.random.split(key)
        new = x + spread * jax.random.normal(jump, x.shape)
        gain = case.log_density(new) - case.log_density(x)
        x = jnp.where(jnp.log(jax.random.uniform(accept)) < gain, new, x)
        return x, x

    def one(key):
        keys = jax.random.split(key, (DRAWS + 500) * case.d)
        return jax.lax.scan(step, jnp.asarray(case.truth.means), keys)[1][500 * case.d :: case.d]

    return np.asarray(jax.vmap(one)(jax.random.split(jax.random.key(0), chains)))


def one_chain(case, x, seed, with_gradient):
    """The errors of every estimator, and whether our intervals hold the truth."""
    truth, rng = case.truth, np.random.default_rng(seed)
    values = np.stack([x, x**2, x > truth.thresholds], axis=1).astype(float)
    exact = np.stack([truth.means, truth.squares, np.full(case.d, 1 - TAIL)])
    log_density, scores = (np.asarray(a, float) for a in with_gradient(x))

    def evaluate(points):
        return np.asarray(with_gradient(points.astype(x.dtype))[0], float)

    posterior = jk.from_draws(x, case.log_density)
    results = {
        "ours": (posterior.expect(values), exact),
        "evidence": (posterior.log_evidence(seed, evaluations=EVALUATIONS), truth.log_evidence),
    }
    stored = jk.from_draws(x, log_density)
    results["stored"] = (stored.log_evidence(seed), truth.log_evidence)
    row = {
        "plain": values.mean(0) - exact,
        "flagged": not posterior.ok,
        "stored flagged": not stored.ok,
    }
    for name, (result, true) in results.items():
        low, high = result.interval()
        row |= {
            name: result.value - true,
            f"{name} ok": result.ok,
            f"{name} covers": (low <= true) & (true <= high),
        }
        row[f"{name} stderr"] = result.stderr

    x, flat = x.astype(float), values.reshape(DRAWS, -1)
    if case.d <= 10:
        row["ZV"] = rivals.zero_variance(x, scores, flat).reshape(exact.shape) - exact
        row["SECF"] = rivals.semi_exact(x, scores, flat).reshape(exact.shape) - exact
    effective = min(np.median(effective_sample_size(x[None])), DRAWS)
    for name, rival in (("bridge", rivals.bridge), ("warp", rivals.warp_bridge)):
        row[name] = (
            rival(x, log_density, evaluate, EVALUATIONS, effective, rng) - truth.log_evidence
        )
    row["THAMES"] = rivals.thames(x, log_density) - truth.log_evidence
    return row


def measure(name, sampler, dtype, largest, chains):
    case = CASES[name]()
    if case.d > largest:
        return None
    with jax.enable_x64(dtype == "float64"), threadpool_limits(1):
        draws = {"NUTS": nuts, "Metropolis": metropolis}[sampler](case, chains)
        with_gradient = jax.jit(jax.vmap(jax.value_and_grad(case.log_density)))
        rows = [one_chain(case, x, seed, with_gradient) for seed, x in enumerate(draws)]
    runs = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    row = {"model": name, "d": case.d, "sampler": f"{sampler} {dtype}"}
    for rival in {"plain", "ZV", "SECF"} & set(runs):
        gains = gmean(rmse(runs[rival]) / rmse(runs["ours"]), axis=1)
        row |= {
            f"{summary} / {rival}": gain for summary, gain in zip(SUMMARIES, gains, strict=True)
        }
    row["worst single"] = np.min(rmse(runs["plain"]) / rmse(runs["ours"]))
    for ours, rival in (("evidence", "bridge"), ("evidence", "warp"), ("stored", "THAMES")):
        row |= {
            f"{ours} RMSE": rmse(runs[ours]),
            f"{ours} / {rival}": rmse(runs[rival]) / rmse(runs[ours]),
        }
    for ours in ("ours", "evidence", "stored"):
        ok = runs[f"{ours} ok"]
        row[f"{ours}: ok"] = ok.mean()
        row[f"{ours}: covered"] = runs[f"{ours} covers"][ok].mean() if ok.any() else np.nan
    row |= {f"{s}: covered": runs["ours covers"][:, k].mean() for k, s in enumerate(SUMMARIES)}
    row["stderr / RMSE"] = np.median(np.median(runs["ours stderr"], 0) / rmse(runs["ours"]))
    return row | {key: runs[key].mean() for key in ("flagged", "stored flagged")}


def report(table):
    keys = ["model", "d", "sampler"]
    gains = [f"{s} / {rival}" for rival in ("plain", "ZV", "SECF") for s in SUMMARIES]
    show("Gains for expectations", table.reindex(columns=[*keys, *gains, "worst single"]))
    show("Log evidence", table[keys].join(table.filter(regex="^(evidence|stored) [/R]")))
    show("Shares flagged and covered", table[keys].join(table.filter(regex=":|flagged|^stderr")))
    scopes = dict.fromkeys(gains, 10) | {"tails / plain": 5}
    scopes |= {"evidence / bridge": 10, "evidence / warp": 10, "stored / THAMES": 4}
    means = [
        {"gain": column, "up to d": d, **table[table.d <= d].groupby("sampler")[column].agg(gmean)}
        for column, d in scopes.items()
    ]
    show("Geometric means", means)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=20)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--settings", type=int, nargs="+", default=[0, 1], help=f"among {SETTINGS}")
    options = parser.parse_args()
    show_machine()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = [
            pool.submit(measure, name, *SETTINGS[k], options.chains)
            for k in options.settings
            for name in options.models[::-1]
        ]
        report(
            pd.DataFrame(filter(None, (job.result() for job in jobs))).sort_values(["sampler", "d"])
        )
