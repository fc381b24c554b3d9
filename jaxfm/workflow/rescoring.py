"""Predict the same rows under one draw after another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfm.data.encoder import design
from jaxfm.io.libsvm import stacked_rows
from jaxfm.workflow.beliefs import batches, summarise
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.scoring import mean


class Rescorer:
    """The rows of several inputs, one after another, encoded and packed once."""

    def __init__(self, fitted: Fitted, inputs: Sequence[Any]) -> None:
        self.batches = batches(fitted, stacked_rows([design(fitted.encoder, X) for X in inputs]))

    def __call__(self, fitted: Fitted) -> Float[np.ndarray, " rows"]:
        """What `predict` gives for other draws of the same fit."""
        return fitted.units.restore(summarise(fitted, self.batches, mean))
