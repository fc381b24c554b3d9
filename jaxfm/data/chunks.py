"""Put together chunks of rows whose columns need not have the same types."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import pyarrow as pa

from jaxfm.data.arrow import TEXT, to_arrow
from jaxfm.data.cells import decoded, read_ids


def joined_cells(parts: Sequence[pa.Array], name: Hashable) -> pa.Array:
    """One array of a type that holds every cell. As in `to_arrow`, cells of mixed types become text."""
    filled = [part for part in parts if part.null_count < len(part)] or parts[:1]
    kind = filled[0].type
    parts = [part if part.null_count < len(part) else pa.nulls(len(part), kind) for part in parts]
    if all(part.type == kind for part in parts):
        with suppress(pa.ArrowException):  # Categories may outgrow the type of their indices.
            return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
    tables = [pa.table({"cells": decoded(part)}) for part in parts]
    try:
        cells = to_arrow(pa.concat_tables(tables, promote_options="permissive")["cells"])
    except pa.ArrowException:
        cells = pa.concat_arrays([read_ids(part, name).cast(TEXT) for part in parts])
    are_categories = all(pa.types.is_dictionary(part.type) for part in filled)
    return cells.dictionary_encode() if are_categories else cells
