"""R-hat and effective sample size for many series at once.

Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization, folding, and localization".
"""

import numpy as np
from jaxtyping import Float, Shaped
from scipy.special import ndtri

Series = Float[np.ndarray, "chains draws n"]
# Each half of a chain needs two draws to have a variance.
LEAST_DRAWS = 4


def rhat(draws: Series) -> Float[np.ndarray, " n"]:
    """Rank-normalised split R-hat: the larger of the bulk's and the folded draws'.

    It is 1 for a constant, infinite for chains stuck at different values, and NaN under `LEAST_DRAWS`.
    """
    if draws.shape[1] < LEAST_DRAWS:
        return np.full(draws.shape[2], np.nan)
    halves = _split(np.asarray(draws, np.float64))
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    return np.maximum(_rhat(_normal_scores(halves)), _rhat(_normal_scores(folded)))


def effective_size(draws: Series) -> Float[np.ndarray, " n"]:
    """The lesser of the bulk and tail effective sample sizes, as overrelaxation inflates the bulk's.

    It is the number of draws for a constant, and NaN under `LEAST_DRAWS`.
    """
    if draws.shape[1] < LEAST_DRAWS:
        return np.full(draws.shape[2], np.nan)
    draws = np.asarray(draws, np.float64)
    halves = _split(draws)
    tails = [(halves <= end).astype(float) for end in np.quantile(draws, [0.05, 0.95], axis=(0, 1))]
    return np.min([_effective_size(part) for part in (_normal_scores(halves), *tails)], axis=0)


def _split(draws: Series) -> Float[np.ndarray, "2*chains half n"]:
    """Each half as a chain of its own, so that drift shows even in a single chain."""
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _normal_scores(draws: Series) -> Series:
    """The normal quantile of each draw's rank among all chains. Ties share their average rank."""
    # scipy.stats takes half a second to import, which only a diagnosis should pay.
    from scipy.stats import rankdata

    pooled = np.concatenate(draws)
    return ndtri((rankdata(pooled, axis=0) - 3 / 8) / (len(pooled) + 1 / 4)).reshape(draws.shape)


def _variances(draws: Series) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The variance within chains, W, and the estimate of the whole posterior's, var⁺."""
    # Without the first draw, a chain that never moves has a variance of exactly 0.
    within = (draws - draws[:, :1]).var(axis=1, ddof=1).mean(0)
    return within, within * (1 - 1 / draws.shape[1]) + draws.mean(1).var(axis=0, ddof=1)


def _is_constant(draws: Series) -> Shaped[np.ndarray, " n"]:
    return np.ptp(draws, axis=(0, 1)) == 0


def _rhat(draws: Series) -> Float[np.ndarray, " n"]:
    within, whole = _variances(draws)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(_is_constant(draws), 1.0, np.sqrt(whole / within))


def _effective_size(draws: Series) -> Float[np.ndarray, " n"]:
    """The number of draws over their autocorrelation time, by Geyer's initial monotone sequence."""
    chains, length, n = draws.shape
    size, is_constant = chains * length, _is_constant(draws)
    within, whole = _variances(draws)
    power = np.abs(np.fft.rfft(draws - draws.mean(1, keepdims=True), 2 * length, axis=1)) ** 2
    covariance = np.fft.irfft(power.mean(0), 2 * length, axis=0) / length
    correlation = 1 - (within - covariance) / np.where(is_constant, 1, whole)
    correlation[0] = 1

    n_pairs = max((length - 1) // 2, 1)
    pairs = correlation[: 2 * n_pairs].reshape(n_pairs, 2, n).sum(1)
    is_counted = np.logical_and.accumulate(pairs[:-1] > 0)
    time = 2 * (np.minimum.accumulate(pairs[:-1]) * is_counted).sum(0) - 1
    # The next even lag and the floor keep the estimate steady for antithetic chains.
    time += np.maximum(correlation[2 * is_counted.sum(0), np.arange(n)], 0)
    return np.where(is_constant, size, size / np.maximum(time, 1 / np.log10(size)))
