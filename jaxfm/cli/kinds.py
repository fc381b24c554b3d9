"""The kinds of column that the options of `jaxfm fit` describe."""

from collections.abc import Mapping
from dataclasses import replace

import click
import pyarrow as pa

from jaxfm.cli.options import Counts
from jaxfm.cli.settings import flag
from jaxfm.data.columns import Id, Kind, Number
from jaxfm.data.kinds import choose_kinds
from jaxfm.data.table import read_columns


def with_counts(
    features: pa.Table, categorical: list[str] | None, kinds: Mapping[str, Kind], counts: Mapping[str, Counts]
) -> dict[str, Kind]:
    """Add --buckets, --min-count and --bins, by their names in `counts`, to the kinds that are declared.

    A number without a column goes to each column of its kind that has no declaration.
    """
    declared = dict(kinds)
    names = features.column_names
    for setting, own in counts.items():
        for name in filter(None, own):
            declared[name] = replace(declared.get(name, _plain(setting)), **{setting: own[name]})  # type: ignore[arg-type]
    for_all = {setting: own[None] for setting, own in counts.items() if None in own}
    if not for_all:
        return declared
    if {"buckets", "min_count"} <= for_all.keys():
        raise click.UsageError("--buckets and --min-count cannot both be for all columns: pass COLUMN=N")
    (found,) = choose_kinds(
        dict(zip(names, read_columns(features, names), strict=True)),
        [],
        categorical and [name for name in categorical if name in names],
        {name: kind for name, kind in declared.items() if name in names},
    )
    # A stream's column may be empty in its first chunk, which then does not show its kind.
    shown = [n for n in names if features[n].null_count < len(features) or n in (categorical or ())]
    for setting, count in for_all.items():
        plain = _plain(setting)
        if not (chosen := [name for name in shown if name not in declared and found[name] == plain]):
            noun = "numbers" if setting == "bins" else "ids"
            raise click.UsageError(f"{flag(setting)} {count} finds no column of {noun} to apply to")
        declared |= dict.fromkeys(chosen, replace(plain, **{setting: count}))  # type: ignore[arg-type]
    return declared


def _plain(setting: str) -> Kind:
    return Number() if setting == "bins" else Id()
