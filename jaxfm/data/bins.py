"""Where to cut amounts into bins of about equal weight."""

import numpy as np
from jaxtyping import Float, Int

from jaxfm.data.scaling import Weights


def fit_edges(
    amounts: Float[np.ndarray, " rows"], weights: Weights, bins: int
) -> Float[np.ndarray, " edges"]:
    """Fewer than `bins` rising edges, each midway between two values, so that no bin is empty."""
    given = ~np.isnan(amounts)
    values, which = np.unique(amounts[given], return_inverse=True)
    cuts = _cuts(np.bincount(which, None if weights is None else weights[given]), bins)
    below = values[cuts]
    above = values[cuts + 1]
    return np.maximum(below / 2 + above / 2, np.nextafter(below, np.inf))


def _cuts(mass: Float[np.ndarray, " values"], bins: int) -> Int[np.ndarray, " edges"]:
    """The last value of each bin but the last. A value that fills a bin gets one to itself."""
    if len(mass) <= bins:
        return np.arange(len(mass) - 1)
    largest = np.argsort(-mass, kind="stable")[:bins]
    left = np.cumsum(mass[largest][::-1])[::-1] + np.delete(mass, largest).sum()
    spikes = np.sort(largest[: np.argmin(mass[largest] * (bins - np.arange(bins)) >= left)])
    others = mass.astype(np.float64)
    others[spikes] = 0
    level = (np.cumsum(others) - others / 2) / others.sum()
    # A spike in the middle of a bin splits it, which costs the other values one of theirs.
    for shared in range(bins - len(spikes), 0, -1):
        group = np.minimum((level * shared).astype(int), shared - 1)
        group[spikes] = -1 - spikes
        if len(cuts := np.flatnonzero(np.diff(group))) < bins:
            return cuts
    return spikes[spikes < len(mass) - 1]
