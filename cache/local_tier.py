"""Copies on this machine's disk, bounded in size: of a remote cache's objects, and of what a loader decodes."""

import glob
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import pyarrow as pa

from oncemap.cache.digest import DIGEST_LENGTH, digest_bytes
from oncemap.cache.storage import LocalStorage

DEFAULT_LIMIT_BYTES = 20 << 30
_SCANS_PER_LIMIT = 16


def user_cache_folder() -> str:
    """The default cache, which also holds the local tier."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "oncemap")


class LocalTier:
    """Shared by all processes of a user. Evicts the least recently used; mapped files survive that."""

    def __init__(self, folder: str, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._bytes_until_scan = 0

    def use(self, name: str) -> str:
        """Where the copy is, if there is one."""
        path = os.path.join(self._folder, name[:2], name)
        with suppress(OSError):
            os.utime(path)
        return path

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self._folder, name[:2], name))

    def add(self, name: str, *parts: Any) -> None:
        size = sum(map(len, parts))
        # The bucket has the object, so a full or read-only disk costs speed and nothing else.
        with suppress(OSError):
            self._bytes_until_scan -= size
            if self._bytes_until_scan < 0:
                os.makedirs(os.path.dirname(self._folder), mode=0o700, exist_ok=True)
                self._bytes_until_scan = self._limit_bytes // _SCANS_PER_LIMIT
                self._shrink_to(self._limit_bytes - self._bytes_until_scan - size)
            LocalStorage().write(self.use(name), *parts)

    def derived(self, key: str, make: Callable[[], Sequence[Any]]) -> pa.Buffer:
        """Data that only this machine keeps. It is made unless it is here and whole; its digest follows it."""
        name = f"{key}.arrow"
        if (found := self._checked(name)) is None:
            parts = make()
            self.add(name, *parts, digest_bytes(*parts).encode())
            found = self._checked(name) or pa.py_buffer(b"".join(parts))
        return found

    def _checked(self, name: str) -> pa.Buffer | None:
        with suppress(OSError), pa.memory_map(self.use(name)) as file:
            data = file.read_buffer(max(file.size() - DIGEST_LENGTH, 0))
            return data if data.size and digest_bytes(data).encode() == file.read() else None
        return None

    def _shrink_to(self, size: int) -> None:
        copies = []
        for path in glob.glob(f"{glob.escape(self._folder)}/*/*.arrow"):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                copies.append((status.st_mtime_ns, status.st_size, path))
        for _, copy_size, path in sorted(copies, reverse=True):
            size -= copy_size
            if size < 0:
                LocalStorage().remove(path)


_tiers = cache(LocalTier)


def local_tier(limit_bytes: int) -> LocalTier:
    """That of this machine, whichever the cache was configured on."""
    return _tiers(os.path.join(user_cache_folder(), "tier"), limit_bytes)
