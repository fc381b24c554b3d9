"""Which kind each column of a table is: as declared, or else as its cells show."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.data.arrow import TEXT
from jaxfm.data.cells import read_amounts
from jaxfm.data.columns import Id, Kind, Number, Tokens
from jaxfm.data.table import listing, match_names


class AmbiguousColumns(ValueError):
    """Columns of whole numbers that could be ids or amounts. `names` lists them."""

    names: Sequence[Hashable] = ()


def named_ids(categorical: Any) -> list[Hashable]:
    """The `categorical` argument as a list of names; one name may stand alone."""
    if categorical is None:
        return []
    several = isinstance(categorical, Iterable) and not isinstance(categorical, str)
    return list(categorical) if several else [categorical]


def choose_kinds(table: Mapping[Hashable, pa.Array], categorical: Any, columns: Any) -> dict[Hashable, Kind]:
    declared = _declared_kinds(list(table), categorical, columns)
    kinds = {name: declared.get(name) or _infer(cells, name) for name, cells in table.items()}
    if categorical is None:
        guessed = [name for name, kind in kinds.items() if name not in declared and kind == Number()]
        if ambiguous := [name for name in guessed if _could_be_ids(table[name], name)]:
            error = AmbiguousColumns(
                f"The whole numbers in {listing(ambiguous)} could be ids or amounts. Name the ids, as in "
                f"categorical={ambiguous!r}, or pass categorical=[] if there are none."
            )
            error.names = ambiguous
            raise error
    return kinds


def _declared_kinds(names: list[Hashable], categorical: Any, columns: Any) -> dict[Hashable, Kind]:
    ids = dict.fromkeys(match_names(named_ids(categorical), names, "which categorical names"), Id())
    if columns is None:
        return dict(ids)
    if isinstance(columns, Kind):
        return dict.fromkeys(names, columns) | ids
    if not isinstance(columns, Mapping):
        raise TypeError(
            f"columns must be a kind such as Id(), or a dict from names to kinds, not {columns!r}."
        )
    kinds = dict(zip(match_names(columns, names, "which columns names"), columns.values(), strict=True))
    for name, kind in kinds.items():
        if not isinstance(kind, Kind):
            raise TypeError(f"columns[{name!r}] must be Id(), Number() or Tokens(), not {kind!r}.")
        if name in ids and not isinstance(kind, Id):
            raise ValueError(f"Column {name!r} is in categorical, but columns makes it {kind}; drop one.")
    return ids | kinds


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
