"""The form in which data reaches a job. It holds only NumPy and SciPy arrays, which both sides can read."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

Features = dict[str, np.ndarray] | csr_array


@dataclass(frozen=True, eq=False)
class Split:
    """Training and test rows.

    Attributes:
        train, test: a matrix, or named columns, which are ids unless `amounts` is set.
        y, y_test: numbers for a regression, and booleans for a classification. In a ranking, `test` holds
            queries and `y_test` the item that each chose.
        groups: the width of each of a matrix's fields.
        sides: the side table of each id column that has one.
        validation: rows and their targets to stop early on.
    """

    train: Features
    y: np.ndarray
    test: Features
    y_test: np.ndarray
    groups: tuple[int, ...] = ()
    amounts: bool = False
    sides: dict[str, dict[str, Any]] = field(default_factory=dict)
    validation: tuple[Features, np.ndarray] | None = None

    @property
    def is_binary(self) -> bool:
        return self.y.dtype == bool

    @property
    def fields(self) -> np.ndarray:
        """The field of each of a matrix's columns."""
        return np.repeat(np.arange(len(self.groups)), self.groups)

    def only(self, rows: slice | np.ndarray) -> "Split":
        """With just these training rows."""
        return replace(self, train=take(self.train, rows), y=self.y[rows])

    def thinned(self, rows: int) -> "Split":
        train, test = spread(len(self.y), rows), spread(len(self.y_test), rows)
        return replace(self.only(train), test=take(self.test, test), y_test=self.y_test[test])


def spread(total: int, most: int) -> slice:
    """At most `most` evenly spaced rows: files often come sorted, so the first ones would not do."""
    return slice(None, None, -(-total // most))


def take(X: Features, rows: slice | np.ndarray) -> Features:
    return {name: column[rows] for name, column in X.items()} if isinstance(X, dict) else X[rows]


def hold_out(X: Features, y: np.ndarray, is_test: np.ndarray, amounts: bool = False) -> Split:
    return Split(take(X, ~is_test), y[~is_test], take(X, is_test), y[is_test], amounts=amounts)


def turns(ids: np.ndarray) -> np.ndarray:
    """How many earlier rows have each row's id."""
    order = ids.argsort(kind="stable")
    return (np.arange(len(ids)) - np.searchsorted(ids[order], ids[order]))[order.argsort()]
