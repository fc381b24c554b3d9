"""The model, task and solver of a fit: their defaults, and which go together."""

import math
import os
from dataclasses import replace
from typing import Any, get_args

import jax
import pyarrow as pa
import pyarrow.compute as pc

from jaxfm.io.limits import beyond_memory
from jaxfm.models import FFM, FM, Model
from jaxfm.models.core import blank_params
from jaxfm.processes import is_shared
from jaxfm.solvers import ALS, NUTS, SGD, Gibbs, Solver, implicit
from jaxfm.solvers.problem import Problem
from jaxfm.tasks import Binary, Ordinal, Ranking, Regression, Task
from jaxfm.tasks.target import distinct, refuse_one_label


def check_values(
    model: Any,
    task: Any = None,
    solver: Any = None,
    validation: Any = None,
    callback: Any = None,
    watch: Any = None,
    mesh: Any = None,
    checkpoint: Any = None,
) -> None:
    for name, value, kinds in (
        ("model", model, get_args(Model)),
        ("task", task, get_args(Task)),
        ("solver", solver, get_args(Solver)),
    ):
        if value is not None and not isinstance(value, kinds):
            choices = " or ".join(f"jaxfm.{kind.__name__}()" for kind in kinds)
            raise TypeError(f"{name} must be {choices}, not {value!r}.")
    if task is not None and solver is not None:
        settle(model, task, solver)
    if isinstance(solver, NUTS) and (validation is not None or callback is not None):
        raise ValueError(
            "NUTS takes no validation or callback, as NumPyro drives it. Call evaluate afterwards."
        )
    if isinstance(solver, NUTS) and (checkpoint is not None or is_shared(mesh)):
        raise ValueError("NUTS takes no checkpoint and runs in one process. Gibbs, ALS and SGD do more.")
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a file, not {checkpoint!r}.")
    if validation is not None and not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise TypeError("validation must be a pair (X, y), where y may name a column.")
    if watch is not None and (isinstance(solver, NUTS) or not callable(watch)):
        raise TypeError("watch must be a function of one Fitted, and needs Gibbs, ALS or SGD.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of one dict, not {callback!r}.")


def default_task(target: pa.Array) -> Task:
    n_labels = len(pc.unique(target))
    if n_labels == 1 and len(target) > 1:
        refuse_one_label(tuple(distinct(target)), "To regress on a constant, pass task=Regression().")
    return Binary() if n_labels == 2 else Regression()


def settle(
    model: Model,
    task: Task,
    solver: Solver | None,
    is_one_id: bool = True,
    has_lookups: bool = False,
    n_rows: int = 1,
) -> tuple[Task, Solver]:
    """The task and solver with their defaults filled in, if they go together.

    Args:
        is_one_id, has_lookups: whether a ranking's query is one id, and its items have columns of their own.
    """
    possible: list[type[Solver]] = [Gibbs, NUTS, ALS, SGD]
    reason = ""
    if isinstance(task, Ranking):
        possible = [SGD, ALS] if has_lookups else [ALS, SGD]
        if task.item is None or task.loss in ("softmax", "bpr") or not model.rank:
            possible = [SGD]
        elif task.loss == "squared":
            possible = [ALS]
        if not is_one_id and ALS in possible:
            possible.remove(ALS)
            reason = " ALS ranks items for one id column, and no other query columns."
    refused = {
        ALS: isinstance(task, Ordinal)
        or task.noise_by
        or task == Binary("logit")
        or not isinstance(model, FM),
        SGD: task.noise_by,
        Gibbs: task == Binary("logit") or not isinstance(model, FM),
        NUTS: not isinstance(model, FM | FFM),
    }
    possible = [kind for kind in possible if not refused.get(kind)]
    if solver is None and possible:
        solver = SGD() if SGD in possible and possible[0] is NUTS else possible[0]()
        if isinstance(task, Ranking) and task.item is not None:
            # Each pass costs far more than under other tasks, and few are needed.
            epochs = min(max(12_000_000 // n_rows, 10), SGD.epochs)
            solver = ALS(implicit.SWEEPS) if isinstance(solver, ALS) else SGD(epochs=epochs)
    if solver is None or type(solver) not in possible:
        names = ", ".join(sorted(kind.__name__ for kind in possible)) or "none"
        name = "No solver can" if solver is None else f"{type(solver).__name__} cannot"
        raise ValueError(
            f"{name} fit {task!r} with {type(model).__name__}.{reason} These solvers can: {names}."
        )
    if isinstance(task, Binary) and task.link is None:
        task = Binary("logit" if isinstance(solver, SGD) else "probit")
    if isinstance(task, Ranking) and task.loss is None:
        task = replace(
            task, loss="squared" if isinstance(solver, ALS) else "bpr" if task.item is None else "softmax"
        )
    return task, solver


def check_size(problem: Problem, solver: Solver | None) -> None:
    """A solver holds about six copies of the weights, and all but SGD dozens of k × k matrices a field."""
    model, k, fields = problem.model, problem.width + 1, problem.model_fields
    network = (
        sum(math.prod(part.shape) for part in jax.tree.leaves(blank_params(model, fields))) if fields else 0
    )
    matrices = 0 if isinstance(solver, SGD) or (fields and solver is None) else 24 * (problem.n_fields + 1)
    needed = 4 * (6 * (len(problem.fields) * k + network) + matrices * k**2)
    if excess := beyond_memory(needed):
        raise MemoryError(
            f"Fitting {len(problem.fields):,} features at rank {model.rank:,} {excess}. "
            f"Lower {type(model).__name__}(rank=), or use fewer features{' or fields' * bool(fields)}."
        )
