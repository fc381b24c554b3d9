"""The most accurate MovieLens model: attributes and history of users and films, and ordinal ratings.

python examples/side_tables.py path/to/ml-100k    # or ml-1m, which takes minutes
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import jaxfm


def read(name: str, separator: str, columns: str) -> pd.DataFrame:
    return pd.read_csv(
        folder / name, sep=separator, names=columns.split(), encoding="latin-1", engine="python"
    )


folder = Path(sys.argv[1])
if (folder / "u1.base").exists():
    train, test = (read(name, "\t", "user item rating day") for name in ("u1.base", "u1.test"))
    train, test = (part.assign(day=part.day // 86400) for part in (train, test))
    users = read("u.user", "|", "user age gender job zip")
    users = users.assign(age=users.age.astype(float), band=users.age // 5)
    films = read("u.item", "|", "item title date video url " + " ".join(f"g{at}" for at in range(19)))
    year, genres = films.date.str[-4:], [np.flatnonzero(row) for row in films.loc[:, "g0":].to_numpy()]
    ids, rank, solver = ["day"], 20, jaxfm.Gibbs(warmup=50, draws=350)
else:
    packed = folder / "ratings.csv.gz"
    ratings = pd.read_csv(packed) if packed.exists() else read("ratings.dat", "::", "user item rating time")
    ratings, held_out = (
        ratings[["user", "item", "rating"]],
        np.random.default_rng(0).random(len(ratings)) < 0.1,
    )
    train, test = ratings[~held_out], ratings[held_out]
    users, films = (
        read("users.dat", "::", "user gender band job zip"),
        read("movies.dat", "::", "item title genres"),
    )
    year, genres = films.title.str[-5:-1], films.genres.str.split("|")
    ids, rank, solver = [], 64, jaxfm.Gibbs(warmup=20, draws=150)

users["zip"] = users.zip.str[0]
films = pd.DataFrame({"item": films.item, "year": year, "released": year.astype(float), "genres": genres})

# The rank and the number of sweeps were chosen on validation rows cut from the training rows.
fitted = jaxfm.fit(
    train,
    "rating",
    columns={"user": jaxfm.Id(side=users, history="item"), "item": jaxfm.Id(side=films, history="user")},
    categorical=[*ids, "band", "job"],
    task=jaxfm.Ordinal(noise_by=["user", "item"]),
    model=jaxfm.FM(rank),
    solver=solver,
)
print(fitted)
print(f"test RMSE {jaxfm.evaluate(fitted, test)['rmse']:.4f}")
