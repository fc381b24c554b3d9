"""Models: each is a frozen value, a pytree of parameters, and a pure score."""

from jaxfm.models.base import Model as Model
from jaxfm.models.base import Params as Params
from jaxfm.models.deep import DeepFM as DeepFM
from jaxfm.models.deep import DeepFMParams as DeepFMParams
from jaxfm.models.deep import XDeepFM as XDeepFM
from jaxfm.models.deep import XDeepFMParams as XDeepFMParams
from jaxfm.models.ffm import FFM as FFM
from jaxfm.models.ffm import FFMParams as FFMParams
from jaxfm.models.fm import FM as FM
from jaxfm.models.fm import FMParams as FMParams
