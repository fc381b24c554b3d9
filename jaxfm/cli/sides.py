"""Read the files of `--side`, and match each to a column of the training table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import pyarrow as pa

from jaxfm.cli.ids import as_known, training_ids
from jaxfm.cli.options import SideFile
from jaxfm.data.table import listing
from jaxfm.io import Labelled, read
from jaxfm.io.names import find_column, find_columns, is_among


def read_sides(
    files: list[SideFile], known_ids: Mapping[str, pa.Array], text: list[str], reading: Mapping[str, Any]
) -> dict[str, pa.Table]:
    """Each column's side table, whose ids come first and are named and spelled as in training.

    Args:
        known_ids: those of each id column of the training table.
        text: names of attributes to keep as text, of any of the files.
    """
    sides = {}
    for column, path in files:
        candidates = [find_column(column, list(known_ids))] if column else list(known_ids)
        table = _read_side(path, column and candidates[0], [*candidates, *text], reading)
        keys = candidates if column else [name for name in candidates if is_among(table.column_names, name)]
        if len(keys) != 1:
            raise click.UsageError(
                f"{path} has {f'the id columns {listing(keys)}' if keys else 'no id column'} of the training "
                f"file: pass --side COLUMN={path} to say which column to join on"
            )
        if (name := keys[0]) in sides:
            raise click.UsageError(f"the column {name!r} has two --side files: join them into one")
        (key,) = find_columns(path, keys, table.column_names)
        ids = as_known(training_ids(table[key]), known_ids[name])
        sides[name] = table.drop_columns(key).add_column(0, name, ids)
    return sides


def _read_side(path: Path, column: str | None, text: list[str], reading: Mapping[str, Any]) -> pa.Table:
    if not (reading["header"] or column):
        raise click.UsageError(
            f"with --no-header, pass --side COLUMN={path} to say which column it describes"
        )

    def renamed(name: str) -> str:
        """Without a header the ids come first, and other positions must differ from the training file's."""
        if reading["header"]:
            return name
        return str(column) if name == "c1" else f"{column}.{name}"

    table = read(path, text=lambda name: is_among(text, renamed(name)), **reading)
    if isinstance(table, Labelled):
        raise ValueError(f"{path} is libsvm text, but --side needs a table")
    return table.rename_columns(list(map(renamed, table.column_names)))
