"""The standard normal distribution between two bounds, accurate far into both tails.

The tail and its inverse are each one short polynomial, fitted here to SciPy's functions. JAX's own
`log_ndtr` and `ndtri` would double the time that the probit sampler takes to compile, and its
`truncated_normal` overflows from a bound of about 4.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc
from jaxtyping import Array, Float
from scipy.special import erfcx, ndtri_exp

FAR = 1e4  # stands for an open end: infinity would put NaN in gradients
_LOG_TWO_PI = math.log(2 * math.pi)


def _polynomial(function: Callable, low: float, high: float, degree: int) -> Callable[[Array], Array]:
    """A close fit to `function` from low to high."""
    powers = np.polynomial.chebyshev.cheb2poly(
        np.polynomial.Chebyshev.interpolate(function, degree, (low, high)).coef
    )

    def evaluate(x: Array) -> Array:
        x, result = (x - (low + high) / 2) * (2 / (high - low)), jnp.zeros_like(x)
        for power in powers[::-1].tolist():
            result = result * x + power
        return result

    return evaluate


# With t = 3 / (3 + x), this is Φ(−x) exp(x² / 2) / t.
_tail_rest = _polynomial(lambda t: erfcx((3 / t - 3) / 2**0.5) / (2 * t), 0, 1, 11)
# With Φ(−x) = exp(−r² / 2) and u = 1 / √r, this is (r − x) r − log r.
_inverse_rest = _polynomial(
    lambda u: (u**-2 + ndtri_exp(-0.5 * u**-4)) / u**2 + 2 * np.log(u), 0.05, 0.93, 12
)


def log_density(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return -0.5 * (x * x + _LOG_TWO_PI)


def cdf(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return 0.5 * erfc(-x * math.sqrt(0.5))


def log_cdf(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """log Φ(x)."""
    return log_tails(x)[0]


def log_tails(x: Float[Array, "..."]) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """log Φ(x) and log Φ(−x)."""
    t = 3 / (3 + jnp.where(x < 0, -x, x))
    # Inside the logarithm, XLA computes the polynomial once, and not again for each use.
    small = jnp.log(t * _tail_rest(t)) - 0.5 * x * x
    large = jnp.log1p(-jnp.exp(small))
    return jnp.where(x < 0, small, large), jnp.where(x < 0, large, small)


def log_mass(low: Float[Array, "..."], high: Float[Array, "..."]) -> Float[Array, "..."]:
    """log(Φ(high) − Φ(low))."""
    return between(low, high).log_mass


class Truncated(NamedTuple):
    """A standard normal between two bounds, mirrored into the lower tail, where floats are dense."""

    sign: Float[Array, "..."]
    low: Float[Array, "..."]
    high: Float[Array, "..."]
    log_below: Float[Array, "..."]
    log_mass: Float[Array, "..."]

    def quantile(self, rank: Float[Array, "..."]) -> Float[Array, "..."]:
        """The value that has the share Φ(rank) of the mass below it."""
        log_p = jnp.logaddexp(self.log_below, self.log_mass + log_cdf(self.sign * rank))
        return self.sign * jnp.clip(_inverse_log_cdf(log_p), self.low, self.high)

    def rank(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        """The inverse of `quantile`."""
        log_share = _log_difference(log_cdf(self.sign * value), self.log_below) - self.log_mass
        return self.sign * jnp.clip(_inverse_log_cdf(log_share), -6, 6)


def between(low: Float[Array, "..."], high: Float[Array, "..."]) -> Truncated:
    is_upper = low + high > 0
    low, high = jnp.where(is_upper, -high, low), jnp.where(is_upper, -low, high)
    log_below = log_cdf(low)
    sign = jnp.where(is_upper, -1, 1).astype(low.dtype)
    return Truncated(sign, low, high, log_below, _log_difference(log_cdf(high), log_below))


def _log_difference(larger: Float[Array, "..."], smaller: Float[Array, "..."]) -> Float[Array, "..."]:
    return larger + jnp.log(-jnp.expm1(jnp.minimum(smaller - larger, -1e-20)))


def _inverse_log_cdf(log_p: Float[Array, "..."]) -> Float[Array, "..."]:
    is_upper = log_p > -math.log(2)
    square = -2 * jnp.where(is_upper, jnp.log(-jnp.expm1(jnp.minimum(log_p, -1e-20))), log_p)
    r = jnp.sqrt(square)
    x = r - (0.5 * jnp.log(square) + _inverse_rest(r**-0.5)) / r
    return jnp.where(is_upper, x, -x)
