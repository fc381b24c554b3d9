"""Parse CSV, TSV and the like: find the separator and the header, and split the rows into cells.

pyarrow parses the table. The standard library's reader, which counts lines, looks at the first rows
and finds the place of a mistake.
"""

import csv
import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxfm.io.cells import Typist, number_pattern
from jaxfm.io.limits import MAX_COLUMNS, MAX_LINE
from jaxfm.io.mistakes import CellMistake, Mistake
from jaxfm.io.names import find_column, select_columns
from jaxfm.io.text import HEAD, Block, peek

# A tie goes to the earlier one, since commas and bars also occur inside cells.
SEPARATORS = ["\t", ";", "::", ",", "|"]
# Both parsers take one character, so this one stands in for a longer separator.
UNIT_SEPARATOR = "\x1f"
SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 10
MAX_CELL_LENGTH = 2**31 - 1  # the standard library's own limit is too low for a long list of tokens
MAX_OPEN_QUOTE = 2**26  # characters of a stream; beyond them a quote counts as never closed


class Row(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]


def parse_delimited(
    blocks: Iterable[Block],
    *,
    separator: str | None,
    header: bool,
    find_title: bool,
    decimal: str | None,
    text: Sequence[str] | Callable[[str], bool],
    columns: Sequence[str] | None,
) -> Iterator[pa.Table]:
    """Parse each block of text into a typed table; `read` describes the options."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    head, blocks = peek(blocks)
    separator = separator or _find_separator(head.text)
    sample = list(itertools.islice(_rows(_tidy_quotes(head, separator), separator), SAMPLE_ROWS))
    if not sample:
        raise Mistake("the file has only empty cells")
    first = _first_below_title(sample) if find_title else sample[0]
    if len(first.cells) > MAX_COLUMNS:
        raise Mistake(f"the row has {len(first.cells):,} cells, and the limit is {MAX_COLUMNS:,}", first.line)

    typist = None
    totals = _Totals()
    count = 0
    last = None
    for block in _whole_rows(blocks, separator):
        *above, body = block.text.split("\n", max(first.line - block.line, 0))
        if not body:
            continue
        block = Block(block.line + len(above), body)
        cells = _split(block, separator, first, count)
        count += len(cells)
        has_header = header and typist is None
        cells = select_columns(_named_by_header(cells[has_header:], first) if header else cells, columns)
        if typist is None:
            names = cells.column_names
            kept = (
                list(filter(text, names)) if callable(text) else [find_column(name, names) for name in text]
            )
            typist = Typist(kept, decimal, separator)
        table = typist.typed(cells, functools.partial(_placed, block, separator, has_header))
        if len(table):
            totals.add(table)
            last = block
        yield table
    if typist:
        typist.finish()
    if last and totals.ends_in_total():
        raise Mistake("this is a row of totals. Remove it", max(row.line for row in _rows(last, separator)))


def _placed(block: Block, separator: str, has_header: bool, mistake: CellMistake) -> Mistake:
    row = next(itertools.islice(_rows(block, separator), mistake.row + has_header, None), None)
    return Mistake(str(mistake), row.line if row else block.line)


def _tidy_quotes(block: Block, separator: str) -> Block:
    """pyarrow honours a quote only straight after the separator."""
    if ' "' not in block.text:
        return block
    return block._replace(text=re.sub(f'(?<={re.escape(separator)}) +"(?!")', '"', block.text))


def _whole_rows(blocks: Iterable[Block], separator: str) -> Iterator[Block]:
    """Join a block that ends inside a quoted cell to the next."""
    opens = rf"(?:\A|(?<=\n)|(?<={re.escape(separator)}))"
    closed = re.compile(rf'(?:[^"]++|{opens}"(?:[^"]++|"")*+"|(?!{opens})")*+')
    held = None
    for block in blocks:
        if held and '"' in held.text and len(held.text) < MAX_OPEN_QUOTE and not closed.fullmatch(held.text):
            block = Block(held.line, held.text + block.text)
        elif held:
            yield held
        held = _tidy_quotes(block, separator)
    if held:
        yield held


def _rows(block: Block, separator: str, strict: bool = False) -> Iterator[Row]:
    """Yield the rows that are not blank, with their cells trimmed."""
    delimiter = _delimiter(separator)
    lines = (line[0].replace(separator, delimiter) for line in re.finditer(r".*\n|.+", block.text))
    reader = csv.reader(lines, delimiter=delimiter, strict=strict)
    line = block.line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line, [cell.strip() for cell in cells])
            line = block.line + reader.line_num
    except csv.Error:
        raise Mistake("a quote that opens a cell does not close at the cell's end", line) from None


def _delimiter(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else UNIT_SEPARATOR


def _usual_width(rows: list[Row]) -> int:
    """The commonest number of cells in a row, or the largest if several are as common."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _find_separator(content: str) -> str:
    """Return the separator that splits the most of the first rows into equally many cells."""
    start = Block(1, content[:HEAD])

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


def _split(block: Block, separator: str, first: Row, rows_above: int) -> pa.Table:
    """Return the rows that are not blank, as trimmed text, with None for an empty cell."""
    delimiter = _delimiter(separator)
    body = block.text.replace(separator, delimiter)
    names = [f"c{position}" for position in range(1, len(first.cells) + 1)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer((body + "\n").encode()),
            # With threads, pyarrow can still hold the Python handler when the interpreter exits.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * MAX_LINE),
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
        _check_rows(block, separator, first, rows_above)
        raise Mistake(str(error), block.line) from None
    # A quote left open in the last column swallows the rows below it without an error.
    if '"' in body and any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns):
        _check_rows(block, separator, first, rows_above)

    trimmed = [pc.utf8_trim_whitespace(column) for column in table.columns]
    is_filled = [pc.not_equal(column, "") for column in trimmed]
    filled = [pc.if_else(mask, column, None) for mask, column in zip(is_filled, trimmed, strict=True)]
    return pa.table(filled, names=names).filter(functools.reduce(pc.or_, is_filled))


def _check_rows(block: Block, separator: str, first: Row, rows_above: int) -> None:
    """Raise at the first row with a broken quote, or with another number of cells than `first`."""
    for count, row in enumerate(_rows(block, separator, strict=True), start=rows_above):
        if len(row.cells) != len(first.cells):
            problem = (
                f"expected {len(first.cells)} cells separated by {separator!r}, "
                f"as on line {first.line}, but found {len(row.cells)}"
            )
            if count < MAX_TITLE_ROWS and len(row.cells) > len(first.cells):
                problem += f". If the table starts here, pass skip={row.line - 1}"
            raise Mistake(problem, row.line)


def _named_by_header(cells: pa.Table, header: Row) -> pa.Table:
    """Name the columns after the header's cells.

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
    for position, (name, column) in enumerate(zip(header.cells, cells.columns, strict=True), start=1):
        if name:
            columns[name] = column
        elif position > 1 and column.null_count < len(column):
            raise Mistake(f"column {position} has values but no name. {fix}", header.line)
    return pa.table(columns)


class _Totals:
    """The running sums of a file's numbers, and its last row."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.n_rows = 0

    def add(self, table: pa.Table) -> None:
        self.n_rows = self.n_rows + len(table)
        self.last = table[-1:]
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.type in (pa.int64(), pa.float64()):
                self.sums[name] += pc.sum(column, min_count=0).as_py()

    def ends_in_total(self) -> bool:
        """Whether the last row is labelled as a total and holds the sum of a column above it."""
        last = self.last.to_pylist()[0]
        return (
            self.n_rows >= 3
            and any(re.fullmatch(r"(grand )?(totals?|sum):?", str(cell).lower()) for cell in last.values())
            and any(
                last[name] and math.isclose(last[name], total - last[name], rel_tol=1e-3)
                for name, total in self.sums.items()
            )
        )
