"""Simulated data, for shapes that no small real data set has."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, vstack
from sklearn.preprocessing import normalize, scale

from benchmarks.split import Split, hold_out, take

ML_100K_IDS = (943, 1_682)
ML_1M_IDS = (6_040, 3_706)
ML_10M_IDS = (70_000, 10_700)
NETFLIX_IDS = (480_000, 17_800)
FRAPPE_IDS = (957, 4_082, 7, 7, 2, 3, 2, 9, 80, 233)


def ids(
    rows: int,
    sizes: tuple[int, ...],
    test_rows: int = 1000,
    unseen: float = 0,
    positives: float = 0,
    crowd: float = 0,
) -> Split:
    """Id columns of uneven popularity, and a target from an FM of rank 4 with normal noise.

    Args:
        rows: the number of training rows, in which every id occurs if there is room.
        sizes: the number of ids in each column.
        test_rows: the number of test rows.
        unseen: the share of each test column that is ids new to training.
        positives: if not 0, the target is whether a row is in this top share, which makes it a probit.
        crowd: the share of the rows that one id of the first column holds.
    """
    rng, total = np.random.default_rng(0), rows + test_rows
    columns, y, pooled = {}, rng.standard_normal(total, "f4"), np.zeros((total, 4), "f4")
    for field, size in enumerate(min(size, rows) for size in sizes):
        column = (size * rng.random(total) ** 2).astype(np.int32)
        if crowd and not field:
            column[rng.random(total) < crowd] = 0
        column[rng.choice(rows, size, replace=False)] = np.arange(size)
        column[rows:] += size * (rng.random(test_rows) < unseen)
        weights = (rng.standard_normal((2 * size, 5), "f4") * (0.7 / len(sizes) ** 0.5))[column]
        y += weights[:, 0] + (weights[:, 1:] * pooled).sum(1)
        pooled += weights[:, 1:]
        columns[f"id{field}"] = column
    target = y > np.quantile(y, 1 - positives) if positives else y
    return hold_out(columns, target, np.arange(total) >= rows)


def ratings(rows: int, sizes: tuple[int, int], test_rows: int) -> Split:
    """As `ids`, less the repeats of any pair, which matrix factorisers do not take."""
    split = ids(rows, sizes, test_rows)
    both = {name: np.append(split.train[name], split.test[name]) for name in split.train}
    order = np.random.default_rng(0).permutation(rows + test_rows)
    kept = order[np.unique(np.ravel_multi_index(tuple(both.values()), sizes)[order], return_index=True)[1]]
    kept.sort()
    return hold_out(take(both, kept), np.append(split.y, split.y_test)[kept], kept >= rows)


def dense(rows: int, width: int, test_rows: int) -> Split:
    """Correlated normal numbers."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows + test_rows, width + 1), "f4")
    X = 0.8 * X[:, 1:] + 0.6 * X[:, :1]
    columns = {f"x{at}": column for at, column in enumerate(X.T)}
    return hold_out(columns, _target(X, rng), np.arange(len(X)) >= rows, amounts=True)


def words(rows: int, width: int, test_rows: int) -> Split:
    """Documents of unit norm and Zipf's words: typically 30 of them, and in the longest two fifths of all."""
    rng, total = np.random.default_rng(0), rows + test_rows
    lengths = np.ceil(rng.lognormal(3.5, 0.8, total)).astype(int)
    lengths[0] = 2 * width
    index = ((width + 1) ** rng.random(lengths.sum())).astype(int) - 1
    X = csr_array((np.ones(len(index), "f4"), (np.repeat(np.arange(total), lengths), index)), (total, width))
    X = csr_array(normalize(X.sign()))
    return replace(hold_out(X, _target(X, rng), np.arange(total) >= rows), groups=(width,))


def _target(X: np.ndarray | csr_array, rng: np.random.Generator) -> np.ndarray:
    """Linear terms, an FM's pairs at rank 4, and noise, each of unit variance."""
    factors = rng.standard_normal((X.shape[1], 4))
    pairs = ((X @ factors) ** 2 - X**2 @ factors**2).sum(1)
    return scale(X @ rng.standard_normal(X.shape[1])) + scale(pairs) + rng.standard_normal(len(pairs))


def matrix(rows: int, width: int, longest: int = 0, positives: float = 0) -> Split:
    """Rows of 10 entries, of which the first has `longest` instead. The test rows are the training rows."""
    size = width // 10
    table = ids(rows, (size,) * 10, positives=positives)
    index = np.column_stack(list(table.train.values())) + size * np.arange(10)
    X = csr_array((np.ones(index.size, "f4"), index.ravel(), 10 * np.arange(rows + 1)), (rows, width))
    if longest:
        first = np.zeros((1, width), "f4")
        first[0, :: width // longest] = (10 / longest) ** 0.5
        X = vstack([csr_array(first), X[1:]], "csr")
    return replace(table, train=X, test=X, y_test=table.y)


def described(count: int, attributes: int) -> Split:
    """`count` ids with two rows each on average, and 10 random attributes each in a side table."""
    tokens = np.random.default_rng(0).integers(attributes, size=10 * count, dtype="i4")
    lists = pa.ListArray.from_arrays(10 * np.arange(count + 1, dtype="i4"), tokens)
    return replace(ids(2 * count, (count, 1000)), sides={"id0": {"id0": np.arange(count), "tags": lists}})


def with_noise(split: Split) -> Split:
    """Five random numbers and five random ids more in each side table."""
    rng, sides = np.random.default_rng(0), {}
    for name, side in split.sides.items():
        sides[name], rows = dict(side), len(side[name])
        for size in (2, 5, 10, 30, 100):
            sides[name][f"{name} number {size}"] = rng.standard_normal(rows)
            sides[name][f"{name} label {size}"] = rng.integers(size, size=rows).astype(str)
    return replace(split, sides=sides)


def clicks(rows: int, features: int = 1_000_000, fields: int = 39) -> Split:
    """Like Criteo's log: fields from a few ids to very many, each skewed, and a quarter of the rows clicked.

    The truth is an FM of rank 4. A tenth as many rows again are held out.
    """
    rng, total = np.random.default_rng(0), rows + rows // 10
    sizes = np.geomspace(4, features / 3.7, fields).astype(int)
    firsts = np.cumsum(sizes) - sizes
    # Ranks with a logarithm that is uniform follow Zipf's law; ids are in no order of popularity.
    ranks = (sizes + 1) ** rng.random((total, fields))
    index = (
        np.column_stack(
            [rng.permutation(size)[ranks[:, at].astype(int) - 1] for at, size in enumerate(sizes)]
        )
        + firsts
    )
    X = csr_array(
        (np.ones(index.size, "f4"), index.ravel().astype("i4"), fields * np.arange(total + 1, dtype="i4")),
        (total, sizes.sum()),
    )
    linear, factors = rng.normal(0, 0.15, sizes.sum()), rng.normal(0, 0.14, (sizes.sum(), 4))
    score = X @ (linear - (factors**2).sum(1) / 2) + ((X @ factors) ** 2).sum(1) / 2
    y = score - score.mean() - 1.4 + rng.logistic(size=total) > 0
    return Split(X[:rows], y[:rows], X[rows:], y[rows:], tuple(sizes.tolist()))
