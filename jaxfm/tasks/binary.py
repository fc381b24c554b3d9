"""A target with two labels."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float

from jaxfm.data.table import listing
from jaxfm.tasks import normal
from jaxfm.tasks.base import Pointwise
from jaxfm.tasks.belief import Belief
from jaxfm.tasks.target import Target, distinct, label_codes, refuse_one_label


@dataclass(frozen=True)
class Binary(Pointwise):
    """P(positive) = link(score). The later label in sort order is the positive one.

    Attributes:
        link: "probit" or "logit". By default it is logit under SGD and probit under the other solvers.
    """

    link: Literal["probit", "logit"] | None = None

    def __post_init__(self) -> None:
        if self.link == "logistic":
            object.__setattr__(self, "link", "logit")
        if self.link not in (None, "probit", "logit"):
            raise ValueError(f"Binary(link=) must be 'probit' or 'logit', not {self.link!r}.")

    def learn_target(self, y: pa.Array, weight: Float[np.ndarray, " rows"], centre: bool) -> Target:
        labels = tuple(distinct(y))
        refuse_one_label(labels)
        if len(labels) > 2:
            raise ValueError(
                f"Binary needs two labels, but the target has {len(labels):,}: {listing(labels, 5)}."
            )
        return Target(labels=labels)

    def fixed_target(self) -> Target:
        return Target(labels=(0, 1))

    def encode(self, y: pa.Array, target: Target) -> Float[np.ndarray, " rows"]:
        assert target.labels is not None
        return label_codes(y, target.labels).astype(np.float64)

    def mean(self, belief: Belief) -> Float[Array, "draws rows"]:
        return (jax.nn.sigmoid if self.link == "logit" else normal.cdf)(self._margin(belief))

    def log_likelihood(self, belief: Belief, y: Float[Array, " rows"]) -> Float[Array, "draws rows"]:
        log_link = jax.nn.log_sigmoid if self.link == "logit" else normal.log_cdf
        return log_link((2 * y - 1) * self._margin(belief))

    def probabilities(self, belief: Belief) -> Float[Array, "labels rows"]:
        return jnp.stack([self.mean(belief._replace(score=sign * belief.score)).mean(0) for sign in (-1, 1)])

    def first_intercept(self, counts: Float[np.ndarray, " labels"]) -> np.ndarray:
        rate = float(np.clip(counts[1] / counts.sum(), 1e-6, 1 - 1e-6))
        return np.array(
            np.log(rate / (1 - rate)) if self.link == "logit" else NormalDist().inv_cdf(rate), "f4"
        )

    def _margin(self, belief: Belief) -> Float[Array, "draws rows"]:
        """The score, flattened by its doubt: exactly so for probit, and by MacKay's rule for logit."""
        return belief.score / jnp.sqrt(1 + belief.doubt * (np.pi / 8 if self.link == "logit" else 1))
