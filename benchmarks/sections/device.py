"""Speed on whatever accelerator JAX has."""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import simulated
from benchmarks.bench import Bench
from benchmarks.simulated import FRAPPE_IDS, ML_1M_IDS, ML_10M_IDS, NETFLIX_IDS
from benchmarks.table import Row, Rows, duration, millions, surviving
from jaxfm import ALS, FM, SGD, Gibbs

CPU_SHARE = 0.01


def device(bench: Bench) -> Rows:
    """On JAX's default device.

    Times are medians once compiled. A Gibbs sweep includes copying its draw to the host. Posterior prediction
    is of a million rows with 20 draws, and includes encoding the table on the host; point prediction is
    `score` on rows that are on the device. The goals are for an H100, and a CPU gets a hundredth of the rows.
    """
    found = bench.ours("device", on_cpu=False)
    yield Row("Device", found["name"])
    is_judged = found["platform"] != "cpu" and bench.scale == 1 and not bench.quick
    if found["platform"] == "cpu":
        bench = replace(bench, scale=bench.scale * CPU_SHARE)
    for name, case in CASES.items():
        if bench.wants(name):
            for row in surviving(name, case(bench, name)):
                yield row if is_judged else row._replace(met=None)


def _solvers(bench: Bench, name: str, rows: int, sizes: tuple[int, ...], rank: int, **kind: Any) -> Rows:
    split = simulated.ids(bench.size(rows), sizes, bench.size(1_000_000), **kind)
    for solver in (Gibbs(warmup=0, draws=20), ALS(sweeps=5), SGD(epochs=5)):
        ours = bench.fit(split, solver, model=FM(rank), on_cpu=False)
        times = f"{duration(ours['step'])}, after {duration(ours['compiling'])} of compiling"
        yield Row(f"{name}, a pass of {type(solver).__name__}", times)
        if isinstance(solver, Gibbs):
            yield Row(f"{name}, rows × draws predicted a second", millions(ours["rate"]))


def _sweep(bench: Bench, name: str, rows: int, sizes: tuple[int, ...], rank: int, goal: float) -> Rows:
    split = simulated.ids(bench.size(rows), tuple(map(bench.size, sizes)))
    step = bench.fit(split, Gibbs(warmup=0, draws=4), model=FM(rank), on_cpu=False)["step"]
    yield Row(f"{name}, a pass of Gibbs", duration(step), "", f"≤ {duration(goal)}", step <= goal)


def _clicks(bench: Bench, name: str, goal: float) -> Rows:
    split = simulated.clicks(max(bench.size(4_000_000), 1000), max(bench.size(1_000_000), 1000))
    step = bench.fit(split, SGD(epochs=5), model=FM(16), fields=True, on_cpu=False)["step"]
    yield _rate(name, len(split.y) / step, goal)


def _scoring(bench: Bench, name: str, goal: float) -> Rows:
    found = bench.ours("scoring", on_cpu=False, rows=bench.size(20_000_000), sizes=ML_10M_IDS, rank=32)
    yield _rate(name, found["rate"], goal)


def _rate(name: str, rate: float, goal: float) -> Row:
    return Row(f"{name}, rows a second", millions(rate), "", f"≥ {millions(goal)}", rate >= goal)


CASES = {
    "MovieLens-1M's shape, rank 32": partial(_solvers, rows=900_000, sizes=ML_1M_IDS, rank=32),
    "Frappe's shape, rank 16": partial(_solvers, rows=202_000, sizes=FRAPPE_IDS, rank=16, positives=1 / 3),
    "MovieLens-10M's shape, rank 32": partial(_solvers, rows=10_000_000, sizes=ML_10M_IDS, rank=32),
    "MovieLens-10M's shape, rank 128": partial(_sweep, rows=10_000_000, sizes=ML_10M_IDS, rank=128, goal=0.1),
    "Netflix's shape, rank 64": partial(_sweep, rows=100_000_000, sizes=NETFLIX_IDS, rank=64, goal=0.5),
    "FM by SGD, 39 fields, rank 16": partial(_clicks, goal=20e6),
    "Point prediction, 2 fields, rank 32": partial(_scoring, goal=1000e6),
}
