"""The flights that ship with the package; flights.md says where they come from."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def flights() -> tuple[pa.Table, pa.Table]:
    """Return the January 2013 flights from New York as (train, test), with a random fifth in test.

    The target is `late`: whether the flight arrived more than 15 minutes late. The other columns are ids.
    """
    table = pq.read_table(Path(__file__).with_name("flights.parquet"))
    held_out = np.random.default_rng(7).random(table.num_rows) < 0.2
    return table.filter(~held_out), table.filter(held_out)
