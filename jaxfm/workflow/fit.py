"""The one verb."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm import processes
from jaxfm.data.encoder import Columns
from jaxfm.data.rows import row_starts
from jaxfm.data.table import is_table
from jaxfm.io import Labelled, Stream
from jaxfm.mesh import read_mesh
from jaxfm.models import Model, Params
from jaxfm.models.core import with_tables
from jaxfm.models.fm import FM
from jaxfm.solvers import Solver
from jaxfm.solvers.problem import Draw, Problem
from jaxfm.solvers.sampler import Sampler
from jaxfm.tasks import Regression, Task
from jaxfm.workflow.agreement import check_same
from jaxfm.workflow.checkpoint import Checkpoint
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.identity import identity_of, settings_of
from jaxfm.workflow.inputs import is_stream, read_key, read_rng
from jaxfm.workflow.loop import Callback, Onlookers, drive
from jaxfm.workflow.newcomer import prior_draws
from jaxfm.workflow.prepare import Prepared, Request, prepare
from jaxfm.workflow.prepare_stream import prepare_stream
from jaxfm.workflow.settings import check_values
from jaxfm.workflow.start import starting_from
from jaxfm.workflow.validation import judge_of

PROBES = 256


def fit(
    X: Any,
    y: Any = None,
    *,
    model: Model | None = None,
    task: Task | None = None,
    solver: Solver | None = None,
    categorical: Any = None,
    columns: Columns = None,
    fields: Any = None,
    weights: Any = None,
    validation: Any = None,
    key: PRNGKeyArray | int = 0,
    start: Fitted | Params | None = None,
    progress: bool | None = None,
    callback: Callback | None = None,
    watch: Callable[[Fitted], Any] | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fitted:
    """Fit a factorization machine. With nothing set, it is a Bayesian one, sampled by `Gibbs`.

    Args:
        X: a pandas, polars or pyarrow table, a dict of columns, a dense or sparse matrix, `Rows`, or a
            stream: the result of `io.read(stream=True)`, or any iterable of tables.
        y: the target, or the name of its column. `Ranking(item=)` needs none.
        model: `FM()`, the default, `FFM()`, `DeepFM()` or `XDeepFM()`.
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
        watch: called after each sweep or epoch with a `Fitted` of that one draw or estimate.
        mesh: devices to divide the chains and rows among. If it spans processes, each passes its own rows.
        checkpoint: a file that keeps the fit's progress. The same call again goes on from it.

    Example:
        >>> table = {"user": ["ann", "bo", "ann"], "film": ["up", "up", "jaws"], "stars": [5, 3, 1]}
        >>> fit(table, "stars", model=FM(rank=2)).params.factors.shape
        (200, 4, 2)
    """
    model = FM() if model is None else model
    if is_table(validation) or isinstance(validation, Labelled | Stream):
        validation = validation, None
    mesh = read_mesh(mesh)
    processes.check_mesh(mesh)
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    request = Request(model, task, solver, categorical, columns, fields, validation is not None, mesh)
    # A mesh that the caller has set would clash with this one, or with having none.
    with jax.set_mesh(None), processes.together(mesh), ExitStack() as temporary:
        check_values(model, task, solver, validation, callback, watch, mesh, checkpoint)
        key = read_key(key)
        if processes.is_shared(mesh):
            given = {"validation": validation, "start": start, "checkpoint": checkpoint}
            uses = {f"use of {name}": value is not None for name, value in given.items()}
            check_same(mesh, settings_of(model, task, solver, key) | uses)
        arguments = X, y, weights, request
        prepared = (
            temporary.enter_context(prepare_stream(*arguments)) if is_stream(X) else prepare(*arguments)
        )
        return _solve(prepared, key, start, validation, progress, callback, watch, checkpoint)


def _solve(
    prepared: Prepared,
    key: PRNGKeyArray,
    start: Any,
    validation: Any,
    progress: bool,
    callback: Callback | None,
    watch: Callable[[Fitted], Any] | None,
    path: str | os.PathLike[str] | None,
) -> Fitted:
    problem, blank, spared = prepared
    blank, solver = replace(blank, counts=problem.counts), blank.solver
    assert solver is not None
    problem, resumed = starting_from(start, problem, solver, blank.encoder, blank.units, key)

    def of_draws(draws: Draw) -> Fitted:
        return replace(blank, draws=jax.device_put(_with_late_ids(replace(blank, draws=draws), key)))

    def of_one(draw: Draw) -> Fitted:
        return of_draws(jax.tree.map(lambda part: np.asarray(part)[None], draw))

    judge, checkpoint = judge_of(blank, problem, of_one, validation, spared), None
    if path is not None:
        checkpoint = Checkpoint(path, identity_of(blank, problem, key, resumed, judge), problem.mesh)
    # A deviance becomes a mean squared error, or a log loss.
    unit = blank.units.scale**2 if isinstance(problem.task, Regression) else 0.5
    show = (lambda draw: watch(of_one(draw))) if watch else None
    thinning = solver.thinning(_draw_bytes(problem)) if isinstance(solver, Sampler) else 1
    outcome = drive(
        solver, problem, key, resumed, thinning, Onlookers(judge, progress, callback, show, checkpoint, unit)
    )
    fitted = replace(of_draws(outcome.draws), trace=outcome.trace, ending=outcome.ending)
    return replace(fitted, probes=_some_rows(problem)) if fitted.is_posterior else fitted


def _with_late_ids(fitted: Fitted, key: PRNGKeyArray) -> Draw:
    """Give the ids that only a side table has the weights that `update(side=)` would.

    Those that only a network's held-out rows have are as good as unseen, and get their field's average.
    """
    rng = read_rng(key) if fitted.is_posterior else None
    bias, linear, factors = map(np.asarray, fitted.params[:3])
    if fitted.model.has_network:
        fields = fitted.encoder.fields
        is_idle = fitted.encoder.seen & (fitted.counts == 0)
        if (is_idle := is_idle & ~np.isin(fields, list(fitted.expectations.sides))).any():
            mean, linear, factors = np.asarray(fitted.newcomer.mean), linear.copy(), factors.copy()
            linear[:, is_idle] = mean[:, fields[is_idle], 0]
            factors[:, is_idle] = mean[:, fields[is_idle], 1:]
    for number, side in fitted.expectations.sides.items():
        late, first = np.flatnonzero(side.is_late), fitted.encoder.firsts[side.column]
        for ids in np.array_split(late, len(late) * fitted.n_draws // 2**19 + 1) if len(late) else ():
            linear, factors = (np.require(table, requirements="W") for table in (linear, factors))
            # A judge sees one draw at a time, in which a prior's noise would not cancel.
            theta = prior_draws(fitted.expectations, number, side, ids, rng if fitted.n_draws > 1 else None)
            linear[:, first + ids], factors[:, first + ids] = theta[..., 0], theta[..., 1:]
    return Draw(with_tables(fitted.params, (bias, linear, factors)), dict(fitted.hyper))


def _draw_bytes(problem: Problem) -> int:
    k = problem.width + 1
    vectors = len(problem.fields) + sum(len(side.groups) for side in problem.side)
    groups = problem.n_fields + sum(side.groups[-1] + 1 for side in problem.side)
    return 4 * int(vectors * (k + bool(problem.noise_fields)) + groups * k * (k + 2))


def _some_rows(problem: Problem) -> csr_array:
    """The same in every process."""
    rows = np.random.default_rng(0).choice(problem.n_rows, min(PROBES, problem.n_rows), replace=False)
    own = problem.own_rows
    some = problem.matrix[np.sort(rows[(own.start <= rows) & (rows < own.stop)]) - own.start]
    parts = some.data, some.indices, np.diff(some.indptr)
    data, indices, lengths = (np.concatenate(processes.gather(problem.mesh, part)) for part in parts)
    return csr_array((data, indices, row_starts(lengths)), (len(rows), some.shape[1]))
