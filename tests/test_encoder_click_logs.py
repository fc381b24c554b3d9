"""Hashed ids, rare ids and binned numbers."""

import json

import numpy as np
import pytest
from scipy import sparse

from jaxfm.data.arrow import texts
from jaxfm.data.columns import Id, Number
from jaxfm.data.encoder import design, encoder, from_state, to_state
from jaxfm.data.growth import grow
from jaxfm.data.hashing import bucket_of
from jaxfm.workflow.catalogue import whole_catalogue


def named(coder, cells):
    names = [*coder.names, "unseen"]
    return [names[feature] for feature in design(coder, {"a": cells}).indices]


def slow_hash(text):
    x = sum((byte + 1) * 0x9E3779B97F4A7C15 ** (i + 1) for i, byte in enumerate(text.encode())) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_the_hash_is_the_documented_one_and_never_changes():
    ids = ["7", "68fd1e64", "東京", "", "-1", "x" * 300]
    found = bucket_of(texts(ids), 1_000_000).tolist()
    assert found == [slow_hash(text) % 1_000_000 for text in ids]
    assert found[:3] == [938053, 694570, 63925]


def test_buckets():
    coder = encoder({"a": [7, 8, None]}, columns=Id(buckets=1000))
    seven = f"a bucket {slow_hash('7') % 1000}"
    assert named(coder, [7.0]) == named(coder, [7]) == [seven]
    assert named(coder, ["7", None, "9"]) == [seven, "a missing", "unseen"]
    assert named(grow(coder, {"a": [9]}, None).encoder, [9]) == [f"a bucket {slow_hash('9') % 1000}"]
    with pytest.raises(ValueError, match="'a' is hashed"):
        whole_catalogue(coder, None, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Id(buckets=0),
        lambda: Id(buckets=9, history="b"),
        lambda: Id(buckets=9, side={"a": [1]}),
        lambda: Id(min_count=1.5),
        lambda: Number(bins=1),
        lambda: encoder(sparse.eye_array(3), columns=Number(bins=2)),
    ],
)
def test_refusals(make):
    with pytest.raises(ValueError, match=r"buckets|min_count|bins"):
        make()


def test_rare_ids():
    coder = encoder({"a": ["x", "x", "y", "z", None]}, columns=Id(min_count=2), weights=[1, 1, 1, 2, 1])
    assert named(coder, ["x", "y", "z", "new", None]) == ["a=x", "a rare", "a=z", "a rare", "a missing"]
    assert whole_catalogue(coder, None, 0).ids.to_pylist() == ["x", "z"]
    with pytest.warns(UserWarning, match="Most of column 'a'"):
        design(coder, {"a": list(range(20))})
    grown, positions, _ = grow(coder, {"a": ["b", "b", "c"]}, None)
    assert grown.names == ("a=b", "a=x", "a=z", "a missing", "a rare")
    assert positions.tolist() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("error")
def test_a_column_that_is_mostly_rare_in_training_draws_no_warning():
    cells = [0] * 30 + list(range(1, 71))
    assert named(encoder({"a": cells}, columns=Id(min_count=2)), cells).count("a rare") == 70


def test_ids_in_a_side_table_are_not_rare():
    side = {"a": ["x", "y"], "genre": ["p", "q"]}
    coder = encoder({"a": ["x", "x", "y", "z"]}, columns={"a": Id(min_count=2, side=side)})
    assert coder.names == ("a=x", "a=y", "a rare")


@pytest.mark.parametrize(
    ("values", "bins", "sizes"),
    [
        (list(range(100)), 4, [25] * 4),
        ([0] * 910 + list(range(1, 91)), 4, [910, 30, 30, 30]),
        ([0] * 900 + list(range(-20, 0)) + list(range(1, 21)), 5, [10, 10, 900, 10, 10]),
        ([1, 1, 2, 9], 10, [2, 1, 1]),
        ([3, 3], 4, [2]),
    ],
)
def test_bins(values, bins, sizes):
    coder = encoder({"a": values}, columns=Number(bins=bins))
    assert design(coder, {"a": values}).sum(axis=0)[:-1].tolist() == sizes
    assert named(coder, [-1e9, 1e9, None]) == [coder.names[0], coder.names[-1], "unseen"]


def test_bins_count_weights_and_have_their_own_field():
    matrix = np.array([[1, 5.0], [2, np.nan], [3, 6], [4, 7]])
    coder = encoder(matrix, columns=Number(bins=2), weights=[3, 1, 1, 1])
    assert coder.names[:2] == ("0 in [-inf, 1.5)", "0 in [1.5, inf)")
    assert coder.fields.tolist() == [0, 0, 1, 1, 1]


def test_round_trip():
    table = {"a": [1, 1, 2, None], "b": ["x", "y", None, "x"], "c": [0.5, None, 2, 3]}
    before = encoder(table, columns={"a": Id(min_count=2), "b": Id(buckets=50), "c": Number(bins=2)})
    meta, arrays = to_state(before)
    after = from_state(json.loads(json.dumps(meta)), arrays)
    assert (after.names, after.describe(), after.kinds) == (before.names, before.describe(), before.kinds)
    assert design(after, table).indices.tolist() == design(before, table).indices.tolist()
