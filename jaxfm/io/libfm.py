"""libFM's data files: binary matrices and targets, and lists of groups or of a relation's rows."""

import re
import struct
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array

from jaxfm.io.mistakes import quoted

_MATRIX = struct.Struct("<IIQII")
_TARGETS = struct.Struct("<III")
_MATRIX_SUFFIXES = ".x", ".data", ".xt", ".datat"
_TARGET_SUFFIXES = ".y", ".target"


def find_matrix(prefix: Path) -> Path:
    return _find(prefix, _MATRIX_SUFFIXES)


def find_targets(prefix: Path) -> Path:
    return _find(prefix, _TARGET_SUFFIXES)


def read_matrix(path: Path) -> coo_array:
    """A row for each case, from a transposed file too. Memory follows the file's length, not the shape."""
    (n_entries, n_rows, n_columns), words = _read_words(path, _MATRIX, 2, "matrix")
    _check_length(path, words, n_rows + 2 * n_entries)
    counts: list[int] = []
    at = 0
    view = words.data
    while len(counts) < n_rows and at < len(view):
        counts.append(view[at])
        at += 1 + 2 * view[at]
    if (len(counts), at) != (n_rows, len(words)):
        raise ValueError(
            f"{path}: the rows' lengths do not add up to the {n_entries:,} entries of its header"
        )
    lengths = np.array(counts, np.int64)
    entries = np.delete(words, np.cumsum(1 + 2 * lengths) - 1 - 2 * lengths)
    rows = np.repeat(np.arange(n_rows), lengths)
    ids = entries[::2]
    values = entries[1::2].view(np.float32)
    if (is_wrong := (ids >= n_columns) | ~np.isfinite(values)).any():
        raise ValueError(
            f"{path}: row {rows[is_wrong.argmax()]} (counting from 0) has a value that is not finite, "
            f"or an id beyond the {n_columns:,} columns of its header"
        )
    matrix = coo_array((values.astype(np.float64), (rows, ids.astype(np.int64))), (n_rows, n_columns))
    return matrix.T if path.suffix in (".xt", ".datat") else matrix


def read_targets(path: Path) -> Float[np.ndarray, " rows"]:
    (n_rows,), words = _read_words(path, _TARGETS, 1, "target")
    _check_length(path, words, n_rows)
    if not (is_finite := np.isfinite(words.view(np.float32))).all():
        raise ValueError(f"{path}: the target of row {is_finite.argmin()} (counting from 0) is not finite")
    return words.view(np.float32).astype(np.float64)


def read_numbers(path: Path) -> Int[np.ndarray, " numbers"]:
    """Whole numbers from 0, separated by white space."""
    content = read_text(path)
    if wrong := re.search(r"(?<!\S)(?![0-9]{1,9}(?!\S))\S+", content):
        line = content.count("\n", 0, wrong.start()) + 1
        raise ValueError(
            f"{path}, line {line}: {quoted(wrong[0])} is not a whole number from 0 to below 10^9"
        )
    return np.array(content.split(), np.int64)


def read_text(path: Path) -> str:
    """These formats are ASCII, so any other byte is left for the parser to refuse, with its line."""
    return path.read_text("utf-8-sig", errors="replace")


def _find(prefix: Path, suffixes: tuple[str, ...]) -> Path:
    for suffix in suffixes:
        if (path := Path(f"{prefix}{suffix}")).is_file():
            return path
    raise ValueError(f"{prefix}: there is no such file, with any of the endings {', '.join(suffixes)}")


def _read_words(
    path: Path, header: struct.Struct, version: int, kind: str
) -> tuple[tuple[int, ...], Int[np.ndarray, " words"]]:
    """The sizes in a binary file's header, and the rest of it as 32-bit words."""
    content = path.read_bytes()
    if len(content) < header.size or len(content) % 4 or header.unpack_from(content)[:2] != (version, 4):
        raise ValueError(f"{path}: not a binary {kind} file of libFM, or cut short")
    words = np.frombuffer(content, "<u4", offset=header.size).astype(np.uint32)
    return header.unpack_from(content)[2:], words


def _check_length(path: Path, words: Int[np.ndarray, " words"], wanted: int) -> None:
    if len(words) != wanted:
        raise ValueError(f"{path}: its header promises {4 * wanted:,} bytes, but {4 * len(words):,} follow")
