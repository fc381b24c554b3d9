"""A fit for other programs: as plain parameters, or as a compiled function that needs no jaxfm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jaxtyping import Array, Float, Int

from jaxfm.data.packed import Packed
from jaxfm.data.rows import Rows, from_csr
from jaxfm.models.fm import FMParams
from jaxfm.solvers.problem import Draw
from jaxfm.tasks import Ordinal
from jaxfm.workflow.fitted import NO_FIELD, Fitted, check_fitted, check_plain
from jaxfm.workflow.ranked import design_for
from jaxfm.workflow.scoring import believe, mean, scorer_of

_PADDING = -1
_DRAWS_AT_ONCE = 20


def to_params(fitted: Fitted) -> FMParams:
    """An FM's point estimate as NumPy arrays whose score is in the target's units, before any link or clip.

    The features are those of `fitted.encoder`, scaled as `encode` scales them. One that had no training rows
    gets its field's average, as in `predict`.
    """
    check_plain(fitted, "to_params")
    if fitted.is_posterior or isinstance(fitted.task, Ordinal):
        raise ValueError("to_params needs a point estimate without cut points. Draws are in fitted.params.")
    theta, units = fitted.weights_of(_columns_of_features(fitted))[0], fitted.units
    bias = np.array(units.shift + units.scale * float(fitted.params.bias[0]), np.float32)
    return FMParams._make((bias, units.scale * theta[:, 0], units.scale**0.5 * theta[:, 1:-1]))


def export_scorer(fitted: Fitted, platforms: Sequence[str] = ("cpu", "cuda", "tpu")) -> export.Exported:
    """`predict` as a function of `scorer_rows`, of any number and width, with the model inside it.

    The result is float64, as `predict`'s is. It is NaN for a row with an index out of range, or with the
    entry (0, 0) that `encode` leaves in place of an unseen id.

    Example:
        >>> fitted = jaxfm.from_params(FMParams(1.0, np.array([1.0, 2.0]), np.array([[1.0], [3.0]])))
        >>> export_scorer(fitted).call(*scorer_rows(fitted, [[1.0, 2.0]])).tolist()
        [12.0]
    """
    encoder, units = check_fitted(fitted).encoder, fitted.units
    scorer = scorer_of(Draw(fitted.params, dict(fitted.hyper)), units)._replace(newcomer=fitted.newcomer)
    n_columns = encoder.n_features + encoder.n_fields
    columns = np.append(_columns_of_features(fitted), np.arange(encoder.n_features, n_columns)).astype("i4")

    def predict_row(index: Int[Array, " width"], value: Float[Array, " width"]) -> Float[Array, ""]:
        is_wrong = (index < _PADDING) | (index >= n_columns) | ((index == 0) & (value == 0))
        value = jnp.where(index == _PADDING, 0, value)
        column, field = jnp.asarray(columns)[index.clip(0, n_columns - 1)], None
        if fitted.model_fields:
            field = jnp.asarray(fitted.column_fields)[column]
            value, field = jnp.where(field == NO_FIELD, 0, value), jnp.maximum(field, 0)[None]
        index = jnp.where(column < encoder.n_features, column, column - n_columns)
        belief = believe(scorer, Packed(Rows(index[None], value[None]), None, field), _DRAWS_AT_ONCE)
        return jnp.where(is_wrong.any(), jnp.nan, mean(fitted.plain_task, belief)[0])

    def predict(index: Int[Array, "rows width"], value: Float[Array, "rows width"]) -> Float[Array, " rows"]:
        # Near a million, float32 has steps of 0.06.
        values = units.shift + units.scale * jax.vmap(predict_row)(index, value).astype("f8")
        return values.clip(units.levels[0], units.levels[-1]) if units.levels else values

    shape = export.symbolic_shape("rows, width")
    with jax.enable_x64():
        exporter = export.export(jax.jit(predict), platforms=platforms)
        return exporter(jax.ShapeDtypeStruct(shape, np.int32), jax.ShapeDtypeStruct(shape, np.float32))


def scorer_rows(fitted: Fitted, X: Any) -> Rows:
    """X for `export_scorer`. Padding has the index −1, and an unseen feature of field g `n_features + g`."""
    index, value = map(np.asarray, from_csr(design_for(check_fitted(fitted), X)))
    return Rows._make((np.where(value == 0, _PADDING, index), value))


def _columns_of_features(fitted: Fitted) -> Int[np.ndarray, " features"]:
    """Each feature's column in a design matrix: its own, or without training rows its field's unseen one."""
    encoder = fitted.encoder
    return np.where(encoder.seen, np.arange(encoder.n_features), encoder.n_features + encoder.fields)
