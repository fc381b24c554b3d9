"""Alternating least squares: the Gibbs sampler's conditionals, taking each mean in place of a draw."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxfm.checks import check_whole
from jaxfm.mesh import on_each_device, sum_rows
from jaxfm.models import Model
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import implicit, penalty, side, side_penalty, sweep
from jaxfm.solvers.base import Solver
from jaxfm.solvers.gaussian import draw_gaussian
from jaxfm.solvers.penalty import Penalty, Setting, Usage
from jaxfm.solvers.problem import Draw, Figures, Problem, Run
from jaxfm.solvers.sweep import Block, Cache, Training
from jaxfm.tasks import Binary, Ranking, Regression, Task

# Keeps a step finite where there is no penalty. It is centred on the current weights, so it biases nothing.
_DAMPING = 1e-4


@dataclass(frozen=True)
class ALS(Solver):
    """Minimises Σ weight · deviance + l2 · Σ θ² in standardised units, a set of features at a time.

    Attributes:
        sweeps: passes over the features.
        l2: one penalty, a list or dict with one for each field, an `L2`, or None to learn it.
    """

    sweeps: int = 25
    l2: Setting = None

    def __post_init__(self) -> None:
        check_whole(self, sweeps=1)
        penalty.check_l2(self)

    @classmethod
    def fits(cls, model: Model, task: Task) -> bool:
        if not isinstance(model, FM):
            return False
        if isinstance(task, Ranking):
            return task.item is not None and task.loss in (None, "squared") and model.rank > 0
        return type(task) in (Regression, Binary) and not task.noise_by and task != Binary("logit")

    @property
    def steps(self) -> int:
        return self.sweeps

    def explain_divergence(self, step: int) -> str:
        return f"ALS overflowed float32 by sweep {step}: raise l2 from {self.l2}, or scale the columns."

    def prepare(self, problem: Problem) -> Run:
        if problem.choices:
            return implicit.prepare(problem, self.l2)
        problem = penalty.as_penalised(problem, self.l2)
        model, params, usage = problem.model, problem.first_params(), penalty.usage(problem)
        data = Data(sweep.lay_out(problem)[0], usage, side.lay_out(problem, len(params.linear)))
        task = problem.task if isinstance(problem.task, Binary) else Regression()
        fit = side_penalty.init(data.side, problem)
        first = penalty.first_penalty(problem, task, usage, self.l2, centre=fit and fit.centre)
        state = State(params, first, penalty.first_count(problem), fit)
        bound = on_each_device(problem.mesh, step, model, task, self.l2 is None)
        return Run(
            lambda: state,
            bound,
            data,
            lambda state: Draw(state.params, side_penalty.hyper(model, state.side)),
        )


class Data(NamedTuple):
    training: Training
    usage: Usage
    side: side.Layout | None


class State(NamedTuple):
    params: FMParams
    penalty: Penalty
    sweeps: Int[Array, ""]
    side: side_penalty.SideFit | None


@partial(jax.jit, static_argnums=(0, 1, 2))
def step(
    model: FM, task: Regression | Binary, learns_penalty: bool, key: PRNGKeyArray, state: State, data: Data
) -> tuple[State, Figures]:
    """One sweep. Its figures, each divided by the total weight, are those of the state that it was given."""
    (packed, plan, y, weight), usage, layout = data
    params = lax.cond(
        state.sweeps == 0, partial(penalty.scatter, key, state.penalty, usage), lambda p: p, state.params
    )
    score, _, cache = sweep.score_slots(params, packed, plan)
    deviance, slope, curvature = penalty.derivatives(task, params.bias, score, y)
    loss = sum_rows(weight * deviance) / usage.total_weight
    prior, centre = state.penalty, state.side and state.side.centre
    mean_curvature = sum_rows(weight * curvature) / usage.total_weight
    if learns_penalty:
        dispersion = loss if isinstance(task, Regression) else None
        learned = penalty.learn(prior, params, centre, usage, mean_curvature, dispersion)
        prior = jax.tree.map(partial(jnp.where, state.sweeps < penalty.FIXED_STEPS), prior, learned)
    objective = loss + prior.size(params, usage.fields, usage.mass, centre) / usage.total_weight

    # Neither deviance curves more than a squared error does, so lowering this one lowers them (EM).
    target = score - slope
    shift = sum_rows(weight * -slope) / usage.total_weight if model.bias else 0
    if model.bias and prior.bias is not None:
        pull = prior.bias / usage.total_weight
        objective, shift = objective + pull * params.bias**2, (shift - pull * params.bias) / (1 + pull)
    working = jnp.stack([target - shift, weight], axis=1)

    def solve(block: Block, carry: tuple[FMParams, Cache | None]) -> tuple[FMParams, Cache | None]:
        params, cache = carry
        theta = sweep.read(model, params, block.features)
        gram, moment = sweep.gather_evidence(model, plan, working, params, cache, block)
        fields, free = usage.fields[block.features], slice(int(not model.linear), None)
        l2 = prior.of(fields, usage.mass[block.features])[:, free]
        if centre is not None:
            moment += (prior.flat[fields] * centre[block.features])[:, free]
        precision = gram + np.eye(theta.shape[1], dtype="f4") * (l2[:, None] + _DAMPING)
        solved = draw_gaussian(
            precision, moment + _DAMPING * theta, theta, jnp.zeros((2, 1), "f4"), 0.0, plan.rounding
        )
        return sweep.write(model, params, block, solved), sweep.remember(model, cache, block, theta)

    def visit(stage: Int[Array, ""], carry: tuple[FMParams, Cache | None]) -> tuple[FMParams, Cache | None]:
        params, cache = sweep.over_blocks(plan, carry[0], stage, solve, carry)
        return params, sweep.refresh(plan, params, cache, stage)

    params, _ = lax.fori_loop(0, plan.n_stages, visit, (params, cache))
    params, fit = params._replace(bias=params.bias + shift), state.side
    if layout and fit:
        fit, params = side_penalty.refit(layout, fit, params, prior, usage, mean_curvature)
    return State(params, prior, state.sweeps + 1, fit), {"loss": loss, "objective": objective}
