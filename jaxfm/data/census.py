"""An encoder for more rows than memory holds: what a sample cannot tell is counted over all of them."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.data.arrow import from_numpy, to_numpy
from jaxfm.data.cells import decoded, measure, parsed, read_amounts
from jaxfm.data.chunks import joined_cells
from jaxfm.data.column_fields import ColumnFields, merged_fields
from jaxfm.data.columns import Kind, Number, Tokens
from jaxfm.data.encoder import Encoder, matrix_fields, of_columns
from jaxfm.data.kinds import Table
from jaxfm.data.matrix_code import MatrixCode, fit_matrix, is_almost_empty
from jaxfm.data.scaling import Weights, fit_sparse_scalings
from jaxfm.data.table_code import BucketCode, ColumnCode, LabelCode, NumberCode, fit_column
from jaxfm.data.vocabulary import distinct

_FLAGGED = 2**25  # columns below this get a byte each; the others are listed


class Pile:
    """Parts that are merged whenever they have doubled, so that merging takes linear time in all."""

    def __init__(self, merge: Callable[[list[Any]], Any]) -> None:
        self.merge = merge
        self.parts: list[Any] = []

    def add(self, part: Any) -> None:
        self.parts.append(part)
        if sum(map(len, self.parts[1:])) > len(self.parts[0]):
            self.merged()

    def merged(self) -> Any:
        self.parts = [self.merge(self.parts)]
        return self.parts[0]


class TableCensus:
    """Starts from the encoder of a sample, and takes in every row of the table."""

    def __init__(self, sampled: Encoder) -> None:
        assert isinstance(sampled.code, tuple)
        self.codes = [replace(code, has_gaps=False) for code in sampled.code]
        self.tallies = {code.name: Pile(_merged_tallies) for code in self.codes}

    def add(self, table: Table, weights: Float[np.ndarray, " rows"]) -> None:
        self.codes = [self._taking(code, decoded(table[code.name]), weights) for code in self.codes]

    def encoder(self) -> Encoder:
        return of_columns(
            [self._refitted(code) if isinstance(code, LabelCode) else code for code in self.codes]
        )

    def _taking(self, code: ColumnCode, cells: pa.Array, weights: Float[np.ndarray, " rows"]) -> ColumnCode:
        if isinstance(code, BucketCode):
            code = code.filling(cells)
        elif isinstance(code, LabelCode):
            ids = code.read(cells)
            ones = np.ones(len(ids))
            self.tallies[code.name].add(_tally(ids, ones if isinstance(code.kind, Tokens) else weights, ones))
        else:
            cells = parsed(cells, code.name)
            code = replace(code, measure=code.measure or measure(cells))
            amounts = read_amounts(cells, code.name)
            if isinstance(code, NumberCode) and not code.has_non_zeros:
                code = replace(code, has_non_zeros=bool((np.abs(code.scaling.apply(amounts)) > 0).any()))
            return replace(code, has_gaps=code.has_gaps or bool(np.isnan(amounts).any()))
        return replace(code, has_gaps=code.has_gaps or cells.null_count > 0)

    def _refitted(self, sampled: LabelCode) -> ColumnCode:
        ids, weights, rows = self.tallies[sampled.name].merged().columns
        if isinstance(sampled.kind, Tokens):
            labels = sampled.including(ids)[0].labels
            return replace(sampled, labels=labels, has_gaps=sampled.has_gaps or not len(labels))
        return fit_tally(sampled.name, sampled.kind, ids, to_numpy(weights), to_numpy(rows))


def fit_tally(
    name: Hashable,
    kind: Kind,
    cells: pa.Array,
    weights: Float[np.ndarray, " n"],
    rows: Float[np.ndarray, " n"],
) -> ColumnCode:
    """The code of a column, from cells that each stand for some rows and their weight."""
    code = fit_column(name, kind, cells := decoded(cells), weights)
    if not isinstance(code, LabelCode):
        return code
    share = float(np.average(code.is_rare(code.read(cells)), weights=rows)) if code.has_rare else 0.0
    return replace(code, rare_share=share, all_distinct=code.all_distinct and bool(rows.max() == 1))


def _tally(ids: pa.Array, weights: Float[np.ndarray, " n"], rows: Float[np.ndarray, " n"]) -> pa.RecordBatch:
    """Each distinct id, a gap included, with its total weight and number of rows."""
    encoded = pc.dictionary_encode(ids, null_encoding="encode")
    totals = [
        from_numpy(np.bincount(to_numpy(encoded.indices), each).astype(float)) for each in (weights, rows)
    ]
    return pa.RecordBatch.from_arrays([encoded.dictionary, *totals], ["id", "weight", "rows"])


def _merged_tallies(tallies: list[pa.RecordBatch]) -> pa.RecordBatch:
    ids, weights, rows = (joined_cells([each[at] for each in tallies], "id") for at in range(3))
    return _tally(ids, to_numpy(weights), to_numpy(rows))


class _Columns:
    """A set of column numbers."""

    def __init__(self) -> None:
        self.flags = np.zeros(0, bool)
        self.others = Pile(lambda parts: distinct(np.concatenate(parts)))
        self.others.add(np.zeros(0, np.int64))

    def add(self, columns: Int[np.ndarray, " n"]) -> None:
        if (size := int(columns.max(initial=-1)) + 1) > _FLAGGED:
            self.others.add(distinct(columns))
            return
        if size > len(self.flags):
            self.flags = np.pad(self.flags, (0, size - len(self.flags)))
        self.flags[columns] = True

    def rising(self) -> Int[np.ndarray, " columns"]:
        return distinct(np.append(np.flatnonzero(self.flags), self.others.merged()))


class MatrixCensus:
    """Takes in every row of a matrix, and then makes the encoder with the help of a sample."""

    def __init__(self) -> None:
        self.width, self.fields = 0, Pile(merged_fields)
        self.used, self.with_gaps, self.with_amounts = _Columns(), _Columns(), _Columns()

    def add(self, matrix: csr_array, fields: ColumnFields | None) -> None:
        self.width = max(self.width, matrix.shape[1])
        self.used.add(matrix.indices)
        if (is_amount := matrix.data != 1).any():
            is_gap = np.isnan(matrix.data)
            self.with_gaps.add(matrix.indices[is_gap])
            self.with_amounts.add(matrix.indices[is_amount & ~is_gap])
        if fields is not None:
            self.fields.add(fields)

    def encoder(
        self,
        sample: csr_array,
        weights: Weights,
        kind: Number,
        fields: Any,
        matrices: Callable[[], Iterable[csr_array]],
    ) -> Encoder:
        """`matrices` gives all the rows again, which only columns of amounts may need."""
        if not self.width:
            raise ValueError("X has no columns.")
        used, kept = self.used.rising(), None
        if is_almost_empty(self.width, len(used)):
            kept = used if len(used) else np.zeros(1, np.int64)
        sampled = fit_matrix(sample, kind, weights)[0]
        code = replace(sampled, width=self.width, kept=kept, with_gaps=self.with_gaps.rising())
        unsampled = np.setdiff1d(self.with_amounts.rising(), code.scaled, assume_unique=True)
        if kind.scale and len(unsampled):
            code = _with_scalings_of(unsampled, code, matrices())
        compact = csr_array(
            (sample.data, code.nearest_feature(sample.indices), sample.indptr),
            (sample.shape[0], code.n_columns),
        )
        fields = self.fields.merged() if fields is None and self.fields.parts else fields
        return Encoder(code, *matrix_fields(code, compact, fields, weights), _seen(code, used, matrices))


def _with_scalings_of(
    columns: Int[np.ndarray, " n"], code: MatrixCode, matrices: Iterable[csr_array]
) -> MatrixCode:
    """Columns whose amounts the sample missed are divided by the root mean square of their non-zeros."""
    squares, counts = np.zeros((2, code.n_columns))
    for matrix in matrices:
        is_given = ~np.isnan(matrix.data)
        features = code.nearest_feature(matrix.indices[is_given])
        np.add.at(squares, features, np.abs(matrix.data[is_given], dtype=float).clip(1e-140, 1e140) ** 2)
        np.add.at(counts, features, 1.0)
    own = code.nearest_feature(columns)
    added = fit_sparse_scalings(
        np.sqrt(squares[own] / counts[own]), np.arange(len(own)), None, code.kind.scale
    )
    order = np.argsort(scaled := np.append(code.scaled, columns), kind="stable")
    return replace(code, scaled=scaled[order], scalings=np.vstack([code.scalings, added])[order])


def _seen(
    code: MatrixCode, used: Int[np.ndarray, " used"], matrices: Callable[[], Iterable[csr_array]]
) -> Bool[np.ndarray, " features"]:
    seen = np.zeros(code.n_columns + len(code.with_gaps), bool)
    if not len(code.centred) and not len(code.with_gaps):
        seen[code.nearest_feature(used)] = True
        return seen
    for features, _ in map(code.features, matrices()):
        seen[features.indices[features.data != 0]] = True
    return seen
