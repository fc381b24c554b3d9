"""Every solver's step and every prediction lowers for GPU and TPU, and never calls back to the host."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import sided
from tiny import X, Y

import jaxfm
from jaxfm import ALS, FFM, FM, SGD, Binary, DeepFM, Gibbs, Ordinal, Ranking, Regression, XDeepFM
from jaxfm.workflow import beliefs, recommend, towers

FIXTURES = Path(__file__).parent / "fixtures"


class Caught(Exception):
    """Carries a call's arguments out before anything is compiled."""


def arguments_of(monkeypatch, owner, name, call):
    def catch(*arguments):
        raise Caught(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Caught) as caught:
        patch.setattr(owner, name, catch)
        call()
    return caught.value.args


def check_lowers(function, *arguments):
    """`jax.export` refuses a host callback."""
    jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments)


def test_a_callback_is_noticed():
    def looping(x):
        return jax.lax.fori_loop(0, 2, lambda _, x: jax.pure_callback(np.sin, x, x), x)

    with pytest.raises(NotImplementedError, match="callback"):
        check_lowers(looping, np.ones(2, "f4"))


RATINGS, LIKES, STARS = ({"X": X, "y": Y[name]} for name in ("rating", "liked", "stars"))
SIDE = {"X": sided.SMALL.X, "y": sided.SMALL.y, "columns": {"user": jaxfm.Id(sided.SMALL.users, "item")}}
FITS = {
    "gibbs": (Gibbs(), RATINGS),
    "gibbs binary": (Gibbs(), LIKES),
    "gibbs ordinal noise_by": (Gibbs(), STARS | {"task": Ordinal(noise_by="user")}),
    "gibbs side noise_by": (Gibbs(), SIDE | {"task": Regression(noise_by="item")}),
    "als side": (ALS(), SIDE),
    "als binary": (ALS(), LIKES),
    "als ranking": (ALS(), {"X": {name: X[name] for name in ("user", "item")}, "task": Ranking(item="item")}),
    "sgd side": (SGD(), SIDE),
    "sgd ffm": (SGD(), LIKES | {"model": FFM(2), "task": Binary()}),
    "sgd deepfm": (SGD(), STARS | {"model": DeepFM(2, (4,)), "task": Ordinal()}),
    "sgd xdeepfm": (SGD(), RATINGS | {"model": XDeepFM(2, (4,), (2, 2))}),
    "sgd softmax": (SGD(), {"X": X, "task": Ranking(item="item", loss="softmax")}),
    "sgd bpr": (SGD(), {"X": X, "task": Ranking(item="item", loss="bpr")}),
    "sgd group": (SGD(), STARS | {"task": Ranking(group="user")}),
}


@pytest.mark.parametrize("name", FITS)
def test_a_step_lowers(name, monkeypatch):
    solver, options = FITS[name]
    fit = partial(jaxfm.fit, solver=solver, categorical=["user", "item"], **{"model": FM(2)} | options)
    solver, problem = arguments_of(monkeypatch, type(solver), "prepare", fit)
    run = solver.prepare(problem)
    # The host repeats a sampler's pure sweep to make a step.
    step = run.step.args[0] if isinstance(solver, Gibbs) else run.step
    check_lowers(step, jax.random.key(0), run.init(), run.data)


ROWS = {"user": [0, 1, 99], "item": ["a", "b", "a"], "price": [0.5, -1.0, 1.0]}
ROWS |= {"age": [0.1, 0.3, 1.5], "tags": [["x", "z"], ["y"], ["x"]]}


@pytest.mark.parametrize(
    ("name", "function"),
    [
        *((name, jaxfm.predict) for name in ("sgd-binary-table", "ffm", "deepfm", "xdeepfm")),
        *((name, jaxfm.interval) for name in ("gibbs-side-updated", "gibbs-ordinal-table", "nuts-binary")),
        ("gibbs-ordinal-table", partial(jaxfm.interval, of="mean")),
        ("gibbs-ordinal-table", partial(jaxfm.evaluate, y=[0, 1, 2])),
    ],
)
def test_a_prediction_lowers(name, function, monkeypatch):
    call = partial(function, jaxfm.load(FIXTURES / f"{name}.safetensors"), ROWS)
    arguments = arguments_of(monkeypatch, beliefs, "summarise_chunks", call)
    check_lowers(partial(beliefs.summarise_chunks, *arguments[:3]), *arguments[3:])


@pytest.mark.parametrize("name", ["sgd-ranking-softmax", "nuts-binary"])
def test_the_top_k_lowers(name, monkeypatch):
    fitted, exclude = jaxfm.load(FIXTURES / f"{name}.safetensors"), {"item": ["a"]}
    call = partial(jaxfm.recommend, fitted, {"user": [0], "price": [0.5]}, exclude=exclude)
    task, *arguments = arguments_of(monkeypatch, towers, "score_block", call)
    check_lowers(lambda *parts: recommend.top_k(towers.score_block(task, *parts), 3), *arguments)
