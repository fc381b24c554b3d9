"""Side tables and history: their components, every solver, cold ids and the saved file."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors
import safetensors.numpy
import sided
import tiny
from scipy import sparse
from sided import SMALL, reloaded, rmse

import jaxfm
from jaxfm.data.basis import COMPONENTS, fit_basis
from jaxfm.data.encoder import from_state, to_state
from jaxfm.data.vocabulary import UNSEEN, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Most of column 'user' is unseen")
slow = partial(pytest.param, marks=pytest.mark.slow)
SOLVERS = ["gibbs", "als", slow("sgd")]


def encoder(side=SMALL.users, history=(), X=SMALL.X, **options):
    return jaxfm.encoder(X, columns={"user": jaxfm.Id(side, history), **options.pop("kinds", {})}, **options)


def similarities(coder):
    """Unlike the components themselves, these do not depend on the signs of the basis."""
    z = coder.side[0].components
    return z @ z.T


@pytest.mark.parametrize("shape", [(50, 7), (6, 40), (400, 700)])
def test_the_basis_is_that_of_a_dense_svd(shape):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=shape) * (rng.random(shape) < 0.3) * 1e6 / np.arange(1, shape[1] + 1)
    matrix = sparse.csr_array(dense.astype("f4"))
    z = fit_basis(matrix).apply(matrix)
    left, values, _ = np.linalg.svd(dense - dense.mean(0), full_matrices=False)
    assert z.shape[1] <= COMPONENTS
    exact = (left * values)[:, :COMPONENTS] / np.sqrt((values[:COMPONENTS] ** 2).sum() / shape[0])
    np.testing.assert_allclose(z @ z.T, exact @ exact.T, atol=0.01)
    np.testing.assert_allclose(z.T @ z, np.diag((z**2).sum(0)), atol=1e-3 * shape[0])


@pytest.mark.parametrize("dense", [np.zeros((3, 2)), np.ones((3, 2)), np.ones((1, 600)), np.ones((4, 600))])
def test_columns_that_never_vary_give_one_component_of_zeros(dense):
    matrix = sparse.csr_array(dense.astype("f4"))
    np.testing.assert_array_equal(fit_basis(matrix).apply(matrix), np.zeros((len(dense), 1)))


@pytest.mark.parametrize("kind", ["integers", "text", "mixed"])
@pytest.mark.parametrize("batch", [0, 1, 3, 400])
def test_a_growing_vocabulary_agrees_with_a_dict(kind, batch):
    rng = np.random.default_rng(batch)

    def ids(count):
        numbers = rng.integers(-2000, 2000, count).tolist()
        if kind == "integers":
            return pa.array([number * 2**40 for number in numbers] + [None], pa.int64())
        forms = ["é{}", "0{}", "{}x"] + ["{}", "{}" + "0" * 16] * (kind == "mixed")
        return pa.array([forms[n % len(forms)].format(n) for n in numbers] + [None], pa.large_string())

    known = vocabulary(ids(3000))
    for _ in range(4):
        new, before = ids(batch), known.texts.to_pylist()
        known, positions = known.including(new)
        texts = known.texts.to_pylist()
        assert [texts[at] for at in positions] == before
        assert (
            texts == vocabulary(pa.array([*before, *new.cast("str").to_pylist()], "large_str")).texts.tolist()
        )
        place, wanted = {text: at for at, text in enumerate(texts)}, pa.concat_arrays([new, ids(2)])
        expected = [place.get(text, UNSEEN) for text in wanted.cast("str").to_pylist()]
        assert known.find(wanted).tolist() == known.find(wanted.cast("large_str")).tolist() == expected


def test_attributes_are_never_joined_into_the_rows():
    coder = encoder(history="item")
    assert (coder.n_features, jaxfm.encode(coder, SMALL.X).index.shape) == (50, (240, 2))
    assert np.bincount(coder.side[0].groups).tolist() == [2, 1, 10]
    assert all(part in repr(coder) for part in ("with 'job': id", "with 'age': number", "history of 'item'"))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table, lambda t: pd.DataFrame(t)[::-1]])
def test_the_side_table_s_container_and_order_do_not_matter(container):
    side = container({name: cells.tolist() for name, cells in SMALL.users.items()})
    np.testing.assert_allclose(similarities(encoder(side)), similarities(encoder()), atol=1e-5)


@pytest.mark.parametrize("ids", [[7, 8, 9], [7.0, 8.0, 9.0], ["7", "8", "9"], pd.Categorical([7, 8, 9])])
def test_ids_join_by_their_text(ids):
    coder = encoder({"user": ids, "age": [1.5, 2.5, 9.5]}, X={"user": [8, 7, 8]})
    assert coder.names == ("user=7", "user=8", "user=9")
    z = coder.side[0].components[:, 0]
    np.testing.assert_allclose(z * np.sign(z[1]), [-1, 1, 6], atol=1e-5)  # The last is clipped.


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["a", "b", "a", None, "b"], None),
        ([True, False, True, None, False], None),
        ([0.5, 1.5, 0.5, None, 1.5], None),
        (pd.to_datetime(["2020-01-01", "2021-01-01", "2020-01-01", None, "2021-01-01"]), None),
        ([["a", "b"], ["b"], ["b", "a"], [], ["b"]], None),
        ([{"a": 2.0}, {"a": 1.0}, {"a": 2.0}, None, {"a": 1.0}], None),
        (["a|b", "b", "b|a", None, "b"], jaxfm.Tokens("|")),
        ([10, 30, 10, 20, 30], jaxfm.Id()),
    ],
)
def test_an_attribute_may_be_of_any_kind(cells, kind):
    side, X = {"user": list("vwxyz"), "it": cells}, {"user": list("vwxy")}
    z = encoder(side, X=X, kinds={"it": kind} if kind else {}).side[0].components
    np.testing.assert_allclose(z[[2, 4]], z[[0, 1]], atol=1e-5)
    assert np.abs(z[0] - z[1]).max() > 0.5


def test_ids_may_be_missing_on_either_side():
    side = {"user": ["a", None, "b", None, "late"], "age": [1.5, 7.5, 2.5, 8.5, 2.5]}
    coder = encoder(side, X={"user": ["a", "b", "c", None]})
    assert coder.names == ("user=a", "user=b", "user=c", "user=late", "user missing")
    z = coder.side[0].components[:, 0]
    np.testing.assert_allclose(z * np.sign(z[1]), [-1, 1, 0, 1, 0], atol=1e-5)


def test_ids_without_rows_do_not_shape_the_basis():
    alone = encoder(tiny.take(SMALL.users, slice(30)))
    beside = encoder(SMALL.users | {"age": np.where(np.arange(40) < 30, SMALL.users["age"], 1e4)})
    rows = [beside.names.index(name) for name in alone.names[:30]]
    np.testing.assert_allclose(similarities(beside)[np.ix_(rows, rows)], similarities(alone), atol=1e-5)


def test_history_is_the_set_of_what_an_id_met_over_the_root_of_its_size():
    X = {"user": list("aaabbcd"), "item": list("xxyxyzx")}
    met = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1], [1, 0, 0]]) / np.sqrt([[2], [2], [1], [1]])
    met -= met.mean(0)
    expected = met @ met.T / (met**2).sum(1).mean()
    np.testing.assert_allclose(similarities(encoder(None, "item", X)), expected, atol=1e-5)


def test_whole_numbers_that_a_history_names_are_ids():
    assert encoder(None, "item", {"user": list("abc"), "item": [5, 6, 7]}).kinds["item"] == jaxfm.Id()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"side": {"user": ["001", "002", "001"], "a": list("xyz")}}, r"'001' more than once.*Tokens.*agg"),
        ({"side": {"id": ["001"], "a": ["x"]}}, "column of that name.*reset_index"),
        ({"side": {"user": ["001"]}}, "no columns besides"),
        (
            {"side": {"user": [1, 2], "a": ["x", "y"]}},
            "none of that column's ids: it has 1, 2, and X has '000'",
        ),
        ({"side": {"user": [], "a": []}}, "it has no rows"),
        ({"side": {"user": ["001", "002"], "a": ["x"]}}, "side table of 'user'.*differ in length"),
        ({"side": {"user": ["001", "002", "003"], "zip": [1, 2, 3]}}, "'zip' could be ids or amounts"),
        ({"side": "users.csv"}, "must be a table"),
        ({"history": "user"}, "another Id or Tokens column"),
        ({"history": "job"}, "no column 'job', which the history of 'user' names"),
        ({"kinds": {"job": jaxfm.Id(history="item")}}, "'job' is in a side table"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        encoder(**options)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("solver", SOLVERS)
def test_cold_ids_are_predicted_from_their_attributes(solver):
    plain = sided.fit(solver, side=None, history=())
    assert rmse(sided.fitted(solver), SMALL.cold_X, SMALL.cold_y) < 0.7 * rmse(
        plain, SMALL.cold_X, SMALL.cold_y
    )


def test_the_less_is_known_of_an_id_the_wider_its_interval():
    def width(X):
        return np.diff(jaxfm.interval(sided.fitted("gibbs"), X, of="mean"), axis=0).mean()

    unknown = SMALL.cold_X | {"user": ["nobody"] * 240}
    assert 1.3 * width(SMALL.warm_X) < width(SMALL.cold_X) < width(unknown) / 1.3


def test_validation_rows_and_rows_of_weight_zero_stay_out_of_history():
    both = {name: np.append(SMALL.X[name], SMALL.cold_X[name]) for name in SMALL.X}
    data = SMALL._replace(X=both, y=np.append(SMALL.y, SMALL.cold_y))
    fitted = sided.fit("als", data, weights=np.repeat([1, 0], 240), validation=(SMALL.cold_X, SMALL.cold_y))
    jaxfm.predict(fitted, SMALL.warm_X)
    np.testing.assert_array_equal(similarities(fitted.encoder), similarities(sided.fitted("als").encoder))
    np.testing.assert_allclose(fitted.params.factors, sided.fitted("als").params.factors, atol=1e-6)
    last = fitted.trace["validation_loss"][-1]
    assert last == pytest.approx(rmse(fitted, SMALL.cold_X, SMALL.cold_y) ** 2, rel=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_saved_model_predicts_the_same(solver, tmp_path):
    fitted = sided.fitted(solver)
    loaded, X = reloaded(fitted, tmp_path), SMALL.cold_X | {"user": np.resize(["001", "035", "new"], 240)}
    for function in [jaxfm.predict] + [jaxfm.interval] * fitted.is_posterior:
        np.testing.assert_array_equal(function(loaded, X), function(fitted, X))
    assert repr(loaded) == repr(fitted)
    with pytest.raises(ValueError, match="lacks the attributes of its training ids"):
        _ = loaded.encoder.side


def test_the_file_has_no_attributes_of_ids_with_rows():
    arrays = to_state(encoder(history="item"))[1]
    assert [np.diff(arrays[f"side0.{group}.starts"]).sum() for group in range(3)] == [10, 10, 0]


@pytest.mark.parametrize("damage", ["drop", "cut", "type", "wild"])
def test_every_damaged_side_array_is_refused(damage):
    meta, arrays = to_state(encoder())
    names = [name for name in arrays if name.startswith("side") and arrays[name].size > 1]
    assert len(names) > 12
    for name in names:
        array = arrays[name]
        if damage == "wild" and array.dtype == np.uint8:
            continue
        wild = np.full_like(array, np.nan if array.dtype.kind == "f" else 100)
        changed = {
            "drop": {},
            "cut": {name: array[1:]},
            "type": {name: array.astype("f2")},
            "wild": {name: wild},
        }
        with pytest.raises(ValueError, match="damaged"):
            from_state(meta, {key: part for key, part in arrays.items() if key != name} | changed[damage])


@pytest.mark.parametrize("change", [{"column": 1}, {"column": 2}, {"sample_size": 0.0}, {"groups": []}])
def test_damaged_side_settings_are_refused(change):
    meta, arrays = to_state(encoder())
    with pytest.raises(ValueError, match="damaged"):
        from_state(meta | {"sides": [meta["sides"][0] | change]}, arrays)


@pytest.mark.parametrize("name", ["hyper/side_weights", "newcomer/mean"])
def test_a_file_without_an_array_that_newcomers_need_is_refused(name, tmp_path):
    path = tmp_path / "model"
    jaxfm.save(jaxfm.update(sided.fitted("gibbs"), SMALL.cold_X, SMALL.cold_y), path)
    with safetensors.safe_open(path, "np") as file:
        metadata, arrays = file.metadata(), safetensors.numpy.load_file(path)
    del arrays[name]
    safetensors.numpy.save_file(arrays, tmp_path / "damaged", metadata)
    with pytest.raises(ValueError, match="damaged"):
        jaxfm.load(tmp_path / "damaged")


def test_bare_parameters_go_with_an_encoder_that_has_side_tables():
    fitted, X = sided.fitted("gibbs"), SMALL.cold_X | {"user": np.resize(["001", "035", "new"], 240)}
    bare = fitted.units.restore(jaxfm.predict(jaxfm.from_params(fitted.params, fitted.encoder), X))
    is_known = X["user"] != "new"
    np.testing.assert_allclose(bare[is_known], jaxfm.predict(fitted, X)[is_known], atol=1e-4)
    np.testing.assert_allclose(bare, jaxfm.predict(fitted, X), atol=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "task"),
    [(solver, "binary") for solver in tiny.SOLVERS] + [("gibbs", "ordinal"), ("sgd", "ordinal")],
)
def test_cold_ids_gain_under_labels(solver, task):
    cuts, task = [0] if task == "binary" else [-0.7, 0, 0.7], tiny.TASKS[task][0]
    y, cold_y = np.digitize(SMALL.y, cuts), np.digitize(SMALL.cold_y, cuts)
    with_side, plain = (
        jaxfm.evaluate(sided.fit(solver, y=y, task=task, **options), SMALL.cold_X, cold_y)["log_loss"]
        for options in ({}, {"side": None, "history": ()})
    )
    assert with_side < plain - 0.05


@pytest.mark.slow
@pytest.mark.parametrize("model", [jaxfm.FM(0), jaxfm.FM(3, linear=False)], ids=["rank 0", "no linear"])
@pytest.mark.parametrize("solver", tiny.SOLVERS)
def test_cold_ids_gain_without_factors_or_linear_weights(solver, model):
    fitted = sided.fit(solver, model=model)
    assert rmse(fitted, SMALL.cold_X, SMALL.cold_y) < 0.9 * SMALL.cold_y.std()
    assert np.any(fitted.params.linear) == model.linear


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jaxfm.Gibbs(), jaxfm.ALS(), jaxfm.SGD()], ids=["gibbs", "als", "sgd"])
@pytest.mark.parametrize("rows", [(1, 3), (10, 20)], ids=["sparse", "dense"])
def test_cold_and_rare_ids_come_near_the_best_possible(solver, rows):
    data = sided.world(1200, 30, rows)
    fitted = sided.fit(solver, data, history=(), model=jaxfm.FM(4))
    best = np.sqrt(0.3**2 + 0.25**2 * (1 + 0.8**2))  # what the attributes leave
    assert rmse(fitted, data.cold_X, data.cold_y) < 1.15 * best
    assert rmse(fitted, data.warm_X, data.warm_y) < 1.1 * best
    if fitted.is_posterior:
        assert jaxfm.evaluate(fitted, data.cold_X, data.cold_y)["coverage"] == pytest.approx(0.9, abs=0.03)
        unknown = data.cold_X | {"user": ["nobody"] * len(data.y)}
        assert jaxfm.evaluate(fitted, unknown, data.cold_y)["coverage"] == pytest.approx(0.9, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jaxfm.Gibbs(), jaxfm.ALS(), jaxfm.SGD()], ids=["gibbs", "als", "sgd"])
def test_columns_of_noise_do_no_harm(solver):
    data, rng = sided.world(1200, 30, (10, 20)), np.random.default_rng(1)
    noise = {f"n{at}": rng.normal(size=1200) for at in range(5)}
    noise |= {f"c{at}": rng.integers(20, size=1200).astype(str) for at in range(5)}
    clean, noisy = (
        sided.fit(solver, data, side, (), model=jaxfm.FM(4)) for side in (data.users, data.users | noise)
    )
    assert rmse(noisy, data.warm_X, data.warm_y) < rmse(clean, data.warm_X, data.warm_y) + 0.001
    assert rmse(noisy, data.cold_X, data.cold_y) < rmse(clean, data.cold_X, data.cold_y) + 0.01


@pytest.mark.slow
def test_nuts_agrees_with_gibbs_on_cold_ids():
    gibbs, nuts = (sided.fit(solver) for solver in (jaxfm.Gibbs(draws=1000), jaxfm.NUTS(200, 400)))
    draws = jaxfm.predict_draws(gibbs, SMALL.cold_X)
    error = (jaxfm.predict(nuts, SMALL.cold_X) - draws.mean(0)) / draws.std(0)
    assert np.sqrt(np.mean(error**2)) < 0.2
    assert jaxfm.predict_draws(nuts, SMALL.cold_X).std(0).mean() == pytest.approx(
        draws.std(0).mean(), rel=0.1
    )


@pytest.mark.slow
def test_the_kernel_s_samples_go_with_the_numpyro_model():
    from numpyro import handlers
    from numpyro.infer import MCMC

    coder = encoder(history="item")
    rows, settings = jaxfm.encode(coder, SMALL.X), {"model": jaxfm.FM(2), "task": jaxfm.Regression()}
    settings |= {"n_features": coder.n_features, "fields": coder.fields, "side": coder.side}
    mcmc = MCMC(jaxfm.bayes.GibbsKernel(**settings), num_warmup=50, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0), rows, SMALL.y)
    fitted = jaxfm.from_params(mcmc.get_samples(), coder)
    assert rmse(fitted, SMALL.cold_X, SMALL.cold_y) < 0.7 * SMALL.cold_y.std()

    last = {name: values[-1] for name, values in mcmc.get_samples().items()}
    model = handlers.substitute(
        partial(jaxfm.bayes.model, **settings),
        substitute_fn=lambda site: last.get(site["name"]) if site["type"] == "sample" else None,
    )
    sites = handlers.trace(model).get_trace(rows, SMALL.y)
    for name in ("linear", "factors", "side_weights"):
        np.testing.assert_allclose(sites[name]["value"], last[name], atol=1e-4)
