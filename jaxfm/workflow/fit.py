"""The one verb."""

import os
import sys
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.data.arrow import from_numpy
from jaxfm.data.encoder import Columns, Encoder, design, encoder
from jaxfm.data.table import split_target, take_rows
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import ALS, NUTS, SGD, Gibbs, Solver
from jaxfm.solvers.problem import Problem
from jaxfm.solvers.sampler import Sampler
from jaxfm.tasks import Binary, Ordinal, Regression, Task
from jaxfm.tasks.target import distinct, refuse_one_label
from jaxfm.workflow.beliefs import batches, summarise
from jaxfm.workflow.fitted import Fitted, id_fields, noise_fields
from jaxfm.workflow.inputs import labelled_rows, read_key, read_weights, separate
from jaxfm.workflow.loop import Callback, Outcome, Validation, drive
from jaxfm.workflow.predict import scores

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
        progress: whether to show a bar; by default, in a terminal or a notebook.
        callback: called with the figures of each sweep or epoch, as a dict.

    Example:
        >>> table = {"user": ["ann", "bo", "ann"], "film": ["up", "up", "jaws"], "stars": [5, 3, 1]}
        >>> fit(table, "stars", model=FM(rank=2)).params.factors.shape
        (200, 4, 2)
    """
    model, solver = FM() if model is None else model, Gibbs() if solver is None else solver
    _check_values(model, task, solver)
    if isinstance(solver, NUTS) and (validation is not None or callback is not None):
        raise ValueError(
            "NUTS takes no validation or callback, as NumPyro drives it. Call evaluate afterwards."
        )
    X, target, target_name, weight = _counted_rows(X, y, weights)
    task = _settle_task(task, solver, target)
    units = task.learn_target(target, weight, centre=model.bias)
    if isinstance(task, Ordinal):
        task = replace(task, labels=units.labels)
    coder = encoder(X, categorical, columns, fields, weights=None if weights is None else weight)
    _check_size(model, coder)
    marked = design(coder, X)
    matrix = csr_array((marked.data, marked.indices, marked.indptr), (len(weight), coder.n_features))
    one_hot = id_fields(coder) if coder.kinds else _one_hot_fields(matrix, coder)
    noisy = tuple(noise_fields(task, coder))
    if wrong := [coder.field_names[field] for field in noisy if field not in one_hot]:
        raise ValueError(f"noise_by takes id columns, which {wrong[0]!r} is not.")
    problem = Problem(
        model, task, matrix, task.encode(target, units), weight, coder.fields, coder.field_names, noisy
    )

    no_draws = FMParams(*(np.empty((1, 0)),) * 3)  # type: ignore[arg-type]
    outline = Fitted(
        model, task, coder, no_draws, {}, units, isinstance(solver, Sampler), solver, target_name, len(weight)
    )
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    thinning = solver.thinning(_draw_bytes(problem)) if isinstance(solver, Sampler) else 1
    if isinstance(solver, NUTS):
        outcome = Outcome(*solver.sample(problem, read_key(key), thinning, progress))
    else:
        judged = _validation(outline, validation)
        outcome = drive(
            outline,
            solver,
            solver.prepare(problem),
            read_key(key),
            thinning=thinning,
            validation=judged,
            progress=progress,
            callback=callback,
        )
    params, hyper = jax.device_put(outcome.draws)
    fitted = replace(
        outline, params=params, hyper=hyper, trace=outcome.trace, one_hot=one_hot, state=outcome.state
    )
    return replace(fitted, probes=_probe(fitted, matrix)) if fitted.is_posterior else fitted


def _check_values(model: Any, task: Any, solver: Any) -> None:
    for name, value, kinds in (
        ("model", model, (FM,)),
        ("task", Regression() if task is None else task, (Regression, Binary, Ordinal)),
        ("solver", solver, (Gibbs, NUTS, ALS, SGD)),
    ):
        if not isinstance(value, kinds):
            choices = " or ".join(f"jaxfm.{kind.__name__}()" for kind in kinds)
            raise TypeError(f"{name} must be {choices}, not {value!r}.")


def _counted_rows(X: Any, y: Any, weights: Any) -> tuple[Any, pa.Array, Hashable, Float[np.ndarray, " rows"]]:
    """The rows, target, target's name and weights, without the rows of weight 0."""
    if isinstance(weights, str):
        X, weights = split_target(X, weights)
    X, target, name = separate(X, y)
    if not len(target):
        raise ValueError("X has no rows.")
    if weights is None:
        return X, target, name, np.ones(len(target))
    weight = read_weights(weights, len(target))
    if not weight.all():
        counted = np.flatnonzero(weight)
        X, target, weight = take_rows(X, counted), target.take(from_numpy(counted)), weight[counted]
    return X, target, name, weight


def _settle_task(task: Task | None, solver: Solver, target: pa.Array) -> Task:
    """The task with its defaults filled in, if the solver takes it."""
    if task is None:
        n_labels = pc.count_distinct(target).as_py()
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
            f"Fitting {coder.n_features:,} features at rank {model.rank:,} needs about {needed / 1e9:,.0f} GB, and "
            f"this machine has {memory / 1e9:,.0f} GB. Lower FM(rank=), or use fewer features."
        )


def _draw_bytes(problem: Problem) -> int:
    k = problem.model.rank + 1
    return 4 * (len(problem.fields) * (k + bool(problem.noise_fields)) + problem.n_fields * k * (k + 2))


def _one_hot_fields(matrix: csr_array, coder: Encoder) -> tuple[int, ...]:
    fields = coder.fields[matrix.indices]
    by_field = csr_array(
        (matrix.data.copy(), fields, matrix.indptr.copy()), (matrix.shape[0], coder.n_fields)
    )
    by_field.sum_duplicates()
    others = np.union1d(fields[matrix.data != 1], by_field.indices[by_field.data != 1])
    return tuple(np.setdiff1d(np.flatnonzero(np.bincount(coder.fields) > 1), others).tolist())


def _validation(outline: Fitted, validation: Any) -> Validation | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError("validation must be a pair (X, y), where y may name a column.")
    matrix, y = labelled_rows(outline, *validation)
    return Validation(batches(outline, matrix, y), y)


def _probe(fitted: Fitted, matrix: csr_array) -> Float[np.ndarray, "draws probes"]:
    rows = np.random.default_rng(0).choice(matrix.shape[0], min(PROBES, matrix.shape[0]), replace=False)
    return summarise(fitted, batches(fitted, matrix[np.sort(rows)]), scores)
