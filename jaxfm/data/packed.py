"""Rows of any length in arrays of one shape, whose size follows the non-zeros."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Int, Shaped
from scipy.sparse import csr_array

from jaxfm.data.rows import Rows


class Packed(NamedTuple):
    """Chunks of slots of one width. A row too long for a slot runs on into the next ones of its chunk."""

    rows: Rows  # [chunks, slots, width]
    head: Int[ArrayLike, "chunks slots"] | None  # the first slot of each slot's row; None if no row runs on
    field: Int[ArrayLike, "chunks slots width"] | None = None  # see `pack_by_field`


def round_up(size: int, least: int = 1, steps: int = 4) -> int:
    """The next of `steps` sizes to each doubling, so that similar inputs share compiled code."""
    size = max(int(size), least)
    unit = max((1 << (size.bit_length() - 1)) // steps, 1)
    return -(-size // unit) * unit


def pack(
    matrix: csr_array, slots: int, *, steps: int = 4, width: int = 0
) -> tuple[Packed, Int[np.ndarray, " rows"]]:
    """Pack `matrix` into chunks of about `slots` rows. Also returns each row's place among all slots.

    A `width` that holds every row makes the shape independent of the rows' lengths.
    """
    lengths = np.diff(matrix.indptr)
    longest, typical = int(lengths.max(initial=1)), matrix.nnz / max(len(lengths), 1)
    # A chunk of one slot is asked to hold one row alone, which is worth much more padding.
    if width or longest <= 1.5 * typical + 2 or longest * len(lengths) <= (2**26 if slots == 1 else 2**14):
        width, head = round_up(width or longest, steps=2 * steps), None
        place = np.arange(len(lengths))
        chunks = round_up(-(-len(lengths) // slots), steps=steps)
    else:
        width = round_up(max(int(typical / 2), 4), steps=1)
        spans = np.maximum(-(-lengths // width), 1)
        slots = round_up(max(slots * spans.mean(), spans.max()), steps=1)
        place = _place_whole_rows(spans, slots)
        chunks = round_up(place[-1] // slots + 1, steps=steps)
        head = np.zeros(chunks * slots, np.int32)
        head[place] = place % slots
        head = np.maximum.accumulate(head.reshape(chunks, slots), axis=1)
    index, value = np.zeros((chunks, slots, width), np.int32), np.zeros((chunks, slots, width), np.float32)
    is_even = head is None and matrix.nnz == longest * len(lengths)
    cells = None if is_even else spread(place * width, lengths)
    for whole, entries in ((index, matrix.indices), (value, matrix.data)):
        if is_even:
            whole.reshape(-1, width)[: len(lengths), :longest] = entries.reshape(-1, longest)
        else:
            whole.reshape(-1)[cells] = entries
    return Packed(Rows(index, value), head), place  # type: ignore[arg-type]


def pack_by_field(
    matrix: csr_array,
    slots: int,
    fields: Int[np.ndarray, " features"],
    count: int,
    *,
    steps: int = 4,
    is_whole: bool = True,
) -> tuple[Packed, Int[np.ndarray, " rows"]]:
    """`pack` with each entry's field, or None if entry g of a slot is all that its row has in field g.

    That cannot be said of parts of rows, such as queries.
    """
    n_rows, field = matrix.shape[0], fields[matrix.indices]
    if is_whole and 2 * matrix.nnz >= n_rows * count:
        cells = np.repeat(np.arange(n_rows) * count, np.diff(matrix.indptr)) + field
        shape = round_up(-(-n_rows // slots), steps=steps), slots, count
        index, value = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        index.reshape(-1)[cells], value.reshape(-1)[cells] = matrix.indices, matrix.data
        if np.count_nonzero(value) == matrix.nnz:  # or some field has two entries in a row
            return Packed(Rows._make((index, value)), None), np.arange(n_rows)
    packed, place = pack(matrix, slots, steps=steps)
    return packed._replace(field=fields[packed.rows.index]), place


def dealt(
    packed: Packed, place: Int[np.ndarray, " rows"], hands: int, chunks: int
) -> tuple[Packed, Int[np.ndarray, " rows"]]:
    """The chunks, padded to at least `chunks`, dealt in turn into equal hands that lie end to end."""
    (present, slots), each = packed.rows.index.shape[:2], -(-chunks // hands)
    if hands == 1 and present == chunks:
        return packed, place
    target = np.arange(present) % hands * each + np.arange(present) // hands

    def moved(part: np.ndarray) -> np.ndarray:
        whole = np.zeros((hands * each, *part.shape[1:]), part.dtype)
        whole[target] = part
        return whole

    return jax.tree.map(moved, packed), target[place // slots] * slots + place % slots


def in_slots(
    values: Shaped[np.ndarray, " rows"], packed: Packed, place: Int[np.ndarray, " rows"], dtype: str = "f4"
) -> Shaped[np.ndarray, " slots"]:
    """Each row's value in its first slot, and zero elsewhere."""
    slots = np.zeros(np.prod(packed.rows.index.shape[:2]), dtype)
    slots[place] = values
    return slots


def spread(starts: Int[np.ndarray, " runs"], lengths: Int[np.ndarray, " runs"]) -> Shaped[np.ndarray, " all"]:
    """The ranges start, start + 1, ... of the given lengths, one after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _place_whole_rows(spans: Int[np.ndarray, " rows"], slots: int) -> Int[np.ndarray, " rows"]:
    ends = np.cumsum(spans)
    starts, place = ends - spans, np.empty_like(ends)
    first = chunk = 0
    while first < len(spans):
        last = int(np.searchsorted(ends, starts[first] + slots, side="right"))
        place[first:last] = starts[first:last] - starts[first] + chunk * slots
        first, chunk = last, chunk + 1
    return place
