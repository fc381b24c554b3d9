"""Rows that need not fit in memory, as an encoder and shuffled shards. The source is read once."""

import math
import tempfile
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int
from scipy.sparse import csr_array, issparse

from jaxfm.data.census import MatrixCensus, TableCensus
from jaxfm.data.chunks import joined_cells
from jaxfm.data.columns import Id, Number
from jaxfm.data.encoder import Columns, Encoder, design, design_of_columns, encoder, is_by_column
from jaxfm.data.errors import renumbering
from jaxfm.data.matrix_code import MatrixCode, as_csr
from jaxfm.data.table import as_dense, column_names, is_table, listing, n_rows, read_columns
from jaxfm.io import Labelled, Stream, prefetched
from jaxfm.io.libsvm import stacked_rows
from jaxfm.tasks.target import is_numeric, numbers
from jaxfm.workflow.inputs import counted_rows
from jaxfm.workflow.spill import Part, append, gathered, joined, parts_in

SAMPLE_ROWS = 2**16
MOST_LABELS = 129
# Rows worked on at a time. A table needs more, as each look-up hashes a column's vocabulary anew.
MATRIX_ROWS = 2**12
TABLE_ROWS = 2**16


@contextmanager
def spooled(
    X: Iterable[Any], y: Any, weights: Any, categorical: Any, columns: Columns, fields: Any
) -> Iterator["Spool"]:
    """Read a stream into a private folder, which is removed on exit. `y` and `weights` name columns."""
    if not (isinstance(y, str | int | np.integer | None) and isinstance(weights, str | None)):
        raise TypeError("With a stream, y and weights must be the names of columns, not values.")
    kinds = columns.values() if isinstance(columns, Mapping) else [columns]
    if any(isinstance(kind, Id) and (kind.side is not None or kind.history) for kind in kinds):
        raise ValueError(
            "Id(side=) and Id(history=) need all the rows at once, so they do not work with a stream. "
            "Pass one table, or join the attributes to each chunk as columns."
        )
    with tempfile.TemporaryDirectory(prefix="jaxfm-") as folder:
        yield Spool(Path(folder), X, y, weights, categorical, columns, fields)


class Spool:
    """The rows of a stream that have a positive weight.

    Attributes:
        sample: a uniform sample of them, as a design matrix, a target and weights.
        labels: the target's distinct values, or None if there are over `MOST_LABELS`.
        range: the target's least and greatest value, or None if it is not numeric.
    """

    def __init__(
        self,
        folder: Path,
        X: Iterable[Any],
        y: Any,
        weights: Any,
        categorical: Any,
        columns: Columns,
        fields: Any,
    ) -> None:
        self.folder, self.n_rows = folder, 0
        self.target_name: Hashable | None = None
        self.given_fields: Any = None  # those of a libffm file
        self.range: tuple[float, float] | None = None
        self._path = folder / "rows"
        self._census = MatrixCensus()
        by_column = is_by_column(categorical, columns)
        with closing(prefetched(X.in_one_pass() if isinstance(X, Stream) else X)) as chunks:
            for part in self._read(chunks, y, weights, by_column):
                if issparse(part.X) and by_column:
                    encoder(part.X, categorical, columns)  # Refuses now, and not after the whole file.
                self._note_target(part.target)
                append(self._path, part)
                self._step = MATRIX_ROWS if issparse(part.X) else TABLE_ROWS
        if not self.n_rows:
            raise ValueError("X has no rows." if weights is None else "X has no rows, or all weights are 0.")
        self.labels = self._labels if len(self._labels) <= MOST_LABELS else None
        self.range = self.range if is_numeric(self._labels) else None

        rows = np.sort(np.random.default_rng(0).choice(self.n_rows, min(self.n_rows, SAMPLE_ROWS), False))
        sample = self._rows_at(rows)
        weight = None if weights is None else sample.weight
        if issparse(sample.X):
            kind = columns if isinstance(columns, Number) else Number()
            self.encoder = self._census.encoder(
                sample.X, weight, kind, fields, lambda: (part.X for part in self._parts())
            )
        else:
            with renumbering(rows.__getitem__):
                sampled = encoder(sample.X, categorical, columns, fields, weights=weight)
            self.encoder = self._counted(sampled)
        self.sample = self._encoded(sample)

    def encoded(self) -> Generator[Part]:
        """Every row once, in the stream's order."""
        return prefetched(map(self._encoded, self._parts()))

    def shards(self, rows_per_shard: int) -> Generator[Part]:
        """Every row once, in shards of at most this many that differ by at most one row in size."""
        count = math.ceil(self.n_rows / rows_per_shard)
        rng = np.random.default_rng(1)
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            paths = [Path(folder, str(number)) for number in range(count)]
            deck = np.zeros(0, int)
            with closing(self.encoded()) as parts:
                # Dealing out a shard's worth at a time keeps the pieces from being tiny.
                for part in gathered(parts, rows_per_shard):
                    size = len(part.weight)
                    # Each round names every shard once, so the shards stay level.
                    n_rounds = math.ceil(max(size - len(deck), 0) / count)
                    rounds = rng.permuted(np.tile(np.arange(count), (n_rounds, 1)), axis=1)
                    hand, deck = np.split(np.append(deck, rounds), [size])
                    hands = np.split(rng.permutation(size), np.cumsum(np.bincount(hand))[:-1])
                    for path, rows in zip(paths, hands, strict=False):
                        if len(rows):
                            append(path, part.take(np.sort(rows)))
            del part
            for path in paths:
                shard = joined(list(parts_in(path)))
                path.unlink()
                shard = shard.take(rng.permutation(len(shard.weight)))
                yield shard

    def _read(self, chunks: Iterable[Any], y: Any, weights: Any, by_column: bool) -> Iterator[Part]:
        start, layout = 0, None
        for number, chunk in enumerate(chunks):
            if not (isinstance(chunk, Labelled) or is_table(chunk)):
                raise TypeError(f"A stream's chunks must be tables or Labelled, not {type(chunk).__name__}.")
            with renumbering(start.__add__):
                X, target, self.target_name, weight = counted_rows(chunk, y, weights)
            first = start
            start += n_rows(chunk.X if isinstance(chunk, Labelled) else chunk)
            if not len(target):
                continue
            if by_column and not (is_table(X) or issparse(X)):
                X = dict(enumerate(as_dense(X).T))
            names = column_names(X) if is_table(X) else []
            layout = names if layout is None else layout
            if set(map(str, names)) != set(map(str, layout)):
                raise ValueError(
                    f"Chunk {number} of the stream has the columns {listing(names) or 'of a matrix'}, "
                    f"but the first has {listing(layout) or 'those of a matrix'}."
                )
            if is_table(X):
                X = dict(zip(layout, read_columns(X, layout), strict=True))
            else:
                with renumbering(first.__add__):
                    X = as_csr(X)
                self.given_fields = getattr(chunk, "fields", None)
                self._census.add(X, self.given_fields)
            yield Part(X, target, weight)

    def _note_target(self, target: pa.Array) -> None:
        # Labels beyond the limit are dropped, but those that stay keep the type that holds them all.
        known = [self._labels] if self.n_rows else []
        self._labels: pa.Array = pc.unique(joined_cells([*known, pc.unique(target)], "y"))[: MOST_LABELS + 1]
        self.n_rows += len(target)
        if is_numeric(target):
            values = np.append(numbers(target), self.range or ())
            self.range = float(values.min()), float(values.max())

    def _parts(self) -> Iterator[Part]:
        return gathered(parts_in(self._path), self._step)

    def _rows_at(self, rising: Int[np.ndarray, " rows"]) -> Part:
        pieces = []
        start = 0
        for part in self._parts():
            first, last = rising.searchsorted([start, start + len(part.weight)])
            if last > first:
                pieces.append(part.take(rising[first:last] - start))
            start += len(part.weight)
        sample = joined(pieces)
        if issparse(sample.X):
            return sample._replace(X=stacked_rows([sample.X], self._census.width))
        return sample

    def _counted(self, sampled: Encoder) -> Encoder:
        census = TableCensus(sampled)
        start = 0
        for part in self._parts():
            with renumbering(start.__add__):
                census.add(part.X, part.weight)
            start += len(part.weight)
        return census.encoder()

    def _encoded(self, part: Part) -> Part:
        X = part.X
        target = part.target
        code = self.encoder.code
        if not isinstance(code, MatrixCode):
            X = design_of_columns(self.encoder, X, range(len(code)), warns=False)
        elif code.kept is not None or len(code.scaled) or not (X.data == 1).all():
            X = design(self.encoder, X)  # Otherwise it is its own design matrix.
        X = csr_array((X.data, X.indices, X.indptr), (len(target), self.encoder.n_features), np.float32)
        if target.type != self._labels.type or pa.types.is_dictionary(target.type):
            target = joined_cells([self._labels[:1], target], "y")[1:]
        return Part(X, target, part.weight)
