"""`fit(start=)`: go on where a fit stopped, or begin from its weights."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxfm.data.encoder import Encoder
from jaxfm.models import FMParams, Params
from jaxfm.models.core import blank_params, with_tables
from jaxfm.solvers import NUTS, Solver
from jaxfm.solvers.problem import Problem
from jaxfm.tasks import Binary, Ordinal
from jaxfm.tasks.target import Target
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.inputs import read_rng
from jaxfm.workflow.loop import Ending

_LOGITS_IN_A_PROBIT = 1.7


def starting_from(
    start: Any, problem: Problem, solver: Solver, encoder: Encoder, units: Target, key: PRNGKeyArray
) -> tuple[Problem, Ending | None]:
    """The problem with its first weights, and the state to resume if the data and settings are the same."""
    if start is None:
        return problem, None
    if isinstance(solver, NUTS):
        raise ValueError("NUTS takes no start, as it must adapt afresh. Gibbs, ALS and SGD do.")
    if not isinstance(start, Fitted | Params):
        raise TypeError(f"start must be a Fitted or parameters, not {type(start).__name__}.")
    rest = _rest(start.params if isinstance(start, Fitted) else start, problem)
    params = (
        _carried_over(start, problem, encoder, units) if isinstance(start, Fitted) else _given(start, problem)
    )
    # Zero factors have no gradient.
    is_blank = ~np.any(params.factors, axis=1) & (problem.counts > 0)
    rng = read_rng(key)
    factors = np.array(params.factors)
    factors[is_blank] = rng.normal(0, 0.4 * problem.first_factor_scale(), factors[is_blank].shape)
    has_bias = problem.model.bias or isinstance(problem.task, Ordinal)
    first = params.bias * has_bias, params.linear * problem.model.linear, factors
    problem = replace(problem, start=with_tables(rest, first))
    if not (isinstance(start, Fitted) and start.ending and start.ending.data == problem.fingerprint):
        return problem, None
    is_same = (start.model, start.task, _kind(start.solver)) == (problem.model, problem.task, _kind(solver))
    return problem, start.ending if is_same else None


def _kind(solver: Solver | None) -> tuple:
    """The settings that a solver's state depends on."""
    return type(solver), *(repr(getattr(solver, name, None)) for name in ("l2", "chains", "batch_size"))


def _rest(params: Any, problem: Problem) -> Any:
    """The problem's pytree, with the last draw of all that `params` has besides its bias and tables."""
    fields = problem.model_fields
    wanted = blank_params(problem.model, fields) if fields else FMParams._make([None] * 3)
    given = jax.tree.map(
        lambda part: np.asarray(part)[-1 if np.ndim(params.bias) else ()], with_tables(params, [None] * 3)
    )
    leaves, (shapes, structure) = jax.tree.leaves(given), jax.tree.flatten(wanted)
    is_like = type(given) is type(wanted) and list(map(np.shape, leaves)) == [part.shape for part in shapes]
    if not is_like or (fields and given.fields.count != fields.count):
        raise ValueError(
            f"start is of another kind of model than {problem.model!r}, or has other fields or layers."
        )
    return jax.tree.unflatten(structure, leaves)


def _given(params: Params, problem: Problem) -> FMParams:
    bias, linear, factors = (np.asarray(part, np.float32) for part in params[:3])
    if bias.ndim == 1 and len(bias):
        bias, linear, factors = bias[-1], linear[-1], factors[-1]
    shape = (len(problem.fields), problem.width)
    if (bias.shape, linear.shape, factors.shape) != ((), shape[:1], shape):
        raise ValueError(
            f"start must have factors of shape {shape}, for this data and rank, not {factors.shape}. "
            "A Fitted may have other features, which are matched by name."
        )
    if not all(np.isfinite(part).all() for part in (bias, linear, factors)):
        raise ValueError("start holds NaN or infinite values.")
    if isinstance(problem.task, Ordinal):
        bias = problem.task.first_intercept(problem.label_counts)
    return FMParams(bias, linear, factors)  # type: ignore[arg-type]


def _carried_over(start: Fitted, problem: Problem, encoder: Encoder, units: Target) -> FMParams:
    """The last draw, feature by name, in the new fit's units."""
    old, new = start.task, problem.task
    if type(old) is not type(new) or (
        isinstance(new, Ordinal) and len(start.units.levels) != len(units.levels)
    ):
        raise ValueError(f"start was fitted for {old!r}, so it cannot start {new!r}.")
    if start.model.rank != problem.model.rank:
        raise ValueError(
            f"start has rank {start.model.rank}, and the model {problem.model.rank}: pass model=start.model."
        )
    known = {name: feature for feature, name in enumerate(start.encoder.names) if start.encoder.seen[feature]}
    source = np.array([known.get(name, -1) for name in encoder.names])
    if (source < 0).all():
        raise ValueError("start has no feature in common with X.")
    is_known, before, now = source >= 0, start.model_fields, problem.model_fields
    if before and now and (before.numbers[source] != now.numbers)[is_known].any():
        raise ValueError("start has its fields in another order: give X the columns in the order of its fit.")
    ratio = start.units.scale / units.scale
    if isinstance(old, Binary) and isinstance(new, Binary):
        ratio = _LOGITS_IN_A_PROBIT ** ((new.link == "logit") - (old.link == "logit"))
    if start.model.has_network:  # A network does not rescale with its embeddings.
        ratio = 1
    bias, linear, factors = (np.asarray(part)[-1] for part in start.params[:3])
    bias = ratio * bias + (start.units.shift - units.shift) / units.scale
    if isinstance(new, Ordinal):
        cuts = np.asarray(start.hyper["cutpoints"])[-1] - np.asarray(start.params.bias)[-1]
        bias = np.append(cuts[0], np.log(np.diff(cuts) + 1e-6))
    return FMParams(bias, ratio * is_known * linear[source], ratio**0.5 * is_known[:, None] * factors[source])  # type: ignore[arg-type]
