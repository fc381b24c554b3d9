"""An FM as a second-order polynomial without squared terms, and back."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxfm.models.fm import FMParams


class Polynomial(NamedTuple):
    """bias + Σ_i linear_i x_i + Σ_{i<j} pairs_ij x_i x_j"""

    bias: Float[Array, ""]
    linear: Float[Array, " features"]
    pairs: Float[Array, "features features"]


def to_polynomial(params: FMParams) -> Polynomial:
    """The polynomial with the same scores. Its `pairs` are V Vᵀ with a zero diagonal."""
    if not isinstance(params, FMParams):
        raise ValueError(f"to_polynomial needs an FM's parameters, not {type(params).__name__}.")
    if jnp.ndim(params.factors) != 2:
        raise ValueError("to_polynomial takes one draw: use jax.vmap(jaxfm.to_polynomial) for a posterior.")
    pairs = jnp.matmul(params.factors, params.factors.T, precision="highest")
    return Polynomial(params.bias, params.linear, jnp.fill_diagonal(pairs, 0, inplace=False))


def from_polynomial(
    bias: Float[ArrayLike, ""],
    linear: Float[ArrayLike, " features"],
    pairs: Float[ArrayLike, "features features"],
) -> FMParams:
    """A full-rank FM with the same scores. Only the part of `pairs` above the diagonal is read.

    No score depends on the diagonal, so it is raised until the matrix is positive definite, and the
    factors are its Cholesky factor.
    """
    linear, pairs = jnp.asarray(linear, float), jnp.asarray(pairs, float)
    if linear.ndim != 1 or pairs.shape != linear.shape * 2:
        raise ValueError(
            f"linear must have shape [n] and pairs [n, n], not {linear.shape} and {pairs.shape}."
        )
    upper = jnp.triu(pairs, 1)
    symmetric = upper + upper.T
    # The least diagonal that is safe: a larger one would cancel in the score and cost digits.
    diagonal = -1.01 * jnp.linalg.eigvalsh(symmetric)[0] + 1e-30
    factors = jnp.linalg.cholesky(symmetric + diagonal * jnp.eye(len(linear)))
    return FMParams(jnp.asarray(bias, float), linear, factors)
