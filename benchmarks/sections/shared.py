"""Slow runs that more than one section reads, made once."""

from functools import cache
from typing import Any

from benchmarks import datasets, sweeps
from benchmarks.bench import Bench, Result
from benchmarks.figures import rmse
from benchmarks.split import Split
from benchmarks.table import Rows, at_most, faster, labelled, parts
from jaxfm import FM

ML_1M_RMSE = 0.8325
ML_1M_PEERS = {
    # On MovieLens-100K this precision beat SMURFF's sampled and adaptive noise.
    "SMURFF": {"sweeps": 100, "precision": 1.5},
    "xLearn": {"epochs": 9, "rate": 0.1, "penalty": 0.04},
    "cmfrec": {"counts": (1, 3, 10), "penalty": 15.0, "use_cg": False},
}
PROBES = 2000  # the test rows whose draws are judged


@cache
def ml_1m(bench: Bench) -> Split:
    return bench.load(datasets.ml_1m)


@cache
def ml_1m_ours(bench: Bench, solver: Any) -> Result:
    return bench.fit(ml_1m(bench), solver, model=FM(32), watched=True)


@cache
def ml_1m_peer(bench: Bench, name: str) -> Result:
    return bench.peer(name.lower(), split=ml_1m(bench), rank=32, **ML_1M_PEERS[name])


@cache
def ml_1m_myfm(bench: Bench) -> Result:
    least = sweeps.span(bench.solver(sweeps.ML_1M_POSTERIOR))[1]
    most = max(least, bench.steps(300))
    return bench.peer(
        "myfm_until", split=ml_1m(bench), rank=32, rmse=ML_1M_RMSE, least=least, most=most, probes=PROBES
    )


@cache
def ml_1m_posterior(bench: Bench) -> Result:
    return bench.fit(ml_1m(bench), sweeps.ML_1M_POSTERIOR, model=FM(32), levels=(0.9,), probes=PROBES)


@cache
def ml_100k_posterior(bench: Bench) -> Result:
    return bench.fit(bench.load(datasets.ml_100k), model=FM(10), levels=(0.9,), probes=PROBES)


def race(split: Split, ours: Result, myfm: Result, target: float, times: float) -> Rows:
    """A cold fit against myFM's first sweep at the target RMSE."""
    at = next((sweep for sweep, error in enumerate(myfm["rmse"]) if error <= target), len(myfm["rmse"]) - 1)
    reached = f"myFM, {at + 1} sweeps: {myfm['rmse'][at]:.4f}"
    yield at_most(f"RMSE, {ours['steps']} sweeps", rmse(split, ours), target, reached)
    peer = labelled("myFM", myfm["rmse"][at] <= target)
    yield faster("Cold fit", ours["seconds"], peer, myfm["times"][at], times)
    yield parts(ours)
