"""Every draw's score of a packed chunk, on the device.

An unseen feature of field g has the index g − n_fields, which is negative whatever the size of the tables.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxfm.data.packed import Packed
from jaxfm.models.core import score_chunk, with_tables
from jaxfm.models.fields import without_vocabulary
from jaxfm.models.fm import FMParams, Weights, dot, join, sum_chunk, sum_dense, take
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.problem import Draw
from jaxfm.tasks import Task
from jaxfm.tasks.belief import Belief
from jaxfm.tasks.target import Target
from jaxfm.workflow.newcomer import Newcomer

_MOST_FEATURES_AN_ENTRY = 4  # up to this, a product with the whole table is faster than gathers


class Scorer(NamedTuple):
    """All of a fit that a prediction reads. Only rows with unseen features need `newcomer`."""

    params: Any
    hyper: dict[str, Float[Array, "draws ..."]]
    levels: Float[np.ndarray, " levels"]
    newcomer: Newcomer | None = None


def scorer_of(draws: Draw, units: Target) -> Scorer:
    hyper = {name: part for name, part in draws.hyper.items() if name.startswith(("noise", "cut"))}
    return Scorer(without_vocabulary(draws.params), hyper, units.standard_levels())


def believe(scorer: Scorer, chunk: Packed, draws_at_once: int | None) -> Belief:
    """Draws that go together take fewer steps and more memory."""
    params, hyper, levels, newcomer = scorer
    (n_draws, n_features), (index, value) = params.linear.shape, chunk.rows
    is_plain = isinstance(params, FMParams)
    is_dense = is_plain and newcomer is None and n_features <= _MOST_FEATURES_AN_ENTRY * index.shape[1]
    dense = _scattered(chunk, index, value, n_features) if is_dense else None
    if newcomer is not None:
        powers = jnp.stack([(value * (index < 0)) ** power for power in range(1, 5)], axis=-1)
        powers = _scattered(chunk, jnp.minimum(index, 0), powers, newcomer.mean.shape[1])

    def under(draw: Int[Array, ""]) -> tuple[Array, Array, Array]:
        new = newcomer and jax.tree.map(lambda part: part[draw], newcomer)
        own = jax.tree.map(lambda part: part[draw], with_tables(params, (params.bias, None, None)))

        def look_up(table: Array, index: Int[Array, "..."]) -> Array:
            # One flat gather: slicing out the draw first would copy its whole table.
            return take(lax.collapse(table, 0, 2), draw * n_features + index)

        def weights_of(index: Int[Array, "..."]) -> Weights:
            if new is None:
                return look_up(params.linear, index), look_up(params.factors, index)
            linear, factors = (look_up(table, jnp.maximum(index, 0)) for table in params[1:3])
            field = jnp.minimum(index, -1) + len(new.mean)
            linear = jnp.where(index < 0, take(new.mean[:, 0], field), linear)
            return linear, jnp.where(index[..., None] < 0, take(new.mean[:, 1:], field), factors)

        doubt = log_noise = jnp.zeros(1, "f4")
        if "noise_weights" in hyper:
            logs = jnp.log(look_up(hyper["noise_weights"], jnp.maximum(index, 0))) * value * (index >= 0)
            log_noise = -join(logs.sum(-1), chunk.head)
        if new and new.noise_factor is not None:
            log_noise += matmul(powers[..., 0], jnp.log(new.noise_factor))
        if is_plain:
            sums = (
                sum_chunk(weights_of, chunk)
                if dense is None
                else sum_dense(params.linear[draw], params.factors[draw], dense)
            )
            score = own.bias + sums.score()
            if new and new.covariance is not None:
                doubt = _doubt(new, powers, sums.factors)
        else:
            score = own.bias + score_chunk(own, weights_of, chunk)
        # A link would hide an infinite score.
        return jnp.where(jnp.isinf(score), jnp.nan, score), doubt, log_noise

    score, doubt, log_noise = lax.map(under, jnp.arange(n_draws, dtype="i4"), batch_size=draws_at_once)
    noise = jnp.exp(log_noise)
    if "noise_precision" in hyper:
        noise /= hyper["noise_precision"][:, None]
    return Belief(score, doubt, noise, hyper.get("cutpoints"), jnp.asarray(levels))


def mean(task: Task, belief: Belief, y: Array | None = None, settings: None = None) -> Float[Array, " rows"]:
    """E[y] in standardised units, averaged over the draws."""
    # As a product, since XLA is slow to sum down long columns on a CPU.
    return matmul(jnp.ones(len(belief.score), "f4"), task.mean(belief)) / len(belief.score)


def _scattered(
    chunk: Packed, column: Int[Array, "slots width"], values: Float[Array, "slots width *each"], size: int
) -> Float[Array, "slots size *each"]:
    """The sum of each row's values in each column. A negative column counts from the end."""
    row = jnp.arange(len(column), dtype="i4") if chunk.head is None else jnp.asarray(chunk.head)
    return jnp.zeros((len(column), size, *values.shape[2:]), "f4").at[row[:, None], column].add(values)


def _doubt(
    new: Newcomer, powers: Float[Array, "slots fields 4"], sums: Float[Array, "slots rank"]
) -> Float[Array, " slots"]:
    """The variance of the score when each unseen feature is an independent draw from its field's prior.

    That is Σ_j x_j² h_jᵀ Σ_j h_j + Σ_{i<j} x_i² x_j² tr(Σ_i Σ_j), where h_j = (1, Σ v x − x_j μ_j) and the
    trace is over the factors. `powers` holds Σ x to Σ x⁴ over the unseen features.
    """
    assert new.covariance is not None
    _, second, third, fourth = jnp.unstack(powers, axis=-1)
    h = jnp.column_stack([jnp.ones(len(sums), "f4"), sums])
    mean = new.mean.at[:, 0].set(0)
    factors = lax.collapse(new.covariance[:, 1:, 1:], 1, 3)
    pulled = (new.covariance * mean[:, None]).sum(-1)
    weighted = lax.collapse(second[:, :, None] * h[:, None], 1, 3)
    singles = dot(matmul(weighted, lax.collapse(new.covariance, 0, 2)) - 2 * matmul(third, pulled), h)
    traces = matmul(factors, factors.T)
    own = matmul(fourth, (pulled * mean).sum(-1) - 0.5 * jnp.diagonal(traces))
    return jnp.maximum(singles + own + 0.5 * dot(matmul(second, traces), second), 0)
