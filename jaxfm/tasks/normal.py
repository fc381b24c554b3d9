"""The standard normal distribution between two bounds, accurate far into both tails."""

import math

import jax.numpy as jnp
from jax.scipy.special import erfc, ndtri
from jaxtyping import Array, Float

FAR = 1e4  # stands for an open end: infinity would put NaN in gradients
_LOG_TWO_PI = math.log(2 * math.pi)


def log_density(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return -0.5 * (x * x + _LOG_TWO_PI)


def cdf(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return 0.5 * erfc(-x * math.sqrt(0.5))


def log_cdf(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """log Φ(x). It compiles several times faster than `jax.scipy.special.log_ndtr`."""
    tail, far = cdf(-jnp.minimum(jnp.where(x > 0, x, -x), 10)), jnp.minimum(x, -10)
    series = -(1 - 3 / far**2 * (1 - 5 / far**2)) / far**2
    below = jnp.where(x < -10, (1 + series) / -far, tail)
    return jnp.where(x > 0, jnp.log1p(-tail), jnp.log(below) + jnp.where(x < -10, log_density(far), 0))


def log_mass(low: Float[Array, "..."], high: Float[Array, "..."]) -> Float[Array, "..."]:
    """log(Φ(high) − Φ(low))."""
    _, low, high = _mirror(low, high)
    return _log_difference(log_cdf(high), log_cdf(low))


def quantile(
    low: Float[Array, " n"], high: Float[Array, " n"], rank: Float[Array, " n"]
) -> Float[Array, " n"]:
    """The value that has the share Φ(rank) of the mass between the bounds below it."""
    sign, low, high = _mirror(low, high)
    log_p = jnp.logaddexp(log_cdf(low) + log_cdf(-sign * rank), log_cdf(high) + log_cdf(sign * rank))
    return sign * jnp.clip(_inverse_log_cdf(log_p), low, high)


def rank(low: Float[Array, " n"], high: Float[Array, " n"], value: Float[Array, " n"]) -> Float[Array, " n"]:
    """The inverse of `quantile`."""
    sign, low, high = _mirror(low, high)
    log_low = log_cdf(low)
    log_share = _log_difference(log_cdf(sign * value), log_low) - _log_difference(log_cdf(high), log_low)
    return sign * jnp.clip(_inverse_log_cdf(log_share), -6, 6)


def _mirror(low: Float[Array, "..."], high: Float[Array, "..."]) -> tuple[Array, Array, Array]:
    """Reflect intervals into the lower tail, where floats are dense."""
    is_upper = low + high > 0
    return jnp.where(is_upper, -1, 1), jnp.where(is_upper, -high, low), jnp.where(is_upper, -low, high)


def _log_difference(larger: Float[Array, "..."], smaller: Float[Array, "..."]) -> Float[Array, "..."]:
    gap = jnp.minimum(smaller - larger, -1e-20)
    return larger + jnp.log(-jnp.expm1(gap))


def _inverse_log_cdf(log_p: Float[Array, " n"]) -> Float[Array, " n"]:
    is_upper = log_p > -math.log(2)
    central = ndtri(jnp.maximum(jnp.where(is_upper, -jnp.expm1(log_p), jnp.exp(log_p)), 1e-30))
    square = -2 * jnp.minimum(log_p, -60) - _LOG_TWO_PI
    far = square - jnp.log(square)
    far = -jnp.sqrt(square - jnp.log(far) - 2 / far)
    return jnp.where(log_p < -60, far, jnp.where(is_upper, -central, central))
