"""Row-wise updates: an optimiser sees only the features that a batch touches."""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxfm.data.packed import round_up
from jaxfm.data.rows import Rows
from jaxfm.models.fm import FMParams
from jaxfm.solvers.penalty import Usage
from jaxfm.solvers.sweep import take


class Touched(NamedTuple):
    """The distinct features of each batch. Padding points to the tables' spare last row."""

    features: Int[Array, "*batches touched"]
    share: Float[
        Array, "*batches touched"
    ]  # of the feature's penalty: this batch's part of its Σ weight · x²


@cache
def adagrad(learning_rate: float, initial_accumulator: float) -> optax.GradientTransformation:
    """AdaGrad with one accumulator for all of a feature's factors, which halves the memory that it moves."""

    def init(params: FMParams) -> FMParams:
        linear = jnp.full_like(params.linear, initial_accumulator)
        return FMParams(jnp.full_like(params.bias, initial_accumulator), linear, linear[:, None])

    def update(
        gradient: FMParams, sums: FMParams, params: FMParams | None = None
    ) -> tuple[FMParams, FMParams]:
        factors = (gradient.factors**2).sum(-1, keepdims=True) / max(gradient.factors.shape[-1], 1)
        sums = jax.tree.map(jnp.add, sums, FMParams(gradient.bias**2, gradient.linear**2, factors))
        return jax.tree.map(
            lambda part, sum: -learning_rate * part * jax.lax.rsqrt(sum), gradient, sums
        ), sums

    return optax.GradientTransformation(init, update)


@jax.jit
def as_if_run(sums: FMParams, usage: Usage, batch_size: int) -> FMParams:
    """About the accumulators of some epochs. Fresh ones would take steps that wreck a good start."""
    epochs = 5 / batch_size**2
    mass = epochs * usage.mass
    return FMParams(
        sums.bias + epochs * usage.total_weight, sums.linear + mass, sums.factors + 0.05 * mass[:, None]
    )


def find_touched(
    rows: Rows, weight: Float[np.ndarray, "batches slots"], mass: Float[np.ndarray, " features"]
) -> tuple[Rows, Touched]:
    """Each batch's distinct features, and its rows with indexes into those."""
    n_batches, spare = len(weight), len(mass) - 1
    index = np.where(rows.value != 0, rows.index, spare).reshape(n_batches, -1)
    # Sorting (feature, cell) as one integer is several times faster than an argsort.
    keys = index.astype(np.int64) << 32 | np.arange(index.shape[1])
    keys.sort(axis=1)
    ordered, cells = (keys >> 32).astype(np.int32), keys.astype(np.int32)
    place = np.cumsum(np.diff(ordered, axis=1, prepend=ordered[:, :1]) != 0, axis=1, dtype=np.int32)
    size = round_up(place.max() + 1, steps=8)
    features, batch = np.full((n_batches, size), spare, np.int32), np.arange(n_batches)[:, None]
    features[batch, place], index[batch, cells] = ordered, place
    masses = np.bincount(
        (index + batch * size).ravel(), (rows.value**2 * weight[..., None]).ravel(), features.size
    )
    share = masses.reshape(features.shape) / np.maximum(mass[features], 1e-30)
    local, *touched = jax.device_put((index.reshape(rows.index.shape), features, share.astype(np.float32)))
    return rows._replace(index=local), Touched(*touched)


def touch(
    rows: Rows, share: Float[Array, " features"], marks: Int[Array, " features"]
) -> tuple[Rows, Touched, Int[Array, " features"]]:
    """`find_touched` on the device, for rows that a step draws itself. `marks` is scratch space.

    Each feature is marked with one of its cells, and its other cells point to the spare row.
    """
    index, spare = jnp.where(rows.value != 0, rows.index, len(marks) - 1).ravel(), len(marks) - 1
    cells = jnp.arange(len(index), dtype="i4")
    marks = marks.at[index].set(cells, mode="promise_in_bounds")
    local = take(marks, index)
    touched = Touched(
        jnp.where(local == cells, index, spare), jnp.zeros(len(index), "f4").at[local].add(take(share, index))
    )
    return rows._replace(index=local.reshape(rows.index.shape)), touched, marks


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
