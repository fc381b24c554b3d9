"""The factors of a ranking's query features, moved by new choices while the items stay as they are."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxfm.models.fm import Pool
from jaxfm.solvers.choices import rival_chances
from jaxfm.solvers.gaussian import matmul
from jaxfm.tasks import Ranking
from jaxfm.tasks.ranking import confidence
from jaxfm.workflow.fitted import Fitted

_RIVALS, _ROWS, _STEPS = 2048, 32, 40
Factors = Float[np.ndarray, "features rank"]


def least_squares(
    fitted: Fitted,
    features: Int[np.ndarray, " features"],
    first: Factors,
    met: csr_array,
    items: Pool,
    is_trained: np.ndarray,
) -> Factors:
    """The objective of `ALS`, solved exactly for ids without old rows. `met` sums their strengths by item."""
    assert fitted.counts is not None
    field, hyper, vectors = fitted.encoder.fields[features[0]], fitted.draws.hyper, np.asarray(items.factors)
    (flat, per_row), identity = np.asarray(hyper["penalty"])[0, field], np.eye(fitted.model.rank)
    gram = fitted.remembered("gram", lambda: vectors[is_trained].T @ vectors[is_trained])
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
        partners, weight = vectors[met.indices[own]], confidence(met.data[own])
        precision = base + count * each + (partners.T * weight) @ partners + per_row * weight.sum() * identity
        downhill = (weight * (1 - partners @ moved[at])) @ partners - per_row * weight.sum() * moved[at]
        moved[at] += np.linalg.solve(precision, downhill)
    return moved


def descend(
    task: Ranking,
    live: csr_array,
    pools: Float[np.ndarray, "rows rank"],
    roots: list[tuple[Int[np.ndarray, " members"], Float[np.ndarray, "rank k"]]],
    scale: Float[np.ndarray, "features k"],
    chosen: Int[np.ndarray, " rows"],
    weight: Float[np.ndarray, " rows"],
    items: Pool,
    popularity: Float[np.ndarray, " items"],
) -> Factors:
    """The change root (scale ∘ u) that minimises ½ |u|² + the loss of `SGD`.

    Args:
        live: the rows' entries in the features that move.
        pools: each query's present Σ v x.
        items: each item's own score and factors.
    """
    # SciPy's optimisers take a fifth of a second to import, which other calls need not pay.
    from scipy.optimize import minimize

    chance = rival_chances(task, popularity)
    rivals = np.cumsum(chance).searchsorted((np.arange(_RIVALS) + 0.5) / _RIVALS * chance.sum())
    given = jax.device_put(
        (
            Pool(items.own[rivals], items.factors[rivals]),
            rivals,
            (1 / (_RIVALS * chance[rivals])).astype("f4"),
        )
    )
    spare = (0, -len(chosen) % _ROWS)
    chosen, weight = (np.pad(part, spare).reshape(-1, _ROWS) for part in (chosen, weight.astype("f4")))

    def change(u: np.ndarray) -> Factors:
        steps, scaled = np.empty((len(scale), pools.shape[1])), scale * u.reshape(scale.shape)
        for members, root in roots:
            steps[members] = scaled[members] @ root.T
        return steps

    def objective(u: np.ndarray) -> tuple[float, np.ndarray]:
        queries = (
            np.pad(pools + live @ change(u), [spare, (0, 0)]).astype("f4").reshape(len(chosen), _ROWS, -1)
        )
        parts = [
            _loss(own, task, Pool(items.own[ids], items.factors[ids]), ids, counts, *given)
            for own, ids, counts in zip(queries, chosen, weight, strict=True)
        ]
        slopes, gradient = (
            live.T @ np.vstack([slope for _, slope in parts])[: len(pools)],
            np.empty(scale.shape),
        )
        for members, root in roots:
            gradient[members] = slopes[members] @ root
        return u @ u / 2 + sum(float(loss) for loss, _ in parts), u + (scale * gradient).ravel()

    return change(
        minimize(
            objective,
            np.zeros(scale.size),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _STEPS, "ftol": 1e-5},
        ).x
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
    own, others = (
        chosen.own + (queries * chosen.factors).sum(-1),
        rivals.own + matmul(queries, rivals.factors.T),
    )
    return weight @ task.choice_deviance(own, others, stands_for, ids[:, None] == rival_ids) / 2
