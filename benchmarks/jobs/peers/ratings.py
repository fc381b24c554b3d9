"""Peers that predict ratings and labels."""

import math
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix, hstack, identity

from benchmarks.jobs.peers.common import id_codes, step_time, time_of
from benchmarks.machine import CORES
from benchmarks.split import Split, spread

DROPPED = 5  # the sweeps that myFM and libFM leave out of their averages by default
SMURFF_PRECISION = 1.5  # on MovieLens-100K this beat its sampled and adaptive noise


def myfm(split: Split, rank: int, sweeps: int, dropped: int = DROPPED) -> dict[str, Any]:
    train, test, groups = _matrices(split)
    model = _myfm_model(split, rank)
    seconds = time_of(model.fit, train, split.y, n_iter=sweeps, n_kept_samples=sweeps - dropped, **groups)
    predict, began = model.predict_proba if split.is_binary else model.predict, time.perf_counter()
    prediction = predict(test, n_workers=CORES)
    rate = test.shape[0] * (sweeps - dropped) / (time.perf_counter() - began)
    return {"seconds": seconds, "prediction": prediction, "rate": rate}


def myfm_until(
    split: Split,
    rank: int,
    rmse: float,
    least: int,
    most: int,
    probes: int = 1,
    history: bool = False,
    limit: float = math.inf,
) -> dict[str, Any]:
    """Sample until the average reaches `rmse`, with the time and RMSE after each sweep, and its draws."""
    train, test, options = _matrices(split)
    test_blocks = []
    if history:
        train, test = train[:, :0], test[:, :0]
        options["X_rel"], test_blocks, options["group_shapes"] = _history_blocks(split)
    seconds, errors, draws, total = [], [], [], np.zeros(len(split.y_test))
    spent, resumed = 0.0, time.perf_counter()

    def after_sweep(sweep: int, draw: Any, *_: Any) -> tuple[bool, None]:
        nonlocal spent, resumed, total
        spent += time.perf_counter() - resumed
        prediction = draw.predict_score(test, test_blocks).clip(split.y.min(), split.y.max())
        total = prediction + total * (sweep > DROPPED)
        seconds.append(spent)
        errors.append(np.mean((total / max(sweep + 1 - DROPPED, 1) - split.y_test) ** 2) ** 0.5)
        draws.append(prediction[spread(len(prediction), probes)].copy())
        resumed = time.perf_counter()
        return bool(spent > limit or (sweep + 1 >= least and min(errors) <= rmse)), None

    _myfm_model(split, rank).fit(
        train, split.y, n_iter=most, n_kept_samples=1, callback=after_sweep, **options
    )
    return {"seconds": seconds, "rmse": errors, "draws": np.array(draws)}


def smurff(split: Split, rank: int, sweeps: int) -> dict[str, Any]:
    from smurff import FixedNoise, TrainSession

    train, test, sizes = id_codes(split)
    mean, warmup = split.y.mean(), sweeps // 10
    session = TrainSession(
        num_latent=rank, num_threads=CORES, burnin=warmup, nsamples=sweeps - warmup, seed=0, verbose=0
    )
    ratings = coo_matrix((split.y - mean, tuple(train.T)), sizes)
    session.addTrainAndTest(
        ratings, coo_matrix((split.y_test - mean, tuple(test.T)), sizes), FixedNoise(SMURFF_PRECISION)
    )
    seconds = time_of(lambda: (session.init(), list(iter(session.step, None))))
    found = {tuple(item.coords): item.pred_avg for item in session.getTestPredictions()}
    return {"seconds": seconds, "prediction": mean + np.array([found[tuple(pair)] for pair in test.tolist()])}


def xlearn(split: Split, rank: int, epochs: int) -> dict[str, Any]:
    from xlearn import create_fm

    train, test, sizes = id_codes(split)
    with TemporaryDirectory() as name:
        folder = Path(name)
        for part, codes, y in (("train", train, split.y), ("test", test, split.y_test)):
            np.savetxt(folder / part, np.column_stack([y, codes + np.array([0, sizes[0]])]), "%g %d:1 %d:1")
        model = create_fm()
        model.setTrain(f"{folder}/train")
        model.setTest(f"{folder}/test")
        model.disableNorm()
        model.setQuiet()
        settings = {
            "task": "reg",
            "k": rank,
            "lr": 0.1,
            "lambda": 0.04,
            "nthread": CORES,
            "log": f"{folder}/log",
        }
        step = step_time(lambda count: model.fit(settings | {"epoch": count}, f"{folder}/model"), epochs)
        model.predict(f"{folder}/model", f"{folder}/prediction")
        return {"step": step, "prediction": np.loadtxt(folder / "prediction")}


def cmfrec(split: Split, rank: int, sweeps: int) -> dict[str, Any]:
    from cmfrec import CMF

    train, test, sizes = id_codes(split)
    ratings = coo_matrix((split.y, tuple(train.T)), sizes)
    model = CMF(k=rank, lambda_=15.0, use_cg=False, precompute_for_predictions=False, nthreads=CORES)

    def run(count: int) -> None:
        model.niter = count
        model.fit(ratings)

    return {"step": step_time(run, sweeps), "prediction": model.predict(*test.T)}


def _myfm_model(split: Split, rank: int) -> Any:
    from myfm import MyFMClassifier, MyFMRegressor

    return (MyFMClassifier if split.is_binary else MyFMRegressor)(rank)


def _matrices(split: Split) -> tuple[csr_matrix, csr_matrix, dict[str, list[int]]]:
    """Training and test matrices for myFM, and its prior groups."""
    if split.groups:
        train, test, sizes = split.train, split.test, split.groups
    elif split.amounts:
        train, test = (np.column_stack(list(part.values())) for part in (split.train, split.test))
        train, test = ((part - train.mean(0)) / train.std(0) for part in (train, test))
        sizes = (train.shape[1],)
    else:
        *parts, sizes = id_codes(split)
        train, test = (_one_hot(codes, sizes) for codes in parts)
    return csr_matrix(train), csr_matrix(test), {"group_shapes": list(sizes)}


def _history_blocks(split: Split) -> tuple[list[Any], list[Any], list[int]]:
    """myFM's blocks for the training and test rows of two id columns, and their prior groups."""
    from myfm import RelationBlock

    train, test, sizes = id_codes(split)
    met, tables = csr_matrix((np.ones(len(train)), tuple(train.T)), sizes).sign(), []
    for history in (met, met.T):
        scaled = history.multiply(np.maximum(history.sum(1).A, 1) ** -0.5)
        tables.append(hstack([identity(history.shape[0]), scaled], "csr"))
    blocks = (list(map(RelationBlock, codes.T.tolist(), tables)) for codes in (train, test))
    return *blocks, [*sizes, *sizes[::-1]]


def _one_hot(codes: np.ndarray, sizes: tuple[int, ...]) -> csr_matrix:
    index = (codes + np.cumsum(sizes) - sizes).ravel()
    starts = len(sizes) * np.arange(len(codes) + 1)
    return csr_matrix((np.ones(len(index)), index, starts), (len(codes), sum(sizes)))
