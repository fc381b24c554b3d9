"""Slow runs that more than one section reads, made once."""

from functools import cache

from benchmarks import datasets, sweeps
from benchmarks.bench import Bench, Result
from benchmarks.figures import rmse
from benchmarks.split import Split
from benchmarks.table import Rows, at_most, faster, labelled, parts
from jaxfm import FM

ML_1M_RMSE = 0.8325
PROBES = 2000  # the test rows whose draws are judged


@cache
def ml_1m(bench: Bench) -> Split:
    return bench.load(datasets.ml_1m)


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
    yield faster("Cold fit", ours["seconds"], peer, myfm["seconds"][at], times)
    yield parts(ours)
