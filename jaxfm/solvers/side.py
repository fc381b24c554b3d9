"""Side information on the device. An id's weights are θ = own + Bᵀ z, where z holds its components.

The components of all columns lie end to end in B, group by group.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.linalg import block_diag

from jaxfm.data.side import Side
from jaxfm.models.fm import FMParams
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.problem import Problem


class Layout(NamedTuple):
    """`turn` rotates each group so that its components are orthogonal over the ids that have rows."""

    firsts: tuple[Int[Array, ""], ...]
    components: tuple[Float[Array, "ids _"], ...]
    has_rows: Float[Array, "features 1"]
    turn: Float[Array, "components components"]
    gram: Float[Array, "components components"]  # of the turned components
    fields: Int[Array, " features"]
    group_starts: Int[Array, " groups+1"]
    group_field: Int[Array, " groups"]

    @property
    def group_of(self) -> Int[Array, " components"]:
        return (jnp.arange(len(self.gram))[:, None] >= self.group_starts[1:]).sum(1)


def lay_out(problem: Problem, n_padded: int) -> Layout | None:
    if not problem.side:
        return None
    spare = (0, n_padded - len(problem.fields))
    has_rows = np.pad(problem.counts > 0, spare)
    gram = block_diag(*(_gram(side.components, has_rows[side.first :]) for side in problem.side))
    sizes = [np.bincount(side.groups) for side in problem.side]
    starts = np.cumsum(np.concatenate([[0], *sizes]))
    turn = block_diag(*(np.linalg.eigh(gram[a:b, a:b])[1] for a, b in pairwise(starts)))
    fields = np.repeat([problem.fields[side.first] for side in problem.side], list(map(len, sizes)))
    layout = (
        tuple(np.int32(side.first) for side in problem.side),
        tuple(side.components for side in problem.side),
        *(part.astype("f4") for part in (has_rows[:, None], turn, turn.T @ gram @ turn)),
        *(part.astype("i4") for part in (np.pad(problem.fields, spare), starts, fields)),
    )
    return Layout(*jax.device_put(layout))


def group_numbers(sides: tuple[Side, ...]) -> Int[np.ndarray, " components"]:
    """The group of each row of B."""
    firsts = np.cumsum([0, *(side.groups[-1] + 1 for side in sides)])
    return np.concatenate([first + side.groups for first, side in zip(firsts, sides, strict=False)])


def explained(
    firsts: Sequence[ArrayLike],
    components: Sequence[Float[ArrayLike, "ids _"]],
    weights: Float[Array, "components k"],
    n_features: int,
) -> Float[Array, "features k"]:
    """Bᵀ z for every feature."""
    table, start = jnp.zeros((n_features, weights.shape[1]), weights.dtype), 0
    for first, z in zip(firsts, map(jnp.asarray, components), strict=True):
        table = lax.dynamic_update_slice_in_dim(
            table, matmul(z, weights[start : start + z.shape[1]]), first, 0
        )
        start += z.shape[1]
    return table


def project(layout: Layout, table: Float[Array, "features k"]) -> Float[Array, "components k"]:
    """Σ z tableᵀ over the ids that have rows, in turned components."""
    table = table * layout.has_rows
    parts = [
        matmul(lax.dynamic_slice_in_dim(table, first, len(z)).T, z)
        for first, z in zip(layout.firsts, layout.components, strict=True)
    ]
    return matmul(jnp.concatenate(parts, axis=1), layout.turn).T


def as_table(params: FMParams) -> Float[Array, "features 1+rank"]:
    return jnp.column_stack([params.linear, params.factors])


def shifted(params: FMParams, change: Float[Array, "features k"]) -> FMParams:
    """Add to the factors, and to the linear weights if `change` has a column for them."""
    has_linear = change.shape[1] - params.factors.shape[1]
    linear = params.linear + change[:, 0] if has_linear else params.linear
    return params._replace(linear=linear, factors=params.factors + change[:, has_linear:])


def _gram(
    z: Float[np.ndarray, "ids components"], is_counted: np.ndarray
) -> Float[np.ndarray, "components components"]:
    total = np.zeros((z.shape[1], z.shape[1]))
    for ids in np.array_split(np.flatnonzero(is_counted[: len(z)]), len(z) // 2**13 + 1):
        chunk = z[ids]
        total += chunk.T @ chunk
    return total
