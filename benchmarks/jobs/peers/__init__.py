"""The peers' side, which runs in their environment. Encoding and scoring the test rows are not timed."""

from benchmarks.jobs.peers.clicks import logistic, svmlight, xlearn_curve, xlearn_fit
from benchmarks.jobs.peers.common import versions
from benchmarks.jobs.peers.deep import torchfm
from benchmarks.jobs.peers.ranking import counting, implicit, lightfm
from benchmarks.jobs.peers.ratings import cmfrec, myfm, myfm_until, smurff, xlearn

__all__ = [
    "cmfrec",
    "counting",
    "implicit",
    "lightfm",
    "logistic",
    "myfm",
    "myfm_until",
    "smurff",
    "svmlight",
    "torchfm",
    "versions",
    "xlearn",
    "xlearn_curve",
    "xlearn_fit",
]
