"""Decoded copies on disk, of stretches that are costly to decode and are read in random order again and again."""

from contextlib import suppress

import pyarrow as pa

from oncemap.cache.digest import key_of
from oncemap.cache.store import MissingObjectError
from oncemap.reader import Reader, store
from oncemap.refs import Object, Pick, Ref, Stored, from_ipc, to_ipc
from oncemap.values.types import pack_type


class Mapped(Ref):
    """The copy is an object in the cache, so one process decodes it for all."""

    is_direct = True

    def __init__(self, inner: Ref) -> None:
        self.children, self.num_rows, self.nbytes = (inner,), inner.num_rows, inner.nbytes
        self._stored: Object | None = None

    def sources_of(self, pick: Pick, reader: Reader, kind: pa.DataType) -> list[Pick]:
        return [pick._replace(ref=self.children[0])] if self.children[0].is_direct else []

    def view(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        cache = reader.caches[0]
        self._stored = self._stored or cache.get_record("sources", self._key(kind), Object)
        if self._stored is not None and self._stored.type == kind:
            with suppress(MissingObjectError):
                return Stored(self._stored).view(reader, kind)
        column = self.read(reader, kind)
        self._stored = store(column, cache)
        cache.put_record("sources", self._key(kind), self._stored)
        return column

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        return self.children[0].read(reader, kind)

    def _key(self, kind: pa.DataType) -> str:
        return key_of(self.identity, pack_type(kind))


class InTier(Ref):
    """The copy is in this machine's bounded tier, for a reader that needs few blocks at a time."""

    is_direct = True

    def __init__(self, inner: Ref) -> None:
        self.children, self.num_rows, self.nbytes = (inner,), inner.num_rows, inner.nbytes

    def is_mapped_as(self, kind: pa.DataType) -> bool:
        return True

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        key = key_of(self.identity, pack_type(kind))
        return from_ipc(reader.caches[0].tier.derived(key, lambda: to_ipc(self.children[0].read(reader, kind))))
