"""Predict the same rows under one draw after another, at a small part of the cost of `predict`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from jaxfm.data.encoder import design
from jaxfm.data.packed import Packed, pack, round_up
from jaxfm.data.rows import row_starts
from jaxfm.models.fm import FMParams, look_up, score_chunk
from jaxfm.tasks import Binary, Regression
from jaxfm.tasks.belief import Belief
from jaxfm.workflow.beliefs import batches, summarise
from jaxfm.workflow.fitted import Fitted

_SLOTS = 2048


class Rescorer:
    """The rows of several inputs, one after another, for an FM's regression or binary task.

    They are packed once. Only rows with unseen features take the general way, which is five times slower.
    """

    def __init__(self, fitted: Fitted, inputs: Sequence[Any]) -> None:
        matrix = _stacked([design(fitted.encoder, X) for X in inputs])
        unseen = np.flatnonzero(matrix.indices >= fitted.encoder.n_features)
        self.new_rows = np.unique(matrix.indptr.searchsorted(unseen, side="right") - 1)
        self.batches = batches(fitted, matrix[self.new_rows]) if len(unseen) else []
        matrix.indices[unseen] = 0  # the gather is unchecked, and these rows' scores are replaced
        packed, self.place = pack(matrix, min(round_up(matrix.shape[0]), _SLOTS), steps=16)
        self.packed = jax.device_put(packed)

    def __call__(self, fitted: Fitted) -> Float[np.ndarray, " rows"]:
        """What `predict` gives for a fit of one draw."""
        means = _means(fitted.plain_task, fitted.params, fitted.units.standard_levels(), self.packed)
        of_new_rows = summarise(fitted, self.batches, _mean) if self.batches else []
        found = np.asarray(means)[self.place]
        found[self.new_rows] = of_new_rows
        return fitted.units.restore(found)


@partial(jax.jit, static_argnums=0)
def _means(
    task: Regression | Binary, params: FMParams, levels: Float[Array, " levels"], packed: Packed
) -> Float[Array, " slots"]:
    draw = jax.tree.map(lambda part: part[0], params)
    score = draw.bias + lax.map(partial(score_chunk, partial(look_up, draw)), packed).ravel()
    return task.mean(Belief(score, jnp.zeros((), "f4"), jnp.ones((), "f4"), None, levels))


def _mean(task: Regression | Binary, belief: Belief, y: Array, settings: None) -> Float[Array, " rows"]:
    return task.mean(belief)[0]


def _stacked(parts: list[csr_array]) -> csr_array:
    """Unlike SciPy's `vstack`, it is sure to keep a row's unseen features apart."""
    data, indices = (np.concatenate([getattr(part, name) for part in parts]) for name in ("data", "indices"))
    starts = row_starts(np.concatenate([np.diff(part.indptr) for part in parts]))
    return csr_array((data, indices, starts), (len(starts) - 1, parts[0].shape[1]))
