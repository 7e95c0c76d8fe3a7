"""Reading a dataset's rows in the calling process, by position."""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.reader import Reader
from oncemap.refs import Ref
from oncemap.values.buffers import from_numpy
from oncemap.values.convert import to_values

Indices = np.ndarray[Any, np.dtype[np.int64]]

_MAX_DECODED_BYTES = 1 << 30
_WINDOW_ROWS = 1000
_WINDOW_BYTES = 16 << 20


class _Segments:
    """One column, as the stretches that can be read alone."""

    def __init__(self, content: BlockList, name: str) -> None:
        self.refs = [part for block in content.blocks for part in block.columns[name].segments()]
        self.offsets = [0, *accumulate(ref.num_rows for ref in self.refs)]


class Rows:
    def __init__(self, content: BlockList) -> None:
        self.content = content
        self._kinds = dict(zip(content.schema.names, content.schema.types, strict=True))
        self._reader = Reader(content.caches, _MAX_DECODED_BYTES)
        self._segments: dict[str, _Segments] = {}
        self._lock = threading.Lock()

    def span(self, names: Sequence[str], start: int, stop: int) -> dict[str, pa.ChunkedArray]:
        chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
        while start < stop:
            columns, end = self._from(names, start)
            for name, column in columns.items():
                chunks[name] += column.slice(0, min(stop, end) - start).chunks
            start = end
        return {name: pa.chunked_array(found, self._kinds[name]) for name, found in chunks.items()}

    def row(self, names: Sequence[str], position: int) -> dict[str, Any]:
        columns, _ = self._from(names, position)
        return {name: to_values(column.slice(0, 1))[0] for name, column in columns.items()}

    def take(self, names: Sequence[str], positions: Indices) -> dict[str, list[Any]]:
        """Reads each stretch once, and never joins chunks, whose offsets could overflow."""
        order = np.argsort(positions, kind="stable")
        ordered = positions[order]
        found: dict[str, list[Any]] = {name: [] for name in names}
        done = 0
        while done < len(ordered):
            first = int(ordered[done])
            columns, end = self._from(names, first)
            count = int(np.searchsorted(ordered, end)) - done
            for name, column in columns.items():
                found[name] += to_values(_take(column, ordered[done : done + count] - first))
            done += count
        back = np.argsort(order).tolist()
        return {name: [values[at] for at in back] for name, values in found.items()}

    def window_end(self, names: Sequence[str], start: int) -> int:
        """Where to stop so that the rows from `start` are few enough to hold as Python values."""
        refs, _, end = self._locate(names, start)
        row_bytes = sum(ref.nbytes / ref.num_rows for ref in refs.values())
        return min(end, start + max(1, min(_WINDOW_ROWS, int(_WINDOW_BYTES / (row_bytes + 1)))))

    def _locate(self, names: Sequence[str], position: int) -> tuple[dict[str, Ref], dict[str, int], int]:
        refs, skips, end = {}, {}, self.content.num_rows
        for name in names:
            segments = self._segments.get(name) or self._segments.setdefault(name, _Segments(self.content, name))
            at = bisect_right(segments.offsets, position) - 1
            refs[name], skips[name] = segments.refs[at], position - segments.offsets[at]
            end = min(end, segments.offsets[at + 1])
        return refs, skips, end

    def _from(self, names: Sequence[str], position: int) -> tuple[dict[str, pa.ChunkedArray], int]:
        """The columns from `position` on, and the row up to which they all reach."""
        refs, skips, end = self._locate(names, position)
        with self._lock:
            columns = self._reader.columns(refs, self._kinds)
        return {name: column.slice(skips[name]) for name, column in columns.items()}, end


def _take(column: pa.ChunkedArray, ascending: Indices) -> pa.ChunkedArray:
    starts = [0, *accumulate(map(len, column.chunks))]
    bounds = np.searchsorted(ascending, starts).tolist()
    taken = [
        chunk.take(from_numpy(ascending[low:high] - start))
        for chunk, start, (low, high) in zip(column.chunks, starts, pairwise(bounds), strict=False)
        if low < high
    ]
    return pa.chunked_array(taken, column.type)


def as_dicts(columns: dict[str, list[Any]], num_rows: int) -> list[dict[str, Any]]:
    """Columns to rows. Filling them a column at a time is twice as fast as `dict(zip(...))`."""
    items: Iterator[tuple[str, list[Any]]] = iter(columns.items())
    name, values = next(items, ("", None))
    if values is None:
        return [{} for _ in range(num_rows)]
    rows = [{name: value} for value in values]
    for name, values in items:
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows
