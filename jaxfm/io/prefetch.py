"""Overlap the making of items with their use."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def prefetched(iterable: Iterable[T]) -> Generator[T, None, None]:
    """The items, each made in a background thread while the one before it is in use.

    An exception is raised where its item would have come. The thread ends with the iteration, or when
    this generator is closed or dropped.
    """
    items = iter(iterable)
    with ThreadPoolExecutor(1, "jaxfm-prefetch") as pool:
        coming = pool.submit(next, items, _END)
        while (item := coming.result()) is not _END:
            coming = pool.submit(next, items, _END)
            yield item
