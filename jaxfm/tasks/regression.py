"""A real-valued target with normal noise."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Array, Float

from jaxfm.data.columns import column_tuple
from jaxfm.tasks import normal
from jaxfm.tasks.base import Pointwise
from jaxfm.tasks.belief import Belief, mixture_quantiles
from jaxfm.tasks.target import Target, numbers

_MOST_GRADES = 12


@dataclass(frozen=True)
class Regression(Pointwise):
    """y ~ N(score, 1 / noise precision).

    Attributes:
        noise_by: id columns whose ids each get a factor of their own on the noise precision.
        clip: bounds `(low, high)` on predictions, True for the training range, or False. By default only
            grades, such as star ratings, are clipped: at most 12 values, with ten times as many rows.
        standardise: False fits the target as it is, so that penalties, priors and weights are in its units.
    """

    noise_by: Hashable | Iterable[Hashable] = ()
    clip: bool | tuple[float, float] | None = None
    standardise: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "noise_by", column_tuple(self.noise_by))
        if self.clip is not None and not isinstance(self.clip, bool):
            if np.shape(self.clip) != (2,) or not self.clip[0] < self.clip[1]:
                raise ValueError(f"Regression(clip=) must be True, False or (low, high), not {self.clip!r}.")
            object.__setattr__(self, "clip", tuple(map(float, self.clip)))

    def learn_target(self, y: pa.Array, weight: Float[np.ndarray, " rows"], centre: bool) -> Target:
        values = numbers(y)
        shift = float(np.average(values, weights=weight)) if centre else 0.0
        largest = float(np.abs(values - shift).max())
        scale = largest * float(np.average(((values - shift) / (largest or 1)) ** 2, weights=weight)) ** 0.5
        if centre and values.min() == values.max():
            shift, scale = float(values[0]), 1e-6 * abs(float(values[0]))
        if not self.standardise:
            shift, scale = 0.0, 1.0
        clip = self.clip
        if clip is None:
            clip = 2 <= len(pc.unique(y)) <= min(_MOST_GRADES, float(weight.sum()) / 10)
        bounds = (values.min(), values.max()) if clip is True else clip
        return self.fixed_target(shift, scale or 1e-6, bounds or None)

    def fixed_target(
        self, shift: float = 0.0, scale: float = 1.0, bounds: tuple[float, float] | None = None
    ) -> Target:
        ends = bounds or (self.clip if isinstance(self.clip, tuple) else ())
        return Target(shift, scale, levels=tuple(map(float, ends)))

    def encode(self, y: pa.Array, target: Target) -> Float[np.ndarray, " rows"]:
        return (numbers(y) - target.shift) / target.scale

    def mean(self, belief: Belief) -> Float[Array, "draws rows"]:
        return _clipped(belief.score, belief)

    def log_likelihood(self, belief: Belief, y: Float[Array, " rows"]) -> Float[Array, "draws rows"]:
        return normal.log_density((y - belief.score) / belief.spread) - jnp.log(belief.spread)

    def quantiles(self, belief: Belief, shares: Float[Array, " shares"]) -> Float[Array, "shares rows"]:
        """Quantiles of a new observation."""
        return _clipped(mixture_quantiles(belief.score, belief.spread, shares, is_smooth=True), belief)

    def plain(self) -> "Regression":
        return Regression()

    def deviance(
        self, intercept: Float[Array, ""], score: Float[Array, " rows"], y: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        return (y - intercept - score) ** 2


def _clipped(values: Float[Array, "..."], belief: Belief) -> Float[Array, "..."]:
    return jnp.clip(values, *belief.levels) if len(belief.levels) else values
