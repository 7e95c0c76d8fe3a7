"""S3, and stores that speak its protocol. Each read is one request, pinned to the ETag that was listed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from glob import has_magic
from operator import itemgetter
from typing import Any

from oncemap.cache.storage.base import FileVersion
from oncemap.cache.storage.ranges import PART_BYTES
from oncemap.cache.storage.remote import RemoteStorage, stamp_of
from oncemap.cache.storage.requests import MAX_CONNECTIONS, request

_MAX_SMALL_PARTS = 64
_BEFORE_WILDCARD = re.compile(r"[^*?\[]*")

_clients: dict[tuple[object, ...], Any] = {}


class S3Storage(RemoteStorage):
    _connected: tuple[object, Any] = (None, None)

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options}

    def _resolve(self, url: str) -> tuple[Any, str]:
        # botocore reads these once, as a client is made.
        variables = sorted((name, os.environ.get(name)) for name in list(os.environ) if name.startswith("AWS_"))
        connected, setting = self._connected, (os.getpid(), *variables)
        if connected[0] != setting:
            connected = self._connected = setting, self._client(setting)
        return connected[1], url.partition("://")[2]

    def _client(self, setting: tuple[object, ...]) -> Any:
        from fsspec.config import conf
        from fsspec.utils import tokenize
        from s3fs import S3FileSystem

        # fsspec would share a client between equal arguments, whatever the variables have become.
        options = {**self._options, **self._options.get("s3", {})}
        options.pop("s3", None)
        if (key := (*setting, tokenize(sorted(options.items()), conf.get("s3"), conf.get("s3a")))) not in _clients:
            # botocore's own retries wait for up to a second after a first failure.
            config = {"max_pool_connections": MAX_CONNECTIONS, "retries": {"total_max_attempts": 1}}
            # botocore adds to what it is given.
            options["config_kwargs"] = config | deepcopy(options.get("config_kwargs") or {})
            _clients.setdefault(
                key, S3FileSystem(**options | {"use_listings_cache": False, "skip_instance_cache": True})
            )
        return _clients[key]

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        filesystem, path = self._resolve(url)
        return filesystem.call_s3(method, Bucket=path.partition("/")[0], **arguments)

    def _get_latest(self, filesystem: Any, path: str) -> Any:
        # Otherwise s3fs asks for the size first, to split the download.
        return filesystem.cat_file(path, max_concurrency=1)

    def _upload(self, file: str, filesystem: Any, path: str) -> None:
        # By itself s3fs sends up to 100 MB through one connection. Its parts are right for a large file.
        is_large = os.path.getsize(file) > _MAX_SMALL_PARTS * PART_BYTES
        filesystem.put_file(file, path, **{} if is_large else {"chunksize": PART_BYTES})

    def _get_range(self, file: FileVersion, start: int, stop: int) -> Any:
        from fsspec.asyn import sync

        filesystem, path = self._resolve(file.url)
        bucket, _, key = path.partition("/")
        pin = {} if file.is_unversioned else {"IfMatch": file.stamp.partition(":")[2]}

        async def get() -> Any:
            response = await filesystem._call_s3(
                "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **pin
            )
            async with response["Body"] as body:
                return await body.read()

        return sync(filesystem.loop, get)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            request("remove", url, lambda: self._call("delete_object", url, Key=_key_of(url)))

    def _check(self, file: FileVersion) -> None:
        pass

    def _details(self, url: str) -> dict[str, Any] | None:
        # s3fs would follow each miss with a listing.
        with suppress(FileNotFoundError):
            head = request("read", url, lambda: self._call("head_object", url, Key=_key_of(url)))
            return {"type": "file", "size": head["ContentLength"], "ETag": head.get("ETag")}
        return None

    def find(self, pattern: str) -> list[FileVersion]:
        if not has_magic(pattern):
            if _key_of(pattern) and (details := self._details(pattern)):
                return [FileVersion(pattern, details["size"], stamp_of(details))]
            return list(self._below(f"{pattern}/", is_deep=True))
        from fsspec.utils import glob_translate

        prefix = _BEFORE_WILDCARD.match(pattern)[0]  # type: ignore[index]
        rest = pattern.removeprefix(prefix)
        # Brackets may be part of a folder's name.
        files = list(self._below(prefix, is_deep="/" in rest or "**" in rest or "[" in rest))
        named = [file for file in files if file.url == pattern or file.url.startswith(f"{pattern}/")]
        matches = re.compile(glob_translate(pattern)).match
        found = named or [file for file in files if matches(file.url)]
        return found or list(self._below(f"{pattern}/", is_deep=True))

    def _neighbours(self, prefix: str) -> list[FileVersion]:
        return list(self._below(prefix, is_deep=False))

    def _below(self, prefix: str, is_deep: bool) -> Iterator[FileVersion]:
        """Sorted. Each page is retried by itself, so that a long listing survives some failures."""
        arguments = {"Prefix": _key_of(prefix)} | ({} if is_deep else {"Delimiter": "/"})
        bucket, entries = "/".join(prefix.split("/")[:3]), []
        with suppress(FileNotFoundError):
            while True:
                page = request("list", prefix, lambda: self._call("list_objects_v2", prefix, **arguments))
                entries += page.get("Contents", ())
                if not page.get("IsTruncated"):
                    break
                arguments["ContinuationToken"] = page["NextContinuationToken"]
        for entry in sorted(entries, key=itemgetter("Key")):
            if not entry["Key"].endswith("/"):
                stamp = stamp_of({"size": entry["Size"], "ETag": entry.get("ETag")})
                yield FileVersion(
                    f"{bucket}/{entry['Key']}", entry["Size"], stamp, "", entry["LastModified"].timestamp()
                )


def _key_of(url: str) -> str:
    return "".join(url.split("/", 3)[3:])
