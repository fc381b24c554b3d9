"""The first rows of ids that came by `update`, kept in memory so that each can be solved afresh from all.

Few rows are far from average ones, so this is where the approximation for known ids would cost most.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.io.libsvm import stacked_rows

MOST_ROWS, MOST_ROWS_OF_AN_ID = 2**18, 64
Features = Int[np.ndarray, " features"]


class Observed(NamedTuple):
    """Rows of a design matrix, with their encoded targets and weights."""

    matrix: csr_array
    y: Float[np.ndarray, " rows"]
    weight: Float[np.ndarray, " rows"]

    def take(self, rows: Int[np.ndarray, " taken"] | slice) -> "Observed":
        return Observed(self.matrix[rows], self.y[rows], self.weight[rows])

    def then(self, other: "Observed") -> "Observed":
        matrix = stacked_rows([self.matrix, other.matrix])
        return Observed(matrix, np.append(self.y, other.y), np.append(self.weight, other.weight))

    def renumbered(self, indices: Int[np.ndarray, " entries"], width: int) -> "Observed":
        return self._replace(
            matrix=csr_array((self.matrix.data, indices, self.matrix.indptr), (len(self.y), width))
        )


NO_ROWS = Observed(csr_array((0, 0), dtype=np.float32), np.zeros(0), np.zeros(0))


class Journal(NamedTuple):
    """A row stands once for each young id in it, its owner."""

    rows: Observed = NO_ROWS
    owners: Int[np.ndarray, " rows"] = np.zeros(0, int)

    def renumbered(self, positions: Features, n_features: int, n_fields: int) -> "Journal":
        numbers = np.append(positions, n_features + np.arange(n_fields))
        rows = self.rows.renumbered(numbers[self.rows.matrix.indices], n_features + n_fields)
        return Journal(rows, positions[self.owners])

    def holds_all_rows(self, counts: Float[np.ndarray, " features"]) -> Bool[np.ndarray, " features"]:
        """True also of a feature that has none."""
        return np.bincount(self.owners, self.rows.weight, len(counts)) >= counts * (1 - 1e-5)

    def replay(self, is_replayed: Bool[np.ndarray, " features"], width: int) -> Observed:
        """These ids' rows. Their other features have learned from them, so are numbered from `width`."""
        chosen = np.flatnonzero(is_replayed[self.owners])
        rows = self.rows.take(chosen)
        indices, starts = rows.matrix.indices, rows.matrix.indptr[:-1]
        is_other = ~np.pad(is_replayed, (0, width - len(is_replayed)))[indices]
        rows = rows.renumbered(indices + width * is_other, 2 * width)
        # A row of several replayed ids must count once, so it is left to the first of them.
        return rows.take(
            np.flatnonzero(np.minimum.reduceat(rows.matrix.indices, starts) == self.owners[chosen])
        )

    def extended(self, new: Observed, is_young: Bool[np.ndarray, " width"]) -> "Journal":
        indices, size = new.matrix.indices, len(is_young)
        n_rows = np.bincount(self.owners, minlength=size) + np.bincount(indices, minlength=size)
        entries = np.flatnonzero((is_young & (n_rows <= MOST_ROWS_OF_AN_ID))[indices])
        rows = self.rows.then(new.take(new.matrix.indptr.searchsorted(entries, side="right") - 1))
        owners = np.append(self.owners, indices[entries])
        kept = np.flatnonzero(n_rows[owners] <= MOST_ROWS_OF_AN_ID)[-MOST_ROWS:]
        return Journal(rows.take(kept), owners[kept])
