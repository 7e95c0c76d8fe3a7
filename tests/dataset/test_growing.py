"""A source that gains and loses files. Unchanged blocks come from the step's latest manifests."""

import io
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oncemap
from oncemap import load_dataset
from oncemap.steps import runner
from support import is_there, small_pages, write_jsonl, write_parquet


def load(folder, numbers):
    for number in numbers:
        if not (path := folder / f"{number:03}.jsonl").exists():
            write_jsonl(path, [{"n": 10 * number + at} for at in range(1 + number % 3)])
    return load_dataset("json", data_files=[folder / f"{number:03}.jsonl" for number in numbers], split="train")


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_a_new_file_costs_as_many_requests_however_many_there_are(s3, bucket, proxy, calls, kind):
    def add(folder, number):
        write_parquet(data := io.BytesIO(), {"n": [number]})
        content = data.getvalue() if kind == "parquet" else json.dumps({"n": number}).encode()
        s3.pipe(f"{bucket}/{folder}/{number:03}.{kind}", content)

    def run(folder):
        oncemap.configure(cache=f"{bucket}/cache-{folder}", storage_options=proxy.options)
        ds = load_dataset(kind, data_files=f"{bucket}/{folder}/*", split="train")
        return ds.map(lambda row: calls.note() or {"m": -row["n"]})

    reads = []
    for count in (10, 30):
        for number in range(1, count + 1):
            add(count, number)
        run(count)
        add(count, 0)
        calls.take(), proxy.set()
        ds = run(count)
        reads.append(sum(each.startswith(("GET", "HEAD")) for each in proxy.set()))
        assert calls.take() == 1 and [step.blocks_reused for step in ds.stats()] == [count, count]
        assert ds["m"] == [-number for number in range(count + 1)]
    assert reads[0] == reads[1] < 20


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 15), min_size=8, max_size=14), min_size=2, max_size=4), st.booleans())
def test_any_series_of_listings_gives_the_right_rows(tmp_path_factory, listings, is_paged):
    folder = tmp_path_factory.mktemp("growing")
    oncemap.configure(cache=folder / "cache")
    with small_pages() if is_paged else nullcontext():
        for numbers in listings:
            ds = load(folder, numbers).filter(lambda row: row["n"] % 20)
            ds = ds.map(lambda batch: {"n": batch["n"] * 2}, batched=True)
            ds = ds.map(lambda row, at: {"at": at, "half": row["n"] / 2 if row["n"] > 100 else 0}, with_indices=True)
            kept = [[n for n in range(10 * each, 10 * each + 1 + each % 3) if n % 20] for each in numbers]
            values = [n for file in kept for n in file * 2]
            assert ds.to_list() == [{"n": n, "at": at, "half": n / 2 * (n > 100)} for at, n in enumerate(values)]


def test_splits_that_share_a_step_need_no_block_records(tmp_path, calls):
    def run(numbers):
        return load(tmp_path, numbers).map(lambda row: calls.note() or {"m": row["n"]})

    run(range(10)), run(range(20, 30)), calls.take()
    shutil.rmtree(tmp_path / "cache/v1/blocks")
    assert len(run([*range(10), 12])) == 20 and calls.take() == 1
    assert run(range(21, 30)).stats()[-1].executor is None and calls.take() == 0


def test_a_file_that_the_function_reads_still_counts(tmp_path):
    def run(count):
        return set(load(tmp_path, range(count)).map(lambda row: {"m": Path(table).read_text()})["m"])

    (table := tmp_path / "table").write_text("a")
    assert run(10) == {"a"}
    table.write_text("b")
    assert run(11) == {"b"}
    # Nothing is computed for this one, and still its manifest has to name the file.
    assert run(9) == {"b"}
    table.write_text("c")
    assert run(9) == {"c"}


@pytest.mark.parametrize("is_lazy", [False, True])
def test_what_a_forced_run_replaced_does_not_come_back(tmp_path, is_lazy):
    flag = str(tmp_path / "flag")

    def run(count, is_lazy=False, **options):
        ds = load(tmp_path, range(count))
        return [row["up"] for row in (ds.lazy() if is_lazy else ds).map(lambda row: {"up": is_there(flag)}, **options)]

    assert not any(run(10))
    Path(flag).touch()
    assert all(run(10, is_lazy, load_from_cache_file=False)) and all(run(11))


@pytest.mark.parametrize("lost", ["objects", "steps"])
@pytest.mark.parametrize("is_paged", [False, True])
def test_what_is_lost_meanwhile_is_made_again(tmp_path, lost, is_paged):
    def run(count):
        return load(tmp_path, range(count)).map(lambda row: {"m": -row["n"]}).map(lambda row: {"k": -row["m"]})

    with small_pages() if is_paged else nullcontext():
        run(10)
        shutil.rmtree(tmp_path / "cache/v1" / lost)
        assert run(11)["k"] == load(tmp_path, range(11))["n"]


def test_a_sliding_window_lets_go_of_the_files_that_its_old_blocks_read(tmp_path, monkeypatch):
    def run(first):
        return load(tmp_path, range(first, first + 8)).map(
            lambda row: {"m": Path(f"{side}{row['n'] // 10}").read_text()}
        )

    monkeypatch.setattr(runner, "_MAX_INHERITED_INPUTS", 8)
    side = str(tmp_path / "side")
    for number in range(10):
        Path(f"{side}{number}").write_text(str(number))
    run(0), run(1), run(2)
    Path(f"{side}0").unlink()
    assert run(2).stats()[-1].executor is None


def test_a_forerunner_that_lacks_a_page_is_passed_over(tmp_path):
    def run(count):
        return load(tmp_path, range(count)).map(lambda row: {"m": -row["n"]})

    with small_pages():
        run(10)
        pages = [path for path in tmp_path.glob("cache/v1/objects/*/*") if not path.read_bytes().startswith(b"\xff")]
        for page in pages:
            page.write_bytes(b"damaged")
        ds = run(11)
        assert pages and ds["m"] == [-n for n in ds["n"]] and len(ds) == 21
