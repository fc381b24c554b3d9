"""Fitting and updating rankings."""

import clicks
import jax
import numpy as np
import pytest
from clicks import TEST, TRAIN, share_in_genre
from scipy.special import logsumexp

import jaxfm
from jaxfm.data.encoder import design
from jaxfm.data.lookup import find_lookups
from jaxfm.data.rows import Rows
from jaxfm.solvers import choices

slow = pytest.mark.slow
LOSSES = ["squared", "softmax", pytest.param("bpr", marks=slow)]


def towers_of(fitted):
    """The factors of the users, and of the items."""
    return np.split(np.asarray(fitted.params.factors[0], float), [-clicks.N_ITEMS])


@pytest.mark.parametrize("loss", LOSSES)
def test_clicks_alone_teach_each_user_s_genre(loss):
    assert share_in_genre(clicks.fitted(loss), exclude=TRAIN) > 0.9
    assert f"ranks 'item' ({loss} loss)" in str(clicks.fitted(loss))


def test_the_default_solver_follows_the_columns():
    assert isinstance(clicks.fit(solver=None, task=jaxfm.Ranking(item="item")).solver, jaxfm.ALS)
    with pytest.raises(ValueError, match=r"one id column.*can: SGD"):
        clicks.fit(TRAIN | {"hour": np.arange(360) % 7 / 7}, task=jaxfm.Ranking(item="item"))


def test_the_als_objective_is_the_dense_one_and_never_rises():
    strength = np.tile([1, 1, 1, 1, 3, 7], 60)
    shorter, longer = (clicks.fit(y=strength, solver=jaxfm.ALS(sweeps, l2=0.3)) for sweeps in (4, 12))
    (users, items), confidence = towers_of(shorter), np.zeros((60, 30))
    confidence[TRAIN["user"], TRAIN["item"]] = np.log2(1 + strength)
    score = users @ items.T
    dense = (confidence * (1 - score) ** 2 + float(shorter.hyper["unobserved"][0]) * score**2).sum()
    dense += 0.3 * ((users**2).sum() + (items**2).sum())
    # The trace holds the state before each sweep, halved as a deviance is.
    assert longer.trace["objective"][4] == pytest.approx(dense / confidence.sum() / 2, rel=1e-4)
    assert (np.diff(longer.trace["objective"]) < 1e-6).all()


def test_the_unit_of_strength_does_not_matter_and_0_is_no_choice():
    table = {name: np.append(column, 5) for name, column in TRAIN.items()}
    fitted = clicks.fit(table, np.append(np.full(360, 1000), 0))
    np.testing.assert_allclose(fitted.params.factors, clicks.fitted("squared").params.factors, atol=1e-6)


def test_the_sampled_softmax_is_close_to_the_full_one():
    task, rng = jaxfm.Ranking(item="item", loss="softmax"), np.random.default_rng(0)
    popularity, chosen = rng.integers(1, 100, 500), rng.integers(500, size=20)
    score = (np.log(popularity) + 0.5 * rng.normal(size=(20, 500))).astype("f4")
    chance, own = choices.rival_chances(task, popularity), score[np.arange(20), chosen]
    rows = Rows(np.zeros((500, 1), "i4"), np.ones((500, 1), "f4"))
    ends, stands_for = np.cumsum(chance), 1 / (choices.RIVALS["softmax"] * chance)
    shelf = jax.device_put(choices.Shelf(rows, ends.astype("f4"), stands_for.astype("f4"), None))

    def sampled(key):
        contest = choices.draw_contest(task, shelf, chosen, key)
        rivals = contest.items[20:]
        others = jax.numpy.asarray(score)[:, rivals]
        return task.choice_deviance(own, others, contest.stands_for, chosen[:, None] == rivals) / 2

    found = np.mean(np.asarray(jax.jit(jax.vmap(sampled))(jax.random.split(jax.random.key(0), 200))), 0)
    np.testing.assert_allclose(found, logsumexp(score, 1) - own, atol=0.03)


@pytest.mark.parametrize("loss", LOSSES)
def test_validation_stops_early_and_keeps_the_best_step(loss):
    fitted = clicks.fit(loss=loss, validation=TEST)
    curve = fitted.trace["validation_ndcg"]
    assert len(curve) == curve.argmax() + 4 < fitted.solver.steps
    assert jaxfm.evaluate(fitted, TEST, exclude=TRAIN)["ndcg"] == pytest.approx(curve.max())
    assert f"NDCG@10: {curve.max():.4g}, at step {curve.argmax() + 1}" in str(fitted)


@slow
@pytest.mark.parametrize("loss", ["squared", "softmax"])
def test_an_item_found_only_in_the_side_table_goes_to_those_who_like_its_genre(loss):
    side = {"item": np.arange(36), "genre": clicks.genre(np.arange(36))}
    fitted = clicks.fit(loss=loss, columns={"item": jaxfm.Id(side=side)})
    assert share_in_genre(fitted, k=2, candidates=range(30, 36)) > 0.95
    assert {30, 33} < set(jaxfm.recommend(fitted, {"user": [0]}, k=12)[0][0])
    newer = jaxfm.update(fitted, side={"item": [51, 52], "genre": clicks.genre([51, 52])})
    assert share_in_genre(newer, np.array([0, 1]), k=1, candidates=[51, 52]) == 1


@slow
def test_a_determined_column_is_looked_up_and_places_new_items():
    table, task = TRAIN | {"genre": clicks.genre(TRAIN["item"])}, jaxfm.Ranking(item="item")
    fitted = clicks.fit(table, task=task, solver=None)
    assert "looks up 'genre'" in str(fitted)
    assert jaxfm.evaluate(fitted, TEST, k=4, exclude=TRAIN)["hr"] > 0.9
    with pytest.warns(UserWarning, match="unseen"):
        new = {"item": [90, 91, 92], "genre": clicks.genre([90, 91, 92])}
        assert share_in_genre(fitted, k=1, candidates=new) > 0.95
    as_query = clicks.fit(table, task=jaxfm.Ranking(item="item", context="genre"), solver=jaxfm.SGD(epochs=1))
    with pytest.raises(ValueError, match="no column 'genre'"):
        jaxfm.recommend(as_query, clicks.USERS)


@slow
def test_a_context_column_changes_the_list():
    previous = np.random.default_rng(0).integers(30, size=360)
    table = {"user": TRAIN["user"], "previous": previous.astype(str), "item": (previous + 1) % 30}
    # Here the item also determines the previous one.
    task = jaxfm.Ranking(item="item", context="previous")
    fitted = clicks.fit(table, task=task, solver=None, model=jaxfm.FM(rank=8))
    items = jaxfm.recommend(fitted, {"user": [0] * 30, "previous": range(30)}, k=1)[0]
    assert np.mean(items[:, 0] == np.arange(1, 31) % 30) > 0.9


def test_als_folds_in_a_new_user_exactly(tmp_path):
    jaxfm.save(clicks.fitted("squared"), tmp_path / "model")
    fitted = jaxfm.load(tmp_path / "model")
    newer = jaxfm.update(fitted, {"user": [99] * 3, "item": [0, 3, 3]})
    newer = jaxfm.update(newer, {"user": [99], "item": [7]})
    items, confidence = towers_of(fitted)[1], np.bincount([0, 3, 3, 7], minlength=30)
    flat, per_row = np.asarray(fitted.hyper["penalty"])[0, 0]
    gram = (items.T * (confidence + float(fitted.hyper["unobserved"][0]))) @ items
    exact = np.linalg.solve(gram + (flat + per_row * confidence.sum()) * np.eye(3), confidence @ items)
    np.testing.assert_allclose(towers_of(newer)[0][-1], exact, atol=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("copies", [1, 4])
def test_users_who_are_folded_in_score_like_fitted_ones_with_their_clicks(loss, copies):
    twins = np.concatenate([TRAIN["user"] + 60 * copy for copy in range(1, copies + 1)])
    fitted = clicks.fitted(loss)
    users, items = towers_of(jaxfm.update(fitted, {"user": twins, "item": np.tile(TRAIN["item"], copies)}))
    np.testing.assert_array_equal(items, towers_of(fitted)[1])
    old, new = (part @ (items - items.mean(0)).T for part in (users[:60], users[-60:]))
    assert np.linalg.norm(new - old) < 0.35 * np.linalg.norm(old)


def test_start_goes_on_from_a_ranking():
    half = clicks.fit(solver=jaxfm.ALS(6))
    whole = clicks.fit(solver=jaxfm.ALS(6), start=half)
    np.testing.assert_array_equal(whole.params.factors, clicks.fitted("squared").params.factors)


def test_groups_of_a_libsvm_file_teach_a_planted_order(tmp_path):
    # A group's labels rise with its first feature, which says nothing of the order within it.
    x, group = np.random.default_rng(0).normal(size=(600, 2)), np.arange(600) // 10
    y = np.digitize(x[:, 0] - x[:, 1], [-1, 0, 1]) + group % 3
    lines = [f"{y[at]} qid:{group[at]} 1:{group[at] % 3} 2:{a} 3:{b}\n" for at, (a, b) in enumerate(x)]
    (tmp_path / "train.svm").write_text("".join(lines[:400]))
    (tmp_path / "test.svm").write_text("".join(lines[400:]))
    train, test = (jaxfm.io.read(tmp_path / f"{name}.svm") for name in ("train", "test"))
    fitted = jaxfm.fit(train, task=jaxfm.Ranking(group="qid"), model=jaxfm.FM(rank=3))
    assert jaxfm.evaluate(fitted, test, k=3)["ndcg"] > 0.98
    assert jaxfm.evaluate(fitted, test, y[:399:-1], k=3)["ndcg"] < 0.8


@slow
def test_a_group_that_is_a_user_learns_that_user_s_order():
    user, item = np.indices((60, 30)).reshape(2, -1)
    table, is_held = {"user": user, "item": item, "liked": 1 * (user % 3 == item % 3)}, (user + item) % 5 == 0
    train, test = ({name: column[rows] for name, column in table.items()} for rows in (~is_held, is_held))
    task = jaxfm.Ranking(group="user")
    fitted = jaxfm.fit(train, "liked", task=task, categorical=["item"], model=jaxfm.FM(rank=3))
    assert jaxfm.evaluate(fitted, test, k=2)["ndcg"] > 0.95
    assert share_in_genre(fitted) > 0.95
    # Warnings are errors here.
    strangers = test | {"user": test["user"] + 100}
    assert jaxfm.evaluate(fitted, strangers, k=2)["ndcg"] < 0.6
    assert np.isfinite(jaxfm.predict(fitted, strangers)).all()
    with pytest.warns(UserWarning, match="'item' is unseen"):
        jaxfm.predict(fitted, test | {"item": test["item"] + 100})


@slow
def test_the_learning_curve_shows_the_validation_figure():
    fitted = clicks.fit(validation=TEST)
    line = jaxfm.plot.learning_curve(fitted).axes[1].lines[0]
    np.testing.assert_array_equal(line.get_ydata(), fitted.trace["validation_ndcg"])


BAYES = {"model": jaxfm.FM(2), "task": jaxfm.Ranking(item="item"), "n_features": 90}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fitted: jaxfm.interval(fitted, TEST), "only regression, binary and ordinal"),
        (jaxfm.diagnose, "only regression, binary and ordinal"),
        (lambda fitted: jaxfm.probabilities(fitted, TEST), "no probabilities"),
        (lambda fitted: jaxfm.plot.calibration(fitted, TEST), "only scores"),
        (lambda _: jaxfm.bayes.GibbsKernel(**BAYES), "no likelihood"),
        (lambda _: jaxfm.bayes.model(np.eye(90), **BAYES), "no likelihood"),
        (lambda _: clicks.fit(columns={"user": jaxfm.Id(history="item")}), "takes no Id.history"),
        (lambda _: clicks.fit(solver=jaxfm.Gibbs()), "Gibbs cannot"),
        (lambda _: clicks.fit(y=-np.ones(360)), "Keep only the positive rows"),
        (lambda _: clicks.fit(TRAIN | {"item": [None, *TRAIN["item"][1:]]}), "Row 0 has no 'item'"),
        (lambda _: jaxfm.Ranking(), "one of item="),
        (lambda _: jaxfm.Ranking(group="user", loss="softmax"), "must here be 'bpr'"),
    ],
)
def test_what_does_not_apply_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(clicks.fitted("squared"))


def test_a_ranking_keeps_no_attribute_of_its_users():
    user, item = np.random.default_rng(0).integers(12, size=(2, 400))
    table = {"user": user, "age": user * 1.5, "item": item, "price": item * 0.5}
    encoder = jaxfm.encoder(table, categorical=["user", "item"])
    assert find_lookups(encoder, design(encoder, table)).columns == {0: (1,), 2: (3,)}
    assert find_lookups(encoder, design(encoder, table), item="item").columns == {2: (3,)}
