"""The scans of very many blocks: kept in pages, with what it takes to open them without reading those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice

import numpy as np
from msgspec import Struct

from oncemap import paging
from oncemap.blocks import Block, BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.pages import Page, Paged
from oncemap.cache.store import Cache
from oncemap.paging import PagedBlocks, packed_counts, unpacked_counts
from oncemap.sources.format import FileFormat, Found, Portion, Scan
from oncemap.sources.settling import Settler

Parts = Sequence[Sequence[Portion]]  # the portions of each file, or group of files

_KEPT_PARTS = 4


class Survey(Struct):
    pages: list[Page]  # of the scans
    rows: bytes  # of each block
    blocks: bytes  # of each part
    representatives: list[int]  # The parts that between them have every type, warning and skipped record.

    @classmethod
    def of(cls, format: FileFormat, parts: Parts, scans: Iterator[Scan], cache: Cache) -> "Survey":
        pages: list[Page] = []
        rows: list[int] = []
        blocks, representatives, seen = [], [], set[object]()
        stored = _stored(scans, pages, cache)
        for number, portions in enumerate(parts):
            found = list(format.blocks(portions[0].sources, islice(stored, len(portions))))
            sizes = [each.block.num_rows for each in found if each.block and each.block.num_rows]
            rows += sizes
            blocks.append(len(sizes))
            traits = set(_traits(found))
            if not traits <= seen or any(each.notes or each.skipped for each in found):
                representatives.append(number)
                seen |= traits
        next(stored, None)
        return cls(pages, packed_counts(rows), packed_counts(blocks), representatives)


def _stored(scans: Iterable[Scan], pages: list[Page], cache: Cache) -> Iterator[Scan]:
    waiting, blocks = [], 0
    for scan in scans:
        waiting.append(scan)
        blocks += scan.num_blocks
        if blocks >= paging.PAGE_BLOCKS:
            pages.append(Page.store(waiting, cache))
            waiting, blocks = [], 0
        yield scan
    pages += [Page.store(waiting, cache)] if waiting else []


def _traits(found: Sequence[Found]) -> Iterator[object]:
    schema, packed = None, b""
    for each in found:
        if each.schema is not schema:
            schema, packed = each.schema, each.schema.serialize().to_pybytes()
        readings = tuple((name, it.fits, it.seen, it.odd is None) for name, it in each.readings.items())
        yield packed, each.has_huge_integers, readings


class Surveyed:
    def __init__(self, survey: Survey, format: FileFormat, parts: Parts, cache: Cache) -> None:
        self._survey, self._format, self._parts = survey, format, parts
        self.scans = Paged[Scan](survey.pages, Scan, cache)
        self._first_scans = [0, *accumulate(map(len, parts))]
        self._first_blocks = np.concatenate([[0], np.cumsum(unpacked_counts(survey.blocks))])
        self._found: Callable[[int], list[Found]] = lru_cache(_KEPT_PARTS)(self._found_in)

    def _found_in(self, part: int) -> list[Found]:
        scans = self.scans.between(*self._first_scans[part : part + 2])
        return list(self._format.blocks(self._parts[part][0].sources, scans))

    @property
    def num_rows(self) -> int:
        return int(unpacked_counts(self._survey.rows).sum())

    def representatives(self) -> list[Found]:
        return [each for part in self._survey.representatives for each in self._found(part)]

    def content(self, settler: Settler, representatives: BlockList, key: str) -> BlockList:
        """`representatives` is what the settler made of those parts."""
        sources = [source for portions in self._parts for source in portions[0].sources]

        def make(start: int, stop: int) -> list[Block]:
            first, last = (np.searchsorted(self._first_blocks, [start, stop - 1], "right") - 1).tolist()
            found = [
                each for at in range(first, last + 1) for each in self._found(at) if each.block and each.block.num_rows
            ]
            skipped = start - int(self._first_blocks[first])
            return settler.blocks(found[skipped : skipped + stop - start], representatives.schema.names)

        identity = key_of(key, self._survey.pages, [source.path for source in sources], representatives.identity)
        blocks = PagedBlocks(make, unpacked_counts(self._survey.rows), identity, len(sources) > len(self._parts))
        return BlockList(
            representatives.schema, blocks, representatives.caches, list(dict.fromkeys(each.file for each in sources))
        )
