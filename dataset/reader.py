"""Reads column references, and remembers the latest."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from oncemap.cache.digest import digest_bytes
from oncemap.cache.store import Cache, MissingObjectError
from oncemap.refs import Object, Ref, Stored, to_ipc
from oncemap.values.types import pack_type

_MAX_REMEMBERED_COLUMNS = 4096


class Reader:
    """Not for use by two threads at once."""

    def __init__(self, caches: Sequence[Cache], max_bytes: int = 0) -> None:
        self._caches, self._max_bytes = caches, max_bytes
        self._remembered: OrderedDict[str, tuple[pa.ChunkedArray, int, int]] = OrderedDict()
        self._bytes = self._round = 0
        # The references that the current read needs, so that those in one file can be fetched together.
        self.wanted: list[Ref] = []
        self.fetched: dict[str, pa.ChunkedArray] = {}

    def get_object(self, digest: str) -> pa.Buffer:
        for cache in self._caches[:-1]:
            try:
                return cache.get_object(digest)
            except MissingObjectError:
                continue
        return self._caches[-1].get_object(digest)

    def columns(self, refs: Mapping[str, Ref], kinds: Mapping[str, pa.DataType]) -> dict[str, pa.ChunkedArray]:
        """Whatever the limit, these stay in memory until the next read, which often wants them again."""
        self._round += 1
        self.wanted = list(refs.values())
        try:
            return {name: self.remembered(ref, kinds[name]) for name, ref in refs.items()}
        finally:
            self.wanted, self.fetched = [], {}
            self._forget_oldest()

    def table(self, refs: Mapping[str, Ref], schema: pa.Schema) -> pa.Table:
        columns = self.columns(refs, dict(zip(schema.names, schema.types, strict=True)))
        return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)

    def has(self, ref: Ref) -> bool:
        return ref.identity in self._remembered

    def remembered(self, ref: Ref, kind: pa.DataType) -> pa.ChunkedArray:
        column, size, _ = self._remembered.pop(ref.identity, (None, 0, 0))
        self._bytes -= size
        if column is None or column.type != kind:
            column = ref.read(self, kind)
            is_mapped = all(isinstance(part, Stored) and part.object.type == kind for part in ref.segments())
            size = 0 if is_mapped and self._max_bytes else column.get_total_buffer_size() + 1
        self._remembered[ref.identity] = (column, size, self._round)
        self._bytes += size
        return column

    def _forget_oldest(self) -> None:
        while self._bytes > self._max_bytes or len(self._remembered) > _MAX_REMEMBERED_COLUMNS:
            if next(iter(self._remembered.values()))[2] == self._round:
                return
            self._bytes -= self._remembered.popitem(last=False)[1][1]


def store(array: pa.Array, cache: Cache | None) -> Object:
    """Without a cache the object carries its data."""
    data: Any = to_ipc(pa.chunked_array([array]))
    details = (len(array), data.size, pack_type(array.type))
    if cache is None:
        return Object(digest_bytes(data), *details, data.to_pybytes())
    return Object(cache.put_object(data), *details)
