"""Model files: what is saved comes back, and what is wrong with a file is named."""

import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from datetime import date
from decimal import Decimal

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from test_predict import make_sites
from tiny import NEW_X, SOLVERS, X, Y, fit, fitted

import jaxfm
from jaxfm.workflow.predict import probe_scores

ROWS = NEW_X | {"user": np.append(99, NEW_X["user"][1:])}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(model, path):
    jaxfm.save(model, path)
    return jaxfm.load(path)


def assert_same(first, second, table):
    for name in ("model", "task", "solver", "units", "target", "one_hot", "chains", "is_posterior"):
        assert getattr(first, name) == getattr(second, name)
    assert (str(first), first.encoder.names) == (str(second), second.encoder.names)
    parts = [
        (m.params, m.hyper, m.trace, probe_scores(m), jaxfm.encode(m.encoder, table)) for m in (first, second)
    ]
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), *parts)


@pytest.mark.parametrize(
    ("solver", "task"),
    [(solver, task) for solver in SOLVERS for task in ("regression", "binary")]
    + [("gibbs", "ordinal"), ("sgd", "ordinal"), ("gibbs", "noise_by")],
)
def test_every_solver_and_task_comes_back(solver, task, path):
    model = fitted(solver, task)
    loaded = reloaded(model, path)
    assert_same(loaded, model, ROWS)
    assert_array_equal(jaxfm.predict(loaded, ROWS), jaxfm.predict(model, ROWS))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:NUTS diverged")
def test_nuts_comes_back(path):
    model = fit(X, Y["rating"], jaxfm.NUTS(warmup=50, draws=20, chains=2))
    loaded = reloaded(model, path)
    assert_same(loaded, model, ROWS)
    assert_array_equal(jaxfm.interval(loaded, ROWS), jaxfm.interval(model, ROWS))


@pytest.mark.slow
def test_a_new_process_gives_the_same_predictions_and_intervals(path):
    jaxfm.save(model := fitted("gibbs", "noise_by"), path)
    script = """
import json, sys, jaxfm
model, rows = jaxfm.load(sys.argv[1]), json.load(sys.stdin)
print(json.dumps([part.tolist() for part in (jaxfm.predict(model, rows), *jaxfm.interval(model, rows))]))
"""
    rows = json.dumps({name: column.tolist() for name, column in ROWS.items()})
    printed = subprocess.check_output([sys.executable, "-c", script, path], input=rows, text=True)
    assert_array_equal(json.loads(printed), [jaxfm.predict(model, ROWS), *jaxfm.interval(model, ROWS)])


@pytest.mark.parametrize("seed", range(40))
def test_any_model_comes_back(seed, path):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def column(*cells):
        return [*cells, *(pick(*cells) for _ in range(12 - len(cells)))]

    gap = pick([None], [])
    columns = [
        column("", "é/ü", "名前", 'a"b\n', "007", *gap),
        column(-1, 0, 2**53 + 1, 2**63 - 1, *gap),
        column(*rng.lognormal(0, pick(1, 9), 6), *gap),
        column(["a", "b", "a"], [], ["c"], *gap),
        column({"x": 0.5}, {"x": 2, "y": -1}, *gap),
        column(date(1969, 1, 1), date(2024, 2, 29), *gap),
        column(True, False, *gap),
    ]
    names = ["id", 7, "a/b", "名", "0.words", "__metadata__", ""]
    table = {"user": column("ann", "bo")} | {
        names[at]: columns[at] for at in rng.permutation(7)[: pick(1, 4, 7)]
    }
    encoder = jaxfm.encoder(table, categorical=[7] * (7 in table))
    labels = pick([1, 2.5, 4], ["low", "mid", "high"], [False, True], np.arange(5))
    noise_by = pick((), "user")
    task = pick(
        jaxfm.Regression(noise_by, pick(None, False, (-1, np.inf))),
        jaxfm.Binary(pick("probit", "logit")),
        jaxfm.Ordinal(noise_by, labels),
    )
    shape = pick((1,), (5,), (2, 3))
    sites = make_sites(task, encoder, np.prod(shape), rank=pick(0, 1, 3))
    # Fortran order is what safetensors would scramble.
    sites = {name: np.asfortranarray(part.reshape(*shape, *part.shape[1:])) for name, part in sites.items()}
    model = jaxfm.from_params(sites, encoder, task)
    assert_same(reloaded(model, path), model, table)


@pytest.mark.parametrize(
    "labels", [(date(2023, 1, 1), date(2024, 1, 1)), (Decimal("0.5"), Decimal("1.0")), (b"a", b"b")]
)
def test_labels_that_json_lacks_still_match(labels, path):
    y = [labels[liked] for liked in Y["liked"]]
    model = fit(X, y, "als")
    assert jaxfm.evaluate(reloaded(model, path), X, y) == jaxfm.evaluate(model, X, y)


def test_a_solvers_settings_come_back_without_its_optimiser(path):
    for l2 in (np.float32(0.5), [1, 2, 3], {"user": 1, "item": 2, "numbers": 3}):
        model = replace(fitted("sgd"), solver=jaxfm.SGD(optax.adam(0.1), epochs=np.int64(7), l2=l2))
        assert reloaded(model, path).solver == jaxfm.SGD(epochs=7, l2=l2)


def test_dates_stay_dates(path):
    encoder = jaxfm.encoder({"day": [date(2024, 1, 1), date(2024, 1, 3)]})
    model = reloaded(jaxfm.from_params(make_sites(jaxfm.Regression(), encoder), encoder), path)
    with pytest.raises(ValueError, match="held dates"):
        jaxfm.predict(model, {"day": [45294]})


def test_saving_does_not_copy_the_draws(path):
    factors = np.ones((20, 10_000, 15), np.float32)
    model = jaxfm.from_params(jaxfm.FMParams(factors[:, 0, 0], factors[..., 0], factors))
    tracemalloc.start()
    jaxfm.save(model, path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < factors.nbytes / 10


def rewrite(path, change):
    with safetensors.safe_open(path, "np") as file:
        meta = json.loads(file.metadata()["jaxfm"])
    arrays = safetensors.numpy.load(path.read_bytes())
    change(meta, arrays)
    safetensors.numpy.save_file(arrays, path, {"jaxfm": json.dumps(meta)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda meta, _: meta.update(format=99, model=None), "newer format 99"),
        (lambda meta, _: meta.pop("units"), "damaged.*units"),
        (lambda meta, _: meta["task"].update(kind="print"), "damaged.*print"),
        (lambda meta, _: meta.update(solver=None, chains=7), "damaged.*7 chains"),
        (lambda _, arrays: arrays.pop("params/bias"), "damaged.*bias"),
        (lambda _, arrays: arrays.pop("encoder/fields"), "damaged.*fields"),
        (lambda _, arrays: arrays.update({"params/linear": np.zeros((40, 3), "f4")}), "damaged.*linear"),
        (lambda _, arrays: arrays.update({"params/bias": np.full(40, np.inf, "f4")}), "damaged.*infinite"),
    ],
)
def test_a_changed_file_says_what_is_wrong(change, message, path):
    jaxfm.save(fitted("gibbs"), path)
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        jaxfm.load(path)


def test_a_file_cut_anywhere_says_so(path):
    jaxfm.save(fitted("als"), path)
    whole = path.read_bytes()
    for length in (0, 5, 8, 9, 200, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            jaxfm.load(path)


def test_other_kinds_of_file_are_named_as_such(path):
    for content in (b"user,item\n1,2\n", pickle.dumps(X), safetensors.numpy.save({"w": np.ones(2)})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is not a jaxfm model"):
            jaxfm.load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    jaxfm.save(fitted("als"), path)
    before = path.read_bytes()

    def fill_the_disk(arrays, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"Cannot save to .*model\.safetensors: No space"):
        jaxfm.save(fitted("gibbs"), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_saving_again_keeps_links_and_permissions_and_spares_a_loaded_model(path):
    first = reloaded(fitted("als"), path)
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    jaxfm.save(fitted("gibbs"), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert jaxfm.load(path).is_posterior
    assert_same(first, fitted("als"), ROWS)
