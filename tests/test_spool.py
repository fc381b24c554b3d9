"""A spooled stream against the same rows in memory."""

import tempfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from jaxfm.data.columns import Id, Number, Tokens
from jaxfm.data.encoder import design, encoder
from jaxfm.io import Labelled, formats, read
from jaxfm.workflow import stream
from jaxfm.workflow.inputs import is_stream
from jaxfm.workflow.stream import spooled

N = 600


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for name in ("SAMPLE_ROWS", "MATRIX_ROWS", "TABLE_ROWS"):
        monkeypatch.setattr(stream, name, 50)


def in_order(spool):
    """The shards' rows and weights, sorted by their target."""
    matrices, targets, weights = zip(*spool.shards(100), strict=True)
    order = np.argsort(np.concatenate(targets))
    assert {matrix.dtype for matrix in matrices} == {np.dtype("f4")}
    return sparse.vstack(matrices)[order].toarray(), np.concatenate(weights)[order]


def test_tables_get_the_features_that_they_would_in_memory():
    rng = np.random.default_rng(0)
    table = {
        "user": [*rng.integers(300, size=N - 2).tolist(), None, "late"],
        "item": rng.zipf(1.5, N).tolist(),
        "site": rng.integers(900, size=N).tolist(),
        "tags": [f"t{tag} all" for tag in rng.integers(200, size=N)],
        "flag": [0] * (N - 2) + [1.0, None],
        "level": [*rng.integers(3, size=N - 1).tolist(), None],
    }
    kinds = {"item": Id(min_count=4), "site": Id(buckets=500), "tags": Tokens(), "level": Number(bins=4)}
    weight = np.append(rng.integers(3, size=N - 2), [1, 1])
    whole = table | {"y": list(range(N)), "w": weight}
    chunks = ({name: cells[at : at + 37] for name, cells in whole.items()} for at in range(0, N, 37))
    kept = {name: [cell for cell, w in zip(cells, weight, strict=True) if w] for name, cells in table.items()}
    expected = encoder(kept, ["user"], kinds, weights=weight[weight > 0])
    with spooled(chunks, "y", "w", ["user"], kinds, None) as spool:
        assert (spool.encoder.names, spool.encoder.describe()) == (expected.names, expected.describe())
        assert spool.encoder.seen.tolist() == expected.seen.tolist()
        matrix, weights = in_order(spool)
        np.testing.assert_array_equal(matrix, design(expected, kept).toarray()[:, : expected.n_features])
        np.testing.assert_array_equal(weights, weight[weight > 0])
        assert (spool.labels, spool.range[1], spool.target_name) == (None, N - 1, "y")
        assert spool.sample[0].shape == (50, expected.n_features)
    assert not spool.folder.exists()


@pytest.mark.parametrize(("offset", "value"), [(0, 1), (0, 250), (2**31, 1)])
def test_libffm_gets_the_features_that_it_would_in_memory(tmp_path, monkeypatch, offset, value):
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 500)
    lines = [f"{row} 0:{row % 7}:1 {1 + row // 590}:{offset + 10 + row}:{value}\n" for row in range(N)]
    (path := tmp_path / "a.ffm").write_text("".join(lines))
    whole = read(path)
    expected = encoder(whole.X, fields=whole.fields)
    with spooled(read(path, stream=True), None, None, None, None, None) as spool:
        assert (spool.encoder.names, spool.n_rows) == (expected.names, N)
        assert spool.encoder.fields.tolist() == expected.fields.tolist()
        assert spool.encoder.seen.tolist() == expected.seen.tolist()
        np.testing.assert_allclose(in_order(spool)[0], design(expected, whole.X).toarray()[:, :-3], 1e-6)


def test_a_matrix_with_a_late_gap_and_a_column_that_is_constant_in_the_sample():
    X = np.column_stack([np.full(N, 5.0), np.ones(N)])
    X[-1] = 6, np.nan
    with spooled([Labelled(X[:9], np.arange(9)), Labelled(X[9:], np.arange(9, N))], *[None] * 5) as spool:
        assert spool.encoder.names == ("x0", "x1", "x1 missing")
        assert in_order(spool)[0][-1].tolist() == pytest.approx([0.2, 0, 1])


def test_sorted_labels_are_mixed_alike_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 300)
    (path := tmp_path / "a.csv").write_text("a,y\n" + "x,0\n" * 1000 + "x,0.5\n" * 1001)
    with spooled(read(path, stream=True), "y", None, None, None, None) as spool:
        first, again = ([target for _, target, _ in spool.shards(300)] for _ in range(2))
        assert spool.labels.to_pylist() == [0, 0.5]
        assert 0.15 < np.mean(spool.sample[1]) < 0.35
    assert first == again
    assert sorted(map(len, first)) == [285] + [286] * 6
    assert all(0.15 < np.mean(target[:100]) < 0.35 for target in first)


def test_memory_does_not_follow_the_rows():
    def peak(n_chunks):
        X = sparse.csr_array(np.ones((500, 40)))
        tracemalloc.start()
        with spooled((Labelled(X.copy(), np.ones(500)) for _ in range(n_chunks)), *[None] * 5) as spool:
            assert sum(len(weight) for *_, weight in spool.shards(2000)) == 500 * n_chunks
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(80) < 1.5 * peak(8)


GOOD = {"a": [0.5, 1.5], "y": [1, 2]}


@pytest.mark.parametrize(
    ("last", "columns", "message"),
    [
        (GOOD | {"y": [1, None]}, None, "missing in row 201 "),
        (GOOD | {"y": [np.inf, 1]}, None, "infinite in row 200 "),
        (GOOD | {"a": [1, np.inf]}, None, "'a' is infinite in row 201;"),
        (GOOD | {"b": [1, 2]}, None, "Chunk 100 .* 'a', 'b'"),
        (GOOD, {"a": Id(history="b")}, "do not work with a stream"),
    ],
)
def test_mistakes_are_named_and_leave_no_files(tmp_path, monkeypatch, last, columns, message):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        pytest.raises(ValueError, match=message),
        spooled([GOOD] * 100 + [last], "y", None, None, columns, None),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_is_stream():
    table, rows = pa.table(GOOD), Labelled(sparse.eye_array(2), [0, 1])
    assert all(map(is_stream, [[table], (rows,), iter([GOOD])]))
    others = [table, GOOD, rows, rows.X, Labelled(table, None), [[1, 2]], [], np.eye(2), "a.csv"]
    assert not any(map(is_stream, others))
