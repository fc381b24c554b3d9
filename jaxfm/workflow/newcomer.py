"""What each draw expects of a feature before it has rows, and how much a row then says about it."""

import dataclasses
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.linalg import eigh
from scipy.sparse import csr_array

from jaxfm.data.encoder import Encoder
from jaxfm.data.side import SideCode, by_pattern
from jaxfm.models.fm import FMParams
from jaxfm.solvers.problem import Draw

_SAMPLE = 2048  # features of a field whose second moments stand for it
_LEAST_VARIANCE = 1e-3  # of a point estimate's weights, so that a field of one feature can still learn
_MOST_EXPLAINED = 0.9  # of their spread by side information: a penalty understates what is an id's own
# Which groups of side information are known of an id. None is all there are.
Known = tuple[bool, ...] | None


class Newcomer(NamedTuple):
    """The distribution of (linear weight, factors) for an unseen feature of each field."""

    mean: Float[Array, "draws fields 1+rank"]
    covariance: Float[Array, "draws fields 1+rank 1+rank"] | None  # None for a point estimate
    noise_factor: Float[Array, "draws fields"] | None  # the mean of 1 / its noise weight


class Axes(NamedTuple):
    """Coordinates u in which the prior is N(0, I) and an average row's Gram matrix is diagonal."""

    root: Float[np.ndarray, "draws 1+rank k"]  # θ = mean + root u
    inverse: Float[np.ndarray, "draws k 1+rank"]
    gain: Float[np.ndarray, "draws k"]  # that diagonal, for a row of unit precision


@dataclass(frozen=True, eq=False)
class Expectations:
    """Worked out when first needed from the draws of a fit, and shared by all its updates.

    A newcomer has its field's average, with the covariance of the learned prior or else of the features.
    Features count by the square root of their `counts`: whole new users bring rows in proportion to their
    activity, while in a random split the unseen ids are the rare ones, and this lies between.
    """

    draws: Draw
    encoder: Encoder
    counts: Float[np.ndarray, " features"] | None
    has_linear: bool
    one_hot: tuple[int, ...]
    noise_fields: list[int]
    saved: Newcomer | None = None  # that of the fit, where `draws` are those of a later update
    _axes: dict[tuple[int, Known], Axes] = field(default_factory=dict)
    _grams: dict[int, np.ndarray] = field(default_factory=dict)
    _side_terms: dict[tuple[int, Known], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, encoder=uncached(self.encoder), _axes={}, _grams={}, _side_terms={}))

    @cached_property
    def newcomer(self) -> Newcomer:
        if self.saved:
            return jax.device_put(self.saved)
        hyper, covariance, factor = self.draws.hyper, None, None
        if "field_mean" in hyper or len(self._mean) > 1:
            covariance = self._spread.copy()
            for number, side in self.sides.items() if self._has_side_weights else ():
                covariance[:, number] = self.covariance(number, (False,) * len(side.groups))
        if "noise_shape" in hyper:
            factor, shape = np.ones(self._mean.shape[:2]), np.asarray(hyper["noise_shape"])
            factor[:, self.noise_fields] = shape / (shape - 1)
        mean = self._mean
        if covariance is not None and not isinstance(self.draws.params, FMParams):
            # The variance that it adds to this score has no closed form, so each draw gets its own newcomer.
            variances, axes = np.linalg.eigh(covariance)
            noise = paired_normals(np.random.default_rng(0), *mean.shape) * np.sqrt(variances.clip(0))
            mean, covariance = mean + (axes @ noise[..., None])[..., 0], None
        parts = jax.tree.map(lambda part: part.astype("f4"), (mean, covariance, factor))
        return Newcomer(*jax.device_put(parts))

    @cached_property
    def sides(self) -> dict[int, SideCode]:
        """By the number of their field."""
        encoder = self.encoder
        return {int(encoder.fields[encoder.firsts[side.column]]): side for side in encoder.sides}

    def means(
        self, number: int, side: SideCode | None, ids: np.ndarray
    ) -> Float[np.ndarray, "draws ids 1+rank"]:
        """The prior means of some ids of a field that had no training rows."""
        means = np.repeat(self._mean[:, number, None], len(ids), axis=1)
        for known, members in by_pattern(side.known(ids)) if side else ():
            assert side is not None
            slopes = self._side_term(number, tuple(known.tolist()))[0]
            means[:, members] += side.deviations(ids[members], known) @ slopes
        return means

    def covariance(self, number: int, known: Known) -> Float[np.ndarray, "draws 1+rank 1+rank"]:
        """The field's own, and that of what unknown side information would have explained."""
        spread = self._spread[:, number]
        if "field_mean" in self.draws.hyper:
            return spread + self._side_term(number, known)[1] if known else spread
        if number not in self.sides or len(spread) > 1:
            return spread
        # The spread of a point estimate's weights includes all that side information explains.
        groups = len(self.sides[number].groups)
        explained = self._side_term(number, (False,) * groups)[1]
        explained = explained - self._side_term(number, known or (True,) * groups)[1]
        shares, directions = eigh(explained[0], spread[0])
        root = spread @ directions
        return (root * (1 - shares.clip(0, _MOST_EXPLAINED))) @ root.mT

    def root(self, number: int, known: Known) -> Float[np.ndarray, "draws 1+rank k"]:
        """A square root of `covariance`. k leaves out the linear weight if the model has none."""
        free = slice(int(not self.has_linear), None)
        covariance = self.covariance(number, known)[:, free, free].astype(np.float64)
        covariance *= 1 + 1e-5 * np.eye(covariance.shape[-1])
        return np.pad(np.linalg.cholesky(covariance), [(0, 0), (free.start, 0), (0, 0)])

    def axes(self, number: int, known: Known) -> Axes:
        if (number, known) not in self._axes:
            root, held = self.root(number, known), int(not self.has_linear)
            mean, covariance = (part[:, number] for part in self.partner_moments)
            gain, turn = np.linalg.eigh(root.mT @ (covariance + mean[..., None] * mean[:, None]) @ root)
            inverse = np.pad(np.linalg.inv(root[:, held:] @ turn), [(0, 0), (0, 0), (held, 0)])
            self._axes[number, known] = Axes(
                *(part.astype("f4") for part in (root @ turn, inverse, gain.clip(0)))
            )
        return self._axes[number, known]

    def gram(self, number: int) -> Float[np.ndarray, "rank rank"]:
        """Σ v vᵀ over a field's features that had rows, in the first draw."""
        if number not in self._grams:
            assert self.counts is not None
            vectors = np.asarray(self.draws.params.factors)[
                0, (self.encoder.fields == number) & (self.counts > 0)
            ]
            self._grams[number] = vectors.T @ vectors
        return self._grams[number]

    @property
    def _has_side_weights(self) -> bool:
        return "side_weights" in self.draws.hyper

    @cached_property
    def _shares(self) -> csr_array:
        return _averaging(self.encoder, self.encoder.seen if self.counts is None else np.sqrt(self.counts))

    @cached_property
    def _mean(self) -> Float[np.ndarray, "draws fields 1+rank"]:
        if self.saved:
            return np.asarray(self.saved.mean)
        if self.counts is None and "field_mean" in self.draws.hyper:
            return self._with_linear(self.draws.hyper["field_mean"])
        return self._average(self._shares)

    @cached_property
    def _spread(self) -> Float[np.ndarray, "draws fields 1+rank 1+rank"]:
        if "field_mean" not in self.draws.hyper:
            least = _LEAST_VARIANCE * np.eye(self._mean.shape[-1]) * (len(self._mean) == 1)
            return self._covariances(self._shares, self._mean) + least
        covariance = np.linalg.inv(np.asarray(self.draws.hyper["field_precision"], np.float64))
        if self.counts is not None:
            covariance *= 1 + self._shares.power(2).sum(1)[:, None, None]  # the average's own error
        return self._with_linear(self._with_linear(covariance).mT)

    def _side_term(self, number: int, known: tuple[bool, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The slopes of θ on the known components, and the covariance that the others add."""
        if (number, known) not in self._side_terms:
            sizes = {each: len(side.typical) for each, side in self.sides.items()}
            first = sum(size for each, size in sizes.items() if each < number)
            weights = self._with_linear(
                np.asarray(self.draws.hyper["side_weights"])[:, first : first + sizes[number]]
            )
            mapping, left = self.sides[number].completion(np.array(known))
            self._side_terms[number, known] = mapping @ weights, weights.mT @ (left @ weights)
        return self._side_terms[number, known]

    @cached_property
    def partner_moments(
        self,
    ) -> tuple[Float[np.ndarray, "draws fields 1+rank"], Float[np.ndarray, "draws fields 1+rank 1+rank"]]:
        """Mean and covariance of h = (1, Σ_others v x) in each field's rows, were fields independent."""
        counts = self.counts
        if counts is None:
            counts = self.encoder.seen / np.bincount(self.encoder.fields)[self.encoder.fields]
        shares = _averaging(self.encoder, counts)
        entries = np.bincount(self.encoder.fields, counts)
        # The rows, by weight: an id column or a dense amount has an entry in each.
        entries = entries / np.append(entries[list(self.one_hot)], counts).max()
        # Amounts are mostly centred, so only ids add to the mean.
        mean = self._average(shares) * np.isin(np.arange(len(entries)), self.one_hot)[:, None]

        def others(each: np.ndarray) -> np.ndarray:
            return (entries * each).sum(-1, keepdims=True) - np.minimum(entries, 1) * each

        centre = np.moveaxis(others(np.moveaxis(mean, 1, -1)), -1, 1)
        spread = np.moveaxis(others(np.moveaxis(self._covariances(shares, mean), 1, -1)), -1, 1)
        centre[..., 0], spread[..., 0], spread[..., 0, :] = 1, 0, 0
        return centre, spread

    def _with_linear(self, weights: Float[np.ndarray | Array, "... k"]) -> Float[np.ndarray, "... 1+rank"]:
        return np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(int(not self.has_linear), 0)])

    def _average(self, shares: csr_array) -> Float[np.ndarray, "draws fields 1+rank"]:
        draws = zip(*map(np.asarray, self.draws.params[1:3]), strict=True)
        return np.stack([np.column_stack([shares @ linear, shares @ factors]) for linear, factors in draws])

    def _covariances(
        self, shares: csr_array, mean: Float[np.ndarray, "draws fields 1+rank"]
    ) -> Float[np.ndarray, "draws fields 1+rank 1+rank"]:
        linear, factors = map(np.asarray, self.draws.params[1:3])
        covariances = np.zeros((*mean.shape, mean.shape[-1]))
        for number in range(shares.shape[0]):
            features, share = _thinned(shares[[number]])
            d = np.dstack([linear[:, features], factors[:, features]]) - mean[:, number, None]
            covariances[:, number] = (d * share[:, None]).mT @ d
        return covariances


def uncached(value: Any) -> Any:
    """Nested dataclasses without what their cached properties hold. Arrays are shared."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{own.name: uncached(getattr(value, own.name)) for own in dataclasses.fields(value)}
        )
    return tuple(map(uncached, value)) if type(value) is tuple else value


def prior_draws(
    expectations: Expectations,
    number: int,
    side: SideCode | None,
    ids: np.ndarray,
    rng: np.random.Generator | None,
) -> Float[np.ndarray, "draws ids 1+rank"]:
    """Weights for ids of a field that have no rows: a draw from the prior, or its mean if `rng` is None."""
    theta = expectations.means(number, side, ids)
    for known, members in patterns(side, ids) if rng else ():
        assert rng is not None
        root = expectations.root(number, known).astype("f4")
        theta[:, members] += paired_normals(rng, len(theta), len(members), root.shape[-1]) @ root.mT
    return theta


def patterns(side: SideCode | None, ids: np.ndarray) -> list[tuple[Known, Int[np.ndarray, " members"]]]:
    """The ids, split by what is known of them."""
    if side is None:
        return [(None, np.arange(len(ids)))]
    known: Bool[np.ndarray, "ids groups"] = side.known(ids) | ~side.is_late[ids, None]
    return [(None if row.all() else tuple(row.tolist()), members) for row, members in by_pattern(known)]


def paired_normals(rng: np.random.Generator, draws: int, *shape: int) -> Float[np.ndarray, "draws *shape"]:
    """Standard normals, opposite in neighbouring draws, so that they add no noise to an average."""
    normals = np.repeat(rng.standard_normal((-(-draws // 2), *shape), np.float32), 2, axis=0)[:draws]
    normals[1::2] *= -1
    return normals


def _averaging(encoder: Encoder, weight: Float[np.ndarray, " features"]) -> csr_array:
    """The matrix that takes each field's weighted average of its features."""
    counted = np.flatnonzero(weight)
    fields = encoder.fields[counted]
    share = weight[counted] / np.bincount(fields, weight[counted])[fields]
    return csr_array((share.astype("f4"), (fields, counted)), (encoder.n_fields, encoder.n_features))


def _thinned(shares: csr_array) -> tuple[Int[np.ndarray, " some"], Float[np.ndarray, " some"]]:
    """A field's features and their shares; of a large one, a systematic sample."""
    if shares.nnz <= _SAMPLE:
        return shares.indices, shares.data
    ends = np.cumsum(shares.data, dtype=np.float64)
    places = ends.searchsorted((np.arange(_SAMPLE) + 0.5) / _SAMPLE * ends[-1])
    return shares.indices[places], np.full(_SAMPLE, 1 / _SAMPLE, "f4")
