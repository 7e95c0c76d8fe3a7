"""References to the values of one column in one block. They are small, and read nothing until asked."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from oncemap.cache.digest import Hasher, key_of
from oncemap.values.buffers import from_numpy, to_numpy
from oncemap.values.convert import conform, conform_all
from oncemap.values.types import pack_type, unpack_type

if TYPE_CHECKING:
    from oncemap.reader import Reader

_MAX_JOINED_BYTES = 256 << 20


def write_ipc(column: pa.ChunkedArray, sink: Any) -> None:
    """The bytes of a cache object. Up to a size, equal values give equal bytes however they were chunked."""
    if column.num_chunks > 1 and column.nbytes <= _MAX_JOINED_BYTES:
        column = pa.chunked_array([pa.concat_arrays(column.chunks)])
    table = pa.Table.from_arrays([column], [""])
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def to_ipc(column: pa.ChunkedArray) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    write_ipc(column, sink)
    return sink.getvalue()


def from_ipc(data: Any) -> pa.ChunkedArray:
    return pa.ipc.open_stream(data).read_all().column(0)


def digest_column(column: pa.ChunkedArray) -> str:
    """The digest that the column would have as a cache object."""
    hasher = Hasher()
    write_ipc(column, pa.PythonFile(hasher, "w"))
    return hasher.hex()


class Ref:
    num_rows: int
    nbytes: int  # roughly, once read
    children: Sequence["Ref"] = ()

    @cached_property
    def identity(self) -> str:
        """Equal identities have equal values. It takes no read, so a copy of a file has another."""
        return key_of(type(self).__name__, self._details(), [child.identity for child in self.children])

    def _details(self) -> object:
        return self.num_rows

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> "Ref":
        return self if (start, stop) == (0, self.num_rows) else self._slice(start, stop)

    def _slice(self, start: int, stop: int) -> "Ref":
        return Slice(self, start, stop)

    def segments(self) -> Iterator["Ref"]:
        """The stretches that can be read one without the others."""
        yield self

    def walk(self) -> Iterator["Ref"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Object(Struct, frozen=True, array_like=True):
    """How a record names a cache object."""

    digest: str
    num_rows: int
    nbytes: int
    packed_type: bytes
    data: bytes | None = None  # in the place of the cache, for keep_in_memory

    @property
    def type(self) -> pa.DataType:
        return unpack_type(self.packed_type)


class Stored(Ref):
    def __init__(self, stored: Object) -> None:
        self.object, self.num_rows, self.nbytes = stored, stored.num_rows, stored.nbytes
        self.identity = stored.digest

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        data = self.object.data or reader.get_object(self.object.digest)
        return conform_all(from_ipc(data).chunks, kind)


class InMemory(Ref):
    """The user's own Arrow data, not copied."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column, self.num_rows, self.nbytes = column, len(column), column.nbytes

    def _details(self) -> object:
        return digest_column(self._column)

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return conform_all(self._column.chunks, kind)

    def _slice(self, start: int, stop: int) -> Ref:
        return InMemory(self._column.slice(start, stop - start))

    def __getstate__(self) -> dict[str, Any]:
        # A pickled slice would carry the whole table's buffers.
        return {**vars(self), "_column": to_ipc(self._column)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _column=from_ipc(state["_column"]))


class Nulls(Ref):
    def __init__(self, num_rows: int) -> None:
        self.num_rows, self.nbytes = num_rows, 0

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return pa.chunked_array([pa.nulls(self.num_rows, kind)])

    def _slice(self, start: int, stop: int) -> Ref:
        return Nulls(stop - start)


class Slice(Ref):
    def __init__(self, whole: Ref, start: int, stop: int) -> None:
        self.children, self._start, self.num_rows = (whole,), start, stop - start
        self.nbytes = whole.nbytes * self.num_rows // max(whole.num_rows, 1)

    def _details(self) -> object:
        return self._start, self.num_rows

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return reader.remembered(self.children[0], kind).slice(self._start, self.num_rows)

    def _slice(self, start: int, stop: int) -> Ref:
        return Slice(self.children[0], self._start + start, self._start + stop)


class Concat(Ref):
    def __init__(self, parts: Sequence[Ref]) -> None:
        self.children = parts
        self.num_rows = sum(part.num_rows for part in parts)
        self.nbytes = sum(part.nbytes for part in parts)

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return pa.chunked_array([chunk for part in self.children for chunk in part.read(reader, kind).chunks], kind)

    def _slice(self, start: int, stop: int) -> Ref:
        parts = []
        for part in self.children:
            if start < part.num_rows and stop > 0:
                parts.append(part.slice(max(start, 0), min(stop, part.num_rows)))
            start, stop = start - part.num_rows, stop - part.num_rows
        return concat(parts)

    def segments(self) -> Iterator[Ref]:
        for part in self.children:
            yield from part.segments()


def concat(parts: Sequence[Ref]) -> Ref:
    return parts[0] if len(parts) == 1 else Concat(parts)


class Filtered(Ref):
    def __init__(self, whole: Ref, mask: Ref, num_rows: int) -> None:
        self.children, self.num_rows = (whole, mask), num_rows
        self.nbytes = whole.nbytes * num_rows // max(whole.num_rows, 1)

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        whole, mask = self.children
        return whole.read(reader, kind).filter(mask.read(reader, pa.bool_()))


class Overlay(Ref):
    """`top` in the rows that `mask` marks, and `base` in the others."""

    def __init__(self, base: Ref, top: Ref, mask: Ref) -> None:
        self.children, self.num_rows, self.nbytes = (base, top, mask), top.num_rows, base.nbytes + top.nbytes

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        base, top, mask = self.children
        both = pa.chunked_array(base.read(reader, kind).chunks + top.read(reader, kind).chunks, kind)
        is_top = to_numpy(mask.read(reader, pa.bool_()).combine_chunks())
        return both.take(from_numpy(np.arange(self.num_rows) + is_top * self.num_rows))


class Widened(Ref):
    """A column of one type among values of a wider one. What was 1.0 in it must not read as the stored 1."""

    def __init__(self, inner: Ref, kind: pa.DataType) -> None:
        self.children, self._kind, self.num_rows, self.nbytes = (inner,), kind, inner.num_rows, inner.nbytes

    def _details(self) -> object:
        return pack_type(self._kind)

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        chunks = self.children[0].read(reader, self._kind).chunks
        return pa.chunked_array([conform(chunk, kind) for chunk in chunks], kind)
