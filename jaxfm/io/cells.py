"""Give the text cells of a table their types: numbers, dates, booleans or text.

Columns are dictionary-encoded, so each distinct cell is looked at once.
"""

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.io.mistakes import CellMistake, quoted

# These mean "no value" among numbers, dates and booleans. In a column of text they are text.
MISSING_WORDS = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", "NaT", "\\N"]

WHOLE_NUMBER = r"[-+]?[0-9]+"
BOOLEAN = r"(?i:true|false)"
# An amount as people write one, such as $1,200 or (3.5) or 12 %.
WRITTEN_AMOUNT = r"[-+−(]?\p{Sc}?\p{Zs}?[-−]?\p{Nd}[\p{Nd}\p{Zs}.,'’]*[\p{Sc}%)-]?"
# 1.500 is one and a half or fifteen hundred.
ONE_THOUSANDS_MARK = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"

ISO_DATE = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
ISO_DATE_WITH_ZONE = ISO_DATE + r"(Z|[-+]\d\d(:?\d\d)?)"
OTHER_DATES = {
    r"\d{4}/\d\d?/\d\d?": "%Y/%m/%d",
    r"\d\d?-[A-Z][a-z]{2}-\d{4}": "%d-%b-%Y",
    r"\d\d? [A-Z][a-z]{2} \d{4}": "%d %b %Y",
}
# The order of day and month cannot be known.
AMBIGUOUS_DATE = r"(\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)( .*)?"


def number_pattern(decimal: str) -> str:
    """A regular expression for a finite number with this decimal mark."""
    mark = re.escape(decimal)
    return rf"[-+]?(?:[0-9]+(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def typed_table(cells: pa.Table, text: Collection[str], decimal: str | None, separator: str) -> pa.Table:
    """Convert each column that is not named in `text` to the type that its cells have."""
    columns = {name: cells[name].dictionary_encode().combine_chunks() for name in cells.column_names}
    untyped = {name: _without_missing_words(column) for name, column in columns.items() if name not in text}
    mark = decimal or _decimal_mark(untyped, separator)
    for name, column in columns.items():
        values = _parse(name, untyped[name], mark, thousands=decimal is not None) if name in untyped else None
        columns[name] = (column.dictionary if values is None else values).take(column.indices)
    return pa.table(columns)


def _without_missing_words(column: pa.DictionaryArray) -> pa.DictionaryArray:
    is_missing = pc.is_in(column.dictionary, pa.array(MISSING_WORDS))
    return pa.DictionaryArray.from_arrays(column.indices, pc.if_else(is_missing, None, column.dictionary))


def _decimal_mark(columns: dict[str, pa.DictionaryArray], separator: str) -> str:
    """Return the decimal mark that the file's numbers show, where its separator leaves a choice."""
    if separator == ",":
        return "."
    amounts = {name: column for name, column in columns.items() if _share(column, WRITTEN_AMOUNT) >= 0.5}
    for mark in ".,":
        for column in amounts.values():
            marked = column.dictionary.filter(pc.match_substring(column.dictionary, mark))
            numbers = marked.filter(_matches(marked, number_pattern(mark)))
            if not _all_match(numbers, ONE_THOUSANDS_MARK):
                return mark
    # Semicolons come from the locales that mark thousands with a point.
    if separator == ";":
        for name, column in amounts.items():
            unclear = _matches(column.dictionary, ONE_THOUSANDS_MARK)
            if pc.any(unclear).as_py():
                raise _mistake(name, column, unclear, "is ambiguous. Pass decimal='.' or decimal=','")
    return "."


def _parse(name: str, column: pa.DictionaryArray, decimal: str, thousands: bool) -> pa.Array | None:
    """Return the values of a column's distinct cells, or None if it is text."""
    cells = _without_thousands_marks(column.dictionary, decimal) if thousands else column.dictionary
    number = number_pattern(decimal)
    if cells.null_count == len(cells):
        return cells.cast(pa.float64())
    if _all_match(cells, WHOLE_NUMBER):
        try:
            return pc.utf8_ltrim(cells, "+").cast(pa.int64())
        except pa.ArrowInvalid:
            return None  # so long that they must be ids, which floats would merge
    if _all_match(cells, number):
        return pc.replace_substring(cells, decimal, ".").cast(pa.float64())
    if _all_match(cells, BOOLEAN):
        return pc.equal(pc.ascii_lower(cells), "true")

    as_ids = f"if the column holds ids, pass text={[name]}"
    if _share(column, "|".join([ISO_DATE, ISO_DATE_WITH_ZONE, *OTHER_DATES, AMBIGUOUS_DATE])) >= 0.5:
        return _parse_dates(name, column, f"Write dates as 2024-01-31 or, {as_ids}")
    if _share(column, f"{number}|{WRITTEN_AMOUNT}") >= 0.5:
        is_stray = pc.invert(_matches(cells, number))
        first_stray = cells.filter(is_stray)[0].as_py()
        has_marks = re.fullmatch(r"[-+]?[0-9][0-9.,'’\s]*", first_stray) and not thousands
        fix = "Pass decimal='.' or decimal=','" if has_marks else "Correct it"
        raise _mistake(name, column, is_stray, f"is not a plain number. {fix} or, {as_ids}")
    return None


def _without_thousands_marks(cells: pa.Array, decimal: str) -> pa.Array:
    mark = r"[,'’\p{Zs}]" if decimal == "." else r"[.'’\p{Zs}]"
    is_grouped = _matches(cells, rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+({re.escape(decimal)}\d*)?")
    return pc.if_else(is_grouped, pc.replace_substring_regex(cells, mark, ""), cells)


def _parse_dates(name: str, column: pa.DictionaryArray, fix: str) -> pa.Array:
    cells = column.dictionary
    pattern = max([ISO_DATE, ISO_DATE_WITH_ZONE, *OTHER_DATES], key=lambda form: _share(column, form))
    if not _all_match(cells, pattern):
        raise _mistake(name, column, pc.invert(_matches(cells, pattern)), f"is not a clear date. {fix}")

    def convert(dates: pa.Array) -> pa.Array:
        if pattern in OTHER_DATES:
            return pc.strptime(dates, OTHER_DATES[pattern], "us")
        to_microseconds = pc.replace_substring_regex(dates, r"(\.\d{6})\d+", r"\1")
        return to_microseconds.cast(pa.timestamp("us", "UTC" if pattern == ISO_DATE_WITH_ZONE else None))

    try:
        return convert(cells)
    except pa.ArrowInvalid:
        # pyarrow does not say where, so bisect.
        good, bad = 0, len(cells)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                convert(cells[good:middle])
                good = middle
            except pa.ArrowInvalid:
                bad = middle
        raise _mistake(name, column, pc.equal(cells, cells[good]), f"is not a date. {fix}") from None


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return pc.all(_matches(cells, pattern), min_count=0).as_py()


def _share(column: pa.DictionaryArray, pattern: str) -> float:
    """The share of a column's filled cells that match."""
    return pc.mean(_matches(column.dictionary, pattern).take(column.indices)).as_py() or 0.0


def _mistake(name: str, column: pa.DictionaryArray, is_wrong: pa.Array, problem: str) -> CellMistake:
    """Describe the first row that holds one of the distinct cells marked by `is_wrong`."""
    row = pc.index(is_wrong.take(column.indices), True).as_py()
    return CellMistake(f"{quoted(column[row].as_py())} in column {name!r} {problem}", row)
