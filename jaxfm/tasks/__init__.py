"""Tasks: what a target is, and how a score becomes a prediction, a loss and a metric."""

from jaxfm.tasks.binary import Binary
from jaxfm.tasks.ordinal import Ordinal
from jaxfm.tasks.ranking import Ranking
from jaxfm.tasks.regression import Regression

Pointwise = Regression | Binary | Ordinal  # those in which a row has a likelihood of its own
Task = Pointwise | Ranking


def plain(task: Task) -> Task:
    """The task without the settings that compiled code need not tell apart."""
    if isinstance(task, Ranking):
        return Ranking(group=0, loss=task.loss) if task.item is None else Ranking(item=0, loss=task.loss)
    return task if isinstance(task, Binary) else type(task)()
