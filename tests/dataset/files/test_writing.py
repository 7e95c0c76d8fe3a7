import datetime
import json
import os
import shutil
from contextlib import nullcontext
from itertools import count

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

import oncemap
from oncemap import Dataset, DatasetDict, MalformedFileError, SourceChangedError, load_dataset, load_from_disk
from oncemap.cache.storage import LocalStorage
from support import write_parquet

PAIR = pa.list_(pa.float32(), 2)
WRITERS = ["write_parquet", "write_json", "write_csv", "write_tfrecord"]


def numbers(start, stop):
    return Dataset.from_dict({"n": range(start, stop), "kind": [f"0{n % 2}" for n in range(start, stop)]})


def loaded(place):
    return load_dataset(place, split="train")


@pytest.mark.parametrize("method", WRITERS)
def test_files_have_about_the_size_and_keep_the_order(tmp_path, method, executor):
    ds = Dataset.from_dict({"text": [os.urandom(50).hex() for _ in range(4000)], "n": range(4000)})
    files = getattr(ds, method)(tmp_path / "out", file_size="50KB")
    assert len(files) > 3 and all(30_000 < os.path.getsize(file) < 60_000 for file in files)
    assert loaded(tmp_path / "out").to_list() == ds.to_list()
    stamps = [os.stat(file).st_ctime_ns for file in files]
    assert getattr(ds, method)(tmp_path / "out", file_size="50KB") == files
    assert [os.stat(file).st_ctime_ns for file in files] == stamps


@pytest.mark.parametrize("method", WRITERS)
def test_partitions_round_trip(tmp_path, method):
    keys = ["007", "../up", "a=b/c", "", None, "__HIVE_DEFAULT_PARTITION__", "é unit-test"]
    ds = Dataset.from_dict({"_key": keys, "n": range(7), "flag": [True, False] * 3 + [None]})
    files = getattr(ds, method)(tmp_path / "out", partition_by=["_key", "flag"])
    assert len(files) == 7 and all(os.path.realpath(file).count("/") == str(tmp_path).count("/") + 4 for file in files)
    assert loaded(tmp_path / "out").sort("n").to_list() == ds.to_list()


def test_duckdb_reads_our_parquet(tmp_path):
    duckdb = pytest.importorskip("duckdb")
    rows = [
        {"n": n, "tags": ["a"] * n, "point": {"x": n / 2}, "day": datetime.date(2020, 1, n + 1), "part": f"p {n % 2}"}
        for n in range(4)
    ]
    Dataset.from_list(rows).write_parquet(tmp_path / "out", partition_by="part")
    query = "select * from read_parquet(?, hive_partitioning = true) order by n"
    assert duckdb.execute(query, [f"{tmp_path}/out/*/*.parquet"]).fetchall() == [tuple(row.values()) for row in rows]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("way", ["plain", "partitioned", "saved", "own source"])
def test_a_write_that_is_killed_at_any_point(tmp_path, monkeypatch, way):
    """Readers see the old rows or the new ones, and a second run writes no file again."""
    out, old, new = tmp_path / "out", numbers(0, 4), numbers(10, 16)
    options = {"file_size": 1, "partition_by": ["kind"] * (way == "partitioned")}

    def write(ds):
        if way == "saved":
            return ds.save_to_disk(out, num_shards=2, overwrite=True)
        if way == "own source":
            ds = loaded(out).filter(lambda row: row["n"] > 1)
        return ds.write_parquet(out, overwrite=True, **options)

    def seen():
        return sorted((load_from_disk if way == "saved" else loaded)(out)["n"])

    def failing(name, allowed):
        original = getattr(LocalStorage, name)

        def method(storage, url):
            if url.startswith(str(out)):
                done.append(url)
                if len(done) > allowed:
                    raise Killed
            return original(storage, url)

        return method

    after = [2, 3] if way == "own source" else list(new["n"])
    for allowed in count():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        write_parquet(out / "mine.parquet", old.to_dict()) if way == "own source" else write(old)
        done = []
        with monkeypatch.context() as patch:
            for name in ("create", "remove"):
                patch.setattr(LocalStorage, name, failing(name, allowed))
            try:
                write(new)
                break
            except Killed:
                pass
        assert seen() in (list(old["n"]), after)
        kept = {
            url: os.stat(url).st_ctime_ns
            for url in done[:allowed]
            if url.endswith((".parquet", ".arrow")) and os.path.exists(url)
        }
        write(new)
        assert seen() == after and (way == "own source" or all(os.stat(url).st_ctime_ns == kept[url] for url in kept))
        assert len([*out.rglob("*.parquet"), *out.rglob("*.arrow")]) == (2 if way in ("saved", "own source") else 6)
    assert allowed > 4


def test_an_unfinished_or_thinned_output_is_refused(tmp_path):
    ds = oncemap.concatenate_datasets([Dataset.from_dict({"x": [x]}) for x in (1.0, 2.0, float("nan"))])
    with pytest.raises(ValueError, match="'x' has NaN"):
        ds.write_json(tmp_path / "out", file_size=1)
    for files in (tmp_path / "out", f"{tmp_path}/out/*.jsonl"):
        with pytest.raises(MalformedFileError, match="has not finished"):
            load_dataset("json", data_files=files)
    files = ds.write_json(tmp_path / "out", file_size=1, nan_as_null=True)
    assert loaded(tmp_path / "out")["x"] == [1.0, 2.0, None]
    os.unlink(files[1])
    with pytest.raises(MalformedFileError, match="is missing from its output"):
        loaded(tmp_path / "out")
    assert loaded(files[0])["x"] == [1.0]


@pytest.mark.parametrize("method", [*WRITERS, "save_to_disk"])
def test_other_data_is_replaced_only_when_asked(tmp_path, method):
    numbers(0, 2).write_parquet(out := tmp_path / "out")
    (out / "notes.md").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        getattr(numbers(5, 6), method)(out)
    assert loaded(out)["n"] == [0, 1]
    getattr(numbers(5, 6), method)(out, overwrite=True)
    assert (load_from_disk if method == "save_to_disk" else loaded)(out).to_list() == [{"n": 5, "kind": "01"}]
    assert (out / "notes.md").exists()


def test_overwriting_spares_what_is_neither_source_nor_output(tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("train.jsonl", "test.jsonl", "settings.json"):
        (out / name).write_text('{"n": 1}')
    ds = load_dataset("json", data_files=out / "train.jsonl", split="train")
    with pytest.raises(FileExistsError, match=r"test\.jsonl, which would be lost"):
        ds.write_json(out, overwrite=True)
    (out / "test.jsonl").unlink()
    (part,) = ds.write_json(out, overwrite=True)
    assert sorted(out.glob("[!.]*")) == [out / part, out / "settings.json"]
    (out / part).write_text("")
    with pytest.raises(FileExistsError):
        ds.write_json(out)
    assert ds.write_json(out, overwrite=True) == [part] and loaded(part)["n"] == [1]


def every_feature(library):
    features = library.Features(
        label=library.ClassLabel(names=["a", "b"]),
        ids=library.List(library.Value("int32")),
        grid=library.Array2D((1, 2), "float32"),
        point={"x": library.Value("float16"), "when": library.Value("timestamp[ms, tz=UTC]")},
        image=library.Image(mode="L"),
        images=library.List(library.Image()),
        anything=library.Json(),
    )
    image, when = PIL.Image.new("RGB", (2, 1), "red"), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
    row = {"label": 1, "ids": [1], "grid": [[0.5, 1.0]], "point": {"x": 1.5, "when": when}, "image": image}
    return library.Dataset.from_list(
        [row | {"images": [image], "anything": each} for each in (1, {"a": "b"})], features
    )


def rows_of(ds):
    return json.dumps(
        list(ds), default=lambda value: np.asarray(value).tolist() if hasattr(value, "mode") else str(value)
    )


@pytest.mark.parametrize("direction", ["to datasets", "from datasets"])
def test_saved_datasets_interchange(tmp_path, hf, direction):
    writer, reader = (oncemap, hf) if direction == "to datasets" else (hf, oncemap)
    ds = every_feature(writer)
    formatted = ds.select_columns(["label", "ids"]).with_format("numpy", ["ids"])
    writer.DatasetDict(train=ds, other=formatted).save_to_disk(
        str(tmp_path / "out"), num_shards={"train": 2, "other": 1}
    )
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    back = reader.load_from_disk(str(tmp_path / "out"))
    assert list(back) == ["train", "other"] and back["train"].features == every_feature(reader).features
    assert rows_of(back["train"]) == rows_of(every_feature(hf))
    assert back["other"].format == formatted.format


def test_saving_to_a_bucket_and_over_the_source(bucket, executor):
    DatasetDict(a=numbers(0, 4), b=numbers(4, 6)).save_to_disk(f"{bucket}/saved", max_shard_size=30)
    old = load_from_disk(f"{bucket}/saved")
    DatasetDict(a=old["b"], b=old["a"]).save_to_disk(f"{bucket}/saved", overwrite=True)
    assert {name: list(ds["n"]) for name, ds in load_from_disk(f"{bucket}/saved").items()} == {
        "a": [4, 5],
        "b": [0, 1, 2, 3],
    }


def test_saving_over_a_local_source_and_empty_datasets(tmp_path):
    DatasetDict(a=numbers(0, 4), b=numbers(0, 1).take(0)).save_to_disk(out := tmp_path / "saved")
    old = load_from_disk(out)
    DatasetDict(a=old["b"], b=old["a"]).save_to_disk(out, overwrite=True)
    assert load_from_disk(out).shape == {"a": (0, 2), "b": (4, 2)}
    with pytest.raises(ValueError, match="load_from_disk"):
        load_dataset(out)
    with pytest.raises(FileNotFoundError, match="holds no saved dataset"):
        load_from_disk(tmp_path)


def test_each_output_in_a_folder_is_read_as_it_was_written(tmp_path):
    for split, names in {"train": ["a", "b", "c"], "test": ["b", "c"]}.items():
        labelled = Dataset.from_dict({"label": ["b", None]}).cast_column("label", oncemap.ClassLabel(names=names))
        labelled.write_csv(tmp_path / "out" / split)
    (tmp_path / "out/README.md").write_text("Labels")
    for ds in load_dataset(tmp_path / "out").values():
        assert ds["label"] == [ds.features["label"].str2int("b"), None]
    with pytest.raises(ValueError, match="labels or features of the column 'label' differ"):
        load_dataset("csv", data_files=tmp_path / "out")


def test_what_would_not_read_back_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'x' has NaN"):
        Dataset.from_dict({"x": [[1.0, np.nan]]}).write_csv(tmp_path / "out")
    with pytest.raises(ValueError, match="Cannot write a lz4 file"):
        numbers(0, 2).to_json(tmp_path / "a.jsonl.lz4")


@pytest.mark.parametrize("given", [{"data_dir": "data"}, {"data_files": "data"}, {"data_files": "data/**/*.parquet"}])
def test_an_output_within_its_source_does_not_feed_on_itself(tmp_path, monkeypatch, given):
    def job(**source):
        load_dataset("parquet", **source, split="train").write_parquet("data/clean", overwrite=True)
        return load_dataset("data/clean", split="train")["n"]

    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    write_parquet("data/raw.parquet", {"n": [1]})
    assert job(**given) == [1]
    with pytest.raises(FileExistsError, match="loaded as input too"):
        job(**given)
    assert job(data_files="data/*.parquet") == [1]
    # Where it is asked for, that is appending.
    assert job(data_files=["data/clean", "data/*.parquet"]) == [1, 1]


@pytest.mark.parametrize("streaming", [False, True])
def test_writing_over_the_source_loses_nothing_that_was_not_read(tmp_path, streaming):
    def own(pattern):
        ds = load_dataset("json", data_files=f"{out}/{pattern}", split="train", streaming=streaming)
        ds = ds.map(lambda row: {"n": -row["n"]})
        ds.to_list()
        return ds

    first, _ = numbers(0, 4).write_json(out := tmp_path / "out", partition_by="kind")
    with pytest.raises(FileExistsError, match=r"kind=01/part-.*, which would be lost"):
        own("kind=00/*").write_json(out, overwrite=True)
    ds = own("*/*")
    with open(first, "a") as file:
        file.write('{"n": 9}\n')
    with pytest.raises(SourceChangedError):
        ds.write_json(out, overwrite=True)
    assert sorted(loaded(out)["n"]) == [0, 1, 2, 3, 9]
    late = own("*/*").materialize()
    loaded(out).add_item({"n": 5}).write_json(out, overwrite=True)
    with pytest.raises(SourceChangedError):
        late.write_json(out, overwrite=True)


@pytest.mark.parametrize(("turn", "overwrite"), [(1, True), (1, False), (3, True)])
def test_of_two_overlapping_writes_one_output_stays(tmp_path, monkeypatch, turn, overwrite):
    create, parts, out = LocalStorage.create, [], tmp_path / "out"

    def interrupted(storage, url):
        parts.extend([url] * ("part-" in url))
        if "part-" in url and len(parts) == turn:
            numbers(20, 21).write_json(out)
        return create(storage, url)

    monkeypatch.setattr(LocalStorage, "create", interrupted)
    is_kept = turn == 1 and overwrite
    with nullcontext() if is_kept else pytest.raises(OSError, match="Another write" if overwrite else "other data"):
        numbers(0, 5).write_json(out, file_size=1, overwrite=overwrite)
    assert loaded(out)["n"] == (list(range(5)) if is_kept else [20])


def test_a_partition_is_added_or_replaced_by_itself(tmp_path):
    def table():
        return sorted((row["day"], row["x"]) for row in loaded(out))

    Dataset.from_dict({"day": ["a", "b"], "x": [1.0, 2.0]}).write_json(out := tmp_path / "out", partition_by="day")
    broken = oncemap.concatenate_datasets([Dataset.from_dict({"x": [x]}) for x in (3.0, np.nan)])
    for day in "ac":
        with pytest.raises(ValueError, match="NaN"):
            broken.write_json(out / f"day={day}", file_size=1, overwrite=True)
    assert table() == [("a", 1.0), ("b", 2.0)]
    for day in "ac":
        broken.take(1).write_json(out / f"day={day}", overwrite=True)
    assert table() == [("a", 3.0), ("b", 2.0), ("c", 3.0)]


@pytest.mark.parametrize(
    ("kind", "gap"),
    [(PAIR, None), (pa.list_(PAIR), [None]), (pa.struct({"pair": PAIR}), None)],
)
def test_a_missing_list_of_fixed_length_is_refused_for_parquet(tmp_path, kind, gap):
    with pytest.raises(ValueError, match="'x' has None for a list of fixed length"):
        Dataset.from_arrow(pa.table({"x": pa.array([gap], kind)})).write_parquet(tmp_path / "out")
