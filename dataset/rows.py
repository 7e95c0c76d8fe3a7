"""Reading a dataset's rows in the calling process, by position."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.copies import Mapped
from oncemap.picks import read_picks, trace
from oncemap.prefetch import Needs, fetching, prefetched
from oncemap.reader import MAX_UNCOPIED_BYTES, SHARED_READER_BYTES, Reader, borrowed_reader
from oncemap.refs import Indices, Pick, Ref
from oncemap.values.taking import by_part
from oncemap.values.types import holds_media

_WINDOW_ROWS = 32_000
_WINDOW_BYTES = 16 << 20
_MEDIA_GROWTH = 32  # by decoding
_READS_BEFORE_COPIES = 16

Columns = dict[str, pa.ChunkedArray]
Copying = Callable[[Ref], Ref]


class Rows:
    def __init__(self, content: BlockList, reader: Reader | None = None, copy: Copying | None = None) -> None:
        """Without a reader of its own, it keeps what it decodes in the process's shared reader.

        `copy` gives what to read by position in the place of a stretch that has to be decoded.
        """
        self._copy, self._random_reads, self._bytes_decoded = copy and _once_each(copy), 0, 0
        self.content = content
        self._lent = borrowed_reader(content.caches, len(content.kinds), reader)

    def needs(self, names: Sequence[str], block: Block) -> Needs:
        with self._lent as reader:
            return Needs.of((block.columns[name] for name in names), reader)

    def span(self, names: Sequence[str], start: int, stop: int) -> Columns:
        content, offsets = self.content, self.content.offsets
        first, last = bisect_right(offsets, start) - 1, bisect_right(offsets, stop - 1) - 1
        if first == last and start < stop:
            return self._within(content.blocks[first].columns, names, start - offsets[first], stop - offsets[first])
        blocks = content.blocks[first : last + 1] if start < stop else []
        # All of it is about to be held anyway.
        arriving = prefetched(blocks, partial(self.needs, names), max_bytes=SHARED_READER_BYTES)
        parts = [
            self._within(block.columns, names, max(start - offset, 0), min(stop - offset, block.num_rows))
            for block, offset in zip(arriving, offsets[first : last + 1], strict=False)
        ]
        return {
            name: pa.chunked_array([chunk for part in parts for chunk in part[name].chunks], content.kinds[name])
            for name in names
        }

    def row(self, names: Sequence[str], position: int) -> Columns:
        content = self.content
        at = bisect_right(content.offsets, position) - 1
        refs, start = content.blocks[at].columns, position - content.offsets[at]
        self._count_random_read()
        if self._copy:
            refs = {name: self._direct(refs[name]) for name in names}
        return self._within(refs, names, start, start + 1)

    def _within(self, refs: Mapping[str, Ref], names: Sequence[str], start: int, stop: int) -> Columns:
        """Of one block."""
        with self._lent as reader:
            reader.wanted, kinds = [refs[name] for name in names], self.content.kinds
            before = reader.bytes_decoded
            try:
                with self._fetching(reader.wanted, reader):
                    return {name: refs[name].view_rows(reader, kinds[name], start, stop) for name in names}
            finally:
                reader.wanted, reader.fetched = [], {}
                self._bytes_decoded += reader.bytes_decoded - before

    def take(self, names: Sequence[str], positions: Indices) -> Columns:
        self._count_random_read()
        content, kinds = self.content, self.content.kinds
        parts = list(by_part(content.offset_array, positions, np.arange(len(positions)))) if len(positions) else []

        def picks_of(name: str) -> list[Pick]:
            picks = [Pick(content.blocks[at].columns[name], within, slots) for at, within, slots in parts]
            return self.traced(picks, reader, kinds[name])

        with self._lent as reader:
            before = reader.bytes_decoded
            traced = {name: picks_of(name) for name in names}
            with self._fetching((pick.ref for picks in traced.values() for pick in picks), reader):
                columns = {name: read_picks(picks, reader, kinds[name]) for name, picks in traced.items()}
            self._bytes_decoded += reader.bytes_decoded - before
        return columns

    def _fetching(self, refs: Iterable[Ref], reader: Reader) -> AbstractContextManager[None]:
        return fetching(refs, reader) if self.content.is_remote else nullcontext()

    def traced(self, picks: Sequence[Pick], reader: Reader, kind: pa.DataType) -> list[Pick]:
        found = trace(picks, reader, kind)
        return [Pick(self._direct(ref), *rest) for ref, *rest in found] if self._copy else found

    @property
    def makes_copies(self) -> bool:
        return self._copy is not None

    def _direct(self, ref: Ref) -> Ref:
        return ref if ref.is_direct or self._copy is None else self._copy(ref)

    def _count_random_read(self) -> None:
        """Reading all over a large dataset, as a DataLoader does, would decode its blocks again and again."""
        self._random_reads += 1
        if self._random_reads < _READS_BEFORE_COPIES or self._copy or not self.content.caches:
            return
        # A file's own figure for its size can be far too low.
        if max(self.content.nbytes, self._bytes_decoded) > MAX_UNCOPIED_BYTES:
            self._copy = _once_each(Mapped)

    def window_end(self, names: Sequence[str], start: int, unit: int) -> int:
        """Where to stop so that the rows from `start` are few enough to hold at once; in whole units."""
        at = bisect_right(self.content.offsets, start) - 1
        block = self.content.blocks[at]
        growth = {name: _MEDIA_GROWTH if holds_media(self.content.kinds[name]) else 1 for name in names}
        row_bytes = sum(block.columns[name].nbytes * growth[name] for name in names) / block.num_rows
        rows = max(1, min(_WINDOW_ROWS, int(_WINDOW_BYTES / (row_bytes + 1))) // unit) * unit
        return min(self.content.offsets[at + 1], start + rows)


def _once_each(copy: Copying) -> Copying:
    copies: dict[Ref, Ref] = {}
    # Unlike functools.cache, this gives threads that ask at once the same copy.
    return lambda ref: copies.get(ref) or copies.setdefault(ref, copy(ref))


def read_columns(content: BlockList, names: Sequence[str]) -> Columns:
    return Rows(content, Reader(content.caches)).span(names, 0, content.num_rows)
