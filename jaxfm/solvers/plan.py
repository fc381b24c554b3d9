"""The work of one sweep, laid out on the host as uniform units, so that one loop body serves all data.

A *stage* is one colour. Its features are solved a *block* at a time. Each feature's entries are cut into
*tiles*, and a block's tiles are read a *chunk* at a time.
"""

import itertools
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Shaped
from scipy.sparse import csr_array

from jaxfm import processes
from jaxfm.backend import aligned, costs
from jaxfm.data.packed import Packed, round_up, spread
from jaxfm.data.rows import Rows
from jaxfm.mesh import n_local, shard
from jaxfm.solvers.colouring import colour, colour_shared
from jaxfm.solvers.gaussian import ROUNDING

# Up to this width it is faster to pool a row's other features afresh than to keep every row's pool current.
NARROW = 4


class Tiles(NamedTuple):
    """The entries of the data, sorted by feature. Padding has value 0."""

    position: Int[Array, " tiles"]  # of the tile's feature, in `Plan.order`
    slot: Int[Array, "tiles tile"]
    value: Float[Array, "tiles tile"]
    partners: Rows | None  # [tiles, tile, width − 1]: the rest of each entry's row, if rows are narrow


class Stages(NamedTuple):
    field: Int[Array, " stages"]
    has_rows: Bool[Array, " stages"]
    is_whole_field: Bool[Array, " stages"]  # no other stage holds a feature of this field that has rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    """Arrays are padded to rounded sizes. Each `first_` array has one more item, which ends the last run."""

    order: Int[Array, " positions"]
    field_runs: Int[Array, "fields 2"]  # the positions of each field's features that have rows
    tiles: Tiles
    stages: Stages
    n_stages: Int[Array, ""]
    first_block: Int[Array, " stages"]
    first_position: Int[Array, " blocks"]
    first_tile: Int[Array, " blocks"]
    rounding: Float[Array, ""]  # the relative error to allow for in a feature's sums
    block_size: int = field(metadata={"static": True})
    chunk_size: int = field(metadata={"static": True})


class _Entries(NamedTuple):
    """The cells of packed rows that are in use, sorted by feature."""

    packed: Packed
    starts: Int[np.ndarray, " features+1"]
    cells: Int[np.ndarray, " entries"]
    slots: Int[np.ndarray, " entries"]  # the first of each one's row


def make_plan(packed: Packed, fields: Int[np.ndarray, " features"], rank: int, mesh: Mesh | None) -> Plan:
    """Colour the features of `packed`, and sort its entries into tiles.

    The devices of a mesh each hold an equal run of the chunks. They share stages and blocks, but not tiles.
    """
    entries = _entries(packed, len(fields))
    counts = processes.total(mesh, np.diff(entries.starts))
    colouring = partial(colour_shared, mesh) if processes.is_shared(mesh) else colour
    colours = colouring(entries.starts, entries.slots, fields, counts)
    order = np.lexsort((-counts, colours))
    tile, chunk_size, block_size = _choose_sizes(counts, colours, rank)
    # It enters each draw, so it is that of one device, whatever the mesh.
    rounding = max(ROUNDING, 2**-21 * -(-counts.max() // tile))
    if mesh is not None:
        tile, chunk_size, block_size = _choose_sizes(-(-counts // mesh.size), colours, rank)

    stage_sizes = np.bincount(colours)
    stage_starts = np.cumsum(stage_sizes) - stage_sizes
    blocks_in_stage = -(-stage_sizes // block_size)
    within = spread(np.zeros_like(stage_sizes), blocks_in_stage)
    first_position = np.append(np.repeat(stage_starts, blocks_in_stage) + block_size * within, len(order))
    stage_fields, has_rows = fields[order[stage_starts]], counts[order[stage_starts]] > 0
    is_whole = has_rows & (np.bincount(stage_fields, has_rows)[stage_fields] == 1)
    field_sizes = np.bincount(fields, counts > 0).astype("i4")
    field_ends = np.cumsum(field_sizes, dtype="i4")
    room = round_up(len(first_position), least=64, steps=1)

    hands = [entries]
    if (count := n_local(mesh)) > 1:
        parts = (jax.tree.map(lambda part, at=at: np.split(part, count)[at], packed) for at in range(count))
        hands = [_entries(part, len(fields)) for part in parts]
    tile_starts = [np.append(0, np.cumsum(-(-np.diff(hand.starts)[order] // tile))) for hand in hands]
    most = processes.largest(mesh, max(starts[-1] for starts in tile_starts))
    # Spare tiles cost little but memory, so small data takes coarse sizes, which share more code.
    n_tiles = round_up(most + chunk_size, least=256, steps=1 if counts.sum() < 2**18 else 4)
    own = [
        (_tiles(hand, order, starts, n_tiles, tile), _padded(starts[first_position], room))
        for hand, starts in zip(hands, tile_starts, strict=True)
    ]
    tiles, first_tile = own[0] if count == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *own)
    return Plan(
        order=_padded(order, padded_features(len(order)) + block_size),
        field_runs=jax.device_put(np.column_stack([field_ends - field_sizes, field_ends])),
        tiles=shard(mesh, tiles),
        stages=Stages(*(_padded(part, room) for part in (stage_fields, has_rows, is_whole))),
        n_stages=jax.device_put(np.int32(len(stage_sizes))),
        first_block=_padded(np.append(0, np.cumsum(blocks_in_stage)), room),
        first_position=_padded(first_position, room),
        first_tile=shard(mesh, first_tile),
        rounding=jax.device_put(np.float32(rounding)),
        block_size=block_size,
        chunk_size=chunk_size,
    )


def padded_features(n_features: int) -> int:
    """The length of the solvers' tables. The last row is spare: writes that mean nothing go there."""
    return round_up(n_features + 1, least=64, steps=1 if n_features < 2**12 else 4)


def _entries(packed: Packed, n_features: int) -> _Entries:
    index, value = (np.asarray(part).reshape(-1) for part in packed.rows)
    used: Int[np.ndarray, " entries"] = np.flatnonzero(value).astype(
        np.int32 if len(value) < 2**31 else np.int64
    )
    # Turning CSR into CSC is a counting sort.
    by_feature = csr_array((used, index[used], [0, len(used)]), shape=(1, n_features)).tocsc()
    slots = by_feature.data // packed.rows.index.shape[-1]
    if packed.head is not None:
        head = np.asarray(packed.head)
        slots = slots - slots % head.shape[1] + head.reshape(-1)[slots]
    return _Entries(packed, by_feature.indptr.astype(np.int64), by_feature.data, slots)


def _tiles(
    entries: _Entries,
    order: Int[np.ndarray, " positions"],
    tile_starts: Int[np.ndarray, " positions+1"],
    n_tiles: int,
    tile: int,
) -> Tiles:
    packed, starts, cells, slots = entries
    width = packed.rows.index.shape[-1]
    index, value = (np.asarray(part).reshape(-1) for part in packed.rows)
    first_tile = np.empty_like(order)
    first_tile[order] = tile_starts[:-1]
    places = spread(first_tile * tile, np.diff(starts))

    def tiled(values: Shaped[np.ndarray, "entries *partners"]) -> Any:
        out = aligned((n_tiles * tile, *values.shape[1:]), values.dtype)
        out[places] = values
        return out.reshape(n_tiles, tile, *values.shape[1:])

    partners = None
    if packed.head is None and width <= NARROW:
        # A lone feature is its own partner, with value 0.
        shifts = np.arange(1, max(width, 2), dtype=cells.dtype)
        others = slots[:, None] * width + (cells[:, None] + shifts) % width
        partners = Rows(tiled(index[others]), tiled(value[others] * (width > 1)))
    position = _padded(np.repeat(np.arange(len(order), dtype=np.int32), np.diff(tile_starts)), n_tiles)
    return Tiles(position, tiled(slots), tiled(value[cells]), partners)


def _choose_sizes(
    counts: Int[np.ndarray, " features"], colours: Int[np.ndarray, " features"], rank: int
) -> tuple[int, int, int]:
    """The entries in a tile, tiles in a chunk and features in a block that make a sweep cheapest."""
    if counts.sum() <= 2**12 and len(counts) <= 2**8:
        return 16, 16, 16  # tiny fits are all compile time, so let them share code
    cost = costs()
    cells = (rank + 2) ** 2 + 200  # small matrices cost more than their size
    features = np.bincount(colours)
    best = (np.inf, 0, 0, 0)
    for tile in (8, 32, 64, 128, 512):
        # Stages of equal size cost the same, so many colours do not slow this search.
        sizes = np.stack([features, np.bincount(colours, -(-counts // tile))])
        (in_stage, tiles), repeats = np.unique(sizes, axis=1, return_counts=True)
        for chunk, block in itertools.product(2 ** np.arange(17), 4 ** np.arange(9)):
            held = 4 * (rank + 2) * max(chunk * max(tile, rank), block * rank)
            if held > cost.chunk_bytes and max(chunk, block) > 1:
                continue
            blocks = np.ceil(in_stage / block)
            chunks = np.maximum(np.ceil(tiles / chunk) + (blocks - 1) / 2, blocks)
            per_chunk = cost.chunk + chunk * cells * (cost.tile + tile * cost.entry)
            per_block = cost.block + block * cells * cost.feature
            best = min(
                best, (repeats @ (chunks * per_chunk + blocks * per_block), tile, int(chunk), int(block))
            )
    return best[1:]


def _padded(values: np.ndarray, size: int) -> Shaped[Array, " size"]:
    return jax.device_put(
        np.pad(values.astype(bool if values.dtype == bool else np.int32), (0, size - len(values)))
    )
