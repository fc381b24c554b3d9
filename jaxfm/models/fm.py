"""The factorization machine (Rendle 2010)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxfm.checks import check_positive, check_whole
from jaxfm.data.packed import Packed
from jaxfm.data.rows import Rows
from jaxfm.models.base import Model

Weights = tuple[Float[Array, "*entries"], Float[Array, "*entries rank"]]
WeightsOf = Callable[[Int[Array, "..."]], Weights]
Tree = TypeVar("Tree")
_MOST_UNROLLED = 64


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
class FM(Model):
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
    factors: Float[Array, "*rows rank"]  # Σ v x; in a field-aware model, for each field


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


def look_up(params: Any, index: Int[Array, "*entries"], mode: str = "promise_in_bounds") -> Weights:
    """Some features' linear weights and factors. By default the host must have checked the indexes."""
    linear, factors = (
        jnp.asarray(table).at[index].get(mode=mode, wrap_negative_indices=False) for table in params[1:3]
    )
    return linear, factors


def pool_rows(params: Any, rows: Rows, mode: str = "promise_in_bounds") -> Pool:
    return pool(*look_up(params, rows.index, mode), rows.value)


def pool_table(params: FMParams, rows: Rows) -> Pool:
    """`pool_rows` for a table that is small beside the rows, such as a batch's own features."""
    linear, squares = (
        take(table, rows.index) for table in (params.linear, dot(params.factors, params.factors))
    )
    return Pool(dot(rows.value, linear - 0.5 * rows.value * squares), _sum_rows(params.factors, *rows))


@jax.custom_jvp
def _sum_rows(
    table: Float[Array, "features rank"], index: Int[Array, "rows width"], value: Float[Array, "rows width"]
) -> Float[Array, "rows rank"]:
    """Σ v x. Written column by column, XLA makes one pass of it and never stores the gathered vectors."""
    if index.shape[-1] > _MOST_UNROLLED:
        return (take(table, index) * value[..., None]).sum(-2)
    return reduce(jnp.add, (take(table, index[:, at]) * value[:, at, None] for at in range(index.shape[-1])))


@_sum_rows.defjvp
def _sum_rows_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    """In one piece, so that the gradient is one scatter. The values are data, and have no tangent."""
    return _sum_rows(*primals), (take(tangents[0], primals[1]) * primals[2][..., None]).sum(-2)


def take(table: Array, index: Int[Array, "..."]) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Sums(NamedTuple):
    """A pool whose squares are not yet summed over the rank, which lets XLA score a row in one pass."""

    linear: Float[Array, " rows"]  # Σ w x
    factors: Float[Array, "rows rank"]  # Σ v x
    squares: Float[Array, "rows #rank"]  # Σ (v x)²

    def score(self) -> Float[Array, " rows"]:
        """Without the bias."""
        return self.linear + 0.5 * _sum_rank(self.factors**2 - self.squares)


def sum_chunk(weights_of: WeightsOf, chunk: Packed) -> Sums:
    """Of each row of a packed chunk, in its first slot."""
    sums = _sum_slots(weights_of, *chunk.rows)
    if chunk.head is not None:
        # XLA stores a gather that feeds two scatters. One that it cannot tell is the same costs far less.
        index, value = chunk.rows
        sums = sums._replace(squares=_sum_slots(weights_of, jnp.where(value == 0, 0, index), value).squares)
    return join(sums, chunk.head)


def sum_dense(
    linear: Float[Array, " features"],
    factors: Float[Array, "features rank"],
    x: Float[Array, "rows features"],
) -> Sums:
    """By matrix products, with the squares already taken off the linear term."""
    matmul = partial(jnp.matmul, precision="highest")
    own = matmul(x, linear) - 0.5 * matmul(x * x, dot(factors, factors))
    return Sums(own, matmul(x, factors), jnp.zeros((1, 1), "f4"))


def _sum_slots(
    weights_of: WeightsOf, index: Int[Array, "slots width"], value: Float[Array, "slots width"]
) -> Sums:
    """Column by column, XLA stores no gathered vector. An exported scorer's width is symbolic."""

    def terms(index: Int[Array, "..."], value: Float[Array, "..."]) -> Sums:
        linear, factors = weights_of(index)
        scaled = factors * value[..., None]
        return Sums(linear * value, scaled, scaled * scaled)

    width = index.shape[1]
    if not isinstance(width, int) or width > _MOST_UNROLLED:
        return jax.tree.map(lambda part: part.sum(1), terms(index, value))
    columns = [terms(index[:, at], value[:, at]) for at in range(width)]
    return jax.tree.map(lambda *parts: reduce(jnp.add, parts), *columns)


def total(pooled: Pool) -> Float[Array, "*rows"]:
    """The score of a pool, without the bias."""
    return pooled.own + 0.5 * dot(pooled.factors, pooled.factors)


def join(pooled: Tree, head: Int[ArrayLike, " slots"] | None) -> Tree:
    """Add up the slots of each row of a packed chunk, into its first slot."""
    if head is None:
        return pooled
    return jax.tree.map(lambda part: jax.ops.segment_sum(part, head, len(part)), pooled)


def dot(one: Float[Array, "*rows rank"], other: Float[Array, "*rows rank"]) -> Float[Array, "*rows"]:
    return _sum_rank(one * other)


def _sum_rank(values: Float[Array, "*rows rank"]) -> Float[Array, "*rows"]:
    """On a CPU, XLA sums a short last axis faster as a product with ones."""
    return jnp.matmul(values, jnp.ones(values.shape[-1], values.dtype), precision="highest")
