"""`fit` and the rest on rows that come in chunks."""

import tempfile
from contextlib import nullcontext
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfm
import jaxfm.io
from jaxfm.io import formats
from jaxfm.workflow import stream

slow = pytest.mark.slow
OPTIONS = {"model": jaxfm.FM(4), "solver": jaxfm.SGD(epochs=8), "categorical": ["user", "item"]}


def simulate(n, seed):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(12, size=n), rng.integers(10, size=n)
    click = rng.random(n) < np.where(user % 2 == item % 2, 0.85, 0.15)
    return pa.table({"user": user, "item": item, "click": click.astype(int)})


TRAIN, TEST = simulate(1200, 0), simulate(600, 1)


def chunks(table, size=250):
    return (table.slice(first, size) for first in range(0, len(table), size))


def fit(X, y="click", **options):
    return jaxfm.fit(X, y, **OPTIONS | options)


@cache
def fitted():
    return fit(chunks(TRAIN), validation=(chunks(TEST), "click"))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(stream, "SAMPLE_ROWS", 300)
    shards = stream.Spool.shards
    monkeypatch.setattr(stream.Spool, "shards", lambda self, _: shards(self, 300))


def test_a_generator_is_enough_to_fit_and_to_validate():
    figures = jaxfm.evaluate(fitted(), TEST)
    assert fitted().n_rows == len(TRAIN)
    assert figures["log_loss"] < 0.5
    assert_allclose(fitted().trace["validation_loss"].min(), figures["log_loss"], rtol=1e-4)


def test_a_stream_is_predicted_and_evaluated_as_its_table_is():
    for function in (jaxfm.predict, jaxfm.probabilities, jaxfm.predict_draws):
        assert_allclose(function(fitted(), chunks(TEST)), function(fitted(), TEST), atol=1e-6)
    assert jaxfm.evaluate(fitted(), list(chunks(TEST))) == jaxfm.evaluate(fitted(), TEST)
    with pytest.raises(ValueError, match="read only once"):
        jaxfm.predict(fitted(), iter([]))


def write(table, path):
    if path.suffix in (".csv", ".parquet"):
        (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)
    else:
        line = "{} {}:1 {}:1\n" if path.suffix == ".libsvm" else "{} 0:{}:1 1:{}:1\n"
        path.write_text(
            "".join(line.format(r["click"], r["user"], 12 + r["item"]) for r in table.to_pylist())
        )
    return jaxfm.io.read(path, stream=True)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "libsvm", pytest.param("libffm", marks=slow)])
def test_each_format(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 3000)
    monkeypatch.setattr(formats, "CHUNK_ROWS", 500)
    train, test = (write(table, tmp_path / f"{len(table)}.{suffix}") for table in (TRAIN, TEST))
    assert len(list(train)) > 1
    options = {} if suffix in ("csv", "parquet") else {"y": None, "categorical": None}
    model = fit(train, validation=test, **options | ({"model": jaxfm.FFM(2)} if suffix == "libffm" else {}))
    assert jaxfm.evaluate(model, test)["log_loss"] < 0.5
    if suffix == "libffm":
        assert_array_equal(model.params.fields.numbers, np.arange(22) >= 12)
    else:
        assert_allclose(jaxfm.predict(model, test), jaxfm.predict(fitted(), TEST), atol=1e-5)


@slow
def test_rows_sorted_by_label_train_as_well_as_in_memory(small_shards):
    streamed, whole = (
        jaxfm.evaluate(fit(X), TEST)["log_loss"] for X in (chunks(TRAIN.sort_by("click")), TRAIN)
    )
    assert streamed < whole + 0.02 < 0.52


@slow
def test_ten_epochs_and_ten_more_are_twenty(small_shards):
    def run(epochs, start=None):
        return fit(chunks(TRAIN), solver=jaxfm.SGD(epochs=epochs), start=start)

    half = run(10)
    for _ in range(2):  # A pass overwrites its state, which must not be that of `half`.
        assert_array_equal(run(10, half).params.factors, run(20).params.factors)


@slow
def test_labels_and_ids_that_the_sample_lacks(small_shards):
    sampled = np.random.default_rng(0).choice(len(TRAIN), 300, False)
    row, table = np.setdiff1d(np.arange(len(TRAIN)), sampled)[0], TRAIN.to_pydict()
    table["click"][row], table["item"][row] = 2, 77
    table["genre"] = [f"g{item % 3}" for item in table["item"]]
    model = fit(chunks(pa.table(table)), task=jaxfm.Ordinal())
    assert model.labels == (0, 1, 2)
    items, found = jaxfm.recommend(model, {"user": [0]}, k=11)
    pairs = {"user": [0] * 11, "item": items[0], "genre": [f"g{item % 3}" for item in items[0]]}
    assert 77 in items
    assert_allclose(found[0], jaxfm.predict(model, pairs), atol=1e-5)


@slow
def test_a_network_stops_on_rows_of_its_own(small_shards):
    model = fit(chunks(TRAIN), model=jaxfm.DeepFM(4, (16,)), solver=jaxfm.SGD(epochs=200))
    assert len(model.trace["validation_loss"]) < 200
    assert jaxfm.evaluate(model, TEST)["log_loss"] < 0.5


@pytest.mark.parametrize("when", ["reading", "training", "never"])
def test_the_temporary_folder_is_removed(when, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def reach(stage):
        assert list(tmp_path.glob("jaxfm-*"))
        if stage == when:
            raise OSError(stage)

    def source():
        yield from chunks(TRAIN)
        reach("reading")

    with nullcontext() if when == "never" else pytest.raises(OSError, match=when):
        fit(source(), callback=lambda _: reach("training"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": jaxfm.Gibbs()}, "Gibbs needs all the rows"),
        ({"solver": jaxfm.ALS()}, "ALS needs all the rows"),
        ({"solver": jaxfm.NUTS()}, "NUTS needs all the rows"),
        ({"task": jaxfm.Ranking(item="item")}, "Ranking needs all the rows"),
        ({"columns": {"user": jaxfm.Id(history="item")}}, "need all the rows"),
        ({"y": np.zeros(1200)}, "names of columns"),
    ],
)
def test_refusals_come_before_any_reading(options, message):
    source = chunks(TRAIN)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(source, **options)
    assert sum(map(len, source)) == len(TRAIN)


def test_a_ranking_is_not_evaluated_on_a_stream():
    model = jaxfm.from_params(fitted().params, fitted().encoder, jaxfm.Ranking(item="item"))
    with pytest.raises(ValueError, match="takes no stream"):
        jaxfm.evaluate(model, chunks(TEST))
