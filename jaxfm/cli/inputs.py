"""Turn files and the options about their columns into the arguments of the library's functions."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.cli.ids import are_whole, as_known, is_text, training_ids, without_point
from jaxfm.cli.kinds import with_counts
from jaxfm.cli.options import Counts, SideFile
from jaxfm.cli.settings import flag
from jaxfm.cli.sides import find_columns, is_among, read_sides
from jaxfm.data.arrow import TEXT
from jaxfm.data.columns import Id, Kind, Number, Tokens
from jaxfm.data.table_code import LabelCode
from jaxfm.io import Labelled, Stream, read
from jaxfm.tasks import Ranking
from jaxfm.workflow.catalogue import Catalogue
from jaxfm.workflow.ranked import ranked_catalogue

if TYPE_CHECKING:
    from jaxfm import Fitted


class Roles(NamedTuple):
    """The options of `jaxfm fit` that name columns, as typed."""

    target: str | None
    weights: str | None
    categorical: list[str]
    tokens: list[str]
    token_separator: str | None
    ignore: list[str]
    noise_by: list[str]
    side: list[SideFile]
    history: list[tuple[str, str]]
    item: str | None
    group: str | None
    context: list[str]
    buckets: Counts
    min_count: Counts
    bins: Counts


class Layout(NamedTuple):
    """What a later file must hold to go with a training table. For libsvm there is none."""

    features: list[str]
    target: str | None
    text: list[str]
    known_ids: dict[str, pa.Array]
    pointless: Sequence[str] = ()  # ids with no vocabulary to look in, among which 7.0 is always 7


class Training(NamedTuple):
    """Arguments for `jaxfm.fit`, with names as the file spells them."""

    X: Any
    y: Any
    weights: str | None = None
    categorical: list[str] | None = None
    kinds: Mapping[str, Kind] = {}
    noise_by: tuple[str, ...] = ()
    layout: Layout | None = None
    item: str | None = None
    group: str | None = None
    context: tuple[str, ...] = ()


def read_training(path: Path, roles: Roles, reading: Mapping[str, Any], has_text_labels: bool) -> Training:
    """Read the training file and its side files, and give each column its role."""
    named_ids = [] if roles.categorical == ["none"] else roles.categorical
    joined = [file.column for file in roles.side if file.column]
    named_text = [*named_ids, *roles.tokens, *roles.ignore]
    ranked = [name for name in (roles.item, roles.group) if name]
    counts = {"buckets": roles.buckets, "min_count": roles.min_count, "bins": roles.bins}
    own_text = [
        *filter(None, [*roles.buckets, *roles.min_count]),
        *ranked,
        *joined,
        *chain(*roles.history),
        *([roles.target] if roles.target and has_text_labels else []),
    ]
    wanted = named_text + own_text
    # With side files, a name may belong to any of the tables.
    source, table = _open(path, text=partial(is_among, wanted) if roles.side else wanted, **reading)
    if isinstance(table, Labelled):
        if roles.group and (roles.group != "qid" or table.qid is None):
            raise click.UsageError(f"{path} is libsvm text, so it needs --group qid, and qid: on its lines")
        named = roles._replace(categorical=named_ids, group=None)
        if given := [role for role, value in named._asdict().items() if value]:
            raise click.UsageError(
                f"{flag(given[0])} does not apply to {path}: libsvm and libffm text have no named columns"
            )
        return Training(source, None, group=roles.group)
    if roles.target is None and roles.item is None:
        raise click.UsageError(f"pass --target to say which column of {path} to predict")

    def find(*names: str) -> list[str]:
        return find_columns(path, names, table.column_names)

    def find_own(names: list[str]) -> list[str]:
        return find(*filter(partial(is_among, table.column_names), names))

    targets, ranked = find(roles.target) if roles.target else [], find(*ranked)
    target = targets[0] if targets else None
    # The target may be named in --categorical, to keep labels such as 1 and 2+ as text.
    ids = [name for name in find_own(named_ids) if name != target]
    tokens, ignored = find_own(roles.tokens), find_own(roles.ignore)
    weights = find(roles.weights) if roles.weights else []
    history = [(find(column)[0], find(other)[0]) for column, other in roles.history]
    described = find(*joined, *(column for column, _ in history))
    described += [other for _, other in history if other not in tokens]
    id_roles = {"categorical": ids, "side": find(*joined), "history": described}
    counts = {
        setting: {name and find(name)[0]: count for name, count in own.items()}
        for setting, own in counts.items()
    }
    hashed, counted, binned = (list(filter(None, own)) for own in counts.values())
    id_roles |= {"buckets": hashed, "min-count": counted}
    for role, names in (id_roles | {"item" if roles.item else "group": ranked}).items():
        _refuse_two_roles(
            target=targets, weights=weights, **{role: names}, tokens=tokens, ignore=ignored, bins=binned
        )
    described += ranked

    columns = {name: table[name] for name in table.column_names if name not in ignored}
    declared = ids + described + hashed + counted
    pointless = [name for name in declared if are_whole(table[name])]
    columns |= {name: without_point(table[name]) for name in pointless}
    text = [name for name in columns if name in declared + tokens or _has_labels(columns[name])]
    known_ids = {name: pc.unique(columns[name]) for name in text if name not in tokens}
    features = [name for name in columns if name not in (target, *weights)]

    joinable = {name: known for name, known in known_ids.items() if name in features}
    sides = read_sides(roles.side, joinable, named_text, reading)
    attributes = [name for side in sides.values() for name in side.column_names[1:]]
    # A name that no table has is a mistake.
    find_columns(path, [name for name in named_text if not is_among(attributes, name)], table.column_names)
    for name, side in sides.items():
        known_ids[name] = pa.concat_arrays([known_ids[name].cast(TEXT), pc.unique(side[name]).cast(TEXT)])
        sides[name], own_ids, own_tokens = _with_roles(side, roles._replace(categorical=named_ids))
        ids, tokens = ids + own_ids, tokens + own_tokens
    categorical = ids if roles.categorical else None
    kinds: dict[str, Kind] = dict.fromkeys(tokens, Tokens(roles.token_separator))
    for name in [*described, *sides]:
        kinds[name] = Id(sides.get(name), [other for column, other in history if column == name])
    kinds = with_counts(pa.table({name: columns[name] for name in features}), categorical, kinds, counts)

    # A stream's first chunk does not hold all of its ids, and hashing keeps none.
    is_stream, hashed = isinstance(source, Stream), _hashed(kinds)
    known_ids = {name: known for name, known in known_ids.items() if not (is_stream or name in hashed)}
    layout = Layout(features, target, text, known_ids, hashed + (pointless if is_stream else []))
    respelled = partial(_respelled, names=list(columns), layout=layout._replace(known_ids={}))
    return Training(
        X=source.map(respelled) if is_stream else respelled(pa.table(columns)),
        y=target,
        weights=weights[0] if weights else None,
        categorical=categorical,
        kinds=kinds,
        noise_by=tuple(find(*roles.noise_by)),
        layout=layout,
        item=ranked[0] if roles.item else None,
        group=ranked[0] if roles.group else None,
        context=tuple(find(*roles.context)),
    )


def _open(path: Path, **options: Any) -> tuple[Any, Any]:
    """What `read` returns, and the rows by which to judge it: a stream's first chunk, or else all."""
    source = read(path, **options)
    if not isinstance(source, Stream):
        return source, source
    first = None
    for first in source.in_one_pass():
        if len(first):
            break
    return source, first


def _hashed(kinds: Mapping[Any, Kind]) -> list[str]:
    return [str(name) for name, kind in kinds.items() if isinstance(kind, Id) and kind.buckets]


def _with_roles(side: pa.Table, roles: Roles) -> tuple[pa.Table, list[str], list[str]]:
    """A side table without what is ignored, and its attributes that hold ids and tokens."""
    ids, tokens, ignored = (
        [name for name in side.column_names[1:] if is_among(named, name)]
        for named in (roles.categorical, roles.tokens, roles.ignore)
    )
    _refuse_two_roles(categorical=ids, tokens=tokens, ignore=ignored)
    columns = {name: side[name] for name in side.column_names if name not in ignored}
    return pa.table(columns | {name: training_ids(side[name]) for name in ids}), ids, tokens


def _has_labels(column: pa.ChunkedArray) -> bool:
    return is_text(column) or pa.types.is_dictionary(column.type)


def _refuse_two_roles(**names_by_role: list[str]) -> None:
    role_of: dict[str, str] = {}
    for role, names in names_by_role.items():
        for name in names:
            if role_of.setdefault(name, role) != role:
                raise click.UsageError(f"the column {name!r} is in both --{role_of[name]} and --{role}")


def model_layout(fitted: "Fitted", target: str | None) -> Layout | None:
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
    return Layout([str(code.name) for code in codes], target, text, known_ids, _hashed(fitted.encoder.kinds))


def read_labelled(
    path: Path, fitted: "Fitted", target: str | None, reading: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Read rows and their true values for a model. `target` is by default the model's own."""
    if reading.get("stream") and isinstance(fitted.task, Ranking):
        raise click.UsageError("a ranking is judged on all the rows at once, so it takes no --stream")
    layout = model_layout(fitted, target or (None if fitted.target is None else str(fitted.target)))
    if layout and getattr(fitted.task, "item", None) is not None:
        # Like the columns that the item determines, the strengths may be left out.
        table = as_trained(read_any(path, fitted, reading, [layout.target] if layout.target else []), fitted)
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


def query_columns(fitted: "Fitted", catalogue: Catalogue) -> list[str]:
    return [str(name) for at, name in enumerate(fitted.encoder.kinds) if at not in catalogue.columns]


def read_any(
    path: Path, fitted: "Fitted", reading: Mapping[str, Any], numbers: Sequence[str] = ()
) -> pa.Table:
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


def as_trained(table: pa.Table, fitted: "Fitted") -> pa.Table:
    """The table's columns, with ids spelled as in training."""
    layout = model_layout(fitted, None)
    return _respelled(table, table.column_names, layout) if layout else table


def read_items(
    path: Path | None, fitted: "Fitted", item: Hashable, reading: Mapping[str, Any]
) -> pa.Table | None:
    """The file of --exclude or --candidates."""
    if path is None:
        return None
    table = read_any(path, fitted, reading)
    find_columns(path, [str(item)], table.column_names)
    return as_trained(table, fitted)


def _respelled(table: pa.Table, names: list[str], layout: Layout) -> pa.Table:
    """These columns, with ids spelled as in training."""
    columns = {
        name: without_point(table[name]) if name in layout.pointless else table[name] for name in names
    }
    known = layout.known_ids
    return pa.table(columns | {name: as_known(columns[name], known[name]) for name in names if name in known})


def read_rows(path: Path, layout: Layout | None, reading: Mapping[str, Any]) -> tuple[Any, Any]:
    """Read a file that goes with a training file, as (X, y). y is None without a target.

    With `stream` in `reading`, X is a stream that holds the target too, and y is that column's name.
    """
    if layout is None:
        source, rows = _open(path, columns=[], **reading)  # a table is refused, so its cells do not matter
        if not isinstance(rows, Labelled):
            raise ValueError(
                f"{path} is a table, but a model of a matrix or of libsvm text needs libsvm text, or libffm"
            )
        return (source, None) if isinstance(source, Stream) else rows
    wanted = layout.features + ([] if layout.target is None else [layout.target])
    source, table = _open(path, text=layout.text, columns=wanted, **reading)
    if isinstance(table, Labelled):
        raise ValueError(f"{path} is libsvm text, but a model of a table needs a table with its columns")
    if isinstance(source, Stream):
        return source.map(partial(_respelled, names=wanted, layout=layout)), layout.target
    return _respelled(table, layout.features, layout), None if layout.target is None else table[layout.target]
