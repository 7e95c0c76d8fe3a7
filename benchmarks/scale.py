"""Very many blocks, many workers, and more data than memory. Run as a module."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import oncemap
from oncemap.cache.inventory import Inventory
from oncemap.cache.store import Cache

BLOCK_ROWS, FILE_BLOCKS = 16_000, 1000
NODES, WORKERS_PER_NODE, BLOCKS_PER_WORKER, ROWS_PER_BLOCK, SLEEP_SECONDS = 4, 16, 10, 20, 0.2


def write_blocks(folder: Path, count: int) -> None:
    """Every block has the same values, so that the workers have little to do but to look each one up."""
    zeros = np.zeros(BLOCK_ROWS, np.int8)
    # The noise takes a file over 1 MiB. A smaller one would be read as part of a group.
    table = pa.table({"id": zeros, "label": zeros, "noise": np.random.default_rng(0).random(BLOCK_ROWS) < 0.5})
    with pq.ParquetWriter(folder / "0.parquet", table.schema) as writer:
        for _ in range(FILE_BLOCKS):
            writer.write_table(table)
    for number in range(1, count // FILE_BLOCKS):
        os.link(folder / "0.parquet", folder / f"{number}.parquet")


def open_and_map(folder: Path) -> None:
    oncemap.configure(cache=folder / "cache", executor="ray", progress=False)
    began, cpu = time.perf_counter(), time.process_time()
    ds = oncemap.load_dataset("parquet", data_files=f"{folder}/*.parquet", split="train")
    ds = ds.map(lambda batch: {"more": [label + 1 for label in batch["label"]]}, batched=True)
    assert ds[len(ds) // 2]["more"] == 1
    figures = time.perf_counter() - began, time.process_time() - cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([len(ds), *figures]))


def many_blocks(folder: Path, count: int) -> None:
    write_blocks(folder, count)
    print(
        "| Blocks | Rows | Cache | Seconds | Driver's CPU, ms a block | Driver's peak, MB |\n|--:|--:|---|--:|--:|--:|"
    )
    for state in ("cold", "warm", "one file added"):
        if state == "one file added":
            # Another link would change the stamp of all.
            shutil.copy(folder / "0.parquet", folder / "new.parquet")
        code = f"from benchmarks.scale import *; open_and_map(Path({str(folder)!r}))"
        rows, seconds, cpu, peak = json.loads(subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1])
        print(
            f"| {count:,} | {rows:,} | {state} | {seconds:.1f} | {cpu / count * 1e3:.3f} | {peak / 1e3:.0f} |",
            flush=True,
        )


def sleeper(slow_block: int) -> Callable[[Any], Any]:
    def sleep(row: Any) -> Any:
        time.sleep(SLEEP_SECONDS * (10 if row["n"] // ROWS_PER_BLOCK == slow_block else 1))
        return {"slept": True}

    return sleep


def many_workers(folder: Path) -> None:
    # Otherwise Ray writes a token to the home directory.
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(16).hex())
    import ray
    from ray.cluster_utils import Cluster

    cluster, workers = Cluster(), NODES * WORKERS_PER_NODE
    blocks = workers * BLOCKS_PER_WORKER
    try:
        for _ in range(NODES):
            cluster.add_node(num_cpus=WORKERS_PER_NODE, object_store_memory=100 << 20, include_dashboard=False)
        oncemap.configure(cache=folder, address=cluster.address, progress=False)
        parts = np.arange(blocks * ROWS_PER_BLOCK).reshape(blocks, -1)
        ds = oncemap.concatenate_datasets([oncemap.Dataset.from_dict({"n": part}) for part in parts])
        # The workers' processes start, which on a real cluster they would do on cores of their own.
        ds.map(sleeper(-2))
        print(
            "| Workers | Slow block | Ideal seconds | Seconds | Efficiency | Tasks | Driver's CPU, ms a task |\n"
            "|--:|---|--:|--:|--:|--:|--:|"
        )
        for name, slow_block in {"none": -1, "in the middle": blocks // 2, "the last": blocks - 1}.items():
            began, cpu = time.perf_counter(), time.process_time()
            ds.map(sleeper(slow_block))
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
            tasks = len(list(Inventory(Cache(folder)).notes.values())[-1].spans)
            ideal = (blocks + 9 * (slow_block >= 0)) * ROWS_PER_BLOCK * SLEEP_SECONDS / workers
            figures = f"{ideal:.1f} | {seconds:.1f} | {ideal / seconds:.0%} | {tasks:,} | {cpu / tasks * 1e3:.1f}"
            print(f"| {workers} | {name} | {figures} |", flush=True)
    finally:
        ray.shutdown()
        cluster.shutdown()


def much_data(folder: Path, gigabytes: int) -> None:
    """To be run with less memory than that. The text is random, so it is as large in every format."""
    rows = gigabytes * 1_000_000
    with open(folder / "data.jsonl", "w") as file:
        file.writelines(f'{{"n": {n}, "text": "{os.urandom(490).hex()}"}}\n' for n in range(rows))
    oncemap.configure(cache=folder / "cache", progress=False)
    os.environ["XDG_CACHE_HOME"] = str(folder)
    stages: dict[str, Callable[[Any], Any]] = {
        "load": lambda _: oncemap.load_dataset(folder / "data.jsonl", split="train"),
        "map": lambda ds: ds.map(lambda row: {"text": row["text"].upper()}),
        "filter, drop duplicates": lambda ds: ds.filter(lambda row: row["n"] % 100).drop_duplicates("text"),
        "write Parquet": lambda ds: ds.write_parquet(folder / "out") and oncemap.load_dataset(folder / "out")["train"],
        "a shuffled epoch": lambda ds: sum(
            len(batch["text"]) for batch in ds.loader(256, shuffle=True, shuffle_blocks=8)
        ),
    }
    result = None
    print("| Stage | Seconds |\n|---|--:|")
    for name, stage in stages.items():
        began = time.perf_counter()
        result = stage(result)
        print(f"| {name} | {time.perf_counter() - began:.0f} |", flush=True)
    assert result == rows - rows // 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["blocks", "workers", "data"])
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--gigabytes", type=int, default=4)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as scratch:
        if options.which == "blocks":
            many_blocks(Path(scratch), options.blocks)
        elif options.which == "data":
            much_data(Path(scratch), options.gigabytes)
        else:
            many_workers(Path(scratch))


if __name__ == "__main__":
    main()
