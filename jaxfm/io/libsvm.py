"""Parse libsvm text: a line for each row, `label id:value id:value ...`."""

import math
import re
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.csv
import scipy.sparse

from jaxfm.io.cells import number_pattern
from jaxfm.io.mistakes import Mistake, quoted

ID_DIGITS = 18  # so that the width, which is the largest id plus one, fits in int64


class _Pair(NamedTuple):
    X: Any
    y: Any


class Labelled(_Pair):
    """A pair: a sparse matrix whose column numbers are the file's feature ids, and the label of each row.

    Attributes:
        qid: each row's group, if the file has `qid:`. It is not part of the pair.
    """

    qid: Any = None

    def __new__(cls, X: Any, y: Any, qid: Any = None) -> Self:
        labelled = super().__new__(cls, X, y)
        labelled.qid = qid
        return labelled


def looks_like_libsvm(content: str) -> bool:
    """Whether the first line that holds more than a label goes on with `id:`."""
    for line in content[:100_000].split("\n"):
        words = line.partition("#")[0].split()
        if words and not _is_finite(words[0]):
            return False
        if len(words) > 1:
            return re.match(r"(qid|[0-9]+):", words[1]) is not None
    return False


def parse_libsvm(content: str) -> Labelled:
    """Parse the text, ignoring blank lines and comments. Repeated ids in a row add up."""
    if "#" in content:
        content = re.sub(r"#.*", "", content)
    qid = None
    if "qid:" in content:
        found = re.findall(r"^[ \t]*\S+(?:[ \t]+qid:(\S+))?", content, re.MULTILINE)
        qid = [each or None for each in found]
        content = re.sub(r"[ \t]qid:\S+", "", content)
    rows = list(filter(None, map(str.strip, content.split("\n"))))
    if not rows:
        raise Mistake("the file has only comments")
    try:
        entries = _parse_entries(rows)
    except pa.ArrowInvalid:
        raise _first_mistake(content) from None

    is_label = entries["id"].is_null().to_numpy()
    is_feature = ~is_label
    ids = entries["id"].drop_null().to_numpy().copy()
    values = entries["value"].to_numpy()
    label_positions = np.flatnonzero(is_label)
    width = int(ids.max(initial=-1)) + 1
    ids_fit = ids.min(initial=0) >= 0 and width <= 10**ID_DIGITS
    if len(label_positions) != len(rows) or not ids_fit or not np.isfinite(values).all():
        raise _first_mistake(content)

    row_starts = np.append(label_positions - np.arange(len(rows)), len(ids))
    X = scipy.sparse.csr_array((values[is_feature], ids, row_starts), shape=(len(rows), width))
    X.sum_duplicates()
    return Labelled(X, values[label_positions], qid and np.array(qid, object))


def _parse_entries(rows: list[str]) -> pa.Table:
    """Return every entry as (id, value), with a null id for a label.

    With each entry on its own line and a colon before each label, the text is a two-column CSV
    file, which pyarrow parses on all cores.
    """
    lines = (":" + " :".join(rows) + " ").encode().translate(bytes.maketrans(b" \t", b"\n\n"))
    return pyarrow.csv.read_csv(
        pa.py_buffer(lines),
        pyarrow.csv.ReadOptions(column_names=["id", "value"]),
        pyarrow.csv.ParseOptions(delimiter=":", quote_char=False),
        pyarrow.csv.ConvertOptions(column_types={"id": pa.int64(), "value": pa.float64()}, null_values=[""]),
    )


def _first_mistake(content: str) -> Mistake:
    """Go through text that failed to parse, entry by entry, to say where and why."""
    for number, line in enumerate(content.split("\n"), start=1):
        if not line.strip():
            continue
        label, *entries = re.split(r"[ \t]+", line.strip())
        if not _is_finite(label):
            return Mistake(f"the label {quoted(label)} is not a finite number", number)
        for entry in entries:
            feature, _, value = entry.partition(":")
            if not (re.fullmatch(rf"[0-9]{{1,{ID_DIGITS}}}", feature) and _is_finite(value)):
                rule = f"with an id from 0 to below 10^{ID_DIGITS} and a finite value"
                return Mistake(f"{quoted(entry)} is not id:value, {rule}", number)
    return Mistake("not libsvm text")


def _is_finite(word: str) -> bool:
    return re.fullmatch(number_pattern("."), word) is not None and math.isfinite(float(word))
