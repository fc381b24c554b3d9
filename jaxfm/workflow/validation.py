"""The loss on held-out rows while a fit runs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxfm.solvers.problem import Draw, Problem
from jaxfm.tasks import Ranking, Regression
from jaxfm.workflow.beliefs import Batch, batches, summarise
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.inputs import labelled_rows
from jaxfm.workflow.loop import Judge
from jaxfm.workflow.predict import fit_of_rows
from jaxfm.workflow.ranked import Trial, trial, without_seen


def judge_of(
    blank: Fitted, problem: Problem, as_fitted: Callable[[Draw], Fitted], validation: Any, spared: Any
) -> Judge | None:
    """`blank` is the fit without its draws, and `spared` are training rows that it holds out."""

    def one_draw(draw: Draw) -> Fitted:
        return as_fitted(jax.tree.map(lambda part: np.asarray(part)[None], draw))

    if validation is None:
        return spared and Judge("validation_loss", 1, _MeanLoss(one_draw, *spared))
    X, y = validation
    if not isinstance(blank.task, Ranking):
        return Judge("validation_loss", 1, _MeanLoss(one_draw, *labelled_rows(blank, X, y)))
    held_out = trial(blank, X, y, None)
    if isinstance(held_out, Trial) and problem.choices:
        held_out = without_seen(blank, held_out, problem.choices)
    return Judge("validation_ndcg", -1, lambda draw, _: held_out.figures(one_draw(draw), 10)["ndcg"])


class _MeanLoss:
    """The validation loss of the average of the kept draws so far, or before those of the latest one."""

    def __init__(
        self,
        as_fitted: Callable[[Draw], Fitted],
        matrix: csr_array,
        y: Float[np.ndarray, " rows"],
        weight: Float[np.ndarray, " rows"] | None = None,
    ) -> None:
        self.as_fitted, self.matrix, self.y, self.weight = as_fitted, matrix, y, weight
        self.batches: list[Batch] = []
        self.total, self.n_kept, self.loss = np.zeros(0), 0, np.nan

    def __call__(self, draw: Draw, is_kept: bool) -> float:
        if self.n_kept and not is_kept:
            return self.loss
        fitted = self.as_fitted(draw)
        self.batches = self.batches or batches(fitted, self.matrix, self.y)
        found = summarise(fitted, self.batches, fit_of_rows).astype(np.float64)
        count = self.n_kept + 1
        if isinstance(fitted.task, Regression):
            self.total = self.total + found if self.n_kept else found
            losses = (self.total / count - self.y) ** 2 * fitted.units.scale**2
        else:
            self.total = np.logaddexp(self.total, found) if self.n_kept else found
            losses = np.log(count) - self.total
        self.loss = float(np.average(losses, weights=self.weight))
        self.n_kept += is_kept
        return self.loss
