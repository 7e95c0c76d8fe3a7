"""Where each row came from, for error messages. It is a hidden column, so it follows rows as the others do."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from oncemap.reader import Reader
from oncemap.refs import Indices, Nulls, Ref, Seams, concat
from oncemap.values.buffers import text_array
from oncemap.values.convert import conform_all

ORIGIN_TYPE = pa.large_string()


class Positions(Ref):
    """Rows or lines of one file, from number `first` on; with `gaps`, at those distances from it."""

    def __init__(self, url: str, unit: str, first: int, num_rows: int, gaps: Ref | None = None) -> None:
        self._url, self._unit, self._first = url, unit, first
        self.num_rows, self.nbytes, self.children = num_rows, 0, () if gaps is None else (gaps,)

    def _details(self) -> object:
        return self._url, self._first, self.num_rows

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        steps = self.children[0].read(reader, pa.int64()).to_pylist() if self.children else range(self.num_rows)
        places = [f"{self._url}, {self._unit} {self._first + step:,}" if self._unit else self._url for step in steps]
        return conform_all([text_array([place.encode(errors="replace").decode() for place in places])], kind)

    def _slice(self, start: int, stop: int) -> Ref:
        if self.children:
            return Positions(self._url, self._unit, self._first, stop - start, self.children[0].slice(start, stop))
        return Positions(self._url, self._unit, self._first + start, stop - start)


class Places(Ref):
    """Like `Positions`, for a group of files: each is a URL and its number of rows."""

    def __init__(self, files: Sequence[tuple[str, int]], unit: str, first: int, gaps: Ref | None = None) -> None:
        self._files, self._unit, self._first = files, unit, first
        self.num_rows, self.nbytes, self.children = sum(count for _, count in files), 0, () if gaps is None else (gaps,)

    def _details(self) -> object:
        return self._files, self._first

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        parts, start = [], 0
        for url, count in self._files:
            gaps = self.children[0].slice(start, start := start + count) if self.children else None
            parts += Positions(url, self._unit, self._first, count, gaps).read(reader, kind).chunks
        return pa.chunked_array(parts, kind)


class _Seamed(Ref):
    def __init__(self, origin: Ref, seams: Seams) -> None:
        self.children, self.seams, self.num_rows, self.nbytes = (origin,), seams, origin.num_rows, 0

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        return self.children[0].read(reader, kind)

    def _slice(self, start: int, stop: int) -> Ref:
        assert self.seams is not None
        return seamed(self.children[0].slice(start, stop), self.seams.within(start, stop))


def seamed(origin: Ref, seams: Seams) -> Ref:
    """The seams travel with the origin, so every operation that keeps a block's rows keeps them too."""
    seams = seams.within(0, origin.num_rows)
    return _Seamed(origin, seams) if seams.ends else origin


class Numbered(Ref):
    """Rows that a loader has picked from all over one epoch of a dataset."""

    def __init__(self, positions: Indices, epoch: int, first_index: int, origin_of: Callable[[int], Ref]) -> None:
        """`origin_of` traces one of the positions."""
        self.positions, self.epoch, self._origin_of = positions, epoch, origin_of
        self.first_index = first_index  # of the epoch, for steps that draw anew in each
        self.num_rows, self.nbytes = len(positions), 0

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        return self.view_rows(reader, kind, 0, self.num_rows)

    def view_rows(self, reader: Reader, kind: pa.DataType, start: int, stop: int) -> pa.ChunkedArray:
        return concat(list(map(self._origin_of, self.positions[start:stop].tolist()))).read(reader, kind)

    def __getstate__(self) -> dict[str, Any]:
        # Workers need no more than the numbers, and would get the whole dataset.
        return {**vars(self), "_origin_of": _unknown}


def _unknown(position: int) -> Ref:
    return Nulls(1)


class Derived(Ref):
    """Rows that a batched map made out of others, so that only their file is known."""

    def __init__(self, source: Ref, num_rows: int) -> None:
        self.children, self.num_rows, self.nbytes = (source.slice(0, 1),), num_rows, 0

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        place = self.children[0].read(reader, kind).to_pylist()[0]
        text = (
            place if not place or place.startswith("made from ") else f"made from {place.rpartition(', ')[0] or place}"
        )
        return pa.chunked_array([[text] * self.num_rows], kind)

    def _slice(self, start: int, stop: int) -> Ref:
        return Derived(self.children[0], stop - start)


def describe_origin(origin: Ref, row: int, reader: Reader) -> str | None:
    place: str | None = origin.slice(row, row + 1).read(reader, ORIGIN_TYPE).to_pylist()[0]
    return place
