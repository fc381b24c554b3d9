"""Options that several subcommands share, and lists of column names."""

import csv
import io
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import click

Counts = dict[str | None, int]  # a number for each column, and under None for all others
_COPIES = "jaxfm-input-"


class _Input(click.Path):
    """A file of rows. Standard input and other pipes are copied to disk, as readers open a file twice."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = None if value == "-" else Path(os.fsdecode(super().convert(value, param, ctx)))
        if ctx is None or (path and not path.is_fifo()):
            return path
        if path is None:
            if ctx.meta.get(_COPIES):
                self.fail("only one file can be standard input", param, ctx)
            ctx.meta[_COPIES] = True
        # Only the root is closed if a later option is wrong.
        folder = ctx.find_root().with_resource(tempfile.TemporaryDirectory(prefix=_COPIES))
        copy = Path(folder, path.name if path else "standard input")
        with path.open("rb") if path else nullcontext(sys.stdin.buffer) as source, copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        return copy


class _Model(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" or Path(value).is_fifo():
            self.fail("a model must be a regular file, not a stream", param, ctx)
        return super().convert(value, param, ctx)


def without_copies(message: str) -> str:
    """Call the copy of a pipe by the pipe's name."""
    if _COPIES not in message:
        return message
    return re.sub(re.escape(os.path.join(tempfile.gettempdir(), _COPIES)) + r"\w+.", "", message)


INPUT = _Input(exists=True, dir_okay=False, path_type=Path)
MODEL = _Model(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)

unlabelled_option = click.option(
    "--drop-unlabelled", is_flag=True, help="Leave out the rows whose target is missing, instead of stopping."
)
target_option = click.option(
    "--target", metavar="COLUMN", help="The true values.  [default: the model's target]"
)
exclude_option = click.option(
    "--exclude", type=INPUT, help="Items to leave out, with the columns to match on: past users and items."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only the figures, as JSON.")


def quiet_option(expose_value: bool = False) -> Any:
    """--quiet, which hides warnings. A subcommand that has progress or a summary to hide takes its value."""

    def hide_warnings(_context: click.Context, _option: click.Parameter, is_quiet: bool) -> bool:
        if is_quiet:
            warnings.showwarning = lambda *_, **__: None
        return is_quiet

    help = "Print only results and errors: no progress, summary or warnings."
    return click.option(
        "--quiet", "-q", is_flag=True, callback=hide_warnings, expose_value=expose_value, help=help
    )


def reading_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `jaxfm.io.read`, under its own argument names."""
    options = [
        click.option(
            "--format",
            type=click.Choice(["csv", "parquet", "libsvm", "libffm"]),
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


def results_option(what: str) -> Any:
    """--out, which is None for standard output."""
    return click.option(
        "--out",
        type=click.Path(dir_okay=False, readable=False, writable=True, allow_dash=True),
        callback=lambda _context, _option, value: None if value in (None, "-") else Path(value),
        help=f"Where to write the {what}.  [default: -, standard output]",
    )


def stream_option(help: str) -> Any:
    return click.option("--stream", is_flag=True, help=help)


def sizes_option(flag: str, help: str) -> Any:
    def parse(context: click.Context, option: click.Parameter, value: str | None) -> list[int] | None:
        if value is None:
            return None
        return [click.IntRange(1, 2**31 - 1)(size, option, context) for size in value.split(",")]

    return click.option(flag, metavar="N,N", callback=parse, help=help)


def counts_option(flag: str, least: int, help: str) -> Any:
    """An option that takes N for all columns of a kind, or COLUMN=N, and gives `Counts`."""

    def parse(context: click.Context, option: click.Parameter, values: Sequence[str]) -> Counts:
        parts = (value.rpartition("=") for value in _split_names(context, option, values))
        whole = click.IntRange(least, 2**31 - 1)
        return {column or None: whole(count, option, context) for column, _, count in parts}

    help += " For all such columns, or for one. May be repeated."
    return click.option(flag, multiple=True, metavar="[COLUMN=]N", callback=parse, help=help)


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
