"""Each library, started and pointed at the input, with the settings that suit it."""

import os
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import pyarrow as pa

from benchmarks.case import Place

CPUS = len(os.sched_getaffinity(0))


def oncemap_loader(place: Place, executor: str, warm_up: Callable[[], object] = int, kind: str = "parquet") -> Any:
    """With "ray", the workers are up and have run `warm_up`, as on a cluster that is in use."""
    import oncemap

    oncemap.configure(cache=place.scratch / "oncemap", executor=executor, progress=False)
    if executor == "ray":
        rows = oncemap.Dataset.from_dict({"n": range(20 * CPUS)})
        rows.map(lambda row: (_import_readers(), warm_up(), time.sleep(0.05))[-1], keep_in_memory=True)
    return lambda **options: oncemap.load_dataset(kind, data_files=place.files, split="train", **options)


def _import_readers() -> None:
    import pyarrow.compute
    import pyarrow.parquet  # noqa: F401


def datasets_loader(place: Place, num_proc: int | None, kind: str = "parquet") -> Any:
    import datasets

    datasets.disable_progress_bars()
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
    rows.map(lambda row: (_import_readers(), warm_up(), time.sleep(0.2), row)[-1]).materialize()
    return ray.data


def started_daft() -> Any:
    os.environ["DAFT_PROGRESS_BAR"] = "0"
    import daft

    daft.from_pydict({"n": [1]}).collect()
    return daft


def written(frame: Any, place: Place) -> Callable[[], pa.Table]:
    """Ray Data and Daft have no cache, so their results are kept as Parquet."""
    frame.write_parquet(str(place.scratch / "out"))
    return lambda: import_module("pyarrow.parquet").read_table(place.scratch / "out")
