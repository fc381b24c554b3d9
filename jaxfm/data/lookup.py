"""Columns that an id determines, such as an item's genre, so that they can be looked up by that id."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.data.columns import Id
from jaxfm.data.encoder import Encoder
from jaxfm.data.rows import at_rows, keep_entries
from jaxfm.data.table import match_names

_SEARCHED_ROWS = 2**16
_PAIRS = 2**11
_AGREEMENT = 0.99  # beyond chance; a few rows may be wrong or out of date
_LUCK = 1e-3


class Lookups(NamedTuple):
    """`matrix` has a row for each feature. An id's holds its determined columns' entries in its last row."""

    columns: Mapping[int, tuple[int, ...]]  # by position: an Id column, and those that it determines
    matrix: csr_array

    def including(self, encoder: Encoder, rows: csr_array) -> "Lookups":
        """With the ids of these rows that are not here yet."""
        matrix = self.matrix
        column_of = columns_of(encoder)
        rows = csr_array((rows.data, rows.indices, rows.indptr), (rows.shape[0], len(column_of)))
        for owner, determined in self.columns.items():
            last = _last_rows(rows, column_of, owner)[: encoder.n_features]
            ids = np.flatnonzero((last >= 0) & (np.diff(matrix.indptr) == 0))
            found = rows[last[ids]]
            found = keep_entries(found, np.isin(column_of[found.indices], determined))
            matrix = matrix + at_rows(found, ids, encoder.n_features)
        return self._replace(matrix=matrix)

    def renumbered(self, positions: Int[np.ndarray, " old"], encoder: Encoder) -> "Lookups":
        n = encoder.n_features
        old = self.matrix
        moved = csr_array(
            (old.data, positions[old.indices], old.indptr), (old.shape[0], n + encoder.n_fields)
        )
        return self._replace(matrix=at_rows(moved, positions, n))


def find_lookups(
    encoder: Encoder, matrix: csr_array, apart: Sequence[Hashable] = (), item: Hashable = None
) -> Lookups | None:
    """An id determines a column not `apart` if rows that share the id agree in it, too often for luck.

    Where the `item` column is known, what other ids determine, such as a user's age, is not kept.
    """
    names = list(encoder.kinds)
    is_open = np.ones(len(names), bool)
    is_open[[names.index(name) for name in match_names(apart, names, "which context names")]] = False
    owners = [at for at, kind in enumerate(encoder.kinds.values()) if isinstance(kind, Id)]
    owners = [at for at in owners if str(names[at]) == str(item)] or owners
    if not owners or len(encoder.kinds) < 2:
        return None
    rng = np.random.default_rng(0)
    column_of = columns_of(encoder)
    some = matrix
    if matrix.shape[0] > _SEARCHED_ROWS:
        some = matrix[np.sort(rng.choice(matrix.shape[0], _SEARCHED_ROWS, False))]
    height = some.shape[0]
    cells = np.repeat(np.arange(height), np.diff(some.indptr)) * len(names) + column_of[some.indices]
    # A number that is the same for equal cells.
    marks = np.bincount(cells, some.data * rng.random(len(column_of))[some.indices], height * len(names))
    marks = marks.reshape(height, -1)
    found = {
        owner: tuple(np.flatnonzero(is_open & _is_determined(marks, owner, rng)).tolist()) for owner in owners
    }
    if not (found := {owner: columns for owner, columns in found.items() if columns}):
        return None
    nothing = csr_array((encoder.n_features, len(column_of)), dtype=np.float32)
    return Lookups(found, nothing).including(encoder, matrix)


def columns_of(encoder: Encoder) -> Int[np.ndarray, " features+fields"]:
    """The column of each feature of a table, and −1 for the unseen ones."""
    sizes = np.diff(encoder.firsts, append=encoder.n_features)
    return np.append(
        np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), np.full(encoder.n_fields, -1, np.int32)
    )


def _is_determined(
    marks: Float[np.ndarray, "rows columns"], owner: int, rng: np.random.Generator
) -> Bool[np.ndarray, " columns"]:
    # Neighbours in the file often share a user or a day, so each id's rows are paired in a random order.
    order = rng.permutation(len(marks))
    order = order[np.argsort(marks[order, owner])]
    pairs = np.flatnonzero(np.diff(marks[order, owner]) == 0)
    if not len(pairs):
        return np.zeros(marks.shape[1], bool)
    pairs = pairs[:: len(pairs) // _PAIRS + 1]
    same = (marks[order[pairs]] == marks[order[pairs + 1]]).mean(0)
    one, other = (rng.integers(len(marks), size=_PAIRS) for _ in range(2))
    chance = (marks[one] == marks[other]).mean(0)
    is_other = np.arange(marks.shape[1]) != owner
    return is_other & (same - chance >= _AGREEMENT * (1 - chance)) & (chance ** len(pairs) < _LUCK)


def _last_rows(
    rows: csr_array, column_of: Int[np.ndarray, " width"], owner: int
) -> Int[np.ndarray, " width"]:
    entries = np.flatnonzero((column_of == owner)[rows.indices])
    last = np.full(len(column_of), -1)
    last[rows.indices[entries]] = entries
    return np.where(last < 0, -1, rows.indptr.searchsorted(last, side="right") - 1)
