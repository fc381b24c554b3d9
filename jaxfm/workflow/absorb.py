"""Move each draw by what new rows say. It runs on the host, where shapes that change cost no compiling.

A draw θ₀ of a feature with precision A becomes the minimum of

    ½ (θ − θ₀)ᵀ A (θ − θ₀) + the new rows' loss, with fresh noise on their targets.

For a linear score and normal noise that is a draw given the new rows too (Papandreou and Yuille 2010).
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxfm.tasks import Pointwise, Regression, Task
from jaxfm.tasks.belief import Belief
from jaxfm.workflow.overlay import Weights

_NEWTON_STEPS, _HALVINGS, _CG_STEPS = 12, 10, 200
_TOLERANCE = 1e-3  # on the gradient's square, as a share of the first one
_CHUNK = 2**19  # cells of the design rows of the draws that are moved together
_CELLS = 4096  # in a call of the one compiled function

PerRow = Float[np.ndarray, "rows draws"]
Coordinates = Float[np.ndarray, "features draws k"]
# From the scores, each row's weighted loss and its first two derivatives.
Likelihood = Callable[[PerRow], tuple[PerRow, PerRow, PerRow]]


class Entries(NamedTuple):
    """The new rows' entries, sorted by feature. `to_rows` and `to_features` sum over entries."""

    row: Int[np.ndarray, " entries"]
    feature: Int[np.ndarray, " entries"]
    value: Float[np.ndarray, " entries"]
    to_rows: csr_array
    to_features: csr_array


class Freedom(NamedTuple):
    """θ = θ₀ + root (scale ∘ u), where u ~ N(0, I). Each run of features has a root of its own."""

    runs: list[tuple[slice, Float[np.ndarray, "draws 1+rank k"]]]
    scale: Coordinates

    def of(self, draws: slice) -> "Freedom":
        return Freedom([(run, root[draws]) for run, root in self.runs], self.scale[:, draws].copy())


class Targets(NamedTuple):
    """The new rows' targets, and what each draw holds fixed in their likelihood."""

    task: Task
    y: Float[np.ndarray, " rows"]
    weight: Float[np.ndarray, " rows"]
    bias: Float[np.ndarray, " draws"]
    variance: PerRow
    cutpoints: Float[np.ndarray, "draws cuts"]


def entries_of(matrix: csr_array, feature: Int[np.ndarray, " entries"], n_features: int) -> Entries:
    """`feature` numbers the matrix's entries anew."""
    order, ones = np.argsort(feature, kind="stable"), np.ones(len(feature), "f4")
    row = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))[order]
    feature = feature[order]
    to_rows = csr_array((ones, np.argsort(order), matrix.indptr), (matrix.shape[0], len(order)))
    starts = feature.searchsorted(np.arange(n_features + 1))
    to_features = csr_array((ones, np.arange(len(order)), starts), (n_features, len(order)))
    return Entries(row, feature, matrix.data[order], to_rows, to_features)


def absorb(
    entries: Entries, theta: Weights, freedom: Freedom, targets: Targets, noise: PerRow | None
) -> PerRow:
    """Move `theta` in place. `noise` is standard normal, or None for a point estimate.

    Returns the expected square of each row's standardised noise, which for a label is latent.
    """
    squares = np.empty_like(targets.variance)
    step = max(_CHUNK // (len(entries.row) * theta.shape[-1]), 1)
    quiet_steps = 0 if noise is None or isinstance(targets.task, Regression) else 2
    pushes = np.zeros_like(squares) if noise is None else noise

    def move(draws: slice) -> None:
        likelihood = _likelihood(targets, draws)
        first = theta[draws, :, :-1].swapaxes(0, 1).copy()
        moved, *derivatives = _minimum(
            entries, first, freedom.of(draws), likelihood, pushes[:, draws], quiet_steps
        )
        theta[draws, :, :-1] = moved.swapaxes(0, 1)
        slope, curvature = (part / targets.weight[:, None] for part in derivatives)
        squares[:, draws] = 1 + targets.variance[:, draws] * (slope**2 - curvature)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(move, (slice(at, at + step) for at in range(0, len(theta), step))))
    return squares


def _minimum(
    entries: Entries,
    theta: Float[np.ndarray, "features draws 1+rank"],
    freedom: Freedom,
    likelihood: Likelihood,
    noise: PerRow,
    quiet_steps: int,
) -> tuple[Float[np.ndarray, "features draws 1+rank"], PerRow, PerRow]:
    """The new weights, by Gauss and Newton's method, and the slope and curvature of each row's loss there.

    `noise` is scaled by the curvature after `quiet_steps` without it. A scale that followed the noise's own
    effect would centre the draws of a skewed posterior on its mode, and not on its mean.
    """
    u, moved, push = np.zeros_like(freedom.scale), theta, np.zeros_like(noise)
    scale = freedom.scale.take(entries.feature, axis=0)
    score, slopes = _linearised(entries, theta)
    loss, slope, curvature = likelihood(score)
    for number in range(-quiet_steps, _NEWTON_STEPS):
        if number == 0:
            push = noise * np.sqrt(curvature)
        design = _times_roots(slopes, [(_entries_in(entries, run), root) for run, root in freedom.runs])
        design *= scale
        gradient = u + _by_feature(entries, design, slope - push)
        diagonal = 1 + _by_feature(entries, design**2, curvature)
        size = _dot(gradient, gradient / diagonal)
        if number <= 0:
            goal = np.minimum(_TOLERANCE * size.mean(), 0.03 * len(score))
        elif size.mean() <= goal:
            break
        step = _solve(partial(_curved, entries, design, curvature), -gradient, diagonal, goal / 4)
        before = _dot(u, u) / 2 + (loss - push * score).sum(0, np.float64)
        for _ in range(_HALVINGS):
            moved = theta + _times_roots(
                freedom.scale * (u + step), [(run, root.mT) for run, root in freedom.runs]
            )
            score, slopes = _linearised(entries, moved)
            loss, slope, curvature = likelihood(score)
            after = _dot(u + step, u + step) / 2 + (loss - push * score).sum(0, np.float64)
            if (is_better := after <= before + 1e-5 * abs(before)).all():
                break
            step[:, ~is_better] /= 2
        u += step
    return moved, slope, curvature


def _likelihood(targets: Targets, draws: slice) -> Likelihood:
    bias = targets.bias[draws]
    variance = targets.variance[:, draws]
    cutpoints = targets.cutpoints[draws]
    weight = targets.weight[:, None].astype("f4")

    def cells(values: np.ndarray, fill: float = 0) -> Float[np.ndarray, "calls cells"]:
        flat = np.full(-(-variance.size // _CELLS) * _CELLS, fill, "f4")
        flat[: variance.size].reshape(variance.shape)[:] = values
        return flat.reshape(-1, _CELLS)

    given = cells(targets.y[:, None]), cells(variance, 1), cells(np.arange(len(bias))).astype(int)

    def likelihood(score: PerRow) -> tuple[PerRow, PerRow, PerRow]:
        calls = zip(cells(score + bias), *given, strict=True)
        found = np.hstack([_derivatives(targets.task, *parts, cutpoints[draw]) for *parts, draw in calls])
        loss, slope, curvature = found[:, : score.size].reshape(3, *score.shape) * weight
        return loss, slope, curvature

    return likelihood


@partial(jax.jit, static_argnums=0)
@partial(jax.vmap, in_axes=(None, 0, 0, 0, 0), out_axes=1)
def _derivatives(
    task: Pointwise, score: Array, y: Array, variance: Array, cutpoints: Array
) -> Float[Array, " 3"]:
    def loss(score: Array) -> Array:
        belief = Belief(score[None, None], jnp.zeros((), "f4"), variance, cutpoints[None], jnp.zeros(0, "f4"))
        return -task.log_likelihood(belief, y[None])[0, 0]

    one = (jnp.ones_like(score),)
    (value, slope), (_, curvature) = jax.jvp(lambda score: jax.jvp(loss, (score,), one), (score,), one)
    return jnp.stack([value, slope, jnp.clip(curvature, 0, 1 / variance)])


def pooled(
    entries: Entries, own: Float[np.ndarray, "entries draws 1+rank"]
) -> tuple[PerRow, np.ndarray, np.ndarray]:
    """Given each entry's weights: each row's score without the bias, its Σ v x, and each entry's v x."""
    scaled = own * entries.value[:, None, None]
    linear, alone = scaled[..., 0], scaled[..., 1:]
    sums = _summed(entries.to_rows, scaled)[..., 1:]
    squares = partial(np.einsum, "ndr,ndr->nd")
    return entries.to_rows @ (linear - squares(alone, alone) / 2) + squares(sums, sums) / 2, sums, alone


def noise_factors(entries: Entries, theta: Weights) -> PerRow:
    """Each row's factor on the variance of the noise."""
    return np.exp(entries.to_rows @ -np.log(theta[:, entries.feature, -1].T))


def _linearised(
    entries: Entries, theta: np.ndarray
) -> tuple[PerRow, Float[np.ndarray, "entries draws 1+rank"]]:
    """The scores without the bias, and each entry's design row h = x · (1, Σ_others v x)."""
    design = theta.take(entries.feature, axis=0)
    score, sums, alone = pooled(entries, design)
    design[..., 0], design[..., 1:] = 1, sums.take(entries.row, axis=0) - alone
    return score, design * entries.value[:, None, None]


def _entries_in(entries: Entries, features: slice) -> slice:
    return slice(*entries.to_features.indptr[[features.start, features.stop]])


def _times_roots(vectors: np.ndarray, runs: list[tuple[slice, np.ndarray]]) -> np.ndarray:
    product = np.empty((*vectors.shape[:2], runs[0][1].shape[-1]), "f4")
    for run, matrices in runs:
        np.matmul(vectors[run].swapaxes(0, 1), matrices, out=product[run].swapaxes(0, 1))
    return product


def _summed(summing: csr_array, values: np.ndarray) -> np.ndarray:
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    return (summing @ flat).reshape(summing.shape[0], *values.shape[1:])


def _by_feature(entries: Entries, design: np.ndarray, values: PerRow) -> Coordinates:
    return _summed(entries.to_features, np.einsum("edk,ed->edk", design, values.take(entries.row, axis=0)))


def _curved(entries: Entries, design: np.ndarray, curvature: PerRow, u: Coordinates) -> Coordinates:
    change = entries.to_rows @ np.einsum("edk,edk->ed", design, u.take(entries.feature, axis=0))
    return u + _by_feature(entries, design, curvature * change)


def _dot(one: Coordinates, other: Coordinates) -> Float[np.ndarray, " draws"]:
    return np.einsum("fdk,fdk->fd", one, other).sum(0, np.float64)


def _solve(
    times: Callable[[Coordinates], Coordinates], rest: Coordinates, diagonal: Coordinates, goal: float
) -> Coordinates:
    """Conjugate gradients with step sizes for each draw, which SciPy's would share and so need more of."""
    solution, direction = np.zeros_like(rest), rest / diagonal
    size = _dot(rest, direction)
    for _ in range(_CG_STEPS):
        image = times(direction)
        length = (size / (_dot(direction, image) + 1e-30)).astype("f4")[:, None]
        solution += length * direction
        rest -= length * image
        scaled = rest / diagonal
        size, earlier = _dot(rest, scaled), size
        if size.mean() <= goal:
            break
        direction = scaled + (size / (earlier + 1e-30)).astype("f4")[:, None] * direction
    return solution
