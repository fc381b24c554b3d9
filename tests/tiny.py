"""One small shape of data, so that the workflow's tests share compiled code."""

from functools import cache

import numpy as np

import jaxfm

SOLVERS = {
    "gibbs": jaxfm.Gibbs(warmup=20, draws=40),
    "als": jaxfm.ALS(sweeps=15),
    "sgd": jaxfm.SGD(epochs=20),
}
TASKS = {
    "regression": (jaxfm.Regression(), "rating"),
    "binary": (jaxfm.Binary(), "liked"),
    "ordinal": (jaxfm.Ordinal(), "stars"),
    "noise_by": (jaxfm.Regression(noise_by="user"), "rating"),
}


def simulate(n_rows, seed):
    """A table, and a target of each kind. Every seed draws from the same model."""
    truth, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    users, items = truth.normal(size=(2, 8)), truth.normal(size=(2, 6))
    user, item, price = rng.integers(8, size=n_rows), rng.integers(6, size=n_rows), rng.normal(size=n_rows)
    score = 0.5 * (users[0, user] + items[0, item] + price + users[1, user] * items[1, item])
    rating = score + 0.4 * rng.normal(size=n_rows)
    targets = {"score": score, "rating": rating, "liked": (rating > 0).astype(int)}
    targets["stars"] = 1 + np.digitize(rating, [-0.7, 0, 0.7])
    return {"user": user, "item": item, "price": price}, targets


X, Y = simulate(240, 0)
NEW_X, NEW_Y = simulate(240, 1)


def fit(X, y, solver="gibbs", **options):
    defaults = {"model": jaxfm.FM(rank=2), "categorical": ["user", "item"]}
    return jaxfm.fit(X, y, solver=SOLVERS.get(solver, solver), **defaults | options)


@cache
def fitted(solver, task="regression"):
    return fit(X, Y[TASKS[task][1]], solver, task=TASKS[task][0])


def take(table, rows):
    return {name: column[rows] for name, column in table.items()}
