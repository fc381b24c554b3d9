"""Users whose attributes explain most of their ratings. Fits of one world share their compiled code."""

from functools import cache
from typing import NamedTuple

import numpy as np
import tiny

import jaxfm


class World(NamedTuple):
    users: dict  # the side table, whose last quarter have no training rows
    X: dict
    y: np.ndarray
    cold_X: dict
    cold_y: np.ndarray
    warm_X: dict
    warm_y: np.ndarray


@cache
def world(n_users=40, n_items=10, rows=(8, 8)):
    """Each user with training rows has from `rows[0]` to `rows[1]` of them."""
    rng, n_warm = np.random.default_rng(0), n_users * 3 // 4
    job, age = np.arange(n_users) % 3, rng.normal(size=n_users)
    bias, taste = np.array([job - 1, age]) * 0.8 + 0.25 * rng.normal(size=(2, n_users))
    quality, style = rng.normal(size=(2, n_items)) * [[0.4], [0.8]]
    names = np.array([f"{number:03}" for number in range(n_users)], object)

    def ratings(user):
        item = rng.integers(n_items, size=len(user))
        y = bias[user] + quality[item] + taste[user] * style[item] + 0.3 * rng.normal(size=len(user))
        return {"user": names[user], "item": np.char.add("i", item.astype(str))}, y

    trained = np.repeat(np.arange(n_warm), rng.integers(rows[0], rows[1] + 1, n_warm))
    users = {"user": names, "job": np.array(["cook", "nurse", "pilot"])[job], "age": 40 + 10 * age}
    cold, warm = np.resize(np.arange(n_warm, n_users), len(trained)), rng.integers(n_warm, size=len(trained))
    return World(users, *ratings(trained), *ratings(cold), *ratings(warm))


SMALL = world()


def fit(solver, data=SMALL, side=True, history="item", y=None, **options):
    user = jaxfm.Id(data.users if side is True else side, history)
    return tiny.fit(data.X, data.y if y is None else y, solver, columns={"user": user}, **options)


@cache
def fitted(solver):
    return fit(solver)


def rmse(fitted, X, y):
    return jaxfm.evaluate(fitted, X, y)["rmse"]


def reloaded(fitted, folder):
    jaxfm.save(fitted, folder / "model")
    return jaxfm.load(folder / "model")
