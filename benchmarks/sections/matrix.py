"""Every model, task and solver that go together, through every interface."""

import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import product
from statistics import median
from typing import Any, NamedTuple

from benchmarks import simulated
from benchmarks.bench import Bench
from benchmarks.jobs.ours.matrix import TASKS, Case, Timing
from benchmarks.simulated import ML_1M_IDS
from benchmarks.split import Split, spread
from benchmarks.sweeps import span
from benchmarks.table import Row, Rows, duration, failure, surviving
from jaxfm import ALS, FFM, FM, NUTS, SGD, DeepFM, Gibbs, XDeepFM
from jaxfm.workflow.settings import settle

HEAD = "Work; peer or floor", "Large: worst; median", "Tiny: worst; median"
PASSES = 3
MODELS = FM(16), FFM(4), DeepFM(16), XDeepFM(16)
SOLVERS = Gibbs(warmup=0, draws=10), NUTS(warmup=10, draws=10), ALS(sweeps=PASSES), SGD(epochs=PASSES)
SIZES = {"tiny": (500, (30, 20), 100), "large": (100_000, ML_1M_IDS, 20_000)}
NETWORK_RANKING_ROWS = 2000  # each choice costs a network over a hundred passes


class Entry(NamedTuple):
    ratio: float
    case: str
    seconds: float


Groups = dict[str, dict[str, list[Entry]]]  # by work, and then by size


def matrix(bench: Bench) -> Rows:
    """Every model, task and solver, through every interface.

    Two ids: 500 rows and 100 to predict ("tiny"), or 100,000 and 20,000 ("large", without NUTS). A fit is 10
    draws or 3 passes, a list is for 50 queries, and an update of 100 rows. Times leave out compiling, and the
    command's start. A ratio is the peer's or floor's time over jaxfm's.
    """
    groups: Groups = defaultdict(lambda: {size: [] for size in SIZES})
    for size, model in product(["tiny"] if bench.quick else SIZES, MODELS):
        yield from surviving(f"{size} {type(model).__name__}", _measure(bench, size, model, groups))
    for measure, found in groups.items():
        ratio = min(found["large"] or found["tiny"]).ratio
        yield Row(measure, _summary(found["large"]), _summary(found["tiny"]), ratio=ratio)


def _summary(entries: list[Entry]) -> str:
    if not entries:
        return ""
    worst, middle = min(entries), median(entry.ratio for entry in entries)
    return f"{worst.ratio:.2g}× ({worst.case}, {duration(worst.seconds)}); {middle:.2g}×"


def _measure(bench: Bench, size: str, model: Any, groups: Groups) -> Rows:
    """Add a model's timings to `groups`, and yield only the failures."""
    cases = {name: case for name, case in _cases(bench, size, model) if bench.wants(f"{size} {name}")}
    found = bench.ours("interfaces", cases=cases) if cases else {"timings": {}, "errors": {}}
    for name, error in found["errors"].items():
        yield failure(f"{size} {name}", error)
    for name, timings in found["timings"].items():
        notes = []
        for work, seconds, against, against_seconds in (Timing(*timing) for timing in timings):
            if work == "fit":
                against, against_seconds = _peer(bench, size, cases[name])
                work += " by NUTS" * isinstance(cases[name].solver, NUTS)
                work += " of a network" * (against == "LightFM" and isinstance(model, DeepFM | XDeepFM))
            notes.append(f"{work} {duration(seconds)}")
            if against:
                entry = Entry(against_seconds / seconds, name, seconds)
                groups[f"{work}; {against}"][size].append(entry)
                notes[-1] += f" ({entry.ratio:.2g}×)"
        print(f"{size} {name}: {'; '.join(notes)}", file=sys.stderr, flush=True)


def _cases(bench: Bench, size: str, model: Any) -> list[tuple[str, Case]]:
    cases = []
    for task, solver in product(TASKS, SOLVERS):
        if size == "large" and isinstance(solver, NUTS):
            continue
        split = _split(bench, size)
        if task == "Ranking(item)" and isinstance(model, DeepFM | XDeepFM):
            split = split.only(spread(len(split.y), NETWORK_RANKING_ROWS))
        with suppress(ValueError):  # They do not go together.
            settle(model, TASKS[task][0], solver)
            name = f"{type(model).__name__} {task} {type(solver).__name__}"
            cases.append((name, Case(model, task, solver, split)))
    return cases


@cache
def _split(bench: Bench, size: str) -> Split:
    rows, sizes, test_rows = SIZES[size]
    return simulated.ids(max(bench.size(rows), 500), sizes, test_rows)


def _peer(bench: Bench, size: str, case: Case) -> tuple[str, float]:
    """The peer that a user would pick, and its time for as many rows and passes."""
    if isinstance(case.solver, Gibbs | NUTS):
        name = "myFM" if case.task == "Regression" else "myFM's probit"
    elif case.task.startswith("Ranking"):
        name = "implicit" if isinstance(case.solver, ALS) else "LightFM"
    elif isinstance(case.solver, ALS):
        name = "cmfrec"
    else:
        name = {FM: "xLearn's FM", FFM: "xLearn's FFM"}.get(type(case.model))
        name = name or f"torchfm's {type(case.model).__name__}"
    return name, _peer_seconds(bench, size, name) * len(case.split.y) / len(_split(bench, size).y)


@cache
def _peer_seconds(bench: Bench, size: str, name: str) -> float:
    split = _split(bench, size)
    pairs = dict(zip(("user", "item"), split.train.values(), strict=True))
    choices = Split(pairs, split.y, {"user": pairs["user"][:1]}, pairs["item"][:1])
    labels = Split(split.train, split.y > 0, split.test, split.y_test > 0)
    descent = {"epochs": PASSES, "rate": 0.1, "penalty": 0.04}
    network = {
        "split": labels,
        "hidden": DeepFM.hidden,
        "dropout": DeepFM.dropout,
        "batch": 1024,
        "epochs": PASSES,
    }
    job, arguments = {
        "myFM": ("myfm", {"sweeps": span(SOLVERS[0])[1]}),
        "myFM's probit": ("myfm", {"split": labels, "sweeps": span(SOLVERS[0])[1]}),
        "implicit": ("implicit", {"split": choices, "alpha": 1, "penalty": 1, "sweeps": PASSES}),
        "LightFM": ("lightfm", {"split": choices, "epochs": PASSES}),
        "cmfrec": ("cmfrec", {"counts": (1, PASSES), "penalty": 10.0, "use_cg": True}),
        "xLearn's FM": ("xlearn", descent),
        "xLearn's FFM": ("xlearn", descent | {"rank": 4, "by_field": True}),
        "torchfm's DeepFM": ("torchfm", network | {"cin": ()}),
        "torchfm's XDeepFM": ("torchfm", network | {"cin": XDeepFM.cin}),
    }[name]
    found = bench.peer(job, **{"split": split, "rank": 16} | arguments)
    return found["times"][-1] if "times" in found else found["seconds"]
