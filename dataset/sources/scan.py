"""The cached step that turns listed files into blocks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.storage import public_url
from oncemap.cache.store import Cache
from oncemap.cluster.choose import Placement
from oncemap.cluster.progress import Progress
from oncemap.cluster.simple import SimpleJob, run_all
from oncemap.lineage import Made
from oncemap.refs import Nulls
from oncemap.settings import Settings
from oncemap.sources.format import Format, Found, Portion, Scan, Source, is_intact
from oncemap.stats import StepStats
from oncemap.steps.history import History, Run
from oncemap.values.types import MixedTypesError, public_type, unify


def _scan_once(format: Format, cache: Cache, portion: Portion) -> tuple[Scan, bool]:
    key = key_of(format.name, portion.source.file.identity, portion.start, portion.stop)
    scan = cache.get_record("sources", key, Scan)
    if scan is not None and is_intact(scan, cache):
        return scan, True
    scan, is_reused = format.scan(portion, cache)
    cache.put_record("sources", key, scan)
    return scan, is_reused


@dataclass(frozen=True)
class ScanRecipe:
    format: Format
    sources: Sequence[Source]
    patterns: Sequence[str]  # that the sources were listed by
    settings: Settings
    num_proc: int | None

    def __call__(self, inputs: Sequence[BlockList], repairing: bool) -> Made:
        began, cache = time.perf_counter(), self.settings.cache
        portions = [self.format.portions(source) for source in self.sources]
        count = sum(map(len, portions))
        stats = StepStats(f"load({self.format.name})", 0, count, count, 0, 0, 0, None)
        key = key_of(self.format.name, [source.file.identity for source in self.sources])
        scans = None if repairing else cache.get_record("steps", key, list[Scan])
        if scans is None:
            scans, stats = self._scan([portion for each in portions for portion in each], stats)
            cache.put_record("steps", key, scans)
        found: list[tuple[Source, Found]] = []
        remaining = iter(scans)
        for source, own in zip(self.sources, portions, strict=True):
            found += [(source, each) for each in self.format.blocks(source, [next(remaining) for _ in own])]
        schema = _common_schema(found)
        blocks = [_with_all_columns(each.block, schema.names) for _, each in found if each.block]
        content = BlockList(schema, blocks, (cache,), [source.file for source in self.sources])
        stats = replace(stats, rows=content.num_rows, seconds=time.perf_counter() - began)
        return Made(content, [stored for scan in scans for stored in scan.objects()], stats)

    def _scan(self, portions: list[Portion], stats: StepStats) -> tuple[list[Scan], StepStats]:
        settings = self.settings
        settings.cache.prepare()
        name = (stats.name, [public_url(pattern) for pattern in self.patterns])
        history = History(settings.cache, name, Run.of({}, {}, [source.file for source in self.sources]))
        history.record()
        is_remote = settings.cache.is_remote or any(source.storage.is_remote for source in self.sources)
        results, executor = run_all(
            SimpleJob(partial(_scan_once, self.format, settings.cache), is_remote, settings.cache.check_shared),
            portions,
            Placement(settings.executor, settings.address, self.num_proc),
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


def _common_schema(found: Sequence[tuple[Source, Found]]) -> pa.Schema:
    """Every column of any file, in the type that holds its values in all of them."""
    fields: dict[str, pa.Field] = {}
    huge: set[str] = set()
    previous = None
    for source, each in found:
        huge |= each.has_huge_integers
        if each.schema is previous:
            continue
        previous = each.schema
        for field in each.schema:
            known = fields.setdefault(field.name, field)
            if pa.types.is_null(known.type):
                fields[field.name] = field
            elif not known.equals(field, check_metadata=True) and not pa.types.is_null(field.type):
                try:
                    if known.metadata and field.metadata:
                        raise MixedTypesError("its labels or other features differ from those of an earlier file")
                    fields[field.name] = pa.field(field.name, unify(known.type, field.type))
                except MixedTypesError as error:
                    url = public_url(source.file.url)
                    raise ValueError(f"The column {field.name!r} of {url} does not fit: {error}.") from None
    return pa.schema([field.with_type(public_type(field.type, name in huge)) for name, field in fields.items()])


def _with_all_columns(block: Block, names: list[str]) -> Block:
    if list(block.columns) == names:
        return block
    return replace(block, columns={name: block.columns.get(name) or Nulls(block.num_rows) for name in names})
