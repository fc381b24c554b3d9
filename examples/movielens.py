"""Predict MovieLens ratings with nothing tuned, then save the model and use it again.

python examples/movielens.py path/to/ml-100k    # or ml-1m
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxfm

folder = Path(sys.argv[1])
files = [folder / name for name in ("u.data", "ratings.dat", "u1.base", "ratings.csv.gz")]
path = next((file for file in files if file.exists()), files[0])
ratings = jaxfm.io.read(path, header=".csv" in path.suffixes)
ratings = ratings.select([0, 1, 2]).rename_columns(["user", "item", "rating"])

held_out = np.random.default_rng(0).random(len(ratings)) < 0.1
train, test = ratings.filter(~held_out), ratings.filter(held_out)

# The ids are whole numbers, so say that they are labels and not amounts.
fitted = jaxfm.fit(train, "rating", categorical=["user", "item"])
print(fitted)
print(f"test RMSE {jaxfm.evaluate(fitted, test)['rmse']:.4f}")

with tempfile.TemporaryDirectory() as scratch:
    saved = Path(scratch, "movielens.safetensors")
    jaxfm.save(fitted, saved)
    loaded = jaxfm.load(saved)

# A user who was not in training is taken to be a typical one.
pairs = {"user": [1, 2, 999_999], "item": [50, 50, 50]}
for user, stars in zip(pairs["user"], jaxfm.predict(loaded, pairs), strict=True):
    print(f"user {user} would give item 50 {stars:.2f} stars")
