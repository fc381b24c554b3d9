"""An exported scorer gives what `predict` gives."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxfm

FOLDER = Path(__file__).parent / "fixtures"
QUICK = ["als-regression-shifted", "gibbs-ordinal-table", "ffm"]
SLOW = sorted({path.stem for path in FOLDER.glob("*.safetensors")} - set(QUICK))


@cache
def case(name):
    """A saved model, its scorer, and rows that hold an unseen id."""
    fitted = jaxfm.load(FOLDER / f"{name}.safetensors")
    return fitted, jaxfm.export_scorer(fitted), json.loads((FOLDER / f"{name}.json").read_text())["X"]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_scorer_predicts(name):
    fitted, scorer, X = case(name)
    assert scorer.platforms == ("cpu", "cuda", "tpu")
    assert_allclose(scorer.call(*jaxfm.scorer_rows(fitted, X)), jaxfm.predict(fitted, X), rtol=0, atol=2e-5)


def test_a_scorer_has_what_an_update_learned():
    fitted, _, X = case("als-regression-shifted")
    newer = jaxfm.update(fitted, X, [1e6 + 3] * 3)
    found = np.asarray(jaxfm.export_scorer(newer).call(*jaxfm.scorer_rows(newer, X)))
    assert_allclose(found, jaxfm.predict(newer, X), rtol=0, atol=2e-5)
    assert (found > jaxfm.predict(fitted, X) + 0.1).all()


def test_rows_that_lost_an_unseen_id_or_are_out_of_range_give_nan():
    fitted, scorer, X = case("als-regression-shifted")
    index, value = map(np.array, jaxfm.encode(fitted.encoder, X))
    assert_allclose(scorer.call(index, value), [*jaxfm.predict(fitted, X)[:2], np.nan], rtol=0, atol=2e-5)
    index[0, 0], index[1, 0] = fitted.encoder.n_features + fitted.encoder.n_fields, -2
    assert np.isnan(np.asarray(scorer.call(index, value))).all()


SERVER = """
import sys, jax, numpy as np
scorer = jax.export.deserialize(bytearray(open("scorer", "rb").read()))
np.save("found", scorer.call(np.load("index.npy"), np.load("value.npy")))
assert "jaxfm" not in sys.modules
"""


def test_a_serialised_scorer_runs_without_jaxfm_on_rows_of_another_shape(tmp_path):
    fitted, scorer, X = case("als-regression-shifted")
    (tmp_path / "scorer").write_bytes(scorer.serialize())
    index, value = (np.tile(part, (5, 1)) for part in jaxfm.scorer_rows(fitted, X))
    np.save(tmp_path / "index", np.pad(index, [(0, 0), (1, 1)], constant_values=-1))
    np.save(tmp_path / "value", np.pad(value, [(0, 0), (1, 1)]))
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "found.npy"), np.tile(jaxfm.predict(fitted, X), 5), rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("ignore:Most of column")
def test_an_amount_that_was_always_zero_adds_nothing_to_a_field_aware_score():
    table = {"user": ["ann", "bo", "cy"], "idle": [0.0] * 3, "price": [0.5, 1.5, 4.0]}
    encoder, rng = jaxfm.encoder(table, columns={"idle": jaxfm.Number()}), np.random.default_rng(0)
    params = jaxfm.init(jax.random.key(0), jaxfm.FFM(2), 5, [0, 0, 0, 1, 2], scale=1)
    fitted = jaxfm.from_params(params._replace(linear=rng.normal(size=5)), encoder)
    later, expected = table | {"idle": [3.0, -1.0, 0.0]}, jaxfm.predict(fitted, table)
    assert (jaxfm.scorer_rows(fitted, later).index >= encoder.n_features).any()
    assert_allclose(jaxfm.predict(fitted, later), expected, atol=1e-6)
    assert_allclose(jaxfm.export_scorer(fitted).call(*jaxfm.scorer_rows(fitted, later)), expected, atol=1e-5)
