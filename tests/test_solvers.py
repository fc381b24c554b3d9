import itertools

import jax
import numpy as np
import optax
import pytest
from planted import MODEL, ratings, rmse
from scipy import sparse, stats

import jaxfm
from jaxfm import ALS, SGD, Gibbs
from jaxfm.solvers import gibbs
from jaxfm.solvers.problem import Problem

TABLE, Y, _ = ratings()
NEW, _, TRUTH = ratings(seed=1)
AS_IS = {"columns": jaxfm.Number(scale=False)}


@pytest.mark.parametrize(
    "solver", [Gibbs(), ALS(), SGD(epochs=100)], ids=lambda solver: type(solver).__name__
)
def test_planted_interactions_are_recovered_with_nothing_tuned(solver):
    assert TRUTH.std() > 1
    assert rmse(jaxfm.predict(jaxfm.fit(TABLE, Y, model=MODEL, solver=solver), NEW), TRUTH) < 0.2


@pytest.mark.parametrize("solver", [Gibbs(), ALS(), SGD()], ids=lambda solver: type(solver).__name__)
def test_noise_is_not_fitted(solver):
    noise = np.random.default_rng(0).normal(size=len(Y))
    assert jaxfm.predict(jaxfm.fit(TABLE, noise, model=MODEL, solver=solver), NEW).std() < 0.25


@pytest.mark.parametrize("weight", [1, 1e4, 1e8])
def test_a_target_without_noise_is_fitted_exactly(weight):
    rng = np.random.default_rng(0)
    table = {"user": rng.choice(list("ab"), 250), "item": rng.choice(list("xyz"), 250)}
    y = (table["user"] == "a") * (table["item"] == "x") + 0.3 * (table["item"] == "y")
    fitted = jaxfm.fit(table, y, model=MODEL, weights=np.full(250, weight))
    np.testing.assert_allclose(jaxfm.predict(fitted, table), y, atol=0.005)


@pytest.mark.slow
def test_a_bag_of_words_is_fitted():
    rng = np.random.default_rng(0)
    X = sparse.random_array(
        (3000, 60), density=0.1, rng=rng, data_sampler=lambda size: np.ones(size)
    ).toarray()
    X[0] = 1
    factors = 0.5 * rng.normal(size=(60, 2))
    truth = ((X @ np.triu(factors @ factors.T, 1)) * X).sum(1)
    y = truth + 0.3 * rng.normal(size=3000)
    fitted = jaxfm.fit(sparse.csr_array(X[:2500]), y[:2500], model=MODEL, solver=Gibbs(40, 40))
    assert rmse(jaxfm.predict(fitted, X[2500:]), truth[2500:]) < 0.1 * truth[2500:].std()


@pytest.mark.slow
def test_rank_zero_gibbs_matches_the_closed_form_posterior():
    """Given the field's variance the model is conjugate, and that is summed over on a grid."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 3))
    y = X @ [1.0, -0.5, 0.2] + 0.7 * rng.normal(size=12)
    y = (y - y.mean()) / y.std()
    # This holds the noise precision at 2. Few degrees let the scale mix within a batch of draws, without
    # which the batches would understate the Monte Carlo error.
    prior = jaxfm.Prior(degrees=4, noise_shape=2e6, noise_rate=1e6)
    fitted = jaxfm.fit(X, y, model=jaxfm.FM(0, prior=prior), solver=Gibbs(50, 4000, thin=3), **AS_IS)
    draws = jaxfm.predict_draws(fitted, X)

    weights, firsts, seconds = [], [], []
    ratios = prior.degrees / stats.chi2(prior.degrees).ppf(np.arange(0.01, 1, 0.02))
    for scale, ratio in itertools.product(np.arange(0.01, 5, 0.02), ratios):
        kernel = prior.bias**2 + X @ (prior.linear**2 + ratio * scale**2 * np.eye(3)) @ X.T
        inverse = np.linalg.inv(kernel + np.eye(12) / 2)
        weights.append(np.exp(-(scale**2 + y @ inverse @ y) / 2) * np.sqrt(np.linalg.det(inverse)))
        firsts.append(kernel @ inverse @ y)
        seconds.append(firsts[-1] ** 2 + np.diag(kernel - kernel @ inverse @ kernel))
    for found, exact in ((draws, firsts), (draws**2, seconds)):
        batches = found.reshape(40, 100, 12).mean(1)
        error = batches.mean(0) - np.average(exact, axis=0, weights=weights)
        assert (abs(error) < 4 * batches.std(0, ddof=1) / np.sqrt(40)).all()


@pytest.mark.parametrize(("y", "l2"), [(Y, 0), (Y, 2.0), (Y, {"user": 1, "item": 5}), (Y > 0, 1.0)])
def test_the_objective_of_als_never_rises(y, l2):
    objective = jaxfm.fit(TABLE, y, model=MODEL, solver=ALS(40, l2)).trace["objective"]
    assert objective[-1] < 0.7 * objective[0]
    assert (np.diff(objective) < 1e-6 * objective[0]).all()


def objective_gradient(fitted, l2):
    """Of Σ residual² + l2 Σ θ², by the pure core alone."""
    rows, y = jaxfm.encode(fitted.encoder, TABLE), (Y - Y.mean()) / Y.std()

    def objective(params):
        residual = y - jax.vmap(jaxfm.score, (None, 0))(params, rows)
        return residual @ residual + l2 * (params.linear @ params.linear + (params.factors**2).sum())

    return optax.tree.norm(jax.grad(objective)(jax.tree.map(lambda part: part[0], fitted.params)))


@pytest.mark.parametrize(
    "solver", [ALS(600, l2=3.0), SGD(epochs=1500, batch_size=250, l2=3.0)], ids=["ALS", "SGD"]
)
def test_point_solvers_reach_a_minimum_of_the_stated_objective(solver):
    fitted = jaxfm.fit(TABLE, Y, model=MODEL, solver=solver)
    assert objective_gradient(fitted, 3.0) < 0.05 < 1 < objective_gradient(fitted, 2.0)


def test_rowwise_adagrad_equals_dense_adagrad():
    optimizer = optax.adagrad(0.3)
    dense, rowwise = (
        jaxfm.fit(TABLE, Y, model=MODEL, solver=SGD(optimizer, epochs=5, l2=0, rowwise=rowwise)).params
        for rowwise in (False, True)
    )
    assert abs(dense.factors).max() > 0.3
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=1e-4), dense, rowwise)


def test_an_optimiser_keeps_its_dense_meaning():
    """Three full-batch steps of Adam with weight decay, against a loop written by hand."""
    optimizer = optax.adamw(0.05, weight_decay=0.5)
    one, four = (jaxfm.fit(TABLE, Y, model=MODEL, solver=SGD(optimizer, n, 250, l2=0)) for n in (1, 4))
    rows, y = jaxfm.encode(one.encoder, TABLE), (Y - Y.mean()) / Y.std()
    slope = jax.jit(
        jax.grad(lambda params: optax.l2_loss(jax.vmap(jaxfm.score, (None, 0))(params, rows), y).mean())
    )
    params, state = one.state.params, one.state.optimizer_state
    for _ in range(3):
        updates, state = optimizer.update(slope(params), state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params.factors[: one.encoder.n_features], four.params.factors[0], atol=1e-5)


@pytest.mark.parametrize("solver", [ALS(5), SGD(epochs=5)], ids=["ALS", "SGD"])
def test_terms_that_are_off_stay_zero(solver):
    params = jaxfm.fit(TABLE, Y + 3, model=jaxfm.FM(2, bias=False, linear=False), solver=solver).params
    assert not params.bias.any() and not params.linear.any() and params.factors.all()


@pytest.mark.parametrize(
    "solver", [Gibbs(5, 3), ALS(3), SGD(epochs=3)], ids=lambda solver: type(solver).__name__
)
def test_a_second_fit_on_other_rows_compiles_nothing(solver, caplog):
    jaxfm.fit(TABLE, Y, model=MODEL, solver=solver)
    table, y, _ = ratings(seed=5, rows=241)
    with jax.log_compiles():
        jaxfm.fit(table, y, model=MODEL, solver=solver, key=7)
        assert not [message for message in caplog.messages if message.startswith("Compiling")]
        jax.jit(lambda x: x)(1)
    assert any(message.startswith("Compiling") for message in caplog.messages)


def test_the_compiled_sweep_does_not_grow_with_fields_or_colours():
    def operations(n_features, n_fields):
        X, fields = sparse.csr_array(np.ones((30, n_features), "f4")), np.arange(n_features) % n_fields
        problem = Problem(
            MODEL, jaxfm.Regression(), X, Y[:30], np.ones(30), fields, tuple(map(str, range(n_fields)))
        )
        run = Gibbs(thin=1).prepare(problem)
        lowered = gibbs.step.lower(MODEL, jaxfm.Regression, jax.random.key(0), run.init(), run.data)
        return lowered.as_text().count("\n")

    assert max(operations(40, 40), operations(2000, 2)) < 1.05 * operations(6, 2)


@pytest.mark.parametrize("solver", [Gibbs(), ALS()], ids=["Gibbs", "ALS"])
def test_an_unseen_id_leans_towards_the_ids_with_more_rows(solver):
    """Four busy users at +1 and eight quiet ones at −1: the even average is −1/3, and by √rows it is +1/5."""
    rng, users = np.random.default_rng(0), np.repeat(np.arange(12), [45] * 4 + [5] * 8)
    table = {"user": [f"u{number}" for number in users], "item": rng.choice(list("xyz"), len(users))}
    y = np.where(users < 4, 1, -1) + 0.05 * rng.normal(size=len(users))
    fitted = jaxfm.fit(table, y, model=MODEL, solver=solver)
    found = jaxfm.predict(fitted, {"user": ["new", "u0", "u0"], "item": list("xxx")})[0]
    assert found == pytest.approx(0.2, abs=0.1)


def test_a_step_is_a_batchs_mean_when_a_long_row_enlarges_the_batches():
    """The rows make two batches of about eight, and each step closes a tenth of the gap."""
    X, y = np.zeros((16, 3000)), np.tile([1.0, -1.0], 8)
    X[0], X[:, 0] = 1, y
    solver = SGD(optax.sgd(0.1), epochs=1, batch_size=2, l2=0)
    fitted = jaxfm.fit(X, y, model=jaxfm.FM(0), task=jaxfm.Regression(), solver=solver, **AS_IS)
    assert fitted.params.linear[0, 0] == pytest.approx(1 - 0.9**2, abs=0.002)


@pytest.mark.parametrize("rows", [20, 100, 250])
def test_few_rows_of_grades_are_fitted(rows):
    table, stars = {name: column[:rows] for name, column in TABLE.items()}, 1 + np.digitize(Y[:rows], [-1, 1])
    assert jaxfm.fit(table, stars, model=MODEL, solver=ALS(2)).units.levels == ((1, 3) if rows >= 30 else ())


def test_the_one_hot_fields_of_a_matrix_are_found_beside_amounts():
    rng = np.random.default_rng(0)
    X = np.hstack(
        [np.eye(4)[rng.integers(4, size=50)], np.eye(3)[rng.integers(3, size=50)], rng.normal(size=(50, 2))]
    )
    assert jaxfm.fit(X, Y[:50], model=MODEL, solver=ALS(1)).one_hot == (0, 1)


def test_a_penalty_given_as_an_array_is_saved(tmp_path):
    jaxfm.save(jaxfm.fit(TABLE, Y, model=MODEL, solver=ALS(1, np.array([1.0, 2.0]))), tmp_path / "model")
    assert jaxfm.load(tmp_path / "model").solver.l2 == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "task"),
    [
        (Gibbs(), jaxfm.Regression(noise_by="user")),
        (Gibbs(), jaxfm.Ordinal()),
        (ALS(), jaxfm.Binary()),
        (SGD(), jaxfm.Ordinal()),
        (SGD(optax.adam(0.05)), jaxfm.Binary()),
    ],
)
def test_fits_work_with_64_bit_jax(solver, task):
    y = Y > 0 if isinstance(task, jaxfm.Binary) else np.digitize(Y, [-0.5, 0.5])
    with jax.enable_x64():
        fitted = jaxfm.fit(TABLE, y, model=MODEL, task=task, solver=solver)
        found = jaxfm.predict(fitted, NEW | {"user": ["new", *NEW["user"][1:]]})
    assert np.corrcoef(found, TRUTH)[0, 1] > 0.7


@pytest.mark.slow
def test_sgd_loses_little_to_a_rank_that_is_far_too_high():
    rng = np.random.default_rng(5)
    (user, item), (users, items) = rng.integers(400, size=(2, 30_000)), rng.normal(size=(2, 400, 6))
    y = 0.4 * (users[user] * items[item]).sum(1) + rng.normal(size=30_000)
    train, test = ({"user": user[rows], "item": item[rows], "y": y[rows]} for rows in np.s_[3000:, :3000])
    fits = [
        jaxfm.fit(train, "y", columns=jaxfm.Id(), model=jaxfm.FM(rank), solver=jaxfm.SGD())
        for rank in (16, 256)
    ]
    low, high = (jaxfm.evaluate(fitted, test)["rmse"] for fitted in fits)
    assert high < 1.02 * low
