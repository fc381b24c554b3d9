"""The encoder: what is learned from training rows to turn any rows into features."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array, issparse

from jaxfm.data.cells import decoded
from jaxfm.data.columns import Id, Kind, Number, column_tuple
from jaxfm.data.fields import Fields, field_labels, infer_fields, labels_of, number_fields
from jaxfm.data.kinds import choose_kinds
from jaxfm.data.matrix_code import MatrixCode, as_csr, fit_matrix, is_almost_empty, plain_code
from jaxfm.data.rows import Rows, from_csr, to_csr
from jaxfm.data.scaling import Weights
from jaxfm.data.side import Side, SideCode, fit_side, read_side
from jaxfm.data.state import Arrays, Code, pack, unpack
from jaxfm.data.table import as_dense, column_names, is_table, listing, n_rows, read_columns
from jaxfm.data.table_code import ColumnCode, fit_column, table_design, table_fields
from jaxfm.data.vocabulary import distinct

Columns = Kind | Mapping[Any, Kind] | None


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """The features of a table or matrix. `jaxfm.encoder` makes one.

    Attributes:
        fields: the field, and so the prior group, of each feature.
        field_names: a name for each field.
        seen: whether each feature had a non-zero value in training.
        sides: the side tables and histories, for each column that has any.
    """

    code: Code
    fields: Int[np.ndarray, " features"]
    field_names: tuple[str, ...]
    seen: Bool[np.ndarray, " features"]
    sides: tuple[SideCode, ...] = ()

    def __post_init__(self) -> None:
        self.fields.flags.writeable = self.seen.flags.writeable = False

    @property
    def n_features(self) -> int:
        return len(self.fields)

    @property
    def n_fields(self) -> int:
        return len(self.field_names)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A name for each feature, such as `user=7`."""
        parts = [self.code] if isinstance(self.code, MatrixCode) else self.code
        return tuple(name for part in parts for name in part.names())

    @property
    def column_names(self) -> list[Hashable] | None:
        """The columns that a table must have, or None if the encoder takes matrices."""
        return None if isinstance(self.code, MatrixCode) else [column.name for column in self.code]

    @property
    def kinds(self) -> dict[Hashable, Kind]:
        """The kind of each column of a table; empty for a matrix."""
        return {} if isinstance(self.code, MatrixCode) else {column.name: column.kind for column in self.code}

    @cached_property
    def firsts(self) -> Int[np.ndarray, " columns"]:
        """The first feature of each column of a table."""
        sizes = [] if isinstance(self.code, MatrixCode) else [column.size for column in self.code]
        return np.cumsum([0, *sizes])[:-1]

    @property
    def side(self) -> tuple[Side, ...]:
        """The ids' attributes and histories, as `jaxfm.bayes.prior` takes them."""
        return tuple(
            Side(int(self.firsts[side.column]), side.components(), side.group_of) for side in self.sides
        )

    def describe(self) -> list[str]:
        """A line for each column of a table, or two for a matrix."""
        if isinstance(self.code, MatrixCode):
            return [self.code.describe(), f"fields: {listing(self.field_names, most=6)}"]
        lines = [
            [f"{column.name}: {column.describe()}{', with gaps' * column.has_gaps}"] for column in self.code
        ]
        for side in self.sides:
            lines[side.column] += [f"  with {group.describe()}" for group in side.groups]
        return [line for column in lines for line in column]

    def __repr__(self) -> str:
        return "\n  ".join(
            [f"Encoder(n_features={self.n_features}, n_fields={self.n_fields})", *self.describe()]
        )


def encoder(
    X: Any, categorical: Any = None, columns: Columns = None, fields: Any = None, *, weights: Any = None
) -> Encoder:
    """Learn the features of a table or matrix: its ids, tokens, scalings and fields.

    Args:
        X: a pandas, polars or pyarrow table, a dict of columns, a dense or sparse matrix, or `Rows`.
        categorical: the names of the id columns, or their positions in a dense matrix.
        columns: `Id()`, `Number()` or `Tokens()` for each column name, or one kind for all.
        fields: for a matrix, a label for each column; columns with one label share a prior.
            The `fields` of a libffm file serve too.
        weights: a positive weight for each row, which counts as that many copies.

    Example:
        >>> encoder({"user": [7, 9, 7], "price": [1.5, 2.0, 9.5]}, categorical=["user"]).names
        ('user=7', 'user=9', 'price')
    """
    if is_table(X) and not column_names(X):
        raise ValueError("X has no columns.")
    if (count := n_rows(X)) == 0:
        raise ValueError("X has no rows.")
    weights = _checked_weights(weights, count)
    by_column = is_by_column(categorical, columns)
    if isinstance(X, Rows):
        if by_column or columns not in (None, Number(scale=False)):
            raise ValueError("Rows are already encoded, so categorical and columns do not apply.")
        return _rows_encoder(X, fields, weights)
    if issparse(X) and by_column:
        raise ValueError(
            "A sparse matrix holds amounts: drop categorical, and pass one Number() as columns. "
            "Ids, buckets and bins need a table or a dense matrix."
        )
    if not (is_table(X) or by_column):
        return _matrix_encoder(
            as_csr(X), columns if isinstance(columns, Number) else Number(), fields, weights
        )
    if fields is not None:
        raise ValueError("fields is for a matrix of amounts; in a table each id column is a field already.")
    return _table_encoder(X if is_table(X) else dict(enumerate(as_dense(X).T)), categorical, columns, weights)


def is_by_column(categorical: Any, columns: Columns) -> bool:
    """Whether these arguments make a matrix a table whose column names are its positions."""
    is_plain = columns is None or (isinstance(columns, Number) and not columns.bins)
    return bool(column_tuple(categorical)) or not is_plain


def identity(n_features: int, fields: Any = None) -> Encoder:
    """The encoder of a matrix whose columns are the features as they are."""
    if fields is None:
        numbers = np.zeros(n_features, np.int32)
        names = ("columns",)
        return Encoder(plain_code(n_features), numbers, names, np.ones(n_features, bool))
    labels = field_labels(fields, n_features)
    return Encoder(plain_code(n_features), *number_fields(labels), np.ones(n_features, bool))


def design(encoder: Encoder, X: Any) -> csr_array:
    """X as a float32 matrix [rows, n_features + n_fields], with no stored zeros.

    Column `n_features + g` stands for any unseen feature of field g, and a row holds it once for each
    such feature. SciPy sums those repeats in `astype` and most arithmetic, so read the arrays directly.
    """
    code = encoder.code
    if isinstance(X, Rows):
        return _mark_unseen(encoder, to_csr(X, encoder.n_features), False)
    if isinstance(code, MatrixCode):
        matrix = _mark_unseen(encoder, *code.features(_matrix_for(code, X)))
        if 2 * np.count_nonzero(matrix.indices >= encoder.n_features) > matrix.nnz:
            warnings.warn("Most entries of X are in columns that were unseen in training.", stacklevel=2)
        return matrix
    return design_of_columns(encoder, _table_for(code, X), range(len(code)))


def design_of_columns(
    encoder: Encoder, table: Any, positions: Sequence[int], warns: bool = True
) -> csr_array:
    """`design` for some of a table's columns alone."""
    assert isinstance(encoder.code, tuple)
    codes = [encoder.code[at] for at in positions]
    firsts = [int(encoder.firsts[at]) for at in positions]
    matrix, mostly_unseen = table_design(codes, firsts, table, encoder.fields, encoder.n_fields)
    for name in mostly_unseen if warns else ():
        warnings.warn(
            f"Most of column {name!r} is unseen in training, so it counts as average.", stacklevel=2
        )
    return matrix


def encode(encoder: Encoder, X: Any) -> Rows:
    """X as padded `Rows` for the pure core. What was unseen in training becomes padding."""
    matrix = design(encoder, X)
    unseen = matrix.indices >= encoder.n_features
    matrix.indices[unseen], matrix.data[unseen] = 0, 0
    return from_csr(matrix)


def to_state(encoder: Encoder) -> tuple[dict[str, Any], Arrays]:
    """The encoder as JSON values and C-ordered numeric arrays."""
    return pack(encoder.code, encoder.fields, encoder.field_names, encoder.seen, encoder.sides)


def from_state(meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Encoder:
    """The inverse of `to_state`. Anything that it could not have written raises ValueError."""
    return Encoder(*unpack(meta, arrays))


def as_given(encoder: Encoder, X: Any) -> Any:
    """X as the encoder was built on it: a sparse matrix, or a table."""
    code = encoder.code
    return _matrix_for(code, X) if isinstance(code, MatrixCode) else _table_for(code, X)


def _table_encoder(X: Any, categorical: Any, columns: Columns, weights: Weights) -> Encoder:
    names = column_names(X)
    table = dict(zip(names, read_columns(X, names), strict=True))
    declared = {str(name): kind for name, kind in columns.items()} if isinstance(columns, Mapping) else {}
    joined = {
        name: read_side(kind.side, name)
        for name in names
        if isinstance(kind := declared.get(str(name), columns), Id) and kind.side is not None
    }
    attributes = [dict(list(side.items())[1:]) for side in joined.values()]
    kinds, *side_kinds = choose_kinds(table, attributes, categorical, columns)
    codes = [
        fit_column(name, kinds[name], decoded(cells), weights, joined.get(name, {}).get(name))
        for name, cells in table.items()
    ]
    attribute_kinds = dict(zip(joined, side_kinds, strict=True))
    sides = tuple(
        fit_side(codes, at, table, kind, joined.get(name, {}), attribute_kinds.get(name, {}), weights)
        for at, (name, kind) in enumerate(kinds.items())
        if isinstance(kind, Id) and (name in joined or kind.history)
    )
    return of_columns(codes, sides)


def of_columns(codes: Sequence[ColumnCode], sides: tuple[SideCode, ...] = ()) -> Encoder:
    numbers, field_names = table_fields(codes)
    fields = np.repeat(np.array(numbers, np.int32), [code.size for code in codes])
    return Encoder(tuple(codes), fields, field_names, np.concatenate([code.seen for code in codes]), sides)


def _matrix_encoder(matrix: csr_array, kind: Number, fields: Any, weights: Weights) -> Encoder:
    if matrix.shape[1] == 0:
        raise ValueError("X has no columns.")
    code, compact = fit_matrix(matrix, kind, weights)
    features, _ = code.features(matrix)
    return Encoder(code, *matrix_fields(code, compact, fields, weights), _has_non_zeros(features))


def matrix_fields(code: MatrixCode, compact: csr_array, fields: Any, weights: Weights) -> Fields:
    """The field of each feature. `compact` has the code's columns alone."""
    if fields is None:
        numbers, names = infer_fields(compact, weights, code.columns)
    else:
        numbers, names = number_fields(labels_of(fields, code.columns, code.width))
    return np.append(numbers, numbers[code.nearest_feature(code.with_gaps)]), names


def _rows_encoder(rows: Rows, fields: Any, weights: Weights) -> Encoder:
    labels = None if fields is None else field_labels(fields)
    matrix = to_csr(rows, None if labels is None else len(labels))
    if (width := matrix.shape[1]) == 0:
        raise ValueError("Rows holds only padding; pass fields to say how many features there are.")
    if labels is None and width > 2**26 and is_almost_empty(width, len(distinct(matrix.indices))):
        raise ValueError(
            f"Rows.index reaches {width - 1:,}, which makes as many features, nearly all unused. "
            "Number them from 0, or pass a SciPy sparse matrix, whose unused columns are dropped."
        )
    numbers, names = (
        infer_fields(matrix, weights, np.arange(width)) if labels is None else number_fields(labels)
    )
    return Encoder(plain_code(width), numbers, names, _has_non_zeros(matrix))


def _has_non_zeros(matrix: csr_array) -> Bool[np.ndarray, " features"]:
    seen = np.zeros(matrix.shape[1], bool)
    seen[matrix.indices[matrix.data != 0]] = True
    return seen


def _mark_unseen(
    encoder: Encoder, matrix: csr_array, borrowed: Bool[np.ndarray, " entries"] | bool
) -> csr_array:
    unseen = borrowed | ~encoder.seen[matrix.indices]
    features = matrix.indices.astype(np.int32, copy=False)
    features[unseen] = encoder.n_features + encoder.fields[features[unseen]]
    starts = matrix.indptr.astype(np.int32, copy=False) if matrix.nnz < 2**31 else matrix.indptr
    marked = csr_array(
        (matrix.data, features, starts), (matrix.shape[0], encoder.n_features + encoder.n_fields)
    )
    marked.eliminate_zeros()
    return marked


def _matrix_for(code: MatrixCode, X: Any) -> csr_array:
    if is_table(X):
        raise TypeError("The encoder was built on a matrix, so X must be a matrix too, not a table.")
    return as_csr(X if issparse(X) else _dense_of_width(X, code.width))


def _table_for(codes: tuple[ColumnCode, ...], X: Any) -> Any:
    if is_table(X):
        return X
    names = [code.name for code in codes]
    if issparse(X) or names != list(range(len(names))):
        raise TypeError(f"X must be a table with the columns {listing(names)}, not {type(X).__name__}.")
    return dict(enumerate(_dense_of_width(X, len(names)).T))


def _dense_of_width(X: Any, width: int) -> np.ndarray:
    dense = np.zeros((0, width)) if isinstance(X, list) and not X else as_dense(X)
    if dense.shape[1] != width:
        raise ValueError(f"X has {dense.shape[1]:,} columns, but the encoder was built on {width:,}.")
    return dense


def _checked_weights(weights: Any, count: int) -> Weights:
    if weights is None:
        return None
    weights = np.asarray(weights, np.float64)
    if weights.shape != (count,):
        raise ValueError(
            f"weights must have one value for each of {count:,} rows, not shape {weights.shape}."
        )
    if (wrong := ~(np.isfinite(weights) & (weights > 0))).any():
        raise ValueError(
            f"weights must be positive and finite, but row {wrong.argmax()} has {weights[wrong][0]}."
        )
    return weights
