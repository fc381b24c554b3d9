"""Each conditional against the NumPyro model's own log density.

The model's sites are non-centred, so its density is carried over to the sampler's variables by the
Jacobian of the map between them. A conditional that is right is then recognised by its log density:
it differs from the joint's by the same constant at every value.
"""

from functools import partial

import geweke
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import sparse, special, stats

import jaxfm
from jaxfm.solvers import gibbs, hierarchy, noise, sweep
from jaxfm.solvers.gaussian import draw_gaussian
from jaxfm.solvers.numpyro_model import all_sites
from jaxfm.solvers.problem import Draw, Problem

MODEL, K = geweke.MODEL, 3
X, FIELDS = geweke.design(is_wide=False)
X, FIELDS = np.delete(X, 3, axis=1), np.delete(FIELDS, 3)  # the sampler integrates out an id without rows
N, LOWER = len(FIELDS), np.tril_indices(K)
Y = np.random.default_rng(0).normal(size=len(X))
TASK = jaxfm.Regression(noise_by=[0])
BOUND = partial(jaxfm.bayes.model, model=MODEL, task=TASK, n_features=N, fields=FIELDS)
SAMPLED = ["bias", "factor_scale", "noise_precision", "log_noise_shape", "wishart_diagonal", "wishart_lower"]
SAMPLED += [f"{name}_raw" for name in ("field_mean", "field_scale", "weights", "noise_weights")]


def matrices(lower):
    half = jnp.zeros((3, K, K)).at[:, *LOWER].set(lower)
    return half + jnp.tril(half, -1).mT


def to_sites(v):
    hyper = {"field_mean": v["mean"], "field_scale": v["scale"], "field_precision": matrices(v["precision"])}
    hyper |= {"noise_shape": jnp.exp(v["log_noise_shape"]), "noise_weights": v["noise_weights"]}
    hyper |= {name: v[name] for name in ("factor_scale", "noise_precision")}
    params = jaxfm.FMParams(v["bias"], v["theta"][:, 0], v["theta"][:, 1:])
    sites = all_sites(MODEL, TASK, FIELDS, Draw(params, hyper))
    return {name: sites[name] for name in SAMPLED}


@pytest.fixture(scope="module")
def joint():
    """A point, and the joint's log density as a function of changes to it, in float64."""
    sites = handlers.trace(handlers.seed(BOUND, 3)).get_trace(X)
    sites = {name: np.asarray(site["value"], float) for name, site in sites.items()}
    point = {name: sites[name] for name in ("bias", "factor_scale", "noise_precision")}
    point |= {
        "mean": sites["field_mean"],
        "scale": sites["field_scale"],
        "noise_weights": np.array([0.6, 1.1, 1.7]),
    }
    point |= {"theta": np.column_stack([sites["linear"], sites["factors"]]), "log_noise_shape": np.log([5.0])}
    point["precision"] = sites["field_precision"][:, *LOWER]

    @jax.jit
    def density(v):
        flat, unflatten = ravel_pytree(v)
        jacobian = jax.jacfwd(lambda flat: ravel_pytree(to_sites(unflatten(flat)))[0])(flat)
        return log_density(BOUND, (X, Y), {}, to_sites(v))[0] + jnp.linalg.slogdet(jacobian)[1]

    def at(**changes):
        with jax.enable_x64():
            return float(
                density({name: np.asarray(value, float) for name, value in (point | changes).items()})
            )

    return point, at


def assert_proportional(joint_at, conditional_at, values):
    gaps = [joint_at(value) - conditional_at(value) for value in values]
    assert np.ptp([joint_at(value) for value in values]) > 0.05
    assert np.ptp(gaps) < 5e-3


def assert_gaussian(joint_at, draw, shape):
    """A Gaussian draw is an affine map of its noise, which gives away its mean and covariance."""
    size = int(np.prod(shape))
    mean = np.ravel(draw(np.zeros(shape, "f4")))
    root = np.stack([np.ravel(draw(unit.reshape(shape))) - mean for unit in np.eye(size, dtype="f4")], axis=1)
    conditional = stats.multivariate_normal(mean, (root @ root.T).astype(float))
    assert_proportional(joint_at, conditional.logpdf, conditional.rvs(5, random_state=0))


def parts(point):
    prior = hierarchy.Hierarchy(
        point["mean"], matrices(point["precision"]), point["scale"], point["factor_scale"]
    )
    prior = jax.tree.map(lambda part: jnp.asarray(part, "f4"), prior)
    weight = point["noise_precision"] * (X[:, :3] @ point["noise_weights"])
    problem = Problem(MODEL, jaxfm.Regression(), sparse.csr_array(X), Y, weight, FIELDS, tuple("abc"))
    training = sweep.lay_out(problem)[0]
    theta = jnp.asarray(np.pad(point["theta"], [(0, 64 - N), (0, 0)]), "f4")
    params = jaxfm.FMParams(jnp.float32(point["bias"]), theta[:, 0], theta[:, 1:])
    count = np.bincount(FIELDS).astype("f4")
    residual = Y - np.array([jaxfm.score(params, np.pad(x, (0, 64 - N))) for x in X])
    return (
        prior,
        training,
        params,
        hierarchy.field_moments(MODEL, training.plan, params, prior.mean, count),
        residual,
        weight,
    )


@pytest.fixture(scope="module")
def given(joint):
    return parts(joint[0])


@pytest.fixture(scope="module")
def evidence(given):
    """Of the first block, which is the whole first field."""
    _, training, params, *_ = given
    working = jnp.stack([training.y - params.bias, training.weight], axis=1)
    size = training.plan.block_size
    blank = sweep.Evidence(jnp.zeros((size, K, K)), jnp.zeros((size, K))), jnp.zeros(size, "i4")

    def record(block, _):
        return sweep.gather_evidence(MODEL, training.plan, working, params, None, block), block.features

    found, features = sweep.over_blocks(training.plan, params, 0, record, blank)
    return jax.tree.map(lambda part: part[np.argsort(features[:3])], found)


def with_rows(array, rows, values):
    changed = np.array(array)
    changed[rows] = np.reshape(values, changed[rows].shape)
    return changed


def test_weights(joint, given, evidence):
    (point, at), prior = joint, given[0]
    precision, moment = (
        evidence.gram + prior.precision[0],
        evidence.moment + prior.precision[0] @ prior.mean[0],
    )
    draw = partial(draw_gaussian, precision, moment, point["theta"][:3], rounding=0.0)
    assert_gaussian(lambda theta: at(theta=with_rows(point["theta"], slice(3), theta)), draw, (3, 2, K))


def test_field_move(joint, given, evidence):
    (point, at), prior = joint, given[0]
    deviation = point["theta"][:3] - point["mean"][0]
    outer, whole = (
        hierarchy.outer_scales(MODEL, prior.factor_scale),
        hierarchy.field_evidence(evidence, deviation),
    )

    def moved(move):
        shift, stretch = move.reshape(2, K)
        new = hierarchy.moved(prior, 0, shift, stretch)
        theta = with_rows(point["theta"], slice(3), point["theta"][:3] + shift + stretch * deviation)
        # Stretching scales three features' weights, and shrinks the K + 1 cells of Λ in each row and column.
        volume = (3 - (K + 1)) * np.log(abs(1 + stretch)).sum()
        return volume + at(
            theta=theta, mean=new.mean, scale=new.scale, precision=np.asarray(new.precision)[:, *LOWER]
        )

    draw = partial(hierarchy.draw_field_move, outer, prior.mean[0], prior.scale[0], whole, rounding=0.0)
    assert_gaussian(moved, draw, (2, 2 * K))


def test_bias(joint, given):
    (point, at), (*_, residual, weight) = joint, given
    assert_gaussian(
        lambda bias: at(bias=bias), partial(gibbs.draw_bias, MODEL, residual + point["bias"], weight), ()
    )


def test_mean(joint, given):
    draw = partial(hierarchy.draw_mean, MODEL, given[0], given[3])
    assert_gaussian(lambda mean: joint[1](mean=mean.reshape(3, K)), draw, (3, 2, K))


def test_precision(joint, given):
    (point, at), (prior, _, _, moments, *_) = joint, given
    degrees = 2 * float(hierarchy.gamma_shapes(MODEL, moments.size)[0][0, 0])
    # When Bartlett's factor is the identity, the draw is the Wishart's scale.
    scale = hierarchy.draw_precision(
        MODEL, prior.scale, moments.second, jnp.full((3, K), 0.5), jnp.zeros((3, K, K))
    )[0]
    conditional = stats.wishart(degrees, np.asarray(scale, float))
    values = conditional.rvs(5, random_state=0)
    assert_proportional(
        lambda m: at(precision=with_rows(point["precision"], 0, m[LOWER])), conditional.logpdf, values
    )


def test_scale(joint, given):
    (_, at), (prior, _, _, moments, *_) = joint, given
    outer = hierarchy.outer_scales(MODEL, prior.factor_scale)
    unit = np.asarray(hierarchy.draw_scale(MODEL, prior.precision, outer, jnp.ones((3, K))), float) ** 2
    squared = stats.gamma(np.asarray(hierarchy.gamma_shapes(MODEL, moments.size)[1], float), scale=unit)
    values = np.sqrt(squared.rvs((5, 3, K), random_state=0))
    assert_proportional(lambda s: at(scale=s), lambda s: (squared.logpdf(s**2) + np.log(s)).sum(), values)


def test_noise_precision(joint, given):
    (point, at), (*_, residual, weight) = joint, given
    unit = noise.draw_noise_precision(MODEL.prior, weight @ residual**2 / point["noise_precision"], 1.0)
    conditional = stats.gamma(MODEL.prior.noise_shape + len(Y) / 2, scale=unit)
    assert_proportional(lambda value: at(noise_precision=value), conditional.logpdf, [0.2, 1, 3])


def test_noise_weights_and_their_shape(joint, given):
    (point, at), residual = joint, given[4]
    count, squares = X[:, :3].sum(0), point["noise_precision"] * residual**2 @ X[:, :3]

    def conditional(value):
        shape, weights = value
        given_shape = stats.gamma(shape + count / 2, scale=1 / (shape + squares / 2)).logpdf(weights)
        return float(noise.log_evidence(shape, count, squares).sum()) + given_shape.sum()

    values = [(2.1, [0.5, 1, 2]), (7.0, [1.2, 0.7, 1]), (900.0, [1, 1.02, 0.97])]
    assert_proportional(lambda v: at(log_noise_shape=np.log([v[0]]), noise_weights=v[1]), conditional, values)


def assert_chain_has_density(advance, start, log_density_at, grid):
    """For Metropolis steps: many short chains end with the joint's conditional distribution."""
    keys = jax.random.split(jax.random.key(0), (4000, 60))
    ends = jax.vmap(lambda keys: jax.lax.scan(lambda x, key: (advance(x, key), None), start, keys)[0])(keys)
    shares = special.softmax([log_density_at(value) for value in grid])
    assert (
        stats.kstest(np.ravel(ends), partial(np.interp, xp=grid, fp=shares.cumsum() - shares / 2)).pvalue
        > 1e-3
    )


def test_factor_scale(joint, given):
    prior, shape = given[0], hierarchy.gamma_shapes(MODEL, given[3].size)[2]

    def advance(scale, key):
        one, two = jax.random.split(key)
        gamma, normals = jax.random.gamma(one, shape), jax.random.normal(two, (2,))
        return hierarchy.draw_factor_scale(MODEL, prior._replace(factor_scale=scale), gamma, normals)

    grid = np.linspace(0.1, 4, 400) * float(prior.factor_scale)
    assert_chain_has_density(advance, prior.factor_scale, lambda scale: joint[1](factor_scale=scale), grid)


def test_cut_point_of_a_probit():
    score = np.linspace(-1, 2, len(X), dtype="f4")
    y, model = (Y > 0.3).astype("f4"), jaxfm.FM(rank=0, prior=MODEL.prior)
    probit = gibbs.latents.Probit(jnp.asarray(score), jnp.ones(1), jnp.asarray(y), jnp.ones(len(y), bool))
    bound = partial(jaxfm.bayes.model, model=model, task=jaxfm.Binary(), n_features=1)
    # One feature whose weight is 1, so that its values are the scores.
    sites = {"factor_scale": 1.0, "field_mean_raw": jnp.ones((1, 1)) / model.prior.linear}
    sites |= {
        "field_scale_raw": jnp.ones((1, 1)),
        "wishart_diagonal": jnp.ones((1, 1)),
        "weights_raw": jnp.zeros((1, 1)),
    }
    at = jax.jit(lambda cut: log_density(bound, (score[:, None], y), {}, sites | {"bias": -cut})[0])

    def advance(cuts, key):
        return gibbs.latents.draw_cuts(
            probit, cuts, model.prior.bias, jax.random.normal(key, (5,)), False, True
        ).cuts

    assert_chain_has_density(advance, jnp.zeros(1), at, np.linspace(-3, 4, 400))
