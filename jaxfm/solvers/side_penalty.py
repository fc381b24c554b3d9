"""Side information under the point solvers: the penalty is on θ − Bᵀ z, and B is refitted between steps.

B is a ridge regression of θ on z. Each group's ridge is learned by MacKay's rule, as the fields' are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import side
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.penalty import Penalty, Usage, information
from jaxfm.solvers.problem import Problem, filled
from jaxfm.solvers.side import Layout


class SideFit(NamedTuple):
    weights: Float[Array, "components 1+rank"]  # B
    variance: Float[Array, "groups 1+rank"]  # of its rows
    centre: Float[Array, "features 1+rank"]  # Bᵀ z


def init(layout: Layout | None, problem: Problem) -> SideFit | None:
    if layout is None:
        return None
    if problem.is_warm:
        return _regressed(layout, side.as_table(problem.first_params()))
    k = problem.width + 1
    return SideFit(
        filled((len(layout.gram), k)),
        filled((len(layout.group_field), k), 0.02),
        filled((len(layout.has_rows), k)),
    )


@jax.jit
def _regressed(layout: Layout, theta: Float[Array, "features 1+rank"]) -> SideFit:
    """The B of a start. From B = 0, the first step would pull ids with few rows away from their centres."""
    turned = jnp.linalg.solve(
        layout.gram + jnp.eye(len(layout.gram), dtype="f4"), side.project(layout, theta)
    )
    squares = jax.ops.segment_sum(turned**2, layout.group_of, len(layout.group_field))
    variance = (squares / jnp.diff(layout.group_starts)[:, None]).clip(1e-5, 10)
    weights = matmul(layout.turn, turned)
    return SideFit(weights, variance, side.explained(layout.firsts, layout.components, weights, len(theta)))


def hyper(model: FM, fit: SideFit | None) -> dict[str, Array]:
    return {} if fit is None else {"side_weights": fit.weights[:, int(not model.linear) :]}


def refit(
    layout: Layout,
    old: SideFit,
    params: FMParams,
    penalty: Penalty,
    usage: Usage,
    curvature: Float[Array, ""],
) -> tuple[SideFit, FMParams]:
    """One Newton step for B. An id with few rows sits at its centre, so it moves along and has little say."""
    own = side.as_table(params) - old.centre
    known = information(penalty, params, usage, curvature)[0]
    reliability = known / (known + penalty.flat[usage.fields] + 1e-30)
    sums = (
        jax.ops.segment_sum(part * layout.has_rows, usage.fields, len(penalty.flat))
        for part in (own**2, reliability)
    )
    own_variance = jnp.maximum(next(sums) / (next(sums) + 1e-6), penalty.least_variance)
    group_of, squares = layout.group_of, jnp.diagonal(layout.gram)[:, None]
    ridge = (own_variance[layout.group_field] / old.variance)[group_of]

    weighted = side.project(
        layout._replace(components=jax.tree.map(jnp.square, layout.components), turn=layout.turn**2),
        reliability,
    )
    share = jnp.clip(weighted / (squares + 1e-30), 0.02, 1)
    cautious = jnp.minimum(2 * share, 1)  # the share varies from id to id, and too long a step would diverge
    turned = matmul(layout.turn.T, old.weights)
    gradient = side.project(layout, own) - ridge * turned

    def visit(group: Int[Array, ""], change: Array) -> Array:
        step = (gradient - cautious * matmul(layout.gram, change)) / (cautious * squares + ridge)
        return jnp.where((group_of == group)[:, None], step, change)

    turned += lax.fori_loop(0, len(old.variance), visit, jnp.zeros_like(turned))
    determined = share * squares / (share * squares + ridge)
    size, count = (jax.ops.segment_sum(part, group_of, len(old.variance)) for part in (turned**2, determined))
    variance = jnp.clip(size / (count + 1e-30), old.variance / 2, old.variance * 2).clip(1e-5, 10)
    weights = matmul(layout.turn, turned)
    centre = side.explained(layout.firsts, layout.components, weights, len(own))
    return SideFit(weights, variance, centre), side.shifted(params, (1 - reliability) * (centre - old.centre))
