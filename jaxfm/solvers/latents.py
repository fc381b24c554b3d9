"""The probit's latent values and cut points. A binary task has one cut point: minus the bias."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxfm.mesh import over_devices, sum_rows
from jaxfm.solvers.gaussian import apply, draw_gaussian, matmul
from jaxfm.solvers.variates import exponential
from jaxfm.tasks import normal
from jaxfm.tasks.normal import Truncated
from jaxfm.tasks.ordinal import bounds


class Probit(NamedTuple):
    """z ~ N(score, 1 / root²), seen only through the label y. `score` lacks the bias."""

    score: Float[Array, " slots"]
    root: Float[Array, " #slots"]
    y: Float[Array, " slots"]
    is_row: Bool[Array, " slots"]


class Move(NamedTuple):
    """New cut points, and what each label says of its row's standardised noise before and after."""

    cuts: Float[Array, " cuts"]
    before: Truncated
    after: Truncated


def draw_latents(
    probit: Probit,
    move: Move,
    latent: Float[Array, " slots"],
    noise: Float[Array, " slots"],
    overrelaxation: Array,
) -> Float[Array, " slots"]:
    """z ~ N(score, 1 / root²), truncated to its label's interval.

    Each z's rank in its conditional is a standard normal, which the cut points' move holds fixed.
    Overrelaxing it along with the weights carries the chain onward, where fresh latents would pull it back.
    """
    rank = move.before.rank((latent - probit.score) * probit.root)
    rank = overrelaxation * rank + jnp.sqrt(1 - overrelaxation**2) * noise
    return probit.score + move.after.quantile(rank) / probit.root


def draw_cuts(
    probit: Probit,
    cuts: Float[Array, " cuts"],
    prior_scale: float,
    noise: Float[Array, " cuts+4"],
    is_starting: Bool[Array, ""],
    is_free: bool,
) -> Move:
    """p(cuts) ∝ N(cuts; 0, prior_scale²) Π P(y | score, cuts), with the latents integrated out.

    Given the latents, cut points and the bias of a rare label can barely move. This Metropolis step
    proposes from a normal approximation, damped by a random amount so that it cannot stick. While the
    chain is starting, any improvement is taken.
    """
    n_cuts, damping = len(cuts), 0.999 * jnp.exp(-2 * exponential(noise[-4:-2]))
    codes = np.arange(n_cuts, dtype=np.float32)[:, None]

    def propose(point: Array, _: None) -> tuple[Array, tuple]:
        ends = (jnp.stack(bounds(point, probit.y)) - probit.score) * probit.root
        truncated = normal.between(*ends)
        down, up = (
            probit.is_row
            * probit.root
            * jnp.exp(jnp.minimum(normal.log_density(ends) - truncated.log_mass, 10))
        )
        slopes = jnp.where(probit.y == codes, up, 0) - jnp.where(probit.y == codes + 1, down, 0)
        precision = over_devices(matmul(slopes, slopes.T)) + np.eye(n_cuts, dtype=np.float32) / prior_scale**2
        gradient = sum_rows(slopes) - point / prior_scale**2
        both = jnp.stack([precision, precision]), jnp.stack([gradient, gradient])
        none_then_some = noise[:n_cuts] * np.array([[[0], [0]], [[1], [0]]], np.float32)
        drift, step = draw_gaussian(*both, jnp.zeros_like(point), none_then_some, damping, rounding=0.0)
        return point + step, (point, truncated, precision, point + drift)

    # The second round weighs the first one's proposal, with the same compiled code.
    points, truncated, precisions, centres = lax.scan(propose, cuts, length=2)[1]
    offsets, roots = points[::-1] - centres, lax.linalg.cholesky(precisions, symmetrize_input=False)
    log_proposal = jnp.log((roots * np.eye(n_cuts, dtype=np.float32)).sum(-1))
    log_proposal -= offsets * apply(precisions, offsets) / (2 - 2 * damping**2)
    gain = sum_rows(jnp.where(probit.is_row, truncated.log_mass[1] - truncated.log_mass[0], 0))
    gain -= (points[1] ** 2 - points[0] ** 2).sum() / (2 * prior_scale**2)
    is_taken = -exponential(noise[-2:]) < gain + (log_proposal[1] - log_proposal[0]).sum()
    is_taken = is_free & (is_taken | (is_starting & (gain > 0))) & (jnp.diff(points[1]) > 0).all()
    cuts, after = jax.tree.map(lambda pair: jnp.where(is_taken, pair[1], pair[0]), (points, truncated))
    return Move(cuts, jax.tree.map(lambda pair: pair[0], truncated), after)
