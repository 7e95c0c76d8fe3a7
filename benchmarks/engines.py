"""Each library, started and pointed at the input, with the settings that suit it."""

import os
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import pyarrow as pa

from benchmarks.case import Contender, Place

CPUS = len(os.sched_getaffinity(0))


def ours(contender: Any, *arguments: Any) -> dict[str, Contender]:
    return {
        "oncemap: Ray": partial(contender, *arguments, "ray"),
        "oncemap: default": partial(contender, *arguments, "auto"),
    }


def oncemap_loader(place: Place, executor: str, warm_up: Callable[[], object] = int, kind: str = "parquet") -> Any:
    """With "ray", the workers are up and have run `warm_up`, as on a cluster that is in use."""
    import oncemap

    oncemap.configure(cache=place.cache, executor=executor, progress=False)
    warm_up = partial(_warm_up, warm_up, place.files[0])
    _import_clients(place.files[0])
    if executor == "ray":
        rows = oncemap.Dataset.from_dict({"n": range(20 * CPUS)})
        rows.map(lambda row: (warm_up(), time.sleep(0.05))[-1], keep_in_memory=True)
    return lambda **options: oncemap.load_dataset(kind, data_files=place.files, split="train", **options)


def _warm_up(more: Callable[[], object], url: str) -> None:
    for name in ("compute", "csv", "parquet"):
        import_module(f"pyarrow.{name}")
    _import_clients(url)
    more()


def _import_clients(url: str) -> None:
    """The peers' clients are compiled in, or imported with them."""
    if "://" in url:
        import_module("s3fs")


def datasets_loader(place: Place, num_proc: int | None, kind: str = "parquet") -> Any:
    import datasets

    datasets.disable_progress_bars()
    _import_clients(place.files[0])
    # Its offline mode would also refuse the bucket on this machine.
    vars(import_module("datasets.config")).update(HF_HUB_OFFLINE=False, HF_UPDATE_DOWNLOAD_COUNTS=False)
    options = {"data_files": place.files, "split": "train", "cache_dir": str(place.scratch), "num_proc": num_proc}
    return lambda **more: datasets.load_dataset(kind, **options, **more)


def datasets_table(dataset: Any) -> pa.Table:
    return dataset.with_format("arrow")[:]


def started_ray_data(warm_up: Callable[[], object] = int) -> Any:
    """On oncemap's embedded Ray, which differs from a stock one only in what it listens on and reports."""
    from oncemap.cluster import connection

    connection.connect(None)
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = ray.data.range(4 * CPUS, override_num_blocks=4 * CPUS)
    rows.map(lambda row: (_warm_up(warm_up, ""), time.sleep(0.2), row)[-1]).materialize()
    return ray.data


def started_daft() -> Any:
    os.environ["DAFT_PROGRESS_BAR"] = "0"
    import daft

    if endpoint := os.environ.get("AWS_ENDPOINT_URL"):
        s3 = daft.io.S3Config(endpoint_url=endpoint, region_name="us-east-1", max_connections=64)
        daft.set_planning_config(default_io_config=daft.io.IOConfig(s3=s3))
    daft.from_pydict({"n": [1]}).collect()
    return daft


def written(frame: Any, place: Place) -> Callable[[], pa.Table]:
    """Ray Data and Daft have no cache, so their results are kept as Parquet, beside ours."""
    frame.write_parquet(output := f"{place.cache}-{os.getpid()}")
    return partial(read_output, output)


def read_output(output: str) -> pa.Table:
    filesystem, path = import_module("fsspec").url_to_fs(output)
    return import_module("pyarrow.parquet").read_table(path, filesystem=filesystem)


def grain_iterator(batches: Any, processes: int) -> Any:
    grain = import_module("grain")
    batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if not processes:
        return batches
    import_module("absl.flags").FLAGS.mark_as_parsed()
    return batches.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=64))
