"""Putting items, or the rows of a group, in order."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Array, Bool, Float

from jaxfm.data.columns import column_tuple
from jaxfm.tasks.base import Task
from jaxfm.tasks.belief import Belief
from jaxfm.tasks.target import Target, is_numeric, numbers

# One pair is too little evidence for a choice among many: the learned penalty would press the factors flat.
PAIRS_OF_A_CHOICE = 4


@dataclass(frozen=True)
class Ranking(Task):
    """A score whose order alone matters. Give one of `item` and `group`.

    Attributes:
        item: the id column of the chosen item. Every row is a positive one, whose other columns are the
            query, and `y`, if given, is its strength.
        group: the id column whose rows are ranked among themselves by their `y`; "qid" for a libsvm file;
            or each row's group.
        loss: under `SGD`, "softmax" (the default for `item`) or "bpr" (the pairwise logistic loss, and the
            only one for `group`). Under `ALS` it is "squared", over all pairs.
        context: columns that belong to the query even if the item determines them.
    """

    item: Hashable | None = None
    group: Any = None
    loss: Literal["softmax", "bpr", "squared"] | None = None
    context: Hashable | Iterable[Hashable] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "context", column_tuple(self.context))
        if (self.item is None) == (self.group is None):
            raise ValueError(
                "Ranking takes one of item=, the column of chosen items, and group=, the column whose "
                "rows are ranked by their labels."
            )
        if not isinstance(self.item, Hashable):
            raise TypeError(f"Ranking(item=) must name one column, not {self.item!r}.")
        losses = ("bpr",) if self.item is None else ("softmax", "bpr", "squared")
        if self.loss is not None and self.loss not in losses:
            raise ValueError(
                f"Ranking(loss=) must here be {' or '.join(map(repr, losses))}, not {self.loss!r}."
            )

    def learn_target(self, y: pa.Array, weight: Float[np.ndarray, " rows"], centre: bool) -> Target:
        """Strengths count beside a typical one, so their unit does not matter."""
        if self.item is None:
            return Target()
        strength = self.encode(y, Target())
        is_even = strength.min() == strength.max()
        typical = (
            strength[0] if is_even else np.quantile(strength, 0.5, weights=weight, method="inverted_cdf")
        )
        return Target(strength=float(typical))

    def encode(self, y: pa.Array, target: Target) -> Float[np.ndarray, " rows"]:
        if len(y) and not is_numeric(y):
            raise ValueError(f"Ranking needs numbers for y, not {y[0].as_py()!r}.")
        values = numbers(y)
        if self.item is not None and (values < 0).any():
            row = (values < 0).argmax()
            raise ValueError(
                f"Under Ranking(item=), y is a choice's strength, but it is {values[row]:g} in row {row}. "
                "Keep only the positive rows, or rank labelled rows with Ranking(group=)."
            )
        return values / target.strength

    def mean(self, belief: Belief) -> Float[Array, "draws rows"]:
        return belief.score

    def plain(self) -> "Ranking":
        return Ranking(group=0, loss=self.loss) if self.item is None else Ranking(item=0, loss=self.loss)

    def choice_deviance(
        self,
        chosen: Float[Array, " rows"],
        rivals: Float[Array, "rows rivals"],
        stands_for: Float[Array, "*rows rivals"],
        is_chosen: Bool[Array, "rows rivals"],
    ) -> Float[Array, " rows"]:
        """Twice the loss of each choice, given sampled rivals that each stand for some of the catalogue."""
        margin = jnp.where(is_chosen, -1e4, rivals - chosen[:, None])
        if self.loss == "bpr":
            return (
                2 * PAIRS_OF_A_CHOICE * jnp.vecdot(jax.nn.softplus(margin), stands_for) / stands_for.sum(-1)
            )
        # A cap saves the usual pass for each row's maximum. Past it the loss is vast anyway.
        capped = margin - jax.lax.stop_gradient(jnp.maximum(margin - 30, 0))
        return 2 * jnp.log1p(jnp.vecdot(jnp.exp(capped), stands_for))

    def choice_curvature(self, deviance: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """About how firmly a choice with this deviance holds the factors, as a squared error's 1 would."""
        pairs = PAIRS_OF_A_CHOICE if self.loss == "bpr" else 1
        right = jnp.exp(-deviance / (2 * pairs))
        # A query's likely items resemble each other, so they tell less than the catalogue's spread suggests.
        return 0.4 * pairs * (1 - right) * (right if self.loss == "bpr" else 1)


def confidence(strength: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """How much a choice counts. Plays and seconds are heavy-tailed, so it grows by their logarithm."""
    return np.log2(1 + strength)
