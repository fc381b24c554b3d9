"""Arrow cells read as ids, amounts or tokens."""

from collections.abc import Callable, Hashable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from jaxfm.data.arrow import TEXT, from_numpy, gaps, is_list, texts, to_arrow, to_numpy
from jaxfm.data.errors import RowError
from jaxfm.data.rows import MAX_VALUE

NUMBER_PATTERN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
MEASURES: dict[str, Callable[[pa.DataType], bool]] = {
    "times of day": pa.types.is_time,
    "durations": pa.types.is_duration,
    "dates": pa.types.is_temporal,
    "plain numbers": lambda _: True,
}
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def decoded(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def read_ids(cells: pa.Array, name: Hashable) -> pa.Array:
    """Ids as int64 where all of them fit, and otherwise as text."""
    cells = decoded(cells)
    kind = cells.type
    if kind in (pa.int64(), TEXT):
        return cells
    if pa.types.is_nested(kind):
        raise ValueError(f"Column {name!r} has several values in a cell, so it needs Tokens() in columns.")
    if pa.types.is_integer(kind) or pa.types.is_null(kind):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
        return cells.cast(TEXT)
    if pa.types.is_floating(kind):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64()).cast(pa.int64())
    distinct = pc.dictionary_encode(cells)
    if pa.types.is_duration(kind):
        labels = read_amounts(distinct.dictionary, name)
    elif pa.types.is_floating(kind) or pa.types.is_timestamp(kind):
        labels = distinct.dictionary.to_numpy(zero_copy_only=False)  # Python's types would change them.
    else:
        labels = distinct.dictionary.to_pylist()
    return texts(labels).take(distinct.indices)


def parsed(cells: pa.Array, name: Hashable) -> pa.Array:
    """The cells of a Number column, with any text read as numbers or dates."""
    cells = decoded(cells)
    return _parse(cells, name) if cells.type == TEXT else cells


def measure(cells: pa.Array) -> str | None:
    """What parsed amounts are of, one of `MEASURES`. None if they are all gaps."""
    if cells.null_count == len(cells):
        return None
    return next(name for name, is_kind in MEASURES.items() if is_kind(cells.type))


def read_amounts(cells: pa.Array, name: Hashable) -> Float[np.ndarray, " rows"]:
    """Float64 values, with NaN for gaps. Dates, times and durations are in seconds."""
    cells = parsed(cells, name)
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    ticks = 1.0
    if pa.types.is_temporal(cells.type) and hasattr(cells.type, "unit"):
        ticks = _TICKS_A_SECOND[cells.type.unit]
        cells = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
    # NumPy converts integers sooner than Arrow does, but has no gaps among them.
    if cells.type != pa.float64() and (cells.type != pa.int64() or cells.null_count):
        try:
            cells = cells.cast(pa.float64(), safe=False)
        except pa.ArrowException as error:
            raise ValueError(
                f"Column {name!r} is a Number, but holds {cells.type}; change columns."
            ) from error
    amounts = to_numpy(cells, np.nan) / ticks
    if np.count_nonzero(infinite := np.isinf(amounts)):
        raise RowError(f"Column {name!r} is infinite in", infinite.argmax(), "; use NaN for a gap.")
    return amounts


def read_tokens(
    cells: pa.Array, separator: str | None, name: Hashable
) -> tuple[Int[np.ndarray, " tokens"], pa.Array, Float[np.ndarray, " tokens"]]:
    """The row, the id and the value of every token that counts."""
    cells = decoded(cells)
    if pa.types.is_struct(cells.type):
        rows, tokens, values = _struct_tokens(cells, name)
    else:
        lists = _as_lists(cells, separator, name)
        rows = np.repeat(np.arange(len(lists)), to_numpy(pc.list_value_length(lists)))
        tokens = lists.flatten()
        values = np.ones(len(rows))
        if pa.types.is_struct(tokens.type) and tokens.type.num_fields == 2:
            tokens, amounts = tokens.flatten()
            values = to_numpy(amounts.cast(pa.float64(), safe=False))
    tokens = to_arrow(tokens)
    if pa.types.is_nested(tokens.type):
        raise ValueError(f"Column {name!r} has nested cells; give tokens as text, a list or a dict.")
    tokens = read_ids(tokens, name)
    if (huge := np.abs(values) > MAX_VALUE).any():
        raise RowError(f"Column {name!r} has a token whose value is infinite in", rows[huge.argmax()], ".")
    counts = (np.abs(values) > 0) & ~gaps(tokens)
    if tokens.type == TEXT:
        tokens = tokens if pa.types.is_nested(cells.type) else pc.utf8_trim_whitespace(tokens)
        counts &= to_numpy(pc.binary_length(tokens)) > 0
    kept = np.flatnonzero(counts)
    return rows[kept], tokens.take(from_numpy(kept)), values[kept]


def _as_lists(cells: pa.Array, separator: str | None, name: Hashable) -> pa.Array:
    if pa.types.is_map(cells.type):
        return cells.cast(pa.list_(pa.struct([cells.type.key_field, cells.type.item_field])))
    if is_list(cells.type):
        return cells
    text = read_ids(cells, name).cast(TEXT)
    return pc.utf8_split_whitespace(text) if separator is None else pc.split_pattern(text, separator)


def _struct_tokens(
    cells: pa.Array, name: Hashable
) -> tuple[Int[np.ndarray, " tokens"], pa.Array, Float[np.ndarray, " tokens"]]:
    """Polars and Arrow store `{token: value}` cells as a struct with a slot for each token."""
    slots = np.array([read_amounts(to_arrow(slot), name) for slot in cells.flatten()])
    slots = slots.reshape(cells.type.num_fields, len(cells))
    rows, slot = np.nonzero(np.abs(slots.T) > 0)
    return rows, texts(field.name for field in cells.type).take(from_numpy(slot)), slots[slot, rows]


def _parse(cells: pa.Array, name: Hashable) -> pa.Array:
    """Text in a Number column: numbers or ISO dates, and blanks for gaps."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    for kind in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind)
    row = max(pc.index(pc.match_substring_regex(cells, NUMBER_PATTERN), False).as_py(), 0)
    advice = "Correct it, or name the column in categorical if it holds ids."
    raise RowError(f"Column {name!r} holds numbers, but", row, f" is {cells[row].as_py()!r}. {advice}")
