"""Every draw's score of every row, a chunk at a time. All kinds of prediction are summaries of this."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.backend import costs
from jaxfm.data.packed import Packed, in_slots, pack, pack_by_field, round_up, spread
from jaxfm.data.rows import Rows, keep_entries
from jaxfm.mesh import AXIS, n_local, place
from jaxfm.tasks import Task
from jaxfm.tasks.belief import Belief
from jaxfm.workflow.fitted import NO_FIELD, Fitted
from jaxfm.workflow.overlay import tables
from jaxfm.workflow.scoring import Scorer, believe, scorer_of

# From the task, a chunk's belief, its encoded target and any settings, arrays whose last axis is the rows.
Summary = Callable[[Any, Belief, Float[Array, " rows"], Any], Any]
Order = Int[np.ndarray, " rows"] | slice
_FEW_ROWS = 16
_PIECE, _MOST_PIECES = 8, 4096  # a few rows of tokens are cut into slots of one width, to share their code
_MANY_SCORES = 2**21  # rows × draws from which it pays to put the rows in a better order
_LEAST_FM_BYTES = 2**24  # each chunk reads every draw's table again, so an FM's chunks outgrow a CPU's cache
# A model up to this size predicts from a padded copy, which costs far less than compiling for its own size.
_MOST_PADDED_FEATURES, _MOST_PADDED_BYTES = 2**16, 2**26


class Batch(NamedTuple):
    """Some rows of an input, packed and numbered as `believe` takes them."""

    rows: Order
    packed: Packed
    place: Int[np.ndarray, " rows"]
    y: Float[np.ndarray, "chunks slots"]
    has_unseen: bool
    scorer: Scorer | None  # of an updated model: with the tables of these rows' features alone
    mesh: Mesh | None


def batches(
    fitted: Fitted, matrix: csr_array, y: Float[np.ndarray, " rows"] | None = None, mesh: Mesh | None = None
) -> list[Batch]:
    """Pack a design matrix. The result serves any draws of the same shapes, unless the model was updated."""
    if fitted.model_fields and not (has_field := fitted.column_fields[matrix.indices] != NO_FIELD).all():
        matrix = keep_entries(matrix, has_field)
    return [_batch(fitted, matrix, y, rows, mesh) for rows in _groups(fitted, matrix)]


def summarise(fitted: Fitted, groups: list[Batch], summary: Summary, settings: Any = None) -> Any:
    """Apply `summary` to the belief about each chunk, and gather the results in the order of the rows."""
    n_rows = sum(len(batch.place) for batch in groups)
    results: list[np.ndarray] = []
    runs = (run for batch in groups for run in _runs(fitted, batch, summary, settings))
    # The next run starts before this one is read, so that the devices do not wait for the host.
    for (rows, slots, found), _ in pairwise(chain[Any](runs, [None])):
        parts, structure = jax.tree.flatten(found)
        results = results or [np.empty((*part.shape[:-1], n_rows), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[..., rows] = np.asarray(part)[..., slots]
    return jax.tree.unflatten(structure, results)


def has_unseen(fitted: Fitted, matrix: csr_array) -> Bool[np.ndarray, " rows"]:
    unseen = np.flatnonzero(matrix.indices >= fitted.encoder.n_features)
    found = np.zeros(matrix.shape[0], bool)
    found[matrix.indptr.searchsorted(unseen, side="right") - 1] = True
    return found


def _groups(fitted: Fitted, matrix: csr_array) -> list[Order]:
    """A posterior's doubt of unseen features is dear, so in a large job the rows that have any go apart."""
    n_rows = matrix.shape[0]
    if not (fitted.is_posterior and matrix.nnz and n_rows * max(fitted.n_draws, 64) > _MANY_SCORES):
        return [slice(None)]
    # Every draw reads its own table, which goes faster when rows that share a feature are neighbours.
    order = np.argsort(matrix.indices[np.minimum(matrix.indptr[:-1], matrix.nnz - 1)])
    is_new = has_unseen(fitted, matrix)
    return [rows for rows in (order[~is_new[order]], order[is_new[order]]) if len(rows)]


def _batch(
    fitted: Fitted, whole: csr_array, y: Float[np.ndarray, " rows"] | None, rows: Order, mesh: Mesh | None
) -> Batch:
    matrix = whole if isinstance(rows, slice) else whole[rows]
    n_features = fitted.encoder.n_features
    packed, places = _pack(fitted, matrix, n_local(mesh))
    index, scorer = np.asarray(packed.rows.index), None
    if is_new := bool(matrix.indices.max(initial=0) >= n_features):
        index[index >= n_features] -= n_features + fitted.encoder.n_fields
    if fitted.overlay:
        used, index[index >= 0] = np.unique(index[index >= 0], return_inverse=True)
        # The tables' size is rounded, so that the model can grow without recompiling.
        size = round_up(min(matrix.nnz + 1, n_features), least=32, steps=1)
        scorer = place(mesh, scorer_of(tables(fitted.draws, fitted.overlay, used, size), fitted.units))
    slots = np.zeros(index.shape[:2], "f4") if y is None else in_slots(y[rows], packed, places)
    return Batch(rows, packed, places, slots.reshape(index.shape[:2]), is_new, scorer, mesh)


def _pack(fitted: Fitted, matrix: csr_array, n_devices: int) -> tuple[Packed, Int[np.ndarray, " rows"]]:
    size = _chunk_rows(fitted, matrix, n_devices)
    steps = 1 if matrix.shape[0] < 1024 else 4
    encoder, lengths = fitted.encoder, np.diff(matrix.indptr)
    if fields := fitted.model_fields:
        return pack_by_field(matrix, size, fitted.column_fields, fields.count, steps=steps)
    # More entries than columns, in a sparse row, are tokens, whose number differs from call to call.
    has_tokens = max(encoder.n_fields, len(encoder.firsts)) < lengths.max(initial=0) < encoder.n_features / 2
    spans = np.maximum(-(-lengths // _PIECE), 1)
    if not has_tokens or spans.sum() > _MOST_PIECES:
        return pack(matrix, size, steps=steps)
    places, slots = np.cumsum(spans) - spans, _FEW_ROWS
    while slots < spans.sum():
        slots *= 4
    index, value = np.zeros((1, slots, _PIECE), "i4"), np.zeros((1, slots, _PIECE), "f4")
    cells = spread(places * _PIECE, lengths)
    index.flat[cells], value.flat[cells] = matrix.indices, matrix.data
    head = np.pad(places.repeat(spans), (0, slots - spans.sum())).astype("i4")
    return Packed(Rows._make((index, value)), head[None]), places


def _whole_scorer(fitted: Fitted, mesh: Mesh | None) -> Scorer:
    """A small model's tables have a rounded size, so that the folds of a cross-validation share code."""
    draws, n_features = fitted.draws, fitted.encoder.n_features
    size = round_up(n_features, least=64, steps=1)
    n_bytes = 4 * fitted.n_draws * size * (draws.params.factors.shape[2] + 1)
    if size <= _MOST_PADDED_FEATURES and n_bytes <= _MOST_PADDED_BYTES:
        draws = fitted.remembered("padded", partial(tables, draws, None, np.arange(n_features), size))
    return place(mesh, scorer_of(draws, fitted.units))


def _chunk_rows(fitted: Fitted, matrix: csr_array, n_devices: int) -> int:
    """One of a few sizes, so that any run of calls compiles a handful of times."""
    width = round_up(matrix.nnz // max(matrix.shape[0], 1), steps=1)
    room = costs().chunk_bytes
    if fields := fitted.model_fields:
        width = max(width, fields.count) * fitted.model.width(fields.count) // fitted.model.rank
    if not fields or fitted.is_posterior:
        room = max(room, _LEAST_FM_BYTES)
    floats_a_row = max(
        max(width, fitted.encoder.n_fields / 4) * (fitted.model.rank + 1),
        fitted.n_draws * max(len(fitted.units.levels), 1) / 16,
    )
    most = max(round_up(int(room / (4 * floats_a_row)), steps=1), _FEW_ROWS)
    n_rows = -(-matrix.shape[0] // n_devices)
    if n_rows > max(most, 2**13):
        return round_up(-(-n_rows // -(-n_rows // most)), steps=4)  # so that the last chunk is nearly full
    size = 1 if matrix.shape[0] == 1 else _FEW_ROWS
    while 2 * size < n_rows:
        size *= 16 if size < 4096 else 2
    return min(size, most)


def _runs(
    fitted: Fitted, batch: Batch, summary: Summary, settings: Any
) -> Iterator[tuple[Order, Order, Any]]:
    """Start a chunk on each device at a time. Yields rows, their slots, and the slots' summary."""
    mesh, count = batch.mesh, n_local(batch.mesh)
    n_chunks, slots = batch.y.shape
    scorer = batch.scorer or fitted.remembered(("scorer", mesh), partial(_whole_scorer, fitted, mesh))
    if batch.has_unseen:
        newcomer = fitted.remembered(("newcomer", mesh), lambda: place(mesh, fitted.newcomer))
        scorer = scorer._replace(newcomer=newcomer)
    for first in range(0, batch.place[-1] // slots + 1 if len(batch.place) else 1, count):
        chosen = np.arange(first, first + count).clip(max=n_chunks - 1)  # spare devices repeat the last one
        chunks = jax.tree.map(itemgetter(chosen), (batch.packed, batch.y))
        inside = slice(*batch.place.searchsorted([first * slots, (first + count) * slots]))
        rows = inside if isinstance(batch.rows, slice) else batch.rows[inside]
        own = batch.place[inside] - first * slots
        # A mesh that the caller has set would clash with this one.
        with jax.set_mesh(None):
            found = summarise_chunks(summary, fitted.plain_task, mesh, scorer, settings, *chunks)
        yield rows, slice(len(own)) if batch.packed.head is None else own, found


@partial(jax.jit, static_argnums=(0, 1, 2))
def summarise_chunks(
    summary: Summary,
    task: Task,
    mesh: Mesh | None,
    scorer: Scorer,
    settings: Any,
    chunks: Packed,
    y: Float[Array, "devices slots"],
) -> Any:
    """The summary of one chunk on each device, with the slots of all in its last axis."""
    n_draws, _, rank = scorer.params.factors.shape
    is_small = 4 * chunks.rows.index[0].size * n_draws * (rank + 1) <= costs().chunk_bytes

    def on_device(scorer: Scorer, settings: Any, own: tuple[Packed, Array]) -> Any:
        chunk, y = jax.tree.map(lambda part: part[0], own)
        found = summary(task, believe(scorer, chunk, n_draws if is_small else None), y, settings)
        return jax.tree.map(jnp.transpose, found)

    if mesh is not None:
        whole, divided = PartitionSpec(), PartitionSpec(AXIS)
        on_device = jax.shard_map(on_device, mesh=mesh, in_specs=(whole, whole, divided), out_specs=divided)
    return jax.tree.map(jnp.transpose, on_device(scorer, settings, (chunks, y)))
