"""The command, run in this process. The tests share one shape of data, since each new one compiles."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import jaxfm
from jaxfm.cli import demo, main
from jaxfm.cli.commands import command
from jaxfm.cli.entry import use_compilation_cache

QUICK = "--rank 2 --warmup 10 --draws 4"
FIT = f"fit train.csv --target liked --categorical user,item {QUICK}"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def make_frame():
    rng = np.random.default_rng(0)
    users, items = rng.integers(4, size=120), rng.integers(5, size=120)
    price = rng.normal(size=120).round(2)
    liked = users + items + price + rng.normal(size=120) > 3.5
    user_ids = np.array(["007", "7", "NA", "ann"])[users]
    return pd.DataFrame(
        {"user": user_ids, "item": items, "price": price, "liked": np.where(liked, "yes", "no")}
    )


FRAME = make_frame()


def fit_in_python(X, y, draws=4, **options):
    return jaxfm.fit(X, y, model=jaxfm.FM(rank=2), solver=jaxfm.Gibbs(warmup=10, draws=draws), **options)


@pytest.fixture(scope="module")
def fitted():
    return fit_in_python(FRAME, "liked", categorical=["user", "item"])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, fitted):
    """Run a command line in a folder that holds train.csv and a model fitted to it in Python."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    FRAME.to_csv("train.csv", index=False)
    jaxfm.save(fitted, "model")

    def run_line(line):
        status = main(line.split())
        return Result(status, *capsys.readouterr())

    return run_line


def assert_predicts(result, expected):
    assert (result.status, result.err) == (0, "")
    np.testing.assert_allclose(np.array(result.out.splitlines()[1:], float), expected, rtol=1e-5)


def test_fit_predict_and_evaluate_agree_with_the_library(run, fitted, tmp_path):
    figures = jaxfm.evaluate(fitted, FRAME, "liked")
    result = run(f"{FIT} --test train.csv --out new --json")
    assert json.loads(result.out) == {"test": pytest.approx(figures)}
    assert json.loads(run("evaluate new train.csv --json").out) == pytest.approx(figures)
    assert f"{figures['auc']:.4f}" in run("evaluate new train.csv").out

    result = run("predict new train.csv")
    assert result.out.startswith("P(liked=yes)\n")
    assert_predicts(result, jaxfm.predict(fitted, FRAME))
    assert run("predict new train.csv --out p.csv") == (0, "", "")
    assert (tmp_path / "p.csv").read_text() == result.out


def test_summary_quiet_and_seed(run, fitted):
    assert "user: id, 4 values" in run(f"{FIT} --out new").out
    assert run(f"{FIT} --out new --quiet --seed 1") == (0, "", "")
    assert not np.allclose(jaxfm.predict(jaxfm.load("new"), FRAME), jaxfm.predict(fitted, FRAME))


SAVED_OTHERWISE = {
    "other header": lambda: FRAME.rename(columns=lambda name: f" {name.upper()} ").to_csv("other"),
    "other columns": lambda: FRAME.iloc[:, ::-1].assign(note=[*range(119), "x"]).to_csv("other", index=False),
    "ids as floats": lambda: FRAME.astype({"item": float}).to_csv("other", index=False),
    "decimal commas": lambda: FRAME.to_csv("other", sep=";", decimal=",", index=False),
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_same_predictions_however_the_file_is_saved(run, fitted, way):
    SAVED_OTHERWISE[way]()
    assert_predicts(run("predict model other"), jaxfm.predict(fitted, FRAME))


def test_ids_exported_as_floats_are_fitted_as_whole_numbers(run, fitted):
    FRAME.astype({"item": float}).to_csv("train.csv", index=False)
    run(f"{FIT} --out new")
    assert jaxfm.load("new").encoder.names == fitted.encoder.names


def test_parquet_and_no_header(run, fitted):
    expected = jaxfm.predict(fitted, FRAME)
    FRAME.to_parquet("train.parquet")
    assert_predicts(run("predict model train.parquet"), expected)
    FRAME.assign(time=range(120)).to_csv("bare", sep="\t", header=False, index=False)
    run(f"fit bare --no-header --target c4 --categorical c1,c2 --ignore c5 {QUICK} --out new")
    assert_predicts(run("predict new bare --no-header --separator tab"), expected)


def test_weights_and_tokens(run):
    frame = FRAME.assign(user=FRAME.user + "|", count=np.arange(120) % 2 + 1, liked=FRAME.price**2)
    frame.to_csv("train.csv", index=False)
    options = f"--tokens user --token-separator | --categorical item --weights count {QUICK}"
    assert run(f"fit train.csv --target liked {options} --out new").status == 0
    columns = {"user": jaxfm.Tokens("|"), "item": jaxfm.Id()}
    fitted = fit_in_python(frame.drop(columns="count"), "liked", columns=columns, weights=frame["count"])
    result = run("predict new train.csv")
    assert result.out.startswith("prediction\n")
    assert_predicts(result, jaxfm.predict(fitted, frame))


def test_libsvm(run, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{i % 2} {i % 2}:1 {2**31 + i % 3}:1\n" for i in range(60)))
    (tmp_path / "wider.txt").write_text(f"1 1:1 {2**31}:1 {2**33}:1\n0 0:1\n")
    result = run("fit a.txt --solver sgd --epochs 20 --rank 2 --validation a.txt --out new --json")
    assert json.loads(result.out)["validation"]["auc"] == 1
    assert json.loads(run("evaluate new wider.txt --json").out)["auc"] == 1
    assert run("predict new wider.txt").out.splitlines()[0] == "P(label=1)"
    assert "needs libsvm text" in run("predict new train.csv").err


def test_an_interval_follows_the_prediction(run, fitted):
    result = run("predict model train.csv --interval 0.8")
    header, *lines = result.out.splitlines()
    assert header == "P(liked=yes),low,high"
    expected = jaxfm.predict(fitted, FRAME), *jaxfm.interval(fitted, FRAME, 0.8)
    np.testing.assert_allclose(np.loadtxt(lines, delimiter=",").T, expected, rtol=1e-5)


@pytest.mark.parametrize(("labels", "option"), [((1, 2, 3), ""), (("1", "2", "3+"), "--labels 1,2,3+")])
@pytest.mark.slow
def test_ordinal_with_chains_and_noise_by(run, labels, option):
    frame = FRAME.assign(liked=np.array(labels)[np.digitize(FRAME.price, [-0.5, 0.5])])
    frame.to_csv("train.csv", index=False)
    result = run(f"{FIT} --task ordinal {option} --chains 2 --noise-by USER --out new")
    assert (result.status, result.err) == (0, "")
    fitted = jaxfm.load("new")
    assert (fitted.task, fitted.chains) == (jaxfm.Ordinal("user", labels), 2)
    figures = json.loads(run("evaluate new train.csv --json").out)
    assert figures == pytest.approx(jaxfm.evaluate(fitted, frame))


def test_noise_by_alone_means_a_regression(run, monkeypatch, fitted):
    tasks = []
    monkeypatch.setattr(jaxfm, "fit", lambda *_, task, **__: tasks.append(task) or fitted)
    run("fit train.csv --target price --categorical user,item --noise-by user,item --out new")
    assert tasks == [jaxfm.Regression(noise_by=["user", "item"])]


def test_inspect_prints_what_the_library_does(run):
    fitted = fit_in_python(FRAME, "liked", categorical=["user", "item"], draws=12)
    jaxfm.save(fitted, "model")
    result = run("inspect model")
    assert (result.status, result.err) == (0, "")
    for part in (fitted, jaxfm.diagnose(fitted), jaxfm.interactions(fitted, 10)):
        assert str(part) in result.out


def test_inspect_saves_the_pictures_that_apply(run, tmp_path):
    pytest.importorskip("matplotlib")
    assert run("inspect model --plots new/all --data train.csv").status == 0
    names = {"calibration", "embeddings", "field_strength", "learning_curve", "traces"}
    assert {path.stem for path in (tmp_path / "new/all").glob("*.png")} == names

    jaxfm.save(jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(2), np.ones((2, 0)))), "point")
    result = run("inspect point --plots none")
    assert (result.status, result.out.count("Skipped"), os.listdir("none")) == (0, 4, [])
    assert "Convergence" not in result.out


def test_names_cannot_drive_the_terminal(run):
    encoder = jaxfm.encoder({"a\x1b[2J": ["x\ny", "z\r"], "b": ["p", "q"]})
    jaxfm.save(jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(4), np.arange(4.0)[:, None]), encoder), "odd")
    out = run("inspect odd").out
    assert r"a\x1b[2J: id" in out and r"a\x1b[2J=x\ny" in out and r"=z\r" in out


def test_a_date_column_refuses_serial_numbers(run, tmp_path):
    encoder = jaxfm.encoder({"day": np.array(["2024-01-01", "2024-01-03"], "datetime64[D]")})
    jaxfm.save(jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(1), np.ones((1, 0))), encoder), "dated")
    (tmp_path / "dates.csv").write_text("day\n2024-01-03\n")
    (tmp_path / "serials.csv").write_text("day\n45294\n")
    assert_predicts(run("predict dated dates.csv"), [1])
    assert "'day' held dates in training" in run("predict dated serials.csv").err


def test_a_file_without_rows_gives_only_the_header(run):
    FRAME[:0].to_csv("empty.csv", index=False)
    assert run("predict model empty.csv") == (0, "P(liked=yes)\n", "")


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(run):
    FRAME.assign(user="nobody").to_csv("new.csv", index=False)
    result = run("predict model new.csv")
    assert (result.status, len(result.out.splitlines())) == (0, 121)
    assert result.err.startswith("Warning: Most of column 'user'")
    assert result.err.count("\n") == 1
    assert run("predict model new.csv --quiet") == (0, result.out, "")


@pytest.mark.parametrize("name", command.commands)
def test_every_subcommand_can_be_quiet(run, name):
    assert "-q, --quiet" in run(f"{name} --help").out


def test_an_interrupted_fit_resumes(run, fitted, monkeypatch):
    steps = []

    def count(figures):
        steps.append(figures["step"])
        if len(steps) == 12:
            raise KeyboardInterrupt

    monkeypatch.setattr(jaxfm, "fit", partial(jaxfm.fit, callback=count))
    line = f"{FIT} --out new --checkpoint run -q"
    assert (run(line).status, run(line).status, steps) == (130, 0, list(range(1, 15)))
    assert_predicts(run("predict new train.csv"), jaxfm.predict(fitted, FRAME))
    assert "checkpoint of other data or settings" in run(f"{line} --seed 1").err


def test_unlabelled_rows_are_dropped_only_on_request(run, fitted):
    pd.concat([FRAME[:3].assign(user="bo", liked=None), FRAME]).to_csv("train.csv", index=False)
    assert "or pass --drop-unlabelled" in run(f"{FIT} --out new").err
    figures = pytest.approx(jaxfm.evaluate(fitted, FRAME, "liked"))
    result = run(f"{FIT} --drop-unlabelled --test train.csv --out new --json")
    assert json.loads(result.out)["test"] == figures
    assert json.loads(run("evaluate new train.csv --drop-unlabelled --stream --json").out) == figures


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv --target liked --out model", "'absent.csv' does not exist"),
        ("fit train.csv --categorical user --out model", "pass --target"),
        (
            "fit train.csv --target like --categorical user --out model",
            "train.csv: no column is named 'like'",
        ),
        ("fit train.csv --target liked --categorical user --ignore USER --out model", "both --categorical"),
        ("fit whole.csv --target y --out model", "--categorical 'a,b c', or pass --categorical none"),
        ("fit stray.csv --target y --out model", "line 4: 'x' in column 'a'"),
        ("fit stray.csv --target y --out model", "add a to --categorical"),
        ("fit wild.csv --target y --out model", "line 3: '-Inf' in column 'y' is infinite. Write a finite"),
        ("fit counted.csv --target y --out model", "'a' only counts the rows, so name it in --ignore"),
        ("recommend model counted.csv --item item", "no column is named 'user', 'price'"),
        ("fit latin.csv --target y --out model", "--encoding 'cp1252'"),
        ("fit a.svm --target y --out model", "--target does not apply"),
        (f"{FIT} --epochs 3 --out model", "--epochs does not apply to --solver gibbs"),
        (f"{FIT} --draws 0 --out model", "--draws must be"),
        (f"{FIT} --weights user --out model", "both --weights and --categorical"),
        (f"{FIT} --test whole.csv --out model", "whole.csv: no column is named 'user'"),
        (f"{FIT} --out ./train.csv", "is also an input"),
        (f"{FIT} --out /dev/null", "--out /dev/null is not a regular file"),
        (f"{FIT} --out new --checkpoint ./new", "--checkpoint new is also another output"),
        (f"{FIT} --out new --checkpoint train.csv", "--checkpoint train.csv is also an input"),
        (f"{FIT} --out new --checkpoint model", "model is not a checkpoint"),
        (f"{FIT} --out absent/model", "cannot be written"),
        (f"{FIT} --chains 0 --out model", "--chains must be"),
        (f"{FIT} --task ordinal --out model", "pass --labels A,B,C"),
        (f"{FIT} --task ordinal --labels no,no --out model", "--labels needs two or more"),
        (f"{FIT} --labels no,yes --out model", "--labels needs --task ordinal"),
        (f"{FIT} --noise-by user --out model", "--noise-by does not apply to a binary task"),
        (f"{FIT} --noise-by shop --out model", "no column is named 'shop'"),
        (f"{FIT} --task ordinal --labels no,yes --noise-by price --out model", "--noise-by takes id columns"),
        ("fit a.svm --noise-by user --out model", "--noise-by does not apply"),
        ("predict model train.csv --interval 90 --out whole.csv", "--interval must be a probability"),
        ("predict point a.svm --interval 0.9", "fit with --solver gibbs or nuts"),
        ("inspect train.csv", "is not a jaxfm model"),
        ("inspect model --plots train.csv", "is a file"),
        ("inspect model --plots pictures --data whole.csv", "no column is named 'user'"),
        ("inspect model --data train.csv --target item", "--target item is one of the model's features"),
        ("predict model train.csv --out model", "is also an input"),
        ("predict model a.svm --out whole.csv", "is libsvm text"),
        ("predict train.csv train.csv", "train.csv"),
        ("evaluate model train.csv --target rating", "no column is named 'rating'"),
        ("evaluate model train.csv --rank 2", "No such option"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(run, tmp_path, line, message):
    (tmp_path / "whole.csv").write_text("a,b c,y\n1,1,0\n2,2,1\n3,3,0\n")
    (tmp_path / "stray.csv").write_text("a,y\n1,0\n2,1\nx,0\n")
    (tmp_path / "wild.csv").write_text("a,y\nu,0.5\nv,-Inf\nw,2\n")
    (tmp_path / "counted.csv").write_text("a,y\n" + "".join(f"{row},{row % 2}\n" for row in range(30)))
    (tmp_path / "latin.csv").write_bytes(b"a,y\n\xe9,0\n")
    (tmp_path / "a.svm").write_text("1 0:1\n")
    jaxfm.save(jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(2), np.ones((2, 0)))), "point")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run(line)
    assert result.status != 0
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert message in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_demo(run, monkeypatch):
    train, test = demo.flights()
    assert (train.num_rows, test.num_rows) == (21_188, 5_210)
    monkeypatch.setattr(
        jaxfm, "fit", partial(jaxfm.fit, solver=jaxfm.SGD(epochs=1))
    )  # the quickest to compile
    lines = run("demo").out.splitlines()
    assert lines[-3].split() == ["auc", "accuracy", "log_loss"]
    assert lines[-2].startswith("factorization machine")
    assert lines[-1].startswith("rank 0")


def test_help_imports_nothing_heavy(tmp_path):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxfm", "fit", "--help"],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Examples:" in result.stdout
    assert not {"jax", "numpy", "pyarrow"} & {line.split()[-1] for line in result.stderr.splitlines()}


def test_a_closed_pipe_is_quiet(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    line = [sys.executable, "-m", "jaxfm", "--version"]
    result = subprocess.run(line, stdout=write_end, stderr=subprocess.PIPE, env=environment)
    os.close(write_end)
    assert result.stderr == b""


ENDLESS_FIT = """
import signal, jax, jaxfm
from jaxfm.cli.process import run

def fit(*_, **__):
    step = jax.jit(lambda x: jax.lax.while_loop(lambda x: x >= 0, jax.numpy.cos, x)).lower(1.0).compile()
    print(flush=True)
    float(step(1.0))

jaxfm.fit = fit
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
run()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_an_interrupt_ends_a_compiled_step_and_leaves_no_files(tmp_path):
    line = f"{FIT} --out model --checkpoint run".replace("train.csv", "-").split()
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_FIT, *line],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as process:
        try:
            process.stdin.write(FRAME.to_csv(index=False))
            process.stdin.close()
            process.stdout.readline()
            assert len(os.listdir(tmp_path)) == 1  # the copy of standard input
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=20) == 130
        finally:
            process.kill()
        assert process.stderr.read() == "Interrupted. Run the same command again to resume from run.\n"
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_compilation_cache_is_used_only_if_private(tmp_path, monkeypatch):
    def cache_folder(**environment):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), **environment})
            use_compilation_cache()
            return os.environ.get("JAX_COMPILATION_CACHE_DIR")

    assert cache_folder(JAX_COMPILATION_CACHE_DIR="mine") == "mine"
    assert cache_folder() == str(tmp_path / "jaxfm")
    assert (tmp_path / "jaxfm").stat().st_mode & 0o777 == 0o700
    (tmp_path / "jaxfm").chmod(0o770)
    assert cache_folder() is None
