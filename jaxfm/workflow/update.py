"""New rows, ids and attributes, taken in without the old data. docs/updating.md says how well."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.data.encoder import design
from jaxfm.data.growth import Growth, grow
from jaxfm.data.rows import keep_entries
from jaxfm.data.side import SideCode
from jaxfm.data.vocabulary import distinct
from jaxfm.tasks import Binary, Ranking, Regression
from jaxfm.workflow import absorb
from jaxfm.workflow.fitted import Fitted, check_plain, noise_fields, ranked_catalogue
from jaxfm.workflow.fold_in import Freedom, fold_in
from jaxfm.workflow.inputs import counted_rows, or_target, read_rng
from jaxfm.workflow.journal import NO_ROWS, Features, Journal, Observed
from jaxfm.workflow.newcomer import Axes, paired_normals, patterns, prior_draws
from jaxfm.workflow.overlay import Overlay, Weights, stacked, tables
from jaxfm.workflow.ranked import choices_of, ranked_rows

Classes = list[tuple[Int[np.ndarray, " members"], Axes]]


def update(
    fitted: Fitted,
    X: Any = None,
    y: Any = None,
    side: Any = None,
    key: PRNGKeyArray | int = 0,
    *,
    weights: Any = None,
) -> Fitted:
    """A new `Fitted` that has also learned from these rows and attributes. It is approximate.

    Under each draw, a new id gets its posterior given its rows, and a known id weighs its new rows against
    its old ones. The bias and the hyperparameters stay as they are.

    Args:
        fitted: from `fit`, `load` or an earlier update. It is not changed.
        X: new rows, which may hold new ids.
        y: their target, or its column's name; by default the fit's.
        side: attributes of ids that had no training rows: a table, or a dict from column names to tables.
        key: a JAX key or a seed. Successive updates may share one.
        weights: how many times each row counts, or the name of that column.

    Example:
        >>> fitted = jaxfm.fit({"user": ["ann", "bo"], "stars": [5.0, 3.5]}, "stars", task=jaxfm.Regression())
        >>> update(fitted, {"user": ["cy"], "stars": [1.0]}).encoder.names
        ('user=ann', 'user=bo', 'user=cy')
    """
    check_plain(fitted, "update")
    if fitted.counts is None:
        raise ValueError("update needs to know how many rows each id had, which from_params is not told.")
    if X is None and (side is None or y is not None or weights is not None):
        raise ValueError("update needs new rows X, or side alone.")
    task = fitted.task
    if isinstance(task, Ranking) and task.item is None:
        raise ValueError("update does not take Ranking(group=): fit the new rows with start=fitted.")
    rng = read_rng(key, fitted.n_rows or 0, fitted.encoder.n_features) if fitted.is_posterior else None
    if X is not None:
        y = or_target(fitted, X, y)
        X, target, _, weight = (
            ranked_rows(task, X, y, weights)[:4] if isinstance(task, Ranking) else counted_rows(X, y, weights)
        )
        X, encoded = X if len(weight) else None, task.encode(target, fitted.units)
    growth = grow(fitted.encoder, X, side)
    rows = NO_ROWS if X is None else Observed(design(growth.encoder, X), encoded, weight)
    return _learned(_with_features(fitted, growth), growth, rows, fitted.encoder.seen, rng)


def _with_features(fitted: Fitted, growth: Growth) -> Fitted:
    assert fitted.counts is not None
    size, old = growth.encoder.n_features, fitted.encoder.n_features
    overlay = fitted.overlay or Overlay(np.arange(old), {}, Journal(), fitted.expectations)
    keys, counts = np.full(size, -1), np.zeros(size, np.float32)
    keys[growth.positions], counts[growth.positions] = overlay.keys, fitted.counts
    keys[keys < 0] = np.arange(old, size)
    journal = overlay.journal.renumbered(growth.positions, size, growth.encoder.n_fields)
    overlay = overlay._replace(keys=keys, journal=journal)
    return replace(
        fitted,
        encoder=growth.encoder,
        counts=counts,
        overlay=overlay,
        ending=None,
        lookups=fitted.lookups and fitted.lookups.renumbered(growth.positions, growth.encoder),
    )


def _learned(
    fitted: Fitted,
    growth: Growth,
    rows: Observed,
    was_seen: Bool[np.ndarray, " old"],
    rng: np.random.Generator | None,
) -> Fitted:
    """Features whose rows are all at hand begin again from their prior; the others move."""
    assert fitted.counts is not None and fitted.overlay is not None and fitted.n_rows is not None
    encoder = fitted.encoder
    journal = fitted.overlay.journal
    n_rows = fitted.n_rows + len(rows.y)
    is_young, is_fresh = journal.holds_all_rows(fitted.counts), encoder.seen.copy()
    is_fresh[growth.positions] &= ~was_seen
    is_fresh[rows.matrix.indices[rows.matrix.indices < encoder.n_features]] = True
    for side, (earlier, ids) in zip(encoder.sides, growth.news, strict=True):
        features = encoder.firsts[side.column] + ids
        is_fresh[features] = True
        if len(older := features[~is_young[features]]):
            fitted = _with_moved_prior(fitted, older, earlier, rng)
    is_fresh &= is_young
    fitted = _from_prior(fitted, np.flatnonzero(is_fresh), rng)
    every = rows.then(journal.replay(is_fresh, encoder.n_features + encoder.n_fields))
    if fitted.lookups and len(rows.y):
        fitted = replace(fitted, lookups=fitted.lookups.including(encoder, rows.matrix))
    if len(every.y):
        is_ranking = isinstance(fitted.task, Ranking)
        fitted = _with_choices(fitted, every) if is_ranking else _with_rows(fitted, every, rng)
    assert fitted.overlay is not None
    journal = journal.extended(
        rows, np.pad(is_young & np.isin(encoder.fields, fitted.one_hot), (0, encoder.n_fields))
    )
    return replace(fitted, overlay=fitted.overlay._replace(journal=journal), n_rows=n_rows)


def _with_moved_prior(
    fitted: Fitted, features: Features, earlier: SideCode, rng: np.random.Generator | None
) -> Fitted:
    """Trade the ids' prior N(m₀, P₀⁻¹) for N(m, P⁻¹), where A is their precision under the new one:

    θ += A⁻¹ (P (m − θ) − P₀ (m₀ − θ) + N(0, P − P₀))
    """
    number, expected = int(fitted.encoder.fields[features[0]]), fitted.expectations
    side, ids = _side_ids(fitted, number, features)
    theta = stacked(tables(fitted.draws, fitted.overlay, features))
    to_new, to_old = (expected.means(number, each, ids) - theta[..., :-1] for each in (side, earlier))
    for members, axes in _classes(fitted, features):
        for known, some in patterns(earlier, ids[members]):
            own, old = members[some], expected.axes(number, known).inverse
            overlap = old @ axes.root
            pull = to_new[:, own] @ axes.inverse.mT - to_old[:, own] @ old.mT @ overlap
            if rng:
                kept, turn = np.linalg.eigh(overlap.mT @ overlap)
                pull += (paired_normals(rng, *pull.shape) * np.sqrt((1 - kept).clip(0))[:, None]) @ turn.mT
            theta[:, own, :-1] += (
                _variance(fitted, features[own], theta[:, own], axes) * pull
            ) @ axes.root.mT
    return _with_weights(fitted, features, theta)


def _from_prior(fitted: Fitted, fresh: Features, rng: np.random.Generator | None) -> Fitted:
    assert fitted.counts is not None
    fields = fitted.encoder.fields[fresh]
    noisy = noise_fields(fitted.task, fitted.encoder)
    counts = fitted.counts.copy()
    for number in distinct(fields).tolist():
        features = fresh[fields == number]
        theta = prior_draws(fitted.expectations, number, *_side_ids(fitted, number, features), rng)
        noise = np.ones(theta.shape[:2], "f4")
        if rng and number in noisy:
            shape = np.asarray(fitted.draws.hyper["noise_shape"])[:, [noisy.index(number)]]
            noise[:] = rng.gamma(shape, 1 / shape, noise.shape)
        fitted = _with_weights(fitted, features, np.dstack([theta, noise]))
    counts[fresh] = 0
    return replace(fitted, counts=counts)


def _with_rows(fitted: Fitted, rows: Observed, rng: np.random.Generator | None) -> Fitted:
    """Columns past the features are held as they are: unseen ones, and those of `Journal.replay`."""
    assert fitted.counts is not None
    encoder, touched = fitted.encoder, distinct(rows.matrix.indices)
    known, held = np.split(touched, [touched.searchsorted(encoder.n_features)])
    if not len(known):
        raise ValueError("The rows hold only gaps and zeros, so there is no weight for them to change.")
    classes = _classes(fitted, known)
    known = known[np.concatenate([members for members, _ in classes])]
    order = np.append(known, held)
    numbers = np.argsort(order)[touched.searchsorted(rows.matrix.indices)]
    entries = absorb.entries_of(rows.matrix, numbers, len(order))
    theta = fitted.weights_of(order % (encoder.n_features + encoder.n_fields))

    freedom = _freedom(fitted, known, theta, classes)
    targets = _targets(fitted, rows, entries, theta)
    noise = paired_normals(rng, fitted.n_draws, len(rows.y)).T if rng else None
    squares = absorb.absorb(entries, theta, freedom, targets, noise)
    if not np.isfinite(theta).all():
        raise FloatingPointError("The update overflowed float32: check the new rows' values and targets.")

    theta, weight = theta[:, : len(known)], rows.weight[entries.row]
    added, counts = (entries.to_features @ weight)[: len(known)], fitted.counts.copy()
    if rng and fitted.task.noise_by:
        squares = entries.to_features @ (weight[:, None] * squares[entries.row])
        _draw_noise_weights(fitted, known, theta, added, squares.T, rng)
    counts[known] += added
    return replace(_with_weights(fitted, known, theta), counts=counts)


def _freedom(fitted: Fitted, known: Features, theta: Weights, classes: Classes) -> absorb.Freedom:
    """`theta` has the `known` features, class after class, and then those that are held."""
    runs = []
    scale = np.zeros((theta.shape[1], len(theta), classes[0][1].gain.shape[-1]), "f4")
    run = slice(0, 0)
    for members, axes in classes:
        run = slice(run.stop, run.stop + len(members))
        scale[run] = np.sqrt(_variance(fitted, known[run], theta[:, run], axes)).swapaxes(0, 1)
        runs.append((run, axes.root))
    return absorb.Freedom([*runs, (slice(len(known), len(scale)), runs[0][1])], scale)


def _targets(fitted: Fitted, rows: Observed, entries: absorb.Entries, theta: Weights) -> absorb.Targets:
    variance = absorb.noise_factors(entries, theta)
    if isinstance(fitted.task, Regression):
        variance /= _precision(fitted)
    cutpoints = np.asarray(fitted.draws.hyper.get("cutpoints", np.zeros((fitted.n_draws, 1), "f4")))
    bias = np.asarray(fitted.draws.params.bias)
    return absorb.Targets(fitted.plain_task, rows.y, rows.weight, bias, variance, cutpoints)


def _with_choices(fitted: Fitted, rows: Observed) -> Fitted:
    """A ranking's queries learn, and its items stay: one row says too little of an item beside all others."""
    assert fitted.counts is not None and isinstance(fitted.task, Ranking)
    encoder, indices = fitted.encoder, rows.matrix.indices
    catalogue, width = ranked_catalogue(fitted), encoder.n_features + encoder.n_fields
    queries, chosen, *_ = choices_of(encoder, catalogue, rows.renumbered(indices % width, width).matrix)
    live = keep_entries(
        rows.matrix, (indices < encoder.n_features) & ~catalogue.holds(encoder)[indices % width]
    )
    if not len(features := distinct(live.indices)) or not fitted.model.rank:
        return fitted
    live = csr_array(
        (live.data, features.searchsorted(live.indices), live.indptr), (len(chosen), len(features))
    )
    theta, counts = fitted.weights_of(features), fitted.counts.copy()
    counts[features] += rows.weight @ (live != 0)

    later = replace(fitted, counts=counts)

    def freedom() -> list[Freedom]:
        found = []
        for own, axes in _classes(fitted, features):
            before, after = (
                _variance(each, features[own], theta[:, own], axes)[0] for each in (fitted, later)
            )
            found.append(Freedom(own, axes.root[0, 1:], np.sqrt(before), np.sqrt(after)))
        return found

    theta[0, :, 1:-1] = fold_in(fitted, catalogue, features, live, queries, chosen, rows, freedom)
    return _with_weights(later, features, theta)


def _draw_noise_weights(
    fitted: Fitted,
    features: Features,
    theta: Weights,
    added: np.ndarray,
    squares: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """In place. A weight is a Gamma variate over a rate, and new rows add to both."""
    assert fitted.counts is not None
    for column, number in enumerate(noise_fields(fitted.task, fitted.encoder)):
        ids = np.flatnonzero(fitted.encoder.fields[features] == number)
        shape = np.asarray(fitted.draws.hyper["noise_shape"])[:, [column]] + fitted.counts[features[ids]] / 2
        theta[:, ids, -1] *= (shape + rng.gamma(added[ids] / 2, size=shape.shape)) / (
            shape + squares[:, ids] / 2
        )


def _side_ids(fitted: Fitted, number: int, features: Features) -> tuple[SideCode | None, Features]:
    """A field's side information, and the features' numbers within their column."""
    encoder = fitted.encoder
    for side in encoder.sides:
        if encoder.fields[first := encoder.firsts[side.column]] == number:
            return side, features - first
    return None, features


def _classes(fitted: Fitted, features: Features) -> Classes:
    """The features, split into sets that share a prior covariance."""
    fields, classes = fitted.encoder.fields[features], []
    for number in distinct(fields).tolist():
        own = np.flatnonzero(fields == number)
        for known, members in patterns(*_side_ids(fitted, number, features[own])):
            classes.append((own[members], fitted.expectations.axes(number, known)))
    return classes


def _variance(
    fitted: Fitted, features: Features, theta: Weights, axes: Axes
) -> Float[np.ndarray, "draws features k"]:
    """Along each axis, given each feature's rows so far, as if those were average rows of its field."""
    assert fitted.counts is not None
    evidence = _precision(fitted)[:, None] * fitted.counts[features] * theta[..., -1]
    return 1 / (1 + evidence[..., None] * axes.gain[:, None])


def _precision(fitted: Fitted) -> Float[np.ndarray, " draws"]:
    """The mean curvature of a row's loss in its score, from the noise or else from the training loss."""
    if "noise_precision" in fitted.draws.hyper:
        return np.asarray(fitted.draws.hyper["noise_precision"])
    loss = fitted.trace["loss"][-1] if "loss" in fitted.trace else 0.6
    if isinstance(fitted.task, Regression):
        return np.array([1 / max(loss / fitted.units.scale**2, 1e-4)], "f4")
    # A probit's Fisher information is close to its log loss at any rate, and a logit's to a third of it.
    return np.full(fitted.n_draws, min(loss, 0.9) / (3 if fitted.task == Binary("logit") else 1), "f4")


def _with_weights(fitted: Fitted, features: Features, theta: Weights) -> Fitted:
    assert fitted.overlay is not None
    # Copies, as a view would keep all of this update alive for the sake of one feature.
    changed = zip(fitted.overlay.keys[features].tolist(), map(np.copy, theta.swapaxes(0, 1)), strict=True)
    return replace(
        fitted, overlay=fitted.overlay._replace(changed={**fitted.overlay.changed, **dict(changed)})
    )
