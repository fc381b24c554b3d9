import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxfm.solvers import variates
from jaxfm.tasks import normal
from jaxfm.tasks.belief import mixture_quantiles

BOUNDS = [
    (-normal.FAR, 0.3),
    (-1, 2),
    (4, normal.FAR),
    (30, normal.FAR),
    (-normal.FAR, -200),
    (7, 7.5),
    (-0.01, 0),
]


@pytest.mark.parametrize("shape", [1, 2.5, 40, 5e6])
def test_gamma_variates_have_their_distribution(shape):
    noise = np.random.default_rng(0).standard_normal((*variates.GAMMA_NOISE, 100_000), "f4")
    drawn = jax.jit(variates.gamma)(jnp.full(100_000, shape, "f4"), noise)
    assert stats.kstest(np.asarray(drawn, float), stats.gamma(shape).cdf).pvalue > 1e-3


def test_log_cdf_and_its_slope_hold_in_both_tails():
    x = np.r_[np.linspace(-12, 5, 2001), -np.logspace(1, 3, 50), 0].astype("f4")
    exact = special.log_ndtr(x.astype(float))
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(normal.log_cdf)))(x)
    np.testing.assert_allclose(value, exact, rtol=1e-5)
    np.testing.assert_allclose(slope, np.exp(stats.norm.logpdf(x.astype(float)) - exact), rtol=1e-4)


@jax.jit
def there_and_back(low, high, ranks):
    truncated = normal.between(jnp.float32(low), jnp.float32(high))
    return truncated.quantile(ranks), truncated.rank(truncated.quantile(ranks))


@pytest.mark.parametrize(("low", "high"), BOUNDS)
def test_truncated_quantiles_match_scipy(low, high):
    ranks = np.linspace(-3, 3, 61, dtype="f4")
    exact = stats.truncnorm(low, high)
    values, back = there_and_back(float(low), float(high), ranks)
    np.testing.assert_allclose(values, exact.ppf(special.ndtr(ranks.astype(float))), atol=0.01 * exact.std())
    np.testing.assert_allclose(back[10:-10], ranks[10:-10], atol=0.1 if high < -100 else 0.01)


def test_a_row_s_noise_depends_on_its_number_alone():
    key, rows = jax.random.key(3), jnp.arange(50, dtype="u4")
    drawn, some = (variates.normals(key, part, other=(50,)) for part in (rows, rows[::-7]))
    np.testing.assert_allclose(drawn["other"], jax.random.normal(key, (50,)), atol=1e-4)
    np.testing.assert_allclose(drawn["rows"][::-7], some["rows"], atol=1e-6)
    assert len(np.unique([drawn["rows"], drawn["other"]])) == 100


@pytest.mark.parametrize("is_smooth", [False, True])
def test_a_mixture_s_quantiles_hold_their_shares_however_far_from_normal(is_smooth):
    rng, shares = np.random.default_rng(0), np.array([0.001, 0.05, 0.5, 0.95], "f4")
    mean = (rng.standard_t(2, (40, 64)) * np.logspace(-2, 1, 64)).astype("f4")
    spread = rng.lognormal(0, np.linspace(0, 1, 64), (40, 64)).astype("f4")
    found = np.asarray(mixture_quantiles(mean, spread, jnp.asarray(shares), is_smooth))
    below = special.ndtr((found[:, None] - mean) / spread).mean(1)
    np.testing.assert_allclose(below, np.broadcast_to(shares[:, None], below.shape), atol=5e-4)
