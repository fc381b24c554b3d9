"""`recommend` and `similar`, against ranking every pair by `predict`."""

import itertools
from dataclasses import replace

import clicks
import numpy as np
import pytest
import tiny
from scipy.sparse import csr_array

import jaxfm
from jaxfm.workflow import recommend, towers

QUERIES = {"user": np.array([0, 3, 7, 99, 3]), "price": np.array([0.5, -1, 0, 1, 2])}
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Most of column")


def check(fitted, queries, items, of_item=None, **options):
    """The lists hold every item, in order, with the score that `predict` gives it."""
    found, scores = jaxfm.recommend(fitted, queries, k=len(items), **options)
    assert all(sorted(row) == sorted(items) for row in found.tolist())
    assert (np.diff(scores) <= 1e-7).all()
    pairs = {name: np.repeat(column, len(items)) for name, column in queries.items()} | {
        "item": found.ravel()
    }
    pairs |= of_item(found.ravel()) if of_item else {}
    np.testing.assert_allclose(scores.ravel(), jaxfm.predict(fitted, pairs), atol=2e-5)
    np.testing.assert_array_equal(jaxfm.recommend(fitted, queries, k=2, **options)[0], found[:, :2])


def given(table, task=None, draws=(), **options):
    """A model with random weights, which takes no fit."""
    encoder, rng = jaxfm.encoder(table, **options), np.random.default_rng(0)
    shapes = (), (encoder.n_features,), (encoder.n_features, 2)
    params = jaxfm.FMParams(*(rng.normal(size=draws + shape) for shape in shapes))
    return jaxfm.from_params(params, encoder, task)


@pytest.mark.parametrize(
    ("solver", "task"),
    [
        ("gibbs", "regression"),
        pytest.param("gibbs", "binary", marks=slow),
        pytest.param("gibbs", "ordinal", marks=slow),
        pytest.param("gibbs", "noise_by", marks=slow),
        pytest.param("als", "regression", marks=slow),
        pytest.param("als", "binary", marks=slow),
        pytest.param("sgd", "regression", marks=slow),
        pytest.param("sgd", "binary", marks=slow),
        pytest.param("sgd", "ordinal", marks=slow),
    ],
)
def test_fitted_updated_and_loaded_models_rank_as_predict_does(solver, task, tmp_path):
    fitted = tiny.fitted(solver, task)
    check(fitted, QUERIES, range(6))
    rows = {"user": [50, 3], "item": [6, 0], "price": [0.0, 1.0]}
    newer = jaxfm.update(fitted, rows, tiny.Y[tiny.TASKS[task][1]][:2])
    jaxfm.save(newer, tmp_path / "model")
    for each in (newer, jaxfm.load(tmp_path / "model")):
        check(each, QUERIES | {"user": np.array([0, 3, 50, 99, 3])}, range(7))
    check(fitted, QUERIES, [4, 1, 88], candidates=[4, 1, 88, 4])


@slow
@pytest.mark.parametrize(
    ("solver", "task", "target"),
    [
        ("gibbs", jaxfm.Ordinal(noise_by=["user", "item"]), "stars"),
        (jaxfm.NUTS(warmup=20, draws=10), jaxfm.Binary("logit"), "liked"),
    ],
)
def test_other_posteriors_rank_as_predict_does(solver, task, target):
    check(tiny.fit(tiny.X, tiny.Y[target], solver, task=task), QUERIES, range(6))


@pytest.mark.parametrize("draws", [(), (4,)])
def test_probabilities_rank_as_predict_does(draws):
    check(given(tiny.X, jaxfm.Binary(), draws, categorical=["user", "item"]), QUERIES, range(6))


@pytest.mark.parametrize("loss", ["squared", "softmax", pytest.param("bpr", marks=slow)])
def test_rankings_rank_as_predict_does(loss):
    check(clicks.fitted(loss), {"user": np.array([0, 1, 999])}, range(30))


def test_many_blocks_give_the_lists_of_one(monkeypatch):
    fitted, options = clicks.fitted("squared"), {"k": 5, "exclude": clicks.TRAIN}
    whole = jaxfm.recommend(fitted, clicks.USERS, **options)
    monkeypatch.setattr(towers, "_HOST_CELLS", 16)
    items, scores = jaxfm.recommend(replace(fitted), clicks.USERS, **options)
    np.testing.assert_array_equal(items, whole[0])
    np.testing.assert_allclose(scores, whole[1], atol=1e-6)


def test_scores_are_not_clipped():
    fitted = tiny.fitted("gibbs")
    clipped = replace(fitted, units=replace(fitted.units, levels=(-0.1, 0.1)))
    np.testing.assert_array_equal(jaxfm.recommend(clipped, QUERIES)[1], jaxfm.recommend(fitted, QUERIES)[1])


def test_a_matrix_recommends_its_columns():
    def one_hot(user, item):
        return csr_array(np.eye(90)[user] + np.eye(90)[60 + item])

    X, fields = one_hot(**clicks.TRAIN), ["user"] * 60 + ["item"] * 30
    fitted = clicks.fit(X, fields=fields, categorical=None)
    items, scores = jaxfm.recommend(fitted, csr_array(np.eye(90)[:1]), k=30, exclude={"item": [60]})
    expected = jaxfm.predict(fitted, one_hot(np.zeros(29, int), np.arange(1, 30)))
    assert items[0].tolist() == [*(61 + np.argsort(-expected)), None]
    np.testing.assert_allclose(scores[0, :29], np.sort(expected)[::-1], atol=1e-6)


@slow
def test_a_regression_looks_up_what_the_item_determines(tmp_path):
    def of_item(items):
        return {"genre": clicks.genre(items), "length": 1.5 * items}

    jaxfm.save(tiny.fit(tiny.X | of_item(tiny.X["item"]), tiny.Y["rating"], "als"), tmp_path / "model")
    fitted = jaxfm.load(tmp_path / "model")
    check(fitted, QUERIES, range(6), of_item)
    items = np.array([0, 1, 9])
    check(fitted, QUERIES, items, of_item, candidates={"item": items} | of_item(items))


def test_exclude_matches_on_the_columns_that_it_has():
    fitted = tiny.fitted("gibbs")

    def missing(exclude):
        return [set(range(6)) - set(row) for row in jaxfm.recommend(fitted, QUERIES, exclude=exclude)[0]]

    assert missing({"item": [2, 77]}) == [{2}] * 5
    assert missing({"user": [3, 99, 98, 3], "item": [1, 2, 3, 4]}) == [set(), {1, 4}, set(), {2}, {1, 4}]
    assert missing({"user": ["3"], "item": [1.0], "unrelated": [0]}) == [set(), {1}, set(), set(), {1}]
    assert missing({"user": [3, 3], "price": [2, 0.5], "item": [1, 2]}) == [set(), set(), set(), set(), {1}]
    assert missing({"user": [], "item": []}) == [set()] * 5


def test_short_lists_and_empty_input():
    fitted = clicks.fitted("squared")
    items, scores = jaxfm.recommend(fitted, {"user": [0]}, k=3, candidates=[1, 0, 2], exclude={"item": [2]})
    assert items.tolist() == [[0, 1, None]]
    assert np.isfinite(scores).tolist() == [[True, True, False]]
    assert jaxfm.recommend(fitted, {"user": [0]}, k=2, candidates=[])[0].tolist() == [[None, None]]
    assert [part.shape for part in jaxfm.recommend(fitted, {"user": []}, exclude=clicks.TRAIN)] == [
        (0, 10)
    ] * 2


@pytest.mark.parametrize("ids", [["7", "007", "é"], ["7", "8", "-1"], [2**60, 2**60 + 1, -1]])
def test_ids_come_back_as_given(ids, tmp_path):
    jaxfm.save(given({"user": list("abc"), "item": ids}, categorical=["item"]), tmp_path / "model")
    fitted = jaxfm.load(tmp_path / "model")
    check(fitted, {"user": ["a"]}, ids)
    found = jaxfm.recommend(fitted, {"user": ["a"]}, k=2, exclude={"item": ids[:1]})[0]
    assert set(found[0].tolist()) == set(ids[1:])
    assert set(jaxfm.similar(fitted, "item", ids[:1], k=2)[0][0].tolist()) == set(ids[1:])


def test_thompson_sampling_scores_each_query_under_one_draw():
    fitted, queries = tiny.fitted("gibbs"), {"user": np.zeros(8, int), "price": np.zeros(8)}
    items, scores = jaxfm.recommend(fitted, queries, k=6, key=1)
    draws = jaxfm.predict_draws(fitted, {"user": [0] * 6, "item": range(6), "price": [0.0] * 6})
    errors = np.abs(draws[:, items] - scores).max(-1)
    assert errors.min(0).max() < 1e-5
    assert len(set(errors.argmin(0))) > 3
    np.testing.assert_array_equal(jaxfm.recommend(fitted, queries, k=6, key=1)[1], scores)
    assert (jaxfm.recommend(fitted, queries, k=6, key=2)[1] != scores).any()


def test_thompson_sampling_explores_more_for_an_unseen_user():
    def firsts(user):
        queries = {"user": [user] * 100, "price": [0.0] * 100}
        return set(jaxfm.recommend(tiny.fitted("gibbs"), queries, k=1, key=0)[0].ravel())

    assert len(firsts(99)) > len(firsts(0))


@pytest.mark.parametrize("loss", ["squared", "softmax"])
def test_similar_items_share_a_genre(loss):
    items, scores = jaxfm.similar(clicks.fitted(loss), "item", range(30), k=5)
    assert (items != np.arange(30)[:, None]).all()
    assert (items % 3 == np.arange(30)[:, None] % 3).all()
    assert (np.diff(scores) <= 0).all()


def test_varying_sizes_compile_a_few_times():
    def compiled():
        return towers.score_block._cache_size() + recommend.top_k._cache_size()

    fitted, before = clicks.fitted("squared"), compiled()
    for count, n_items in zip(range(1, 61), itertools.cycle(range(50, 120, 3))):
        jaxfm.recommend(fitted, {"user": np.arange(count)}, k=7, candidates=range(n_items))
    assert compiled() - before <= 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"key": 0}, "needs a posterior"),
        ({"item": "film"}, "'film' is not"),
        ({"exclude": [1, 2]}, "exclude must be a table"),
        ({"exclude": {"person": [1], "item": [2]}}, "none of them to match on"),
        ({"candidates": [1, None]}, "missing id"),
        ({"candidates": {"item": [1], "user": [2]}}, "Both queries and candidates"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxfm.recommend(clicks.fitted("squared"), clicks.USERS, **options)
