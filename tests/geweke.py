"""Geweke's (2004) joint-distribution test of the Gibbs step.

Parameters drawn from the NumPyro prior, with a target drawn given them, are a draw from the joint
distribution. An exact step leaves that unchanged, and so does drawing the target afresh. Every chain here
starts from its own such draw, so the chains are independent and the standard errors are plain ones.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from scipy import sparse
from scipy.linalg import block_diag

import jaxfm
from jaxfm.data.rows import from_csr
from jaxfm.data.side import Side
from jaxfm.solvers import gibbs
from jaxfm.solvers.hierarchy import Hierarchy
from jaxfm.solvers.problem import Problem
from jaxfm.solvers.side_prior import SidePrior

TIGHT = jaxfm.Prior(bias=0.7, linear=0.5, factors=0.7, degrees=10, noise_shape=4, noise_rate=4, side=0.6)
MODEL = jaxfm.FM(rank=2, prior=TIGHT)
CASES = {
    "regression": (MODEL, jaxfm.Regression(), False),
    "probit": (MODEL, jaxfm.Binary("probit"), True),
    "ordinal": (MODEL, jaxfm.Ordinal(labels=[0, 1, 2], noise_by=[1]), False),
    "noise_by": (MODEL, jaxfm.Regression(noise_by=[0, 1]), True),
    "side": (MODEL, jaxfm.Regression(), False),
    "side, probit": (MODEL, jaxfm.Binary("probit"), True),
    "bare": (jaxfm.FM(rank=2, bias=False, linear=False, prior=TIGHT), jaxfm.Regression(), False),
}


def design(is_wide):
    """Two one-hot fields, of which one has an id without rows, and a field of overlapping real values."""
    rng = np.random.default_rng(0)
    n, width = 10, 4 if is_wide else 2
    users, items = np.eye(4)[np.arange(n) % 3], np.eye(2)[rng.integers(0, 2, n)]
    amounts = rng.normal(size=(n, width)) * 0.6 * (rng.random((n, width)) < 0.7)
    amounts[0] = 0.5
    return np.hstack([users, items, amounts]).astype("f4"), np.repeat([0, 1, 2], [4, 2, width])


def sides():
    """Correlated components that are not centred, in two groups for the users and one for the items."""
    rng = np.random.default_rng(1)
    users = rng.normal(size=(4, 3)) + rng.normal(size=(4, 1))
    return Side(0, users.astype("f4"), np.array([0, 0, 1])), Side(4, np.float32([[1], [-0.5]]), np.array([0]))


def z_scores(case, chains, sweeps, step=gibbs.step):
    """For each statistic, its mean change over the chains, in standard errors."""
    states, data, observe, statistics = _set_up(case, chains)
    model, task, _ = CASES[case]

    @jax.jit
    def run(key, state):
        def advance(carry, key):
            state, y = observe(jax.random.fold_in(key, 0), carry[0])
            given = data._replace(training=data.training._replace(y=y))
            after = step(model, type(task), jax.random.fold_in(key, 1), state, given)[0]
            return (after, y), (statistics(state, y), statistics(after, y))

        before, after = jax.lax.scan(advance, (state, data.training.y), jax.random.split(key, sweeps))[1]
        return jax.tree.map(lambda first, later: later[sweeps // 2 :].mean(0) - first[0], before, after)

    changes = jax.lax.map(lambda each: run(*each), (jax.random.split(jax.random.key(1), chains), states))
    changes = {name: np.asarray(values, float).reshape(chains, -1) for name, values in changes.items()}
    assert all(np.isfinite(values).all() for values in changes.values())
    return {name: v.mean(0) / (v.std(0) + 1e-12) * np.sqrt(chains) for name, v in changes.items() if v.size}


def worst(scores):
    return max((float(abs(values).max()), name) for name, values in scores.items())


@cache
def _set_up(case, chains):
    model, task, is_wide = CASES[case]
    X, fields = design(is_wide)
    n, n_features = X.shape
    y, side = np.arange(n) % 2.0, sides() if "side" in case else ()
    problem = Problem(
        model, task, sparse.csr_array(X), y, np.ones(n), fields, tuple("abc"), task.noise_by, side
    )
    data = gibbs.make_data(problem)
    assert (data.training.plan.tiles.partners is None) == is_wide
    blank = gibbs.init(problem, data)._replace(sweeps=jnp.int32(gibbs.START_SWEEPS))
    bound = partial(
        jaxfm.bayes.model, model=model, task=task, n_features=n_features, fields=fields, side=side
    )

    def from_prior(key):
        sites = handlers.trace(handlers.seed(bound, key)).get_trace(from_csr(problem.matrix))
        sites = {name: site["value"] for name, site in sites.items()}
        tables = (
            old.at[:n_features].set(sites[name])
            for old, name in zip(blank.params[1:], ("linear", "factors"), strict=True)
        )
        state = blank._replace(
            params=jaxfm.FMParams(sites["bias"], *tables),
            hierarchy=Hierarchy(
                *(sites[name] for name in ("field_mean", "field_precision", "field_scale", "factor_scale"))
            ),
            **{
                name: sites[name] for name in ("noise_precision", "noise_shape", "cutpoints") if name in sites
            },
        )
        if side:
            state = state._replace(side=SidePrior(*(sites[f"side_{name}"] for name in SidePrior._fields)))
        if task.noise_by:
            state = state._replace(
                noise_weights=state.noise_weights.at[:n_features].set(sites["noise_weights"])
            )
        return state

    def scores(state):
        bias, linear, factors = state.params
        pairs = jnp.triu(jnp.matmul(factors[:n_features], factors[:n_features].T, precision="highest"), 1)
        return (
            bias
            + (X * linear[:n_features]).sum(1)
            + jnp.einsum("ni,ij,nj->n", X, pairs, X, precision="highest")
        )

    def spread(state):
        weights = jnp.where(X != 0, state.noise_weights[:n_features], 1).prod(1) if task.noise_by else 1
        return (state.noise_precision * weights) ** -0.5

    def observe(key, state):
        latent = scores(state) + spread(state) * jax.random.normal(key, (n,))
        y = latent
        if not isinstance(task, jaxfm.Regression):
            cuts = state.cutpoints if isinstance(task, jaxfm.Ordinal) else jnp.zeros(1)
            y, state = (latent[:, None] > cuts).sum(1), state._replace(latent=state.latent.at[:n].set(latent))
        return state, jnp.zeros_like(data.training.y).at[:n].set(y)

    def statistics(state, y):
        """Bounded or logarithmic, so that their means have nearly normal errors."""
        params, prior, score = state.params, state.hierarchy, scores(state)
        theta = jnp.column_stack(params[1:])[:n_features, int(not model.linear) :]
        deviation = theta - prior.mean[fields]
        of_side = {}
        if side:
            weights, precision, scale = state.side
            explained = block_diag(*(each.components for each in side)) @ weights
            deviation, groups = deviation.at[:6].add(-explained), np.array([0, 0, 1, 2])
            of_side = {
                "side_weights": jnp.tanh(weights**2).mean(1),
                "side_fit": jnp.tanh(explained * deviation[:6]).mean(1),
                "side_scale": jnp.log(scale).mean(1),
                "side_precision": jnp.log(jnp.diagonal(precision, axis1=1, axis2=2) * scale**2).mean(1),
                "side_mahalanobis": jnp.log(
                    jnp.einsum("nk,nkl,nl->n", weights, precision[groups], weights, precision="highest")
                ),
            }
        target = state.latent if len(state.latent) else y
        noise = (target[:n] - score) / spread(state)
        root = jnp.sqrt(jnp.diagonal(prior.precision, axis1=1, axis2=2))
        mahalanobis = jnp.einsum(
            "nk,nkl,nl->n", deviation, prior.precision[fields], deviation, precision="highest"
        )
        return of_side | {
            "bias": jnp.stack([params.bias, params.bias**2]),
            "theta": jnp.tanh(theta**2).mean(0),
            "score": jnp.stack([jnp.tanh(score).mean(), jnp.tanh(score**2).mean()]),
            "fit": jnp.stack(
                [jnp.tanh(noise).mean(), jnp.log1p(noise**2).mean(), jnp.tanh(noise * score).mean()]
            ),
            "mahalanobis": jnp.log(mahalanobis),
            "mean": jnp.tanh(prior.mean**2).mean(1),
            "scale": jnp.log(prior.scale).mean(1),
            "precision": jnp.log(root * prior.scale).mean(1),
            "correlation": (prior.precision[:, 0, 1] / root[:, 0] / root[:, 1]) ** 2,
            "factor_scale": jnp.log(prior.factor_scale),
            "scale_ratio": jnp.log(
                (prior.scale[:, -2:] ** 2 + prior.mean[:, -2:] ** 2).sum() / prior.factor_scale**2
            ),
            "noise_precision": jnp.log(state.noise_precision),
            "noise_shape": jnp.log(state.noise_shape),
            "noise_weights": jnp.stack(
                [f(jnp.log(state.noise_weights[:6])).sum() for f in (jnp.positive, jnp.abs)]
            ),
            "cutpoints": jnp.concatenate(
                [state.cutpoints, state.cutpoints**2, jnp.log(jnp.diff(state.cutpoints))]
            ),
        }

    states = jax.jit(jax.vmap(from_prior))(jax.random.split(jax.random.key(0), chains))
    return states, data, observe, statistics
