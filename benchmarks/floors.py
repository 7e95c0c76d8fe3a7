"""The least that a case takes: decoding and the function, in a bare loop on every core. It keeps and checks nothing."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from typing import Any

import pyarrow as pa

from benchmarks.case import Contender, Place, Run
from benchmarks.engines import CPUS

NAME = "floor: a bare loop"
_DOWNLOADS = 16  # of one process

Compute = Callable[[list[Any]], object]


def nothing_to_check() -> str:
    return ""


def of_each_file(work: Callable[[Any], object], warm_up: Callable[[], object] = int) -> dict[str, Contender]:
    """`work` gets a path, or the bytes of a file in a bucket."""
    return {NAME: partial(_in_processes, work, warm_up)}


def _in_processes(work: Callable[[Any], object], warm_up: Callable[[], object], place: Place) -> Run:
    files = place.files
    pool = multiprocessing.get_context("fork").Pool(CPUS, _prepare, [warm_up, files[0]])
    pool.map(time.sleep, [1] * CPUS, chunksize=1)
    if "://" in files[0]:
        shares = [files[at::CPUS] for at in range(CPUS)]
        return lambda: pool.map(partial(_downloading, work), shares, chunksize=1) and nothing_to_check
    return lambda: pool.map(work, files, chunksize=1 + len(files) // 100) and nothing_to_check


def _prepare(warm_up: Callable[[], object], url: str) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for name in ("csv", "json", "parquet"):
        import_module(f"pyarrow.{name}")
    if "://" in url:
        _bucket()
    warm_up()


@cache
def _bucket() -> Any:
    return import_module("pyarrow.fs").S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"])


def _downloading(work: Callable[[Any], object], urls: list[str]) -> None:
    def download(url: str) -> pa.Buffer:
        return _bucket().open_input_file(url.removeprefix("s3://")).read_buffer()

    with ThreadPoolExecutor(_DOWNLOADS) as threads:
        for data in threads.map(download, urls):
            work(pa.BufferReader(data))


def parquet_column(column: str, compute: Compute | None, file: Any) -> None:
    reader = import_module("pyarrow.parquet").ParquetFile(file)
    for batch in reader.iter_batches(1000, columns=[column], use_threads=False):
        if compute is not None:
            compute(batch[0].to_pylist())


def parquet_values(file: Any) -> None:
    for batch in import_module("pyarrow.parquet").ParquetFile(file).iter_batches(1000, use_threads=False):
        batch.to_pydict()


def text_column(kind: str, column: str, compute: Compute, file: Any) -> None:
    """Through Arrow's own reader, which changes values such as 007 and takes broken quotes."""
    library = import_module(f"pyarrow.{kind}")
    for block in getattr(library, f"open_{kind}")(file, library.ReadOptions(use_threads=False)):
        for start in range(0, len(block), 1000):
            compute(block[column].slice(start, 1000).to_pylist())


def parquet_copy(file: Any) -> None:
    parquet = import_module("pyarrow.parquet")
    reader = parquet.ParquetFile(file)
    is_local = isinstance(file, str)
    output = pa.MockOutputStream() if is_local else _bucket().open_output_stream(f"benchmark/{os.urandom(8).hex()}")
    with output, parquet.ParquetWriter(output, reader.schema_arrow, compression="snappy") as writer:
        for group in range(reader.num_row_groups):
            writer.write_table(reader.read_row_group(group, use_threads=False))
