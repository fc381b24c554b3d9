"""Simulated click logs of 39 fields and about a million features, from files."""

import numpy as np

from benchmarks import simulated, sweeps, text
from benchmarks.bench import Bench
from benchmarks.sections.shapes import SLACK
from benchmarks.split import Split
from benchmarks.table import Row, Rows, at_most, duration, faster, labelled, memory
from jaxfm import FM

XLEARN = [{"lr": 0.2, "lambda": 0.00002, "norm": True}, {"lr": 0.02, "lambda": 0.002, "norm": False}]


def clicks(bench: Bench) -> Rows:
    """A million simulated clicks in a libsvm file, FM, rank 16.

    xLearn has its better of two settings, and is timed again from the text to its best epoch, without
    validating or saving. jaxfm is timed cold to the first epoch that reaches that loss, validating included.
    On both sides an epoch includes scoring 100,000 validation rows.
    """
    with text.written(_log(bench, 1_000_000), "libsvm") as paths:
        files = {"train": paths["train"], "validation": paths["test"]}
        tried = [settings | {"k": 16, "epoch": 8} for settings in XLEARN]
        runs = [(bench.peer("xlearn_curve", settings=settings, **files), settings) for settings in tried]
        peer, settings = min(runs, key=lambda run: min(run[0]["losses"]))
        target, epochs = min(peer["losses"]), int(np.argmin(peer["losses"])) + 1
        whole = bench.peer("xlearn_fit", train=paths["train"], settings=settings | {"epoch": epochs})
        ours = bench.ours("from_file", model=FM(16), solver=bench.solver(sweeps.CLICKS), **files)
    losses = ours["losses"]
    at = next((epoch for epoch, loss in enumerate(losses) if loss <= target), int(np.argmin(losses)))
    against = f"{labelled('xLearn', epochs < settings['epoch'])}, {epochs} epochs: {target:.4f}"
    yield at_most(f"Validation log loss, {at + 1} epochs", losses[at], target, against)
    row = faster("File to model", ours["seconds"][at], "xLearn", whole["seconds"], 2)
    yield row._replace(met=row.met and losses[at] <= target)
    yield faster("An epoch", ours["step"], "xLearn", peer["step"], 1)
    yield Row("Best validation log loss", f"{min(losses):.4f}")


def clicks_ffm(bench: Bench) -> Rows:
    """200,000 simulated clicks in a libffm file, FFM, rank 4.

    On both sides an epoch includes scoring 20,000 validation rows.
    """
    with text.written(_log(bench, 200_000), "ffm") as paths:
        files = {"train": paths["train"], "validation": paths["test"]}
        peer = bench.peer("xlearn_curve", settings=XLEARN[0] | {"k": 4, "epoch": 3}, **files)
        ours = bench.ours(
            "from_file", model=sweeps.model("FFM", 4), solver=bench.solver(sweeps.CLICKS_FFM), **files
        )
    yield faster("An epoch", ours["step"], "xLearn", peer["step"], 1)
    yield Row("Best validation log loss", f"{min(ours['losses']):.4f}", f"xLearn: {min(peer['losses']):.4f}")


def reading(bench: Bench) -> Rows:
    """Reading 200,000 rows of 39 entries, at the better of two tries.

    scikit-learn cannot read libffm, so in both rows it reads the libsvm file, which is the smaller.
    """
    split = _log(bench, 200_000)
    with text.written(split, "libsvm") as libsvm, text.written(split, "ffm") as libffm:
        peer = bench.peer("svmlight", path=libsvm["train"])["seconds"]
        for name, paths in (("libsvm", libsvm), ("libffm", libffm)):
            yield faster(
                name, bench.ours("read", path=paths["train"])["seconds"], "`load_svmlight_file`", peer, 5
            )


def streaming(bench: Bench) -> Rows:
    """One epoch streamed from a libsvm file, FM, rank 16.

    The long file is the short one ten times over, so they have the same features. Memory is the peak of the
    whole process, and "the same" allows a fifth more.
    """
    split, runs = _log(bench, 300_000), []
    for copies in (1, 10):
        with text.written(split, "libsvm", copies) as paths:
            runs.append(bench.ours("stream", path=paths["train"], model=FM(16), solver=sweeps.STREAMING))
    short, long = runs
    met = long["peak_gb"] <= SLACK * short["peak_gb"]
    yield Row("3 million rows, memory", memory(long), f"300,000: {memory(short)}", "the same", met)
    yield Row("3 million rows, cold fit", duration(long["seconds"]), f"300,000: {duration(short['seconds'])}")


def _log(bench: Bench, rows: int) -> Split:
    return simulated.clicks(bench.size(rows), bench.size(1_000_000))
