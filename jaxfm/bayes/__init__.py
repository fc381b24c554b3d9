"""The Bayesian FM inside NumPyro."""

from jaxfm.solvers.numpyro_model import model, prior

__all__ = ["model", "prior"]
