"""A text file as blocks of whole lines."""

import gzip
import itertools
import unicodedata
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from jaxfm.io.limits import MAX_LINE
from jaxfm.io.mistakes import Mistake

HEAD = 100_000  # characters from which a file's format and layout are told


class Block(NamedTuple):
    line: int  # where it starts, from 1
    text: str


def text_blocks(path: Path, encoding: str, skip: int, size: int) -> Generator[Block, None, None]:
    """About `size` characters at a time, with every line end as \\n and accents in composed form."""
    line = skip + 1
    is_blank = True
    try:
        with _open(path, encoding) as file:
            for number, text in zip(range(1, line), _lines(file), strict=False):
                _check_last_line(text, number)
            while text := file.read(size) + file.readline(MAX_LINE + 1):
                _check_last_line(text, line)
                text = text.removeprefix("\ufeff") if line == 1 else text
                is_blank = is_blank and (not text or text.isspace())
                yield Block(line, unicodedata.normalize("NFC", text))
                # Several times faster than str.count.
                line += int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n")))
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}") from None
    except UnicodeDecodeError:
        raise Mistake(
            f"not {encoding} text. If it is text, name its encoding, "
            "such as encoding='cp1252' or encoding='utf-16'",
            _undecodable_line(path, encoding),
        ) from None
    except UnicodeError as error:
        raise Mistake(f"not {encoding} text: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Mistake(f"cannot be read as gzip: {error}") from None
    if is_blank:
        raise Mistake(f"nothing is below line {skip}" if skip else "the file is empty")


def joined(blocks: Sequence[Block]) -> Block:
    return Block(blocks[0].line, "".join(block.text for block in blocks))


def peek(blocks: Iterable[Block]) -> tuple[Block, Iterator[Block]]:
    """The first blocks as one of at least `HEAD` characters, and all the blocks again."""
    rest = iter(blocks)
    first = []
    size = 0
    for block in rest:
        first.append(block)
        if (size := size + len(block.text)) >= HEAD:
            break
    return joined(first), itertools.chain(first, rest)


def _open(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding, errors=errors)
    return open(path, encoding=encoding, errors=errors)


def _lines(file: IO[str]) -> Iterator[str]:
    """A line beyond the limit is cut, so that it is never held."""
    return iter(partial(file.readline, MAX_LINE + 1), "")


def _check_last_line(text: str, first_line: int) -> None:
    """The lines above it lie within one block, which is shorter than the limit."""
    end = len(text) - text.endswith("\n")
    if end - (start := text.rfind("\n", 0, end) + 1) > MAX_LINE:
        raise Mistake(
            f"the line is longer than the limit of {MAX_LINE:,} characters",
            first_line + text.count("\n", 0, start),
        )


def _undecodable_line(path: Path, encoding: str) -> int | None:
    """The decoder runs ahead of the lines that it hands out, so its error does not say."""
    try:
        with _open(path, encoding, "replace") as file:
            return next((number for number, line in enumerate(_lines(file), 1) if "\ufffd" in line), None)
    except (UnicodeError, OSError, EOFError, zlib.error):
        return None
