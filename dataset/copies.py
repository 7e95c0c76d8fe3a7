"""Decoded copies on disk, of stretches that are costly to decode and are read in random order again and again."""

from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from oncemap.cache.digest import key_of
from oncemap.cache.store import MissingObjectError
from oncemap.reader import Reader, store
from oncemap.refs import Object, Pick, Ref, Stored, from_ipc, to_ipc
from oncemap.values.types import pack_type


class _Copy(Ref):
    is_direct = True

    def __init__(self, inner: Ref) -> None:
        self.children, self.num_rows, self.nbytes = (inner,), inner.num_rows, inner.nbytes

    def key(self, kind: pa.DataType) -> str:
        return key_of(self.identity, pack_type(kind))


class Mapped(_Copy):
    """The copy is an object in the cache, so one process decodes it for all; or in the tier, if that is a bucket."""

    def __init__(self, inner: Ref, kind: pa.DataType = None) -> None:
        """Only with the type that it will be read as can it tell whether it has anything to fetch."""
        super().__init__(inner)
        self._stored: Object | None = None
        self._in_tier, self._kind = InTier(inner), kind

    def sources_of(self, pick: Pick, reader: Reader, kind: pa.DataType) -> list[Pick]:
        return [pick._replace(ref=self.children[0])] if self.children[0].is_direct else []

    def view(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        cache = reader.caches[0]
        if cache.storage.is_remote:
            return self._in_tier.view(reader, kind)
        self._stored = self._stored or cache.get_record("sources", self.key(kind), Object)
        if self._stored is not None and self._stored.type == kind:
            with suppress(MissingObjectError):
                return Stored(self._stored).view(reader, kind)
        column = self.read(reader, kind)
        self._stored = store(column, cache)
        cache.put_record("sources", self.key(kind), self._stored)
        return column

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        return self.children[0].read(reader, kind)

    def slow_parts(self, reader: Reader) -> Iterable[Ref]:
        (inner,), cache = self.children, reader.caches[0]
        if inner.is_direct:
            return inner.slow_parts(reader)
        if self._kind is None or self._stored or reader.has(self._in_tier):
            return ()
        if cache.storage.is_remote:
            is_made = self._in_tier.is_made(reader, self._kind)
        else:
            is_made = cache.get_record("sources", self.key(self._kind), Object) is not None
        return () if is_made else inner.slow_parts(reader)


class InTier(_Copy):
    """The copy is in this machine's bounded tier, for a reader that needs few blocks at a time."""

    def is_mapped_as(self, kind: pa.DataType) -> bool:
        return True

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        tier = reader.caches[0].tier
        return from_ipc(tier.derived(self.key(kind), lambda: to_ipc(self.children[0].read(reader, kind))))

    def is_made(self, reader: Reader, kind: pa.DataType) -> bool:
        return reader.caches[0].tier.has(f"{self.key(kind)}.arrow")

    def slow_parts(self, reader: Reader) -> Iterable[Ref]:
        """The loader makes these copies ahead by itself."""
        return ()
