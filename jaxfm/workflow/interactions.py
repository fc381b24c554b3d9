"""Which features interact, and how strongly. Everything here is made of pair weights within one draw."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxfm.workflow.fitted import Fitted, check_plain
from jaxfm.workflow.inputs import read_count
from jaxfm.workflow.predict import tail_shares

Features = Int[np.ndarray, " features"]
Pairs = Int[np.ndarray, "2 pairs"]

_BLOCK = 1024  # features along the side of a tile of pairs
_MOST_TILES = 1024
_WORK = 2e10  # multiplications that the search may take before it uses only some draws
_LEAST_SCREEN, _SPARE_CANDIDATES = 16, 5000
_CHUNK = 2**22  # factors gathered at a time
_FEW_FEATURES, _MOST_GROUPS = 16, 24


class Interaction(NamedTuple):
    """The weight of a pair of features: its posterior mean, central interval and P(weight > 0)."""

    first: str
    second: str
    mean: float
    low: float
    high: float
    p_positive: float


class Interactions(list[Interaction]):
    """A list that prints as a table. `is_exact` is False if a stronger pair could have been missed."""

    def __init__(self, pairs: Iterable[Interaction] = (), is_exact: bool = True) -> None:
        super().__init__(pairs)
        self.is_exact = is_exact

    def __repr__(self) -> str:
        rows = [Interaction._fields]
        rows += [(*pair[:2], *(f"{x:#.3g}" for x in pair[2:5]), f"{pair.p_positive:.2f}") for pair in self]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True))
        note = "The model is large, so these are the strongest of the pairs that passed a screen."
        return "\n".join([layout.format(*row) for row in rows] + [note] * (not self.is_exact))


def interactions(fitted: Fitted, k: int = 20, level: float = 0.9) -> Interactions:
    """The `k` pairs of features whose weights ⟨v_i, v_j⟩ have the largest posterior means in size.

    Weights are in the target's units for a regression, and otherwise in the link's. An id's weights are
    relative to the average id of its column. A point estimate has NaN for all but the mean.
    docs/diagnostics.md describes how large models are searched.

    Example:
        >>> import jaxfm
        >>> factors = np.array([[1.0], [2.0], [-3.0]])
        >>> interactions(jaxfm.from_params(jaxfm.FMParams(0.0, np.zeros(3), factors)), k=1)[0][:3]
        ('x1', 'x2', -6.0)
    """
    k = read_count(k)
    shares, factors = tail_shares(level), CentredFactors(fitted, "interactions")
    candidates, is_exact = _search(factors, k)
    means = np.concatenate([weights.mean(0) for weights in factors.pair_weights(candidates)])
    pairs = np.sort(candidates[:, np.argsort(-np.abs(means), kind="stable")[:k]], axis=0)
    figures = np.concatenate(
        [
            np.column_stack([weights.mean(0), *np.quantile(weights, shares, axis=0), (weights > 0).mean(0)])
            for weights in factors.pair_weights(pairs)
        ]
    )
    if fitted.n_draws < 2:
        figures[:, 1:] = np.nan
    names = fitted.encoder.names
    rows = zip(pairs.T.tolist(), figures.tolist(), strict=True)
    return Interactions((Interaction(names[i], names[j], *row) for (i, j), row in rows), is_exact)


class CentredFactors:
    """Each draw's factors, less their field's mean if it is one-hot: linear weights absorb any such shift.

    Attributes:
        features: those that can interact.
        rivals: a number for each feature, shared by those that are never in one row.
    """

    def __init__(self, fitted: Fitted, function: str) -> None:
        if check_plain(fitted, function).rank == 0:
            raise ValueError(f"{function} needs factors, and rank 0 has none: fit with FM(rank=1) or more.")
        encoder, self._raw = fitted.encoder, np.asarray(fitted.params.factors)
        self.fields, self.scale = encoder.fields, fitted.units.scale
        self.n_draws, n, self.rank = self._raw.shape
        is_id = np.isin(self.fields, fitted.one_hot)
        counts = np.bincount(self.fields[encoder.seen], minlength=encoder.n_fields)[self.fields]
        # A field's only id is its own mean, so nothing of it is left.
        self.features = np.flatnonzero(encoder.seen & ~(is_id & (counts == 1)))
        self.rivals = np.where(is_id, self.fields, encoder.n_fields + np.arange(n))
        ids = np.flatnonzero(encoder.seen & is_id)
        average = csr_array((1 / counts[ids], (self.fields[ids], ids)), (encoder.n_fields, n))
        self._centres = np.stack([average @ draw for draw in self._raw]).astype(np.float32)

    def take(
        self, features: Features, draws: slice = slice(None)
    ) -> Float[np.ndarray, "draws features rank"]:
        raw = np.stack([draw.take(features, axis=0) for draw in self._raw[draws]])
        return raw - self._centres[draws].take(self.fields[features], axis=1)

    def chunks(self, count: int) -> list[Int[np.ndarray, " chunk"]]:
        """The numbers up to `count`, in runs whose factors in all draws take bounded memory."""
        return np.array_split(np.arange(count), count * self.n_draws * self.rank // _CHUNK + 1)

    def pair_weights(self, pairs: Pairs) -> Iterator[Float[np.ndarray, "draws chunk"]]:
        for chunk in self.chunks(pairs.shape[1]):
            first, second = (self.take(side[chunk]) for side in pairs)
            yield self.scale * np.einsum("dpr,dpr->dp", first, second).astype(np.float64)

    def stacked(self, features: Features, draws: slice = slice(None)) -> Float[np.ndarray, "features stack"]:
        """The draws side by side, so that the product of two rows is their mean pair weight over `scale`."""
        taken = self.take(features, draws)
        return np.concatenate(taken, axis=1) * np.float32(len(taken) ** -0.5)

    def lengths(self, features: Features) -> Float[np.ndarray, " features"]:
        """The length of each row of `stacked`."""
        parts = (self.take(features[chunk]) for chunk in self.chunks(len(features)))
        return np.sqrt(np.concatenate([np.einsum("dfr,dfr->f", part, part) for part in parts]) / self.n_draws)


def field_strengths(fitted: Fitted) -> tuple[list[str], Float[np.ndarray, "draws groups groups"]]:
    """Names of fields, and each draw's root mean square pair weight between them; NaN where no pair exists.

    A few amounts that share a field are taken one by one. Only the groups with the longest factors are kept.
    """
    factors, encoder = CentredFactors(fitted, "field_strength"), fitted.encoder
    groups: list[tuple[str, Features]] = []
    for field, name in enumerate(encoder.field_names):
        members = factors.features[factors.fields[factors.features] == field]
        if field not in fitted.one_hot and len(members) <= _FEW_FEATURES:
            groups += [(encoder.names[feature], np.array([feature])) for feature in members]
        elif len(members):
            groups.append((name, members))
    if len(groups) > _MOST_GROUPS:
        longest = np.argsort([-np.mean(factors.lengths(members) ** 2) for _, members in groups])
        groups = [groups[number] for number in np.sort(longest[:_MOST_GROUPS])]

    # Σ_ij ⟨v_i, v_j⟩² is the product of the two groups' Gram matrices, less Σ_i |v_i|⁴ within a group.
    grams = np.zeros((factors.n_draws, len(groups), factors.rank**2))
    own = np.zeros(grams.shape[:2])
    for number, (_, members) in enumerate(groups):
        for chunk in factors.chunks(len(members)):
            part = factors.take(members[chunk]).astype(np.float64)
            grams[:, number] += (part.mT @ part).reshape(len(part), -1)
            own[:, number] += (np.einsum("dfr,dfr->df", part, part) ** 2).sum(1)
    sizes = np.array([len(members) for _, members in groups], float)
    is_one_hot = np.array([factors.fields[members[0]] in fitted.one_hot for _, members in groups])
    n_pairs = np.outer(sizes, sizes) - np.diag(np.where(is_one_hot, sizes**2, sizes))
    squares = np.maximum(grams @ grams.mT - own[:, None] * np.eye(len(groups)), 0)
    strengths = factors.scale * np.sqrt(squares / np.where(n_pairs > 0, n_pairs, np.nan))
    return [name for name, _ in groups], strengths


def _search(factors: CentredFactors, k: int) -> tuple[Pairs, bool]:
    """Candidates for the `k` strongest pairs, and whether those are surely among them."""
    blocks, tiles, bounds = _tiles(factors)
    n_pairs = sum(len(blocks[a]) * len(blocks[b]) for a, b in tiles[:_MOST_TILES])
    affordable = max(_WORK // max(n_pairs * factors.rank, 1), _LEAST_SCREEN)
    # An odd step keeps the opposite errors of overrelaxed draws.
    step = 1 if affordable >= factors.n_draws else int(-(-factors.n_draws // affordable)) | 1
    wanted = k if step == 1 else 4 * k + _SPARE_CANDIDATES
    draws = slice(None, None, step)

    pairs, sizes, floor = np.zeros((2, 0), int), np.zeros(0, np.float32), -1.0
    for number, (a, b) in enumerate(tiles):
        if bounds[number] <= floor or number == _MOST_TILES:
            return pairs, step == 1 and bool(bounds[number] <= floor)
        first, second = blocks[a], blocks[b]
        tile = np.abs(factors.stacked(first, draws) @ factors.stacked(second, draws).T)
        is_candidate = tile > floor
        is_candidate &= factors.rivals[first, None] != factors.rivals[second]
        if a == b:
            is_candidate &= first[:, None] < second
        i, j = np.divmod(np.flatnonzero(is_candidate), len(second))
        pairs = np.hstack([pairs, [first[i], second[j]]])
        sizes = np.append(sizes, tile[i, j])
        if len(sizes) >= wanted:
            best = np.argpartition(-sizes, wanted - 1)[:wanted]
            pairs, sizes, floor = pairs[:, best], sizes[best], sizes[best[-1]]
    return pairs, step == 1


def _tiles(
    factors: CentredFactors,
) -> tuple[list[Features], Int[np.ndarray, "tiles 2"], Float[np.ndarray, " tiles"]]:
    """Blocks of features, the pairs of blocks from most to least promising, and a bound on each's weights.

    The bound is Cauchy and Schwarz's. A large one-hot field has blocks of its own, which never meet.
    """
    lengths = factors.lengths(factors.features)
    order = np.argsort(-lengths, kind="stable")
    rivals = factors.rivals[factors.features[order]]
    sets = np.where(np.bincount(rivals)[rivals] > _BLOCK / 4, rivals, -1)
    blocks, longest, owners = [], [], []
    for owner in np.unique(sets):
        members = order[sets == owner]
        # No search gets past this many blocks of one set.
        for start in range(0, len(members), _BLOCK)[: _MOST_TILES + 1]:
            blocks.append(factors.features[members[start : start + _BLOCK]])
            longest.append(lengths[members[start]])
            owners.append(owner)
    tiles = np.column_stack(np.triu_indices(len(blocks)))
    first, second = np.array(owners, int)[tiles.T]
    tiles = tiles[(first != second) | (first < 0)]
    bounds = np.array(longest)[tiles].prod(1)
    order = np.argsort(-bounds, kind="stable")
    return blocks, tiles[order], bounds[order]
