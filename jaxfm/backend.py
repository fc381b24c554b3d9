"""What work costs on each kind of device. Every tile and chunk size is chosen from here."""

import math
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike


class Costs(NamedTuple):
    """Rough nanoseconds, for choosing sizes. The first three are for each cell of a Gram matrix."""

    entry: float
    tile: float
    feature: float
    chunk: float
    block: float
    chunk_bytes: int  # the most that a chunk or a block may hold
    device_entries: int  # of the training rows, that a device is sure to have room for


CPU = Costs(
    entry=0.045, tile=0.5, feature=6.0, chunk=40e3, block=40e3, chunk_bytes=2**21, device_entries=2**25
)
ACCELERATOR = Costs(
    entry=2e-4, tile=4e-3, feature=0.1, chunk=60e3, block=200e3, chunk_bytes=2**29, device_entries=2**27
)


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Zeros on a 64-byte boundary, which JAX takes over without a copy. That halves the peak memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    first = -room.ctypes.data % 64
    return room[first : first + size].view(dtype).reshape(shape)


def costs() -> Costs:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
