"""The best items for a query, and the nearest to an item."""

from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Float, Int, PRNGKeyArray

from jaxfm.data.arrow import TEXT, from_numpy, to_numpy
from jaxfm.data.cells import read_ids
from jaxfm.data.columns import Number
from jaxfm.data.packed import round_up
from jaxfm.data.table import as_vector, column_names, is_table, listing
from jaxfm.data.vocabulary import UNSEEN
from jaxfm.mesh import local, read_mesh
from jaxfm.solvers.gaussian import matmul
from jaxfm.workflow.catalogue import Catalogue, chosen_catalogue, query_design, read_exclude
from jaxfm.workflow.fitted import Fitted, check_fitted, check_plain, check_posterior, field_number
from jaxfm.workflow.inputs import read_count, read_rng
from jaxfm.workflow.towers import Block, as_predictions, block_rows, score_blocks, tower

_SIMILAR_DRAWS = 20
Lists = tuple[np.ndarray, Float[np.ndarray, "queries k"]]


def recommend(
    fitted: Fitted,
    queries: Any,
    item: Hashable | None = None,
    k: int = 10,
    exclude: Any = None,
    candidates: Any = None,
    key: PRNGKeyArray | int | None = None,
    *,
    mesh: Mesh | None = None,
) -> Lists:
    """The k items that `predict` would put first for each query, before any clipping, and their scores.

    Both are `[queries, k]`, best first. A list with too few items ends in None, with the score −inf.

    Args:
        fitted: any model with an id column.
        queries: the model's columns, apart from the item's and those that the item determines.
        item: the item column. By default it is that of `Ranking`, or the one id column that `queries` lacks.
        k: the length of each list.
        exclude: a table of the item column and the columns to match queries on, such as past users and items.
        candidates: the ids to choose from, or a table of them and their own columns. By default, all.
        key: turns on Thompson sampling: each query is scored under one random draw of the posterior.
        mesh: devices to divide the queries among.

    Example:
        >>> clicks = {"user": ["ann", "ann", "bo"], "film": ["up", "jaws", "up"]}
        >>> fitted = jaxfm.fit(clicks, task=jaxfm.Ranking(item="film"))
        >>> recommend(fitted, {"user": ["bo"]}, k=2, exclude=clicks)[0].tolist()
        [['jaws', None]]
    """
    encoder, k = check_fitted(fitted).encoder, read_count(k)
    if key is not None:
        check_posterior(fitted, "Thompson sampling")
    catalogue = whole = fitted.catalogue(item_field(fitted, queries, item))
    if candidates is not None:
        catalogue = chosen_catalogue(encoder, whole, candidates)
        added = [str((encoder.column_names or [])[at]) for at in catalogue.columns if at not in whole.columns]
        if both := [name for name in added if is_table(queries) and name in map(str, column_names(queries))]:
            raise ValueError(
                f"Both queries and candidates have the column {listing(both)}: drop it from one."
            )
    matrix = query_design(encoder, catalogue, queries)
    excluded = read_exclude(encoder, catalogue, queries, exclude, fitted.target)
    rng = None if key is None else read_rng(key)
    blocks = score_blocks(fitted, matrix, catalogue, excluded, rng, local(read_mesh(mesh)))
    ids, scores = _best(blocks if len(catalogue.ids) else (), matrix.shape[0], k, catalogue)
    return ids, as_predictions(fitted, scores)


def similar(fitted: Fitted, column: Hashable, ids: Any, k: int = 10) -> Lists:
    """The k other ids of a column that interact most like each of `ids`, and their similarities.

    Factors have no meaning of their own, so a similarity is the correlation of two ids' interactions with
    the rest of a training row, each less the column's average. It leaves out how high an id scores overall.
    """
    if check_plain(fitted, "similar").rank == 0:
        raise ValueError("similar needs factors, and rank 0 has none: fit with FM(rank=1) or more.")
    kinds, k = fitted.encoder.kinds, read_count(k)
    allowed = [
        at
        for at, name in enumerate(fitted.encoder.field_names)
        if not kinds or any(str(own) == name and not isinstance(kind, Number) for own, kind in kinds.items())
    ]
    catalogue = fitted.catalogue(field_number(fitted.encoder, column, "similar", allowed))
    is_one = isinstance(ids, str | Integral)
    cells = read_ids(as_vector([ids] if is_one else ids), column)
    if ((wanted := catalogue.find(cells)) == UNSEEN).any():
        raise ValueError(f"The model has no id {cells[wanted.argmin()].as_py()!r} in the column {column!r}.")
    vectors = fitted.remembered(("directions", catalogue.field), lambda: _directions(fitted, catalogue))
    height = min(round_up(len(wanted), steps=1), block_rows(len(vectors)))

    def blocks() -> Iterable[Block]:
        for rows in np.split(np.arange(len(wanted)), range(height, len(wanted), height)):
            yield rows, _correlations(vectors, np.pad(wanted[rows], (0, height - len(rows))))

    found, scores = _best(blocks(), len(wanted), k, catalogue)
    return found, scores.astype(np.float64)


def item_field(fitted: Fitted, queries: Any, item: Hashable | None) -> int:
    """The field that `recommend` chooses from."""
    encoder = fitted.encoder
    item = getattr(fitted.task, "item", None) if item is None else item
    if item is not None:
        return field_number(encoder, item, "item", fitted.one_hot)
    has = set(map(str, column_names(queries))) if is_table(queries) else set(encoder.field_names)
    names = list(map(str, encoder.kinds))
    for field in fitted.one_hot:
        if encoder.field_names[field] not in has:
            lacking = {at for at, name in enumerate(names) if name not in has}
            if lacking <= set(fitted.catalogue(field).columns):
                return field
    choices = listing([encoder.field_names[field] for field in fitted.one_hot])
    raise ValueError(f"Pass item= to say which id column to recommend from. There are: {choices or 'none'}.")


def _best(blocks: Iterable[Block], n_queries: int, k: int, catalogue: Catalogue) -> Lists:
    places = np.zeros((n_queries, k), np.int32)
    scores = np.full((n_queries, k), -np.inf, np.float32)
    for rows, block in blocks:
        found = min(k, block.shape[1])
        with jax.set_mesh(None):
            best, at = jax.device_get(top_k(block, found))
        scores[rows, :found], places[rows, :found] = best[: len(rows)], at[: len(rows)]
    if np.isnan(scores).any() or np.isposinf(scores).any():
        raise FloatingPointError("A score overflows: some values are too large for float32.")
    return _as_ids(catalogue, places, scores > -np.inf), scores


def _as_ids(catalogue: Catalogue, places: Int[np.ndarray, "queries k"], is_found: np.ndarray) -> np.ndarray:
    if catalogue.ids.type != TEXT and is_found.all():
        return to_numpy(catalogue.ids)[places]
    used, positions = np.unique(places[is_found], return_inverse=True)
    ids = np.full(places.shape, None)
    ids[is_found] = np.array(catalogue.ids.take(from_numpy(used)).to_pylist(), object)[positions]
    return ids


def _directions(fitted: Fitted, catalogue: Catalogue) -> Float[jax.Array, "ids stack"]:
    """Unit vectors whose products are the similarities: some draws side by side, each in its own metric."""
    draws = slice(None, None, -(-fitted.n_draws // _SIMILAR_DRAWS))
    field = catalogue.field
    factors = tower(fitted, catalogue.matrix, len(catalogue.ids), draws).factors.swapaxes(0, 1)
    factors -= factors.mean(1, keepdims=True)
    variances, axes = np.linalg.eigh(fitted.expectations.partner_moments[1][draws, field, 1:, 1:])
    stacked = np.hstack(factors @ (axes * np.sqrt(variances.clip(0))[:, None]).astype("f4"))
    return jax.device_put(stacked / np.maximum(np.linalg.norm(stacked, axis=1, keepdims=True), 1e-30))


@jax.jit
def _correlations(
    vectors: Float[jax.Array, "ids stack"], wanted: Int[jax.Array, " some"]
) -> Float[jax.Array, "some ids"]:
    return matmul(vectors[wanted], vectors.T).clip(-1, 1).at[np.arange(len(wanted)), wanted].set(-np.inf)


top_k = jax.jit(lax.top_k, static_argnums=1)
