"""The probit's latent values and cut points. A binary task has one cut point: minus the bias."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxfm.solvers.sweep import gaussian_step, matmul
from jaxfm.solvers.variates import exponential
from jaxfm.tasks import normal
from jaxfm.tasks.ordinal import bounds


class Probit(NamedTuple):
    """z ~ N(score, 1 / root²), seen only through the label y. `score` lacks the bias."""

    score: Float[Array, " slots"]
    root: Float[Array, " #slots"]
    y: Float[Array, " slots"]
    is_row: Bool[Array, " slots"]

    def bounds(self, cuts: Float[Array, " cuts"]) -> tuple[Float[Array, " slots"], Float[Array, " slots"]]:
        """What the label says of each row's standardised noise."""
        low, high = bounds(cuts, self.y)
        return (low - self.score) * self.root, (high - self.score) * self.root


def draw_latents(
    probit: Probit,
    cuts: Float[Array, " cuts"],
    rank: Float[Array, " slots"],
    noise: Float[Array, " slots"],
    overrelaxation: Float[Array, ""],
) -> Float[Array, " slots"]:
    """z ~ N(score, 1 / root²), truncated to its label's interval.

    `rank` is the old z's place in its own conditional, as a standard normal. Overrelaxing that along with
    the weights carries the chain onward, where fresh latents would pull it back.
    """
    rank = overrelaxation * rank + jnp.sqrt(1 - overrelaxation**2) * noise
    return probit.score + normal.quantile(*probit.bounds(cuts), rank) / probit.root


def draw_cuts(
    probit: Probit,
    cuts: Float[Array, " cuts"],
    prior_scale: float,
    noise: Float[Array, " cuts+3"],
    is_starting: Bool[Array, ""],
) -> tuple[Float[Array, " cuts"], Float[Array, " slots"]]:
    """p(cuts) ∝ N(cuts; 0, prior_scale²) Π P(y | score, cuts), with the latents integrated out.

    Given the latents, cut points and the bias of a rare label can barely move. This Metropolis step
    proposes from a normal approximation, damped by a random amount so that it cannot stick. While the
    chain is starting, any improvement is taken. Also returns each row's log likelihood at the old cuts.
    """
    n_cuts = len(cuts)
    damping = normal.cdf(noise[-3]) ** 2 * 0.999
    codes = np.arange(n_cuts, dtype=np.float32)[:, None]

    def propose(point: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        low, high = probit.bounds(point)
        log_mass = lax.optimization_barrier(jnp.where(probit.is_row, normal.log_mass(low, high), 0))
        up, down = (
            jnp.where(
                probit.is_row, probit.root * jnp.exp(jnp.minimum(normal.log_density(end) - log_mass, 10)), 0
            )
            for end in (high, low)
        )
        slopes = jnp.where(probit.y == codes, up, 0) - jnp.where(probit.y == codes + 1, down, 0)
        precision = matmul(slopes, slopes.T) + np.eye(n_cuts, dtype=np.float32) / prior_scale**2
        gradient = slopes.sum(1) - point / prior_scale**2
        both = jnp.broadcast_to(precision, (2, n_cuts, n_cuts)), jnp.stack([gradient, gradient])
        drift, move = gaussian_step(*both, jnp.stack([jnp.zeros_like(point), noise[:n_cuts]]), damping)
        return point + move, (point, log_mass, precision, point + drift)

    # The second round evaluates the first one's proposal, with the same compiled code.
    points, log_masses, precisions, centres = lax.scan(propose, cuts, length=2)[1]
    offsets = points[::-1] - centres
    squares = (offsets[:, :, None] * precisions * offsets[:, None]).sum((1, 2)) / (1 - damping**2)
    roots = lax.linalg.cholesky(precisions, symmetrize_input=False)
    log_proposal = jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(1) - squares / 2
    gain = (log_masses[1] - log_masses[0]).sum() - (points[1] ** 2 - points[0] ** 2).sum() / (
        2 * prior_scale**2
    )
    accepted = (-exponential(noise[-2:]) < gain + log_proposal[1] - log_proposal[0]) | (
        is_starting & (gain > 0)
    )
    return jnp.where(accepted & (jnp.diff(points[1]) > 0).all(), points[1], cuts), log_masses[0]
