"""Slow runs that more than one section reads, made once."""

from functools import cache

from benchmarks import datasets, sweeps
from benchmarks.bench import Bench, Result
from benchmarks.split import Split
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
