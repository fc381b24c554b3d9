"""Matrices and Rows: features, fields and containers."""

import gzip
import os
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from jaxfm.data.columns import Number
from jaxfm.data.encoder import design, encode, encoder, identity
from jaxfm.data.rows import Rows, from_csr, to_csr


def mixed_matrix(rng, rows):
    def sometimes(rate):
        return rng.random(rows) < rate

    return np.column_stack(
        [
            sometimes(0.7),
            rng.normal(50, 5, rows) * sometimes(0.8),
            np.zeros(rows),
            rng.normal(0, 9, rows) * sometimes(0.2),
            np.where(sometimes(0.2), np.nan, 1.7e9 + rng.integers(1000, size=rows)),
            rng.lognormal(0, 3, rows) * sometimes(0.3),
            np.where(sometimes(0.7), np.nan, rng.lognormal(0, 2, rows)),
            np.where(sometimes(0.4), np.nan, 5.0 * sometimes(0.3)),
        ]
    )


def untidy(dense):
    """CSR with unsorted indices, every entry split in two, and stored zeros."""
    rows, width = dense.shape
    indices = np.tile(np.arange(width)[::-1], 2 * rows)
    halves = np.tile(dense[:, ::-1] / 2, 2).ravel()
    return sparse.csr_array((halves, indices, np.arange(rows + 1) * 2 * width), dense.shape)


def one_hot(rng, rows, width, rate=1.0):
    return np.eye(width)[rng.integers(width, size=rows)] * (rng.random((rows, 1)) < rate)


@pytest.mark.parametrize("scale", ["auto", "standard", "log", False])
@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.ndarray.tolist,
        untidy,
        sparse.csc_matrix,
        sparse.coo_array,
        sparse.lil_array,
        sparse.dok_array,
    ],
)
def test_a_matrix_encodes_as_the_table_of_its_columns(form, scale):
    rng = np.random.default_rng(0)
    train, test, weights = mixed_matrix(rng, 200), mixed_matrix(rng, 50), rng.integers(1, 4, 200)
    fitted = encoder(form(train), columns=Number(scale), weights=weights)
    table = encoder(
        {f"x{j}": column for j, column in enumerate(train.T)}, columns=Number(scale), weights=weights
    )
    order = [table.names.index(name) for name in fitted.names]
    assert fitted.names[7:] == ("x7", "x4 missing", "x6 missing", "x7 missing")
    assert fitted.seen.tolist() == table.seen[order].tolist() == [j != 2 for j in range(11)]
    expected = design(table, {f"x{j}": column for j, column in enumerate(test.T)}).toarray()[:, order]
    for rows in (50, 1):
        actual = design(fitted, form(test[:rows]))
        assert actual.data.all()
        np.testing.assert_allclose(actual.toarray()[:, :11], expected[:rows], rtol=1e-6)
    assert design(fitted, test[:0]).shape == (0, 11 + fitted.n_fields)


@pytest.mark.parametrize("form", [untidy, sparse.csr_array])
@pytest.mark.parametrize("scale", [True, False])
def test_the_input_is_left_alone(form, scale):
    X = form(mixed_matrix(np.random.default_rng(0), 20).astype(np.float32))
    before = X.copy()
    encode(encoder(X, columns=Number(scale)), X)
    for part in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(X, part), getattr(before, part))


def test_unseen_columns_stay_separate_entries_of_their_field():
    fitted = encoder(np.array([[1, 0, 0, 1], [1, 0, 0, 0]]), fields=[10, 10, 10, 5])
    assert fitted.fields.tolist() == [1, 1, 1, 0] and fitted.field_names == ("5", "10")
    wider = design(fitted, sparse.csr_array([[1, 2, 3, 1, 0, 4], [1, 0, 0, 1, 0, 0]]))
    assert wider.indices.tolist() == [0, 5, 5, 3, 4, 0, 3]
    assert wider.data.tolist() == [1, 2, 3, 1, 4, 1, 1]
    with pytest.warns(UserWarning, match="unseen"):
        design(fitted, np.array([[0, 1, 0, 0]]))


def test_a_narrower_sparse_matrix_ends_in_zeros():
    fitted = encoder(np.array([[1, 4.0], [0, 6.0]]))
    narrow = sparse.csr_array([[0], [0], [1], [0]])
    assert design(fitted, narrow).toarray()[:, :2].tolist() == [[0, -5], [0, -5], [1, -5], [0, -5]]


def test_huge_column_numbers_are_compacted():
    def matrix(columns, values):
        return sparse.csr_array((values, columns, [0, 2, 4]), (2, max(columns) + 1))

    tracemalloc.start()
    fitted = encoder(matrix([5, 2**31 - 1, 5, 2**32 + 5], [2.0, 1, 4, 1]))
    result = design(fitted, matrix([5, 2**32 + 5, 2, 2**40], [4.0, 1, 1, 1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert fitted.names == ("x5", f"x{2**31 - 1}", f"x{2**32 + 5}") and fitted.fields.tolist() == [1, 0, 0]
    assert result.indices.tolist() == [0, 2, 4, 3, 0] and result.data.tolist() == [1, 1, 1, 1, -3]


@pytest.mark.parametrize("seed", range(5))
def test_planted_fields_are_found(seed):
    rng = np.random.default_rng(seed)
    words = rng.random((600, 30)) < 0.1
    rare = np.zeros((600, 1))
    users = one_hot(rng, 600, 20)
    rare[users[:, 10].argmax()] = 1
    blocks = [rare, users, one_hot(rng, 600, 7, 0.8), rng.normal(size=(600, 2)), one_hot(rng, 600, 2), words]
    expected = np.repeat([3, 0, 1, 3, 2, 3], [block.shape[1] for block in blocks])
    np.testing.assert_array_equal(encoder(np.hstack(blocks)).fields, expected)


@pytest.mark.skipif("JAXFM_DATA" not in os.environ, reason="needs JAXFM_DATA")
def test_the_fields_of_a9a_are_found():
    with gzip.open(Path(os.environ["JAXFM_DATA"], "a9a", "train.libsvm.gz"), "rt") as lines:
        rows = [[int(entry.split(":")[0]) for entry in line.split()[1:]] for line in lines]
    X = sparse.csr_array(
        (np.ones(sum(map(len, rows))), np.concatenate(rows), np.cumsum([0, *map(len, rows)])),
        (len(rows), 124),
    )
    assert np.bincount(encoder(X).fields[1:]).tolist() == [5, 8, 5, 16, 5, 7, 14, 6, 5, 2, 2, 2, 5, 41]


def test_rows_are_taken_as_encoded():
    rows = Rows(jnp.array([[0, 3, 3], [1, -1, 99]]), jnp.array([[50.0, 1, 2], [70, 0, 0]]))
    expected = [[50, 0, 0, 3], [0, 70, 0, 0]]
    assert to_csr(rows).toarray().tolist() == to_csr(from_csr(to_csr(rows))).toarray().tolist() == expected
    assert encoder(rows).seen.tolist() == [True, True, False, True]
    assert encoder(rows, fields=list("aabbb")).n_features == 5
    for fitted in (encoder(rows), identity(4), identity(4, jnp.array([0, 0, 7, 7]))):
        for X in (rows, np.array(expected)):
            assert design(fitted, X).toarray()[:, :4].tolist() == expected


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (Rows(np.array([[0], [-1]]), np.ones((2, 1))), "index is -1 in row 1"),
        (Rows(np.array([[2]]), np.ones((1, 1))), "from 0 to 1"),
        (Rows(np.array([[2**32 + 1]]), np.ones((1, 1))), "index is 4294967297"),
        (Rows(np.array([[0]]), np.array([[np.nan]])), "value is nan in row 0"),
        (Rows(np.array([[0.5]]), np.ones((1, 1))), "integers"),
        (Rows(np.array([0]), np.ones(1)), "shape"),
        (np.ones((1, 3)), "3 columns, but the encoder was built on 2"),
        (np.ones(2), "shape is"),
        (np.array([[0, 0], [0, np.inf]]), "Column 1 is infinite in row 1"),
        (np.array([[1e300, 0]]), "Column 0 is beyond float32 in row 0"),
        ([[1, 2], [3, "four"]], "row 1 is 'four'"),
        ({"a": [1], "b": [2]}, "built on a matrix"),
    ],
)
def test_errors_name_the_cause(X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        design(identity(2), X)


def test_arguments_that_do_not_fit_a_matrix():
    with pytest.raises(ValueError, match="3 labels, but there are 2"):
        encoder(np.eye(2), fields=[0, 1, 2])
    with pytest.raises(ValueError, match="drop categorical"):
        encoder(sparse.eye_array(2), categorical=[0])
    with pytest.raises(ValueError, match="nearly all unused"):
        encoder(Rows(np.array([[2**31 - 2]]), np.ones((1, 1))))
