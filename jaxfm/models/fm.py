"""The factorization machine (Rendle 2010)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxfm.checks import check_positive, check_whole
from jaxfm.data.packed import Packed
from jaxfm.data.rows import Rows

Weights = tuple[Float[Array, "*entries"], Float[Array, "*entries rank"]]
Sums = TypeVar("Sums")


@dataclass(frozen=True)
class Prior:
    """The settings of the Bayesian FM's prior, in standardised units. docs/mathematics.md gives it whole.

    Attributes:
        bias: the standard deviation of the bias.
        linear: the standard deviation of each field's mean and scale of linear weights.
        factors: the scale of the half-normal prior on the same for factors, which is learned.
        degrees: how firmly a field's weights are held to be uncorrelated (ν).
        noise_shape, noise_rate: the Gamma prior of a regression's noise precision.
        side: the standard deviation of the scales of each group of side information.
    """

    bias: float = 3.0
    linear: float = 1.0
    factors: float = 0.5
    degrees: float = 50.0
    noise_shape: float = 1.0
    noise_rate: float = 0.1
    side: float = 0.25

    def __post_init__(self) -> None:
        check_positive(self, *vars(self))
        if self.degrees < 2 or self.noise_shape < 1:
            raise ValueError("Prior needs degrees of at least 2 and a noise_shape of at least 1.")


@dataclass(frozen=True)
class FM:
    """A bias, a linear weight for each feature, and `rank` factors for each feature.

    Rank 0 is a linear model. `bias=False` and `linear=False` hold those terms at zero when fitting.
    """

    rank: int = 16
    bias: bool = True
    linear: bool = True
    prior: Prior = field(default=Prior(), repr=False)

    def __post_init__(self) -> None:
        check_whole(self, rank=0)
        if not (self.rank or self.linear):
            raise ValueError("FM(rank=0, linear=False) would ignore every feature.")
        if not isinstance(self.prior, Prior):
            raise TypeError(f"FM(prior=) must be a jaxfm.Prior, not {self.prior!r}.")


class FMParams(NamedTuple):
    """An FM's parameters. A posterior has one more axis in front, over its draws."""

    bias: Float[Array, "*draws"]
    linear: Float[Array, "*draws features"]
    factors: Float[Array, "*draws features rank"]


class Pool(NamedTuple):
    """What a score needs to know of a set of features. The pools of disjoint sets add."""

    own: Float[Array, "*rows"]  # Σ w x − ½ Σ |v x|²
    factors: Float[Array, "*rows rank"]  # Σ v x


def init(
    key: PRNGKeyArray,
    model: FM,
    n_features: int,
    fields: Int[ArrayLike, " features"] | None = None,
    *,
    scale: float = 0.05,
) -> FMParams:
    """Parameters to start from: zero bias and linear weights, and factors from N(0, scale²).

    An FM has the same shape whatever its `fields`.
    """
    factors = scale * jax.random.normal(key, (n_features, model.rank))
    return FMParams(jnp.zeros(()), jnp.zeros(n_features), factors)


def score(params: FMParams, row: Rows | Float[ArrayLike, " features"]) -> Float[Array, ""]:
    """The score of one sparse row or dense vector; `jax.vmap(score, (None, 0))` scores many.

        bias + Σ_i w_i x_i + Σ_{i<j} <v_i, v_j> x_i x_j

    The pair sum is ½ (|Σ v x|² − Σ |v x|²), which costs O(rank × entries). An index that is out of
    range gives NaN.

    >>> params = FMParams(jnp.array(1.0), jnp.array([1.0, 2.0]), jnp.array([[1.0], [3.0]]))
    >>> float(score(params, jnp.array([1.0, 2.0])))
    12.0
    """
    if isinstance(row, Rows):
        return params.bias + total(pool_rows(params, row, mode="fill"))
    value = jnp.asarray(row)
    if value.shape != params.linear.shape or value.ndim != 1:
        raise ValueError(
            f"score takes one set of parameters and one vector, but the linear weights have shape "
            f"{params.linear.shape} and the vector {value.shape}. Use jax.vmap for rows or draws."
        )
    return params.bias + total(pool(params.linear, params.factors, value))


def pool(
    linear: Float[Array, "*rows width"],
    factors: Float[Array, "*rows width rank"],
    value: Float[Array, "*rows width"],
) -> Pool:
    """Pool the entries of each row, given each entry's weights."""
    scaled = factors * value[..., None]
    return Pool((linear * value).sum(-1) - 0.5 * (scaled * scaled).sum((-2, -1)), scaled.sum(-2))


def pool_alone(
    linear: Float[Array, " features"],
    factors: Float[Array, "features rank"],
    value: Float[Array, "features values"],
) -> Pool:
    """The pool of each feature by itself, at each of its values."""
    square = (factors * factors).sum(-1, keepdims=True)
    return Pool(value * (linear[:, None] - 0.5 * value * square), factors[:, None] * value[..., None])


def look_up(params: FMParams, index: Int[Array, "*entries"], mode: str = "promise_in_bounds") -> Weights:
    """Some features' linear weights and factors. By default the host must have checked the indexes."""
    linear, factors = (
        jnp.asarray(table).at[index].get(mode=mode, wrap_negative_indices=False) for table in params[1:]
    )
    return linear, factors


def pool_rows(params: FMParams, rows: Rows, mode: str = "promise_in_bounds") -> Pool:
    return pool(*look_up(params, rows.index, mode), rows.value)


def score_chunk(weights_of: Callable[[Int[Array, "..."]], Weights], chunk: Packed) -> Float[Array, " slots"]:
    """The scores of a packed chunk, without the bias."""
    index, value = chunk.rows
    if index.shape[-1] == 2 and chunk.head is None:
        # A user and an item are the commonest row, and their one product is half the work of pooling.
        (w, v), (other_w, other_v) = weights_of(index[:, 0]), weights_of(index[:, 1])
        return value[:, 0] * (w + value[:, 1] * dot(v, other_v)) + value[:, 1] * other_w
    return total(join(pool(*weights_of(index), value), chunk.head))


def total(pooled: Pool) -> Float[Array, "*rows"]:
    """The score of a pool, without the bias."""
    return pooled.own + 0.5 * dot(pooled.factors, pooled.factors)


def join(pooled: Sums, head: Int[ArrayLike, " slots"] | None) -> Sums:
    """Add up the slots of each row of a packed chunk, into its first slot."""
    if head is None:
        return pooled
    return jax.tree.map(lambda part: jax.ops.segment_sum(part, head, len(part)), pooled)


def dot(one: Float[Array, "*rows rank"], other: Float[Array, "*rows rank"]) -> Float[Array, "*rows"]:
    """On a CPU, XLA sums a short last axis faster as a product with ones."""
    product = one * other
    return jnp.matmul(product, jnp.ones(product.shape[-1], product.dtype), precision="highest")
