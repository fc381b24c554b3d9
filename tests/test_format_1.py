"""Files saved in format 1 must open, whole, in every later release. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxfm

FOLDER = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", ["gibbs-ordinal-table", "gibbs-regression-matrix", "sgd-binary-table"])
def test_a_saved_model_predicts_as_it_did(name):
    case, fitted = (
        json.loads((FOLDER / f"{name}.json").read_text()),
        jaxfm.load(FOLDER / f"{name}.safetensors"),
    )
    np.testing.assert_allclose(jaxfm.predict(fitted, case["X"]), case["predict"], atol=1e-4)
    if fitted.is_posterior:
        np.testing.assert_allclose(jaxfm.interval(fitted, case["X"]), case["interval"], atol=1e-3)
