import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from dense import close
from numpyro.infer import MCMC, NUTS, SA, HMCGibbs, Predictive
from numpyro.infer.autoguide import AutoDiagonalNormal
from numpyro.infer.reparam import CircularReparam, NeuTraReparam
from scipy import special, stats

import jaxkint as jk
from jaxkint.posterior.sources import batches
from jaxkint.posterior.sources.runs import read_run, read_samples
from jaxkint.posterior.sources.sites import run_arguments

COUNTS = np.array([3, 1, 4, 1, 5])
SHAPE, RATE = 2 + COUNTS.sum(), 1 + len(COUNTS)
LOG_EVIDENCE = special.gammaln(SHAPE) - SHAPE * np.log(RATE) - special.gammaln(COUNTS + 1).sum()


def poisson(n, y=None):
    rate = numpyro.sample("rate", dist.Gamma(2, 1))
    numpyro.deterministic("wait", 1 / rate)
    with numpyro.plate("days", n):
        numpyro.sample("y", dist.Poisson(rate), obs=y)


def run(model, *args, chains=1, extra_fields=(), accept=0.9, **kwargs):
    sampler = NUTS(model, target_accept_prob=accept)
    mcmc = MCMC(
        sampler,
        num_warmup=300,
        num_samples=1500,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), *args, extra_fields=extra_fields, **kwargs)
    return mcmc


def prior_draws(model, n=3000):
    return Predictive(model, num_samples=n)(jax.random.key(1))


@pytest.fixture(scope="module")
def mcmc():
    return run(poisson, 5, y=COUNTS, chains=2)


def test_one_call_gives_expectations_and_evidence(mcmc):
    posterior = jk.from_numpyro(mcmc)
    assert run_arguments(mcmc) == ((5,), {"y": COUNTS})
    assert posterior.weights.shape == (3000,)
    means = posterior.expect(lambda sites: sites).value
    assert means["rate"] == close(SHAPE / RATE, rel=2e-5)
    assert means["wait"] == close(RATE / (SHAPE - 1), rel=1e-4)
    assert list(posterior.summary().index) == ["rate", "wait"]
    assert posterior.log_evidence(jax.random.key(0)).value == close(LOG_EVIDENCE, abs=1e-3)
    assert set(posterior.resample(jax.random.key(0), 5)) == {"rate", "wait"}


@pytest.mark.filterwarnings("ignore::jaxkint.AccuracyWarning")
def test_the_papers_estimator_runs_on_the_samples(mcmc):
    samples = {"rate": mcmc.get_samples()["rate"]}
    result = jk.integrate(
        lambda s: jax.scipy.stats.norm.pdf(s["rate"], 2.7, 0.3), samples, method=jk.LeaveOneOut()
    )
    assert result.value == close(1, rel=0.05)


@pytest.mark.slow
def test_saved_draws_in_every_form(mcmc):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import arviz

        saved = arviz.from_numpyro(mcmc)
    expected, grouped = jk.from_numpyro(mcmc), mcmc.get_samples(True)
    wrong_deterministic = dict(mcmc.get_samples(), wait=np.zeros(3000))
    for samples in (
        saved,
        saved.posterior,
        grouped,
        wrong_deterministic,
        {"rate": grouped["rate"]},
    ):
        posterior = jk.from_model(poisson, samples, model_args=(5,), model_kwargs={"y": COUNTS})
        np.testing.assert_allclose(posterior.weights, expected.weights, rtol=1e-6)
    np.testing.assert_allclose(posterior.draws["wait"], expected.draws["wait"], rtol=1e-5)

    padded = saved.posterior["rate"].where(
        (saved.posterior.chain == 0) | (saved.posterior.draw < 900)
    )
    for unequal in (
        padded.to_dataset(),
        [{"rate": grouped["rate"][0]}, {"rate": grouped["rate"][1, :900]}],
    ):
        assert jk.from_model(poisson, unequal, model_args=(5, COUNTS)).weights.shape == (2400,)


def test_missing_sites_and_other_data(mcmc):
    with pytest.raises(ValueError, match="'y'.*model_args"):
        jk.from_model(poisson, mcmc.get_samples(), model_args=(5,))
    with pytest.raises(ValueError, match="'rate'.*include its draws"):
        jk.from_model(poisson, {"wait": np.ones(100)}, model_args=(5, COUNTS))
    with pytest.warns(jk.AccuracyWarning, match="MISMATCH"):
        jk.from_numpyro(mcmc, model_kwargs={"y": COUNTS + 1})
    with pytest.raises(ValueError, match="mcmc.run"):
        jk.from_numpyro(MCMC(NUTS(poisson), num_warmup=1, num_samples=1))


@pytest.mark.slow
def test_constrained_sites_without_data_have_log_evidence_zero():
    def model():
        numpyro.sample("simplex", dist.Dirichlet(jnp.array([2.0, 3, 4])))
        numpyro.sample(
            "ordered",
            dist.TransformedDistribution(
                dist.Normal(jnp.zeros(2), 0.5), dist.transforms.OrderedTransform()
            ),
        )
        numpyro.sample("correlation", dist.LKJCholesky(3, 3.0))
        numpyro.sample("covariance", dist.Wishart(8.0, jnp.eye(2)))

    posterior = jk.from_model(model, prior_draws(model))
    assert posterior.log_evidence(0).value == close(0, abs=0.01)
    np.testing.assert_allclose(
        posterior.expect(lambda s: s["simplex"]).value, np.array([2, 3, 4]) / 9, atol=1e-3
    )
    assert posterior.summary("correlation").loc["correlation[0, 1]", "sd"] == 0


@pytest.mark.slow
def test_a_support_that_depends_on_another_site():
    def model():
        a = numpyro.sample("a", dist.Gamma(4, 2))
        numpyro.sample("b", dist.Uniform(0, a).expand([2]).to_event(1))

    for extra_fields in ((), ("z.a", "z.b")):
        mcmc = run(model, extra_fields=extra_fields)
        posterior = jk.from_numpyro(mcmc)
        assert (posterior.draws["b"] <= posterior.draws["a"][:, None]).all()
        np.testing.assert_allclose(posterior.expect(lambda s: s["b"]).value, 1, atol=0.01)
        assert posterior.log_evidence(0).value == close(0, abs=0.01)
    outside = dict(posterior.draws, b=2 * posterior.draws["b"])
    with pytest.raises(ValueError, match="'b'.*extra_fields"):
        jk.from_model(model, outside)


def test_a_draw_on_its_bound_is_named_and_counted(rng):
    p = rng.beta(2, 2, 500).astype(np.float32)
    p[[3, 9]] = 1
    with pytest.warns(jk.AccuracyWarning, match="2 draws of 'p'"):
        posterior = jk.from_model(lambda: numpyro.sample("p", dist.Beta(2, 2)), {"p": p})
    np.testing.assert_allclose(posterior.weights, 1 / 500)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_discrete_sites_are_summed_out_or_refused(rng):
    y = 0.7

    def model():
        mean = numpyro.sample("mean", dist.Normal())
        shift = numpyro.sample("shift", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(mean + shift), obs=y)

    terms = np.array([0.7, 0.3]) * stats.norm.pdf(y, [0, 1], np.sqrt(2))
    posterior = jk.from_numpyro(run(model))
    assert posterior.log_evidence(0).value == close(np.log(terms.sum()), abs=1e-3)
    with pytest.raises(ValueError, match="'shift' was summed out"):
        posterior.expect(lambda s: s["shift"])
    with pytest.raises(ValueError, match="discrete site 'shift'"):
        jk.from_model(model, {"mean": rng.normal(size=99), "shift": np.ones(99, int)})


def test_a_subsampled_plate_is_refused(rng):
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("rows", 100, subsample_size=10):
            numpyro.sample("y", dist.Normal(mean), obs=np.zeros(10))

    with pytest.raises(ValueError, match="'rows' is subsampled"):
        jk.from_model(model, {"mean": rng.normal(size=99)})


def improper():
    numpyro.sample(
        "y",
        dist.Normal(numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))),
        obs=0.0,
    )


def masked():
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(5).mask(False))), obs=0.0)


def scaled():
    with numpyro.handlers.scale(scale=4.0):
        numpyro.sample("x", dist.Normal(0, 2))


@pytest.mark.parametrize("model", [improper, masked, scaled])
def test_unnormalised_models_keep_expectations_and_flag_the_evidence(model, rng):
    posterior = jk.from_model(model, {"x": rng.normal(size=3000)})
    assert posterior.expect(lambda s: s["x"] ** 2).value == close(1, rel=1e-4)
    with pytest.warns(jk.AccuracyWarning, match="IMPROPER.*'x'"):
        assert not posterior.log_evidence(0).ok


@pytest.mark.parametrize("concentration", [1.0, 20.0])
def test_circular_reparam(concentration, rng):
    @numpyro.handlers.reparam(config={"angle": CircularReparam()})
    def model():
        numpyro.sample("angle", dist.VonMises(3.0, concentration))

    unwrapped = rng.vonmises(3, concentration, 3000) + 2 * np.pi * rng.integers(-2, 2, 3000)
    posterior = jk.from_model(model, {"angle_unwrapped": unwrapped})
    result = posterior.expect(lambda s: jnp.cos(s["angle"] - 3))
    assert (
        abs(result.value - special.i1(concentration) / special.i0(concentration))
        < 3 * result.stderr
    )
    with pytest.warns(jk.AccuracyWarning, match="'angle_unwrapped'"):
        posterior.log_evidence(0)


def test_divergences_are_flagged_with_their_count():
    def funnel():
        numpyro.sample("x", dist.Normal(0, jnp.exp(numpyro.sample("v", dist.Normal(0, 3)))))

    mcmc = run(funnel, accept=0.5)
    count = mcmc.get_extra_fields()["diverging"].sum()
    with pytest.warns(jk.AccuracyWarning, match=rf"divergent transitions \({count} of 1500\)"):
        assert not jk.from_numpyro(mcmc).ok


def test_a_few_divergences_are_counted_but_not_flagged(mcmc):
    def diverged(count):
        flags = xr.Dataset(
            {"diverging": (("chain", "draw"), np.arange(3000).reshape(2, -1) < count)}
        )
        rates = xr.Dataset({"rate": (("chain", "draw"), mcmc.get_samples(True)["rate"])})
        saved = xr.DataTree.from_dict({"posterior": rates, "sample_stats": flags})
        return jk.from_model(poisson, saved, model_args=(5, COUNTS))

    posterior = diverged(2)
    assert posterior.ok and "2 of 3000 transitions diverged" in repr(posterior)
    # Past the outermost draw lies a region that the sampler may have been unable to enter.
    rates = posterior.draws["rate"]
    assert 1e-4 < posterior.expect(rates).stderr > 10 * diverged(0).expect(rates).stderr
    with pytest.warns(jk.AccuracyWarning, match="DIVERGENT.*30 of 3000"):
        diverged(30)


def test_a_stored_site_that_the_model_does_not_reproduce_is_kept(mcmc, rng):
    noisy = 1 + rng.normal(size=3000)
    samples = dict(mcmc.get_samples(), wait=noisy)
    posterior = jk.from_model(poisson, samples, model_args=(5, COUNTS))
    assert posterior.expect(lambda s: s["wait"]).value == close(noisy.mean(), abs=0.01)
    table = posterior.summary(["wait", "rate"])
    np.testing.assert_allclose(table["mean"], [noisy.mean(), SHAPE / RATE], atol=0.01)


def test_a_large_data_set_is_evaluated_in_small_batches(monkeypatch):
    data, counts = jnp.ones(2_000_000), []
    monkeypatch.setattr(batches, "progress", lambda starts, _: counts.append(len(starts)) or starts)
    x = np.arange(20, dtype=np.float32)
    np.testing.assert_allclose(batches.Batched(lambda v: jnp.max(v * data), x, "")(x), x)
    assert counts[0] >= 3


def short_run(sampler, *args, **options):
    mcmc = MCMC(sampler, num_warmup=100, num_samples=200, progress_bar=False)
    mcmc.run(jax.random.key(0), *args, **options)
    return mcmc


def test_float64_draws_far_from_the_origin(rng):
    def model():
        numpyro.sample("x", dist.Normal(10_000.0, 0.01))

    posterior = jk.from_model(model, {"x": rng.normal(10_000, 0.01, 3000)}, smooth=False)
    assert posterior.log_evidence().value == close(0, abs=1e-4)
    assert posterior.expect(lambda s: s["x"]).value == close(10_000, abs=1e-6)


def test_a_density_that_depends_on_the_seed_is_refused(rng):
    def model():
        centre = numpyro.param("centre", lambda key: jax.random.normal(key))
        numpyro.sample("x", dist.Normal(centre))

    draws = {"x": rng.normal(size=99)}
    with pytest.raises(ValueError, match="depends on its seed"):
        jk.from_model(model, draws)
    assert len(read_samples(numpyro.handlers.seed(model, 0), draws, (), None).points) == 99


def test_data_that_changed_after_the_run_and_a_run_that_only_warmed_up():
    counts = COUNTS
    mcmc = MCMC(NUTS(lambda: poisson(5, counts)), num_warmup=50, num_samples=50, progress_bar=False)
    mcmc.warmup(jax.random.key(0))
    with pytest.raises(ValueError, match="only warmed up"):
        jk.from_numpyro(mcmc)
    mcmc.run(jax.random.key(1))
    counts = COUNTS + 1
    with pytest.raises(ValueError, match="changed since the run"):
        jk.from_numpyro(mcmc)


def test_a_gibbs_run_keeps_its_positive_site_and_its_divergences():
    def model():
        numpyro.sample("x", dist.Normal(0, numpyro.sample("precision", dist.Gamma(3, 2)) ** -0.5))

    def step(rng_key, gibbs_sites, hmc_sites):
        return {"precision": dist.Gamma(3.5, 2 + hmc_sites["x"] ** 2 / 2).sample(rng_key)}

    sampler = HMCGibbs(NUTS(model, step_size=2.2, adapt_step_size=False), step, ["precision"])
    mcmc = short_run(sampler, extra_fields=("hmc_state.diverging",))
    draws = read_run(mcmc, None, None)
    np.testing.assert_allclose(np.exp(draws.points[:, 0]), mcmc.get_samples()["precision"], 1e-5)
    assert draws.divergences == mcmc.get_extra_fields()["hmc_state.diverging"].sum() > 0


def test_a_forgotten_binary_outcome_beside_other_data(rng):
    def model(y=None):
        p = numpyro.sample("p", dist.Beta(2, 2))
        numpyro.sample("other", dist.Bernoulli(p), obs=1)
        numpyro.sample("y", dist.Bernoulli(p), obs=y)

    with pytest.raises(ValueError, match="'y'.*enumerate"):
        jk.from_model(model, {"p": rng.beta(3, 2, 99)})


def test_sites_that_are_dicts_empty_or_complex(tmp_path):
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("none", dist.Normal().expand([0]))
        numpyro.deterministic("parts", {"twice": 2 * x, "wave": jnp.exp(1j * x)})

    posterior = jk.from_model(model, prior_draws(model), smooth=False)
    table = posterior.summary()
    assert list(table.index) == ["x", "parts.twice", "parts.wave.real", "parts.wave.imag"]
    np.testing.assert_allclose(table["mean"], [0, 0, np.exp(-0.5), 0], atol=1e-4)
    assert posterior.expect(lambda s: s).value["none"].shape == (0,)
    posterior.to_xarray().to_netcdf(tmp_path / "sites.nc", engine="h5netcdf")
    again = read_samples(model, xr.open_datatree(tmp_path / "sites.nc").load(), (), None)
    np.testing.assert_array_equal(again.sites["x"], posterior.draws["x"])


def test_a_model_without_gradients():
    def model():
        x = numpyro.sample("x", dist.Normal())
        shape = jax.ShapeDtypeStruct((), x.dtype)
        numpyro.factor("outside", jax.pure_callback(np.sin, shape, x, vmap_method="sequential"))

    draws = read_run(short_run(SA(model)), None, None)
    x = draws.points[:, 0]
    assert draws.scores is None
    np.testing.assert_allclose(draws.log_density, stats.norm.logpdf(x) + np.sin(x), atol=1e-5)


def imputed():
    missing = numpyro.sample("missing", dist.Normal().expand([1]).mask(False))
    numpyro.sample("y", dist.Normal(), obs=jnp.concatenate([jnp.ones(1), missing]))


def partly_observed():
    with numpyro.plate("rows", 2):
        numpyro.sample("y", dist.Normal(), obs=jnp.ones(2), obs_mask=jnp.array([True, False]))


def test_masks_for_missing_data_and_neutra_leave_the_evidence_defined(rng):
    x = rng.normal(size=(3000, 2)) * [1e4, 1]

    def model():
        numpyro.sample("x", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(), obs=1.0)

    guide = AutoDiagonalNormal(model)
    numpyro.handlers.seed(guide, 0)()
    neutra = NeuTraReparam(guide, {"auto_loc": jnp.zeros(1), "auto_scale": jnp.full(1, 2.0)})
    for masked_model, draws in [
        (imputed, {"missing": x[:, 1:]}),
        (partly_observed, {"y_unobserved": x}),
        (neutra.reparam(model), {"auto_shared_latent": x[:, 1:]}),
    ]:
        evidence = jk.from_model(masked_model, draws, smooth=False).log_evidence()
        assert evidence.value == close(stats.norm.logpdf(1), abs=1e-4)
