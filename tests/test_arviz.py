import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from test_diagnose import autoregressive, sampled
from test_interactions import planted

import jaxfm
from jaxfm.bayes.arviz import to_arviz
from jaxfm.workflow.convergence import effective_size, rhat


@pytest.fixture
def az():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Version 0.23 announces its successor on import.
        return pytest.importorskip("arviz")


@pytest.mark.parametrize("correlation", [-0.8, 0.0, 0.9])
@pytest.mark.parametrize(("chains", "draws"), [(1, 200), (4, 101), (2, 30)])
def test_rhat_and_effective_size_match_arviz(az, correlation, chains, draws):
    series = np.exp(autoregressive(correlation, chains, draws, 4))
    series[..., 0] = series[..., 0].round(1)
    each = np.moveaxis(series, 2, 0)
    sizes = [min(az.ess(one, method="bulk"), az.ess(one, method="tail", prob=(0.05, 0.95))) for one in each]
    np.testing.assert_allclose(effective_size(series), sizes, rtol=0.01)
    if chains > 1:  # ArviZ has no R-hat for one chain.
        np.testing.assert_allclose(rhat(series), [az.rhat(one) for one in each])


def test_the_groups_have_chains_and_draws(az):
    _, fitted = planted()
    data = to_arviz(fitted)
    assert set(data.posterior.data_vars) == {"score", "noise_sd", "field_strength"}
    assert dict(data.posterior["score"].sizes) == {"chain": 2, "draw": 200, "row": 256}
    assert float(data.posterior["noise_sd"].mean()) == pytest.approx(5, rel=0.1)
    assert float(data.posterior["field_strength"].sel(fields="a × b").mean()) == pytest.approx(30, rel=0.1)
    expected = jaxfm.diagnose(fitted).quantities["noise"].rhat
    np.testing.assert_allclose(az.rhat(data, var_names=["noise_sd"])["noise_sd"], expected)


def test_the_log_likelihood_is_in_the_targets_units_and_feeds_loo(az):
    table, fitted = planted()
    table = {name: values[:20] for name, values in table.items()}
    data = to_arviz(fitted, table, "y")
    score, noise = data.posterior["score"].values, data.posterior["noise_sd"].values
    expected = norm.logpdf(table["y"], score, noise[..., None])
    np.testing.assert_allclose(data.log_likelihood["y"], expected, atol=1e-3)
    np.testing.assert_allclose(data.observed_data["y"], table["y"])
    loo = az.loo(data)
    elpd = loo.elpd_loo if az.__version__.startswith("0.") else loo.elpd
    assert elpd == pytest.approx(expected.mean((0, 1)).sum(), abs=1)


def test_cut_points_and_divergences(az):
    trace = {"diverging": np.arange(20) == 13, "num_steps": np.arange(20)}
    fitted = sampled(autoregressive(0, 2, 10, 3), trace, cutpoints=np.tile([0, 1, 3], (2, 10, 1)))
    data = to_arviz(replace(fitted, units=jaxfm.Ordinal(labels=list("abcd")).fixed_target()))
    assert (data.posterior["cutpoint_gap"].sel(label="c") == 2).all()
    assert data.sample_stats["diverging"][1, 3] and data.sample_stats["n_steps"][1, 3] == 13
    with pytest.raises(ValueError, match="pass X too"):
        to_arviz(fitted, y=[1])


def test_a_missing_arviz_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[arviz\]"'):
        to_arviz(sampled(autoregressive(0, 1, 10, 3)))
