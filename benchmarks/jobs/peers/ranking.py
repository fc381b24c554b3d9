"""Peers that give top-10 lists, of "unseen" items and from "all"."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from benchmarks.jobs.peers.common import time_of
from benchmarks.machine import CORES
from benchmarks.split import Split

K = 10


class Counts(NamedTuple):
    matrix: csr_matrix  # training rows, by a query column and item
    queries: np.ndarray  # the matrix's row for each test query
    items: np.ndarray  # the id of each of its columns


def implicit(split: Split, rank: int, alpha: float, penalty: float, sweeps: int = 15) -> dict[str, Any]:
    from implicit.als import AlternatingLeastSquares

    seen = _counts(split, "user")
    model = AlternatingLeastSquares(
        rank, penalty, alpha, iterations=sweeps, use_gpu=False, num_threads=CORES, random_state=0
    )
    seconds = time_of(model.fit, seen.matrix, show_progress=False)
    lists = partial(model.recommend, seen.queries, seen.matrix[seen.queries], N=K)
    return {
        "seconds": seconds,
        "all": seen.items[lists(filter_already_liked_items=False)[0]],
        "unseen": seen.items[lists()[0]],
        "listing": min(time_of(lists) for _ in range(3)),
    }


def lightfm(split: Split, rank: int, epochs: int) -> dict[str, Any]:
    from lightfm import LightFM

    seen, model = _counts(split, "user"), LightFM(rank, loss="warp", random_state=0)
    seconds = time_of(model.fit, seen.matrix, epochs=epochs, num_threads=CORES)
    scores = model.user_embeddings[seen.queries] @ model.item_embeddings.T + model.item_biases
    return {"seconds": seconds} | _lists(scores, seen)


def counting(split: Split, by: str | None = None) -> dict[str, Any]:
    """Items by how often they came with the query's `by`, and then by popularity."""
    seen = _counts(split, "user")
    scores = np.tile(seen.matrix.sum(0).A / (len(split.y) + 1.0), (len(seen.queries), 1)).astype(float)
    if by:
        together = _counts(split, by)
        scores += together.matrix[together.queries].toarray()
    return _lists(scores, seen)


def _counts(split: Split, by: str) -> Counts:
    values, rows = np.unique(np.concatenate([split.train[by], split.test[by]]), return_inverse=True)
    (items, columns), n = np.unique(split.train["item"], return_inverse=True), len(split.y)
    return Counts(
        csr_matrix((np.ones(n, "f4"), (rows[:n], columns)), (len(values), len(items))), rows[n:], items
    )


def _lists(scores: np.ndarray, seen: Counts) -> dict[str, np.ndarray]:
    unseen = np.where(seen.matrix[seen.queries].toarray(), -np.inf, scores)
    return {
        name: seen.items[np.argsort(-part)[:, :K]] for name, part in (("all", scores), ("unseen", unseen))
    }
