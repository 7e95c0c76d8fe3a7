"""Many small files are read in groups. That must show neither in the rows nor in what is computed again."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oncemap import ClassLabel, Features, load_dataset
from oncemap.sources import groups
from oncemap.transforms import FlatMap
from support import write_jsonl, write_parquet


def add(folder, *numbers):
    for number in numbers:
        write_jsonl(folder / f"{number:04}.jsonl", [{"n": 10 * number + at} for at in range(1 + number % 3)])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_MEAN_FILES", 16)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def pipeline(folder, calls, lazy=False):
    ds = load_dataset("json", data_files=f"{folder}/*.jsonl", split="train", streaming=lazy)
    ds = ds.map(lambda row: calls.note() or {"m": row["n"] if row["n"] != 510 else "odd"})
    ds = ds.filter(lambda row: calls.note() or row["n"] % 4 != 1)
    ds = ds.map(
        lambda batch: calls.note(len(batch["n"])) or {"size": [len(batch["n"])] * len(batch["n"])}, batched=True
    )
    ds = ds.map(
        lambda batch: calls.note(len(batch["n"])) or {"total": [sum(batch["n"]) + sum(batch["size"])] * 2},
        batched=True,
        batch_size=2,
        remove_columns=["n", "m", "size"],
    )
    return list(ds.map(lambda row: calls.note() or {"last": row["total"] + 1}))


def one_by_one(folder, calls, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("oncemap.sources.scan.MANY_FILES", 10**9)
        patch.setenv("ONCEMAP_CACHE", str(tmp_path / "other"))
        return pipeline(folder, calls), calls.take()


@pytest.mark.parametrize("lazy", [False, True])
def test_only_new_files_are_computed(folder, calls, monkeypatch, tmp_path, executor, lazy):
    add(folder, *range(0, 200, 2))
    assert (pipeline(folder, calls, lazy), calls.take()) == one_by_one(folder, calls, monkeypatch, tmp_path)
    for change in (
        lambda: add(folder, 51),
        lambda: add(folder, *range(1, 200, 14), 900),
        (folder / "0051.jsonl").unlink,
    ):
        change()
        assert (pipeline(folder, calls, lazy), calls.take()) == one_by_one(folder, calls, monkeypatch, tmp_path)


def test_files_that_were_computed_apart_are_reused_in_groups(folder, calls):
    add(folder, *range(32))
    before = pipeline(folder, calls)
    calls.take()
    add(folder, 33)
    assert pipeline(folder, calls)[:-2] == before
    assert calls.take() == 6


def test_slow_functions_and_flat_maps(folder, calls, monkeypatch):
    monkeypatch.setattr("oncemap.steps.pace._MAX_PIECE_BYTES", 40)

    def run():
        ds = load_dataset("json", data_dir=folder, split="train")
        return ds.apply(FlatMap(lambda row: calls.note() or [row["n"]] * (row["n"] % 3))).to_list()

    add(folder, *range(0, 100, 2))
    run(), calls.take()
    add(folder, 41)
    numbers = [10 * file + at for file in sorted([*range(0, 100, 2), 41]) for at in range(1 + file % 3)]
    assert run() == [n for n in numbers for _ in range(n % 3)] and calls.take() == 3


def test_spare_results_follow_the_files_that_the_function_reads(folder, tmp_path):
    def run():
        ds = load_dataset("json", data_dir=folder, split="train")
        return set(ds.map(lambda row: {"word": (tmp_path / "word").read_text() * (row["n"] >= 0)})["word"])

    add(folder, *range(50))
    (tmp_path / "word").write_text("old")
    run()
    add(folder, 51)
    (tmp_path / "word").write_text("new")
    assert run() == {"new"}


def test_errors_name_the_file_within_a_group(folder):
    add(folder, *range(50))
    (folder / "0020.jsonl").write_text('\n{"n": 1}\n\n{"n": null}')
    with pytest.raises(TypeError, match=r"0020\.jsonl, line 4"):
        load_dataset(folder, split="train").filter(lambda row: row["n"] != 0).map(lambda row: {"m": -row["n"]})


def test_thousands_of_small_parquet_files(tmp_path):
    schema = Features(label=ClassLabel(names=["a", "b"])).arrow_schema
    for number in range(2000):
        table = pa.table({"label": [number % 2]}, schema).append_column("n", [[number if number != 7 else 7.5]])
        pq.write_table(table, tmp_path / f"{number:04}.parquet")
    ds = load_dataset("parquet", data_files=f"{tmp_path}/*.parquet", split="train")
    assert ds["n"] == [*range(7), 7.5, *range(8, 2000)] and ds.features["label"].names == ["a", "b"]
    assert ds.stats()[0].blocks < 30
    assert {len(batch["n"]) for batch in ds.iter(100)} == {100}
    assert set(ds.map(lambda b: {"k": [len(b["n"])] * 50}, batched=True, batch_size=50, drop_last_batch=True)["k"]) == {
        50
    }


@pytest.mark.parametrize("odd_type", ["int64", "float64"])
def test_a_row_of_a_small_parquet_file_knows_its_place(tmp_path, odd_type):
    for at in range(40):
        numbers = np.arange(3 * at, 3 * at + 3 * (at != 5), dtype=odd_type if at == 7 else "int64")
        write_parquet(tmp_path / f"{at:02}.parquet", {"n": numbers})
    ds = load_dataset("parquet", data_files=f"{tmp_path}/*.parquet", split="train")
    assert ds["n"] == [n for n in range(120) if n // 3 != 5]
    with pytest.raises(ZeroDivisionError, match=r"20\.parquet, row 1"):
        ds.map(lambda row: {"m": 1 / (row["n"] - 61)})
