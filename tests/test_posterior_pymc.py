import warnings

import jax
import numpy as np
import pytest
from dense import close
from scipy import stats
from test_posterior_draws import covers

import jaxkint as jk
from jaxkint.posterior.sources.pymc import read_pymc

# PyMC warns of its own dependencies.
pytestmark = pytest.mark.filterwarnings("ignore", "error::jaxkint.AccuracyWarning")
with warnings.catch_warnings(action="ignore"):
    import pymc as pm
    import pytensor

Y = np.array([0.3, -1.2, 2.5, 0.8, 1.9, 1.1])


@pytest.fixture(autouse=True, scope="module")
def no_compiler():
    """These models are too small to repay compiling."""
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def prior(model, n=2000):
    draws = pm.draw(model.free_RVs, n, random_seed=0)
    return {variable.name: a for variable, a in zip(model.free_RVs, draws, strict=True)}


@pytest.mark.slow
def test_a_real_run():
    with pm.Model() as model:
        precision = pm.Gamma("precision", 3, 2)
        mean = pm.Normal("mean", 0, tau=precision)
        pm.Deterministic("variance", 1 / precision)
        pm.Normal("y", mean, tau=precision, observed=pm.Data("data", Y))
        idata = pm.sample(
            500, tune=200, chains=2, cores=1, target_accept=0.9, random_seed=0, progressbar=False
        )
        posterior = jk.from_pymc(idata, smooth=False)
    assert not jax.config.jax_enable_x64
    assert posterior.chains == (500, 500) and read_pymc(idata, model).from_sampler
    centre, shape = Y.sum() / 7, 3 + len(Y) / 2
    rate = 2 + (Y @ Y - 7 * centre**2) / 2
    table = posterior.summary()
    np.testing.assert_allclose(table["mean"], [shape / rate, centre, rate / (shape - 1)], rtol=1e-3)
    law = stats.multivariate_t(np.zeros(6), (np.eye(6) + 1) * 2 / 3, df=6)
    assert covers(posterior.log_evidence(), law.logpdf(Y))
    assert posterior.log_evidence().stderr < 1e-3

    with pytest.raises(TypeError, match="needs the PyMC model"):
        jk.from_pymc(idata)
    with model, pytest.warns(jk.AccuracyWarning, match="MISMATCH"):
        pm.set_data({"data": Y + 1})
        jk.from_pymc(idata, smooth=False)
    with pytest.raises(ValueError, match="'lp'.*from_pymc"):
        draws = idata.posterior
        draws = draws.to_dataset() if hasattr(draws, "children") else draws
        jk.from_draws(draws[["mean", "precision"]], idata.sample_stats["lp"]).log_evidence()


def test_a_simplex_and_a_dependent_support_have_log_evidence_zero():
    with pm.Model() as model:
        shares = pm.Dirichlet("shares", np.array([2.0, 3.0]))
        pm.Uniform("below", 0, shares[0])
    posterior = jk.from_pymc(prior(model), model, smooth=False)
    assert posterior.log_evidence().value == close(0, abs=2e-3)
    assert posterior.expect(lambda s: s["below"]).value == close(0.2, abs=1e-3)


def test_models_without_a_density_or_an_evidence(rng):
    with pm.Model() as flat:
        pm.Normal("y", pm.Flat("x"), observed=0.0)
    with pytest.warns(jk.AccuracyWarning, match="IMPROPER.*'x'"):
        jk.from_pymc({"x": rng.normal(size=1000)}, flat, smooth=False).log_evidence()
    with pm.Model() as correlated:
        pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.Gamma.dist(4, 4, shape=2), compute_corr=False)
    assert "LKJ" in read_pymc(prior(correlated, 50), correlated).source.evidence_faults[0][1]
    with pm.Model() as discrete:
        pm.Normal("x", pm.Poisson("count", 3))
    with pytest.raises(ValueError, match="'count' is discrete"):
        jk.from_pymc(prior(discrete, 50), discrete)
    with pytest.raises(ValueError, match="'x' is not in the draws"):
        jk.from_pymc({"z": np.zeros(50)}, flat)


def test_draws_that_were_sorted_by_label_are_read_in_the_models_order():
    import xarray as xr

    sites = ["north", "east", "south"]
    with pm.Model(coords={"site": sites}) as model:
        model.add_coord("unlabelled", length=2)
        pm.Normal("level", np.array([0.0, 5, 10]), dims="site")
    draws = pm.draw(model["level"], 100, random_seed=0)
    data = xr.Dataset({"level": (("draw", "site"), draws)}, {"site": sites})
    np.testing.assert_array_equal(read_pymc(data.sortby("site"), model).sites["level"], draws)
