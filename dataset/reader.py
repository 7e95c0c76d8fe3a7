"""Reads column references, and remembers the latest."""

import functools
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import pyarrow as pa

from oncemap.cache.digest import digest_bytes
from oncemap.cache.store import Cache, MissingObjectError
from oncemap.refs import Object, Ref, to_ipc
from oncemap.values.types import pack_type

if TYPE_CHECKING:
    from concurrent.futures import Future

SHARED_READER_BYTES = 1 << 30
MAX_UNCOPIED_BYTES = SHARED_READER_BYTES // 4  # A larger dataset that is read in random order gets decoded copies.
_MAX_REMEMBERED_COLUMNS = 16_384  # Each may be a memory map, of which a process may have 65,530.
# A copy that the tier has evicted takes room for as long as it is mapped. So many stay, for a loader's open blocks.
_MIN_MAPPED_COLUMNS = 1024


class _Remembered(NamedTuple):
    column: pa.ChunkedArray
    nbytes: int
    mapped_bytes: int


class Reader:
    """Not for use by two threads at once."""

    def __init__(self, caches: Sequence[Cache], max_bytes: int = sys.maxsize, min_columns: int = 1) -> None:
        self.caches, self._max_bytes, self.min_columns = caches, max_bytes, min_columns
        self._remembered: OrderedDict[str, _Remembered] = OrderedDict()
        self._bytes = self._mapped_bytes = 0
        self.bytes_decoded = 0  # ever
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

    def prefetched(self, ref: Ref) -> Any:
        """What a thread was fetching for it, or None."""
        if (fetch := under_way(os.getpid()).get(ref.identity)) is None:
            return None
        with suppress(Exception):
            return fetch.result()[ref.identity]
        return None

    def has(self, ref: Ref) -> bool:
        return ref.identity in self._remembered

    def remembered(self, ref: Ref, kind: pa.DataType) -> pa.ChunkedArray:
        found = self._remembered.get(ref.identity)
        if found is not None and found.column.type == kind:
            self._remembered.move_to_end(ref.identity)
            return found.column
        return self._remember(ref, kind, ref.read(self, kind))

    def _remember(self, ref: Ref, kind: pa.DataType, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if ref.identity in self._remembered:
            self._forget(ref.identity)
        size, is_mapped = column.get_total_buffer_size(), ref.is_mapped_as(kind)
        entry = self._remembered[ref.identity] = _Remembered(column, size * (not is_mapped), size * is_mapped)
        self._bytes, self._mapped_bytes = self._bytes + entry.nbytes, self._mapped_bytes + entry.mapped_bytes
        self.bytes_decoded += entry.nbytes
        while len(self._remembered) > self._columns_allowed():
            self._forget(next(iter(self._remembered)))
        return column

    def _columns_allowed(self) -> int:
        if self._bytes > self._max_bytes:
            return self.min_columns
        is_over_tier = self.caches and self._mapped_bytes > self.caches[0].tier_bytes
        return _MIN_MAPPED_COLUMNS if is_over_tier else _MAX_REMEMBERED_COLUMNS

    def _forget(self, identity: str) -> None:
        entry = self._remembered.pop(identity)
        self._bytes, self._mapped_bytes = self._bytes - entry.nbytes, self._mapped_bytes - entry.mapped_bytes


@functools.cache
def under_way(process_id: int) -> "WeakValueDictionary[str, Future[Mapping[str, Any]]]":
    """What `prefetch.py` is fetching, by the identity of each reference."""
    return WeakValueDictionary()


@functools.cache
def _shared(process_id: int) -> tuple[Reader, threading.RLock]:
    return Reader((), SHARED_READER_BYTES), threading.RLock()


def seen_earlier(ref: Ref, kind: pa.DataType) -> pa.ChunkedArray | None:
    """What the program has looked at need not be decoded again for a step that runs in its process."""
    found = _shared(os.getpid())[0]._remembered.get(ref.identity)
    return found.column if found is not None and found.column.type == kind else None


class borrowed_reader:
    """Lends a reader for some caches: by default the one that this process keeps for blocks which are read again."""

    def __init__(self, caches: Sequence[Cache], num_columns: int = 1, own: Reader | None = None) -> None:
        self._caches, self._num_columns = caches, num_columns
        self._reader, self._lock = _shared(os.getpid()) if own is None else (own, threading.RLock())

    def __enter__(self) -> Reader:
        self._lock.acquire()
        self._reader.caches, self._reader.min_columns = self._caches, 2 * self._num_columns
        return self._reader

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def store(array: pa.Array | pa.ChunkedArray, cache: Cache | None) -> Object:
    """Without a cache the object carries its data."""
    parts = to_ipc(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))
    details = (len(array), sum(map(len, parts)), pack_type(array.type))
    if cache is None:
        return Object(digest_bytes(*parts), *details, b"".join(parts))
    return Object(cache.put_object(*parts), *details)
