"""Which kind each column of a table is: as declared, or else as its cells show."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.data.arrow import TEXT
from jaxfm.data.cells import read_amounts
from jaxfm.data.columns import Id, Kind, Number, Tokens, column_tuple
from jaxfm.data.table import listing, match_names

Table = Mapping[Hashable, pa.Array]
_FEW_ROWS = 20  # which could count upwards by chance


class AmbiguousColumns(ValueError):
    """Columns of whole numbers that could be ids or amounts. `names` lists them."""

    names: Sequence[Hashable] = ()


def choose_kinds(
    table: Table, sides: Sequence[Table], categorical: Any, columns: Any
) -> list[dict[Hashable, Kind]]:
    """The kinds of the table's columns, and then those of each side table's attributes."""
    names = list({str(name): name for each in (table, *sides) for name in each}.values())
    declared = _declared_kinds(list(table), names, categorical, columns)
    for text, kind in declared.items():
        if isinstance(kind, Id) and (kind.history or kind.side is not None) and text not in map(str, table):
            raise ValueError(
                f"{text!r} is in a side table, so it cannot have a side table or history itself."
            )
    met = {str(name) for kind in declared.values() for name in getattr(kind, "history", ())}
    chosen = []
    ambiguous: dict[Hashable, pa.Array] = {}
    for each in (table, *sides):
        kinds = {name: declared.get(str(name)) or _infer(cells, name) for name, cells in each.items()}
        guessed = [name for name, kind in kinds.items() if str(name) not in declared and kind == Number()]
        for name in guessed if categorical is None else ():
            if not _could_be_ids(each[name], name):
                continue
            if each is table and str(name) in met:
                kinds[name] = Id()
            else:
                ambiguous.setdefault(name, each[name])
        chosen.append(kinds)
    if ambiguous:
        raise _ambiguity(ambiguous)
    return chosen


def _ambiguity(columns: Table) -> AmbiguousColumns:
    names = list(columns)
    message = (
        f"The whole numbers in {listing(names)} could be ids or amounts. Name the ids, as in "
        f"categorical={names!r}, or pass categorical=[] if there are none."
    )
    for name, cells in columns.items():
        if len(cells) > _FEW_ROWS and (np.diff(read_amounts(cells, name)) == 1).all():
            message += f" {name!r} only counts the rows, so leave it out of X."
    error = AmbiguousColumns(message)
    error.names = names
    return error


def _declared_kinds(
    own: list[Hashable], names: list[Hashable], categorical: Any, columns: Any
) -> dict[str, Kind]:
    """By the text of each name. `names` includes the side tables' columns."""
    ids = dict.fromkeys(
        map(str, match_names(column_tuple(categorical), names, "which categorical names")), Id()
    )
    if columns is None:
        return dict(ids)
    if isinstance(columns, Kind):
        return dict.fromkeys(map(str, own), columns) | ({} if isinstance(columns, Id) else ids)
    if not isinstance(columns, Mapping):
        raise TypeError(
            f"columns must be a kind such as Id(), or a dict from names to kinds, not {columns!r}."
        )
    match_names(columns, names, "which columns names")
    for name, kind in columns.items():
        if not isinstance(kind, Kind):
            raise TypeError(f"columns[{name!r}] must be Id(), Number() or Tokens(), not {kind!r}.")
        if str(name) in ids and not isinstance(kind, Id):
            raise ValueError(f"Column {name!r} is in categorical, but columns makes it {kind}; drop one.")
    return ids | {str(name): kind for name, kind in columns.items()}


def _infer(cells: pa.Array, name: Hashable) -> Kind:
    if pa.types.is_nested(cells.type):
        return Tokens()
    if cells.null_count == len(cells):  # Containers give an empty column different types.
        return Id()
    if _is_numeric(cells.type) or pa.types.is_temporal(cells.type):
        return Number()
    if cells.type == TEXT and _is_mostly_fractions(cells):
        read_amounts(cells, name)  # Raises at a stray word, which would turn amounts into ids unnoticed.
    return Id()


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _is_mostly_fractions(cells: pa.Array) -> bool:
    sample = cells.drop_null()[:1000]
    numbers = pc.match_substring_regex(sample, r"^\s*-?\d+(\.\d+)?\s*$").true_count
    fractions = pc.match_substring_regex(sample, r"^\s*-?\d+\.\d+\s*$").true_count
    return numbers >= 0.9 * len(sample) and fractions >= 0.5 * len(sample)


def _could_be_ids(cells: pa.Array, name: Hashable) -> bool:
    if not _is_numeric(cells.type):
        return False
    amounts = np.nan_to_num(read_amounts(cells, name))
    return bool((amounts == np.rint(amounts)).all()) and len(pc.unique(cells.drop_null())) > 2
