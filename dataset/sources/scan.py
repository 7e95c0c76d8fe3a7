"""The cached step that turns listed files into blocks."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any, cast

import pyarrow as pa

from oncemap import paging
from oncemap.cache.digest import key_of
from oncemap.cache.pages import Page, Paged
from oncemap.cache.storage import FileVersion, public_url
from oncemap.cache.storage.requests import overlapping
from oncemap.cache.store import Cache
from oncemap.cluster.progress import Progress
from oncemap.cluster.simple import Later, SimpleJob, has_threads_to_spare, run_all, run_in_order
from oncemap.cluster.task import NETWORK_THREADS
from oncemap.cluster.work import Placement
from oncemap.combine import concatenate
from oncemap.plan.node import Made, Node, Op, Stream
from oncemap.refs import Object
from oncemap.settings import Settings
from oncemap.skipped import SetAside
from oncemap.sources.format import FileFormat, Found, Portion, Scan, is_intact
from oncemap.sources.groups import MANY_FILES, SMALL_BYTES, in_groups
from oncemap.sources.listing import Listing
from oncemap.sources.settling import Settler
from oncemap.sources.survey import Survey, Surveyed
from oncemap.stats import StepStats
from oncemap.steps.forerunners import Forerunners
from oncemap.steps.history import History, Run
from oncemap.steps.ledger import Ledger

Manifest = list[Scan] | Survey


@dataclass(frozen=True)
class _Objects:
    scans: Iterable[Scan]
    pages: Sequence[Page] = ()

    def __iter__(self) -> Iterator[Object | Page]:
        return chain(self.pages, (stored for scan in self.scans for stored in scan.objects()))


def _key_of_portion(format: FileFormat, portion: Portion) -> str:
    identities = [source.file.identity for source in portion.sources]
    known_begin = () if portion.begin is None else (portion.begin,)
    return key_of(format.key, *identities, portion.start, portion.stop, *known_begin)


def _scan_once(format: FileFormat, cache: Cache, portion: Portion) -> tuple[Scan, bool] | Later:
    # A footer is read in less time than a lease takes, and as quickly as a record in a bucket.
    is_footer = portion.stop == portion.start
    if is_footer and cache.storage.is_remote:
        return format.scan(portion, cache)
    key = _key_of_portion(format, portion)

    def recall() -> Scan | None:
        scan = cache.get_record("sources", key, Scan)
        return scan if is_intact(scan, cache) else None

    if scan := recall():
        return scan, True
    lease = cache.lease(key)
    is_leased = not is_footer and portion.begin is None
    if is_leased and not lease.acquire():
        return Later()
    try:
        if is_leased and (scan := recall()):
            return scan, True
        with overlapping():
            scan, is_reused = format.scan(portion, cache)
            cache.put_record("sources", key, scan)
    finally:
        lease.release()
    return scan, is_reused


@dataclass(frozen=True)
class ScanOp(Op):
    format: FileFormat
    listing: Listing
    settings: Settings
    num_proc: int | None
    siblings: Sequence["ScanOp"] = ()  # other splits, which are to have the same types
    _streamed: list[SetAside] = field(default_factory=list)

    @property
    def _name(self) -> str:
        return f"load({self.format.name})"

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        began = time.perf_counter()
        scans, stats, ledger = self._scanned(repairing)
        settler = Settler(self._name, self.format, self.listing, self.settings.cache)
        for sibling in self.siblings:
            settler.learn(sibling._found_in_all)
        if isinstance(scans, Survey):
            surveyed = self._surveyed(scans)
            found, objects = surveyed.representatives(), _Objects(surveyed.scans, scans.pages)
            content = surveyed.content(settler, settler.content(found), self._key)
        else:
            found, objects = list(self._found(iter(scans))), _Objects(scans)
            content = settler.content(found)
        skipped = [each.skipped for each in found if each.skipped]
        seconds, count = time.perf_counter() - began, sum(map(len, skipped))
        stats = replace(stats, rows=content.num_rows, seconds=seconds, rows_skipped=count)
        ledger.finish(stats)
        return Made(content, objects, stats, skipped, self._key)

    @cached_property
    def _found_in_all(self) -> list[Found]:
        scans, stats, ledger = self._scanned(repairing=False)
        if isinstance(scans, Survey):
            found, rows = self._surveyed(scans).representatives(), self._surveyed(scans).num_rows
        else:
            found = list(self._found(iter(scans)))
            rows = sum(each.block.num_rows for each in found if each.block)
        ledger.finish(replace(stats, rows=rows))
        return found

    def _surveyed(self, survey: Survey) -> Surveyed:
        return Surveyed(survey, self.format, self._parts, self.settings.cache)

    def _scanned(self, repairing: bool) -> tuple[Manifest, StepStats, Ledger]:
        cache = self.settings.cache
        portions = self._portions()
        stats = StepStats(self._name, 0, len(portions), len(portions), 0, 0, 0, None)
        key = self._key
        scans = None if repairing else _manifest_at(cache, key)
        ledger = Ledger(cache, key, self._name, ())
        if scans is None:
            with ledger.running():
                scans, stats = self._scan(portions, stats, ledger, repairing)
        return scans, stats, ledger

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        self.settings.cache.prepare()
        portions, settler = self._portions(), Settler(self._name, self.format, self.listing, self.settings.cache)
        if any(portion.stop for portion in portions):
            results = run_in_order(self._job(), portions, self._placement())
        else:
            # On the workers, footers would wait behind the steps that they feed.
            results = run_in_order(self._job(), portions, Placement("inline"), ahead=NETWORK_THREADS)
        self._streamed.clear()
        ledger = Ledger(self.settings.cache, self.stream_key(()), self._name, ())
        scans: list[Scan] = []
        rows = 0
        with ledger.running():
            try:
                part = settler.content([])
                for each in self._found(_kept_in(scans, _counted(self._checked(portions, results), ledger))):
                    self._streamed.extend([each.skipped] if each.skipped else [])
                    # The columns of earlier blocks stay, so that only those that first appear late are ever missing.
                    earlier = part.with_blocks([], pa.schema([(name, pa.null()) for name in part.kinds]))
                    part = settler.content([each])
                    rows += part.num_rows
                    part = part if part.kinds.keys() >= earlier.kinds.keys() else concatenate([earlier, part])
                    if part.kinds or part.blocks:
                        yield part
                if not (part.kinds or part.blocks):
                    yield part
            finally:
                stats = ledger.counted(StepStats(self._name, rows, len(scans), 0, 0, 0, 0, None))
                ledger.finish(stats, (stored for scan in scans for stored in scan.objects()))

    def source_files(self) -> Sequence[FileVersion]:
        return [source.file for source in self.listing.sources]

    def reads_back(self, folder: str) -> bool:
        return self.listing.reads_back(folder)

    def skipped_so_far(self) -> tuple[str, Sequence[SetAside]]:
        return self._name, self._streamed

    def stream_key(self, parents: Sequence[str]) -> str:
        return key_of("lazy", self._key)

    @cached_property
    def _key(self) -> str:
        groups = [[len(each[0].sources) for each in self._parts]] * self._is_grouped
        return key_of(self.format.key, [source.file.identity for source in self.listing.sources], *groups)

    @cached_property
    def _is_grouped(self) -> bool:
        return sum(source.file.size < SMALL_BYTES for source in self.listing.sources) > MANY_FILES

    @cached_property
    def _parts(self) -> list[list[Portion]]:
        """The portions of each file or group that has any."""
        parts = (
            [Portion(group, 0, sum(source.file.size for source in group))]
            if len(group) > 1
            else self.format.portions(group[0])
            for group in in_groups(self.listing.sources, SMALL_BYTES * self._is_grouped)
        )
        return list(filter(None, parts))

    def _portions(self) -> list[Portion]:
        return [portion for portions in self._parts for portion in portions]

    def _found(self, scans: Iterator[Scan]) -> Iterator[Found]:
        for portions in self._parts:
            yield from self.format.blocks(portions[0].sources, islice(scans, len(portions)))

    def _checked(self, portions: list[Portion], results: Iterable[tuple[Scan, bool]]) -> Iterator[tuple[Scan, bool]]:
        """A worker guesses where the records of a range begin. The range before it knows."""
        end = 0
        for portion, (scan, is_reused) in zip(portions, results, strict=True):
            if scan.span is not None and portion.start and scan.span[0] != end:
                again = _scan_once(self.format, self.settings.cache, portion._replace(begin=end))
                assert not isinstance(again, Later)
                scan, is_reused = again
            end = scan.span[1] if scan.span else 0
            yield scan, is_reused

    def _job(self) -> SimpleJob:
        cache = self.settings.cache
        is_remote = cache.is_remote or any(source.storage.is_remote for source in self.listing.sources)
        in_threads = is_remote or (self.format.releases_gil and has_threads_to_spare(self._placement()))
        return SimpleJob(partial(_scan_once, self.format, cache), in_threads, cache.check_shared)

    def _placement(self) -> Placement:
        return Placement(self.settings.executor, self.settings.address, self.num_proc, label=self._name)

    def _scan(
        self, portions: list[Portion], stats: StepStats, ledger: Ledger, repairing: bool
    ) -> tuple[Manifest, StepStats]:
        cache, files = self.settings.cache, [source.file for source in self.listing.sources]
        folder = os.path.dirname(os.path.commonprefix([public_url(file.url) for file in files]))
        forerunners = Forerunners(cache, (self.format.key, folder), len(portions), partial(_scans_at, cache))
        with overlapping():
            if not repairing:
                cache.soon(forerunners.load)
            history = History(cache, (stats.name, list(map(public_url, self.listing.patterns))), Run.of({}, {}, files))
        known = [forerunners.result_of_next(_key_of_portion(self.format, portion)) for portion in portions]
        new = self._scan_each([portion for portion, scan in zip(portions, known, strict=True) if scan is None], ledger)
        results = [next(new) if scan is None else (scan, True) for scan in known]
        scans = _counted(self._checked(portions, results), ledger)
        is_large = sum(scan.num_blocks for scan, _ in results) > paging.MANY_BLOCKS
        manifest = Survey.of(self.format, self._parts, scans, cache) if is_large else list(scans)
        with overlapping():
            cache.put_record("steps", self._key, manifest)
            forerunners.add(self._key)
        return manifest, replace(ledger.counted(stats), reason=history.reason())

    def _scan_each(self, portions: list[Portion], ledger: Ledger) -> Iterator[tuple[Scan, bool]]:
        """No executor is started unless a result is asked for."""
        total = sum(portion.weight for portion in portions)
        progress = Progress(self._name, total, " files" if total == len(portions) else "B", self.settings.progress)
        results, ledger.scheduler = run_all(self._job(), portions, self._placement(), progress, is_reused=itemgetter(1))
        yield from results


def _manifest_at(cache: Cache, key: str) -> Manifest | None:
    scans: Manifest | None = cache.get_record("steps", key, cast(Any, Manifest))
    return None if isinstance(scans, Survey) and not cache.has_objects([page.digest for page in scans.pages]) else scans


def _scans_at(cache: Cache, key: str) -> list[Scan] | Paged[Scan] | None:
    scans = _manifest_at(cache, key)
    return Paged(scans.pages, Scan, cache) if isinstance(scans, Survey) else scans


def _kept_in(kept: list[Scan], scans: Iterable[Scan]) -> Iterator[Scan]:
    for scan in scans:
        kept.append(scan)
        yield scan


def _counted(results: Iterable[tuple[Scan, bool]], ledger: Ledger) -> Iterator[Scan]:
    for number, (scan, is_reused) in enumerate(results):
        if not is_reused:
            ledger.computed_blocks.add(number)
            ledger.add(sum(each.num_rows for each in scan.parsed), sum(each.nbytes for each in scan.objects()), 0)
        yield scan
