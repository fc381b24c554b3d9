"""Sets of features that never share a row, and so can be solved for at once."""

from functools import reduce

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int
from scipy.sparse import csc_array

from jaxfm import processes

_BLOCK = 2**16


def colour(
    starts: Int[np.ndarray, " features+1"],
    rows: Int[np.ndarray, " entries"],
    fields: Int[np.ndarray, " features"],
    counts: Int[np.ndarray, " features"],
) -> Int[np.ndarray, " features"]:
    """A colour for each feature, given its rows as in a CSC matrix. A colour stays within one field.

    Features choose in the order of their `counts` of rows. Those without get the last colours, apart from
    all others.
    """
    lengths = np.diff(starts)
    n_rows = int(rows.max(initial=0)) + 1
    order = np.lexsort((-counts, fields))
    field_of_entry = np.repeat(fields.astype(np.int32), lengths)
    if (np.diff(fields) < 0).any():
        by_field = np.argsort(field_of_entry, kind="stable")
        rows_by_field = rows[by_field]
    else:
        rows_by_field = rows
    entry_ends = np.cumsum(np.bincount(fields, lengths)).astype(np.int64)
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


def colour_shared(
    mesh: Mesh | None,
    starts: Int[np.ndarray, " features+1"],
    rows: Int[np.ndarray, " entries"],
    fields: Int[np.ndarray, " features"],
    counts: Int[np.ndarray, " features"],
) -> Int[np.ndarray, " features"]:
    """The colours that one process would give all rows. Each pair of amounts that meet stands for a row."""
    by_feature = csc_array((np.ones(len(rows), bool), rows, starts), (rows.max(initial=0) + 1, len(fields)))
    pairs = [np.zeros((0, 2), int)]
    for field in range(fields.max() + 1):
        members = np.flatnonzero(fields == field)
        if np.diff((table := by_feature[:, members].tocsr()).indptr).max() > 1:
            blocks = (
                table[at : at + _BLOCK].toarray().astype("f4") for at in range(0, table.shape[0], _BLOCK)
            )
            meetings = reduce(np.add, (block.T @ block for block in blocks))
            pairs.append(members[np.argwhere(np.triu(meetings, 1))])
    met = np.concatenate(processes.gather(mesh, np.concatenate(pairs))).ravel()
    stand_ins = csc_array((np.ones(len(met)), (np.arange(len(met)) // 2, met)), (len(met), len(fields)))
    return colour(stand_ins.indptr, stand_ins.indices, fields, counts)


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
