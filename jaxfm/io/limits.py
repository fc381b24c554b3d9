"""The sizes beyond which a file is refused before it is held. docs/files.md states them."""

import os

MAX_LINE = 2**24  # characters
MAX_COLUMNS = 2**16  # of CSV


def physical_memory() -> int:
    """In bytes, or a generous guess where the system does not say."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**38


def beyond_memory(size: int) -> str | None:
    """What to say of something of this many bytes, if it cannot be held."""
    if size <= (memory := physical_memory()):
        return None
    return f"needs about {size / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f} GB"
