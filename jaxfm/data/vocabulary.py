"""The distinct ids of a column, and the position of each."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxfm.data.arrow import TEXT, from_numpy, gaps, to_numpy

UNSEEN = -1
# Hashing the vocabulary anew pays only for a batch that is long beside it. A search costs more for text.
_LONG_SHARE = 1 / 8
_LONG_SHARE_OF_TEXT = 1 / 256
_FEW = 2  # ids, which are searched for sooner than any hash table is set up
_INTEGER = r"^(0|-?[1-9][0-9]{0,18})$"
_TRUTHS = ({"False", "false", "FALSE", "0"}, {"True", "true", "TRUE", "1"})


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Ids that are integers, ascending, and then all others in the order of their text."""

    integers: Int[np.ndarray, " integers"]
    words: pa.Array

    def __len__(self) -> int:
        return len(self.integers) + len(self.words)

    @cached_property
    def texts(self) -> pa.Array:
        return pa.concat_arrays([from_numpy(self.integers).cast(TEXT), self.words])

    def find(self, ids: pa.Array) -> Int[np.ndarray, " ids"]:
        """The position of each int64 or text id, or UNSEEN."""
        if self._truth_positions:
            spellings = pa.array(list(self._truth_positions), TEXT)
            positions = np.array([*self._truth_positions.values(), UNSEEN], np.int32)
            return positions[to_numpy(pc.index_in(ids.cast(TEXT), spellings), UNSEEN)]
        is_text = ids.type == TEXT
        if len(ids) > _FEW and len(ids) >= len(self) * (_LONG_SHARE_OF_TEXT if is_text else _LONG_SHARE):
            known = self.texts if is_text else from_numpy(self.integers)
            return to_numpy(pc.index_in(ids, known), UNSEEN)
        if is_text:
            return np.array([self._search(text) for text in ids.to_pylist()], np.int32)
        positions = find_sorted(self.integers, to_numpy(ids))
        return np.where(gaps(ids), UNSEEN, positions) if ids.null_count else positions

    def including(self, ids: pa.Array) -> tuple["Vocabulary", Int[np.ndarray, " present"]]:
        """The vocabulary with these ids too, and the new position of each present one."""
        new = vocabulary(ids.take(from_numpy(np.flatnonzero(self.find(ids) == UNSEEN))))
        if not len(new):
            return self, np.arange(len(self))
        integers = np.insert(self.integers, self.integers.searchsorted(new.integers), new.integers)
        words = pa.concat_arrays([self.words, new.words])
        if len(new.words) >= len(self.words) * _LONG_SHARE_OF_TEXT:
            order = pc.array_sort_indices(words)
        else:
            places = [self._place(word) for word in new.words.to_pylist()]
            order = np.arange(len(words))
            order = from_numpy(np.insert(order[: len(self.words)], places, order[len(self.words) :]))
        merged = Vocabulary(integers, words.take(order))
        old_words = len(integers) + np.flatnonzero(to_numpy(order) < len(self.words))
        return merged, np.append(
            np.delete(np.arange(len(integers)), integers.searchsorted(new.integers)), old_words
        )

    def _place(self, word: str) -> int:
        return bisect_left(self.words, word, key=pa.LargeStringScalar.as_py)

    def _search(self, text: str | None) -> int:
        if text is None:
            return UNSEEN
        if re.fullmatch(_INTEGER, text) and -(2**63) <= int(text) < 2**63:
            return find_sorted(self.integers, np.array([int(text)]))[0]
        place = self._place(text)
        is_found = place < len(self.words) and self.words[place].as_py() == text
        return len(self.integers) + place if is_found else UNSEEN

    @cached_property
    def _truth_positions(self) -> dict[str, int]:
        """For a column of booleans, the position of each way in which files and tables spell them."""
        if not 0 < len(self) <= 2:
            return {}
        found = {
            spelling: position
            for position, text in enumerate(self.texts.to_pylist())
            for spellings in _TRUTHS
            if text in spellings
            for spelling in spellings
        }
        return found if len(set(found.values())) == len(self) else {}


def vocabulary(ids: pa.Array) -> Vocabulary:
    """The vocabulary of int64 or text ids. Text that spells an int64 exactly counts as that integer."""
    if ids.type != TEXT:
        return Vocabulary(distinct(to_numpy(ids.drop_null())), pa.nulls(0, TEXT))
    words = pc.unique(ids).drop_null()
    is_integer = pc.match_substring_regex(words, _INTEGER)
    digits = words.filter(is_integer)
    words = words.filter(pc.invert(is_integer))
    try:
        integers = digits.cast(pa.int64())
    except pa.ArrowInvalid:  # Some numbers of 19 digits are beyond int64.
        fits = pa.array([-(2**63) <= int(text) < 2**63 for text in digits.to_pylist()])
        integers = digits.filter(fits).cast(pa.int64())
        words = pa.concat_arrays([words, digits.filter(pc.invert(fits))])
    return Vocabulary(np.sort(to_numpy(integers)), words.take(pc.array_sort_indices(words)))


def distinct(integers: Int[np.ndarray, " n"]) -> Int[np.ndarray, " distinct"]:
    """`numpy.unique`, whose hashing is many times slower than a sort when most values differ."""
    ordered = np.sort(integers)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def find_sorted(known: Int[np.ndarray, " known"], wanted: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """The position of each wanted integer in an ascending array, or UNSEEN."""
    if len(known) == 0:
        return np.full(len(wanted), UNSEEN)
    positions = known.searchsorted(wanted)
    return np.where(known.take(positions, mode="clip") == wanted, positions, UNSEEN)
