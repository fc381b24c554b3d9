"""Models: each is a frozen value, a pytree of parameters, and a pure score.

Every pytree begins with a bias and two tables, `linear` and `factors`, that have a row for each feature.
"""

from jaxfm.models.deep import DeepFM, DeepFMParams, XDeepFM, XDeepFMParams
from jaxfm.models.ffm import FFM, FFMParams
from jaxfm.models.fm import FM, FMParams

Model = FM | FFM | DeepFM | XDeepFM
FieldParams = FFMParams | DeepFMParams | XDeepFMParams
Params = FMParams | FieldParams
