"""Several transforms in a row."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import engines
from benchmarks.case import Case, Place, Run, digest_of, digest_values
from benchmarks.engines import CPUS, ours
from benchmarks.maps import count_words

ELEMENTS = 1_000_000
CHECKED = ("words", "score")


def is_long(row: Any) -> Any:
    return row["words"] > 30


def score(row: Any) -> Any:
    return {"score": row["words"] * row["label"]}


def oncemap_chain(is_lazy: bool, executor: str, place: Place) -> Run:
    load = engines.oncemap_loader(place, executor)

    def run() -> Callable[[], str]:
        table = load(streaming=is_lazy).map(count_words).filter(is_long).map(score)
        if is_lazy:
            for _ in table.select_columns("score").with_format("arrow").iter(100_000):
                pass
        return lambda: digest_of(table.to_arrow(), CHECKED)

    return run


def datasets_chain(place: Place) -> Run:
    load = engines.datasets_loader(place, CPUS)

    def run() -> Callable[[], str]:
        result = load().map(count_words, num_proc=CPUS).filter(is_long, num_proc=CPUS).map(score, num_proc=CPUS)
        return lambda: digest_of(engines.datasets_table(result), CHECKED)

    return run


def ray_data_chain(place: Place) -> Run:
    data = engines.started_ray_data()

    def run() -> Callable[[], str]:
        counted = data.read_parquet(place.files).map(lambda row: row | count_words(row))
        read = engines.written(counted.filter(is_long).map(lambda row: row | score(row)), place)
        return lambda: digest_of(read(), CHECKED)

    return run


def daft_chain(use_process: bool, place: Place) -> Run:
    daft = engines.started_daft()
    function = partial(daft.func, return_dtype=daft.DataType.int64(), use_process=use_process)

    def run() -> Callable[[], str]:
        frame, column = daft.read_parquet(place.files), daft.col
        frame = frame.with_column("words", function(lambda text: text.count(" ") + 1)(column("text")))
        frame = frame.where(function(lambda words: words > 30, return_dtype=daft.DataType.bool())(column("words")))
        frame = frame.with_column(
            "score", function(lambda words, label: words * label)(column("words"), column("label"))
        )
        read = engines.written(frame, place)
        return lambda: digest_of(read(), CHECKED)

    return run


def double(number: int) -> Any:
    return {"x": 2 * number}


def jitter(element: Any, rng: np.random.Generator) -> Any:
    return {"x": element["x"] + rng.random()}


def consume(batches: Any) -> Callable[[], str]:
    arrays = [np.array(batch["x"]) for batch in batches]
    return lambda: digest_values([np.concatenate(arrays).tolist()])


def oncemap_elements(is_lazy: bool, executor: str, place: Place) -> Run:
    engines.oncemap_loader(place, executor)
    numbers = import_module("oncemap").Dataset.range(ELEMENTS).seed(0)
    return lambda: consume((numbers.lazy() if is_lazy else numbers).map(double).random_map(jitter).batch(64))


def grain_elements(processes: int, place: Place) -> Run:
    grain = import_module("grain")

    def run() -> Callable[[], str]:
        batches = grain.MapDataset.range(ELEMENTS).seed(0).map(double).random_map(jitter).batch(64)
        return consume(engines.grain_iterator(batches, processes))

    return run


CASES = [
    Case(
        "map, filter, map",
        "passages",
        3,
        ours(oncemap_chain, False)
        | {"oncemap: Ray, lazy": partial(oncemap_chain, True, "ray")}
        | {f"datasets: {CPUS} processes": datasets_chain, "Ray Data": ray_data_chain}
        | {"Daft: threads": partial(daft_chain, False), "Daft: processes": partial(daft_chain, True)},
    ),
    Case(
        "map, random map, batch",
        "small",
        4,
        ours(oncemap_elements, False)
        | {"oncemap: Ray, lazy": partial(oncemap_elements, True, "ray")}
        | {"Grain: 1 process": partial(grain_elements, 0), f"Grain: {CPUS} processes": partial(grain_elements, CPUS)},
    ),
]
