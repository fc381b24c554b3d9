"""Tasks: what a target is, and how a score becomes a prediction, a loss and a metric."""

from jaxfm.tasks.binary import Binary
from jaxfm.tasks.ordinal import Ordinal
from jaxfm.tasks.regression import Regression

Task = Regression | Binary | Ordinal
