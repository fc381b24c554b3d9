"""Taking in rows after a fit."""

from functools import partial, reduce
from typing import Any

import numpy as np

import jaxfm
from benchmarks.jobs.meters import timed
from benchmarks.jobs.ours.fitting import coverage
from benchmarks.jobs.ours.inputs import as_input, fitter
from benchmarks.split import Split, take, turns


def updated(
    split: Split, stage: np.ndarray, level: float = 0, singles: int = 0, **options: Any
) -> dict[str, Any]:
    """Predict the test rows before any update, after one of all the later rows, and after one a stage.

    Args:
        split: the rows.
        stage: for each training row, 0 if the fit has it, and else the number of its update.
        level: that of an interval whose coverage to find before any update.
        singles: the number of users whose later rows to time as updates of their own, after one to warm up.
        options: for `fitter`.
    """
    fitted, test = fitter(split.only(stage == 0), **options)(), as_input(split.test)

    def update(model: jaxfm.Fitted, rows: np.ndarray) -> jaxfm.Fitted:
        return jaxfm.update(model, take(split.train, rows), split.y[rows])

    models = {"before": fitted, "at once": update(fitted, stage > 0)}
    stages = [stage == at for at in np.unique(stage)[1:]]
    models["in stages"] = reduce(update, stages, fitted) if len(stages) > 1 else models["at once"]
    found = {name: jaxfm.predict(model, test) for name, model in models.items()}
    if level:
        found["coverage"] = coverage(fitted, split, level)
    if singles:
        later, times = np.flatnonzero(stage), []
        users = split.train["user"][later]
        for user in np.unique(users)[: singles + 1]:
            fitted, seconds, *_ = timed(partial(update, fitted, later[users == user]))
            times.append(seconds)
        found["one user"] = float(np.median(times[1:]))
    return found


def online(split: Split, by: str, limit: float, **options: Any) -> dict[str, Any]:
    """Predict the first test row of every id in `by`, update with them, and so on for `limit` seconds."""
    fitted, turn = fitter(split, **options)(), turns(split.test[by])
    before, prediction = jaxfm.predict(fitted, split.test), np.full(len(turn), np.nan)
    spent, rounds = 0.0, 0

    def advance(model: jaxfm.Fitted, rows: np.ndarray) -> jaxfm.Fitted:
        X = take(split.test, rows)
        prediction[rows] = jaxfm.predict(model, X)
        return jaxfm.update(model, X, split.y_test[rows])

    while rounds <= turn.max() and spent < limit:
        fitted, seconds, *_ = timed(partial(advance, fitted, turn == rounds))
        spent, rounds = spent + seconds, rounds + 1
    return {"before": before, "prediction": prediction, "rounds": rounds, "seconds": spent}
