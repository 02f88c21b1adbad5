"""The map, the features, the calibration and the bridge, each against a direct formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from scipy import signal, special, stats

import jaxkint as jk
from jaxkint.loops import take
from jaxkint.posterior.bridge import bridge
from jaxkint.posterior.clustering import find_modes
from jaxkint.posterior.features import shared_features
from jaxkint.posterior.jumps import score_defect
from jaxkint.posterior.mode import evaluated
from jaxkint.posterior.stein import fit_control_variate
from jaxkint.posterior.transport.layer import normal_log_density
from jaxkint.posterior.transport.start import Rotation, start_layer
from jaxkint.posterior.transport.tail_points import tail_points
from jaxkint.posterior.transport.train import ScoredDraws
from jaxkint.results.replicates import REPLICATES, SEGMENTS, Replicated, combine, replicated_mean
from jaxkint.weights.calibration import calibrate


@pytest.mark.parametrize("d", [1, 2, 11, 70])
def test_a_layer_agrees_with_automatic_differentiation(d, rng, double):
    x = rng.normal(size=(d, 512)) + rng.normal(size=512)
    layer = start_layer(x, None, Rotation.PRINCIPAL)
    size = 0.3 / np.sqrt(10 + d)
    warp = jax.tree.map(lambda a: a + size * rng.normal(size=a.shape), layer.warp)
    layer, x = layer._replace(warp=warp), x[:, :3]
    found = layer.forward(x)

    @jax.jit
    def derivatives(x):
        def log_q(x):
            found = layer.forward(x)
            return jnp.sum(normal_log_density(found.z) + found.log_determinant)

        return jax.grad(log_q)(x), jax.jacfwd(lambda x: layer.forward(x).z[:, 0])(x)[..., 0]

    scores, jacobian = derivatives(x)
    assert found.log_determinant[0] == close(np.linalg.slogdet(jacobian)[1], abs=1e-4)
    np.testing.assert_allclose(layer.affine.pull(found.pull(-found.z)), scores, 1e-5, 1e-5)
    np.testing.assert_allclose(layer.inverse(found.z), x, atol=1e-4)
    other = rng.normal(size=x.shape)
    np.testing.assert_allclose(found.push(found.pull(other)), other, atol=1e-2)


def test_every_shared_feature_has_mean_zero(rng):
    # Draws without weight serve as the kernels' centres, and a fine grid does the integrals.
    nodes = np.linspace(-11, 11, 1501)
    z = np.r_[rng.normal(size=50_000), nodes][None]
    weights = np.r_[np.zeros(50_000), special.softmax(-(nodes**2) / 2 + np.sin(nodes))]
    scores = np.cos(z) - z
    features, sizes = shared_features(z, scores, z, scores, np.ones((1, 1)), weights)
    assert sizes[-1] == len(features) - 1 == 46
    np.testing.assert_allclose(features**2 @ weights, 1)
    np.testing.assert_allclose(features[1:] @ weights, 0, atol=1e-9)


def test_a_scale_parameter_gives_features_of_mean_zero(rng):
    nodes, masses = np.polynomial.hermite_e.hermegauss(60)
    t, e = (a.ravel() for a in np.meshgrid(nodes, nodes))
    weights, turn = np.outer(masses, masses).ravel() / (2 * np.pi), np.array([[3, 4], [-4, 3]]) / 5
    x, scores = (
        np.stack([t, e * np.exp(t / 4)]),
        np.stack([(e * e - 1) / 4 - t, -e / np.exp(t / 4)]),
    )
    z, g = turn @ x, turn @ scores
    with_leader, without = (
        shared_features(z, g, x, scores, leader * turn.T[:1], weights)[0][:10] for leader in (1, 0)
    )
    np.testing.assert_allclose(with_leader[1:] @ weights, 0, atol=1e-9)

    def unexplained(features):
        return np.linalg.lstsq((features * weights**0.5).T, x[1] * weights**0.5, rcond=1e-9)[0]

    left = [(x[1] - unexplained(f) @ f) ** 2 @ weights for f in (with_leader, without)]
    assert left[0] < left[1] / 10


@pytest.mark.parametrize("kink", [0.0, -1.6])
def test_own_features_follow_a_step_and_have_mean_zero(kink):
    t = np.tile(stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000), (1, 2)).astype(np.float32)
    weights, step = np.full(t.size, 1 / t.size, np.float32), (t < kink).astype(np.float32)
    _, fitted = fit_control_variate(t, np.float32([kink]), -t, weights, step)
    assert fitted.mean(dtype=float) == close(0, abs=2e-5)
    assert np.std(step - fitted) < 0.02 * step.std()


def test_calibration_is_a_regression_with_held_out_residuals(rng):
    n = 4 * SEGMENTS
    features = np.r_[np.ones((1, n)), rng.normal(size=(5, n))]
    values, outermost = rng.normal(size=(1, n)) + features[1] ** 2, np.arange(n) < 4
    values[0, :4] += [3, -3, 3, -3]
    weighting, positive = calibrate(features, [2, 5], np.full(n, 1 / n), outermost)
    found = weighting.apply(values)
    for k, size in enumerate([2, 5]):

        def fit(kept, size=size):
            return np.linalg.lstsq(features[: size + 1, kept].T, values[0, kept])[0]

        whole, run = fit(slice(None))[0], np.arange(n) * REPLICATES // n
        moves = whole - np.array([fit(run != r)[0] for r in range(REPLICATES)])
        variance = (REPLICATES**2 / (REPLICATES - 1)) * moves.var()
        residuals = values[0] - fit(~outermost) @ features[: size + 1]
        tail = (np.linalg.pinv(features[: size + 1].T)[0] * residuals)[outermost]
        assert tail.sum() == close(whole - fit(~outermost)[0], rel=1e-9)
        squared = variance + moves.sum() ** 2 + abs(tail).sum() ** 2
        assert found.value[k, 0] == close(whole, rel=1e-9)
        assert found.stderr[k, 0] == close(np.sqrt(squared), rel=1e-7)
        np.testing.assert_allclose(features[1 : size + 1] @ positive[k], 0, atol=1e-6)


def test_calibrated_weights_stay_positive_when_the_features_ask_for_much(rng):
    n = 4 * SEGMENTS
    features = np.r_[np.ones((1, n)), rng.normal(0.7, size=(1, n))]
    weighting, positive = calibrate(features, [1], np.full(n, 1 / n), np.arange(n) < 1)
    assert weighting.maps[0, 0].min() < 0 == positive.min()
    assert positive[0] @ features[1] == close(0, abs=1e-4)


def test_the_bridge_finds_the_mass_and_the_mean_under_a_poor_law(rng):
    n, errors = 20 * SEGMENTS, []
    weights = np.full(n, 1 / n)
    for _ in range(200):
        x, proposed = rng.normal(1, size=n), rng.normal(size=(REPLICATES, 256))
        found = bridge(weights, x + 2, proposed[:, :64] + 2, np.ones_like(proposed))
        mean = found.correct(weights, x[None], x[None], proposed.reshape(1, -1))
        errors.append(
            [
                (found.log_mass.value - 2.5) / found.log_mass.stderr,
                *((mean.value - 1) / mean.stderr),
            ]
        )
    np.testing.assert_allclose(np.mean(errors, axis=0), 0, atol=0.25)
    np.testing.assert_allclose(np.std(errors, axis=0), 1, atol=0.2)


def test_the_bridge_counts_a_bump_that_only_the_draws_found(rng):
    weights, proposed = np.full(4800, 1 / 4800), np.zeros((REPLICATES, 256))
    at_draws = np.log(2) * (np.arange(4800) % 300 == 0)
    found = bridge(weights, at_draws, proposed, np.ones_like(proposed), count=256).log_mass
    assert found.stderr == close(-np.log1p(-1 / 600), rel=0.1)


def test_the_bridge_trusts_the_draws_no_more_than_their_number_allows(rng):
    weights, proposed = np.full(4800, 1 / 4800), 0.1 * rng.normal(size=(REPLICATES, 256))
    at_draws = 1e-3 * rng.normal(size=4800)
    found = bridge(weights, at_draws, proposed, np.ones_like(proposed), count=1024)
    ratio = np.exp(at_draws - found.log_mass.value)
    np.testing.assert_allclose(found.at_draws, 1.25 / (1 + 0.25 * ratio))


def test_tail_points_follow_the_longest_tail_along_its_ridge(rng):
    def evaluate(x):
        t, gap = x[0], x[1] - np.tanh(x[0])
        scores = np.stack([1 - np.exp(t) + gap / np.cosh(t) ** 2, -gap])
        return np.where(t > -15, t - np.exp(t) - gap**2 / 2, np.nan), scores

    t = np.log(rng.exponential(size=2048))
    x = np.stack([t, np.tanh(t) + rng.normal(size=2048)]).astype(np.float32)
    rows = ScoredDraws(x, *evaluate(x))
    found = tail_points(rows, evaluate, np.True_)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found[1:], evaluate(found[0])
    )
    past = found.points[0] < t.min()
    assert past.mean() > 0.3
    assert found.points[0].min() < -13
    # The regression alone would leave them about three standard deviations off the ridge.
    assert abs(found.scores[1, past].mean()) < 0.7
    assert tail_points(rows, evaluate, np.False_).points[0].min() >= x[0].min()


def test_estimates_combine_by_their_errors_unless_they_disagree(rng):
    n = 10 * SEGMENTS
    first, second = (replicated_mean(np.full(n, 1 / n), rng.normal(0, s, (500, n))) for s in (1, 2))
    both = combine(first, [second])
    assert both.value.std() == close(np.sqrt(0.8 / n), rel=0.1)
    assert np.std(both.value / both.stderr) == close(1.1, abs=0.1)
    wrong = Replicated(second.value + 1, second.errors / 100)
    guarded = combine(first, [wrong])
    np.testing.assert_array_equal(guarded.value, first.value)
    assert (guarded.stderr > 0.3).all()
    sound, near = (Replicated(0 * first.value + at, first.errors / 1000) for at in (0, 0.02))
    for trusted, other in [(sound, near), (near, sound)]:
        np.testing.assert_allclose(combine(first, [trusted, other]).value, trusted.value, atol=2e-4)


@pytest.mark.parametrize(
    ("values", "scores", "least", "most"),
    [
        (lambda x: -(x**2) / 2 - special.expit(3 * x), None, 0, 1e-9),
        (lambda x: -(x**2) / 2 - abs(x - 0.3), None, 0, 1e-9),
        (lambda x: -(x**2) / 2 + 0.02 * (x > 1), lambda x: -x, 0.01, 0.03),
        (lambda x: -(x**2) / 2 + 0.01 * x, lambda x: -x, 0.01, 0.1),
        (lambda x: np.where(x > -3.3, -(x**2) / 2, -np.inf), lambda x: -x, 0.004, 0.1),
    ],
    ids=["smooth", "kink", "jump", "hidden term", "wall"],
)
def test_the_defect_of_the_scores(values, scores, least, most, rng):
    def evaluate(x):
        slopes = (values(x + 1e-7) - values(x - 1e-7)) / 2e-7 if scores is None else scores(x)
        return values(x).sum(0), slopes

    x = np.clip(rng.normal(size=(1, 2000)), -3.2, 3.2)
    assert least <= score_defect(x, values(x).sum(0), evaluate) <= most


def test_rounding_in_one_corner_is_no_defect(rng):
    def evaluate(x):
        noise = 0.2 * (x[0] > 2.5) * rng.normal(size=x.shape[1])
        return noise - (x**2).sum(0) / 2, -x

    x = rng.normal(size=(12, 2000))
    assert score_defect(x, evaluate(x)[0], evaluate) < 1e-4


def test_a_clump_is_a_mode_only_if_the_density_dips_on_the_way_to_it(rng):
    far = np.array([0, 9.0])
    x = np.r_[rng.normal(size=(2000, 2)), far + rng.normal(size=(14, 2)) * [3, 0.01]]

    def one_peak(x):
        return stats.t(3).logpdf(x).sum(1)

    def two_peaks(x):
        return np.logaddexp(one_peak(x), stats.norm(far, [3, 0.01]).logpdf(x).sum(1) - 5)

    assert find_modes(x, one_peak(x))[0] is not None
    assert find_modes(x, one_peak(x), lambda x: (one_peak(x), None))[0] is None
    assert np.bincount(find_modes(x, two_peaks(x), lambda x: (two_peaks(x), None))[1]).min() == 14


def test_a_rare_wide_mode_round_a_narrow_one_is_kept(rng):
    x = rng.normal(size=(2000, 8)) * np.where(np.arange(2000) % 40, 1, 10)[:, None]

    def density(x):
        narrow, wide = (stats.norm(0, scale).logpdf(x).sum(1) for scale in (1, 10))
        return np.logaddexp(narrow, wide - np.log(39)), None

    assert np.bincount(find_modes(x, density(x)[0], density)[1]).min() == 50


def test_a_chain_that_lingers_in_a_tail_has_one_mode(rng):
    for _ in range(40):
        steps = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(1000, 3)), axis=0)
        x = stats.t(6).ppf(stats.norm.cdf(steps))
        assert find_modes(x, stats.t(6).logpdf(x).sum(1))[0] is None
    x[:15] += 30
    assert np.bincount(find_modes(x, stats.t(6).logpdf(x - 30 * (x > 20)).sum(1))[1]).min() == 15


def test_after_a_divergence_the_side_where_the_map_is_wrong_counts_as_unexplored(rng):
    posterior = jk.from_draws(rng.normal(size=(200, 2)), lambda x: -x @ x / 2, smooth=False)
    mode = take(posterior.fit.modes.mode, 0)
    placed, importance, at_new = mode.proposals
    new, shares = (evaluated(a, at_new.shape[1]) for a in (placed.x, importance))
    for own, others in zip([*mode.draws.x, *-mode.draws.x], [*new, *-new], strict=True):
        past = others > own.max()
        halved = at_new - np.log(2) * past.reshape(at_new.shape)
        proposals = mode.proposals._replace(at_new=halved)
        calm, rough = (mode._replace(diverged=np.bool_(k)).bridge(proposals) for k in (0, 1))
        added = (rough.missed[1] - calm.missed[1]).sum()
        assert added == close(shares @ past / shares.sum() / 2, rel=0.2)
