"""Row-wise updates: an optimiser sees only the features that a batch touches."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxfm import processes
from jaxfm.data.packed import round_up
from jaxfm.data.rows import Rows
from jaxfm.mesh import n_local
from jaxfm.models.core import with_tables
from jaxfm.models.fm import FMParams, dot, take
from jaxfm.solvers.penalty import Usage
from jaxfm.solvers.plan import padded_features


class Touched(NamedTuple):
    """The distinct features of each batch. Padding points to the tables' spare last row."""

    features: Int[Array, "*batches touched"]
    field: Int[Array, "*batches touched"]
    mass: Float[Array, "*batches touched"]  # the batch's part of the feature's Σ weight · x²
    share: Float[Array, "*batches touched"]  # that part over the whole


@cache
def adagrad(
    linear_rate: float, factor_rate: float, initial_accumulator: float
) -> optax.GradientTransformation:
    """AdaGrad with one accumulator for all of a feature's factors, which halves the memory that it moves."""

    def squares(part: Array) -> Array:
        return dot(part, part)[:, None] / max(part.shape[1], 1) if part.ndim == 2 else part**2

    def change(part: Array, total: Array) -> Array:
        return -(factor_rate if part.ndim == 2 else linear_rate) * jax.lax.rsqrt(total) * part

    def init(params: Any) -> Any:
        return jax.tree.map(lambda part: jnp.full_like(squares(part), initial_accumulator), params)

    def update(gradient: Any, sums: Any, params: Any = None) -> tuple[Any, Any]:
        sums = jax.tree.map(lambda total, part: total + squares(part), sums, gradient)
        return jax.tree.map(change, gradient, sums), sums

    return optax.GradientTransformation(init, update)


@cache
def with_adam(tables: optax.GradientTransformation, learning_rate: float) -> optax.GradientTransformation:
    """`tables` for the bias and the tables, and Adam for a network."""

    def labels(params: Any) -> Any:
        return with_tables(jax.tree.map(lambda _: "network", params), ["tables"] * 3)

    return optax.partition({"tables": tables, "network": optax.adam(learning_rate)}, labels)


@jax.jit
def as_if_run(state: Any, usage: Usage, batch_size: int) -> Any:
    """About the accumulators of some epochs. Fresh ones would take steps that wreck a good start."""

    def aged(sums: Any) -> Any:
        epochs = 5 / batch_size**2
        bias, mass = sums.bias + epochs * usage.total_weight, epochs * usage.mass
        return with_tables(sums, (bias, sums.linear + mass, sums.factors + 0.05 * mass[:, None]))

    if isinstance(state, optax.PartitionState):
        tables = state.inner_states["tables"]
        return state._replace(
            inner_states={
                **state.inner_states,
                "tables": tables._replace(inner_state=aged(tables.inner_state)),
            }
        )
    return aged(state)


def find_touched(
    rows: Rows,
    weight: Float[np.ndarray, "batches slots"],
    mass: Float[np.ndarray, " features"],
    fields: Int[np.ndarray, " features"],
    mesh: Mesh | None,
) -> tuple[Any, Touched]:
    """The rows' indexes into each batch's distinct features, and those. Processes' lists lie end to end."""
    n_batches, spare = len(weight), padded_features(len(mass)) - 1
    cells = rows.index[0].size
    local = np.empty((n_batches, cells), np.int32)

    def of_batches(some: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        value = rows.value[some]
        # Sorting (feature, cell) as one integer is several times faster than an argsort.
        keys = np.where(value != 0, rows.index[some], spare).reshape(-1, cells).astype(np.int64) << 32
        keys |= np.arange(keys.size).reshape(keys.shape)
        keys.sort(axis=1)
        ordered, cell = (keys >> 32).astype(np.int32), keys.astype(np.int32)
        is_first = np.diff(ordered, axis=1, prepend=np.int32(-1)) != 0
        place = np.cumsum(is_first, axis=1, dtype=np.int32) - 1
        local[some].reshape(-1)[cell] = place
        each = (value**2 * weight[some, :, None]).reshape(-1)[cell.ravel()]
        return ordered[is_first], np.add.reduceat(each, np.flatnonzero(is_first)), place[:, -1] + 1

    # A few batches at a time keep the sort in cache, and NumPy lets threads run side by side.
    step = max(2**17 // cells, 1)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        parts = pool.map(of_batches, (slice(first, first + step) for first in range(0, n_batches, step)))
        features, masses, sizes = map(np.concatenate, zip(*parts, strict=True))
    size = round_up(processes.largest(mesh, sizes.max()), steps=8)
    shape = n_batches, size + -size % n_local(mesh)
    if number := processes.number(mesh):
        local += number * shape[1]
    is_used = np.arange(shape[1]) < sizes[:, None]
    feature, own = np.full(shape, spare, np.int32), np.zeros(shape, np.float32)
    feature[is_used], own[is_used] = features, masses
    share = own / np.maximum(mass.take(feature, mode="clip"), 1e-30)
    touched = Touched._make((feature, fields.take(feature, mode="clip").astype(np.int32), own, share))
    return local.reshape(rows.index.shape), touched


def touch(
    rows: Rows, share: Float[Array, " features"], usage: Usage, marks: Int[Array, " features"]
) -> tuple[Rows, Touched, Int[Array, " features"]]:
    """`find_touched` on the device, for rows that a step draws itself. `marks` is scratch space.

    Each feature is marked with one of its cells, and its other cells point to the spare row.
    """
    index, spare = jnp.where(rows.value != 0, rows.index, len(marks) - 1).ravel(), len(marks) - 1
    cells, (local, marks) = jnp.arange(len(index)), one_place(index, marks)
    own = jnp.zeros(len(index), "f4").at[local].add(take(share, index))
    touched = Touched(
        jnp.where(local == cells, index, spare), take(usage.fields, index), own * take(usage.mass, index), own
    )
    return rows._replace(index=local.reshape(rows.index.shape)), touched, marks


def one_place(
    features: Int[Array, " cells"], marks: Int[Array, " features"]
) -> tuple[Int[Array, " cells"], Int[Array, " features"]]:
    """For each cell, one that all cells of its feature agree on. `marks` is scratch space."""
    marks = marks.at[features].set(jnp.arange(len(features), dtype="i4"), mode="promise_in_bounds")
    return take(marks, features), marks


def sum_repeats(has_rows: Any, gradient: Any, places: Int[Array, " touched"]) -> Any:
    """A feature that several processes list gets its whole gradient in each place, and so one update."""

    def summed(is_table: bool, part: Array) -> Array:
        return take(jax.ops.segment_sum(part, places, len(part)), places) if is_table else part

    return jax.tree.map(summed, has_rows, gradient)


def by_feature(optimizer: optax.GradientTransformation, params: FMParams) -> Any:
    """For each array of the parameters and the optimiser's state, whether it has a row for each feature."""
    doubled = params._replace(linear=jnp.tile(params.linear, 2), factors=jnp.tile(params.factors, (2, 1)))
    small, large = (jax.eval_shape(lambda p: (p, optimizer.init(p)), p) for p in (params, doubled))
    return jax.tree.map(lambda one, two: one.shape[:1] != two.shape[:1], small, large)


def gather(has_rows: Any, whole: Any, features: Int[Array, " touched"]) -> Any:
    return jax.tree.map(lambda is_table, array: take(array, features) if is_table else array, has_rows, whole)


def put_back(has_rows: Any, whole: Any, features: Int[Array, " touched"], part: Any) -> Any:
    def put(is_table: bool, array: Array, rows: Array) -> Array:
        return (
            array.at[features].set(rows, mode="promise_in_bounds", wrap_negative_indices=False)
            if is_table
            else rows
        )

    return jax.tree.map(put, has_rows, whole, part)
