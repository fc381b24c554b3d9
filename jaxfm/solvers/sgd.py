"""Stochastic gradient descent with optax. `step` is one epoch."""

import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import GradientTransformation as Optimizer

from jaxfm.backend import costs
from jaxfm.checks import check_whole
from jaxfm.data.packed import Packed, round_up
from jaxfm.models import FFM, DeepFM, Model, XDeepFM
from jaxfm.models.core import pool_chunk, score_chunk, with_tables
from jaxfm.models.deep import Dropout
from jaxfm.models.fields import Fields, with_fields, without_vocabulary
from jaxfm.models.fm import FM, Pool, join, look_up, pool_table, take, total
from jaxfm.solvers import batching, choices, penalty, rowwise, side, side_penalty
from jaxfm.solvers.batching import Batch, Shard, Spilled
from jaxfm.solvers.penalty import Penalty, Setting, Usage
from jaxfm.solvers.problem import Draw, Figures, Problem, Run, derive_key, filled
from jaxfm.tasks import Binary, Ordinal, Ranking, Regression, Task, ordinal, plain
from jaxfm.tasks.ranking import confidence


@dataclass(frozen=True)
class SGD:
    """Minimises the objective of `ALS`. A step descends a batch's mean of half of it.

    Attributes:
        optimizer: any optax optimiser; by default AdaGrad on each batch's features, and Adam on a network.
        epochs: passes over the rows.
        batch_size: rows in a step; by default about a 200th of them, from 16 to 4,096.
        l2: one penalty, a list or dict with one for each field, an `L2`, or None to learn it.
        patience: with `validation`, stop after this many epochs without a gain, and keep the best.
            None runs every epoch and keeps the last.
        rowwise: apply `optimizer` to each batch's features alone. That is much faster on large tables,
            leaves `sgd` and `adagrad` as they are, makes momentum and Adam lazy, and breaks optimisers
            that look at a whole array or across steps, such as `lamb`, `adafactor` and `MultiSteps`.
        cut: with `patience`, each epoch without a gain multiplies all later steps by this. 1 is no cut.
    """

    optimizer: optax.GradientTransformation | None = None
    epochs: int = 30
    batch_size: int | None = None
    l2: Setting = None
    patience: int | None = 3
    rowwise: bool = False
    cut: float = 0.3

    def __post_init__(self) -> None:
        optional = {name: 1 for name in ("batch_size", "patience") if getattr(self, name) is not None}
        check_whole(self, epochs=1, **optional)
        penalty.check_l2(self)
        if not (isinstance(self.cut, Real) and 0 < self.cut <= 1):
            raise ValueError(f"SGD(cut=) must be above 0 and at most 1, not {self.cut!r}.")
        if self.optimizer is not None and not (
            hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")
        ):
            raise TypeError(
                f"SGD(optimizer=) must be from optax, such as optax.adam(0.01), not {self.optimizer!r}."
            )

    @property
    def steps(self) -> int:
        return self.epochs

    def describe(self) -> str:
        return f"SGD(epochs={self.epochs}, l2={self.l2})"

    def explain_divergence(self, step: int) -> str:
        advice = (
            "scale the columns" if self.optimizer is None else "lower the learning rate of SGD(optimizer=)"
        )
        return f"SGD diverged in epoch {step}: {advice}."

    def prepare(self, problem: Problem) -> Run:
        problem, task = _by_model_fields(problem), plain(problem.task)
        problem = penalty.as_penalised(problem, self.l2)
        if problem.choices:
            problem = replace(problem, weight=problem.weight * confidence(problem.y))
        arguments = problem, self._batch_size(problem), self.rowwise or self.optimizer is None
        shards, batch_size = batching.spill(*arguments) if problem.stream else batching.deal(*arguments)
        model, usage, n_batches = problem.model, penalty.usage(problem), int(shards.n_batches)
        shelf, layout = None, side.lay_out(problem, len(usage.mass))
        if problem.choices and isinstance(task, Ranking):
            shelf = choices.make_shelf(task, problem.choices, problem.weight, n_batches, len(usage.mass))
        batch_weight = filled((), batch_size * problem.total_weight / problem.n_rows)
        data = Data(
            shards if isinstance(shards, Shard) else None,
            filled((), n_batches),
            batch_weight,
            usage,
            layout,
            shelf,
        )

        caution = _caution(problem)
        optimizer, fit = (
            self.optimizer or _default_optimizer(model, task, batch_size, caution),
            side_penalty.init(layout, problem),
        )
        # Gradient steps take longer than ALS to grow the factors that a classification's penalty presses on.
        lenience = caution**1.5, caution**2 * (1 if isinstance(task, Regression) else 4)
        first = penalty.first_penalty(problem, task, usage, self.l2, lenience, fit and fit.centre)
        params = without_vocabulary(problem.first_params())
        sums = jax.jit(optimizer.init)(params)
        if problem.is_warm and self.optimizer is None:
            sums = rowwise.as_if_run(sums, usage, batch_size)
        state = State(params, sums, first, penalty.first_count(problem), fit, filled((), 1))
        settings = model, task, optimizer, self.l2 is None
        epoch = (
            partial(step, *settings)
            if isinstance(shards, Shard)
            else partial(_over_stream, shards, *settings)
        )
        return Run(
            lambda: state,
            epoch,
            data,
            partial(_as_draw, model, problem.model_fields),
            self._slowed,
            _is_settling if self.l2 is None else None,
        )

    def _batch_size(self, problem: Problem) -> int:
        # An FFM's batch must stay in cache.
        row_bytes = 4 * problem.width * problem.matrix.nnz / len(problem.y)
        most = (
            max(round_up(int(costs().chunk_bytes / row_bytes), steps=1), 64)
            if isinstance(problem.model, FFM)
            else 4096
        )
        return min(
            self.batch_size or min(round_up(problem.n_rows // 280, least=16, steps=1), most, 4096),
            problem.n_rows,
        )

    def _slowed(self, state: "State") -> "State":
        return state._replace(rate=filled((), self.cut * float(state.rate)))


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


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def step(
    model: Model,
    task: Task,
    optimizer: Optimizer,
    learns_penalty: bool,
    key: PRNGKeyArray,
    state: State,
    data: Data,
) -> tuple[State, Figures]:
    """One pass over the batches in a random order. Its `loss` is the mean deviance met on the way."""
    assert data.shard is not None
    start_key, key = jax.random.split(key)
    state, sums = _descend(
        model, task, optimizer, key, _begin(model, start_key, state, data), data, data.shard
    )
    return _finish(task, learns_penalty, state, data, sums)


def _over_stream(
    shards: Spilled,
    model: Model,
    task: Task,
    optimizer: Optimizer,
    learns_penalty: bool,
    key: PRNGKeyArray,
    state: State,
    data: Data,
) -> tuple[State, Figures]:
    """`step`, a shard at a time. Each pass overwrites the state before it, so the first is given a copy."""
    state, sums = _begin(model, key, jax.tree.map(jnp.copy, state), data), np.zeros(2)
    for number, shard in enumerate(shards.read(key)):
        state, part = _descend(model, task, optimizer, derive_key(key, number), state, data, shard)
        sums += np.asarray(part)
    return _finish(task, learns_penalty, state, data, sums.astype("f4"))


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _begin(model: Model, key: PRNGKeyArray, state: State, data: Data) -> State:
    def scattered(params: Any) -> Any:
        params = penalty.scatter(key, state.penalty, data.usage, params)
        return (
            params
            if isinstance(model, FM)
            else model.around(jax.random.fold_in(key, 1), params[:3], params.fields)
        )

    return state._replace(params=lax.cond(state.epochs == 0, scattered, lambda params: params, state.params))


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _descend(
    model: Model, task: Task, optimizer: Optimizer, key: PRNGKeyArray, state: State, data: Data, shard: Shard
) -> tuple[State, Float[Array, " 2"]]:
    """A step for each batch. Also returns the sums of the deviance and the curvature."""
    usage, centre, numbers = data.usage, state.side and state.side.centre, jnp.arange(len(shard.batches.y))
    order = jnp.argsort(jnp.where(numbers < shard.n_batches, jax.random.uniform(key, numbers.shape), 2))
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
        batch, contest, own_key = (
            jax.tree.map(lambda part: part[order[number]], shard.batches),
            None,
            jax.random.fold_in(key, number),
        )
        if data.shelf and isinstance(task, Ranking):
            contest = choices.draw_contest(task, data.shelf, batch.ranks, own_key)
            contest = contest._replace(field=take(usage.fields, contest.rows.index))
            if batch.touched:
                rows, more, marks = rowwise.touch(contest.rows, data.shelf.share, usage, marks)
                contest = contest._replace(rows=rows._replace(index=rows.index + len(batch.touched.features)))
                batch = batch._replace(touched=jax.tree.map(jnp.append, batch.touched, more))
        touched, of_batch = batch.touched, partial(objective, batch=batch, contest=contest, key=own_key)
        params, optimizer_state = rowwise.gather(has_rows, whole, touched.features) if touched else whole
        (value, figures), gradient = jax.value_and_grad(of_batch, has_aux=True)(params)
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
        part = moved, optimizer_state
        return (
            rowwise.put_back(has_rows, whole, touched.features, part) if touched else part,
            sums + figures,
            marks,
        )

    start = (
        (state.params, state.optimizer_state),
        jnp.zeros(2, "f4"),
        data.shelf and jnp.zeros_like(usage.fields),
    )
    (params, optimizer_state), sums, _ = lax.fori_loop(0, shard.n_batches, descend, start)
    return state._replace(params=params, optimizer_state=optimizer_state), sums


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _finish(
    task: Task, learns_penalty: bool, state: State, data: Data, sums: Float[Array, " 2"]
) -> tuple[State, Figures]:
    usage, params, prior, fit = data.usage, state.params, state.penalty, state.side
    loss, curvature = sums / usage.total_weight
    if learns_penalty:
        learned = penalty.learn(
            prior,
            params,
            fit and fit.centre,
            usage,
            curvature,
            loss if isinstance(task, Regression) else None,
        )
        prior = jax.tree.map(partial(jnp.where, state.epochs < penalty.FIXED_STEPS), prior, learned)
    if data.side and fit:
        fit, params = side_penalty.refit(data.side, fit, params, prior, usage, curvature)
    # The last step may have overflowed after its loss was taken.
    is_finite = jnp.isfinite(sum(jnp.vdot(part, part) for part in jax.tree.leaves(params)))
    state = state._replace(params=params, penalty=prior, epochs=state.epochs + 1, side=fit)
    return state, {"loss": jnp.where(is_finite, loss, jnp.nan), "rate": state.rate}


def _losses(
    model: Model, task: Task, params: Any, batch: Batch, contest: choices.Contest | None, key: PRNGKeyArray
) -> tuple[Float[Array, " slots"], Float[Array, " slots"]]:
    """Each row's deviance, and the curvature of half of it."""
    dropout = (
        Dropout(model.dropout, jax.random.fold_in(key, 1)) if isinstance(model, DeepFM | XDeepFM) else None
    )
    packed, weights_of = batch.packed, partial(look_up, params)

    def pooled(chunk: Packed) -> Pool:
        is_plain = isinstance(model, FM)
        return (
            join(pool_table(params, chunk.rows), chunk.head)
            if is_plain
            else pool_chunk(params, weights_of, chunk)
        )

    if contest and isinstance(task, Ranking):
        items = pooled(Packed(contest.rows, None, contest.field))
        deviance = choices.contest_deviance(task, params, pooled(packed), items, contest, dropout)
        return deviance, task.choice_curvature(deviance)
    is_wide_fm = isinstance(model, FM) and packed.rows.index.shape[-1] > 2
    score = total(pooled(packed)) if is_wide_fm else score_chunk(params, weights_of, packed, dropout)
    if isinstance(task, Ranking):
        return choices.pair_deviance(score, batch.ranks, key)
    return task.deviance(params.bias, score, batch.y), penalty.derivatives(task, params.bias, score, batch.y)[
        2
    ]


def _is_settling(before: State, after: State) -> bool:
    """The automatic penalty starts weak, so the first epochs may overfit, and the next ones undo that."""
    growth = np.log(np.asarray(after.penalty.flat) / np.asarray(before.penalty.flat))[
        :, -after.params.factors.shape[1] :
    ]
    return bool(after.epochs <= penalty.FIXED_STEPS or growth.mean() > 0.05)


def _caution(problem: Problem) -> float:
    """A row's weights all move at once, so past ten entries each starts smaller and moves less."""
    halvings = max(math.log2((2 * problem.pairs) ** 0.5 / 10), 0) / (
        2 if isinstance(problem.model, FFM) else 1
    )
    return 2 ** (-round(2 * halvings) / 2)  # rounded, so that similar data shares compiled code


def _default_optimizer(model: Model, task: Task, batch_size: int, caution: float) -> Optimizer:
    # Logits run about twice as large as probits and standardised targets. The accumulators start at one
    # row's unit gradient, so that a rare feature's first step follows the size of its error.
    rate = 0.15 if isinstance(task, Ranking) else 0.4 if task == Binary("logit") else 0.2
    tables = rowwise.adagrad(rate * caution**1.25, rate * caution**1.5, batch_size**-2.0)
    return rowwise.with_adam(tables, 1e-3) if isinstance(model, DeepFM | XDeepFM) else tables


def _by_model_fields(problem: Problem) -> Problem:
    """A field-aware model's own fields each have a penalty. One that was split goes by its old name."""
    if problem.model_fields is None:
        return problem
    numbers, parent = problem.model_fields.numbers, np.zeros(problem.model_fields.count, int)
    parent[numbers] = problem.fields
    return replace(problem, fields=numbers, field_names=tuple(problem.field_names[field] for field in parent))


def _as_draw(model: Any, fields: Fields | None, state: State) -> Draw:
    params, hyper = with_fields(state.params, fields), side_penalty.hyper(model, state.side)
    if params.bias.ndim == 0:
        return Draw(params, hyper)
    return Draw(
        params._replace(bias=jnp.zeros((), "f4")), hyper | {"cutpoints": ordinal.cutpoints(params.bias)}
    )
