"""Rankings under SGD: which rows share a batch, what else a step draws at random, and the batch's loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfm.data.packed import round_up
from jaxfm.data.rows import Rows, from_csr
from jaxfm.models.fm import FMParams, Pool, dot, take, total
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.problem import Problem
from jaxfm.tasks import Ranking

RIVALS = {"softmax": 128, "bpr": 32}
FEW_RIVALS = 8
PARTNERS = 8  # of each row of a group
RUN = 16  # rows of a group that stay together


class Shelf(NamedTuple):
    """The items, on the device."""

    rows: Rows  # [items, width]
    ends: Float[Array, " items"]  # the cumulative chances of being drawn as a rival
    stands_for: Float[Array, " items"]
    share: Float[Array, " features"]  # of a feature's penalty, for each time that a batch holds it


class Contest(NamedTuple):
    """A batch's chosen items and then its rivals."""

    items: Int[Array, " slots+rivals"]
    rows: Rows
    stands_for: Float[Array, " rivals"]
    field: Int[Array, "slots+rivals width"] | None = None


class Spans(NamedTuple):
    """Where the rows of each row's group lie in its batch, sorted by label: lower, equal, higher."""

    first: Int[Array, "*batches slots"]
    n_lower: Int[Array, "*batches slots"]
    n_equal: Int[Array, "*batches slots"]
    n_other: Int[Array, "*batches slots"]
    slot: Int[Array, "*batches slots"]  # of the batch's nth row


def rival_chances(task: Ranking, popularity: Float[np.ndarray, " items"]) -> Float[np.ndarray, " items"]:
    """Popular items make most of a softmax's sum. Nobody could choose one that has no rows."""
    chance = np.sqrt(popularity, dtype=float) if task.loss == "softmax" else np.sign(popularity, dtype=float)
    return chance / chance.sum()


def make_shelf(task: Ranking, problem: Problem, n_batches: int, size: int) -> Shelf:
    choices = problem.choices
    assert choices is not None
    n_items, n_rivals = choices.items.shape[0], RIVALS[str(task.loss)]
    chance = rival_chances(task, problem.total(np.bincount(choices.chosen, problem.weight, n_items)))
    times = problem.total(np.bincount(choices.chosen, minlength=n_items)) + n_batches * n_rivals * chance
    held = np.bincount(choices.items.indices, np.repeat(times, np.diff(choices.items.indptr)), size)
    spare = (0, round_up(n_items, least=64) - n_items)
    rows = Rows(*(np.pad(part, [spare, (0, 0)]) for part in from_csr(choices.items)))  # type: ignore[arg-type]
    ends = np.pad(np.cumsum(chance), spare, mode="edge")
    floats = ends / ends[-1], np.pad(1 / (n_rivals * chance + 1e-30), spare), 1 / np.maximum(held, 1)
    return jax.device_put(Shelf._make((rows, *(part.astype("f4") for part in floats))))


def draw_contest(task: Ranking, shelf: Shelf, chosen: Int[Array, " slots"], key: PRNGKeyArray) -> Contest:
    """The whole batch shares its rivals, so that their scores are one matrix product."""
    count = RIVALS[str(task.loss)]
    levels = (jnp.arange(count) + jax.random.uniform(key, (count,), "f4")) / count
    rivals = jnp.searchsorted(shelf.ends, levels.clip(1e-9, 1))
    items = jnp.concatenate([chosen, rivals])
    return Contest(
        items, jax.tree.map(lambda part: take(part, items), shelf.rows), take(shelf.stands_for, rivals)
    )


def contest_deviance(
    task: Ranking, params: Any, queries: Pool, items: Pool, contest: Contest, dropout: Any
) -> Float[Array, " slots"]:
    n, ids = len(queries.own), contest.items
    if isinstance(params, FMParams):
        # A query's own terms are the same for every item, so they drop out.
        own = total(items)
        chosen = own[:n] + dot(queries.factors, items.factors[:n])
        rivals = own[n:] + matmul(queries.factors, items.factors[n:].T)
        return task.choice_deviance(chosen, rivals, contest.stands_for, ids[:n, None] == ids[n:])
    # The other models score every pair afresh, so each row meets only a few rivals, from all over the list.
    stride = len(contest.stands_for) // FEW_RIVALS
    met = (np.arange(n)[:, None] % stride + stride * np.arange(FEW_RIVALS)).astype("i4")
    places = np.column_stack([np.arange(n, dtype="i4"), n + met])
    pairs = jax.tree.map(
        lambda query, item: jax.lax.collapse(query[:, None] + item[places], 0, 2), queries, items
    )
    scores = params.total(pairs, dropout).reshape(places.shape)
    return task.choice_deviance(
        scores[:, 0], scores[:, 1:], stride * contest.stands_for[met], ids[:n, None] == ids[n + met]
    )


def group_runs(
    groups: Int[np.ndarray, " rows"], y: Float[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """An order of the rows, and the run of each in that order. Runs are shuffled, and sorted within by label.

    A long group is dealt into several runs that each hold its rarer labels, so that its features take more
    than one step in an epoch.
    """
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(y)), y, groups))
    groups, sizes = groups[order], np.bincount(groups)
    ties = _equal_runs(groups, y[order])[1]
    commonest = np.zeros_like(sizes)
    np.maximum.at(commonest, groups, ties)
    n_runs = np.maximum(np.minimum(sizes // RUN, sizes - commonest), 1)
    runs = rng.permutation(n_runs.sum())[
        (np.cumsum(n_runs) - n_runs)[groups] + np.arange(len(y)) % n_runs[groups]
    ]
    by_run = np.argsort(runs, kind="stable")
    return order[by_run], runs[by_run]


def find_spans(
    runs: Int[np.ndarray, " rows"],
    y: Float[np.ndarray, " rows"],
    place: Int[np.ndarray, " rows"],
    shape: tuple[int, ...],
) -> tuple[Spans, Float[np.ndarray, " rows"]]:
    """Also returns each row's share of its run's pairs, which is 1 on average."""
    batch = place // shape[1]
    batch_first, (first, size), (equal_first, n_equal) = (
        _equal_runs(batch)[0],
        _equal_runs(batch, runs),
        _equal_runs(batch, runs, y),
    )
    n_other = size - n_equal
    if not n_other.any():
        raise ValueError("No group holds two different labels, so there is no order to learn.")
    spans = np.zeros((5, shape[0] * shape[1]), np.int32)
    spans[:4, place] = first - batch_first, equal_first - first, n_equal, n_other
    spans[4, batch * shape[1] + np.arange(len(y)) - batch_first] = place % shape[1]
    return Spans(*spans.reshape(5, *shape)), n_other * size / np.maximum(
        np.bincount(first, n_other)[first], 1
    )


def pair_deviance(
    score: Float[Array, " slots"], spans: Spans, key: PRNGKeyArray
) -> tuple[Float[Array, " slots"], Float[Array, " slots"]]:
    """Twice the logistic loss of each row against some of its group with other labels, and its curvature."""
    levels = (
        np.arange(PARTNERS, dtype="f4")[:, None] + jax.random.uniform(key, score.shape, "f4")
    ) / PARTNERS
    other = jnp.minimum((levels * spans.n_other).astype("i4"), jnp.maximum(spans.n_other - 1, 0))
    is_lower = other < spans.n_lower
    partner = spans.first + jnp.where(is_lower | (spans.n_other == 0), other, other + spans.n_equal)
    margin = jnp.where(is_lower, 1, -1) * (take(score, take(spans.slot, partner)) - score)
    wrong = jax.nn.sigmoid(margin)
    # Each pair is met from both ends.
    return jax.nn.softplus(margin).mean(0), (wrong * (1 - wrong)).mean(0)


def _equal_runs(*keys: np.ndarray) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """The start and length of the run of equal keys around each row."""
    starts = np.flatnonzero(np.append(True, np.any([key[1:] != key[:-1] for key in keys], axis=0)))
    lengths = np.diff(starts, append=len(keys[0]))
    return np.repeat(starts, lengths), np.repeat(lengths, lengths)
