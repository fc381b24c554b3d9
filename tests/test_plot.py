import io
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.special import expit
from test_diagnose import autoregressive, sampled
from test_interactions import made_up, planted

import jaxfm
from jaxfm import plot

matplotlib = pytest.importorskip("matplotlib")


def points(axes, series=0):
    return axes.containers[series].lines[0].get_xydata().T


def test_traces_show_each_chain_of_the_worst_row():
    probes = autoregressive(0, 2, 50, 9)
    probes[1, :, 4] += 5
    _, worst, noise = plot.traces(sampled(probes, noise_precision=np.full((2, 50), 4.0))).axes
    np.testing.assert_allclose([line.get_ydata() for line in worst.lines], probes[..., 4])
    assert (noise.lines[0].get_ydata() == 0.5).all()


def test_coverage_is_that_of_evaluate_even_when_clipped():
    table, fitted = planted()
    clipped = replace(
        fitted, units=fitted.task.fixed_target(fitted.units.shift, fitted.units.scale, (30, 70))
    )
    for model, y in ((fitted, table["y"]), (clipped, table["y"].clip(30, 75))):
        level, covered = points(plot.calibration(model, table, y).axes[0])
        assert covered[level == 0.9] == pytest.approx(jaxfm.evaluate(model, table, y)["coverage"], abs=0.002)


def test_reliability_tells_an_honest_model_from_an_overconfident_one():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 1))
    y = (rng.random(6000) < expit(X[:, 0])).astype(int)
    errors = []
    for slope in (1.0, 3.0):
        params = jaxfm.FMParams(0.0, np.array([slope]), np.zeros((1, 0)))
        figure = plot.calibration(jaxfm.from_params(params, task=jaxfm.Binary()), X, y)
        errors.append(np.abs(np.subtract(*points(figure.axes[0]))).max())
    assert errors[0] < 0.07 and errors[1] > 0.15


def test_the_learning_curve_shows_each_chains_rmse():
    _, fitted = planted()
    lines = plot.learning_curve(fitted).axes[0].lines
    assert len(lines) == 2
    np.testing.assert_allclose(
        np.concatenate([line.get_ydata() for line in lines]) ** 2, fitted.trace["loss"]
    )


def test_the_validation_curve_is_the_last_chains():
    _, fitted = planted()
    judged = replace(fitted, trace={**fitted.trace, "validation_loss": 4.0 ** fitted.trace["chain"]})
    assert set(plot.learning_curve(judged).axes[0].lines[-1].get_ydata()) == {2}


def test_field_strength_peaks_at_the_planted_pair():
    axes = plot.field_strength(planted()[1]).axes[0]
    cells = axes.images[0].get_array()
    row, column = np.unravel_index(cells.argmax(), cells.shape)
    assert (axes.get_xticklabels()[column].get_text(), axes.get_yticklabels()[row].get_text()) == ("a", "b")


def test_the_map_keeps_distances_between_pair_weights_however_the_draws_turn():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(14, 2))
    turned = factors @ np.linalg.qr(rng.normal(size=(20, 2, 2)))[0]
    params = jaxfm.FMParams(np.zeros(20), np.zeros((20, 14)), turned)
    figure = plot.embeddings(jaxfm.from_params(params, made_up().encoder), "user")
    users, items, amounts = np.split(factors, [7, 12])
    partners = np.vstack([(items - items.mean(0)) / 5**0.5, amounts / 2**0.5])
    distances = pdist(figure.axes[0].collections[0].get_offsets())
    np.testing.assert_allclose(np.sort(distances), np.sort(pdist(users @ partners.T)), rtol=1e-4)


def test_names_are_plain_text_and_no_setting_changes():
    names, before = [r"$\bad{$", r"_$\worse{$"], matplotlib.rcParams.copy()
    table = {names[0]: names, names[1]: names}
    params = {"bias": 0, "linear": np.zeros(4), "factors": np.arange(4.0)[:, None], "cutpoints": np.zeros(1)}
    fitted = jaxfm.from_params(params, jaxfm.encoder(table), jaxfm.Ordinal(labels=names))
    figures = plot.embeddings(fitted), plot.field_strength(fitted), plot.calibration(fitted, table, names)
    for figure in figures:
        figure.savefig(io.BytesIO(), dpi=30)
        assert set(names) <= {text.get_text() for text in figure.findobj(matplotlib.text.Text)}
    assert matplotlib.rcParams.copy() == before


def test_mistakes_are_refused(monkeypatch):
    point, row = made_up(draws=1), {"user": [0], "item": [0], "price": [0.5], "age": [0.5]}
    with pytest.raises(ValueError, match="needs a posterior"):
        plot.traces(point)
    with pytest.raises(ValueError, match="needs a posterior"):
        plot.calibration(point, row, [1.0])
    with pytest.raises(ValueError, match="needs the losses"):
        plot.learning_curve(point)
    with pytest.raises(ValueError, match="one of 'user', 'item'"):
        plot.embeddings(point, "film")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot.field_strength(point)
