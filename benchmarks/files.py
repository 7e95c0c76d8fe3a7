"""Load text files and map each row, until the result is on disk. The files are in a folder or a distant bucket."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import engines, floors
from benchmarks.case import Case, Contender, Place, Run, digest_of
from benchmarks.engines import CPUS
from benchmarks.maps import count_all, count_words_in_batch, daft_count_words, daft_count_words_in_batch

CHECKED = ("words", "label")


def _as_glob(place: Place) -> Place:
    """Each library lists the folder itself."""
    folder, name = os.path.split(place.files[0])
    return place._replace(files=[f"{folder}/*{os.path.splitext(name)[1]}"])


def oncemap(kind: str, executor: str, place: Place) -> Run:
    load = engines.oncemap_loader(_as_glob(place), executor, kind=kind)

    def run() -> Callable[[], str]:
        result = load().map(count_words_in_batch, batched=True)
        return lambda: digest_of(result.to_arrow(), CHECKED)

    return run


def datasets(kind: str, num_proc: int | None, place: Place) -> Run:
    load = engines.datasets_loader(_as_glob(place), num_proc, kind)

    def run() -> Callable[[], str]:
        result = load().map(count_words_in_batch, batched=True, num_proc=num_proc)
        return lambda: digest_of(engines.datasets_table(result), CHECKED)

    return run


def ray_data(kind: str, place: Place) -> Run:
    data = engines.started_ray_data()

    def run() -> Callable[[], str]:
        source = getattr(data, f"read_{kind}")(os.path.dirname(place.files[0]))
        read = engines.written(source.map_batches(lambda b: b | count_words_in_batch(b), batch_size=1000), place)
        return lambda: digest_of(read(), CHECKED)

    return run


def with_daft(kind: str, transform: Any, use_process: bool, place: Place) -> Run:
    daft = engines.started_daft()

    def run() -> Callable[[], str]:
        source = getattr(daft, f"read_{kind}")(_as_glob(place).files[0])
        read = engines.written(transform(daft, source, use_process), place)
        return lambda: digest_of(read(), CHECKED)

    return run


def contenders(kind: str) -> dict[str, Contender]:
    return {
        "oncemap: Ray": partial(oncemap, kind, "ray"),
        "oncemap: default": partial(oncemap, kind, "auto"),
        "datasets: 1 process": partial(datasets, kind, None),
        f"datasets: {CPUS} processes": partial(datasets, kind, CPUS),
        "Ray Data": partial(ray_data, kind),
        "Daft: batches": partial(with_daft, kind, daft_count_words_in_batch, False),
        "Daft: processes": partial(with_daft, kind, daft_count_words, True),
        **floors.of_each_file(partial(floors.text_column, kind, "text", count_all)),
    }


CASES = [
    Case(name + ", bucket" * in_bucket, input, 2, contenders(kind), in_bucket=in_bucket)
    for in_bucket in (False, True)
    for name, input, kind in [
        ("load JSON Lines", "json_lines", "json"),
        ("load CSV", "csv", "csv"),
        ("load 10,000 files", "small_files", "json"),
    ]
]
