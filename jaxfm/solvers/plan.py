"""The work of one sweep, laid out on the host as uniform units, so that one loop body serves all data.

A *stage* is one colour. Its features are solved a *block* at a time. Each feature's entries are cut into
*tiles*, and a block's tiles are read a *chunk* at a time.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from scipy.sparse import csr_array

from jaxfm.backend import costs
from jaxfm.data.packed import Packed, round_up, spread
from jaxfm.data.rows import Rows
from jaxfm.solvers.colouring import colour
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
    tiles: Tiles
    stages: Stages
    n_stages: Int[Array, ""]
    first_block: Int[Array, " stages"]
    first_position: Int[Array, " blocks"]
    first_tile: Int[Array, " blocks"]
    rounding: Float[Array, ""]  # the relative error to allow for in a feature's sums
    block_size: int = field(metadata={"static": True})
    chunk_size: int = field(metadata={"static": True})


def make_plan(packed: Packed, fields: Int[np.ndarray, " features"], rank: int) -> Plan:
    """Colour the features of `packed`, and sort its entries into tiles."""
    width = packed.rows.index.shape[-1]
    index, value = (np.asarray(part).reshape(-1) for part in packed.rows)
    starts, cells = _cells_by_feature(index, value, len(fields))
    slots = cells // width
    if packed.head is not None:
        head = np.asarray(packed.head)
        slots = slots - slots % head.shape[1] + head.reshape(-1)[slots]
    counts, colours = np.diff(starts), colour(starts, slots, fields)
    order = np.lexsort((-counts, colours))
    stage_sizes = np.bincount(colours)
    tile, chunk_size, block_size = _choose_sizes(counts, colours, rank)

    stage_starts = np.cumsum(stage_sizes) - stage_sizes
    blocks_in_stage = -(-stage_sizes // block_size)
    within = spread(np.zeros_like(stage_sizes), blocks_in_stage)
    first_position = np.append(np.repeat(stage_starts, blocks_in_stage) + block_size * within, len(order))
    tiles_at_position = -(-counts[order] // tile)
    tile_starts = np.append(0, np.cumsum(tiles_at_position))
    # Spare tiles cost little but memory, so small data takes coarse sizes, which share more code.
    n_tiles = round_up(tile_starts[-1] + chunk_size, least=256, steps=1 if len(cells) < 2**18 else 4)
    first_tile_of_feature = np.empty_like(order)
    first_tile_of_feature[order] = tile_starts[:-1]
    places = spread(first_tile_of_feature * tile, counts)

    def tiled(values: Shaped[np.ndarray, "entries *partners"]) -> Shaped[Array, "tiles tile *partners"]:
        out = np.zeros((n_tiles * tile, *values.shape[1:]), values.dtype)
        out[places] = values
        return jax.device_put(out.reshape(n_tiles, tile, *values.shape[1:]))

    partners = None
    if packed.head is None and width <= NARROW:
        # A lone feature is its own partner, with value 0.
        shifts = np.arange(1, max(width, 2), dtype=cells.dtype)
        others = slots[:, None] * width + (cells[:, None] + shifts) % width
        partners = Rows(tiled(index[others]), tiled(value[others] * (width > 1)))
    position = _padded(np.repeat(np.arange(len(order), dtype=np.int32), tiles_at_position), n_tiles)
    stage_fields, has_rows = fields[order[stage_starts]], counts[order[stage_starts]] > 0
    is_whole = has_rows & (np.bincount(stage_fields, has_rows)[stage_fields] == 1)
    room = round_up(len(first_position), least=64, steps=1)
    return Plan(
        order=_padded(order, padded_features(len(order)) + block_size),
        tiles=Tiles(position, tiled(slots), tiled(value[cells]), partners),
        stages=Stages(*(_padded(part, room) for part in (stage_fields, has_rows, is_whole))),
        n_stages=jax.device_put(np.int32(len(stage_sizes))),
        first_block=_padded(np.append(0, np.cumsum(blocks_in_stage)), room),
        first_position=_padded(first_position, room),
        first_tile=_padded(tile_starts[first_position], room),
        rounding=jax.device_put(np.float32(max(ROUNDING, 2**-21 * tiles_at_position.max()))),
        block_size=block_size,
        chunk_size=chunk_size,
    )


def padded_features(n_features: int) -> int:
    """The length of the solvers' tables. The last row is spare: writes that mean nothing go there."""
    return round_up(n_features + 1, least=64, steps=1 if n_features < 2**12 else 4)


def _cells_by_feature(
    index: Int[np.ndarray, " cells"], value: Float[np.ndarray, " cells"], n_features: int
) -> tuple[Int[np.ndarray, " features+1"], Int[np.ndarray, " entries"]]:
    """The cells in use, sorted by feature. Turning CSR into CSC is a counting sort."""
    used: Int[np.ndarray, " entries"] = np.flatnonzero(value).astype(
        np.int32 if len(value) < 2**31 else np.int64
    )
    by_feature = csr_array((used, index[used], [0, len(used)]), shape=(1, n_features)).tocsc()
    return by_feature.indptr.astype(np.int64), by_feature.data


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
