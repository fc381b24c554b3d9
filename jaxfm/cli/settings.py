"""The model, solver and task that the options of `jaxfm fit` describe."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import jaxfm

if TYPE_CHECKING:
    from jaxfm.cli.training import Training

MODELS = {"fm": "FM", "ffm": "FFM", "deepfm": "DeepFM", "xdeepfm": "XDeepFM"}
SOLVERS = {"gibbs": "Gibbs", "nuts": "NUTS", "als": "ALS", "sgd": "SGD"}
TASKS = ("regression", "binary", "ordinal", "ranking")
MODEL_SETTINGS = ("rank", "hidden", "cin", "dropout")
SGD_SETTINGS = ("epochs", "batch_size", "patience", "learning_rate")
SOLVER_SETTINGS = ("warmup", "draws", "chains", "sweeps", *SGD_SETTINGS, "l2")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choose_model(name: str, settings: Mapping[str, Any]) -> Any:
    kind = getattr(jaxfm, MODELS[name])
    return kind(**_own(settings, set(inspect.signature(kind).parameters), f"--model {name}"))


def choose_solver(
    name: str | None, model: Any, task: str | None, stream: bool, settings: Mapping[str, Any]
) -> Any:
    """A solver with the given settings, refusing those of another; None leaves the choice to the library."""
    import optax

    from jaxfm.workflow.settings import settle

    given = [setting for setting, value in settings.items() if value is not None]
    if stream and name not in (None, "sgd"):
        raise click.UsageError(f"--solver {name} needs all the rows at once, so --stream takes sgd")
    if name is None:
        if not given:
            return None
        if stream or not isinstance(model, jaxfm.FM):
            name = "sgd"
        elif task != "ranking":
            name = "gibbs"
        elif {"sweeps", *SGD_SETTINGS}.isdisjoint(given):
            raise click.UsageError(f"with --task ranking, {flag(given[0])} needs --solver als or sgd")
        else:
            name = "als" if set(SGD_SETTINGS).isdisjoint(given) else "sgd"
    kind = getattr(jaxfm, SOLVERS[name])
    takes = {*inspect.signature(kind).parameters, *(SGD_SETTINGS if name == "sgd" else ())}
    own = _own(settings, takes, f"--solver {name}")
    if (rate := own.pop("learning_rate", None)) is not None:
        if not 0 < rate < math.inf:
            raise click.UsageError(f"--learning-rate must be a number above 0, not {rate}")
        own |= {"optimizer": optax.adam(rate), "rowwise": True}
    solver = kind(**own)
    try:
        settle(model, jaxfm.Regression(), solver)  # the task that allows the most solvers
    except ValueError:
        raise click.UsageError(
            f"--solver {name} does not apply to --model {type(model).__name__.lower()}: use sgd"
        ) from None
    return solver


def _own(settings: Mapping[str, Any], takes: set[str], owner: str) -> dict[str, Any]:
    """The settings that are given, all of which the owner must take."""
    given = {setting: value for setting, value in settings.items() if value is not None}
    if foreign := [setting for setting in given if setting not in takes]:
        own = ", ".join(flag(setting) for setting in settings if setting in takes)
        raise click.UsageError(f"{flag(foreign[0])} does not apply to {owner}, which takes {own}")
    return given


def check_ranking(task: str | None, noise_by: list[str], **options: Any) -> None:
    given = [name for name, value in options.items() if value]
    if task != "ranking":
        if given:
            raise click.UsageError(f"--{given[0]} needs --task ranking")
    elif ("item" in given) == ("group" in given):
        raise click.UsageError(
            "--task ranking takes one of --item, the column of chosen items, and --group, the column "
            "whose rows are ordered by --target"
        )
    elif noise_by:
        raise click.UsageError("--noise-by does not apply to --task ranking")


def read_labels(texts: list[str]) -> list[Any]:
    """Labels are numbers if all of them read as such, as in a file."""
    for kind in (int, float):
        with suppress(ValueError):
            return [kind(text) for text in texts]
    return texts


def choose_task(name: str | None, labels: list[Any], loss: Any, training: "Training") -> Any:
    """The task that the options describe, or None for the library's default."""
    roles = training.roles
    noise_by = tuple(roles.noise_by)
    if name == "ranking":
        return jaxfm.Ranking(roles.item, roles.group, loss, tuple(roles.context))
    if name == "ordinal":
        return jaxfm.Ordinal(noise_by, labels or None)
    if not noise_by:
        return {"regression": jaxfm.Regression(), "binary": jaxfm.Binary(), None: None}[name]
    if name == "binary" or (name is None and len(training.X[roles.target].unique()) == 2):
        raise click.UsageError(
            "--noise-by does not apply to a binary task: pass --task regression or ordinal"
        )
    return jaxfm.Regression(noise_by)
