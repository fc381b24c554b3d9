"""Files saved in each format must open, whole, in every later release. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors

import jaxfm

FOLDER = Path(__file__).parent / "fixtures"
NAMES = {
    1: ["gibbs-ordinal-table", "gibbs-regression-matrix", "sgd-binary-table"],
    2: [
        *("gibbs-side-updated", "nuts-binary", "als-regression-shifted", "sgd-buckets-rare-bins"),
        *("als-ranking-lookup", "sgd-ranking-softmax", "sgd-ranking-group"),
        *("ffm", "deepfm", "xdeepfm", "given-ffm-draws"),
    ],
}


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in NAMES for name in NAMES[version]]
)
def test_a_saved_model_predicts_as_it_did(version, name):
    path = FOLDER / f"{name}.safetensors"
    with safetensors.safe_open(path, "np") as file:
        assert json.loads(file.metadata()["jaxfm"])["format"] == version
    case, fitted = json.loads(path.with_suffix(".json").read_text()), jaxfm.load(path)
    np.testing.assert_allclose(jaxfm.predict(fitted, case["X"]), case["predict"], rtol=0, atol=1e-4)
    if fitted.is_posterior:
        np.testing.assert_allclose(jaxfm.interval(fitted, case["X"]), case["interval"], atol=1e-3)
    if "queries" in case:
        items, scores = jaxfm.recommend(fitted, case["queries"], k=2)
        assert items.tolist() == case["items"]
        np.testing.assert_allclose(scores, case["scores"], atol=1e-4)
