"""The blocked pass over the features that Gibbs and ALS share.

Given all other features, the score is linear in one feature's weights θ = (w, v), with the design row
h = x · (1, Σ_others v x). So each feature has a small weighted least-squares problem of its own, and the
problems of one colour are independent.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxfm.backend import costs
from jaxfm.data.packed import Packed, in_slots, pack, round_up
from jaxfm.models.fm import FM, FMParams, Pool, join, pool_alone, pool_rows, total
from jaxfm.solvers.plan import Plan, Tiles, make_plan
from jaxfm.solvers.problem import Problem

Carry = TypeVar("Carry")

# Accelerators round matrix products to a few digits unless asked not to.
matmul = partial(jnp.matmul, precision="highest")
_CHECKED = "promise_in_bounds"  # the plan was made on the host
_ROUNDING = 2e-6


class Training(NamedTuple):
    """The training rows on the device, by row and by feature."""

    packed: Packed
    plan: Plan
    y: Float[Array, " slots"]
    weight: Float[Array, " slots"]  # 0 where a slot starts no row


class Working(NamedTuple):
    """The weighted least-squares problem of one sweep. The bias is already taken from the target."""

    target: Float[Array, " slots"]
    weight: Float[Array, " slots"]


class Cache(NamedTuple):
    """Every row's pool, kept where rows are wide, and the parameters that it reflects."""

    pools: Pool
    params: FMParams


class Block(NamedTuple):
    """Some features of one stage. Padding points to the tables' spare last row."""

    number: Int[Array, ""]
    features: Int[Array, " block"]
    is_real: Bool[Array, " block"]


class Evidence(NamedTuple):
    """What the rows say about each feature of a block."""

    gram: Float[Array, "block k k"]  # Σ weight h hᵀ
    gradient: Float[Array, "block k"]  # Σ weight h residual, at the current θ


def lay_out(problem: Problem) -> tuple[Training, Int[np.ndarray, " rows"]]:
    """Also returns the slot of each row."""
    row_cells = max(problem.matrix.nnz / len(problem.y), 1) * (problem.model.rank + 1)
    fitting = round_up(int(costs().chunk_bytes / (4 * row_cells)), steps=1)
    packed, place = pack(problem.matrix, min(fitting, round_up(len(problem.y) // 8, least=256, steps=1)))
    plan = make_plan(packed, problem.fields, problem.model.rank)
    y, weight = (in_slots(values, packed, place) for values in (problem.y, problem.weight))
    return jax.device_put(Training(packed, plan, y, weight)), place


def score_slots(params: FMParams, packed: Packed, plan: Plan) -> tuple[Float[Array, " slots"], Cache | None]:
    """Every slot's score without the bias. Starting each sweep here stops rounding errors from piling up."""

    def chunk(part: Packed) -> tuple[Float[Array, " slots"], Pool | None]:
        pooled = join(pool_rows(params, part.rows), part.head)
        return total(pooled), pooled if plan.tiles.partners is None else None

    scores, pools = jax.tree.map(lambda part: lax.collapse(part, 0, 2), lax.map(chunk, packed))
    return scores, None if pools is None else Cache(pools, params)


def over_blocks(
    plan: Plan, params: FMParams, stage: Int[Array, ""], body: Callable[[Block, Carry], Carry], carry: Carry
) -> Carry:
    """Fold `body` over the blocks of a stage."""
    spare = len(params.linear) - 1

    def visit(number: Int[Array, ""], carry: Carry) -> Carry:
        first, end = plan.first_position[number], plan.first_position[number + 1]
        is_real = first + jnp.arange(plan.block_size) < end
        features = jnp.where(is_real, lax.dynamic_slice_in_dim(plan.order, first, plan.block_size), spare)
        return body(Block(number, features, is_real), carry)

    return lax.fori_loop(plan.first_block[stage], plan.first_block[stage + 1], visit, carry)


def read(model: FM, params: FMParams, block: Block) -> Float[Array, "block k"]:
    """Each feature's θ: its linear weight, if the model has those, and then its factors."""
    factors = take(params.factors, block.features)
    return jnp.column_stack([take(params.linear, block.features), factors]) if model.linear else factors


def write(model: FM, params: FMParams, block: Block, theta: Float[Array, "block k"]) -> FMParams:
    theta = jnp.where(block.is_real[:, None], theta, 0)
    factors = params.factors.at[block.features].set(theta[:, int(model.linear) :], mode=_CHECKED)
    linear = (
        params.linear.at[block.features].set(theta[:, 0], mode=_CHECKED) if model.linear else params.linear
    )
    return params._replace(linear=linear, factors=factors)


def gather_evidence(
    model: FM, plan: Plan, working: Working, params: FMParams, cache: Cache | None, block: Block
) -> Evidence:
    """Sum the block's Gram matrices and gradients over its tiles."""
    size, rank = plan.block_size, model.rank

    def add(tiles: Tiles, is_inside: Bool[Array, " chunk"], sums: tuple[Array, ...]) -> tuple[Array, ...]:
        others = _pool_others(plan, tiles, params, cache)
        # Products at the bare rank, with the intercept's parts beside them, suit vector units best.
        q = lax.optimization_barrier(others.factors)
        weighted = take(working.weight, tiles.slot) * tiles.value
        rest = take(working.target, tiles.slot) - total(Pool(others.own, q))
        margins = jnp.stack([weighted * tiles.value, weighted * rest], axis=1)
        # Without the barrier XLA folds the transpose into a slower product that runs on one thread.
        left = lax.optimization_barrier((q * (weighted * tiles.value)[..., None]).mT)
        parts = matmul(left, q), matmul(margins, q), margins.sum(-1)
        owner = jnp.where(is_inside, tiles.position - plan.first_position[block.number], size)
        return tuple(whole.at[owner].add(part, mode="drop") for whole, part in zip(sums, parts, strict=True))

    zeros = jnp.zeros((size, rank, rank), "f4"), jnp.zeros((size, 2, rank), "f4"), jnp.zeros((size, 2), "f4")
    square, edges, corners = _over_chunks(plan, block.number, block.number + 1, add, zeros)
    gram, moment = square, edges[:, 1]
    if model.linear:
        top, moment = jnp.concatenate([corners[..., None], edges], axis=2).swapaxes(0, 1)
        gram = jnp.concatenate(
            [top[:, None], jnp.concatenate([edges[:, 0, :, None], square], axis=2)], axis=1
        )
    return Evidence(gram, moment - apply(gram, read(model, params, block)))


def apply(matrix: Float[Array, "*batch k k"], vector: Float[Array, "*batch k"]) -> Float[Array, "*batch k"]:
    return (matrix * vector[..., None, :]).sum(-1)


def gaussian_step(
    precision: Float[Array, "*batch k k"],
    gradient: Float[Array, "*batch k"],
    noise: Float[Array, "*batch k"] | float = 0.0,
    overrelaxation: Float[Array, ""] | float = 0.0,
) -> Float[Array, "*batch k"]:
    """The move from θ to a draw from N(θ + A⁻¹ g, A⁻¹), given the log density's gradient g and precision A.

    Without `noise` it is the move to the mean. With overrelaxation ρ < 0 the draw lands on the far side of
    the mean, m + ρ (θ − m) + √(1 − ρ²) ε, which keeps the same distribution (Adler 1981).
    """
    # Float32 sums of many rows can be indefinite at the level of their rounding.
    identity = np.eye(precision.shape[-1], dtype=np.float32)
    lower = lax.linalg.cholesky(precision * (1 + _ROUNDING * identity), symmetrize_input=False)
    solve = partial(lax.linalg.triangular_solve, lower, left_side=True, lower=True)
    whitened = (1 - overrelaxation) * solve(gradient) + jnp.sqrt(1 - overrelaxation**2) * noise
    return solve(whitened, transpose_a=True)


def refresh(plan: Plan, params: FMParams, cache: Cache | None, stage: Int[Array, ""]) -> Cache | None:
    """Bring the pools up to date with a stage's new parameters, touching only that stage's rows."""
    if cache is None:
        return None
    before = cache.params

    def add(tiles: Tiles, is_inside: Bool[Array, " chunk"], pools: Pool) -> Pool:
        tiles = tiles._replace(value=tiles.value * is_inside[:, None])
        return jax.tree.map(
            lambda whole, new, old: whole.at[tiles.slot].add(new - old, mode=_CHECKED),
            *(pools, _pool_own(plan, tiles, params), _pool_own(plan, tiles, before)),
        )

    def copy(block: Block, copied: FMParams) -> FMParams:
        tables = (
            old.at[block.features].set(take(new, block.features), mode=_CHECKED)
            for old, new in zip(copied[1:], params[1:], strict=True)
        )
        return FMParams(copied.bias, *tables)

    pools = _over_chunks(plan, plan.first_block[stage], plan.first_block[stage + 1], add, cache.pools)
    # The barrier orders the copy after the reads above, so that XLA makes it in place.
    pools, before = lax.optimization_barrier((pools, before))
    return Cache(pools, over_blocks(plan, params, stage, copy, before))


def sum_by_feature(plan: Plan, values: Float[Array, " slots"], n_features: int) -> Float[Array, " features"]:
    """Σ x² · value over each feature's rows. Summing tiles first keeps long sums accurate."""
    tiles = plan.tiles
    sums = (take(values, tiles.slot) * tiles.value**2).sum(-1)
    return jax.ops.segment_sum(sums, take(plan.order, tiles.position), n_features)


def _over_chunks(
    plan: Plan,
    first_block: Int[Array, ""],
    end_block: Int[Array, ""],
    body: Callable[[Tiles, Bool[Array, " chunk"], Carry], Carry],
    carry: Carry,
) -> Carry:
    first, end, size = plan.first_tile[first_block], plan.first_tile[end_block], plan.chunk_size

    def visit(number: Int[Array, ""], carry: Carry) -> Carry:
        start = first + number * size
        tiles = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, size), plan.tiles)
        return body(tiles, start + jnp.arange(size) < end, carry)

    return lax.fori_loop(0, lax.div(end - first + size - 1, jnp.int32(size)), visit, carry)


def _pool_others(plan: Plan, tiles: Tiles, params: FMParams, cache: Cache | None) -> Pool:
    """For each entry, the pool of the rest of its row."""
    if cache is None:
        assert tiles.partners is not None
        return pool_rows(params, tiles.partners)
    own = _pool_own(plan, tiles, params)
    return jax.tree.map(lambda whole, part: take(whole, tiles.slot) - part, cache.pools, own)


def _pool_own(plan: Plan, tiles: Tiles, params: FMParams) -> Pool:
    """For each entry, the pool of that entry alone."""
    features = take(plan.order, tiles.position)
    return pool_alone(take(params.linear, features), take(params.factors, features), tiles.value)


def take(table: Array, index: Int[Array, "..."]) -> Array:
    return table.at[index].get(mode=_CHECKED, wrap_negative_indices=False)
