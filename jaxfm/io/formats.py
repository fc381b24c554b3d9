"""Choose the reader for a file, and hand it the file's text."""

import gzip
import os
import unicodedata
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfm.io.delimited import parse_delimited
from jaxfm.io.libsvm import Labelled, looks_like_libsvm, parse_libsvm
from jaxfm.io.mistakes import Mistake
from jaxfm.io.names import select_columns

FORMAT_OF_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".libsvm": "libsvm",
    ".libfm": "libsvm",
    ".svm": "libsvm",
}


def read(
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
) -> pa.Table | Labelled:
    """Read a data file: a table from CSV, TSV or Parquet, and `Labelled(X, y)` from libsvm text.

    Args:
        path: The file. Text is decompressed if the name ends in `.gz`.
        format: "csv" (any separator), "parquet" or "libsvm". By default the suffix decides, and
            for other suffixes the first line does.
        separator: What separates the cells. By default a tab, `;`, `::`, `,` or `|`, whichever fits.
        header: Whether the first row names the columns. If not, they are `c1`, `c2` and so on.
        skip: The number of lines above the table. By default a title above a header is skipped.
        encoding: The encoding of a text file.
        decimal: "." or ",". If given, numbers may also have their thousands marked.
        text: Columns of a text file to keep as text, so that `007` and `NA` stay ids: their names,
            or a function that is true of those.
        columns: The columns to return, in this order and with this spelling. By default, all.

    Names in `text` and `columns` match the file's whatever their case and surrounding spaces.

    Raises:
        ValueError: If the file is malformed or ambiguous. The message has the file, the line
            and any option that settles it.

    Example:
        ratings = jaxfm.io.read("ratings.csv.gz", text=["user", "item"])
        X, y = jaxfm.io.read("train.libsvm")
    """
    if format not in (None, "csv", "parquet", "libsvm"):
        raise ValueError(f"format must be 'csv', 'parquet' or 'libsvm', not {format!r}")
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
    try:
        if format == "parquet":
            return select_columns(_read_parquet(path), columns)
        content = _read_text(path, encoding, skip or 0)
        if format == "libsvm" or (format is None and separator is None and looks_like_libsvm(content)):
            return parse_libsvm(content)
        return parse_delimited(
            content,
            separator=separator,
            header=header,
            find_title=header and skip is None,
            decimal=decimal,
            text=text,
            columns=columns,
        )
    except Mistake as mistake:
        place = f"{path}, line {mistake.line}" if mistake.line else path
        raise ValueError(f"{place}: {mistake}") from None


def _read_parquet(path: Path) -> pa.Table:
    with path.open("rb") as file:
        try:
            table = pq.ParquetFile(file).read()
        except (pa.ArrowException, OSError) as error:
            raise Mistake(f"cannot be read as Parquet: {error}") from None
    # pandas stores the row numbers of a filtered frame under such a name.
    return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])


def _read_text(path: Path, encoding: str, skip: int) -> str:
    """Return the file's text, with every line end as \\n and accents in composed form."""
    open_text = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_text(path, "rt", encoding=encoding) as file:
            content = file.read().removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        raise Mistake(
            f"not {encoding} text. If it is text, name its encoding, "
            "such as encoding='cp1252' or encoding='utf-16'",
            line=error.object.count(b"\n", 0, error.start) + 1,
        ) from None
    except UnicodeError as error:
        raise Mistake(f"not {encoding} text: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Mistake(f"cannot be read as gzip: {error}") from None
    # Skipped lines stay as blank ones, so that line numbers in errors are the file's.
    content = "\n" * skip + "".join(content.split("\n", skip)[skip:])
    if not content or content.isspace():
        raise Mistake(f"nothing is below line {skip}" if skip else "the file is empty")
    return unicodedata.normalize("NFC", content)
