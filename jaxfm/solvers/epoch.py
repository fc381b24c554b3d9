"""One epoch of stochastic gradient descent, as a pure `step`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import GradientTransformation as Optimizer

from jaxfm.data.packed import Packed
from jaxfm.mesh import replicated
from jaxfm.models import Model
from jaxfm.models.core import pool_chunk, score_chunk, with_tables
from jaxfm.models.deep import Dropout
from jaxfm.models.fm import FM, Pool, join, look_up, pool_table, take, total
from jaxfm.processes import is_shared
from jaxfm.solvers import choices, penalty, rowwise, side, side_penalty
from jaxfm.solvers.batching import Batch, Shard, Spilled
from jaxfm.solvers.penalty import Penalty, Usage
from jaxfm.solvers.problem import Figures, derive_key
from jaxfm.solvers.variates import uniform_at
from jaxfm.tasks import Ordinal, Pointwise, Ranking, Regression, Task


class Settings(NamedTuple):
    """What the compiled code depends on, besides shapes."""

    model: Model
    task: Task
    optimizer: Optimizer
    learns_penalty: bool
    mesh: Mesh | None  # over which each batch's rows are divided; XLA sums the gradients


class Data(NamedTuple):
    shard: Shard | None  # None for a stream
    n_batches: Float[Array, ""]  # in an epoch
    batch_weight: Float[Array, ""]  # of a full batch, on average
    usage: Usage
    side: side.Layout | None
    shelf: choices.Shelf | None


class State(NamedTuple):
    params: Any  # for an ordinal task, `bias` holds the first cut point and the log of each gap
    optimizer_state: Any
    penalty: Penalty
    epochs: Int[Array, ""]
    side: side_penalty.SideFit | None
    rate: Float[Array, ""]  # what is left of the optimiser's steps after the cuts so far


@partial(jax.jit, static_argnums=0)
def step(settings: Settings, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Figures]:
    """One pass over the batches in a random order. Its `loss` is the mean deviance met on the way."""
    assert data.shard is not None
    state, sums = _descend(settings, key, _begin(settings.model, key, state, data), data, data.shard)
    return _finish(settings, state, data, sums)


def over_stream(
    shards: Spilled, settings: Settings, key: PRNGKeyArray, state: State, data: Data
) -> tuple[State, Figures]:
    """`step`, a shard at a time. Each pass overwrites the state before it, so the first is given a copy."""
    state, sums = _begin(settings.model, key, jax.tree.map(jnp.copy, state), data), np.zeros(2)
    for number, shard in enumerate(shards.read(key)):
        state, part = _descend(settings, derive_key(key, number), state, data, shard)
        sums += np.asarray(part)
    return _finish(settings, state, data, sums.astype("f4"))


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _begin(model: Model, key: PRNGKeyArray, state: State, data: Data) -> State:
    def scattered(params: Any) -> Any:
        params = penalty.scatter(key, state.penalty, data.usage, params)
        if isinstance(model, FM):
            return params
        return model.around(jax.random.fold_in(key, 2**32 - 1), params[:3], params.fields)

    return state._replace(params=lax.cond(state.epochs == 0, scattered, lambda params: params, state.params))


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _descend(
    settings: Settings, key: PRNGKeyArray, state: State, data: Data, shard: Shard
) -> tuple[State, Float[Array, " 2"]]:
    """A step for each batch. Also returns the sums of the deviance and the curvature."""
    model, task, optimizer, _, mesh = settings
    usage, centre, numbers = (
        data.usage,
        state.side and state.side.centre,
        jnp.arange(len(shard.batches.y), dtype="u4"),
    )
    order = jnp.argsort(
        jnp.where(numbers.astype("i4") < shard.n_batches, uniform_at(key, 0 * numbers, numbers), 2)
    )
    has_rows = rowwise.by_feature(optimizer, state.params)
    is_free = with_tables(
        jax.tree.map(lambda _: True, state.params),
        (model.bias or isinstance(task, Ordinal), model.linear, True),
    )

    def objective(
        params: Any, batch: Batch, contest: choices.Contest | None, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        params = jax.tree.map(lambda free, part: part if free else lax.stop_gradient(part), is_free, params)
        deviance, curvature = (
            batch.weight @ part for part in _losses(model, task, params, batch, contest, key)
        )
        if touched := batch.touched:
            size = state.penalty.size(
                params,
                touched.field,
                touched.mass,
                None if centre is None else take(centre, touched.features),
                touched.share,
            )
        else:
            size = state.penalty.size(params, usage.fields, usage.mass, centre) / data.n_batches
        if state.penalty.bias is not None:
            size += state.penalty.bias * params.bias**2 * batch.weight.sum() / usage.total_weight
        return (deviance + size) / (2 * data.batch_weight), jnp.stack([deviance, curvature])

    def descend(number: Int[Array, ""], carry: tuple[tuple[Any, Any], Array, Any]) -> tuple:
        whole, sums, marks = carry
        batch = jax.tree.map(lambda part: part[order[number]], shard.batches)
        batch = batch._replace(touched=replicated(mesh, batch.touched))
        contest, own_key = None, jax.random.fold_in(key, number)
        if data.shelf and isinstance(task, Ranking):
            contest = choices.draw_contest(task, data.shelf, replicated(mesh, batch.ranks), own_key)
            contest = contest._replace(field=take(usage.fields, contest.rows.index))
            if batch.touched:
                rows, more, marks = rowwise.touch(contest.rows, data.shelf.share, usage, marks)
                contest = contest._replace(rows=rows._replace(index=rows.index + len(batch.touched.features)))
                batch = batch._replace(touched=jax.tree.map(jnp.append, batch.touched, more))
        touched, of_batch = batch.touched, partial(objective, batch=batch, contest=contest, key=own_key)
        params, optimizer_state = rowwise.gather(has_rows, whole, touched.features) if touched else whole
        (value, figures), gradient = jax.value_and_grad(of_batch, has_aux=True)(params)
        if touched and is_shared(mesh):
            places, marks = rowwise.one_place(touched.features, marks)
            gradient = rowwise.sum_repeats(has_rows[0], gradient, places)
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradient,
            optimizer_state,
            params,
            value=value,
            grad=gradient,
            value_fn=lambda params: of_batch(params)[0],
        )
        moved = jax.tree.map(
            lambda free, old, change: old + state.rate * change if free else old, is_free, params, updates
        )
        part = replicated(mesh, (moved, optimizer_state))
        whole = rowwise.put_back(has_rows, whole, touched.features, part) if touched else part
        return whole, sums + figures, marks

    marks = jnp.zeros_like(usage.fields) if data.shelf or is_shared(mesh) else None
    start = (state.params, state.optimizer_state), jnp.zeros(2, "f4"), marks
    (params, optimizer_state), sums, _ = lax.fori_loop(0, shard.n_batches, descend, start)
    return state._replace(params=params, optimizer_state=optimizer_state), sums


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _finish(settings: Settings, state: State, data: Data, sums: Float[Array, " 2"]) -> tuple[State, Figures]:
    usage, params, prior, fit = data.usage, state.params, state.penalty, state.side
    loss, curvature = sums / usage.total_weight
    if settings.learns_penalty:
        dispersion = loss if isinstance(settings.task, Regression) else None
        learned = penalty.learn(prior, params, fit and fit.centre, usage, curvature, dispersion)
        prior = jax.tree.map(partial(jnp.where, state.epochs < penalty.FIXED_STEPS), prior, learned)
    if data.side and fit:
        fit, params = side_penalty.refit(data.side, fit, params, prior, usage, curvature)
    # The last step may have overflowed after its loss was taken.
    is_finite = jnp.isfinite(sum(jnp.vdot(part, part) for part in jax.tree.leaves(params)))
    state = state._replace(params=params, penalty=prior, epochs=state.epochs + 1, side=fit)
    figures = {"loss": jnp.where(is_finite, loss, jnp.nan), "rate": state.rate}
    return replicated(settings.mesh, (state, figures))


def _losses(
    model: Model, task: Task, params: Any, batch: Batch, contest: choices.Contest | None, key: PRNGKeyArray
) -> tuple[Float[Array, " slots"], Float[Array, " slots"]]:
    """Each row's deviance, and the curvature of half of it."""
    dropout = Dropout(model.dropout, jax.random.fold_in(key, 1)) if model.has_network else None
    packed, weights_of = batch.packed, partial(look_up, params)

    def pooled(chunk: Packed) -> Pool:
        if isinstance(model, FM):
            return join(pool_table(params, chunk.rows), chunk.head)
        return pool_chunk(params, weights_of, chunk)

    if contest and isinstance(task, Ranking):
        items = pooled(Packed(contest.rows, None, contest.field))
        deviance = choices.contest_deviance(task, params, pooled(packed), items, contest, dropout)
        return deviance, task.choice_curvature(deviance)
    is_wide_fm = isinstance(model, FM) and packed.rows.index.shape[-1] > 2
    score = total(pooled(packed)) if is_wide_fm else score_chunk(params, weights_of, packed, dropout)
    if isinstance(task, Ranking):
        return choices.pair_deviance(score, batch.ranks, key)
    assert isinstance(task, Pointwise)
    curvature = penalty.derivatives(task, params.bias, score, batch.y)[2]
    return task.deviance(params.bias, score, batch.y), curvature
