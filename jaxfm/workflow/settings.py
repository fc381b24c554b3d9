"""The model, task and solver of a fit: their defaults, and which go together."""

import inspect
import math
import os
from dataclasses import is_dataclass, replace
from typing import Any

import jax
import pyarrow as pa
import pyarrow.compute as pc

from jaxfm import models, solvers, tasks
from jaxfm.io.limits import beyond_memory
from jaxfm.models import Model
from jaxfm.models.core import blank_params
from jaxfm.processes import is_shared
from jaxfm.solvers import ALS, NUTS, SGD, Gibbs, Solver, implicit
from jaxfm.solvers.problem import Problem
from jaxfm.tasks import Binary, Ranking, Regression, Task
from jaxfm.tasks.target import distinct, refuse_one_label


def kinds_of(base: Any) -> dict[str, Any]:
    """The classes of `Model`, `Task` or `Solver` by name: whatever that layer's `__init__.py` imports."""
    classes = inspect.getmembers({Model: models, Task: tasks, Solver: solvers}[base], inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, base) and is_dataclass(kind)}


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
    for value, base in ((model, Model), (task, Task), (solver, Solver)):
        if value is not None and not isinstance(value, base):
            choices = " or ".join(f"jaxfm.{name}()" for name in kinds_of(base))
            raise TypeError(f"{base.__name__.lower()} must be {choices}, not {value!r}.")
    if task is not None and solver is not None:
        settle(model, task, solver)
    if isinstance(solver, NUTS) and is_shared(mesh):
        raise ValueError("NUTS runs in one process. Gibbs, ALS and SGD can span several.")
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a file, not {checkpoint!r}.")
    if validation is not None and not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise TypeError("validation must be a pair (X, y), where y may name a column.")
    if watch is not None and not callable(watch):
        raise TypeError(f"watch must be a function of one Fitted, not {watch!r}.")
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
    is_short_of_als = not is_one_id and ALS.fits(model, task)

    def can(kind: type[Solver]) -> bool:
        return kind.fits(model, task) and not (kind is ALS and is_short_of_als)

    if solver is None:
        # ALS would not learn from an item's own columns.
        defaults = filter(can, (Gibbs, SGD, ALS, NUTS) if has_lookups else (Gibbs, ALS, SGD, NUTS))
        solver = next((kind() for kind in defaults), None)
        if solver and isinstance(task, Ranking) and task.item is not None:
            # Each pass costs far more than under other tasks, and few are needed.
            epochs = min(max(12_000_000 // n_rows, 10), SGD.epochs)
            solver = ALS(implicit.SWEEPS) if isinstance(solver, ALS) else SGD(epochs=epochs)
    if solver is None or not can(type(solver)):
        name = "No solver can" if solver is None else f"{type(solver).__name__} cannot"
        reason = " ALS ranks items for one id column, and no other query columns." * is_short_of_als
        others = ", ".join(other for other, kind in kinds_of(Solver).items() if can(kind)) or "none"
        raise ValueError(
            f"{name} fit {task!r} with {type(model).__name__}.{reason} These solvers can: {others}."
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
