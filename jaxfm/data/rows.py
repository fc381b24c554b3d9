"""The padded form of sparse rows, which the pure core works on."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.data.errors import RowError

MAX_FEATURES = 2**31 - 1
MAX_VALUE = float(np.finfo(np.float32).max)


class Rows(NamedTuple):
    """Feature numbers and their values. An entry whose value is 0 is padding."""

    index: Int[Array, "*rows width"]  # type: ignore[assignment]  # It hides tuple.index.
    value: Float[Array, "*rows width"]


def to_csr(rows: Rows, n_features: int | None = None) -> csr_array:
    """Rows as a float32 matrix, without the padding and with repeated features summed."""
    index = np.asarray(rows.index)
    value = np.asarray(rows.value)
    if index.ndim != 2 or index.shape != value.shape:
        raise ValueError(
            f"Rows needs index and value of one shape [rows, width], not {index.shape} and {value.shape}."
        )
    if index.dtype.kind not in "iu":
        raise TypeError(f"Rows.index must hold integers, not {index.dtype}.")
    stored = value != 0
    limit = MAX_FEATURES if n_features is None else min(n_features, MAX_FEATURES)
    for name, cells, wrong, rule in (
        ("value", value, ~(np.abs(value) <= np.float32(MAX_VALUE)), "finite in float32"),
        ("index", index, stored & ((index < 0) | (index >= limit)), f"from 0 to {limit - 1}"),
    ):
        if wrong.any():
            row, place = np.argwhere(wrong)[0]
            raise RowError(f"Rows.{name} is {cells[row, place]} in", row, f"; it must be {rule}.")
    features = index[stored].astype(np.int32)
    width = int(features.max(initial=-1)) + 1 if n_features is None else n_features
    matrix = csr_array(
        (value[stored].astype(np.float32), features, row_starts(stored.sum(axis=1))), (len(index), width)
    )
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def from_csr(matrix: csr_array) -> Rows:
    """A matrix's stored entries, padded to the length of its longest row."""
    if matrix.indices.max(initial=0) >= MAX_FEATURES:
        raise ValueError(f"Column {matrix.indices.max()} does not fit in int32; use jaxfm.encode.")
    lengths = np.diff(matrix.indptr)
    stored = np.arange(lengths.max(initial=1)) < lengths[:, None]
    index = np.zeros(stored.shape, np.int32)
    value = np.zeros(stored.shape, np.float32)
    index[stored] = matrix.indices
    value[stored] = matrix.data
    return Rows(jax.device_put(index), jax.device_put(value))


def row_starts(lengths: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows+1"]:
    """CSR's `indptr`, in int32 where it fits so that SciPy does not widen the indices to match."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=starts[1:], dtype=np.int64)
    return starts.astype(np.int32) if starts[-1] <= MAX_FEATURES else starts


def at_rows(matrix: csr_array, rising: Int[np.ndarray, " rows"], size: int) -> csr_array:
    """The matrix's rows at these places among `size` empty ones."""
    lengths = np.zeros(size, np.int64)
    lengths[rising] = np.diff(matrix.indptr)
    return csr_array((matrix.data, matrix.indices, row_starts(lengths)), (size, matrix.shape[1]))


def keep_entries(matrix: csr_array, is_kept: Bool[np.ndarray, " entries"]) -> csr_array:
    return csr_array(
        (matrix.data[is_kept], matrix.indices[is_kept], row_starts(is_kept)[matrix.indptr]), matrix.shape
    )
