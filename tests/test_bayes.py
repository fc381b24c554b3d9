import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import numpyro
import pytest
from numpyro import infer
from planted import MODEL, ratings, rmse
from scipy import stats

import jaxfm
from jaxfm.bayes import GibbsKernel

TABLE, Y, TRUTH = ratings(rows=120, noise=0.6)
ENCODER = jaxfm.encoder(TABLE)
ROWS = jaxfm.encode(ENCODER, TABLE)
SETTINGS = {"model": MODEL, "n_features": ENCODER.n_features, "fields": ENCODER.fields}
REGRESSION = partial(jaxfm.bayes.model, task=jaxfm.Regression(), **SETTINGS)
KEY = jax.random.key(0)


def run(warmup=100, draws=400, **options):
    kernel = GibbsKernel(task=jaxfm.Regression(), **SETTINGS)
    mcmc = infer.MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **options)
    mcmc.run(KEY, ROWS, Y)
    return mcmc


@pytest.fixture(scope="module")
def mcmc():
    return run()


def test_the_kernel_gives_a_posterior_that_the_workflow_takes(mcmc):
    fitted = jaxfm.from_params(mcmc.get_samples(), ENCODER)
    assert fitted.n_draws == 400
    assert rmse(jaxfm.predict(fitted, TABLE), TRUTH) < 0.8 * rmse(Y, TRUTH)


def test_the_kernels_samples_drive_predictive_and_log_likelihood(mcmc):
    samples = mcmc.get_samples()
    means = jaxfm.predict_draws(jaxfm.from_params(samples, ENCODER, jaxfm.Regression()), TABLE)
    spread = np.asarray(samples["noise_precision"])[:, None] ** -0.5
    found = infer.log_likelihood(REGRESSION, samples, ROWS, Y)["y"]
    np.testing.assert_allclose(found, stats.norm(means, spread).logpdf(Y), atol=1e-3)
    noise = (infer.Predictive(REGRESSION, samples)(KEY, ROWS)["y"] - means) / spread
    assert stats.kstest(np.ravel(noise), "norm").pvalue > 1e-3


@pytest.mark.slow
def test_thinning_and_continuing_follow_one_chain(mcmc):
    thinned = run(thinning=5)
    np.testing.assert_allclose(thinned.get_samples()["bias"], mcmc.get_samples()["bias"][4::5], atol=1e-3)
    thinned.post_warmup_state = thinned.last_state
    thinned.run(thinned.last_state.rng_key, ROWS, Y)
    assert thinned.last_state.sampler.sweeps == 900


@pytest.mark.parametrize("method", ["vectorized", "sequential"])
@pytest.mark.slow
def test_chains_differ_and_agree(method):
    samples = run(num_chains=2, chain_method=method).get_samples(group_by_chain=True)
    one, other = (
        jaxfm.predict(jaxfm.from_params({n: s[c] for n, s in samples.items()}, ENCODER), TABLE)
        for c in (0, 1)
    )
    assert 1e-3 < rmse(one, other) < 0.15


@pytest.mark.slow
def test_parallel_chains_differ():
    code = "import test_bayes as t; b = t.run(num_chains=2).get_samples(True)['bias']"
    code += "; print(b.shape, (b[0] != b[1]).all())"
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_PLATFORMS": "cpu",
        "PYTHONWARNINGS": "error::UserWarning",
    }
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=os.path.dirname(__file__),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "(2, 400) True", done.stderr


@pytest.mark.slow
def test_svi_finds_the_interactions():
    table, y, truth = ratings(rows=1000)
    rows, guide = (
        jaxfm.encode(ENCODER, table),
        infer.autoguide.AutoNormal(REGRESSION, init_loc_fn=infer.init_to_median),
    )
    svi = infer.SVI(REGRESSION, guide, numpyro.optim.Adam(0.01), infer.Trace_ELBO())
    found = svi.run(KEY, 3000, rows, y, progress_bar=False).params
    samples = guide.sample_posterior(KEY, found, rows, y, sample_shape=(50,))
    assert rmse(jaxfm.predict(jaxfm.from_params(samples, ENCODER), table), truth) < 0.2


@pytest.mark.slow
def test_an_ordinal_prior_predictive_gives_positions_of_labels():
    task = jaxfm.Ordinal(labels=["low", "middle", "high"], noise_by=[0])
    drawn = jax.jit(infer.Predictive(partial(jaxfm.bayes.model, task=task, **SETTINGS), num_samples=50))(
        KEY, ROWS
    )
    assert set(np.unique(drawn["y"])) == {0, 1, 2}
    assert (np.diff(drawn["cutpoints"]) > 0).all()


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        (jaxfm.Binary(), np.sign(Y), "from 0 to 1"),
        (jaxfm.Regression(), Y[:5], "shape"),
        (jaxfm.Regression("user"), Y, "field numbers"),
    ],
)
def test_the_kernel_names_bad_input(task, y, message):
    with pytest.raises(ValueError, match=message):
        infer.MCMC(GibbsKernel(task=task, **SETTINGS), num_warmup=5, num_samples=1).run(KEY, ROWS, y)


def batch_means(draws):
    """Estimates of each row's mean and variance, with their Monte Carlo standard errors."""
    moments = np.stack([draws, (draws - draws.mean(0)) ** 2], axis=1)
    batches = moments.reshape(20, -1, *moments.shape[1:]).mean(1)
    return batches.mean(0), batches.std(0, ddof=1) / np.sqrt(20)


@pytest.mark.parametrize(
    ("task", "y"),
    [
        pytest.param(jaxfm.Regression(), Y, marks=[pytest.mark.slow, pytest.mark.ci]),
        pytest.param(jaxfm.Binary(), Y > 0, marks=pytest.mark.slow),
        pytest.param(jaxfm.Ordinal(noise_by="user"), np.digitize(Y, [-1, 1]), marks=pytest.mark.slow),
    ],
)
def test_gibbs_agrees_with_nuts_which_does_not_diverge(task, y):
    by_nuts = jaxfm.fit(TABLE, y, model=MODEL, task=task, solver=jaxfm.NUTS(200, 300))
    by_gibbs = jaxfm.fit(TABLE, y, model=MODEL, task=task, solver=jaxfm.Gibbs(100, 4000, thin=1))
    assert not by_nuts.trace["diverging"].any()
    (one, error), (other, other_error) = (
        batch_means(jaxfm.predict_draws(f, TABLE)) for f in (by_nuts, by_gibbs)
    )
    z = (one - other) / np.hypot(error, other_error)
    # Each z is about t with 19 degrees of freedom, whose root mean square is 1.06.
    assert (np.sqrt((z**2).mean(1)) < 1.5).all()
    assert abs(z).max() < stats.t(19).isf(1e-3 / z.size)


def test_the_kernel_refuses_noise_by_a_field_that_is_not_one_hot():
    kernel = GibbsKernel(model=MODEL, task=jaxfm.Regression(noise_by=[0]), n_features=ENCODER.n_features)
    with pytest.raises(ValueError, match="id columns"):
        infer.MCMC(kernel, num_warmup=5, num_samples=1).run(KEY, ROWS, Y)


@pytest.mark.slow
@pytest.mark.ci
def test_a_weight_of_zero_is_no_row_in_the_model(mcmc):
    sites, weights = {name: values[0] for name, values in mcmc.get_samples().items()}, np.arange(len(Y)) % 2
    weighted = infer.util.log_density(REGRESSION, (ROWS, Y), {"weights": weights}, sites)[0]
    odd = jax.tree.map(lambda part: part[1::2], (ROWS, Y))
    np.testing.assert_allclose(weighted, infer.util.log_density(REGRESSION, odd, {}, sites)[0], rtol=1e-5)
