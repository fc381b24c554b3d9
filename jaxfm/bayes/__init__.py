"""The Bayesian FM inside NumPyro and ArviZ."""

from jaxfm.bayes.arviz import to_arviz
from jaxfm.bayes.kernel import GibbsKernel
from jaxfm.solvers.numpyro_model import model, prior

__all__ = ["GibbsKernel", "model", "prior", "to_arviz"]
