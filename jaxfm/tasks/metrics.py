"""Figures of merit, on the host and in float64."""

import numpy as np
from jaxtyping import Bool, Float, Int


def errors(y: Float[np.ndarray, " rows"], prediction: Float[np.ndarray, " rows"]) -> dict[str, float]:
    error = y - prediction
    return {"rmse": float(np.sqrt(np.mean(error**2))), "mae": float(np.mean(np.abs(error)))}


def auc(positive: Bool[np.ndarray, " rows"], prediction: Float[np.ndarray, " rows"]) -> float:
    """The chance that a positive row outranks a negative one, ties counting half; NaN if either is absent."""
    _, group = np.unique(prediction, return_inverse=True)
    positives, negatives = np.bincount(group, positive), np.bincount(group, ~positive)
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else float("nan")


def ranking_figures(
    query: Int[np.ndarray, " entries"],
    score: Float[np.ndarray, " entries"],
    gain: Float[np.ndarray, " entries"],
    relevant: tuple[Int[np.ndarray, " relevant"], Float[np.ndarray, " relevant"]],
    n_queries: int,
    k: int,
) -> dict[str, Float[np.ndarray, " queries"]]:
    """Each query's figures at k. Where scores tie, they are the mean over every order of those entries.

    Args:
        query, score, gain: of at least each query's k best entries and all that tie with those.
        relevant: the query and gain of everything with a gain above 0, whether it is an entry or not.
    """
    order = np.lexsort((-score, query))
    query, score, gain = query[order], score[order], gain[order]
    is_first = np.append(True, (query[1:] != query[:-1]) | (score[1:] != score[:-1]))[: len(query)]
    tie, position = np.cumsum(is_first) - 1, np.arange(len(query)) - query.searchsorted(query)
    is_shown = position < k

    def table(values: np.ndarray) -> Float[np.ndarray, "queries k"]:
        cells = np.zeros((n_queries, min(k, position.max(initial=0) + 1)))
        cells[query[is_shown], position[is_shown]] = values[is_shown]
        return cells

    size, hits, gains = (np.bincount(tie, weights)[tie] for weights in (None, gain > 0, gain))
    within = position - position[is_first][tie]
    counted: np.ndarray = np.cumsum(gain > 0) - (gain > 0)
    earlier = counted[is_first][tie] - counted[query.searchsorted(query)]
    # The chance of a hit at a position if there was none before, and the hits so far if there is one.
    hazard, so_far = (
        table(np.minimum(hits / (size - within), 1)),
        earlier + 1 + within * (hits - 1) / np.maximum(size - 1, 1),
    )
    first_hit = -np.diff(np.cumprod(1 - hazard, axis=1), prepend=1)
    ranks, found = np.arange(hazard.shape[1]) + 1, table(hits / size).sum(1)

    owner, best = (part[np.lexsort((-relevant[1], relevant[0]))] for part in relevant)
    place = np.arange(len(owner)) - owner.searchsorted(owner)
    ideal, n_relevant = (
        np.bincount(owner, best * (place < k) / np.log2(place + 2), n_queries),
        np.bincount(owner, minlength=n_queries),
    )
    return {
        "ndcg": table(gains / size) @ (1 / np.log2(ranks + 1)) / np.where(ideal > 0, ideal, 1),
        "recall": found / np.maximum(n_relevant, 1),
        "precision": found / k,
        "hr": first_hit.sum(1),
        "map": table(hits / size * so_far) @ (1 / ranks) / n_relevant.clip(1, k),
        "mrr": first_hit @ (1 / ranks),
    }
