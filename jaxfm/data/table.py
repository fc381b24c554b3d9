"""Columns and rows of every form of input."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from os import PathLike
from typing import Any

import jax
import narwhals as nw
import numpy as np
import pyarrow as pa
from jaxtyping import Int, Shaped
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe
from scipy import sparse

from jaxfm.data.arrow import TEXT, from_numpy, to_arrow
from jaxfm.data.cells import decoded
from jaxfm.data.rows import Rows

_ARROW_TABLES = pa.Table, pa.RecordBatch
_FORMS = "a pandas, polars or pyarrow table, a dict of columns, a matrix [rows, columns] or Rows"


def is_table(X: Any) -> bool:
    """Whether X has named columns."""
    if isinstance(X, np.ndarray) or sparse.issparse(X):  # The DOK format is a dict too.
        return False
    if isinstance(X, (Mapping, *_ARROW_TABLES)) or is_pandas_dataframe(X) or is_polars_dataframe(X):
        return True
    if nw.dependencies.is_polars_lazyframe(X):
        raise TypeError("X is a lazy frame; pass X.collect().")
    return nw.dependencies.is_into_dataframe(X)  # Asked last, as it costs as much as encoding a cell.


def column_names(X: Any) -> list[Hashable]:
    if isinstance(X, _ARROW_TABLES):
        return X.schema.names
    if is_pandas_dataframe(X):
        return X.columns.tolist()
    return list(X if isinstance(X, Mapping) else X.columns)


def match_names(wanted: Iterable[Hashable], names: Sequence[Hashable], role: str) -> list[Hashable]:
    """The table's own name for each wanted one. They match as text: only pandas keeps a name like 0."""
    by_text: dict[str, list[Hashable]] = {}
    for name in names:
        by_text.setdefault(str(name), []).append(name)
    wanted = list(wanted)
    if absent := [name for name in wanted if str(name) not in by_text]:
        raise ValueError(f"X has no column {listing(absent)}, {role}. Its columns are {listing(names)}.")
    if repeated := {str(name) for name in wanted if len(by_text[str(name)]) > 1}:
        raise ValueError(f"X has more than one column named {listing(sorted(repeated))}; rename or drop one.")
    return [by_text[str(name)][0] for name in wanted]


def listing(names: Sequence[Hashable], most: int = 30) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def read_columns(X: Any, names: Sequence[Hashable]) -> list[pa.Array]:
    """Columns of a table as Arrow arrays of one length."""
    own_names = match_names(names, column_names(X), "which the encoder needs")
    chosen = {name: X[name] for name in own_names}
    if isinstance(X, Mapping):
        _common_length(chosen)
    columns = []
    for name, column in chosen.items():
        try:
            columns.append(to_arrow(column))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise ValueError(f"Column {name!r} cannot be read as ids, numbers or tokens: {error}") from error
    return columns


def as_dense(X: Any) -> Shaped[np.ndarray, "rows columns"]:
    """A dense matrix in NumPy. Nested lists keep their cells, so that a large id is not rounded."""
    _refuse_path(X)
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(np.ma.getmaskarray(X), np.array(None), X.data)
    matrix = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
    if matrix.ndim == 0:
        raise TypeError(f"X must be {_FORMS}, not {type(X).__name__}.")
    if matrix.ndim != 2:
        raise ValueError(f"X must be {_FORMS}, with rows of one length; its shape is {matrix.shape}.")
    return matrix


def n_rows(X: Any) -> int:
    if isinstance(X, Rows):
        return len(X.index)
    if isinstance(X, Mapping) and is_table(X):
        return _common_length(X)
    return X.shape[0] if is_table(X) or sparse.issparse(X) or getattr(X, "ndim", 0) == 2 else len(as_dense(X))


def split_target(X: Any, name: Hashable, argument: str = "y") -> tuple[Any, Any]:
    """The table without the named column, and that column."""
    _refuse_path(X)
    if not is_table(X):
        raise TypeError(
            f"{argument}={name!r} names a column, but X is not a table; pass the values themselves."
        )
    names = column_names(X)
    (target,) = match_names([name], names, f"which {argument} names")
    others = [other for other in names if other != target]
    if isinstance(X, Mapping):
        return {other: X[other] for other in others}, X[target]
    return (X.select(others) if isinstance(X, _ARROW_TABLES) else X[others]), X[target]


def take_rows(X: Any, index: Int[np.ndarray, " taken"]) -> Any:
    """The rows at these positions, in a form that encodes as X does."""
    index = np.asarray(index)
    index = np.flatnonzero(index) if index.dtype == bool else index.astype(np.int64, copy=False)
    if isinstance(X, Rows):
        return jax.tree.map(lambda part: np.asarray(part)[index], X)
    if isinstance(X, Mapping) and is_table(X):
        return {name: _take_cells(column, index) for name, column in X.items()}
    if isinstance(X, _ARROW_TABLES):
        # Arrow cannot take from string views.
        fields = [field.with_type(TEXT) if field.type == pa.string_view() else field for field in X.schema]
        return X.cast(pa.schema(fields)).take(from_numpy(index))
    if is_table(X):
        return nw.from_native(X, eager_only=True)[index].to_native()
    return sparse.csr_array(X)[index] if sparse.issparse(X) else as_dense(X)[index]


def _take_cells(column: Any, index: Int[np.ndarray, " taken"]) -> Any:
    return column[index] if isinstance(column, np.ndarray) else to_arrow(column).take(from_numpy(index))


def as_vector(y: Any) -> pa.Array:
    """A target of shape [rows] or [rows, 1] as a flat Arrow array, with nulls for NaN and None.

    Categories stay only if they are ordered.
    """
    if is_table(y):
        if len(names := column_names(y)) != 1:
            raise ValueError(f"y must be one column, but has {len(names)}: {listing(names)}.")
        y = y[names[0]]
    if isinstance(y, list | tuple) and y and isinstance(y[0], list | tuple | np.ndarray):
        y = np.asarray(y, dtype=object)
    if getattr(y, "shape", ())[1:] == (1,):
        y = np.asarray(y.toarray() if sparse.issparse(y) else y)[:, 0]
    if not _is_column(y):
        raise ValueError(f"y must hold one value for each row, but is {_shape_text(y)}.")
    vector = to_arrow(y)
    if pa.types.is_nested(vector.type):
        raise ValueError("y must hold one value for each row, but its cells hold several.")
    return vector if is_ordered(vector) else decoded(vector)


def is_ordered(vector: pa.Array) -> bool:
    """Whether the values are categories with an order of their own, such as a polars Enum."""
    return pa.types.is_dictionary(vector.type) and vector.type.ordered


def _refuse_path(X: Any) -> None:
    if isinstance(X, str | PathLike):
        raise TypeError(f"X must be {_FORMS}, not {type(X).__name__}. jaxfm.io.read(path) reads a file.")


def _is_column(column: Any) -> bool:
    unordered = isinstance(column, (str, bytes, Mapping, set))
    return isinstance(column, Sized) and not unordered and getattr(column, "ndim", 1) == 1


def _shape_text(value: Any) -> str:
    return f"of shape {value.shape}" if hasattr(value, "shape") else f"one {type(value).__name__}"


def _common_length(columns: Mapping[Hashable, Any]) -> int:
    for name, column in columns.items():
        if not _is_column(column):
            raise ValueError(
                f"Column {name!r} must be a list or array with one cell a row, but is {_shape_text(column)}."
            )
    name_of_length = {len(column): name for name, column in columns.items()}
    if len(name_of_length) > 1:
        lengths = ", ".join(f"{name!r} has {length}" for length, name in name_of_length.items())
        raise ValueError(f"The columns of X differ in length: {lengths}.")
    return next(iter(name_of_length), 0)
