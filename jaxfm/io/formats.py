"""Choose the reader for a file, and hand it the file's text."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

import pyarrow as pa

from jaxfm.io.delimited import parse_delimited
from jaxfm.io.libsvm import Labelled, parse_sparse, sparse_format, stacked
from jaxfm.io.mistakes import Mistake
from jaxfm.io.names import select_columns
from jaxfm.io.parquet import parquet_tables
from jaxfm.io.text import joined, peek, text_blocks

Chunk: TypeAlias = pa.Table | Labelled

CHUNK_CHARACTERS = 2**22
CHUNK_ROWS = 2**15  # of Parquet
FORMAT_OF_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".libsvm": "libsvm",
    ".libfm": "libsvm",
    ".svm": "libsvm",
    ".ffm": "libffm",
    ".libffm": "libffm",
}


class Stream:
    """A file in chunks of bounded size, each a table or a `Labelled`. Each iteration reads it anew."""

    def __init__(self, path: Path, chunks: Callable[[], Iterator[Chunk]], is_typed: bool) -> None:
        self.path = path
        self._chunks, self._is_typed = chunks, is_typed
        self._schema: pa.Schema | None = None

    def __iter__(self) -> Iterator[Chunk]:
        """Chunks with the same types. For CSV, the first iteration reads ahead to the end to settle them."""
        for chunk in self._chunks():
            if self._is_typed or isinstance(chunk, Labelled):
                yield chunk
                continue
            if self._schema is None:
                *_, self._schema = (table.schema for table in self._chunks())  # type: ignore[union-attr]
            columns = [
                pa.nulls(len(chunk), kind) if cells.null_count == len(chunk) else cells.cast(kind, safe=False)
                for cells, kind in zip(chunk.columns, self._schema.types, strict=True)
            ]
            yield pa.table(columns, schema=self._schema)

    def in_one_pass(self) -> Iterator[Chunk]:
        """The chunks without reading ahead: a CSV column may go from empty to any type, or int to float."""
        return self._chunks()

    def map(self, function: Callable[[Any], Chunk]) -> "Stream":
        """A stream of the function's result for each chunk of `in_one_pass`."""
        return Stream(self.path, lambda: map(function, self._chunks()), is_typed=True)

    def __repr__(self) -> str:
        return f"Stream({str(self.path)!r})"


@overload
def read(path: str | os.PathLike[str], *, stream: Literal[True], **options: Any) -> Stream: ...
@overload
def read(path: str | os.PathLike[str], *, stream: Literal[False] = False, **options: Any) -> Chunk: ...
@overload
def read(path: str | os.PathLike[str], *, stream: bool, **options: Any) -> Chunk | Stream: ...


def read(  # type: ignore[misc]
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    separator: str | None = None,
    header: bool = True,
    skip: int | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    text: Sequence[str] | Callable[[str], bool] = (),
    columns: Sequence[str] | None = None,
    stream: bool = False,
) -> Chunk | Stream:
    """Read a data file: a table from CSV, TSV or Parquet, and `Labelled(X, y)` from libsvm or libffm.

    Args:
        path: The file. Text is decompressed if the name ends in `.gz`.
        format: "csv" (any separator), "parquet", "libsvm" or "libffm". By default the suffix decides,
            and for other suffixes the first line does.
        separator: What separates the cells. By default a tab, `;`, `::`, `,` or `|`, whichever fits.
        header: Whether the first row names the columns. If not, they are `c1`, `c2` and so on.
        skip: The number of lines above the table. By default a title above a header is skipped.
        encoding: The encoding of a text file.
        decimal: "." or ",". If given, numbers may also have their thousands marked.
        text: Columns of a text file to keep as text, so that `007` and `NA` stay ids: their names,
            or a function that is true of those.
        columns: The columns to return, in this order and with this spelling. By default, all.
        stream: Whether to return a `Stream` of chunks, for a file that is larger than memory.

    Names in `text` and `columns` match the file's whatever their case and surrounding spaces.

    Raises:
        ValueError: If the file is malformed or ambiguous. The message has the file, the line
            and any option that settles it.

    Example:
        >>> _ = Path("ratings.csv").write_text("user;stars\\n007;4,5\\n")
        >>> read("ratings.csv", text=["user"]).to_pylist()
        [{'user': '007', 'stars': 4.5}]
    """
    if format not in (None, *FORMAT_OF_SUFFIX.values()):
        raise ValueError(f"format must be 'csv', 'parquet', 'libsvm' or 'libffm', not {format!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    if separator == "":
        raise ValueError("the separator cannot be empty")
    if skip is not None and skip < 0:
        raise ValueError(f"skip cannot be negative, but is {skip}")
    if isinstance(text, str) or isinstance(columns, str):
        raise TypeError("text and columns each take a list of names, not one string")

    path = Path(path)
    format = format or FORMAT_OF_SUFFIX.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    parse_table = partial(
        parse_delimited,
        separator=separator,
        header=header,
        find_title=header and skip is None,
        decimal=decimal,
        text=text,
        columns=columns,
    )

    def chunks() -> Iterator[Chunk]:
        try:
            if format == "parquet":
                tables = parquet_tables(path, CHUNK_ROWS if stream else None)
                yield from (select_columns(table, columns) for table in tables)
                return
            with closing(text_blocks(path, encoding, skip or 0, CHUNK_CHARACTERS)) as source:
                head, blocks = peek(source)
                found = format or (sparse_format(head.text) if separator is None else None)
                if found in ("libsvm", "libffm"):
                    yield from parse_sparse(blocks, has_fields=found == "libffm")
                else:
                    yield from parse_table(blocks if stream else [joined(list(blocks))])
        except Mistake as mistake:
            place = f"{path}, line {mistake.line}" if mistake.line else path
            raise ValueError(f"{place}: {mistake}") from None

    if stream:
        path.stat()  # A wrong name should fail here, and not at the first iteration.
        return Stream(path, chunks, is_typed=format == "parquet")
    parts = list(chunks())
    return stacked(parts) if isinstance(parts[0], Labelled) else parts[0]
