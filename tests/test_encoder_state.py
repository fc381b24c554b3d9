"""Saving and loading an encoder."""

import json

import numpy as np
import pytest
from safetensors.numpy import load, save
from scipy import sparse

from jaxfm.data.columns import Number, Tokens
from jaxfm.data.encoder import design, encoder, from_state, to_state

TABLE = {
    "user": [7, "東京", None, 2**70, "", -1],
    np.int64(3): [0.5, None, 2.5, 1e6, 1.0, 0.0],
    ("a", 1): [1, 2, 3, 4, 5, 6],
    "tags": ["a|b", "b", None, "", "c", "a"],
    "flag": [True, False] * 3,
}
DENSE = np.array([[1, 0, 5.0, 0], [0, np.nan, 7, 0], [0, 3, 0, 0], [1, 0, 9, 0]])
WIDE = sparse.csr_array(([2.0, np.nan, 3.0], [4, 2**33, 4], [0, 2, 3]), (2, 2**34))
CASES = [
    (TABLE, {"columns": {"tags": Tokens("|"), ("a", 1): Number(scale=False)}}),
    (DENSE, {}),
    (DENSE, {"categorical": [0]}),
    (WIDE, {}),
]


@pytest.mark.parametrize(("X", "settings"), CASES)
def test_round_trip(X, settings):
    before = encoder(X, **settings)
    meta, arrays = to_state(before)
    after = from_state(json.loads(json.dumps(meta, allow_nan=False)), load(save(arrays)))
    assert (after.names, after.describe()) == (before.names, before.describe())
    assert list(after.kinds.values()) == list(before.kinds.values())
    np.testing.assert_array_equal(after.fields, before.fields)
    np.testing.assert_array_equal(design(after, X).toarray(), design(before, X).toarray())


@pytest.mark.parametrize(("X", "settings"), CASES)
def test_a_missing_or_mistyped_part_is_refused(X, settings):
    meta, arrays = to_state(encoder(X, **settings))
    damaged = [(meta | {key: 5}, arrays) for key in meta]
    damaged += [(meta, arrays | {key: array.astype(complex)}) for key, array in arrays.items()]
    damaged += [(meta, {key: arrays[key] for key in arrays if key != lost}) for lost in arrays]
    for state in damaged:
        with pytest.raises(ValueError, match="damaged"):
            from_state(*state)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("0.offsets", lambda offsets: offsets + np.eye(len(offsets), dtype=np.int64)[1] * 99),
        ("0.words", lambda text: np.full_like(text, 255)),
        ("0.integers", np.flip),
        ("1.scaling", np.zeros_like),
        ("fields", lambda fields: fields + 1),
        ("seen", lambda seen: seen[1:]),
    ],
)
def test_damaged_contents_are_refused(key, damage):
    meta, arrays = to_state(encoder(TABLE, **CASES[0][1]))
    with pytest.raises(ValueError, match="damaged"):
        from_state(meta, arrays | {key: damage(arrays[key])})
