"""An encoder that has taken in new ids and attributes. Features keep their order, but not their numbers."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfm.data.encoder import Encoder, as_given
from jaxfm.data.kinds import Table
from jaxfm.data.matrix_code import MatrixCode, is_almost_empty
from jaxfm.data.rows import Rows, to_csr
from jaxfm.data.side import Ids, SideCode, read_side
from jaxfm.data.table import column_names, is_table, listing, match_names, read_columns
from jaxfm.data.table_code import BucketCode, LabelCode
from jaxfm.data.vocabulary import distinct


class Growth(NamedTuple):
    encoder: Encoder
    positions: Int[np.ndarray, " old_features"]  # the new number of each old feature
    news: list[tuple[SideCode, Ids]]  # each side as it was, and the ids of which more is known now


def grow(encoder: Encoder, X: Any, side: Any) -> Growth:
    """X or `side` may be None. Scalings and bases stay as they were learned."""
    tables = _side_tables(encoder, side)
    if isinstance(X, Rows):
        seen = encoder.seen.copy()
        seen[to_csr(X, encoder.n_features).indices] = True
        if tables:
            raise ValueError("Rows are already encoded, so pass side in an update of its own.")
        return Growth(
            replace(encoder, seen=seen),
            np.arange(len(seen)),
            [(each, np.zeros(0, int)) for each in encoder.sides],
        )
    X = X if X is None else as_given(encoder, X)
    if isinstance(encoder.code, MatrixCode):
        return (
            Growth(encoder, np.arange(encoder.n_features), [])
            if X is None
            else _grow_matrix(encoder, encoder.code, X)
        )

    codes, places = list(encoder.code), []
    columns = [None] * len(codes) if X is None else read_columns(X, [code.name for code in codes])
    for at, (code, cells) in enumerate(zip(encoder.code, columns, strict=True)):
        place = np.arange(code.size)
        if isinstance(code, BucketCode) and cells is not None:
            code = code.filling(cells)
        if isinstance(code, LabelCode):
            own = None if cells is None else code.read(cells)
            for ids in (None if own is None else code.common(own), tables.get(at, {}).get(code.name)):
                if ids is not None:
                    code, moved = code.including(ids)
                    place = moved[place]
            if own is not None and getattr(code.kind, "min_count", 1) > 1 and code.is_rare(own).any():
                code = replace(code, has_rare=True)
        codes[at] = code
        places.append(place)

    sides, news = [], []
    for old in encoder.sides:
        code = codes[old.column]
        assert isinstance(code, LabelCode)
        new, ids = old.spread_out(places[old.column], code.size), np.zeros(0, int)
        before = new
        if table := tables.get(old.column):
            new, ids = new.with_attributes(code, table)
            if len(table[code.name]) and not new.is_late[code.labels.find(table[code.name])].any():
                warnings.warn(
                    f"Every id in the side table of {code.name!r} had training rows, so its attributes "
                    "change nothing until the next fit.",
                    stacklevel=3,
                )
        if X is not None:
            new, touched = new.with_history(code, X)
            ids = np.union1d(ids, touched)
        sides.append(new)
        news.append((before, ids))
    sizes = np.array([code.size for code in codes])
    fields = np.repeat(encoder.fields[encoder.firsts], sizes)
    grown = Encoder(
        tuple(codes), fields, encoder.field_names, np.concatenate([code.seen for code in codes]), tuple(sides)
    )
    return Growth(grown, np.concatenate([a + b for a, b in zip(grown.firsts, places, strict=True)]), news)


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
    seen, features = np.zeros(len(fields), bool), code.features(matrix)[0]
    seen[positions] = encoder.seen
    seen[features.indices[features.data != 0]] = True
    return Growth(Encoder(code, fields, encoder.field_names, seen), positions, [])
