"""CSV, TSV and Parquet: each way of saving a table gives the same table, or a message that helps."""

import csv
import gzip
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfm.io import read

CLEAN = "user,city,price,count\n007,Zürich,1.5,3\nNA,Oslo,,12\n7,NA,-0.25,4\n"
EXPECTED = {
    "user": ["007", "NA", "7"],
    "city": ["Zürich", "Oslo", "NA"],
    "price": [1.5, None, -0.25],
    "count": [3, 12, 4],
}


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options).to_pydict()

    return write_and_read


SAVED_OTHERWISE = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"',
    "space before a quote": CLEAN.replace("Oslo", ' "Oslo"'),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,\n,\n"),
    "title": "Sales report,,,\n,,,\n" + CLEAN,
    "comments": "# Exported on Monday, by hand\n# Source: shop\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row numbers": "".join(f"{row or ''},{line}" for row, line in enumerate(CLEAN.splitlines(True))),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "word for missing": CLEAN.replace(",,", ",n/a,"),
    "signs and exponents": CLEAN.replace("1.5,3", "+15E-1,+3"),
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_same_table_however_it_is_saved(read_text, way):
    assert read_text(SAVED_OTHERWISE[way], text=["user"]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "line 2: not utf-8 .* encoding=", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "line 1: not utf-8 .* encoding=", {"encoding": "utf-16"}),
        ("Exported,Monday\n" + CLEAN, "line 2: expected 2 cells.* skip=1", {"skip": 1}),
        ("Who,Where,,\n" + CLEAN, "line 1: column 3 has values but no name.* skip=1", {"skip": 1}),
        (CLEAN.replace(",", " "), "no column is named 'user'", {"separator": " "}),
        (CLEAN.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"'), "line 2.* decimal=", {"decimal": ","}),
    ],
)
def test_an_option_settles_what_is_unclear(read_text, content, message, options):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read_text(content, text=["user"])
    assert read_text(content, text=["user"], **options) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (",,\n,,\n", "only empty cells"),
        ("a,b\n1,2\n3\n", "line 3: expected 2 cells.* found 1"),
        ("a,b\n1,2\n3,4\nabout 5,6\n", r"line 4: 'about 5' in column 'a' .* text=\['a'\]"),
        ('Title\n\na,b\n1,"two\nlines"\n \n,\n2,x\n?,y\n', r"line 9: '\?'"),
        ("a,b\n$1.50,x\n$2,y\n", r"line 2: '\$1.50'"),
        ("a,b\n1,x\n0x1F,y\n", "line 3: '0x1F'"),
        ("a,b\n1.5,x\ninf,y\n", "line 3: 'inf'"),
        ("a;b\n1,5;x\n2.5;y\n", "line 2: '1,5'.* decimal="),
        ('a,b\n1,"open\n2,y\n3,z\n', "line 2: a quote"),
        ('a,b\n1,x\n"2,y\n3,z\n', "line 3: a quote"),
        ("a,b\n01/02/2024,x\n", "line 2: '01/02/2024' .* 2024-01-31"),
        ("a,b\n2024-01-30,x\n2024-01-31,x\n2024-13-01,y\n2024-02-02,z\n", "line 4: '2024-13-01'"),
        ("a,b\n2024-01-30,x\n2024-01-31,x\nsoon,y\n", "line 4: 'soon'"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: this is a row of totals"),
        ("a,b,a\n1,2,3\n", "line 1: the header has 'a' more than once"),
        ("1,5,3\n2,5,4\n", "line 1: the header has only numbers.* header=False"),
    ],
)
def test_a_mistake_is_named_with_its_line(read_text, content, message):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read_text(content)


def test_line_numbers_count_skipped_lines(read_text):
    with pytest.raises(ValueError, match="line 6: 'x'"):
        read_text('one,"1\ntwo\na\n1\n2\nx\n', skip=2)


@pytest.mark.parametrize("mark", ".,")
def test_a_lone_mark_before_three_digits_needs_decimal(read_text, mark):
    content = f"a;b\n1{mark}500;x\n20;y\n"
    with pytest.raises(ValueError, match=r"line 2.*ambiguous.*decimal="):
        read_text(content)
    assert read_text(content, decimal=mark)["a"] == [1.5, 20]
    assert read_text(content, decimal=".,".replace(mark, ""))["a"] == [1500, 20]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["TRUE", "false", "NA"], [True, False, None]),
        (["9007199254740993", "NA"], [2**53 + 1, None]),
        (["99999999999999999998", "99999999999999999999"], ["99999999999999999998", "99999999999999999999"]),
        (["1e5", "ab", "cd"], ["1e5", "ab", "cd"]),
        (["18-24", "25-34"], ["18-24", "25-34"]),
        (["Shell", "Esso", "Total"], ["Shell", "Esso", "Total"]),
        (["", ""], [None, None]),
        (["2024-01-02", "2024-01-02 03:04:05"], [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4, 5)]),
        (["2024-01-02T03:00:00.000000000+01:00"], [datetime(2024, 1, 2, 2, tzinfo=UTC)]),
        (["4-Feb-1971"], [datetime(1971, 2, 4)]),
    ],
)
def test_types_of_columns(read_text, cells, values):
    assert read_text("a,b\n" + "".join(f"{cell},1\n" for cell in cells))["a"] == values


def test_a_very_long_cell(read_text):
    words = "word " * 40_000 + "end"
    assert read_text(f"a,b\n1,{words}\n")["b"] == [words]


def test_no_header_and_no_rows(read_text):
    assert read_text("1\t007\n2\t8\n", header=False, text=["c2"]) == {"c1": [1, 2], "c2": ["007", "8"]}
    assert read_text("a,b") == {"a": [], "b": []}


def test_columns_match_loosely_and_others_are_not_checked(read_text):
    table = read_text("Notes, USER ,Price\n1,007,2\nx,8,3\n", columns=["price", "user"], text=["User"])
    assert list(table.items()) == [("price", [2, 3]), ("user", ["007", "8"])]
    assert read_text("a,A\n1,2\n", columns=["A"]) == {"A": [2]}
    with pytest.raises(ValueError, match="could be the column 'ab' or 'AB'"):
        read_text("ab,AB\n1,2\n", columns=["Ab"])


def test_gzip(read_text):
    packed = gzip.compress(CLEAN.encode())
    assert read_text(packed, "DATA.CSV.GZ", text=["user"]) == EXPECTED
    with pytest.raises(ValueError, match=r"data\.csv\.gz: cannot be read as gzip"):
        read_text(packed[:-12], "data.csv.gz")


def test_parquet(read_text, tmp_path):
    pq.write_table(pa.table(EXPECTED | {"__index_level_0__": [4, 8, 9]}), tmp_path / "table")
    content = (tmp_path / "table").read_bytes()
    assert read_text(content, "data.parquet") == EXPECTED
    assert read_text(content, "data", format="parquet", columns=["COUNT"]) == {"COUNT": [3, 12, 4]}
    with pytest.raises(ValueError, match=r"data\.parquet: cannot be read as Parquet"):
        read_text(content[:-20], "data.parquet")


@pytest.mark.parametrize("seed", range(30))
def test_random_tables_survive_the_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(1, 80))
    pieces = ["007", "NA", "1e5", "é", "語", ",", ";", "|", "::", '"', "a\tb", "a\nb", "a b", "#"]
    table = {
        "count": rng.integers(-(2**62), 2**62, rows).tolist(),
        "id": ["".join(rng.choice(pieces, rng.integers(4))) or None for _ in range(rows)],
        "amount": [
            rng.normal() * 10.0 ** rng.integers(-9, 9) if keep else None for keep in rng.random(rows) < 0.9
        ],
    }
    path = tmp_path / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=",;\t|"[seed % 4], quoting=int(rng.integers(2)))
        writer.writerows([table, *zip(*table.values(), strict=True)])
    assert read(path, text=["id"]).to_pydict() == table


def test_reading_does_not_import_jax():
    code = "import sys, jaxfm.io; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.skipif("JAXFM_DATA" not in os.environ, reason="JAXFM_DATA is not set")
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ml-100k/u1.base", (80_000, 4)),
        ("ml-100k/u.item", (1682, 24)),
        ("ml-1m/movies.dat", (3883, 3)),
        ("criteo/train.tsv", (5000, 40)),
    ],
)
def test_public_data_sets(name, shape):
    assert read(Path(os.environ["JAXFM_DATA"], name), header=False, encoding="latin-1").shape == shape
