"""Predictions, intervals and figures of merit."""

from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from jaxfm.io import Labelled
from jaxfm.mesh import local, read_mesh
from jaxfm.tasks import Binary, Ordinal, Pointwise, Ranking, Regression, Task, metrics
from jaxfm.tasks.belief import Belief, mixture_quantiles
from jaxfm.workflow.beliefs import Summary, batches, summarise
from jaxfm.workflow.fitted import Fitted, check_fitted, check_posterior
from jaxfm.workflow.inputs import is_stream, labelled_rows, read_count
from jaxfm.workflow.ranked import design_for, trial
from jaxfm.workflow.scoring import mean


def predict(fitted: Fitted, X: Any, *, mesh: Mesh | None = None) -> Float[np.ndarray, " rows"]:
    """E[y] for each row, averaged over the draws: a mean, P(positive) or a ranking's score.

    With `mesh`, here and in the other predictions, the rows are divided among this process's devices of it.
    """
    return _restore(fitted, _summary(fitted, X, mean, mesh=mesh))


def predict_draws(fitted: Fitted, X: Any, *, mesh: Mesh | None = None) -> Float[np.ndarray, "draws rows"]:
    """E[y] under each draw. These leave out the noise and the doubt of unseen ids, unlike `interval`."""
    return _restore(fitted, _summary(fitted, X, _draws, mesh=mesh))


def probabilities(fitted: Fitted, X: Any, *, mesh: Mesh | None = None) -> Float[np.ndarray, "rows labels"]:
    """The probability of each of `fitted.labels`, for a binary or ordinal task."""
    if isinstance(check_fitted(fitted).task, Ranking):
        raise ValueError("A ranking has scores and no probabilities: use predict or recommend.")
    if fitted.labels is None:
        raise ValueError("A regression has no labels: use interval, or fit with task=Binary() or Ordinal().")
    unscaled = _finite(_summary(fitted, X, label_probabilities, mesh=mesh)).T.astype(np.float64)
    return unscaled / unscaled.sum(axis=1, keepdims=True)


def interval(
    fitted: Fitted,
    X: Any,
    level: float = 0.9,
    of: Literal["observation", "mean"] | None = None,
    *,
    mesh: Mesh | None = None,
) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """The central posterior interval `(low, high)` for each row. Unseen ids widen it.

    Args:
        fitted: a posterior, from `Gibbs` or `NUTS`.
        X: the rows.
        level: the probability inside the interval.
        of: "observation", for a new y with its noise, or "mean", for E[y]. A binary task has only the latter.
        mesh: devices to divide the rows among.
    """
    check_posterior(fitted, "interval")
    if of not in (None, "observation", "mean"):
        raise ValueError(f"of must be 'observation' or 'mean', not {of!r}.")
    if isinstance(fitted.task, Binary) and of == "observation":
        raise ValueError("A binary observation is one label or the other: use of='mean' for its probability.")
    is_mean = of == "mean" or isinstance(fitted.task, Binary)
    if not (is_mean or _knows_noise(fitted)):
        raise ValueError("The draws have no 'noise_precision': pass it to from_params, or use of='mean'.")
    ends = _summary(fitted, X, _mean_quantiles if is_mean else _quantiles, tail_shares(level), mesh)
    low, high = _restore(fitted, ends)
    return low, high


def mean_and_sd(fitted: Fitted, X: Any) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """A regression posterior's `predict`, and the standard deviation of a new observation before clipping."""
    centre, variance = _summary(fitted, X, _moments)
    return _restore(fitted, centre), fitted.units.scale * np.sqrt(_finite(variance), dtype=np.float64)


def evaluate(
    fitted: Fitted, X: Any, y: Any = None, k: int = 10, exclude: Any = None, *, mesh: Mesh | None = None
) -> dict[str, float]:
    """Figures of merit on labelled rows. `y` may name a column, and by default is the fit's target column.

    Returns:
        `rmse` and `mae`, except for a binary task, which has `auc`; `accuracy` and `log_loss` where there
        are labels; and for a posterior `log_density`, the mean log predictive density, and unless the task
        is binary `coverage`, the share of rows inside their 90% interval. For a ranking, the means over
        queries of `ndcg`, `recall`, `precision`, `hr`, `map` and `mrr` at `k`. Each distinct query ranks the
        whole catalogue, less what `exclude` matches as in `recommend`; a group ranks its own rows.
    """
    mesh = local(read_mesh(mesh))
    if isinstance(check_fitted(fitted).task, Ranking):
        return trial(fitted, X, y, exclude).figures(fitted, read_count(k), mesh)
    if exclude is not None:
        raise ValueError("exclude is for the figures of a ranking, which need a fit with task=Ranking().")
    matrix, encoded = labelled_rows(fitted, X, y)
    task, units = fitted.task, fitted.units
    has_density = fitted.is_posterior and _knows_noise(fitted)
    has_interval = has_density and not isinstance(task, Binary)
    shares = tail_shares(0.9) if has_interval else None
    found = summarise(fitted, batches(fitted, matrix, encoded, mesh), _figures, shares)
    predicted = _restore(fitted, found["mean"])
    log_density = float(found["log_density"].mean(dtype=float))
    standardised = units.standard_levels()[encoded.astype(int)] if isinstance(task, Ordinal) else encoded
    if isinstance(task, Binary):
        figures = {"auc": metrics.auc(encoded == 1, predicted)}
    else:
        figures = metrics.errors(units.restore(standardised), predicted)
    if "likeliest" in found:
        figures |= {"accuracy": float(np.mean(found["likeliest"] == encoded)), "log_loss": -log_density}
    if has_density:
        figures["log_density"] = log_density - float(np.log(units.scale))
    if has_interval:
        value = standardised.astype(np.float32)
        figures["coverage"] = float(np.mean((found["ends"][0] <= value) & (value <= found["ends"][1])))
    return figures


def tail_shares(level: float) -> Float[np.ndarray, " 2"]:
    """The quantiles that end a central interval."""
    if not 0 < level <= 0.99999:
        raise ValueError(
            f"level must be a probability above 0 and at most 0.99999, such as 0.9, not {level!r}."
        )
    return np.array([0.5 - level / 2, 0.5 + level / 2], np.float32)


def scores(task: Task, belief: Belief, y: Array, settings: None) -> Float[Array, "draws rows"]:
    return belief.score


def probe_scores(fitted: Fitted) -> Float[np.ndarray, "draws probes"] | None:
    """Each draw's score on `fitted.probes`. It is put off until needed, since it takes a compilation."""
    probes = fitted.probes
    if not isinstance(probes, csr_array):
        return probes
    if fitted.overlay:  # The probes are numbered as in the fit, whose chains are what they judge.
        fitted = replace(fitted, encoder=fitted.expectations.encoder, overlay=None)
    return summarise(fitted, batches(fitted, probes), scores)


def fit_of_rows(task: Pointwise, belief: Belief, y: Array, settings: None) -> Float[Array, " rows"]:
    """What a validation loss is made from: the mean of a regression, or else the label's log likelihood."""
    return mean(task, belief) if isinstance(task, Regression) else _log_density(task, belief, y)


def _summary(
    fitted: Fitted, X: Any, summary: Summary, settings: Any = None, mesh: Mesh | None = None
) -> np.ndarray:
    if is_stream(X):
        if not (parts := [_summary(fitted, chunk, summary, settings, mesh) for chunk in X]):
            raise ValueError("The stream has no chunks. A generator can be read only once.")
        return np.concatenate(parts, axis=-1)
    matrix = design_for(check_fitted(fitted), X.X if isinstance(X, Labelled) else X)
    return summarise(fitted, batches(fitted, matrix, mesh=local(read_mesh(mesh))), summary, settings)


def _finite(values: Float[np.ndarray, "... rows"]) -> Float[np.ndarray, "... rows"]:
    if not np.isfinite(values).all():
        row = np.argwhere(~np.isfinite(values))[0, -1]
        raise FloatingPointError(f"The score of row {row} overflows: its values are too large for float32.")
    return values


def _restore(fitted: Fitted, standardised: Float[np.ndarray, "... rows"]) -> Float[np.ndarray, "... rows"]:
    values = fitted.units.restore(_finite(standardised))
    # An average of clipped draws can round to just outside their bounds.
    return values.clip(levels[0], levels[-1], out=values) if (levels := fitted.units.levels) else values


def _knows_noise(fitted: Fitted) -> bool:
    return "noise_precision" in fitted.draws.hyper or not isinstance(fitted.task, Regression)


def _draws(task: Task, belief: Belief, y: Array, settings: None) -> Float[Array, "draws rows"]:
    return task.mean(belief)


def _moments(task: Task, belief: Belief, y: Array, settings: None) -> Float[Array, "2 rows"]:
    variance = belief.score.var(0) + (belief.doubt + belief.noise).mean(0)
    return jnp.stack([mean(task, belief), variance])


def label_probabilities(
    task: Binary | Ordinal, belief: Belief, y: Array, settings: None
) -> Float[Array, "labels rows"]:
    return task.probabilities(belief)


def _quantiles(task: Regression | Ordinal, belief: Belief, y: Array, shares: Array) -> Float[Array, "2 rows"]:
    return task.quantiles(belief, shares)


def _mean_quantiles(task: Task, belief: Belief, y: Array, shares: Array) -> Float[Array, "2 rows"]:
    if isinstance(task, Ordinal):
        return task.mean_quantiles(belief, shares)
    # E[y] is one rising function of the score, so its quantiles are that function of the score's.
    ends = mixture_quantiles(belief.score, jnp.sqrt(belief.doubt), shares)
    return task.mean(belief._replace(score=ends, doubt=jnp.zeros(())))


def _log_density(task: Pointwise, belief: Belief, y: Array) -> Float[Array, " rows"]:
    return jax.nn.logsumexp(task.log_likelihood(belief, y), axis=0) - np.log(len(belief.score)).item()


def _figures(task: Any, belief: Belief, y: Array, shares: Array | None) -> dict[str, Array]:
    found = {"mean": mean(task, belief), "log_density": _log_density(task, belief, y)}
    if hasattr(task, "probabilities"):
        found["likeliest"] = task.probabilities(belief).argmax(0)
    if shares is not None:
        found["ends"] = task.quantiles(belief, shares)
    return found
