"""Simulation-based calibration (Talts et al. 2018): on data drawn from the prior, the truth's rank among
the draws is uniform. Unlike Geweke's test, it also covers the start and the warm-up."""

from functools import partial
from operator import itemgetter

import geweke
import jax
import numpy as np
import pytest
from numpyro import infer
from planted import MODEL
from scipy import sparse, stats

import jaxfm
from jaxfm.solvers import gibbs
from jaxfm.solvers.problem import Problem, without_padding

# Ranks are uniform only among nearly independent draws. On ten rows the slowest quantity, the factors'
# common scale, takes about a hundred sweeps to forget where it was.
SIMULATIONS, DRAWS, THINNING = 300, 19, 101


@partial(jax.jit, static_argnums=(0, 1))
def thinned_chain(model, task, key, state, data):
    def sweeps(state, keys):
        state = jax.lax.scan(lambda state, key: gibbs.step(model, task, key, state, data), state, keys)[0]
        return state, gibbs.as_draw(task, state)

    return jax.lax.scan(sweeps, state, jax.random.split(key, (3 + DRAWS, THINNING)))[1]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["regression", "probit", "ordinal", "noise_by"])
def test_the_truth_ranks_uniformly_among_the_draws(case):
    model, task, is_wide = geweke.CASES[case]
    X, fields = geweke.design(is_wide)
    bound = partial(jaxfm.bayes.model, model=model, task=task, n_features=len(fields), fields=fields)
    truths = jax.device_get(infer.Predictive(bound, num_samples=SIMULATIONS)(jax.random.key(0), X))

    def quantities(bias, linear, factors, hyper):
        scores = bias + X[:3] @ linear + ((X[:3] @ np.triu(factors @ factors.T, 1)) * X[:3]).sum(1)
        scalars = [
            np.ravel(hyper[name])
            for name in ("factor_scale", "noise_precision", "cutpoints", "noise_shape")
            if name in hyper
        ]
        return np.concatenate([scores, hyper["field_scale"][:, 0], *scalars])

    ranks = []
    for number in range(SIMULATIONS):
        truth = {name: values[number] for name, values in truths.items()}
        y = truth["y"].astype(float)
        problem = Problem(
            model, task, sparse.csr_array(X), y, np.ones(len(y)), fields, tuple("abc"), task.noise_by
        )
        data = gibbs.make_data(problem)
        chain = thinned_chain(model, type(task), jax.random.key(number), gibbs.init(problem, data), data)
        chain, drawn = jax.device_get(chain), []
        for at in range(-DRAWS, 0):
            params, hyper = without_padding(jax.tree.map(itemgetter(at), chain), len(fields))
            drawn.append(quantities(*params, hyper))
        true = quantities(truth.get("bias", 0), truth["linear"], truth["factors"], truth)
        ranks.append((np.array(drawn) < true).sum(0))
    counts = [np.bincount(column // 2, minlength=10) for column in np.transpose(ranks)]
    assert min(stats.chisquare(count).pvalue for count in counts) > 1e-3 / len(counts), np.array(counts)


@pytest.mark.slow
@pytest.mark.ci
def test_intervals_cover_simulated_rows_with_unseen_ids():
    rng, covered = np.random.default_rng(0), []
    for _ in range(25):
        user, item = rng.integers(0, 30, 600), rng.integers(0, 10, 600)
        user[250:] += rng.integers(0, 2, 350) * rng.integers(30, 300, 350) * (rng.random(350) < 0.8)
        truth = 0.7 * rng.normal(size=(330, 2)) @ rng.normal(size=(2, 10)) + rng.normal(size=(330, 1))
        y = truth[user, item] + 0.5 * rng.normal(size=600)
        train, test = ({"user": user[rows], "item": item[rows]} for rows in (slice(250), slice(250, None)))
        fitted = jaxfm.fit(
            train, y[:250], model=MODEL, categorical=["user", "item"], solver=jaxfm.Gibbs(thin=1)
        )
        ends = [jaxfm.interval(fitted, test, level) for level in (0.5, 0.9)]
        covered.append([np.mean((low <= y[250:]) & (y[250:] <= high)) for low, high in ends])
    error = np.std(covered, axis=0, ddof=1) / np.sqrt(len(covered))
    assert (error < 0.015).all()
    assert (abs(np.mean(covered, axis=0) - [0.5, 0.9]) < 3.5 * error).all()
