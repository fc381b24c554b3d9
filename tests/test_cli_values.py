"""Awkward values through the command. The files hold the rows of `tiny`, whose compiled code they share."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from tiny import NEW_X, X, Y, fitted, simulate

import jaxfm
from jaxfm.cli import main

TRAIN, NEW = pd.DataFrame(X).assign(y=Y["rating"]), pd.DataFrame(NEW_X)
ALS, GIBBS = "--rank 2 --solver als --sweeps 15", "--rank 2 --warmup 20 --draws 40"
IDS = "--target y --categorical user,item"


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, line):
        status, (out, self.err) = main(line.split()), self.capsys.readouterr()
        assert status == 0, self.err
        return out

    def refusal(self, line):
        status, (out, err) = main(line.split()), self.capsys.readouterr()
        assert status != 0 and (out, err.count("\n")) == ("", 1)
        return err

    def fit(self, frame, options=f"{IDS} {ALS}"):
        frame.to_csv("train.csv", index=False)
        return self.run(f"fit train.csv {options} --out model")

    def predict(self, frame, options=""):
        frame.to_csv("new.csv", index=False)
        return pd.read_csv(io.StringIO(self.run(f"predict model new.csv {options}")))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    return Command(capsys)


def with_cell(frame, column, row, value):
    return frame.assign(**{column: [value if at == row else old for at, old in enumerate(frame[column])]})


SAME_TABLES = {
    "unix times": lambda frame: frame.assign(price=1.7e9 + 3e6 * frame.price),
    "tiny amounts": lambda frame: frame.assign(price=1e-7 * frame.price),
    "dates": lambda frame: frame.assign(price=pd.to_datetime((1.7e9 + 3e6 * frame.price).round(), unit="s")),
    "huge and negative ids": lambda frame: frame.assign(user=2**60 + frame.user, item=frame.item - 9),
    "ids beyond int64": lambda frame: frame.assign(user=[10**20 + user for user in frame.user.tolist()]),
    "ids in another script": lambda frame: frame.assign(item="商品" + frame.item.astype(str)),
    "ids like numbers": lambda frame: frame.assign(
        item=np.array(["01", "1.00", "10e0", "10e4", "1e1", "1e5"])[frame.item]
    ),
}


@pytest.mark.parametrize("way", SAME_TABLES)
def test_a_columns_units_and_spelling_do_not_matter(command, way):
    command.fit(SAME_TABLES[way](TRAIN))
    predicted = command.predict(SAME_TABLES[way](NEW)).prediction
    assert_allclose(predicted, jaxfm.predict(fitted("als"), NEW_X), atol=1e-3)


@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1), (0, 1e-3), (0, 1e4)])
def test_the_targets_units_do_not_matter(command, shift, scale):
    command.fit(TRAIN.assign(y=shift + scale * TRAIN.y))
    predicted = (command.predict(NEW).prediction - shift) / scale
    assert_allclose(predicted, jaxfm.predict(fitted("als"), NEW_X), atol=1e-3)


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (1, 2), (9, 10), (False, True), ("no", "yes")])
def test_any_two_labels_give_the_same_probabilities(command, labels):
    command.fit(TRAIN.assign(y=np.array(labels)[Y["liked"]]))
    predicted = command.predict(NEW)[f"P(y={labels[1]})"]
    assert_allclose(predicted, jaxfm.predict(fitted("als", "binary"), NEW_X), rtol=1e-5)


@pytest.mark.parametrize(
    ("frame", "options", "messages"),
    [
        (TRAIN.assign(y=1), ALS, ["only one label"]),
        (with_cell(TRAIN, "y", 7, None), ALS, ["missing", "row 7"]),
        (with_cell(TRAIN, "y", 7, np.inf), ALS, ["line 9: 'inf' in column 'y'"]),
        (with_cell(TRAIN, "price", 7, np.inf), ALS, ["line 9: 'inf' in column 'price'"]),
        (TRAIN.assign(y=Y["liked"], w=0.5), f"{GIBBS} --weights w", ["whole weights"]),
        (TRAIN.assign(w=-1), f"{ALS} --weights w", ["weights must be"]),
        (TRAIN, "--rank 1000000", ["GB", "--rank"]),
    ],
    ids=["one label", "no target", "infinite target", "infinite amount", "fraction", "negative", "too large"],
)
def test_bad_values_are_one_line_and_leave_no_model(command, frame, options, messages):
    frame.to_csv("train.csv", index=False)
    error = command.refusal(f"fit train.csv {IDS} {options} --out model")
    assert all(message in error for message in messages), error
    assert not Path("model").exists()


def test_kinds_need_no_declaration_and_the_summary_lists_them(command):
    frame = TRAIN[:40].assign(user=[f"u{row}" for row in range(40)], item=TRAIN.item[:40] > 2)
    summary = command.fit(frame, f"--target y {ALS}")
    for line in ("user: id, 40 values, different in every row", "item: id, 2 values", "price: number"):
        assert line in summary


@pytest.mark.slow
def test_an_unseen_or_missing_id_is_the_average_with_a_wider_interval(command):
    jaxfm.save(fitted("gibbs"), "model")
    rows = NEW.assign(user=[*range(8)] * 29 + [0] * 6 + ["new", None], item=3, price=0.5)
    found = command.predict(rows, "--interval 0.9")
    average = np.average(found.prediction[:8], weights=np.sqrt(np.bincount(X["user"])))
    assert_allclose(found.prediction[-2:], average, atol=1e-4)
    width = found.high - found.low
    assert width[-2:].min() > 1.2 * width[:8].max()


def test_gaps_in_training_are_values_of_their_own(command):
    no_user, no_price = np.arange(240) % 4 == 0, np.arange(240) % 5 == 0
    frame = TRAIN.assign(
        user=TRAIN.user.mask(no_user),
        price=TRAIN.price.mask(no_price),
        y=TRAIN.y + 3 * no_user - 3 * no_price,
    )
    command.fit(frame)
    errors = command.predict(frame).prediction - frame.y
    assert max(abs(errors[no_user].mean()), abs(errors[no_price].mean())) < 0.3


def test_a_weight_is_that_many_copies(command):
    weights = np.arange(120) % 4
    frame = TRAIN[:120].assign(y=TRAIN.y[:120] * np.where(weights == 3, 1, -1))
    command.fit(frame.iloc[np.repeat(np.arange(120), weights)])
    copied = command.predict(NEW)
    command.fit(frame.assign(w=weights), f"{IDS} {ALS} --weights w")
    assert_allclose(command.predict(NEW), copied, atol=5e-3)


def test_a_prediction_does_not_depend_on_the_other_rows(command):
    jaxfm.save(fitted("als"), "model")
    frame = pd.DataFrame(simulate(12_345, 2)[0])
    together = command.predict(frame)
    assert len(together) == 12_345
    assert_allclose(command.predict(frame[-1:]), together[-1:], atol=1e-5)


@pytest.mark.slow
def test_the_same_seed_gives_the_same_bits(command):
    command.fit(TRAIN, f"{IDS} {GIBBS} --seed 5")
    first = jaxfm.load("model").params.factors
    command.fit(TRAIN, f"{IDS} {GIBBS} --seed 5")
    assert (jaxfm.load("model").params.factors == first).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda whole: whole[:-100], "cut short"), (lambda whole: b"\x80\x04K\x01." * 9, "not a jaxfm model")],
)
def test_a_damaged_model_says_how(command, damage, message):
    jaxfm.save(fitted("als"), "model")
    Path("model").write_bytes(damage(Path("model").read_bytes()))
    NEW.to_csv("new.csv")
    assert message in command.refusal("predict model new.csv")


@pytest.mark.slow
def test_a_single_row_with_constant_columns(command):
    frame = TRAIN[:1].assign(zero=0, y=4.5)
    command.fit(frame, f"{IDS} --rank 8 --warmup 5 --draws 5")
    assert command.predict(frame).prediction[0] == pytest.approx(4.5, abs=1e-3)


@pytest.mark.slow
def test_libsvm_rows_may_be_empty_untidy_or_very_long(command):
    lines = [
        f"{y} {8 + item}:0.5 {user}:1 {8 + item}:0.5 20:0" for user, item, _, y in TRAIN.itertuples(False)
    ]
    long = "0 " + " ".join(f"{30 + at}:0.01" for at in range(10_000))
    Path("train.svm").write_text("\n".join([*lines, "0", long]))
    Path("narrow.svm").write_text("0 0:1 8:1\n0 0:1 8:0.5 8:0.5 9:0\n0\n")
    command.run(f"fit train.svm {ALS} --out model")
    tidy, untidy, empty = map(float, command.run("predict model narrow.svm").split()[1:])
    assert tidy == untidy != empty and np.isfinite(empty)


@pytest.mark.slow
def test_heavy_tails_do_as_well_as_their_logarithms_and_rare_positives_are_calibrated(command):
    frame, rng = pd.DataFrame(simulate(8000, 2)[0]), np.random.default_rng(0)
    logs = np.log1p(counts := np.floor(np.exp(2 + 2.5 * frame.price))).to_numpy()
    frame = frame.assign(price=counts.astype(int), y=rng.random(8000) < expit(0.6 * logs - 2))
    baseline = log_loss(
        frame.y, LogisticRegression().fit(logs[:, None], frame.y).predict_proba(logs[:, None])
    )
    figures = json.loads(command.fit(frame, f"{IDS} {GIBBS} --test train.csv --json"))
    assert figures["test"]["log_loss"] < baseline + 0.002
    command.fit(frame.assign(y=np.arange(8000) < 40), f"{IDS} {GIBBS}")
    assert command.predict(frame).iloc[:, 0].mean() == pytest.approx(0.005, rel=0.15)
