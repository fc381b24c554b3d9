"""Solvers: each turns a prepared problem into parameters."""

from jaxfm.solvers.als import ALS as ALS
from jaxfm.solvers.base import Solver as Solver
from jaxfm.solvers.gibbs import Gibbs as Gibbs
from jaxfm.solvers.nuts import NUTS as NUTS
from jaxfm.solvers.sgd import SGD as SGD
