"""Give the text cells of a table their types: numbers, dates, booleans or text.

Columns are dictionary-encoded, so each distinct cell is looked at once.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection

import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.io.mistakes import CellMistake, Mistake, quoted

# These mean "no value" among numbers, dates and booleans. In a column of text they are text.
MISSING_WORDS = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", "NaT", "\\N"]

WHOLE_NUMBER = r"[-+]?[0-9]+"
INFINITY = r"[-+−]?(?i:inf|infinity|∞)"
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
ANY_DATE = "|".join([ISO_DATE, ISO_DATE_WITH_ZONE, *OTHER_DATES, AMBIGUOUS_DATE])
DATE_FIX = "Write dates as 2024-01-31"

_NUMBERS = (pa.int64(), pa.float64())


def number_pattern(decimal: str) -> str:
    """A regular expression for a finite number with this decimal mark."""
    mark = re.escape(decimal)
    return rf"[-+]?(?:[0-9]+(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"


class Typist:
    """Types the chunks of one file, holding each to what the earlier ones showed.

    Only two changes are allowed: an empty column takes any type, and whole numbers become floats.
    """

    def __init__(self, text: Collection[str], decimal: str | None, separator: str) -> None:
        self.types: dict[str, pa.DataType] = dict.fromkeys(text, pa.string())
        self.mark = decimal
        self.thousands = decimal is not None
        self.separator = separator
        self.had_missing_words: set[str] = set()
        self.declared = set(text)
        # For each column that began as text, and each type: by how many cells that type leads, and the
        # mistake to raise if it is not behind at the end of the file.
        self.leads: Counter[tuple[str, str]] = Counter()
        self.strays: dict[tuple[str, str], Mistake] = {}

    def typed(self, cells: pa.Table, placed: Callable[[CellMistake], Mistake]) -> pa.Table:
        """Convert each column to the type that its cells have. `placed` gives a mistake its line."""
        try:
            table = self._typed(cells)
        except CellMistake as mistake:
            raise placed(mistake) from None
        for name in table.column_names:
            if table[name].type == pa.string() and name not in self.declared:
                column = _without_missing_words(table[name].dictionary_encode().combine_chunks())
                self._tally(name, column, placed)
        return table

    def finish(self) -> None:
        """Refuse a column that began with words but is mostly dates or numbers, as one chunk would be."""
        for key, mistake in self.strays.items():
            if self.leads[key] >= 0:
                raise mistake

    def _tally(self, name: str, column: pa.DictionaryArray, placed: Callable[[CellMistake], Mistake]) -> None:
        mark = self.mark or "."
        for kind, pattern in (("date", ANY_DATE), ("number", _any_amount(mark))):
            fits = _matches(column.dictionary, pattern).take(column.indices)
            self.leads[name, kind] += fits.true_count - fits.false_count
            if fits.false_count and (name, kind) not in self.strays:
                self.strays[name, kind] = placed(
                    _stray_date(name, column, ANY_DATE)
                    if kind == "date"
                    else _stray_number(name, column, mark, self.thousands)
                )

    def _typed(self, cells: pa.Table) -> pa.Table:
        columns = {name: cells[name].dictionary_encode().combine_chunks() for name in cells.column_names}
        untyped = {
            name: _without_missing_words(column)
            for name, column in columns.items()
            if self.types.get(name) != pa.string()
        }
        self.mark = self.mark or _decimal_mark(untyped, self.separator)
        for name, column in columns.items():
            values = self._values(name, column, untyped[name]) if name in untyped else column.dictionary
            columns[name] = values.take(column.indices)
        if pa.float64() in self.types.values():
            self.mark = self.mark or "."
        return pa.table(columns)

    def _values(self, name: str, column: pa.DictionaryArray, untyped: pa.DictionaryArray) -> pa.Array:
        known = self.types.get(name)
        distinct = untyped.dictionary
        if distinct.null_count == len(distinct):
            self.had_missing_words |= {name} if len(distinct) else set()
            return pa.nulls(len(distinct), known or pa.float64())
        values = _parse(name, untyped, self.mark or ".", self.thousands, known)
        values = column.dictionary if values is None else values
        if known in _NUMBERS and values.type in _NUMBERS:
            values = values if values.type == known else values.cast(pa.float64(), safe=False)
        elif known not in (None, values.type) or (
            values.type == pa.string() and name in self.had_missing_words
        ):
            form = {pa.int64(): r"[-+]?[0-9]{1,18}", pa.bool_(): BOOLEAN}.get(known, "")
            problem = f"is unlike the cells above it. To keep the column as text, pass text={[name]}"
            raise _mistake(name, untyped, pc.invert(_matches(distinct, form)), problem)
        self.types[name] = values.type
        return values


def _without_missing_words(column: pa.DictionaryArray) -> pa.DictionaryArray:
    is_missing = pc.is_in(column.dictionary, pa.array(MISSING_WORDS))
    return pa.DictionaryArray.from_arrays(column.indices, pc.if_else(is_missing, None, column.dictionary))


def _decimal_mark(columns: dict[str, pa.DictionaryArray], separator: str) -> str | None:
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
    return None


def _parse(
    name: str, column: pa.DictionaryArray, decimal: str, thousands: bool, known: pa.DataType | None
) -> pa.Array | None:
    """Return the values of a column's distinct cells, or None if it is text. `known` is their type so far."""
    cells = _without_thousands_marks(column.dictionary, decimal) if thousands else column.dictionary
    number = number_pattern(decimal)
    if known != pa.float64() and _all_match(cells, WHOLE_NUMBER):
        try:
            return pc.utf8_ltrim(cells, "+").cast(pa.int64())
        except pa.ArrowInvalid:
            return None  # so long that they must be ids, which floats would merge
    if _all_match(cells, number):
        return pc.replace_substring(cells, decimal, ".").cast(pa.float64())
    if _all_match(cells, BOOLEAN):
        return pc.equal(pc.ascii_lower(cells), "true")

    if (known is not None and pa.types.is_timestamp(known)) or _share(column, ANY_DATE) >= 0.5:
        return _parse_dates(name, column)
    if known in _NUMBERS or _share(column, _any_amount(decimal)) >= 0.5:
        raise _stray_number(name, column, decimal, thousands)
    return None


def _any_amount(decimal: str) -> str:
    return f"{number_pattern(decimal)}|{WRITTEN_AMOUNT}"


def _as_ids(name: str) -> str:
    return f"if the column holds ids, pass text={[name]}"


def _stray_number(name: str, column: pa.DictionaryArray, decimal: str, thousands: bool) -> CellMistake:
    cells = _without_thousands_marks(column.dictionary, decimal) if thousands else column.dictionary
    is_stray = pc.invert(_matches(cells, number_pattern(decimal)))
    stray = cells.filter(is_stray)[0].as_py()
    if re.fullmatch(INFINITY, stray):
        return _mistake(name, column, is_stray, "is infinite. Write a finite number, or remove the row")
    has_marks = re.fullmatch(r"[-+]?[0-9][0-9.,'’\s]*", stray) and not thousands
    fix = "Pass decimal='.' or decimal=','" if has_marks else "Correct it"
    return _mistake(name, column, is_stray, f"is not a plain number. {fix} or, {_as_ids(name)}")


def _stray_date(name: str, column: pa.DictionaryArray, pattern: str) -> CellMistake:
    is_stray = pc.invert(_matches(column.dictionary, pattern))
    return _mistake(name, column, is_stray, f"is not a clear date. {DATE_FIX} or, {_as_ids(name)}")


def _without_thousands_marks(cells: pa.Array, decimal: str) -> pa.Array:
    mark = r"[,'’\p{Zs}]" if decimal == "." else r"[.'’\p{Zs}]"
    is_grouped = _matches(cells, rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+({re.escape(decimal)}\d*)?")
    return pc.if_else(is_grouped, pc.replace_substring_regex(cells, mark, ""), cells)


def _parse_dates(name: str, column: pa.DictionaryArray) -> pa.Array:
    cells = column.dictionary
    pattern = max([ISO_DATE, ISO_DATE_WITH_ZONE, *OTHER_DATES], key=lambda form: _share(column, form))
    if not _all_match(cells, pattern):
        raise _stray_date(name, column, pattern)

    def convert(dates: pa.Array) -> pa.Array:
        if pattern in OTHER_DATES:
            return pc.strptime(dates, OTHER_DATES[pattern], "us")
        to_microseconds = pc.replace_substring_regex(dates, r"(\.\d{6})\d+", r"\1")
        return to_microseconds.cast(pa.timestamp("us", "UTC" if pattern == ISO_DATE_WITH_ZONE else None))

    try:
        return convert(cells)
    except pa.ArrowInvalid:
        # pyarrow does not say where, so bisect.
        good = 0
        bad = len(cells)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                convert(cells[good:middle])
                good = middle
            except pa.ArrowInvalid:
                bad = middle
        problem = f"is not a date. {DATE_FIX} or, {_as_ids(name)}"
        raise _mistake(name, column, pc.equal(cells, cells[good]), problem) from None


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
