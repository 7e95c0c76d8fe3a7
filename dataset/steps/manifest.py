"""All of a step's results: gathered as they come, kept in one record or in pages, and laid over its input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from msgspec import Struct, structs

from oncemap import paging
from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.inputs import Entry
from oncemap.cache.pages import Page, Paged
from oncemap.cache.store import Cache
from oncemap.paging import PagedBlocks, packed_counts, unpacked_counts
from oncemap.plan.node import Made
from oncemap.refs import Object
from oncemap.settings import Settings
from oncemap.stats import StepStats
from oncemap.steps.change import Edit
from oncemap.steps.pieces import Done, Piece
from oncemap.steps.skipping import set_aside, without_skipped
from oncemap.steps.step import Step
from oncemap.values.media import decoder_versions
from oncemap.values.narrow import Extent


class PagedEdits(Struct):
    pages: list[Page]  # of each block's edits
    rows: bytes  # that each block gave
    shapes: list[Edit]  # They give the schema that all would.


Manifest = list[list[Edit]] | PagedEdits
Unsettled = Mapping[int, Sequence[Done]]  # by number, the blocks that have rows set aside


def manifest_of(step: Step, source: BlockList, settings: Settings) -> Entry[Manifest]:
    versions = decoder_versions(source.kinds[name] for name in step.columns_read(source))
    return manifest_at(settings.cache, key_of(step.key, step.first_index, source.identity, *versions))


def manifest_at(cache: Cache, key: str) -> Entry[Manifest]:
    return Entry(cache, "steps", key, Manifest)


def edits_of(manifest: Manifest, cache: Cache) -> list[list[Edit]] | Paged[list[Edit]]:
    return manifest if isinstance(manifest, list) else Paged(manifest.pages, list[Edit], cache)


def has_its_pages(cache: Cache, manifest: Manifest) -> bool:
    return isinstance(manifest, list) or cache.has_objects([page.digest for page in manifest.pages])


class Results:
    """Of many blocks it holds only the pages that are not finished."""

    def __init__(self, source: BlockList, cache: Cache | None) -> None:
        self._count = len(source.blocks)
        self._cache = cache if self._count > paging.MANY_BLOCKS else None
        self._page_size = paging.PAGE_BLOCKS if self._cache else self._count
        self._rows_left, self._rows_out = np.diff(source.offset_array), np.zeros(self._count, np.int64)
        self._pieces: dict[int, dict[int, Done]] = {}
        self._finished: dict[int, dict[int, list[Edit]]] = {}  # by page and block
        self._pages: dict[int, Page] = {}
        self._shapes: dict[object, tuple[tuple[int, int], Edit]] = {}  # each with where it first appears
        self.unsettled: dict[int, Sequence[Done]] = {}

    @property
    def blocks_finished(self) -> int:
        return int((self._rows_left == 0).sum())

    def add(self, piece: Piece, done: Done) -> None:
        block = piece.block
        self._pieces.setdefault(block, {})[piece.start] = done
        self._rows_left[block] -= done.rows
        self._rows_out[block] += done.edit.rows_out
        if self._cache and done.edit.rows_in:
            self._note_shape((block, piece.start), done.edit)
        if not self._rows_left[block]:
            self._finish(block, [each for _, each in sorted(self._pieces.pop(block).items())])

    def _finish(self, block: int, pieces: list[Done]) -> None:
        if any(done.skipped for done in pieces):
            self.unsettled[block] = pieces
        number = block // self._page_size
        page = self._finished.setdefault(number, {})
        page[block] = [done.edit for done in pieces]
        if self._cache and len(page) == min(self._page_size, self._count - number * self._page_size):
            self._pages[number] = Page.store(self._in_order(number), self._cache)

    def _in_order(self, page: int) -> list[list[Edit]]:
        return [edits for _, edits in sorted(self._finished.pop(page).items())]

    def _note_shape(self, place: tuple[int, int], edit: Edit) -> None:
        columns = tuple((name, new.values.packed_type, new.present is None) for name, new in edit.written.items())
        shape = columns, edit.returned, edit.dropped, edit.is_update, edit.is_table, edit.is_resized
        known = self._shapes.get(shape, (place, edit))
        (first_place, first), (_, other) = sorted([known, (place, edit)], key=lambda each: each[0])
        written = {
            name: structs.replace(new, extent=Extent.union([new.extent, other.written[name].extent]))
            for name, new in first.written.items()
        }
        self._shapes[shape] = first_place, structs.replace(first, written=written)

    def manifest(self) -> Manifest:
        if self._cache is None:
            return self._in_order(0)
        shapes = [edit for _, edit in sorted(self._shapes.values(), key=lambda each: each[0])]
        return PagedEdits([page for _, page in sorted(self._pages.items())], packed_counts(self._rows_out), shapes)


def made_from(
    step: Step, source: BlockList, manifest: Manifest, unsettled: Unsettled, settings: Settings, stats: StepStats
) -> Made:
    caches = source.caches_with(settings.cache)
    if isinstance(manifest, list):
        content, objects = _assembled(step, source, 0, manifest, unsettled, None), _Objects(manifest)
    else:
        edits = Paged[list[Edit]](manifest.pages, list[Edit], settings.cache)
        content, objects = _paged(step, source, manifest, edits, unsettled), _Objects(edits, manifest.pages)
    skipped = [
        each for at in sorted(unsettled) for each in set_aside(source.blocks[at], unsettled[at], source.offsets[at])
    ]
    return Made(replace(content, caches=caches), objects, replace(stats, rows=content.num_rows), skipped)


def _assembled(
    step: Step,
    source: BlockList,
    first: int,
    edits: Sequence[Sequence[Edit]],
    unsettled: Unsettled,
    shapes: Sequence[Edit] | None,
) -> BlockList:
    """`source` begins with the block of number `first`."""
    if unsettled:
        results = [unsettled.get(at) or list(map(Done, pieces)) for at, pieces in enumerate(edits, first)]
        source, edits = without_skipped(source, results)
    return step.assembly.assemble(source, edits, shapes)


def _paged(
    step: Step, source: BlockList, manifest: PagedEdits, edits: Paged[list[Edit]], unsettled: Unsettled
) -> BlockList:
    rows = unpacked_counts(manifest.rows)
    kept = np.flatnonzero(rows)

    def part(first: int, stop: int) -> BlockList:
        blocks = source.with_blocks(source.blocks[first:stop])
        return _assembled(step, blocks, first, list(edits.between(first, stop)), unsettled, manifest.shapes)

    schema = part(0, 0).schema
    gaps = [(at, [row.row for done in unsettled[at] for row in done.skipped]) for at in sorted(unsettled)]
    removed = list(step.required.get("remove_columns", ()))
    identity = key_of(step.kind, source.identity, manifest.pages, removed, gaps, schema.serialize().to_pybytes())
    blocks = PagedBlocks(
        lambda start, stop: part(int(kept[start]), int(kept[stop - 1]) + 1).blocks,
        rows[kept],
        identity,
        source.has_seams,
    )
    return source.with_blocks(blocks, schema)


@dataclass(frozen=True)
class _Objects:
    edits: Iterable[Sequence[Edit]]
    pages: Sequence[Page] = ()

    def __iter__(self) -> Iterator[Object | Page]:
        return chain(self.pages, (made for pieces in self.edits for edit in pieces for made in edit.objects()))
