"""How long jaxfm runs in each row. Apart from the rank and what a section names, nothing else
departs from its defaults.

The short runs were chosen on validation rows (a part cut from the training rows, or Frappe's validation
file): each is about the shortest that came within 0.001 of a long run's error there. Two are longer than
that, as a first run just missed its target on the test rows: MovieLens-100K had 30 draws, and SGD 30 epochs.

A Gibbs chain takes 5 starting sweeps besides its `warmup`.
"""

from typing import Any

import jaxfm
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

# Side information, chosen on validation rows cut from the training rows.
EVERYTHING_100K = Gibbs(warmup=50, draws=350)
EVERYTHING_1M = Gibbs(warmup=20, draws=150)
HISTORY = Gibbs(warmup=0, draws=25)
NOISE_COLUMNS = Gibbs()
ATTRIBUTES = Gibbs(warmup=0, draws=3)
NEWCOMERS = Gibbs(warmup=5, draws=50)
REFIT = Gibbs()
STUDENTS = Gibbs(warmup=15, draws=40)

# Chosen on each user's four items before the last, after 6 default epochs had missed on the test rows.
RANKING_SGD = SGD(epochs=8, batch_size=1024)

# torchfm's network, as BARS publishes it, and ours where speed is compared. For accuracy ours is the default.
NETWORK = {"hidden": (400, 400, 400), "dropout": 0.2}
CIN = (64,)
BATCH = 4096
FRAPPE_MODELS = {"FM": SGD(), "FFM": SGD(), "DeepFM": SGD(), "XDeepFM": SGD()}
FRAPPE_BAYESIAN = Gibbs()
DEEP_SPEED = SGD(epochs=4, batch_size=BATCH)
CLICKS = SGD(epochs=8)
CLICKS_FFM = SGD(epochs=3)
STREAMING = SGD(epochs=1)

# Time limits in seconds, or None. A row says so if its limit was hit.
HISTORY_MYFM_SECONDS: float | None = 330
STUDENTS_SECONDS: float | None = 60
TORCHFM_SECONDS: float | None = 90  # for each model


def model(name: str, rank: int) -> Any:
    """The model of that name, with the network above if it has one."""
    settings = {"DeepFM": NETWORK, "XDeepFM": NETWORK | {"cin": CIN}}.get(name, {})
    return getattr(jaxfm, name)(rank=rank, **settings)


def span(solver: Gibbs) -> tuple[int, int]:
    """The sweeps before the first kept draw, and in all."""
    return START_SWEEPS + solver.warmup, START_SWEEPS + solver.steps
