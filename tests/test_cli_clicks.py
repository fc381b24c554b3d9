"""The command on click logs and on files as they come. A recorder stands in for `fit`, which compiles."""

import gzip
import io
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_io_libsvm import DENSE, WRITTEN_OTHERWISE
from test_io_tables import CLEAN, EXPECTED, SAVED_OTHERWISE

import jaxfm
from jaxfm import Id, Number
from jaxfm.cli import main
from jaxfm.cli.commands import command
from jaxfm.io import Stream, formats
from jaxfm.io.libsvm import stacked

LOG = "site,ad,price,click\n" + "".join(f"{'ab'[i % 2]},00{i % 3},{i / 8},{i % 2}\n" for i in range(40))
FFM = "".join(f"{i % 2} 5:{i % 2}:1 7:{2 + i % 3}:1\n" for i in range(40))
FIT = "fit log.csv --target click --categorical ad --out new"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a line in a folder with log.csv and log.ffm. Chunks are small."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 200)
    Path("log.csv").write_text(LOG)
    Path("log.ffm").write_text(FFM)

    def run_line(line, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        status = main(line.split())
        out, err = capsys.readouterr()
        assert (status != 0) == err.startswith("Error: ") == (err.count("\n") == 1), err
        return err or out

    return run_line


@pytest.fixture
def asked(run, monkeypatch):
    """The arguments that a line gives to `fit`, with a stream's chunks put together."""
    calls = []

    def record(X, y, **options):
        if is_stream := isinstance(X, Stream):
            X = list(X)
            X = pa.concat_tables(X, promote_options="permissive") if y else stacked(X)
        calls.append(SimpleNamespace(X=X, y=y, is_stream=is_stream, **options))

    monkeypatch.setattr(jaxfm, "fit", record)
    monkeypatch.setattr(jaxfm, "save", lambda *_: None)
    monkeypatch.setattr(jaxfm, "evaluate", lambda *_: {})

    def arguments(line, stdin=""):
        assert run(f"{line} --json", stdin).startswith("{")
        return calls.pop()

    return arguments


@pytest.fixture
def model(run):
    table = {"site": ["a", "b", "a"], "ad": ["000", "7", "002"], "price": [0.5, 1.5, 4.0]}
    encoder = jaxfm.encoder(table, columns={"ad": Id(buckets=8)})
    weights = np.linspace(1, 2, encoder.n_features)
    jaxfm.save(jaxfm.from_params(jaxfm.FMParams(0.0, weights, weights[:, None]), encoder), "model")


def test_models_and_solvers(asked):
    call = asked(
        f"{FIT} --model xdeepfm --rank 3 --hidden 8,4 --cin 5 --dropout 0 --batch-size 7 --patience 2"
    )
    assert (call.model, call.solver) == (
        jaxfm.XDeepFM(3, (8, 4), (5,), 0),
        jaxfm.SGD(batch_size=7, patience=2),
    )
    call = asked(f"{FIT} --model ffm")
    assert (call.model, call.solver) == (jaxfm.FFM(), None)
    solver = asked(f"{FIT} --stream --learning-rate 0.25").solver
    step, _ = solver.optimizer.update(np.float32(3), solver.optimizer.init(np.float32(0)))
    assert (float(step), solver.rowwise) == (pytest.approx(-0.25, rel=1e-3), True)


@pytest.mark.parametrize("stream", ["", "--stream"])
@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ("--buckets 9 --bins 4", {"site": Id(buckets=9), "ad": Id(buckets=9), "price": Number(bins=4)}),
        ("--min-count 2 --buckets AD=9", {"site": Id(min_count=2), "ad": Id(buckets=9)}),
        ("--buckets 9 --buckets site=3 --ignore price", {"site": Id(buckets=3), "ad": Id(buckets=9)}),
        ("--min-count price=2,ad=3", {"price": Id(min_count=2), "ad": Id(min_count=3)}),
    ],
)
def test_kinds_of_column(asked, options, columns, stream):
    call = asked(f"{FIT} {options} {stream}")
    assert (call.columns, call.is_stream, len(call.X)) == (columns, bool(stream), 40)
    assert set(call.X["ad"].to_pylist()) == {"000", "001", "002"}
    assert ("price" in call.X.column_names) == ("--ignore" not in options)


def test_streamed_validation_rows_are_spelled_as_in_training(asked):
    Path("log.csv").write_text(LOG.replace(",00", ","))
    Path("other.csv").write_text("CLICK,price,ad,site\n1,2,1.0,a\n")
    rows, target = asked(f"{FIT} --stream --validation other.csv").validation
    assert (target, next(iter(rows)).to_pylist()) == (
        "click",
        [{"site": "a", "ad": "1", "price": 2, "click": 1}],
    )


@pytest.mark.parametrize("stream", ["", "--stream"])
def test_libffm_fields_reach_the_fit(asked, stream):
    call = asked(f"fit - --format libffm --model ffm --out new {stream}", FFM)
    assert call.X.fields.of(np.arange(5)).tolist() == [5, 5, 7, 7, 7]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{FIT} --hidden 8", "--hidden does not apply to --model fm"),
        (f"{FIT} --model deepfm --cin 8", "--cin does not apply to --model deepfm"),
        (f"{FIT} --model deepfm --hidden 8,x", "'--hidden'"),
        (f"{FIT} --model deepfm --dropout 1", "--dropout must be"),
        (f"{FIT} --model ffm --batch-size 0", "--batch-size must be"),
        (f"{FIT} --model ffm --solver als", "--solver als does not apply to --model ffm"),
        (f"{FIT} --model ffm --patience 2", "--patience needs --validation"),
        (f"{FIT} --model ffm --learning-rate nan", "--learning-rate"),
        (f"{FIT} --batch-size 8", "--batch-size does not apply to --solver gibbs"),
        (f"{FIT} --stream --solver gibbs", "--stream takes sgd"),
        (f"{FIT} --stream --history ad=site", "--history needs all the rows"),
        (f"{FIT} --buckets 4 --min-count 2", "pass COLUMN=N"),
        (f"{FIT} --buckets ad=4 --min-count ad=2", "--buckets merges ids"),
        (f"{FIT} --bins ad=4", "both --categorical and --bins"),
        (f"{FIT} --buckets click=4", "both --target and --buckets"),
        (f"{FIT} --bins 4 --ignore price", "--bins 4 finds no column"),
        (f"{FIT} --bins shop=4", "no column is named 'shop'"),
        ("fit log.csv --target click --bins 4 --out new", "'ad' could be ids or amounts"),
        ("fit log.ffm --min-count 4 --out new", "--min-count does not apply"),
        ("fit log.ffm --stream --test log.csv --out new", "log.csv is a table"),
        ("fit log.ffm --out -", "not a regular file"),
        ("fit - --test - --out new", "only one file"),
        ("fit - --out new", "Error: standard input: the file is empty"),
        ("predict - log.csv", "not a stream"),
    ],
)
def test_a_mistake_names_its_option_and_leaves_no_file(run, asked, line, message):
    assert message in run(line)
    assert {path.name for path in Path().iterdir()} == {"log.csv", "log.ffm"}


@pytest.mark.parametrize("way", [*SAVED_OTHERWISE, "gzip", "parquet", "cp1252", "other case"])
def test_the_same_table_reaches_the_fit(asked, way):
    name = {"gzip": "t.csv.gz", "parquet": "t.parquet"}.get(way, "t.csv")
    text = CLEAN.replace("user,", " USER ,") if way == "other case" else SAVED_OTHERWISE.get(way, CLEAN)
    content = text.encode(encoding := "cp1252" if way == "cp1252" else "utf-8")
    Path(name).write_bytes(gzip.compress(content) if way == "gzip" else content)
    if way == "parquet":
        pq.write_table(pa.table(EXPECTED), name)
    for stream in ("", "--stream"):
        X = asked(f"fit {name} --target count --categorical user --encoding {encoding} --out new {stream}").X
        assert {name.lower(): cells for name, cells in X.to_pydict().items()} == EXPECTED


@pytest.mark.parametrize("way", WRITTEN_OTHERWISE)
def test_the_same_matrix_reaches_the_fit(asked, way):
    assert asked("fit - --out new", WRITTEN_OTHERWISE[way]).X.X.toarray().tolist() == DENSE


@pytest.mark.filterwarnings("ignore:Most of column")
def test_streams_and_pipes_give_the_same_results(run, model):
    whole = run("predict model log.csv")
    streamed = run("predict model - --stream --out -", LOG)
    assert whole.split()[0] == streamed.split()[0] == "prediction"
    np.testing.assert_allclose(*(np.array(out.split()[1:], float) for out in (whole, streamed)), rtol=1e-5)
    figures = [
        json.loads(run(f"evaluate model - --target click --json {how}", LOG)) for how in ("", "--stream")
    ]
    assert figures[0] == pytest.approx(figures[1])
    assert run("predict model - --stream", "site,ad,price\n") == "prediction\n"


def test_a_hashed_id_is_the_same_when_exported_as_a_float(run, model):
    _, plain, exported, other = run("predict model -", "site,ad,price\na,7,1\na,7.0,1\na,000,1\n").split()
    assert plain == exported != other


@pytest.mark.filterwarnings("ignore:Most of column")
def test_a_late_mistake_in_a_stream_leaves_the_old_output(run, model):
    Path("old").write_text("kept")
    assert "standard input, line 42: 'x'" in run("predict model - --stream --out old", LOG + "a,000,x,1\n")
    assert Path("old").read_text() == "kept"


def test_inspect_as_json(run, model):
    report = json.loads(run("inspect model --json"))
    assert (report["model"], report["rank"], report["convergence"]) == ("fm", 1, None)
    assert report["interactions"][0]["low"] is None


@pytest.mark.parametrize("name", command.commands)
def test_every_help_has_examples(run, name):
    assert f"jaxfm {name}" in run(f"{name} --help").partition("Examples:")[2]


def test_public_files_load_as_they_are(asked, data_folder, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 2**18)
    for name, options, shape in [
        ("ml-100k/u1.base", "--target c3 --categorical c1,c2", (80_000, 4)),
        ("ml-100k/u.item", "--target c7 --categorical c1 --separator | --encoding latin-1", (1682, 24)),
        ("ml-1m/movies.dat", "--target c1 --tokens c3 --separator :: --encoding latin-1", (3883, 3)),
        ("criteo/train.tsv", "--target c1 --categorical none --buckets 1000 --bins 8", (5000, 40)),
    ]:
        line = f"fit {data_folder / name} --no-header {options} --out new"
        whole, streamed = asked(line), asked(f"{line} --stream")
        assert whole.X.shape == shape
        assert whole.X.equals(streamed.X)
    assert list(whole.columns.values()) == [Id(buckets=1000)] * 26 + [Number(bins=8)] * 13
    assert streamed.columns == whole.columns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("log.ffm", "--model ffm --stream"),
        (
            "log.csv",
            "--model deepfm --hidden 4 --stream --target click --categorical ad --buckets 64 --bins 4",
        ),
        (
            "log.csv",
            "--model xdeepfm --hidden 4 --cin 2 --target click --min-count ad=2 --learning-rate 0.05",
        ),
    ],
)
def test_a_real_fit(run, file, options):
    line = f"fit {file} {options} --rank 2 --epochs 10 --validation {file} --test {file} --out new --json"
    figures = json.loads(run(line))["test"]
    assert figures["auc"] > 0.95
    assert json.loads(run(f"evaluate new {file} --json")) == pytest.approx(figures, rel=1e-4)
    assert len(run(f"predict new {file} --stream").split()) == 41
    assert "Saved" in run(f"inspect new --data {file} --plots pictures")
    assert json.loads(run("inspect new --json"))["model"] == options.split()[1]
