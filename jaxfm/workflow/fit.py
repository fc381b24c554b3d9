"""The one verb."""

import os
import sys
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.data.encoder import Columns, Encoder, design, encoder
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import ALS, NUTS, SGD, Gibbs, Solver
from jaxfm.solvers.problem import Draw, Problem
from jaxfm.solvers.sampler import Sampler
from jaxfm.tasks import Binary, Ordinal, Regression, Task
from jaxfm.tasks.target import Target, distinct, refuse_one_label
from jaxfm.workflow.fitted import Fitted, id_fields, noise_fields
from jaxfm.workflow.inputs import counted_rows, encoded_rows, read_key
from jaxfm.workflow.loop import Callback, Ending, Outcome, drive
from jaxfm.workflow.newcomer import prior_draws
from jaxfm.workflow.start import starting_from
from jaxfm.workflow.validation import Judge

PROBES = 256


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
    validation: tuple[Any, Any] | None = None,
    key: PRNGKeyArray | int = 0,
    start: Fitted | FMParams | None = None,
    progress: bool | None = None,
    callback: Callback | None = None,
) -> Fitted:
    """Fit a factorization machine. With nothing set, it is a Bayesian one, sampled by `Gibbs`.

    Args:
        X: a pandas, polars or pyarrow table, a dict of columns, a dense or sparse matrix, or `Rows`.
        y: the target, or the name of its column.
        model: `FM()` by default.
        task: by default `Binary()` for exactly two labels, and else `Regression()`.
        solver: `Gibbs()`, the default, `NUTS()`, `ALS()` or `SGD()`.
        categorical: the names of the id columns; `[]` if whole numbers are all amounts.
        columns: `Id()`, `Number()` or `Tokens()` for each column name, or one kind for all.
        fields: for a matrix, a label for each column; columns with one label share a prior.
        weights: how many times each row counts, or the name of that column.
        validation: `(X, y)`, whose loss goes in the trace. `SGD` stops early on it.
        key: a JAX key or a seed. On a CPU the same key gives the same bits.
        start: an earlier fit to go on from, or weights to begin with.
        progress: whether to show a bar; by default, in a terminal or a notebook.
        callback: called with the figures of each sweep or epoch, as a dict.

    Example:
        >>> table = {"user": ["ann", "bo", "ann"], "film": ["up", "up", "jaws"], "stars": [5, 3, 1]}
        >>> fit(table, "stars", model=FM(rank=2)).params.factors.shape
        (200, 4, 2)
    """
    model, solver = FM() if model is None else model, Gibbs() if solver is None else solver
    _check_values(model, task, solver)
    _check_watchers(solver, validation, callback)
    X, target, name, weight = counted_rows(X, y, weights)
    if not len(target):
        raise ValueError("X has no rows." if weights is None else "X has no rows, or all weights are 0.")
    task = _settle_task(task, solver, target)
    units = task.learn_target(target, weight, centre=model.bias)
    if isinstance(task, Ordinal):
        task = replace(task, labels=units.labels)
    coder = encoder(X, categorical, columns, fields, weights=None if weights is None else weight)
    _check_size(model, coder)
    marked = design(coder, X)
    matrix = csr_array((marked.data, marked.indices, marked.indptr), (len(weight), coder.n_features))
    noisy = tuple(noise_fields(task, coder))
    problem = Problem(
        model,
        task,
        matrix,
        task.encode(target, units),
        weight,
        coder.fields,
        coder.field_names,
        noisy,
        coder.side,
    )

    one_hot = id_fields(coder) if coder.kinds else problem.one_hot_fields()
    problem.check_noise_fields(one_hot)

    key = read_key(key)
    problem, resumed = starting_from(start, problem, solver, coder, units, key)

    def as_fitted(draws: Draw) -> Fitted:
        is_posterior = isinstance(solver, Sampler)
        fitted = Fitted(
            model, task, coder, draws, units, is_posterior, solver, name, len(weight), problem.counts
        )
        fitted = replace(fitted, one_hot=one_hot)
        return replace(fitted, draws=jax.device_put(_with_late_ids(fitted, key)))

    judge = None
    if validation is not None:
        judge = Judge(as_fitted, *encoded_rows(coder, task, units, name, *validation))
    outcome = _solve(solver, problem, key, resumed, units, judge, progress, callback)
    fitted = replace(as_fitted(outcome.draws), trace=outcome.trace, ending=outcome.ending)
    return replace(fitted, probes=_some_rows(matrix)) if fitted.is_posterior else fitted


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
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key))) if fitted.is_posterior else None
    bias, linear, factors = map(np.asarray, fitted.params)
    for number, side in fitted.expectations.sides.items():
        late, first = np.flatnonzero(side.is_late), fitted.encoder.firsts[side.column]
        for ids in np.array_split(late, len(late) * fitted.n_draws // 2**19 + 1) if len(late) else ():
            linear, factors = (np.require(table, requirements="W") for table in (linear, factors))
            # A judge sees one draw at a time, in which a prior's noise would not cancel.
            theta = prior_draws(fitted.expectations, number, side, ids, rng if fitted.n_draws > 1 else None)
            linear[:, first + ids], factors[:, first + ids] = theta[..., 0], theta[..., 1:]
    return Draw(FMParams._make((bias, linear, factors)), dict(fitted.hyper))


def _check_watchers(solver: Solver, validation: Any, callback: Any) -> None:
    if isinstance(solver, NUTS) and (validation is not None or callback is not None):
        raise ValueError(
            "NUTS takes no validation or callback, as NumPyro drives it. Call evaluate afterwards."
        )
    if validation is not None and not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise TypeError("validation must be a pair (X, y), where y may name a column.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of one dict, not {callback!r}.")


def _check_values(model: Any, task: Any, solver: Any) -> None:
    for name, value, kinds in (
        ("model", model, (FM,)),
        ("task", Regression() if task is None else task, (Regression, Binary, Ordinal)),
        ("solver", solver, (Gibbs, NUTS, ALS, SGD)),
    ):
        if not isinstance(value, kinds):
            choices = " or ".join(f"jaxfm.{kind.__name__}()" for kind in kinds)
            raise TypeError(f"{name} must be {choices}, not {value!r}.")


def _settle_task(task: Task | None, solver: Solver, target: pa.Array) -> Task:
    """The task with its defaults filled in, if the solver takes it."""
    if task is None:
        n_labels = len(pc.unique(target))
        if n_labels == 1 and len(target) > 1:
            refuse_one_label(tuple(distinct(target)), "To regress on a constant, pass task=Regression().")
        task = Binary() if n_labels == 2 else Regression()
    if isinstance(task, Binary) and task.link is None:
        task = Binary("logit" if isinstance(solver, SGD) else "probit")
    possible: set[type] = {Gibbs, NUTS, ALS, SGD}
    if isinstance(task, Ordinal):
        possible -= {ALS}
    if task.noise_by:
        possible -= {ALS, SGD}
    if isinstance(task, Binary) and task.link == "logit":
        possible -= {Gibbs, ALS}
    if type(solver) not in possible:
        names = ", ".join(sorted(kind.__name__ for kind in possible))
        raise ValueError(f"{type(solver).__name__} cannot fit {task!r}. These solvers can: {names}.")
    return task


def _check_size(model: FM, coder: Encoder) -> None:
    """A solver holds about six copies of the weights, and some dozens of k × k matrices for each field."""
    k = model.rank + 1
    needed = 4 * (6 * coder.n_features * k + 24 * (coder.n_fields + 1) * k**2)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**38
    if needed > memory:
        raise MemoryError(
            f"Fitting {coder.n_features:,} features at rank {model.rank:,} needs about "
            f"{needed / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f} GB. "
            "Lower FM(rank=), or use fewer features."
        )


def _draw_bytes(problem: Problem) -> int:
    k = problem.model.rank + 1
    vectors = len(problem.fields) + sum(len(side.groups) for side in problem.side)
    groups = problem.n_fields + sum(side.groups[-1] + 1 for side in problem.side)
    return 4 * int(vectors * (k + bool(problem.noise_fields)) + groups * k * (k + 2))


def _some_rows(matrix: csr_array) -> csr_array:
    rows = np.random.default_rng(0).choice(matrix.shape[0], min(PROBES, matrix.shape[0]), replace=False)
    return matrix[np.sort(rows)]
