"""The features that updates have changed, laid over a fit's tables so that those are never copied."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfm.backend import aligned
from jaxfm.models.core import with_tables
from jaxfm.solvers.problem import Draw
from jaxfm.workflow.journal import Journal
from jaxfm.workflow.newcomer import Expectations

# A feature under each draw: its linear weight, its factors, and last its noise weight.
Weights = Float[np.ndarray, "draws features 2+rank"]


class Overlay(NamedTuple):
    """New ids shift the features' numbers, so each has a key that lasts: for the fit's own, their row."""

    keys: Int[np.ndarray, " features"]
    changed: Mapping[int, Float[np.ndarray, "draws 2+rank"]]
    journal: Journal
    expectations: Expectations


def tables(
    whole: Draw,
    overlay: Overlay | None,
    features: Int[np.ndarray, " features"],
    size: int = 0,
    draws: slice = slice(None),
) -> Draw:
    """The draws of some features alone, on the host, padded to `size`."""
    keys = features if overlay is None else overlay.keys[features]
    padded = np.pad(keys, (0, max(size - len(keys), 0)))

    def rows_of(table: np.ndarray) -> np.ndarray:
        table = table[draws]
        # A feature beyond the tables is either changed or unseen, so the row that it borrows is never read.
        room = aligned((len(table), len(padded), *table.shape[2:]))
        return table.take(padded, axis=1, mode="clip", out=room)

    linear, factors = (rows_of(np.asarray(table)) for table in whole.params[1:3])
    hyper: dict[str, Any] = dict(whole.hyper)
    if has_noise := "noise_weights" in hyper:
        hyper["noise_weights"] = noise = rows_of(np.asarray(hyper["noise_weights"]))
    changed = overlay.changed if overlay else {}
    places = np.flatnonzero(np.isin(keys, list(changed))) if len(keys) > len(changed) else range(len(keys))
    for place in places:
        if (weights := changed.get(keys[place])) is not None:
            linear[:, place], factors[:, place] = weights[draws, 0], weights[draws, 1:-1]
            if has_noise:
                noise[:, place] = weights[draws, -1]
    return Draw(with_tables(whole.params, (whole.params.bias, linear, factors)), hyper)


def stacked(draws: Draw) -> Weights:
    linear, factors = draws.params[1:3]
    return np.dstack([linear, factors, draws.hyper.get("noise_weights", np.ones_like(np.asarray(linear)))])
