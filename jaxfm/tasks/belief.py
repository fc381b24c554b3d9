"""What each draw says about some rows, before a task's link is applied."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxfm.tasks import normal

_GUESSES, _HALVINGS = 8, 16
_CLOSE = 1e-3  # standard deviations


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
    mean: Float[Array, "draws rows"],
    spread: Float[Array, "#draws #rows"],
    shares: Float[Array, " shares"],
    is_smooth: bool = False,
) -> Float[Array, "shares rows"]:
    """Quantiles of an even mixture of normals for each row, by bisection.

    A smooth mixture is nearly normal itself, so a few steps that assume so usually come close enough first.
    """
    spread, n_guesses = jnp.maximum(spread, 1e-12), _GUESSES * is_smooth
    deviation, wanted = jnp.sqrt(mean.var(0) + (spread**2).mean(0)), _probit(shares)[:, None]

    def narrow(search: tuple) -> tuple:
        number, x, low, high, is_found = search
        below = normal.cdf((x[:, None] - mean) / spread).mean(1)
        is_low = below < shares[:, None]
        low, high = jnp.where(is_low, x, low), jnp.where(is_low, high, x)
        guess = x + deviation * (wanted - _probit(below))
        is_close = (number < n_guesses) & (abs(guess - x) < _CLOSE * deviation)
        is_taken = is_close | ((number < n_guesses) & (low <= guess) & (guess <= high))
        following = jnp.where(is_found, x, jnp.where(is_taken, guess, (low + high) / 2))
        return number + 1, following, low, high, is_found | is_close

    # A mixture's quantile lies among those of its parts.
    parts = mean + spread * wanted[:, None]
    low, high = parts.min(1), parts.max(1)
    first = jnp.clip(mean.mean(0) + deviation * wanted, low, high) if is_smooth else (low + high) / 2
    search = 0, first, low, high, jnp.zeros_like(first, bool)
    return lax.while_loop(
        lambda search: (search[0] < n_guesses + _HALVINGS) & ~search[4].all(), narrow, search
    )[1]


def _probit(shares: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return 2**0.5 * lax.erf_inv(2 * shares - 1)
