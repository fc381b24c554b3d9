"""A new model, task or solver is one file and one import in its layer's `__init__.py`."""

import numpy as np
import pytest
import tiny
from extensions import FullBatch, FwFM, Poisson
from tiny import NEW_X, NEW_Y, X, Y

import jaxfm

COUNTS = [np.random.default_rng(0).poisson(np.exp(each["score"] / 2 + 0.5)) for each in (Y, NEW_Y)]


@pytest.mark.parametrize(
    ("layer", "value", "targets", "most_error"),
    [
        ("model", FwFM(), (Y["rating"], NEW_Y["rating"]), 0.6),
        pytest.param("task", Poisson(), COUNTS, 0.9, marks=pytest.mark.slow),
        ("solver", FullBatch(), (Y["rating"], NEW_Y["rating"]), 0.6),
    ],
)
def test_one_line_gives_it_the_whole_workflow(tmp_path, monkeypatch, layer, value, targets, most_error):
    y, new_y = targets
    options = {"solver": None, "validation": (NEW_X, new_y), layer: value}
    fitted = tiny.fit(X, y, checkpoint=tmp_path / "run", **options)
    assert jaxfm.evaluate(fitted, NEW_X, new_y)["rmse"] < most_error * new_y.std()
    items, scores = jaxfm.recommend(fitted, {"user": [3], "price": [0.5]}, k=1)
    best = jaxfm.predict(fitted, {"user": [3] * 6, "item": range(6), "price": [0.5] * 6})
    assert items[0, 0] == best.argmax() and scores[0, 0] == pytest.approx(best.max(), rel=1e-4)

    with pytest.raises(TypeError, match=f"jaxfm/{layer}s/__init__.py"):
        jaxfm.save(fitted, tmp_path / "model")
    monkeypatch.setattr(f"jaxfm.{layer}s.{type(value).__name__}", type(value), raising=False)
    jaxfm.save(fitted, tmp_path / "model")
    loaded = jaxfm.load(tmp_path / "model")
    assert getattr(loaded, layer) == value and type(value).__name__ in str(loaded)
    np.testing.assert_array_equal(jaxfm.predict(loaded, NEW_X), jaxfm.predict(fitted, NEW_X))


def test_solvers_that_know_nothing_of_a_task_refuse_it():
    with pytest.raises(ValueError, match=r"Gibbs cannot fit Poisson.*can: SGD\."):
        tiny.fit(X, COUNTS[0], task=Poisson())
