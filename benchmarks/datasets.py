"""Real data, read from the folder that `--data` names. None of it may be shipped, except the flights.

diabetes.csv
ml-100k/        u1.base, u1.test
ml-1m/          ratings.dat, or ratings.csv.gz with user, item and rating in the same order
frappe/         train.libfm.gz, test.libfm.gz
a9a/            train.libsvm.gz, test.libsvm.gz
assistments09/  train.tsv.gz, test.tsv.gz
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_files

from benchmarks.split import Split, hold_out
from jaxfm.cli import demo

RATING_COLUMNS = ["user", "item", "rating", "time"]


def ml_1m(data: Path, every: int = 1) -> Split:
    """A random tenth is held out."""
    if (original := data / "ml-1m/ratings.dat").exists():
        table = pd.read_csv(original, sep="::", names=RATING_COLUMNS, engine="python")
    else:
        table = pd.read_csv(data / "ml-1m/ratings.csv.gz")
    is_test = (np.random.default_rng(0).random(len(table)) < 0.1)[::every]
    return hold_out(*_columns(table[::every], ["user", "item"], "rating", float), is_test)


def ml_100k(data: Path) -> Split:
    paths = (data / "ml-100k" / name for name in ("u1.base", "u1.test"))
    tables = [pd.read_csv(path, sep="\t", names=RATING_COLUMNS) for path in paths]
    return _from_tables(tables, ["user", "item"], "rating", float)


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
    return _from_libsvm(data / "frappe", "libfm.gz", (957, 4082, 7, 7, 2, 3, 2, 9, 80, 233))


def a9a(data: Path) -> Split:
    return _from_libsvm(data / "a9a", "libsvm.gz", (5, 8, 5, 16, 5, 7, 14, 6, 5, 2, 2, 2, 5, 41))


def _columns(
    table: pd.DataFrame, names: list[str], target: str, kind: type
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    return {name: table[name].to_numpy() for name in names}, table[target].to_numpy(kind)


def _from_tables(tables: list[pd.DataFrame], names: list[str], target: str, kind: type) -> Split:
    train, test = (_columns(table, names, target, kind) for table in tables)
    return Split(*train, *test)


def _from_libsvm(folder: Path, suffix: str, groups: tuple[int, ...]) -> Split:
    paths = [folder / f"{part}.{suffix}" for part in ("train", "test")]
    train, y, test, y_test = load_svmlight_files(paths, n_features=sum(groups))
    return Split(csr_array(train), y > 0, csr_array(test), y_test > 0, groups)
