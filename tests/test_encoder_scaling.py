"""How amounts are scaled."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxfm.data.columns import Number
from jaxfm.data.encoder import design, encoder

ORDINARY = {
    "normal": lambda rng: rng.normal(size=2000),
    "uniform": lambda rng: rng.random(2000),
    "exponential": lambda rng: rng.exponential(size=2000),
    "skewed": lambda rng: rng.lognormal(0, 0.5, 2000),
    "ratings": lambda rng: rng.integers(1, 6, 2000).astype(float),
}


def scaled(train, test=None, scale=True, weights=None):
    fitted = encoder({"x": train}, columns=Number(scale), weights=weights)
    return design(fitted, {"x": train if test is None else test}).toarray()[:, 0]


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize(("shift", "factor"), [(0, 1), (1.7e9, 1), (-5e-6, 1e-6), (0, 1e200)])
def test_an_ordinary_column_is_standardised_exactly(name, shift, factor):
    x = ORDINARY[name](np.random.default_rng(0))
    beyond = np.linspace(x.min() - np.ptp(x) / 5, x.max() + np.ptp(x) / 5, 50)
    actual = scaled(x * factor + shift, beyond * factor + shift)
    np.testing.assert_allclose(actual, (beyond - x.mean()) / x.std(), atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_heavy_tails_are_close_to_their_logarithm(sign):
    counts = np.floor(np.random.default_rng(0).lognormal(2, 2, 2000))
    logs = np.log1p(counts)
    assert sign * np.corrcoef(scaled(sign * counts), logs)[0, 1] > 0.99
    np.testing.assert_allclose(scaled(counts, scale="log"), (logs - logs.mean()) / logs.std(), atol=1e-5)
    standard = (counts - counts.mean()) / counts.std()
    np.testing.assert_allclose(scaled(counts, scale="standard"), standard, atol=1e-5)


@pytest.mark.parametrize(("rows", "extreme"), [(30, 1), (2000, 3), (2000, 40)])
def test_extreme_rows_wreck_nothing(rows, extreme):
    x = np.random.default_rng(0).normal(size=rows)
    values = scaled(np.append(x, [1e12] * extreme), np.append(x, [1e12, -1e300]))
    assert np.corrcoef(values[:rows], x)[0, 1] > 0.9 and 0.8 < values[:rows].std() < 1.2
    assert np.abs(values).max() < 10


def test_a_mostly_zero_column_keeps_its_zeros():
    rng = np.random.default_rng(0)
    present = rng.random(2000) < 0.2
    x = rng.normal(100, 30, 2000) * present
    np.testing.assert_allclose(scaled(x), x / np.sqrt(np.mean(x[present] ** 2)), rtol=1e-6)
    heavy = scaled(rng.lognormal(0, 3, 2000) * present)
    assert ((heavy != 0) == present).all() and heavy.max() < 6 and np.median(heavy[present]) > 0.2


def test_flags_and_constants():
    assert scaled([1, 1, 0, 1]).tolist() == [1, 1, 0, 1]
    assert scaled([0.1] * 7).tolist() == [0] * 7
    assert encoder({"x": [0.1] * 7, "y": [0.0] * 7}).seen.tolist() == [False, False]


def test_a_gap_that_training_lacked_is_the_mean():
    assert design(encoder({"x": [0.5, 1.5]}), {"x": [None, 0.5, 1.5]}).indptr.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("seed", range(8))
def test_weights_count_as_copies(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, rng.choice([0.3, 2]), 100) * (rng.random(100) < rng.choice([0.3, 0.5, 1]))
    weights = rng.integers(1, 5, 100)
    np.testing.assert_allclose(scaled(x, weights=weights), scaled(np.repeat(x, weights), x), atol=1e-6)


@pytest.mark.skipif("JAXFM_DATA" not in os.environ, reason="needs JAXFM_DATA")
def test_criteo_counts_are_as_good_as_their_logarithms():
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    folder = Path(os.environ["JAXFM_DATA"], "criteo")
    train, test = (pd.read_csv(folder / name, sep="\t", header=None) for name in ("train.tsv", "test.tsv"))
    counts = list(range(1, 14))
    fitted = encoder(train[counts], categorical=[])

    def loss(features):
        model = LogisticRegression(max_iter=1000).fit(features(train[counts]), train[0])
        return log_loss(test[0], model.predict_proba(features(test[counts])))

    logs = loss(lambda X: np.hstack([np.log1p(X.fillna(0).clip(lower=0)), X.isna()]))
    assert loss(lambda X: design(fitted, X).toarray()) <= logs + 0.001
