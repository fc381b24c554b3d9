"""An encoder that has taken in new ids and attributes. Features keep their order, but not their numbers."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxfm.data.encoder import Encoder, as_given
from jaxfm.data.kinds import Table
from jaxfm.data.matrix_code import MatrixCode, is_almost_empty
from jaxfm.data.rows import Rows, to_csr
from jaxfm.data.side import Ids, SideCode, read_side
from jaxfm.data.table import column_names, is_table, listing, match_names, read_columns
from jaxfm.data.table_code import BucketCode, ColumnCode, LabelCode
from jaxfm.data.vocabulary import distinct


class Growth(NamedTuple):
    encoder: Encoder
    positions: Int[np.ndarray, " old_features"]  # the new number of each old feature
    news: list[tuple[SideCode, Ids]]  # each side as it was, and the ids of which more is known now


def grow(encoder: Encoder, X: Any, side: Any) -> Growth:
    """X or `side` may be None. Scalings and bases stay as they were learned."""
    tables = _side_tables(encoder, side)
    if isinstance(X, Rows):
        if tables:
            raise ValueError("Rows are already encoded, so pass side in an update of its own.")
        seen = encoder.seen.copy()
        seen[to_csr(X, encoder.n_features).indices] = True
        no_news = [(each, np.zeros(0, int)) for each in encoder.sides]
        return Growth(replace(encoder, seen=seen), np.arange(len(seen)), no_news)
    X = X if X is None else as_given(encoder, X)
    if not isinstance(encoder.code, MatrixCode):
        return _grow_table(encoder, encoder.code, X, tables)
    if X is None:
        return Growth(encoder, np.arange(encoder.n_features), [])
    return _grow_matrix(encoder, encoder.code, X)


def _grow_table(encoder: Encoder, old: tuple[ColumnCode, ...], X: Any, tables: dict[int, Table]) -> Growth:
    columns = [None] * len(old) if X is None else read_columns(X, [code.name for code in old])
    grown = [_grow_column(code, columns[at], tables.get(at)) for at, code in enumerate(old)]
    codes, places = zip(*grown, strict=True)
    sides = []
    news = []
    for side in encoder.sides:
        code = codes[side.column]
        before = side.spread_out(places[side.column], code.size)
        after, ids = _informed(before, code, X, tables.get(side.column))
        sides.append(after)
        news.append((before, ids))
    fields = np.repeat(encoder.fields[encoder.firsts], [code.size for code in codes])
    seen = np.concatenate([code.seen for code in codes])
    encoder = Encoder(codes, fields, encoder.field_names, seen, tuple(sides))
    positions = [first + place for first, place in zip(encoder.firsts, places, strict=True)]
    return Growth(encoder, np.concatenate(positions), news)


def _grow_column(
    code: ColumnCode, cells: pa.Array | None, side: Table | None
) -> tuple[ColumnCode, Int[np.ndarray, " old_features"]]:
    """The code with the ids of new cells and of a side table, and the new number of each old feature."""
    place = np.arange(code.size)
    if isinstance(code, BucketCode) and cells is not None:
        return code.filling(cells), place
    if not isinstance(code, LabelCode):
        return code, place
    own = None if cells is None else code.read(cells)
    for ids in (None if own is None else code.common(own), side[code.name] if side else None):
        if ids is not None:
            code, moved = code.including(ids)
            place = moved[place]
    if own is not None and getattr(code.kind, "min_count", 1) > 1 and code.is_rare(own).any():
        code = replace(code, has_rare=True)
    return code, place


def _informed(side: SideCode, code: LabelCode, X: Any, table: Table | None) -> tuple[SideCode, Ids]:
    """The side with new attributes and history, and the ids for which they are news."""
    ids = np.zeros(0, int)
    if table:
        side, ids = side.with_attributes(code, table)
        if len(table[code.name]) and not side.is_late[code.labels.find(table[code.name])].any():
            warnings.warn(
                f"Every id in the side table of {code.name!r} had training rows, so its attributes "
                "change nothing until the next fit.",
                stacklevel=5,
            )
    if X is not None:
        side, touched = side.with_history(code, X)
        ids = np.union1d(ids, touched)
    return side, ids


def _side_tables(encoder: Encoder, side: Any) -> dict[int, Table]:
    """By the position of their column. `side` is one table, or a dict from column names to tables."""
    if side is None:
        return {}
    names = encoder.column_names or []
    joined: dict[Hashable, int] = {
        names[code.column]: code.column for code in encoder.sides if not code.groups[0].is_history
    }
    if not joined:
        raise ValueError("The model has no side table: fit it with columns={name: Id(side=table)}.")
    if not is_table(side):
        raise TypeError("side must be a table, or a dict from column names to tables.")
    if not (isinstance(side, Mapping) and all(map(is_table, side.values()))):
        keys = [name for name in joined if str(name) in map(str, column_names(side))]
        if len(keys) != 1:
            raise ValueError(
                f"side must have just one of the columns {listing(list(joined))} to join on. "
                "Otherwise pass a dict from column names to tables."
            )
        side = {keys[0]: side}
    if foreign := [name for name in side if str(name) not in map(str, joined)]:
        raise ValueError(f"{foreign[0]!r} was fitted without a side table, unlike {listing(list(joined))}.")
    own = match_names(side, list(joined), "which side names")
    return {joined[name]: read_side(table, name) for name, table in zip(own, side.values(), strict=True)}


def _grow_matrix(encoder: Encoder, old: MatrixCode, matrix: Any) -> Growth:
    """A new column joins the field of the nearest lower one, as it does while it is unseen."""
    columns = distinct(np.concatenate([old.columns, matrix.indices])).astype(np.int64)
    width = max(old.width, int(columns[-1]) + 1)
    is_compact = old.kept is not None or (width > old.width and is_almost_empty(width, len(columns)))
    code = replace(old, width=width, kept=columns if is_compact else None)
    n_gaps = len(old.with_gaps)
    positions = np.append(code.nearest_feature(old.columns), code.n_columns + np.arange(n_gaps))
    fields = np.append(encoder.fields[old.nearest_feature(code.columns)], encoder.fields[old.n_columns :])
    seen = np.zeros(len(fields), bool)
    features = code.features(matrix)[0]
    seen[positions] = encoder.seen
    seen[features.indices[features.data != 0]] = True
    return Growth(Encoder(code, fields, encoder.field_names, seen), positions, [])
