"""The rows of a ranking: how they are read for a fit, and how a model is judged on them."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jax.sharding import Mesh
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxfm.data.cells import read_ids
from jaxfm.data.columns import Id
from jaxfm.data.encoder import Encoder, as_given, design, design_of_columns
from jaxfm.data.rows import Rows, keep_entries
from jaxfm.data.table import as_vector, column_names, is_table, n_rows, read_columns, split_target
from jaxfm.data.vocabulary import UNSEEN, distinct, vocabulary
from jaxfm.io import Labelled
from jaxfm.solvers.problem import Choices
from jaxfm.tasks import Ranking, metrics
from jaxfm.tasks.target import Target
from jaxfm.workflow.beliefs import batches, summarise
from jaxfm.workflow.catalogue import (
    Catalogue,
    Excluded,
    beside,
    distinct_queries,
    excluding,
    query_design,
    read_exclude,
)
from jaxfm.workflow.fitted import Fitted, ranked_catalogue
from jaxfm.workflow.inputs import counted_rows, is_stream, or_target, read_weights, separate
from jaxfm.workflow.scoring import mean
from jaxfm.workflow.towers import score_blocks

_RARE_REPEATS = 0.01


class RankedRows(NamedTuple):
    X: Any
    target: pa.Array
    name: Hashable
    weight: Float[np.ndarray, " rows"]
    groups: Int[np.ndarray, " rows"] | None


def ranked_rows(task: Ranking, X: Any, y: Any, weights: Any) -> RankedRows:
    """As `counted_rows`. A choice of strength 0 is no choice."""
    if isinstance(weights, str):
        X, weights = split_target(X, weights, "weights")
    qid = X.qid if isinstance(X, Labelled) else None
    if y is None and task.item is not None and not isinstance(X, Labelled):
        y = np.ones(n_rows(X))
    X, target, name = separate(X, y)
    weight = np.ones(len(target)) if weights is None else read_weights(weights, len(target))
    groups = None
    if task.item is None:
        groups = _groups(task, X, qid)[weight > 0]
    else:
        weight = weight * (task.encode(target, Target()) > 0)
    X, target, _, weight = counted_rows(X, target, weight)
    return RankedRows(X, target, name, weight, groups)


def declared_columns(task: Ranking, X: Any, columns: Any) -> Any:
    """`columns`, in which the item or group is an id. History is refused."""
    kinds = columns.values() if isinstance(columns, Mapping) else [columns]
    if any(getattr(kind, "history", ()) for kind in kinds):
        raise ValueError(
            "Ranking takes no Id(history=): what an id occurred with is the very label. Drop history, or add "
            "a column of what came before each row, such as the previous item."
        )
    name = task.group if task.item is None else task.item
    if (
        not is_table(X)
        or not isinstance(columns, Mapping | None)
        or str(name) not in map(str, column_names(X))
    ):
        return columns
    return columns if str(name) in map(str, columns or {}) else {**(columns or {}), name: Id()}


def design_for(fitted: Fitted, X: Any) -> csr_array:
    """`design`, without a warning that a ranking's groups are new, as they usually are."""
    encoder, names = fitted.encoder, list(map(str, fitted.encoder.kinds))
    if not isinstance(fitted.task, Ranking) or str(fitted.task.group) not in names or isinstance(X, Rows):
        return design(encoder, X)
    table, group = as_given(encoder, X), names.index(str(fitted.task.group))
    others = design_of_columns(encoder, table, [at for at in range(len(names)) if at != group])
    return beside(others, design_of_columns(encoder, table, [group], warns=False))


def choices_of(encoder: Encoder, catalogue: Catalogue, matrix: csr_array) -> Choices:
    """Split design rows into their queries and their items."""
    chosen = _items_in(catalogue, matrix)
    if (chosen == UNSEEN).any():
        raise ValueError(
            f"Row {chosen.argmin()} has no {catalogue.name!r}, so it is no choice. Drop such rows."
        )
    queries = keep_entries(matrix, ~catalogue.holds(encoder)[matrix.indices])
    items = keep_entries(catalogue.matrix, catalogue.matrix.indices < encoder.n_features)
    return Choices(queries, chosen, items, catalogue.features)


class Trial(NamedTuple):
    """Held-out choices, by distinct query. An item that the model lacks is numbered past the catalogue."""

    catalogue: Catalogue
    queries: csr_array
    relevant: csr_array
    excluded: Excluded | None

    def figures(self, fitted: Fitted, k: int, mesh: Mesh | None = None) -> dict[str, float]:
        totals: dict[str, float] = {}
        for rows, block in score_blocks(fitted, self.queries, self.catalogue, self.excluded, mesh=mesh):
            scores = np.asarray(block)[: len(rows), : len(self.catalogue.ids)]
            relevant = self.relevant[rows]
            last = max(scores.shape[1] - k, 0)
            least = np.maximum(np.partition(scores, last)[:, last, None], np.finfo("f4").min)
            query, item = np.divmod(np.flatnonzero(scores >= least), scores.shape[1])
            gain = relevant[query, item].astype(float) if len(query) else np.zeros(0)
            owners = relevant.nonzero()[0], np.ones(relevant.nnz)
            found = metrics.ranking_figures(query, scores[query, item], gain, owners, len(rows), k)
            for name, values in found.items():
                totals[name] = totals.get(name, 0) + float(values.sum()) / self.queries.shape[0]
        return totals


class GroupTrial(NamedTuple):
    matrix: csr_array
    gain: Float[np.ndarray, " rows"]
    groups: Int[np.ndarray, " rows"]

    def figures(self, fitted: Fitted, k: int, mesh: Mesh | None = None) -> dict[str, float]:
        score = summarise(fitted, batches(fitted, self.matrix, mesh=mesh), mean)
        relevant = self.groups[self.gain > 0], self.gain[self.gain > 0]
        found = metrics.ranking_figures(self.groups, score, self.gain, relevant, self.groups.max() + 1, k)
        return {name: float(values.mean()) for name, values in found.items()}


def trial(fitted: Fitted, X: Any, y: Any, exclude: Any) -> Trial | GroupTrial:
    """What `evaluate` judges a ranking on."""
    task, encoder = fitted.task, fitted.encoder
    assert isinstance(task, Ranking)
    if is_stream(X):
        raise ValueError("Ranking needs all the rows at once, so it takes no stream.")
    X, target, name, _, groups = ranked_rows(task, X, or_target(fitted, X, y), None)
    if not len(target):
        raise ValueError("There are no rows to evaluate.")
    if groups is not None:
        if exclude is not None:
            raise ValueError("Ranking(group=) ranks the rows that it is given, so it takes no exclude.")
        return GroupTrial(design_for(fitted, X), task.encode(target, Target()).clip(0), groups)
    catalogue = ranked_catalogue(fitted)
    if catalogue.columns and not isinstance(X, Rows):
        cells = read_ids(read_columns(as_given(encoder, X), [catalogue.name])[0], catalogue.name)
        items = catalogue.find(cells)
        items = np.where(items == UNSEEN, len(catalogue.ids) + 1 + vocabulary(cells).find(cells), items)
    else:
        items = _items_in(catalogue, design(encoder, X)) % (len(catalogue.ids) + 1)
    matrix = query_design(encoder, catalogue, X)
    excluded = read_exclude(encoder, catalogue, X, exclude, name)
    first, query = distinct_queries(encoder, catalogue, X, matrix, [excluded.keys] if excluded else [])
    shape = len(first), max(items.max() + 1, len(catalogue.ids))
    relevant = csr_array((np.ones(len(query), bool), (query, items)), shape)
    return Trial(catalogue, matrix[first], relevant, excluded and excluded.take(first))


def without_seen(fitted: Fitted, held_out: Trial, training: Choices) -> Trial:
    """If validation hardly ever repeats an id's training items, those are no candidates for that id."""
    encoder, n_items = fitted.encoder, len(held_out.catalogue.ids)
    query, item = held_out.relevant[:, :n_items].nonzero()
    best, least = None, _RARE_REPEATS * len(query)
    for field in set(fitted.one_hot) - {held_out.catalogue.field}:
        # Each row's id in this field, counted from 1, or 0 if it has none.
        numbers = np.pad(
            (encoder.fields == field) * (1 + np.arange(encoder.n_features)), (0, encoder.n_fields)
        )
        keys, own = (
            (rows @ numbers[: rows.shape[1]]).astype(int) for rows in (held_out.queries, training.queries)
        )
        excluded = excluding(keys, own[own > 0], training.chosen[own > 0], n_items)
        repeats = np.isin(keys[query] * n_items + item, distinct(own * n_items + training.chosen)).sum()
        if excluded.items.nnz and repeats <= least:
            best, least = excluded, repeats
    return held_out._replace(excluded=best)


def _items_in(catalogue: Catalogue, matrix: csr_array) -> Int[np.ndarray, " rows"]:
    number = np.zeros(catalogue.matrix.shape[1])
    number[catalogue.features] = np.arange(len(catalogue.ids)) + 1
    return (matrix @ number[: matrix.shape[1]]).astype(np.int32) - 1


def _groups(task: Ranking, X: Any, qid: Any) -> Int[np.ndarray, " rows"]:
    if qid is not None:
        cells = as_vector(qid)
    elif is_table(X):
        cells = split_target(X, task.group, "group")[1]
    else:
        raise ValueError(
            "A matrix has no column of groups: pass a libsvm file with qid:, as jaxfm.io.read returns it, or "
            "jaxfm.io.Labelled(X, y, qid=groups)."
        )
    ids = read_ids(as_vector(cells), "group")
    if len(ids) != n_rows(X) or ids.null_count:
        raise ValueError(
            f"Each of the {n_rows(X):,} rows needs a group, but only {len(ids) - ids.null_count:,} are given."
        )
    return vocabulary(ids).find(ids).astype(np.int64)
