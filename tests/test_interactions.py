import itertools
from dataclasses import replace
from functools import cache
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import jaxfm
from jaxfm.workflow.interactions import field_strengths

search = import_module("jaxfm.workflow.interactions")


@cache
def planted():
    """A table with two planted interactions, and the one real fit that the tests of diagnostics share."""
    rng = np.random.default_rng(0)
    a, b, c, d, noise = rng.normal(size=(5, 600))
    shop = rng.choice(["north", "south", "east"], 600)
    y = 50 + 30 * a * b - 20 * c * (shop == "north") + 10 * d + 5 * noise
    table = {"a": a, "b": b, "c": c, "d": d, "shop": shop, "y": y}
    solver = jaxfm.Gibbs(warmup=100, draws=200, chains=2)
    return table, jaxfm.fit(table, "y", model=jaxfm.FM(rank=3), solver=solver)


def made_up(draws=30, users=7, items=5, seed=0):
    """A posterior over two id columns and two amounts, with factors that turn from draw to draw."""
    rng, rows = np.random.default_rng(seed), np.arange(max(users, items))
    table = {"user": rows % users, "item": rows % items, "price": rows / 3, "age": rows**2 / 3}
    encoder = jaxfm.encoder(table, categorical=["user", "item"])
    n = encoder.n_features
    factors = rng.normal(1, 1, (n, 3)) + 0.3 * rng.normal(size=(draws, n, 3))
    factors = factors @ np.linalg.qr(rng.normal(size=(draws, 3, 3)))[0]
    return jaxfm.from_params(jaxfm.FMParams(np.zeros(draws), np.zeros((draws, n)), factors), encoder)


def every_pair(fitted):
    """The slow twin: each draw's weight for each pair of features that can occur."""
    factors, encoder = np.array(fitted.params.factors, float), fitted.encoder
    for field in fitted.one_hot:
        members = (encoder.fields == field) & encoder.seen
        factors[:, members] -= factors[:, members].mean(1, keepdims=True)
    return {
        (i, j): fitted.units.scale * (factors[:, i] * factors[:, j]).sum(1)
        for i, j in itertools.combinations(np.flatnonzero(encoder.seen), 2)
        if not (encoder.fields[i] == encoder.fields[j] and encoder.fields[i] in fitted.one_hot)
    }


def assert_strongest(found, fitted, k, level=0.9):
    expected = sorted(every_pair(fitted).items(), key=lambda item: -abs(item[1].mean()))[:k]
    names, ends = fitted.encoder.names, [0.5 - level / 2, 0.5 + level / 2]
    assert [pair[:2] for pair in found] == [(names[i], names[j]) for (i, j), _ in expected]
    figures = [[w.mean(), *np.quantile(w, ends), np.mean(w > 0)] for _, w in expected]
    np.testing.assert_allclose([pair[2:] for pair in found], figures, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_planted_interactions_are_recovered_in_the_targets_units():
    table, fitted = planted()
    first, second, *rest = jaxfm.interactions(fitted, level=0.999)
    assert first[:2] == ("a", "b") and first.p_positive == 1
    assert first.low < 30 * table["a"].std() * table["b"].std() < first.high < first.low + 3
    # North stands 2/3 of its effect apart from the average shop.
    assert second[:2] == ("c", "shop=north") and second.p_positive == 0
    assert second.low < -20 * 2 / 3 * table["c"].std() < second.high < second.low + 3
    assert all(abs(pair.mean) < 1 for pair in rest if "d" in pair[:2])


@pytest.mark.parametrize("k", [1, 10, 1000])
def test_it_matches_brute_force(k):
    fitted = made_up()
    seen = np.arange(fitted.encoder.n_features) != 2
    fitted = replace(fitted, encoder=replace(fitted.encoder, seen=seen), units=replace(fitted.units, scale=3))
    found = jaxfm.interactions(fitted, k, level=0.5)
    assert found.is_exact
    assert_strongest(found, fitted, k, level=0.5)


@pytest.mark.parametrize(
    ("limits", "is_exact"), [({"_CHUNK": 500}, True), ({"_WORK": 1}, False), ({"_MOST_TILES": 4}, False)]
)
def test_a_large_model_is_searched_in_tiles(monkeypatch, limits, is_exact):
    for name, value in {"_BLOCK": 8, "_SPARE_CANDIDATES": 20, **limits}.items():
        monkeypatch.setattr(search, name, value)
    fitted = made_up(draws=100, users=70, items=50)
    found = jaxfm.interactions(fitted, 3)
    assert found.is_exact == is_exact and ("screen" in repr(found)) != is_exact
    assert_strongest(found, fitted, 3)


def test_shifting_an_id_columns_factors_changes_nothing():
    fitted = made_up()
    shift = np.random.default_rng(1).normal(size=(30, 1, 3)) * (fitted.encoder.fields == 0)[:, None]
    params = fitted.params._replace(factors=fitted.params.factors + shift)
    moved = replace(fitted, draws=fitted.draws._replace(params=params))
    assert_strongest(jaxfm.interactions(moved), fitted, 20)


def test_the_result_is_a_table():
    found = jaxfm.interactions(made_up(draws=1), 4)
    frame = pd.DataFrame(found)
    assert list(frame) == ["first", "second", "mean", "low", "high", "p_positive"] == repr(found).split()[:6]
    assert frame["mean"].notna().all() and frame[["low", "high", "p_positive"]].isna().all(axis=None)
    assert repr(found).splitlines()[4].split()[:2] == list(found[3][:2])


@pytest.mark.parametrize("ids", [["a"], ["a", "b"]])
def test_one_id_column_has_no_pairs(ids):
    params = jaxfm.FMParams(0.0, np.zeros(len(ids)), np.ones((len(ids), 2)))
    assert jaxfm.interactions(jaxfm.from_params(params, jaxfm.encoder({"user": ids}))) == []


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="rank 0"):
        jaxfm.interactions(jaxfm.from_params(jaxfm.FMParams(0.0, np.zeros(3), np.zeros((3, 0)))))
    with pytest.raises(ValueError, match="k must"):
        jaxfm.interactions(made_up(), k=0)
    with pytest.raises(ValueError, match="level must"):
        jaxfm.interactions(made_up(), level=90)


@pytest.mark.parametrize("one_hot", [(0, 1), (1,)])
def test_field_strengths_match_brute_force(one_hot):
    fitted = replace(made_up(users=20), one_hot=one_hot)
    names, strengths = field_strengths(fitted)
    assert names == ["user", "item", "price", "age"]
    group = [names.index(name.split("=")[0]) for name in fitted.encoder.names]
    expected, weights = np.full(strengths.shape, np.nan), every_pair(fitted)
    for a, b in {(group[i], group[j]) for i, j in weights}:
        between = [w for (i, j), w in weights.items() if (group[i], group[j]) == (a, b)]
        expected[:, a, b] = expected[:, b, a] = np.sqrt(np.mean(np.square(between), axis=0))
    np.testing.assert_allclose(strengths, expected, rtol=1e-4, atol=1e-5)
