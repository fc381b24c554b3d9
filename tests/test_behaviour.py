"""What `fit` promises: repeatable results, early refusals, traces and limits on memory."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny import NEW_X, NEW_Y, SOLVERS, TASKS, X, Y, fit, fitted, simulate, take

import jaxfm
from jaxfm import ALS, SGD, Binary, Gibbs, Ordinal, Regression

every_solver = pytest.mark.parametrize("solver", SOLVERS)


def with_value(values, row, value):
    return [value if at == row else other for at, other in enumerate(values.tolist())]


@every_solver
def test_the_same_key_gives_the_same_bits(solver):
    for key in (0, jax.random.key(0), jax.random.PRNGKey(0)):
        jax.tree.map(assert_array_equal, fit(X, Y["rating"], solver, key=key).params, fitted(solver).params)
    assert (fit(X, Y["rating"], solver, key=2**32).params.factors != fitted(solver).params.factors).all()


@pytest.mark.parametrize("solver", ["gibbs", "als"])
def test_a_prediction_does_not_depend_on_the_other_rows(solver):
    model, (table, _) = fitted(solver), simulate(12_345, 2)
    table["user"][::1000] = 99
    together = jaxfm.predict(model, table)
    assert together.shape == (12_345,)
    for rows in (slice(0), slice(1, 2), slice(12_344, None), slice(999, 1002)):
        assert_allclose(jaxfm.predict(model, take(table, rows)), together[rows], atol=1e-5)


REFUSED = [
    ({"y": np.ones(240)}, "only one label, 1.0, from row 0"),
    ({"y": ["yes"] * 240, "task": Binary()}, "only one label, 'yes'"),
    ({"y": with_value(Y["rating"], 7, np.nan)}, "missing in 1 of 240 rows, first in row 7"),
    ({"y": with_value(Y["liked"].astype(str), 8, None)}, "missing .* first in row 8"),
    ({"y": pd.Categorical(with_value(Y["stars"], 6, None), ordered=True)}, "missing .* first in row 6"),
    ({"y": with_value(Y["rating"], 9, -np.inf)}, "infinite in row 9"),
    ({"y": Y["rating"][1:]}, "240 rows but y has 239"),
    ({"y": None}, "no target"),
    ({"y": "rating"}, "no column 'rating'"),
    ({"y": Y["stars"].astype(str)}, "regression needs numbers"),
    ({"y": Y["stars"], "task": Binary()}, "two labels, but the target has 4"),
    ({"y": Y["stars"].astype(str), "task": Ordinal()}, "order of the labels"),
    ({"y": pd.Categorical(Y["stars"].astype(str)), "task": Ordinal()}, "order of the labels"),
    ({"y": Y["stars"], "task": Ordinal(labels=[1, 2, 3])}, "is 4 in row"),
    ({"task": Ordinal()}, "128 labels at most"),
    ({"X": take(X, slice(0)), "y": []}, "no rows"),
    ({"X": X | {"price": with_value(X["price"], 3, np.inf)}}, "'price' is infinite in row 3"),
    ({"categorical": None}, r"categorical=\['user', 'item'\]"),
    ({"weights": -np.ones(240)}, "row 0 has -1"),
    ({"weights": with_value(np.ones(240), 5, np.nan)}, "row 5 has nan"),
    ({"weights": np.zeros(240)}, "all weights are 0"),
    ({"weights": np.ones(3)}, "240 numbers"),
    ({"weights": "w"}, "no column 'w', which weights names"),
    ({"y": Y["liked"], "weights": np.full(240, 0.5)}, "Gibbs takes only whole weights"),
    ({"task": Regression(noise_by="price")}, "id columns, which 'price' is not"),
    ({"task": Regression(noise_by="numbers")}, "id columns, which 'numbers' is not"),
    ({"task": Regression(noise_by="shop")}, "'shop' is not. There are: 'user', 'item'"),
    ({"validation": (X,)}, "validation must be a pair"),
    ({"validation": ({"user": [0]}, [1.0])}, "no column 'item', 'price'"),
    ({"validation": (take(X, slice(0)), [])}, "no rows"),
    ({"y": Y["liked"], "validation": (X, Y["stars"])}, "but the labels are 0, 1"),
    ({"solver": ALS(l2=[1, 2])}, "l2"),
    ({"solver": ALS}, r"solver must be .*jaxfm.ALS\(\)"),
    ({"task": "binary"}, "task must be"),
    ({"model": 8}, "model must be"),
    ({"key": -1}, "key must be"),
    ({"key": 0.5}, "key must be"),
    ({"callback": "print"}, "callback must be"),
    ({"model": jaxfm.FM(rank=10**6)}, r"needs about [\d,]+ GB.*Lower FM\(rank=\)"),
    ({"y": Y["stars"], "task": Ordinal(), "solver": ALS()}, "ALS cannot .* can: Gibbs, NUTS, SGD."),
    ({"y": Y["stars"], "task": Ordinal(noise_by="user"), "solver": SGD()}, "SGD cannot .* can: Gibbs, NUTS."),
    ({"task": Regression(noise_by="user"), "solver": ALS()}, "ALS cannot .* can: Gibbs, NUTS."),
    ({"y": Y["liked"], "task": Binary("logit"), "solver": Gibbs()}, "Gibbs cannot .* can: NUTS, SGD."),
    ({"y": Y["liked"], "task": Binary("logit"), "solver": ALS()}, "ALS cannot .* can: NUTS, SGD."),
]


@pytest.mark.parametrize(("change", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_bad_input_is_refused_before_any_compiling(change, message):
    # No other test fits this rank, so reaching a solver would trace it.
    arguments = {"X": X, "y": Y["rating"], "model": jaxfm.FM(rank=13), "categorical": ["user", "item"]}
    with jax.no_tracing(), pytest.raises((ValueError, TypeError, MemoryError), match=message):
        jaxfm.fit(**arguments | change)


def test_a_diverging_step_size_names_the_epoch_and_the_setting():
    with pytest.raises(FloatingPointError, match=r"epoch 1: lower the learning rate of SGD\(optimizer=\)"):
        fit(X, Y["rating"], SGD(optax.sgd(1e3)))


def test_draws_beyond_the_budget_are_thinned_and_the_summary_says_so():
    whole = fit(X, Y["rating"], replace(SOLVERS["gibbs"], chains=2))
    size = sum(part.nbytes for part in jax.tree.leaves((whole.params, whole.hyper)))
    thinned = fit(X, Y["rating"], replace(whole.solver, max_bytes=size / 2))
    assert "draws: 28 in 2 chains, thinned from 80" in str(thinned) and "thinned" not in str(whole)
    chains = np.reshape(whole.params.bias, (2, 40))
    assert_array_equal(thinned.params.bias, chains[:, ::3].ravel())
    assert_array_equal(chains[0], fitted("gibbs").params.bias)
    assert (chains[0] != chains[1]).all()


@pytest.mark.parametrize(
    ("solver", "task"),
    [
        ("gibbs", "regression"),
        ("gibbs", "binary"),
        ("als", "regression"),
        ("sgd", "binary"),
        ("gibbs", "ordinal"),
    ],
)
@pytest.mark.slow
def test_the_last_validation_loss_is_that_of_the_result(solver, task):
    (settings, target), seen = TASKS[task], []
    chosen = replace(SOLVERS[solver], **{"gibbs": {"chains": 2}, "sgd": {"patience": None}}.get(solver, {}))
    validation = NEW_X | {"y": NEW_Y[target]}, None
    model = fit(X | {"y": Y[target]}, "y", chosen, task=settings, validation=validation, callback=seen.append)
    figures, trace = jaxfm.evaluate(model, *validation), model.trace
    loss = figures["rmse"] if task == "regression" else figures["log_loss"]
    assert trace["validation_loss"][-1] == pytest.approx(loss ** (2 if task == "regression" else 1), rel=1e-4)
    assert f"{loss:.4g}, at step {chosen.steps}" in str(model)
    assert trace["step"].tolist() == [*range(1, chosen.steps + 1)] * model.chains
    assert seen == pd.DataFrame(trace).to_dict("records")
    unwatched = fitted(solver, task)
    assert_array_equal(model.params.factors[: unwatched.n_draws], unwatched.params.factors)


def test_sgd_stops_early_and_keeps_its_best_epoch():
    noise = np.random.default_rng(0).normal(size=(2, 240))
    model = fit(X, noise[0], SGD(epochs=200, patience=4), validation=(NEW_X, noise[1]))
    losses = model.trace["validation_loss"]
    assert len(losses) == losses.argmin() + 1 + 4 < 200
    assert jaxfm.evaluate(model, NEW_X, noise[1])["rmse"] ** 2 == pytest.approx(losses.min(), rel=1e-5)
    assert f"at step {losses.argmin() + 1}" in str(model)


@pytest.mark.parametrize(("task", "figure", "power"), [("regression", "rmse", 2), ("binary", "log_loss", 1)])
def test_the_training_loss_is_in_the_targets_units(task, figure, power):
    model = fitted("als", task)
    expected = jaxfm.evaluate(model, X, Y[TASKS[task][1]])[figure] ** power
    assert model.trace["loss"][-1] == pytest.approx(expected, rel=0.05)


def test_progress_goes_to_standard_error_and_only_on_request(capsys):
    fit(X, Y["rating"], "als")
    assert capsys.readouterr() == ("", "")
    fit(X, Y["rating"], "als", progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "15/15" in err
