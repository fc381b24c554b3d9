"""Figures of merit, worked out from predictions by the same code for jaxfm and its peers."""

import numpy as np
from sklearn import metrics

from benchmarks.bench import Result
from benchmarks.split import Split
from jaxfm.workflow import convergence


def rmse(split: Split, result: Result, part: str = "prediction") -> float:
    """Predictions are clipped to the range of the ratings, as jaxfm does by itself."""
    return metrics.root_mean_squared_error(split.y_test, result[part].clip(split.y.min(), split.y.max()))


def log_loss(split: Split, result: Result) -> float:
    return metrics.log_loss(split.y_test, result["prediction"])


def auc(split: Split, result: Result) -> float:
    return metrics.roc_auc_score(split.y_test, result["prediction"])


def ndcg_and_hits(lists: np.ndarray, chosen: np.ndarray) -> tuple[float, float]:
    """NDCG and hit rate of `[queries, k]` lists, where each query chose one item."""
    hits = lists == chosen[:, None]
    return float((hits @ (1 / np.log2(2 + np.arange(lists.shape[1])))).mean()), float(hits.any(1).mean())


def effective_rate(draws: np.ndarray, seconds: float) -> float:
    """Effective draws a second of the median prediction, given `[chains, draws, rows]`."""
    return float(np.nanmedian(convergence.effective_size(draws))) / seconds


def converged_share(draws: np.ndarray) -> float:
    """The share of predictions with an R-hat under 1.05."""
    return float(np.mean(convergence.rhat(draws) < 1.05))
