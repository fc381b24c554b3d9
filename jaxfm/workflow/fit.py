"""The one verb."""

import sys
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.data.encoder import Columns, design, encoder
from jaxfm.data.lookup import find_lookups
from jaxfm.data.table import is_table
from jaxfm.io import Labelled
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import NUTS, Solver
from jaxfm.solvers.problem import Draw, Problem
from jaxfm.solvers.sampler import Sampler
from jaxfm.tasks import Ordinal, Ranking, Regression, Task
from jaxfm.tasks.target import Target
from jaxfm.workflow.fitted import Fitted, field_number, id_fields, noise_fields
from jaxfm.workflow.inputs import counted_rows, read_key, read_rng
from jaxfm.workflow.loop import Callback, Ending, Judge, Outcome, drive
from jaxfm.workflow.newcomer import prior_draws
from jaxfm.workflow.ranked import choices_of, declared_columns, ranked_rows
from jaxfm.workflow.settings import check_size, check_values, default_task, settle
from jaxfm.workflow.start import starting_from
from jaxfm.workflow.validation import judge_of

PROBES = 256
_NO_DRAWS = Draw(FMParams._make([None] * 3), {})


def fit(
    X: Any,
    y: Any = None,
    *,
    model: FM | None = None,
    task: Task | None = None,
    solver: Solver | None = None,
    categorical: Any = None,
    columns: Columns = None,
    fields: Any = None,
    weights: Any = None,
    validation: Any = None,
    key: PRNGKeyArray | int = 0,
    start: Fitted | FMParams | None = None,
    progress: bool | None = None,
    callback: Callback | None = None,
) -> Fitted:
    """Fit a factorization machine. With nothing set, it is a Bayesian one, sampled by `Gibbs`.

    Args:
        X: a pandas, polars or pyarrow table, a dict of columns, a dense or sparse matrix, or `Rows`.
        y: the target, or the name of its column. `Ranking(item=)` needs none.
        model: `FM()` by default.
        task: by default `Binary()` for exactly two labels, and else `Regression()`.
        solver: `Gibbs()`, `NUTS()`, `ALS()` or `SGD()`; by default the first that suits the task.
        categorical: the names of the id columns; `[]` if whole numbers are all amounts.
        columns: `Id()`, `Number()` or `Tokens()` for each column name, or one kind for all.
        fields: for a matrix, a label for each column; columns with one label share a prior.
        weights: how many times each row counts, or the name of that column.
        validation: `(X, y)`, whose loss goes in the trace. `SGD`, and any ranking, stops early on it.
        key: a JAX key or a seed. On a CPU the same key gives the same bits.
        start: an earlier fit to go on from, or weights to begin with.
        progress: whether to show a bar; by default, in a terminal or a notebook.
        callback: called with the figures of each sweep or epoch, as a dict.

    Example:
        >>> table = {"user": ["ann", "bo", "ann"], "film": ["up", "up", "jaws"], "stars": [5, 3, 1]}
        >>> fit(table, "stars", model=FM(rank=2)).params.factors.shape
        (200, 4, 2)
    """
    model = FM() if model is None else model
    validation = (
        (validation, None) if is_table(validation) or isinstance(validation, Labelled) else validation
    )
    check_values(model, task, solver, validation, callback)
    key = read_key(key)
    problem, blank = _prepare(X, y, model, task, solver, categorical, columns, fields, weights)
    solver = blank.solver
    assert solver is not None
    problem, resumed = starting_from(start, problem, solver, blank.encoder, blank.units, key)

    def as_fitted(draws: Draw) -> Fitted:
        return replace(blank, draws=jax.device_put(_with_late_ids(replace(blank, draws=draws), key)))

    judge = None if validation is None else judge_of(blank, problem, as_fitted, *validation)
    outcome = _solve(solver, problem, key, resumed, blank.units, judge, progress, callback)
    fitted = replace(as_fitted(outcome.draws), trace=outcome.trace, ending=outcome.ending)
    return replace(fitted, probes=_some_rows(problem.matrix)) if fitted.is_posterior else fitted


def _prepare(
    X: Any,
    y: Any,
    model: FM,
    task: Task | None,
    solver: Solver | None,
    categorical: Any,
    columns: Columns,
    fields: Any,
    weights: Any,
) -> tuple[Problem, Fitted]:
    """The solver's problem, and its result in all but the draws."""
    groups = None
    if isinstance(task, Ranking):
        if not isinstance(task.group, Hashable) or isinstance(task.group, tuple):
            X, task = (
                Labelled(*X, qid=task.group) if isinstance(X, Labelled) else Labelled(X, None, task.group),
                replace(task, group="qid"),
            )
        columns = declared_columns(task, X, columns)
        X, target, name, weight, groups = ranked_rows(task, X, y, weights)
    else:
        X, target, name, weight = counted_rows(X, y, weights)
    if not len(target):
        raise ValueError("X has no rows." if weights is None else "X has no rows, or all weights are 0.")
    task = task or default_task(target)
    settle(model, task, solver)
    units = task.learn_target(target, weight, centre=model.bias)
    if isinstance(task, Ordinal):
        task = replace(task, labels=units.labels)
    coder = encoder(X, categorical, columns, fields, weights=None if weights is None else weight)
    check_size(model, coder)
    marked = design(coder, X)
    matrix = csr_array((marked.data, marked.indices, marked.indptr), (len(weight), coder.n_features))
    noisy, encoded = tuple(noise_fields(task, coder)), task.encode(target, units)
    problem = Problem(
        model,
        task,
        matrix,
        encoded,
        weight,
        coder.fields,
        coder.field_names,
        noisy,
        coder.side,
        groups=groups,
    )
    one_hot = id_fields(coder) if coder.kinds else problem.one_hot_fields()
    problem.check_noise_fields(one_hot)
    lookups = find_lookups(coder, matrix, getattr(task, "context", ()))
    blank = Fitted(
        model,
        task,
        coder,
        _NO_DRAWS,
        units,
        False,
        None,
        name,
        len(weight),
        problem.counts,
        one_hot=one_hot,
        lookups=lookups,
    )
    kind_of_query = True, False
    if isinstance(task, Ranking) and task.item is not None:
        choices = choices_of(coder, blank.catalogue(field_number(coder, task.item, "item", one_hot)), matrix)
        own = np.flatnonzero(
            np.bincount(coder.fields, np.bincount(choices.queries.indices, minlength=coder.n_features))
        )
        is_one_id = len(own) == 1 and own[0] in one_hot and choices.queries.nnz == len(weight)
        problem, kind_of_query = (
            replace(problem, choices=choices),
            (is_one_id, choices.items.nnz > len(choices.features)),
        )
    task, solver = settle(model, task, solver, *kind_of_query, len(weight))
    return replace(problem, task=task), replace(
        blank, task=task, solver=solver, is_posterior=isinstance(solver, Sampler)
    )


def _solve(
    solver: Solver,
    problem: Problem,
    key: PRNGKeyArray,
    resumed: Ending | None,
    units: Target,
    judge: Judge | None,
    progress: bool | None,
    callback: Callback | None,
) -> Outcome:
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    thinning = solver.thinning(_draw_bytes(problem)) if isinstance(solver, Sampler) else 1
    if isinstance(solver, NUTS):
        return Outcome(*solver.sample(problem, key, thinning, progress))
    # A deviance becomes a mean squared error, or a log loss.
    unit = units.scale**2 if isinstance(problem.task, Regression) else 0.5
    return drive(
        solver,
        problem,
        key,
        resumed=resumed,
        thinning=thinning,
        loss_unit=unit,
        judge=judge,
        progress=progress,
        callback=callback,
    )


def _with_late_ids(fitted: Fitted, key: PRNGKeyArray) -> Draw:
    """Give the ids that only a side table has the weights that `update(side=)` would."""
    rng = read_rng(key) if fitted.is_posterior else None
    bias, linear, factors = map(np.asarray, fitted.params)
    for number, side in fitted.expectations.sides.items():
        late, first = np.flatnonzero(side.is_late), fitted.encoder.firsts[side.column]
        for ids in np.array_split(late, len(late) * fitted.n_draws // 2**19 + 1) if len(late) else ():
            linear, factors = (np.require(table, requirements="W") for table in (linear, factors))
            # A judge sees one draw at a time, in which a prior's noise would not cancel.
            theta = prior_draws(fitted.expectations, number, side, ids, rng if fitted.n_draws > 1 else None)
            linear[:, first + ids], factors[:, first + ids] = theta[..., 0], theta[..., 1:]
    return Draw(FMParams._make((bias, linear, factors)), dict(fitted.hyper))


def _draw_bytes(problem: Problem) -> int:
    k = problem.model.rank + 1
    vectors = len(problem.fields) + sum(len(side.groups) for side in problem.side)
    groups = problem.n_fields + sum(side.groups[-1] + 1 for side in problem.side)
    return 4 * int(vectors * (k + bool(problem.noise_fields)) + groups * k * (k + 2))


def _some_rows(matrix: csr_array) -> csr_array:
    rows = np.random.default_rng(0).choice(matrix.shape[0], min(PROBES, matrix.shape[0]), replace=False)
    return matrix[np.sort(rows)]
