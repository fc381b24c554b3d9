"""A model's columns, split into those of an item and those of a query."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from jaxfm.data.arrow import TEXT, from_numpy, gaps
from jaxfm.data.cells import read_ids
from jaxfm.data.columns import Id
from jaxfm.data.encoder import Encoder, as_given, design, design_of_columns
from jaxfm.data.lookup import Lookups, columns_of
from jaxfm.data.matrix_code import MatrixCode
from jaxfm.data.packed import spread
from jaxfm.data.rows import Rows, at_rows, keep_entries
from jaxfm.data.table import as_vector, column_names, is_table, listing, n_rows, read_columns, take_rows
from jaxfm.data.table_code import LabelCode
from jaxfm.data.vocabulary import UNSEEN, Vocabulary, vocabulary


class Catalogue(NamedTuple):
    """Items, and the design row of each.

    Attributes:
        name: of the item column, or for a matrix the item field.
        ids: int64 or text. For a matrix, its column numbers.
        labels, places: the ids' vocabulary, and each label's position in `ids`.
        columns: the positions of a table's columns that go with the item, its own first.
    """

    name: Hashable
    field: int
    ids: pa.Array
    labels: Vocabulary
    places: Int[np.ndarray, " items"]
    matrix: csr_array
    columns: tuple[int, ...]

    @property
    def features(self) -> Int[np.ndarray, " items"]:
        """Each item's own, which is the first of its row."""
        return self.matrix.indices[self.matrix.indptr[:-1]]

    def find(self, cells: pa.Array) -> Int[np.ndarray, " cells"]:
        return np.append(self.places, UNSEEN)[self.labels.find(read_ids(cells, self.name))]

    def holds(self, encoder: Encoder) -> Bool[np.ndarray, " features+fields"]:
        """Which features belong to items, and so not to queries."""
        if not self.columns:
            return np.append(encoder.fields, np.arange(encoder.n_fields)) == self.field
        return np.isin(columns_of(encoder), self.columns)


def whole_catalogue(encoder: Encoder, lookups: Lookups | None, field: int) -> Catalogue:
    """Every id that the model has."""
    features = np.flatnonzero((encoder.fields == field) & encoder.seen)
    name: Hashable
    columns: tuple[int, ...]
    if isinstance(encoder.code, MatrixCode):
        features, columns = features[features < encoder.code.n_columns], ()
        name = encoder.field_names[field]
        labels = Vocabulary(encoder.code.columns[features], pa.nulls(0, TEXT))
        ids = from_numpy(labels.integers)
    else:
        column = int(encoder.firsts.searchsorted(features[0], side="right")) - 1
        code = encoder.code[column]
        if not isinstance(code, LabelCode):
            raise ValueError(
                f"Column {code.name!r} is hashed into buckets or binned, so the model has no ids to "
                "recommend from it. Fit it as Id() or Id(min_count=)."
            )
        name, labels, features = code.name, code.labels, features[: len(code.labels)]
        ids = labels.texts if code.is_text or len(labels.words) else from_numpy(labels.integers)
        columns = (column, *(lookups.columns.get(column, ()) if lookups else ()))
    shape = len(features), encoder.n_features + encoder.n_fields
    matrix = csr_array((np.ones(len(features), "f4"), features, np.arange(len(features) + 1)), shape)
    if lookups and columns[1:]:
        matrix = beside(matrix, _or_gaps(encoder, columns[1:], lookups.matrix[features]))
    return Catalogue(name, field, ids, labels, np.arange(len(ids)), matrix, columns)


def chosen_catalogue(encoder: Encoder, whole: Catalogue, candidates: Any) -> Catalogue:
    """`candidates` is a list of ids, or a table of them with any columns that go with them."""
    given: dict[Hashable, pa.Array] = {}
    if is_table(candidates):
        has = set(map(str, column_names(candidates)))
        names = [whole.name, *(name for name in encoder.kinds if str(name) in has and name != whole.name)]
        given = dict(zip(names, read_columns(candidates, names), strict=True))
    elif isinstance(candidates, str) or not hasattr(candidates, "__len__"):
        raise TypeError(f"candidates must be a list of ids or a table, not {candidates!r}.")
    listed = list(candidates) if isinstance(candidates, set | range) else candidates
    ids = read_ids(given[whole.name] if given else as_vector(listed), whole.name)
    if ids.null_count:
        raise ValueError("candidates has a missing id.")
    labels = vocabulary(ids)
    first = np.unique(labels.find(ids), return_index=True)[1]
    rows = np.sort(first)
    ids, given = ids.take(from_numpy(rows)), take_rows(given, rows)
    known = whole.find(ids)
    places = rows.searchsorted(first)
    if not whole.columns:
        if (known == UNSEEN).any():
            raise ValueError(
                f"The column {ids[known.argmin()]} is not among the items of the field {whole.name!r}."
            )
        return Catalogue(whole.name, whole.field, ids, labels, places, whole.matrix[known], ())
    own = [at for at, name in enumerate(encoder.kinds) if name in given or name == whole.name]
    matrix = design_of_columns(encoder, given | {whole.name: ids}, own)
    if looked_up := [at for at in whole.columns if at not in own]:
        found = whole.matrix[known.clip(0)]
        is_known = np.repeat(known != UNSEEN, np.diff(found.indptr))
        found = keep_entries(found, is_known & np.isin(columns_of(encoder)[found.indices], looked_up))
        matrix = beside(matrix, _or_gaps(encoder, looked_up, found))
    columns = tuple(dict.fromkeys([*whole.columns, *own]))
    return Catalogue(whole.name, whole.field, ids, labels, places, matrix, columns)


def query_design(encoder: Encoder, catalogue: Catalogue, queries: Any) -> csr_array:
    """The design rows without whatever goes with the item."""
    if not catalogue.columns or isinstance(queries, Rows):
        matrix = design(encoder, queries)
        return keep_entries(matrix, ~catalogue.holds(encoder)[matrix.indices])
    own = [at for at in range(len(encoder.kinds)) if at not in catalogue.columns]
    return design_of_columns(encoder, as_given(encoder, queries), own)


def every_pair(queries: csr_array, items: csr_array) -> csr_array:
    """The design rows of each query with each item, query by query."""
    n_queries, n_items = queries.shape[0], items.shape[0]
    return beside(
        queries[np.repeat(np.arange(n_queries), n_items)], items[np.tile(np.arange(n_items), n_queries)]
    )


class Excluded(NamedTuple):
    """The items that each query must not get. Queries that match alike share a row of `items`."""

    keys: Int[np.ndarray, " queries"]
    items: csr_array

    def mask(
        self, rows: Int[np.ndarray, " rows"], shape: tuple[int, int]
    ) -> Bool[np.ndarray, "queries items"]:
        mask, own = np.zeros(shape, bool), self.items[self.keys[rows]]
        mask[np.repeat(np.arange(len(rows)), np.diff(own.indptr)), own.indices] = True
        return mask

    def take(self, rows: Int[np.ndarray, " rows"]) -> "Excluded":
        return self._replace(keys=self.keys[rows])


def read_exclude(
    encoder: Encoder, catalogue: Catalogue, queries: Any, exclude: Any, target: Hashable
) -> Excluded | None:
    """Match on the model's query columns that `exclude` has, or else on any that `queries` has too."""
    if exclude is None:
        return None
    if not is_table(exclude) or str(catalogue.name) not in map(str, column_names(exclude)):
        raise ValueError(
            f"exclude must be a table with the column {catalogue.name!r}, and any to match queries on."
        )
    names = list(map(str, encoder.kinds))
    apart = {str(catalogue.name), str(target), *(names[at] for at in catalogue.columns)}
    others = [name for name in map(str, column_names(exclude)) if name not in apart]
    shared = [name for name in others if is_table(queries) and name in map(str, column_names(queries))]
    if others and not shared:
        raise ValueError(
            f"exclude has the columns {listing(others)}, but the queries have none of them to match on. "
            f"To exclude items for every query, pass the column {catalogue.name!r} alone."
        )
    keys = np.zeros(n_rows(queries), np.int64)
    own = np.zeros(n_rows(exclude), np.int64)
    for number, name in enumerate([name for name in shared if name in names] or shared):
        mine, theirs = (read_ids(read_columns(table, [name])[0], name) for table in (queries, exclude))
        labels = vocabulary(mine)
        keys = keys * (len(labels) + 2) + _codes(labels, mine)
        own = own * (len(labels) + 2) + _codes(labels, theirs)
        if number:
            keys, own = np.split(np.unique(np.append(keys, own), return_inverse=True)[1], [len(keys)])
    items = catalogue.find(read_columns(exclude, [catalogue.name])[0])
    return excluding(keys, own, items, len(catalogue.ids))


def excluding(keys: np.ndarray, own: np.ndarray, items: Int[np.ndarray, " pairs"], n_items: int) -> Excluded:
    """From each query's key, and the key and item of each excluded pair."""
    if len(unknown := np.flatnonzero(items == UNSEEN)):
        own, items = np.delete(own, unknown), np.delete(items, unknown)
    n_keys = max(keys.max(initial=0), own.max(initial=0)) + 1
    # Turning CSR into CSC is a counting sort.
    by_key = csr_array((items, own, [0, len(own)]), (1, n_keys)).tocsc()
    return Excluded(keys, csr_array((np.ones(len(own), bool), by_key.data, by_key.indptr), (n_keys, n_items)))


def distinct_queries(
    encoder: Encoder, catalogue: Catalogue, X: Any, matrix: csr_array, apart: Sequence[np.ndarray] = ()
) -> tuple[Int[np.ndarray, " queries"], Int[np.ndarray, " rows"]]:
    """The first row of each distinct query, and each row's query. Two unseen ids are two queries."""
    keys = [matrix @ np.random.default_rng(0).random(matrix.shape[1]), *apart]
    if is_table(X) and (matrix.indices >= encoder.n_features).any():
        codes = [] if isinstance(encoder.code, MatrixCode) else list(enumerate(encoder.code))
        for name in (
            code.name for at, code in codes if at not in catalogue.columns and isinstance(code.kind, Id)
        ):
            ids = read_ids(read_columns(X, [name])[0], name)
            keys.append(_codes(vocabulary(ids), ids))
    _, first, query = np.unique(np.column_stack(keys), return_index=True, return_inverse=True, axis=0)
    return first, query.ravel()


def _codes(labels: Vocabulary, ids: pa.Array) -> Int[np.ndarray, " ids"]:
    """0 for an id that is not among the labels, and 1 for a gap."""
    found = labels.find(ids)
    return np.where(found == UNSEEN, gaps(ids), found + 2)


def _or_gaps(encoder: Encoder, columns: Sequence[int], found: csr_array) -> csr_array:
    """Looked-up rows, in which an empty one gets the entries of a gap in these columns."""
    names = encoder.column_names or []
    missing = np.flatnonzero(np.diff(found.indptr) == 0)
    gap = design_of_columns(encoder, {names[at]: [None] for at in columns}, columns, warns=False)
    return beside(found, at_rows(gap[np.zeros_like(missing)], missing, found.shape[0]))


def beside(one: csr_array, two: csr_array) -> csr_array:
    """The entries of both, row by row. A sum would merge the repeats that stand for unseen features."""
    data = np.empty(one.nnz + two.nnz, "f4")
    indices = np.empty(one.nnz + two.nnz, "i4")
    for part, starts in ((one, one.indptr[:-1] + two.indptr[:-1]), (two, one.indptr[1:] + two.indptr[:-1])):
        places = spread(starts, np.diff(part.indptr))
        data[places], indices[places] = part.data, part.indices
    return csr_array((data, indices, one.indptr + two.indptr), one.shape)
