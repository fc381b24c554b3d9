"""The factors of a ranking's query features, moved by new choices while the items stay as they are."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxfm.models.fm import Pool
from jaxfm.solvers.choices import rival_chances
from jaxfm.solvers.gaussian import matmul
from jaxfm.tasks import Ranking
from jaxfm.tasks.ranking import confidence
from jaxfm.workflow.catalogue import Catalogue
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.journal import Observed
from jaxfm.workflow.towers import tower

_RIVALS, _ROWS, _STEPS = 2048, 32, 20
_FEW_ROWS, _HANDS = 1024, 8  # past that many rows, the rivals are dealt into hands, and a row meets one
Factors = Float[np.ndarray, "features rank"]


class Freedom(NamedTuple):
    """Features that share a prior covariance, a root of it, and their standard deviations along that."""

    members: Int[np.ndarray, " members"]
    root: Float[np.ndarray, "rank k"]
    before: Float[np.ndarray, "members k"]
    after: Float[np.ndarray, "members k"]  # roughly, given the new rows too


def fold_in(
    fitted: Fitted,
    catalogue: Catalogue,
    features: Int[np.ndarray, " features"],
    live: csr_array,
    queries: csr_array,
    chosen: Int[np.ndarray, " rows"],
    rows: Observed,
    freedom: Callable[[], list[Freedom]],
) -> Factors:
    """The new factors of `features`, whose entries in the rows' `queries` are `live`."""
    task = fitted.plain_task
    assert fitted.counts is not None and isinstance(task, Ranking)
    first = fitted.weights_of(features)[0, :, 1:-1]
    popularity = fitted.counts[catalogue.features]

    def pools(items: Int[np.ndarray, " items"]) -> Pool:
        found = tower(fitted, catalogue.matrix[items], len(items))
        return Pool(found.score[:, 0], found.factors[:, 0])

    if task.loss == "squared":
        items, numbers = np.unique(chosen, return_inverse=True)
        met = live.T @ csr_array((rows.weight * confidence(rows.y), numbers, np.arange(len(chosen) + 1)))
        gram = fitted.expectations.gram(catalogue.field)
        return _least_squares(fitted, features, first, csr_array(met), np.asarray(pools(items).factors), gram)
    chance = rival_chances(task, popularity)
    rivals = np.cumsum(chance).searchsorted((np.arange(_RIVALS) + 0.5) / _RIVALS * chance.sum())
    n_hands = 1 if len(chosen) <= _FEW_ROWS else _HANDS
    every = pools(rivals), rivals, (n_hands / (_RIVALS * chance[rivals])).astype("f4")
    hands = jax.device_put([jax.tree.map(itemgetter(np.s_[at::n_hands]), every) for at in range(n_hands)])
    own_parts = pools(chosen), chosen, (rows.weight * confidence(rows.y)).astype("f4")
    sums = tower(fitted, queries, len(chosen)).factors[:, 0]
    return first + _descend(task, live, sums, freedom(), own_parts, hands)


def _least_squares(
    fitted: Fitted,
    features: Int[np.ndarray, " features"],
    first: Factors,
    met: csr_array,
    vectors: Float[np.ndarray, "items rank"],
    gram: Float[np.ndarray, "rank rank"],
) -> Factors:
    """The objective of `ALS`, solved exactly for ids without old rows. `met` sums confidences by item."""
    assert fitted.counts is not None
    field, hyper = fitted.encoder.fields[features[0]], fitted.draws.hyper
    flat, per_row = np.asarray(hyper["penalty"])[0, field]
    identity = np.eye(fitted.model.rank)
    base = np.asarray(hyper["unobserved"])[0] * gram + (flat + 1e-6) * identity
    mean, covariance = (part[0, field] for part in fitted.expectations.partner_moments)
    each = (covariance + np.outer(mean, mean))[1:, 1:] + per_row * identity
    # A newcomer's average stands for many choices, so only what its attributes add to that is a prior.
    is_fresh, moved = fitted.counts[features] == 0, first.copy()
    moved[is_fresh] = np.linalg.solve(
        base, flat * (first[is_fresh] - np.asarray(fitted.newcomer.mean)[0, field, 1:]).T
    ).T
    for at, count in enumerate(fitted.counts[features]):
        own = slice(*met.indptr[at : at + 2])
        partners, weight = vectors[met.indices[own]], met.data[own]
        precision = base + count * each + (partners.T * weight) @ partners + per_row * weight.sum() * identity
        downhill = (weight * (1 - partners @ moved[at])) @ partners - per_row * weight.sum() * moved[at]
        moved[at] += np.linalg.solve(precision, downhill)
    return moved


def _descend(
    task: Ranking,
    live: csr_array,
    pools: Float[np.ndarray, "rows rank"],
    freedom: list[Freedom],
    own: Any,
    hands: list[Any],
) -> Factors:
    """The change root (before ∘ u) that minimises ½ |u|² + the loss of `SGD`. `pools` is each row's Σ v x.

    The search is over u ∘ before / after, in which busy and rare features converge alike.
    """
    # SciPy's optimisers take a fifth of a second to import, which other calls need not pay.
    from scipy.optimize import minimize

    height = _ROWS * len(hands)

    def chunks(values: np.ndarray) -> list[np.ndarray]:
        """Neighbouring rows, which often share a user, go to different chunks and so meet different hands."""
        padded = np.pad(values, [(0, -len(values) % height)] + [(0, 0)] * (values.ndim - 1))
        return list(padded.reshape(height, -1, *values.shape[1:]).swapaxes(0, 1).copy())

    (scores, factors), ids, weight = own
    own_pools = map(Pool._make, zip(chunks(scores), chunks(factors), strict=True))
    given = list(zip(own_pools, chunks(ids), chunks(weight), strict=True))
    shape = live.shape[1], freedom[0].root.shape[1]
    prior = np.empty(shape)
    for members, _, before, after in freedom:
        prior[members] = (after / before) ** 2

    def change(u: np.ndarray) -> Factors:
        steps = np.empty((shape[0], pools.shape[1]))
        for members, root, _, scale in freedom:
            steps[members] = (scale * u.reshape(shape)[members]) @ root.T
        return steps

    def objective(u: np.ndarray) -> tuple[float, np.ndarray]:
        queries = chunks((pools + live @ change(u)).astype("f4"))
        parts = [_loss(chunk, task, *rest, *hand) for chunk, rest, hand in zip(queries, given, cycle(hands))]
        of_rows = np.stack([slope for _, slope in parts], 1).reshape(-1, pools.shape[1])[: len(pools)]
        slopes, gradient, pull = live.T @ of_rows, np.empty(shape), prior.ravel() * u
        for members, root, _, scale in freedom:
            gradient[members] = scale * (slopes[members] @ root)
        return u @ pull / 2 + sum(float(loss) for loss, _ in parts), pull + gradient.ravel()

    options = {"maxiter": _STEPS, "ftol": 1e-5}
    return change(
        minimize(objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options).x
    )


@partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def _loss(
    queries: Array,
    task: Ranking,
    chosen: Pool,
    ids: Array,
    weight: Array,
    rivals: Pool,
    rival_ids: Array,
    stands_for: Array,
) -> Float[Array, ""]:
    own = chosen.own + (queries * chosen.factors).sum(-1)
    others = rivals.own + matmul(queries, rivals.factors.T)
    return weight @ task.choice_deviance(own, others, stands_for, ids[:, None] == rival_ids) / 2
