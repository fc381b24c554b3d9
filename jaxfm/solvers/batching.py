"""Rows dealt into the batches of SGD, on the host. Rows in memory are one shard, and a stream is many."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxfm import mesh as meshes
from jaxfm import processes
from jaxfm.data.packed import Packed, in_slots, round_up, spread
from jaxfm.data.rows import Rows, at_rows
from jaxfm.io import prefetched
from jaxfm.solvers import choices, rowwise
from jaxfm.solvers.problem import Problem
from jaxfm.solvers.rowwise import Touched


class Batch(NamedTuple):
    packed: Packed
    y: Float[Array, "*batches slots"]
    weight: Float[Array, "*batches slots"]
    touched: Touched | None  # None for dense updates
    ranks: Any = None  # a ranking's chosen item for each slot, or its `Spans`


class Shard(NamedTuple):
    batches: Batch
    n_batches: Int[Array, ""]  # the rest is padding


def deal(problem: Problem, batch_size: int, is_rowwise: bool) -> tuple[Shard, int]:
    """Also returns the rows in a typical batch, which rows of uneven length can raise."""
    if problem.groups is None:
        # Rows are dealt once, since files often come sorted. Each epoch then shuffles the batches.
        (order, turns), runs = problem.shuffled(), None
    else:
        order, runs = choices.group_runs(problem.groups, problem.y)
        batch_size = min(max(batch_size, round_up(8 * len(runs) // (runs[-1] + 1), steps=1)), len(runs))
    matrix = (problem.choices.queries if problem.choices else problem.matrix)[order]
    if processes.is_shared(problem.mesh):
        packed, place = _pack_own_part(problem, matrix, turns // batch_size, -(-problem.n_rows // batch_size))
    else:
        packed, place = problem.pack(matrix, batch_size)
    y = problem.y[order]
    (batches, n_batches), typical = _shard(problem, packed, place, y, problem.weight[order], is_rowwise)
    shape = batches.y.shape
    if runs is not None:
        spans, share = choices.find_spans(runs, y, place, shape)
        batches = batches._replace(weight=batches.weight * in_slots(share, packed, place).reshape(shape))
        batches = batches._replace(ranks=spans)
    if problem.choices:
        chosen = in_slots(problem.choices.chosen[order], packed, place, "i4")
        batches = batches._replace(ranks=chosen.reshape(shape))
    return _on_devices(problem.mesh, Shard(batches, n_batches)), typical or batch_size


class Spilled(NamedTuple):
    """A stream's shards, prepared once and kept in private files."""

    paths: list[Path]
    n_batches: int
    mesh: Mesh | None

    def read(self, key: Array) -> Iterator[Shard]:
        """In a random order, each read while the one before is in use."""
        order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(self.paths))
        return prefetched(_on_devices(self.mesh, pickle.loads(self.paths[at].read_bytes())) for at in order)


def spill(problem: Problem, batch_size: int, is_rowwise: bool) -> tuple[Spilled, int]:
    assert problem.stream is not None
    paths, n_batches, typical = [], 0, None
    for number, (matrix, y, weight) in enumerate(prefetched(problem.stream.shards)):
        shard, typical = _shard(problem, *problem.pack(matrix, batch_size), y, weight, is_rowwise)
        paths.append(problem.stream.folder / f"batches-{number}")
        with paths[-1].open("wb") as file:
            pickle.dump(shard, file, protocol=5)
        n_batches += int(shard.n_batches)
    return Spilled(paths, n_batches, problem.mesh), typical or batch_size


def _pack_own_part(
    problem: Problem, matrix: csr_array, batch: Int[np.ndarray, " rows"], n_batches: int
) -> tuple[Packed, Int[np.ndarray, " rows"]]:
    """One process's rows of each batch, which is then the batch that a single process would make."""
    counts = np.bincount(batch, minlength=n_batches)
    slots = round_up(processes.largest(problem.mesh, counts.max()), steps=8)
    place = spread(slots * np.arange(n_batches), counts)
    return problem.pack(at_rows(matrix, place, slots * n_batches), slots)[0], place


def _shard(
    problem: Problem,
    packed: Packed,
    place: Int[np.ndarray, " rows"],
    y: Float[np.ndarray, " rows"],
    weight: Float[np.ndarray, " rows"],
    is_rowwise: bool,
) -> tuple[Shard, int | None]:
    """Also returns the rows in a typical batch, if they are of uneven length."""
    shape, touched = packed.rows.index.shape[:2], None
    y, weight = (in_slots(part, packed, place).reshape(shape) for part in (y, weight))
    n_batches = processes.largest(problem.mesh, place.max(initial=0) // shape[1] + 1)
    typical = None if packed.head is None else round_up(len(place) // n_batches)
    if is_rowwise:
        row_weight = weight if packed.head is None else np.take_along_axis(weight, np.asarray(packed.head), 1)
        index, value = packed.rows
        counted = Rows._make((index, np.sign(value))) if problem.mass_is_count else packed.rows
        index, touched = rowwise.find_touched(counted, row_weight, problem.mass, problem.fields, problem.mesh)
        packed = packed._replace(rows=Rows(index, value))
    return Shard._make((Batch._make((packed, y, weight, touched, None)), np.int32(n_batches))), typical


def _on_devices(mesh: Mesh | None, whole: Shard) -> Shard:
    """Every device gets a part of every batch. Slots of weight 0 make the parts equal."""

    def padded(part: np.ndarray) -> np.ndarray:
        spare = -part.shape[1] % meshes.n_local(mesh)
        return np.pad(part, [(0, 0), (0, spare), *[(0, 0)] * (part.ndim - 2)]) if spare else part

    return Shard(
        meshes.shard(mesh, jax.tree.map(padded, whole.batches), axis=1), meshes.place(mesh, whole.n_batches)
    )
