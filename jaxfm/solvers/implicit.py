"""ALS for a ranking of items by one query id (Hu, Koren and Volinsky 2008). With score = <v_query, v_item>:

    Σ_chosen confidence · (1 − score)² + unobserved · Σ_all score² + Σ penalty · |v|²

The sum over all pairs adds one matrix to every id's Gram matrix, so a sweep costs only the chosen pairs. That
shared part dominates, so one preconditioned step with an exact line search does nearly as well as a solve.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.mesh import on_each_device, over_devices
from jaxfm.models.fm import FMParams, dot, take
from jaxfm.solvers import penalty, side, side_penalty, sweep
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.penalty import Penalty, Setting, Usage
from jaxfm.solvers.plan import Plan, Tiles
from jaxfm.solvers.problem import Draw, Figures, Problem, Run, filled
from jaxfm.tasks.ranking import confidence

SWEEPS = 10  # by default
_RATIO = 25.0  # of the weight on all pairs to that on the chosen ones
Table = Float[Array, "features rank"]


class Data(NamedTuple):
    plan: Plan  # whose values are the confidences
    usage: Usage
    side: side.Layout | None
    unobserved: Float[Array, ""]


class State(NamedTuple):
    params: FMParams
    penalty: Penalty
    sweeps: Int[Array, ""]
    side: side_penalty.SideFit | None


def prepare(problem: Problem, l2: Setting) -> Run:
    pairs, model = _distinct_pairs(problem), problem.model
    usage, params = penalty.usage(pairs), pairs.first_params()
    sizes = np.bincount(pairs.fields, pairs.counts > 0, pairs.n_fields)
    used = sizes[sizes > 0]
    unobserved = _RATIO * pairs.total_weight / used.prod()
    first = penalty.first_penalty(pairs, problem.task, usage, l2)
    if l2 is None:
        # The penalty shrinks each singular value of the normalised matrix of choices by a like amount, and
        # `noise` is the largest that chance alone would give.
        noise = min(np.sqrt(used / problem.total_weight).sum(), 0.6)
        per_row = 2.2 * noise**2 / (1 + _RATIO)
        flat = per_row * unobserved * used.prod() / np.maximum(sizes, 1)[:, None]
        first = first._replace(flat=filled(first.flat.shape, flat), per_row=filled(first.flat.shape, per_row))
    layout, ones = side.lay_out(pairs, len(params.linear)), pairs.matrix
    weighted = csr_array((np.repeat(pairs.weight, 2).astype("f4"), ones.indices, ones.indptr), ones.shape)
    data = Data(sweep.lay_out(replace(pairs, matrix=weighted))[0].plan, usage, layout, filled((), unobserved))
    params = params._replace(bias=filled(()), linear=filled(len(params.linear)))
    state = State(params, first, penalty.first_count(problem), side_penalty.init(layout, pairs))
    settings: dict[str, Any] = {
        "unobserved": data.unobserved,
        "penalty": np.stack([np.asarray(part)[:, -1] for part in first[:2]], 1),
    }
    return Run(
        lambda: state,
        on_each_device(problem.mesh, step),
        data,
        lambda state: Draw(state.params, settings | side_penalty.hyper(model, state.side)),
    )


@jax.jit
def step(key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Figures]:
    """One sweep. Its figures, for each unit of confidence, are those of the state that it was given."""
    plan, usage, layout, unobserved = data
    params = lax.cond(
        state.sweeps == 0, partial(penalty.scatter, key, state.penalty, usage), lambda p: p, state.params
    )
    flat, per_row = (part[:, -1] for part in state.penalty[:2])
    l2, mass = (flat[usage.fields] + per_row[usage.fields] * usage.mass)[:, None], usage.mass[:, None]
    pull = flat[usage.fields, None] * state.side.centre[:, 1:] if state.side else 0

    def visit(stage: Int[Array, ""], carry: tuple[Table, Array]) -> tuple[Table, Array]:
        (factors, loss), field = carry, sweep.pick(plan.stages.field, stage)
        is_own = (usage.fields == field)[:, None] & (mass > 0)
        partners = jnp.where(is_own | (mass == 0), 0, factors)
        shared, typical = (
            matmul(unobserved * partners.T, partners),
            matmul(usage.mass / usage.total_weight * partners.T, partners),
        )
        identity = np.eye(len(shared), dtype="f4")
        axes, gain = _common_axes(shared + flat[field] * identity, typical + per_row[field] * identity)

        own = jnp.where(is_own, factors, 0)
        chosen, squares = _over_chosen(_slope, plan, stage, factors, own)
        everywhere = matmul(own, shared)
        downhill = jnp.where(is_own, pull - chosen - everywhere - l2 * own, 0)
        direction = matmul(matmul(downhill, axes) / (1 + mass * gain), axes.T)
        curvature = _over_chosen(_curvature, plan, stage, factors, direction)
        curvature += dot(direction, matmul(direction, shared) + l2 * direction)
        length = dot(downhill, direction) / (curvature + 1e-30)
        loss = jnp.where(stage == 0, squares.sum() + (own * everywhere).sum(), loss)
        return factors + length[:, None] * direction, loss

    # Stages without rows come after the two that have them.
    factors, loss = lax.fori_loop(0, 2, visit, (params.factors, jnp.zeros((), "f4")))
    size = state.penalty.size(params, usage.fields, usage.mass, state.side and state.side.centre)
    params, fit = params._replace(factors=factors), state.side
    if layout and fit:
        fit, params = side_penalty.refit(layout, fit, params, state.penalty, usage, jnp.ones((), "f4"))
    figures = {"loss": loss / usage.total_weight, "objective": (loss + size) / usage.total_weight}
    return State(params, state.penalty, state.sweeps + 1, fit), figures


def _slope(
    weight: Float[Array, "chunk tile"],
    partners: Float[Array, "chunk tile rank"],
    own: Float[Array, "chunk rank"],
) -> tuple[Array, Array]:
    """Half the gradient of the chosen pairs' loss, and that loss."""
    error = jnp.einsum("ctr,cr->ct", partners, own, precision="highest") - 1
    return jnp.einsum("ctr,ct->cr", partners, weight * error, precision="highest"), dot(weight * error, error)


def _curvature(
    weight: Float[Array, "chunk tile"],
    partners: Float[Array, "chunk tile rank"],
    direction: Float[Array, "chunk rank"],
) -> Array:
    return dot(weight, dot(partners, direction[:, None]) ** 2)


def _over_chosen(
    of_tiles: Callable[[Array, Array, Array], Any],
    plan: Plan,
    stage: Int[Array, ""],
    factors: Table,
    own: Table,
) -> Any:
    """Sum a function of each tile's confidences, partners and row of `own` by the ids of a stage."""

    def add(tiles: Tiles, is_inside: Bool[Array, " chunk"], sums: Any) -> Any:
        assert tiles.partners is not None
        owner, partners = take(plan.order, tiles.position), take(factors, tiles.partners.index[..., 0])
        parts = of_tiles(tiles.value * is_inside[:, None], partners, take(own, owner))
        return jax.tree.map(
            lambda whole, part: whole.at[owner].add(part, mode="promise_in_bounds"), sums, parts
        )

    shapes = jax.eval_shape(of_tiles, own[:, :1], own[:, None], own)
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return over_devices(sweep.over_chunks(plan, *sweep.tiles_of(plan, stage), add, zeros))


def _common_axes(
    base: Float[Array, "rank rank"], each: Float[Array, "rank rank"]
) -> tuple[Float[Array, "rank rank"], Float[Array, " rank"]]:
    """W and g such that (base + n · each)⁻¹ = W diag(1 / (1 + n g)) Wᵀ."""
    squares, turn = jnp.linalg.eigh(base)
    root = turn * lax.rsqrt(jnp.maximum(squares, 1e-6 * squares[-1] + 1e-20))
    gain, turn = jnp.linalg.eigh(matmul(root.T, matmul(each, root)))
    return matmul(root, turn), jnp.maximum(gain, 0)


def _distinct_pairs(problem: Problem) -> Problem:
    """A row for each query and item that met. What the item determines adds nothing to its own weights."""
    assert problem.choices is not None
    queries, chosen, items, features = problem.choices
    shape = len(problem.fields), items.shape[0]
    met = csr_array(((problem.weight * confidence(problem.y)).astype("f4"), (queries.indices, chosen)), shape)
    indices = np.column_stack(
        [np.repeat(np.arange(shape[0], dtype="i4"), np.diff(met.indptr)), features[met.indices].astype("i4")]
    )
    starts = np.arange(0, indices.size + 1, 2)
    matrix = csr_array((np.ones(indices.size, "f4"), indices.ravel(), starts), (met.nnz, shape[0]))
    return replace(problem, matrix=matrix, y=np.ones(met.nnz), weight=met.data.astype(float))
