import gzip
import io
import json
import os
import zipfile
from pathlib import Path

import fsspec.config
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oncemap
from hub import TOKEN, Handler, Hub, serving
from oncemap import ClassLabel, Dataset, SourceChangedError, load_dataset
from oncemap.sources import chunks
from support import write_jsonl


def folder_of(root, names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / name, [{"n": number}])
    return str(root)


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), row_group_size=20_000)
    return sink.getvalue()


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/extra-00000-of-00001.jsonl"],
        ["train/a.jsonl", "my-dev/test.jsonl", "deep/testing_1/b.jsonl"],
        ["train0.jsonl", "x.val.jsonl", "sub/eval_set.jsonl", "README.md"],
        ["constraint.jsonl", "latest/a.jsonl", "notes.txt"],
    ],
)
def test_splits_are_inferred_as_in_datasets(tmp_path, hf, names):
    folder = folder_of(tmp_path / "data", names)
    ours, theirs = load_dataset(folder), hf.load_dataset(folder, cache_dir=tmp_path / "hf")
    assert [(name, ds.to_list()) for name, ds in ours.items()] == [(name, ds.to_list()) for name, ds in theirs.items()]
    assert list(load_dataset("json", data_dir=folder)) == list(theirs)


def test_files_in_no_split_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match=r"1 files are in no split.*more\.jsonl"):
        assert list(load_dataset(folder_of(tmp_path / "data", ["test.jsonl", "more.jsonl"]))) == ["test"]


def test_split_expressions_give_the_rows_of_datasets(tmp_path, hf):
    files = {
        name: write_jsonl(tmp_path / name, [{"n": n} for n in range(size)]) for name, size in (("a", 25), ("b", 3))
    }
    splits = ["a[:10%]", "a[10%:50%]", "a[-30%:]", "a[3:7]+b[-1:]", "a[20:100]", "all", "b+b"]
    ours = load_dataset("json", data_files=files, split=splits)
    theirs = hf.load_dataset("json", data_files=files, split=splits, cache_dir=tmp_path / "hf")
    assert [ds.to_list() for ds in ours] == [ds.to_list() for ds in theirs]
    assert list(load_dataset("json", data_files=files, split="a[2:4]", streaming=True)["n"]) == [2, 3]
    for split, message in [
        ("c", r"no split 'c'. The splits are \['a', 'b'\]"),
        ("a[1]", "Cannot read"),
        ("a[:101%]", "cut"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_dataset("json", data_files=files, split=split)


@pytest.mark.parametrize("copies", [1, 20])
def test_hive_partitions_become_columns(tmp_path, copies):
    folders = ["year=2020/zip=01234/city=A%2FB", "year=2021/zip=5/city=__HIVE_DEFAULT_PARTITION__"]
    root = folder_of(tmp_path / "run=7", [f"{folder}/{n:02}.jsonl" for folder in folders for n in range(copies)])
    for files in (root, f"{root}/**/*.jsonl", [f"{root}/year=2020", f"{root}/year=2021"]):
        ds = load_dataset("json", data_files=files, split="train").map(lambda row: {"next": row["year"] + 1})
        assert ds[0] == {"n": 0, "year": 2020, "zip": "01234", "city": "A/B", "next": 2021}
        assert ds[-1] == {"n": 2 * copies - 1, "year": 2021, "zip": "5", "city": None, "next": 2022}


CARD = """---
configs:
- config_name: plain
  default: true
  data_files:
  - {split: train, path: plain/train-*}
  - {split: unsupervised, path: [plain/more.parquet]}
- config_name: table
  data_dir: table
  sep: "|"
dataset_info:
- config_name: table
  features:
  - {name: label, dtype: {class_label: {names: {'0': neg, '1': pos}}}}
---
# Reviews
"""
FILES = {
    "README.md": CARD,
    ".gitattributes": "",
    "plain/train-0.parquet": parquet(n=[1, 2]),
    "plain/more.parquet": parquet(n=[3]),
    "table/test.csv": "text|label\na, b|pos\n",
}


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    hub = Hub()
    with serving(hub.handler()) as endpoint:
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + template[template.index("/{") :])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_of_nobody")
        yield hub


def test_hub_datasets_with_configs_and_revisions(hub, calls):
    first = hub.push("owner/reviews", FILES)
    splits = load_dataset("owner/reviews")
    assert {name: list(ds["n"]) for name, ds in splits.items()} == {"train": [1, 2], "unsupervised": [3]}
    table = load_dataset("owner/reviews", "table", split="test")
    assert table.to_list() == [{"text": "a, b", "label": 1}] and table.features["label"] == ClassLabel(
        names=["neg", "pos"]
    )
    with pytest.raises(ValueError, match=r"no configuration 'x'. Pass one of \['plain', 'table'\]"):
        load_dataset("owner/reviews", "x")

    unread = load_dataset("owner/reviews", split="train").select_columns("n")
    hub.push("owner/reviews", FILES | {"plain/train-0.parquet": parquet(n=[7])})
    assert unread["n"] == [1, 2] == load_dataset("owner/reviews", revision=first, split="train")["n"]
    assert load_dataset("owner/reviews", split="train")["n"] == [7]
    assert load_dataset("parquet", data_files="hf://datasets/owner/reviews/plain/*.parquet")["train"]["n"] == [3, 7]
    for path, files in [
        ("parquet", "hf://datasets/owner/reviews/plain/*.parquet"),
        ("owner/reviews", "plain/*.parquet"),
    ]:
        assert load_dataset(path, data_files=files, revision=first)["train"]["n"] == [3, 1, 2]
    hub.downloads.clear()
    load_dataset("owner/reviews", "table")
    assert hub.downloads == ["README.md"]
    with pytest.raises(FileNotFoundError, match="Revision"):
        load_dataset("owner/reviews", revision="refs/pr/1")


def test_a_private_hub_dataset_needs_its_token(hub, tmp_path):
    hub.push("private/notes", {"train.jsonl.gz": gzip.compress(b'{"n": 1}'), "notes.py": ""})
    with pytest.raises(PermissionError, match="private/notes"):
        load_dataset("private/notes")
    assert load_dataset("private/notes", token=TOKEN, split="train")["n"] == [1]
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())
    hub.push("owner/script", {"script.py": ""})
    with pytest.raises(FileNotFoundError, match="never run"):
        load_dataset("owner/script")


@pytest.mark.parametrize("server", ["ranges", "no ranges", "no size"])
def test_web_servers(monkeypatch, server):
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 100_000)
    files = {"/a.csv": b"n,m\n" + b"1,2\n" * 60_000, "/a.parquet": parquet(n=range(60_000))}
    statuses = [503, 503]

    class Files(Handler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if statuses or path not in files:
                return self.answer(statuses.pop() if statuses else 403 if "secret" in path else 404)
            if server == "ranges":
                return self.answer_range(files[path], ETag=hash(files[path]))
            return self.answer(200, files[path], **({"Content_Length": None} if server == "no size" else {}))

        do_HEAD = do_GET

    oncemap.configure(storage_options={"key": "for", "secret": "the bucket"})
    with serving(Files) as url:
        assert load_dataset(f"{url}/a.csv?download=1", split="train")["m"] == [2] * 60_000
        assert load_dataset("parquet", data_files=f"{url}/a.parquet", split="train")["n"] == list(range(60_000))
        with pytest.raises(PermissionError, match=r"secret\.csv"):
            load_dataset("csv", data_files=f"{url}/secret.csv")
        with pytest.raises(FileNotFoundError, match=r"b\.csv"):
            load_dataset("csv", data_files=f"{url}/b.csv")


def test_any_other_filesystem():
    import fsspec

    fsspec.filesystem("memory").pipe_file("/oncemap-test/in/a.csv", b"a,b\n1,2\n")
    load_dataset("memory://oncemap-test/in", split="train").write_json("memory://oncemap-test/out")
    assert load_dataset("memory://oncemap-test/out", split="train").to_list() == [{"a": 1, "b": 2}]


def job(bucket, calls, options):
    ds = load_dataset("json", data_files=f"{bucket}/in/*.jsonl", split="train", storage_options=options)
    ds = ds.map(lambda row: calls.note() or {"m": -row["n"]}).filter(lambda row: row["n"] % 3)
    return ds.write_parquet(f"{bucket}/out", storage_options=options)


def test_from_bucket_to_bucket_through_delays_and_failures(s3, bucket, proxy, calls, executor):
    s3.pipe({f"{bucket}/in/{n:03}.jsonl": json.dumps({"n": n}).encode() for n in range(120)})
    oncemap.configure(cache=f"{bucket}/cache", storage_options=proxy.options)
    proxy.set(delay=0.03, failing=0.05)
    job(bucket, calls, proxy.options)
    assert load_dataset(f"{bucket}/out", split="train")["m"] == [-n for n in range(120) if n % 3]
    assert calls.take() == 120 and not any(each.startswith("HEAD") and "/in/" in each for each in proxy.set())
    job(bucket, calls, proxy.options)
    # One listing; a manifest and a note for each of three steps; a look at the output, its listing and its marker.
    assert calls.take() == 0 and len(proxy.set()) == 10


def test_a_throttling_bucket_causes_no_second_call(bucket, proxy, calls):
    oncemap.configure(cache=f"{bucket}/cache", storage_options=proxy.options)
    proxy.set(failing=0.2, methods="PUT", status=503)
    ds = oncemap.concatenate_datasets([oncemap.Dataset.from_dict({"n": [n]}) for n in range(20)])
    assert ds.map(lambda row: calls.note() or {"m": row["n"]})["m"] == list(range(20)) and calls.take() == 20


def test_a_bucket_is_asked_only_for_what_is_needed(s3, bucket, proxy):
    wide = parquet(a=range(40_000), heavy=[os.urandom(100) for _ in range(40_000)], b=range(40_000), c=range(40_000))
    s3.pipe({f"{bucket}/wide.parquet": wide} | {f"{bucket}/in/{n}.csv": b"a,b\n1,2\n" for n in range(20)})
    ds = load_dataset("parquet", data_files=f"{bucket}/wide.parquet", split="train", storage_options=proxy.options)
    assert [each.split()[0] for each in proxy.set()] == ["HEAD", "GET"]
    assert ds.select_columns(["a", "b", "c"])[0] == {"a": 0, "b": 0, "c": 0}
    assert len(proxy.set()) == 2  # The heavy column lies between a and the other two.
    named = [f"{bucket}/in/{n}.csv" for n in range(20)]
    assert len(load_dataset("csv", data_files=named, split="train", storage_options=proxy.options)) == 20
    assert len(proxy.set(failing=1, status=403)) == 21
    for files in (named[0], f"{bucket}/in", f"{bucket}/in/*.csv"):
        with pytest.raises(PermissionError, match="refused"):
            load_dataset("csv", data_files=files, storage_options=proxy.options)


def test_reads_from_a_bucket_are_of_the_listed_version(s3, bucket):
    s3.pipe_file(f"{bucket}/odd [name]/a.jsonl", b'{"n": 1}\n')
    stream = load_dataset("json", data_files=f"{bucket}/odd [name]", split="train", streaming=True)
    s3.pipe_file(f"{bucket}/odd [name]/a.jsonl", b'{"n": 2}\n')
    with pytest.raises(SourceChangedError):
        list(stream)


def test_source_and_cache_in_two_accounts_of_s3(s3, bucket, proxy, tmp_path, monkeypatch, executor):
    s3.pipe_file(f"{bucket}/a.csv", b"a,b\n1,2\n")
    account = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}
    oncemap.configure(cache=f"{bucket}/cache")
    assert load_dataset(f"{bucket}/a.csv", storage_options=account | proxy.options)["train"]["b"] == [2]
    assert {Path(each).name for each in proxy.set()} == {"a.csv"}
    assert not any(account["secret"].encode() in data for data in s3.cat(s3.find(f"{bucket}/cache")).values())


def test_all_includes_the_files_that_fit_no_split(tmp_path):
    for name in ("a", "test"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert load_dataset(str(tmp_path), split="all")["text"] == ["test", "a"]


def zipped(name, text):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr(name, text)
    return sink.getvalue()


def test_a_token_in_a_url_reaches_no_row_and_no_record(tmp_path):
    PIL.Image.new("L", (3, 2)).save(image := io.BytesIO(), "png")
    files = {"/a.zip": zipped("a.csv", "n\n1\n"), "/a.csv": b"n\n1\n", "/a.png": image.getvalue()}

    class Files(Handler):
        def do_GET(self):
            self.answer_range(content := files[self.path.partition("?")[0]], ETag=hash(content))

        do_HEAD = do_GET

    with serving(Files) as url:
        for name in ("a.zip", "a.csv"):
            assert load_dataset("csv", data_files=f"{url}/{name}?token=hid/den")["train"].to_list() == [{"n": 1}]
        images = Dataset.from_dict({"image": [f"{url}/a.png?token=hid/den"]}).cast_column("image", oncemap.Image())
        assert images.map(lambda row: {"width": row["image"].width})["width"] == [3]
    records = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and "objects" not in path.parts]
    assert not any(b"hid/den" in path.read_bytes() for path in records)


def test_a_source_that_a_function_loads_with_its_own_keys_is_never_stale(s3, bucket, monkeypatch):
    keys = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}

    def look_up(row):
        return load_dataset("text", data_files=f"{bucket}/k.txt", storage_options=keys)["train"][0]

    for text in "ab":
        s3.pipe(f"{bucket}/k.txt", text.encode())
        with monkeypatch.context() as patch:
            patch.setenv("AWS_SECRET_ACCESS_KEY", "of nobody")
            ds = Dataset.from_dict({"n": [1]}).map(look_up)
        assert ds["text"] == [text]
    assert "cannot be checked" in ds.stats()[-1].reason


def test_other_files_in_a_folder_give_no_rows(tmp_path):
    folder = folder_of(tmp_path / "data", ["train.jsonl", "test.jsonl", "metadata.jsonl"])
    (tmp_path / "data/train_code.zip").write_bytes(zipped("run.py", '{"n": 9}'))
    with pytest.warns(UserWarning, match="metadata.jsonl"):
        splits = load_dataset("json", data_dir=folder)
    assert {name: ds["n"][:] for name, ds in splits.items()} == {"train": [0], "test": [1]}
    assert load_dataset("json", data_files=f"{folder}/train_code.zip")["train"]["n"] == [9]


def test_a_change_of_the_aws_variables_takes_effect(bucket, proxy, monkeypatch):
    ds = Dataset.from_dict({"n": [1]})
    ds.write_json(f"{bucket}/first")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.options["endpoint_url"])
    ds.write_json(f"{bucket}/second")
    assert "second/part" in str(proxy.set())


def test_a_change_of_fsspecs_settings_takes_effect(bucket, proxy, monkeypatch):
    ds = Dataset.from_dict({"n": [1]})
    ds.write_json(f"{bucket}/first")
    monkeypatch.setitem(fsspec.config.conf, "s3", proxy.options)
    ds.write_json(f"{bucket}/second")
    assert "second/part" in str(proxy.set())


@pytest.mark.timeout(60)
def test_a_token_that_cannot_be_sent_is_not_tried_again(bucket):
    Dataset.from_dict({"n": [1]}).write_json(f"{bucket}/out")
    with pytest.raises(OSError, match="Cannot") as caught:
        load_dataset(f"{bucket}/out", storage_options={"key": "a", "secret": "b", "token": "hunter2\n"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("s3://key:hunter2@bucket/out", "cannot hold credentials"),
        ("s3://key:a/hunter2@bucket/out", "cannot hold credentials"),
        (Path("s3://key:a/hunter2@bucket/out"), "s3://bucket/out has lost a slash"),
    ],
)
def test_urls_that_cannot_be_meant(place, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (Dataset.from_dict({"n": [1]}).write_json, lambda place: load_dataset("json", data_files=place)):
        with pytest.raises(ValueError, match=message) as caught:
            use(place)
        assert "hunter2" not in str(caught.value)


def test_a_folder_in_a_bucket_may_have_wildcards_in_its_name(bucket):
    Dataset.from_dict({"n": [1]}).write_json(f"{bucket}/what?")
    assert load_dataset("json", data_files=f"{bucket}/what?", split="train")["n"] == [1]


def test_a_source_is_guarded_under_both_schemes_of_s3(s3, bucket):
    s3.pipe({f"{bucket}/data/{name}.jsonl": b'{"n": 1}' for name in "xy"})
    ds = load_dataset("json", data_files=f"{bucket}/data/x.jsonl".replace("s3:", "s3a:"), split="train")
    with pytest.raises(FileExistsError, match=r"also y\.jsonl, which would be lost"):
        ds.write_json(f"{bucket}/data", overwrite=True)


def test_partitions_are_written_from_a_read_only_cache(bucket, proxy, tmp_path):
    oncemap.configure(cache=f"{bucket}/cache", storage_options=proxy.options)
    ds = Dataset.from_dict({"n": [1, 2]}).map(lambda row: {"part": f"p{row['n']}"})
    proxy.set(failing=1, methods="PUT", status=403)
    ds.write_parquet(tmp_path / "out", partition_by="part")
    assert pq.read_table(tmp_path / "out").to_pylist() == ds.to_list()
