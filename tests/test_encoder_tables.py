"""Tables: ids, tokens, kinds, containers and errors."""

from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from jaxfm.data.columns import Id, Number, Tokens
from jaxfm.data.encoder import design, encode, encoder
from jaxfm.data.rows import Rows
from jaxfm.data.table import as_vector, n_rows, split_target, take_rows

CONTAINERS = [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
allow_unseen = pytest.mark.filterwarnings("ignore:Most of column")


def named_rows(fitted, X):
    """Each row of the design as sorted (name, value) pairs; `?field` is an unseen feature."""
    matrix = design(fitted, X)
    assert matrix.dtype == np.float32 and matrix.data.all()
    names = [*fitted.names, *(f"?{field}" for field in fitted.field_names)]
    assert matrix.shape[1] == len(names)
    pairs = [(names[j], value) for j, value in zip(matrix.indices, matrix.data.tolist(), strict=True)]
    return [sorted(pairs[matrix.indptr[i] : matrix.indptr[i + 1]]) for i in range(matrix.shape[0])]


def found(train, test, kind=None):
    fitted = encoder({"c": train}, columns=kind or Id())
    return [" ".join(name for name, _ in row) for row in named_rows(fitted, {"c": test})]


def random_table(rng, rows, values, gap_rate):
    def column(make):
        return [None if rng.random() < gap_rate else make() for _ in range(rows)]

    return {
        "user": column(lambda: int(rng.integers(-3, values))),
        "price": column(lambda: float(np.float32(rng.normal()))),
        "tags": column(lambda: [f"t{t}" for t in rng.integers(values, size=rng.integers(5))]),
        "city": column(lambda: str(rng.choice(["é", "東", ""])) + str(rng.integers(values))),
    }


def slow_rows(train, test):
    rows = [[] for _ in test["user"]]
    for name, cells in test.items():
        known = {t for cell in train[name] for t in (cell if isinstance(cell, list) else [cell])}
        for row, cell in zip(rows, cells, strict=True):
            if cell is None and None in known:
                row.append((f"{name} missing", 1))
            elif name == "price":
                row += [(name, cell)] if cell else []
            else:
                counts = Counter(cell if isinstance(cell, list) else [cell])
                row += [(f"{name}={t}" if t in known else f"?{name}", n) for t, n in counts.items()]
    return [sorted(row) for row in rows]


@allow_unseen
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(("seed", "gap_rate", "rows"), [(0, 0, 30), (1, 0.2, 30), (2, 0, 400), (3, 0.2, 400)])
def test_design_matches_its_slow_twin(container, seed, gap_rate, rows):
    rng = np.random.default_rng(seed)
    train, test = random_table(rng, 60, 8, gap_rate), random_table(rng, rows, 12, 0.1)
    settings = {"categorical": "user", "columns": {"price": Number(scale=False)}}
    fitted = encoder(take_rows(container(train), rng.permutation(60)), **settings)
    assert fitted.names == encoder(train, **settings).names
    expected = slow_rows(train, test)
    for part in (np.arange(rows), np.array([5]), np.array([], int)):
        assert named_rows(fitted, take_rows(container(test), part)) == [expected[i] for i in part]


def test_fields_and_summary():
    table = {"a": [0.5, None, 2.5], "id": ["x", "y", "z"], "b": [0, 1, 0], "flag": [True, False, True]}
    fitted = encoder(table)
    assert fitted.names == ("a", "a missing", "id=x", "id=y", "id=z", "b", "flag=False", "flag=True")
    assert fitted.fields.tolist() == [0, 0, 1, 1, 1, 0, 2, 2]
    assert fitted.field_names == ("numbers", "id", "flag")
    assert fitted.kinds == {"a": Number(), "id": Id(), "b": Number(), "flag": Id()}
    assert ["every row" in line for line in fitted.describe()] == [False, True, False, False]


@pytest.mark.parametrize("repeats", [1, 300])
@pytest.mark.parametrize("train", [[7, -2], [7.0, -2.0], ["7", "-2"], [Decimal("7.00"), Decimal(-2)]])
def test_an_id_is_the_same_in_any_type(train, repeats):
    for test in ([7, -2], [7.0, -2.0], ["7", "-2"], ["7", -2.0], np.array([7, -2], np.int8), [b"7", b"-2"]):
        assert found(train, list(test) * repeats) == ["c=7", "c=-2"] * repeats


@pytest.mark.parametrize(
    "ids",
    [
        [2**53, 2**53 + 1, 1.0],
        [1.0, np.int64(2**53), np.int64(2**53 + 1)],
        [2**63 - 1, 2**63, -(2**63), 2**70, 2**70 + 1],
        np.array([2**64 - 1, 2**64 - 2, 3], np.uint64),
        pd.array([2**62, 2**62 + 1], "Int64"),
        pl.Series([2**100, 2**100 + 1], dtype=pl.Int128),
        ["1e5", "100000", "007", "7", "7.0", "+7", "-0", "0", "NA", " 7", ""],
        [0.5, 1.0, 1.25],
        [True, "a", 3, 2.5],
    ],
)
def test_distinct_ids_stay_distinct(ids):
    expected = [f"c={int(i) if isinstance(i, float) and i.is_integer() else i}" for i in ids]
    assert found(ids, ids) == expected
    assert [found(ids, [i])[0] for i in ids] == expected


def test_ids_that_a_float_may_have_rounded_are_pointed_out():
    with pytest.warns(UserWarning, match="'c' are too large for float64"):
        encoder(pd.DataFrame({"c": [2**60, 2**60 + 1, None]}), categorical="c")


def test_booleans_match_the_text_of_a_file():
    assert found([True, False], ["TRUE", "false", "1", "True", "maybe"]) == [
        *("c=True", "c=False", "c=True", "c=True", "?c")
    ]


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical([30, 10, None, 20], categories=[40, 30, 20, 10]),
        pl.Series(["30", "10", None, "20"], dtype=pl.Categorical),
        pl.Series(["30", "10", None, "20"], dtype=pl.Enum(["40", "30", "20", "10"])),
        pa.chunked_array([pa.array(part).dictionary_encode() for part in ([30, 10], [None, 20])]),
    ],
)
def test_categories_are_ids_numbered_by_value(column):
    fitted = encoder({"c": column})
    assert fitted.names == ("c=10", "c=20", "c=30", "c missing")
    assert design(fitted, {"c": column}).indices.tolist() == [2, 0, 3, 1]


def test_pandas_own_types():
    table = pd.DataFrame(
        {
            "band": pd.cut([1, 5, 9], [0, 4, 10]),
            "month": pd.period_range("2020-01", periods=3, freq="M"),
            "dummy": pd.arrays.SparseArray([0, 1, 0]),
        }
    )
    fitted = encoder(table)
    assert [[name for name, _ in row] for row in named_rows(fitted, table[1:2])] == [
        ["band=(4, 10]", "dummy", "month=2020-02"]
    ]


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_every_kind_of_gap_is_missing(gap):
    assert found(["a", gap], [None, "a"]) == found(["a", None], [gap, "a"]) == ["c missing", "c=a"]
    assert found([["a"], gap], [gap, []], Tokens()) == ["c missing", ""]


@pytest.mark.parametrize("container", CONTAINERS)
def test_nan_is_missing_in_every_container(container):
    table = container({"id": [1.0, np.nan, 2.0], "x": [0.5, np.nan, 1.5], "empty": [np.nan] * 3})
    rows = named_rows(encoder(table, categorical=["id"]), table)
    assert rows[1] == [("empty missing", 1), ("id missing", 1), ("x missing", 1)]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([" a  b\ta ", "7", ""], Tokens()),
        (["a| b|a", "7|", "|"], Tokens("|")),
        ([["a", "b", "a"], (7.0, None), np.array([])], Tokens()),
        ([{"a": 2, "b": 1.0, "zero": 0}, {7: 1}, {}], Tokens()),
        ([{"a": 2, "b": 1}, "7", []], Tokens()),
        (pa.array([{"a": 2, "b": 1}, {"7": 1}, {}]), Tokens()),
        (pl.Series([{"a": 2, "b": 1, "7": None}, {"a": 0, "b": None, "7": 1}, {"a": 0}]), Tokens()),
        (
            pa.array([[("x", 1)], [("a", 2), ("b", 1)], [("7", 1)], []], pa.map_("string", "int8"))[1:],
            Tokens(),
        ),
        (pl.Series([["a", "b", "a"], ["7"], []], dtype=pl.List(pl.Categorical)), Tokens()),
    ],
)
def test_token_cells_in_every_form(cells, kind):
    fitted = encoder({"c": cells}, columns={"c": kind})
    assert fitted.names == ("c=7", "c=a", "c=b")
    assert named_rows(fitted, {"c": cells}) == [[("c=a", 2), ("c=b", 1)], [("c=7", 1)], []]


@pytest.mark.parametrize("kind", [Number(), Id()])
def test_dates_and_durations_do_not_depend_on_their_unit(kind):
    days = np.array(["2020-01-01", "2020-01-05", "2020-01-11", "NaT"], "datetime64[D]")
    dates = [date(2020, 1, day) for day in (1, 5, 11)]
    moments = [datetime(2020, 1, day, tzinfo=UTC) for day in (1, 5, 11)]
    spans = days - days[0]
    for train, tests in (
        (days, [days.astype("M8[ns]"), pd.Series(days), pl.Series(days), [*dates, None], [*moments, None]]),
        (days, [["2020-01-01", "2020-01-05", "2020-01-11", None], days.astype("M8[h]")]),
        (spans, [spans.astype("m8[ns]"), [timedelta(0), timedelta(4), timedelta(10), None]]),
    ):
        fitted = encoder({"c": train}, columns=kind)
        expected = named_rows(fitted, {"c": train})
        assert len(set(map(tuple, expected))) == 4 and encoder({"c": train}).kinds["c"] == Number()
        for test in tests:
            assert named_rows(fitted, {"c": test}) == expected


def test_dates_among_timestamps_keep_the_times():
    cells = [date(2020, 1, 1), datetime(2020, 1, 1, 5)]
    assert found(cells, cells) == ["c=2020-01-01", "c=2020-01-01T05:00"]


def test_string_views_are_text():
    table = pa.table({"c": pa.array(["x", "y"], pa.string_view())})
    assert named_rows(encoder(table), take_rows(table, np.array([1]))) == [[("c=y", 1)]]


def test_decimals_and_text_are_read_as_amounts():
    fitted = encoder({"c": [Decimal("1.5"), Decimal("2.25")]})
    for test in ([1.5, 2.25], [" 1.5", "225e-2"], [1.5, "2.25"], jnp.array([1.5, 2.25], jnp.bfloat16)):
        assert named_rows(fitted, {"c": test}) == [[("c", -1)], [("c", 1)]]


def test_columns_are_matched_by_name():
    table = pd.DataFrame({0: ["a", "b"], ("x", 1): [0.5, 1.5]})
    fitted = encoder(table)
    reordered = pa.table({"extra": [[1], [2]], "('x', 1)": [0.5, 1.5], "0": ["a", "b"]})
    assert named_rows(fitted, reordered) == named_rows(fitted, table)
    with pytest.raises(ValueError, match=r"no column \('x', 1\)"):
        design(fitted, table[[0]])


def test_a_dense_matrix_with_ids_is_a_table():
    cells = [[2**53 + 1, 0.5], [2**53, 1.5]]
    fitted = encoder(cells, categorical=[0])
    assert named_rows(fitted, cells)[0] == [(f"0={2**53 + 1}", 1), ("1", -1)]
    assert encoder(jnp.array([[1, 2], [3, 2]]), columns=Id()).names == ("0=1", "0=3", "1=2")
    with pytest.raises(ValueError, match="3 columns"):
        design(fitted, np.ones((1, 3)))


def test_a_mostly_unseen_column_warns_once_and_pads():
    fitted = encoder({"user": ["a", "b"], "item": ["x", "y"]})
    with pytest.warns(UserWarning, match="'user'") as caught:
        rows = encode(fitted, {"user": ["c", "d", "b"], "item": ["x", "y", "z"]})
    assert len(caught) == 1
    assert rows.index.tolist() == [[0, 2], [0, 3], [1, 0]] and rows.index.dtype == jnp.int32
    assert rows.value.tolist() == [[0, 1], [0, 1], [1, 0]] and rows.value.dtype == jnp.float32


@pytest.mark.parametrize(
    ("X", "settings", "message"),
    [
        ({"u": [1, 2, 3], "f": [1, 2, 1], "i": [1.0, 2.0, 5.0]}, {}, r"categorical=\['u', 'i'\].*=\[\]"),
        ({"u": [1, 2, 3], "i": [4, 5, 6]}, {"columns": {"u": Id()}}, r"categorical=\['i'\]"),
        ({"user": [1]}, {"categorical": ["usr"]}, "'usr', which categorical names.*'user'"),
        ({"user": [1]}, {"columns": {"usr": Id()}}, "'usr', which columns names"),
        ({"u": [1]}, {"columns": {"u": Id}}, r"must be Id\(\)"),
        ({"u": [1]}, {"columns": {"u": Number()}, "categorical": "u"}, "drop one"),
        ({"u": [1]}, {"fields": [0]}, "fields is for a matrix"),
        ({"u": [1.5]}, {"weights": [0]}, "positive"),
        ({"a": [1], "b": [1, 2]}, {}, "'a' has 1, 'b' has 2"),
        ({"a": "text"}, {}, "'a' must be a list"),
        ({"a": []}, {}, "no rows"),
        ({}, {}, "no columns"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "more than one column named 'a'"),
        ("train.csv", {}, "jaxfm.io.read"),
        ({"a": [None, 0.5, np.inf]}, {}, "'a' is infinite in row 2"),
        ({"a": ["1", "oops", "3"]}, {"columns": Number()}, "row 1 is 'oops'"),
        ({"a": [0.5] * 20 + ["n/a"]}, {}, "row 20 is 'n/a'"),
        ({"a": [[1], [2]]}, {"categorical": "a"}, r"Tokens\(\)"),
        ({"a": [[1], [2]]}, {"columns": Number()}, "'a' is a Number"),
        ({"a": [{"x": "much"}]}, {}, "'a' cannot be read"),
        ({"a": [{"x": 1}, {"x": np.inf}]}, {}, "infinite in row 1"),
        (pl.LazyFrame({"a": [1]}), {}, "collect"),
        ("ratings.csv", {}, "not str"),
        ([[1, 2], [3]], {}, "rows of one length"),
    ],
)
def test_errors_name_the_cause(X, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        encoder(X, **settings)


@pytest.mark.parametrize("container", CONTAINERS)
def test_split_target(container):
    table = container({"a": ["x", "y"], "y": [1, 2]})
    X, y = split_target(table, "y")
    assert encoder(X).column_names == ["a"] and n_rows(X) == 2 and as_vector(y).to_pylist() == [1, 2]
    with pytest.raises(ValueError, match=r"'z'.*columns are 'a', 'y'"):
        split_target(table, "z")


@pytest.mark.parametrize("form", [np.array, jnp.array, list, sparse.coo_matrix, sparse.dia_array, None])
def test_take_rows_of_a_matrix(form):
    cells = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]
    X = form(cells) if form else Rows(jnp.array([[0, 1]] * 3), jnp.array(cells))
    taken = take_rows(X, np.array([2, 0]))
    assert (n_rows(X), n_rows(taken)) == (3, 2)
    assert design(encoder(X), taken).toarray()[:, :2].tolist() == [cells[2], cells[0]]


@pytest.mark.parametrize("form", [list, np.array, jnp.array, pd.Series, pl.Series, pa.array, pd.DataFrame])
def test_as_vector(form):
    assert as_vector(form([1.0, np.nan, 3.0])).to_pylist() == [1, None, 3]


def test_as_vector_takes_one_column_only():
    assert as_vector([["no"], [None]]).to_pylist() == ["no", None]
    assert as_vector(pd.Series(["no", "yes"], dtype="category")).type == pa.large_string()
    for y in (np.ones((3, 2)), 1.0, [[1, 2], [3]]):
        with pytest.raises(ValueError, match="one value for each row"):
            as_vector(y)
