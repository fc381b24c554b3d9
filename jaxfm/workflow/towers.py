"""Every query's score of every item, a block of queries at a time.

An FM pools a query's features and an item's apart, so a block is one matrix product, or under a link one
for each draw.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.backend import aligned, costs
from jaxfm.data.packed import round_up
from jaxfm.data.vocabulary import distinct
from jaxfm.mesh import n_local, place, shard
from jaxfm.models.fm import FM
from jaxfm.solvers.gaussian import matmul
from jaxfm.tasks import Ranking, Regression, Task
from jaxfm.tasks.belief import Belief
from jaxfm.workflow.absorb import entries_of, noise_factors, pooled
from jaxfm.workflow.beliefs import batches, has_unseen, summarise
from jaxfm.workflow.catalogue import Catalogue, Excluded, every_pair
from jaxfm.workflow.fitted import Fitted

_HOST_CELLS, _PAIRS = 2**22, 2**18
Block = tuple[Int[np.ndarray, " rows"], Float[Array, "queries items"]]


class Tower(NamedTuple):
    """Some rows' part in a score. Padding scores minus infinity."""

    score: Float[Array, "rows draws"]  # by themselves
    factors: Float[Array, "rows draws rank"]
    noise: Float[Array, "rows draws"]  # their factor on a latent's variance


def score_blocks(
    fitted: Fitted,
    queries: csr_array,
    catalogue: Catalogue,
    excluded: Excluded | None,
    rng: np.random.Generator | None = None,
    mesh: Mesh | None = None,
) -> Iterator[Block]:
    """Some queries' numbers and their scores, which `as_predictions` restores. Both axes are padded.

    With `rng`, each query is scored under one random draw, and its unseen features are drawn too.
    """
    is_whole = catalogue is fitted.catalogue(catalogue.field)
    n_items = len(catalogue.ids)
    # Candidates differ in number from call to call, so they share fewer sizes.
    size = round_up(n_items, least=64, steps=16 if is_whole else 1)
    is_paired = _needs_pairs(fitted, queries, catalogue) & (rng is None or fitted.model_fields is not None)
    drawn = rng.integers(fitted.n_draws, size=len(is_paired)) if rng else np.full(len(is_paired), -1)
    for rows in _runs(np.flatnonzero(is_paired), max(_PAIRS // size, 1)):
        pairs = batches(
            fitted, every_pair(queries[rows], catalogue.matrix), drawn[rows].repeat(n_items), mesh
        )
        found = summarise(fitted, pairs, _pair_means if _is_linked(fitted) else _pair_scores)
        scores = np.full((_height(len(rows), _PAIRS // size), size), -np.inf, "f4")
        scores[: len(rows), :n_items] = found.reshape(len(rows), -1)
        if excluded:
            scores[excluded.mask(rows, scores.shape)] = -np.inf
        yield rows, jax.device_put(scores)
    if is_paired.all():
        return

    def item_tower() -> Tower:
        return place(mesh, tower(fitted, catalogue.matrix, size))

    items = fitted.remembered(("tower", catalogue.field, mesh), item_tower) if is_whole else item_tower()
    task = fitted.plain_task if _is_linked(fitted) else None
    link = place(mesh, fitted.draws.hyper.get("cutpoints")), fitted.units.standard_levels()
    most = min(block_rows(size), round_up(_HOST_CELLS // (fitted.n_draws * (fitted.model.rank + 2)), 16, 1))
    groups = [(np.flatnonzero(~is_paired), slice(0, fitted.n_draws))]
    if rng:
        groups = [(np.flatnonzero(drawn == draw), slice(draw, draw + 1)) for draw in distinct(drawn).tolist()]
    for members, draws in groups:
        height = n_local(mesh) * _height(-(-len(members) // n_local(mesh)), most)
        for rows in _runs(members, height):
            own = tower(fitted, queries[rows], height, draws, rng)
            own.score[:] += np.asarray(fitted.draws.params.bias)[draws]
            mask = excluded and excluded.mask(rows, (height, size))
            if mesh is not None:
                own, mask = shard(mesh, (own, mask))
            with jax.set_mesh(None):
                block = score_block(task, *link, own, items, draws.start, mask)
            yield rows, block


def block_rows(n_items: int) -> int:
    """The most queries that a device scores at a time."""
    return round_up(costs().chunk_bytes // n_items, least=16, steps=1)


def as_predictions(fitted: Fitted, scores: Float[np.ndarray, "queries k"]) -> Float[np.ndarray, "queries k"]:
    """In the target's units, before any clipping."""
    if _has_link(fitted) and not fitted.is_posterior:
        flat = np.pad(scores.ravel(), (0, round_up(scores.size, least=1024, steps=1) - scores.size))
        cutpoints = fitted.draws.hyper.get("cutpoints")
        levels = fitted.units.standard_levels()
        linked = _link(fitted.plain_task, flat[None], 1.0, cutpoints, levels)
        scores = np.where(scores > -np.inf, np.asarray(linked)[: scores.size].reshape(scores.shape), -np.inf)
    return fitted.units.shift + fitted.units.scale * scores.astype(np.float64)


def tower(
    fitted: Fitted,
    matrix: csr_array,
    size: int,
    draws: slice = slice(None),
    rng: np.random.Generator | None = None,
) -> Any:
    """A `Tower` of `size` rows on the host."""
    n_draws, rank = len(range(fitted.n_draws)[draws]), fitted.model.rank
    score, factors, noise = (aligned((size, n_draws, *last)) for last in ((), (rank,), ()))
    score[matrix.shape[0] :], factors[matrix.shape[0] :], noise[:] = -np.inf, 0, 1
    step = max(_HOST_CELLS * matrix.shape[0] // (fitted.n_draws * (rank + 2) * matrix.nnz + 1), 1)
    for first in range(0, matrix.shape[0], step):
        part = matrix[first : first + step] if step < matrix.shape[0] else matrix
        rows = slice(first, first + part.shape[0])
        theta = fitted.weights_of(part.indices, draws)
        if rng:
            unseen = np.flatnonzero(part.indices >= fitted.encoder.n_features)
            theta[0, unseen, :-1] += _newcomer_noise(fitted, draws.start, part.indices[unseen], rng)
        entries = entries_of(part, np.arange(part.nnz), part.nnz)
        score[rows], factors[rows], _ = pooled(entries, theta[..., :-1].swapaxes(0, 1))
        if fitted.task.noise_by:
            noise[rows] = noise_factors(entries, theta)
    if not np.isfinite(score[: matrix.shape[0]]).all():
        raise FloatingPointError("A score overflows: some values are too large for float32.")
    return Tower._make((score, factors, noise))


def _newcomer_noise(
    fitted: Fitted, draw: int, columns: Int[np.ndarray, " n"], rng: np.random.Generator
) -> Float[np.ndarray, "n 1+rank"]:
    fields = columns - fitted.encoder.n_features
    noise = np.zeros((len(columns), fitted.model.rank + 1))
    for field in distinct(fields):
        covariance = np.asarray(fitted.newcomer.covariance)[draw, field]
        is_own = fields == field
        noise[is_own] = rng.multivariate_normal(noise[0] * 0, covariance, is_own.sum(), check_valid="ignore")
    return noise


def _has_link(fitted: Fitted) -> bool:
    return not isinstance(fitted.task, Regression | Ranking)


def _is_linked(fitted: Fitted) -> bool:
    """Whether the link must be applied to every pair. Otherwise it keeps their order, and can wait."""
    return _has_link(fitted) and fitted.is_posterior


def _needs_pairs(fitted: Fitted, queries: csr_array, catalogue: Catalogue) -> Bool[np.ndarray, " queries"]:
    """An unseen feature's doubt flattens a probability, and does not split into a query's and an item's."""
    needs = np.full(queries.shape[0], not isinstance(fitted.model, FM))
    if _is_linked(fitted):
        needs |= has_unseen(fitted, queries) | has_unseen(fitted, catalogue.matrix).any()
    return needs


def _height(count: int, most: int) -> int:
    """One of a few sizes."""
    height = 1
    while height < count:
        height *= 8
    return max(min(height, most), 1)


def _runs(rows: Int[np.ndarray, " rows"], size: int) -> list[Int[np.ndarray, " run"]]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def _pair_scores(task: Task, belief: Belief, y: Array, settings: None) -> Float[Array, " rows"]:
    """Under the draw that `y` names, or where that is −1 under all."""
    return jnp.where(y < 0, belief.score.mean(0), belief.score[y.astype("i4"), jnp.arange(len(y))])


def _pair_means(task: Task, belief: Belief, y: Array, settings: None) -> Float[Array, " rows"]:
    return _pair_scores(task, belief._replace(score=task.mean(belief)), y, None)


@partial(jax.jit, static_argnums=0)
def _link(
    task: Task,
    score: Float[Array, "1 rows"],
    noise: Array,
    cutpoints: Float[Array, "1 cuts"] | None,
    levels: Array,
) -> Float[Array, " rows"]:
    return task.mean(Belief(score, jnp.zeros((), "f4"), noise, cutpoints, levels))[0]


@partial(jax.jit, static_argnums=0)
def score_block(
    task: Task | None,
    cutpoints: Float[Array, "draws cuts"] | None,
    levels: Float[Array, " levels"],
    queries: Tower,
    items: Tower,
    first_draw: Int[Array, ""],
    is_excluded: Bool[Array, "queries items"] | None,
) -> Float[Array, "queries items"]:
    n_draws = queries.score.shape[1]

    def mean_score(first: Array | int, count: int) -> Float[Array, "queries items"]:
        """Of some of the queries' draws. Side by side, they make one product."""
        query = _draws(queries, first, count)
        item = _draws(items, first_draw + first, count)
        pairs = matmul(lax.collapse(query.factors, 1, 3), lax.collapse(item.factors, 1, 3).T)
        return query.score.mean(1)[:, None] + item.score.mean(1) + pairs / count

    def add_linked(draw: Int[Array, ""], total: Float[Array, "queries items"]) -> Array:
        score = mean_score(draw, 1)
        cuts = None if cutpoints is None else cutpoints[first_draw + draw][None]
        noise = jnp.outer(queries.noise[:, draw], items.noise[:, first_draw + draw]).reshape(1, -1)
        linked = _link(task, score.reshape(1, -1), noise, cuts, levels).reshape(score.shape)
        return total + jnp.where(score > -jnp.inf, linked, -jnp.inf) / n_draws

    if task is None:
        scores = mean_score(0, n_draws)
    else:
        scores = lax.fori_loop(
            0, n_draws, add_linked, jnp.zeros((len(queries.score), len(items.score)), "f4")
        )
    return scores if is_excluded is None else jnp.where(is_excluded, -jnp.inf, scores)


def _draws(whole: Tower, first: Array | int, count: int) -> Tower:
    if count == whole.score.shape[1]:
        return whole
    return jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, first, count, axis=1), whole)
