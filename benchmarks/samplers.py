"""The same posterior through every way in; weighted draws; and leave-one-out by reweighting."""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy import special, stats
from scipy.stats import gmean

import jaxkint as jk
from benchmarks.chains import nuts, stored
from benchmarks.harness import first_and_warm, rmse, show, show_machine
from benchmarks.posterior import coverage, judged
from benchmarks.posteriors import CASES

PARTICLES, LIVE_POINTS = 4000, 250
WEIGHTED = ("logistic_2", "regression_3", "log_gammas", "regression_8")
# Nested sampling's prior is a box of this many standard deviations on each side.
BOX = 15


class Regression:
    """A normal linear model with a conjugate prior, and so with exact answers."""

    def __init__(self, rows, columns):
        rng = np.random.default_rng(rows)
        self.x = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))]
        self.y = self.x @ rng.normal(size=columns) + 0.8 * rng.normal(size=rows)
        precision = np.eye(columns) / 4 + self.x.T @ self.x
        slopes = np.linalg.solve(precision, self.x.T @ self.y)
        shape, rate = 3 + rows / 2, 2 + (self.y @ self.y - slopes @ precision @ slopes) / 2
        self.means = np.r_[slopes, rate / (shape - 1)]
        self.evidence = self.log_evidence(np.ones(rows, bool))

    def log_evidence(self, kept):
        x = self.x[kept]
        scale = (np.eye(len(x)) + 4 * x @ x.T) * 2 / 3
        return stats.multivariate_t(np.zeros(len(x)), scale, df=6).logpdf(self.y[kept])

    def in_numpyro(self):
        noise = numpyro.sample("noise", dist.InverseGamma(3, 2))
        slopes = numpyro.sample("slopes", dist.Normal(0, 2 * noise**0.5).expand(self.x.shape[1:]))
        numpyro.sample("y", dist.Normal(self.x @ slopes, noise**0.5), obs=self.y)

    def in_pymc(self):
        import pymc as pm

        with pm.Model() as model:
            noise = pm.InverseGamma("noise", 3, 2)
            slopes = pm.Normal("slopes", 0, 2 * noise**0.5, shape=self.x.shape[1])
            pm.Normal("y", self.x @ slopes, noise**0.5, observed=self.y)
        return model

    def values(self, sites):
        return jnp.r_[sites["slopes"], sites["noise"]]

    def log_likelihood(self, sites, row):
        mean = jnp.asarray(self.x)[row] @ sites["slopes"]
        return dist.Normal(mean, sites["noise"] ** 0.5).log_prob(jnp.asarray(self.y)[row])


class Groups:
    """Group effects with a common scale, in the non-centred form."""

    def __init__(self, count):
        self.y = np.random.default_rng(count).normal(0, 1.5, count)
        spreads, step = np.linspace(0, 8, 80_001, retstep=True)
        logs = stats.norm.logpdf(self.y[:, None], 0, np.hypot(1, spreads)).sum(0)
        logs += stats.halfnorm.logpdf(spreads)
        mass = special.softmax(logs)
        self.means = np.r_[self.y * (mass @ (spreads**2 / (1 + spreads**2))), mass @ spreads]
        self.evidence = special.logsumexp(logs) + np.log(step)

    def in_numpyro(self):
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        raw = numpyro.sample("raw", dist.Normal().expand(self.y.shape))
        numpyro.sample("y", dist.Normal(spread * raw), obs=self.y)

    def in_pymc(self):
        import pymc as pm

        with pm.Model() as model:
            spread, raw = pm.HalfNormal("spread", 1), pm.Normal("raw", shape=len(self.y))
            pm.Normal("y", spread * raw, observed=self.y)
        return model

    def values(self, sites):
        return jnp.r_[sites["spread"] * sites["raw"], sites["spread"]]


def chains_of(problem, runs):
    sampler = NUTS(problem.in_numpyro, target_accept_prob=0.9)
    mcmc = MCMC(sampler, num_warmup=500, num_samples=1000, progress_bar=False)
    one_run = jax.jit(lambda keys: jax.lax.map(lambda k: mcmc.run(k) or mcmc.get_samples(), keys))
    return [
        jax.device_get(one_run(keys)) for keys in jax.random.split(jax.random.key(0), (runs, 4))
    ]


def routes(runs):
    rows = []
    for name, problem in (("regression, d = 6", Regression(50, 5)), ("groups, d = 31", Groups(30))):
        model, found = problem.in_pymc(), {}
        info = numpyro.infer.util.initialize_model(jax.random.key(0), problem.in_numpyro)
        both = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(lambda z, i=info: -i.potential_fn(z)))))
        for sites in chains_of(problem, runs):
            free = {k: np.log(a) if a.ndim == 2 else a for k, a in sites.items()}
            values, scores = jax.device_get(both(free))
            ways = {
                "numpyro": (jk.from_model(problem.in_numpyro, sites), lambda s: s),
                "PyMC": (jk.from_pymc(sites, model), lambda s: s),
                "stored": (jk.from_draws(free, values, scores=scores), info.postprocess_fn),
            }
            for way, (posterior, constrain) in ways.items():
                means = posterior.expect(lambda s, c=constrain, p=problem: p.values(c(s)))
                results = (means, problem.means), (posterior.log_evidence(), problem.evidence)
                plain = posterior.plain.expect(lambda s, c=constrain, p=problem: p.values(c(s)))
                found.setdefault(way, []).append(
                    [*(judged(*pair) for pair in results), plain.value - problem.means]
                )
        for way, results in found.items():
            means, evidence, plain = (np.array(part, float) for part in zip(*results, strict=True))
            rows.append(
                {
                    "model": name,
                    "through": way,
                    "gain for means": gmean(rmse(plain) / rmse(means[:, 0])),
                    "covered": coverage(means.swapaxes(0, 1)),
                    "evidence RMSE": rmse(evidence[:, 0]),
                    "evidence covered": coverage(evidence.T),
                }
            )
    show(f"{runs} runs of 4 x 1,000 NUTS draws", rows)


def nested(case, seed):
    import dynesty

    centre, spread = np.array(case.truth[:2])
    density = jax.jit(case.log_density)
    sampler = dynesty.NestedSampler(
        lambda x: float(density(x)),
        lambda u: centre + BOX * spread * (2 * u - 1),
        case.d,
        nlive=LIVE_POINTS,
        rstate=np.random.default_rng(seed),
        bootstrap=0,
        enlarge=2.0,
        sample="unif" if case.d < 6 else "rwalk",
    )
    sampler.run_nested(print_progress=False)
    return sampler.results.samples, sampler.results.logwt


def smc(case, seed):
    import blackjax

    centre, spread = jnp.array(np.array(case.truth[:2]))

    def prior(x):
        return -jnp.sum(((x - centre) / (3 * spread)) ** 2) / 2

    moves = {"step_size": 0.15, "inverse_mass_matrix": spread**2, "num_integration_steps": 8}
    sampler = blackjax.adaptive_tempered_smc(
        prior,
        lambda x: case.log_density(x) - prior(x),
        blackjax.hmc.build_kernel(),
        blackjax.hmc.init,
        blackjax.smc.extend_params(moves),
        blackjax.smc.resampling.systematic,
        0.5,
        num_mcmc_steps=4,
    )
    key = jax.random.key(seed)
    start = sampler.init(centre + 3 * spread * jax.random.normal(key, (PARTICLES, case.d)))
    state = jax.lax.while_loop(
        lambda s: s[1].tempering_param < 1,
        lambda s: (s[0] + 1, sampler.step(jax.random.fold_in(key, s[0]), s[1])[0]),
        (0, start),
    )[1]
    return np.asarray(state.particles), np.log(state.weights)


def pathfinder(case, seed):
    import blackjax

    first, second, third = jax.random.split(jax.random.key(seed), 3)
    start = jax.random.uniform(first, (case.d,), minval=-1)
    state = blackjax.vi.pathfinder.approximate(second, case.log_density, start)[0]
    x, log_q = blackjax.vi.pathfinder.sample(third, state, PARTICLES)
    return np.asarray(x), np.asarray(jax.vmap(case.log_density)(x) - log_q)


def weighted(runs, names, samplers):
    rows = []
    for name in names:
        case = CASES[name]()
        for sampler in samplers:
            found, evidence = {"function": [], "stored": []}, []
            for seed in range(runs):
                label = f"{name} {sampler.__name__} {seed}"
                x, log_weights = stored(label, lambda s=sampler, c=case, k=seed: s(c, k))
                plain = special.softmax(log_weights.astype(float)) @ x - case.truth.means
                for kind, results in found.items():
                    density = case.log_density
                    density = jax.vmap(density)(x) if kind == "stored" else density
                    posterior = jk.from_draws(x, density, log_weights=log_weights)
                    means = judged(posterior.expect(lambda p: p), case.truth.means)
                    results.append([*means, plain])
                    if kind == "function":
                        evidence.append(judged(posterior.log_evidence(), case.truth.log_evidence))
            row = {"model": name, "d": case.d, "sampler": sampler.__name__}
            for kind, results in found.items():
                ours = np.array(results, float).swapaxes(0, 1)
                row[f"{kind}: gain"] = gmean(rmse(ours[4]) / rmse(ours[0]))
                row |= {f"{kind}: ok": ours[3].mean(), f"{kind}: covered": coverage(ours)}
            rows.append(row | {"evidence covered": coverage(np.array(evidence, float).T)})
    show(f"Means from {runs} runs, against the weighted average", rows)


def leave_one_out(runs):
    import arviz

    rows = []
    for count, columns in ((30, 3), (200, 5), (60, 12)):
        problem, index = Regression(count, columns), jnp.arange(count)
        truth = problem.evidence - np.array([problem.log_evidence(index != k) for k in index])

        def predictive(posterior, row, problem=problem):
            without = posterior.reweight(lambda s: -problem.log_likelihood(s, row))
            return without.expect(lambda s: jnp.exp(problem.log_likelihood(s, row)))

        every, results = jax.jit(jax.vmap(predictive, (None, 0))), []
        for sites in chains_of(problem, runs):
            posterior = jk.from_model(problem.in_numpyro, sites)
            ours = every(posterior, index)
            pointwise = numpyro.infer.log_likelihood(problem.in_numpyro, sites, batch_ndims=2)
            groups = {"posterior": sites, "log_likelihood": jax.device_get(pointwise)}
            old = int(arviz.__version__.split(".")[0]) < 1
            loo = arviz.loo(
                arviz.from_dict(**groups) if old else arviz.from_dict(groups), pointwise=True
            )
            theirs = (loo.loo_i if old else loo.elpd_i).values - truth
            results.append([np.log(ours.value) - truth, *judged(ours, np.exp(truth))[1:], theirs])
        errors, row = np.array(results, float).swapaxes(0, 1), {"rows": count, "d": columns + 1}
        row |= {"RMSE": rmse(errors[0].ravel()), "ArviZ": rmse(errors[4].ravel())}
        rows.append(row | {"ok": errors[3].mean(), "covered": coverage(errors)})
    show(f"Errors of the leave-one-out log predictive density, over {runs} runs", rows)


def speed():
    rows = []
    for name in ("logistic_2", "varying_intercepts"):
        case = CASES[name]()
        posterior = jk.from_draws(nuts(name, "float32", 1)[0], case.log_density)
        tilts = np.linspace(-0.5, 0.5, 200, dtype=np.float32) / np.float32(case.truth[1][0])

        def mean(tilt, posterior=posterior):
            return posterior.reweight(lambda x: tilt * x[0]).expect(lambda x: x[0]).value

        ways = {
            "a loop": lambda tilts: [mean(tilt) for tilt in tilts],
            "vmap": jax.vmap(mean),
            "jit(vmap)": jax.jit(jax.vmap(mean)),
        }
        times = {way: first_and_warm(job, tilts, repeats=1) for way, job in ways.items()}
        rows.append({"d": case.d} | {way: f"{a:.1f} / {b:.1f}" for way, (a, b) in times.items()})
    show("Seconds for 200 reweightings of 4,000 draws, with a mean each: first call / warm", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["routes", "weighted", "loo", "speed"])
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--only", nargs="+", choices=CASES, default=WEIGHTED)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    show_machine()
    {
        "routes": lambda: routes(options.runs),
        "weighted": lambda: weighted(options.runs, options.only, (nested, smc, pathfinder)),
        "loo": lambda: leave_one_out(options.runs),
        "speed": speed,
    }[options.part]()
