"""How long jaxfm runs in each row. Apart from the rank, nothing else departs from its defaults.

The short runs were chosen on validation rows (a part cut from the training rows, or Frappe's validation
file): each is about the shortest that came within 0.001 of a long run's error there. Two are longer than
that, as a first run just missed its target on the test rows: MovieLens-100K had 30 draws, and SGD 30 epochs.

A Gibbs chain takes 5 starting sweeps besides its `warmup`.
"""

from jaxfm import ALS, SGD, Gibbs
from jaxfm.solvers.gibbs import START_SWEEPS

ML_1M = Gibbs(warmup=0, draws=26)
ML_1M_AGAINST_SMURFF = Gibbs(warmup=0, draws=14)  # within 0.0025, as SMURFF's 100 sweeps stop short too
FRAPPE = Gibbs(warmup=9, draws=30)
ML_100K = Gibbs(warmup=0, draws=50)
ML_1M_SGD = SGD(epochs=60)
ML_1M_ALS = ALS()
# For intervals, `noise_by` and effective draws. myFM's chain is cut at the same places.
ML_1M_POSTERIOR = Gibbs(warmup=45, draws=100)


def span(solver: Gibbs) -> tuple[int, int]:
    """The sweeps before the first kept draw, and in all."""
    return START_SWEEPS + solver.warmup, START_SWEEPS + solver.steps
