"""Reads column references, and remembers the latest."""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from oncemap.cache.digest import digest_bytes
from oncemap.cache.store import Cache, MissingObjectError
from oncemap.refs import Object, Ref, Stored, to_ipc
from oncemap.values.types import pack_type

_MAX_REMEMBERED_COLUMNS = 16_384  # Each may be a memory map, of which a process may have 65,530.


class Reader:
    """Not for use by two threads at once."""

    def __init__(self, caches: Sequence[Cache], max_bytes: int = sys.maxsize, min_columns: int = 1) -> None:
        self.caches, self._max_bytes, self._min_columns = caches, max_bytes, min_columns
        self._remembered: OrderedDict[str, tuple[pa.ChunkedArray, int]] = OrderedDict()
        self._bytes = 0
        # The references that the current read needs, so that those in one file can be fetched together.
        self.wanted: list[Ref] = []
        self.fetched: dict[str, pa.ChunkedArray] = {}

    def get_object(self, digest: str) -> pa.Buffer:
        for cache in self.caches[:-1]:
            try:
                return cache.get_object(digest)
            except MissingObjectError:
                continue
        return self.caches[-1].get_object(digest)

    def columns(self, refs: Mapping[str, Ref], kinds: Mapping[str, pa.DataType]) -> dict[str, pa.ChunkedArray]:
        self.wanted = list(refs.values())
        try:
            return {name: ref.view(self, kinds[name]) for name, ref in refs.items()}
        finally:
            self.wanted, self.fetched = [], {}

    def table(self, refs: Mapping[str, Ref], schema: pa.Schema) -> pa.Table:
        columns = self.columns(refs, dict(zip(schema.names, schema.types, strict=True)))
        return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)

    def has(self, ref: Ref) -> bool:
        return ref.identity in self._remembered

    def remembered(self, ref: Ref, kind: pa.DataType) -> pa.ChunkedArray:
        column, size = self._remembered.get(ref.identity, (None, 0))
        if column is not None and column.type == kind:
            self._remembered.move_to_end(ref.identity)
            return column
        column = ref.read(self, kind)
        is_mapped = isinstance(ref, Stored) and ref.object.type == kind and ref.object.data is None
        size = 0 if is_mapped else column.get_total_buffer_size()
        self._bytes += size - self._remembered.pop(ref.identity, (None, 0))[1]
        self._remembered[ref.identity] = (column, size)
        while len(self._remembered) > (self._min_columns if self._bytes > self._max_bytes else _MAX_REMEMBERED_COLUMNS):
            self._bytes -= self._remembered.popitem(last=False)[1][1]
        return column


def store(array: pa.Array | pa.ChunkedArray, cache: Cache | None) -> Object:
    """Without a cache the object carries its data."""
    data: Any = to_ipc(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))
    details = (len(array), data.size, pack_type(array.type))
    if cache is None:
        return Object(digest_bytes(data), *details, data.to_pybytes())
    return Object(cache.put_object(data), *details)
