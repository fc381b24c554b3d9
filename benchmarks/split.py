"""The form in which data reaches a job. It holds only NumPy and SciPy arrays, which both sides can read."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

Features = dict[str, np.ndarray] | csr_array


@dataclass(frozen=True, eq=False)
class Split:
    """Training and test rows.

    Attributes:
        train, test: a matrix, or named columns, which are ids unless `amounts` is set.
        y, y_test: numbers for a regression, and booleans for a classification.
        groups: the width of each of a matrix's fields, which only myFM is told.
    """

    train: Features
    y: np.ndarray
    test: Features
    y_test: np.ndarray
    groups: tuple[int, ...] = ()
    amounts: bool = False

    @property
    def is_binary(self) -> bool:
        return self.y.dtype == bool

    def thinned(self, rows: int) -> "Split":
        train, test = spread(len(self.y), rows), spread(len(self.y_test), rows)
        X, X_test = take(self.train, train), take(self.test, test)
        return replace(self, train=X, y=self.y[train], test=X_test, y_test=self.y_test[test])


def spread(total: int, most: int) -> slice:
    """At most `most` evenly spaced rows: files often come sorted, so the first ones would not do."""
    return slice(None, None, -(-total // most))


def take(X: Features, rows: slice | np.ndarray) -> Features:
    return {name: column[rows] for name, column in X.items()} if isinstance(X, dict) else X[rows]


def hold_out(X: Features, y: np.ndarray, is_test: np.ndarray, amounts: bool = False) -> Split:
    return Split(take(X, ~is_test), y[~is_test], take(X, is_test), y[is_test], amounts=amounts)
