"""Each solver against the peers that do the same work, on real data."""

from benchmarks import datasets, sweeps
from benchmarks.bench import Bench
from benchmarks.figures import auc, rmse
from benchmarks.sections import shared
from benchmarks.table import Row, Rows, at_least, at_most, duration, faster, parts
from jaxfm import FM


def ml_1m(bench: Bench) -> Rows:
    """MovieLens-1M, ids, rank 32, Gibbs.

    A cold fit is the `fit` call in a fresh process, encoding and compiling included. myFM's time is that of
    the first sweep at which its running average reaches the target, without the time spent checking.
    SMURFF has a fixed noise precision, and drops its first 10 sweeps.
    """
    split, target = shared.ml_1m(bench), shared.ML_1M_RMSE
    ours, myfm = shared.ml_1m_ours(bench, sweeps.ML_1M), shared.ml_1m_myfm(bench)
    yield from shared.race(split, ours, myfm, target, 15)

    ours, smurff = shared.ml_1m_ours(bench, sweeps.ML_1M_AGAINST_SMURFF), shared.ml_1m_peer(bench, "SMURFF")
    target = rmse(split, smurff)
    yield at_most(
        f"RMSE, {ours['steps']} sweeps", rmse(split, ours), target, f"SMURFF, 100 sweeps: {target:.4f}"
    )
    yield faster("Cold fit", ours["seconds"], "SMURFF", smurff["times"][-1], 3)


def frappe(bench: Bench) -> Rows:
    """Frappe, 10 fields, rank 16, Gibbs."""
    split = bench.load(datasets.frappe)
    ours = bench.fit(split, sweeps.FRAPPE, model=FM(16))
    myfm = bench.peer("myfm", split=split, rank=16, sweeps=bench.steps(200))
    against = f"myFM, 200 sweeps: {auc(split, myfm):.4f}"
    yield at_least(f"AUC, {ours['steps']} sweeps", auc(split, ours), 0.9807, against)
    yield faster("Cold fit", ours["seconds"], "myFM", myfm["seconds"], 4)
    yield parts(ours)


def ml_100k(bench: Bench) -> Rows:
    """MovieLens-100K u1, ids, rank 10, Gibbs."""
    split = bench.load(datasets.ml_100k)
    ours = bench.fit(split, sweeps.ML_100K, model=FM(10), twice=True)
    myfm = bench.peer("myfm", split=split, rank=10, sweeps=bench.steps(200))
    against = f"myFM, 200 sweeps: {rmse(split, myfm):.4f}"
    yield at_most(f"RMSE, {ours['steps']} sweeps", rmse(split, ours), 0.9064, against)
    yield faster("Cold fit", ours["seconds"], "myFM", myfm["seconds"], 1)
    yield parts(ours)
    yield faster("Second fit", ours["second_fit"], "myFM", myfm["seconds"], 5)


def sgd(bench: Bench) -> Rows:
    """MovieLens-1M, ids, rank 32, SGD.

    xLearn has a rate of 0.1, a penalty of 0.04 and no row normalisation, and stops at its best epoch.
    """
    split = shared.ml_1m(bench)
    ours, xlearn = shared.ml_1m_ours(bench, sweeps.ML_1M_SGD), shared.ml_1m_peer(bench, "xLearn")
    against = f"xLearn, 9 epochs: {xlearn['rmse'][-1]:.4f}"
    yield at_most(f"RMSE, {ours['steps']} epochs", rmse(split, ours), 0.843, against)
    yield faster("An epoch", ours["step"], "xLearn", xlearn["step"], 2)
    yield Row("Cold fit", duration(ours["seconds"]))
    yield parts(ours)


def als(bench: Bench) -> Rows:
    """MovieLens-1M, ids, rank 32, ALS.

    cmfrec uses its Cholesky solver and a penalty of 15.
    """
    split = shared.ml_1m(bench)
    ours, cmfrec = shared.ml_1m_ours(bench, sweeps.ML_1M_ALS), shared.ml_1m_peer(bench, "cmfrec")
    against = f"cmfrec, 10 sweeps: {cmfrec['rmse'][-1]:.4f}"
    yield at_most(f"RMSE, {ours['steps']} sweeps", rmse(split, ours), 0.850, against)
    yield faster("A sweep", ours["step"], "cmfrec", cmfrec["step"], 2)
    yield Row("Cold fit", duration(ours["seconds"]))
    yield parts(ours)
