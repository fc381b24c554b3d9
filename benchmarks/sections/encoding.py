"""What comes before a fit: encoding a table, and starting the command."""

import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

import jaxfm
from benchmarks.bench import Bench
from benchmarks.table import Row, Rows, duration


def encoding(bench: Bench) -> Rows:
    """Encoding a table, and starting the command.

    `jaxfm.encoder` and then `jaxfm.encode`, on a million rows: text ids with 100,000 and 10,000 distinct
    values, and a number. Each time is the best of three.
    """
    import polars

    rng, n_rows = np.random.default_rng(0), bench.size(1_000_000)
    ids = {
        name: pa.array([f"{name}{number}" for number in range(count)]).take(rng.integers(count, size=n_rows))
        for name, count in (("user", 100_000), ("item", 10_000))
    }
    table = pa.table(ids | {"price": rng.normal(size=n_rows)})
    for name, X in (("pandas", table.to_pandas()), ("polars", polars.from_arrow(table)), ("pyarrow", table)):
        yield _under(f"Encoding from {name}", partial(_encode, X), 1.0)
    line = [sys.executable, "-m", "jaxfm", "--help"]
    yield _under("`jaxfm --help`", partial(subprocess.run, line, capture_output=True, check=True), 0.3)


def _encode(X: Any) -> jaxfm.Rows:
    return jaxfm.encode(jaxfm.encoder(X), X)


def _under(measure: str, work: Callable[[], object], limit: float) -> Row:
    seconds = min(timeit.repeat(work, number=1, repeat=3))
    return Row(measure, duration(seconds), target=f"< {duration(limit)}", met=seconds < limit)
