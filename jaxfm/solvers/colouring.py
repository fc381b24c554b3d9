"""Sets of features that never share a row, and so can be solved for at once."""

import numpy as np
from jaxtyping import Int


def colour(
    starts: Int[np.ndarray, " features+1"],
    rows: Int[np.ndarray, " entries"],
    fields: Int[np.ndarray, " features"],
) -> Int[np.ndarray, " features"]:
    """A colour for each feature, given its rows as in a CSC matrix. A colour stays within one field.

    Features without rows get the last colours, apart from all others.
    """
    counts = np.diff(starts)
    n_rows = int(rows.max(initial=0)) + 1
    order = np.lexsort((-counts, fields))
    field_of_entry = np.repeat(fields.astype(np.int32), counts)
    if (np.diff(fields) < 0).any():
        by_field = np.argsort(field_of_entry, kind="stable")
        rows_by_field = rows[by_field]
    else:
        rows_by_field = rows
    entry_ends = np.cumsum(np.bincount(fields, counts)).astype(np.int64)
    members = np.split(order, np.cumsum(np.bincount(fields))[:-1])
    colours, n_colours = np.zeros(len(fields), np.int64), 0
    last_entry = np.empty(n_rows, np.int64)
    for features, touched in zip(members, np.split(rows_by_field, entry_ends[:-1]), strict=True):
        features = features[counts[features] > 0]
        entries = np.arange(len(touched))
        last_entry[touched] = entries
        one_hot = (last_entry[touched] == entries).all()
        local = np.zeros(len(features), np.int64) if one_hot else _greedy(starts, rows, features, n_rows)
        colours[features] = n_colours + local
        n_colours += local.max(initial=-1) + 1
    colours[counts == 0] = n_colours + np.unique(fields[counts == 0], return_inverse=True)[1]
    return colours


def _greedy(
    starts: Int[np.ndarray, " features+1"],
    rows: Int[np.ndarray, " entries"],
    features: Int[np.ndarray, " members"],
    n_rows: int,
) -> Int[np.ndarray, " members"]:
    """First fit among the 64 newest colours, which one machine word for each row can track."""
    taken = np.zeros(n_rows, np.uint64)
    colours, closed = np.empty(len(features), np.int64), 0
    for position, feature in enumerate(features):
        mine = rows[starts[feature] : starts[feature + 1]]
        used = int(np.bitwise_or.reduce(taken[mine]))
        if used == 2**64 - 1:
            taken[:], used, closed = 0, 0, closed + 64
        free = ~used & (used + 1)
        taken[mine] |= np.uint64(free)
        colours[position] = closed + free.bit_length() - 1
    return colours
