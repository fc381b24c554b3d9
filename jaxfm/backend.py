"""What work costs on each kind of device. Every tile and chunk size is chosen from here."""

from typing import NamedTuple

import jax


class Costs(NamedTuple):
    """Rough nanoseconds, for choosing sizes. The first three are for each cell of a Gram matrix."""

    entry: float
    tile: float
    feature: float
    chunk: float
    block: float
    chunk_bytes: int  # the most that a chunk or a block may hold


CPU = Costs(entry=0.045, tile=0.5, feature=6.0, chunk=40e3, block=40e3, chunk_bytes=2**21)
ACCELERATOR = Costs(entry=2e-4, tile=4e-3, feature=0.1, chunk=60e3, block=200e3, chunk_bytes=2**29)


def costs() -> Costs:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
