"""The risk on a test sample, from the losses on a training sample, beside two ways to weight it."""

import argparse
import itertools

import numpy as np
import pandas as pd
from scipy import spatial, special
from scipy.stats import gmean
from sklearn import datasets
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegressionCV, Ridge
from sklearn.model_selection import GridSearchCV

import jaxkint as jk
from benchmarks.harness import rmse, show, show_machine, timed

MOST_ROWS = 2000


def logistic_ratio(train, test):
    """The odds of a classifier on the standardised columns, with a cross-validated penalty."""
    both = standardised(np.r_[train, test])
    classifier = LogisticRegressionCV(
        alphas=6,
        cv=3,
        max_iter=2000,
        scoring="neg_log_loss",
        l1_ratios=(0,),
    )
    classifier.fit(both, np.arange(len(both)) >= len(train))
    return special.softmax(classifier.decision_function(both[: len(train)]))


def kernel_mean_matching(train, test, steps=300):
    """Huang and others' quadratic programme at the median distance, by accelerated projection."""
    n, both = len(train), standardised(np.r_[train, test])
    squared = spatial.distance.cdist(both[:n], both, "sqeuclidean")
    kernel = np.exp(-squared / np.median(squared))
    gram, wanted = kernel[:, :n], kernel[:, n:].mean(1)
    # On the simplex only the centred matrix matters, and its norm allows a far longer step.
    centred = gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()
    step = 1 / np.linalg.norm(centred)
    weights = previous = np.full(n, 1 / n)
    for k in range(steps):
        ahead = weights + k / (k + 3) * (weights - previous)
        moved = ahead - step * (gram @ ahead - wanted)
        excess = (np.cumsum(np.sort(moved)[::-1]) - 1) / np.arange(1, n + 1)
        weights, previous = np.maximum(moved - excess.max(), 0), weights
    return weights


def standardised(x):
    return (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)


def real_tables():
    """From scikit-learn and statsmodels, whose documentation credits each one's source."""
    import statsmodels.api as sm

    yield "diabetes", *datasets.load_diabetes(return_X_y=True)
    yield "breast cancer", *datasets.load_breast_cancer(return_X_y=True)
    for name in ("fair", "randhie", "anes96", "star98"):
        data = getattr(sm.datasets, name).load_pandas()
        y = np.asarray(data.endog, float)
        yield name, np.asarray(data.exog, float), y if y.ndim == 1 else y[:, 0] / y.sum(1)


def splits_of(x, y):
    """A function from a generator to two samples: their covariates, losses and expected losses.

    The loss is the squared error of a ridge regression. The expected loss is model-labelled: it
    takes a cross-validated kernel regression as the truth, and so has no label noise.
    """
    z, y, some = standardised(x), standardised(y), slice(None, None, -(-len(x) // 1000))
    grid = {"alpha": [0.1, 1, 10], "gamma": np.array([0.3, 1]) / x.shape[1]}
    truth = GridSearchCV(KernelRidge(kernel="rbf"), grid).fit(z[some], y[some]).predict(z)
    fitted = Ridge(len(x) / 10).fit(z, y).predict(z)

    def split(rng):
        direction = standardised(z.clip(-3, 3) @ rng.normal(size=x.shape[1]))
        is_test = rng.random(len(x)) < special.expit(direction)
        rows = [rng.permutation(np.flatnonzero(m))[:MOST_ROWS] for m in (~is_test, is_test)]
        return [(x[r], (y - fitted)[r] ** 2, (truth - fitted)[r] ** 2) for r in rows]

    return split


def synthetic(d, dense):
    """Correlated normal columns. The shift and the loss rest on a few of them, or on all."""

    def split(rng):
        weights = rng.normal(size=(3, d)) * (dense | (np.arange(d) < 5))
        shift, first, second = weights / np.linalg.norm(weights, axis=1, keepdims=True)
        mixing = np.linalg.cholesky(0.4 ** abs(np.subtract.outer(range(d), range(d))))
        samples = []
        for size in (0, 0.8):
            x = (rng.normal(size=(MOST_ROWS, d)) + size * shift) @ mixing.T
            bias = np.tanh(x @ (first + shift)) + 0.5 * (x @ second) + 0.3 * x[:, 0] * x[:, 1]
            samples.append((x, (bias + 0.5 * rng.normal(size=MOST_ROWS)) ** 2, bias**2 + 0.25))
        return samples

    return split


def measure(name, split, replicates, seed):
    rows = []
    for replicate in range(replicates):
        (train, *losses), (test, *test_losses) = split(np.random.default_rng([seed, replicate]))
        weights = {
            "logistic": logistic_ratio(train, test),
            "KMM": kernel_mean_matching(train, test),
            "shift_weights": jk.shift_weights(train, test) / len(train),
        }
        for kind, loss, own in zip(("noisy", "expected"), losses, test_losses, strict=True):
            ours, seconds = timed(lambda: jk.average(loss, train, over=test))  # noqa: B023
            row = {rival: w @ loss - own.mean() for rival, w in weights.items()}
            row |= {"kind": kind, "error": ours.value - own.mean(), "stderr": ours.stderr}
            rows.append(row | {"ok": bool(ours.ok), "seconds": seconds})
    for kind, runs in pd.DataFrame(rows).groupby("kind"):
        gains = {rival: rmse(runs[rival]) / rmse(runs.error) for rival in weights}
        covered = (abs(runs.error) < 2.145 * runs.stderr)[runs.ok].mean()
        yield {"table": name, "columns": train.shape[1], "loss": kind, **gains} | {
            "ok": runs.ok.mean(),
            "covered": covered,
            "stderr / RMSE": runs.stderr.median() / rmse(runs.error),
            "seconds": runs.seconds.median(),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["real", "synthetic"])
    parser.add_argument("--replicates", type=int, default=20)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    show_machine()
    if options.part == "real":
        cases = [(name, splits_of(x, y)) for name, x, y in real_tables()]
    else:
        shapes = itertools.product((10, 30, 300), (False, True))
        cases = [("dense" if dense else "sparse", synthetic(d, dense)) for d, dense in shapes]
    table = pd.DataFrame(
        row for case in cases for row in measure(*case, options.replicates, options.seed)
    )
    show("Each rival's distance from the test sample's mean loss, over ours", table)
    means = table.groupby("loss")[["logistic", "KMM", "shift_weights"]].agg(gmean)
    show("Geometric means", means.reset_index())
