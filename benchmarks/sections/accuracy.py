"""Accuracy alone, with nothing timed."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from benchmarks import datasets, sweeps
from benchmarks.bench import Bench, Result
from benchmarks.figures import auc, log_loss, rmse
from benchmarks.machine import CORES
from benchmarks.sections import shared
from benchmarks.split import Split
from benchmarks.table import Rows, at_least, at_most
from jaxfm import FM, Regression


def defaults(bench: Bench) -> Rows:
    """`jaxfm.fit` with nothing set.

    myFM has rank 8, prior groups and 1,000 sweeps, of which the first 150 are dropped. The target is its
    figure plus 0.001 in RMSE or 0.002 in log loss. Diabetes is the mean of 5 folds, from the raw columns for
    jaxfm and from standardised ones for myFM.
    """
    folds = {
        "ASSISTments": [bench.load(datasets.assistments)],
        "a9a": [bench.load(datasets.a9a)],
        "Flights": [bench.load(datasets.flights)],
        "Every 20th row of MovieLens-1M": [bench.load(datasets.ml_1m, every=20)],
        "Diabetes": [bench.load(datasets.diabetes, fold=fold) for fold in range(1 if bench.quick else 5)],
    }
    splits, length = [split for group in folds.values() for split in group], bench.steps(1000)

    def run_myfm(split: Split) -> Result:
        return bench.peer("myfm", split=split, rank=8, sweeps=length, dropped=length * 15 // 100)

    # myFM samples on one thread.
    with ThreadPoolExecutor(1 if bench.quick else CORES) as pool:
        myfm = dict(zip(splits, pool.map(run_myfm, splits), strict=True))
    for name, group in folds.items():
        ours = {split: bench.fit(split) for split in group}
        label, figure, margin = ("log loss", log_loss, 0.002) if group[0].is_binary else ("RMSE", rmse, 0.001)
        value, peer = (fmean(figure(split, side[split]) for split in group) for side in (ours, myfm))
        yield at_most(f"{name}, {label}", value, peer + margin, f"myFM: {peer:.4f}")
        if name == "Diabetes":
            value, peer = (fmean(auc(split, side[split]) for split in group) for side in (ours, myfm))
            yield at_least(f"{name}, AUC", value, 0.825, f"myFM: {peer:.4f}")


def noise(bench: Bench) -> Rows:
    """A noise precision for each user and each item."""
    task = Regression(noise_by=["user", "item"])
    small, large = bench.load(datasets.ml_100k), shared.ml_1m(bench)
    for name, split, rank, solver, even, target in (
        ("MovieLens-100K u1", small, 10, None, shared.ml_100k_posterior, 0.902),
        ("MovieLens-1M", large, 32, sweeps.ML_1M_POSTERIOR, shared.ml_1m_posterior, 0.829),
    ):
        value = rmse(split, bench.fit(split, solver, model=FM(rank), task=task))
        yield at_most(
            f"{name}, rank {rank}, RMSE", value, target, f"even noise: {rmse(split, even(bench)):.4f}"
        )
