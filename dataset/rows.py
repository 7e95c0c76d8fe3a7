"""Reading a dataset's rows in the calling process, by position."""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache

import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.reader import Reader
from oncemap.refs import Indices

_MAX_DECODED_BYTES = 1 << 30
_WINDOW_ROWS = 2000
_WINDOW_BYTES = 16 << 20

Columns = dict[str, pa.ChunkedArray]


class Rows:
    def __init__(self, content: BlockList, max_bytes: int = _MAX_DECODED_BYTES) -> None:
        self.content = content
        self._reader = Reader(content.caches, max_bytes, min_columns=2 * len(content.schema))
        self._whole = cache(content.whole)
        self._lock = threading.Lock()

    def span(self, names: Sequence[str], start: int, stop: int) -> Columns:
        reader, content = self._reader, self.content
        with self._lock:
            if start < stop:
                block = content.blocks[bisect_right(content.offsets, start) - 1]
                reader.wanted = [block.columns[name] for name in names]
            try:
                return {name: self._whole(name).view_rows(reader, content.kinds[name], start, stop) for name in names}
            finally:
                reader.wanted, reader.fetched = [], {}

    def take(self, names: Sequence[str], positions: Indices) -> Columns:
        with self._lock:
            return {name: self._whole(name).take(self._reader, self.content.kinds[name], positions) for name in names}

    def window_end(self, names: Sequence[str], start: int, unit: int) -> int:
        """Where to stop so that the rows from `start` are few enough to hold as Python values; in whole units."""
        at = bisect_right(self.content.offsets, start) - 1
        block = self.content.blocks[at]
        row_bytes = sum(block.columns[name].nbytes for name in names) / block.num_rows
        rows = max(1, min(_WINDOW_ROWS, int(_WINDOW_BYTES / (row_bytes + 1))) // unit) * unit
        return min(self.content.offsets[at + 1], start + rows)


def read_columns(content: BlockList, names: Sequence[str]) -> Columns:
    return Rows(content, 0).span(names, 0, content.num_rows)
