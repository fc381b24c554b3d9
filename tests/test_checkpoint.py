"""A broken run resumes to the bits of an unbroken one, and no other file is ever overwritten."""

import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
import tiny
from tiny import NEW_X, NEW_Y, X, Y

import jaxfm

FIXTURE = Path(__file__).parent / "fixtures" / "probit.checkpoint"
VALIDATION = {"validation": (NEW_X, NEW_Y["rating"])}
CASES = {
    "chains": lambda: ("rating", jaxfm.Gibbs(warmup=3, draws=12, chains=2, max_bytes=4000), VALIDATION),
    "probit": lambda: ("liked", jaxfm.Gibbs(warmup=2, draws=10), {}),
    "nuts": lambda: ("liked", jaxfm.NUTS(warmup=30, draws=10, chains=2), {}),
    "als": lambda: ("rating", "als", {}),
    "stopping": lambda: ("rating", jaxfm.SGD(epochs=200), VALIDATION),
    "optimizer": lambda: (
        "rating",
        jaxfm.SGD(optax.chain(optax.add_noise(1e-4, 0.5, 0), optax.adam(0.01)), 12),
        {},
    ),
    "start": lambda: ("rating", "gibbs", {"start": tiny.fitted("gibbs")}),
}


def fit(case, **more):
    target, solver, options = CASES[case]()
    return tiny.fit(X, Y[target], solver, **options | more)


def interrupt_at(step):
    def callback(figures):
        if figures["step"] >= step:
            raise KeyboardInterrupt

    return callback


def assert_same(one, other):
    jax.tree.map(np.testing.assert_array_equal, (one.draws, one.trace), (other.draws, other.trace))


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in ("optimizer", "nuts"))) for case in CASES]
)
@pytest.mark.filterwarnings("ignore:NUTS diverged")
def test_an_interrupted_fit_resumes_to_the_same_bits(tmp_path, case):
    unbroken, path, seen = fit(case), tmp_path / "run", []
    steps = np.unique(unbroken.trace["step"])
    for step in steps[[0, len(steps) // 2, -2]]:
        with pytest.raises(KeyboardInterrupt):
            fit(case, checkpoint=path, callback=interrupt_at(step))
    assert_same(fit(case, checkpoint=path, callback=seen.append), unbroken)
    assert {figures["step"] for figures in seen} == {steps[-1]}
    assert_same(fit(case, checkpoint=path, callback=interrupt_at(0)), unbroken)  # with nothing left to do
    assert [each.name for each in tmp_path.iterdir()] == ["run"]
    assert case != "stopping" or unbroken.trace["best_step"][-1] < steps[-1] < 200


def test_a_stream_resumes_and_is_known_by_all_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxfm.workflow.stream.SAMPLE_ROWS", 2)

    def streamed(y, **more):
        return tiny.fit([{"user": X["user"], "item": X["item"], "y": y}], "y", jaxfm.SGD(epochs=4), **more)

    with pytest.raises(KeyboardInterrupt):
        streamed(Y["liked"], checkpoint=tmp_path / "run", callback=interrupt_at(2))
    with pytest.raises(ValueError, match="the data changed"):
        streamed(Y["liked"] ^ (np.arange(240) == 7), checkpoint=tmp_path / "run")
    assert_same(streamed(Y["liked"], checkpoint=tmp_path / "run"), streamed(Y["liked"]))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"y": Y["rating"][::-1]}, "the data changed"),
        ({"y": 2 * Y["rating"]}, "the target changed"),
        ({"weights": np.full(240, 2)}, "the data changed"),
        ({"key": 1}, "the key was"),
        ({"model": jaxfm.FM(rank=3)}, "rank was 2, and is now 3"),
        ({"solver": replace(tiny.SOLVERS["als"], l2=1)}, "l2 was None, and is now 1"),
        ({"solver": "sgd"}, "the solver was ALS"),
        (VALIDATION, "the validation changed"),
        ({"start": jaxfm.FMParams(0.0, np.zeros(15), np.ones((15, 2)))}, "the start changed"),
    ],
)
def test_a_checkpoint_of_another_fit_is_refused_and_kept(tmp_path, change, named):
    arguments = {"X": X, "y": Y["rating"], "solver": "als", "checkpoint": tmp_path / "run"}
    tiny.fit(**arguments)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=named):
        tiny.fit(**arguments | change)
    assert (tmp_path / "run").read_bytes() == before


@pytest.mark.slow
def test_an_optimiser_is_known_by_its_steps(tmp_path):
    def with_optimizer(optimizer):
        return tiny.fit(X, Y["rating"], jaxfm.SGD(optimizer, epochs=2), checkpoint=tmp_path / "run")

    assert_same(with_optimizer(optax.adam(0.01)), with_optimizer(optax.adam(0.01)))
    later = optax.piecewise_constant_schedule(0.01, {1000: 0.1})
    for other in (
        None,
        optax.adam(0.011),
        optax.adam(0.01, b1=0.8),
        optax.adamw(0.01, weight_decay=0.01),
        optax.adam(later),
    ):
        with pytest.raises(ValueError, match="the optimizer changed"):
            with_optimizer(other)


def test_other_files_are_never_overwritten(tmp_path):
    jaxfm.save(tiny.fitted("als"), tmp_path / "model")
    (tmp_path / "table").write_text("a,b\n1,2\n")
    (tmp_path / "cut").write_bytes(FIXTURE.read_bytes()[:-9])
    (tmp_path / "newer").write_bytes(FIXTURE.read_bytes().replace(b'format\\": 1', b'format\\": 9'))
    reasons = {"model": "not a checkpoint", "table": "not a", "cut": "damaged", "newer": "newer format"}
    for name, reason in reasons.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=reason):
            fit("als", checkpoint=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    for path, reason in [(tmp_path, "is a folder"), (tmp_path / "none" / "run", "does not exist")]:
        with pytest.raises(OSError, match=reason):
            fit("als", checkpoint=path)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a checkpoint belongs to one kind of device")
def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """It was interrupted at step 6 of 12. Another machine rounds otherwise, so later draws differ."""
    seen = []
    resumed = fit("probit", checkpoint=shutil.copy(FIXTURE, tmp_path), callback=seen.append)
    assert [figures["step"] for figures in seen] == list(range(7, 13))
    assert len(resumed.trace["loss"]) == 12 and resumed.n_draws == 10
    saved = safetensors.numpy.load_file(FIXTURE)
    np.testing.assert_array_equal(resumed.params.factors[:4], saved["kept/0/params/factors"])
    np.testing.assert_array_equal(resumed.trace["loss"][:6], saved["trace/loss"])
    assert resumed.trace["loss"][6:].mean() == pytest.approx(fit("probit").trace["loss"][6:].mean(), rel=0.1)


PROGRAM = """
import sys, numpy as np, jaxfm
from spread import simulate
solver, n_rows, path = eval("jaxfm." + sys.argv[1]), int(sys.argv[2]), sys.argv[3]
table = {name: np.resize(simulate(3000, 0)[name], n_rows) for name in ("user", "item", "liked")}
fitted = jaxfm.fit(
    table, "liked", categorical=["user"], solver=solver, checkpoint=path + ".checkpoint",
    callback=lambda figures: print(figures["step"], flush=True),
)
jaxfm.save(fitted, path)
"""


def launch(solver, n_rows, path):
    command = [sys.executable, "-c", PROGRAM, solver, str(n_rows), str(path)]
    return subprocess.Popen(
        command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["Gibbs(warmup=20, draws=80)", "ALS(sweeps=100)", "SGD(epochs=100)"])
def test_20_kills_at_random_moments_give_20_identical_results(tmp_path, solver):
    """Each run is killed once, at a random time after a random step, and then started again."""
    rng = np.random.default_rng(0)
    for number in range(21):
        path = tmp_path / f"model-{number}"
        if number:
            with launch(solver, 30_000, path) as doomed:
                for _ in range(rng.integers(1, 90)):
                    assert doomed.stdout.readline()
                time.sleep(rng.uniform(0, 0.02))
                doomed.kill()
        with launch(solver, 30_000, path) as process:
            steps, errors = process.communicate()
        assert process.returncode == 0, errors
        assert len(steps.split()) < 100 or not number
        assert_same(jaxfm.load(path), jaxfm.load(tmp_path / "model-0"))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_ctrl_c_ends_a_long_step_and_keeps_the_one_before(tmp_path):
    with launch("SGD(epochs=3, batch_size=1)", 2_000_000, tmp_path / "model") as process:
        assert process.stdout.readline() == b"1\n"
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        steps, errors = process.communicate()
    assert b"KeyboardInterrupt" in errors and not steps
    with launch("SGD(epochs=3, batch_size=1)", 2_000_000, tmp_path / "model") as process:
        assert process.communicate()[0].split() == [b"2", b"3"]
