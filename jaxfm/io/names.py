"""Match the column names that a user gives to those in a file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa

from jaxfm.io.mistakes import Mistake, quoted

MAX_NAMES_SHOWN = 20


def _is_same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def is_among(names: Iterable[str], name: str) -> bool:
    return any(_is_same_name(name, other) for other in names)


def find_column(name: str, names: Sequence[str]) -> str:
    """Return `name` as `names` spells it: exactly, or else with other case or surrounding spaces."""
    matches = [other for other in names if other == name] or [
        other for other in names if _is_same_name(name, other)
    ]
    if len(matches) > 1:
        raise Mistake(f"{name!r} could be the column {' or '.join(map(quoted, matches))}")
    if not matches:
        shown = ", ".join(map(quoted, names[:MAX_NAMES_SHOWN]))
        more = f" and {len(names) - MAX_NAMES_SHOWN} more" if len(names) > MAX_NAMES_SHOWN else ""
        raise Mistake(f"no column is named {name!r}; the columns are {shown}{more}")
    return matches[0]


def find_columns(path: Path, wanted: Iterable[str], names: Sequence[str]) -> list[str]:
    """The wanted names as a file spells them, without repeats."""
    try:
        return list(dict.fromkeys(find_column(name, names) for name in wanted))
    except Mistake as mistake:
        raise ValueError(f"{path}: {mistake}") from None


def select_columns(table: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    """Return the named columns under the names given, or the whole table for None."""
    if columns is None:
        return table
    names = table.column_names
    return table.select([find_column(name, names) for name in columns]).rename_columns(list(columns))
