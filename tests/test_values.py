"""Awkward values give the right fit under every solver."""

import tracemalloc
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from tiny import NEW_X, NEW_Y, SOLVERS, X, Y, fit, fitted, simulate, take

import jaxfm

every_solver = pytest.mark.parametrize("solver", SOLVERS)
# Two Gibbs chains that differ by one rounding part ways within 40 sweeps, so such twins stop sooner.
TWINS = SOLVERS | {"gibbs": jaxfm.Gibbs(warmup=5, draws=2, thin=1)}
every_twin = pytest.mark.parametrize("solver", TWINS.values(), ids=TWINS)


def by_default(name):
    """Every solver, but only one in the default run: each of these shapes compiles anew."""
    marked = [pytest.param(other, marks=[pytest.mark.slow] * (other != name)) for other in SOLVERS]
    return pytest.mark.parametrize("solver", marked)


def rms(values):
    return np.sqrt(np.mean(values**2))


@every_solver
def test_the_plain_fit_is_close_to_the_truth(solver):
    assert rms(jaxfm.predict(fitted(solver), NEW_X) - NEW_Y["score"]) < 0.3 * NEW_Y["score"].std()


@every_twin
@pytest.mark.parametrize(("shift", "scale"), [(40, 12), (1.7e9, 3e6), (0, 1e-7)])
def test_a_columns_units_do_not_matter(solver, shift, scale):
    train, test = (table | {"price": shift + scale * table["price"]} for table in (X, NEW_X))
    predicted = jaxfm.predict(fit(train, Y["rating"], solver), test)
    assert_allclose(predicted, jaxfm.predict(fitted(solver), NEW_X), atol=1e-3)


@every_twin
@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1), (0, 1e-3), (0, 1e4)])
def test_the_targets_units_do_not_matter(solver, shift, scale):
    y = np.round(Y["rating"] * 1024) / 1024
    y[120:] = -y[:120]  # so that float64 holds the shifted target, and its mean, exactly
    moved, plain = fit(X, shift + scale * y, solver), fit(X, y, solver)
    assert_allclose((jaxfm.predict(moved, NEW_X) - shift) / scale, jaxfm.predict(plain, NEW_X), atol=1e-3)
    assert_allclose(moved.trace["loss"] / scale**2, plain.trace["loss"], rtol=1e-3)


@every_solver
@pytest.mark.parametrize("labels", [(-1, 1), (1, 2), (False, True), ("no", "yes"), (0.0, 1.0)])
def test_any_two_labels_give_the_same_probabilities(solver, labels):
    model = fit(X, np.array(labels)[Y["liked"]], solver)
    assert model.labels == labels
    assert f"probability of {labels[1]!r}" in str(model)
    assert_array_equal(jaxfm.predict(model, NEW_X), jaxfm.predict(fitted(solver, "binary"), NEW_X))


ORDERED = {
    "pandas": lambda values, order: pd.Series(pd.Categorical(values, order, ordered=True)),
    "polars": lambda values, order: pl.Series(values, dtype=pl.Enum(order)),
    "arrow": lambda values, order: pa.chunked_array(
        pa.array(pd.Categorical(part, order, ordered=True)) for part in (values[:9], values[9:])
    ),
}


@pytest.mark.parametrize("library", ORDERED)
def test_ordered_categories_give_the_labels_their_order(library):
    order = ["poor", "fair", "good", "best"]
    grades = ORDERED[library](np.array(order)[Y["stars"] - 1], order)
    model, plain = fit(X | {"y": grades}, "y", task=jaxfm.Ordinal()), fitted("gibbs", "ordinal")
    assert model.labels == tuple(order)
    assert_array_equal(jaxfm.probabilities(model, X), jaxfm.probabilities(plain, X))
    assert jaxfm.evaluate(model, X, grades) == pytest.approx(jaxfm.evaluate(plain, X, Y["stars"]))
    two = ORDERED[library](np.array(["poor", "best"])[Y["liked"]], order)
    assert fit(X, two, weights=np.arange(240) > 0).labels == ("poor", "best")


def test_ordered_categories_of_numbers_still_make_a_regression():
    model = fit(X, pd.Categorical(Y["stars"], ordered=True), "als")
    assert_array_equal(jaxfm.predict(model, X), jaxfm.predict(fit(X, Y["stars"], "als"), X))


@by_default("gibbs")
@pytest.mark.slow
def test_heavy_tailed_counts_do_as_well_as_their_logarithms(solver):
    def counted(seed):
        table, _ = simulate(8000, seed)
        logs = np.log1p(count := np.floor(np.exp(2 + 2.5 * table["price"])))
        y = np.random.default_rng(seed).random(8000) < expit(0.6 * logs - 2 + table["user"] % 2)
        return table | {"price": count}, np.column_stack([logs, np.eye(8)[table["user"]]]), y

    (train, logs, y), (test, test_logs, test_y) = counted(2), counted(3)
    assert train["price"].max() > 49 * train["price"].std()
    baseline = log_loss(test_y, LogisticRegression().fit(logs, y).predict_proba(test_logs))
    # The baseline is the true model, and each of our 40 or so spare parameters costs up to 1 / (2 × rows).
    assert jaxfm.evaluate(fit(train, y, solver), test, test_y)["log_loss"] < baseline + 40 / 16000


@by_default("gibbs")
def test_rare_positives_are_calibrated(solver):
    table, targets = simulate(8000, 2)
    latent = targets["score"] + np.random.default_rng(0).logistic(size=8000)
    y = latent > np.quantile(latent, 0.995)
    assert jaxfm.predict(fit(table, y, solver), table).mean() == pytest.approx(y.mean(), rel=0.15)


def test_the_summary_lists_each_kind_and_points_out_a_row_number():
    table = {"user": [f"u{row}" for row in range(40)], "item": X["item"][:40], "price": X["price"][:40]}
    lines = str(fit(table, Y["rating"][:40], "als")).splitlines()
    assert "user: id, 40 values, different in every row" in lines[1]
    assert lines[2] == "  item: id, 6 values" and "price: number" in lines[3]


def test_text_booleans_and_dates_need_no_declaration():
    days = [date(2024, 1, 1) + timedelta(round(100 * price)) for price in X["price"]]
    table = {"user": [f"u{user}" for user in X["user"]], "item": X["item"] > 2, "price": days}
    model = fit(table, Y["rating"], "als", categorical=None)
    coded = X | {"item": (X["item"] > 2).astype(int), "price": (100 * X["price"]).round()}
    assert_allclose(
        jaxfm.predict(model, table), jaxfm.predict(fit(coded, Y["rating"], "als"), coded), atol=1e-3
    )


@pytest.mark.parametrize(
    ("trained", "alike", "unlike", "message"),
    [
        ([date(2024, 1, 1), date(2024, 1, 3)], ["2024-01-03"], [45294], "dates .* plain numbers"),
        (["2024-01-01", "2024-01-03"], [date(2024, 1, 3)], ["45294"], "dates .* plain numbers"),
        ([45292, 45294], ["45294"], [date(2024, 1, 3)], "plain numbers .* dates"),
        ([timedelta(1), timedelta(3)], [timedelta(3)], ["2024-01-03"], "durations .* dates"),
    ],
)
def test_dates_and_numbers_do_not_stand_for_each_other(trained, alike, unlike, message):
    encoder = jaxfm.encoder({"day": trained}, columns=jaxfm.Number())
    model = jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(1), np.ones((1, 0))), encoder)
    assert jaxfm.predict(model, {"day": alike}) == pytest.approx([1])
    with pytest.raises(ValueError, match=f"'day' held {message}"):
        jaxfm.predict(model, {"day": unlike})


def test_ids_match_however_they_are_written_and_columns_by_name():
    model = fitted("gibbs")
    others = {
        "note": np.arange(240),
        "price": X["price"],
        "item": X["item"].astype(str),
        "user": X["user"] * 1.0,
    }
    assert_array_equal(jaxfm.predict(model, pd.DataFrame(others)), jaxfm.predict(model, X))
    with pytest.raises(ValueError, match="no column 'item'"):
        jaxfm.predict(model, {"user": [0], "price": [0.0]})
    huge = X | {"user": 2**60 + X["user"], "item": X["item"] - 9}
    assert_array_equal(jaxfm.predict(fit(huge, Y["rating"]), huge), jaxfm.predict(model, X))


@every_solver
@pytest.mark.parametrize("stranger", [99, None])
def test_an_unseen_or_missing_id_is_the_average_one(solver, stranger):
    model, rows = fitted(solver), {"user": [*range(8), stranger], "item": [3] * 9, "price": [0.5] * 9}
    predicted = jaxfm.predict(model, rows)
    average = np.average(predicted[:8], weights=np.sqrt(np.bincount(X["user"])))
    assert predicted[8] == pytest.approx(average, abs=1e-5)
    if solver == "gibbs":
        low, high = jaxfm.interval(model, rows)
        assert (high - low)[8] > 1.2 * (high - low)[:8].max()


def test_a_mostly_unseen_column_gives_one_warning():
    with pytest.warns(UserWarning, match="Most of column 'user'") as caught:
        jaxfm.evaluate(fitted("gibbs"), X | {"user": X["user"] + 7}, Y["rating"])
    assert len(caught) == 1


@every_solver
def test_gaps_in_training_are_values_of_their_own(solver):
    no_user, no_price = np.arange(240) % 4 == 0, np.arange(240) % 5 == 0
    table = X | {
        "user": np.where(no_user, np.nan, X["user"]),
        "price": np.where(no_price, np.nan, X["price"]),
    }
    y = Y["rating"] + 3 * no_user - 3 * no_price
    errors = jaxfm.predict(fit(table, y, solver), table) - y
    assert max(abs(errors[no_user].mean()), abs(errors[no_price].mean())) < 0.3


@by_default("gibbs")
def test_one_row_with_fewer_features_than_the_rank(solver):
    model = fit({"user": ["ann"], "price": [2.5]}, [4.5], solver, model=jaxfm.FM(rank=3), categorical=None)
    assert jaxfm.predict(model, {"user": ["ann", "ann", "bo"], "price": [2.5] * 3}) == pytest.approx(
        4.5, abs=1e-3
    )


def awkward_matrix():
    """Amounts and flags, with a constant column, a column of zeros and an empty row."""
    rng = np.random.default_rng(0)
    matrix = (rng.random((240, 7)) < 0.4) * np.column_stack([rng.normal(size=(240, 3)), np.ones((240, 4))])
    matrix[:, 2], matrix[:, 5], matrix[0] = 0, 5, 0
    return matrix, matrix[:, 0] * matrix[:, 3] + matrix[:, 1] + 0.1 * rng.normal(size=240)


def fit_matrix(matrix, y, solver):
    return fit(matrix, y, solver, categorical=None)


@by_default("gibbs")
def test_a_sparse_matrix_in_any_state_gives_the_dense_fit(solver):
    dense, y = awkward_matrix()
    expected = jaxfm.predict(fit_matrix(dense, y, solver), dense)
    assert rms(expected - y) < 0.5 * y.std()
    # Each cell is stored as two halves, zeros included, in no order.
    rows, columns = (
        np.random.default_rng(0).permutation(np.tile(np.indices(dense.shape).reshape(2, -1), 2).T).T
    )
    untidy = sparse.coo_array((dense[rows, columns] / 2, (rows, columns)))
    for matrix in (untidy, sparse.csr_matrix(dense), sparse.csc_array(dense), sparse.lil_array(dense)):
        assert_array_equal(jaxfm.predict(fit_matrix(matrix, y, solver), matrix), expected)


@by_default("gibbs")
def test_a_constant_column_adds_nothing_and_breaks_nothing(solver):
    table = {"user": X["user"], "price": np.full(240, 7.5)}
    model = fit(table, Y["rating"], solver, model=jaxfm.FM(rank=3), categorical="user")
    means = np.bincount(X["user"], Y["rating"]) / np.bincount(X["user"])
    assert_allclose(jaxfm.predict(model, table), means[X["user"]], atol=0.25)


def test_a_sparse_test_matrix_may_be_narrower_or_wider():
    dense, y = awkward_matrix()
    model, cut = fit_matrix(sparse.csr_array(dense), y, "als"), dense * (np.arange(7) < 6)
    assert_array_equal(jaxfm.predict(model, sparse.csr_array(dense[:, :6])), jaxfm.predict(model, cut))
    wider = jaxfm.predict(model, sparse.csr_array(np.column_stack([dense, np.arange(240) % 2])))
    assert_allclose(wider[::2], jaxfm.predict(model, dense)[::2], atol=1e-5)
    assert np.isfinite(wider).all()


def test_feature_ids_near_the_int32_limit_just_work():
    dense, y = awkward_matrix()
    small = sparse.coo_array(dense)
    huge = sparse.coo_array((small.data, (small.row, small.col.astype(np.int64) + 2**31 - 3)))
    model = fit_matrix(huge, y, "als")
    assert model.encoder.n_features <= 7
    assert rms(jaxfm.predict(model, huge) - y) < 0.5 * y.std()


@by_default("als")
def test_one_long_row_does_not_widen_the_others(solver):
    rng, n_rows, width = np.random.default_rng(0), 20_000, 2000
    rows = np.append(np.repeat(np.arange(1, n_rows), 3), np.zeros(width, int))
    columns = np.append(rng.integers(width, size=3 * (n_rows - 1)), np.arange(width))
    matrix, y = sparse.csr_array((np.ones(len(rows)), (rows, columns))), rng.normal(size=n_rows)
    short = {"gibbs": {"warmup": 5, "draws": 2}, "als": {"sweeps": 2}, "sgd": {"epochs": 2}}[solver]

    def run():
        return jaxfm.predict(fit_matrix(matrix, y, replace(SOLVERS[solver], **short)), matrix)

    assert np.isfinite(run()).all()
    tracemalloc.start()
    run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < n_rows * width * 8 / 10  # a tenth of the padded rows


@every_twin
@pytest.mark.parametrize("target", ["rating", "liked"])
def test_a_weight_is_that_many_copies(solver, target):
    table, y = take(X, slice(120)), Y[target][:120]
    weights = np.where(np.arange(120) < 60, 3, 1)
    y = np.where(weights == 3, y, 1 - y)  # so that the weights matter
    rows = np.repeat(np.arange(120), weights)
    weighted, copied, plain = (
        jaxfm.predict(model, NEW_X)
        for model in (
            fit(table, y, solver, weights=weights),
            fit(take(table, rows), y[rows], solver),
            fit(table, y, solver),
        )
    )
    # SGD meets the copies in other batches, so it takes another path to the same objective.
    assert rms(weighted - copied) < (0.5 if isinstance(solver, jaxfm.SGD) else 0.01) * rms(plain - copied)


@every_twin
def test_weight_zero_is_no_row(solver):
    extra = {"user": [99, 0], "item": [0, 77], "price": [1e9, np.nan]}
    table = {name: np.append(extra[name], X[name]) for name in X} | {"w": np.arange(242) > 1}
    model = fit(table, np.append([1e9, -1e9], Y["rating"]), solver, weights="w")
    assert model.encoder.names == fitted(solver).encoder.names
    assert_allclose(jaxfm.predict(model, NEW_X), jaxfm.predict(fitted(solver), NEW_X), atol=1e-4)
