"""One shuffled epoch of batches. Each library has loaded the data in its own form before the clock starts."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import engines, floors
from benchmarks.case import Case, Contender, Place, Run, digest_values
from benchmarks.engines import CPUS

TEXT_BATCH, TOKEN_BATCH = 256, 64


def consume_text(batches: Iterable[Any]) -> Callable[[], str]:
    ids, characters = [], 0
    for batch in batches:
        ids += batch["id"]
        characters += sum(map(len, batch["text"]))
    return lambda: digest_values([sorted(ids), characters, ids != sorted(ids)])


def consume_tokens(batches: Iterable[Any]) -> Callable[[], str]:
    seen = [(np.array(batch["id"]), batch["input_ids"][:, -1].copy()) for batch in batches]

    def check() -> str:
        ids, tokens = (np.concatenate(each).tolist() for each in zip(*seen, strict=True))
        return digest_values([sorted(zip(ids, tokens, strict=True)), ids != sorted(ids)])

    return check


def oncemap_text(through_loader: bool, place: Place) -> Run:
    ds = engines.oncemap_loader(place, "auto")().flatten_indices()
    if through_loader:
        return lambda: consume_text(ds.loader(TEXT_BATCH, shuffle=True))
    return lambda: consume_text(ds.shuffle(seed=0).iter(TEXT_BATCH))


def datasets_text(shards: int | None, place: Place) -> Run:
    ds = engines.datasets_loader(place, CPUS)()
    if shards:
        return lambda: consume_text(ds.to_iterable_dataset(shards).shuffle(seed=0, buffer_size=10_000).iter(TEXT_BATCH))
    return lambda: consume_text(ds.shuffle(seed=0).iter(TEXT_BATCH))


def oncemap_tokens(is_cached: bool, through_loader: bool, place: Place) -> Run:
    ds = engines.oncemap_loader(place, "auto")().with_format("numpy", dtype=None)
    ds = ds.flatten_indices() if is_cached else ds
    if through_loader:
        return lambda: consume_tokens(ds.loader(TOKEN_BATCH, shuffle=True))
    return lambda: consume_tokens(ds.shuffle(seed=0).iter(TOKEN_BATCH))


def as_arrays(table: pa.Table) -> dict[str, Any]:
    tokens = table["input_ids"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return {"id": table["id"].to_numpy(), "input_ids": tokens}


def datasets_tokens(through_arrow: bool, place: Place) -> Run:
    ds = engines.datasets_loader(place, CPUS)()
    if through_arrow:
        return lambda: consume_tokens(map(as_arrays, ds.with_format("arrow").shuffle(seed=0).iter(TOKEN_BATCH)))
    return lambda: consume_tokens(ds.with_format("numpy").shuffle(seed=0).iter(TOKEN_BATCH))


class Rows:
    """Grain's quickest source: arrays in memory."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self._ids, self._tokens = arrays["id"], arrays["input_ids"]

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, at: int) -> dict[str, Any]:
        return {"id": self._ids[at], "input_ids": self._tokens[at]}


def grain_tokens(threads: int, place: Place) -> Run:
    grain, rows = import_module("grain"), Rows(as_arrays(import_module("pyarrow.parquet").read_table(place.files)))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=16 * threads)
    batches = grain.MapDataset.source(rows).shuffle(seed=0).batch(TOKEN_BATCH)
    return lambda: consume_tokens(batches.to_iter_dataset(options))


def bare_tokens(place: Place) -> Run:
    arrays = as_arrays(import_module("pyarrow.parquet").read_table(place.files))

    def run() -> Callable[[], str]:
        order = np.random.default_rng(0).permutation(len(arrays["id"]))
        picks = (order[start : start + TOKEN_BATCH] for start in range(0, len(order), TOKEN_BATCH))
        return consume_tokens({name: values[rows] for name, values in arrays.items()} for rows in picks)

    return run


def ray_data_tokens(buffer_rows: int | None, place: Place) -> Run:
    ds = (
        engines.started_ray_data()
        .read_parquet(place.files)
        .map_batches(as_arrays, batch_format="pyarrow")
        .materialize()
    )
    if buffer_rows is None:
        return lambda: consume_tokens(ds.random_shuffle(seed=0).iter_batches(batch_size=TOKEN_BATCH))
    options = {"batch_size": TOKEN_BATCH, "local_shuffle_buffer_size": buffer_rows, "local_shuffle_seed": 0}
    return lambda: consume_tokens(ds.randomize_block_order(seed=0).iter_batches(**options))


TEXT: dict[str, Contender] = {
    "oncemap: loader": partial(oncemap_text, True),
    "oncemap: iter": partial(oncemap_text, False),
    "datasets: iter": partial(datasets_text, None),
    "datasets: stream, with a buffer": partial(datasets_text, 64),
}
TOKENS: dict[str, Contender] = {
    "oncemap: loader": partial(oncemap_tokens, True, True),
    "oncemap: iter": partial(oncemap_tokens, True, False),
    "oncemap: loader, from Parquet": partial(oncemap_tokens, False, True),
    "datasets: NumPy": partial(datasets_tokens, False),
    "datasets: Arrow": partial(datasets_tokens, True),
    "Grain: no threads": partial(grain_tokens, 0),
    f"Grain: {CPUS} threads": partial(grain_tokens, CPUS),
    "Ray Data: whole shuffle": partial(ray_data_tokens, None),
    "Ray Data: with a buffer": partial(ray_data_tokens, 10_000),
    floors.NAME: bare_tokens,
}
CASES = [
    Case("shuffled text batches", "two_million", 5, TEXT),
    Case("shuffled token batches", "tokens", 2, TOKENS),
]
