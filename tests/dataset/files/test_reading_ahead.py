"""Blocks are fetched ahead of whoever reads them: once each, and never so that rows or errors change."""

import io
import os
import random
from collections import Counter
from functools import partial
from itertools import islice

import pyarrow as pa
import pytest

import oncemap
from oncemap import Dataset, load_dataset, prefetch
from oncemap.api import iterating
from oncemap.cache.storage import SourceChangedError
from oncemap.cluster import scheduler
from oncemap.plan import index
from oncemap.sources.parsers import parquet
from oncemap.writers import shards
from support import write_parquet

FILES, ROWS = 12, 10
ALL = list(range(FILES * ROWS))


@pytest.fixture(autouse=True)
def no_earlier_fetches():
    """Those of other tests stay listed until the garbage collector comes by."""
    oncemap.reader.under_way.cache_clear()


@pytest.fixture
def load(s3, bucket, proxy):
    for number in range(FILES):
        numbers = ALL[number * ROWS :][:ROWS]
        write_parquet(data := io.BytesIO(), {"n": numbers, "text": list(map(str, numbers))})
        s3.pipe(f"{bucket}/in/{number:02}.parquet", data.getvalue())
    oncemap.configure(cache=f"{bucket}/cache", storage_options=proxy.options)
    return lambda **options: load_dataset("parquet", data_files=f"{bucket}/in/*", split="train", **options)


def asked(proxy, method, folder):
    return Counter(each for each in proxy.set() if each.startswith(method) and f"/{folder}/" in each)


@pytest.mark.parametrize(
    "read",
    [
        lambda ds: [n for batch in ds.iter(7) for n in batch["n"]],
        lambda ds: [row["n"] for row in ds],
        lambda ds: [row["n"] for row in ds.lazy().shuffle(seed=0, buffer_size=25)],
        lambda ds: ds.to_dict()["n"],
        lambda ds: ds.select_columns("n")[ALL[::-1]]["n"],
    ],
)
def test_each_block_is_downloaded_once(load, proxy, monkeypatch, read):
    monkeypatch.setattr(iterating, "SHARED_READER_BYTES", 0)
    ds = load()
    proxy.set()
    assert sorted(read(ds)) == ALL
    assert list(asked(proxy, "GET", "in").values()) == [1] * FILES


def test_a_loop_that_ends_early_has_fetched_little(load, proxy):
    ds = load()
    proxy.set()
    assert next(iter(ds))["n"] == 0 and len(asked(proxy, "GET", "in")) == 1
    rows = iter(ds)
    assert len(list(islice(rows, 3 * ROWS))) == 3 * ROWS and len(asked(proxy, "GET", "in")) <= 5


def test_cached_columns_are_downloaded_once(load, proxy, tmp_path, monkeypatch):
    load().map(lambda row: {"m": -row["n"]})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    ds = load().map(lambda row: {"m": -row["n"]})
    proxy.set()
    assert [row["m"] for row in ds] == ds["m"] == [-n for n in ALL]
    assert list(asked(proxy, "GET", "objects").values()) == [1] * FILES


@pytest.mark.parametrize("streaming", [False, True])
def test_the_rows_before_a_failure_come_first(load, s3, bucket, streaming):
    ds, seen = load(streaming=streaming), []
    s3.pipe(f"{bucket}/in/09.parquet", b"other")
    with pytest.raises(SourceChangedError, match=r"09\.parquet"):
        seen += (row["n"] for row in ds)
    assert seen == ALL[: 9 * ROWS]


def test_a_large_shuffle_sends_no_copy_to_the_bucket(load, proxy, monkeypatch):
    monkeypatch.setattr(index, "MAX_UNCOPIED_BYTES", 0)
    ds = load().shuffle(seed=0)
    proxy.set()
    rows = ds.to_list()
    assert sorted(row["n"] for row in rows) == ALL and all(row["text"] == str(row["n"]) for row in rows)
    assert not asked(proxy, "PUT", "objects")
    oncemap.reader._shared.cache_clear()
    assert load().shuffle(seed=0).to_list() == rows and not asked(proxy, "GET", "in")


def test_a_task_that_runs_out_of_time_writes_no_file_twice(load, bucket, proxy, monkeypatch):
    monkeypatch.setattr(shards, "DEFAULT_BYTES", 300)
    monkeypatch.setattr(scheduler, "_NETWORK_TASK_SECONDS", 0.001)
    ds = load()
    proxy.set()
    files = ds.write_parquet(f"{bucket}/out")
    written = [count for each, count in asked(proxy, "PUT", "out").items() if "part-" in each]
    assert len(files) > 3 and written == [1] * len(files)


def test_a_large_file_is_uploaded_in_parts(bucket, proxy):
    values = [os.urandom(1 << 20) for _ in range(18)]
    Dataset.from_dict({"data": values}).write_parquet(f"{bucket}/out", storage_options=proxy.options)
    assert sum("partNumber" in each for each in proxy.set()) == 3
    assert load_dataset(f"{bucket}/out", split="train")["data"] == values


def test_a_source_and_a_cache_share_one_client(load, monkeypatch):
    monkeypatch.setattr("oncemap.cache.storage.s3._clients", clients := {})
    load().map(lambda row: {"m": 1})
    assert len(clients) == 1


def test_text_that_is_decoded_in_batches_keeps_its_results(tmp_path, calls, monkeypatch):
    lots = random.Random(0)
    texts = [lots.choice([None, "", "é" * lots.randrange(50)]) for _ in range(1003)]
    for name in "ab":
        path = write_parquet(tmp_path / name, {"text": texts, "n": range(len(texts))})
        ds = load_dataset("parquet", data_files=path, split="train")
        ds = ds.map(lambda row: calls.note() or {"both": f"{row['text']}{row['n']}"})
        assert ds["text"] == texts and calls.take() == len(texts) * (name == "a")
        monkeypatch.setattr(parquet, "_LARGE_BYTES", 0)
        monkeypatch.setattr(parquet, "_BATCH_BYTES", 100)


def test_rows_do_not_wait_for_a_lazy_filters_next_block(load, calls):
    rows = iter(load(streaming=True).filter(lambda row: calls.note() or row["n"] < 2 * ROWS))
    assert [row["n"] for row in islice(rows, 2 * ROWS)] == ALL[: 2 * ROWS] and calls.take() <= 4 * ROWS


def test_the_columns_that_a_lazy_map_passes_on_are_fetched_a_block_ahead(load, proxy):
    ds = load(streaming=True).map(lambda row: {"m": 1})
    rows = iter(ds)
    assert [row["n"] for row in islice(rows, ROWS + 1)] == ALL[: ROWS + 1]
    ahead = [each.result() for each in oncemap.reader.under_way(os.getpid()).values()]
    assert ALL[2 * ROWS : 3 * ROWS] in [column.to_pylist() for each in ahead for column in each.values()]
    assert [row["n"] for row in rows] == ALL[ROWS + 1 :]


def test_a_file_that_changed_after_it_was_looked_at_is_still_an_error(tmp_path):
    ds = load_dataset("parquet", data_files=write_parquet(tmp_path / "a", {"n": [1]}), split="train")
    assert ds[0] == {"n": 1} and ds.map(lambda row: {"m": -row["n"]})["m"] == [-1]
    write_parquet(tmp_path / "a", {"n": [22]})
    ds = ds.select_columns("n")
    oncemap.configure(cache=tmp_path / "other")
    with pytest.raises(SourceChangedError):
        ds.map(lambda row: {"m": row["n"]})


@pytest.fixture
def repeated(tmp_path):
    """A megabyte in each file, which its footer puts at a few thousand bytes."""
    for number in range(FILES):
        write_parquet(tmp_path / f"{number:02}.parquet", {"text": [str(number % 10) * 1000] * 1000})
    return load_dataset("parquet", data_files=f"{tmp_path}/*.parquet", split="train")


def test_repeated_text_is_not_read_far_ahead(repeated, monkeypatch):
    monkeypatch.setattr(iterating, "prefetched", partial(prefetch.prefetched, max_bytes=1 << 20))
    assert max(len(oncemap.reader.under_way(os.getpid())) for _ in repeated.iter(1000)) <= 3


def test_repeated_text_gets_copies_for_random_reads(repeated, tmp_path, monkeypatch):
    monkeypatch.setattr(oncemap.rows, "MAX_UNCOPIED_BYTES", 1 << 20)
    assert all(repeated[at]["text"][0] == str(at // 1000 % 10) for at in range(0, len(repeated), 333))
    assert list(tmp_path.glob("cache/v1/objects/*/*"))


def test_an_arrow_block_is_opened_once_for_all_its_columns(tmp_path, monkeypatch):
    Dataset.from_dict({name: [1] for name in "abcdef"}).save_to_disk(tmp_path / "saved")
    ds, opened, memory_map = oncemap.load_from_disk(tmp_path / "saved"), [], pa.memory_map
    monkeypatch.setattr(pa, "memory_map", lambda path: opened.append(path) or memory_map(path))
    assert ds[0] == dict.fromkeys("abcdef", 1) and len(opened) == 1
