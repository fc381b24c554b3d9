"""Any bytes give the right rows or a clear error, and sizes beyond the limits are refused at once."""

import csv
import gzip
import io
import math
import random
import re
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxfm
from jaxfm.io import formats, limits, read, text
from jaxfm.io.libsvm import stacked

PIECES = [
    *(bytes([byte]) for byte in b'0179 \t\n\r,;:."#-+exq\x00\xff'),
    b"0x",
    b"nan",
    b"9" * 19,
    "é".encode(),
]
TABLE = b'id,amount,note\na1,1.5,"x, y"\nb2,-2,z\nc3,30,"two\nlines"\nd4,4e1,w\n'
SPARSE = {
    "a.svm": b"1 0:1 13:0.5\n-1 qid:4 2:12 # note\n0\n2.5 107:-2 3:1\n",
    "a.ffm": b"1 0:0:1 1:13:0.5\n-1 11:2:12 # note\n0\n2.5 100:107:-2 3:3:1\n",
}


def damaged(content, seed, pieces=PIECES):
    rng, content = random.Random(seed), bytearray(content)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(content))
        content[at : at + rng.randrange(3)] = rng.choice([b"", *pieces])
    return bytes(content)


@pytest.fixture
def outcomes(tmp_path, monkeypatch):
    """A file's rows or its error, when read whole and when streamed in small chunks."""

    def both(name, content, **options):
        (path := tmp_path / name).write_bytes(content)
        for stream in (False, True):
            monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 24 if stream else 2**22)
            monkeypatch.setattr(formats, "CHUNK_ROWS", 2)
            try:
                found = read(path, stream=stream, **options)
                if stream:
                    parts = list(found)
                    found = pa.concat_tables(parts) if isinstance(parts[0], pa.Table) else stacked(parts)
            except ValueError as error:
                assert str(error).startswith(str(path)), content
                found = str(error).removeprefix(str(path))
            yield found

    return lambda *arguments, **options: list(both(*arguments, **options))


def slow_sparse(content, has_fields):
    """(label, {id: value}) for each row, or the number of the first wrong line."""
    rows = []
    for number, line in enumerate(content.splitlines(), start=1):
        words = re.findall(rb"[^\x00- ]+", line.partition(b"#")[0])
        if words[1:] and re.fullmatch(rb"qid:[^:]+", words[1]):
            del words[1]
        try:
            entries = {}
            for word in words[1:]:
                *ids, value = word.split(b":")
                if len(ids) != 1 + has_fields or not all(part.isdigit() and int(part) < 1e18 for part in ids):
                    return number
                entries[int(ids[-1])] = entries.get(int(ids[-1]), 0) + float(value)
            rows += [(float(words[0]), entries)] if words else []
        except ValueError:
            return number
        if words and not all(map(math.isfinite, [rows[-1][0], *entries.values()])):
            return number
    return rows


@pytest.mark.parametrize("name", SPARSE)
def test_damaged_sparse_text_reads_as_a_slow_parser_says(outcomes, name):
    contents = [damaged(SPARSE[name], seed, [p for p in PIECES if p != b"\xff"]) for seed in range(120)]
    for content in [*contents, SPARSE[name].replace(b"13", b"0x13")]:
        expected = slow_sparse(content, name == "a.ffm")
        for found in outcomes(name, content):
            if isinstance(expected, int):
                assert str(found).startswith(f", line {expected}: "), content
                continue
            ids, values = (np.split(part, found.X.indptr[1:-1]) for part in (found.X.indices, found.X.data))
            entries = [dict(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True)]
            assert list(zip(found.y, entries, strict=True)) == expected, content


def test_damaged_csv_reads_as_the_standard_library_says(outcomes):
    n_read = 0
    for seed in range(60):
        content = TABLE[:15] + damaged(TABLE[15:], seed)
        whole, streamed = outcomes("a.csv", content, text=["id", "note"])
        assert isinstance(whole, str) == isinstance(streamed, str), content
        if isinstance(whole, str):
            assert re.match(r", line \d+: ", whole) and re.match(r", line \d+: ", streamed), content
            continue
        lines = csv.reader(io.StringIO(content.decode(), newline=None), skipinitialspace=True)
        _, *rows = ([cell.strip() or None for cell in row] for row in lines if "".join(row).strip())
        expected = [
            [key, None if amount in (None, "nan") else float(amount), note] for key, amount, note in rows
        ]
        for table in (whole, streamed):
            assert [list(row.values()) for row in table.to_pylist()] == expected, content
        n_read += 1
    assert 10 < n_read < 50


def parquet_bytes(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
def test_a_damaged_container_never_gives_other_cells(outcomes, name):
    table = pa.table({"id": ["a", "b", "c"], "amount": [1.5, 2.0, 3.0]})
    packed = (
        gzip.compress(b"id,amount\na,1.5\nb,2\nc,3\n", mtime=0)
        if name.endswith("gz")
        else parquet_bytes(table, write_page_checksum=True, store_schema=False)
    )
    for seed in range(60):
        for found in outcomes(name, damaged(packed, seed), columns=["id", "amount"]):
            assert isinstance(found, str) or found.to_pydict() == table.to_pydict(), seed


@pytest.mark.parametrize("name", ["a.csv", "a.svm", "a.ffm", "a.txt", "a.gz", "a.parquet"])
def test_noise_gives_rows_or_an_error_that_names_the_file(outcomes, name):
    for seed in range(25):
        rng = random.Random(seed)
        outcomes(name, b"".join(rng.choices(PIECES, k=seed)) if seed % 4 else rng.randbytes(seed))


@pytest.mark.parametrize(
    "cells", [["soon", "1", "2", "3"], ["?", "1.5", "2"], ["x", "2024-01-02", "2024-01-03"]]
)
def test_a_word_above_numbers_is_the_same_error_in_a_stream(outcomes, cells):
    whole, streamed = outcomes(
        "a.csv", ("a,b\n" + "".join(f"{cell},{'y' * 30}\n" for cell in cells)).encode()
    )
    assert whole.startswith(f", line 2: {cells[0]!r} in column 'a'")
    assert streamed == whole


@pytest.mark.parametrize("skip", [None, 2])
@pytest.mark.parametrize("name", ["a.csv", "a.svm.gz"])
def test_an_endless_line_is_never_held(tmp_path, monkeypatch, name, skip):
    monkeypatch.setattr(text, "MAX_LINE", 2**14)
    monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 2**12)
    content = b"1\n" + b"1" * 2**23
    (path := tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 2: the line is longer than the limit of 16,384"):
            read(path, skip=skip)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_too_many_columns(outcomes):
    for found in outcomes("a.csv", b"x," * limits.MAX_COLUMNS + b"x\n", separator=","):
        assert found == ", line 1: the row has 65,537 cells, and the limit is 65,536"


def test_parquet_that_claims_huge_sizes(outcomes):
    content = parquet_bytes(pa.table({"a": np.arange(77)}))
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    # In Thrift's compact form, a 64-bit field of 77 and one of 2**48.
    footer = content[start:-8].replace(b"\x16\x9a\x01", b"\x16" + b"\x80" * 7 + b"\x01")
    whole, streamed = outcomes(
        "a.parquet", content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"
    )
    assert re.search("needs about [0-9,]+ GB.* stream=True", whole)
    assert "claims 281,474,976,710,656 rows, but has 77" in streamed


def test_parquet_with_a_repeated_name(outcomes):
    for found in outcomes("a.parquet", parquet_bytes(pa.table([[1], [2]], names=["a", "a"]))):
        assert "'a' more than once" in found


def test_a_model_that_claims_or_has_a_huge_size(tmp_path, monkeypatch):
    jaxfm.save(
        jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(2), np.ones((2, 1)))), path := tmp_path / "model"
    )
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end].replace(b'"shape":[1,2,1]', b'"shape":[1,2,1000000000000]')
    for claim in (len(header), 2**60):
        (other := tmp_path / "other").write_bytes(claim.to_bytes(8, "little") + header + content[end:])
        with pytest.raises(ValueError, match="cut short or damaged"):
            jaxfm.load(other)
    monkeypatch.setattr(limits, "physical_memory", lambda: 100)
    with pytest.raises(MemoryError, match="lower rank or fewer draws"):
        jaxfm.load(path)
