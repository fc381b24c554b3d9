from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter
from test_interactions import made_up, planted

import jaxfm
from jaxfm.workflow.convergence import effective_size, rhat


def autoregressive(correlation, chains, draws, n, seed=0):
    noise = np.random.default_rng(seed).normal(size=(chains, draws + 100, n))
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis=1)[:, 100:]


def sampled(probes, trace=None, **hyper):
    """A posterior with these chains of scores and of hyperparameters."""
    chains, draws, _ = probes.shape
    fitted = made_up(chains * draws)
    return replace(
        fitted,
        solver=jaxfm.NUTS(draws=draws, chains=chains),
        probes=np.concatenate(probes),
        draws=fitted.draws._replace(hyper={name: np.concatenate(values) for name, values in hyper.items()}),
        trace=trace or {},
    )


def words(diagnosis):
    return " ".join(repr(diagnosis).split())


def test_the_effective_size_follows_theory():
    assert np.median(effective_size(autoregressive(0.8, 4, 1000, 20))) == pytest.approx(4000 / 9, rel=0.1)
    # The bulk alone would claim 19 times the draws.
    assert 500 < np.median(effective_size(autoregressive(-0.9, 4, 1000, 20))) < 4000


def test_rhat_sees_a_shift_a_spread_and_a_drift():
    draws = autoregressive(0, 2, 400, 4)
    draws[0, :, 1] += 2
    draws[0, :, 2] *= 5
    draws[:, :, 3] += np.linspace(0, 4, 400)
    assert rhat(draws)[0] < 1.01 and (rhat(draws)[1:] > 1.15).all()
    assert list(rhat(draws[:1]) > 1.15) == [False, False, False, True]


def test_constant_stuck_and_short_series():
    draws = np.full((2, 10, 2), 0.1)
    draws[1, :, 1] = 0.7
    assert list(rhat(draws)) == [1, np.inf]
    assert effective_size(draws)[0] == 20 and effective_size(draws)[1] < 10
    for figure in (rhat, effective_size):
        assert np.isnan(figure(draws[:, :3])).all()
        assert (figure(autoregressive(0, 1, 4, 50)) > 0).all()


def test_a_real_fit_converges_and_survives_saving(tmp_path):
    table, fitted = planted()
    jaxfm.save(fitted, tmp_path / "model")
    diagnosis = jaxfm.diagnose(jaxfm.load(tmp_path / "model"))
    assert repr(diagnosis) == repr(jaxfm.diagnose(fitted))
    assert (
        diagnosis.converged and "2 chains of 200" in words(diagnosis) and "One chain" not in words(diagnosis)
    )
    on_rows = jaxfm.diagnose(fitted, table).quantities["predictions"]
    np.testing.assert_allclose(on_rows.rhat, rhat(jaxfm.predict_draws(fitted, table).reshape(2, 200, -1)))


def test_an_unlucky_row_is_not_called_poor():
    diagnosis = jaxfm.diagnose(sampled(autoregressive(0.55, 1, 200, 256)))
    assert diagnosis.min_ess < 20 and diagnosis.converged
    assert "No sign of poor" in words(diagnosis) and "One chain cannot" in words(diagnosis)


def test_poor_predictions_get_advice():
    fitted = sampled(autoregressive(0.97, 2, 100, 256))
    assert not jaxfm.diagnose(fitted).converged and "draws to 400" in words(jaxfm.diagnose(fitted))
    assert "max_bytes" in words(jaxfm.diagnose(replace(fitted, solver=jaxfm.Gibbs(draws=300, chains=2))))


def test_one_stuck_row_is_enough():
    probes = autoregressive(0, 2, 100, 256)
    probes[0, :, 7] += 10
    assert not jaxfm.diagnose(sampled(probes)).converged


def test_slow_noise_is_told_apart():
    drifting = np.linspace(1, 2, 200).reshape(2, 100)
    diagnosis = jaxfm.diagnose(sampled(autoregressive(0, 2, 100, 256), noise_precision=drifting))
    assert diagnosis.converged and diagnosis.max_rhat == diagnosis.quantities["noise"].rhat[0] > 2
    assert "mixed well, but not the noise" in words(diagnosis)


def test_scores_may_drift_with_the_cut_points():
    drift = np.linspace(0, 50, 200).reshape(2, 100, 1)
    cuts = drift + np.arange(3) + 0.1 * autoregressive(0, 2, 100, 3, seed=1)
    diagnosis = jaxfm.diagnose(sampled(autoregressive(0, 2, 100, 20) + drift, cutpoints=cuts))
    assert diagnosis.max_rhat < 1.05 and len(diagnosis.quantities["cutpoint_gaps"].ess) == 2


def test_divergences_are_reported():
    diagnosis = jaxfm.diagnose(sampled(autoregressive(0, 1, 200, 5), {"diverging": np.arange(200) < 3}))
    assert not diagnosis.converged and "diverged in 3 of 200" in words(diagnosis)


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="needs a posterior"):
        jaxfm.diagnose(made_up(draws=1))
    with pytest.raises(ValueError, match="needs rows X"):
        jaxfm.diagnose(made_up())
    with pytest.raises(ValueError, match="no rows"):
        jaxfm.diagnose(made_up(), {"user": [], "item": [], "price": [], "age": []})
    with pytest.raises(ValueError, match="needs 4 draws"):
        jaxfm.diagnose(sampled(autoregressive(0, 4, 3, 5)))
