"""A column from any container as one Arrow array, with nulls for every kind of gap."""

from collections.abc import Mapping, Sequence, Set
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Shaped
from narwhals.dependencies import get_pandas, is_polars_series

TEXT = pa.large_string()
_NUMPY_TYPES = {pa.from_numpy_dtype(code): np.dtype(code) for code in "bhiqBHIQefd"}
_LISTS = (list, tuple, Set, np.ndarray)
_ARROW = (pa.Array, pa.ChunkedArray)
_REFUSED = (pa.ArrowException, OverflowError, TypeError, ValueError)


def to_arrow(column: Any) -> pa.Array:
    """The cells of a list, array or series. Cells of mixed types become text."""
    return _tidy(_from_container(column))


def _from_container(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, _ARROW):
        return column
    if (dtype := getattr(column, "dtype", None)) is None:
        return _from_cells(list(column))
    if is_polars_series(column):
        is_opaque = type(dtype).__name__ in ("Object", "Int128", "UInt128")
        return _from_cells(column.to_list()) if is_opaque else column.to_arrow()
    if isinstance(column, np.ma.MaskedArray):
        return _from_cells(column.tolist())
    if isinstance(dtype, np.dtype):
        if dtype.kind == "O":
            return _from_cells(list(column))
        return from_numpy(np.asarray(getattr(column, "values", column)))
    try:
        return pa.array(getattr(column, "array", column), from_pandas=True)
    except _REFUSED:
        return _from_cells(list(column))


def from_numpy(values: Shaped[np.ndarray, " rows"]) -> pa.Array:
    """Like `pyarrow.array`, which for plain numbers would spend 0.2 s importing pandas."""
    if values.dtype.kind == "V":  # bfloat16 and its kin
        values = values.astype(np.float32)
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "h", "m"):
        values = values.astype("datetime64[s]")
    if values.dtype.kind == "m" and np.datetime_data(values.dtype)[0] in ("W", "D", "h", "m"):
        values = values.astype("timedelta64[s]")
    if values.dtype.kind not in "iuf":
        return pa.array(values, from_pandas=True)
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def to_numpy(numbers: pa.Array, fill: float = 0) -> Shaped[np.ndarray, " rows"]:
    """Integers or floats with `fill` for the nulls, again without importing pandas."""
    dtype = _NUMPY_TYPES[numbers.type]
    if len(numbers) == 0:
        return np.zeros(0, dtype)
    values = np.frombuffer(numbers.buffers()[1], dtype, len(numbers), numbers.offset * dtype.itemsize)
    return np.where(gaps(numbers), dtype.type(fill), values) if numbers.null_count else values


def gaps(cells: pa.Array) -> Bool[np.ndarray, " rows"]:
    if not cells.null_count:
        return np.zeros(len(cells), bool)
    return to_numpy(cells.is_null().cast(pa.uint8())).view(bool)


def is_list(kind: pa.DataType) -> bool:
    """Whether cells are lists of any layout, as opposed to maps, structs or single values."""
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def cell_text(cell: Any) -> str | None:
    """The text by which a value is matched as an id: `7`, `7.0` and `"7"` share one."""
    if isinstance(cell, str):
        return cell
    if _is_gap(cell):
        return None
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float | np.floating | Decimal) and abs(cell) != np.inf and cell == int(cell):
        return str(int(cell))
    if isinstance(cell, Decimal):
        return format(cell, "f").rstrip("0")
    if isinstance(cell, date | np.datetime64):
        return str(np.datetime_as_string(np.datetime64(cell), unit="auto"))
    return str(cell)


def texts(cells: Any) -> pa.Array:
    return pa.array([cell_text(cell) for cell in cells], TEXT)


def _is_gap(cell: Any) -> bool:
    pandas = get_pandas()
    if cell is None or (pandas is not None and (cell is pandas.NA or cell is pandas.NaT)):
        return True
    return isinstance(cell, float | Decimal | np.generic) and bool(cell != cell)


def _from_cells(cells: Sequence[Any]) -> pa.Array:
    types = set(map(type, cells))
    if any(issubclass(kind, Mapping) for kind in types):
        # Arrow would infer a struct, with a slot for every token in every row.
        return pa.array([_token_pairs(cell) for cell in cells], pa.map_(pa.string(), pa.float64()))
    if any(issubclass(kind, _LISTS) for kind in types):
        return pa.array([_token_list(cell) for cell in cells], pa.large_list(TEXT))
    if date in types and any(issubclass(kind, datetime) for kind in types):  # Arrow would drop the times.
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
    try:
        return pa.array(cells, TEXT if types == {str} else None, from_pandas=True)
    except _REFUSED:
        return texts(cells)


def _token_list(cell: Any) -> list[str | None] | None:
    if isinstance(cell, _LISTS):
        return [cell_text(token) for token in cell]
    text = cell_text(cell)
    return None if text is None else list(text.split())


def _token_pairs(cell: Any) -> list[tuple[str, Any]] | None:
    if isinstance(cell, Mapping):
        pairs = [
            (cell_text(token), None if _is_gap(value) else float(value)) for token, value in cell.items()
        ]
    elif (tokens := _token_list(cell)) is not None:
        pairs = [(token, 1.0) for token in tokens]
    else:
        return None
    return [(token, value) for token, value in pairs if token is not None]


def _tidy(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One chunk, one type of text, and null for NaN. Categories stay, since they mark ids."""
    if cells.type in (pa.string(), pa.string_view()):
        cells = cells.cast(TEXT)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        return pa.DictionaryArray.from_arrays(
            cells.indices, _tidy(cells.dictionary), ordered=cells.type.ordered
        )
    if isinstance(cells.type, pa.BaseExtensionType):  # UUIDs, and pandas' intervals and periods
        return texts(cells.to_pandas() if "pandas" in cells.type.extension_name else cells.to_pylist())
    if pa.types.is_floating(cells.type) and np.count_nonzero(np.isnan(to_numpy(cells))):
        cells = cells.cast(pa.float32()) if cells.type == pa.float16() else cells
        return pc.if_else(pc.is_nan(cells), pa.nulls(len(cells), cells.type), cells)
    return cells
