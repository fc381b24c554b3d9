"""libffm text, and streams against the whole-file reader."""

import gzip
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_io_libsvm import WRITTEN_OTHERWISE
from test_io_tables import EXPECTED, SAVED_OTHERWISE

from jaxfm.data.encoder import encoder
from jaxfm.io import formats, prefetched, read
from jaxfm.io.libsvm import stacked


@pytest.fixture
def written(tmp_path):
    def write(content, name="data.csv"):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write


@pytest.fixture
def tiny(monkeypatch):
    """Call it to make each line a chunk."""

    def shrink():
        monkeypatch.setattr(formats, "CHUNK_CHARACTERS", 1)
        monkeypatch.setattr(formats, "CHUNK_ROWS", 1)

    return shrink


@pytest.mark.parametrize("name", ["a.ffm", "a.txt"])
def test_libffm(written, name):
    rows = read(written("# c\r\n+1\t10:3:.5 0:0:1 # 1:1:1\r\n\r\n-1\r\n0 12:2:-2 10:3:12", name))
    assert rows.X.toarray().tolist() == [[1, 0, 0, 0.5], [0] * 4, [0, 0, -2, 12]]
    assert rows.y.tolist() == [1, -1, 0]
    coder = encoder(rows.X, fields=rows.fields)
    assert [coder.field_names[field] for field in coder.fields] == ["0", "0", "12", "10"]


@pytest.mark.parametrize("large", [2**31 - 1, 10**18 - 1])
def test_an_id_in_two_fields_joins_its_commonest_and_huge_ids_work(written, tiny, large):
    tiny()
    rows = read(written(f"1 0:5:1 99:{large}:1\n0 1:5:1 0:6:1\n0 1:5:1 1:6:1\n", "a.ffm"))
    coder = encoder(rows.X, fields=rows.fields)
    assert coder.names == ("x5", "x6", f"x{large}")
    assert [coder.field_names[field] for field in coder.fields] == ["1", "0", "99"]


@pytest.mark.parametrize(
    "entry", ["3:1", "1:2:3:4", "a:1:1", "-1:1:1", "1::1", "1:1:", "1:1:inf", "3:1 1:2:3:4"]
)
def test_a_bad_libffm_entry(written, entry):
    with pytest.raises(ValueError, match=f"line 3: '{entry.split()[0]}' is not field:id:value"):
        read(written(f"1 0:0:1\n\n0 {entry} 1:1:1\n", "a.ffm"))


@pytest.mark.parametrize(
    ("content", "qid"),
    [("1 qid:7 0:1\n0 qid:12\n", [7, 12]), ("1 qid:7\n0 qid:007 0:1\n1\n", ["7", "007", None])],
)
def test_qid(written, tiny, content, qid):
    assert read(written(content, "a.svm")).qid.tolist() == qid
    tiny()
    assert read(written(content, "a.svm")).qid.tolist() == qid


@pytest.mark.parametrize("way", WRITTEN_OTHERWISE)
def test_libsvm_streams(written, tiny, way):
    whole = read(path := written(WRITTEN_OTHERWISE[way], "a.txt.gz"))
    tiny()
    chunks = list(read(path, stream=True))
    assert len(chunks) > 1
    assert stacked(chunks).X.toarray().tolist() == whole.X.toarray().tolist()
    assert stacked(chunks).y.tolist() == whole.y.tolist()


TABLES = SAVED_OTHERWISE | {
    "quoted newlines": 'user,b\n1,"x\n\n""y"",\nz"\n2,5" nail\n3,"a\nb"\n',
    "types that show late": "user;b;c;d\n1;;1;x\n2;;2;NA\n3;2024-01-02;2,5;7\n4;;3;y\n",
}


@pytest.mark.parametrize("way", TABLES)
def test_csv_streams(written, tiny, way):
    whole = read(path := written(TABLES[way]), text=["user"])
    tiny()
    stream = read(path, text=["user"], stream=True)
    assert max(map(len, stream)) < len(whole)
    assert pa.concat_tables(stream).equals(whole)


def test_parquet_streams(tmp_path, tiny):
    pq.write_table(pa.table(EXPECTED), path := tmp_path / "a.parquet")
    tiny()
    chunks = [chunk.to_pydict() for chunk in read(path, columns=["COUNT"], stream=True)]
    assert chunks == [{"COUNT": [count]} for count in EXPECTED["count"]]


@pytest.mark.parametrize(
    "content",
    [
        "",
        "a,b\n1,2\n4,5\n3\n",
        'Title\n\na,b\n1,"two\nlines"\n \n,\n2,x\n?,y\n',
        'a,b\n1,x\n1,"open\n2,y\n3,z\n',
        "a,b\n2024-01-30,x\n2024-01-31,x\nsoon,y\n",
        "a,b\nx,1\ny,2\nTotal,3\n\n",
        "a\tb\n1.500\tx\n2.5\tx\n2,5\ty\n",
        b"a,b\n1,x\n2,\xff\n",
        "1 0:1\n\n0 1:1\n1 2:x\n",
    ],
)
def test_a_stream_names_the_same_mistake(written, tiny, content):
    with pytest.raises(ValueError, match=r"data\.txt") as whole:
        read(path := written(content, "data.txt"))
    tiny()
    with pytest.raises(ValueError, match=r"data\.txt") as streamed:
        list(read(path, stream=True))
    assert str(streamed.value) == str(whole.value)


@pytest.mark.parametrize("cells", [("true", "maybe"), ("NA", "Oslo"), ("1", "9" * 20)])
def test_a_column_never_turns_into_text_silently(written, tiny, cells):
    tiny()
    with pytest.raises(ValueError, match=r"line 3: .* text=\['a'\]"):
        list(read(written("a,b\n{},1\n{},2\n".format(*cells)), stream=True))


def test_prefetched_runs_one_ahead_raises_and_leaves_no_thread():
    made, threads = [], threading.active_count()

    def source():
        for item in range(3):
            made.append(item)
            yield item
        raise KeyError("late")

    items = prefetched(source())
    assert next(items) == 0
    items.close()
    assert made == [0, 1]
    with pytest.raises(KeyError, match="late"):
        list(prefetched(source()))
    assert threading.active_count() == threads
