import numpy as np
import pyarrow as pa
import pytest

import oncemap
from oncemap import Dataset, load_dataset
from oncemap.plan import index, rewrite
from oncemap.steps import pace
from support import in_files, write_parquet

NUMBERS = np.random.default_rng(0).integers(500, size=9000)


@pytest.fixture
def ds(tmp_path):
    for part, numbers in enumerate(np.split(NUMBERS, 9)):
        write_parquet(tmp_path / f"{part}.parquet", {"n": numbers, "text": [f"row {n}" for n in numbers]})
    return load_dataset("parquet", data_files=tmp_path / "*.parquet", split="train")


@pytest.mark.parametrize("reorder", [lambda ds: ds.shuffle(1), lambda ds: ds.sort("n").select([5, 5, 0, 8999])])
def test_rewritten_blocks_are_the_same_on_both_executors(ds, tmp_path, monkeypatch, reorder):
    monkeypatch.setattr(rewrite, "PART_BYTES", 33_333)
    for executor in ("inline", "ray"):
        oncemap.configure(executor=executor, cache=tmp_path / executor)
        result = reorder(ds).flatten_indices()
        assert result.to_list() == reorder(ds).to_list() and result.stats()[-1].executor == executor
    assert reorder(ds).flatten_indices().stats()[-1].executor is None


def test_a_map_after_a_shuffle_of_large_data(ds, monkeypatch, executor):
    monkeypatch.setattr(index, "MAX_UNCOPIED_BYTES", 0)
    monkeypatch.setattr(pace, "_MAX_PIECE_BYTES", 2000)
    expected = NUMBERS[np.random.default_rng(3).permutation(9000)].tolist()
    assert ds.shuffle(3).map(lambda row: {"m": int(row["text"][4:])})["m"] == expected


def test_drop_duplicates(ds, tmp_path, executor):
    assert ds.drop_duplicates("n")["n"] == ds.drop_duplicates()["n"] == list(dict.fromkeys(NUMBERS.tolist()))
    rows = [{"a": "x", "b": "yz"}, {"a": "xy", "b": "z"}, {"a": None, "b": ""}, {"a": "", "b": None}]
    rows += [{"a": {"k": 1, "l": 2}, "b": "1"}, {"a": 1, "b": "1"}, {"a": True, "b": "1"}]
    again = [*rows[::-1], {"a": {"l": 2, "k": 1}, "b": "1"}]
    assert in_files(tmp_path / "mixed", rows, again).drop_duplicates(["a", "b"]).to_list() == rows


def test_a_function_tried_on_the_first_blocks_keeps_them(ds):
    double = lambda row: {"m": row["n"] * 2}  # noqa: E731
    ds.select(range(2500)).map(double)
    assert ds.map(double).stats()[-1].rows_computed == 7000


def test_ray_data_aggregates_and_hands_back(ds):
    counts = Dataset.from_ray(ds.filter(lambda row: row["n"] < 3).to_ray().groupby("n").count()).sort("n")
    assert counts.to_list() == [{"n": n, "count()": int((n == NUMBERS).sum())} for n in range(3)]
    assert Dataset.from_arrow_refs(ds.shuffle(0).to_arrow_refs()).to_list() == ds.shuffle(0).to_list()


def test_a_column_past_two_gigabytes():
    chunk = pa.array([str(n % 10) * 100_000 for n in range(100)])
    ds = Dataset.from_arrow(pa.table({"text": pa.chunked_array([chunk] * 220)}))
    assert ds.to_arrow().nbytes > 2**31
    assert [text[0] for text in ds[[21_999, 3, 11_005]]["text"]] == ["9", "3", "5"]
    sizes = ds.map(lambda batch: {"size": list(map(len, batch["text"]))}, batched=True, keep_in_memory=True)
    assert sum(sizes["size"]) == 2_200_000_000 and sizes[[21_999]]["text"] == ["9" * 100_000]
