"""`fit(start=)`: going on exactly, and beginning from other weights."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
import sided
import tiny
from sided import SMALL, reloaded, rmse
from tiny import NEW_X, NEW_Y, X, Y

import jaxfm
from jaxfm import ALS, SGD, Gibbs

slow = partial(pytest.param, marks=pytest.mark.slow)
ADAM = optax.adam(optax.cosine_decay_schedule(0.05, 300))
ONE_STEP = {"gibbs": Gibbs(warmup=0, draws=1, thin=1), "als": ALS(sweeps=1), "sgd": SGD(epochs=1)}


def assert_same_draws(one, other):
    jax.tree.map(np.testing.assert_array_equal, one.draws, other.draws)


def error(fitted):
    """Of the last draw alone, on new rows."""
    last = jax.tree.map(lambda part: np.asarray(part)[-1], fitted.params)
    score = jaxfm.predict(jaxfm.from_params(last, fitted.encoder), NEW_X)
    return np.sqrt(np.mean((fitted.units.restore(score) - NEW_Y["score"]) ** 2))


@pytest.mark.parametrize(
    ("first", "second", "whole"),
    [
        (Gibbs(0, 10), Gibbs(0, 10), Gibbs(10, 10)),
        (Gibbs(9, 1), Gibbs(4, 6), Gibbs(14, 6)),
        (Gibbs(3, 7, chains=2), Gibbs(2, 8, chains=2), Gibbs(12, 8, chains=2)),
        (ALS(10), ALS(10), ALS(20)),
        (ALS(1), ALS(19), ALS(20)),
        slow(ALS(10, l2=2), ALS(10, l2=2), ALS(20, l2=2)),
        (SGD(epochs=10), SGD(epochs=10), SGD(epochs=20)),
        slow(SGD(ADAM, 10), SGD(ADAM, 10), SGD(ADAM, 20)),
        slow(*(SGD(ADAM, epochs, rowwise=True) for epochs in (10, 10, 20))),
    ],
)
def test_more_steps_equal_a_longer_fit(first, second, whole):
    fit = partial(tiny.fit, X, Y["rating"], key=3)
    start, longer = fit(first), fit(whole)
    for _ in range(2):  # A start is not used up.
        resumed = fit(second, start=start)
        assert_same_draws(resumed, longer)
        np.testing.assert_array_equal(
            resumed.trace["loss"], longer.trace["loss"][longer.trace["step"] > first.steps]
        )


@pytest.mark.parametrize(
    ("half", "whole"),
    [(Gibbs(5, 5), Gibbs(15, 5)), (ALS(10), ALS(20)), slow(SGD(epochs=10), SGD(epochs=20))],
)
def test_more_steps_equal_a_longer_fit_with_side_tables(half, whole):
    assert_same_draws(sided.fit(half, start=sided.fit(half)), sided.fit(whole))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "ordinal", "noise_by"])
def test_more_sweeps_equal_a_longer_fit_of_any_task(task):
    fit = partial(tiny.fit, X, Y[tiny.TASKS[task][1]], task=tiny.TASKS[task][0])
    assert_same_draws(fit(Gibbs(5, 5), start=fit(Gibbs(5, 5))), fit(Gibbs(15, 5)))


def test_other_rows_attributes_or_settings_begin_a_new_run():
    other_users = SMALL.users | {"age": SMALL.users["age"][::-1]}
    for fitted in (
        tiny.fit(X, NEW_Y["rating"], "als", start=tiny.fitted("als")),
        tiny.fit(X, Y["rating"], replace(ONE_STEP["gibbs"], chains=2), start=tiny.fitted("gibbs")),
        sided.fit("als", side=other_users, start=sided.fitted("als")),
    ):
        assert fitted.trace["step"][0] == 1


@pytest.mark.parametrize("source", ["loaded", "updated", "other solver", "other data", "params"])
@pytest.mark.parametrize("solver", ONE_STEP)
def test_one_step_keeps_a_good_start(solver, source, tmp_path):
    good = tiny.fitted(solver)
    if source == "other data":  # Its features are numbered otherwise, and its target has other units.
        rows = {"price": X["price"], "item": X["item"], "user": np.append(-1, X["user"][1:])}
        start = tiny.fit(rows, np.append(12, Y["rating"][1:]), solver, weights=np.append(0.2, np.ones(239)))
    else:
        start = {
            "loaded": lambda: reloaded(good, tmp_path),
            "updated": lambda: jaxfm.update(good, {"user": [-1], "item": [0], "price": [0.0]}, [0.0]),
            "other solver": lambda: tiny.fitted("gibbs" if solver == "als" else "als"),
            "params": lambda: good.params,
        }[source]()
    warm = tiny.fit(X, Y["rating"], ONE_STEP[solver], start=start)
    if solver == "gibbs":  # One draw's error varies by a third, so means of draws are compared.
        keys = [tiny.fit(X, Y["rating"], ONE_STEP[solver], start=start, key=key) for key in range(1, 12)]
        usual = np.sqrt(((jaxfm.predict_draws(good, NEW_X) - NEW_Y["score"]) ** 2).mean(1)).mean()
        assert np.mean([error(each) for each in (warm, *keys)]) < 1.15 * usual
    else:
        assert error(warm) < 1.3 * error(good)
        assert error(tiny.fit(X, Y["rating"], ONE_STEP[solver])) > 1.5 * error(good)
    assert warm.trace["loss"][0] < 1.3 * good.trace["loss"][-10:].mean()


@pytest.mark.parametrize("solver", ONE_STEP)
@pytest.mark.parametrize("size", [0, 1])
def test_an_unfitted_start_is_as_good_as_none(solver, size):
    start = jaxfm.init(jax.random.key(0), jaxfm.FM(2), 15)
    fitted = tiny.fit(X, Y["rating"], solver, start=start._replace(factors=size * start.factors))
    assert rmse(fitted, NEW_X, NEW_Y["rating"]) < 1.05 * rmse(tiny.fitted(solver), NEW_X, NEW_Y["rating"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "task"),
    [
        ("gibbs", "sgd", "binary"),
        ("sgd", "als", "binary"),
        ("gibbs", "sgd", "ordinal"),
        ("sgd", "gibbs", "ordinal"),
    ],
)
def test_a_start_carries_over_between_links(first, second, task):
    start, (chosen, name) = tiny.fitted(first, task), tiny.TASKS[task]
    fit = partial(tiny.fit, X, Y[name], ONE_STEP[second], task=chosen)
    warm, cold = (
        np.mean([fit(start=at, key=key).trace["loss"] for key in range(12)]) for at in (start, None)
    )
    # A draw fits its training rows less closely than a point estimate does.
    settled = max(tiny.fitted(solver, task).trace["loss"][-10:].mean() for solver in (first, second))
    assert warm < min(settled + 0.05, cold)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [Gibbs(0, 20), ALS(2), SGD(epochs=2)], ids=["gibbs", "als", "sgd"])
def test_a_start_keeps_what_attributes_said_of_rare_ids(solver, tmp_path):
    data = sided.world(1200, 30, (1, 3))
    fit = partial(sided.fit, data=data, history=(), model=jaxfm.FM(4))
    good = fit(type(solver)())
    warm = fit(solver, start=reloaded(good, tmp_path))
    for rows in ((data.warm_X, data.warm_y), (data.cold_X, data.cold_y)):
        assert rmse(warm, *rows) < 1.05 * rmse(good, *rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": jaxfm.NUTS()}, "NUTS takes no start"),
        ({"model": jaxfm.FM(3)}, "start has rank 2, and the model 3"),
        ({"y": Y["liked"]}, "cannot start Binary"),
        ({"X": {"other": X["user"]}, "categorical": ["other"]}, "no feature in common"),
        ({"start": "model.safetensors"}, "must be a Fitted or parameters"),
        ({"start": jaxfm.FMParams(0, np.zeros(3), np.zeros((3, 2)))}, r"shape \(15, 2\)"),
        ({"start": jaxfm.FMParams(np.nan, np.zeros(15), np.zeros((15, 2)))}, "NaN"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.fit(**{"X": X, "y": Y["rating"], "solver": "als", "start": tiny.fitted("als")} | options)
