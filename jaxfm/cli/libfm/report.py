"""Each iteration's line and row of the log, and the running average of the test predictions."""

import math
import time
from typing import TextIO

import click
import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxfm.cli.libfm.data import Data
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.rescoring import Rescorer

MOST_TRAINING_ROWS = 10_000  # scoring all of them would cost a good part of a sweep
Values = Float[np.ndarray, " rows"]


def figures(task: str, prediction: Values, y: Values) -> dict[str, float]:
    """The first is the one that is printed."""
    if task == "c":
        return {"accuracy": float(np.mean((prediction >= 0.5) == y))}
    error = prediction - y
    return {"rmse": float(np.mean(error**2)) ** 0.5, "mae": float(np.abs(error).mean())}


class Report:
    """A `watch` for `fit`. `prediction` is the mean since `warmup`, or until then the latest one."""

    def __init__(self, task: str, data: Data, warmup: int, log: TextIO | None, quiet: bool) -> None:
        self.task = task
        self.data = data
        self.warmup = warmup
        self.log = log
        self.quiet = quiet
        count = len(data.train.y)
        self.sample = np.sort(np.random.default_rng(0).choice(count, min(count, MOST_TRAINING_ROWS), False))
        self.prediction = np.zeros(len(data.test.y))
        self.mean_of_all = np.zeros(len(data.test.y))
        self.rescorer: Rescorer | None = None
        self.iteration = 0
        self.resumed = time.perf_counter()

    def __call__(self, fitted: Fitted) -> None:
        paused = time.perf_counter()
        train, latest = np.split(self._predict(fitted), [len(self.sample)])
        self.prediction += (latest - self.prediction) / max(self.iteration + 1 - self.warmup, 1)
        row = figures(self.task, self.prediction, self.data.test.y)
        if not self.quiet:
            on_train = self._first(train, self.data.train.y[self.sample])
            click.echo(f"#Iter={self.iteration:3d}\tTrain={on_train:g}\tTest={next(iter(row.values())):g}")
        if self.log:
            row["time_pred"] = time.perf_counter() - paused
            row |= dict.fromkeys(("time_learn", "time_learn2", "time_learn4"), paused - self.resumed)
            row |= self._of_sampler(fitted, latest) if fitted.is_posterior else {}
            if not self.iteration:
                print(*row, sep="\t", file=self.log)
            print(*(f"{value:g}" for value in row.values()), sep="\t", file=self.log, flush=True)
        self.iteration += 1
        self.resumed = time.perf_counter()

    def _first(self, prediction: Values, y: Values) -> float:
        return next(iter(figures(self.task, prediction, y).values()))

    def _predict(self, fitted: Fitted) -> Values:
        """The sample of training rows and then the test rows."""
        if self.rescorer is None:
            X = self.data.train.X
            some = X[self.sample] if isinstance(X, csr_array) else X.take(self.sample)
            self.rescorer = Rescorer(fitted, [some, self.data.test.X])
        found = self.rescorer(fitted)
        if not math.isfinite(found.sum()):
            raise FloatingPointError(f"The scores overflow float32 in iteration {self.iteration}.")
        return found

    def _of_sampler(self, fitted: Fitted, latest: Values) -> dict[str, float]:
        self.mean_of_all += (latest - self.mean_of_all) / (self.iteration + 1)
        hyper = {name: np.asarray(part)[0] for name, part in fitted.hyper.items()}
        row = {"alpha": float(hyper.get("noise_precision", 1))}
        for name, values in (("this", latest), ("all", self.mean_of_all), ("all_but5", self.prediction)):
            row[f"{'acc' if self.task == 'c' else 'rmse'}_mcmc_{name}"] = self._first(
                values, self.data.test.y
            )
        for field, name in enumerate(fitted.encoder.field_names):
            group = self.data.group_of.get(name, field)
            places = [("w", f"[{group}]")] * fitted.model.linear
            places += [("v", f"[{group},{factor}]") for factor in range(fitted.model.rank)]
            for at, (kind, place) in enumerate(places):
                row[f"{kind}mu{place}"] = hyper["field_mean"][field, at]
                row[f"{kind}lambda{place}"] = hyper["field_precision"][field, at, at]
        return row
