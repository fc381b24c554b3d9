"""`init` and `score`, for every model."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxfm.data.packed import Packed
from jaxfm.data.rows import Rows
from jaxfm.models import Model, fm
from jaxfm.models.fields import Fields
from jaxfm.models.fm import FM, FMParams, Pool, Weights


def init(
    key: PRNGKeyArray,
    model: Model,
    n_features: int,
    fields: Int[ArrayLike, " features"] | None = None,
    *,
    scale: float = 0.05,
) -> Any:
    """Parameters to start from: zero bias and linear weights, and factors from N(0, scale²).

    All models but `FM` need each feature's field, numbered from 0.
    """

    def tables(key: PRNGKeyArray, width: int) -> FMParams:
        return FMParams(
            jnp.zeros(()), jnp.zeros(n_features), scale * jax.random.normal(key, (n_features, width))
        )

    if isinstance(model, FM):
        return tables(key, model.rank)
    own, (key, other) = Fields(fields, n_features), jax.random.split(key)
    return model.around(key, tables(other, model.width(own.count)), own)


def score(params: Any, row: Rows | Float[ArrayLike, " features"]) -> Float[Array, ""]:
    """The score of one sparse row or dense vector; `jax.vmap(score, (None, 0))` scores many. An FM's is

        bias + Σ_i w_i x_i + Σ_{i<j} <v_i, v_j> x_i x_j

    The pair sum is ½ (|Σ v x|² − Σ |v x|²), which costs O(rank × entries). An index that is out of
    range gives NaN.

    >>> params = FMParams(jnp.array(1.0), jnp.array([1.0, 2.0]), jnp.array([[1.0], [3.0]]))
    >>> float(score(params, jnp.array([1.0, 2.0])))
    12.0
    """
    if isinstance(row, Rows):
        index, value, weights = row.index, row.value, fm.look_up(params, row.index, mode="fill")
    else:
        index, value = jnp.arange(params.linear.shape[-1]), jnp.asarray(row)
        weights = params.linear, params.factors
        if value.shape != params.linear.shape or value.ndim != 1:
            raise ValueError(
                f"score takes one set of parameters and one vector, but the linear weights have shape "
                f"{params.linear.shape} and the vector {value.shape}. Use jax.vmap for rows or draws."
            )
    if isinstance(params, FMParams):
        return params.bias + fm.total(fm.pool(*weights, value))
    field, shape = jnp.asarray(params.fields.numbers).at[index].get(mode="clip"), jnp.shape(value)
    rows = jax.tree.map(
        lambda part: jnp.reshape(part, (-1, *jnp.shape(part)[len(shape) - 1 :])), (weights, value, field)
    )
    return params.bias + params.total(params.pool(*rows)).reshape(shape[:-1])


def with_tables(params: Any, tables: Sequence[Any]) -> Any:
    """`params` with another bias, linear weights and factors."""
    return params._make([*tables[:3], *params[3:]])


def blank_params(model: Any, fields: Fields) -> Any:
    """A field-aware model's pytree, with shapes for leaves and None for its bias and tables."""
    return jax.eval_shape(lambda: model.around(jax.random.key(0), (None,) * 3, fields))


def pool_chunk(params: Any, weights_of: Callable[[Array], Weights], chunk: Packed) -> Pool:
    weights, value = weights_of(chunk.rows.index), chunk.rows.value
    pooled = (
        fm.pool(*weights, value) if isinstance(params, FMParams) else params.pool(weights, value, chunk.field)
    )
    return fm.join(pooled, chunk.head)


def score_chunk(
    params: Any, weights_of: Callable[[Array], Weights], chunk: Packed, dropout: Any = None
) -> Float[Array, " slots"]:
    """The scores of a packed chunk, without the bias. `weights_of` stands for the two tables."""
    if isinstance(params, FMParams):
        return fm.sum_chunk(weights_of, chunk).score()
    return params.total(pool_chunk(params, weights_of, chunk), dropout)
