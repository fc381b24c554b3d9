"""Tasks: what a target is, and how a score becomes a prediction, a loss and a metric."""

from jaxfm.tasks.base import Pointwise as Pointwise
from jaxfm.tasks.base import Task as Task
from jaxfm.tasks.binary import Binary as Binary
from jaxfm.tasks.ordinal import Ordinal as Ordinal
from jaxfm.tasks.ranking import Ranking as Ranking
from jaxfm.tasks.regression import Regression as Regression
