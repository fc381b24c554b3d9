"""What each draw expects of a feature that training never saw."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from jaxfm.data.encoder import Encoder
from jaxfm.models.fm import FMParams


class Newcomer(NamedTuple):
    """The distribution of (linear weight, factors) for an unseen feature of each field."""

    mean: Float[Array, "draws fields 1+rank"]
    covariance: Float[Array, "draws fields 1+rank 1+rank"] | None  # None for a point estimate
    noise_factor: Float[Array, "draws fields"] | None  # the mean of 1 / its noise weight


def expect(
    params: FMParams,
    hyper: Mapping[str, Array],
    encoder: Encoder,
    counts: Float[np.ndarray, " features"] | None,
    noise_fields: list[int],
) -> Newcomer:
    """The field's average, with the covariance of its learned prior or else of its features.

    Features count by the square root of their `counts`. Whole new users bring rows in proportion to their
    activity, while in a random split the unseen ids are the rare ones; this lies between.
    """
    averaging = _averaging(encoder, encoder.seen if counts is None else np.sqrt(counts))
    mean, covariance = _average(averaging, params), None
    if "field_mean" in hyper:
        missing = mean.shape[-1] - hyper["field_mean"].shape[-1]  # the linear weight, if it is off
        covariance = np.linalg.inv(np.asarray(hyper["field_precision"], np.float64))
        covariance = np.pad(covariance, [(0, 0), (0, 0), (missing, 0), (missing, 0)])
        if counts is None:
            mean = np.pad(hyper["field_mean"], [(0, 0), (0, 0), (missing, 0)])
        else:
            covariance *= 1 + averaging.power(2).sum(1)[:, None, None]  # the average's own error
    elif len(mean) > 1:
        covariance = np.empty((*mean.shape, mean.shape[-1]))
        for draw, tables in enumerate(
            zip(np.asarray(params.linear), np.asarray(params.factors), strict=True)
        ):
            d = np.column_stack(tables) - mean[draw, encoder.fields]
            covariance[draw] = np.stack([averaging @ (d * column[:, None]) for column in d.T], axis=1)
    factor = None
    if "noise_shape" in hyper:
        factor, shape = np.ones(mean.shape[:2]), np.asarray(hyper["noise_shape"])
        factor[:, noise_fields] = shape / (shape - 1)
    return Newcomer(*jax.device_put(jax.tree.map(lambda part: part.astype("f4"), (mean, covariance, factor))))


def _averaging(encoder: Encoder, weight: Float[np.ndarray, " features"]) -> csr_array:
    """The matrix that takes each field's weighted average of its features."""
    counted = np.flatnonzero(weight)
    fields = encoder.fields[counted]
    share = weight[counted] / np.bincount(fields, weight[counted])[fields]
    return csr_array((share.astype("f4"), (fields, counted)), (encoder.n_fields, encoder.n_features))


def _average(averaging: csr_array, params: FMParams) -> Float[np.ndarray, "draws fields 1+rank"]:
    draws = zip(np.asarray(params.linear), np.asarray(params.factors), strict=True)
    return np.stack([np.column_stack([averaging @ linear, averaging @ factors]) for linear, factors in draws])
