"""The four models: each against its paper, and one contract for all of them."""

from dataclasses import replace
from functools import cache, partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from scipy.sparse import csr_array

import jaxfm
from jaxfm import FFM, FM, SGD, DeepFM, XDeepFM
from jaxfm.data.packed import pack_by_field
from jaxfm.models import fm
from jaxfm.models.deep import Dropout, _masks
from jaxfm.solvers import penalty
from jaxfm.solvers.problem import Problem

slow = pytest.mark.slow
MODELS = {
    "fm": FM(4),
    "ffm": FFM(3),
    "deepfm": DeepFM(4, hidden=(16, 8), dropout=0.1),
    "xdeepfm": XDeepFM(4, hidden=(16,), cin=(3, 2), dropout=0.1),
}
FIELD_AWARE = list(MODELS)[1:]
scores = jax.jit(jax.vmap(jaxfm.score, (None, 0)))

# The papers' equations. The fields are an id, a number, many tokens and another id.

FIELDS = np.repeat(np.arange(4), [3, 1, 60, 2])


def paper_score(params, x):
    held = np.flatnonzero(x)
    score, v = params.bias + sum(params.linear[i] * x[i] for i in held), params.factors
    if isinstance(params, jaxfm.FFMParams):
        v = v.reshape(len(x), 4, -1)
        return score + sum(v[i, FIELDS[j]] @ v[j, FIELDS[i]] * x[i] * x[j] for i, j in combinations(held, 2))
    first = np.zeros((4, v.shape[1]))
    for i in held:
        first[FIELDS[i]] += v[i] * x[i]
    active = first.ravel()
    for weight, bias in params.network.layers:
        active = np.maximum(active @ weight + bias, 0)
    score += active @ params.network.output
    if isinstance(params, jaxfm.DeepFMParams):
        return score + sum(v[i] @ v[j] * x[i] * x[j] for i, j in combinations(held, 2))
    maps = first
    for filters, output in zip(*params.cin, strict=True):
        maps = np.array([sum(w[i, j] * maps[i] * first[j] for i, j in np.ndindex(w.shape)) for w in filters])
        score += output @ maps.sum(1)
    return score


def random_params(name, seed=0):
    shapes = jax.eval_shape(lambda: jaxfm.init(jax.random.key(0), MODELS[name], len(FIELDS), FIELDS))
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda part: rng.normal(0, 0.4, part.shape), shapes)


def random_rows(layout):
    rng, n = np.random.default_rng(0), 400 if layout == "run on" else 12
    X = np.zeros((n, len(FIELDS)))
    for field in range(4):
        for _ in range(3 if field == 2 and layout != "aligned" else 1):
            X[np.arange(n), rng.choice(np.flatnonzero(field == FIELDS), n)] = 1
    X[:, 3] = rng.normal(size=n)
    X[1, :3] = X[2, 3:] = X[3] = 0
    if layout == "run on":
        X[5] = rng.normal(0, 0.3, len(FIELDS))
    return X


@pytest.mark.parametrize("name", FIELD_AWARE)
def test_score_is_the_papers(name):
    params, X = random_params(name), random_rows("general")
    index = np.argsort(X == 0, axis=1)[:, :6]
    for rows in (X, jaxfm.Rows(index, np.take_along_axis(X, index, 1))):
        assert_allclose(scores(params, rows), [paper_score(params, x) for x in X], atol=1e-4)


@pytest.mark.parametrize("layout", ["aligned", "general", "run on"])
@pytest.mark.parametrize("name", FIELD_AWARE)
def test_predict_is_the_papers_in_every_layout(name, layout):
    params, X = random_params(name), random_rows(layout)
    packed = pack_by_field(csr_array(X), 256, FIELDS, 4)[0]
    assert (packed.field is None, packed.head is not None) == (layout == "aligned", layout == "run on")
    found = jaxfm.predict(jaxfm.from_params(params), csr_array(X))
    assert_allclose(found[:20], [paper_score(params, x) for x in X[:20]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FIELD_AWARE)
def test_gradients_match_finite_differences_of_the_paper(name):
    params, X = random_params(name), random_rows("general")
    gradient = jax.jit(jax.grad(lambda params: scores(params, X).sum()))(params)
    leaves, structure = jax.tree.flatten(params)
    for at, (slope, way) in enumerate(
        zip(*map(jax.tree.leaves, (gradient, random_params(name, 1))), strict=True)
    ):
        up, down = (
            sum(
                paper_score(structure.unflatten([*leaves[:at], leaves[at] + h * way, *leaves[at + 1 :]]), x)
                for x in X
            )
            for h in (1e-6, -1e-6)
        )
        assert_allclose(np.vdot(slope, way), (up - down) / 2e-6, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("width", [5, pytest.param(65, marks=slow)])
def test_pooling_from_a_table_has_the_plain_forms_gradient(width):
    rng = np.random.default_rng(0)
    params = jaxfm.FMParams(0.0, rng.normal(size=9), rng.normal(size=(9, 3)))
    rows = jaxfm.Rows(rng.integers(9, size=(4, width)), rng.normal(size=(4, width)) / width)
    fast, plain = (
        jax.jit(jax.value_and_grad(lambda params, pool=pool: jnp.sin(fm.total(pool(params, rows))).sum()))(
            params
        )
        for pool in (fm.pool_table, fm.pool_rows)
    )
    jax.tree.map(partial(assert_allclose, atol=1e-5), fast, plain)


@slow
def test_dropout_drops_its_share_and_keeps_the_mean():
    for mask in jax.jit(lambda key: _masks(Dropout(0.3, key), 2000, (7, 10)))(jax.random.key(0)):
        assert_allclose([np.mean(np.asarray(mask) == 0), np.asarray(mask).mean()], [0.3, 1], atol=0.025)


@pytest.mark.parametrize("fields", [None, [0, 1], [0, -1, 1], [0.0, 1.0, 1.0]])
def test_init_refuses_wrong_fields(fields):
    with pytest.raises(ValueError, match="fields"):
        jaxfm.init(jax.random.key(0), FFM(), 3, fields)


# The contract. A user likes the items of their own parity, which no linear model can tell.


def simulate(n, seed):
    rng = np.random.default_rng(seed)
    user, item, price = rng.integers(12, size=n), rng.integers(10, size=n), rng.normal(size=n)
    rating = np.where(user % 2 == item % 2, 1, -1) + 0.3 * price + 0.5 * rng.normal(size=n)
    return {"user": user, "item": item, "price": price}, rating


def take(table, rows):
    return {name: column[rows] for name, column in table.items()}


(X, RATING), (NEW_X, NEW_RATING) = simulate(1000, 0), simulate(300, 1)
TASKS = {
    "regression": (jaxfm.Regression(), lambda rating: rating),
    "binary": (jaxfm.Binary(), lambda rating: rating > 0),
    "ordinal": (jaxfm.Ordinal(), lambda rating: np.digitize(rating, [-1, 0, 1])),
    "groups": (jaxfm.Ranking(group="user"), lambda rating: np.digitize(rating, [-1, 0, 1])),
    "items": (jaxfm.Ranking(item="item", loss="softmax"), None),
}
QUICK = [("ffm", "regression"), ("deepfm", "binary")]
CASES = [pytest.param(m, t, marks=() if (m, t) in QUICK else slow) for m in MODELS for t in TASKS]
contract = pytest.mark.parametrize(("name", "task"), CASES)


def fit(name, task="regression", epochs=20, X=X, y=None, **options):
    kind, target = TASKS[task]
    if target is None:
        X = take(X, RATING > 0)
    elif y is None:
        y = target(RATING)
    defaults = {"solver": SGD(epochs=epochs, patience=None), "categorical": ["user", "item"]}
    return jaxfm.fit(X, y, model=MODELS[name], task=kind, **defaults | options)


fitted = cache(fit)


def skill(model, X=NEW_X):
    """The correlation with the interaction."""
    found, user = jaxfm.predict(model, X), NEW_X["user"]
    found -= (np.bincount(user, found) / np.bincount(user))[user]  # A ranking leaves each user's level free.
    return np.corrcoef(found, user % 2 == NEW_X["item"] % 2)[0, 1]


@contract
def test_learns_an_interaction(name, task):
    assert skill(fitted(name, task)) > 0.75


@contract
def test_a_prediction_is_repeatable_and_independent_of_its_batch(name, task):
    predict = partial(jaxfm.predict, fitted(name, task))
    whole = predict(NEW_X)
    assert_array_equal(predict(NEW_X), whole)
    for rows in ([], [7], [9, 3, 3]):
        assert_allclose(predict(take(NEW_X, rows)), whole[rows], atol=1e-5)


@contract
def test_an_unseen_id_is_its_fields_average(name, task):
    model = fitted(name, task)
    is_user = np.char.startswith(model.encoder.names, "user=")
    first, params = is_user.argmax(), jax.tree.map(np.array, model.params)
    for table in params[1:3]:
        table[0, first] = np.average(table[0, is_user], 0, np.sqrt(model.counts[is_user]))
    twin = replace(model, draws=model.draws._replace(params=params))
    rows = {"item": [1, 2, 3], "price": [0.5, 0.1, -1.0]}
    assert_allclose(
        jaxfm.predict(model, rows | {"user": [99, 0, 0]})[0],
        jaxfm.predict(twin, rows | {"user": [0] * 3})[0],
        atol=1e-5,
    )


def check_recommend(model, queries):
    items, found = jaxfm.recommend(model, queries, item="item", k=3)
    n = len(items)
    pairs = {name: np.repeat(column, 10) for name, column in queries.items()}
    every = jaxfm.predict(model, pairs | {"item": np.tile(np.arange(10), n)}).reshape(n, 10)
    assert_allclose(found, -np.sort(-every)[:, :3], atol=1e-4)
    assert_allclose(found, np.take_along_axis(every, items, 1), atol=1e-4)


@contract
def test_recommend_equals_predict(name, task):
    check_recommend(fitted(name, task), {"user": [0, 5, 99], "price": [0.5, -1.0, 0.2]})


def check_saving(model, folder, X=NEW_X):
    jaxfm.save(model, folder / "model")
    loaded = jaxfm.load(folder / "model")
    assert (loaded.model, repr(loaded)) == (model.model, repr(model))
    assert_allclose(jaxfm.predict(loaded, X), jaxfm.predict(model, X), atol=1e-6)


@contract
def test_save_and_load(name, task, tmp_path):
    check_saving(fitted(name, task), tmp_path)


@contract
def test_the_key_settles_every_bit(name, task):
    jax.tree.map(assert_array_equal, fit(name, task).params, fitted(name, task).params)
    assert not np.array_equal(fit(name, task, key=1).params.factors, fitted(name, task).params.factors)


@slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", MODELS)
def test_ten_epochs_and_ten_more_are_twenty(name, task):
    resumed = fit(name, task, 10, start=fit(name, task, 10))
    jax.tree.map(assert_array_equal, resumed.params, fitted(name, task).params)


@contract
def test_from_params_predicts_the_pure_score(name, task):
    model, few = fitted(name, task), take(NEW_X, slice(9))
    params = jax.tree.map(lambda part: np.asarray(part)[0], model.params)
    found = jaxfm.predict(jaxfm.from_params(params, model.encoder), few)
    assert_allclose(found, scores(params, jaxfm.encode(model.encoder, few)), atol=1e-5)
    assert_array_equal(np.argsort(found), np.argsort(jaxfm.predict(model, few)))


@slow
@pytest.mark.parametrize("name", MODELS)
def test_your_own_loop_trains_and_fit_goes_on_from_it(name):
    encoder, adam = jaxfm.encoder(X, categorical=["user", "item"]), optax.adam(0.03)
    rows = jaxfm.encode(encoder, X)

    @jax.jit
    def train(key):
        def step(_, carry):
            gradient = jax.grad(lambda params: jnp.mean((scores(params, rows) - RATING) ** 2))(carry[0])
            updates, state = adam.update(gradient, carry[1])
            return optax.apply_updates(carry[0], updates), state

        params = jaxfm.init(key, MODELS[name], encoder.n_features, encoder.fields)
        return jax.lax.fori_loop(0, 60, step, (params, adam.init(params)))[0]

    params = train(jax.random.key(0))
    assert skill(jaxfm.from_params(params, encoder)) > 0.8
    assert (
        fit(name, epochs=1, start=params).trace["loss"][0] < 0.6 * fitted(name, "regression").trace["loss"][0]
    )


@pytest.mark.parametrize(("name", "task"), [*QUICK, pytest.param("xdeepfm", "ordinal", marks=slow)])
def test_refusals(name, task):
    model = fitted(name, task)
    for solver in [jaxfm.Gibbs(), jaxfm.ALS()] + [jaxfm.NUTS()] * (name != "ffm"):
        with pytest.raises(ValueError, match=r"cannot fit .* These solvers can: .*SGD"):
            fit(name, task, solver=solver)
    for call in (
        partial(jaxfm.update, model, X, RATING),
        partial(jaxfm.similar, model, "item", [0]),
        partial(jaxfm.interactions, model),
        partial(jaxfm.to_polynomial, random_params(name)),
    ):
        with pytest.raises(ValueError, match="needs an FM"):
            call()
    with pytest.raises(ValueError, match="another kind of model"):
        fit("fm", task, start=model)
    with pytest.raises(ValueError, match="fields in another order"):
        fit(name, task, X=dict(reversed(X.items())), start=model)


# Other inputs and solvers.


@slow
@pytest.mark.parametrize("name", ["ffm", "deepfm"])
def test_ragged_tokens_and_several_numbers(name):
    def with_tokens(table):
        bags = [
            [f"i{item}"] + [f"t{at}" for at in range(60 * (row % 100 == 0))]
            for row, item in enumerate(table["item"])
        ]
        gaps = np.where(np.arange(len(bags)) % 7, np.cos(np.arange(len(bags))), np.nan)
        return {"user": table["user"], "price": table["price"], "bag": bags, "other": gaps}

    model = fit(name, X=with_tokens(X), categorical=["user"])
    assert (model.encoder.n_fields, model.params.fields.count) == (3, 4)
    assert skill(model, with_tokens(NEW_X)) > 0.75


@slow
@pytest.mark.parametrize("name", ["ffm", "deepfm"])
def test_a_side_table_places_ids_without_rows(name, tmp_path):
    side = {"item": np.arange(12), "kind": ["even", "odd"] * 6}
    model = fit(name, categorical=["user"], columns={"item": jaxfm.Id(side=side)})
    cold = {"user": [0, 0, 1, 1], "item": [10, 11, 10, 11], "price": [0.0] * 4}
    assert (jaxfm.predict(model, cold) * [1, -1, -1, 1] > 0.3).all()
    check_saving(model, tmp_path, cold)


@slow
@pytest.mark.parametrize(("name", "rowwise"), [("ffm", False), ("xdeepfm", False), ("deepfm", True)])
def test_your_own_optimiser(name, rowwise):
    assert skill(fit(name, solver=SGD(optax.adam(0.02), 10, rowwise=rowwise))) > 0.75


@slow
def test_a_ranking_stops_on_its_validation_rows():
    model = fit("deepfm", "items", solver=SGD(), validation=take(NEW_X, NEW_RATING > 0))
    found = jaxfm.evaluate(model, take(NEW_X, NEW_RATING > 0))["ndcg"]
    assert_allclose(found, model.trace["validation_ndcg"].max(), atol=0.02)


@slow
@pytest.mark.filterwarnings("ignore:NUTS diverged")
def test_nuts_gives_an_ffm_intervals_and_thompson_sampling(tmp_path):
    solver = jaxfm.NUTS(warmup=60, draws=60, target_accept=0.8)
    model = jaxfm.fit(
        take(X, slice(200)), RATING[:200], model=FFM(1), solver=solver, categorical=["user", "item"]
    )
    assert skill(model) > 0.75
    assert 0.8 < jaxfm.evaluate(model, NEW_X, NEW_RATING)["coverage"] < 0.98
    low, high = jaxfm.interval(model, {"user": [0, 1, 99], "item": [0] * 3, "price": [0.0] * 3}, of="mean")
    assert (high - low)[2] > 1.5 * (high - low)[:2].max()
    check_recommend(model, {"user": [0, 5, 99], "price": [0.5, -1.0, 0.2]})
    items, found = jaxfm.recommend(model, {"user": [0] * 50, "price": [0.0] * 50}, k=1, key=0)
    every = jaxfm.predict_draws(model, {"user": [0] * 10, "item": np.arange(10), "price": [0.0] * 10})
    assert len(np.unique(items)) > 1
    assert abs(found - every.max(1)).min(1).max() < 1e-4
    assert np.isfinite(jaxfm.diagnose(model).max_rhat)
    check_saving(model, tmp_path)


@slow
def test_an_ffms_numpyro_samples_are_not_taken_for_an_fms():
    prior = partial(jaxfm.bayes.prior, FFM(2), len(FIELDS), FIELDS)
    model = jaxfm.from_params(jax.jit(Predictive(prior, num_samples=2))(jax.random.key(0)))
    assert model.model == FFM(2)
    last, rows = jax.tree.map(lambda part: np.asarray(part)[1], model.params), random_rows("general")
    assert_allclose(jaxfm.predict_draws(model, rows)[1], [paper_score(last, x) for x in rows], atol=1e-3)


# Stopping.


@pytest.mark.parametrize("cut", [0.5, 1])
def test_each_setback_cuts_the_rate_and_the_best_epoch_is_kept(cut):
    # The more that is learned, the worse these rows fare.
    model = fit("ffm", solver=SGD(cut=cut), validation=(NEW_X, -NEW_RATING))
    loss, rate, best = (model.trace[name] for name in ("validation_loss", "rate", "best_step"))
    assert_array_equal(best, [loss[: at + 1].argmin() + 1 for at in range(len(loss))])
    assert best[-1] + 3 <= len(loss) < 30
    assert_allclose(np.unique(rate), np.unique([1, cut, cut**2]))
    assert rate[-1] == cut**2
    assert (rate[:3] == 1).all()  # The automatic penalty has yet to settle.
    assert_allclose(jaxfm.evaluate(model, NEW_X, -NEW_RATING)["rmse"] ** 2, loss.min(), rtol=1e-4)


@slow
def test_a_cut_shortens_the_steps():
    cut, uncut = (
        fit("ffm", solver=SGD(l2=1, cut=cut), validation=(NEW_X, -NEW_RATING)).trace["validation_loss"]
        for cut in (1e-6, 1)
    )
    assert np.ptp(cut[-3:]) < 1e-3 < np.ptp(uncut[-3:])


@slow
def test_a_network_stops_on_a_tenth_of_its_own_rows():
    users = np.where(np.arange(1000) < 100, 100 + np.arange(1000), X["user"])
    model = fit("deepfm", X=X | {"user": users}, solver=SGD(epochs=200))
    assert len(model.trace["validation_loss"]) < 200
    is_user = np.char.startswith(model.encoder.names, "user=")
    assert (model.n_rows, model.counts[is_user].sum()) == (1000, 900)
    held_out = int(model.encoder.names[(is_user & (model.counts == 0)).argmax()].removeprefix("user="))
    found = jaxfm.predict(model, {"user": [held_out, -1, 0, 0], "item": [0] * 4, "price": [0.0] * 4})
    assert_allclose(found[0], found[1], atol=1e-5)
    assert "validation_loss" not in fitted("deepfm", "regression").trace
    assert "validation_loss" not in fit("ffm", solver=SGD(epochs=1)).trace


@slow
def test_the_held_out_tenth_counts_by_weight():
    is_wild = np.arange(1000) % 2 == 0
    model = fit("deepfm", y=RATING + 100 * is_wild, weights=np.where(is_wild, 1e-9, 1), solver=SGD(epochs=3))
    assert model.trace["validation_loss"].max() < 3


@slow
def test_a_large_tables_penalty_is_learned_as_well_from_a_sample():
    rng, sizes = np.random.default_rng(0), [60_000, 10_000, 5]
    fields, n = np.repeat(np.arange(3), sizes), 100_000
    index = np.column_stack([size * rng.random(n) ** 3 for size in sizes]).astype(int) + np.cumsum(
        [0, *sizes[:2]]
    )
    matrix = csr_array((np.ones(3 * n), index.ravel(), 3 * np.arange(n + 1)), (n, len(fields)))
    problem = Problem(FM(2), jaxfm.Binary("logit"), matrix, np.zeros(n), np.ones(n), fields, ("a", "b", "c"))
    usage = penalty.usage(problem)
    assert usage.sample is not None
    mass = np.asarray(usage.mass)[:, None]
    table = rng.normal(size=(len(mass), 3)) * 0.3 * mass / (mass + 10)
    params, first = (
        jaxfm.FMParams(0.0, table[:, 0], table[:, 1:]),
        penalty.first_penalty(problem, problem.task, usage, None),
    )
    first = first._replace(prior_variance=np.full((3, 3), 0.05, "f4"), least_variance=np.zeros((3, 3), "f4"))
    sampled, full = (
        jax.jit(penalty.learn)(first, params, None, each, 0.2, None)
        for each in (usage, usage._replace(sample=None))
    )
    assert ((np.asarray(full.prior_variance) > 0.026) & (np.asarray(full.prior_variance) < 0.099)).any()
    jax.tree.map(partial(assert_allclose, rtol=0.05), sampled, full)


# The kinds of column that click logs need.

KINDS = {"user": jaxfm.Id(buckets=1000), "item": jaxfm.Id(min_count=5), "price": jaxfm.Number(bins=4)}
RARE_X = X | {"item": np.where(np.arange(1000) < 8, 100 + np.arange(1000), X["item"])}


@slow
@pytest.mark.parametrize("name", ["fm", "ffm", "gibbs"])
def test_buckets_rare_ids_and_bins(name, tmp_path):
    options = {"solver": jaxfm.Gibbs(20, 20)} if name == "gibbs" else {}
    model = fit(name.replace("gibbs", "fm"), X=RARE_X, categorical=None, columns=KINDS, **options)
    assert skill(model) > 0.75
    rows = {"user": [0] * 6, "item": [100, 777, 0, 0, 0, 0], "price": [0.1, 0.1, 3, 30, -3, -30]}
    found = jaxfm.predict(model, rows)
    assert_allclose(found[::2], found[1::2], atol=1e-6)
    assert found[2] > found[4] + 0.3
    check_recommend(model, {"user": [0, 5], "price": [0.5, -1.0]})
    with pytest.raises(ValueError, match=r"buckets|hash"):
        jaxfm.recommend(model, {"item": [0], "price": [0.0]}, item="user")
    if name != "ffm":
        item = np.tile(np.arange(10), 4)
        new = {"user": [50] * 40 + [0, 1] * 4, "item": [*item, *[60] * 8], "price": [0.1] * 48}
        y = np.append(np.where(item % 2, 1.0, -1.0), [1, -1] * 4)
        model, rows = jaxfm.update(model, new, y), new
        assert (jaxfm.predict(model, new) * y > 0.2).all()
        assert jaxfm.recommend(model, {"user": [50], "price": [0.1]}, k=1)[0][0, 0] % 2 == 1
    check_saving(model, tmp_path, rows)
