"""The conditionals of the learned prior. For each field, with k weights θ to a feature:

    θ ~ N(μ, Λ⁻¹)     Λ⁻¹ ~ InverseWishart(ν + k − 1, ν diag(s²))     μ_f, s_f ~ N(0, τ_f²)

after Huang and Wand (2013). τ is fixed for the linear weight; the factors of all fields share one that is
learned, so that many fields do not add up to a wild prior on their interactions.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxfm.mesh import sum_rows
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers.gaussian import apply, draw_gaussian, matmul
from jaxfm.solvers.plan import Plan
from jaxfm.solvers.sweep import Evidence, features_from, pick, read
from jaxfm.solvers.variates import exponential, walk

GAIN_STEPS = (2.0, 0.7, 0.25, 0.08)


class Hierarchy(NamedTuple):
    mean: Float[Array, "fields k"]  # μ
    precision: Float[Array, "fields k k"]  # Λ
    scale: Float[Array, "fields k"]  # s
    factor_scale: Float[Array, ""]  # τ


class Moments(NamedTuple):
    """Sums over each field's features of d = θ − μ."""

    size: Float[Array, " fields"]
    first: Float[Array, "fields k"]
    second: Float[Array, "fields k k"]


def outer_scales(model: FM, factor_scale: Float[Array, ""]) -> Float[Array, " k"]:
    """τ for each of a feature's weights."""
    return jnp.where(np.arange(model.linear + model.rank) < model.linear, model.prior.linear, factor_scale)


def gamma_shapes(model: FM, count: Float[Array, " fields"]) -> list[Float[Array, "..."]]:
    """The shapes of the Gamma variates that `draw_precision`, `draw_scale` and `draw_factor_scale` take."""
    k, degrees = model.linear + model.rank, model.prior.degrees
    return [
        (degrees + k - 1 + count[:, None] - np.arange(k, dtype=np.float32)) / 2,
        jnp.full((len(count), k), (degrees + k) / 2, "f4"),
        jnp.full((), max(len(count) * model.rank, 1), "f4"),
    ]


def field_moments(
    model: FM, plan: Plan, params: FMParams, mean: Float[Array, "fields k"], count: Float[Array, " fields"]
) -> Moments:
    """Features without rows stay out: they would only echo the prior back and slow it down."""

    size = plan.block_size

    def of_field(run: Int[Array, " 2"], own_mean: Float[Array, " k"]) -> tuple[Array, Array]:
        def add(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            start, first, second = loop
            features, is_real = features_from(plan, params, start, run[1])
            d = jnp.where(is_real[:, None], read(model, params, features) - own_mean, 0)
            return start + size, first + d.sum(0), second + matmul(d.T, d)

        zeros = run[0], jnp.zeros_like(own_mean), jnp.zeros(2 * own_mean.shape, "f4")
        return lax.while_loop(lambda loop: loop[0] < run[1], add, zeros)[1:]

    return Moments(count, *lax.map(lambda field: of_field(*field), (plan.field_runs, mean)))


def draw(
    model: FM, old: Hierarchy, moments: Moments, gammas: list[Array], noise: dict[str, Array]
) -> Hierarchy:
    """Draw each part in turn, given the features."""
    precision = draw_precision(model, old.scale, moments.second, gammas[0], noise["precision"])
    scale = draw_scale(model, precision, outer_scales(model, old.factor_scale), gammas[1])
    new = old._replace(precision=precision, scale=scale)
    new = new._replace(mean=draw_mean(model, new, moments, noise["mean"]))
    return new._replace(factor_scale=draw_factor_scale(model, new, gammas[2], noise["factor_scale"]))


def draw_precision(
    model: FM,
    scale: Float[Array, "fields k"],
    second_moments: Float[Array, "fields k k"],
    gammas: Float[Array, "fields k"],
    noise: Float[Array, "fields k k"],
) -> Float[Array, "fields k k"]:
    """Λ ~ Wishart(ν + k − 1 + n, (ν diag(s²) + Σ d dᵀ)⁻¹), by Bartlett's decomposition."""
    identity = np.eye(gammas.shape[-1], dtype=np.float32)
    scatter = second_moments * (1 + 1e-6 * identity) + identity * model.prior.degrees * scale[..., None] ** 2
    bartlett = jnp.tril(noise, -1) + identity * jnp.sqrt(2 * gammas)[..., None]
    lower = lax.linalg.cholesky(scatter, symmetrize_input=False)
    # A column at a time: a whole matrix would wake OpenBLAS's threads, which then spin against XLA's.
    solve = partial(lax.linalg.triangular_solve, lower, left_side=True, lower=True, transpose_a=True)
    root = jnp.moveaxis(lax.map(solve, jnp.moveaxis(bartlett, -1, 0)), 0, -1)
    return matmul(root, root.mT)


def draw_scale(
    model: FM,
    precision: Float[Array, "fields k k"],
    outer: Float[Array, " k"] | float,
    gammas: Float[Array, "fields k"],
) -> Float[Array, "fields k"]:
    """s_f² ~ Gamma((ν + k) / 2, (ν Λ_ff + 1 / τ_f²) / 2)."""
    diagonal = (precision * np.eye(gammas.shape[-1], dtype=np.float32)).sum(-1)
    return jnp.sqrt(2 * gammas / (model.prior.degrees * diagonal + outer**-2))


def draw_mean(
    model: FM, old: Hierarchy, moments: Moments, noise: Float[Array, "fields 2 k"]
) -> Float[Array, "fields k"]:
    """μ ~ N(A⁻¹ Λ Σ θ, A⁻¹), where A = n Λ + diag(1 / τ²)."""
    outer = outer_scales(model, old.factor_scale) ** -2
    precision = moments.size[:, None, None] * old.precision + jnp.diag(outer)
    moment = apply(old.precision, moments.first + moments.size[:, None] * old.mean)
    return draw_gaussian(precision, moment, old.mean, noise)


def draw_factor_scale(
    model: FM, old: Hierarchy, gamma: Float[Array, ""], noise: Float[Array, " 2"]
) -> Float[Array, ""]:
    """p(τ) ∝ τ⁻ᵐ exp(−S / 2τ²) HalfNormal(τ), where S sums the squares of the factors' m means and scales.

    A Metropolis step proposes 1 / τ² from a Gamma of shape m / 2 that has about the same mode.
    """
    if not model.rank:
        return old.factor_scale
    squares = (old.mean**2 + old.scale**2)[:, int(model.linear) :].sum()
    m, variance = 2 * len(old.mean) * model.rank, model.prior.factors**2
    matched = 2 * squares / (1 + jnp.sqrt(1 + 4 * squares / (variance * m**2)))
    current, proposed = old.factor_scale, jnp.sqrt(matched / (2 * gamma))
    log_ratio = jnp.log(proposed / current) - (proposed**2 - current**2) / (2 * variance)
    log_ratio -= (squares - matched) / 2 * (proposed**-2 - current**-2)
    return jnp.where(-exponential(noise) < log_ratio, proposed, current)


def draw_pair_gain(
    model: FM,
    factor_scale: Float[Array, ""],
    pairs: Float[Array, " slots"],
    residual: Float[Array, " slots"],
    weight: Float[Array, " slots"],
    noise: Float[Array, "steps 3"],
) -> Float[Array, ""]:
    """Redraw τ with every factor, mean and scale over τ held fixed; returns u = (new τ / τ)².

    p(log u) ∝ √u HalfNormal(τ √u) Π N(residual; (u − 1) · pairs, 1 / weight), where `pairs` is the part of
    each score that the factors make. Where they explain little, τ would otherwise take thousands of sweeps.
    """
    curvature, slope = sum_rows(weight * pairs * pairs), sum_rows(weight * pairs * residual)
    slope -= (factor_scale / model.prior.factors) ** 2 / 2

    def gain(new: Array, old: Array) -> Array:
        return jnp.log(new / old) / 2 + (new - old) * (slope - curvature * ((new + old) / 2 - 1))

    return walk(gain, jnp.ones((), "f4"), GAIN_STEPS, noise)


def with_factors_scaled(model: FM, old: Hierarchy, ratio: Float[Array, ""]) -> Hierarchy:
    each = jnp.where(np.arange(model.linear + model.rank) < model.linear, 1, ratio)
    return Hierarchy(
        old.mean * each, old.precision / jnp.outer(each, each), old.scale * each, old.factor_scale * ratio
    )


def field_evidence(evidence: Evidence, deviation: Float[Array, "block k"]) -> Evidence:
    """What a block's rows say about (m, c) if every θ were m + c ∘ deviation."""
    # As matrix products, since XLA is several times slower at such sums.
    right = jnp.swapaxes(evidence.gram * deviation[:, None], 0, 1)
    mixed, both = matmul(jnp.stack([jnp.ones_like(deviation.T), deviation.T], axis=1), right).swapaxes(0, 1)
    moment = jnp.concatenate([evidence.moment, evidence.moment * deviation], axis=1).sum(0)
    plain = matmul(jnp.ones(len(deviation), "f4"), lax.collapse(evidence.gram, 1)).reshape(both.shape)
    return Evidence(jnp.block([[plain, mixed], [mixed.T, both]]), moment)


def draw_field_move(
    outer: Float[Array, " k"],
    mean: Float[Array, " k"],
    scale: Float[Array, " k"],
    evidence: Evidence,
    noise: Float[Array, "2 2k"],
    rounding: Float[Array, ""],
) -> Float[Array, "2 k"]:
    """Redraw (μ, s) of a one-hot field with (θ − μ) / s held fixed; returns the shift and the stretch.

    The score is linear in both, so their conditional is Gaussian. This interweaving (Yu and Meng 2011)
    moves a field whose features each have little data, where the conditionals above crawl.
    """
    precision = evidence.gram + jnp.diag(jnp.concatenate([outer**-2, (scale / outer) ** 2]))
    current = jnp.concatenate([mean, jnp.ones_like(mean)])
    return (draw_gaussian(precision, evidence.moment, current, noise, rounding=rounding) - current).reshape(
        2, -1
    )


def moved(
    old: Hierarchy, field: Int[Array, ""], shift: Float[Array, " k"], stretch: Float[Array, " k"]
) -> Hierarchy:
    """The hierarchy after `draw_field_move`."""
    ratio = 1 + stretch
    return old._replace(
        mean=old.mean.at[field].add(shift),
        precision=old.precision.at[field].set(pick(old.precision, field) / jnp.outer(ratio, ratio)),
        scale=old.scale.at[field].set(pick(old.scale, field) * abs(ratio)),
    )
