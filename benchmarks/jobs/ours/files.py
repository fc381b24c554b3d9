"""Reading files, and fitting from them."""

from pathlib import Path
from typing import Any

import numpy as np

import jaxfm
from benchmarks.jobs.meters import peak_bytes, timed
from benchmarks.machine import clock


def read(path: Path) -> dict[str, float]:
    return {"seconds": min(timed(lambda: jaxfm.io.read(path)).seconds for _ in range(2))}


def from_file(train: Path, validation: Path, **options: Any) -> dict[str, Any]:
    """Each epoch's validation loss, and the time from opening the training file to its end."""
    held_out, ticks = jaxfm.io.read(validation), []
    began = clock()
    rows = jaxfm.io.read(train)
    fitted = jaxfm.fit(rows, validation=held_out, callback=lambda _: ticks.append(clock()), **options)
    return {
        "losses": np.asarray(fitted.trace["validation_loss"]).ravel().tolist(),
        "seconds": [tick - began for tick in ticks],
        "step": float(np.median(np.diff(ticks))),
    }


def stream(path: Path, **options: Any) -> dict[str, float]:
    seconds = timed(lambda: jaxfm.fit(jaxfm.io.read(path, stream=True), **options)).seconds
    return {"seconds": seconds, "peak_gb": peak_bytes() / 1e9}
