"""One small click log, so that the tests of ranking share compiled code. Each user favours one genre."""

from functools import cache

import numpy as np

import jaxfm

N_USERS, N_ITEMS, N_GENRES = 60, 30, 3
SOLVERS = {"squared": jaxfm.ALS(12), "softmax": jaxfm.SGD(epochs=30), "bpr": jaxfm.SGD(epochs=30)}


def simulate():
    """Six training clicks for each user, and a seventh that is held out."""
    rng, users = np.random.default_rng(0), np.arange(N_USERS)
    liking = 5 * (users[:, None] % N_GENRES == np.arange(N_ITEMS) % N_GENRES)
    items = rng.permuted(np.argsort(-liking - rng.gumbel(size=liking.shape))[:, :7], axis=1)
    return {"user": users.repeat(6), "item": items[:, :6].ravel()}, {"user": users, "item": items[:, 6]}


TRAIN, TEST = simulate()
USERS = {"user": np.arange(N_USERS)}


def genre(items):
    return np.array(["jazz", "folk", "punk"])[np.asarray(items) % N_GENRES]


def fit(X=TRAIN, y=None, loss="squared", **options):
    defaults = {
        "model": jaxfm.FM(rank=3),
        "task": jaxfm.Ranking(item="item", loss=loss),
        "solver": SOLVERS[loss],
        "categorical": ["user"],
    }
    return jaxfm.fit(X, y, **defaults | options)


@cache
def fitted(loss):
    return fit(loss=loss)


def share_in_genre(model, users=USERS["user"], k=3, **options):
    items = jaxfm.recommend(model, {"user": users}, k=k, **options)[0]
    return np.mean(items % N_GENRES == np.asarray(users)[:, None] % N_GENRES)
