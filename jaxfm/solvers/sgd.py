"""Stochastic gradient descent with optax. `step` is one epoch."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfm.checks import check_whole
from jaxfm.data.packed import Packed, in_slots, pack, round_up
from jaxfm.models.fm import FM, FMParams, join, look_up, pool_rows, score_chunk
from jaxfm.solvers import choices, penalty, rowwise, side, side_penalty
from jaxfm.solvers.penalty import L2, Penalty, Usage
from jaxfm.solvers.problem import Draw, Figures, Problem, Run, filled
from jaxfm.solvers.rowwise import Touched
from jaxfm.tasks import Binary, Ordinal, Ranking, Regression, Task, ordinal, plain
from jaxfm.tasks.ranking import confidence


@dataclass(frozen=True)
class SGD:
    """Minimises the objective of `ALS`. A step descends a batch's mean of half of it.

    Attributes:
        optimizer: any optax optimiser; by default AdaGrad, updating only the features in each batch.
        epochs: passes over the rows.
        batch_size: rows in a step; by default about a 200th of them, from 16 to 4,096.
        l2: one penalty, a list or dict with one for each field, or None to learn it.
        patience: with `validation`, stop after this many epochs without a gain, and keep the best.
            None runs every epoch and keeps the last.
        rowwise: apply `optimizer` to each batch's features alone. That is much faster on large tables,
            leaves `sgd` and `adagrad` as they are, makes momentum and Adam lazy, and breaks optimisers
            that look at a whole array or across steps, such as `lamb`, `adafactor` and `MultiSteps`.
    """

    optimizer: optax.GradientTransformation | None = None
    epochs: int = 30
    batch_size: int | None = None
    l2: L2 = None
    patience: int | None = 3
    rowwise: bool = False

    def __post_init__(self) -> None:
        optional = {name: 1 for name in ("batch_size", "patience") if getattr(self, name) is not None}
        check_whole(self, epochs=1, **optional)
        penalty.check_l2(self)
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
        n_rows = len(problem.y)
        if problem.choices:
            problem = replace(problem, weight=problem.weight * confidence(problem.y))
        batch_size = min(self.batch_size or min(round_up(n_rows // 280, least=16, steps=1), 4096), n_rows)
        data, batch_size = _make_data(problem, batch_size, self.rowwise or self.optimizer is None)
        task = plain(problem.task)
        # Logits run about twice as large as probits and standardised targets. The accumulators start at one
        # row's unit gradient, so that a rare feature's first step follows the size of its error.
        rate = 0.4 if task == Binary("logit") else 0.2
        rate = 0.15 if isinstance(task, Ranking) else rate
        optimizer = self.optimizer or rowwise.adagrad(rate, batch_size**-2.0)
        fit = side_penalty.init(data.side, problem)
        # Gradient steps take longer than ALS to grow the factors that a classification's penalty presses on.
        first = penalty.first_penalty(
            problem, task, data.usage, self.l2, 1 if isinstance(task, Regression) else 4, fit and fit.centre
        )
        params = problem.first_params()
        model, sums = problem.model, jax.jit(optimizer.init)(params)
        if problem.is_warm and self.optimizer is None:
            sums = rowwise.as_if_run(sums, data.usage, batch_size)
        state = State(params, sums, first, penalty.first_count(problem), fit)
        bound = partial(step, model, task, optimizer, self.l2 is None)
        return Run(lambda: state, bound, data, partial(_as_draw, model))


class Batch(NamedTuple):
    packed: Packed
    y: Float[Array, "*batches slots"]
    weight: Float[Array, "*batches slots"]
    touched: Touched | None  # None for dense updates
    ranks: Any  # a ranking's chosen item for each slot, or its `Spans`


class Data(NamedTuple):
    batches: Batch
    n_batches: Int[Array, ""]  # the rest is padding
    batch_weight: Float[Array, ""]  # of a full batch, on average
    usage: Usage
    side: side.Layout | None
    shelf: choices.Shelf | None


class State(NamedTuple):
    params: FMParams  # for an ordinal task, `bias` holds the first cut point and the log of each gap
    optimizer_state: Any
    penalty: Penalty
    epochs: Int[Array, ""]
    side: side_penalty.SideFit | None


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def step(
    model: FM,
    task: Task,
    optimizer: optax.GradientTransformation,
    learns_penalty: bool,
    key: PRNGKeyArray,
    state: State,
    data: Data,
) -> tuple[State, Figures]:
    """One pass over the batches in a random order. Its `loss` is the mean deviance met on the way."""
    usage, (start_key, order_key) = data.usage, jax.random.split(key)
    params = lax.cond(
        state.epochs == 0,
        partial(penalty.scatter, start_key, state.penalty, usage),
        lambda p: p,
        state.params,
    )
    numbers = jnp.arange(len(data.batches.y))
    order = jnp.argsort(jnp.where(numbers < data.n_batches, jax.random.uniform(order_key, numbers.shape), 2))
    has_rows = rowwise.by_feature(optimizer, params)
    is_free = FMParams(model.bias or isinstance(task, Ordinal), model.linear, True)  # type: ignore[arg-type]
    centre = state.side and state.side.centre

    def objective(params: FMParams, batch: Batch, drawn: Any) -> tuple[Array, Array]:
        params = jax.tree.map(lambda free, part: part if free else lax.stop_gradient(part), is_free, params)
        deviance, curvature = (batch.weight @ part for part in _losses(task, params, batch, drawn))
        features, share = batch.touched or (slice(None), 1 / data.n_batches)
        own = jax.tree.map(lambda table: table[features], (usage.fields, usage.mass, centre))
        size = (share * state.penalty.size(params, *own)).sum()
        return (deviance + size) / (2 * data.batch_weight), jnp.stack([deviance, curvature])

    def descend(number: Int[Array, ""], carry: tuple[tuple[FMParams, Any], Array, Any]) -> tuple:
        whole, sums, marks = carry
        batch = jax.tree.map(lambda part: part[order[number]], data.batches)
        drawn: Any = jax.random.fold_in(start_key, number) if isinstance(task, Ranking) else None
        if data.shelf and isinstance(task, Ranking):
            drawn = choices.draw_contest(task, data.shelf, batch.ranks, drawn)
            if batch.touched:
                rows, more, marks = rowwise.touch(drawn.rows, data.shelf.share, marks)
                drawn = drawn._replace(rows=rows._replace(index=rows.index + len(batch.touched.features)))
                batch = batch._replace(touched=jax.tree.map(jnp.append, batch.touched, more))
        touched = batch.touched
        params, optimizer_state = rowwise.gather(has_rows, whole, touched.features) if touched else whole
        (value, figures), gradient = jax.value_and_grad(objective, has_aux=True)(params, batch, drawn)
        extras = {
            "value": value,
            "grad": gradient,
            "value_fn": lambda params: objective(params, batch, drawn)[0],
        }
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradient, optimizer_state, params, **extras
        )
        moved = jax.tree.map(
            lambda free, new, old: new if free else old, is_free, optax.apply_updates(params, updates), params
        )
        part = moved, optimizer_state
        return (
            rowwise.put_back(has_rows, whole, touched.features, part) if touched else part,
            sums + figures,
            marks,
        )

    start = (params, state.optimizer_state), jnp.zeros(2, "f4"), data.shelf and jnp.zeros_like(usage.fields)
    (params, optimizer_state), sums, _ = lax.fori_loop(0, data.n_batches, descend, start)
    (loss, curvature), prior = sums / usage.total_weight, state.penalty
    if learns_penalty:
        learned = penalty.learn(
            prior, params, centre, usage, curvature, loss if isinstance(task, Regression) else None
        )
        prior = jax.tree.map(partial(jnp.where, state.epochs < penalty.FIXED_STEPS), prior, learned)
    fit = state.side
    if data.side and fit:
        fit, params = side_penalty.refit(data.side, fit, params, prior, usage, curvature)
    # The last step may have overflowed after its loss was taken.
    loss = jnp.where(jnp.isfinite(optax.tree.norm(params)), loss, jnp.nan)
    return State(params, optimizer_state, prior, state.epochs + 1, fit), {"loss": loss}


def _losses(
    task: Task, params: FMParams, batch: Batch, drawn: Any
) -> tuple[Float[Array, " slots"], Float[Array, " slots"]]:
    """Each row's deviance, and the curvature of half of it. `drawn` is a ranking's contest or key."""
    if isinstance(task, Ranking) and task.item is not None:
        queries = join(pool_rows(params, batch.packed.rows), batch.packed.head)
        deviance = choices.contest_deviance(task, queries, pool_rows(params, drawn.rows), drawn)
        return deviance, task.choice_curvature(deviance)
    score = score_chunk(partial(look_up, params), batch.packed)
    if isinstance(task, Ranking):
        return choices.pair_deviance(score, batch.ranks, drawn)
    return task.deviance(params.bias, score, batch.y), penalty.derivatives(task, params.bias, score, batch.y)[
        2
    ]


def _make_data(problem: Problem, batch_size: int, is_rowwise: bool) -> tuple[Data, int]:
    """Also returns the rows in a typical batch, which rows of uneven length can raise."""
    # Rows are dealt into batches once, since files often come sorted. Each epoch then shuffles the batches.
    order, runs = np.random.default_rng(0).permutation(len(problem.y)), None
    if problem.groups is not None:
        order, runs = choices.group_runs(problem.groups, problem.y)
        batch_size = min(max(batch_size, round_up(8 * len(runs) // (runs[-1] + 1), steps=1)), len(runs))
    packed, place = pack((problem.choices.queries if problem.choices else problem.matrix)[order], batch_size)
    shape = packed.rows.index.shape[:2]
    y, weight = (in_slots(part[order], packed, place).reshape(shape) for part in (problem.y, problem.weight))
    usage, touched, n_batches = penalty.usage(problem), None, place[-1] // y.shape[1] + 1
    if packed.head is not None:
        batch_size = round_up(len(problem.y) // n_batches)
    if is_rowwise:
        row_weight = (
            weight if packed.head is None else np.take_along_axis(weight, np.asarray(packed.head), axis=1)
        )
        rows, touched = rowwise.find_touched(packed.rows, row_weight, np.asarray(usage.mass))
        packed = packed._replace(rows=rows)
    ranks: Any = None
    shelf = None
    if runs is not None:
        ranks, share = choices.find_spans(runs, problem.y[order], place, shape)
        weight = weight * in_slots(share, packed, place).reshape(shape)
    if problem.choices and isinstance(problem.task, Ranking):
        ranks = np.zeros(shape, np.int32)
        ranks.flat[place] = problem.choices.chosen[order]
        shelf = choices.make_shelf(problem.task, problem.choices, problem.weight, n_batches, len(usage.mass))
    batches = Batch(*jax.device_put((packed, y, weight, touched, ranks)))
    batch_weight, layout = (
        filled((), batch_size * problem.weight.mean()),
        side.lay_out(problem, len(usage.mass)),
    )
    return Data(batches, filled((), n_batches, "i4"), batch_weight, usage, layout, shelf), batch_size


def _as_draw(model: FM, state: State) -> Draw:
    params, hyper = state.params, side_penalty.hyper(model, state.side)
    if params.bias.ndim == 0:
        return Draw(params, hyper)
    return Draw(
        params._replace(bias=jnp.zeros((), "f4")), hyper | {"cutpoints": ordinal.cutpoints(params.bias)}
    )
