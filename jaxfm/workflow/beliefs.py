"""Every draw's score of every row, a chunk at a time. All kinds of prediction are summaries of this."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxfm.backend import costs
from jaxfm.data.encoder import Encoder
from jaxfm.data.packed import Packed, in_slots, pack, pack_by_field, round_up
from jaxfm.data.rows import Rows
from jaxfm.data.vocabulary import distinct
from jaxfm.models.core import score_chunk, with_tables
from jaxfm.models.fields import Fields, without_vocabulary
from jaxfm.models.fm import FMParams, Pool, Weights, join, pool, take, total
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.problem import Draw
from jaxfm.tasks import Task
from jaxfm.tasks.belief import Belief
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.newcomer import Newcomer
from jaxfm.workflow.overlay import tables

# From the task, a chunk's belief, its encoded target and any settings, arrays whose last axis is the rows.
Summary = Callable[[Any, Belief, Float[Array, " rows"], Any], Any]
_FEW_ROWS = 16
# A model up to this size predicts from a padded copy, which costs far less than compiling for its own size.
_MOST_PADDED_FEATURES, _MOST_PADDED_BYTES = 2**16, 2**26


class Batch(NamedTuple):
    """Some rows of an input, packed. Unseen features follow the tables' end, a number for each field."""

    rows: Int[np.ndarray, " rows"] | slice
    packed: Packed
    place: Int[np.ndarray, " rows"]
    y: Float[np.ndarray, "chunks slots"]
    has_unseen: bool
    tables: Draw | None  # of an updated model: those of these rows' features alone, which are renumbered


def batches(fitted: Fitted, matrix: csr_array, y: Float[np.ndarray, " rows"] | None = None) -> list[Batch]:
    """Pack a design matrix. Rows with unseen features cost more, so in a large job they go apart."""
    unseen = np.flatnonzero(matrix.indices >= fitted.encoder.n_features)
    order: Any = slice(None)
    groups = [(order, len(unseen) > 0)]
    if matrix.nnz and fitted.n_draws >= 8 and matrix.shape[0] * fitted.n_draws > 2**21:
        # Every draw reads its own table, which goes faster when rows that share a feature are neighbours.
        order = np.argsort(matrix.indices[np.minimum(matrix.indptr[:-1], matrix.nnz - 1)], kind="stable")
        is_new = np.zeros(matrix.shape[0], bool)
        is_new[np.searchsorted(matrix.indptr, unseen, side="right") - 1] = True
        groups = [(order[is_new[order] == new], new) for new in (False, True) if (is_new == new).any()]
    made = []
    for rows, has_unseen in groups:
        part = matrix if isinstance(rows, slice) else matrix[rows]
        part, own = _renumbered(fitted, part) if fitted.overlay else (part, None)
        size, steps = _chunk_rows(fitted, part), 1 if part.shape[0] < 1024 else 4
        if fields := fitted.model_fields:
            numbers = fitted.remembered("fields", lambda: _with_unseen(fitted.encoder, fields))
            packed, place = pack_by_field(part, size, numbers, fields.count, steps=steps)
        else:
            packed, place = pack(part, size, steps=steps)
        if has_unseen and own is None:
            index, n_features = np.asarray(packed.rows.index), fitted.encoder.n_features
            index[index >= n_features] += _padded_size(fitted) - n_features
        slots = in_slots(np.zeros(len(place)) if y is None else y[rows], packed, place)
        made.append(Batch(rows, packed, place, slots.reshape(len(packed.rows.index), -1), has_unseen, own))
    return made


def summarise(fitted: Fitted, groups: list[Batch], summary: Summary, settings: Any = None) -> Any:
    """Apply `summary` to the belief about each chunk, and gather the results in the order of the rows."""
    levels = fitted.units.standard_levels()
    n_rows, results = sum(len(batch.place) for batch in groups), None
    for batch in groups:
        newcomer, slots = fitted.newcomer if batch.has_unseen else None, batch.y.shape[1]
        params, hyper = batch.tables or _padded_tables(fitted)
        params = without_vocabulary(params)
        hyper = {name: part for name, part in hyper.items() if name.startswith(("noise", "cut"))}
        rows = np.arange(n_rows)[batch.rows]
        ends = np.searchsorted(batch.place, slots * np.arange(len(batch.y) + 1))
        for number in range(batch.place.max(initial=0) // slots + 1):
            chunk, y = jax.tree.map(lambda part, at=number: part[at], (batch.packed, batch.y))
            parts, structure = jax.tree.flatten(
                _summarise(summary, fitted.plain_task, params, hyper, levels, newcomer, chunk, y, settings)
            )
            results = results or [np.empty((*part.shape[:-1], n_rows), part.dtype) for part in parts]
            inside = slice(ends[number], ends[number + 1])
            for result, part in zip(results, parts, strict=True):
                result[..., rows[inside]] = np.asarray(part)[..., batch.place[inside] - number * slots]
    return jax.tree.unflatten(structure, results or [])


def _renumbered(fitted: Fitted, matrix: csr_array) -> tuple[csr_array, Draw]:
    """The tables' size is rounded, so that the model can grow without recompiling."""
    n_features, is_known = fitted.encoder.n_features, matrix.indices < fitted.encoder.n_features
    used, size = distinct(matrix.indices[is_known]), round_up(min(matrix.nnz, n_features), least=32, steps=1)
    indices = np.where(is_known, used.searchsorted(matrix.indices), matrix.indices - n_features + size)
    renumbered = csr_array(
        (matrix.data, indices, matrix.indptr), (matrix.shape[0], size + fitted.encoder.n_fields)
    )
    return renumbered, jax.device_put(tables(fitted.draws, fitted.overlay, used, size))


def _padded_size(fitted: Fitted) -> int:
    """A small model's tables have a rounded size, so that the folds of a cross-validation share code."""
    (linear, factors), n_features = fitted.draws.params[1:3], fitted.encoder.n_features
    size = round_up(n_features, least=64, steps=1)
    n_bytes = 4 * len(linear) * size * (factors.shape[2] + 1)
    return size if size <= _MOST_PADDED_FEATURES and n_bytes <= _MOST_PADDED_BYTES else n_features


def _padded_tables(fitted: Fitted) -> Draw:
    n_features, size = fitted.encoder.n_features, _padded_size(fitted)
    if size == n_features:
        return fitted.draws
    return fitted.remembered(
        "padded", lambda: jax.device_put(tables(fitted.draws, None, np.arange(n_features), size))
    )


def _with_unseen(encoder: Encoder, fields: Fields) -> Int[np.ndarray, " features+fields"]:
    """A field-aware model's field for each column of a design matrix."""
    unseen = np.zeros(encoder.n_fields, np.int32)
    unseen[encoder.fields] = fields.numbers
    return np.append(fields.numbers, unseen)


def _chunk_rows(fitted: Fitted, matrix: csr_array) -> int:
    """One of a few sizes, so that any run of calls compiles a handful of times."""
    width = round_up(matrix.nnz // max(matrix.shape[0], 1), steps=1)
    if fields := fitted.model_fields:
        width = max(width, fields.count) * fitted.model.width(fields.count) // fitted.model.rank
    per_row = max(width * (fitted.model.rank + 1), fitted.n_draws * len(fitted.units.levels) / 16)
    per_row = max(per_row, fitted.encoder.n_fields * (fitted.model.rank + 1) / 4, fitted.n_draws / 16)
    # Each chunk reads every draw's table again, so with many draws it pays to outgrow the cache.
    room = max(costs().chunk_bytes, 2**21 * min(fitted.n_draws, 8))
    most = max(round_up(int(room / (4 * per_row)), steps=1), _FEW_ROWS)
    n_rows = matrix.shape[0]
    if n_rows > max(most, 2**13):
        return round_up(-(-n_rows // -(-n_rows // most)), steps=4)  # so that the last chunk is nearly full
    size = _FEW_ROWS
    while 2 * size < n_rows:
        size *= 16 if size < 4096 else 2
    return min(size, most)


@partial(jax.jit, static_argnums=(0, 1))
def _summarise(
    summary: Summary,
    task: Task,
    params: Any,
    hyper: dict[str, Array],
    levels: Float[Array, " levels"],
    newcomer: Newcomer | None,
    chunk: Packed,
    y: Float[Array, " slots"],
    settings: Any,
) -> Any:
    n_draws, n_features = params.linear.shape
    is_unseen = chunk.rows.index >= n_features
    known = Rows(jnp.where(is_unseen, 0, chunk.rows.index), jnp.where(is_unseen, 0, chunk.rows.value))
    if newcomer is not None:
        powers = _unseen_powers(chunk, n_features, newcomer.mean.shape[1])

    def believe(draw: Int[Array, ""]) -> tuple[Array, Array, Array]:
        def look_up(table: Array, index: Int[Array, "..."]) -> Array:
            # One flat gather: slicing out the draw first would copy its whole table.
            return take(lax.collapse(table, 0, 2), draw * n_features + index)

        def weights_of(index: Int[Array, "..."]) -> Weights:
            return look_up(params.linear, index), look_up(params.factors, index)

        doubt = log_noise = jnp.zeros(1, "f4")
        if "noise_weights" in hyper:
            logs = -jnp.log(look_up(hyper["noise_weights"], known.index)) * known.value
            log_noise = join(logs.sum(-1), chunk.head)
        new = newcomer and jax.tree.map(lambda part: part[draw], newcomer)
        if new and new.noise_factor is not None:
            log_noise += (powers[0] * jnp.log(new.noise_factor)).sum(-1)
        if new is None or not isinstance(params, FMParams):
            own = jax.tree.map(lambda part: part[draw], with_tables(params, (params.bias, None, None)))
            score = score_chunk(own, _or_newcomer(weights_of, new, n_features) if new else weights_of, chunk)
            return own.bias + score, doubt, jnp.exp(log_noise)
        pooled = join(pool(*weights_of(known.index), known.value), chunk.head)
        pooled = jax.tree.map(jnp.add, pooled, _average_pool(new, powers))
        if new.covariance is not None:
            doubt = _doubt(new, powers, pooled)
        return params.bias[draw] + total(pooled), doubt, jnp.exp(log_noise)

    if len(y) * known.index.shape[1] * n_draws * (params.factors.shape[2] + 1) <= costs().chunk_bytes // 4:
        score, doubt, noise = jax.vmap(believe)(jnp.arange(n_draws))
    else:
        score, doubt, noise = lax.map(believe, jnp.arange(n_draws))
    score = jnp.where(jnp.isinf(score), jnp.nan, score)  # or a link would hide the overflow
    if "noise_precision" in hyper:
        noise /= hyper["noise_precision"][:, None]
    return summary(task, Belief(score, doubt, noise, hyper.get("cutpoints"), levels), y, settings)


def _or_newcomer(
    weights_of: Callable[[Array], Weights], new: Newcomer, n_features: int
) -> Callable[[Array], Weights]:
    def either(index: Int[Array, "..."]) -> Weights:
        is_unseen = index >= n_features
        (linear, factors), mean = (
            weights_of(jnp.where(is_unseen, 0, index)),
            take(new.mean, jnp.maximum(index - n_features, 0)),
        )
        return jnp.where(is_unseen, mean[..., 0], linear), jnp.where(
            is_unseen[..., None], mean[..., 1:], factors
        )

    return either


def _unseen_powers(chunk: Packed, n_features: int, n_fields: int) -> list[Float[Array, "slots fields"]]:
    """Σ x, Σ x², Σ x³ and Σ x⁴ over each row's unseen features of each field."""
    index, value = chunk.rows
    row = jnp.arange(len(index)) if chunk.head is None else jnp.asarray(chunk.head)
    field = jnp.where(index >= n_features, index - n_features, 0)
    powers = jnp.stack([(value * (index >= n_features)) ** power for power in range(1, 5)], axis=-1)
    sums = jnp.zeros((len(index), n_fields, 4), "f4").at[row[:, None], field].add(powers)
    return list(jnp.unstack(sums, axis=-1))


def _average_pool(new: Newcomer, powers: list[Float[Array, "slots fields"]]) -> Pool:
    """The pool of the unseen features, each at its field's mean."""
    linear, factors = new.mean[:, 0], new.mean[:, 1:]
    own = (powers[0] * linear - 0.5 * powers[1] * (factors**2).sum(-1)).sum(-1)
    return Pool(own, matmul(powers[0], factors))


def _doubt(new: Newcomer, powers: list[Float[Array, "slots fields"]], pooled: Pool) -> Float[Array, " slots"]:
    """The variance of the score when each unseen feature is an independent draw from its field's prior.

    That is Σ_j x_j² h_jᵀ Σ_j h_j + Σ_{i<j} x_i² x_j² tr(Σ_i Σ_j), where h_j = (1, pool − x_j μ_j) and the
    trace is over the factors.
    """
    assert new.covariance is not None
    _, second, third, fourth = powers
    h = jnp.column_stack([jnp.ones_like(pooled.own), pooled.factors])
    mean, factors = new.mean.at[:, 0].set(0), lax.collapse(new.covariance[:, 1:, 1:], 1, 3)
    pulled = (new.covariance * mean[:, None]).sum(-1)
    squares = (jnp.einsum("sk,gkl->sgl", h, new.covariance, precision="highest") * h[:, None]).sum(-1)
    singles = second * squares - 2 * third * matmul(h, pulled.T) + fourth * (pulled * mean).sum(-1)
    traces = matmul(factors, factors.T)
    pairs = 0.5 * (matmul(second, traces) * second - fourth * jnp.diagonal(traces))
    return jnp.maximum((singles + pairs).sum(-1), 0)
