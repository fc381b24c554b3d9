"""Peers that predict ratings and labels."""

import math
import os
import re
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix, hstack, identity

from benchmarks.jobs.peers.common import id_codes, time_of
from benchmarks.machine import CORES, clock
from benchmarks.split import Split, spread

DROPPED = 5  # the sweeps that myFM and libFM leave out of their averages by default


def myfm(split: Split, rank: int, sweeps: int, dropped: int = DROPPED) -> dict[str, Any]:
    train, test, groups = _matrices(split)
    model = _myfm_model(split, rank)
    seconds = time_of(model.fit, train, split.y, n_iter=sweeps, n_kept_samples=sweeps - dropped, **groups)
    predict, began = model.predict_proba if split.is_binary else model.predict, clock()
    prediction = predict(test, n_workers=CORES)
    rate = test.shape[0] * (sweeps - dropped) / (clock() - began)
    return {"seconds": seconds, "prediction": prediction, "rate": rate}


def myfm_until(
    split: Split,
    rank: int,
    most: int,
    rmse: float = 0,
    least: int = 1,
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
    spent, resumed = 0.0, clock()

    def after_sweep(sweep: int, draw: Any, *_: Any) -> tuple[bool, None]:
        nonlocal spent, resumed, total
        spent += clock() - resumed
        prediction = draw.predict_score(test, test_blocks).clip(split.y.min(), split.y.max())
        total = prediction + total * (sweep > DROPPED)
        seconds.append(spent)
        errors.append(np.mean((total / max(sweep + 1 - DROPPED, 1) - split.y_test) ** 2) ** 0.5)
        draws.append(prediction[spread(len(prediction), probes)].copy())
        resumed = clock()
        return bool(spent > limit or (sweep + 1 >= least and min(errors) <= rmse)), None

    _myfm_model(split, rank).fit(
        train, split.y, n_iter=most, n_kept_samples=1, callback=after_sweep, **options
    )
    step = float(np.median(np.diff(seconds) if seconds[1:] else seconds))
    return {"times": seconds, "rmse": errors, "step": step, "draws": np.array(draws)}


def smurff(split: Split, rank: int, sweeps: int, precision: float, limit: float = math.inf) -> dict[str, Any]:
    """With a fixed noise precision, and the first tenth of the sweeps dropped."""
    from smurff import FixedNoise, TrainSession

    train, test, sizes = id_codes(split)
    mean, warmup = split.y.mean(), sweeps // 10
    session = TrainSession(
        num_latent=rank, num_threads=CORES, burnin=warmup, nsamples=sweeps - warmup, seed=0, verbose=0
    )
    ratings = coo_matrix((split.y - mean, tuple(train.T)), sizes)
    session.addTrainAndTest(
        ratings, coo_matrix((split.y_test - mean, tuple(test.T)), sizes), FixedNoise(precision)
    )
    times, errors, began = [], [], clock()
    session.init()
    for status in iter(session.step, None):
        times.append(clock() - began)
        errors.append(status.rmse_avg if len(times) > warmup else status.rmse_1sample)
        if times[-1] > limit and times[1:]:
            break
    found = {tuple(item.coords): item.pred_avg for item in session.getTestPredictions()}
    return {
        "times": times,
        "rmse": errors,
        "step": float(np.median(np.diff(times))),
        "prediction": mean + np.array([found[tuple(pair)] for pair in test.tolist()]),
    }


def xlearn(
    split: Split, rank: int, epochs: int, rate: float, penalty: float, by_field: bool = False
) -> dict[str, Any]:
    """A regression by FM or FFM. Times include reading its binary copy of the rows, but not the text."""
    from xlearn import create_ffm, create_fm

    train, test, groups = _matrices(split)
    fields = np.repeat(np.arange(len(groups["group_shapes"])), groups["group_shapes"])
    names = [f"{field}:" * by_field + str(at) for at, field in enumerate(fields.tolist())]
    with TemporaryDirectory() as folder, Path(folder, "printed").open("w+") as printed:
        for part, X, y in (("train", train, split.y), ("test", test, split.y_test)):
            _write_text(Path(folder, part), X, y, names)
        model = create_ffm() if by_field else create_fm()
        model.setTrain(f"{folder}/train")
        model.disableNorm()
        model.disableEarlyStop()
        settings = {"task": "reg", "k": rank, "lr": rate, "lambda": penalty}
        settings |= {"nthread": CORES, "log": f"{folder}/log"}
        os.dup2(printed.fileno(), 1)  # It reports its epochs nowhere else.

        def run(count: int) -> float:
            return time_of(model.fit, settings | {"epoch": count}, "none")

        first = min(run(1), run(1))
        times = np.linspace(first, max(run(epochs), first), epochs).tolist()
        model.setValidate(f"{folder}/test")
        run(epochs)
        printed.seek(0)
        halves = re.findall(r"(?m)%.* \d+ +\S+ +(\S+) +[\d.]+$", printed.read())[-epochs:]
    return {"times": times, "rmse": np.sqrt(2 * np.array(halves, float)).tolist(), "step": times[1] - first}


def cmfrec(split: Split, rank: int, counts: tuple[int, ...], penalty: float, use_cg: bool) -> dict[str, Any]:
    """A fit for each count of sweeps, as it has no callback."""
    from cmfrec import CMF

    train, test, sizes = id_codes(split)
    ratings, times, errors = coo_matrix((split.y, tuple(train.T)), sizes), [], []
    for count in counts:
        model = CMF(k=rank, lambda_=penalty, niter=count, use_cg=use_cg, finalize_chol=False, nthreads=CORES)
        model.precompute_for_predictions = False
        times.append(time_of(model.fit, ratings))
        prediction = model.predict(*test.T).clip(split.y.min(), split.y.max())
        errors.append(float(np.mean((prediction - split.y_test) ** 2) ** 0.5))
    return {"times": times, "rmse": errors, "step": (times[-1] - times[0]) / (counts[-1] - counts[0])}


def _write_text(path: Path, X: csr_matrix, y: np.ndarray, names: list[str]) -> None:
    cells = [
        f"{names[at]}:{value:.5g}" for at, value in zip(X.indices.tolist(), X.data.tolist(), strict=True)
    ]
    lines = zip(y.tolist(), pairwise(X.indptr.tolist()), strict=True)
    path.write_text("".join(f"{label:.5g} {' '.join(cells[start:end])}\n" for label, (start, end) in lines))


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
