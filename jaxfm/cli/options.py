"""Options that several subcommands share, and lists of column names."""

import csv
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)

quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print no progress and no summary.")
target_option = click.option(
    "--target", metavar="COLUMN", help="The true values.  [default: the model's target]"
)
exclude_option = click.option(
    "--exclude", type=INPUT, help="Items to leave out, with the columns to match on: past users and items."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only the figures, as JSON.")


def reading_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `jaxfm.io.read`, under its own argument names."""
    options = [
        click.option(
            "--format",
            type=click.Choice(["csv", "parquet", "libsvm"]),
            help="The files' format; csv covers any separator.  [default: from the name or first line]",
        ),
        click.option(
            "--separator",
            callback=lambda _context, _option, value: "\t" if value in ("tab", r"\t") else value,
            help="What separates cells, such as ';', '::' or tab.  [default: whichever fits]",
        ),
        click.option(
            "--no-header",
            "header",
            flag_value=False,
            default=True,
            help="The first row is data. The columns are then c1, c2 and so on.",
        ),
        click.option("--skip", type=click.IntRange(min=0), metavar="N", help="Lines above the table."),
        click.option("--encoding", default="utf-8", show_default=True, help="The files' text encoding."),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of numbers."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def k_option(help: str) -> Any:
    return click.option("-k", "--k", type=click.IntRange(min=1), default=10, show_default=True, help=help)


def names_option(flag: str, help: str) -> Any:
    """An option that takes column names, separated by commas, and may be repeated."""
    return click.option(flag, multiple=True, metavar="A,B", callback=_split_names, help=help)


def _split_names(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> list[str]:
    return [name for names in csv.reader(values, skipinitialspace=True) for name in names if name]


class SideFile(NamedTuple):
    column: str | None
    path: Path


def side_file(value: str, option: click.Parameter, context: click.Context) -> SideFile:
    """COLUMN=FILE, or FILE alone, whose name may hold an equals sign too."""
    column, sign, path = value.partition("=")
    if not sign or os.path.exists(value):
        column, path = "", value
    return SideFile(column or None, Path(os.fsdecode(INPUT.convert(path, option, context))))


def name_pair(value: str) -> tuple[str, str]:
    column, _, other = value.partition("=")
    if not (column and other):
        raise click.BadParameter(f"{value!r} is not two columns, as in user=item")
    return column, other


def join_names(names: Sequence[str]) -> str:
    """Write names as a `names_option` takes them."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(names)
    return line.getvalue()
