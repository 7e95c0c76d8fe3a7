"""The cache: immutable objects named by their content, and small records named by keys."""

import errno
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, TypeVar

import msgspec
import pyarrow as pa

from oncemap.cache.digest import DIGEST_LENGTH, digest_bytes, key_of
from oncemap.cache.leases import Lease
from oncemap.cache.local_tier import DEFAULT_LIMIT_BYTES, LocalTier, local_tier, user_cache_folder
from oncemap.cache.processes import Process, this_process
from oncemap.cache.storage import LocalStorage, StorageError, locate, public_url
from oncemap.cache.storage.local import stamp_of
from oncemap.cache.storage.requests import aside, at_once, soon

FORMAT_VERSION = 1
RECORD_MAGIC = b"oncemap%d\n" % FORMAT_VERSION
_MAX_REMEMBERED_FILES = 100_000
_POLL_SECONDS = 0.2

Shelf = Literal["blocks", "steps", "sources", "history", "runs"]
T = TypeVar("T")

_verified: dict[str, str] = {}  # path -> the stamp that it had when its digest was checked
_seen_buckets: set[str] = set()


class MissingObjectError(StorageError):
    """An object is absent or fails its digest. Whoever knows how it was made can make it again."""

    def __init__(self, message: str, digest: str = "") -> None:
        super().__init__(message)
        self.digest = digest


class Cache:
    """Writers need no lock: every write is atomic, and what two of them write under one name is as good."""

    def __init__(
        self,
        place: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        tier_bytes: int = DEFAULT_LIMIT_BYTES,
        beneath: "Cache | None" = None,
    ) -> None:
        """What this one lacks is looked for in `beneath`, which is never written to."""
        self.storage, self.place = locate(place, storage_options)
        if not self.storage.is_remote:
            self.storage = LocalStorage(self.place, is_private=self.place == user_cache_folder())
        self.root = f"{self.place}/v{FORMAT_VERSION}"
        self.tier_bytes, self._beneath = tier_bytes, beneath if beneath and beneath.root != self.root else None
        self._id: bytes | None = None
        self._prepared_by: Process | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cache) and (other.root, other._beneath) == (self.root, self._beneath)

    def __hash__(self) -> int:
        return hash(self.root)

    @property
    def tier(self) -> LocalTier:
        return local_tier(self.tier_bytes)

    @property
    def _tier(self) -> LocalTier | None:
        return self.tier if self.storage.is_remote else None

    @property
    def is_remote(self) -> bool:
        return self.storage.is_remote or (self._beneath is not None and self._beneath.is_remote)

    def soon(self, action: Callable[[], object], nbytes: int = 0) -> None:
        """With a bucket, and within `overlapping`, it does not wait. Every write goes this way."""
        soon(action, nbytes) if self.storage.is_remote else action()

    def prepare(self) -> None:
        """Fails now, before any work, if results could not be stored."""
        try:
            self.storage.write(f"{self.root}/FORMAT", RECORD_MAGIC)
            if not self.storage.is_remote:
                # Another machine may have a cache of its own under the same path.
                self.storage.write_new(f"{self.root}/ID", os.urandom(16).hex().encode())
                self._id = self.storage.read(f"{self.root}/ID")
        except OSError as error:
            kind = PermissionError if isinstance(error, PermissionError) else StorageError
            raise kind(
                f"The cache at {public_url(self.place)} is not writable: {error}\n"
                "Point ONCEMAP_CACHE or oncemap.configure(cache=...) at a place that is."
            ) from None
        self._prepared_by = this_process()
        if self._beneath is not None and not self._beneath.storage.exists(f"{self._beneath.root}/FORMAT"):
            warnings.warn(f"There is no team cache at {public_url(self._beneath.place)}.", stacklevel=1)

    def check_shared(self) -> None:
        """For workers: fails unless this is the very cache that the driver prepared."""
        name, expected = ("ID", self._id) if self._id else ("FORMAT", RECORD_MAGIC)
        if self._prepared_by == this_process() or self.root in _seen_buckets:
            return
        if self.storage.read(f"{self.root}/{name}") != expected:
            raise StorageError(
                f"A worker cannot see the cache at {public_url(self.place)}. "
                "On a cluster the cache must be a bucket, or a folder that every node mounts."
            )
        if self.storage.is_remote:
            _seen_buckets.add(self.root)

    def object_url(self, digest: str) -> str:
        is_beneath = self._beneath is not None and not self.storage.exists(self._object_url(digest))
        return (self._beneath if is_beneath and self._beneath else self)._object_url(digest)

    def _object_url(self, digest: str) -> str:
        return f"{self.root}/objects/{digest[:2]}/{digest}.arrow"

    def has_object(self, digest: str) -> bool:
        if self.storage.exists(self._object_url(digest)):
            return True
        is_beneath = self._beneath is not None and self._beneath.has_object(digest)
        return is_beneath and not self.storage.exists(self.record_url("sources", key_of("damaged", digest)))

    def has_objects(self, digests: Sequence[str]) -> bool:
        return all(at_once(self.has_object, digests) if self.is_remote else map(self.has_object, digests))

    def put_object(self, *parts: Any) -> str:
        digest = digest_bytes(*parts)
        self.soon(partial(self._write, self._object_url(digest), *parts), sum(map(len, parts)))
        if self._tier:
            self._tier.add(f"{digest}.arrow", *parts)
        return digest

    def get_object(self, digest: str) -> pa.Buffer:
        """The verified content, memory-mapped where it is on this machine."""
        for cache in filter(None, (self, self._beneath)):
            if (content := cache._load(digest)) is not None:
                return content
        # Once it is gone, the records that name it are misses.
        with suppress(OSError):
            self.storage.remove(self._object_url(digest))
            if self._beneath is not None:
                self.put_record("sources", key_of("damaged", digest), True)
        url = public_url(self._object_url(digest))
        raise MissingObjectError(f"The cache object {url} is missing or damaged.", digest)

    def _load(self, digest: str) -> pa.Buffer | None:
        url, tier = self._object_url(digest), self._tier
        mapped = _map_verified(tier.use(f"{digest}.arrow") if tier else url, digest)
        if mapped is None and tier and (data := self.storage.read(url)) is not None and digest_bytes(data) == digest:
            tier.add(f"{digest}.arrow", data)
            return _map_verified(tier.use(f"{digest}.arrow"), digest) or pa.py_buffer(data)
        return mapped

    def get_record(self, shelf: Shelf, key: str, kind: type[T]) -> T | None:
        """None if the record is absent or damaged."""
        with suppress(msgspec.DecodeError):
            if (body := self.record_body(shelf, key)) is not None:
                return msgspec.msgpack.decode(body, type=kind)
        return self._beneath.get_record(shelf, key, kind) if self._beneath else None

    def record_body(self, shelf: Shelf, key: str) -> memoryview | None:
        data = self.storage.read(self.record_url(shelf, key)) or b""
        body = memoryview(data)[len(RECORD_MAGIC) + DIGEST_LENGTH :]
        return body if data.startswith(_record_header(key, body)) else None

    def put_record(self, shelf: Shelf, key: str, record: object) -> None:
        body = msgspec.msgpack.encode(record)
        self.soon(partial(self._write, self.record_url(shelf, key), _record_header(key, body) + body))

    def put_hint(self, shelf: Shelf, key: str, record: object) -> None:
        """A record that only saves time or explains, and so is not worth waiting for a bucket."""
        put = partial(self.put_record, shelf, key, record)
        aside(put) if self.storage.is_remote else put()

    def record_url(self, shelf: Shelf | Literal["leases"], key: str) -> str:
        return f"{self.root}/{shelf}/{key[:2]}/{key}"

    def lease(self, key: str, owner: str = "") -> Lease:
        return Lease(self.storage, self.record_url("leases", key), owner)

    @contextmanager
    def turn_at(self, key: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Waits for a lease, for work that cannot be shared."""
        lease = self.lease(key)
        while not lease.acquire():
            on_wait()
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            lease.release()

    def _write(self, url: str, *parts: Any) -> None:
        try:
            self.storage.write(url, *parts)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise StorageError(
                error.errno,
                f"The disk of the cache at {public_url(self.place)} is full. What is finished is kept. "
                "Make room, as with `oncemap cache prune`, and run the job again.",
            ) from None


def held_in_tier(digests: list[str]) -> list[str]:
    """Those of which this machine has a copy."""
    return [digest for digest in digests if local_tier(DEFAULT_LIMIT_BYTES).has(f"{digest}.arrow")]


def _record_header(key: str, body: bytes | memoryview) -> bytes:
    # The key is in the checksum, so a record that was copied to another name is damaged.
    return RECORD_MAGIC + digest_bytes(key.encode() + body).encode()


def _map_verified(path: str, digest: str) -> pa.Buffer | None:
    try:
        stamp = stamp_of(os.stat(path))
        with pa.memory_map(path) as file:
            content = file.read_buffer()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if _verified.get(path) != stamp:
        if not content.size or digest_bytes(content) != digest:
            return None
        if len(_verified) >= _MAX_REMEMBERED_FILES:
            _verified.clear()
        _verified[path] = stamp
    return content
