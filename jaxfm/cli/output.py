"""What the command prints and writes."""

import csv
import io
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from jaxfm.cli.options import without_copies

Figures = Mapping[str, float]


@dataclass
class Farewell:
    """What to say if the command is interrupted. A subcommand that can resume adds how."""

    line: str = "Interrupted."


def check_destination(
    out: Path, inputs: Iterable[Path | None], flag: str = "--out", outputs: Iterable[Path | None] = ()
) -> None:
    """Refuse, before any work, an output that cannot be written or that would replace another file."""
    if any(path and _is_same_file(out, path) for path in inputs):
        raise click.UsageError(f"{flag} {out} is also an input file")
    if is_stream(out):
        return
    if any(path and _is_same_file(out, path) for path in outputs):
        raise click.UsageError(f"{flag} {out} is also another output")
    try:
        tempfile.TemporaryFile(dir=out.resolve().parent).close()
    except OSError as error:
        raise click.UsageError(f"{flag} {out} cannot be written: {error.strerror}") from None


def _is_same_file(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


def say(text: str, err: bool = False) -> None:
    """Print lines that may hold users' names and ids."""
    click.echo("\n".join(map(visible, without_copies(text).split("\n"))), err=err)


def visible(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def inert(text: str) -> str:
    """Text that no spreadsheet runs as a formula, even if it splits the line at a semicolon."""
    is_number = re.fullmatch(r"-[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?", text)
    return text if is_number else re.sub(r'(^|;)(?=[\s"]*[=+@-])', r"\1'", text)


def text_cell(text: str) -> str:
    """An id as a cell of CSV."""
    text = inert(visible(text))
    return '"{}"'.format(text.replace('"', '""')) if re.search('[,;"]', text) else text


def write_columns(columns: Mapping[str, Iterable[Any]], out: Path | None) -> None:
    """Write columns of numbers or `text_cell`s as CSV to a file, or to standard output for None."""
    write_chunks([columns], out)


def write_chunks(chunks: Iterable[Mapping[str, Iterable[Any]]], out: Path | None) -> None:
    """As `write_columns`, with one header for all chunks."""
    contents = (_csv(columns, has_header=number == 0) for number, columns in enumerate(chunks))
    write_whole(contents, out)


def write_whole(contents: Iterable[bytes], out: Path | None) -> None:
    """Replace a file only by a whole one. None is standard output."""
    if out is None:
        for content in contents:
            click.echo(content, nl=False)
    elif is_stream(out):
        with out.open("wb") as file:
            file.writelines(contents)
    else:
        with tempfile.TemporaryDirectory(dir=out.resolve().parent) as folder:
            with (draft := Path(folder, out.name)).open("wb") as file:
                file.writelines(contents)
            os.replace(draft, out.resolve())


def _csv(columns: Mapping[str, Iterable[Any]], has_header: bool) -> bytes:
    header = io.StringIO()
    # A spreadsheet may split at a semicolon too, and would run a piece that starts with "=".
    quoting: Any = csv.QUOTE_ALL if ";" in "".join(columns) else csv.QUOTE_MINIMAL
    csv.writer(header, lineterminator="", quoting=quoting).writerow(map(visible, columns))
    lines = [header.getvalue()] if has_header else []
    lines += map(",".join, zip(*(map(str, values) for values in columns.values()), strict=True))
    return "\n".join([*lines, ""]).encode()


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device, which is written to and never replaced."""
    return path.exists() and not path.is_file()


def print_figures(figures: Figures, as_json: bool) -> None:
    """Print a line for each figure."""
    if as_json:
        print_json(figures)
    else:
        _print_table([[name, f"{value:#.4g}"] for name, value in _shown(figures).items()])


def print_figures_by_name(groups: Mapping[str, Figures], as_json: bool) -> None:
    """Print a line for each named group of the same figures."""
    if as_json:
        print_json(groups)
    elif groups:
        groups = {name: _shown(figures) for name, figures in groups.items()}
        rows = [[name, *(f"{value:#.4g}" for value in figures.values())] for name, figures in groups.items()]
        _print_table([["", *next(iter(groups.values()))], *rows])


def _shown(figures: Figures) -> Figures:
    """Where there are labels, the log density only negates the log loss."""
    return {name: figures[name] for name in figures if name != "log_density" or "log_loss" not in figures}


def print_json(value: Any) -> None:
    """JSON has no NaN, which the AUC of rows with one label is, so it becomes null."""
    click.echo(json.dumps(json.loads(json.dumps(value, default=float), parse_constant=lambda _: None)))


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        click.echo("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
