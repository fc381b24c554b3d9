"""When a fit that is judged on held-out rows stops."""

import math
from typing import Any, NamedTuple

from jaxfm.tasks import Ranking, Task

_RANKING_PATIENCE = 3


class Stopping(NamedTuple):
    """A setback is a step without a gain. None counts while the solver is still settling."""

    best: float = math.inf
    best_step: int = 0
    setbacks: tuple[int, ...] = ()
    is_settling: bool = True

    def after(self, step: int, loss: float, is_settling: bool) -> "Stopping":
        best, best_step = min((self.best, self.best_step), (loss, step))
        is_settling = self.is_settling and is_settling
        is_setback = step > best_step and not is_settling
        return Stopping(best, best_step, (*self.setbacks, *[step] * is_setback), is_settling)

    def is_over(self, patience: int) -> bool:
        # Each setback cuts the steps, so after many of them nothing moves any more.
        since_best = sum(step > self.best_step for step in self.setbacks)
        return since_best >= patience or len(self.setbacks) >= 2 * patience


def patience_of(solver: Any, task: Task) -> int | None:
    """The steps without a gain on validation rows after which a fit stops, and keeps its best."""
    return getattr(solver, "patience", _RANKING_PATIENCE if isinstance(task, Ranking) else None)
