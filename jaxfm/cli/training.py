"""Turn the training file, its side files and the roles of their columns into the arguments of `fit`."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import click
import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.cli.ids import are_whole, is_text, training_ids, without_point
from jaxfm.cli.inputs import Layout, hashed_columns, open_rows, respelled
from jaxfm.cli.kinds import with_counts
from jaxfm.cli.roles import Roles, refuse_two_roles
from jaxfm.cli.settings import flag
from jaxfm.cli.sides import read_sides
from jaxfm.data.arrow import TEXT
from jaxfm.data.columns import Id, Kind, Tokens
from jaxfm.io import Labelled, Stream
from jaxfm.io.names import find_columns, is_among


class Training(NamedTuple):
    """Arguments for `jaxfm.fit`, with names as the file spells them."""

    X: Any
    roles: Roles
    categorical: list[str] | None = None
    kinds: dict[str, Kind] | None = None
    layout: Layout | None = None


def read_training(
    path: Path, typed: Roles, reading: Mapping[str, Any], has_text_labels: bool, drops_unlabelled: bool
) -> Training:
    source, table = open_rows(path, text=_kept_as_text(typed, has_text_labels), **reading)
    if isinstance(table, Labelled):
        _check_for_libsvm(path, table, typed)
        return Training(source, typed)
    if typed.target is None and typed.item is None:
        raise click.UsageError(f"pass --target to say which column of {path} to predict")
    roles = typed.as_spelled_in(path, table.column_names)
    roles.check()

    columns = {name: table[name] for name in table.column_names if name not in roles.ignore}
    declared = [*roles.categorical, *chain(*roles.implied_ids.values())]
    pointless = [name for name in declared if are_whole(table[name])]
    columns |= {name: without_point(table[name]) for name in pointless}
    text = [name for name in columns if name in declared + roles.tokens or _has_labels(columns[name])]
    features = [name for name in columns if name not in (roles.target, roles.weights)]
    known_ids = {name: pc.unique(columns[name]) for name in text if name not in roles.tokens}

    joinable = {name: known for name, known in known_ids.items() if name in features}
    sides = read_sides(roles.side, joinable, typed.of_any_table, reading)
    attributes = [name for side in sides.values() for name in side.column_names[1:]]
    # A name that no table has is a mistake.
    find_columns(
        path, [name for name in typed.of_any_table if not is_among(attributes, name)], table.column_names
    )
    for name, side in sides.items():
        known_ids[name] = pa.concat_arrays([known_ids[name].cast(TEXT), pc.unique(side[name]).cast(TEXT)])

    ids, kinds = _declarations(roles, typed, sides)
    categorical = ids if typed.categorical else None
    counts = {"buckets": roles.buckets, "min_count": roles.min_count, "bins": roles.bins}
    kinds = with_counts(pa.table({name: columns[name] for name in features}), categorical, kinds, counts)

    # Hashing keeps no ids, and a stream's first chunk does not hold them all.
    hashed = hashed_columns(kinds)
    if isinstance(source, Stream):
        layout = Layout(features, roles.target, text, {}, hashed + pointless, drops_unlabelled)
        X = source.map(partial(respelled, names=list(columns), layout=layout))
    else:
        layout = Layout(features, roles.target, text, {}, hashed, drops_unlabelled)
        X = respelled(pa.table(columns), list(columns), layout)
        layout = layout._replace(
            known_ids={name: known_ids[name] for name in known_ids if name not in hashed}
        )
    return Training(X, roles, categorical, kinds or None, layout)


def _kept_as_text(roles: Roles, has_text_labels: bool) -> list[str] | Callable[[str], bool]:
    names = [*roles.of_any_table, *chain(*roles.implied_ids.values())]
    if roles.target and has_text_labels:
        names.append(roles.target)
    # With side files, a name may belong to any of the tables.
    return partial(is_among, names) if roles.side else names


def _check_for_libsvm(path: Path, rows: Labelled, roles: Roles) -> None:
    if roles.group and (roles.group != "qid" or rows.qid is None):
        raise click.UsageError(f"{path} is libsvm text, so it needs --group qid, and qid: on its lines")
    for role, value in roles._replace(categorical=roles.ids, group=None)._asdict().items():
        if value:
            raise click.UsageError(
                f"{flag(role)} does not apply to {path}: libsvm and libffm text have no named columns"
            )


def _declarations(
    roles: Roles, typed: Roles, sides: Mapping[str, pa.Table]
) -> tuple[list[str], dict[str, Kind]]:
    """The plain id columns and the other declared kinds, of the training table and its side tables."""
    ids = list(roles.categorical)
    tokens = list(roles.tokens)
    tables = {}
    for column, side in sides.items():
        own_ids, own_tokens, ignored = (
            [name for name in side.column_names[1:] if is_among(named, name)]
            for named in (typed.ids, typed.tokens, typed.ignore)
        )
        refuse_two_roles(categorical=own_ids, tokens=own_tokens, ignore=ignored)
        kept = {name: side[name] for name in side.column_names if name not in ignored}
        tables[column] = pa.table(kept | {name: training_ids(side[name]) for name in own_ids})
        ids += own_ids
        tokens += own_tokens
    kinds: dict[str, Kind] = dict.fromkeys(tokens, Tokens(roles.token_separator))
    implied = roles.implied_ids
    for name in chain(implied["history"], implied["item"], implied["group"], tables):
        kinds[name] = Id(tables.get(name), [other for column, other in roles.history if column == name])
    return ids, kinds


def _has_labels(column: pa.ChunkedArray) -> bool:
    return is_text(column) or pa.types.is_dictionary(column.type)
