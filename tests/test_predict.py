"""Every kind of prediction against a slow twin in NumPy and SciPy. The posteriors are made up."""

from dataclasses import replace
from itertools import combinations

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import norm
from sklearn import metrics
from tiny import X, Y, take

import jaxfm
from jaxfm import Binary, Ordinal, Regression
from jaxfm.workflow.beliefs import summarise_chunks

ENCODER = jaxfm.encoder(X, categorical=["user", "item"])
ROWS, LABELS, DRAWS = take(X, slice(30)), (1, 2, 3, 4.5), 20
TASKS = {
    "regression": Regression(),
    "noise_by": Regression(noise_by=["user", "item"]),
    "probit": Binary("probit"),
    "logit": Binary("logit"),
    "ordinal": Ordinal(labels=LABELS),
    "ordinal noise_by": Ordinal(noise_by=["user", "item"], labels=LABELS),
}


def make_sites(task, encoder=ENCODER, draws=DRAWS, rank=2):
    rng, n, k = np.random.default_rng(0), encoder.n_features, rank + 1

    def scattered(*shape):
        return 0.5 * rng.normal(size=shape) + 0.2 * rng.normal(size=(draws, *shape))

    roots = rng.normal(size=(draws, encoder.n_fields, k, k))
    sites = {"bias": scattered(), "linear": scattered(n), "factors": scattered(n, rank)}
    sites |= {
        "field_mean": scattered(encoder.n_fields, k),
        "field_precision": roots @ roots.mT + 2 * np.eye(k),
    }
    if isinstance(task, Regression):
        sites["noise_precision"] = rng.uniform(2, 4, draws)
    if isinstance(task, Ordinal):
        sites["cutpoints"] = np.cumsum(rng.uniform(0.5, 1, (draws, len(task.labels) - 1)), axis=1) - 1.5
    if task.noise_by:
        sites["noise_weights"] = np.where(np.arange(n) < 14, rng.uniform(0.3, 3, (draws, n)), 1)
        sites["noise_shape"] = rng.uniform(3, 6, (draws, len(task.noise_by)))
    return sites


def dense(table):
    price = (table["price"] - X["price"].mean()) / X["price"].std()
    return np.column_stack([np.eye(8)[table["user"]], np.eye(6)[table["item"]], price])


def slow_scores(sites, x):
    """[draws, rows], by the sum over pairs."""
    score, factors = sites["bias"][:, None] + sites["linear"] @ x.T, sites["factors"]
    for i, j in combinations(range(x.shape[1]), 2):
        score += np.outer((factors[:, i] * factors[:, j]).sum(-1), x[:, i] * x[:, j])
    return score


def slow_noise(sites, table):
    """The standard deviation of each draw's noise in each row."""
    precision = np.outer(sites.get("noise_precision", np.ones(DRAWS)), np.ones(len(table["user"])))
    if "noise_weights" in sites:
        precision *= sites["noise_weights"][:, table["user"]] * sites["noise_weights"][:, 8 + table["item"]]
    return precision**-0.5


def slow_probabilities(task, sites, score, noise):
    """[draws, rows, labels]."""
    if isinstance(task, Binary):
        positive = (expit if task.link == "logit" else norm.cdf)(score)
        return np.stack([1 - positive, positive], axis=-1)
    below = norm.cdf(sites["cutpoints"][:, None], score[..., None], noise[..., None])
    return np.diff(below, prepend=0, append=1)


def mixture_interval(means, spreads, level):
    def quantile(row, share):
        return brentq(lambda y: norm.cdf(y, means[:, row], spreads[:, row]).mean() - share, -99, 99)

    return np.array(
        [[quantile(row, 0.5 + side * level / 2) for row in range(means.shape[1])] for side in (-1, 1)]
    )


def case(name):
    task, sites = TASKS[name], make_sites(TASKS[name])
    return (
        jaxfm.from_params(sites, ENCODER, task),
        sites,
        slow_scores(sites, dense(ROWS)),
        slow_noise(sites, ROWS),
    )


@pytest.mark.parametrize("name", ["regression", "noise_by"])
def test_regression(name):
    model, _, score, noise = case(name)
    assert_allclose(jaxfm.predict_draws(model, ROWS), score, atol=1e-5)
    assert_allclose(jaxfm.predict(model, ROWS), score.mean(0), atol=1e-5)
    assert_allclose(jaxfm.interval(model, ROWS, 0.6), mixture_interval(score, noise, 0.6), atol=1e-3)
    y, (low, high) = Y["rating"][:30], mixture_interval(score, noise, 0.9)
    expected = {
        "rmse": metrics.root_mean_squared_error(y, score.mean(0)),
        "mae": metrics.mean_absolute_error(y, score.mean(0)),
        "log_density": np.log(norm.pdf(y, score, noise).mean(0)).mean(),
        "coverage": np.mean((low <= y) & (y <= high)),
    }
    assert 0 < expected["coverage"] < 1
    assert jaxfm.evaluate(model, ROWS, y) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["probit", "logit"])
def test_binary(name):
    model, sites, score, noise = case(name)
    draws = slow_probabilities(model.task, sites, score, noise)
    y, mean = Y["liked"][:30], draws.mean(0)
    assert_allclose(jaxfm.predict_draws(model, ROWS), draws[..., 1], atol=1e-5)
    assert_allclose(jaxfm.predict(model, ROWS), mean[:, 1], atol=1e-5)
    assert_allclose(jaxfm.probabilities(model, ROWS), mean, atol=1e-5)
    # A quarter of 20 draws falls between two of them, so take a level that does not.
    ends = np.quantile(draws[..., 1], [0.125, 0.875], axis=0, method="inverted_cdf")
    assert_allclose(jaxfm.interval(model, ROWS, 0.75), ends, atol=1e-4)
    expected = {
        "auc": metrics.roc_auc_score(y, mean[:, 1]),
        "accuracy": metrics.accuracy_score(y, mean.argmax(1)),
        "log_loss": metrics.log_loss(y, mean),
        "log_density": -metrics.log_loss(y, mean),
    }
    assert jaxfm.evaluate(model, ROWS, y) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["ordinal", "ordinal noise_by"])
def test_ordinal(name):
    model, sites, score, noise = case(name)
    draws, values = slow_probabilities(model.task, sites, score, noise), np.array(LABELS)
    codes, mean = Y["stars"][:30] - 1, draws.mean(0)
    assert_allclose(jaxfm.predict_draws(model, ROWS), draws @ values, atol=1e-5)
    assert_allclose(jaxfm.probabilities(model, ROWS), mean, atol=1e-5)
    low, high = (values[(mean.cumsum(1) >= share).argmax(1)] for share in (0.05, 0.95))
    assert_array_equal(jaxfm.interval(model, ROWS), (low, high))
    y = values[codes]
    expected = {
        "rmse": metrics.root_mean_squared_error(y, mean @ values),
        "mae": metrics.mean_absolute_error(y, mean @ values),
        "accuracy": metrics.accuracy_score(codes, mean.argmax(1)),
        "log_loss": metrics.log_loss(codes, mean),
        "log_density": -metrics.log_loss(codes, mean),
        "coverage": np.mean((low <= y) & (y <= high)),
    }
    assert jaxfm.evaluate(model, ROWS, y) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["regression", "ordinal", "ordinal noise_by"])
def test_an_interval_of_the_mean_is_that_of_the_draws(name):
    model, *_ = case(name)
    ends = np.quantile(jaxfm.predict_draws(model, ROWS), [0.125, 0.875], axis=0, method="inverted_cdf")
    assert_allclose(jaxfm.interval(model, ROWS, 0.75, of="mean"), ends, atol=1e-3)


def test_units_and_clipping_apply_to_every_figure():
    plain, _, score, noise = case("regression")
    model = replace(plain, units=Regression().fixed_target(1e6, 10, (1e6 - 5, 1e6 + 5.1)))
    clipped = (1e6 + 10 * score).clip(1e6 - 5, 1e6 + 5.1)
    assert_allclose(jaxfm.predict(model, ROWS), clipped.mean(0), rtol=0, atol=1e-4)
    low, high = jaxfm.interval(model, ROWS)
    assert (low.min(), high.max()) == (1e6 - 5, 1e6 + 5.1)
    y = 1e6 + 10 * Y["rating"][:30]
    density = np.log(norm.pdf(y, 1e6 + 10 * score, 10 * noise).mean(0)).mean()
    assert jaxfm.evaluate(model, ROWS, y)["log_density"] == pytest.approx(density, rel=1e-5)


def test_auc_counts_ties_as_half_and_is_nan_for_one_label():
    model, table = case("probit")[0], ROWS | {"price": np.zeros(30), "item": np.zeros(30, int)}
    expected = metrics.roc_auc_score(Y["liked"][:30], jaxfm.predict(model, table))
    assert jaxfm.evaluate(model, table, Y["liked"][:30])["auc"] == pytest.approx(expected)
    assert np.isnan(jaxfm.evaluate(model, table, np.ones(30))["auc"])


def test_a_far_tail_keeps_its_probability():
    model = jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(1), np.ones((1, 0))), task=Binary("probit"))
    assert jaxfm.probabilities(model, [[9.0]])[0, 0] == pytest.approx(norm.sf(9), rel=1e-4, abs=0)
    assert jaxfm.evaluate(model, [[40.0]], [0])["log_loss"] == pytest.approx(-norm.logsf(40), rel=1e-5)


@pytest.mark.filterwarnings("ignore:Most of column")
def test_unseen_features_have_the_moments_of_draws_from_their_fields():
    encoder = jaxfm.encoder({"user": ["ann", "bo"], "tags": [{"a": 1}, {"b": 1}]})
    sites = {name: part[[0, 0]] for name, part in make_sites(Regression(), encoder).items()}
    table = {"user": ["new", "ann", "new"], "tags": [{"a": 2}, {"b": 1, "x": 2, "y": -1}, {"x": 1.5, "y": 2}]}
    # The same rows, with a column for each of the new user, x and y.
    x = np.array([[0, 0, 2, 0, 1, 0, 0], [1, 0, 0, 1, 0, 2, -1], [0, 0, 0, 0, 1, 1.5, 2]])
    rng, size = np.random.default_rng(1), 200_000
    means, covariances = sites["field_mean"][0], np.linalg.inv(sites["field_precision"][0])
    new = np.stack([rng.multivariate_normal(means[g], covariances[g], size) for g in (0, 1, 1)], axis=1)
    known = np.column_stack([sites["linear"][0], sites["factors"][0]])
    theta = np.concatenate([np.broadcast_to(known, (size, 4, 3)), new], axis=1)
    score = slow_scores({"bias": sites["bias"][:1], "linear": theta[..., 0], "factors": theta[..., 1:]}, x)

    model = jaxfm.from_params(sites, encoder)
    low, high = jaxfm.interval(model, table, 2 * norm.cdf(1) - 1, of="mean")
    squares = (score - score.mean(0)) ** 2
    assert (abs(jaxfm.predict(model, table) - score.mean(0)) < 4 * score.std(0) / size**0.5).all()
    assert (abs(((high - low) / 2) ** 2 - squares.mean(0)) < 4 * squares.std(0) / size**0.5).all()


def with_a_new_user(sites):
    """The mean and variance of the score of a new user, item 0 and an average price, in each draw."""
    h = np.column_stack([np.ones(DRAWS), sites["factors"][:, 8]])
    mean = sites["bias"] + sites["linear"][:, 8] + (sites["field_mean"][:, 0] * h).sum(1)
    variance = np.einsum("dk,dkl,dl->d", h, np.linalg.inv(sites["field_precision"][:, 0]), h)
    table = ROWS | {
        "user": [99, *ROWS["user"][1:]],
        "item": [0] * 30,
        "price": np.full(30, X["price"].mean()),
    }
    return table, mean, variance


@pytest.mark.parametrize(("name", "tolerance"), [("probit", 1e-5), ("logit", 0.01), ("ordinal", 1e-5)])
def test_an_unseen_ids_doubt_is_integrated_out_of_probabilities(name, tolerance):
    model, sites, *_ = case(name)
    table, mean, variance = with_a_new_user(sites)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    score = mean[:, None] + np.outer(variance**0.5, nodes)
    expected = (
        weights @ slow_probabilities(model.task, sites, score, np.ones_like(score)).mean(0) / weights.sum()
    )
    assert_allclose(jaxfm.probabilities(model, table)[0], expected, atol=tolerance)


def test_an_unseen_id_has_the_average_noise_variance_of_its_column():
    model, sites, *_ = case("noise_by")
    (table, mean, variance), shape = with_a_new_user(sites), sites["noise_shape"][:, 0]
    noise = shape / (shape - 1) / sites["noise_precision"] / sites["noise_weights"][:, 8]
    expected = mixture_interval(mean[:, None], (variance + noise)[:, None] ** 0.5, 0.9)
    assert_allclose(np.array(jaxfm.interval(model, table))[:, :1], expected, atol=1e-3)


def test_ragged_rows_over_many_chunks():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9000, 40)) * (rng.random((9000, 40)) < 0.05)
    x[::97], x[-1] = rng.normal(size=(93, 40)), 0
    sites = {name: rng.normal(size=(3, *shape)) for name, shape in (("bias", ()), ("linear", (40,)))}
    sites["factors"] = 0.3 * rng.normal(size=(3, 40, 30))
    predicted = jaxfm.predict_draws(jaxfm.from_params(sites), sparse.csr_array(x))
    assert_allclose(predicted, slow_scores(sites, x), atol=2e-4)


@pytest.mark.parametrize(("n_rows", "n_features", "width"), [(20, 40, 40), (500, 600, 70), (20, 600, 9)])
def test_dense_wide_and_narrow_rows(n_rows, n_features, width):
    rng = np.random.default_rng(0)
    x = rng.permuted(np.pad(rng.normal(size=(n_rows, width)), [(0, 0), (0, n_features - width)]), axis=1)
    draws = jaxfm.FMParams(
        *(rng.normal(size=shape) / 3 for shape in [3, (3, n_features), (3, n_features, 2)])
    )
    pairs = np.triu(draws.factors @ draws.factors.mT, 1)
    expected = draws.bias[:, None] + draws.linear @ x.T + (x @ pairs * x).sum(-1)
    assert_allclose(jaxfm.predict_draws(jaxfm.from_params(draws), x), expected, atol=1e-4)


def test_a_thousand_batch_sizes_compile_a_few_times_and_keep_nothing():
    model, rng = jaxfm.from_params(make_sites(Regression(), draws=3), ENCODER), np.random.default_rng(0)
    rows = take(X, rng.integers(240, size=5000))
    jaxfm.predict(model, rows)
    compiled, arrays = summarise_chunks._cache_size(), len(jax.live_arrays())
    for size in np.geomspace(1, 5000, 1000).astype(int):
        jaxfm.predict(model, take(rows, slice(size)))
    assert 1 <= summarise_chunks._cache_size() - compiled <= 3
    assert len(jax.live_arrays()) <= arrays


def test_a_few_rows_of_any_length_share_their_code():
    model = jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(300), np.ones((300, 1))))
    compiled = summarise_chunks._cache_size()
    for length in range(2, 100):
        x = np.arange(300) < np.array([[length], [0], [9]])
        assert_allclose(jaxfm.predict(model, x), [length * (length + 1) / 2, 0, 45])
    assert summarise_chunks._cache_size() - compiled <= 1


def test_a_large_batch_with_a_few_unseen_ids_keeps_its_order():
    model = jaxfm.from_params(make_sites(Binary(), draws=128), ENCODER, Binary())
    small, y = ROWS | {"user": np.append([99, 98], ROWS["user"][2:])}, Y["liked"][:30]
    # Enough rows for several chunks, and for those with unseen ids to go apart.
    rows = np.random.default_rng(0).permutation(np.tile(np.arange(30), 550))
    large = take(small, rows)
    assert_allclose(jaxfm.predict_draws(model, large), jaxfm.predict_draws(model, small)[:, rows], atol=1e-5)
    expected = metrics.log_loss(y, jaxfm.predict_draws(model, small).mean(0))
    assert jaxfm.evaluate(model, large, y[rows])["log_loss"] == pytest.approx(expected, rel=1e-5)


def test_an_unseen_id_widens_the_interval_of_an_expected_label():
    model, sites, *_ = case("ordinal")
    table, mean, variance = with_a_new_user(sites)
    score = np.random.default_rng(0).normal(mean, variance**0.5, (10_000, DRAWS)).T
    means = slow_probabilities(model.task, sites, score, np.ones_like(score)) @ LABELS
    ends = np.array(jaxfm.interval(model, table, 0.8, of="mean"))
    assert [np.mean(means < end) for end in ends[:, 0]] == pytest.approx([0.1, 0.9], abs=0.01)
    seen = {name: np.asarray(column)[1:] for name, column in table.items()}
    assert_allclose(ends[:, 1:], jaxfm.interval(model, seen, 0.8, of="mean"), atol=1e-5)


def test_no_rows_give_empty_results():
    model, none = case("ordinal")[0], take(X, slice(0))
    assert jaxfm.predict(model, none).shape == (0,)
    assert jaxfm.predict_draws(model, none).shape == (DRAWS, 0)
    assert jaxfm.probabilities(model, none).shape == (0, 4)
    assert np.shape(jaxfm.interval(model, none)) == (2, 0)
    with pytest.raises(ValueError, match="no rows to evaluate"):
        jaxfm.evaluate(model, none, [])


def test_samples_grouped_by_chain_keep_their_chains(tmp_path):
    flat, sites, *_ = case("noise_by")
    grouped = {name: part.reshape(2, 10, *part.shape[1:]) for name, part in sites.items()}
    model = jaxfm.from_params(grouped, ENCODER, flat.task)
    assert_array_equal(jaxfm.predict_draws(model, ROWS), jaxfm.predict_draws(flat, ROWS))
    grouped["bias"] = grouped["bias"] + [[0], [9]]
    jaxfm.save(jaxfm.from_params(grouped, ENCODER, flat.task), tmp_path / "model")
    diagnosis = jaxfm.diagnose(jaxfm.load(tmp_path / "model"), ROWS)
    assert (diagnosis.chains, diagnosis.draws, diagnosis.converged) == (2, 10, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear": np.zeros((DRAWS, 14))}, "params must have shapes"),
        ({"linear": np.zeros((DRAWS, 14)), "factors": np.zeros((DRAWS, 14, 2))}, "14 features"),
        ({"bias": np.full(DRAWS, np.nan)}, "bias holds NaN"),
        ({"cutpoints": None}, 'needs "cutpoints"'),
        ({"cutpoints": np.zeros(3)}, r"cutpoints must begin with the axes \(20,\)"),
        ({"cutpoints": np.zeros((DRAWS, 2))}, r"cutpoints must have the shape \(20, 3\)"),
        ({"cutpoints": np.tile([0, 2, 1], (DRAWS, 1))}, "cutpoints must rise"),
        ({"noise_weights": np.ones((DRAWS, 8))}, "noise_weights must have the shape"),
        ({"noise_weights": np.zeros((DRAWS, 15))}, "noise_weights must be positive"),
        ({"noise_shape": None}, "noise_by must be"),
        ({"factors": None}, "lack the sites"),
    ],
)
def test_samples_that_do_not_fit_together_are_refused(change, message):
    task = TASKS["ordinal noise_by"]
    sites = {name: part for name, part in (make_sites(task) | change).items() if part is not None}
    with pytest.raises(ValueError, match=message):
        jaxfm.from_params(sites, ENCODER, task)


def test_questions_that_a_model_cannot_answer_are_refused():
    (model, sites, *_), binary = case("regression"), case("probit")[0]
    point = jaxfm.from_params({name: part[0] for name, part in sites.items()}, ENCODER)
    noiseless = jaxfm.from_params(model.params, ENCODER)
    for call, message in [
        (lambda: jaxfm.interval(point, ROWS), r"Gibbs\(\) or NUTS\(\)"),
        (lambda: jaxfm.interval(noiseless, ROWS), "no 'noise_precision'"),
        (lambda: jaxfm.interval(binary, ROWS, of="observation"), "of='mean'"),
        (lambda: jaxfm.interval(model, ROWS, of="median"), "of must be"),
        (lambda: jaxfm.interval(model, ROWS, 90), "level must be"),
        (lambda: jaxfm.probabilities(model, ROWS), "no labels"),
        (lambda: jaxfm.evaluate(model, ROWS), "no target"),
        (lambda: jaxfm.predict(ROWS, model), "Expected the result of fit"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert set(jaxfm.evaluate(point, ROWS, Y["rating"][:30])) == {"rmse", "mae"}


@pytest.mark.parametrize("task", [Regression(), Binary("probit")])
def test_a_score_that_overflows_is_an_error(task):
    model = jaxfm.from_params(jaxfm.FMParams(0.0, np.zeros(2), np.ones((2, 1))), task=task)
    for function in (jaxfm.predict, jaxfm.probabilities)[: 1 + isinstance(task, Binary)]:
        with pytest.raises(FloatingPointError, match="row 1 overflows"):
            function(model, [[1, 1], [1e30, 1e30]])
