"""The blocked layout against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxfm
from jaxfm.solvers import sweep
from jaxfm.solvers.colouring import colour
from jaxfm.solvers.plan import padded_features
from jaxfm.solvers.problem import Problem


@pytest.mark.parametrize("seed", range(12))
def test_a_colour_stays_in_one_field_and_never_shares_a_row(seed):
    rng = np.random.default_rng(seed)
    X = rng.random((40, 200)) < rng.choice([0.002, 0.05, 0.9])
    fields = rng.permutation(np.arange(200) % rng.integers(1, 4))
    matrix = sparse.csc_array(X)
    colours = colour(matrix.indptr, matrix.indices, fields, X.sum(0))
    for number in range(colours.max() + 1):
        assert X[:, colours == number].sum(1).max() <= 1
        assert len(set(fields[colours == number])) == 1
    assert colours[X.any(0)].max() < colours[~X.any(0)].min(initial=10**6)


def rows_of(lengths, n_features, rng):
    X = np.zeros((len(lengths), n_features))
    popularity = 1 / np.arange(1, n_features + 1)
    for row, length in zip(X, lengths, strict=True):
        chosen = rng.choice(n_features, length, replace=False, p=popularity / popularity.sum())
        row[chosen] = rng.normal(size=length)
    return X


@pytest.mark.parametrize(
    "lengths", [[2, 2, 1] * 900, [3, 4, 0] * 50, [5] * 900 + [120]], ids=["pairs", "narrow", "ragged"]
)
def test_each_feature_gets_its_own_least_squares_problem(lengths):
    rng, n, model = np.random.default_rng(0), 300, jaxfm.FM(rank=3)
    X, y, weight = rows_of(lengths, n, rng), rng.normal(size=len(lengths)), rng.random(len(lengths)) + 0.1
    problem = Problem(
        model, jaxfm.Regression(), sparse.csr_array(X.astype("f4")), y, weight, np.arange(n) % 2, ("a", "b")
    )
    (packed, plan, *slots), _ = sweep.lay_out(problem)
    size = padded_features(n)
    old, new = (
        jaxfm.FMParams(
            jnp.zeros(()), *(jnp.asarray(0.3 * rng.normal(size=shape), "f4") for shape in [size, (size, 3)])
        )
        for _ in range(2)
    )

    @jax.jit
    def evidence_of_all(packed, plan):
        """The cache is built on other parameters and then refreshed, so that it is tested too."""
        cache = sweep.score_slots(old, packed, plan).cache
        cache = cache and cache._replace(params=old)
        cache = jax.lax.fori_loop(
            0, plan.n_stages, lambda stage, cache: sweep.refresh(plan, new, cache, stage), cache
        )
        working = jnp.stack(slots, axis=1)

        def record(block, found):
            evidence = sweep.gather_evidence(model, plan, working, new, cache, block)
            return jax.tree.map(lambda whole, part: whole.at[block.features].add(part), found, evidence)

        zeros = sweep.Evidence(jnp.zeros((size, 4, 4)), jnp.zeros((size, 4)))
        return jax.lax.fori_loop(
            0, plan.n_stages, lambda stage, found: sweep.over_blocks(plan, new, stage, record, found), zeros
        )

    grams, moments = map(np.asarray, evidence_of_all(packed, plan))
    linear, factors = np.asarray(new.linear, float)[:n], np.asarray(new.factors, float)[:n]
    pairs = np.triu(factors @ factors.T, 1)
    for feature in range(n):
        rows = X[:, feature] != 0
        others = X[rows] * (np.arange(n) != feature)
        h = X[rows, feature, None] * np.column_stack([np.ones(rows.sum()), others @ factors])
        rest = y[rows] - others @ linear - ((others @ pairs) * others).sum(1)
        np.testing.assert_allclose(grams[feature], h.T * weight[rows] @ h, atol=2e-3, rtol=1e-4)
        np.testing.assert_allclose(moments[feature], h.T * weight[rows] @ rest, atol=2e-3, rtol=1e-4)
