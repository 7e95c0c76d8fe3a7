"""Rows that fail, hang or kill their worker; jobs that are stopped; a cache that fails."""

import asyncio
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oncemap
from oncemap import Dataset, StorageError, load_dataset
from oncemap.cache.storage import LocalStorage, requests
from support import ROOT, in_files, is_there, run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*(skipped|skipping)")


@pytest.fixture
def breaks(tmp_path):
    """Makes a function fail on some rows, in a way that no key can see, as a service can."""

    class Breaks:
        path = str(tmp_path / "broken")

        def on(self, *rows):
            os.mkdir(self.path) if not os.path.isdir(self.path) else None
            for name in os.listdir(self.path):
                os.rmdir(f"{self.path}/{name}")
            for row in rows:
                os.mkdir(f"{self.path}/{row}")

        def check(self, n):
            if is_there(f"{self.path}/{n}"):
                raise ConnectionError(f"no answer for {n}")
            return n

    return Breaks()


def test_three_rows_in_a_million(tmp_path, executor):
    def invert(row):
        return {"x": 1 / (row["n"] % 400_000 - 7)}

    ds = Dataset.from_dict({"n": range(1_000_000)})
    with pytest.raises(
        ZeroDivisionError, match=r'(?s)map\(invert\) failed on row (7|400,007|800,007)\..*on_error="skip"'
    ):
        ds.map(invert)
    with pytest.warns(UserWarning, match="skipped 3 of 1,000,000 rows"):
        result = ds.map(invert, on_error="skip")
    assert len(result) == 999_997 and result[6:8]["n"] == [6, 8]
    assert [(each.index, each.input) for each in result.errors] == [(n, f"{{'n': {n}}}") for n in (7, 400_007, 800_007)]
    assert result.errors[0].error.startswith("ZeroDivisionError") and "in invert" in result.errors[0].traceback
    assert "3 skipped" in result.explain()


@pytest.mark.parametrize("lazy", [False, True])
def test_a_rerun_tries_only_the_skipped_rows(tmp_path, calls, breaks, executor, lazy):
    def run(**options):
        ds = in_files(tmp_path / "data", *([{"n": n} for n in range(at, at + 10)] for at in (0, 10)))
        ds = (ds.lazy() if lazy else ds).map(lambda row: calls.note() or {"m": breaks.check(row["n"])}, **options)
        ds = ds.filter(lambda row: row["m"] >= 0)
        return [row["m"] for row in ds], sorted(each.place[-17:] for each in ds.errors), calls.take()

    breaks.on(0, 4, 5, 19)
    rows, places, count = run(on_error="skip")
    assert (rows, count) == ([n for n in range(20) if n not in (0, 4, 5, 19)], 20) and places[0] == "000.jsonl, line 1"
    assert run(on_error="skip") == (rows, places, 4)
    breaks.on(5)
    assert run(on_error="skip") == ([n for n in range(20) if n != 5], ["000.jsonl, line 6"], 4)
    with pytest.raises(ConnectionError):
        run()
    breaks.on(), calls.take()
    assert run() == (list(range(20)), [], 1)
    assert run() == (list(range(20)), [], 0)


def test_a_repair_never_moves_the_rows_of_a_live_dataset(tmp_path, breaks):
    breaks.on(3)
    ds = Dataset.from_dict({"n": range(6)}).map(lambda row: {"m": breaks.check(row["n"]) - 500}, on_error="skip")
    last = ds.select([4])
    breaks.on()
    shutil.rmtree(tmp_path / "cache/v1/objects")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="other rows failed this time"):
            last.to_list()


def test_skipping_with_a_cast_and_in_the_place_of_a_whole_result():
    ds = Dataset.from_dict({"n": range(3)})
    ds.map(lambda row: {"n": "old"}, new_fingerprint="1")
    failing = lambda row: {"n": ["5", "oops"][row["n"]]}  # noqa: E731
    assert ds.map(failing, new_fingerprint="1", on_error="skip", load_from_cache_file=False)["n"] == ["5", "oops"]
    cast = ds.map(failing, new_fingerprint="1", on_error="skip", features={"n": oncemap.Value("int8")})
    assert cast["n"] == [5] and [each.step for each in cast.errors] == ["map(<lambda>)", "cast(n)"]


@settings(max_examples=40)
@given(
    st.sets(st.integers(0, 39), max_size=40),
    st.sampled_from(["rows", "async", "filter", "batches", "resized"]),
    st.booleans(),
)
def test_skipping_and_then_mending_gives_the_rows_of_a_clean_run(tmp_path_factory, bad, way, is_grouped):
    folder = tmp_path_factory.mktemp("skips")

    def check(n):
        if is_there(f"{folder}/{n}"):
            raise ValueError(n)
        return n

    async def awaited(row):
        row["m"] = check(row["n"])
        return row

    def run(cache, **options):
        oncemap.configure(cache=folder / cache)
        size = 1 if is_grouped else 20
        ds = in_files(folder / "data", *([{"n": n} for n in range(at, at + size)] for at in range(0, 40, size)))
        if way in ("batches", "resized"):
            copies = 1 + (way == "resized")
            in_batch = lambda b: {"n": list(map(check, b["n"])) * copies, "size": [len(b["n"])] * len(b["n"]) * copies}  # noqa: E731
            return ds.map(in_batch, batched=True, batch_size=6, **options)
        if way == "filter":
            return ds.filter(lambda row: check(row["n"]) >= 0, **options)
        return ds.map(awaited if way == "async" else lambda row: {"m": check(row["n"])}, **options)

    clean = run("clean").to_list()
    for n in bad:
        (folder / str(n)).mkdir()
    for _ in range(2):
        thinned = run("cache", on_error="skip")
        assert {row["n"] for row in thinned} == set(range(40)) - bad
        assert [each.index for each in thinned.errors] == sorted(bad)
    for n in bad:
        (folder / str(n)).rmdir()
    assert run("cache").to_list() == clean


@pytest.mark.parametrize("is_async", [False, True])
def test_retries_are_per_row(tmp_path, calls, executor, is_async):
    def flaky(row):
        calls.note()
        n, row["n"] = row["n"], None
        for attempt in range(n % 3):
            if not is_there(marker := f"{tmp_path}/{n}-{attempt}"):
                os.mkdir(marker)
                raise ConnectionError
        return {"n": n}

    async def awaited(row):
        return flaky(row)

    result = Dataset.from_dict({"n": range(6)}).map(awaited if is_async else flaky, max_retries=1, on_error="skip")
    assert result["n"] == [0, 1, 3, 4] and calls.take() == 10


@pytest.mark.parametrize("is_async", [False, True])
def test_a_row_that_hangs(executor, is_async):
    def hang(row):
        while row["n"] == 1:
            try:
                time.sleep(100)
            except Exception:
                continue

    async def awaited(row):
        await asyncio.sleep(100 * (row["n"] == 1))

    ds = Dataset.from_dict({"n": range(3)})
    with pytest.raises(TimeoutError, match=r"(?s)timeout=0.5.*failed on row 1"):
        ds.map(awaited if is_async else hang, timeout=0.5)
    assert ds.map(awaited if is_async else hang, timeout=0.5, on_error="skip")["n"] == [0, 2]


def test_compiled_code_that_hangs_loses_its_process(tmp_path):
    def hang_once(row):
        if not is_there(f"{tmp_path}/hung"):
            os.mkdir(f"{tmp_path}/hung")
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            while True:
                ctypes.PyDLL(None).sleep(100)
        return {"m": 1}

    oncemap.configure(executor="auto")
    assert Dataset.from_dict({"n": [1]}).map(hang_once, timeout=0.1)["m"] == [1]


def test_a_row_that_kills_its_worker_is_found(tmp_path, calls):
    def deadly(row):
        calls.note()
        if row["n"] == 617:
            os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
        return {"m": row["n"]}

    oncemap.configure(executor="ray")
    ds = in_files(tmp_path / "data", [{"n": n} for n in range(1000)])
    result = ds.lazy().map(lambda row: {"n": row["n"]}).map(deadly, on_error="skip")
    assert list(result["m"]) == [n for n in range(1000) if n != 617]
    (skipped,) = result.errors
    assert skipped.place.endswith("line 618") and "process died" in skipped.error


SLOW_JOB = """
    import sys, time, oncemap
    def slow(row):
        with open(sys.argv[1], "ab") as file:
            file.write(b".")
        time.sleep(0.02)
        return {"m": 2 * row["n"]}
    ds = oncemap.Dataset.from_dict({"n": range(200)}).map(slow)
    assert ds["m"] == list(range(0, 400, 2))
"""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_stopped_at_70_percent(tmp_path, calls, stop):
    (tmp_path / "job.py").write_text(textwrap.dedent(SLOW_JOB))
    command = [sys.executable, "job.py", calls.path]
    # A process that a shell starts in the background inherits an ignored SIGINT.
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        while job.poll() is None and not (os.path.exists(calls.path) and os.path.getsize(calls.path) >= 140):
            time.sleep(0.005)
        job.send_signal(stop)
    first = calls.take()
    subprocess.run(command, cwd=tmp_path, check=True)
    assert job.returncode and calls.take() <= (90 if stop == signal.SIGKILL else 201 - first)


def test_a_job_that_reads_maps_filters_and_writes_resumes(tmp_path, calls, breaks):
    def run():
        ds = load_dataset("json", data_dir=tmp_path / "data", split="train", streaming=True)
        ds = ds.map(lambda row: calls.note() or {"m": breaks.check(row["n"])}).filter(lambda row: row["m"] % 2)
        return ds.write_json(tmp_path / "out", file_size=50)

    in_files(tmp_path / "data", *([{"n": n} for n in range(at, at + 10)] for at in range(0, 100, 10)))
    breaks.on(55)
    with pytest.raises(ConnectionError):
        run()
    breaks.on(), calls.take()
    run()
    assert calls.take() == 45 and load_dataset(tmp_path / "out", split="train")["m"] == list(range(1, 100, 2))


def test_a_full_disk_loses_only_what_is_in_flight(tmp_path, calls, monkeypatch):
    ds = in_files(tmp_path / "data", *([{"n": n}] for n in range(10)))
    double = lambda row: calls.note() or {"m": 2 * row["n"]}  # noqa: E731
    write = LocalStorage.write

    def filling(storage, url, *parts):
        if "/objects/" in url and os.path.getsize(calls.path) > 6:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(storage, url, *parts)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "write", filling)
        with pytest.raises(StorageError, match=r"disk of the cache at .* is full"):
            ds.map(double)
    calls.take()
    assert ds.map(double)["m"] == list(range(0, 20, 2)) and calls.take() <= 6


def test_a_bucket_outage_is_waited_out_or_resumed_from(bucket, proxy, calls, monkeypatch):
    def double(row):
        calls.note()
        if row["n"] == 5 and os.path.getsize(calls.path) == 6:
            subprocess.run([sys.executable, "-c", f"import urllib.request as u; u.urlopen({outage!r})"], check=True)
        return {"m": 2 * row["n"]}

    outage = f"{proxy.options['endpoint_url']}/_proxy?failing=1&status=500"
    oncemap.configure(cache=f"{bucket}/cache", storage_options=proxy.options)
    ds = oncemap.concatenate_datasets([Dataset.from_dict({"n": [n]}) for n in range(8)])
    monkeypatch.setattr(requests, "_PATIENCE_SECONDS", 0.5)
    with pytest.raises(StorageError, match=f"{bucket}/cache"):
        ds.map(double, version="1")
    proxy.set(), calls.take()
    assert ds.map(double, version="1")["m"] == list(range(0, 16, 2)) and calls.take() < 8


def test_seeded_schedules_of_failures_kills_and_pruning(tmp_path):
    source = (ROOT / "tests/schedules.py").read_text()
    assert "no wrong row" in run_script(source, tmp_path, SCHEDULES=os.environ.get("SCHEDULES", "25")).stdout
