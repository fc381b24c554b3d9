"""Real data, read from the folder that `--data` names. None of it may be shipped, except the flights.

diabetes.csv
ml-100k/        u1.base, u1.test, u.user, u.item
ml-1m/          ratings.dat, or ratings.csv.gz with user, item, rating and order; users.dat, movies.dat
frappe/         train.libfm.gz, validation.libfm.gz, test.libfm.gz, frappe.tsv.gz
criteo/         train.tsv, test.tsv
a9a/            train.libsvm.gz, test.libsvm.gz
assistments09/  train.tsv.gz, test.tsv.gz
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_file

from benchmarks.simulated import FRAPPE_IDS
from benchmarks.split import Split, hold_out, turns
from jaxfm.cli import demo

RATING_COLUMNS = ["user", "item", "rating", "time"]
GIVEN = 20  # the ratings of each newcomer


def ml_1m(data: Path, every: int = 1) -> Split:
    """A random tenth is held out."""
    table = _ml_1m_ratings(data)
    is_test = (np.random.default_rng(0).random(len(table)) < 0.1)[::every]
    return hold_out(*_columns(table[::every], ["user", "item"], "rating", float), is_test)


def ml_1m_described(data: Path) -> Split:
    return replace(ml_1m(data), sides=_ml_1m_sides(data))


def ml_1m_newcomers(data: Path) -> Split:
    """A random tenth of the users have 20 random ratings in training, and the rest held out."""
    table, rng = _ml_1m_ratings(data).sample(frac=1, random_state=0), np.random.default_rng(0)
    users = np.unique(table.user)
    is_new = table.user.isin(rng.choice(users, len(users) // 10, replace=False)).to_numpy()
    is_test = is_new & (turns(table.user.to_numpy()) >= GIVEN)
    split = hold_out(*_columns(table, ["user", "item"], "rating", float), is_test)
    return replace(split, sides=_ml_1m_sides(data))


def ml_1m_last(data: Path, context: tuple[str, ...] = ()) -> Split:
    """Each user's last item is held out. `context` may name "previous", the item before."""
    table = _ml_1m_ratings(data).sort_values(["user", "order"])
    table["previous"] = table.groupby("user").item.shift(fill_value=-1)
    return _choices(table, ["user", *context], ~table.user.duplicated(keep="last").to_numpy())


def ml_100k_described(data: Path, more: tuple[str, ...] = ()) -> Split:
    users, items = (
        pd.read_csv(data / "ml-100k" / name, sep="|", header=None, dtype=str, encoding="latin-1")
        for name in ("u.user", "u.item")
    )
    age, genres = users[1].astype(float), [np.flatnonzero(row) for row in items.loc[:, 5:].to_numpy(int)]
    people = _people(users[0], users[2], (age // 5).astype(str), users[3], users[4]) | {"age": age.to_numpy()}
    films = _films(items[0], items[2].str[-4:], [row.tolist() for row in genres])
    return replace(ml_100k(data, more), sides={"user": people, "item": films})


def ml_100k(data: Path, more: tuple[str, ...] = ()) -> Split:
    paths = (data / "ml-100k" / name for name in ("u1.base", "u1.test"))
    tables = [pd.read_csv(path, sep="\t", names=RATING_COLUMNS) for path in paths]
    tables = [table.assign(day=table.time // 86400) for table in tables]
    return _from_tables(tables, ["user", "item", *more], "rating", float)


def assistments(data: Path) -> Split:
    tables = [pd.read_csv(data / f"assistments09/{part}.tsv.gz", sep="\t") for part in ("train", "test")]
    return _from_tables(tables, ["user_id", "item_id", "skill_id"], "correct", bool)


def flights(data: Path) -> Split:
    tables = [table.to_pandas() for table in demo.flights()]
    return _from_tables(tables, list(tables[0].columns.drop("late")), "late", bool)


def diabetes(data: Path, fold: int) -> Split:
    table = pd.read_csv(data / "diabetes.csv")
    X, y = _columns(table, list(table.columns.drop("Outcome")), "Outcome", bool)
    return hold_out(X, y, np.arange(len(y)) % 5 == fold, amounts=True)


def frappe(data: Path) -> Split:
    return _from_libsvm(data / "frappe", "libfm.gz", FRAPPE_IDS)


def frappe_validated(data: Path) -> Split:
    return replace(frappe(data), validation=_libsvm(data / "frappe/validation.libfm.gz", FRAPPE_IDS))


def frappe_log(data: Path, context: bool) -> Split:
    """A random tenth is held out. The item determines `cost`, so queries lack it."""
    table = pd.read_csv(data / "frappe/frappe.tsv.gz", sep="\t")
    query = list(table.columns.drop(["item", "cnt", "cost"])) if context else ["user"]
    is_test = np.random.default_rng(0).random(len(table)) < 0.1
    return _choices(table, query, is_test, ("cost",) if context else ())


def criteo(data: Path) -> Split:
    kinds = {f"count{at}": float for at in range(13)} | {f"hash{at}": str for at in range(26)}
    paths = (data / f"criteo/{part}.tsv" for part in ("train", "test"))
    tables = [pd.read_csv(path, sep="\t", names=["click", *kinds], dtype=kinds) for path in paths]
    return replace(_from_tables(tables, list(kinds), "click", bool), amounts=True)


def a9a(data: Path) -> Split:
    return _from_libsvm(data / "a9a", "libsvm.gz", (5, 8, 5, 16, 5, 7, 14, 6, 5, 2, 2, 2, 5, 41))


def _ml_1m_ratings(data: Path) -> pd.DataFrame:
    if (data / "ml-1m/ratings.dat").exists():
        return _dat(data, "ratings").astype(int).set_axis([*RATING_COLUMNS[:3], "order"], axis=1)
    return pd.read_csv(data / "ml-1m/ratings.csv.gz")


def _ml_1m_sides(data: Path) -> dict[str, dict[str, Any]]:
    users, items = _dat(data, "users"), _dat(data, "movies")
    films = _films(items[0], items[1].str[-5:-1], items[2].str.split("|").tolist())
    return {"user": _people(*(users[at] for at in range(5))), "item": films}


def _dat(data: Path, name: str) -> pd.DataFrame:
    path = data / f"ml-1m/{name}.dat"
    return pd.read_csv(path, sep="::", header=None, dtype=str, encoding="latin-1", engine="python")


def _people(
    user: pd.Series, gender: pd.Series, band: pd.Series, job: pd.Series, zips: pd.Series
) -> dict[str, Any]:
    columns = {"user": user.astype(int), "gender": gender, "band": band, "job": job, "zip": zips.str[0]}
    return {name: column.to_numpy() for name, column in columns.items()}


def _films(item: pd.Series, year: pd.Series, genres: list[list[Any]]) -> dict[str, Any]:
    years = {"year": year.fillna("unknown").to_numpy(), "released": year.astype(float).to_numpy()}
    return {"item": item.to_numpy(int), **years, "genres": genres}


def _choices(table: pd.DataFrame, query: list[str], is_test: np.ndarray, own: tuple[str, ...] = ()) -> Split:
    train, items = _columns(table[~is_test], [*query, "item", *own], "item", int)
    return Split(train, np.ones(len(items)), *_columns(table[is_test], query, "item", int))


def _columns(
    table: pd.DataFrame, names: list[str], target: str, kind: type
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    return {name: table[name].to_numpy() for name in names}, table[target].to_numpy(kind)


def _from_tables(tables: list[pd.DataFrame], names: list[str], target: str, kind: type) -> Split:
    train, test = (_columns(table, names, target, kind) for table in tables)
    return Split(*train, *test)


def _from_libsvm(folder: Path, suffix: str, groups: tuple[int, ...]) -> Split:
    train, test = (_libsvm(folder / f"{part}.{suffix}", groups) for part in ("train", "test"))
    return Split(*train, *test, groups)


def _libsvm(path: Path, groups: tuple[int, ...]) -> tuple[csr_array, np.ndarray]:
    X, y = load_svmlight_file(path, n_features=sum(groups))
    return csr_array(X), y > 0
