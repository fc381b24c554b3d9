"""Read the files that go with a training file or a model, with columns and ids spelled as in training."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.cli.ids import as_known, without_point
from jaxfm.data.columns import Id, Kind, Number
from jaxfm.data.table_code import LabelCode
from jaxfm.io import Labelled, Stream, read
from jaxfm.io.names import find_columns, is_among
from jaxfm.tasks import Ranking
from jaxfm.workflow.catalogue import Catalogue
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.ranked import ranked_catalogue


class Layout(NamedTuple):
    """What a later file must hold to go with a training table. For libsvm there is none."""

    features: list[str]
    target: str | None
    text: list[str]
    known_ids: dict[str, pa.Array]
    pointless: Sequence[str] = ()  # ids with no vocabulary to look in, among which 7.0 is always 7
    drops_unlabelled: bool = False


def open_rows(path: Path, **options: Any) -> tuple[Any, Any]:
    """What `read` returns, and the rows by which to judge it: a stream's first chunk, or else all."""
    source = read(path, **options)
    if not isinstance(source, Stream):
        return source, source
    first = None
    for first in source.in_one_pass():
        if len(first):
            break
    return source, first


def hashed_columns(kinds: Mapping[Any, Kind]) -> list[str]:
    return [str(name) for name, kind in kinds.items() if isinstance(kind, Id) and kind.buckets]


def model_layout(fitted: Fitted, target: str | None, drops_unlabelled: bool = False) -> Layout | None:
    """The layout of the table that a model was fitted to, with `target` if it is to be read too."""
    codes = fitted.encoder.code
    if not isinstance(codes, tuple):
        return None
    text = [str(code.name) for code in codes if not isinstance(code.kind, Number)]
    if target is not None and fitted.labels and isinstance(fitted.labels[0], str):
        text.append(target)
    known_ids = {
        str(code.name): code.labels.texts
        for code in codes
        if isinstance(code, LabelCode) and isinstance(code.kind, Id)
    }
    features = [str(code.name) for code in codes]
    return Layout(features, target, text, known_ids, hashed_columns(fitted.encoder.kinds), drops_unlabelled)


def read_labelled(
    path: Path, fitted: Fitted, target: str | None, reading: Mapping[str, Any], drops_unlabelled: bool
) -> tuple[Any, Any]:
    """Read rows and their true values for a model. `target` is by default the model's own."""
    if reading.get("stream") and isinstance(fitted.task, Ranking):
        raise click.UsageError("a ranking is judged on all the rows at once, so it takes no --stream")
    own_target = None if fitted.target is None else str(fitted.target)
    layout = model_layout(fitted, target or own_target, drops_unlabelled)
    if layout and getattr(fitted.task, "item", None) is not None:
        # Like the columns that the item determines, the strengths may be left out.
        table = read_any(path, fitted, reading, [layout.target] if layout.target else [])
        table = respelled(table, table.column_names, layout)
        item = ranked_catalogue(fitted)
        find_columns(path, [str(item.name), *query_columns(fitted, item)], table.column_names)
        return table, find_columns(path, [target], table.column_names)[0] if target else None
    if layout and layout.target is None:
        raise click.UsageError("the model does not record its target's name, so pass --target")
    if layout and target in layout.features:
        raise click.UsageError(f"--target {target} is one of the model's features")
    if target and not layout:
        raise click.UsageError("--target does not apply to a model of libsvm files, which hold their labels")
    rows = read_rows(path, layout, reading)
    return with_groups(rows) if isinstance(fitted.task, Ranking) else rows


def with_groups(rows: tuple[Any, Any]) -> tuple[Any, Any]:
    """(X, y), in which X keeps the qid of libsvm text."""
    return (rows, None) if isinstance(rows, Labelled) else rows


def query_columns(fitted: Fitted, catalogue: Catalogue) -> list[str]:
    return [str(name) for at, name in enumerate(fitted.encoder.kinds) if at not in catalogue.columns]


def read_any(path: Path, fitted: Fitted, reading: Mapping[str, Any], numbers: Sequence[str] = ()) -> pa.Table:
    """A table with any of a model's columns, under the model's names. All but its amounts stay text."""
    kinds = fitted.encoder.kinds
    numbers = [*numbers, *(str(name) for name, kind in kinds.items() if isinstance(kind, Number))]
    table = read(path, text=lambda name: not is_among(numbers, name), **reading)
    if isinstance(table, Labelled):
        raise ValueError(f"{path} is libsvm text, but a table with named columns is needed here")
    names = table.column_names
    known = [
        str(name) for name in (*(kinds or fitted.encoder.field_names), fitted.target) if name is not None
    ]
    spelling = {find_columns(path, [name], names)[0]: name for name in known if is_among(names, name)}
    return table.rename_columns([spelling.get(name, name) for name in names])


def as_trained(table: pa.Table, fitted: Fitted) -> pa.Table:
    """The table's columns, with ids spelled as in training."""
    layout = model_layout(fitted, None)
    return respelled(table, table.column_names, layout) if layout else table


def as_values(column: pa.ChunkedArray) -> list[Any]:
    """Python's dates and times have no nanoseconds, so a column that does is given as text."""
    return (column.cast(pa.string()) if getattr(column.type, "unit", None) == "ns" else column).to_pylist()


def read_items(
    path: Path | None, fitted: Fitted, item: Hashable, reading: Mapping[str, Any]
) -> pa.Table | None:
    """The file of --exclude or --candidates."""
    if path is None:
        return None
    table = read_any(path, fitted, reading)
    find_columns(path, [str(item)], table.column_names)
    return as_trained(table, fitted)


def respelled(table: pa.Table, names: list[str], layout: Layout) -> pa.Table:
    """These columns, with ids spelled as in training, and without the rows that the layout drops."""
    if layout.drops_unlabelled and layout.target in names:
        table = table.filter(pc.invert(pc.is_null(table[layout.target], nan_is_null=True)))
    columns = {}
    for name in names:
        cells = without_point(table[name]) if name in layout.pointless else table[name]
        columns[name] = as_known(cells, layout.known_ids[name]) if name in layout.known_ids else cells
    return pa.table(columns)


def read_rows(path: Path, layout: Layout | None, reading: Mapping[str, Any]) -> tuple[Any, Any]:
    """Read a file that goes with a training file, as (X, y). y is None without a target.

    With `stream` in `reading`, X is a stream that holds the target too, and y is that column's name.
    """
    if layout is None:
        source, rows = open_rows(
            path, columns=[], **reading
        )  # a table is refused, so its cells do not matter
        if not isinstance(rows, Labelled):
            raise ValueError(
                f"{path} is a table, but a model of a matrix or of libsvm text needs libsvm text, or libffm"
            )
        return (source, None) if isinstance(source, Stream) else rows
    wanted = layout.features + ([] if layout.target is None else [layout.target])
    source, table = open_rows(path, text=layout.text, columns=wanted, **reading)
    if isinstance(table, Labelled):
        raise ValueError(f"{path} is libsvm text, but a model of a table needs a table with its columns")
    if isinstance(source, Stream):
        return source.map(partial(respelled, names=wanted, layout=layout)), layout.target
    table = respelled(table, wanted, layout)
    return table.select(layout.features), None if layout.target is None else table[layout.target]
