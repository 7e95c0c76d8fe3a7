import itertools
import os
import shutil
import time

import pytest

import oncemap
from oncemap import Dataset, load_dataset
from support import in_files, run_script

BLOCKS = [[{"n": 10 * block + n} for n in range(10)] for block in range(40)]


def pipeline(ds, calls):
    def first(row):
        calls.note()
        return {"m": row["n"] * 2}

    def last(row):
        calls.note()
        return {"text": str(row["m"])}

    return ds.map(first).filter(lambda row: row["m"] % 3).map(last)


def test_the_first_row_does_not_wait_for_the_last(tmp_path, calls, executor, monkeypatch):
    monkeypatch.setattr("oncemap.sources.scan.MANY_FILES", 1000)
    in_files(tmp_path / "data", *BLOCKS)
    (tmp_path / "data" / "999.jsonl").write_text("not JSON")
    ds = pipeline(load_dataset("json", data_files=tmp_path / "data", split="train", streaming=True), calls)
    assert calls.take() == 0
    assert next(iter(ds)) == {"n": 1, "m": 2, "text": "2"}
    assert calls.take() <= 20 * len(os.sched_getaffinity(0))
    with pytest.raises(oncemap.MalformedFileError):
        list(ds)


def test_a_slow_block_gives_its_first_rows_early(calls):
    slow = lambda row: calls.note() or time.sleep(0.02) or {"m": row["n"]}  # noqa: E731
    assert next(iter(Dataset.from_dict({"n": range(1000)}).lazy().map(slow))) == {"n": 0, "m": 0}
    assert calls.take() < 500


@pytest.mark.parametrize("first_is_lazy", [False, True])
def test_lazy_and_eager_share_their_results(tmp_path, calls, executor, first_is_lazy):
    ds = in_files(tmp_path / "data", *BLOCKS[:3])
    results = [
        (list(pipeline(ds.lazy() if is_lazy else ds, calls)), calls.take())
        for is_lazy in (first_is_lazy, not first_is_lazy)
    ]
    assert results == [(results[0][0], 50), (results[0][0], 0)]


def test_neighbouring_steps_run_in_one_task(tmp_path):
    oncemap.configure(executor="ray")

    def note(row, name):
        import ray

        return {name: ray.get_runtime_context().get_task_id(), "n": row["n"]}

    # A block of several rows is shared out if it is slow.
    ds = in_files(tmp_path / "data", *([{"n": n}] for n in range(16))).lazy()
    ds = ds.map(note, fn_kwargs={"name": "a"}).filter(lambda row: row["n"] % 2).map(note, fn_kwargs={"name": "b"})
    assert [row["a"] == row["b"] for row in ds] == [True] * 8


def test_a_lazy_step_keeps_the_function_as_it_was_at_the_call():
    ds = Dataset.from_dict({"n": [0]}).lazy()
    for add in (1, 10):
        ds = ds.map(lambda row: {"n": row["n"] + add})  # noqa: B023
    assert list(ds) == ds.materialize().to_list() == [{"n": 11}]


def test_an_endless_stream_does_not_fill_the_cache(tmp_path):
    noisy = Dataset.range(50).seed(0).repeat().random_map(lambda n, rng: n + rng.random())
    assert len(set(itertools.islice(noisy, 1000))) == 1000
    assert not list((tmp_path / "cache").rglob("*.arrow"))


def test_an_error_in_a_fused_step_names_its_source(tmp_path, executor):
    ds = in_files(tmp_path / "data", *BLOCKS[:3]).lazy().filter(lambda row: row["n"] % 2)
    with pytest.raises(ZeroDivisionError, match=r"failed on a row \(.*002.jsonl, line 6\)"):
        list(ds.map(lambda row: {"v": 1 / (row["n"] - 25)}))


def test_a_stream_heals(tmp_path, calls):
    ds = pipeline(in_files(tmp_path / "data", *BLOCKS).lazy(), calls)
    rows = iter(ds)
    first = next(rows)
    shutil.rmtree(tmp_path / "cache" / "v1" / "objects")
    assert [first, *rows] == ds.materialize().to_list()


def test_from_generator_is_cached_by_code_and_inputs(tmp_path, calls, executor):
    def read(names):
        for name in names:
            calls.note()
            yield from ({"word": word} for word in (tmp_path / name).read_text().split())

    def load():
        return Dataset.from_generator(read, gen_kwargs={"names": ["a", "b"]}, num_proc=2)["word"][:], calls.take()

    (tmp_path / "a").write_text("x y")
    (tmp_path / "b").write_text("z")
    assert [load(), load()] == [(["x", "y", "z"], 2), (["x", "y", "z"], 0)]
    (tmp_path / "b").write_text("new")
    assert load() == (["x", "y", "new"], 1)


def test_an_endless_generator_streams():
    ds = Dataset.from_generator(lambda: ({"n": n} for n in itertools.count()), streaming=True)
    assert list(ds.filter(lambda row: row["n"] % 1000 == 0).take(3)["n"]) == [0, 1000, 2000]


def test_later_epochs_heal(tmp_path):
    def build():
        return Dataset.range(5).seed(0).random_map(lambda n, rng: rng.random()).repeat(2).repeat(2)

    expected = list(build())
    shutil.rmtree(tmp_path / "cache" / "v1" / "objects")
    assert list(build()) == expected and len(set(expected)) == 20


def test_a_stream_is_the_same_after_it_was_materialized(tmp_path):
    in_files(tmp_path / "data", [{"a": 1}], [{"a": 2, "b": "x"}], [{"a": 3}])
    ds = load_dataset("json", data_files=tmp_path / "data", split="train", streaming=True)
    widths = ds.map(lambda row: {"width": len(row)})
    for _ in range(2):
        assert list(widths["width"]) == [1, 2, 2]
        assert widths.materialize()["width"] == [2, 2, 2]


def test_huge_counts_are_lazy():
    assert list(Dataset.range(10**12).take(2)) == list(Dataset.range(3).repeat(10**9).take(2)) == [0, 1]


@pytest.mark.parametrize(
    "before",
    [
        lambda ds: ds,
        lambda ds: ds.skip(1).repeat(2),
        lambda ds: ds.shuffle(seed=0, buffer_size=1),
        lambda ds: oncemap.interleave_datasets([ds, ds]),
        lambda ds: ds.rename_column("b", "c").filter(lambda row: row["a"] > 1).map(lambda row: {"b": row["c"]}),
    ],
)
@pytest.mark.parametrize(
    "change",
    [
        lambda ds: ds.select_columns("b"),
        lambda ds: ds.remove_columns("b"),
        lambda ds: ds.rename_column("b", "z"),
        lambda ds: ds.batch(by_column="b"),
    ],
)
def test_columns_of_a_stream_whose_first_parts_have_no_rows(tmp_path, before, change):
    eager = in_files(tmp_path / "in", [], [{"a": 1, "b": 1}], [{"a": 2, "b": 2}, {"a": 3, "b": 2}])
    stream = oncemap.load_dataset("json", data_files=f"{tmp_path}/in/*", split="train", streaming=True)
    assert list(change(before(stream))) == list(change(before(eager.lazy()))) != []
    with pytest.raises(ValueError, match="no column 'b'"):
        list(change(before(stream).remove_columns("b")))


def test_a_stream_that_an_error_leaves_open_ends_quietly(tmp_path):
    in_files(tmp_path / "in", [{"a": 1}])
    script = (
        "import oncemap; list(oncemap.load_dataset('in', split='train', streaming=True).map(dict).select_columns('b'))"
    )
    assert "no column 'b'" in run_script(script, tmp_path, check=False).stderr.splitlines()[-1]
