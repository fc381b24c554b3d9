"""DeepFM (Guo, Tang, Ye, Li and He 2017) and xDeepFM (Lian, Zhou, Zhang, Chen, Xie and Sun 2018).

A field's embedding is Σ v x over its entries, so an amount scales its vector and several tokens add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxfm.checks import check_whole
from jaxfm.models import fm
from jaxfm.models.base import Model
from jaxfm.models.fields import EntryFields, Fields, by_field
from jaxfm.models.fm import FMParams, Pool, Weights

Embeddings = Float[Array, "rows fields rank"]


class Dropout(NamedTuple):
    """Only training passes one."""

    rate: float
    key: PRNGKeyArray


class Layer(NamedTuple):
    weight: Float[Array, "*draws inputs outputs"]
    bias: Float[Array, "*draws outputs"]


class Network(NamedTuple):
    """Layers with ReLU, and the weights that read the last one out."""

    layers: tuple[Layer, ...]
    output: Float[Array, "*draws outputs"]

    def hidden(self) -> tuple[int, ...]:
        return tuple(layer.bias.shape[-1] for layer in self.layers)

    def total(self, embeddings: Embeddings, dropout: Dropout | None) -> Float[Array, " rows"]:
        active = embeddings.reshape(len(embeddings), -1)
        masks = _masks(dropout, len(active), self.hidden())
        for layer, mask in zip(self.layers, masks, strict=True):
            active = jax.nn.relu(_matmul(active, layer.weight, dropout) + layer.bias) * mask
        return _matmul(active, self.output, dropout)


class Compressed(NamedTuple):
    """The compressed interaction network: X_h^k = Σ_ij filters^k[h, i, j] · X_i^(k−1) ∘ X_j^0."""

    filters: tuple[Float[Array, "*draws maps earlier_maps fields"], ...]
    outputs: tuple[Float[Array, "*draws maps"], ...]

    def total(self, embeddings: Embeddings, dropout: Dropout | None) -> Float[Array, " rows"]:
        """Every map's sum over the rank, by its output weight."""
        maps = first = jax.lax.collapse(embeddings.mT, 0, 2)
        sums = jnp.zeros(len(first), first.dtype)
        own = dropout and dropout._replace(key=jax.random.fold_in(dropout.key, 1))
        masks = _masks(own, len(first), first.shape[1:] * len(self.filters))
        for depth, (filters, output) in enumerate(zip(self.filters, self.outputs, strict=True), start=1):
            # The read-out is linear, so it folds into the filters, and the last maps are never formed.
            sums += fm.dot(
                _matmul(maps, jnp.tensordot(output, filters, 1, precision="highest"), dropout),
                first * masks[depth - 1],
            )
            if depth < len(self.filters):
                products = (maps[:, :, None] * first[:, None]).reshape(len(first), -1)
                maps = _matmul(products, filters.reshape(len(filters), -1).T, dropout)
        return sums.reshape(len(embeddings), -1).sum(1)


class DeepFMParams(NamedTuple):
    bias: Float[Array, "*draws"]
    linear: Float[Array, "*draws features"]
    factors: Float[Array, "*draws features rank"]
    fields: Fields
    network: Network

    def model(self) -> "DeepFM":
        return DeepFM(self.factors.shape[-1], self.network.hidden())

    def pool(self, weights: Weights, value: Float[Array, "rows width"], field: EntryFields) -> Pool:
        embeddings = by_field(weights[1] * value[..., None], field, self.fields.count)
        return Pool(fm.pool(*weights, value).own, embeddings)

    def total(self, pooled: Pool, dropout: Dropout | None = None) -> Float[Array, " rows"]:
        """The FM's score and the network's, from the same embeddings."""
        return fm.total(Pool(pooled.own, pooled.factors.sum(1))) + self.network.total(pooled.factors, dropout)


class XDeepFMParams(NamedTuple):
    bias: Float[Array, "*draws"]
    linear: Float[Array, "*draws features"]
    factors: Float[Array, "*draws features rank"]
    fields: Fields
    network: Network
    cin: Compressed

    def model(self) -> "XDeepFM":
        maps = tuple(output.shape[-1] for output in self.cin.outputs)
        return XDeepFM(self.factors.shape[-1], self.network.hidden(), maps)

    def pool(self, weights: Weights, value: Float[Array, "rows width"], field: EntryFields) -> Pool:
        return Pool(
            (weights[0] * value).sum(-1), by_field(weights[1] * value[..., None], field, self.fields.count)
        )

    def total(self, pooled: Pool, dropout: Dropout | None = None) -> Float[Array, " rows"]:
        """The linear terms, the compressed interactions and the network."""
        return pooled.own + sum(part.total(pooled.factors, dropout) for part in (self.cin, self.network))


@dataclass(frozen=True)
class DeepFM(Model):
    """An FM, and a network of `hidden` layers over its fields' embeddings, with `dropout` while training."""

    rank: int = 16
    hidden: Sequence[int] = (256, 128)
    dropout: float = 0.3
    has_network: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check(self, "hidden")

    def around(self, key: PRNGKeyArray, tables: FMParams, fields: Fields) -> DeepFMParams:
        return DeepFMParams(*tables, fields, _network(key, fields.count * self.rank, self.hidden))


@dataclass(frozen=True)
class XDeepFM(Model):
    """Linear terms, a network as in `DeepFM`, and interactions of each order in a layer of `cin` maps."""

    rank: int = 16
    hidden: Sequence[int] = (256, 128)
    cin: Sequence[int] = (16, 16)
    dropout: float = 0.3
    has_network: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check(self, "hidden", "cin")

    def around(self, key: PRNGKeyArray, tables: FMParams, fields: Fields) -> XDeepFMParams:
        key, other = jax.random.split(key)
        shapes = [(maps, earlier, fields.count) for earlier, maps in pairwise([fields.count, *self.cin])]
        parts = _normals(other, [*shapes, *((maps,) for maps in self.cin)])
        parts = [part * (part[0] if part.ndim > 1 else part).size ** -0.5 for part in parts]
        cin = Compressed(tuple(parts[: len(shapes)]), tuple(parts[len(shapes) :]))
        return XDeepFMParams(*tables, fields, _network(key, fields.count * self.rank, self.hidden), cin)


def _check(model: DeepFM | XDeepFM, *names: str) -> None:
    check_whole(model, rank=1)
    kind = type(model).__name__
    for name in names:
        given = getattr(model, name)
        sizes = tuple(given) if hasattr(given, "__iter__") else (given,)
        if not sizes or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
            raise ValueError(
                f"{kind}({name}=) must list the size of each layer, such as (64, 32), not {given!r}."
            )
        object.__setattr__(model, name, tuple(map(int, sizes)))
    if not isinstance(model.dropout, Real) or not 0 <= model.dropout < 1:
        raise ValueError(f"{kind}(dropout=) must be from 0 to below 1, not {model.dropout!r}.")


def _network(key: PRNGKeyArray, inputs: int, hidden: Sequence[int]) -> Network:
    """He's (2015) initialisation."""
    shapes = [*pairwise([inputs, *hidden]), (hidden[-1],)]
    *weights, output = _normals(key, shapes)
    layers = (
        Layer(weight * (2 / len(weight)) ** 0.5, jnp.zeros(weight.shape[1], "f4")) for weight in weights
    )
    return Network(tuple(layers), output * len(output) ** -0.5)


def _normals(key: PRNGKeyArray, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """In one call, as each takes a third of a second to compile."""
    ends = list(accumulate(map(math.prod, shapes)))
    parts = jnp.split(jax.random.normal(key, (ends[-1],), "f4"), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _masks(dropout: Dropout | None, n_rows: int, sizes: tuple[int, ...]) -> list[Array | float]:
    """A random byte for each unit: a float for each would cost as much as a small layer does."""
    if dropout is None or not dropout.rate:
        return [1.0] * len(sizes)
    words, dropped = (
        jax.random.bits(dropout.key, (n_rows, -(-sum(sizes) // 4)), "u4"),
        min(round(256 * dropout.rate), 255),
    )
    is_kept = jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(n_rows, -1) >= dropped
    parts = jnp.split(is_kept, list(accumulate(sizes)), axis=1)[:-1]
    return [part * jnp.float32(256 / (256 - dropped)) for part in parts]


def _matmul(one: Array, other: Array, dropout: Dropout | None) -> Array:
    """Training may use an accelerator's rounded products; a prediction must not depend on its batch."""
    return jnp.matmul(one, other, precision="highest" if dropout is None else None)
