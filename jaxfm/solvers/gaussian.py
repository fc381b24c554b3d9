"""Draws from a multivariate normal that is given by its precision."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# Accelerators round matrix products to a few digits unless asked not to.
matmul = partial(jnp.matmul, precision="highest")
ROUNDING = 3e-5  # a generous bound on the relative error of a float32 sum of some hundred terms


def apply(matrix: Float[Array, "*batch k k"], vector: Float[Array, "*batch k"]) -> Float[Array, "*batch k"]:
    return (matrix * vector[..., None, :]).sum(-1)


def draw_gaussian(
    precision: Float[Array, "*batch k k"],
    moment: Float[Array, "*batch k"],
    current: Float[Array, "*batch k"],
    noise: Float[Array, "*batch 2 k"],
    overrelaxation: Float[Array, ""] | float = 0.0,
    rounding: Float[Array, ""] | float = ROUNDING,
) -> Float[Array, "*batch k"]:
    """A move from the `current` θ that keeps N(m, A⁻¹), given A and the moment A m. Zero noise moves to m.

    With overrelaxation ρ < 0 it lands on the far side of the mean, at m + ρ (θ − m) + √(1 − ρ²) ε
    (Adler 1981). A float32 sum of many rows can be indefinite, so the draw is also conditioned on an
    auxiliary u ~ N(θ, J⁻¹) with J = rounding · diag(A), which steadies it and leaves it exact.
    """
    steadying = rounding * jnp.diagonal(precision, axis1=-2, axis2=-1)
    moment = moment + steadying * current + jnp.sqrt(steadying) * noise[..., 1, :]
    precision = precision * (1 + rounding * np.eye(precision.shape[-1], dtype=np.float32))
    # The matrix is symmetric, and its transpose already has the layout that LAPACK wants.
    lower = lax.linalg.cholesky(precision.mT, symmetrize_input=False)
    solve = partial(lax.linalg.triangular_solve, lower, left_side=True, lower=True)
    whitened = (1 - overrelaxation) * solve(moment) + jnp.sqrt(1 - overrelaxation**2) * noise[..., 0, :]
    drawn = overrelaxation * current + solve(whitened, transpose_a=True)
    # Whether A can be factored does not depend on θ, so staying put when it cannot is exact too.
    return jnp.where(jnp.isnan(lower[..., -1, -1:]), current, drawn)
