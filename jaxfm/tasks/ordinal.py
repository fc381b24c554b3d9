"""A target with ordered labels: the ordered probit."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from statistics import NormalDist
from typing import Any

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jax import lax
from jaxtyping import Array, Float
from scipy.special import ndtri

from jaxfm.data.columns import column_tuple
from jaxfm.data.table import is_ordered, listing
from jaxfm.tasks import normal
from jaxfm.tasks.base import Pointwise
from jaxfm.tasks.belief import Belief
from jaxfm.tasks.target import Target, distinct, is_numeric, label_codes, refuse_one_label

MOST_LABELS = 128
_DOUBT_NODES = 16


@dataclass(frozen=True)
class Ordinal(Pointwise):
    """The label counts the cut points below a latent z ~ N(score, 1). The cut points replace the bias.

    Attributes:
        noise_by: id columns whose ids each get a factor of their own on the latent's precision.
        labels: the labels from lowest to highest; numbers and ordered categories need none. A
            prediction is the expected label, or for text its expected position here, counted from 0.
    """

    noise_by: Hashable | Iterable[Hashable] = ()
    labels: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise_by", column_tuple(self.noise_by))
        if self.labels is not None:
            labels = tuple(label.item() if hasattr(label, "item") else label for label in self.labels)
            if len(set(labels)) < max(len(labels), 2):
                raise ValueError(
                    f"Ordinal(labels=) needs two or more labels without repeats, not {labels!r}."
                )
            if _are_numbers(labels) and list(labels) != sorted(labels):
                raise ValueError(f"Ordinal(labels=) must rise when they are numbers, unlike {labels!r}.")
            object.__setattr__(self, "labels", labels)

    def learn_target(self, y: pa.Array, weight: Float[np.ndarray, " rows"], centre: bool) -> Target:
        if self.labels is not None:
            return self.fixed_target()
        labels = tuple(distinct(y))
        refuse_one_label(labels)
        if is_ordered(y):
            labels = tuple(y.dictionary.to_pylist())
        elif not is_numeric(y):
            raise ValueError(
                f"The order of the labels {listing(labels, 8)} is not known: "
                "pass Ordinal(labels=[...]), lowest first."
            )
        return Ordinal(labels=labels).fixed_target()

    def fixed_target(self) -> Target:
        if self.labels is None:
            raise ValueError("The labels are not known here: pass Ordinal(labels=[...]), lowest first.")
        if len(self.labels) > MOST_LABELS:
            raise ValueError(
                f"Ordinal takes {MOST_LABELS} labels at most, not {len(self.labels):,}: use Regression."
            )
        values = np.array(self.labels if _are_numbers(self.labels) else range(len(self.labels)), float)
        return Target(float(values[0]), 1.0, tuple(self.labels), tuple(values.tolist()))

    def encode(self, y: pa.Array, target: Target) -> Float[np.ndarray, " rows"]:
        assert target.labels is not None
        return label_codes(y, target.labels).astype(np.float64)

    def mean(self, belief: Belief) -> Float[Array, "draws rows"]:
        # As a product, since XLA is many times slower to sum over a leading axis on a CPU.
        return belief.levels[0] + jnp.tensordot(
            jnp.diff(belief.levels), _above(belief), 1, precision="highest"
        )

    def log_likelihood(self, belief: Belief, y: Float[Array, " rows"]) -> Float[Array, "draws rows"]:
        assert belief.cutpoints is not None
        return normal.log_mass(*((end - belief.score) / belief.spread for end in bounds(belief.cutpoints, y)))

    def probabilities(self, belief: Belief) -> Float[Array, "labels rows"]:
        codes = jnp.arange(len(belief.levels))[:, None]
        return jnp.stack([jnp.exp(self.log_likelihood(belief, code)).mean(0) for code in codes])

    def quantiles(self, belief: Belief, shares: Float[Array, " shares"]) -> Float[Array, "shares rows"]:
        """Quantiles of a new observation. They are labels, so an interval covers more than its level."""
        return belief.levels[(1 - _above(belief).mean(1) < shares[:, None, None]).sum(1)]

    def mean_quantiles(self, belief: Belief, shares: Float[Array, " shares"]) -> Float[Array, "shares rows"]:
        """Quantiles of the expected label, whose link to the score differs from draw to draw.

        A draw's doubt is stood for by some quantiles of its normal, staggered so that no two draws share one.
        """
        n_draws, n_nodes = len(belief.score), _DOUBT_NODES if belief.doubt.shape[-1] > 1 else 1
        size = n_nodes * n_draws
        nodes = ndtri((np.arange(size) + 0.5) / size).astype("f4").reshape(n_nodes, n_draws, 1)
        # Without the flip, the first draws would always get the lowest node of each stratum.
        nodes[1::2] = nodes[1::2, ::-1]

        def mean_at(node: Float[Array, "draws 1"]) -> Float[Array, "draws rows"]:
            score = belief.score + node * jnp.sqrt(belief.doubt)
            return self.mean(belief._replace(score=score, doubt=jnp.zeros(())))

        means = jnp.sort(lax.map(mean_at, nodes).reshape(size, -1), axis=0)
        return means[jnp.ceil(shares * size).astype(int) - 1]

    def first_intercept(self, counts: Float[np.ndarray, " labels"]) -> np.ndarray:
        """The first cut point and the logarithm of each gap, as the labels' shares suggest."""
        counts = counts + 0.5
        cuts = [NormalDist().inv_cdf(share) for share in counts.cumsum()[:-1] / counts.sum()]
        return np.array([cuts[0], *np.log(np.diff(cuts))], np.float32)

    def plain(self) -> "Ordinal":
        return Ordinal()

    def deviance(
        self, intercept: Float[Array, " cuts"], score: Float[Array, " rows"], y: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        return -2 * normal.log_mass(*(end - score for end in bounds(cutpoints(intercept), y)))


def cutpoints(intercept: Float[Array, " cuts"]) -> Float[Array, " cuts"]:
    """Rising cut points from the first one and the logarithm of each gap."""
    return jnp.cumsum(jnp.concatenate([intercept[:1], jnp.exp(intercept[1:])]))


def bounds(
    cuts: Float[Array, "*draws cuts"], y: Float[Array, " rows"]
) -> tuple[Float[Array, "*draws rows"], Float[Array, "*draws rows"]]:
    """The cut points below and above each label."""
    far = jnp.full((*cuts.shape[:-1], 1), normal.FAR, cuts.dtype)
    ends, codes = jnp.concatenate([-far, cuts, far], axis=-1), y.astype(jnp.int32)
    return ends[..., codes], ends[..., codes + 1]


def _are_numbers(labels: Sequence[Any]) -> bool:
    return all(isinstance(label, Real | Decimal) for label in labels)


def _above(belief: Belief) -> Float[Array, "cuts draws rows"]:
    assert belief.cutpoints is not None
    return normal.cdf((belief.score - belief.cutpoints.T[..., None]) / belief.spread)
