"""The estimators: scikit-learn's contract, and awkward values through them. Most fits share `tiny`'s code."""

import copy
import importlib
import pickle
import sys
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks
from tiny import NEW_X, NEW_Y, SOLVERS, X, Y, fit, fitted, simulate

import jaxfm
from jaxfm.sklearn import FMClassifier, FMRegressor
from jaxfm.solvers.problem import Draw

FRAME, NEW = pd.DataFrame(X), pd.DataFrame(NEW_X)
slow = pytest.mark.slow


def make(kind=FMRegressor, solver="als", **changes):
    return kind(
        **{"rank": 2, "solver": SOLVERS.get(solver, solver), "categorical": ["user", "item"]} | changes
    )


@cache
def regressor(solver="als"):
    return make(solver=solver).fit(FRAME, Y["rating"])


def exemptions(estimator):
    # test_a_weight_is_that_many_copies holds weights to what float32 can give.
    reason = "it asks for 7 equal digits, and float32 sums of copies and of weights agree to 6"
    if estimator.solver is None:
        reason += "; and a classifier's sampler gives reordered rows other random numbers"
    return {f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")}


# categorical=[] is for the checks that pass a frame of whole numbers, which could be ids.
CHECKED = {"rank": 2, "categorical": []}


@slow
@parametrize_with_checks(
    [kind(**CHECKED, solver="als", sweeps=5) for kind in (FMRegressor, FMClassifier)]
    + [kind(**CHECKED, warmup=5, draws=5) for kind in (FMRegressor, FMClassifier)],
    expected_failed_checks=exemptions,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_a_table_gives_the_librarys_fit(container):
    model = FMRegressor(2, solver="als", sweeps=15, categorical=["user", "item"])
    model.fit(container(X), Y["rating"])
    assert_array_equal(model.predict(container(NEW_X)), jaxfm.predict(fitted("als"), NEW_X))
    assert (model.n_features_in_, list(model.feature_names_in_)) == (3, list(X))


def test_flat_parameters_override_the_values(monkeypatch):
    monkeypatch.setattr("jaxfm.sklearn.fit", lambda X, y, **arguments: arguments)

    def arguments(**parameters):
        found = FMRegressor(**parameters).fit(FRAME, Y["rating"]).fitted_
        return found["model"], found["solver"], found["key"]

    assert arguments() == (jaxfm.FM(), jaxfm.Gibbs(), 0)
    assert arguments(solver=jaxfm.NUTS(chains=2), draws=7, rank=0, random_state=3) == (
        (jaxfm.FM(0), jaxfm.NUTS(draws=7, chains=2), 3)
    )
    assert arguments(model=jaxfm.DeepFM(hidden=[4]), rank=3, l2=0, epochs=2) == (
        (jaxfm.DeepFM(3, hidden=[4]), jaxfm.SGD(epochs=2, l2=0), 0)
    )
    assert len({arguments(random_state=None)[2] for _ in range(3)}) > 1


def changed(values, row, value):
    return [value if at == row else other for at, other in enumerate(values.tolist())]


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (make(solver="adam"), {}, "solver must be one of"),
        (make(solver="gibbs", l2=1), {}, "l2 does not apply to Gibbs: it needs solver='als' or 'sgd'"),
        (make(model="ffm"), {}, "model must be"),
        (make(task=jaxfm.Binary()), {}, r"task must be jaxfm.Regression\(\)"),
        (make(rank=10**6), {}, r"GB.*Lower FM\(rank=\)"),
        (make(categorical=None), {}, r"categorical=\['user', 'item'\]"),
        (make(), {"y": changed(Y["rating"], 7, np.nan)}, "missing .* first in row 7"),
        (make(), {"y": changed(Y["rating"], 9, np.inf)}, "infinite in row 9"),
        (make(), {"sample_weight": -np.ones(240)}, "row 0 has -1"),
        (make(FMClassifier), {"y": ["yes"] * 240}, "only one label, 'yes'"),
        (make(FMClassifier), {"y": changed(Y["stars"].astype(str), 8, None)}, "missing .* first in row 8"),
        (make(FMClassifier), {"y": changed(Y["stars"].astype(str), 8, np.nan)}, "missing .* first in row 8"),
        (make(FMClassifier), {"y": pd.array(changed(Y["liked"] > 0, 8, None))}, "missing .* first in row 8"),
        (make(FMClassifier), {"y": Y["rating"]}, "continuous"),
        (make(FMClassifier, "gibbs"), {"sample_weight": 0.5}, "Gibbs takes only whole weights"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_model(model, change, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        model.fit(**{"X": FRAME, "y": Y["liked"]} | change)
    with pytest.raises(NotFittedError):
        model.predict(FRAME)


def test_a_missing_scikit_learn_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "jaxfm.sklearn")
    with pytest.raises(ImportError, match=r"\.\[sklearn\]"):
        importlib.import_module("jaxfm.sklearn")


def test_the_standard_deviation_adds_the_draws_spread_to_the_noise():
    point, model = regressor().fitted_, make()
    params = jax.tree.map(lambda part: np.repeat(np.asarray(part), 2, axis=0), point.params)
    params = params._replace(bias=params.bias + np.float32([-3, 3]))
    draws = Draw(params, {"noise_precision": np.float32([1 / 8, 1 / 24])})
    model.fitted_ = replace(point, draws=draws, is_posterior=True)
    with pytest.warns(UserWarning, match="Most of column 'user'") as caught:
        mean, sd = model.predict(NEW.assign(user=[0] + [99] * 239), return_std=True)
    assert len(caught) == 1
    assert (mean[0], sd[0]) == pytest.approx(
        (regressor().predict(NEW.assign(user=0))[0], 5 * point.units.scale), abs=1e-5
    )
    assert sd[1:].min() > 1.001 * sd[0]
    with pytest.raises(ValueError, match="return_std needs a posterior"):
        regressor().predict(NEW, return_std=True)


@slow
def test_the_standard_deviation_is_that_of_the_interval():
    model, rows = regressor("gibbs"), NEW.assign(user=changed(NEW.user, 0, 99))
    (mean, sd), (low, high) = (
        model.predict(rows, return_std=True),
        jaxfm.interval(model.fitted_, rows, 0.6827),
    )
    assert_allclose(mean, model.predict(rows), atol=1e-6)
    assert_allclose(sd, (high - low) / 2, rtol=0.05)
    assert sd[0] > 1.2 * np.median(sd)
    scaled = make(solver="gibbs").fit(FRAME, 1e6 + 1e4 * Y["rating"])
    assert_allclose(scaled.predict(rows, return_std=True)[1], 1e4 * sd, rtol=0.2)


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (1, 2), (False, True), ("no", "yes")])
def test_any_two_labels_give_the_same_probabilities(labels):
    model = make(FMClassifier).fit(FRAME, pd.Series(np.array(labels)[Y["liked"]]))
    assert tuple(model.classes_) == model.fitted_.labels == labels
    assert_array_equal(model.predict_proba(NEW), jaxfm.probabilities(fitted("als", "binary"), NEW_X))
    assert model.score(NEW, np.array(labels)[NEW_Y["liked"]]) > 0.75


def test_more_classes_are_each_set_against_the_rest_with_their_weights():
    y, weights = np.array(list("dcba"))[Y["stars"] - 1], 1.0 + np.arange(240) % 3
    y[0], weights[0] = "never", 0
    model = make(FMClassifier).fit(X, y, sample_weight=weights)
    each = np.column_stack([jaxfm.predict(fit(X, y == c, "als", weights=weights), NEW_X) for c in "abcd"])
    assert_allclose(model.predict_proba(NEW_X), each / each.sum(1, keepdims=True))
    assert_array_equal(model.predict(NEW_X), np.array(list("abcd"))[each.argmax(1)])
    assert len(model.fitted_) == 4


def test_a_weight_is_that_many_copies():
    weights, y = np.arange(120) % 4, Y["rating"][:120] * np.where(np.arange(120) % 4 == 3, 1, -1)
    rows = np.repeat(np.arange(120), weights)
    weighted = make().fit(FRAME[:120], y, sample_weight=weights)
    assert_allclose(weighted.predict(NEW), make().fit(FRAME.iloc[rows], y[rows]).predict(NEW), atol=5e-3)


SAME_TABLES = {
    "unix times": lambda frame: frame.assign(price=1.7e9 + 3e6 * frame.price),
    "dates": lambda frame: frame.assign(price=pd.to_datetime(1.7e9 + 3e6 * frame.price, unit="s")),
    "huge and negative ids": lambda frame: frame.assign(user=2**60 + frame.user, item=frame.item - 9),
    "text and categories": lambda frame: frame.assign(
        user="用户" + frame.user.astype(str), item=frame.item.astype("category")
    ),
}


@pytest.mark.parametrize("way", SAME_TABLES)
def test_a_columns_units_and_spelling_do_not_matter(way):
    model = make(categorical=None if way.startswith("text") else ["user", "item"])
    predicted = model.fit(SAME_TABLES[way](FRAME), Y["rating"]).predict(SAME_TABLES[way](NEW))
    assert_allclose(predicted, regressor().predict(NEW), atol=1e-3)


def test_nested_lists_keep_ids_above_2_to_the_53():
    rows = [[2**60 + user, item, price] for user, item, price in FRAME.itertuples(index=False)]
    model = make(categorical=[0, 1]).fit(rows, Y["rating"])
    assert_array_equal(model.predict(rows), regressor().predict(FRAME))


@pytest.mark.parametrize("cell", [str, lambda item: [item], lambda item: {str(item): 1}])
def test_tokens_come_as_text_lists_or_dicts(cell):
    frame = FRAME.assign(item=[cell(item) for item in X["item"].tolist()])
    model = clone(make(categorical=["user"], columns={"item": jaxfm.Tokens()})).fit(frame, Y["rating"])
    assert_allclose(model.predict(frame), regressor().predict(FRAME), atol=1e-3)


def test_columns_match_by_name_and_rows_are_independent():
    model, other = regressor(), NEW.iloc[:, ::-1].astype({"user": float, "item": str}).assign(note="x")
    assert_array_equal(model.predict(other), model.predict(NEW))
    for count in (0, 1):
        assert_allclose(model.predict(other[:count]), model.predict(NEW)[:count], atol=1e-5)
    with pytest.raises(ValueError, match="no column 'item'"):
        model.predict(NEW.drop(columns="item"))
    with pytest.raises(TypeError, match="must be a table with the columns 'user'"):
        model.predict(NEW.to_numpy())


def test_gaps_are_values_of_their_own_or_else_unseen():
    gaps = np.arange(240) % 4 == 0
    frame, y = FRAME.assign(user=FRAME.user.astype("Int64").mask(gaps)), Y["rating"] + 3 * gaps
    assert abs((make().fit(frame, y).predict(frame) - y)[gaps].mean()) < 0.3
    assert_array_equal(regressor().predict(frame), regressor().predict(frame.fillna(99)))


def test_a_sparse_matrix_of_any_format_and_width_is_the_dense_one():
    dense = np.column_stack([np.eye(8)[X["user"]], np.eye(6)[X["item"]], X["price"], np.zeros(240)])
    rows, columns = np.tile(np.indices(dense.shape).reshape(2, -1), 2)[:, ::-1]
    untidy = sparse.coo_array((dense[rows, columns] / 2, (rows, columns)))
    model = make(categorical=None).fit(dense, Y["rating"])
    expected = model.predict(dense)
    assert model.score(dense, Y["score"]) > 0.9
    for matrix in (untidy, sparse.dok_matrix(dense)):
        assert_array_equal(clone(model).fit(matrix, Y["rating"]).predict(matrix), expected)
    assert_array_equal(model.predict(sparse.csr_array(dense[:, :-1])), expected)
    assert_array_equal(model.predict(sparse.csr_array(np.pad(dense, [(0, 0), (0, 3)]))), expected)
    with pytest.raises(ValueError, match="15 features, but FMRegressor is expecting 16"):
        model.predict(dense[:, :-1])


@slow
def test_rare_positives_and_a_heavy_tail():
    table, targets = simulate(8000, 2)
    latent = targets["score"] + np.random.default_rng(0).logistic(size=8000)
    frame = pd.DataFrame(table).assign(price=np.floor(np.exp(2 + 2.5 * table["price"])))
    y = latent > np.quantile(latent, 0.995)
    chance = make(FMClassifier, "gibbs").fit(frame, y).predict_proba(frame)[:, 1]
    assert chance.mean() == pytest.approx(0.005, rel=0.15) and chance.max() < 0.3


@slow
def test_one_row_a_diverging_step_and_thinned_draws():
    assert make().fit(FRAME[:1], [4.5]).predict(FRAME[:1]) == pytest.approx(4.5, abs=1e-3)
    with pytest.raises(FloatingPointError, match="epoch 1: lower the learning rate"):
        make(solver=jaxfm.SGD(optax.sgd(1e3))).fit(FRAME, Y["rating"])
    thinned = make(solver=replace(SOLVERS["gibbs"], max_bytes=5000)).fit(FRAME, Y["rating"])
    assert "thinned from 40" in str(thinned.fitted_)


@slow
def test_a_side_table_survives_cloning_and_pickling():
    users = pd.DataFrame({"user": range(9), "age": np.arange(9) + 0.5})
    model = clone(make(columns={"user": jaxfm.Id(side=users)})).fit(FRAME, Y["rating"])
    rows = NEW.assign(user=NEW.user + 1)
    assert "user=8" in model.fitted_.encoder.names
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(rows), model.predict(rows))


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(FunctionTransformer(), make())
    search = GridSearchCV(pipeline, {"fmregressor__l2": [1e6, 1.0]}, cv=3, error_score="raise")
    assert search.fit(FRAME, Y["rating"]).best_params_ == {"fmregressor__l2": 1.0}
    assert pickle.loads(pickle.dumps(search)).score(NEW, NEW_Y["score"]) > 0.9


@slow
def test_cross_validating_a_classifier_after_scikit_learns_encoder():
    one_hot = make_column_transformer((OneHotEncoder(), ["user", "item"]), remainder="passthrough")
    pipeline = make_pipeline(one_hot, make(FMClassifier, categorical=None))
    assert cross_val_score(pipeline, FRAME, Y["liked"], cv=3, scoring="roc_auc").min() > 0.8


@pytest.mark.parametrize(
    ("model", "n_rows", "n_users"),
    [
        (make(), 241, 30),
        pytest.param(make(solver="gibbs"), 3001, 900, marks=slow),
        pytest.param(make(FMClassifier, "sgd"), 3001, 900, marks=slow),
        pytest.param(make(solver="sgd", model=jaxfm.FFM()), 3001, 900, marks=slow),
        pytest.param(make(solver="sgd", model=jaxfm.DeepFM(hidden=[4])), 3001, 900, marks=slow),
    ],
)
def test_later_folds_compile_nothing(model, n_rows, n_users, caplog):
    table, targets = simulate(n_rows, 3)
    table["user"] = np.random.default_rng(0).geometric(4 / n_users, n_rows)
    table["user"][::20] = -np.arange(0, n_rows, 20)  # Rows with unseen ids have code of their own.
    frame, y, sizes = pd.DataFrame(table), targets["liked"], set()

    def score(model, X, y):
        sizes.add(model.fitted_.encoder.n_features)
        return model.score(X, y)

    first, *others = KFold(5).split(frame)
    cross_val_score(model, frame, y, cv=[first], error_score="raise")
    with jax.log_compiles():
        cross_val_score(model, frame, y, cv=others, scoring=score, error_score="raise")
        jax.jit(lambda x: x)(1)  # to show that compilations are seen
    assert len([message for message in caplog.messages if message.startswith("Compiling")]) == 1
    assert len(sizes) > 1


@slow
def test_a_field_aware_fit_keeps_each_features_field():
    model = make(solver="sgd", model=jaxfm.FFM()).fit(FRAME, Y["rating"])
    result = pickle.loads(pickle.dumps(model.fitted_))
    params, rows = jax.tree.map(lambda part: part[0], result.params), jaxfm.encode(result.encoder, NEW)
    scores = jax.jit(jax.vmap(jaxfm.score, (None, 0)))(params, rows)
    assert_allclose(model.predict(NEW), result.units.restore(np.asarray(scores)), atol=1e-4)
    assert model.score(NEW, NEW_Y["score"]) > 0.8


def test_a_large_model_predicts_alike_without_a_padded_copy(monkeypatch):
    small, rows = fitted("als"), NEW.assign(user=NEW.user + 2)
    large, expected = replace(small), jaxfm.predict(small, rows)
    monkeypatch.setattr("jaxfm.workflow.beliefs._MOST_PADDED_BYTES", 0)
    assert_allclose(jaxfm.predict(large, rows), expected, atol=1e-6)
    assert "padded" in small._memory and "padded" not in large._memory


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("is_updated", [False, True])
def test_a_copy_of_a_fit_predicts_and_updates_alike_without_its_caches(duplicate, is_updated):
    model, rows = replace(fitted("als")), NEW.assign(user=NEW.user + 2)
    if is_updated:
        model = jaxfm.update(model, FRAME.assign(user=8)[:5], Y["rating"][:5])
    size = len(pickle.dumps(model))
    expected = jaxfm.predict(model, rows)
    updated = jaxfm.update(model, rows, NEW_Y["rating"])
    assert model.params.factors.shape[1] == len(model.encoder.names)  # These fill caches too.
    assert len(pickle.dumps(model)) < 1.02 * size
    twin = duplicate(model)
    assert twin.state is None and str(twin) == str(model)
    assert_array_equal(jaxfm.predict(twin, rows), expected)
    assert_array_equal(jaxfm.update(twin, rows, NEW_Y["rating"]).params.factors, updated.params.factors)


def test_an_optax_optimiser_pickles_with_the_estimator_and_is_left_out_of_the_fit():
    model = make(solver=jaxfm.SGD(optax.scale(-0.25)))
    model.fitted_ = replace(fitted("als"), solver=model.solver)
    twin = pickle.loads(pickle.dumps(model))
    assert twin.solver.optimizer.update(8.0, ())[0] == -2
    assert twin.fitted_.solver == jaxfm.SGD() and model.fitted_.solver is model.solver
    assert_array_equal(twin.predict(NEW), model.predict(NEW))
