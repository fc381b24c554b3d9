"""The conditionals of side information. With B_j the row of B for a component of the group g:

    θ ~ N(μ + Bᵀ z, Λ⁻¹)     B_j ~ N(0, Λ_g⁻¹)     Λ_g⁻¹ ~ InverseWishart(ν + k − 1, ν diag(s_g²))

and s_gf ~ N(0, prior.side²). So a group is like a field whose features are its components, and its scales
s_g are its learned weight.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxfm.models.fm import FM
from jaxfm.solvers import hierarchy, side
from jaxfm.solvers.gaussian import draw_gaussian, matmul
from jaxfm.solvers.hierarchy import Hierarchy
from jaxfm.solvers.problem import filled
from jaxfm.solvers.side import Layout
from jaxfm.solvers.sweep import pick

_BLOCK = 16  # components drawn at once


class SidePrior(NamedTuple):
    weights: Float[Array, "components k"]  # B
    precision: Float[Array, "groups k k"]  # Λ_g
    scale: Float[Array, "groups k"]  # s_g


def init(layout: Layout, scale: Float[np.ndarray, " k"]) -> SidePrior:
    shape = (len(layout.group_field), len(scale))
    return SidePrior(
        filled((len(layout.gram), len(scale))),
        filled((*shape, len(scale)), np.diag(scale**-2)),
        filled(shape, scale),
    )


def noise_shapes(old: SidePrior) -> dict[str, tuple[int, ...]]:
    n_groups, k = old.scale.shape
    return {
        "side_weights": (len(old.weights) + _BLOCK, 2, k),
        "side_stretch": (n_groups, 2, k),
        "side_precision": (n_groups, k, k),
    }


def gamma_shapes(model: FM, layout: Layout) -> list[Float[Array, "..."]]:
    return hierarchy.gamma_shapes(model, jnp.diff(layout.group_starts).astype("f4"))[:2]


def draw(
    model: FM,
    layout: Layout,
    old: SidePrior,
    fields: Hierarchy,
    theta: Float[Array, "features k"],
    overrelaxation: Float[Array, ""],
    gammas: list[Array],
    noise: dict[str, Array],
) -> SidePrior:
    """Draw B a group at a time, and then each group's prior."""
    moment = side.project(layout, theta - fields.mean[layout.fields])
    squares, group_of = jnp.diagonal(layout.gram), layout.group_of

    def visit(group: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights, stretches, scatters = carry
        is_own = (group_of == group)[:, None]
        precision = pick(fields.precision, pick(layout.group_field, group))
        pull = matmul(moment - matmul(layout.gram, jnp.where(is_own, 0, weights)), precision)
        ends = pick(layout.group_starts, group), pick(layout.group_starts, group + 1)
        drawn = draw_weights(
            ends,
            squares,
            pull,
            precision,
            pick(old.precision, group),
            weights,
            noise["side_weights"],
            overrelaxation,
        )
        own = jnp.where(is_own, drawn, 0)
        ratio = pick(old.scale, group) / model.prior.side
        stretch = draw_stretch(own, squares, pull, precision, ratio, pick(noise["side_stretch"], group))
        own *= stretch
        weights = jnp.where(is_own, own, weights)
        return weights, stretches.at[group].set(stretch), scatters.at[group].set(matmul(own.T, own))

    start = matmul(layout.turn.T, old.weights), jnp.zeros_like(old.scale), jnp.zeros_like(old.precision)
    weights, stretches, scatters = lax.fori_loop(0, len(old.scale), visit, start)
    # Λ_g is drawn afresh, so its own part in the stretch need not be applied.
    precision = hierarchy.draw_precision(
        model, old.scale * stretches, scatters, gammas[0], noise["side_precision"]
    )
    scale = hierarchy.draw_scale(model, precision, model.prior.side, gammas[1])
    return SidePrior(matmul(layout.turn, weights), precision, scale)


def draw_weights(
    ends: tuple[Int[Array, ""], Int[Array, ""]],
    squares: Float[Array, " components"],
    pull: Float[Array, "components k"],
    field_precision: Float[Array, "k k"],
    group_precision: Float[Array, "k k"],
    weights: Float[Array, "components k"],
    noise: Float[Array, "components+block 2 k"],
    overrelaxation: Float[Array, ""],
) -> Float[Array, "components k"]:
    """B_j ~ N(A⁻¹ pull_j, A⁻¹) with A = Λ_g + Λ Σ z_j², for j between `ends`. Other rows mean nothing.

    pull_j = Λ Σ z_j rest, where rest is θ less μ and what the other groups explain.
    """
    given = *(jnp.pad(part, [(0, _BLOCK), (0, 0)]) for part in (squares[:, None], pull, weights)), noise

    def visit(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        first, drawn = loop
        square, moment, current, normals = jax.tree.map(
            lambda part: lax.dynamic_slice_in_dim(part, first, _BLOCK), given
        )
        block = draw_gaussian(
            group_precision + square[..., None] * field_precision, moment, current, normals, overrelaxation
        )
        return first + _BLOCK, lax.dynamic_update_slice_in_dim(drawn, block, first, 0)

    return lax.while_loop(lambda loop: loop[0] < ends[1], visit, (ends[0], given[2]))[1][:-_BLOCK]


def draw_stretch(
    own: Float[Array, "components k"],
    squares: Float[Array, " components"],
    pull: Float[Array, "components k"],
    field_precision: Float[Array, "k k"],
    scale_ratio: Float[Array, " k"],
    noise: Float[Array, "2 k"],
) -> Float[Array, " k"]:
    """Redraw s_g with B / s_g held fixed, which is a normal draw; returns the ratio of new to old.

    Without this interweaving, a useless group would take hundreds of sweeps to fade.
    """
    precision = matmul(own.T * squares, own) * field_precision + jnp.diag(scale_ratio**2)
    return draw_gaussian(precision, (own * pull).sum(0), jnp.ones_like(scale_ratio), noise)
