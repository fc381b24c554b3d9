"""`update`. Most models here are made by hand, so that their exact posteriors are known."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sided
import tiny
from scipy import sparse, stats
from sided import SMALL, reloaded, rmse

import jaxfm
from jaxfm import Binary, Ordinal, Regression, update
from jaxfm.data.encoder import to_state
from jaxfm.workflow.journal import MOST_ROWS_OF_AN_ID

pytestmark = pytest.mark.filterwarnings("ignore:Most of column")
slow = partial(pytest.param, marks=pytest.mark.slow)

TABLE = {"user": list("bdfhjl"), "item": list("uvwxyz")}
CUTS, FIRM = np.array([-0.6, 0.1, 0.9]), 1e9  # A feature with so many rows does not move.
ORDINAL = Ordinal(labels=[0, 1, 2, 3])
ROWS, TARGET = {"user": ["c"] * 6, "item": list("uvwxuv")}, np.array([1.2, -0.4, 0.8, 2.0, 1.0, 0.1])


def by_hand(task=None, coder=None, rank=2, linear=True, copies=20, counts=FIRM):
    """A posterior of two draws, each `copies` times over. With no copies it is a point estimate."""
    task, coder, rng = task or Regression(), coder or jaxfm.encoder(TABLE), np.random.default_rng(0)
    n, k = coder.n_features, rank + linear
    root = np.eye(k) * 1.5 + 0.3 * rng.normal(size=(2, coder.n_fields, k, k))
    sites = {
        "bias": np.array([0.2, -0.1]),
        "linear": 0.5 * rng.normal(size=(2, n)) * linear,
        "factors": 0.6 * rng.normal(size=(2, n, rank)) + 0.2,
        "field_mean": np.zeros(root.shape[:3]),
        "field_precision": root @ root.mT,
    }
    if isinstance(task, Regression):
        sites["noise_precision"] = np.array([4.0, 2.0])
    if isinstance(task, Ordinal):
        sites["cutpoints"] = np.tile(CUTS, (2, 1))
    if task.noise_by:
        sites |= {"noise_shape": np.full((2, 1), 3.0), "noise_weights": np.ones((2, n))}
    sites = {name: np.repeat(part, copies, axis=0) if copies else part[0] for name, part in sites.items()}
    fitted = jaxfm.from_params(sites, coder, task)
    return replace(fitted, counts=np.float32(counts) * coder.seen, n_rows=100)


def weights_of(fitted, name):
    at, (_, linear, factors) = fitted.encoder.names.index(name), map(np.asarray, fitted.params)
    return np.column_stack([linear[:, at], factors[:, at]])


def new_user(fitted, draw, items):
    """Under one draw: a new user's prior mean and covariance, and the offset and design of their scores."""
    theta = {name: weights_of(fitted, name)[draw].astype(float) for name in fitted.encoder.names}
    free = slice(int(not fitted.model.linear), None)
    mean = np.mean([theta[f"user={user}"] for user in TABLE["user"]], axis=0)[free]
    covariance = np.linalg.inv(np.asarray(fitted.hyper["field_precision"])[draw, 0]) * (1 + 1 / 6)
    rated = np.array([theta[f"item={item}"] for item in items])
    offset = np.asarray(fitted.params.bias)[draw] + rated[:, 0]
    return mean, covariance, offset, np.column_stack([np.ones(len(items)), rated[:, 1:]])[:, free]


def whitened(draws, mean, covariance):
    """The draws' mean and covariance, which are 0 and I if they are right."""
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    return white.mean(1), np.atleast_2d(np.cov(white))


def in_turn(fitted, X, y, parts, **options):
    for rows in np.array_split(np.arange(len(y)), parts):
        fitted = update(fitted, {name: np.array(X[name])[rows] for name in X}, y[rows], **options)
    return fitted


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("shape", [{}, {"rank": 0}, {"linear": False}], ids=str)
def test_a_new_id_gets_its_conditional_normal_under_each_draw(shape, parts):
    fitted = by_hand(copies=4000, **shape)
    found = weights_of(in_turn(fitted, ROWS, TARGET, parts), "user=c")
    assert found[:, 0].any() == fitted.model.linear
    for draw, own in ((0, found[:4000]), (-1, found[4000:])):
        mean, covariance, offset, design = new_user(fitted, draw, ROWS["item"])
        alpha, precision = np.asarray(fitted.hyper["noise_precision"])[draw], np.linalg.inv(covariance)
        covariance = np.linalg.inv(precision + alpha * design.T @ design)
        mean = covariance @ (precision @ mean + alpha * design.T @ (TARGET - offset))
        centre, spread = whitened(own[:, int(not fitted.model.linear) :], mean, covariance)
        # The draws come in 2,000 opposite pairs, so their mean is exact and a variance is good to 0.03.
        np.testing.assert_allclose(centre, 0, atol=0.05)
        np.testing.assert_allclose(spread, np.eye(len(mean)), atol=0.12)


@pytest.mark.parametrize(
    ("task", "y", "excess"),
    [
        (Binary(), [1, 0, 1, 1, 1, 0], 0.15),
        (Binary(), [1] * 6, 0.15),
        (ORDINAL, [3, 0, 2, 3, 2, 1], 0.15),
        (ORDINAL, [0] * 6, 0.4),  # So skewed a posterior gets variances up to 27% too large.
    ],
)
def test_a_new_id_s_labels_give_nearly_the_posterior_of_brute_force(task, y, excess):
    fitted, y = by_hand(task, copies=8000), np.array(y)
    mean, covariance, offset, design = new_user(fitted, 0, ROWS["item"])
    tried = np.random.default_rng(0).multivariate_normal(mean, covariance, 100_000)
    cuts, score = np.array([-np.inf, *(CUTS if task == ORDINAL else [0]), np.inf]), offset + tried @ design.T
    chance = (stats.norm.cdf(cuts[y + 1] - score) - stats.norm.cdf(cuts[y] - score)).prod(1)
    exact = np.average(tried, 0, chance), np.cov(tried.T, aweights=chance)
    centre, spread = whitened(weights_of(update(fitted, ROWS, y), "user=c")[:8000], *exact)
    np.testing.assert_allclose(centre, 0, atol=0.08)
    np.testing.assert_allclose(spread, np.eye(3), atol=excess)
    assert spread.diagonal().min() > 0.9


def test_a_known_id_weighs_new_rows_against_its_old_ones():
    fitted = by_hand(rank=0, copies=200, counts=[10] * 6 + [FIRM] * 6)
    _, covariance, offset, _ = new_user(fitted, 0, ROWS["item"])
    old, precision = weights_of(fitted, "user=b")[0, 0], 1 / covariance[0, 0] + 4 * 10
    updated = update(fitted, ROWS | {"user": ["b"] * 6}, TARGET)
    expected = (precision * old + 4 * (TARGET - offset).sum()) / (precision + 4 * 6)
    assert weights_of(updated, "user=b")[:200].mean() == pytest.approx(expected, abs=0.005)
    np.testing.assert_array_equal(weights_of(updated, "user=d"), weights_of(fitted, "user=d"))
    assert (updated.counts[0], updated.n_rows) == (16, 106)


def test_a_new_user_and_a_new_item_that_meet_learn_the_same_in_turn_as_at_once():
    X, y = {"user": list("ccbdcccc"), "item": list("nunnnvnw")}, np.array([3.0, 1, 2, 1.5, 3.2, 0, 2.8, 1])
    once, twice = (in_turn(by_hand(rank=0, copies=0), X, y, parts) for parts in (1, 2))
    np.testing.assert_allclose(twice.params.linear, once.params.linear, atol=0.02)
    np.testing.assert_array_equal(twice.counts, once.counts)


@pytest.mark.parametrize("parts", [1, 2, 10])
def test_an_id_keeps_learning_beyond_the_journal(parts):
    rng, n = np.random.default_rng(0), 3 * MOST_ROWS_OF_AN_ID
    X, fitted = {"user": ["c"] * n, "item": rng.choice(TABLE["item"], n)}, by_hand(copies=200)
    _, _, offset, design = new_user(fitted, 0, X["item"])
    y = offset + design @ [1, -1, 0.5] + np.linspace(-0.5, 0.5, n)
    updated = in_turn(fitted, X, y, parts)
    found = design @ weights_of(updated, "user=c")[:200].T
    best = design @ np.linalg.lstsq(design, y - offset)[0]
    np.testing.assert_allclose(found.mean(1), best, atol=0.08)
    assert np.sqrt(found.var(1).mean()) == pytest.approx(0.5 * np.sqrt(3 / n), rel=0.25)
    assert (updated.counts[1], len(updated.overlay.journal.owners)) == (n, 0)


@pytest.mark.parametrize("task", [Regression(), Binary("logit")])
def test_a_weight_counts_as_copies(task):
    fitted, y, weights = by_hand(task, copies=0), (TARGET > 0.5) * 1.0, np.array([3, 1, 0, 2, 1, 1])
    X = {"user": np.array(list("ccacbb")), "item": np.array(ROWS["item"])}
    copied = update(fitted, tiny.take(X, rows := np.repeat(np.arange(6), weights)), y[rows])
    weighted = update(fitted, X | {"w": weights}, y, weights="w")
    assert weighted.encoder.names == copied.encoder.names
    np.testing.assert_allclose(weighted.params.factors, copied.params.factors, atol=0.01)
    assert np.abs(update(fitted, X, y).params.factors[0, 2] - copied.params.factors[0, 1]).max() > 0.02


@pytest.mark.parametrize("parts", [1, 4])
def test_a_new_id_gets_a_noise_level_of_its_own(parts):
    fitted, rng = by_hand(Regression(noise_by="user"), copies=200), np.random.default_rng(0)
    X = {"user": ["calm", "wild"] * 40, "item": rng.choice(TABLE["item"], 80)}
    noise = np.tile([0.3, 1.5], 40) * rng.normal(size=80)
    updated = in_turn(fitted, X, new_user(fitted, 0, X["item"])[2] + noise, parts)
    for name, own in (("user=calm", noise[::2]), ("user=wild", noise[1::2])):
        found = np.asarray(updated.hyper["noise_weights"])[:200, updated.encoder.names.index(name)]
        assert found.mean() == pytest.approx((3 + 20) / (3 + 4 * (own**2).sum() / 2), rel=0.25)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_any_table_will_do_and_holds_its_target(container):
    fitted = replace(by_hand(), target="y")
    updated = update(fitted, container({"extra": [0] * 6, "y": TARGET, **ROWS}))
    np.testing.assert_array_equal(updated.params.factors, update(fitted, ROWS, TARGET).params.factors)


def test_the_key_decides_the_draws():
    keys = 1, jax.random.key(1), 2
    one, same, other = (weights_of(update(by_hand(), ROWS, TARGET, key=key), "user=c") for key in keys)
    assert (one == same).all() and (one != other).all()


def test_tokens_numbers_and_gaps_learn():
    table = {"user": [5, 7, None], "tags": [["a"], ["a", "c"], ["e"]], "price": [0.5, None, 2.5]}
    fitted = by_hand(coder=jaxfm.encoder(table, categorical=["user"]), counts=1)
    X = {"user": [6, None, "x"] * 20, "tags": [["b", "a"], None, []] * 20, "price": [None, 1.0, 2.0] * 20}
    y = np.tile([2.0, -2.0, 1.0], 20)
    updated = update(fitted, X, y)
    assert set(updated.encoder.names) - set(fitted.encoder.names) == {"user=6", "user=x", "tags=b"}
    np.testing.assert_allclose(jaxfm.predict(updated, X), y, atol=0.15)
    for name in fitted.encoder.names:
        is_untouched = name in ("user=5", "user=7", "tags=c", "tags=e")
        assert np.array_equal(weights_of(updated, name), weights_of(fitted, name)) == is_untouched


def one_hot(columns, width):
    columns = np.array(columns)
    return sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), 2 * np.arange(len(columns) + 1)), (len(columns), width)
    )


@pytest.mark.parametrize(
    ("width", "new"), [(8, 2), (8, 11), (8, 2**30), (2**25, 2), (2**25, 2**31 + 5)], ids=str
)
def test_a_matrix_may_bring_new_columns(width, new, tmp_path):
    old = one_hot([[0, 4], [1, 5], [3, 7]], width)
    fitted = by_hand(coder=jaxfm.encoder(old))
    X = one_hot([[0, new]] * 40, max(width, new + 1))
    updated = update(fitted, X, np.full(40, 3.0))
    assert updated.encoder.n_features <= 12
    for model in (updated, reloaded(updated, tmp_path)):
        np.testing.assert_allclose(jaxfm.predict(model, X[:1]), 3, atol=0.15)
        # Column 6 stays unseen.
        for rows in (old, one_hot([[0, 6]], 8)):
            np.testing.assert_allclose(jaxfm.predict(model, rows), jaxfm.predict(fitted, rows), atol=1e-3)


def test_dense_rows_and_encoded_rows_teach_the_same():
    dense = np.random.default_rng(0).normal(size=(6, 3)) * [1, 100, 1e4]
    dense[0, 1] = np.nan
    fitted = by_hand(coder=jaxfm.encoder(dense), counts=2)
    plain, encoded = (update(fitted, X, TARGET) for X in (dense, jaxfm.encode(fitted.encoder, dense)))
    np.testing.assert_allclose(plain.params.factors, encoded.params.factors, atol=1e-4)
    assert rmse(plain, dense, TARGET) < 0.7 * rmse(fitted, dense, TARGET)


@pytest.mark.parametrize("task", [Regression(), Binary(), ORDINAL])
def test_no_rows_change_nothing(task):
    table, matrix = by_hand(task), by_hand(task, jaxfm.encoder(np.eye(3)))
    for fitted, updated in (
        (table, update(table, {"user": [], "item": []}, [])),
        (table, update(table, ROWS, [1] * 6, weights=[0] * 6)),
        (matrix, update(matrix, np.zeros((0, 3)), [])),
    ):
        jax.tree.map(np.testing.assert_array_equal, updated.params, fitted.params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs new rows X, or side alone"),
        ({"X": ROWS}, "no target"),
        ({"X": ROWS, "y": [1]}, "6 rows but y has 1"),
        ({"X": ROWS, "y": [2] * 6}, "the labels are 0, 1"),
        ({"X": {"user": ["a"]}, "y": [1]}, "no column 'item'"),
        ({"X": {"user": [None], "item": [None]}, "y": [1]}, "only gaps and zeros"),
        ({"side": {"user": ["a"], "age": [1.5]}}, "has no side table"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        update(by_hand(Binary()), **arguments)


def test_bare_parameters_are_refused():
    with pytest.raises(ValueError, match="from_params"):
        update(replace(by_hand(), counts=None), ROWS, TARGET)


def test_the_overlay_predicts_as_the_merged_parameters_do():
    task = Regression(noise_by="user")
    X = {"user": ["a", "c", "b", "m", "c", "a"], "item": ["t", "u", "t", "zz", "w", "z"]}
    updated = in_turn(by_hand(task, counts=3), X, TARGET, 3)
    merged = jaxfm.from_params(updated.params._asdict() | updated.hyper, updated.encoder, task)
    grid = {"user": list("abcdlm") * 2, "item": ["t", "u", "z", "zz"] * 3}
    for function in (jaxfm.predict_draws, jaxfm.interval):
        np.testing.assert_allclose(function(updated, grid), function(merged, grid), atol=1e-5)


def test_updating_and_predicting_in_turn_compiles_nothing_new(caplog):
    def serve(fitted, number):
        rows = slice(1 + number % 6)
        X = {"user": [f"new{number // 2}"] * 6, "item": ROWS["item"]}
        fitted = update(fitted, tiny.take(X, rows), TARGET[rows])
        jaxfm.predict(fitted, tiny.take(X, rows))
        return fitted

    fitted = serve(serve(by_hand(), 0), 1)  # one row, and a few
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for number in range(2, 80):
            fitted = serve(fitted, number)
        assert not caplog.records
        jax.jit(lambda x: x + 1)(0)
        assert caplog.records
    assert fitted.encoder.n_features == 52


@pytest.mark.parametrize("name", ["gibbs-ordinal-table", "gibbs-regression-matrix", "sgd-binary-table"])
def test_a_model_of_format_1_can_be_updated(name, tmp_path):
    path = Path(__file__).parent / "fixtures" / name
    fitted, case = jaxfm.load(f"{path}.safetensors"), json.loads(path.with_suffix(".json").read_text())
    y = [fitted.labels[-1] if fitted.labels else 60.0] * 3
    updated = reloaded(update(fitted, case["X"], y, weights=[10] * 3), tmp_path)
    assert (jaxfm.predict(updated, case["X"]) > np.array(case["predict"]) + 0.05).all()


# Fitted models with a side table and history.

FIRST, LATER = (tiny.take(SMALL.cold_X, rows) for rows in (slice(100), slice(100, None)))
STRANGERS = {name: cells[30:] for name, cells in SMALL.users.items()} | {"user": list("ABCDEFGHIJ")}
SOLVERS = ["gibbs", "als", slow("sgd")]


def as_strangers(X):
    """The same rows, under ids that the fit's side table lacked."""
    return X | {"user": np.array(STRANGERS["user"])[X["user"].astype(int) - 30]}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("side", [STRANGERS, {"user": pd.DataFrame(STRANGERS)}], ids=["table", "dict"])
def test_attributes_after_the_fit_do_what_they_would_have_in_it(solver, side):
    fitted = sided.fitted(solver)
    late, early = jaxfm.predict(update(fitted, side=side), as_strangers(LATER)), jaxfm.predict(fitted, LATER)
    np.testing.assert_allclose(late, early, atol=0.15 if fitted.is_posterior else 1e-5)
    assert np.abs(jaxfm.predict(fitted, as_strangers(LATER)) - early).max() > 1


@pytest.mark.parametrize("solver", SOLVERS)
def test_rows_and_attributes_help_in_either_order(solver, tmp_path):
    fitted, X, y = sided.fitted(solver), tiny.take(as_strangers(FIRST), slice(20)), SMALL.cold_y[:20]
    rows, attributes = update(fitted, X, y), update(fitted, side=STRANGERS)
    error = partial(rmse, X=as_strangers(LATER), y=SMALL.cold_y[100:])
    together = error(update(fitted, X, y, STRANGERS))
    assert together < min(error(rows), error(attributes))
    assert error(update(rows, side=STRANGERS)) == pytest.approx(together, abs=0.02)
    assert error(update(attributes, X, y)) == pytest.approx(together, abs=0.02)
    # A loaded model has no journal, so it can only move the ids.
    assert error(update(reloaded(rows, tmp_path), side=STRANGERS)) < (together + error(rows)) / 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_new_rows_make_an_id_about_as_well_known_as_the_fit_s_own(solver):
    updated = update(sided.fitted(solver), FIRST, SMALL.cold_y[:100])
    assert rmse(updated, LATER, SMALL.cold_y[100:]) < 1.15 * rmse(
        sided.fitted(solver), SMALL.warm_X, SMALL.warm_y
    )


def test_the_same_attributes_again_change_nothing_and_other_ones_do():
    updated = update(sided.fitted("gibbs"), side=STRANGERS)
    np.testing.assert_array_equal(update(updated, side=STRANGERS, key=1).params.linear, updated.params.linear)
    fitted, jobs = sided.fitted("als"), STRANGERS | {"job": np.roll(STRANGERS["job"], 1)}
    corrected = update(update(fitted, side=STRANGERS), side=jobs)
    np.testing.assert_allclose(corrected.params.linear, update(fitted, side=jobs).params.linear, atol=1e-6)


def test_attributes_of_ids_with_rows_wait_for_the_next_fit():
    with pytest.warns(UserWarning, match="change nothing until the next fit"):
        updated = update(sided.fitted("als"), side=tiny.take(SMALL.users, slice(3)) | {"age": [1.5] * 3})
    np.testing.assert_array_equal(updated.params.factors, sided.fitted("als").params.factors)


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ({"user": ["A"], "job": ["cook"]}, "side table of 'user' has no column 'age'"),
        (STRANGERS | {"user": list("ABCDEFGHIA")}, "'A' more than once"),
        ({"id": ["A"], "job": ["cook"]}, "just one of the columns 'user'"),
        ({"item": {"item": ["i0"], "year": [1.5]}}, "'item' was fitted without a side table"),
        ([1, 2], "must be a table"),
    ],
)
def test_a_mistake_in_side_is_named(side, message):
    with pytest.raises((ValueError, TypeError), match=message):
        update(sided.fitted("als"), side=side)


def test_the_old_model_is_untouched():
    def contents(fitted):
        journal = fitted.overlay and (fitted.overlay.journal.rows.matrix.toarray(), fitted.overlay.changed)
        parts = (
            fitted.draws,
            fitted.counts,
            to_state(fitted.encoder)[1],
            journal,
            jaxfm.predict(fitted, LATER),
        )
        return jax.tree.map(np.array, parts)

    fitted = sided.fitted("gibbs")
    for X in (FIRST, as_strangers(FIRST), FIRST):
        before, updated = contents(fitted), update(fitted, X, SMALL.cold_y[:100], STRANGERS)
        jax.tree.map(np.testing.assert_array_equal, contents(fitted), before)
        fitted = updated


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_updated_model_is_saved_whole_and_can_go_on(solver, tmp_path):
    updated = update(sided.fitted(solver), FIRST, SMALL.cold_y[:100], tiny.take(STRANGERS, slice(5)))
    loaded = reloaded(reloaded(updated, tmp_path), tmp_path)
    X = LATER | {"user": np.resize(["001", "035", "A", "J"], 140)}
    for function in [jaxfm.predict] + [jaxfm.interval] * updated.is_posterior:
        np.testing.assert_allclose(function(loaded, X), function(updated, X), atol=1e-5)
    assert "updates included" in repr(loaded) and repr(loaded) == repr(updated)
    more = as_strangers(FIRST), SMALL.cold_y[:100], STRANGERS
    later = [jaxfm.predict(update(model, *more), X) for model in (loaded, updated)]
    np.testing.assert_allclose(*later, atol=0.1)


def test_chains_stay_apart_and_the_diagnostics_work():
    fitted = sided.fit(jaxfm.Gibbs(warmup=20, draws=20, chains=2))
    updated = update(fitted, as_strangers(FIRST), SMALL.cold_y[:100], STRANGERS)
    assert updated.chains == 2
    assert jaxfm.diagnose(updated).max_rhat == jaxfm.diagnose(fitted).max_rhat
    assert jaxfm.diagnose(updated, as_strangers(LATER)).quantities["predictions"].share_poor < 0.5
    assert any(
        pair.first in map("user={}".format, STRANGERS["user"]) for pair in jaxfm.interactions(updated, 50)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("default::FutureWarning", "default::DeprecationWarning")
@pytest.mark.parametrize("is_updated", [False, True])
def test_plots_and_arviz_take_ids_that_came_late(is_updated):
    fitted, y = sided.fitted("gibbs"), SMALL.cold_y[100:]
    fitted = update(fitted, FIRST, SMALL.cold_y[:100], STRANGERS) if is_updated else fitted
    plot = jaxfm.plot
    for draw in (plot.traces, plot.learning_curve, plot.field_strength, plot.embeddings):
        assert draw(fitted).axes
    assert plot.calibration(fitted, LATER, y).axes
    score = jaxfm.bayes.to_arviz(fitted, LATER, y).posterior["score"]
    np.testing.assert_allclose(score[0], jaxfm.predict_draws(fitted, LATER), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "task"),
    [("gibbs", "binary"), ("als", "binary"), ("sgd", "binary"), ("gibbs", "ordinal"), ("sgd", "ordinal")],
)
def test_a_new_id_of_a_fitted_classifier_comes_close_to_a_known_one(solver, task):
    fitted, name = tiny.fitted(solver, task), tiny.TASKS[task][1]
    twins, new_twins = (X | {"user": X["user"] + 100} for X in (tiny.X, tiny.NEW_X))
    found = jaxfm.evaluate(update(fitted, twins, tiny.Y[name]), new_twins, tiny.NEW_Y[name])["log_loss"]
    known, unseen = (jaxfm.evaluate(fitted, X, tiny.NEW_Y[name])["log_loss"] for X in (tiny.NEW_X, new_twins))
    assert found < known + (unseen - known) / 2 < unseen
