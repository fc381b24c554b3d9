"""The conditionals of the noise. A row's precision is α times a weight for each of its `noise_by` ids:

weight ~ Gamma(a, a)     log a ~ Uniform(log 2, log 1000), for each column
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxfm.models.fm import Prior
from jaxfm.solvers.variates import walk

# At the upper end the weights differ by 3%, which is as good as even noise.
SHAPE_RANGE = (2.0, 1000.0)
LOG_SHAPE_RANGE = tuple(map(math.log, SHAPE_RANGE))
SHAPE_STEPS = (1.5, 0.5, 0.15, 0.04)


def draw_noise_precision(
    prior: Prior, squares: Float[Array, ""], gamma: Float[Array, ""]
) -> Float[Array, ""]:
    """α ~ Gamma(noise_shape + rows / 2, noise_rate + Σ weight residual² / 2)."""
    return gamma / (prior.noise_rate + squares / 2)


def log_evidence(
    a: Float[Array, ""], count: Float[Array, " features"], squares: Float[Array, " features"]
) -> Float[Array, " features"]:
    """log(aᵃ Γ(a + n / 2) / (Γ(a) (a + S / 2)^(a + n / 2))): each id's likelihood, its weight integrated out.

    An id has n rows, whose squared residuals sum to S.
    """
    # Stirling's series, as two log-gammas of large numbers would cancel in float32.
    h = count / 2
    rising = (a + h - 0.5) * jnp.log1p(h / a) - h + _stirling(a + h) - _stirling(a)
    return rising - (a + h) * jnp.log1p(squares / (2 * a))


def draw_noise_shape(
    shape: Float[Array, ""],
    count: Float[Array, " features"],
    squares: Float[Array, " features"],
    noise: Float[Array, "steps 3"],
) -> Float[Array, ""]:
    """p(log a) ∝ exp(Σ_ids log_evidence), by a Metropolis step of each of a few sizes."""

    def gain(new: Array, old: Array) -> Array:
        change = (log_evidence(new, count, squares) - log_evidence(old, count, squares)).sum()
        return jnp.where((SHAPE_RANGE[0] < new) & (new < SHAPE_RANGE[1]), change, -jnp.inf)

    return walk(gain, shape, SHAPE_STEPS, noise)


def _stirling(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """log Γ(x) − ((x − ½) log x − x + ½ log 2π), to 5e-6 from x = 2."""
    return (1 / 12 - (1 / 360 - 1 / (1260 * x**2)) / x**2) / x
