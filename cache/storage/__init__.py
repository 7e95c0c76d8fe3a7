"""Files by URL: the few primitives that the cache, the readers and the writers are built on."""

import os
import re
from collections.abc import Mapping
from typing import Any

from oncemap.cache.storage.base import FileVersion, SourceChangedError, Storage, StorageError, public_url
from oncemap.cache.storage.hub import HubStorage
from oncemap.cache.storage.local import LocalStorage
from oncemap.cache.storage.remote import RemoteStorage
from oncemap.cache.storage.s3 import S3Storage
from oncemap.cache.storage.web import WebStorage

__all__ = [
    "FileVersion",
    "LocalStorage",
    "SourceChangedError",
    "Storage",
    "StorageError",
    "full_name",
    "locate",
    "public_url",
    "spelt_as",
]

_S3 = ("s3://", "s3a://")
_BY_PREFIX = {
    _S3: S3Storage,
    ("http://", "https://"): WebStorage,
    ("hf://datasets/",): HubStorage,
}
_BUCKET_WITH_USER = re.compile(r"s3a?://(?!arn:)[^/]*[:@]")
_URL_AS_PATH = re.compile(r"(s3a?|gc?s|https?|hf|abfss?|az):/[^/]")


def locate(place: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> tuple[Storage, str]:
    """The storage that serves a path or URL, and its full name."""
    url = full_name(place)
    if _BUCKET_WITH_USER.match(url):
        raise ValueError("An S3 URL cannot hold credentials or a port. Use storage_options or the AWS_* variables.")
    if "://" not in url:
        return LocalStorage(), url
    kind = next((kind for prefixes, kind in _BY_PREFIX.items() if url.startswith(prefixes)), RemoteStorage)
    return kind(options or {}), url


def full_name(place: str | os.PathLike[str]) -> str:
    """Valid from any directory."""
    url = os.fspath(place).removeprefix("file://")
    if _URL_AS_PATH.match(url):
        shown = public_url(url.replace(":/", "://", 1))
        raise ValueError(f"{shown} has lost a slash, as a URL does in a Path. Pass it as a string.")
    return url.rstrip("/") if "://" in url else os.path.abspath(os.path.expanduser(url))


def spelt_as(model: str, url: str) -> str:
    """S3 has two schemes. This gives a URL that of `model`, so that the two can be compared."""
    are_s3 = all(each.startswith(_S3) for each in (model, url))
    return model.partition(":")[0] + url[url.index(":") :] if are_s3 else url
