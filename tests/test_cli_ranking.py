"""Rankings at the command line. The files hold the log of `clicks`, whose compiled code they share."""

import io
import json
from pathlib import Path

import clicks
import numpy as np
import pandas as pd
import pytest
import tiny

import jaxfm
from jaxfm.cli import main

NAMES = np.array(["007", "7", "NA", "=1+1", "-5", 'a,"b"', "x;@y", *(f"film {at}" for at in range(23))])
TRAIN, TEST = (pd.DataFrame(rows | {"item": NAMES[rows["item"]]}) for rows in (clicks.TRAIN, clicks.TEST))
FIT = "fit train.csv --task ranking --categorical user --rank 3"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_csv("train.csv", index=False)
    TEST.to_csv("test.csv", index=False)
    Path("users.csv").write_text("User ,note\n1,a\n2.0,b\n")
    assert main(f"{FIT} --item ITEM --out model -q".split()) == 0
    return lambda line: (main(line.split()), *capsys.readouterr())


def table(out):
    return pd.read_csv(io.StringIO(out), dtype={"user": str, "item": str}, keep_default_na=False)


def test_fit_and_evaluate_match_the_library(run):
    fitted = clicks.fit(TRAIN, task=jaxfm.Ranking(item="item"), solver=None)
    assert jaxfm.load("model").solver == fitted.solver
    found = json.loads(run("evaluate model test.csv --k 4 --exclude train.csv --json")[1])
    assert found == pytest.approx(jaxfm.evaluate(fitted, TEST, k=4, exclude=TRAIN))
    found = json.loads(run(f"{FIT} --item item --test test.csv --validation test.csv --out new --json")[1])
    assert found["test"] == pytest.approx(jaxfm.evaluate(jaxfm.load("new"), TEST))
    assert "strongest interactions" in run("inspect model --data test.csv")[1]


def test_the_target_is_a_strength(run):
    TRAIN.assign(plays=np.arange(360) % 5 + 1).to_csv("train.csv", index=False)
    assert run(f"{FIT} --item item --target plays --sweeps 2 --out new")[0] == 0
    assert (jaxfm.load("new").units.strength, jaxfm.load("new").solver) == (3, jaxfm.ALS(2))
    assert run("evaluate new test.csv")[0] == run("evaluate new train.csv")[0] == 0


def test_recommend_writes_a_row_for_each_query_and_rank(run):
    found = table(run("recommend model users.csv -k 3 --exclude train.csv")[1])
    items, scores = jaxfm.recommend(jaxfm.load("model"), {"user": [1, 2]}, k=3, exclude=TRAIN)
    assert list(found) == ["user", "rank", "item", "score"]
    assert (list(found["user"]), list(found["rank"])) == (["1"] * 3 + ["2.0"] * 3, [1, 2, 3] * 2)
    assert list(found["item"]) == list(items.ravel())
    np.testing.assert_allclose(found["score"], scores.ravel())


def test_ids_keep_their_text_but_are_no_formulas(run):
    pd.DataFrame({"item": NAMES[:7]}).to_csv("some.csv", index=False)
    assert run("recommend model users.csv --k 999999999999 --candidates some.csv --out lists.csv")[0] == 0
    found = table(Path("lists.csv").read_text())
    assert sorted(found["item"]) == sorted(["007", "7", "NA", "'=1+1", "-5", 'a,"b"', "x;'@y"] * 2)
    again = run("recommend model users.csv --candidates some.csv --exclude lists.csv")[1]
    assert again == "user,rank,item,score\n"


def test_a_posterior_recommends_the_missing_column_and_explores(run):
    jaxfm.save(tiny.fitted("gibbs"), "ratings")
    Path("users.csv").write_text("user,price\n1,0.5\n2,-1.5\n")
    for flag, key in (("", None), ("--seed 3", 3)):
        scores = jaxfm.recommend(tiny.fitted("gibbs"), {"user": [1, 2], "price": [0.5, -1.5]}, k=6, key=key)[
            1
        ]
        np.testing.assert_allclose(
            table(run(f"recommend ratings users.csv {flag}")[1])["score"], scores.ravel()
        )


@pytest.mark.slow
def test_groups(run):
    x = np.random.default_rng(0).normal(size=400)
    frame = pd.DataFrame({"query": np.arange(400) // 10, "x": x, "grade": np.digitize(x, [0, 1])})
    frame.to_csv("a.csv", index=False)
    Path("a.svm").write_text("".join(f"{y} qid:{q} 1:{x}\n" for q, x, y in frame.itertuples(index=False)))
    for file, options in (("a.csv", "--group query --target grade"), ("a.svm", "--group qid")):
        out = run(f"fit {file} --task ranking {options} --validation {file} --test {file} --out new --json")[
            1
        ]
        assert json.loads(out)["test"] == json.loads(run(f"evaluate new {file} --json")[1])
        assert json.loads(out)["test"]["ndcg"] > 0.95


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{FIT} --out new", "one of --item"),
        ("fit train.csv --item item --out new", "--item needs --task ranking"),
        (f"{FIT} --group user --out new", "pass --target"),
        (f"{FIT} --item item --target item --out new", "both --target and --item"),
        (f"{FIT} --item item --l2 1 --out new", "--l2 needs --solver"),
        (f"{FIT} --item item --solver als --loss bpr --out new", "ALS cannot fit this ranking"),
        (f"{FIT} --item item --history user=item --out new", "takes no --history"),
        ("recommend model users.csv --seed 1", "(--seed) needs a posterior"),
        ("recommend model users.csv --item film", "no column is named 'film'"),
        ("recommend model users.csv --exclude users.csv", "users.csv: no column is named 'item'"),
        ("recommend model users.csv --out users.csv", "also an input"),
        ("evaluate model users.csv", "users.csv: no column is named 'item'"),
    ],
)
def test_a_mistake_is_one_line(run, line, message):
    status, out, err = run(line)
    assert status and not out
    assert message in err and err.count("\n") == 1
