"""Each mistake gets a message that names its cause."""

import os
import socket
import traceback

import numpy as np
import pytest

import oncemap
from oncemap import Dataset, load_dataset
from support import free_port, in_files, write_parquet

DS = Dataset.from_dict({"n": [1, 2, 3], "text": ["a", "b", "c"]})


def shown(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: DS["txt"], ValueError, r"no column 'txt'. The columns are \['n', 'text'\]"),
        (lambda: DS[3], IndexError, "no row 3: the dataset has 3 rows"),
        (lambda: DS[[0, -4]], IndexError, "no row -4"),
        (lambda: DS[1.0], TypeError, "Index with a position"),
        (lambda: DS[[True, False, True]], TypeError, "list of integers"),
        (lambda: DS.map(len, input_columns="txt"), ValueError, "input_columns: there is no column 'txt'"),
        (lambda: DS.map(remove_columns=["txt"]), ValueError, "remove_columns: there is no column 'txt'"),
        (lambda: DS.map(lambda row: {"a": row["txt"]}), KeyError, r"no column 'txt'. Its columns are \['n', 'text'\]"),
        (lambda: DS.map("upper"), TypeError, "must be callable"),
        (lambda: DS.map(lambda row: {} if row["n"] < 2 else 5), TypeError, "(?s)returned a value of type int.*row 1"),
        (lambda: DS.map(lambda row: {1: 2}), TypeError, "Column names must be strings"),
        (lambda: DS.map(lambda row: {"v": row["n"] < 3 or object()}), TypeError, "(?s)builtins.object.*row 2"),
        (lambda: DS.map(lambda batch: {"v": "abc"}, batched=True), TypeError, "'v' is of type str"),
        (lambda: DS.map(lambda batch: {"v": [1]}, batched=True), ValueError, r"columns \['n', 'text'\] no longer fit"),
        (lambda: DS.map(lambda batch: {"v": [1], "w": []}, batched=True), ValueError, "equally long"),
        (lambda: DS.filter(lambda batch: [True], batched=True), ValueError, "each of its 3 rows, but returned 1"),
        (lambda: DS.filter(lambda row: np.ones(row["n"])), ValueError, "(?s)truth value.*failed on row 1"),
        (lambda: DS.filter(lambda batch: True, batched=True), TypeError, "one truth value for each"),
        (lambda: DS.map(lambda row: next(iter(()))), StopIteration, "failed on row [012]"),
        (lambda: DS.map(lambda row: {"v": row["n"] < 2 or "x"}, on_mixed_types=None), TypeError, "mixed types"),
        (lambda: DS.map(features={"n": oncemap.Value("int8")}), KeyError, r"\['text'\] are not among the features"),
        (lambda: DS.map(lambda row: {"v": None}, disable_nullable=True), ValueError, "'v' has a None"),
        (lambda: DS.map(num_proc=-2), ValueError, "num_proc must be"),
        (lambda: DS.map(keep_in_memory=True, cache_file_name="x"), ValueError, "not both"),
        (lambda: Dataset.from_dict({"a": [1], "b": []}), ValueError, "equally long"),
        (lambda: Dataset.from_list([{"a": 1}, 2]), TypeError, "row 1 is of type int"),
        (lambda: load_dataset("json", data_files="/no/such.jsonl"), FileNotFoundError, "/no/such.jsonl"),
        (lambda: load_dataset("json", data_files="/no/*.jsonl"), FileNotFoundError, r"/no/\*.jsonl"),
        (lambda: load_dataset("json", data_files="x", split="test"), ValueError, "no split 'test'"),
        (lambda: oncemap.configure(executor="dask"), ValueError, "executor must be"),
    ],
)
def test_message(action, kind, message):
    with pytest.raises(kind, match=message):
        action()


def test_the_source_of_a_row_is_known_after_other_steps(tmp_path):
    path = write_parquet(tmp_path / "in.parquet", {"n": range(40_000)}, row_group_size=20_000)
    ds = load_dataset("parquet", data_files=path, split="train").filter(lambda row: row["n"] % 2)
    with pytest.raises(ZeroDivisionError, match=rf"row 15,000 \({path}, row 30,001\)"):
        ds.map(lambda row: {"m": row["n"] - 30_001}).map(lambda row: {"v": 1 / row["m"]})
    halves = ds.map(lambda batch: {"n": batch["n"][::2]}, batched=True)
    with pytest.raises(ZeroDivisionError, match=rf"batch of rows 0 to 999 \(from .*{path}\)"):
        halves.map(lambda batch: 1 / 0, batched=True)


def test_lines_count_the_blank_ones(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.jsonl").write_text('\n{"n": 1}\n\n\n{"n": 0}\n')
    with pytest.raises(ZeroDivisionError, match=r"row 1 \(.*a.jsonl, line 5\)"):
        in_files(tmp_path / "data").map(lambda row: {"v": 1 / row["n"]})


def test_an_exception_that_cannot_be_pickled_keeps_its_type(executor):
    def fail(row):
        error = LookupError("no luck")
        error.connection = socket.socket()
        raise error

    with pytest.raises(LookupError, match="no luck") as caught:
        DS.map(fail)
    assert "in fail" in shown(caught)


def test_a_worker_that_dies_is_reported():
    oncemap.configure(executor="ray")
    with pytest.raises(oncemap.WorkerError, match=r"(?s)process died.*failed on row 1"):
        DS.map(lambda row, at: os._exit(1) if at == 1 else {}, with_indices=True)


def test_an_unwritable_cache_fails_before_any_work(tmp_path, calls):
    (tmp_path / "file").touch()
    oncemap.configure(cache=tmp_path / "file" / "cache")
    with pytest.raises(OSError, match=f"cache at {tmp_path}/file/cache is not writable"):
        DS.map(lambda row: calls.note())
    assert calls.take() == 0


def test_a_cache_in_a_missing_bucket(s3):
    oncemap.configure(cache="s3://no-such-bucket/cache")
    with pytest.raises(OSError, match=r"cache at s3://no-such-bucket/cache is not writable.*bucket does not exist"):
        DS.map(lambda row: {})


@pytest.fixture
def refusing_bucket(bucket, s3_endpoint):
    import urllib.request

    def allow_unchecked(count):
        # moto takes any key until it is told to check them. MinIO always checks.
        if not os.environ.get("TEST_MINIO"):
            headers = {"Content-Type": "text/plain"}
            urllib.request.urlopen(urllib.request.Request(f"{s3_endpoint}/moto-api/reset-auth", count, headers)).close()

    allow_unchecked(b"0")
    yield bucket
    allow_unchecked(b"inf")


def test_refused_s3_credentials_are_named_and_not_shown(refusing_bucket):
    options = {"key": "nobody", "secret": "".join(["very", "private"])}
    with pytest.raises(PermissionError, match=f"(?s){refusing_bucket}/data.*refused") as source_error:
        load_dataset("json", data_files=f"{refusing_bucket}/data/*.jsonl", storage_options=options)
    oncemap.configure(cache=f"{refusing_bucket}/cache", storage_options=options)
    with pytest.raises(PermissionError, match=f"(?s){refusing_bucket}/cache.*refused") as cache_error:
        DS.map(lambda row: {})
    assert options["secret"] not in shown(source_error) + shown(cache_error)


@pytest.mark.parametrize("user", ["me:", ""])
def test_credentials_in_a_url_are_not_shown(user):
    secret = "".join(["very", "private"])
    with pytest.raises(OSError, match=r"127\.0\.0\.1") as caught:
        load_dataset("json", data_files=f"http://{user}{secret}@127.0.0.1:{free_port()}/a.jsonl?token={secret}")
    assert secret not in shown(caught)
