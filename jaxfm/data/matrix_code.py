"""How the columns of a matrix become features."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse import csr_array

from jaxfm.data.arrow import to_arrow
from jaxfm.data.cells import read_amounts
from jaxfm.data.columns import Number
from jaxfm.data.errors import RowError
from jaxfm.data.rows import MAX_FEATURES, MAX_VALUE, row_starts
from jaxfm.data.scaling import Scaling, Weights, fit_scaling, fit_sparse_scalings, unscaled
from jaxfm.data.table import as_dense
from jaxfm.data.vocabulary import UNSEEN, distinct, find_sorted

# A matrix is compacted when it is wider than this and uses less than this share of its columns.
_WIDE = 2**20
_USED_SHARE = 1 / 8
# Entries scaled at a time; each gathers six float64 numbers.
_CHUNK = 2**16


@dataclass(frozen=True, eq=False)
class MatrixCode:
    """A feature for each column, then one for each column that had gaps in training.

    `kept` lists the columns that have a feature, where not all do. `scalings` has a row for each
    of the columns in `scaled`. All three lists hold the user's column numbers, ascending.
    """

    kind: Number
    width: int
    kept: Int[np.ndarray, " kept"] | None
    with_gaps: Int[np.ndarray, " with_gaps"]
    scaled: Int[np.ndarray, " scaled"]
    scalings: Float[np.ndarray, "scaled 6"]

    @property
    def n_columns(self) -> int:
        return self.width if self.kept is None else len(self.kept)

    @property
    def columns(self) -> Int[np.ndarray, " columns"]:
        return np.arange(self.width) if self.kept is None else self.kept

    @cached_property
    def centred(self) -> Int[np.ndarray, " centred"]:
        """The rows of `scalings` that turn a zero into something else."""
        return np.flatnonzero(Scaling(*self.scalings.T).moves_zero())

    def names(self) -> list[str]:
        return [f"x{j}" for j in self.columns.tolist()] + [f"x{j} missing" for j in self.with_gaps.tolist()]

    def describe(self) -> str:
        counts = {
            "in use": 0 if self.kept is None else len(self.kept),
            "standardised": len(self.centred),
            "scaled": len(self.scaled) - len(self.centred),
            "of them after a log": np.count_nonzero(Scaling(*self.scalings.T).log),
            "with gaps": len(self.with_gaps),
        }
        details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        return f"matrix: {self.width:,} columns{details}" + ", not scaled" * (len(self.scaled) == 0)

    def nearest_feature(self, columns: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """The feature of each column, or else of the nearest lower column that has one."""
        if self.kept is None:
            return np.minimum(columns, min(self.width - 1, np.iinfo(columns.dtype).max))
        return np.maximum(self.kept.searchsorted(columns, side="right") - 1, 0)

    def features(self, matrix: csr_array) -> tuple[csr_array, Bool[np.ndarray, " entries"]]:
        """The scaled entries by feature, and which of them only borrow a neighbour's number."""
        matrix = self._with_centred_zeros(matrix)
        columns = matrix.indices
        feature = self.nearest_feature(columns)
        borrowed = columns >= self.width if self.kept is None else self.kept[feature] != columns
        values = self._scaled_values(matrix, feature, borrowed)
        if len(missing := np.flatnonzero(np.isnan(values))):
            indicator = find_sorted(self.with_gaps, columns[missing])
            values[missing] = has_indicator = indicator != UNSEEN
            feature[missing[has_indicator]] = self.n_columns + indicator[has_indicator]
        shape = (matrix.shape[0], self.n_columns + len(self.with_gaps))
        return csr_array((values, feature, matrix.indptr.copy()), shape), borrowed

    @cached_property
    def _scaling_of_feature(self) -> Int[np.ndarray, " columns"]:
        return find_sorted(self.scaled, self.columns)

    def _scaled_values(
        self, matrix: csr_array, feature: Int[np.ndarray, " entries"], borrowed: Bool[np.ndarray, " entries"]
    ) -> Float[np.ndarray, " entries"]:
        if not self.kind.scale:
            _refuse(matrix, np.abs(matrix.data) > MAX_VALUE, "beyond float32", "let it be scaled")
        limit = unscaled(self.kind.scale).limit
        values = matrix.data.clip(-limit, limit).astype(np.float32, copy=False)
        for start in range(0, len(values) if len(self.scaled) else 0, _CHUNK):
            chunk = slice(start, start + _CHUNK)
            slot = self._scaling_of_feature[feature[chunk]]
            chosen = (slot != UNSEEN) & ~borrowed[chunk]
            scaling = Scaling(*self.scalings.take(slot[chosen], axis=0).T)
            values[chunk][chosen] = scaling.apply(matrix.data[chunk][chosen])
        return values

    def _with_centred_zeros(self, matrix: csr_array) -> csr_array:
        """The matrix with stored zeros in the centred columns, since those do not stay zero."""
        columns = self.scaled[self.centred]
        if len(columns) == 0:
            return matrix
        slot = find_sorted(columns, matrix.indices)
        if np.count_nonzero(slot != UNSEEN) == matrix.shape[0] * len(columns):
            return matrix
        absent = np.ones((matrix.shape[0], len(columns) + 1), bool)
        absent[_entry_rows(matrix), slot] = False  # The spare last column takes the entries with no slot.
        absent = absent[:, :-1]
        added = np.broadcast_to(columns, absent.shape)[absent]
        ends = np.repeat(matrix.indptr[1:], counts := absent.sum(axis=1))
        indices = matrix.indices.astype(np.int64) if self.width > MAX_FEATURES else matrix.indices
        return csr_array(
            (
                np.insert(matrix.data, ends, 0),
                np.insert(indices, ends, added),
                row_starts(np.diff(matrix.indptr) + counts),
            ),
            (matrix.shape[0], max(matrix.shape[1], self.width)),
        )


def as_csr(X: Any) -> csr_array:
    """A matrix's non-zeros as sorted floats without repeats. It may share memory with X."""
    if not sparse.issparse(X):
        dense = _as_floats(as_dense(X))
        stored = dense != 0
        columns = np.broadcast_to(np.arange(dense.shape[1], dtype=np.int32), dense.shape)
        matrix = csr_array((dense[stored], columns[stored], row_starts(stored.sum(axis=1))), dense.shape)
    elif X.ndim != 2 or X.dtype.kind == "c":
        raise ValueError(f"X must be a real matrix [rows, columns], not {X.dtype} of shape {X.shape}.")
    else:
        matrix = csr_array(X)
        if not (matrix.has_canonical_format and matrix.data.all()):
            matrix = matrix.copy()
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(np.float64)
    _refuse(matrix, np.isinf(matrix.data), "infinite", "use NaN for a gap")
    return matrix


def plain_code(width: int) -> MatrixCode:
    """Feature j is column j, as it is."""
    none = np.zeros(0, np.int64)
    return MatrixCode(Number(scale=False), width, None, none, none, np.zeros((0, len(Scaling._fields))))


def is_almost_empty(width: int, used: int) -> bool:
    return width > _WIDE and used < width * _USED_SHARE


def fit_matrix(matrix: csr_array, kind: Number, weights: Weights) -> tuple[MatrixCode, csr_array]:
    """The code, and the matrix cut down to the columns that have a feature."""
    width = matrix.shape[1]
    kept = None
    if width > _WIDE and is_almost_empty(width, len(distinct(matrix.indices))):
        kept = distinct(matrix.indices).astype(np.int64) if matrix.nnz else np.zeros(1, np.int64)
        positions = kept.searchsorted(matrix.indices)
        matrix = csr_array((matrix.data, positions, matrix.indptr), (matrix.shape[0], len(kept)))
    missing = np.isnan(matrix.data)
    with_gaps = distinct(matrix.indices[missing]).astype(np.int64)
    scaled = distinct(matrix.indices[~missing & (matrix.data != 1) & bool(kind.scale)]).astype(np.int64)
    scalings = _fit_scalings(matrix[:, scaled], kind, weights) if len(scaled) else plain_code(0).scalings
    if kept is not None:
        with_gaps = kept[with_gaps]
        scaled = kept[scaled]
    return MatrixCode(kind, width, kept, with_gaps, scaled, scalings), matrix


def _fit_scalings(matrix: csr_array, kind: Number, weights: Weights) -> Float[np.ndarray, "columns 6"]:
    """Mostly zero columns all at once; the others, of which there cannot be many, one by one."""
    n_rows, width = matrix.shape
    by_column = matrix.tocsc()
    column = np.repeat(np.arange(width), np.diff(by_column.indptr))
    entry_weights = None if weights is None else weights[by_column.indices]
    # Gaps count as stored here, so this is a superset of the columns that fit_scaling will centre.
    full = np.bincount(column, entry_weights, width) > (n_rows if weights is None else weights.sum()) / 2
    scalings = np.empty((width, len(Scaling._fields)))
    if not full.all():
        entries = ~full[column] & ~np.isnan(by_column.data)
        renumbered = (np.cumsum(~full) - 1)[column[entries]]
        entry_weights = None if entry_weights is None else entry_weights[entries]
        scalings[~full] = fit_sparse_scalings(by_column.data[entries], renumbered, entry_weights, kind.scale)
    for j in np.flatnonzero(full):
        amounts = np.zeros(n_rows)
        stored = slice(*by_column.indptr[j : j + 2])
        amounts[by_column.indices[stored]] = by_column.data[stored]
        scalings[j] = fit_scaling(amounts, weights, kind.scale)
    return scalings


def _as_floats(dense: np.ndarray) -> Float[np.ndarray, "rows columns"]:
    if dense.dtype in (np.float32, np.float64):
        return dense
    if dense.dtype.kind in "biuf" or dense.size == 0:
        return dense.astype(np.float64)
    return np.column_stack([read_amounts(to_arrow(cells), j) for j, cells in enumerate(dense.T)])


def _entry_rows(matrix: csr_array) -> Int[np.ndarray, " entries"]:
    return np.repeat(np.arange(matrix.shape[0], dtype=matrix.indptr.dtype), np.diff(matrix.indptr))


def _refuse(matrix: csr_array, wrong: Bool[np.ndarray, " entries"], cause: str, remedy: str) -> None:
    if np.count_nonzero(wrong):
        entry = wrong.argmax()
        raise RowError(
            f"Column {matrix.indices[entry]} is {cause} in", _entry_rows(matrix)[entry], f"; {remedy}."
        )
