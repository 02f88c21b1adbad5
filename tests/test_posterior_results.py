"""Tables, single estimates, and posteriors that are stored or passed on."""

import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from dense import close
from numpyro import diagnostics
from scipy import signal, stats
from test_posterior_draws import covers, normal

import jaxkint as jk

STORED = Path(__file__).parent / "stored"


def model():
    """The model of the stored files."""
    rate = numpyro.sample("prior/rate", dist.Gamma(3, 2))
    numpyro.deterministic("draw", jnp.stack([rate, 1 / rate]))
    numpyro.sample("y", dist.Poisson(rate), obs=np.array([2, 0, 3]))


@pytest.fixture(scope="module")
def posterior():
    rates = np.random.default_rng(0).gamma(8, 1 / 5, 1100)
    return jk.from_model(model, [{"prior/rate": rates[:600]}, {"prior/rate": rates[600:]}])


def test_the_summary_has_diagnostics_error_bars_and_functions(rng):
    x = signal.lfilter([0.8], [1, -0.6], rng.normal(size=(4, 600, 2)), axis=1)
    posterior = jk.from_draws(x, normal, smooth=False)
    table = posterior.summary(["x", {"exp": lambda x: jnp.exp(x[0] / 2), "<b>": np.sin(x[..., 1])}])
    assert list(table.index) == ["x[0]", "x[1]", "exp", "<b>"] and "<b>" not in table._repr_html_()
    np.testing.assert_allclose(table["r_hat"][:2], diagnostics.split_gelman_rubin(x))
    np.testing.assert_allclose(table["ess"][:2], diagnostics.effective_sample_size(x))
    law, row = stats.lognorm(0.5), table.loc["exp"]
    for column, truth in {"sd": law.std(), "5%": law.ppf(0.05), "95%": law.ppf(0.95)}.items():
        assert abs(row[column] - truth) < 3 * row[f"{column}_stderr"] < 0.03 * truth
    turned = posterior.summary(lambda x: {"z": jnp.exp(1j * x[0])})
    np.testing.assert_allclose(turned.loc[["z.real", "z.imag"], "mean"], [0.60653, 0], atol=1e-4)
    with pytest.raises(ValueError, match="among"):
        posterior.summary("y")


def test_an_estimate_is_indexed_and_formatted():
    status = jk.Status(np.array([0, jk.Flag.UNSEEN], np.int32))
    both = jk.Estimate(jnp.array([1.23456, 0]), jnp.array([0.0123, 0.5]), status, 15)
    assert [bool(one.ok) for one in both] == [True, False]
    assert f"{both[0]:.3f}" == "1.235 ± 0.012" and f"{both[0]}" == repr(both[0])
    assert f"{both[1:]:.1f}" == "[0]: 0.0 ± 0.5 (flagged UNSEEN)"
    tree = jk.Estimate({"a": both.value}, {"a": both.stderr}, status[1], 15)
    assert list(tree) == ["a"] and tree["a"][0].value == both.value[0] and not tree["a"][0].ok


def saved(posterior, folder):
    posterior.to_xarray().to_netcdf(folder / "posterior.nc", engine="h5netcdf")
    with xr.open_datatree(folder / "posterior.nc") as tree:
        return tree.load()


def test_a_saved_posterior_opens_in_arviz_and_comes_back(posterior, tmp_path):
    tree = saved(posterior, tmp_path)
    assert tree.attrs["jaxkint_format"] == 1
    assert tree["summary"].attrs["log_evidence"] == posterior.log_evidence().value
    np.testing.assert_array_equal(tree["summary"]["mean"], posterior.summary()["mean"])
    with warnings.catch_warnings(action="ignore"):
        import arviz

        opened = arviz.from_netcdf(tmp_path / "posterior.nc")
        assert len(arviz.summary(opened, kind="stats")) == 3
    for samples in (tree, opened):
        again = jk.from_model(model, samples)
        assert again.chains == (600, 500)
        np.testing.assert_array_equal(again.weights, posterior.weights)
        np.testing.assert_array_equal(again.draws["draw"], posterior.draws["draw"])
    tree["posterior"].attrs["jaxkint_format"] = 2
    with pytest.raises(ValueError, match="format 2.*Upgrade"):
        jk.from_model(model, tree)


def test_weights_and_ratios_are_saved(rng, tmp_path):
    x = rng.normal(0, 1.3, 1500)
    first = jk.from_draws(x, normal, log_weights=x**2 / 3.38 - x**2 / 2).reweight(x / 2)
    tree = saved(first, tmp_path)
    again = jk.from_draws(tree, lambda p: normal(p["x"]))
    np.testing.assert_allclose(again.weights, first.weights, rtol=1e-6)
    assert first.weights @ x == close(0.5, abs=2e-3)
    copies = np.ravel(tree["posterior"]["x"])[:, None] == np.ravel(tree["resampled"]["x"])
    np.testing.assert_allclose(copies.sum(1), len(x) * first.weights, atol=1)
    with pytest.raises(ValueError, match="whole tree"):
        jk.from_draws(tree["posterior"], lambda p: normal(p["x"]))


def test_labelled_axes_reach_the_summary_and_the_file(rng, tmp_path):
    x = rng.normal(size=(2, 800, 2))
    draws = xr.Dataset({"effect": (("chain", "draw", "side"), x)}, {"side": ["north", "south"]})
    posterior = jk.from_draws(draws, lambda p: normal(p["effect"]), smooth=False)
    assert list(posterior.summary().index) == ["effect[north]", "effect[south]"]
    south = saved(posterior, tmp_path)["posterior"]["effect"].sel(side="south")
    np.testing.assert_array_equal(south, x[..., 1])
    np.testing.assert_allclose(posterior.expect("effect").value, 0, atol=1e-6)


def test_format_1_opens_whole():
    with xr.open_datatree(STORED / "format_1.nc") as tree:
        posterior, summary = jk.from_model(model, tree), tree["summary"].load()
    assert posterior.chains == (120, 80) and set(posterior.draws) == {"prior/rate", "draw"}
    # The draws were importance weighted, and then reweighted by the rate: Gamma(9, 5).
    assert covers(posterior.expect(lambda s: s["prior/rate"]), 9 / 5)
    np.testing.assert_allclose(posterior.summary()["plain_mean"], summary["plain_mean"], rtol=1e-5)
    assert posterior.log_evidence().value == close(summary.attrs["log_evidence"], abs=0.01)


def test_a_posterior_pickles_with_its_density(rng):
    x, centre = rng.gamma(3, size=1500), 0.0
    first = jk.from_draws(x, lambda t: 2 * jnp.log(t) - t + centre, bounds=(0, None), smooth=False)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).log_evidence(3).value)"
    run = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(first), capture_output=True
    )
    assert float(run.stdout) == first.log_evidence(3).value != first.log_evidence().value


def test_a_posterior_pickles_without_a_density_that_cannot(posterior, rng):
    assert (
        pickle.loads(pickle.dumps(posterior)).log_evidence(1).value
        == posterior.log_evidence(1).value
    )
    lock = threading.Lock()
    first = jk.from_draws(rng.normal(size=1500), lambda t: normal(t) + lock.locked(), smooth=False)
    again = pickle.loads(pickle.dumps(first))
    assert again.log_evidence(3).value == first.log_evidence().value
    assert again.expect(jnp.cos).value == first.expect(jnp.cos).value


def test_an_interval_has_students_width():
    estimate = jk.Estimate(np.float64(10), np.float64(2), jk.Status(np.int32(0)), 15)
    np.testing.assert_allclose(estimate.interval(), [10 - 2 * 2.13145, 10 + 2 * 2.13145], 1e-6)
    np.testing.assert_allclose(estimate.interval(0.5)[1], 10 + 2 * 0.6912, 1e-5)
