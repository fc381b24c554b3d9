"""An error about one row, which whoever holds only some of the rows can renumber."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import SupportsInt


class RowError(ValueError):
    """Reads `{before} {tally}row {row}{after}`. `tally` may say how many rows are wrong in the same way."""

    def __init__(self, before: str, row: SupportsInt, after: str, tally: str = "") -> None:
        super().__init__(before, int(row), after, tally)

    def __str__(self) -> str:
        return "{0} {3}row {1}{2}".format(*self.args)


@contextmanager
def renumbering(number_among_all: Callable[[int], SupportsInt]) -> Iterator[None]:
    """Make an error about a row of a chunk name the row of the whole, without the chunk's tally."""
    try:
        yield
    except RowError as error:
        before, row, after, _ = error.args
        raise RowError(before, number_among_all(row), after) from None
