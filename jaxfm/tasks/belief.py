"""What each draw says about some rows, before a task's link is applied."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxfm.tasks import normal


class Belief(NamedTuple):
    score: Float[Array, "draws rows"]
    doubt: Float[Array, "#draws #rows"]  # the variance that unseen features add to the score
    noise: Float[Array, "#draws #rows"]  # the variance of an observation, or its latent, about the score
    cutpoints: Float[Array, "draws cuts"] | None
    levels: Float[Array, " levels"]  # `Target.levels`

    @property
    def spread(self) -> Float[Array, "#draws #rows"]:
        return jnp.sqrt(self.doubt + self.noise)


def mixture_quantiles(
    mean: Float[Array, "draws rows"], spread: Float[Array, "#draws #rows"], shares: Float[Array, " shares"]
) -> Float[Array, "shares rows"]:
    """Quantiles of an even mixture of normals for each row, by bisection."""
    spread = jnp.maximum(spread, 1e-12)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_low = normal.cdf((middle[:, None] - mean) / spread).mean(1) < shares[:, None]
        return jnp.where(is_low, middle, low), jnp.where(is_low, high, middle)

    # A mixture's quantile lies among those of its parts.
    parts = mean + spread * (jnp.sqrt(2.0) * lax.erf_inv(2 * shares - 1))[:, None, None]
    low, high = lax.fori_loop(0, 16, halve, (parts.min(1), parts.max(1)))
    return (low + high) / 2
