import asyncio
import pickle
import shutil

import pyarrow as pa
import pytest

import oncemap
from oncemap import Dataset, load_dataset
from oncemap.steps import pace
from support import in_files, run_script, write_jsonl, write_parquet

ROWS = [{"n": n} for n in range(10)]


def sizes(batch):
    return {"size": [len(batch["n"])] * len(batch["n"])}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 3}, [3, 3, 3, 1, 1, 3, 3, 3, 2, 2]),
        ({"batch_size": 3, "drop_last_batch": True}, [3] * 9),
        ({"batch_size": 11, "drop_last_batch": True}, []),
        ({"batch_size": None}, [10] * 10),
    ],
)
def test_batches_stop_at_blocks_unless_they_are_global(tmp_path, options, expected):
    result = in_files(tmp_path / "data", ROWS[:4], ROWS[4:5], ROWS[5:]).map(sizes, batched=True, **options)
    assert [(row["n"], row["size"]) for row in result] == list(enumerate(expected))


def test_empty_inputs_and_results(calls):
    empty = Dataset.from_list(ROWS).filter(lambda row: False)
    assert empty.map(lambda row: calls.note()).to_list() == [] and calls.take() == 0
    assert empty.to_arrow().column_names == ["n"] and empty[:] == {"n": []}
    assert len(Dataset.from_list(ROWS).map(lambda batch: {"n": []}, batched=True)) == 0


def test_options_that_only_arrange_the_result_recompute_nothing(calls):
    def half(row):
        calls.note()
        return {"half": row["n"] / 2}

    ds = Dataset.from_list(ROWS)
    ds.map(half)
    result = ds.map(half, remove_columns="n", features={"half": oncemap.Value("float32")}, writer_batch_size=2)
    assert (result[1], calls.take()) == ({"half": 0.5}, 10)


def test_cache_file_name_is_written_and_never_trusted(tmp_path):
    path = tmp_path / "result.arrow"
    for add in (1, 2):
        result = Dataset.from_list(ROWS).map(lambda row, add=add: {"n": row["n"] + add}, cache_file_name=path)
        assert (
            pa.ipc.open_stream(path).read_all().to_pylist() == result.to_list() == [{"n": n + add} for n in range(10)]
        )
    assert result.cache_files == [{"filename": str(path)}]


def test_large_results_are_stored_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr(pace, "_MAX_PIECE_BYTES", 100_000)
    monkeypatch.setattr(pace, "_MAX_RUN_BYTES", 20_000)
    result = Dataset.from_dict({"n": range(100)}).map(lambda row: {"image": bytes([row["n"]]) * 10_000})
    assert len(result.cache_files) >= 8
    assert result[[99, 0, 50]]["image"] == [bytes([n]) * 10_000 for n in (99, 0, 50)]


@pytest.mark.parametrize("batched", [False, True])
def test_async_calls_overlap_up_to_a_limit(batched):
    async def count_others(given):
        await asyncio.sleep(0)
        running = len(asyncio.all_tasks()) - 1
        await asyncio.sleep(0)
        return {"running": [running] * len(given["n"]) if batched else running}

    result = Dataset.from_dict({"n": range(50)}).map(count_others, batched=batched, batch_size=2, writer_batch_size=20)
    assert max(result["running"]) == (10 if batched else 20)


def test_a_moved_cache_is_reused(tmp_path, calls):
    def run():
        return in_files(tmp_path / "data", ROWS).map(lambda row: calls.note() or {"m": row["n"]}).to_list()

    first = run()
    oncemap.configure(cache=shutil.move(tmp_path / "cache", tmp_path / "moved"))
    assert (run(), calls.take()) == (first, 10)


def test_a_dataset_can_be_pickled_and_captured(tmp_path):
    lookup = in_files(tmp_path / "data", ROWS).map(lambda row: {"square": row["n"] ** 2})
    assert pickle.loads(pickle.dumps(lookup)).to_list() == lookup.to_list()
    assert Dataset.from_dict({"at": [3]}).map(lambda row: lookup[row["at"]])[0] == {"at": 3, "n": 3, "square": 9}


def test_a_repair_never_runs_changed_code(tmp_path):
    factor = 2
    # No other test has these values, which this process could still hold in memory.
    scale = lambda row: {"m": row["n"] * factor + 7000}  # noqa: E731
    doubled = Dataset.from_list(ROWS).map(scale)
    shutil.rmtree(tmp_path / "cache" / "v1" / "objects")
    factor = 3
    with pytest.raises(OSError, match="has changed since"):
        doubled.to_list()
    factor = 2
    assert Dataset.from_list(ROWS).map(scale)[9]["m"] == 7018


def test_a_hit_imports_nothing_heavy(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    write_parquet(tmp_path / "a.parquet", {"n": range(10)})
    script = """
        import sys, oncemap
        for kind in ("json", "parquet"):
            ds = oncemap.load_dataset(kind, data_files="a.jsonl" if kind == "json" else "a.parquet", split="train")
            print(ds.filter(lambda row: row["n"] > 4).map(lambda row: {"text": str(row["n"])})[0])
        print([name for name in ("ray", "pandas", "torch", "s3fs", "fsspec") if name in sys.modules])
    """
    cold = run_script(script, tmp_path, ONCEMAP_EXECUTOR="auto").stdout
    assert cold == run_script(script, tmp_path, ONCEMAP_EXECUTOR="ray").stdout == "{'n': 5, 'text': '5'}\n" * 2 + "[]\n"


def test_stats(tmp_path):
    ds = in_files(tmp_path / "data", ROWS[:5], ROWS[5:])
    ds.filter(lambda row: row["n"] < 7)
    load, step = in_files(tmp_path / "data", ROWS[:5], ROWS[5:8]).filter(lambda row: row["n"] < 7).stats()
    assert (load.name, load.blocks_reused, load.rows) == ("load(json)", 1, 8)
    assert (step.name, step.rows, step.blocks, step.blocks_reused, step.rows_computed) == (
        "filter(<lambda>)",
        7,
        2,
        1,
        3,
    )


def test_writing_replaces_data_only_when_asked(tmp_path):
    out = tmp_path / "out"
    first = Dataset.from_list(ROWS).write_parquet(out)
    assert Dataset.from_list(ROWS).write_parquet(out) == first
    (out / "notes.txt").write_text("mine")
    edited = load_dataset("parquet", data_files=out, split="train").map(lambda row: {"m": -row["n"]})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        edited.write_parquet(out)
    edited.write_parquet(out, overwrite=True)
    assert load_dataset("parquet", data_files=out, split="train").to_list() == [{"n": n, "m": -n} for n in range(10)]
    assert (out / "notes.txt").read_text() == "mine"


def test_an_empty_dataset_is_written_with_its_columns(tmp_path):
    Dataset.from_list(ROWS).filter(lambda row: False).write_parquet(tmp_path / "out")
    assert load_dataset("parquet", data_files=tmp_path / "out", split="train").shape == (0, 1)


@pytest.mark.parametrize("rows_kept", [1, 2])
def test_the_type_of_a_column_edited_in_some_batches_does_not_follow_the_cut(rows_kept):
    def edit(batch):
        if batch["input_ids"][0] == [0]:
            batch["input_ids"] = [[7]] * rows_kept
        return batch

    def ids(*numbers):
        return oncemap.Dataset.from_arrow(pa.table({"input_ids": [[n] for n in numbers]}))

    options = {"batched": True, "batch_size": 2, "try_original_type": False}
    cuts = [ids(0, 1, 2, 3, 0, 1, 2, 3), oncemap.concatenate_datasets([ids(0, 1), ids(2, 3)] * 2)]
    whole, apart = (ds.map(edit, **options) for ds in cuts)
    assert (whole.features, whole.to_list()) == (apart.features, apart.to_list())
