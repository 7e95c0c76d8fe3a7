"""Rows from a generator function, cached like a step's results."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.inputs import Entry
from oncemap.cache.store import Cache
from oncemap.cluster.failure import Failure
from oncemap.cluster.progress import Progress
from oncemap.cluster.simple import SimpleJob, run_all
from oncemap.cluster.work import Placement
from oncemap.plan.node import Made, Node, Op, Stream
from oncemap.settings import Settings
from oncemap.sources.format import Parsed, Scan, is_intact
from oncemap.sources.memory import rows_to_columns, to_arrays
from oncemap.sources.storing import from_parsed, store_block
from oncemap.stats import StepStats
from oncemap.steps.function import ShippedFunction, StudiedFunction
from oncemap.steps.ledger import Ledger

_RUN_ROWS = 1000
_BLOCK_RUNS = 64
_BLOCK_BYTES = 32 << 20


class _Shard(NamedTuple):
    key: str
    function: ShippedFunction
    weight: int = 1
    nbytes: int = 1 << 30  # one at a time


def shards_of(keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """As in `datasets`, lists among the keywords may be split, so that the parts can run in parallel."""
    lengths = {name: len(value) for name, value in keywords.items() if isinstance(value, list)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The lists in gen_kwargs are split together, so they must be equally long; got {lengths}.")
    count = max(lengths.values(), default=1)
    return [{**keywords, **{name: keywords[name][at : at + 1] for name in lengths}} for at in range(count)]


def _blocks(function: Any, cache: Cache | None, max_runs: int) -> Iterator[Parsed]:
    rows, runs, size, count = iter(function()), [], 0, 1
    while run := list(islice(rows, count)):
        runs.append((len(run), to_arrays(rows_to_columns(run))))
        nbytes = sum(array.nbytes for array in runs[-1][1].values())
        size += nbytes
        total = sum(length for length, _ in runs)
        # Runs grow while rows are small, and end on whole thousands.
        count = max(1, min(8 * count, _RUN_ROWS - total % _RUN_ROWS, len(run) * _BLOCK_BYTES // 4 // (nbytes + 1)))
        if size >= _BLOCK_BYTES or total >= max_runs * _RUN_ROWS:
            yield store_block(runs, cache)
            runs, size = [], 0
    if runs:
        yield store_block(runs, cache)


def _run_shard(settings: Settings, is_stored: bool, shard: _Shard) -> list[Parsed] | Failure:
    cache = settings.cache
    entry: Entry[list[Parsed]] = Entry(cache, "steps", shard.key, list[Parsed])
    with cache.turn_at(shard.key) if is_stored else nullcontext():
        # Another job may have done it meanwhile.
        if is_stored and (found := entry.recall(partial(_are_there, cache))):
            return found.value
        loaded = shard.function.load()
        sandbox = loaded.sandbox
        try:
            with sandbox.installed(), sandbox.watcher.watching(), settings.inside_a_function():
                blocks = list(_blocks(loaded.call, cache if is_stored else None, _BLOCK_RUNS))
        except Exception as error:
            return Failure.of(error, sandbox.classes)
        if is_stored:
            entry.remember(blocks, sandbox.watcher.take_inputs())
    return blocks


def _are_there(cache: Cache, blocks: list[Parsed]) -> bool:
    return is_intact(Scan(tuple(blocks)), cache)


@dataclass(frozen=True)
class GeneratorOp(Op):
    functions: Sequence[StudiedFunction]  # one for each shard
    settings: Settings
    num_proc: int | None
    is_stored: bool

    is_user_code = True

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        began, settings = time.perf_counter(), self.settings
        results = [self._recall(function, repairing) if self.is_stored else None for function in self.functions]
        missing = [at for at, blocks in enumerate(results) if blocks is None]
        name = f"from_generator({self.functions[0].name if self.functions else ''})"
        keys = list(map(self._key, self.functions))
        ledger = Ledger(
            settings.cache if self.is_stored else None, keys[0] if len(keys) == 1 else key_of(keys), name, ()
        )
        with ledger.running() if missing else nullcontext():
            self._generate(results, missing, ledger)
        blocks = [block for each in results for block in each or ()]
        fresh = [block for at in missing for block in results[at] or ()]
        content = from_parsed(blocks, settings.cache)
        stats = StepStats(
            name,
            content.num_rows,
            len(results),
            len(results) - len(missing),
            sum(block.num_rows for block in fresh),
            sum(stored.nbytes for block in fresh for stored in block.objects()),
            time.perf_counter() - began,
            ledger.scheduler.executor_name if ledger.scheduler else None,
        )
        objects = [stored for block in blocks for stored in block.objects()]
        ledger.finish(stats, objects if len(keys) > 1 else ())
        return Made(content, objects, stats, key=ledger.key)

    def _generate(self, results: list[list[Parsed] | None], missing: list[int], ledger: Ledger) -> None:
        settings = self.settings
        if missing:
            if self.is_stored:
                settings.cache.prepare()
            shipped = [self.functions[at].ship(False) for at in missing]
            shards = [_Shard(self._key(self.functions[at]), each[0]) for at, each in zip(missing, shipped, strict=True)]
            check = settings.cache.check_shared if self.is_stored else None
            outcomes, ledger.scheduler = run_all(
                SimpleJob(partial(_run_shard, settings, self.is_stored), False, check),
                shards,
                Placement(settings.executor, settings.address, self.num_proc, self.functions[0].words),
                Progress("from_generator", len(shards), " shards", settings.progress),
            )
            for at, outcome, (_, classes) in zip(missing, outcomes, shipped, strict=True):
                if isinstance(outcome, Failure):
                    raise outcome.rebuild(classes)
                results[at] = outcome

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        """It may be endless, so it runs here and is not stored."""
        yield BlockList(pa.schema([]), [])
        for studied in self.functions:
            for block in _blocks(studied.ship(False)[0].load().call, None, 1):
                yield from_parsed([block], self.settings.cache)

    def _key(self, function: StudiedFunction) -> str:
        return key_of("from_generator", function.key)

    def _recall(self, function: StudiedFunction, checks_objects: bool) -> list[Parsed] | None:
        cache = self.settings.cache
        found = Entry[list[Parsed]](cache, "steps", self._key(function), list[Parsed]).recall(
            lambda blocks: not checks_objects or _are_there(cache, blocks)
        )
        return found.value if found else None
