"""How amounts are brought to a size near 1."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfm.data.columns import Scale

Weights = Float[np.ndarray, " rows"] | None

# In median deviations from the median. The 99th percentile is at 3.4 for a normal distribution,
# 8.1 for an exponential one and 15 for a standard log-normal one.
_HEAVY_TAIL = 10.1
_OUTLIER = 40.1
# The root mean square of a sparse column's non-zeros over their geometric mean.
_HEAVY_SPARSE_TAIL = 3.0
# Where scaled values are clipped: beyond the training range by this factor, and no sooner than these.
_HEADROOM = 1.5
_LEAST_LIMIT = 6.0
_SPARSE_LIMIT = 12.0


class Scaling(NamedTuple):
    """x ↦ clip((u − mean) / deviation, ±limit), with u = (x − origin) / unit, or its signed log1p.

    Each part is one number, or an array with a number for each amount.
    """

    origin: Any = 0.0
    unit: Any = 1.0
    log: Any = 0.0
    mean: Any = 0.0
    deviation: Any = 1.0
    limit: Any = np.inf

    def apply(self, amounts: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        with np.errstate(over="ignore"):
            units = (amounts.astype(np.float64, copy=False) - self.origin) / self.unit
            if np.count_nonzero(self.log):
                units = np.where(self.log, np.copysign(np.log1p(np.abs(units)), units), units)
            return np.minimum(np.maximum((units - self.mean) / self.deviation, -self.limit), self.limit)

    def moves_zero(self) -> Any:
        return (self.origin != 0) | (self.mean != 0)

    def describe(self) -> str:
        if self[:5] == Scaling()[:5]:
            return "not scaled"
        return ("log, then " if self.log else "") + ("standardised" if self.moves_zero() else "scaled")


def unscaled(scale: Scale) -> Scaling:
    """For 0/1 and empty columns, where only a wild value in new rows needs taming."""
    return Scaling(limit=_SPARSE_LIMIT if scale else np.inf)


def fit_scaling(amounts: Float[np.ndarray, " rows"], weights: Weights, scale: Scale) -> Scaling:
    """The scaling of one column, in which NaN is a gap."""
    amounts, weights = _subset(amounts, weights, ~np.isnan(amounts))
    non_zero = amounts != 0
    if not scale or (amounts[non_zero] == 1).all():
        return unscaled(scale)
    if np.average(non_zero, weights=weights) > 0.5:
        return _fit_centred(amounts, weights, scale)
    amounts, weights = _subset(amounts, weights, non_zero)
    return Scaling(*fit_sparse_scalings(amounts, np.zeros(len(amounts), int), weights, scale)[0].tolist())


def fit_sparse_scalings(
    amounts: Float[np.ndarray, " entries"],
    column: Int[np.ndarray, " entries"],
    weights: Weights,
    scale: Scale,
) -> Float[np.ndarray, "columns 6"]:
    """Scalings that keep 0 at 0, from the non-zeros of many columns at once."""
    totals = np.bincount(column, weights)

    def mean(values: Float[np.ndarray, " entries"]) -> Float[np.ndarray, " columns"]:
        return np.bincount(column, values if weights is None else values * weights) / totals

    sizes = np.abs(amounts, dtype=np.float64)
    unit = np.ones(len(totals)) if scale == "log" else np.exp(mean(np.log(sizes)))
    with np.errstate(over="ignore"):
        sizes /= unit[column]
        heavy = mean(sizes**2) > _HEAVY_SPARSE_TAIL**2
    log = heavy if scale == "auto" else np.full(len(totals), scale == "log")
    sizes = np.where(log[column], np.log1p(sizes), sizes)
    limit = np.inf if scale == "standard" else _SPARSE_LIMIT
    scaling = Scaling(unit=unit, log=log, deviation=np.sqrt(mean(sizes**2)), limit=limit)
    return np.column_stack(np.broadcast_arrays(*scaling))


def _fit_centred(amounts: Float[np.ndarray, " rows"], weights: Weights, scale: Scale) -> Scaling:
    if amounts.min() == amounts.max():
        return Scaling(origin=float(amounts[0]), unit=abs(float(amounts[0])), limit=_LEAST_LIMIT)
    shape = Scaling(log=1.0) if scale == "log" else _fit_shape(amounts, weights, may_compress=scale == "auto")
    units = shape.apply(amounts)
    if scale == "auto":
        low, median, high = _quantiles(units, weights, 0.05, 0.5, 0.95)
        fence = max(_OUTLIER * _spread(units, weights, median), 2 * (high - low))
        units, weights = _subset(units, weights, np.abs(units - median) <= fence)
    mean = np.average(units, weights=weights)
    deviation = np.sqrt(np.average((units - mean) ** 2, weights=weights)) or 1.0
    limit = max(_LEAST_LIMIT, _HEADROOM * np.abs(units - mean).max() / deviation)
    return Scaling(*map(float, shape._replace(mean=mean, deviation=deviation, limit=limit)))


def _fit_shape(amounts: Float[np.ndarray, " rows"], weights: Weights, may_compress: bool) -> Scaling:
    """Linear for an ordinary column. With one heavy tail, the logarithm starts from the other end."""
    low, median, high = _quantiles(amounts, weights, 0.01, 0.5, 0.99)
    spread = _spread(amounts, weights, median)
    heavy_below = median - low > _HEAVY_TAIL * spread
    heavy_above = high - median > _HEAVY_TAIL * spread
    if not (may_compress and (heavy_below or heavy_above)):
        return Scaling(origin=median, unit=spread)
    if heavy_below and heavy_above:
        return Scaling(origin=median, unit=2 * spread, log=1.0)
    origin = low if heavy_above else high
    return Scaling(origin=origin, unit=_spread(amounts, weights, origin, level=0.1), log=1.0)


def _spread(
    amounts: Float[np.ndarray, " rows"], weights: Weights, centre: float, level: float = 0.5
) -> float:
    """A quantile of the distances from the centre, without the ties, so that it is never 0."""
    distances, weights = _subset(np.abs(amounts - centre), weights, amounts != centre)
    return _quantiles(distances, weights, level)[0] if len(distances) else 1.0


def _quantiles(amounts: Float[np.ndarray, " rows"], weights: Weights, *levels: float) -> list[float]:
    # The nudge keeps a level off the steps of the distribution, where rounding would pick the side.
    return np.quantile(amounts, np.array(levels) - 1e-10, weights=weights, method="inverted_cdf").tolist()


def _subset(amounts: np.ndarray, weights: Weights, kept: np.ndarray) -> tuple[np.ndarray, Weights]:
    return amounts[kept], None if weights is None else weights[kept]
