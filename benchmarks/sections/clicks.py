"""FM, FFM, DeepFM and xDeepFM side by side."""

from functools import cache
from itertools import pairwise
from typing import Any

import jaxfm
from benchmarks import datasets, simulated, sweeps, text
from benchmarks.bench import Bench, Result
from benchmarks.figures import auc, log_loss
from benchmarks.split import Split
from benchmarks.table import Row, Rows, ahead, at_least, at_most, duration, labelled

RANK = 10
FRAPPE_AUC = {"FM": 0.970, "FFM": 0.979, "DeepFM": 0.983, "XDeepFM": 0.983}
CINS = {"DeepFM": (), "XDeepFM": sweeps.CIN}
XLEARN_FRAPPE = [{"lr": 0.2, "lambda": penalty, "norm": False} for penalty in (0.002, 0.0002)]


def frappe_models(bench: Bench) -> Rows:
    """Frappe, test AUC at rank 10.

    Every fit by SGD stops early on the validation file, and so does xLearn, with its better of two settings
    there. Times are of cold fits.
    """
    split = bench.load(datasets.frappe_validated)
    for name, target in FRAPPE_AUC.items():
        ours = bench.fit(
            split, sweeps.FRAPPE_MODELS[name], model=getattr(jaxfm, name)(rank=RANK), fields=True
        )
        value = _frappe_aucs(bench)[name] = auc(split, ours)
        against = peer_time = ""
        if name not in CINS:
            peer = _xlearn_on(bench, split, name)
            target = max(target, auc(split, peer))
            against, peer_time = f"xLearn: {auc(split, peer):.4f}", f"xLearn: {duration(peer['seconds'])}"
        yield at_least(f"{name} by SGD, AUC", value, target, against)
        yield Row(f"Its {ours['steps']} epochs", duration(ours["seconds"]), peer_time)
    ours = bench.fit(bench.load(datasets.frappe), sweeps.FRAPPE_BAYESIAN, model=jaxfm.FM(RANK), fields=True)
    yield Row("Bayesian FM, AUC", f"{auc(split, ours):.4f}")
    yield Row(f"Its {ours['steps']} sweeps", duration(ours["seconds"]))


def frappe_torch(bench: Bench) -> Rows:
    """Frappe, test AUC at rank 10, against torchfm.

    It has a 3 × 400 network with batch normalisation, and is trained by Adam at 0.001 with a tenfold cut on a
    plateau, stopping on the validation file. jaxfm's figures are those of `frappe-models`, if it ran before.
    """
    split, limit = bench.load(datasets.frappe_validated), bench.limit(sweeps.TORCHFM_SECONDS)
    for name in CINS:
        peer = _torchfm(bench, split, name, RANK, epochs=100, limit=limit)
        value, ours = auc(split, peer), _frappe_aucs(bench).get(name)
        label = labelled("torchfm", peer["converged"])
        against = f"{label}, {peer['steps']} epochs in {duration(peer['seconds'])}: {value:.4f}"
        yield Row(name, "", against) if ours is None else at_least(name, ours, value, against)


def deep_speed(bench: Bench) -> Rows:
    """Training rows a second with a 3 × 400 network, in batches of 4,096.

    The time is that of a median epoch after the first. The share of peak counts the network's products,
    forward and backward, against a large float32 product in the same run.
    """
    peak, solver = bench.ours("matmul_peak")["flops"], bench.solver(sweeps.DEEP_SPEED)
    frappe = simulated.ids(bench.size(10 * sweeps.BATCH), simulated.FRAPPE_IDS, positives=1 / 3)
    log = simulated.clicks(bench.size(100_000), bench.size(1_000_000))
    for shape, split, name, rank, times in (
        ("Frappe's shape", frappe, "DeepFM", RANK, 1.3),
        ("Frappe's shape", frappe, "XDeepFM", RANK, 1.3),
        ("Simulated clicks", log, "DeepFM", 16, 3),
    ):
        ours = bench.fit(split, solver, model=sweeps.model(name, rank), fields=bool(split.groups))
        peer = _torchfm(bench, split, name, rank, epochs=solver.epochs)
        rate, peer_rate = (len(split.y) / run["step"] for run in (ours, peer))
        yield ahead(
            f"{shape}, {name}, rank {rank}",
            f"{rate:,.0f}",
            f"torchfm: {peer_rate:,.0f}",
            rate / peer_rate,
            times,
        )
        share = _flops(len(split.groups or split.train), rank, CINS[name]) / peak
        yield Row(
            f"Share of {peak / 1e9:.0f} GFLOPS", f"{rate * share:.0%}", f"torchfm: {peer_rate * share:.0%}"
        )


def criteo(bench: Bench) -> Rows:
    """The raw Criteo sample with nothing set: test log loss.

    Logistic regression has log counts and one-hot ids, and a penalty chosen by cross-validation.
    """
    split = bench.load(datasets.criteo)
    peer = log_loss(split, bench.peer("logistic", split=split))
    for name in FRAPPE_AUC:
        ours = bench.ours("fit", split=split, model=getattr(jaxfm, name)())
        yield at_most(name, log_loss(split, ours), peer, f"logistic regression: {peer:.4f}")


@cache
def _frappe_aucs(bench: Bench) -> dict[str, float]:
    """Filled by `frappe_models`, whose fits are too slow to repeat."""
    return {}


def _xlearn_on(bench: Bench, split: Split, name: str) -> Result:
    common = {"k": RANK, "epoch": bench.steps(100), "stop_window": 3}
    with text.written(split, "ffm" if name == "FFM" else "libsvm") as paths:
        runs = [bench.peer("xlearn_curve", settings=settings | common, **paths) for settings in XLEARN_FRAPPE]
    return min(runs, key=lambda run: min(run["losses"]))


def _torchfm(bench: Bench, split: Split, name: str, rank: int, **length: Any) -> Result:
    return bench.peer(
        "torchfm", split=split, rank=rank, cin=CINS[name], batch=sweeps.BATCH, **sweeps.NETWORK, **length
    )


def _flops(fields: int, rank: int, cin: tuple[int, ...]) -> int:
    """Of one training row: each product is a multiply and an add, once forward and twice backward."""
    dense = sum(wide * narrow for wide, narrow in pairwise((fields * rank, *sweeps.NETWORK["hidden"], 1)))
    return 6 * (dense + sum(fields * rank * before * after for before, after in pairwise((fields, *cin))))
