"""libsvm text."""

import gzip

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from jaxfm.io import read

CLEAN = "1 0:1 3:0.5\n-1\n2.5 2:-2\n"
DENSE = [[1, 0, 0, 0.5], [0, 0, 0, 0], [0, 0, -2, 0]]

WRITTEN_OTHERWISE = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "spaces": " " + CLEAN.replace(" ", "  ").replace("\n", " \n\t"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n \n"),
    "no final newline": CLEAN.rstrip(),
    "comments": "# from 0: yes\n" + CLEAN.replace("\n", " # 9:9\n"),
    "qid": "1 qid:7 0:1 3:0.5\n-1 qid:7\n2.5\tqid:8 2:-2\n",
    "signs and exponents": "+1 0:+1 3:5E-1\n-1.\n2.5 2:-2e+0\n",
    "unsorted and repeated": "1 3:.25 0:1 3:.25\n-1\n2.5 2:-2\n",
}


@pytest.mark.parametrize("way", WRITTEN_OTHERWISE)
def test_same_matrix_however_it_is_written(tmp_path, way):
    path = tmp_path / "train.txt"
    path.write_bytes(WRITTEN_OTHERWISE[way].encode())
    X, y = read(path)
    assert X.toarray().tolist() == DENSE
    assert y.tolist() == [1, -1, 2.5]


@pytest.mark.parametrize("name", ["a.libfm.gz", "a.libsvm.gz", "a.SVM.GZ", "a.txt.gz", "a.gz"])
def test_format_needs_no_option(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b"0\n" + CLEAN.encode()))
    assert read(tmp_path / name).X.toarray()[1:].tolist() == DENSE


def test_large_ids_are_kept_as_written(tmp_path):
    ids = [1, 2**31 - 1, 2**32 + 5, 2**53 + 1]
    path = tmp_path / "wide.svm"
    path.write_text("1 " + " ".join(f"{feature}:1" for feature in ids))
    X, _ = read(path)
    assert X.indices.tolist() == ids
    assert X.shape == (1, ids[-1] + 1)


@pytest.mark.parametrize(
    "entry",
    ["3", "3:", ":3", "a:1", "-3:1", "1.5:1", "3:x", "3:1,5", "3:nan", "3:1e999", "1:2:3", f"{2**63 - 1}:1"],
)
def test_a_bad_entry_is_named_with_its_line(tmp_path, entry):
    path = tmp_path / "bad.svm"
    path.write_text(f"# comment\n1 0:1\n\n0 1:1 {entry} 7:1\n")
    with pytest.raises(ValueError, match=rf"bad\.svm, line 4: '{entry}' is not id:value"):
        read(path)


@pytest.mark.parametrize("label", ["yes", "nan", "1,2", "0:1"])
def test_a_bad_label_is_named_with_its_line(tmp_path, label):
    path = tmp_path / "bad.svm"
    path.write_text(f"1 0:1\n{label} 1:1\n")
    with pytest.raises(ValueError, match=rf"bad\.svm, line 2: the label '{label}'"):
        read(path)


@pytest.mark.parametrize("seed", range(10))
def test_random_matrices_survive_the_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 60, 2)
    dense = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < rng.random() / 4)
    labels = rng.normal(size=rows)
    one_based = seed % 2
    path = str(tmp_path / "matrix.libsvm")
    dump_svmlight_file(
        scipy.sparse.csr_matrix(dense), labels, path, zero_based=not one_based, query_id=np.arange(rows)
    )
    X, y = read(path)
    X.resize(rows, columns + one_based)
    np.testing.assert_allclose(X.toarray()[:, one_based:], dense, rtol=1e-14)
    np.testing.assert_allclose(y, labels, rtol=1e-14)
