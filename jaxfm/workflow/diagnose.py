"""Whether a sampler has converged, judged on predictions and noise, since factors are not identified."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfm.data.encoder import design
from jaxfm.workflow.beliefs import batches, summarise
from jaxfm.workflow.convergence import LEAST_DRAWS, effective_size, rhat
from jaxfm.workflow.fitted import Fitted, check_posterior
from jaxfm.workflow.predict import probe_scores, scores

# The worst of hundreds of estimates looks bad by chance, so a share of them may miss the limits.
MOST_RHAT, LEAST_ESS, ALLOWED_SHARE = 1.1, 20, 0.05
# Chance does not explain even one estimate above this.
STUCK_RHAT = 1.5
_CHUNK = 2**21  # draws diagnosed at a time


@dataclass(frozen=True, eq=False)
class Mixing:
    """R-hat and the effective sample size of each series of one quantity."""

    rhat: Float[np.ndarray, " series"]
    ess: Float[np.ndarray, " series"]

    @property
    def share_poor(self) -> float:
        return float(np.mean((self.rhat > MOST_RHAT) | (self.ess < LEAST_ESS)))

    @property
    def is_poor(self) -> bool:
        return self.share_poor > ALLOWED_SHARE or bool(self.rhat.max() > STUCK_RHAT)


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Print it for a verdict and advice.

    Attributes:
        quantities: "predictions", and where the model has them "noise" and "cutpoint_gaps".
        draws: the kept draws in each chain.
        divergences: how many kept draws of NUTS diverged.
    """

    quantities: Mapping[str, Mixing]
    chains: int
    draws: int
    divergences: int = 0
    is_thinned: bool = False

    @property
    def max_rhat(self) -> float:
        return float(max(mixing.rhat.max() for mixing in self.quantities.values()))

    @property
    def min_ess(self) -> float:
        return float(min(mixing.ess.min() for mixing in self.quantities.values()))

    @property
    def converged(self) -> bool:
        """Whether the predictions mixed, without divergences. Slow noise alone does not count against it."""
        return not (self.quantities["predictions"].is_poor or self.divergences)

    def __repr__(self) -> str:
        heading = f"{self.chains} chain{'s' * (self.chains > 1)} of {self.draws:,} draws"
        lines = [f"{heading:<26}R-hat median    max    ESS median    min"]
        for name, mixing in self.quantities.items():
            label = name.replace("_", " ") + f" ({len(mixing.rhat):,})" * (len(mixing.rhat) > 1)
            lines.append(
                f"{label:<26}{np.median(mixing.rhat):12.3f}{mixing.rhat.max():7.3f}"
                f"{np.median(mixing.ess):14,.0f}{mixing.ess.min():7,.0f}{'  poor' * mixing.is_poor}"
            )
        return "\n".join(lines + [textwrap.fill(sentences, 100) for sentences in self._advice()])

    def _advice(self) -> list[str]:
        predictions, advice = self.quantities["predictions"], []
        more = "draws and max_bytes" if self.is_thinned else f"draws to {max(4 * self.draws, 200)}"
        slow = [name.replace("_", " ") for name, mixing in self.quantities.items() if mixing.is_poor]
        if predictions.is_poor:
            count = round(predictions.share_poor * len(predictions.rhat))
            advice.append(
                f"The predictions have not converged: {count:,} of {len(predictions.rhat):,} have an R-hat "
                f"above {MOST_RHAT} or fewer than {LEAST_ESS} effective draws. Raise the solver's {more}, "
                "and its warmup too if jaxfm.plot.traces shows a drift."
            )
        elif slow:
            advice.append(
                f"The predictions have mixed well, but not the {' or the '.join(slow)}. That hardly moves a "
                "mean prediction, but it makes the widths of intervals and the odds of labels less exact. "
                f"If those matter, raise the solver's {more}."
            )
        elif not self.divergences:
            advice.append("No sign of poor mixing.")
        if self.divergences:
            advice.append(
                f"NUTS diverged in {self.divergences:,} of {self.chains * self.draws:,} draws, which may "
                "bias them. Raise NUTS(target_accept=), or use Gibbs."
            )
        if self.chains == 1:
            advice.append("One chain cannot show whether another would settle elsewhere: chains=4 can.")
        return advice


def diagnose(fitted: Fitted, X: Any = None) -> Diagnosis:
    """Rank-normalised split R-hat and effective sample sizes of the predictions and the noise.

    Args:
        fitted: a posterior, from `Gibbs` or `NUTS`.
        X: the rows whose predictions are judged; by default 256 of the training rows.
    """
    series = monitored(fitted, X, "diagnose")
    draws = series["predictions"].shape[1]
    if draws < LEAST_DRAWS:
        raise ValueError(
            f"diagnose needs {LEAST_DRAWS} draws a chain, not {draws}: raise the solver's draws or max_bytes."
        )
    return Diagnosis(
        {name: _mixing(values) for name, values in series.items()},
        fitted.chains,
        draws,
        int(np.sum(fitted.trace.get("diverging", 0))),
        draws < getattr(fitted.solver, "draws", draws),
    )


def monitored(fitted: Fitted, X: Any, function: str) -> dict[str, Float[np.ndarray, "chains draws series"]]:
    """The draws of what is identified: scores, the noise's standard deviation and gaps between cut points."""
    check_posterior(fitted, function)
    if X is not None:
        matrix = design(fitted.encoder, X)
        if not matrix.shape[0]:
            raise ValueError("X has no rows.")
        score = summarise(fitted, batches(fitted, matrix), scores)
    elif (score := probe_scores(fitted)) is None:
        raise ValueError(f"{function} needs rows X here, as from_params saw no training rows.")
    if "cutpoints" in fitted.hyper:
        cuts = np.asarray(fitted.hyper["cutpoints"], np.float64)
        # Scores and cut points drift together, and only their difference means anything.
        series = {"predictions": score - cuts.mean(1, keepdims=True), "cutpoint_gaps": np.diff(cuts)}
    else:
        series = {"predictions": fitted.units.restore(score)}
    if "noise_precision" in fitted.hyper:
        precision = np.asarray(fitted.hyper["noise_precision"], np.float64)
        series["noise"] = fitted.units.scale / np.sqrt(precision[:, None])
    return {name: by_chain(fitted, values) for name, values in series.items() if values.size}


def by_chain(
    fitted: Fitted, values: Float[np.ndarray, "all *shape"]
) -> Float[np.ndarray, "chains draws *shape"]:
    return values.reshape(fitted.chains, len(values) // fitted.chains, *values.shape[1:])


def _mixing(series: Float[np.ndarray, "chains draws series"]) -> Mixing:
    parts = np.array_split(series, series.size // _CHUNK + 1, axis=2)
    return Mixing(*(np.concatenate([figure(part) for part in parts]) for figure in (rhat, effective_size)))
