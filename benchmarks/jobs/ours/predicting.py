"""Predicting in many small calls, and in one large one."""

from functools import partial
from typing import Any

import jax
import numpy as np

import jaxfm
from benchmarks.jobs.meters import resident_bytes, timed
from benchmarks.jobs.ours.inputs import as_input, fitter
from benchmarks.split import Split, take


def serving(split: Split, calls: int, **options: Any) -> dict[str, Any]:
    """What `calls` batches of differing sizes compile and add to memory, and then the time of one row."""
    predict, resident = partial(jaxfm.predict, fitter(split, **options)()), []

    def batches() -> None:
        for size in len(split.y_test) ** np.random.default_rng(0).random(calls):
            predict(take(split.test, slice(int(size))))
            resident.append(resident_bytes())

    found = {"compilations": timed(batches).compilations, "growth": resident[-1] - resident[calls // 2]}
    row = take(split.test, slice(1))
    rows = {"a dict": {name: column.tolist() for name, column in row.items()}, "pandas": as_input(row)}
    return found | {"one row": {kind: _median(partial(predict, X), 200) for kind, X in rows.items()}}


def scoring(rows: int, sizes: tuple[int, ...], rank: int) -> dict[str, float]:
    """Rows a second of the pure score, with random ids that are on the device."""
    index = np.random.default_rng(0).integers(sizes, size=(rows, len(sizes))) + np.cumsum(sizes) - sizes
    batch = jax.device_put(jaxfm.Rows(index.astype("i4"), np.ones(index.shape, "f4")))
    params = jaxfm.init(jax.random.key(0), jaxfm.FM(rank), sum(sizes))
    scores = jax.jit(jax.vmap(jaxfm.score, (None, 0)))
    return {"rate": rows / _median(partial(scores, params, batch), 9)}


def _median(work: Any, calls: int) -> float:
    return float(np.median([timed(work).seconds for _ in range(calls)]))
