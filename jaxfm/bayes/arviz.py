"""A posterior's identified quantities, in the form that ArviZ takes."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxfm.tasks import Pointwise, Regression
from jaxfm.tasks.belief import Belief
from jaxfm.workflow.beliefs import batches, summarise
from jaxfm.workflow.diagnose import by_chain, monitored
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.inputs import labelled_rows, separate
from jaxfm.workflow.interactions import field_strengths

_STATISTICS = {"diverging": "diverging", "num_steps": "n_steps"}


def to_arviz(fitted: Fitted, X: Any = None, y: Any = None) -> Any:
    """An `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

    The posterior holds `score` and, where the model has them, `noise_sd`, `cutpoint_gap` and
    `field_strength`. Factors are left out: they are not identified, so their R-hat means nothing.

    Args:
        fitted: a posterior, from `Gibbs` or `NUTS`.
        X: the rows to score; by default 256 of the training rows.
        y: their target, or the name of its column. It adds the pointwise log likelihood, for `arviz.loo`.
    """
    try:
        import arviz
    except ImportError as error:
        raise ImportError('to_arviz needs ArviZ: in the jaxfm checkout, pip install ".[arviz]".') from error
    if X is None and y is not None:
        raise ValueError("y needs its rows: pass X too.")
    series = monitored(fitted, X if y is None else separate(X, y)[0], "to_arviz")
    posterior = {"score": series["predictions"]}
    coords = {}
    if "noise" in series:
        posterior["noise_sd"] = series["noise"][..., 0]
    if "cutpoint_gaps" in series:
        # The gap between two cut points is the width of the label between them.
        posterior["cutpoint_gap"] = series["cutpoint_gaps"]
        coords["label"] = [str(label) for label in (fitted.labels or ())[1:-1]]
    if fitted.model.rank and not fitted.model_fields:
        names, strengths = field_strengths(fitted)
        first, second = np.nonzero(np.triu(np.isfinite(strengths[0])))
        if len(first):
            posterior["field_strength"] = by_chain(fitted, strengths[:, first, second])
            coords["fields"] = [f"{names[i]} × {names[j]}" for i, j in zip(first, second, strict=True)]

    groups: dict[str, Any] = {"posterior": posterior, "sample_stats": _statistics(fitted)}
    if y is not None:
        matrix, encoded = labelled_rows(fitted, X, y)
        is_regression = isinstance(fitted.task, Regression)
        if is_regression and "noise" not in series:
            raise ValueError("A log likelihood needs 'noise_precision': pass it to from_params, or drop y.")
        standardised = summarise(fitted, batches(fitted, matrix, encoded), _log_likelihood)
        groups["log_likelihood"] = {"y": by_chain(fitted, standardised - np.log(fitted.units.scale))}
        groups["observed_data"] = {"y": fitted.units.restore(encoded) if is_regression else encoded}
    groups = {name: group for name, group in groups.items() if group}
    dims = {"score": ["row"], "y": ["row"], "cutpoint_gap": ["label"], "field_strength": ["fields"]}
    # Version 0 would take a dict of groups for a dict of variables, without complaint.
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims)


def _statistics(fitted: Fitted) -> dict[str, Float[np.ndarray, "chains draws"]]:
    """What NUTS records of each kept draw."""
    trace = fitted.trace
    return {theirs: by_chain(fitted, trace[ours]) for ours, theirs in _STATISTICS.items() if ours in trace}


def _log_likelihood(task: Pointwise, belief: Belief, y: Array, settings: None) -> Float[Array, "draws rows"]:
    return task.log_likelihood(belief, y)
