"""References that give the values of others in another order or shape."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.cache.digest import digest_bytes
from oncemap.cache.store import Cache
from oncemap.picks import read_at
from oncemap.reader import Reader, borrowed_reader
from oncemap.refs import Concat, Indices, InMemory, Pick, Ref, Stored, digest_column
from oncemap.values.buffers import as_array, from_numpy, list_array
from oncemap.values.convert import conform_all
from oncemap.values.types import pack_type


def _digest_numbers(numbers: Indices) -> str:
    return digest_bytes(np.ascontiguousarray(numbers, np.int64)) if len(numbers) else ""


class Gather(Ref):
    """Rows of a whole column, by position. Its neighbours need the same source blocks, so they share a reader."""

    is_direct = True

    def __init__(self, source: Ref, kind: pa.DataType, indices: Indices, caches: tuple[Cache, ...]) -> None:
        self.children, self._kind, self.indices, self._caches = (source,), kind, indices, caches
        self.num_rows, self.nbytes = len(indices), source.nbytes * len(indices) // max(source.num_rows, 1)

    def _details(self) -> object:
        return pack_type(self._kind), _digest_numbers(self.indices)

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        with borrowed_reader(reader.caches) as shared:
            return conform_all(read_at(self.children[0], shared, self._kind, self.indices).chunks, kind)

    def sources_of(self, pick: Pick, reader: Reader, kind: pa.DataType) -> list[Pick]:
        return [Pick(self.children[0], self.indices[pick.positions], pick.slots)] if kind == self._kind else []

    def holding(self, reader: Reader, kind: pa.DataType, positions: Indices) -> tuple[pa.ChunkedArray, Indices]:
        return self.picking(self.indices[positions]).read(reader, kind), np.arange(len(positions))

    def slow_parts(self, reader: Reader) -> Iterable[Ref]:
        (source,) = self.children
        touched = source.parts_with(self.indices) if isinstance(source, Concat) else [source]
        with borrowed_reader(reader.caches) as shared:
            return [part for ref in touched for part in ref.slow_parts(shared)]

    def _slice(self, start: int, stop: int) -> Ref:
        return self.picking(self.indices[start:stop])

    def picking(self, indices: Indices) -> "Gather":
        return Gather(self.children[0], self._kind, indices, self._caches)

    def view_rows(self, reader: Reader, kind: pa.DataType, start: int, stop: int) -> pa.ChunkedArray:
        return self.slice(start, stop).read(reader, kind)

    def walk(self) -> Iterator[Ref]:
        # Not into the source, which every block shares.
        yield self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.children[0].holds_data:
            return super().__reduce_ex__(protocol)
        # Otherwise every task would carry the whole column.
        rows = InMemory(self.read(Reader(self._caches), self._kind))
        return InMemory.__new__, (InMemory,), rows.__getstate__() | {"identity": self.identity}


class Counting(Ref):
    is_direct = True

    def __init__(self, numbers: range) -> None:
        self._numbers, self.num_rows, self.nbytes = numbers, len(numbers), 8 * len(numbers)

    def _details(self) -> object:
        return self._numbers.start, self._numbers.step, self.num_rows

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        numbers = self._numbers
        return conform_all([from_numpy(np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.int64))], kind)

    def holding(self, reader: Reader, kind: pa.DataType, positions: Indices) -> tuple[pa.ChunkedArray, Indices]:
        numbers = from_numpy(self._numbers.start + positions * self._numbers.step)
        return conform_all([numbers], kind), np.arange(len(positions))

    def _slice(self, start: int, stop: int) -> Ref:
        return Counting(self._numbers[start:stop])


class Repeated(Ref):
    """Each of a few values, so many times."""

    def __init__(self, values: pa.Array, counts: Sequence[int]) -> None:
        self._values, self._counts, self.num_rows = values, counts, sum(counts)
        self.nbytes = values.nbytes * self.num_rows // max(len(values), 1)

    def _details(self) -> object:
        return digest_column(pa.chunked_array([self._values])), self._counts

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        return conform_all([self._values.take(from_numpy(np.repeat(np.arange(len(self._counts)), self._counts)))], kind)


class Field(Ref):
    """One member of a column of structs."""

    def __init__(self, whole: Ref, kind: pa.DataType, position: int) -> None:
        self.children, self._kind, self._position = (whole,), kind, position
        self.num_rows, self.nbytes = whole.num_rows, whole.nbytes // kind.num_fields
        self.is_direct = all(isinstance(part, Stored | InMemory) for part in whole.segments())

    def _details(self) -> object:
        return pack_type(self._kind), self._position

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        chunks = self.children[0].view(reader, self._kind).chunks
        return conform_all([chunk.flatten()[self._position] for chunk in chunks], kind)

    # The structs are remembered.
    view = read

    def _slice(self, start: int, stop: int) -> Ref:
        return Field(self.children[0].slice(start, stop), self._kind, self._position)


class Members(Ref):
    """Columns as the members of a struct."""

    def __init__(self, members: list[Ref], kind: pa.DataType, num_rows: int) -> None:
        self.children, self._kind, self.num_rows = members, kind, num_rows
        self.nbytes = sum(member.nbytes for member in members)

    def _details(self) -> object:
        return pack_type(self._kind), self.num_rows

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        if not self.children:
            return pa.chunked_array([[{}] * self.num_rows], kind)
        members = [ref.view(reader, field.type) for ref, field in zip(self.children, self._kind, strict=True)]
        return conform_all(pa.Table.from_arrays(members, schema=pa.schema(self._kind)).to_struct_array().chunks, kind)

    def _slice(self, start: int, stop: int) -> Ref:
        return Members([member.slice(start, stop) for member in self.children], self._kind, stop - start)


class Grouped(Ref):
    """Runs of rows, each as one list."""

    def __init__(self, items: Ref, kind: pa.DataType, lengths: Indices) -> None:
        self.children, self._kind, self._lengths = (items,), kind, lengths
        self.num_rows, self.nbytes = len(lengths), items.nbytes

    def _details(self) -> object:
        return pack_type(self._kind), _digest_numbers(self._lengths)

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        items = self.children[0].view(reader, self._kind)
        return conform_all([list_array(self._lengths, as_array(items), None)], kind)

    def _slice(self, start: int, stop: int) -> Ref:
        first, lengths = int(self._lengths[:start].sum()), self._lengths[start:stop]
        return Grouped(self.children[0].slice(first, first + int(lengths.sum())), self._kind, lengths)


class Unnested(Ref):
    """The items of a column of lists."""

    def __init__(self, lists: Ref, kind: pa.DataType, num_rows: int) -> None:
        self.children, self._kind, self.num_rows, self.nbytes = (lists,), kind, num_rows, lists.nbytes

    def _details(self) -> object:
        return pack_type(self._kind)

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        return conform_all([chunk.flatten() for chunk in self.children[0].view(reader, self._kind).chunks], kind)
