"""How long jaxfm runs in each row. Apart from the rank, nothing else departs from its defaults."""

from jaxfm import ALS, SGD, Gibbs

ML_1M = Gibbs(warmup=8, draws=22)
ML_1M_AGAINST_SMURFF = Gibbs(warmup=8, draws=22)
FRAPPE = Gibbs(warmup=15, draws=25)
ML_100K = Gibbs(warmup=8, draws=32)
ML_1M_SGD = SGD()
ML_1M_ALS = ALS()
# For intervals, `noise_by` and effective draws. myFM's chain is cut at the same places.
ML_1M_POSTERIOR = Gibbs(warmup=50, draws=100)
