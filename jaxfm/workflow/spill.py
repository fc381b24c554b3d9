"""Parts of a stream, and the files in which they wait. Those are private, so they can be pickles."""

import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int
from scipy.sparse import csr_array, issparse

from jaxfm.data.arrow import from_numpy
from jaxfm.data.chunks import joined_cells
from jaxfm.io.libsvm import stacked_rows


class Part(NamedTuple):
    """Some rows: a sparse matrix or a dict of Arrow arrays, with their target and weights."""

    X: Any
    target: pa.Array
    weight: Float[np.ndarray, " rows"]

    def take(self, rows: Int[np.ndarray, " taken"]) -> "Part":
        index = from_numpy(rows)
        X = self.X[rows] if issparse(self.X) else {name: cells.take(index) for name, cells in self.X.items()}
        return Part(X, self.target.take(index), self.weight[rows])


def joined(parts: Sequence[Part]) -> Part:
    matrices, targets, weights = zip(*parts, strict=True)
    X: csr_array | dict[Hashable, pa.Array]
    if issparse(matrices[0]):
        X = stacked_rows(matrices)
    else:
        X = {name: joined_cells([table[name] for table in matrices], name) for name in matrices[0]}
    return Part(X, joined_cells(targets, "y"), np.concatenate(weights))


def gathered(parts: Iterable[Part], n_rows: int) -> Iterator[Part]:
    """Neighbours joined until they have this many rows."""
    waiting = []
    count = 0
    for part in parts:
        waiting.append(part)
        count += len(part.weight)
        if count >= n_rows:
            part = joined(waiting)
            waiting = []
            count = 0
            yield part
    if waiting:
        yield joined(waiting)


def append(path: Path, part: Part) -> None:
    X = part.X
    if issparse(X):
        # Click logs hold little but ones, which would be most of the file.
        X = None if (X.data == 1).all() else X.data, X.indices, X.indptr, X.shape
    with path.open("ab") as file:
        pickle.dump((X, *part[1:]), file, protocol=5)


def parts_in(path: Path) -> Iterator[Part]:
    with path.open("rb") as file:
        while file.peek(1):
            X, target, weight = pickle.load(file)
            if isinstance(X, tuple):
                values, columns, starts, shape = X
                values = np.ones(len(columns), "f4") if values is None else values
                X = csr_array((values, columns, starts), shape)
            yield Part(X, target, weight)
