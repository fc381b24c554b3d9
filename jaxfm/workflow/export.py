"""A point estimate as plain parameters, for the pure core and for other programs."""

import numpy as np

from jaxfm.models.fm import FMParams
from jaxfm.tasks import Ordinal
from jaxfm.workflow.fitted import Fitted, check_plain


def to_params(fitted: Fitted) -> FMParams:
    """An FM's point estimate as NumPy arrays whose score is in the target's units, before any link or clip.

    The features are those of `fitted.encoder`, scaled as `encode` scales them. One that had no training rows
    gets its field's average, as in `predict`.
    """
    check_plain(fitted, "to_params")
    if fitted.is_posterior or isinstance(fitted.task, Ordinal):
        raise ValueError("to_params needs a point estimate without cut points. Draws are in fitted.params.")
    encoder, units = fitted.encoder, fitted.units
    columns = np.where(encoder.seen, np.arange(encoder.n_features), encoder.n_features + encoder.fields)
    theta = fitted.weights_of(columns)[0]
    bias = np.array(units.shift + units.scale * float(fitted.params.bias[0]), np.float32)
    return FMParams._make((bias, units.scale * theta[:, 0], units.scale**0.5 * theta[:, 1:-1]))
