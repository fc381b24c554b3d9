"""Match ids in a file to the ones that training saw.

Programs write one id in several ways: pandas saves whole numbers as `7.0` once a column has a gap,
and R saves a gap as `NA`. The library takes text as it is, so the command evens these out.
"""

import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.io.cells import MISSING_WORDS

WHOLE_NUMBER = r"^(0|-?[1-9][0-9]*)(\.0+)?$"


def is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return column.type in (pa.string(), pa.large_string())


def training_ids(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Write `7.0` as `7` if the column has only whole numbers. Among other ids it could be a version."""
    return without_point(ids) if are_whole(ids) else ids


def are_whole(ids: pa.ChunkedArray) -> bool:
    return is_text(ids) and bool(pc.all(pc.match_substring_regex(pc.unique(ids), WHOLE_NUMBER)).as_py())


def as_known(ids: pa.ChunkedArray, known: pa.Array) -> pa.ChunkedArray:
    """Respell each id that is unknown as written, but is a known one or a gap written another way."""
    if not is_text(ids):
        return ids
    distinct = pc.unique(ids)
    known = known.cast(ids.type)
    is_known = pc.is_in(distinct, known)
    if pc.all(is_known).as_py():
        return ids
    twin = known.take(pc.index_in(_plain(distinct), _plain(known), skip_nulls=True))
    unknown = pc.if_else(pc.is_in(distinct, pa.array(MISSING_WORDS, ids.type)), None, distinct)
    return pc.if_else(is_known, distinct, pc.coalesce(twin, unknown)).take(pc.index_in(ids, distinct))


def _plain(ids: pa.Array) -> pa.Array:
    """Ids as the reader would give them, trimmed and with composed accents, and without a final `.0`.

    They also lose the apostrophe that `jaxfm recommend` writes before what looks like a formula.
    """
    composed = [text and unicodedata.normalize("NFC", text.strip()) for text in ids.to_pylist()]
    bare = pc.replace_substring_regex(pa.array(composed, ids.type), r"""(^|;)'([\s"]*[=+@-])""", r"\1\2")
    return without_point(bare)


def without_point(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not (is_text(ids) and pc.any(pc.match_substring(ids, ".")).as_py()):
        return ids
    return pc.replace_substring_regex(ids, WHOLE_NUMBER, r"\1")
