"""Parse libsvm text, `label id:value ...` a line, and libffm text, `label field:id:value ...`.

NumPy finds where each number starts and ends, and pyarrow converts them where they lie.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, Shaped, UInt8
from scipy.sparse import csr_array, vstack

from jaxfm.data.column_fields import ColumnFields, count_fields, merged_fields
from jaxfm.io.cells import number_pattern
from jaxfm.io.mistakes import Mistake, quoted
from jaxfm.io.prefetch import prefetched
from jaxfm.io.text import HEAD, Block

ID_DIGITS = 18  # so that the width, which is the largest id plus one, fits in int64
_PIECE = 2**18  # bytes parsed at a time, so that the work stays in the processor's cache

Octets = UInt8[np.ndarray, " bytes"]
Places = Int[np.ndarray, " words"]


class _Pair(NamedTuple):
    X: Any
    y: Any


class Labelled(_Pair):
    """A pair: a sparse matrix whose column numbers are the file's feature ids, and the label of each row.

    Attributes:
        qid: each row's group, if the file has `qid:`. It is not part of the pair.
        fields: the field of each column, if the file is libffm. Nor is this.
    """

    qid: Any = None
    fields: ColumnFields | None = None

    def __new__(cls, X: Any, y: Any, qid: Any = None, fields: ColumnFields | None = None) -> Self:
        labelled = super().__new__(cls, X, y)
        labelled.qid, labelled.fields = qid, fields
        return labelled


class _Piece(NamedTuple):
    labels: Shaped[np.ndarray, " rows"]
    lengths: Int[np.ndarray, " rows"]
    fields: Int[np.ndarray, " entries"]  # empty for libsvm
    ids: Int[np.ndarray, " entries"]
    values: Shaped[np.ndarray, " entries"]
    qid: Shaped[np.ndarray, " rows"] | None


def sparse_format(content: str) -> str | None:
    """The format, libsvm or libffm, whose entry follows the first label that has one."""
    found = None
    for line in content[:HEAD].split("\n"):
        words = line.partition("#")[0].split()
        if words and not _is_finite(words[0]):
            break
        for word in words[1:]:
            if not word.startswith("qid:"):
                is_entry = re.match(r"[0-9]+:", word)
                return ("libffm" if word.count(":") == 2 else "libsvm") if is_entry else found
            found = "libsvm"
    return found


def parse_sparse(blocks: Iterable[Block], has_fields: bool) -> Iterator[Labelled]:
    """Parse each block, ignoring blank lines and comments. Repeated ids in a row add up."""
    is_empty = True
    for pieces in prefetched(_pieces(block, has_fields) for block in blocks):
        labels, lengths, fields, ids, values = (
            np.concatenate([each[at] for each in pieces]) for at in range(5)
        )
        if not len(labels):
            continue
        is_empty = False
        width = int(ids.max(initial=-1)) + 1
        index = np.int32 if max(width, len(ids)) < 2**31 else np.int64
        starts = np.append(0, np.cumsum(lengths)).astype(index)
        X = csr_array((values, ids.astype(index), starts), shape=(len(labels), width))
        X.sum_duplicates()
        qid = _joined_groups([(piece.qid, len(piece.labels)) for piece in pieces])
        yield Labelled(X, labels, qid, count_fields(ids, fields) if has_fields else None)
    if is_empty:
        raise Mistake("the file has only comments")


def stacked(parts: Sequence[Labelled]) -> Labelled:
    """The chunks of a file as one."""
    if len(parts) == 1:
        return parts[0]
    fields = [part.fields for part in parts if part.fields is not None]
    return Labelled(
        stacked_rows([part.X for part in parts]),
        np.concatenate([part.y for part in parts]),
        _joined_groups([(part.qid, len(part.y)) for part in parts]),
        merged_fields(fields) if fields else None,
    )


def stacked_rows(matrices: Sequence[csr_array], width: int = 0) -> csr_array:
    """The rows of all, as wide as the widest and at least `width`."""
    width = max(width, *(each.shape[1] for each in matrices))
    wide = [csr_array((each.data, each.indices, each.indptr), (each.shape[0], width)) for each in matrices]
    return wide[0] if len(wide) == 1 else vstack(wide, format="csr")


def _pieces(block: Block, has_fields: bool) -> list[_Piece]:
    content = b"\n%b\n" % block.text.encode()
    if b"#" in content:
        content = re.sub(rb"#.*", b"", content)
    text = np.frombuffer(content, np.uint8)
    pieces = []
    start = 0
    try:
        while start < len(content) - 1:
            end = content.index(b"\n", min(start + _PIECE, len(content) - 1))
            pieces.append(_parse(text[start : end + 1], has_fields))
            start = end
    except ValueError:
        raise _first_mistake(block, has_fields) from None
    return pieces


def _parse(text: Octets, has_fields: bool) -> _Piece:
    """The rows of text that starts and ends with a newline. Any mistake raises a bare ValueError."""
    blanks = np.flatnonzero(text <= ord(" "))
    colons = np.flatnonzero(text == ord(":"))
    starts = blanks[:-1] + 1
    ends = blanks[1:]
    if not (is_word := ends > starts).all():
        starts, ends = starts[is_word], ends[is_word]
    # The first word of each line, and then the number of words.
    firsts = starts.searchsorted(np.flatnonzero(text == ord("\n")))
    firsts = firsts[np.diff(firsts, prepend=-1) > 0]
    firsts, lengths = firsts[:-1], np.diff(firsts) - 1
    labels = _numbers(text, starts[firsts], ends[firsts], np.float64)
    is_entry = np.ones(len(starts), bool)
    qid = None
    is_entry[firsts] = False

    grouped = np.flatnonzero(lengths)
    if len(grouped := grouped[text[starts[firsts[grouped] + 1]] == ord("q")]):
        words = firsts[grouped] + 1
        qid = _groups(text, starts[words], ends[words], grouped, len(firsts))
        colons = np.delete(colons, colons.searchsorted(starts[words]))
        is_entry[words] = False
        lengths[grouped] -= 1

    starts, ends = starts[is_entry], ends[is_entry]
    marks = colons.reshape(len(starts), 1 + has_fields).T
    fields = _numbers(text, starts, marks[0], np.int64) if has_fields else starts[:0]
    ids = _numbers(text, marks[0] + 1 if has_fields else starts, marks[-1], np.int64)
    return _Piece(labels, lengths, fields, ids, _numbers(text, marks[-1] + 1, ends, np.float64), qid)


def _numbers(text: Octets, starts: Places, ends: Places, dtype: type) -> Shaped[np.ndarray, " words"]:
    """Finite floats, or ids."""
    lengths = ends - starts
    if lengths.min(initial=1) < 1:
        raise ValueError
    # Most fields, and most values in a click log, have one or two digits.
    if (longest := lengths.max(initial=1)) <= 2:
        zero = np.uint8(ord("0"))
        units = text.take(ends - 1) - zero
        tens = (text.take(starts) - zero) * (lengths == 2) if longest == 2 else units[:0]
        if max(units.max(initial=0), tens.max(initial=0)) < 10:
            return (10 * tens + units if longest == 2 else units).astype(dtype)
    if dtype is np.int64 and (text[1:].take(starts) > ord(":")).any():  # pyarrow would read 0x1F as 31.
        raise ValueError
    converted = _words(text, starts, ends).cast(pa.float64() if dtype is np.float64 else pa.uint64())
    numbers: np.ndarray = np.frombuffer(converted.buffers()[1], dtype, len(converted))[::2].copy()
    if not (np.isfinite(numbers).all() if dtype is np.float64 else numbers.view("u8").max() < 10**ID_DIGITS):
        raise ValueError
    return numbers


def _words(text: Octets, starts: Places, ends: Places) -> pa.Array:
    """The words without a copy: every second item is what lies between two of them, and is null."""
    offsets = np.empty(2 * len(starts), np.int64)
    offsets[::2], offsets[1::2] = starts, ends
    buffers = [b"\x55" * (len(starts) // 4 + 1), offsets, text]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, list(map(pa.py_buffer, buffers)))


def _groups(
    text: Octets, starts: Places, ends: Places, rows: Places, n_rows: int
) -> Shaped[np.ndarray, " rows"]:
    """Each row's `qid:`, as int64 where that loses nothing, and else as text or None."""
    words = _words(text, starts, ends).drop_null()
    if pc.match_substring_regex(words, "^qid:[^:]+$").false_count:
        raise ValueError
    if len(rows) == n_rows and not pc.match_substring_regex(words, "^qid:(0|[1-9][0-9]{0,17})$").false_count:
        return _numbers(text, starts + len("qid:"), ends, np.int64)
    groups = np.full(n_rows, None)
    groups[rows] = pc.utf8_slice_codeunits(words, len("qid:")).to_pylist()
    return groups


def _joined_groups(parts: Sequence[tuple[np.ndarray | None, int]]) -> Shaped[np.ndarray, " rows"] | None:
    """From the groups and the number of rows of each part."""
    if all(groups is None for groups, _ in parts):
        return None
    arrays = [np.full(count, None) if groups is None else groups for groups, count in parts if count]
    if any(groups.dtype == object for groups in arrays):
        arrays = [each if each.dtype == object else each.astype(str).astype(object) for each in arrays]
    return np.concatenate(arrays)


def _first_mistake(block: Block, has_fields: bool) -> Mistake:
    """Go through text that failed to parse, entry by entry, to say where and why."""
    form = "field:id:value" if has_fields else "id:value"
    ids = re.compile(rf"(0*[0-9]{{1,{ID_DIGITS}}}:){{{1 + has_fields}}}([^:]*)")
    for number, line in enumerate(block.text.split("\n"), start=block.line):
        if not (words := re.findall(r"[^\x00- ]+", line.partition("#")[0])):
            continue
        if not _is_finite(words[0]):
            return Mistake(f"the label {quoted(words[0])} is not a finite number", number)
        for entry in words[2:] if words[1:] and re.fullmatch("qid:[^:]+", words[1]) else words[1:]:
            if not ((match := ids.fullmatch(entry)) and _is_finite(match[2])):
                rule = f"with an id from 0 to below 10^{ID_DIGITS} and a finite value"
                return Mistake(f"{quoted(entry)} is not {form}, {rule}", number)
    return Mistake(f"not {'libffm' if has_fields else 'libsvm'} text")


def _is_finite(word: str) -> bool:
    return re.fullmatch(number_pattern("."), word) is not None and math.isfinite(float(word))
