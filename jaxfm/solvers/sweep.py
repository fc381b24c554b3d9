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
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxfm import processes
from jaxfm.backend import costs
from jaxfm.data.packed import Packed, dealt, in_slots, round_up
from jaxfm.mesh import n_local, over_devices, shard
from jaxfm.models.fm import (
    FM,
    FMParams,
    Pool,
    dot,
    join,
    look_up,
    pool_alone,
    pool_rows,
    sum_chunk,
    take,
    total,
)
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.plan import Plan, Tiles, make_plan
from jaxfm.solvers.problem import Problem

Carry = TypeVar("Carry")
# A sweep's least-squares problem: each row's target less the bias, and its weight. Side by side they cost
# one cache miss.
Working = Float[Array, "slots 2"]

_CHECKED = "promise_in_bounds"  # the plan was made on the host


class Training(NamedTuple):
    """The training rows on the device, by row and by feature."""

    packed: Packed
    plan: Plan
    y: Float[Array, " slots"]
    weight: Float[Array, " slots"]  # 0 where a slot starts no row


class Cache(NamedTuple):
    """Every row's pool, kept where rows are wide, and the current stage's weights as it reflects them."""

    pools: Pool
    params: FMParams


class Scored(NamedTuple):
    score: Float[Array, " slots"]  # without the bias
    linear: Float[Array, " slots"]  # Σ w x
    cache: Cache | None


class Block(NamedTuple):
    """Some features of one stage. Padding points to the tables' spare last row."""

    features: Int[Array, " block"]
    is_real: Bool[Array, " block"]
    first_position: Int[Array, ""]
    tiles: tuple[Int[Array, ""], Int[Array, ""]]  # the first, and one past the last


class Evidence(NamedTuple):
    """What the rows say about each feature of a block."""

    gram: Float[Array, "block k k"]  # Σ weight h hᵀ
    moment: Float[Array, "block k"]  # Σ weight h rest: the target less the other features' score


def lay_out(problem: Problem) -> tuple[Training, Callable[[Shaped[np.ndarray, " rows"], str], Array]]:
    """Also returns the function that puts a value for each row in its slot, as a given type."""
    mesh, row_cells = problem.mesh, max(problem.row_length, 1) * (problem.model.rank + 1)
    fitting = round_up(int(costs().chunk_bytes / (4 * row_cells)), steps=1)
    n_devices = 1 if mesh is None else mesh.size
    slots = min(fitting, round_up(max(problem.n_rows // 8, 256) // n_devices, steps=1))
    packed, place = problem.pack(problem.matrix, slots)
    packed, place = dealt(packed, place, n_local(mesh), processes.largest(mesh, len(packed.rows.index)))

    def slotted(values: Shaped[np.ndarray, " rows"], dtype: str = "f4") -> Array:
        return shard(mesh, in_slots(values, packed, place, dtype))  # type: ignore[return-value]

    plan = make_plan(packed, problem.fields, problem.model.rank, mesh)
    return Training(shard(mesh, packed), plan, slotted(problem.y), slotted(problem.weight)), slotted


def score_slots(params: FMParams, packed: Packed, plan: Plan) -> Scored:
    """Starting each sweep here stops rounding errors from piling up."""

    def chunk(part: Packed) -> tuple[Array, Array, Pool | None]:
        if plan.tiles.partners is not None:
            sums = sum_chunk(partial(look_up, params), part)
            return sums.score(), sums.linear, None
        pooled = join(pool_rows(params, part.rows), part.head)
        return (
            total(pooled),
            join(dot(take(params.linear, part.rows.index), part.rows.value), part.head),
            pooled,
        )

    score, linear, pools = jax.tree.map(lambda part: lax.collapse(part, 0, 2), lax.map(chunk, packed))
    return Scored(
        score, linear, None if pools is None else Cache(pools, jax.tree.map(jnp.zeros_like, params))
    )


def over_blocks(
    plan: Plan, params: FMParams, stage: Int[Array, ""], body: Callable[[Block, Carry], Carry], carry: Carry
) -> Carry:
    """Fold `body` over the blocks of a stage."""

    def visit(number: Int[Array, ""], carry: Carry) -> Carry:
        (first, end), tiles = (_pair(starts, number) for starts in (plan.first_position, plan.first_tile))
        return body(Block(*features_from(plan, params, first, end), first, tiles), carry)

    return lax.fori_loop(*_pair(plan.first_block, stage), visit, carry)


def features_from(
    plan: Plan, params: FMParams, first: Int[Array, ""], end: Int[Array, ""]
) -> tuple[Int[Array, " block"], Bool[Array, " block"]]:
    """A block's worth of features from a position on, and which of them come before `end`."""
    is_real = first + jnp.arange(plan.block_size, dtype="i4") < end
    return jnp.where(is_real, _slice(plan.order, first, plan.block_size), len(params.linear) - 1), is_real


def read(model: FM, params: FMParams, features: Int[Array, " block"]) -> Float[Array, "block k"]:
    """Each feature's θ: its linear weight, if the model has those, and then its factors."""
    factors = take(params.factors, features)
    return jnp.column_stack([take(params.linear, features), factors]) if model.linear else factors


def write(model: FM, params: FMParams, block: Block, theta: Float[Array, "block k"]) -> FMParams:
    theta = jnp.where(block.is_real[:, None], theta, 0)
    factors = params.factors.at[block.features].set(
        theta[:, int(model.linear) :], mode=_CHECKED, wrap_negative_indices=False
    )
    linear = (
        params.linear.at[block.features].set(theta[:, 0], mode=_CHECKED, wrap_negative_indices=False)
        if model.linear
        else params.linear
    )
    return params._replace(linear=linear, factors=factors)


def gather_evidence(
    model: FM, plan: Plan, working: Working, params: FMParams, cache: Cache | None, block: Block
) -> Evidence:
    """Sum the block's Gram matrices and moments over its tiles."""
    size, rank = plan.block_size, model.rank

    def add(tiles: Tiles, is_inside: Bool[Array, " chunk"], sums: tuple[Array, ...]) -> tuple[Array, ...]:
        q, scale, others_score = _others(plan, tiles, params, cache)
        target, weight = jnp.unstack(take(working, tiles.slot), axis=-1)
        # Products at the bare rank, with the linear weight's parts beside them, suit vector units best.
        # XLA vectorises a choice, but not a stack.
        margins = jnp.where(
            np.array([[True], [False]]), tiles.value[:, None], (target - others_score)[:, None]
        )
        margins *= (weight * tiles.value * is_inside[:, None])[:, None]
        scaled = margins * scale[:, None]
        # Without the barrier XLA folds the transpose into a slower product that runs on one thread.
        left = lax.optimization_barrier(q.mT) * (scaled[:, :1] * scale[:, None])
        parts = matmul(left, q), matmul(scaled, q), margins.sum(-1)
        # Tiles past the block add zeros. Dropping them by index goes wrong under vmap on a deterministic GPU.
        owner = jnp.where(is_inside, tiles.position - block.first_position, 0)
        return tuple(
            whole.at[owner].add(part, mode=_CHECKED, wrap_negative_indices=False)
            for whole, part in zip(sums, parts, strict=True)
        )

    zeros = tuple(jnp.zeros((size, *shape), "f4") for shape in ((rank, rank), (2, rank), (2,)))
    square, edges, corners = over_devices(over_chunks(plan, *block.tiles, add, zeros))
    if not model.linear:
        return Evidence(square, edges[:, 1])
    edges = jnp.concatenate([corners[..., None], edges], axis=2)
    is_edge = np.arange(rank + 1) == 0
    gram = jnp.where(is_edge, edges[:, 0, :, None], jnp.pad(square, [(0, 0), (1, 0), (1, 0)]))
    return Evidence(jnp.where(is_edge[:, None], edges[:, :1], gram), edges[:, 1])


def remember(model: FM, cache: Cache | None, block: Block, theta: Float[Array, "block k"]) -> Cache | None:
    """Note a block's θ before it changes, for `refresh`."""
    return cache and cache._replace(params=write(model, cache.params, block, theta))


def refresh(plan: Plan, params: FMParams, cache: Cache | None, stage: Int[Array, ""]) -> Cache | None:
    """Bring the pools up to date with a stage's new parameters, touching only that stage's rows."""
    if cache is None:
        return None

    def add(tiles: Tiles, is_inside: Bool[Array, " chunk"], pools: Pool) -> Pool:
        tiles = tiles._replace(value=tiles.value * is_inside[:, None])
        return jax.tree.map(
            lambda whole, new, old: whole.at[tiles.slot].add(
                new - old, mode=_CHECKED, wrap_negative_indices=False
            ),
            *(pools, _pool_own(plan, tiles, params), _pool_own(plan, tiles, cache.params)),
        )

    return cache._replace(pools=over_chunks(plan, *tiles_of(plan, stage), add, cache.pools))


def tiles_of(plan: Plan, stage: Int[Array, ""]) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The first, and one past the last."""
    first, end = (pick(plan.first_tile, block) for block in _pair(plan.first_block, stage))
    return first, end


def sum_by_feature(plan: Plan, values: Float[Array, " slots"], n_features: int) -> Float[Array, " features"]:
    """Σ x² · value over each feature's rows. Summing tiles first keeps long sums accurate."""
    tiles = plan.tiles
    sums = (take(values, tiles.slot) * tiles.value**2).sum(-1)
    return over_devices(jax.ops.segment_sum(sums, take(plan.order, tiles.position), n_features))


def over_chunks(
    plan: Plan,
    first: Int[Array, ""],
    end: Int[Array, ""],
    body: Callable[[Tiles, Bool[Array, " chunk"], Carry], Carry],
    carry: Carry,
) -> Carry:
    size = plan.chunk_size

    def visit(loop: tuple[Int[Array, ""], Carry]) -> tuple[Int[Array, ""], Carry]:
        start, carry = loop
        tiles = jax.tree.map(lambda part: _slice(part, start, size), plan.tiles)
        return start + size, body(tiles, start + jnp.arange(size, dtype="i4") < end, carry)

    return lax.while_loop(lambda loop: loop[0] < end, visit, (first, carry))[1]


def _others(
    plan: Plan, tiles: Tiles, params: FMParams, cache: Cache | None
) -> tuple[Float[Array, "chunk tile rank"], Float[Array, "chunk tile"], Float[Array, "chunk tile"]]:
    """For the rest of each entry's row: its Σ v x as a vector and a scale, and its score."""
    if cache is not None:
        own = _pool_own(plan, tiles, params)
        others = jax.tree.map(lambda whole, part: take(whole, tiles.slot) - part, cache.pools, own)
    else:
        assert tiles.partners is not None
        index, value = tiles.partners
        if index.shape[-1] == 1:  # a lone partner has no pairs of its own, and its factors serve as they are
            linear, factors = look_up(params, index[..., 0])
            return factors, value[..., 0], linear * value[..., 0]
        others = pool_rows(params, tiles.partners)
    return others.factors, jnp.ones_like(others.own), total(others)


def _pool_own(plan: Plan, tiles: Tiles, params: FMParams) -> Pool:
    """For each entry, the pool of that entry alone."""
    features = take(plan.order, tiles.position)
    return pool_alone(take(params.linear, features), take(params.factors, features), tiles.value)


def pick(table: Array, index: Int[Array, ""]) -> Array:
    """`table[index]` without the test for a negative index, as each such test is a kernel to compile."""
    return _slice(table, index, 1)[0]


def _pair(starts: Int[Array, " runs"], run: Int[Array, ""]) -> tuple[Int[Array, ""], Int[Array, ""]]:
    first, end = _slice(starts, run, 2)
    return first, end


def _slice(table: Array, start: Int[Array, ""], size: int) -> Array:
    return lax.dynamic_slice_in_dim(table, start, size, allow_negative_indices=False)
