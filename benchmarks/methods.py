"""Each method beside its namesake in `datasets` or Grain, on a dataset that is loaded already. Run as a module.

Both run in this process, with default settings and an empty cache for each call. Their results must agree.
`datasets` decodes Parquet when it loads, and oncemap when it first reads, so both are read once beforehand. The
first line of the table times that.
"""

import argparse
import gc
import itertools
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import datasets
import grain
import numpy as np

import oncemap
from benchmarks.data import Inputs
from benchmarks.results import Measured, Result, save

ROWS_READ = 2000
MAX_ROUNDS, ROUNDS_SECONDS = 15, 4.0
SIZES = {"small": ("small", 1000), "large": ("two_million", 50_000)}  # the input of rows, and the number of elements
Run = Callable[[], tuple[float, Any]]


def spread(ds: Any) -> list[int]:
    return list(np.random.default_rng(0).integers(len(ds), size=ROWS_READ).tolist())


METHODS: dict[str, Callable[[Any, Any, Path], Any]] = {
    "select": lambda lib, ds, out: ds.select(np.arange(len(ds))[::-3]),
    "select a range": lambda lib, ds, out: ds.select(range(10, 900)),
    "shuffle": lambda lib, ds, out: ds.shuffle(seed=1),
    "sort": lambda lib, ds, out: ds.sort("label"),
    "shard": lambda lib, ds, out: ds.shard(3, 1),
    "shard, strided": lambda lib, ds, out: ds.shard(3, 1, contiguous=False),
    "take, skip": lambda lib, ds, out: ds.skip(10).take(500),
    "repeat": lambda lib, ds, out: ds.repeat(3),
    "train_test_split": lambda lib, ds, out: ds.train_test_split(seed=1)["test"],
    "unique": lambda lib, ds, out: ds.unique("label"),
    "add_column": lambda lib, ds, out: ds.add_column("new", np.arange(len(ds))),
    "add_item": lambda lib, ds, out: ds.add_item({"id": 1, "text": "", "label": 0}),
    "remove_columns": lambda lib, ds, out: ds.remove_columns("text"),
    "rename_column": lambda lib, ds, out: ds.rename_column("text", "body"),
    "select_columns": lambda lib, ds, out: ds.select_columns("text"),
    "flatten": lambda lib, ds, out: ds.flatten(),
    "cast_column": lambda lib, ds, out: ds.cast_column("label", lib.Value("int8")),
    "class_encode_column": lambda lib, ds, out: ds.class_encode_column("label"),
    "batch": lambda lib, ds, out: ds.batch(100),
    "concatenate_datasets": lambda lib, ds, out: lib.concatenate_datasets([ds, ds]),
    "interleave_datasets": lambda lib, ds, out: lib.interleave_datasets([ds, ds], [0.5, 0.5], seed=1),
    "shuffle, flatten_indices": lambda lib, ds, out: ds.shuffle(seed=2).flatten_indices(),
    "filter": lambda lib, ds, out: ds.filter(lambda row: row["label"] > 1),
    "batched map": lambda lib, ds, out: ds.map(lambda batch: {"size": list(map(len, batch["text"]))}, batched=True),
    "one row": lambda lib, ds, out: ds[len(ds) // 2],
    "rows in random order": lambda lib, ds, out: [ds[at] for at in spread(ds)],
    "a list of rows": lambda lib, ds, out: ds[spread(ds)],
    "a column": lambda lib, ds, out: ds["label"][:],
    "iterate": lambda lib, ds, out: sum(row["label"] for row in itertools.islice(ds, 200_000)),
    "iter": lambda lib, ds, out: sum(batch["label"][0] for batch in ds.iter(256)),
    "iter as NumPy": lambda lib, ds, out: sum(int(b["id"][0]) for b in ds.with_format("numpy", "id").iter(256)),
    "to_list": lambda lib, ds, out: ds.to_list()[-1],
    "to_dict": lambda lib, ds, out: ds.to_dict()["id"][-1],
    "to_pandas": lambda lib, ds, out: ds.to_pandas().shape,
    "to_parquet": lambda lib, ds, out: ds.to_parquet(out / "out") > 0,
    "to_json": lambda lib, ds, out: ds.to_json(out / "out") > 0,
    "to_csv": lambda lib, ds, out: ds.to_csv(out / "out") > 0,
    "from_dict": lambda lib, ds, out: lib.Dataset.from_dict({"n": list(range(len(ds))), "s": ["text"] * len(ds)}),
}


def from_grain(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda ds: method(ds).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def first_fit(ds: Any) -> Any:
    return grain.experimental.FirstFitPackIterDataset(
        ds, length_struct={"ids": 128}, num_packing_bins=256, shuffle_bins=False
    )


class Twice(grain.experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, element: Any) -> Any:
        return [element, element]


# For oncemap and for Grain. Each result is read to its end.
ELEMENT_METHODS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "map_with_index": (
        lambda ds: ds.map_with_index(lambda at, x: at),
        from_grain(lambda ds: ds.map_with_index(lambda at, x: at)),
    ),
    "random_map": (
        lambda ds: ds.random_map(lambda x, rng: rng.random(), seed=1),
        from_grain(lambda ds: ds.random_map(lambda x, rng: rng.random(), seed=1)),
    ),
    "flat_map": (
        lambda ds: ds.flat_map(Twice()),
        from_grain(lambda ds: grain.experimental.FlatMapMapDataset(ds, Twice())),
    ),
    "zip": (lambda ds: ds.zip(ds), from_grain(lambda ds: grain.experimental.ZipMapDataset([ds, ds]))),
    "mix": (lambda ds: ds.mix([ds, ds], [1, 1]), from_grain(lambda ds: grain.MapDataset.mix([ds, ds], [1, 1]))),
    "padded_batch": (
        lambda ds: ds.padded_batch(50, {"ids": [64]}),
        from_grain(lambda ds: ds.map(lambda x: {"ids": np.pad(x["ids"], (0, 64 - len(x["ids"])))}).batch(50)),
    ),
    "pack, first fit": (
        lambda ds: ds.pack(128, strategy="first_fit"),
        lambda ds: first_fit(from_grain(lambda ds: ds)(ds)),
    ),
    "pack, concatenate": (
        lambda ds: ds.pack(128),
        lambda ds: grain.experimental.ConcatThenSplitIterDataset(
            from_grain(lambda ds: ds)(ds), length_struct={"ids": 128}
        ),
    ),
}


def element_methods(size: str, count: int, options: argparse.Namespace) -> None:
    elements = [{"ids": np.arange(length)} for length in np.random.default_rng(0).integers(1, 64, count)]

    def run(library: Any, method: Callable[[Any], Any]) -> tuple[float, Any]:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            oncemap.configure(cache=scratch)
            ds, began = library.source(elements), time.perf_counter()
            result = list(method(ds))
            return time.perf_counter() - began, (
                len(result),
                json.dumps(result[-1], default=np.ndarray.tolist, sort_keys=True),
            )

    for name, methods in ELEMENT_METHODS.items():
        if name in (options.methods or [name]):
            runs = map(partial, [run] * 2, (oncemap.Dataset, grain.MapDataset), methods)
            compare(name, size, "Grain", *runs, options.folder)


def compare(method: str, size: str, peer: str, ours: Run, theirs: Run, folder: Path) -> None:
    (own_seconds, found), (peer_seconds, expected) = best_of(ours, theirs)
    if found != expected:
        raise SystemExit(f"The results of {method} differ.")
    report(method, size, peer, own_seconds, peer_seconds, folder)


def sample(result: Any) -> Any:
    is_dataset = hasattr(result, "features")
    return (len(result), result[[0, len(result) // 2, len(result) - 1]]) if is_dataset else result


def timed(library: Any, load: Callable[[], Any], method: Any, folder: Path) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        oncemap.configure(cache=scratch)
        ds, out = load(), Path(scratch)
        ds.with_format("arrow")[:]
        gc.collect()
        began = time.perf_counter()
        result = method(library, ds, out)
        seconds, found = time.perf_counter() - began, sample(result)
    if library is datasets:
        ds.cleanup_cache_files()
    return seconds, found


def best_of(*runs: Run) -> list[tuple[float, Any]]:
    """They take turns, and at least twice, since whichever first touches fresh memory pays for that."""
    rounds: list[list[tuple[float, Any]]] = []
    began = time.perf_counter()
    while len(rounds) < 2 or (len(rounds) < MAX_ROUNDS and time.perf_counter() - began < ROUNDS_SECONDS):
        rounds.append([run() for run in runs])
    return [min(results, key=itemgetter(0)) for results in zip(*rounds, strict=True)]


def report(method: str, size: str, peer: str, ours: float, theirs: float, folder: Path) -> None:
    save(folder, Measured(f"method: {method} @ {size}", 2, False, {"oncemap": Result(ours), peer: Result(theirs)}))
    print(f"| {method} | {size} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.1f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES))
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    datasets.disable_progress_bars()
    oncemap.configure(progress=False)
    print("| Method | Size | oncemap, ms | Peer, ms | Peer / oncemap |\n|---|---|--:|--:|--:|")
    for size in options.sizes:
        name, num_elements = SIZES[size]
        files = f"{Inputs(options.folder, options.text, 1.0).folder_of(name)}/*.parquet"
        with tempfile.TemporaryDirectory(dir=options.folder) as kept:
            oncemap.configure(cache=kept)
            seconds = []
            for library in (oncemap, datasets):
                library.Dataset.from_dict({"n": [1]}).to_parquet(f"{kept}/{library.__name__}.parquet")
                began = time.perf_counter()
                theirs = library.load_dataset("parquet", data_files=files, split="train", cache_dir=kept)
                theirs.with_format("arrow")[:]
                seconds.append(time.perf_counter() - began)
            report("load and read", size, "datasets", *seconds, options.folder)
            loaders = {oncemap: lambda: oncemap.Dataset.from_parquet(files), datasets: lambda: theirs}  # noqa: B023
            for method in (each for each in METHODS if each in (options.methods or [each])):
                runs = (partial(timed, *each, METHODS[method], options.folder) for each in loaders.items())
                compare(method, size, "datasets", *runs, options.folder)
        element_methods(size, num_elements, options)


if __name__ == "__main__":
    main()
