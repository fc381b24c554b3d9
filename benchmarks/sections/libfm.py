"""The `jaxfm libfm` command, as a whole process."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.bench import CHECKOUT, NO_CACHE, Bench, Result
from benchmarks.figures import rmse
from benchmarks.sections import shared
from benchmarks.split import Split
from benchmarks.table import Rows, at_most, faster
from jaxfm.io import read

REFERENCE = CHECKOUT / "tests/fixtures/libfm"
COMMANDS = {
    "als": "-task r -train train.txt -test test.txt -method als -regular 0,1,1 -iter 500",
    "mcmc": "-task r -train packed-train -test packed-test -meta groups.meta -iter 1000",
    "relation": "-task r -train main-train.txt -test main-test.txt -relation item -iter 1000",
    "sgd-binary-task": "-task c -train train-binary-task.txt -test test-binary-task.txt -method sgd "
    "-learn_rate 0.02 -regular 0,0.01,0.01 -iter 100",
}


def libfm(bench: Bench) -> Rows:
    """`jaxfm libfm`.

    The four small commands are set against libFM's saved predictions, plus 0.02. On MovieLens-1M jaxfm's time
    is the whole process, from text files to `-out`, with nothing compiled before. myFM's is its `fit` alone.
    """
    for name, flags in COMMANDS.items():
        is_binary = "-task c" in flags
        y = read(REFERENCE / ("test-binary-task.txt" if is_binary else "test.txt"), format="libsvm").y
        sides = (
            _run(bench, f"{flags} -dim 1,1,2 -seed 1", REFERENCE)["prediction"],
            np.loadtxt(REFERENCE / f"{name}.out"),
        )
        ours, peer = (
            -np.log(np.where(y > 0, p, 1 - p)).mean() if is_binary else np.mean((p - y) ** 2) ** 0.5
            for p in sides
        )
        yield at_most(
            f"{name}, {'log loss' if is_binary else 'RMSE'}", ours, peer + 0.02, f"libFM: {peer:.4f}"
        )

    split, sweeps = shared.ml_1m(bench), bench.steps(200)
    with TemporaryDirectory() as folder:
        write_files(split, Path(folder))
        run = _run(
            bench, f"-task r -train train -test test -meta meta -dim 1,1,32 -iter {sweeps}", Path(folder)
        )
    myfm = bench.peer("myfm", split=split, rank=32, sweeps=sweeps)
    yield at_most(
        f"MovieLens-1M, {sweeps} sweeps, RMSE", rmse(split, run), 0.8317, f"myFM: {rmse(split, myfm):.4f}"
    )
    yield faster("The whole process", run["seconds"], "myFM", myfm["seconds"], 5)


def write_files(split: Split, folder: Path) -> None:
    """A split's id columns as the text files `train`, `test` and `meta`."""
    features, groups = [], []
    for group, name in enumerate(split.train):
        ids, codes = np.unique(np.append(split.train[name], split.test[name]), return_inverse=True)
        features.append(len(groups) + codes)
        groups += [group] * len(ids)
    table, line = (
        np.column_stack([np.append(split.y, split.y_test), *features]),
        "%g" + " %d:1" * len(features),
    )
    for name, rows in zip(("train", "test"), np.split(table, [len(split.y)]), strict=True):
        np.savetxt(folder / name, rows, line)
    np.savetxt(folder / "meta", groups, "%d")


def _run(bench: Bench, flags: str, folder: Path) -> Result:
    with TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        seconds = bench.command(["libfm", *flags.split(), "-out", out], folder, NO_CACHE)
        return {"seconds": seconds, "prediction": np.loadtxt(out)}
