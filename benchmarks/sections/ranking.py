"""Ranking and recommendation."""

from itertools import product

import numpy as np

from benchmarks import datasets, sweeps
from benchmarks.bench import Bench, Result
from benchmarks.figures import ndcg_and_hits
from benchmarks.split import Split
from benchmarks.table import Row, Rows, at_least, duration, faster, memory, under
from jaxfm import FM

RANK = 64


def implicit(bench: Bench) -> Rows:
    """MovieLens-1M, each user's last item, rank 64, the default solver.

    All unseen items are ranked. implicit has 15 sweeps, an alpha of 1 and a penalty of 10, its best of four
    settings on the second-to-last item.
    """
    split = bench.load(datasets.ml_1m_last)
    ours = bench.ours("rank", split=split, model=FM(RANK), twice=True)
    peer = bench.peer("implicit", split=split, rank=RANK, alpha=1, penalty=10)
    yield from _quality(split, ours, "implicit", peer)
    yield Row("Cold fit", duration(ours["seconds"]))
    yield faster("Second fit", ours["second_fit"], "implicit", peer["seconds"], 1 / 1.5)
    yield faster("Top 10 unseen items for all users, warm", ours["listing"], "implicit", peer["listing"], 2)


def lightfm(bench: Bench) -> Rows:
    """MovieLens-1M, each user's last item, rank 64, SGD.

    LightFM has the WARP loss and 30 epochs.
    """
    split = bench.load(datasets.ml_1m_last)
    ours = bench.ours(
        "rank", split=split, model=FM(RANK), solver=bench.solver(sweeps.RANKING_SGD), twice=True
    )
    peer = bench.peer("lightfm", split=split, rank=RANK, epochs=bench.steps(30))
    yield from _quality(split, ours, "LightFM", peer)
    for label, part in (("Cold fit", "seconds"), ("Second fit", "second_fit")):
        yield faster(label, ours[part], "LightFM", peer["seconds"], 3)


def context(bench: Bench) -> Rows:
    """MovieLens-1M, each user's last item given the one before, rank 64, the default solver."""
    split = bench.load(datasets.ml_1m_last, context=("previous",))
    ours, peer = (
        bench.ours("rank", split=split, model=FM(RANK)),
        bench.peer("counting", split=split, by="previous"),
    )
    yield from _quality(split, ours, "counting which item follows which", peer, 0.135)
    yield under("Cold fit", ours["seconds"], 30)


def catalogue(bench: Bench) -> Rows:
    """Top 10 from a large catalogue, rank 64, one draw."""
    one = bench.ours("catalogue", users=1000, items=bench.size(100_000), rank=RANK, queries=1, calls=101)
    yield under("One query against 100,000 items, warm", one["seconds"], 0.005)
    users = bench.size(150_000)
    many = bench.ours("catalogue", users=users, items=bench.size(30_000), rank=RANK, queries=users, calls=1)
    yield Row(
        "150,000 queries × 30,000 items, memory beyond the model",
        memory(many),
        "",
        "< 1 GB",
        many["peak_gb"] < 1,
    )
    yield Row("Their time, cold", duration(many["seconds"]))


def frappe_log(bench: Bench) -> Rows:
    """The raw Frappe log with nothing set: NDCG@10 on a random tenth of its rows.

    implicit has rank 16 and, in each row, its best of six settings on these same held-out rows. New pairs are
    the held-out rows whose user and item never met in training; for those, seen items are excluded.
    """
    split, wide = (bench.load(datasets.frappe_log, context=context) for context in (False, True))
    ours = {"User and item": bench.ours("rank", split=split), "With context": bench.ours("rank", split=wide)}
    popular = bench.peer("counting", split=split)
    settings = product((1, 10), (1, 10, 100))
    tried = [
        bench.peer("implicit", split=split, rank=16, alpha=alpha, penalty=penalty)
        for alpha, penalty in settings
    ]
    seen = set(zip(split.train["user"], split.train["item"], strict=True))
    is_new = np.array([pair not in seen for pair in zip(split.test["user"], split.y_test, strict=True)])
    for label, part, rows in (
        ("all rows", "all", slice(None)),
        (f"{is_new.sum():,} new pairs", "unseen", is_new),
    ):
        *values, popularity = (
            ndcg_and_hits(run[part][rows], split.y_test[rows])[0] for run in (*ours.values(), *tried, popular)
        )
        best = max(values[len(ours) :])
        against = f"popularity: {popularity:.4f}; implicit: {best:.4f}"
        for name, value in zip(ours, values, strict=False):
            yield at_least(f"{name}, {label}", value, max(popularity, best), against)


def _quality(split: Split, ours: Result, name: str, peer: Result, target: float | None = None) -> Rows:
    """The target is by default the peer's NDCG."""
    (ndcg, hits), (peer_ndcg, peer_hits) = (
        ndcg_and_hits(run["unseen"], split.y_test) for run in (ours, peer)
    )
    yield at_least("NDCG@10", ndcg, target or peer_ndcg, f"{name}: {peer_ndcg:.4f}")
    yield Row("HR@10", f"{hits:.4f}", f"{name}: {peer_hits:.4f}")
