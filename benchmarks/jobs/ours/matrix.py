"""Everything that one model, task and solver can do, through each interface, with a floor for each."""

import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from pyarrow import csv

import jaxfm
import jaxfm.cli
from benchmarks.jobs.meters import timed
from benchmarks.jobs.ours.fitting import run_kernel
from benchmarks.split import Split, take
from jaxfm.sklearn import FMClassifier, FMRegressor

QUERIES = 50
NEW_ROWS = 100
ESTIMATORS = {"Regression": FMRegressor, "Binary": FMClassifier}
TASKS = {  # each with its flags at the command line
    "Regression": (jaxfm.Regression(), "--task regression --target y"),
    "Binary": (jaxfm.Binary(), "--task binary --target y"),
    "Ordinal": (jaxfm.Ordinal(), "--task ordinal --target y"),
    "Ranking(item)": (jaxfm.Ranking(item="id1"), "--task ranking --item id1 --ignore y"),
    "Ranking(group)": (jaxfm.Ranking(group="id0"), "--task ranking --group id0 --target y"),
}


class Case(NamedTuple):
    model: Any
    task: str
    solver: Any
    split: Split


class Timing(NamedTuple):
    work: str
    seconds: float
    floor: str = ""
    floor_seconds: float = 0


def interfaces(cases: dict[str, Case]) -> dict[str, Any]:
    """The timings of each case, and the errors of those that failed. One process lets them share code."""
    timings, errors = {name: [] for name in cases}, {}
    for name, case in cases.items():
        try:
            with TemporaryDirectory() as folder:
                for timing in _Trial(case, Path(folder)).timings():
                    timings[name].append(tuple(timing))
        except Exception:
            errors[name] = traceback.format_exc()
    return {"timings": timings, "errors": errors}


def once(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """The time of a call, without compiling."""
    run = timed(partial(work, *arguments, **options))
    return run.seconds - run.compiling


def warm(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """The least time of two calls, or of up to ten short ones."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.05):
        times.append(once(work, *arguments, **options))
    return min(times)


class _Trial:
    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self.folder = case, folder
        self.task, self.flags = TASKS[case.task]
        self.X, self.test = pd.DataFrame(case.split.train), pd.DataFrame(case.split.test)
        self.y = _labels(case.task, case.split.y)
        self.queries = self.test[["id0"]][:QUERIES]
        self.settings = {"model": case.model, "solver": case.solver, "categorical": list(self.X)}
        self.fit = partial(jaxfm.fit, self.X, self.y, task=self.task, **self.settings)
        self.fitted, self.cold, compiling, _ = timed(self.fit)
        # NUTS compiles for every fit, which is too slow to repeat.
        self.refits = not isinstance(case.solver, jaxfm.NUTS)
        self.seconds = {"fit": once(self.fit) if self.refits else self.cold - compiling}

    def timings(self) -> Iterator[Timing]:
        yield Timing("first fit", self.cold)
        yield Timing("fit", self.seconds["fit"])
        for timing in self._functions():
            self.seconds[timing.work] = timing.seconds
            yield timing
        yield from self._command()
        if self.refits and self.case.task in ESTIMATORS:
            yield from self._estimator()
        if isinstance(self.case.solver, jaxfm.Gibbs):
            yield self._kernel()

    def _functions(self) -> Iterator[Timing]:
        fitted, path = self.fitted, self.folder / "model"
        rows = jax.device_put(jaxfm.encode(fitted.encoder, self.test))
        scoring, predicting = warm(_mean_score, fitted.params, rows), warm(jaxfm.predict, fitted, self.test)
        yield Timing("predict", predicting, "jitted `score`", scoring)
        if fitted.is_posterior:
            yield Timing("interval", warm(jaxfm.interval, fitted, self.test), "`predict`", predicting)
        listing, items = warm(jaxfm.recommend, fitted, self.queries, item="id1"), self.X.id1.nunique()
        if isinstance(fitted.model, jaxfm.FM):
            tables = (
                np.ones((count, fitted.n_draws * fitted.model.rank), "f4") for count in (QUERIES, items)
            )
            yield Timing("recommend", listing, "NumPy's product and top 10", warm(_top_ten, *tables))
        else:
            pairs = len(self.queries) * items / len(self.test)
            yield Timing("recommend, pair by pair", listing, "jitted `score`", scoring * pairs)
        if isinstance(fitted.model, jaxfm.FM) and self.case.task != "Ranking(group)":
            new, y = (
                take(self.case.split.train, slice(NEW_ROWS)),
                None if self.y is None else self.y[:NEW_ROWS],
            )
            yield Timing("update", warm(jaxfm.update, fitted, new, y), "a refit", self.seconds["fit"])
        saving = warm(jaxfm.save, fitted, path)
        yield Timing("save", saving, "a raw write", warm(_write, self.folder / "raw", path.read_bytes()))
        yield Timing("load", warm(jaxfm.load, path), "a raw read", warm(path.read_bytes))

    def _command(self) -> Iterator[Timing]:
        model, solver, path, seconds = self.case.model, self.case.solver, self.folder / "model", self.seconds
        flags = f"{self.flags} --model {type(model).__name__.lower()} --rank {model.rank} --quiet"
        flags += f" --categorical id0,id1 --solver {type(solver).__name__.lower()}"
        for name in ("warmup", "draws", "sweeps", "epochs"):
            flags += f" --{name} {getattr(solver, name)}" if hasattr(solver, name) else ""
        listing = seconds.get("recommend") or seconds["recommend, pair by pair"]
        calls = [("fit", "fit", self.X.assign(y=0 if self.y is None else self.y), flags)] * self.refits
        calls += [
            ("predict", "predict", self.test, ""),
            ("recommend", "recommend", self.queries, "--item id1"),
        ]
        calls += [("interval", "predict", self.test, "--interval 0.9")] * self.fitted.is_posterior
        floors = {
            "fit": seconds["fit"] + seconds["save"],
            "predict": seconds["load"] + seconds["predict"],
            "recommend": seconds["load"] + listing,
            "interval": seconds["load"] + seconds["predict"] + seconds.get("interval", 0),
        }
        for work, verb, table, options in calls:
            file = self.folder / "rows.csv"
            table.to_csv(file, index=False)
            files = [file, "--out", path] if verb == "fit" else [path, file, "--out", self.folder / "out.csv"]
            took = (once if verb == "fit" else warm)(_run_command, [verb, *map(str, files), *options.split()])
            yield Timing(f"command's {work}", took, "functions", floors[work] + warm(csv.read_csv, file))

    def _estimator(self) -> Iterator[Timing]:
        estimator, seconds = ESTIMATORS[self.case.task](**self.settings), self.seconds
        yield Timing("estimator's fit", once(estimator.fit, self.X, self.y), "functions", seconds["fit"])
        yield Timing(
            "estimator's predict", warm(estimator.predict, self.test), "functions", seconds["predict"]
        )
        if self.fitted.is_posterior and self.case.task == "Regression":
            took = warm(estimator.predict, self.test, return_std=True)
            yield Timing("estimator's return_std", took, "functions", seconds["interval"])

    def _kernel(self) -> Timing:
        split, solver, task = replace(self.case.split, y=self.y), self.case.solver, self.fitted.task
        run = run_kernel(split, self.case.model, task, solver.warmup, solver.draws)
        return Timing("`GibbsKernel`", run.seconds - run.compiling, "functions", self.seconds["fit"])


def _labels(task: str, y: np.ndarray) -> np.ndarray | None:
    grades = np.digitize(y, [-1.5, -0.5, 0.5, 1.5])
    return {"Regression": y, "Binary": (y > 0).astype(int), "Ranking(item)": None}.get(task, grades)


@jax.jit
def _mean_score(draws: Any, rows: jaxfm.Rows) -> jax.Array:
    return jax.lax.map(lambda params: jax.vmap(jaxfm.score, (None, 0))(params, rows), draws).mean(0)


def _top_ten(queries: np.ndarray, items: np.ndarray) -> np.ndarray:
    return np.argpartition(queries @ items.T, -10)[:, -10:]


def _write(path: Path, content: bytes) -> None:
    with path.open("wb", buffering=0) as file:
        file.write(content)
        os.fsync(file.fileno())


def _run_command(arguments: list[str]) -> None:
    if status := jaxfm.cli.main(arguments):
        raise RuntimeError(f"jaxfm {' '.join(arguments)} ended with status {status}")
