"""`jaxfm libfm`, libFM's files, and the library options that the command needs."""

import re
import shutil
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import optax
import pytest
from scipy.sparse import csr_array

import jaxfm
from jaxfm.cli import main
from jaxfm.cli.libfm.settings import choose_penalty
from jaxfm.io import libfm, read, read_libfm_model, write_libfm_model

FILES = Path(__file__).parent / "fixtures/libfm"
TEXT = "-task r -train train.txt -test test.txt -dim 1,1,2"
PACKED = "-task r -train packed-train -test packed-test -dim 1,1,2 -meta groups.meta"
RELATION = "-task r -train main-train.txt -test main-test.txt -dim 1,1,2 -relation item"
BINARY = "-task c -train train-binary-task.txt -test test-binary-task.txt -dim 1,1,2"
ALS = f"{TEXT} -method als -regular 0,1,1"
SGD = f"{BINARY} -method sgd -learn_rate 0.02 -regular 0,0.01,0.01"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "libfm"))


def run(flags):
    assert main(["libfm", *flags.split(), "-out", "out"]) == 0
    return np.loadtxt("out")


def cases(name):
    return read(name, format="libsvm")


def error(flags, prediction):
    if "-task c" in flags:
        return -np.log(np.where(cases("test-binary-task.txt").y > 0, prediction, 1 - prediction)).mean()
    return np.mean((prediction - cases("test.txt").y) ** 2) ** 0.5


@pytest.mark.parametrize(
    ("name", "flags", "count"),
    [
        ("als", ALS, 500),
        pytest.param("mcmc", PACKED, 1000, marks=slow),
        pytest.param("relation", RELATION, 1000, marks=slow),
        pytest.param("sgd-binary-task", SGD, 100, marks=slow),
    ],
)
def test_a_reference_command_does_as_well_as_libfm(name, flags, count, capsys):
    prediction = run(f"{flags} -iter {count} -seed 1")
    assert error(flags, prediction) <= error(flags, np.loadtxt(f"{name}.out")) + 0.02
    lines = re.findall(r"^#Iter=([ \d]{3})\tTrain=[\d.]+\tTest=([\d.]+)$", capsys.readouterr().out, re.M)
    assert [int(number) for number, _ in lines] == list(range(count))
    accuracy = np.mean((prediction >= 0.5) == (cases("test-binary-task.txt").y > 0))
    assert float(lines[-1][1]) == pytest.approx(
        accuracy if flags == SGD else error(flags, prediction), abs=1e-4
    )


@pytest.mark.parametrize(("name", "flags"), [("als", ALS), ("sgd-binary-task", SGD)])
def test_a_model_of_libfm_gives_its_predictions(name, flags):
    prediction = run(f"{flags} -load_model {name}.model -iter 0 -save_model again")
    np.testing.assert_allclose(prediction, np.loadtxt(f"{name}.out"), atol=1e-4)
    np.testing.assert_equal(read_libfm_model("again"), read_libfm_model(f"{name}.model"))


def test_libfms_optimum_is_ours_under_the_same_penalty():
    np.testing.assert_allclose(run(f"{ALS} -load_model als.model -iter 5"), np.loadtxt("als.out"), atol=2e-3)
    assert np.abs(run(f"{ALS} -iter 5") - np.loadtxt("als.out")).max() > 0.02


def test_seed_and_init_stdev_are_honoured():
    first, same, *others = (
        run(f"{ALS} -iter 1 {more}") for more in ("-seed 1", "--seed=1", "-seed 2", "-seed 1 -init_stdev 0.5")
    )
    assert (first == same).all()
    assert all((first != other).any() for other in others)


@pytest.mark.parametrize(
    "flags",
    [
        ALS,
        *(pytest.param(flags, marks=slow) for flags in (PACKED, RELATION, BINARY, f"{RELATION} -method als")),
        pytest.param(ALS.replace("1,1,2", "0,0,2"), marks=slow),
        pytest.param(ALS.replace("1,1,2", "1,1,0"), marks=slow),
    ],
)
def test_a_saved_model_predicts_the_same(flags):
    Path("test.txt").write_text(Path("test.txt").read_text().replace("27:", "30:1 31:2 27:", 1))  # unseen ids
    prediction = run(f"{flags} -iter 12 -save_model saved")
    np.testing.assert_allclose(run(f"{flags} -iter 0 -load_model saved"), prediction, atol=1e-4)
    assert error(flags, run(f"{flags} -iter 1 -load_model saved")) < error(flags, run(f"{flags} -iter 1"))


@slow
def test_als_solves_the_ridge_regression_of_each_group():
    run(
        f"{PACKED.replace('1,1,2', '1,1,0')} -method als -regular 40;1;5;20;0;0;0 -iter 300 -save_model saved"
    )
    X, y = cases("train.txt")
    X, penalty = np.column_stack([np.ones(len(y)), X.toarray()]), np.array([1, 5, 20])
    ridge = np.diag([40, *penalty[np.loadtxt("groups.meta", int)]])
    found = read_libfm_model("saved")
    np.testing.assert_allclose(
        [found.bias, *found.linear], np.linalg.solve(X.T @ X + ridge, X.T @ y), atol=1e-3
    )


@slow
def test_sgd_takes_libfms_step_at_each_row():
    Path("rows").write_text("3 0:2 1:-0.5\n" * 3)
    x, (w0, w, v) = np.array([2, -0.5]), (0.5, np.array([0.1, -0.2]), np.array([[0.3], [0.4]]))
    write_libfm_model((w0, w, v), "first")
    flags = "-method sgd -learn_rate 0.05 -regular 0.3,0.5,0.7 -load_model first -save_model saved"
    run(f"-task r -train rows -test rows -dim 1,1,1 -iter 1 {flags}")
    for _ in range(3):
        miss = w0 + w @ x + v.prod() * x.prod() - 3
        w0, w = w0 - 0.05 * (miss + 0.3 * w0), w - 0.05 * (miss * x + 0.5 * w)
        v = v - 0.05 * (miss * x.prod() * v[::-1] + 0.7 * v)
    for found, wanted in zip(read_libfm_model("saved"), (w0, w, v), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@slow
def test_a_batch_of_one_is_one_row_among_uneven_ones():
    X = np.eye(300)
    X[0, :100] = 1
    X[1:, :100] = 0
    solver = jaxfm.SGD(optax.sgd(0.1), epochs=1, batch_size=1, l2=0, rowwise=True)
    task = jaxfm.Regression(standardise=False)
    fitted = jaxfm.fit(
        csr_array(X), np.full(300, 2.0), model=jaxfm.FM(0, bias=False), task=task, solver=solver
    )
    np.testing.assert_allclose(fitted.params.linear, 0.2, rtol=1e-5)


@slow
def test_mcmc_counts_every_sweep_keeps_one_draw_and_logs_libfms_columns(monkeypatch):
    fits, fit = [], jaxfm.fit
    monkeypatch.setattr(jaxfm, "fit", lambda *args, **named: fits.append(fit(*args, **named)) or fits[-1])
    prediction = run(f"{PACKED} -iter 20 -rlog log -regular 1e8")
    assert (fits[0].n_draws, fits[0].state.sweeps) == (1, 21)  # a start counts as the first
    assert abs(fits[0].params.bias[0]) < 1e-3
    header, *rows = Path("log").read_text().splitlines()
    assert (header, len(rows)) == (Path("mcmc-head.rlog").read_text().splitlines()[0], 20)
    assert float(rows[-1].split("\t")[0]) == pytest.approx(error(PACKED, prediction), abs=1e-4)


@slow
def test_sgda_chooses_better_than_a_poor_penalty_and_divergence_names_the_flag(capsys):
    flags = f"{TEXT} -learn_rate 0.02 -iter 40 -regular 0.5"
    chosen, poor = (run(f"{flags} -method {more}") for more in ("sgda -validation test.txt", "sgd"))
    assert error(flags, chosen) < 0.4 < error(flags, poor)
    assert main(f"libfm {TEXT} -method sgd -learn_rate 50".split()) == 1
    assert "lower -learn_rate" in capsys.readouterr().err


@slow
def test_huge_ids_work():
    Path("wide").write_text("1 0:1 2000000000:1\n3 1:1 7:1\n")
    np.testing.assert_allclose(run("-task r -train wide -test wide -method als -iter 9"), [1, 3], atol=1e-2)


def test_the_search_finds_each_penalty():
    found = choose_penalty(lambda l2: abs(l2.linear - 0.3) + 100 * abs(l2.factors - 0.003))
    assert found == jaxfm.L2(0, 0.3, 0.003, per_row=True)


@slow
def test_l2_survives_a_file_and_a_standardised_fit_exports():
    (X, y), l2 = cases("train.txt"), jaxfm.L2(1, [2], 0.5)
    arguments = {"columns": jaxfm.Number(scale=False), "fields": [0] * 29, "model": jaxfm.FM(2)}
    fitted = jaxfm.fit(X, 10 * y, solver=jaxfm.ALS(5, l2), **arguments)
    jaxfm.save(fitted, "saved")
    assert jaxfm.load("saved").solver.l2 == l2
    write_libfm_model(jaxfm.to_params(fitted), "text")
    exported = jaxfm.from_params(read_libfm_model("text"))
    np.testing.assert_allclose(jaxfm.predict(exported, X), jaxfm.predict(fitted, X), atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-task r -train train.txt", "-test"),
        (f"{TEXT} -hurry 1", "-hurry"),
        (f"{TEXT} --task r", "twice"),
        (f"{TEXT} -method sgd", "-learn_rate"),
        (f"{TEXT} -method sgda -learn_rate 1", "-validation"),
        (f"{RELATION} -method sgd -learn_rate 1", "als or mcmc"),
        (f"{TEXT} -regular nan", "from 0"),
        (f"{PACKED} -regular 1,2", "7 for 3 groups"),
        (f"{TEXT} -meta item.groups", "17 features, but there are 29"),
        (f"{TEXT} -meta train.txt", "line 1"),
        (f"{TEXT} -iter 0", "-load_model"),
        (f"{TEXT} -rlog test.txt", "also an input"),
        (f"{TEXT} -rlog a -out a", "another output"),
        (f"{TEXT} -relation nothing", "no such file"),
        (f"{RELATION.replace('main-test', 'main-train')}", "300 cases"),
        (f"{RELATION} -load_model als.model", "-relation"),
        (f"{TEXT.replace('1,1,2', '1,1,3')} -load_model als.model", "rank 2"),
        (f"{TEXT.replace('test.txt', 'wider')} -load_model als.model", "29 features, but the data has 41"),
    ],
)
def test_a_mistake_is_one_line(flags, message, capsys):
    Path("wider").write_text("1 40:1\n")
    assert main(["libfm", *flags.split()]) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("name", ["packed-train.x", "packed-train.xt", "item.x", "item.xt"])
def test_a_binary_matrix_is_its_text(name):
    X = cases("item.txt" if "item" in name else "train.txt").X
    np.testing.assert_allclose(libfm.read_matrix(Path(name)).toarray(), X.toarray(), rtol=1e-6)


def damaged(content, rng):
    at = rng.integers(min(len(content), rng.choice([32, 10**6])) // 4) * 4
    word = struct.pack("<I", rng.choice([0, 1, 3, 2**31, 2**32 - 1, rng.integers(2**32)]))
    kinds = content[:at] + word + content[at + 4 :], content[: at + rng.integers(4)], content + word
    return kinds[rng.choice(3, p=[0.8, 0.1, 0.1])]


def plain_entries(content):
    """The obvious reader, for files that the real one accepted."""
    entries, at = [], 24
    for row in range(struct.unpack_from("<I", content, 16)[0]):
        count, at = struct.unpack_from("<I", content, at)[0], at + 4
        entries += [(row, *entry) for entry in struct.iter_unpack("<If", content[at : at + 8 * count])]
        at += 8 * count
    assert at == len(content)
    return entries


@pytest.mark.parametrize("name", ["item.x", "item.xt", "packed-test.y", "als.model", "groups.meta"])
def test_any_bytes_give_the_right_values_or_an_error_that_names_the_file(name):
    path, rng, refused = Path(name), np.random.default_rng(0), 0
    readers = {".y": libfm.read_targets, ".model": read_libfm_model, ".meta": libfm.read_numbers}
    whole = path.read_bytes()
    tracemalloc.start()
    try:
        for _ in range(150):
            path.write_bytes(content := damaged(whole, rng))
            try:
                found = readers.get(path.suffix, libfm.read_matrix)(path)
            except ValueError as mistake:
                assert str(mistake).startswith(name)
                refused += 1
                continue
            if path.suffix == ".y":
                assert found.astype("<f4").tobytes() == content[12:]
            elif path.suffix == ".meta":
                assert found.tolist() == list(map(int, content.split()))
            elif path.suffix == ".model":
                assert found.factors.shape[:1] == found.linear.shape
            else:
                found = found.T if path.suffix == ".xt" else found
                assert list(zip(found.row, found.col, found.data, strict=True)) == plain_entries(content)
        assert refused > 20
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_text_files_may_come_from_windows():
    for name, reader in (("als.model", read_libfm_model), ("groups.meta", libfm.read_numbers)):
        Path("other").write_bytes(b"\xef\xbb\xbf" + Path(name).read_bytes().replace(b"\n", b" \r\n"))
        np.testing.assert_equal(reader(Path("other")), reader(Path(name)))


def test_help_and_the_readers_do_not_import_jax():
    code = (
        "import sys, jaxfm.cli, jaxfm.io; jaxfm.cli.main(['libfm', '-help']); sys.exit('jax' in sys.modules)"
    )
    assert (
        b"-init_stdev" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    )
