"""Where each row came from, for error messages. It is a hidden column, so it follows rows as the others do."""

import pyarrow as pa

from oncemap.reader import Reader
from oncemap.refs import Ref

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
        return pa.chunked_array([[f"{self._url}, {self._unit} {self._first + step:,}" for step in steps]], kind)

    def _slice(self, start: int, stop: int) -> Ref:
        if self.children:
            return Positions(self._url, self._unit, self._first, stop - start, self.children[0].slice(start, stop))
        return Positions(self._url, self._unit, self._first + start, stop - start)


class Derived(Ref):
    """Rows that a batched map made out of others, so that only their file is known."""

    def __init__(self, source: Ref, num_rows: int) -> None:
        self.children, self.num_rows, self.nbytes = (source.slice(0, 1),), num_rows, 0

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        place = self.children[0].read(reader, kind).to_pylist()[0]
        text = place if not place or place.startswith("made from ") else f"made from {place.rpartition(', ')[0]}"
        return pa.chunked_array([[text] * self.num_rows], kind)

    def _slice(self, start: int, stop: int) -> Ref:
        return Derived(self.children[0], stop - start)


def describe_origin(origin: Ref, row: int, reader: Reader) -> str | None:
    place: str | None = origin.slice(row, row + 1).read(reader, ORIGIN_TYPE).to_pylist()[0]
    return place
