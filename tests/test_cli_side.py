"""`jaxfm fit --side` and `--history`. The files hold the world of `sided`, whose compiled code they share."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sided
from sided import SMALL

import jaxfm
from jaxfm.cli import main

FIT = "fit train.csv --target y --solver als --sweeps 15 --rank 2 --out model --json"
USERS, TRAIN = pd.DataFrame(SMALL.users), pd.DataFrame(SMALL.X | {"y": SMALL.y})


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_csv("train.csv", index=False)
    USERS.to_csv("users.csv", index=False)
    pd.DataFrame(SMALL.cold_X | {"y": SMALL.cold_y}).to_csv("cold.csv", index=False)
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.fixture
def encoder(run, monkeypatch):
    """The encoder that a command line would fit with."""

    def stop(X, y, categorical, columns, **_):
        raise StopIteration(jaxfm.encoder(X.drop_columns(y), categorical, columns))

    def encoder_of(line):
        with pytest.raises(StopIteration) as stopped:
            run(line)
        return stopped.value.value

    monkeypatch.setattr(jaxfm, "fit", stop)
    return encoder_of


@pytest.mark.parametrize(
    "options",
    [
        "--side user=users.csv --history user=item",
        "--side users.csv --history USER=Item",
        "--side user=users.parquet --history user=item --categorical item",
        "--side a=b.tsv --history user=item --categorical user,JOB --ignore note",
    ],
)
def test_the_command_fits_what_python_does(run, options):
    USERS.to_parquet("users.parquet")
    other = USERS.assign(note=[1.5] * 39 + ["word"], job=np.arange(40) % 3).rename(columns={"user": " User"})
    other[["job", "note", "age", " User"]][::-1].to_csv("a=b.tsv", sep="\t", index=False)
    status, out, err = run(f"{FIT} {options} --test cold.csv")
    assert (status, err) == (0, "")
    expected = sided.rmse(sided.fitted("als"), SMALL.cold_X, SMALL.cold_y)
    assert json.loads(out)["test"]["rmse"] == pytest.approx(expected, abs=1e-4)
    assert json.loads(run("evaluate model cold.csv --json")[1])["rmse"] == pytest.approx(expected, abs=1e-4)


def test_side_files_take_the_roles_and_reading_options_of_the_training_file(encoder):
    Path("train.csv").write_text("user;item;y\n7;1;0,5\n007;2;1,5\n8;3;2,5\n", "utf-16")
    Path("users.csv").write_text("user;zip;size\n007;01;1,5\n7.0;1;2,5\n8;2;9,5\nNA;3;1,5\n", "utf-16")
    Path("items.csv").write_text("item;tags\n1.0;a|b\n2.0;b\n4.0;c\n", "utf-16")
    found = encoder(
        f"{FIT} --side user=users.csv --side item=items.csv --categorical zip --tokens tags "
        "--token-separator | --history user=item --history item=user --encoding utf-16"
    )
    assert found.names == ("user=7", "user=8", "user=007", "item=1", "item=2", "item=3", "item=4")
    assert [line for line in found.describe() if line.startswith("  ")] == [
        "  with 'zip': id, 3 values, different in every row (nothing to learn from)",
        "  with 'size': number, standardised",
        "  with history of 'item'",
        "  with 'tags': tokens, 2 values",
        "  with history of 'user'",
    ]


def test_without_a_header_a_side_file_begins_with_its_ids(encoder):
    Path("train.csv").write_text("a,01,0.5\nb,1,1.5\nb,2,2.5\n")
    Path("items.csv").write_text("01,5,x\n1,6,y\n2,5,z\n")
    line = (
        "fit train.csv --target c3 --no-header --out m --side c2=items.csv --categorical c2.c2 --ignore c2.c3"
    )
    assert encoder(line).describe()[2:] == ["  with 'c2.c2': id, 2 values"]


@pytest.mark.parametrize(
    ("options", "content", "message"),
    [
        ("--side user=absent.csv", "", "'absent.csv' does not exist"),
        ("--side users.csv --out users.csv", "", "also an input file"),
        ("--side usr=users.csv", "", "train.csv: no column is named 'usr'"),
        ("--side item=users.csv", "", "users.csv: no column is named 'item'"),
        ("--side users.csv --categorical jbo", "", "no column is named 'jbo'"),
        ("--side users.csv --side user=users.csv", "", "two --side files"),
        ("--side item=users.csv --ignore item", "", "both --side and --ignore"),
        ("--side y=users.csv", "", "both --target and --side"),
        ("--side users.csv --ignore job --tokens job", "", "both --tokens and --ignore"),
        ("--side users.csv --ignore job,age", "", "no columns besides its ids"),
        ("--side bad", "id,a\n001,x\n", "no id column of the training file: pass --side COLUMN=bad"),
        ("--side bad", "user,item\n001,i1\n", "the id columns 'user', 'item'"),
        ("--side bad", "user,a\n001,x\n001,y\n", "'001' more than once. Give each id one row. Put several"),
        ("--side bad", "user,a\n1,x\n2,y\n", "it has '1', '2', and the training file has '000'"),
        ("--side bad", "user,a\n001,1.5\n002,2.5\n003,3.5\n004,tall\n", "bad, line 5"),
        ("--side user=bad", "1 1:1\n", "--side needs a table"),
        ("--history user", "", "not two columns, as in user=item"),
        ("--history user=user", "", "another column of ids or tokens"),
        ("--history user=y", "", "both --target and --history"),
        ("--history user=job --side users.csv", "", "train.csv: no column is named 'job'"),
    ],
)
def test_a_mistake_is_one_line(run, options, content, message):
    Path("bad").write_text(content)
    status, out, err = run(f"{FIT} --categorical user {options}")
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert message in err
    assert not Path("model").exists()


def test_whole_numbers_in_a_side_file_need_a_role(run):
    Path("zips.csv").write_text("user,zip\n001,1\n002,2\n003,3\n")
    assert "as in --categorical zip, or" in run(f"{FIT} --side user=zips.csv")[2]
