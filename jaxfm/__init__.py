"""Factorization machines in JAX.

Names load on first use, because importing JAX takes a second that `jaxfm --help` should not pay.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_NAMES = {
    "data.columns": ("Id", "Number", "Tokens"),
    "data.encoder": ("Encoder", "encode", "encoder"),
    "data.rows": ("Rows",),
    "models": ("DeepFM", "DeepFMParams", "FFM", "FFMParams", "XDeepFM", "XDeepFMParams"),
    "models.core": ("init", "score"),
    "models.fm": ("FM", "FMParams", "Prior"),
    "models.polynomial": ("from_polynomial", "to_polynomial"),
    "solvers": ("ALS", "Gibbs", "NUTS", "SGD"),
    "solvers.l2": ("L2",),
    "tasks": ("Binary", "Ordinal", "Ranking", "Regression"),
    "workflow.diagnose": ("diagnose",),
    "workflow.export": ("to_params",),
    "workflow.fit": ("fit",),
    "workflow.fitted": ("Fitted",),
    "workflow.outside": ("from_params",),
    "workflow.interactions": ("interactions",),
    "workflow.predict": ("evaluate", "interval", "predict", "predict_draws", "probabilities"),
    "workflow.recommend": ("recommend", "similar"),
    "workflow.storage": ("load", "save"),
    "workflow.update": ("update",),
}
_SUBMODULES = ("bayes", "io", "plot", "sklearn")
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from jaxfm import bayes as bayes
    from jaxfm import io as io
    from jaxfm import plot as plot
    from jaxfm import sklearn as sklearn
    from jaxfm.data.columns import Id as Id
    from jaxfm.data.columns import Number as Number
    from jaxfm.data.columns import Tokens as Tokens
    from jaxfm.data.encoder import Encoder as Encoder
    from jaxfm.data.encoder import encode as encode
    from jaxfm.data.encoder import encoder as encoder
    from jaxfm.data.rows import Rows as Rows
    from jaxfm.models import FFM as FFM
    from jaxfm.models import DeepFM as DeepFM
    from jaxfm.models import DeepFMParams as DeepFMParams
    from jaxfm.models import FFMParams as FFMParams
    from jaxfm.models import XDeepFM as XDeepFM
    from jaxfm.models import XDeepFMParams as XDeepFMParams
    from jaxfm.models.core import init as init
    from jaxfm.models.core import score as score
    from jaxfm.models.fm import FM as FM
    from jaxfm.models.fm import FMParams as FMParams
    from jaxfm.models.fm import Prior as Prior
    from jaxfm.models.polynomial import from_polynomial as from_polynomial
    from jaxfm.models.polynomial import to_polynomial as to_polynomial
    from jaxfm.solvers import ALS as ALS
    from jaxfm.solvers import NUTS as NUTS
    from jaxfm.solvers import SGD as SGD
    from jaxfm.solvers import Gibbs as Gibbs
    from jaxfm.solvers.l2 import L2 as L2
    from jaxfm.tasks import Binary as Binary
    from jaxfm.tasks import Ordinal as Ordinal
    from jaxfm.tasks import Ranking as Ranking
    from jaxfm.tasks import Regression as Regression
    from jaxfm.workflow.diagnose import diagnose as diagnose
    from jaxfm.workflow.export import to_params as to_params
    from jaxfm.workflow.fit import fit as fit
    from jaxfm.workflow.fitted import Fitted as Fitted
    from jaxfm.workflow.interactions import interactions as interactions
    from jaxfm.workflow.outside import from_params as from_params
    from jaxfm.workflow.predict import evaluate as evaluate
    from jaxfm.workflow.predict import interval as interval
    from jaxfm.workflow.predict import predict as predict
    from jaxfm.workflow.predict import predict_draws as predict_draws
    from jaxfm.workflow.predict import probabilities as probabilities
    from jaxfm.workflow.recommend import recommend as recommend
    from jaxfm.workflow.recommend import similar as similar
    from jaxfm.workflow.storage import load as load
    from jaxfm.workflow.storage import save as save
    from jaxfm.workflow.update import update as update
else:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"jaxfm.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxfm' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"jaxfm.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]
