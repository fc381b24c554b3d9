"""From the arguments of `fit` to a solver's problem."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jax.sharding import Mesh
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxfm.data.encoder import Columns, Encoder, design, encoder
from jaxfm.data.lookup import columns_of, find_lookups
from jaxfm.io import Labelled
from jaxfm.models import FM, FMParams, Model
from jaxfm.models.fields import Fields
from jaxfm.processes import is_shared
from jaxfm.solvers import Solver
from jaxfm.solvers.problem import Draw, Problem
from jaxfm.solvers.sampler import Sampler
from jaxfm.tasks import Ordinal, Ranking, Task
from jaxfm.tasks.target import Target
from jaxfm.workflow.agreement import shared_encoder, shared_target
from jaxfm.workflow.fitted import Fitted, id_fields, noise_fields, ranked_catalogue
from jaxfm.workflow.inputs import counted_rows
from jaxfm.workflow.ranked import choices_of, declared_columns, ranked_rows
from jaxfm.workflow.settings import check_size, default_task, settle

_MOST_LONE_AMOUNTS = 64
_LEAST_ROWS_TO_SPARE, _MOST_SPARED = 200, 2**15
_NO_DRAWS = Draw(FMParams._make([None] * 3), {})


class Request(NamedTuple):
    """The arguments of `fit` that say what to fit, and how to read the rows."""

    model: Model
    task: Task | None
    solver: Solver | None
    categorical: Any
    columns: Columns
    fields: Any
    has_validation: bool
    mesh: Mesh | None


class Prepared(NamedTuple):
    problem: Problem
    blank: Fitted  # the result, in all but its draws
    # Rows held out to stop on, their y and their weights.
    spared: tuple[csr_array, Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]] | None = None


def prepare(X: Any, y: Any, weights: Any, request: Request) -> Prepared:
    task, columns, groups = request.task, request.columns, None
    fields = (
        getattr(X, "fields", None) if request.fields is None and isinstance(X, Labelled) else request.fields
    )
    if isinstance(task, Ranking):
        if not isinstance(task.group, Hashable) or isinstance(task.group, tuple):
            X = Labelled(*X, qid=task.group) if isinstance(X, Labelled) else Labelled(X, None, task.group)
            task = replace(task, group="qid")
        columns = declared_columns(task, X, columns)
        X, target, name, weight, groups = ranked_rows(task, X, y, weights)
    else:
        X, target, name, weight = counted_rows(X, y, weights)
    if not len(target):
        raise ValueError("X has no rows." if weights is None else "X has no rows, or all weights are 0.")
    request = request._replace(task=task, fields=fields)
    if request.mesh is not None and is_shared(request.mesh):
        if groups is not None:
            raise ValueError(
                "Ranking(group=) does not run across processes, among which a group may be split."
            )
        task, units = learn_units(request, *shared_target(request.mesh, target, weight)[:2])
        coder = shared_encoder(request.mesh, X, request.categorical, columns, weight)
    else:
        task, units = learn_units(request, target, weight)
        coder = encoder(X, request.categorical, columns, fields, weights=None if weights is None else weight)
    marked = design(coder, X)
    matrix = csr_array((marked.data, marked.indices, marked.indptr), (len(weight), coder.n_features))
    problem, blank, _ = assemble(request._replace(task=task), coder, units, name, matrix, target, weight)
    problem = replace(problem, groups=groups)
    if not (count := rows_to_spare(request, blank, problem.n_rows)):
        return Prepared(problem, blank)
    order, turns = problem.shuffled()
    spared, kept = np.sort(order[turns < count]), np.sort(order[turns >= count])
    rest = replace(problem, matrix=matrix[kept], y=problem.y[kept], weight=weight[kept])
    return Prepared(rest, blank, (matrix[spared], problem.y[spared], weight[spared]))


def learn_units(
    request: Request, target: pa.Array, weight: Float[np.ndarray, " rows"]
) -> tuple[Task, Target]:
    task = request.task or default_task(target)
    settle(request.model, task, request.solver)
    units = task.learn_target(target, weight, centre=request.model.bias)
    return replace(task, labels=units.labels) if isinstance(task, Ordinal) else task, units


def assemble(
    request: Request,
    coder: Encoder,
    units: Target,
    name: Hashable,
    matrix: csr_array,
    target: pa.Array,
    weight: Float[np.ndarray, " rows"],
) -> Prepared:
    model, task = request.model, request.task
    assert task is not None
    noisy, y = tuple(noise_fields(task, coder)), task.encode(target, units)
    problem = Problem(model, task, matrix, y, weight, coder.fields, coder.field_names, noisy, coder.side)
    problem = replace(problem, mesh=request.mesh)
    one_hot = id_fields(coder) if coder.kinds else problem.one_hot_fields()
    problem.check_noise_fields(one_hot)
    if not isinstance(model, FM):
        numbers = coder.fields if request.fields is not None else _finer_fields(coder, one_hot)
        problem = replace(problem, model_fields=Fields(numbers, coder.n_features))
    check_size(problem, request.solver)
    # What an id determines in one process's rows, it may not in another's.
    roles: tuple[Any, Any] = (task.context, task.item) if isinstance(task, Ranking) else ((), None)
    lookups = None if is_shared(request.mesh) else find_lookups(coder, matrix, *roles)
    blank = Fitted(
        model,
        task,
        coder,
        _NO_DRAWS,
        units,
        False,
        target=name,
        n_rows=problem.n_rows,
        one_hot=one_hot,
        lookups=lookups,
    )
    is_one_id, has_lookups = True, False
    if isinstance(task, Ranking) and task.item is not None:
        choices = choices_of(coder, ranked_catalogue(blank), matrix)
        entries = problem.total(np.bincount(coder.fields[choices.queries.indices], minlength=coder.n_fields))
        own = np.flatnonzero(entries)
        is_one_id = len(own) == 1 and own[0] in one_hot and entries.sum() == problem.n_rows
        problem, has_lookups = replace(problem, choices=choices), choices.items.nnz > len(choices.features)
    task, solver = settle(model, task, request.solver, is_one_id, has_lookups, problem.n_rows)
    return Prepared(
        replace(problem, task=task),
        replace(blank, task=task, solver=solver, is_posterior=isinstance(solver, Sampler)),
    )


def rows_to_spare(request: Request, blank: Fitted, n_rows: int) -> int:
    """A network overfits within a few epochs, so without validation rows it stops on a tenth of its own."""
    is_deep = blank.model.has_network and not isinstance(blank.task, Ranking)
    if request.has_validation or not (is_deep and getattr(blank.solver, "patience", None)):
        return 0
    return min(n_rows // 10, _MOST_SPARED) if n_rows >= _LEAST_ROWS_TO_SPARE else 0


def _finer_fields(coder: Encoder, one_hot: tuple[int, ...]) -> Int[np.ndarray, " features"]:
    """Amounts share a prior, but a field-aware model would only see their sum: each gets a field, if few."""
    columns = np.arange(coder.n_features)
    if coder.kinds:
        columns = columns_of(coder)[: coder.n_features]
    is_split = np.bincount(coder.fields[np.unique(columns, return_index=True)[1]]) <= _MOST_LONE_AMOUNTS
    is_split[list(one_hot)] = False
    return np.unique(
        coder.fields.astype(np.int64) << 32 | columns * is_split[coder.fields], return_inverse=True
    )[1]
