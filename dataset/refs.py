"""References to the values of one column in one block. They are small, and read nothing until asked."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from oncemap.cache.digest import digest_bytes, key_of
from oncemap.cache.store import held_in_tier
from oncemap.values import taking
from oncemap.values.buffers import as_array, from_numpy, to_numpy
from oncemap.values.convert import conform_all
from oncemap.values.types import pack_type, unpack_type

if TYPE_CHECKING:
    from oncemap.reader import Reader

Indices = taking.Indices

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_MAX_JOINED_BYTES = 256 << 20


class _Parts(list[Any]):
    """A file that keeps the buffers that it is given."""

    closed, write = False, list.append


def to_ipc(column: pa.ChunkedArray) -> list[Any]:
    """The bytes of a cache object, in parts that share the column's memory.

    Up to a size, equal values give equal bytes however they were chunked.
    """
    if column.num_chunks > 1 and column.nbytes <= _MAX_JOINED_BYTES:
        column = pa.chunked_array([pa.concat_arrays(column.chunks)])
    table, parts = pa.Table.from_arrays([column], [""]), _Parts()
    with pa.ipc.new_stream(pa.PythonFile(parts, "w"), table.schema) as writer:
        writer.write_table(table)
    return parts


def from_ipc(data: Any) -> pa.ChunkedArray:
    return pa.ipc.open_stream(data).read_all().column(0)


def digest_column(column: pa.ChunkedArray) -> str:
    """The digest that the column would have as a cache object."""
    return digest_bytes(*to_ipc(column))


def digest_stretches(column: pa.ChunkedArray, bounds: Sequence[tuple[int, int]]) -> list[str]:
    """`digest_column` of each, as if it stood alone. The schema's message is the same for all."""
    schema, array, digests = pa.schema([("", column.type)]), as_array(column), []
    head = schema.serialize().to_pybytes()
    for start, stop in bounds:
        # The copy leaves the neighbours' values out of the padding.
        batch = pa.RecordBatch.from_arrays([pa.concat_arrays([array[start:stop]])], schema=schema)
        digests.append(digest_bytes(head, batch.serialize(), _END_OF_STREAM))
    return digests


class Pick(NamedTuple):
    """Rows that are wanted from a reference."""

    ref: "Ref"
    positions: Indices
    slots: Indices  # their places in the result


class Seams(NamedTuple):
    """The rows at which the files of a block end, where it is a group of them."""

    ends: tuple[int, ...]
    stop_batches: bool  # Not where each file is a row.

    def within(self, start: int, stop: int) -> "Seams":
        """Those strictly inside, each once, counted from `start`."""
        inside = self.ends[bisect_right(self.ends, start) : bisect_left(self.ends, stop)]
        return Seams(tuple(end - start for end in dict.fromkeys(inside)), self.stop_batches)


class Ref:
    num_rows: int
    nbytes: int  # roughly, once read
    children: Sequence["Ref"] = ()
    is_direct = False  # Whether some rows can be taken without decoding or copying the others.
    seams: Seams | None = None  # of an origin

    @cached_property
    def identity(self) -> str:
        """Equal identities have equal values. It takes no read, so a copy of a file has another."""
        return key_of(type(self).__name__, self._details(), [child.identity for child in self.children])

    def _details(self) -> object:
        return self.num_rows

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        raise NotImplementedError

    def view(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        """Like `read`, for values that may be wanted again soon."""
        return reader.remembered(self, kind)

    def view_rows(self, reader: "Reader", kind: pa.DataType, start: int, stop: int) -> pa.ChunkedArray:
        return self.view(reader, kind).slice(start, stop - start)

    def sources_of(self, pick: Pick, reader: "Reader", kind: pa.DataType) -> list[Pick]:
        """Where these rows are to be taken from, unless it is from here."""
        return []

    def holding(self, reader: "Reader", kind: pa.DataType, positions: Indices) -> tuple[pa.ChunkedArray, Indices]:
        """A column that has these rows, and where."""
        return self.view(reader, kind), positions

    def is_mapped_as(self, kind: pa.DataType) -> bool:
        """Whether what it reads is a file's pages, and so takes none of the process's memory."""
        return False

    def slow_parts(self, reader: "Reader") -> Iterable["Ref"]:
        """Those that viewing it would have to download, or to decode from a file."""
        # The identity of data in memory takes a pass over it.
        if not self.children or (not self.holds_data and reader.has(self)):
            return ()
        return [part for child in self.children for part in child.slow_parts(reader)]

    @property
    def fetch_group(self) -> object:
        """Slow parts that agree in this are fetched together."""
        return self.identity

    def fetch(self, group: Sequence["Ref"], reader: "Reader") -> Mapping[str, Any]:
        """In any thread. Gives, by identity, what `reader.prefetched` is to give to the read of each."""
        raise NotImplementedError

    @cached_property
    def holds_data(self) -> bool:
        """Whether rows, and not just their names, travel with it."""
        return any(child.holds_data for child in self.children)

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
    is_direct = True

    def __init__(self, stored: Object) -> None:
        self.object, self.num_rows, self.nbytes = stored, stored.num_rows, stored.nbytes
        self.identity, self.holds_data = stored.digest, stored.data is not None

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        data = self.object.data or reader.prefetched(self) or reader.get_object(self.identity)
        return conform_all(from_ipc(data).chunks, kind)

    def slow_parts(self, reader: "Reader") -> Iterable[Ref]:
        is_here = self.holds_data or reader.has(self) or not any(cache.is_remote for cache in reader.caches)
        return () if is_here or held_in_tier([self.identity]) else (self,)

    def fetch(self, group: Sequence[Ref], reader: "Reader") -> Mapping[str, Any]:
        return {self.identity: reader.get_object(self.identity)}

    def is_mapped_as(self, kind: pa.DataType) -> bool:
        return self.object.data is None and self.object.type == kind


class InMemory(Ref):
    """The user's own Arrow data, not copied."""

    holds_data = is_direct = True

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column, self.num_rows, self.nbytes = column, len(column), column.nbytes

    def _details(self) -> object:
        return digest_column(self._column)

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return conform_all(self._column.chunks, kind)

    # Remembering would take the identity, and so a pass over the data.
    view = read

    def _slice(self, start: int, stop: int) -> Ref:
        return InMemory(self._column.slice(start, stop - start))

    def __getstate__(self) -> dict[str, Any]:
        # A pickled slice would carry the whole table's buffers.
        return {**vars(self), "_column": b"".join(to_ipc(self._column))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _column=from_ipc(state["_column"]))


class Nulls(Ref):
    is_direct = True

    def __init__(self, num_rows: int) -> None:
        self.num_rows, self.nbytes = num_rows, 0

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return pa.chunked_array([pa.nulls(self.num_rows, kind)])

    def _slice(self, start: int, stop: int) -> Ref:
        return Nulls(stop - start)


class Slice(Ref):
    def __init__(self, whole: Ref, start: int, stop: int) -> None:
        self.children, self._start, self.num_rows = (whole,), start, stop - start
        self.nbytes, self.is_direct = whole.nbytes * self.num_rows // max(whole.num_rows, 1), whole.is_direct

    def _details(self) -> object:
        return self._start, self.num_rows

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return self.children[0].view_rows(reader, kind, self._start, self._start + self.num_rows)

    view = read

    def sources_of(self, pick: Pick, reader: "Reader", kind: pa.DataType) -> list[Pick]:
        return [Pick(self.children[0], pick.positions + self._start, pick.slots)]

    def _slice(self, start: int, stop: int) -> Ref:
        return Slice(self.children[0], self._start + start, self._start + stop)


class Concat(Ref):
    def __init__(self, parts: Sequence[Ref]) -> None:
        self.children = parts
        self._offsets = [0, *accumulate(part.num_rows for part in parts)]
        self.num_rows, self.nbytes = self._offsets[-1], sum(part.nbytes for part in parts)
        self.is_direct = all(part.is_direct for part in parts)

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return pa.chunked_array([chunk for part in self.children for chunk in part.read(reader, kind).chunks], kind)

    def view(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return self.view_rows(reader, kind, 0, self.num_rows)

    def view_rows(self, reader: "Reader", kind: pa.DataType, start: int, stop: int) -> pa.ChunkedArray:
        columns = [part.view_rows(reader, kind, *bounds) for part, bounds in self._overlapping(start, stop)]
        return columns[0] if len(columns) == 1 else pa.chunked_array([c for each in columns for c in each.chunks], kind)

    def sources_of(self, pick: Pick, reader: "Reader", kind: pa.DataType) -> list[Pick]:
        parts = taking.by_part(self._offset_array, pick.positions, pick.slots)
        return [Pick(self.children[at], within, slots) for at, within, slots in parts]

    def parts_with(self, positions: Indices) -> list[Ref]:
        return [self.children[at - 1] for at in np.unique(np.searchsorted(self._offset_array, positions, "right"))]

    @cached_property
    def _offset_array(self) -> Indices:
        return np.array(self._offsets)

    def _slice(self, start: int, stop: int) -> Ref:
        return concat([part.slice(*bounds) for part, bounds in self._overlapping(start, stop)])

    def _overlapping(self, start: int, stop: int) -> Iterator[tuple[Ref, tuple[int, int]]]:
        at = bisect_right(self._offsets, start) - 1
        while at < len(self.children) and self._offsets[at] < stop:
            part, offset = self.children[at], self._offsets[at]
            yield part, (max(start - offset, 0), min(stop - offset, part.num_rows))
            at += 1

    def segments(self) -> Iterator[Ref]:
        for part in self.children:
            yield from part.segments()


def concat(parts: Sequence[Ref]) -> Ref:
    return parts[0] if len(parts) == 1 else Concat(parts)


class Filtered(Ref):
    def __init__(self, whole: Ref, mask: Ref, num_rows: int) -> None:
        self.children, self.num_rows = (whole, mask), num_rows
        self.holds_data = whole.holds_data  # A mask is small enough to send.
        self.nbytes, self.is_direct = whole.nbytes * num_rows // max(whole.num_rows, 1), whole.is_direct

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        whole, mask = self.children
        return whole.read(reader, kind).filter(mask.read(reader, pa.bool_()))

    def view_rows(self, reader: "Reader", kind: pa.DataType, start: int, stop: int) -> pa.ChunkedArray:
        if not self.is_direct or stop - start != 1:
            return super().view_rows(reader, kind, start, stop)
        row = int(self._kept(reader)[start])
        return self.children[0].view_rows(reader, kind, row, row + 1)

    def sources_of(self, pick: Pick, reader: "Reader", kind: pa.DataType) -> list[Pick]:
        # Of what has to be decoded, only the rows that stay are worth keeping.
        return [Pick(self.children[0], self._kept(reader)[pick.positions], pick.slots)] if self.is_direct else []

    def _kept(self, reader: "Reader") -> Indices:
        return to_numpy(self._rows_kept.view(reader, pa.int64()).chunk(0))

    @cached_property
    def _rows_kept(self) -> Ref:
        return _WhereTrue(self.children[1], self.num_rows)


class _WhereTrue(Ref):
    def __init__(self, mask: Ref, num_rows: int) -> None:
        self.children, self.num_rows, self.nbytes = (mask,), num_rows, 8 * num_rows

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        mask = self.children[0].read(reader, pa.bool_())
        return pa.chunked_array([from_numpy(np.arange(len(mask))).filter(as_array(mask))])


class Overlay(Ref):
    """`top` in the rows that `mask` marks, and `base` in the others."""

    def __init__(self, base: Ref, top: Ref, mask: Ref) -> None:
        self.children, self.num_rows, self.nbytes = (base, top, mask), top.num_rows, base.nbytes + top.nbytes

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        base, top, mask = self.children
        both = pa.chunked_array(base.read(reader, kind).chunks + top.read(reader, kind).chunks, kind)
        is_top = to_numpy(as_array(mask.read(reader, pa.bool_())))
        return both.take(from_numpy(np.arange(self.num_rows) + is_top * self.num_rows))


class Widened(Ref):
    """A column of one type among values of a wider one. What was 1.0 in it must not read as the stored 1."""

    def __init__(self, inner: Ref, kind: pa.DataType) -> None:
        self.children, self._kind, self.num_rows, self.nbytes = (inner,), kind, inner.num_rows, inner.nbytes

    def _details(self) -> object:
        return pack_type(self._kind)

    def read(self, reader: "Reader", kind: pa.DataType) -> pa.ChunkedArray:
        return conform_all(self.children[0].read(reader, self._kind).chunks, kind)

    def _slice(self, start: int, stop: int) -> Ref:
        return Widened(self.children[0].slice(start, stop), self._kind)
