"""The batched map, varied along one axis at a time: shape, size, place, the cache's state and the interface."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks import engines, floors
from benchmarks.case import Case, Contender, Place, Run, digest_of, digest_values
from benchmarks.engines import CPUS, ours
from benchmarks.maps import BATCH_MAP, Job, bare_loop, count_words_in_batch, daft_count_words_in_batch


def count_tags(batch: Any) -> Any:
    return {"words": [sum(span["stop"] - span["start"] for span in spans) for spans in batch["spans"]]}


def daft_count_tags(daft: Any, frame: Any, use_process: bool) -> Any:
    count = daft.func.batch(return_dtype=daft.DataType.int64(), use_process=use_process)(
        lambda spans: count_tags({"spans": spans.to_pylist()})["words"]
    )
    return frame.with_column("words", count(daft.col("spans")))


def count_all_tags(spans: list[Any]) -> object:
    return count_tags({"spans": spans})


NESTED = Job(
    "map",
    lambda: count_tags,
    ("words",),
    {"batched": True},
    daft_count_tags,
    floor=bare_loop("spans", count_all_tags),
)


def spin(seconds: float, row: Any) -> Any:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return {"words": row["label"]}


def busy(total_seconds: float) -> Case:
    """All of the time is the function's, so this shows what starting and stopping workers costs."""
    job = Job("map", lambda: partial(spin, total_seconds / 1000), ("words",))
    chosen = {
        name: run for name, run in job.contenders(cached_only=True).items() if "default" in name or "processes" in name
    }
    return Case(f"{total_seconds:g} s of work, whole process", "small", 1, chosen, judged_by_process=True)


def summed(batches: Any) -> Callable[[], str]:
    total = sum(int(sum(batch["words"])) for batch in batches)
    return lambda: digest_values([total])


def oncemap_stream(executor: str, place: Place) -> Run:
    load = engines.oncemap_loader(place, executor)
    return lambda: summed(
        load(streaming=True).map(count_words_in_batch, batched=True).select_columns("words").iter(1000)
    )


def datasets_stream(place: Place) -> Run:
    load = engines.datasets_loader(place, None)
    return lambda: summed(
        load(streaming=True, columns=["text"]).map(count_words_in_batch, batched=True, remove_columns="text").iter(1000)
    )


def ray_data_stream(place: Place) -> Run:
    data = engines.started_ray_data()
    return lambda: summed(
        data.read_parquet(place.files)
        .select_columns("text")
        .map_batches(count_words_in_batch, batch_size=1000)
        .iter_batches(batch_size=1000)
    )


def daft_stream(use_process: bool, place: Place) -> Run:
    daft = engines.started_daft()

    def run() -> Callable[[], str]:
        frame = daft_count_words_in_batch(daft, daft.read_parquet(place.files), use_process).select("words")
        return summed(batch.to_pydict() for batch in frame.to_arrow_iter())

    return run


def rows_in(batches: Any) -> Callable[[], str]:
    total = sum(len(batch["text"]) for batch in batches)
    return lambda: digest_values([total])


def oncemap_reading(place: Place) -> Run:
    load = engines.oncemap_loader(place, "auto")
    return lambda: rows_in(load(streaming=True).iter(1000))


def datasets_reading(place: Place) -> Run:
    load = engines.datasets_loader(place, None)
    return lambda: rows_in(load(streaming=True).iter(1000))


def daft_reading(place: Place) -> Run:
    daft = engines.started_daft()
    return lambda: rows_in(batch.to_pydict() for batch in daft.read_parquet(place.files).to_arrow_iter())


def crop(row: Any, rng: Any) -> Any:
    start = int(rng.integers(50))
    return {"words": row["text"][start : start + 100].count(" ")}


def counted(batches: Any) -> Callable[[], str]:
    """The libraries shuffle differently, and so draw other numbers."""
    count = sum(len(batch["words"]) for batch in batches)
    return lambda: digest_values([count])


def oncemap_augmented(executor: str, place: Place) -> Run:
    ds = engines.oncemap_loader(place, executor)().flatten_indices()
    return lambda: counted(ds.lazy().random_map(crop, seed=0).loader(256, shuffle=True))


def grain_augmented(processes: int, place: Place) -> Run:
    grain, rows = import_module("grain"), import_module("pyarrow.parquet").read_table(place.files).to_pylist()

    def run() -> Callable[[], str]:
        batches = grain.MapDataset.source(rows).seed(0).shuffle().random_map(crop).batch(256)
        return counted(engines.grain_iterator(batches, processes))

    return run


def oncemap_operation(operation: Callable[[Any, Place], Any], executor: str, place: Place) -> Run:
    load = engines.oncemap_loader(place, executor)
    return lambda: operation(load(), place)


def oncemap_write(ds: Any, place: Place) -> Callable[[], str]:
    ds.write_parquet(output := f"{place.cache}-out", compression="snappy")
    return lambda: digest_of(engines.read_output(output), ["text"])


def oncemap_shuffle(ds: Any, place: Place) -> Callable[[], str]:
    return oncemap_write(ds.shuffle(seed=0), place)


def oncemap_distinct(ds: Any, place: Place) -> Callable[[], str]:
    result = ds.drop_duplicates("text")
    return lambda: digest_values([len(result)])


def frame_operation(library: str, change: Callable[[Any], Any], check: Callable[[Any], str], place: Place) -> Run:
    engine = engines.started_daft() if library == "Daft" else engines.started_ray_data()

    def run() -> Callable[[], str]:
        read = engines.written(change(engine.read_parquet(place.files)), place)
        return lambda: check(read())

    return run


def written_by(library: str, change: Callable[[Any], Any]) -> dict[str, Contender]:
    return {library: partial(frame_operation, library, change, lambda table: digest_of(table, ["text"]))}


def new_file_alone(place: Place) -> Run:
    return BATCH_MAP.floor[floors.NAME](place._replace(files=place.files[:1]))


def without(contenders: dict[str, Contender], *names: str) -> dict[str, Contender]:
    return {name: run for name, run in contenders.items() if not name.startswith(names)}


EVERYONE = without(BATCH_MAP.contenders(), "datasets: 1")
WITH_A_CACHE = without(BATCH_MAP.contenders(cached_only=True), "datasets: 1") | {
    "Daft: threads": EVERYONE["Daft: threads"]
}
IN_BUCKET = Case("bucket, cold", "twenty_files", 2, without(EVERYONE, "Daft: proc"), in_bucket=True, shares_cache=True)

LAZY = Case(
    "lazy batched map",
    "passages",
    2,
    ours(oncemap_stream)
    | BATCH_MAP.floor
    | {"datasets: stream": datasets_stream, "Ray Data": ray_data_stream}
    | {"Daft: threads": partial(daft_stream, False), "Daft: processes": partial(daft_stream, True)},
)
WRITING = Case(
    "write Parquet",
    "passages",
    2,
    ours(oncemap_operation, oncemap_write)
    | floors.of_each_file(floors.parquet_copy)
    | written_by("Daft", lambda frame: frame)
    | written_by("Ray Data", lambda frame: frame),
)
SHUFFLING = Case(
    "shuffle and write",
    "passages",
    2,
    ours(oncemap_operation, oncemap_shuffle)
    | floors.of_each_file(floors.parquet_copy)
    | written_by("Daft", lambda frame: frame.shuffle(seed=0))
    | written_by("Ray Data", lambda frame: frame.random_shuffle(seed=0)),
)
DISTINCT = Case(
    "drop duplicates",
    "passages",
    2,
    ours(oncemap_operation, oncemap_distinct)
    | bare_loop("text", None)
    | {
        "Daft": partial(
            frame_operation, "Daft", lambda frame: frame.distinct("text"), lambda table: digest_values([len(table)])
        )
    },
)
READING = Case(
    "read a stream",
    "passages",
    2,
    {"oncemap: default": oncemap_reading, "datasets: stream": datasets_reading, "Daft": daft_reading}
    | floors.of_each_file(floors.parquet_values),
)

CASES = [
    Case("ten times the rows", "ten_times", 2, without(EVERYONE, "Daft: proc")),
    Case("100 columns", "wide", 2, EVERYONE),
    Case("nested values", "nested", 2, without(NESTED.contenders(), "datasets: 1")),
    Case("skewed files and rows", "skewed", 2, EVERYONE),
    Case("2,000 Parquet files", "many_files", 2, EVERYONE),
    IN_BUCKET,
    replace(IN_BUCKET, name="bucket, cold, four times the rows", input="passages"),
    replace(IN_BUCKET, name="bucket, warm", contenders=WITH_A_CACHE, earlier=slice(None)),
    replace(
        IN_BUCKET,
        name="bucket, one file added",
        contenders=WITH_A_CACHE | {floors.NAME: new_file_alone},
        earlier=slice(1, None),
    ),
    LAZY,
    replace(LAZY, name="lazy batched map, bucket", contenders=without(LAZY.contenders, "Daft: proc"), in_bucket=True),
    Case(
        "loader with a random map",
        "twenty_files",
        2,
        ours(oncemap_augmented)
        | {"Grain: 1 process": partial(grain_augmented, 0), f"Grain: {CPUS} processes": partial(grain_augmented, CPUS)},
    ),
    READING,
    replace(READING, name="read a stream, bucket", in_bucket=True),
    SHUFFLING,
    replace(SHUFFLING, name="shuffle and write, bucket", in_bucket=True, shares_cache=True),
    WRITING,
    replace(WRITING, name="write Parquet, bucket", in_bucket=True, shares_cache=True),
    DISTINCT,
    *(
        replace(
            each,
            name=f"{each.name}, ten times the rows",
            input="ten_times",
            contenders=without(each.contenders, "datasets", "Ray Data", "Daft: proc"),
        )
        for each in (LAZY, READING, DISTINCT)
    ),
    *map(busy, (1, 4, 30)),
]
