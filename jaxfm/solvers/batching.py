"""Rows dealt into the batches of SGD, on the host. Rows in memory are one shard, and a stream is many."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxfm.data.packed import Packed, in_slots, round_up
from jaxfm.data.rows import Rows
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
    # Rows are dealt once, since files often come sorted. Each epoch then shuffles the batches.
    order, runs = np.random.default_rng(0).permutation(len(problem.y)), None
    if problem.groups is not None:
        order, runs = choices.group_runs(problem.groups, problem.y)
        batch_size = min(max(batch_size, round_up(8 * len(runs) // (runs[-1] + 1), steps=1)), len(runs))
    matrix, y = (problem.choices.queries if problem.choices else problem.matrix)[order], problem.y[order]
    (batches, n_batches), place, batch_size = _shard(
        problem, matrix, y, problem.weight[order], batch_size, is_rowwise
    )
    shape = batches.y.shape
    if runs is not None:
        spans, share = choices.find_spans(runs, y, place, shape)
        batches = batches._replace(
            weight=batches.weight * in_slots(share, batches.packed, place).reshape(shape), ranks=spans
        )
    if problem.choices:
        batches = batches._replace(ranks=np.zeros(shape, np.int32))
        batches.ranks.flat[place] = problem.choices.chosen[order]
    return jax.device_put(Shard(batches, n_batches)), batch_size


class Spilled(NamedTuple):
    """A stream's shards, prepared once and kept in private files."""

    paths: list[Path]
    n_batches: int

    def read(self, key: Array) -> Iterator[Shard]:
        """In a random order, each read while the one before is in use."""
        order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(self.paths))
        return prefetched(jax.device_put(pickle.loads(self.paths[at].read_bytes())) for at in order)


def spill(problem: Problem, batch_size: int, is_rowwise: bool) -> tuple[Spilled, int]:
    assert problem.stream is not None
    paths, n_batches, typical = [], 0, batch_size
    for number, rows in enumerate(prefetched(problem.stream.shards)):
        shard, _, typical = _shard(problem, *rows, batch_size, is_rowwise)
        paths.append(problem.stream.folder / f"batches-{number}")
        with paths[-1].open("wb") as file:
            pickle.dump(shard, file, protocol=5)
        n_batches += int(shard.n_batches)
    return Spilled(paths, n_batches), typical


def _shard(
    problem: Problem,
    matrix: csr_array,
    y: Float[np.ndarray, " rows"],
    weight: Float[np.ndarray, " rows"],
    batch_size: int,
    is_rowwise: bool,
) -> tuple[Shard, Int[np.ndarray, " rows"], int]:
    packed, place = problem.pack(matrix, batch_size)
    shape, touched = packed.rows.index.shape[:2], None
    y, weight = (in_slots(part, packed, place).reshape(shape) for part in (y, weight))
    n_batches = place[-1] // shape[1] + 1
    if packed.head is not None:
        batch_size = round_up(len(place) // n_batches)
    if is_rowwise:
        row_weight = (
            weight if packed.head is None else np.take_along_axis(weight, np.asarray(packed.head), axis=1)
        )
        value = packed.rows.value
        counted = Rows._make((packed.rows.index, np.sign(value))) if problem.mass_is_count else packed.rows
        rows, touched = rowwise.find_touched(counted, row_weight, problem.mass, problem.fields)
        packed = packed._replace(rows=rows._replace(value=value))
    return (
        Shard._make((Batch._make((packed, y, weight, touched, None)), np.int32(n_batches))),
        place,
        batch_size,
    )
