"""How the columns of a table become features."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.data.arrow import TEXT, from_numpy, gaps, to_numpy
from jaxfm.data.bins import fit_edges
from jaxfm.data.cells import decoded, measure, parsed, read_amounts, read_ids, read_tokens
from jaxfm.data.columns import Id, Kind, Number, Tokens
from jaxfm.data.errors import RowError
from jaxfm.data.hashing import bucket_of
from jaxfm.data.rows import MAX_VALUE, row_starts
from jaxfm.data.scaling import Scaling, Weights, fit_scaling
from jaxfm.data.table import n_rows, read_columns
from jaxfm.data.vocabulary import UNSEEN, Vocabulary, vocabulary

_LUCK = 0.01


class Entries(NamedTuple):
    """A column's entries in row order, numbered from its first feature. No `starts` means one a row."""

    feature: Int[np.ndarray, " entries"]
    value: Float[np.ndarray, " entries"] | float
    starts: Int[np.ndarray, " rows+1"] | None = None


@dataclass(frozen=True, eq=False)
class LabelCode:
    """An Id or Tokens column: a feature for each label, then one for any gaps and one for any rare ids."""

    name: Hashable
    kind: Id | Tokens
    has_gaps: bool
    labels: Vocabulary
    all_distinct: bool
    is_text: bool = False  # whether ids such as 7 came as text, and so are given back as text
    has_rare: bool = False
    rare_share: float = 0.0  # of the training rows

    @property
    def seen(self) -> Bool[np.ndarray, " features"]:
        return np.ones(self.size, bool)

    @property
    def size(self) -> int:
        return len(self.labels) + self.has_gaps + self.has_rare

    def names(self) -> list[str]:
        labels = self.labels.texts.to_pylist()
        extras = [f"{self.name} missing"] * self.has_gaps + [f"{self.name} rare"] * self.has_rare
        return [f"{self.name}={label}" for label in labels] + extras

    def describe(self) -> str:
        plural = "s" * (len(self.labels) != 1)
        text = f"{type(self.kind).__name__.lower()}, {len(self.labels):,} value{plural}"
        text += f", and rare ones in {self.rare_share:.0%} of the rows" * self.has_rare
        return text + ", different in every row (nothing to learn from)" * self.all_distinct

    def read(self, cells: pa.Array) -> pa.Array:
        """The ids or tokens in some cells."""
        return _labels(cells, self.kind, self.name)

    def including(self, ids: pa.Array) -> tuple["LabelCode", Int[np.ndarray, " features"]]:
        """The code with a feature for each of these ids too, and the new number of each present one."""
        labels, positions = self.labels.including(ids)
        extras = len(labels) + np.arange(self.size - len(self.labels))
        return replace(self, labels=labels), np.append(positions, extras).astype(int)

    def common(self, ids: pa.Array, weights: Weights = None) -> pa.Array:
        """Those of the ids that have `min_count` rows among them."""
        if not isinstance(self.kind, Id) or self.kind.min_count == 1:
            return ids
        encoded = pc.dictionary_encode(ids, null_encoding="encode")
        counts = np.bincount(to_numpy(encoded.indices), weights)
        # Ten weights of 0.3 add up to a hair below 3.
        return encoded.dictionary.take(from_numpy(np.flatnonzero(counts >= self.kind.min_count - 1e-6)))

    def is_rare(self, ids: pa.Array) -> Bool[np.ndarray, " ids"]:
        return (self.labels.find(ids) == UNSEEN) & ~gaps(ids)

    def entries(self, cells: pa.Array) -> Entries:
        cells = decoded(cells)
        if isinstance(self.kind, Tokens):
            return self._token_entries(cells, self.kind.separator)
        feature = self.labels.find(read_ids(cells, self.name))
        if self.has_rare:
            feature = np.where(feature == UNSEEN, self.size - 1, feature)
        if cells.null_count:
            feature = np.where(gaps(cells), len(self.labels) if self.has_gaps else UNSEEN, feature)
        return Entries(feature, 1.0)

    def _token_entries(self, cells: pa.Array, separator: str | None) -> Entries:
        rows, tokens, values = read_tokens(cells, separator, self.name)
        distinct = pc.dictionary_encode(tokens)
        feature = self.labels.find(distinct.dictionary)
        # Each unseen token gets a number of its own for now, so that only true repeats are summed.
        feature = np.where(feature == UNSEEN, self.size + 1 + np.arange(len(feature)), feature)
        empty = np.flatnonzero(gaps(cells))
        features = np.append(feature[to_numpy(distinct.indices)], np.full(len(empty), len(self.labels)))
        summed = csr_array(
            (np.append(values, np.ones(len(empty))), (np.append(rows, empty), features)),
            (len(cells), self.size + 1 + len(feature)),
        )
        return Entries(
            np.where(summed.indices < self.size, summed.indices, UNSEEN), summed.data, summed.indptr
        )


@dataclass(frozen=True, eq=False)
class NumberCode:
    """A Number column: a feature for the amount, then one for gaps if training had any."""

    name: Hashable
    kind: Number
    has_gaps: bool
    scaling: Scaling
    has_non_zeros: bool
    measure: str | None

    @property
    def seen(self) -> Bool[np.ndarray, " features"]:
        return np.array([self.has_non_zeros] + [True] * self.has_gaps)

    @property
    def size(self) -> int:
        return 1 + self.has_gaps

    def names(self) -> list[str]:
        return [str(self.name)] + [f"{self.name} missing"] * self.has_gaps

    def describe(self) -> str:
        return f"number, {self.scaling.describe() if self.has_non_zeros else 'constant'}"

    def entries(self, cells: pa.Array) -> Entries:
        values = self.scaling.apply(_amounts(self, cells))
        if self.scaling.limit > MAX_VALUE and (huge := np.abs(values) > MAX_VALUE).any():
            raise RowError(f"Column {self.name!r} is beyond float32 in", huge.argmax(), "; let it be scaled.")
        feature = np.zeros(len(values), np.int32)
        if not self.has_non_zeros:
            feature[:] = UNSEEN
        if np.count_nonzero(missing := np.isnan(values)):
            # A gap that training never had gets the value 0, which for a centred column is its mean.
            values[missing] = self.has_gaps
            feature[missing] = 1 if self.has_gaps else UNSEEN
        return Entries(feature, values)


@dataclass(frozen=True, eq=False)
class BucketCode:
    """A hashed Id column: a feature for each bucket, then one for gaps if training had any."""

    name: Hashable
    kind: Id
    has_gaps: bool
    filled: Bool[np.ndarray, " buckets"]

    @property
    def seen(self) -> Bool[np.ndarray, " features"]:
        return np.append(self.filled, np.ones(int(self.has_gaps), bool))

    @property
    def size(self) -> int:
        return len(self.filled) + self.has_gaps

    def names(self) -> list[str]:
        buckets = [f"{self.name} bucket {bucket}" for bucket in range(len(self.filled))]
        return buckets + [f"{self.name} missing"] * self.has_gaps

    def describe(self) -> str:
        return f"id, hashed, {np.count_nonzero(self.filled):,} of {len(self.filled):,} buckets filled"

    def filling(self, cells: pa.Array) -> "BucketCode":
        """The code with these cells' buckets filled too."""
        filled = self.filled.copy()
        filled[bucket_of(read_ids(cells, self.name).drop_null(), len(filled))] = True
        return replace(self, filled=filled)

    def entries(self, cells: pa.Array) -> Entries:
        bucket = bucket_of(read_ids(cells, self.name), len(self.filled))
        return _one_hot(self, np.where(self.filled[bucket], bucket, UNSEEN), bucket == UNSEEN)


@dataclass(frozen=True, eq=False)
class BinCode:
    """A binned Number column: a feature for each bin, then one for gaps if training had any."""

    name: Hashable
    kind: Number
    has_gaps: bool
    edges: Float[np.ndarray, " edges"]
    measure: str | None  # None if training had only gaps

    @property
    def seen(self) -> Bool[np.ndarray, " features"]:
        return np.array([self.measure is not None] * (len(self.edges) + 1) + [True] * self.has_gaps)

    @property
    def size(self) -> int:
        return len(self.edges) + 1 + self.has_gaps

    def names(self) -> list[str]:
        bounds = pairwise([-np.inf, *self.edges.tolist(), np.inf])
        bins = [f"{self.name} in [{low:.12g}, {high:.12g})" for low, high in bounds]
        return bins + [f"{self.name} missing"] * self.has_gaps

    def describe(self) -> str:
        return f"number, {len(self.edges) + 1:,} bin" + "s" * bool(len(self.edges))

    def entries(self, cells: pa.Array) -> Entries:
        amounts = _amounts(self, cells)
        feature = self.edges.searchsorted(amounts, side="right")
        return _one_hot(self, np.where(self.measure is None, UNSEEN, feature), np.isnan(amounts))


ColumnCode = LabelCode | NumberCode | BucketCode | BinCode


def table_fields(codes: Sequence[ColumnCode]) -> tuple[list[int], tuple[str, ...]]:
    """The field of each column, and the name of each field."""
    keys = [None if isinstance(code, NumberCode) else str(code.name) for code in codes]
    numbers = {key: field for field, key in enumerate(dict.fromkeys(keys))}
    return [numbers[key] for key in keys], tuple("numbers" if key is None else key for key in numbers)


def table_design(
    codes: Sequence[ColumnCode],
    firsts: Sequence[int],
    X: Any,
    fields: Int[np.ndarray, " features"],
    n_fields: int,
) -> tuple[csr_array, list[Hashable]]:
    """The design matrix, and the columns that are mostly unseen. `firsts` are their first features."""
    columns = read_columns(X, [code.name for code in codes])
    parts = []
    mostly_unseen = []
    for code, first, cells in zip(codes, firsts, columns, strict=True):
        part = code.entries(cells)
        feature = np.add(part.feature, first, dtype=np.int32)
        unseen = part.feature == UNSEEN
        if has_unseen := np.count_nonzero(unseen):
            feature[unseen] = len(fields) + fields[first]
        if (has_unseen or getattr(code, "has_rare", False)) and _is_mostly_unseen(code, part, unseen):
            mostly_unseen.append(code.name)
        parts.append(Entries(feature, part.value, part.starts))
    height = len(columns[0]) if columns else n_rows(X)
    return _side_by_side(parts, height, len(fields) + n_fields), mostly_unseen


def _is_mostly_unseen(code: ColumnCode, part: Entries, unseen: Bool[np.ndarray, " entries"]) -> bool:
    usual = 0.0
    if isinstance(code, NumberCode) and not code.has_non_zeros:
        unseen = unseen & (part.value != 0)
    elif isinstance(code, LabelCode) and code.has_rare:
        # New ids look like rare ones, so only far more of them than in training is a sign.
        unseen = unseen | (part.feature == code.size - 1)
        usual = code.rare_share
    count = int(np.count_nonzero(unseen))
    return 2 * count > (1 + usual) * len(unseen) and usual**count < _LUCK


def plain_design(codes: Sequence[ColumnCode], X: Any) -> csr_array:
    """The columns' features, without what is unseen."""
    *firsts, size = accumulate((code.size for code in codes), initial=0)
    return table_design(codes, firsts, X, np.broadcast_to(0, size), 1)[0][:, :size]


def fit_column(
    name: Hashable, kind: Kind, cells: pa.Array, weights: Weights, named: pa.Array | None = None
) -> ColumnCode:
    """The `named` ids get a feature however few rows they have."""
    if isinstance(kind, Number):
        cells = parsed(cells, name)
        amounts = read_amounts(cells, name)
        has_gaps = bool(np.isnan(amounts).any())
        if kind.bins:
            return BinCode(name, kind, has_gaps, fit_edges(amounts, weights, kind.bins), measure(cells))
        scaling = fit_scaling(amounts, weights, kind.scale)
        has_non_zeros = bool((np.abs(scaling.apply(amounts)) > 0).any())
        return NumberCode(name, kind, has_gaps, scaling, has_non_zeros, measure(cells))
    ids = _labels(cells, kind, name)
    if pa.types.is_floating(cells.type):
        _warn_if_rounded(to_numpy(cells), name)
    if isinstance(kind, Id) and kind.buckets:
        return BucketCode(name, kind, cells.null_count > 0, np.zeros(kind.buckets, bool)).filling(ids)
    labels = vocabulary(ids)
    # A Tokens column without a token still needs a feature, or its field would be empty.
    has_gaps = cells.null_count > 0 or len(labels) == 0
    is_text = ids.type == TEXT
    if isinstance(kind, Tokens):
        return LabelCode(name, kind, has_gaps, labels, False, is_text)
    all_distinct = len(labels) == len(cells) > 1
    code = LabelCode(name, replace(kind, side=None, history=()), has_gaps, labels, all_distinct, is_text)
    if kind.min_count > 1:
        code = replace(code, labels=vocabulary(code.common(ids, weights)))
    code = code if named is None else code.including(named)[0]
    share = float(code.is_rare(ids).mean()) if kind.min_count > 1 else 0.0
    return replace(code, has_rare=share > 0, rare_share=share)


def _amounts(code: NumberCode | BinCode, cells: pa.Array) -> Float[np.ndarray, " rows"]:
    cells = parsed(cells, code.name)
    amounts = read_amounts(cells, code.name)
    # A spreadsheet's serial number for a date would pass for a moment in 1970.
    if code.measure and (found := measure(cells)) not in (None, code.measure):
        raise ValueError(
            f"Column {code.name!r} held {code.measure} in training, but now holds {found}. Convert it."
        )
    return amounts


def _one_hot(
    code: BucketCode | BinCode, feature: Int[np.ndarray, " rows"], is_gap: Bool[np.ndarray, " rows"]
) -> Entries:
    return Entries(np.where(is_gap, code.size - 1 if code.has_gaps else UNSEEN, feature), 1.0)


def _labels(cells: pa.Array, kind: Id | Tokens, name: Hashable) -> pa.Array:
    return read_ids(cells, name) if isinstance(kind, Id) else read_tokens(cells, kind.separator, name)[1]


def _warn_if_rounded(ids: Float[np.ndarray, " rows"], name: Hashable) -> None:
    if np.abs(ids).max() > 2.0 ** (np.finfo(ids.dtype).nmant + 1):
        warnings.warn(
            f"The ids in column {name!r} are too large for {ids.dtype}, so some may have been rounded "
            "into one. Read the column as integers or text.",
            stacklevel=2,
        )


def _side_by_side(parts: list[Entries], height: int, width: int) -> csr_array:
    """Like `scipy.sparse.hstack`, but it keeps repeats apart and is quick for one row."""
    ragged = [np.diff(part.starts) for part in parts if part.starts is not None]
    starts = row_starts(sum(ragged, np.full(height, len(parts) - len(ragged))))
    features = np.empty(starts[-1], np.int32)
    values = np.empty(starts[-1], np.float32)
    free = starts[:-1]
    for column, part in enumerate(parts):
        if not ragged:
            places: Any = slice(column, None, len(parts))
        elif part.starts is None:
            places = free
            free = free + 1
        else:
            lengths = np.diff(part.starts)
            places = np.repeat(free - part.starts[:-1], lengths) + np.arange(len(part.feature))
            free = free + lengths
        features[places] = part.feature
        values[places] = part.value
    matrix = csr_array((values, features, starts), (height, width))
    matrix.eliminate_zeros()
    return matrix
