"""Parse CSV, TSV and the like: find the separator and the header, and split the rows into cells.

pyarrow parses the table. The standard library's reader, which counts lines, looks at the first rows
and finds the place of a mistake.
"""

import csv
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxfm.io.cells import number_pattern, typed_table
from jaxfm.io.mistakes import CellMistake, Mistake
from jaxfm.io.names import find_column, select_columns

# A tie goes to the earlier one, since commas and bars also occur inside cells.
SEPARATORS = ["\t", ";", "::", ",", "|"]
# Both parsers take one character, so this one stands in for a longer separator.
UNIT_SEPARATOR = "\x1f"
SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 10
MAX_CELL_LENGTH = 2**31 - 1  # the standard library's own limit is too low for a long list of tokens


class Row(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]


def parse_delimited(
    content: str,
    *,
    separator: str | None,
    header: bool,
    find_title: bool,
    decimal: str | None,
    text: Sequence[str] | Callable[[str], bool],
    columns: Sequence[str] | None,
) -> pa.Table:
    """Parse the text into a typed table; `read` describes the options."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    separator = separator or _find_separator(content)
    if ' "' in content:
        # pyarrow honours a quote only straight after the separator.
        content = re.sub(f'(?<={re.escape(separator)}) +"(?!")', '"', content)
    sample = list(itertools.islice(_rows(content, separator), SAMPLE_ROWS))
    if not sample:
        raise Mistake("the file has only empty cells")
    first = _first_below_title(sample) if find_title else sample[0]

    cells = _split(content, separator, first)
    cells = _named_by_header(cells, first) if header else cells
    cells = select_columns(cells, columns)
    names = cells.column_names
    text = list(filter(text, names)) if callable(text) else [find_column(name, names) for name in text]
    try:
        table = typed_table(cells, text, decimal, separator)
        _refuse_totals(table)
    except CellMistake as mistake:
        data_rows = _rows_from(first, content, separator)
        row = next(itertools.islice(data_rows, mistake.row + header, None))
        raise Mistake(str(mistake), row.line) from None
    return table


def _rows(content: str, separator: str, strict: bool = False) -> Iterator[Row]:
    """Yield the rows that are not blank, with their cells trimmed."""
    delimiter = _delimiter(separator)
    lines = (line[0].replace(separator, delimiter) for line in re.finditer(r".*\n|.+", content))
    reader = csv.reader(lines, delimiter=delimiter, strict=strict)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error:
        raise Mistake("a quote that opens a cell does not close at the cell's end", line) from None


def _rows_from(first: Row, content: str, separator: str, strict: bool = False) -> Iterator[Row]:
    return (row for row in _rows(content, separator, strict) if row.line >= first.line)


def _delimiter(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else UNIT_SEPARATOR


def _usual_width(rows: list[Row]) -> int:
    """The commonest number of cells in a row, or the largest if several are as common."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _find_separator(content: str) -> str:
    """Return the separator that splits the most of the first rows into equally many cells."""
    start = content[:100_000]

    def rows_that_fit(separator: str) -> int:
        rows = list(itertools.islice(_rows(start, separator), SAMPLE_ROWS))
        width = _usual_width(rows)
        return sum(len(row.cells) == width for row in rows) if width > 1 else 0

    best = max(SEPARATORS, key=rows_that_fit)
    return best if rows_that_fit(best) else ","


def _first_below_title(sample: list[Row]) -> Row:
    """Return the header: the first row that is not a lone cell, a comment or Excel's `sep=` line."""
    width = _usual_width(sample)

    def is_title(row: Row) -> bool:
        is_comment = row.cells[0].startswith("#") and len(row.cells) != width
        return is_comment or (width > 1 and not any(row.cells[1:]))

    return next(itertools.filterfalse(is_title, sample), sample[0])


def _split(content: str, separator: str, first: Row) -> pa.Table:
    """Return the rows from `first` on that are not blank, as trimmed text, with None for an empty cell."""
    delimiter = _delimiter(separator)
    body = content.split("\n", first.line - 1)[-1].replace(separator, delimiter)
    names = [f"c{position}" for position in range(1, len(first.cells) + 1)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer((body + "\n").encode()),
            # With threads, pyarrow can still hold the Python handler when the interpreter exits.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: (
                    "error" if row.text.replace(delimiter, "").strip() else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        _check_rows(content, separator, first)
        raise Mistake(str(error)) from None
    # A quote left open in the last column swallows the rows below it without an error.
    if '"' in body and any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns):
        _check_rows(content, separator, first)

    trimmed = [pc.utf8_trim_whitespace(column) for column in table.columns]
    is_filled = [pc.not_equal(column, "") for column in trimmed]
    filled = [pc.if_else(mask, column, None) for mask, column in zip(is_filled, trimmed, strict=True)]
    return pa.table(filled, names=names).filter(functools.reduce(pc.or_, is_filled))


def _check_rows(content: str, separator: str, first: Row) -> None:
    """Raise at the first row with a broken quote, or with another number of cells than `first`."""
    for count, row in enumerate(_rows_from(first, content, separator, strict=True)):
        if len(row.cells) != len(first.cells):
            problem = (
                f"expected {len(first.cells)} cells separated by {separator!r}, "
                f"as on line {first.line}, but found {len(row.cells)}"
            )
            if count < MAX_TITLE_ROWS and len(row.cells) > len(first.cells):
                problem += f". If the table starts here, pass skip={row.line - 1}"
            raise Mistake(problem, row.line)


def _named_by_header(cells: pa.Table, header: Row) -> pa.Table:
    """Name the columns after the first row, and drop that row.

    A column with no name is dropped if it is empty, or if it is the first: there pandas and R
    write row numbers.
    """
    fix = f"If the file has no header, pass header=False; if its header is lower, skip={header.line}"
    given = [name for name in header.cells if name]
    is_pandas_default = given == [str(position) for position in range(len(given))]
    if all(re.fullmatch(number_pattern("."), name) for name in given) and not is_pandas_default:
        raise Mistake(f"the header has only numbers. {fix}", header.line)
    if repeated := [name for name, count in Counter(given).items() if count > 1]:
        raise Mistake(f"the header has {repeated[0]!r} more than once. {fix}", header.line)

    columns = {}
    for position, (name, column) in enumerate(zip(header.cells, cells[1:].columns, strict=True), start=1):
        if name:
            columns[name] = column
        elif position > 1 and column.null_count < len(column):
            raise Mistake(f"column {position} has values but no name. {fix}", header.line)
    return pa.table(columns)


def _refuse_totals(table: pa.Table) -> None:
    """Raise if the last row is labelled as a total and holds the sum of a column above it."""
    if table.num_rows < 3:
        return
    last = table[-1:].to_pylist()[0]
    if not any(re.fullmatch(r"(grand )?(totals?|sum):?", str(cell).lower()) for cell in last.values()):
        return
    for name, cell in last.items():
        if cell and type(cell) in (int, float):
            total = pc.sum(table[name][:-1], min_count=0).as_py()
            if math.isclose(cell, total, rel_tol=1e-3):
                raise CellMistake("this is a row of totals. Remove it", table.num_rows - 1)
