"""The fields of a matrix: from the user's labels, or from which columns share rows."""

from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int
from scipy.sparse import csr_array

from jaxfm.data.arrow import from_numpy, to_arrow
from jaxfm.data.cells import read_ids
from jaxfm.data.column_fields import ColumnFields
from jaxfm.data.scaling import Weights
from jaxfm.data.vocabulary import vocabulary

Fields = tuple[Int[np.ndarray, " columns"], tuple[str, ...]]


def field_labels(fields: Any, width: int | None = None) -> pa.Array:
    """The `fields` argument, checked."""
    if isinstance(fields, ColumnFields):
        return from_numpy(fields.of(np.arange(width or fields.columns.max(initial=-1) + 1)))
    if isinstance(fields, str | dict) or not hasattr(fields, "__len__") or getattr(fields, "ndim", 1) != 1:
        raise TypeError("fields must be a list or array with one label for each column.")
    if width is not None and len(fields) != width:
        raise ValueError(f"fields has {len(fields):,} labels, but there are {width:,} columns.")
    labels = read_ids(to_arrow(fields), "fields")
    if labels.null_count:
        raise ValueError("fields has a missing label; give one for each column.")
    return labels


def labels_of(fields: Any, columns: Int[np.ndarray, " n"], width: int) -> pa.Array:
    """The labels of some of a matrix's columns."""
    if isinstance(fields, ColumnFields):
        return from_numpy(fields.of(columns))
    return field_labels(fields, width).take(from_numpy(columns))


def number_fields(labels: pa.Array) -> Fields:
    """Fields numbered from 0 in the order of their sorted labels, and their names."""
    known = vocabulary(labels)
    return known.find(labels).astype(np.int32), tuple(known.texts.to_pylist())


def infer_fields(matrix: csr_array, weights: Weights, column_numbers: Int[np.ndarray, " columns"]) -> Fields:
    """A field for each run of columns that never share a row and cover half the rows; one for the rest."""
    n_rows, width = matrix.shape
    entry_weights = None if weights is None else np.repeat(weights, np.diff(matrix.indptr))
    counts = np.bincount(matrix.indices, entry_weights, width)
    covered = np.append(0, np.cumsum(counts))
    used = np.append(0, np.cumsum(counts > 0))
    half = (n_rows if weights is None else weights.sum()) / 2
    starts, ends = _exclusive_runs(matrix)
    coverage = covered[ends] - covered[starts]
    large = np.flatnonzero(coverage >= half)
    first_column = np.full(width, -1)
    names = {-1: "other columns"}
    # Runs overlap where a rare column happens to miss its neighbours, so the fullest choose first.
    for run in large[np.argsort(-coverage[large].astype(np.float32), kind="stable")]:
        free = starts[run] + np.flatnonzero(first_column[starts[run] : ends[run]] < 0)
        start, end = (free[0], free[-1] + 1) if len(free) else (0, 0)
        if used[end] - used[start] >= 2 and covered[end] - covered[start] >= half:
            first_column[start:end] = start
            names[start] = f"columns {column_numbers[start]}-{column_numbers[end - 1]}"
    keys = sorted(key for key in names if key >= 0) + [-1] * bool((first_column < 0).any())
    numbers = np.zeros(width + 1, np.int32)
    numbers[keys] = np.arange(len(keys))
    return numbers[first_column], ("columns",) if keys == [-1] else tuple(names[key] for key in keys)


def _exclusive_runs(matrix: csr_array) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]:
    """The start and end of every run of columns that never share a row and that cannot be extended."""
    width = matrix.shape[1]
    following = np.append(matrix.indices[1:], matrix.indices[:1])
    following[matrix.indptr[1:][np.diff(matrix.indptr) > 0] - 1] = width
    nearest = np.full(width, width, following.dtype)
    np.minimum.at(nearest, matrix.indices, following)
    ends = np.minimum.accumulate(nearest[::-1])[::-1]
    starts = np.flatnonzero(np.diff(ends, prepend=-1))
    return starts, ends[starts]
