"""A small table with known interactions. Fits of it at one rank share their compiled code."""

import numpy as np

import jaxfm

MODEL = jaxfm.FM(rank=2)


def ratings(seed=0, rows=250, noise=0.3):
    """The table, a noisy target, and the truth."""
    rng, truths = np.random.default_rng(seed), np.random.default_rng(99)
    user, item = rng.integers(0, 12, rows), rng.integers(0, 8, rows)
    truth = truths.normal(size=(12, 2)) @ truths.normal(size=(2, 8)) + 0.5 * truths.normal(size=8)
    table = {"user": [f"u{number}" for number in user], "item": [f"i{number}" for number in item]}
    return table, truth[user, item] + noise * rng.normal(size=rows), truth[user, item]


def rmse(one, other):
    return np.sqrt(np.mean((one - other) ** 2))
