import bz2
import gzip
import io
import json
import os
import random
import tarfile
import warnings
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oncemap import Dataset, Features, Image, List, MalformedFileError, Value, load_dataset
from oncemap.sources import chunks, streams
from oncemap.sources.parsers import json_document
from support import exactly, load_bytes, run_script

ROWS = [
    {"x": 0.0, "id": 2**63 + 1, "day": "2020-01-01"},
    {"x": 1.0, "id": 2, "day": "é"},
    {"x": 2.0, "id": 3, "day": ""},
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=2),
    max_leaves=5,
)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (json.dumps(ROWS), {}),
        ("\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"), {}),
        (json.dumps(ROWS).encode("utf-16"), {}),
        ("\n".join(json.dumps(row, indent=1) for row in ROWS), {}),
        (json.dumps({"before": [1, {"data": 2}], "data": ROWS, "after": "x"}), {"field": "data"}),
        (json.dumps({"data": {name: [row[name] for row in ROWS] for name in ROWS[0]}}), {"field": "data"}),
    ],
    ids=["array", "indented", "utf-16", "objects", "field", "columns"],
)
@pytest.mark.parametrize("size", [1, 1 << 20])
def test_json_documents(tmp_path, monkeypatch, text, options, size):
    for module, name in ((chunks, "BLOCK_BYTES"), (chunks, "RUN_BYTES"), (json_document, "_READ_BYTES")):
        monkeypatch.setattr(module, name, size)
    ds = load_bytes(tmp_path, "json", text, **options)
    assert exactly(ds.to_list()) == exactly(ROWS) and ds.features["x"] == Value("float64")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', {}, "line 2: the file ends too early"),
        ('[{"a": 1},\n{"a": 2},\n]', {}, "line 3: there is a comma after the last item"),
        ('[{"a": 1},\n\n{"a": oops}]', {}, "line 3: not JSON"),
        ('[{"a": 1},\n5]', {}, "line 2: each item must be a JSON object"),
        ('{"rows": [], "n": 1}', {"field": "data"}, r"no field 'data'. The fields are \['rows', 'n'\]"),
        ('[{"a": 1}]\n[{"a": 2}]', {}, "line 2: this is a second array"),
        ("[" * 100_000, {}, "too deep"),
    ],
    ids=range(7),
)
def test_malformed_json_documents(tmp_path, text, options, message):
    with pytest.raises(MalformedFileError, match=message):
        load_bytes(tmp_path, "json", text, **options)


def test_late_types_and_keys_in_json(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 100)
    rows = [{"n": n} for n in range(50)] + [{"n": "007", "new": [1]}]
    ds = load_bytes(tmp_path, "json", "\n".join(map(json.dumps, rows)))
    assert exactly(ds.to_list()) == exactly([{"n": None, "new": None} | row for row in rows])


@pytest.mark.parametrize("streaming", [False, True])
def test_bad_json_lines_are_set_aside(tmp_path, streaming):
    with pytest.warns(UserWarning, match="skipped 2"):
        ds = load_bytes(tmp_path, "json", '{"a": 1}\noops\n{"a": 2}\n{"a": 3', on_error="skip", streaming=streaming)
        assert list(ds["a"]) == [1, 2]
    assert [(each.place[-6:], each.input) for each in ds.errors] == [("line 2", "oops"), ("line 4", '{"a": 3')]


def test_a_cut_archive_keeps_its_whole_blocks_when_skipping(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 100_000)
    data = gzip.compress("".join(f"{n}\n" for n in range(200_000)).encode())[:-1000]
    with pytest.warns(UserWarning):
        ds = load_bytes(tmp_path, "text", data, "a.txt.gz", on_error="skip")
    assert len(ds) > 100_000 and ds["text"] == list(map(str, range(len(ds)))) and "rest of" in ds.errors[0].error


@settings(max_examples=40)
@given(st.lists(st.fixed_dictionaries({"a": VALUES, "b": VALUES}), min_size=1, max_size=6), st.sampled_from(range(5)))
def test_json_parquet_and_arrow_round_trip(tmp_path_factory, rows, way):
    ds, folder = Dataset.from_list(rows), tmp_path_factory.mktemp("out")
    kind, write = [
        ("json", lambda: ds.write_json(folder, compression="zstd")),
        ("json", lambda: ds.to_json(folder / "a.json.xz", lines=False)),
        ("parquet", lambda: ds.write_parquet(folder, file_size=2000)),
        ("arrow", lambda: ds.save_to_disk(folder, num_shards=2)),
        ("arrow", lambda: ds.map(lambda row: {}, cache_file_name=folder / "a.arrow")),
    ][way]
    write()
    assert load_dataset(kind, data_dir=folder, split="train").to_list() == ds.to_list()


@settings(max_examples=40)
@given(
    st.text("ab\n\n\r\u2028é", max_size=40).filter(lambda text: "\r" not in text.replace("\r\n", "")),
    st.sampled_from([{}, {"keep_linebreaks": True}, {"sample_by": "paragraph"}, {"sample_by": "document"}]),
    st.integers(2, 50),
)
def test_text_in_blocks_of_any_size(tmp_path_factory, text, options, block_bytes):
    plain = text.replace("\r\n", "\n")
    expected = {
        "line": [line if options else line.removesuffix("\n") for line in io.StringIO(plain)],
        "paragraph": list(filter(None, plain.split("\n\n"))),
        "document": [plain],
    }[options.get("sample_by", "line")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "BLOCK_BYTES", block_bytes)
        ds = load_bytes(tmp_path_factory.mktemp("text"), "text", "\ufeff" + text, **options)
    assert [row["text"] for row in ds] == expected


@pytest.mark.parametrize("sample_by", ["line", "paragraph", "document"])
def test_text_gives_the_rows_of_datasets(tmp_path, hf, sample_by):
    (tmp_path / "a.txt").write_bytes(b"one\r\ntwo\n\n\nthree\rfour\n\nfive\n")
    options = {"data_files": str(tmp_path / "a.txt"), "split": "train", "sample_by": sample_by}
    assert load_dataset("text", **options).to_list() == hf.load_dataset("text", cache_dir=tmp_path, **options).to_list()


def test_text_in_another_encoding(tmp_path):
    with pytest.raises(MalformedFileError, match="line 2: the text is not UTF-8"):
        load_bytes(tmp_path, "text", b"a\ncaf\xe9\n")
    assert load_bytes(tmp_path, "text", b"a\ncaf\xe9\n", encoding="latin-1")["text"] == ["a", "café"]
    assert load_bytes(tmp_path, "text", b"a\ncaf\xe9\n", encoding_errors="replace")["text"] == ["a", "caf\ufffd"]


def ipc(table, new=pa.ipc.new_stream, **options):
    with new(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("text", [pa.array(list("abc")), pa.array(list("abc")).dictionary_encode()])
@pytest.mark.parametrize("name", ["a.arrow", "a.arrow.gz"])
def test_arrow_files(tmp_path, new, text, name):
    table = pa.table({"text": text, "list": [[1], None, []]})
    data = ipc(table, new, compression="lz4")
    assert (
        load_bytes(tmp_path, "arrow", gzip.compress(data) if "gz" in name else data, name).to_list()
        == table.to_pylist()
    )


def test_tfrecords_interchange_with_the_tfrecord_package(tmp_path):
    tfrecord = pytest.importorskip("tfrecord")
    writer = tfrecord.TFRecordWriter(str(tmp_path / "a.tfrecord-00000-of-00001"))
    for n in (-1, 2**62):
        writer.write({"n": (n, "int"), "xs": ([0.5, 1.5], "float"), "name": ("é".encode(), "byte")})
    writer.close()
    ds = load_dataset(tmp_path / "a.tfrecord-00000-of-00001", split="train")
    assert ds.to_list() == [{"n": n, "name": "é".encode(), "xs": [0.5, 1.5]} for n in (-1, 2**62)]
    (ours,) = ds.write_tfrecord(tmp_path / "out")
    rows = [(row["n"].tolist(), row["xs"].tolist(), row["name"]) for row in tfrecord.tfrecord_loader(ours, None)]
    assert rows == [([n], [0.5, 1.5], "é".encode()) for n in (-1, 2**62)]
    features = Features(n=List(Value("int64")), name=Value("string"), xs=List(Value("float32")))
    assert load_dataset("tfrecord", data_files=ours, features=features)["train"][0]["name"] == "é"


def test_tfrecord_bytes_are_those_of_tensorflow(tmp_path):
    (raw,) = Dataset.from_dict({"record": [b"abc"]}).write_tfrecord(tmp_path / "raw", raw=True)
    (example,) = Dataset.from_dict({"a": [1]}).write_tfrecord(tmp_path / "example")
    with open(raw, "rb") as file:
        data = file.read()
    assert data.hex() == "0300000000000000b099490e6162636e57f121"
    assert (
        load_dataset("tfrecord", data_files=example, raw=True)["train"][0]["record"].hex()
        == "0a0c0a0a0a016112051a030a0101"
    )
    assert load_bytes(tmp_path, "tfrecord", zlib.compress(data), compression="zlib", raw=True)["record"] == [b"abc"]
    for damaged, message in [
        (data + data[:5], "record 2: the file ends"),
        (data + data[:-1], "record 2: the file ends"),
        (data.replace(b"abc", b"abd"), "record 1: the checksum of the record's data"),
        (gzip.compress(data), "pass compression="),
    ]:
        with pytest.raises(MalformedFileError, match=message):
            load_bytes(tmp_path, "tfrecord", damaged, raw=True)
    with pytest.raises(MalformedFileError, match="raw=True"):
        load_bytes(tmp_path, "tfrecord", data)


@settings(max_examples=30)
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "text": st.text(),
                "ids": st.none() | st.lists(st.integers(-(2**63), 2**63 - 1), max_size=2),
                "x": st.none() | st.floats(width=32),
                "data": st.binary(),
            }
        ),
        min_size=1,
    )
)
def test_tfrecord_round_trip(tmp_path_factory, rows):
    ds = Dataset.from_list([*rows, {"text": "", "ids": [1], "x": 0.5, "data": b""}])
    ds.write_tfrecord(folder := tmp_path_factory.mktemp("out"), compression="gzip")
    assert exactly(load_dataset(folder, split="train").to_list()) == exactly(ds.to_list())


@pytest.mark.parametrize(
    ("values", "message"), [([0.1], "would round"), ([{"a": 1}], "Flatten"), ([[1, None]], "None")]
)
def test_what_an_example_cannot_hold_is_refused(tmp_path, values, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_dict({"x": values}).write_tfrecord(tmp_path / "out")


def tar_of(members):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def test_webdataset_gives_the_rows_of_datasets(tmp_path, hf):
    np.save(array := io.BytesIO(), np.arange(3))
    fields = {
        "png": Image().encoded(np.eye(2, dtype="u1")),
        "cls": b"3",
        "meta.json": b'{"a": 1}',
        "npy": array.getvalue(),
    }
    data = tar_of((f"in/{key}.{name}", content) for key in "ab" for name, content in fields.items())
    ours = load_bytes(tmp_path, "webdataset", data, "a.tar")
    theirs = hf.load_dataset("webdataset", data_files=str(tmp_path / "a.tar"), split="train", cache_dir=tmp_path)
    assert list(ours) == list(theirs) and ours.features["png"] == Image()
    for cut in (512, 1024, 1100):
        with pytest.raises(MalformedFileError, match=r"cut\.tar, sample 1: the tar file is cut"):
            load_bytes(tmp_path, "webdataset", data[:cut], "cut.tar")


@settings(max_examples=20)
@given(st.lists(st.tuples(st.text(), st.binary(), VALUES), min_size=1, max_size=5))
def test_webdataset_round_trip(tmp_path_factory, rows):
    contents = [{"txt": text.encode(), "bin": data, "json": json.dumps(value).encode()} for text, data, value in rows]
    data = tar_of((f"{key}.{name}", each) for key, row in enumerate(contents) for name, each in row.items())
    ds = load_bytes(tmp_path_factory.mktemp("tar"), "webdataset", gzip.compress(data), "a.tgz")
    assert [(row["txt"], row["bin"], row["json"]) for row in ds] == rows


def zip_of(members):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


def test_zip_files(tmp_path, executor):
    members = {
        "test/b.csv": "n\n2\n",
        "train/a.csv.gz": gzip.compress(b"n\n1\n"),
        "__MACOSX/._a.csv": "x",
        "LICENSE": "x",
    }
    assert load_bytes(tmp_path, "csv", zip_of(members), "data.ZIP")["n"] == [2, 1]
    pq.write_table(pa.table({"n": [5]}), table := io.BytesIO())
    assert load_bytes(tmp_path, "parquet", zip_of({"a.parquet": table.getvalue()}), "p.zip")["n"] == [5]
    with pytest.raises(MalformedFileError, match=r"bad\.zip/a\.csv, line 2"):
        load_bytes(tmp_path, "csv", zip_of({"a.csv": "a,b\n1\n"}), "bad.zip")


@pytest.mark.parametrize(
    ("kind", "name", "data", "message"),
    [
        ("json", "a.jsonl.gz", gzip.compress(b'{"a": "' + b"x" * 300_000), "A line of .* has more than"),
        ("json", "a.json", b'[{"a": "' + b"x" * 3_000_000, "a value has more than"),
        ("csv", "a.csv", b'a,b\n1,2\n3,"' + b"x\n" * 300_000, "a quote is open here"),
        ("text", "a.txt.bz2", bz2.compress(b"x\n" * 3_000_000), "expands to over 1,000 times"),
        ("text", "a.zip", None, "expands to over 1,000 times"),
    ],
    ids=range(5),
)
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, kind, name, data, message):
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 100_000)
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 100_000)
    if data is None:
        with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
            archive.writestr("a.txt", b"x\n" * 3_000_000)
    with pytest.raises(MalformedFileError, match=message):
        load_bytes(tmp_path, kind, data or sink.getvalue(), name)


def samples(tmp_path):
    (example,) = Dataset.from_dict({"a": [1, 2], "b": [["x"], []]}).write_tfrecord(tmp_path / "example")
    with open(example, "rb") as file:
        yield "tfrecord", "a.tfrecord", file.read()
    yield "json", "a.json", json.dumps(ROWS, indent=1).encode()
    yield "json", "a.jsonl", "\n".join(map(json.dumps, ROWS)).encode()
    yield "csv", "a.csv", b'Title\n\na;b\n1,5;"x\n""y"""\n2;NA\r\n'
    yield "csv", "a.csv", "a,b\n1,é\n".encode("utf-16")
    yield "text", "a.txt.gz", gzip.compress(b"a\nb\n")
    yield "webdataset", "a.tar", tar_of([("a.cls", b"1"), ("a.json", b"{}"), ("b.txt", b"x")])[:3584]
    yield "csv", "a.zip", zip_of({"a.csv": "a,b\n1,2\n"})
    yield "arrow", "a.arrow", ipc(pa.table({"a": ["x", None, "z"]}))


def test_damaged_files_load_or_are_refused_by_name(tmp_path):
    lots, refused = random.Random(0), 0
    for kind, name, sample in samples(tmp_path):
        for number in range(int(os.environ.get("FUZZ_ROUNDS", 40))):
            data = bytearray(sample)
            for _ in range(lots.randint(1, 3)):
                at = lots.randrange(len(data) + 1)
                data[at : at + lots.choice([0, 1, 1, 4, 1000])] = lots.choice(
                    [b"", b'"', b"\n", b",", lots.randbytes(1)]
                )
            try:
                with warnings.catch_warnings(action="ignore"):
                    load_bytes(tmp_path, kind, bytes(data), name, on_error=["raise", "skip"][number % 2]).to_list()
            except (MalformedFileError, FileNotFoundError) as error:
                assert name in str(error), bytes(data)
                refused += 1
    assert refused > 50


def test_an_array_on_the_first_line_is_a_bad_record(tmp_path):
    with pytest.warns(match="skipped 1"):
        ds = load_bytes(tmp_path, "json", '[1, 2]\n{"n": 3}\n', on_error="skip")
    assert ds.to_list() == [{"n": 3}] and ds.errors[0].place.endswith("line 1")


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize(
    ("name", "data"), [("a.json", b'{"a": 1,\n"b": 2}'), ("a.jsonl.gz", gzip.compress(b'{"a": 1}', mtime=0))]
)
def test_the_same_bytes_under_another_extension_are_parsed_again(tmp_path, name, data):
    assert len(load_bytes(tmp_path, "json", data, "a.jsonl", on_error="skip")) == 0
    assert load_bytes(tmp_path, "json", data, name, on_error="skip")["a"] == [1]


def test_an_option_that_is_a_set_has_one_key(tmp_path):
    (tmp_path / "a.csv").write_text("n\nx\n")
    script = """
        from oncemap import load_dataset
        print(load_dataset("csv", data_files="a.csv", na_values=set("xyzuvw"))["train"].stats()[0].rows_computed)
    """
    assert [run_script(script, tmp_path, PYTHONHASHSEED=seed).stdout for seed in "12"] == ["1\n", "0\n"]


def test_a_hard_link_in_a_tar_file_is_not_dropped_silently(tmp_path):
    (tmp_path / "0.txt").write_text("same")
    os.link(tmp_path / "0.txt", tmp_path / "1.txt")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        for name in ("0.txt", "1.txt"):
            archive.add(tmp_path / name, name)
    with pytest.raises(MalformedFileError, match=r"'1\.txt' is only a link"):
        load_dataset("webdataset", data_files=tmp_path / "data.tar")
