"""The loss on held-out rows while a fit runs."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxfm.solvers.problem import Draw, Problem, checksum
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
    """`blank` is the fit without its draws, and `spared` are training rows that it holds out.

    `as_fitted` takes one draw. Each process judges its own rows, and all get the figure over all of them.
    """
    if validation is None and spared is None:
        return None
    if not isinstance(blank.task, Ranking):
        rows = spared or labelled_rows(blank, *validation)
        return Judge("validation_loss", 1, _MeanLoss(as_fitted, problem, *rows), _checksum(rows))
    held_out = trial(blank, *validation, None)  # type: ignore[call-arg]
    if isinstance(held_out, Trial) and problem.choices:
        held_out = without_seen(blank, held_out, problem.choices)
    share = held_out.queries.shape[0] if isinstance(held_out, Trial) else 1
    share /= problem.total(share)

    def ndcg(draw: Draw, is_kept: bool) -> float:
        return float(problem.total(share * held_out.figures(as_fitted(draw), 10)["ndcg"]))

    return Judge("validation_ndcg", -1, ndcg, _checksum(held_out))


def _checksum(rows: tuple) -> int:
    matrices = [(part.indptr, part.indices, part.data) for part in rows if isinstance(part, csr_array)]
    return checksum(*chain(*matrices), *(part for part in rows if isinstance(part, np.ndarray)))


class _MeanLoss:
    """The validation loss of the average of the kept draws so far, or before those of the latest one."""

    def __init__(
        self,
        as_fitted: Callable[[Draw], Fitted],
        problem: Problem,
        matrix: csr_array,
        y: Float[np.ndarray, " rows"],
        weight: Float[np.ndarray, " rows"] | None = None,
    ) -> None:
        self.as_fitted, self.problem, self.matrix, self.y = as_fitted, problem, matrix, y
        weight = np.ones(len(y)) if weight is None else weight
        self.share = weight / problem.total(weight.sum())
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
        self.loss = float(self.problem.total((self.share * losses).sum()))
        self.n_kept += is_kept
        return self.loss
