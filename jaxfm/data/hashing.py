"""The bucket of an id. Model files depend on this hash, so it must never change."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, UInt64

from jaxfm.data.arrow import TEXT, to_numpy
from jaxfm.data.vocabulary import UNSEEN

_BASE = 0x9E3779B97F4A7C15


def bucket_of(ids: pa.Array, buckets: int) -> Int[np.ndarray, " ids"]:
    """The bucket of each int64 or text id, or UNSEEN for a gap."""
    encoded = pc.dictionary_encode(ids)
    found = (_hashes(encoded.dictionary.cast(TEXT)) % np.uint64(buckets)).astype(np.int64)
    return np.append(found, UNSEEN)[to_numpy(encoded.indices, UNSEEN)]


def _hashes(texts: pa.Array) -> UInt64[np.ndarray, " texts"]:
    """Σ (byte_i + 1) BASE^(i + 1) modulo 2⁶⁴, mixed by the finaliser of SplitMix64."""
    if not len(texts):
        return np.zeros(0, np.uint64)
    offsets = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)
    octets = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets, lengths = offsets - offsets[0], np.diff(offsets)
    powers = np.cumprod(np.full(lengths.max(), _BASE, np.uint64))
    terms = powers[np.arange(len(octets)) - np.repeat(offsets[:-1], lengths)] * (octets + np.uint16(1))
    mixed = np.diff(np.append(np.uint64(0), np.cumsum(terms))[offsets])
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)
