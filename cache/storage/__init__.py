"""Files by URL: the few primitives that the cache, the readers and the writers are built on."""

import os
from collections.abc import Mapping
from typing import Any

from oncemap.cache.storage.base import FileVersion, SourceChangedError, Storage, StorageError, public_url
from oncemap.cache.storage.local import LocalStorage
from oncemap.cache.storage.remote import RemoteStorage

__all__ = ["FileVersion", "LocalStorage", "SourceChangedError", "Storage", "StorageError", "locate", "public_url"]


def locate(place: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> tuple[Storage, str]:
    """The storage that serves a path or URL, and a name for it that is valid from any directory."""
    url = os.fspath(place).removeprefix("file://")
    if "://" in url:
        return RemoteStorage(options or {}), url.rstrip("/")
    return LocalStorage(), os.path.abspath(os.path.expanduser(url))
