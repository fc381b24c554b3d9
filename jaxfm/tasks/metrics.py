"""Figures of merit, on the host and in float64."""

import numpy as np
from jaxtyping import Bool, Float


def errors(y: Float[np.ndarray, " rows"], prediction: Float[np.ndarray, " rows"]) -> dict[str, float]:
    error = y - prediction
    return {"rmse": float(np.sqrt(np.mean(error**2))), "mae": float(np.mean(np.abs(error)))}


def auc(positive: Bool[np.ndarray, " rows"], prediction: Float[np.ndarray, " rows"]) -> float:
    """The chance that a positive row outranks a negative one, ties counting half; NaN if either is absent."""
    _, group = np.unique(prediction, return_inverse=True)
    positives, negatives = np.bincount(group, positive), np.bincount(group, ~positive)
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else float("nan")
