"""Each example, run as a script and judged by what it prints."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ci
EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def real_data(name):
    if not os.environ.get("JAXFM_DATA"):
        pytest.skip("JAXFM_DATA does not name the folder of real data")
    return Path(os.environ["JAXFM_DATA"], name)


def numbers(after, out):
    """The number that follows each match of a pattern."""
    return [float(number) for number in re.findall(rf"{after} (\d+(?:\.\d+)?)", out)]


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= set(globals())


@pytest.mark.slow
def test_diabetes(run):
    out = run("diabetes", real_data("diabetes.csv"))
    assert re.findall(r"(\w+): train", out) == ["Gibbs", "ALS", "SGD", "NUTS", "Textbook"]
    assert min(numbers("accuracy", out)) >= 0.71
    losses = numbers(r"epoch \d+: loss", out)
    assert len(losses) == 10
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_movielens(run):
    out = run("movielens", real_data("ml-100k"))
    assert numbers("test RMSE", out)[0] < 0.92
    stars = numbers("item 50", out)
    assert len(stars) == 3
    assert all(3.5 < value <= 5 for value in stars)


@pytest.mark.slow
def test_side_tables(run):
    out = run("side_tables", real_data("ml-100k"))
    assert "history" in out
    assert numbers("test RMSE", out)[0] < 0.88


def test_optax_loop(run):
    out = run("optax_loop")
    losses = numbers("validation log loss", out)
    assert min(losses) < min(losses[0], losses[-1])
    assert numbers("test AUC", out)[0] > 0.74


@pytest.mark.slow
def test_numpyro_poisson(run):
    out = run("numpyro_poisson")
    assert numbers("divergences", out)[0] <= 2
    assert numbers("FM: test RMSE", out)[0] < 0.75 * numbers("one rate: test RMSE", out)[0]


@pytest.mark.slow
def test_uncertainty(run):
    out = run("uncertainty")
    assert numbers("test AUC", out)[0] > 0.76
    assert "4 chains" in out
    assert "have not converged" not in out
    widths = [high - low for low, high in zip(numbers("interval", out), numbers(r"\d to", out), strict=True)]
    assert 0 < min(widths) <= max(widths[:2]) < widths[2]
    assert len(re.findall(r"^\w+=\w+ +\w+=\w+ ", out, re.MULTILINE)) == 8


@pytest.mark.slow
def test_recommend(run):
    out = run("recommend")
    assert "looks up 'cost'" in out
    assert numbers("test NDCG@10", out)[0] > 0.2
    assert out.count(": try [") == 3


@pytest.mark.slow
def test_click_log(run):
    assert numbers("test AUC", run("click_log"))[0] > 0.72
