"""Fits on virtual devices, and in two processes on loopback, against the same fit on one device."""

import socket
import time
from functools import cache

import jax
import numpy as np
import pyarrow as pa
import pytest
import spread

import jaxfm
from jaxfm.data.scaling import fit_scaling
from jaxfm.workflow import agreement

QUICK = ["probit", "sgd"]
# Long runs part ways by rounding, and so agree only as two keys would.
LONG = ["long", "nuts"]
pytestmark = pytest.mark.filterwarnings("ignore:NUTS diverged")


@cache
def alone(case):
    with jax.default_device(jax.devices("cpu")[0]):
        return spread.figures(spread.fit(case))


def finish(*processes, seconds=1500):
    try:
        return [process.communicate(timeout=seconds)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run(*processes):
    errors = finish(*processes)
    assert [process.returncode for process in processes] == [0] * len(processes), "\n".join(errors)


def two_processes(folder, *cases, devices=1):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return [spread.start(folder, "process", port, number, *cases, devices=devices) for number in range(2)]


def load(path):
    with np.load(f"{path}.npz") as file:
        return dict(file)


def check(found, case):
    expected = alone(case)
    assert (found["n_rows"], tuple(found["names"])) == (expected["n_rows"], expected["names"])
    if case in LONG:
        errors = [np.std(each["prediction"] - spread.TEST["rating"]) for each in (found, expected)]
        assert abs(errors[0] - errors[1]) < 0.005
        return
    for name in expected.keys() - {"n_rows", "names"}:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-3, err_msg=f"{case}: {name}")


def test_devices_agree_with_one_and_each_holds_its_share(tmp_path):
    run(spread.start(tmp_path, "devices", "4", "probit", devices=4))
    check(load(tmp_path / "probit-4"), "probit")
    slots = load(tmp_path / "probit-4")["slots"]
    assert len(slots) == 4 and slots.max() < 0.3 * spread.N_ROWS


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.ci] * (case in ("sgd", "chains")))
        for case in spread.CASES | spread.IN_ONE_PROCESS
    ],
)
def test_every_kind_of_fit_agrees_on_2_and_4_devices(tmp_path, case):
    run(spread.start(tmp_path, "devices", "2,4", case, devices=4))
    for count in (2, 4):
        check(load(tmp_path / f"{case}-{count}"), case)
    if case == "chains":
        assert load(tmp_path / "chains-4")["devices"].tolist() == [[0, 1], [2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("dying", [pytest.param(1, marks=pytest.mark.ci), 0])
def test_a_death_ends_the_other_process_and_both_then_resume(tmp_path, monkeypatch, dying):
    monkeypatch.setenv("DYING", str(dying))
    processes = two_processes(tmp_path, "dying")
    try:
        processes[dying].wait(600)
    finally:
        died, errors = time.monotonic(), finish(*processes, seconds=120)
    assert time.monotonic() - died < spread.HEARTBEAT + 30 and processes[1 - dying].returncode
    assert "another process of this fit is lost" in errors[1 - dying] or dying == 0, errors[1 - dying]
    assert errors[1 - dying].strip()

    run(*two_processes(tmp_path, "resumed", "probit"))
    for number in range(2):
        resumed, unbroken = (load(tmp_path / f"{case}-{number}") for case in ("resumed", "probit"))
        check(unbroken, "probit")
        assert resumed["n_steps"] in (2, 3) and (resumed["prediction"] == unbroken["prediction"]).all()
        assert unbroken["slots"].sum() < 0.65 * spread.N_ROWS


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_every_kind_of_fit_agrees_in_2_processes(tmp_path, devices):
    cases = spread.CASES if devices == 1 else QUICK
    run(*two_processes(tmp_path, *cases, devices=devices))
    for case in cases:
        first, second = (load(tmp_path / f"{case}-{number}") for number in range(2))
        assert (first["prediction"] == second["prediction"]).all(), case
        check(first, case)


def test_two_processes_agree_with_one_and_a_mistake_of_either_is_raised_in_both(tmp_path):
    run(*two_processes(tmp_path, "mistakes", "als"))
    check(load(tmp_path / "als-1"), "als")
    first, second = ((tmp_path / f"mistakes-{number}").read_text().splitlines() for number in range(2))
    assert first[0] == second[0] and "the key is [0, 0] in process 0 and [0, 1] in process 1" in first[0]
    assert (first[1], second[1]) == (
        f"ProcessError: Process 1 failed with {second[1]}",
        "ValueError: X has no rows.",
    )
    assert second[2] == f"ProcessError: Process 0 failed with {first[2]}" and "ZeroDivision" in first[2]


def test_a_thinned_tally_gives_the_scaling_of_all_amounts():
    amounts = np.random.default_rng(0).lognormal(size=300_000)
    amounts[::100] = np.nan
    tally = agreement.shared_target(None, pa.array(amounts, from_pandas=True), np.ones(len(amounts)))
    assert len(tally.cells) < 70_000 and tally.rows.sum() == len(amounts) and tally.cells.null_count == 1
    thinned = fit_scaling(tally.cells.to_numpy(zero_copy_only=False), tally.weight, "auto")
    np.testing.assert_allclose(thinned, fit_scaling(amounts, None, "auto"), rtol=1e-3)


def test_only_a_mesh_is_taken_for_one():
    with pytest.raises(TypeError, match="make_mesh"):
        jaxfm.fit({"x": [0.5, 1.5]}, [1.0, 2.5], mesh=jax.devices())
