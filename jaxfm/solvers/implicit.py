"""ALS for a ranking of items by one query id (Hu, Koren and Volinsky 2008). It minimises

    Σ_chosen confidence · (1 − score)² + unobserved · Σ_all score² + Σ penalty · θ²

The sum over all pairs adds the same matrix to every id's Gram matrix, so a sweep costs only the chosen pairs.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import penalty, side, side_penalty, sweep
from jaxfm.solvers.gaussian import draw_gaussian, matmul
from jaxfm.solvers.penalty import L2, Penalty, Usage
from jaxfm.solvers.problem import Draw, Figures, Problem, Run, filled
from jaxfm.solvers.sweep import Block, Training
from jaxfm.tasks.ranking import confidence

K = dict(ratio=5.0, l2=0.4, linear=False, over=0.0)


class Data(NamedTuple):
    training: Training
    usage: Usage
    side: side.Layout | None
    unobserved: Float[Array, ""]


def prepare(problem: Problem, l2: L2) -> Run:
    pairs, model = _distinct_pairs(problem), problem.model
    usage, params = penalty.usage(pairs), pairs.first_params()
    sizes = np.bincount(pairs.fields, pairs.counts > 0, pairs.n_fields)
    used = sizes[sizes > 0]
    unobserved = K["ratio"] * pairs.weight.sum() / used.prod()
    first = penalty.first_penalty(replace(pairs, start=None), problem.task, usage, l2)
    if l2 is None:
        # The share of a singular value of the normalised matrix of choices that chance alone would give.
        noise = np.sqrt(used / len(pairs.y)).sum()
        per_row = K["l2"] * min(noise, 1) / (1 + K["ratio"]) * pairs.weight.mean() ** 0
        flat = per_row * unobserved * used.prod() / np.maximum(sizes, 1)
        first = first._replace(
            flat=filled(first.flat.shape, flat[:, None]), per_row=filled(first.flat.shape, per_row)
        )
    layout = side.lay_out(pairs, len(params.linear))
    data = Data(
        sweep.lay_out(replace(pairs, model=replace(model, linear=model.linear and K["linear"])))[0],
        usage,
        layout,
        filled((), unobserved),
    )
    state = State(params, first, penalty.first_count(problem), side_penalty.init(layout, model))

    def as_draw(state: State) -> Draw:
        own = {
            "unobserved": data.unobserved,
            "penalty": jnp.stack([first.flat[:, -1], first.per_row[:, -1]], 1),
        }
        return Draw(state.params, own | side_penalty.hyper(model, state.side))

    return Run(
        lambda: state,
        partial(step, replace(model, linear=model.linear and K["linear"]), K["over"]),
        data,
        as_draw,
    )


class State(NamedTuple):
    params: FMParams
    penalty: Penalty
    sweeps: Int[Array, ""]
    side: side_penalty.SideFit | None


@partial(jax.jit, static_argnums=0)
def step(model: FM, over, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Figures]:
    (packed, plan, y, weight), usage, layout, unobserved = data
    params = lax.cond(
        state.sweeps == 0, partial(penalty.scatter, key, state.penalty, usage), lambda p: p, state.params
    )
    working, prior, centre = jnp.stack([y, weight], axis=1), state.penalty, state.side and state.side.centre
    free = slice(int(not model.linear), None)

    def visit(stage: Int[Array, ""], params: FMParams) -> FMParams:
        is_partner = (usage.mass > 0) & (usage.fields != sweep.pick(plan.stages.field, stage))
        h = (is_partner[:, None] * jnp.column_stack([jnp.ones_like(params.linear), params.factors]))[:, free]
        scale = unobserved * sweep.pick(plan.stages.has_rows, stage)
        all_gram, all_moment = scale * matmul(h.T, h), -scale * matmul(params.linear, h)

        def solve(block: Block, params: FMParams) -> FMParams:
            theta = sweep.read(model, params, block)
            gram, moment = sweep.gather_evidence(model, plan, working, params, None, block)
            fields = usage.fields[block.features]
            l2 = prior.of(fields, usage.mass[block.features])[:, free]
            if centre is not None:
                moment += (prior.flat[fields] * centre[block.features])[:, free]
            precision = gram + all_gram + np.eye(theta.shape[1], dtype="f4") * (l2[:, None] + 1e-6)
            solved = draw_gaussian(
                precision,
                moment + all_moment,
                theta,
                jnp.zeros((2, 1), "f4"),
                jnp.where(state.sweeps > 1, over, 0),
                plan.rounding,
            )
            return sweep.write(model, params, block, solved)

        return sweep.over_blocks(plan, params, stage, solve, params)

    params, fit = lax.fori_loop(0, plan.n_stages, visit, params), state.side
    if layout and fit:
        fit, params = side_penalty.refit(layout, fit, params, prior, usage, jnp.ones(()))
    return State(params, prior, state.sweeps + 1, fit), {"loss": params.factors[0, 0]}


def _distinct_pairs(problem: Problem) -> Problem:
    """A row for each query and item that met. What the item determines adds nothing to its own weights."""
    assert problem.choices is not None
    queries, chosen, items, features = problem.choices
    shape = len(problem.fields), items.shape[0]
    met = csr_array(((problem.weight * problem.y).astype("f4"), (queries.indices, chosen)), shape)
    indices = np.column_stack(
        [np.repeat(np.arange(shape[0], dtype="i4"), np.diff(met.indptr)), features[met.indices].astype("i4")]
    )
    starts = np.arange(0, indices.size + 1, 2)
    matrix = csr_array((np.ones(indices.size, "f4"), indices.ravel(), starts), (met.nnz, shape[0]))
    return replace(problem, matrix=matrix, y=np.ones(met.nnz), weight=confidence(met.data).astype(float))
