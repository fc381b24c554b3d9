import doctest
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxfm
from jaxfm.data.packed import pack
from jaxfm.data.rows import from_csr
from jaxfm.models import core, fm


def literal_score(params, x):
    bias, linear, factors = (np.asarray(part, float) for part in params)
    pairs = sum(factors[i] @ factors[j] * x[i] * x[j] for i in range(len(x)) for j in range(i + 1, len(x)))
    return bias + linear @ x + pairs


def random_case(seed, n=9, rank=3, density=0.5, rows=6):
    rng = np.random.default_rng(seed)
    params = jaxfm.FMParams(*(jnp.asarray(rng.normal(size=shape), "f4") for shape in [(), n, (n, rank)]))
    return params, (rng.normal(size=(rows, n)) * (rng.random((rows, n)) < density)).astype("f4")


@pytest.mark.parametrize(("seed", "rank"), [(0, 0), (1, 1), (2, 3), (3, 20)])
def test_score_is_the_double_sum(seed, rank):
    params, X = random_case(seed, rank=rank)
    X[0] = 0
    expected = [literal_score(params, x) for x in X]
    for rows in (X, from_csr(sparse.csr_array(X))):
        found = jax.jit(jax.vmap(jaxfm.score, (None, 0)))(params, rows)
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("lengths", [[2] * 50, [0, 1, 2] * 9, [3] * 400 + [60, 0, 17]])
def test_packed_rows_score_as_the_double_sum(lengths):
    params, X = random_case(0, n=60, density=1, rows=len(lengths))
    X *= np.random.default_rng(0).permuted(np.arange(60) < np.array(lengths)[:, None], axis=1)
    packed, place = pack(sparse.csr_array(X), 16)
    assert (packed.head is None) == (max(lengths) < 60)
    found = jax.vmap(partial(fm.sum_chunk, partial(fm.look_up, params)))(packed).score().ravel()[place]
    expected = [literal_score(params, x) - float(params.bias) for x in X[-20:]]
    np.testing.assert_allclose(found[-20:], expected, atol=1e-4, rtol=1e-4)


def test_packing_follows_the_non_zeros():
    lengths = np.array([10] * 20_000 + [5_000])
    matrix = sparse.csr_array(
        (np.ones(lengths.sum()), np.concatenate([np.arange(n) for n in lengths]), np.r_[0, lengths.cumsum()])
    )
    assert pack(matrix, 256)[0].rows.index.size < 2 * matrix.nnz


@pytest.mark.parametrize("is_sparse", [False, True])
def test_gradient_matches_finite_differences(is_sparse):
    params, X = random_case(4)
    row = jax.tree.map(lambda part: part[0], from_csr(sparse.csr_array(X))) if is_sparse else X[0]
    gradient = jax.grad(jaxfm.score)(params, row)
    for number, part in enumerate(params):
        for at in np.ndindex(part.shape):
            ends = []
            for step in (1e-4, -1e-4):
                moved = [np.array(array, float) for array in params]
                moved[number][at] += step
                ends.append(literal_score(moved, X[0]))
            assert gradient[number][at] == pytest.approx((ends[0] - ends[1]) / 2e-4, abs=1e-4)


@pytest.mark.parametrize("index", [9, -1])
def test_an_index_out_of_range_is_not_another_feature(index):
    assert np.isnan(jaxfm.score(random_case(0)[0], jaxfm.Rows(jnp.array([0, index]), jnp.ones(2))))


def test_a_vector_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="vmap"):
        jaxfm.score(random_case(0)[0], np.ones(8))


def test_init_is_small_and_follows_its_key():
    first, again, other = (jaxfm.init(jax.random.key(seed), jaxfm.FM(rank=4), 50) for seed in (0, 0, 1))
    assert [part.shape for part in first] == [(), (50,), (50, 4)]
    assert (first.factors == again.factors).all() and (first.factors != other.factors).all()
    assert 0.03 < first.factors.std() < 0.07


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 100])
def test_a_polynomial_becomes_an_fm_and_back(scale):
    rng = np.random.default_rng(0)
    linear, pairs, x = rng.normal(size=7), scale * rng.normal(size=(7, 7)), rng.normal(size=7)
    params = jax.jit(jaxfm.from_polynomial)(0.5, linear, pairs)
    upper = np.triu(pairs, 1)
    assert jaxfm.score(params, x) == pytest.approx(0.5 + linear @ x + x @ upper @ x, abs=1e-4 * max(scale, 1))
    np.testing.assert_allclose(jaxfm.to_polynomial(params).pairs, upper + upper.T, atol=1e-5 * scale)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxfm.FM(rank=-1), "rank"),
        (lambda: jaxfm.FM(rank=2.5), "rank"),
        (lambda: jaxfm.FM(rank=0, linear=False), "every feature"),
        (lambda: jaxfm.Prior(factors=0), "factors"),
        (lambda: jaxfm.Gibbs(draws=0), "draws"),
        (lambda: jaxfm.NUTS(target_accept=1), "target_accept"),
        (lambda: jaxfm.ALS(l2=-1), "l2"),
        (lambda: jaxfm.SGD(l2=[1, float("nan")]), "l2"),
        (lambda: jaxfm.SGD(batch_size=0), "batch_size"),
        (lambda: jaxfm.Binary(link="tanh"), "link"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_every_public_name_loads():
    assert all(callable(getattr(jaxfm, name)) for name in jaxfm.__all__)


def test_the_docstring_of_score_runs():
    assert doctest.testmod(core) == (0, 2)
