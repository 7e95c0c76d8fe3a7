"""The cached step that turns listed files into blocks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import itemgetter

import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.storage import public_url
from oncemap.cache.store import Cache
from oncemap.cluster.choose import Placement
from oncemap.cluster.progress import Progress
from oncemap.cluster.simple import SimpleJob, run_all, run_in_order
from oncemap.combine import concatenate
from oncemap.plan.node import Made, Node, Op, Stream
from oncemap.settings import Settings
from oncemap.sources.format import Format, Found, Portion, Scan, Source, is_intact
from oncemap.sources.memory import from_found
from oncemap.stats import StepStats
from oncemap.steps.history import History, Run


def _scan_once(format: Format, cache: Cache, portion: Portion) -> tuple[Scan, bool]:
    key = key_of(format.name, portion.source.file.identity, portion.start, portion.stop)
    scan = cache.get_record("sources", key, Scan)
    if scan is not None and is_intact(scan, cache):
        return scan, True
    scan, is_reused = format.scan(portion, cache)
    cache.put_record("sources", key, scan)
    return scan, is_reused


@dataclass(frozen=True)
class ScanOp(Op):
    format: Format
    sources: Sequence[Source]
    patterns: Sequence[str]  # that the sources were listed by
    settings: Settings
    num_proc: int | None

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        began, cache = time.perf_counter(), self.settings.cache
        portions = self._portions()
        stats = StepStats(f"load({self.format.name})", 0, len(portions), len(portions), 0, 0, 0, None)
        key = key_of(self.format.name, [source.file.identity for source in self.sources])
        scans = None if repairing else cache.get_record("steps", key, list[Scan])
        if scans is None:
            scans, stats = self._scan(portions, stats)
            cache.put_record("steps", key, scans)
        content = self._content(list(self._found(iter(scans))))
        stats = replace(stats, rows=content.num_rows, seconds=time.perf_counter() - began)
        return Made(content, [stored for scan in scans for stored in scan.objects()], stats)

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        self.settings.cache.prepare()
        results = run_in_order(self._job(), self._portions(), self._placement())
        found = self._found(scan for scan, _ in results)
        yield (part := self._content(list(islice(found, 1))))
        for each in found:
            # The columns of earlier blocks stay, so that only those that first appear late are ever missing.
            earlier = part.with_blocks([], pa.schema([(name, pa.null()) for name in part.kinds]))
            part = self._content([each])
            yield (part := part if part.kinds.keys() >= earlier.kinds.keys() else concatenate([earlier, part]))

    def _portions(self) -> list[Portion]:
        return [portion for source in self.sources for portion in self.format.portions(source)]

    def _found(self, scans: Iterator[Scan]) -> Iterator[tuple[Source, Found]]:
        for source in self.sources:
            for found in self.format.blocks(source, islice(scans, len(self.format.portions(source)))):
                yield source, found

    def _content(self, found: Sequence[tuple[Source, Found]]) -> BlockList:
        files = list(dict.fromkeys(source.file for source, _ in found))
        return from_found([(public_url(source.file.url), each) for source, each in found], self.settings.cache, files)

    def _job(self) -> SimpleJob:
        cache = self.settings.cache
        is_remote = cache.is_remote or any(source.storage.is_remote for source in self.sources)
        return SimpleJob(partial(_scan_once, self.format, cache), is_remote, cache.check_shared)

    def _placement(self) -> Placement:
        return Placement(self.settings.executor, self.settings.address, self.num_proc)

    def _scan(self, portions: list[Portion], stats: StepStats) -> tuple[list[Scan], StepStats]:
        settings = self.settings
        settings.cache.prepare()
        name = (stats.name, [public_url(pattern) for pattern in self.patterns])
        history = History(settings.cache, name, Run.of({}, {}, [source.file for source in self.sources]))
        history.record()
        results, executor = run_all(
            self._job(),
            portions,
            self._placement(),
            Progress(stats.name, sum(portion.weight for portion in portions), self.format.unit, settings.progress),
            is_reused=itemgetter(1),
        )
        scans, fresh = [scan for scan, _ in results], [scan for scan, is_reused in results if not is_reused]
        return scans, replace(
            stats,
            blocks_reused=len(portions) - len(fresh),
            rows_computed=sum(block.num_rows for scan in fresh for block in scan.parsed),
            bytes_written=sum(stored.nbytes for scan in fresh for stored in scan.objects()),
            executor=executor,
            reason=history.reason(),
        )
