"""xLearn and scikit-learn on click logs."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.jobs.peers.common import time_of
from benchmarks.machine import CORES
from benchmarks.split import Split


def xlearn_curve(
    train: Path, validation: Path, settings: dict[str, Any], test: Path | None = None
) -> dict[str, Any]:
    """Each epoch's validation loss. Given `test`, it stops early and predicts with its best epoch."""
    with TemporaryDirectory() as folder, TemporaryFile("w+") as printed:
        model, options = _xlearn(train, settings, folder)
        model.setValidate(str(validation))
        if not test:
            model.disableEarlyStop()
        os.dup2(printed.fileno(), 1)  # It reports its epochs nowhere else.
        seconds = time_of(model.fit, options, f"{folder}/model" if test else "none")
        printed.seek(0)
        epochs = np.array(re.findall(r"(?m)%.* \d+ +\S+ +(\S+) +([\d.]+)$", printed.read()), float)
        found = {"seconds": seconds, "losses": epochs[:, 0].tolist(), "step": float(np.median(epochs[:, 1]))}
        if test:
            model.setTest(str(test))
            model.setSigmoid()
            model.predict(f"{folder}/model", f"{folder}/prediction")
            found["prediction"] = np.loadtxt(f"{folder}/prediction")
    return found


def xlearn_fit(train: Path, settings: dict[str, Any]) -> dict[str, float]:
    """The time from text to a model in memory."""
    with TemporaryDirectory() as folder:
        model, options = _xlearn(train, settings, folder)
        model.setQuiet()
        return {"seconds": time_of(model.fit, options, "none")}


def logistic(split: Split) -> dict[str, Any]:
    """On log counts and one-hot ids, with the penalty chosen by cross-validation."""
    from sklearn import compose, impute, linear_model, model_selection, pipeline, preprocessing

    counts = pipeline.make_pipeline(
        preprocessing.FunctionTransformer(lambda X: np.log1p(X.clip(lower=0))),
        impute.SimpleImputer(add_indicator=True),
        preprocessing.StandardScaler(),
    )
    features = compose.make_column_transformer(
        (counts, compose.make_column_selector(dtype_include="number")),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore"),
    )
    search = model_selection.GridSearchCV(
        linear_model.LogisticRegression(max_iter=1000),
        {"C": np.geomspace(0.003, 1, 11)},
        scoring="neg_log_loss",
    )
    model = pipeline.make_pipeline(features, search).fit(pd.DataFrame(split.train), split.y)
    return {"prediction": model.predict_proba(pd.DataFrame(split.test))[:, 1], "C": search.best_params_["C"]}


def svmlight(path: Path) -> dict[str, float]:
    from sklearn.datasets import load_svmlight_file

    return {"seconds": min(time_of(load_svmlight_file, path) for _ in range(2))}


def _xlearn(train: Path, settings: dict[str, Any], folder: str) -> tuple[Any, dict[str, Any]]:
    """An FFM for a libffm file and else an FM, with its options. `settings` are xLearn's own, and "norm"."""
    from xlearn import create_ffm, create_fm

    Path(f"{train}.bin").unlink(missing_ok=True)  # its cache of an earlier reading
    model = create_ffm() if train.suffix == ".ffm" else create_fm()
    model.setTrain(str(train))
    options = settings | {"task": "binary", "nthread": CORES, "log": f"{folder}/log"}
    if not options.pop("norm"):
        model.disableNorm()
    return model, options
