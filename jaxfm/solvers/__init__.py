"""Solvers: each turns a prepared problem into parameters."""

from jaxfm.solvers.als import ALS
from jaxfm.solvers.gibbs import Gibbs
from jaxfm.solvers.nuts import NUTS
from jaxfm.solvers.sgd import SGD

Solver = Gibbs | NUTS | ALS | SGD
