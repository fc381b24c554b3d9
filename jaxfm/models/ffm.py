"""The field-aware factorization machine (Juan, Zhuang, Chin and Lin 2016)."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxfm.checks import check_whole
from jaxfm.models.base import Model
from jaxfm.models.fields import EntryFields, Fields, by_field
from jaxfm.models.fm import FMParams, Pool, Prior, Weights, take


class FFMParams(NamedTuple):
    """`factors[i].reshape(fields, rank)[g]` is the vector with which feature i meets the field g."""

    bias: Float[Array, "*draws"]
    linear: Float[Array, "*draws features"]
    factors: Float[Array, "*draws features fields*rank"]
    fields: Fields

    def model(self) -> "FFM":
        return FFM(self.factors.shape[-1] // self.fields.count)

    def pool(self, weights: Weights, value: Float[Array, "rows width"], field: EntryFields) -> Pool:
        """Σ w x less the pairs of an entry with itself, and each field's Σ v x."""
        (linear, factors), count = weights, self.fields.count
        own, scaled = (linear * value).sum(-1), factors * value[..., None]
        if field is None:  # An entry is then alone in its field, and its vector for that field meets nothing.
            return Pool(
                own, scaled * np.repeat(1 - np.eye(count, dtype="f4"), scaled.shape[-1] // count, axis=1)
            )
        by_target = scaled.reshape(*value.shape, count, -1)
        home = jnp.take_along_axis(by_target, field[..., None, None], 2, mode="promise_in_bounds")
        return Pool(own - 0.5 * (home * home).sum((1, 2, 3)), by_field(scaled, field, count))

    def total(self, pooled: Pool, dropout: None = None) -> Float[Array, " rows"]:
        """Σ w x + Σ_{i<j} <v_i,field(j), v_j,field(i)> x_i x_j."""
        return pooled.own + _half_crossed(
            pooled.factors.reshape(*pooled.factors.shape[:2], self.fields.count, -1)
        )


@dataclass(frozen=True)
class FFM(Model):
    """An FM in which each feature has `rank` factors for every field. `prior` is for `NUTS`."""

    rank: int = 4
    prior: Prior = field(default=Prior(), repr=False)

    def __post_init__(self) -> None:
        check_whole(self, rank=1)
        if not isinstance(self.prior, Prior):
            raise TypeError(f"FFM(prior=) must be a jaxfm.Prior, not {self.prior!r}.")

    def width(self, n_fields: int) -> int:
        return n_fields * self.rank

    def around(self, key: PRNGKeyArray | None, tables: FMParams, fields: Fields) -> FFMParams:
        return FFMParams(*tables, fields)


@jax.custom_jvp
def _half_crossed(sums: Float[Array, "rows fields fields rank"]) -> Float[Array, " rows"]:
    """½ Σ_fg <S_fg, S_gf>. Its derivative is the transpose, which spares the gradient a second one."""
    return 0.5 * _inner(sums, _transposed(sums))


@_half_crossed.defjvp
def _half_crossed_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    transposed = _transposed(*primals)
    return 0.5 * _inner(*primals, transposed), (tangents[0] * transposed).sum((1, 2, 3))


def _transposed(sums: Float[Array, "rows fields fields rank"]) -> Float[Array, "rows fields fields rank"]:
    """As a gather: XLA would fuse a transpose into each use, where it is ten times slower than a copy."""
    places = jnp.arange(math.prod(sums.shape[:3]), dtype="i4").reshape(sums.shape[:3]).mT
    return take(jax.lax.collapse(sums, 0, 3), places)


def _inner(one: Array, other: Array) -> Float[Array, " rows"]:
    return jnp.vecdot(jax.lax.collapse(one, 1), jax.lax.collapse(other, 1), precision="highest")
