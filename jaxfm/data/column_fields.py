"""The fields of a matrix's columns, in memory that follows the columns in use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int


@dataclass(frozen=True, eq=False)
class ColumnFields:
    """Each (column, field) pair that occurs, in rising order, and how many entries it has."""

    columns: Int[np.ndarray, " pairs"]
    fields: Int[np.ndarray, " pairs"]
    counts: Int[np.ndarray, " pairs"]

    def __len__(self) -> int:
        return len(self.columns)

    def of(self, columns: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Each column's commonest field, or the lowest of those. An unused one follows the nearest below."""
        if not len(self):
            return np.zeros(len(columns), np.int64)
        starts = np.flatnonzero(np.diff(self.columns, prepend=-1))
        most = np.repeat(np.maximum.reduceat(self.counts, starts), np.diff(starts, append=len(self)))
        best = np.minimum.reduceat(np.where(self.counts == most, self.fields, self.fields.max()), starts)
        return best[np.maximum(self.columns[starts].searchsorted(columns, side="right") - 1, 0)]


def count_fields(
    columns: Int[np.ndarray, " n"], fields: Int[np.ndarray, " n"], counts: Int[np.ndarray, " n"] | None = None
) -> ColumnFields:
    """From the column and field of each entry, or of each `counts` entries."""
    shift = int(fields.max(initial=0)).bit_length()
    bits = shift + int(columns.max(initial=0)).bit_length()
    # One narrow key sorts many times faster than two.
    keys = ((columns << shift) | fields).astype(np.int32 if bits < 32 else np.int64) if bits < 64 else None
    if keys is not None and counts is None:
        keys, totals = np.unique(keys, return_counts=True)
        return ColumnFields(
            (keys >> shift).astype(np.int64), (keys & (2**shift - 1)).astype(np.int64), totals
        )
    order = np.lexsort((fields, columns)) if keys is None else np.argsort(keys, kind="stable")
    columns, fields = columns[order], fields[order]
    starts = np.flatnonzero(np.diff(columns, prepend=-1) | np.diff(fields, prepend=-1))
    counts = np.ones(len(order), np.int64) if counts is None else counts[order]
    return ColumnFields(columns[starts], fields[starts], np.add.reduceat(counts, starts))


def merged_fields(parts: Sequence[ColumnFields]) -> ColumnFields:
    columns, fields, counts = zip(*((part.columns, part.fields, part.counts) for part in parts), strict=True)
    return count_fields(np.concatenate(columns), np.concatenate(fields), np.concatenate(counts))
