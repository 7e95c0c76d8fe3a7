"""What holds on both executors, with the cache in a folder and in a bucket."""

import time
import traceback

import fsspec
import pyarrow.parquet as pq
import pytest

from oncemap import Dataset, load_dataset
from support import in_files, is_there, write_jsonl, write_parquet

pytestmark = pytest.mark.usefixtures("executor", "cache")

ROWS = [{"n": n, "text": f"row {n}"} for n in range(30)]


@pytest.fixture
def ds(tmp_path, executor, cache):
    return in_files(tmp_path / "data", ROWS[:10], ROWS[10:20], ROWS[20:])


def entries(cache, shelf):
    filesystem, root = fsspec.url_to_fs(cache, use_listings_cache=False)
    return filesystem, filesystem.find(f"{root}/v1/{shelf}")


def test_a_map_runs_once(ds, calls, executor):
    def double(row):
        calls.note()
        return {"twice": 2 * row["n"]}

    first = ds.map(double)
    assert first.to_list() == [row | {"twice": 2 * row["n"]} for row in ROWS]
    assert (calls.take(), first.stats()[-1].executor) == (30, executor)
    for num_proc in (2, 3, None):
        assert ds.map(double, num_proc=num_proc, desc="other").to_list() == first.to_list()
    assert calls.take() == 0


def test_filters_and_maps_chain(ds):
    result = (
        ds.filter(lambda row: row["n"] % 2)
        .map(lambda row, at: {"at": at}, with_indices=True)
        .filter(lambda batch: [at % 3 == 0 for at in batch["at"]], batched=True)
        .map(lambda batch: {"text": [text.upper() for text in batch["text"]]}, batched=True, batch_size=2)
    )
    assert result.to_list() == [{"n": 2 * at + 1, "text": f"ROW {2 * at + 1}", "at": at} for at in range(0, 15, 3)]


def test_a_new_file_is_computed_alone(ds, tmp_path, calls):
    def length(row):
        calls.note()
        return {"length": len(row["text"])}

    ds.map(length)
    calls.take()
    write_jsonl(tmp_path / "data" / "000a.jsonl", [{"n": -1, "text": "new"}])
    grown = in_files(tmp_path / "data").map(length)
    assert (calls.take(), len(grown), grown[10]) == (1, 31, {"n": -1, "text": "new", "length": 3})
    assert "1 of 4 files is new" in grown.explain()


def test_an_edit_spares_steps_that_read_other_columns(ds, calls):
    def shout(row):
        calls.note()
        return {"loud": row["text"].upper()}

    ds.map(lambda row: {"n": row["n"] + 1}).map(shout)
    assert calls.take() == 30
    assert ds.map(lambda row: {"n": row["n"] + 2}).map(shout)[0] == {"n": 2, "text": "row 0", "loud": "ROW 0"}
    assert calls.take() == 0


def test_forced_recomputation_reaches_later_steps(ds, calls):
    def stamp(row):
        calls.note()
        return {"stamp": time.time_ns() + row["n"]}

    def copy(row):
        return {"copy": row["stamp"]}

    old = ds.map(stamp).map(copy)["copy"][:]
    new = ds.map(stamp, load_from_cache_file=False)
    assert calls.take() == 60
    assert new.map(copy)["copy"] == new["stamp"] != old
    assert ds.map(stamp)["stamp"] == new["stamp"]


class BadRowError(Exception):
    def __init__(self, row, *, hint):
        super().__init__(f"bad row {row}")
        self.hint = hint


def test_a_failure_keeps_its_type_and_finished_rows(ds, calls, tmp_path):
    poison = tmp_path / "poison"
    poison.touch()
    is_poisoned = lambda: is_there(f"{tmp_path}/poison")  # noqa: E731

    def fragile(row):
        if row["n"] == 27 and is_poisoned():
            raise BadRowError(row["n"], hint="try again") from ZeroDivisionError("the cause")
        calls.note()
        return {"ok": row["n"]}

    with pytest.raises(BadRowError, match="bad row 27") as caught:
        ds.map(fragile, num_proc=1)
    assert type(caught.value) is BadRowError and caught.value.hint == "try again"
    shown = "".join(traceback.format_exception(caught.value))
    assert "in fragile\n    raise BadRowError" in shown and "the cause" in shown and "ray" not in shown.lower().split()
    assert f"map(fragile) failed on row 27 ({tmp_path}/data/002.jsonl, line 8)" in shown
    assert "Input: {'n': 27}" in shown and "2 of 3 blocks are finished" in shown
    assert calls.take() == 27
    poison.unlink()
    assert ds.map(fragile)["ok"] == list(range(30))
    assert calls.take() == 3


def test_order_does_not_follow_speed(ds):
    def slow_at_first(row):
        time.sleep(0.03 if row["n"] < 10 else 0)
        return {"same": row["n"]}

    assert ds.map(slow_at_first)["same"] == list(range(30))


@pytest.mark.parametrize("harm", ["delete", "flip"])
def test_lost_objects_are_made_again(ds, cache, tmp_path, monkeypatch, harm):
    def build(source):
        return source.filter(lambda row: row["n"] % 3).map(lambda row: {"loud": row["text"].upper()})

    live = build(ds)
    filesystem, paths = entries(cache, "objects")
    for path in paths:
        data = filesystem.cat_file(path)
        filesystem.rm_file(path)
        if harm == "flip":
            filesystem.pipe_file(path, data[:-20] + bytes([data[-20] ^ 1]) + data[-19:])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty tier"))
    expected = [row | {"loud": row["text"].upper()} for row in ROWS if row["n"] % 3]
    assert build(in_files(tmp_path / "data")).map(lambda row: {"loud": row["loud"] + ""}).to_list() == expected
    assert live.to_list() == expected


def test_damaged_records_are_misses(ds, cache, calls):
    def negate(row):
        calls.note()
        return {"n": -row["n"]}

    ds.map(negate)
    for shelf in ("steps", "blocks", "history"):
        filesystem, paths = entries(cache, shelf)
        for path in paths:
            filesystem.pipe_file(path, filesystem.cat_file(path)[:-1] + b"\xff")
    assert ds.map(negate)["n"] == [-n for n in range(30)]
    assert calls.take() == 60


def test_data_in_memory_is_cached_by_content(calls):
    def square(batch):
        calls.note()
        return {"square": [n * n for n in batch["n"]]}

    assert Dataset.from_list(ROWS).map(square, batched=True)["square"][-1] == 29 * 29
    assert Dataset.from_dict({"n": range(30)}).map(square, batched=True)["square"][-1] == 29 * 29
    assert calls.take() == 1


def test_keep_in_memory_writes_nothing(cache):
    result = Dataset.from_list(ROWS).map(lambda row: {"m": row["n"] + 1}, keep_in_memory=True)
    assert result.filter(lambda row: row["m"] < 3, keep_in_memory=True)["m"] == [1, 2]
    assert result.cache_files == [] and entries(cache, "")[1] == []


def test_parquet_to_parquet(tmp_path, cache):
    source = write_parquet(
        tmp_path / "in.parquet", {"n": range(40_000), "big": [b"x" * 50] * 40_000}, row_group_size=999
    )
    result = load_dataset("parquet", data_files=source, split="train").filter(lambda row: row["n"] % 7 == 0)
    result = result.map(lambda row: {"half": row["n"] / 2})
    files = result.write_parquet(f"{cache}-out")
    expected = [{"n": n, "big": b"x" * 50, "half": n / 2} for n in range(0, 40_000, 7)]
    with fsspec.open(files[0]) as file:
        assert pq.read_table(file).to_pylist() == expected
    assert load_dataset("parquet", data_files=f"{cache}-out", split="train").to_list() == expected
