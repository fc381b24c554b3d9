"""The distinct ids of a column, and the position of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxfm.data.arrow import TEXT, from_numpy, gaps, to_numpy

UNSEEN = -1
# Hashing the vocabulary anew pays only for a batch that is long, both outright and beside it.
_LONG_BATCH, _LONG_SHARE = 256, 1 / 8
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
        if len(ids) >= max(_LONG_BATCH, len(self) * _LONG_SHARE):
            known = self.texts if ids.type == TEXT else from_numpy(self.integers)
            return to_numpy(pc.index_in(ids, known), UNSEEN)
        if ids.type == TEXT:
            return np.array([self._positions.get(text, UNSEEN) for text in ids.to_pylist()], np.int32)
        return np.where(gaps(ids), UNSEEN, find_sorted(self.integers, to_numpy(ids)))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self.texts.to_pylist(), range(len(self)), strict=True))

    @cached_property
    def _truth_positions(self) -> dict[str, int]:
        """For a column of booleans, the position of each way in which files and tables spell them."""
        if not 0 < len(self) <= 2:
            return {}
        found = {
            spelling: position
            for text, position in self._positions.items()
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
    is_integer = pc.match_substring_regex(words, r"^(0|-?[1-9][0-9]{0,18})$")
    digits, words = words.filter(is_integer), words.filter(pc.invert(is_integer))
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
