"""Jobs and users that share a cache."""

import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
import time

import pytest

import oncemap
from oncemap import Dataset
from oncemap.cache import leases
from oncemap.cache.storage import S3Storage
from oncemap.cache.store import Cache
from support import in_files, run_script

TOGETHER = """
    import multiprocessing, json, os, sys, time, traceback, oncemap
    def slow(row):
        with open("calls", "a") as file:
            file.write(f"{os.getpid()}\\n")
        time.sleep(0.02)
        return {"m": 2 * row["n"]}
    loaded = multiprocessing.get_context("fork").Barrier(int(os.environ["JOBS"]))
    def job():
        ds = oncemap.load_dataset("csv", data_files="*.csv", split="train", streaming=os.environ["WAY"] == "lazy")
        loaded.wait(120)  # On a slow store, the first to finish loading could otherwise map everything.
        ds = ds.map(slow, stateful=os.environ["WAY"] == "in order", version="1")
        assert [row["m"] for row in ds] == list(range(0, 240, 2))
        os.write(1, b"%d\\n" % sum(step.rows_computed for step in ds.stats() if step.name == "load(csv)"))
    children = []
    for _ in range(int(os.environ["JOBS"])):
        if not (child := os.fork()):
            try:
                job()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        children.append(child)
    assert not any(os.waitpid(child, 0)[1] for child in children)
"""


@pytest.mark.parametrize(("jobs", "way"), [(8, "eager"), (4, "lazy"), (4, "in order"), (4, "s3")])
def test_jobs_that_start_together_share_the_work(tmp_path, request, jobs, way):
    for start in range(0, 120, 5):  # more blocks than one task takes from a bucket
        (tmp_path / f"{start:03}.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(start, start + 5)))
    cache = {"ONCEMAP_CACHE": request.getfixturevalue("bucket")} if way == "s3" else {}
    parsed = sum(map(int, run_script(TOGETHER, tmp_path, JOBS=str(jobs), WAY=way, **cache).stdout.split()))
    callers = (tmp_path / "calls").read_text().split()
    assert 120 <= len(callers) <= 1.3 * 120 and parsed <= 1.3 * 120
    assert (len(set(callers)) == 1) == (way == "in order")


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_holder_delays_nobody_for_long(tmp_path, cache, monkeypatch, fate):
    holder = f"""
        import time
        from oncemap.cache import leases, store
        leases.LEASE_SECONDS = {1000 if fate == signal.SIGKILL else 2}
        print(store.Cache({cache!r}).lease("abcd").acquire(), flush=True)
        time.sleep(100)
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(holder)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"True\n"
            lease = Cache(cache).lease("abcd")
            time.sleep(2.5 * (fate == signal.SIGSTOP))  # It is renewed meanwhile.
            assert not lease.acquire()
            process.send_signal(fate)
            # Only its death or its own expiry can free it, not this process's patience.
            monkeypatch.setattr(leases, "LEASE_SECONDS", 1000)
            with Cache(cache).turn_at("abcd"):
                assert not lease.acquire()
        finally:
            process.kill()


def squares(calls, *numbers):
    ds = oncemap.concatenate_datasets([Dataset.from_dict({"n": [n]}) for n in numbers])
    return ds.map(lambda row: calls.note() or {"m": row["n"] ** 2 + 0.25})


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_team_cache_beneath_a_personal_one(tmp_path, calls, executor):
    base = 100 * (executor == "ray")
    oncemap.configure(cache=(team := tmp_path / "team"))
    lost = squares(calls, base + 1, base + 2).cache_files[0]["filename"]
    with open(lost, "r+b") as file:
        file.write(b"damaged")
    before, _ = files_of(team), calls.take()
    oncemap.configure(cache=tmp_path / "mine", team_cache=team)
    ds = squares(calls, base + 1, base + 2, base + 3)
    assert calls.take() == 1
    assert ds["m"] == [(base + n) ** 2 + 0.25 for n in (1, 2, 3)] and calls.take() == 1
    assert [file["filename"].startswith(str(team)) for file in ds.cache_files] == [False, True, False]
    assert files_of(team) == before


def test_new_entries_take_the_rights_of_the_roots_group(tmp_path, calls, executor):
    (root := tmp_path / "cache").mkdir()
    root.chmod(0o2770)
    squares(calls, 1)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode) & 0o2070) for path in root.rglob("*")}
    assert modes == {(True, 0o2070), (False, 0o060)}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as two users")
def test_two_users_of_one_group(tmp_path):
    script = """
        import os, sys, tempfile, oncemap
        def job(*numbers):
            ds = oncemap.concatenate_datasets([oncemap.Dataset.from_dict({"n": [n]}) for n in numbers])
            ds = ds.map(lambda row: {"m": -row["n"]})
            assert ds["m"] == [-n for n in numbers]
            return ds.stats()[-1].rows_computed
        job(0)  # The other users may not read Python's own files.
        with tempfile.TemporaryDirectory(dir="/tmp") as root:
            try:
                os.chown(root, 0, 1234)
            except OSError:
                sys.exit(print("no other users"))
            os.chmod(root, 0o770), os.umask(0o022), os.setgroups([1234])
            oncemap.configure(cache=root, progress=False)
            for user, numbers in ((1001, range(300)), (1002, range(600))):
                os.setegid(user), os.seteuid(user)
                print(job(*numbers))
                os.seteuid(0), os.setegid(0)
    """
    printed = run_script(script, tmp_path).stdout
    if "no other users" in printed:
        pytest.skip("This namespace has one user.")
    assert printed.split() == ["300", "300"]


def test_no_lock_is_needed_and_a_cache_can_move(tmp_path, calls, monkeypatch):
    def unsupported(*arguments):
        raise OSError(38, "Function not implemented")

    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "link"), (os, "chmod")):
        monkeypatch.setattr(module, name, unsupported)
    squares(calls, 1, 2), calls.take()
    os.rename(tmp_path / "cache", tmp_path / "moved")
    oncemap.configure(cache=tmp_path / "moved")
    assert squares(calls, 1, 2)["m"] == [1.25, 4.25] and calls.take() == 0


def test_a_bucket_is_read_once_for_three_epochs(tmp_path, bucket, proxy, calls):
    oncemap.configure(cache=f"{bucket}/cache", storage_options=proxy.options)
    squares(calls, 11, 12, 13), calls.take(), proxy.set()
    shutil.rmtree(tmp_path / "xdg")
    script = f"""
        import oncemap
        oncemap.configure(cache="{bucket}/cache", storage_options={proxy.options})
        ds = oncemap.concatenate_datasets([oncemap.Dataset.from_dict({{"n": [n]}}) for n in (11, 12, 13)])
        ds = ds.map(lambda row: 1 / 0, version={squares(calls, 11, 12, 13).stats()[-1].fingerprint!r})
        print([sum(ds["m"]) for _ in range(3)])
    """
    for fetched in (3, 0):
        assert run_script(script, tmp_path).stdout == "[434.75, 434.75, 434.75]\n"
        assert sum("/objects/" in each for each in proxy.set()) == fetched


def test_a_step_that_was_missing_in_a_bucket_is_seen_once_another_has_made_it(tmp_path, bucket, calls):
    oncemap.configure(cache=bucket)
    ds = Dataset.from_dict({"n": [5]})
    with pytest.raises(ZeroDivisionError):
        ds.map(lambda row: row["n"] / 0, new_fingerprint="1")
    script = (
        'import oncemap; oncemap.Dataset.from_dict({"n": [5]}).map(lambda row: {"m": row["n"]}, new_fingerprint="1")'
    )
    run_script(script, tmp_path, ONCEMAP_CACHE=bucket)
    assert ds.map(lambda row: row["n"] / 0, new_fingerprint="1")["m"] == [5]


def test_other_jobs_are_led_to_a_piece_only_once_it_is_whole(bucket, monkeypatch):
    write, arrived = S3Storage.write, []

    def with_slow_objects(storage, url, *parts):
        time.sleep(0.5 * ("/objects/" in url))
        write(storage, url, *parts)
        arrived.append("split" if b"bounds" in b"".join(parts) else url.split("/")[4])

    monkeypatch.setattr(S3Storage, "write", with_slow_objects)
    oncemap.configure(cache=bucket)
    with pytest.raises(ZeroDivisionError):
        Dataset.from_dict({"n": [1, 2, 0, 3]}).map(lambda row: {"m": 1 / row["n"]})
    assert [each for each in arrived if each in ("objects", "split")] == ["objects", "split"]


def test_what_workers_cannot_see_is_a_clear_error(tmp_path):
    # Each process has another folder under this name, as each machine would.
    oncemap.configure(executor="ray")
    (tmp_path / "mine").mkdir()
    with open(tmp_path / "mine/a.csv", "w+") as source:
        source.write("a,b\n1,2\n"), source.flush()
        os.dup2(source.fileno(), 900), os.dup2(folder := os.open(tmp_path / "mine", os.O_RDONLY), 901)
        try:
            with pytest.raises(oncemap.SourceChangedError, match="a worker cannot see it"):
                oncemap.load_dataset("csv", data_files="/proc/self/fd/900")
            oncemap.configure(cache="/proc/self/fd/901/cache")
            with pytest.raises(oncemap.StorageError, match="A worker cannot see the cache"):
                in_files(tmp_path / "data", [{"n": 1}])
        finally:
            os.close(900), os.close(901), os.close(folder)
