"""Stochastic gradient descent with optax: its settings and defaults."""

import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import GradientTransformation as Optimizer

from jaxfm.backend import costs
from jaxfm.checks import check_whole
from jaxfm.data.packed import round_up
from jaxfm.models import FFM, FM, Model
from jaxfm.models.fields import Fields, with_fields, without_vocabulary
from jaxfm.solvers import batching, choices, penalty, rowwise, side, side_penalty
from jaxfm.solvers.base import Solver
from jaxfm.solvers.batching import Shard
from jaxfm.solvers.epoch import Data, Settings, State, over_stream, step
from jaxfm.solvers.penalty import Setting
from jaxfm.solvers.problem import Draw, Problem, Run, filled
from jaxfm.tasks import Binary, Ranking, Regression, Task, ordinal
from jaxfm.tasks.ranking import confidence


@dataclass(frozen=True)
class SGD(Solver):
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

    @classmethod
    def fits(cls, model: Model, task: Task) -> bool:
        return not task.noise_by and not (isinstance(task, Ranking) and task.loss == "squared")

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
        problem, task = _by_model_fields(problem), problem.task.plain()
        problem = penalty.as_penalised(problem, self.l2)
        if problem.choices:
            problem = replace(problem, weight=problem.weight * confidence(problem.y))
        arguments = problem, self._batch_size(problem), self.rowwise or self.optimizer is None
        shards, batch_size = batching.spill(*arguments) if problem.stream else batching.deal(*arguments)
        model, usage, n_batches = problem.model, penalty.usage(problem), int(shards.n_batches)
        shelf, layout = None, side.lay_out(problem, len(usage.mass))
        if problem.choices and isinstance(task, Ranking):
            shelf = choices.make_shelf(task, problem, n_batches, len(usage.mass))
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
        optimizer = self.optimizer or _default_optimizer(model, task, batch_size, caution)
        fit = side_penalty.init(layout, problem)
        lenience = _lenience(model, task, caution)
        first = penalty.first_penalty(problem, task, usage, self.l2, lenience, fit and fit.centre)
        params = without_vocabulary(problem.first_params())
        sums = jax.jit(optimizer.init)(params)
        if problem.is_warm and self.optimizer is None:
            sums = rowwise.as_if_run(sums, usage, batch_size)
        state = State(params, sums, first, penalty.first_count(problem), fit, filled((), 1))
        settings = Settings(model, task, optimizer, self.l2 is None, problem.mesh)
        epoch = (
            partial(step, settings) if isinstance(shards, Shard) else partial(over_stream, shards, settings)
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
        size = min(round_up(problem.n_rows // 280, least=16, steps=1), 4096)
        if isinstance(problem.model, FFM):  # whose batch must stay in cache
            row_bytes = 4 * problem.width * max(problem.row_length, 1)
            size = min(size, round_up(int(costs().chunk_bytes / row_bytes), least=64, steps=1))
        return min(self.batch_size or size, problem.n_rows)

    def _slowed(self, state: State) -> State:
        return state._replace(rate=filled((), self.cut * float(state.rate)))


def _is_settling(before: State, after: State) -> bool:
    """The automatic penalty starts weak, so the first epochs may overfit, and the next ones undo that."""
    factors = np.s_[:, -after.params.factors.shape[1] :]
    growth = np.log(np.asarray(after.penalty.flat)[factors] / np.asarray(before.penalty.flat)[factors])
    return bool(after.epochs <= penalty.FIXED_STEPS or growth.mean() > 0.05)


def _caution(problem: Problem) -> float:
    """A row's weights all move at once, so past ten entries each starts smaller and moves less."""
    halvings = max(math.log2((2 * problem.pairs) ** 0.5 / 10), 0)
    if isinstance(problem.model, FFM):
        halvings /= 2
    return 2 ** (-round(2 * halvings) / 2)  # rounded, so that similar data shares compiled code


def _lenience(model: Model, task: Task, caution: float) -> tuple[float, float, float]:
    # Gradient steps take longer than ALS to grow the factors that a classification's penalty presses on.
    factors = caution**2 * (1 if isinstance(task, Regression) else 4)
    # Many factors that each start as large as a few would first fit the noise, and then all be pressed flat.
    share = 32 / max(model.rank, 32) if isinstance(model, FM) and not isinstance(task, Ranking) else 1
    return caution**1.5, factors * share**0.5, share


def _default_optimizer(model: Model, task: Task, batch_size: int, caution: float) -> Optimizer:
    # Logits run about twice as large as probits and standardised targets. The accumulators start at one
    # row's unit gradient, so that a rare feature's first step follows the size of its error.
    rate = 0.15 if isinstance(task, Ranking) else 0.4 if task == Binary("logit") else 0.2
    tables = rowwise.adagrad(rate * caution**1.25, rate * caution**1.5, batch_size**-2.0)
    return rowwise.with_adam(tables, 1e-3) if model.has_network else tables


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
