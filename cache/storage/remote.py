"""Anything that fsspec can reach. Subclasses do better where they know the store."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from glob import has_magic
from typing import IO, Any

from oncemap.cache.storage.base import UNVERSIONED, FileVersion, SourceChangedError, StorageError, public_url
from oncemap.cache.storage.ranges import RangedFile
from oncemap.cache.storage.requests import at_once, request

# The first that a filesystem reports tells versions apart. S3's times differ between LIST and HEAD.
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5", "blob_id", "mtime", "Last-Modified", "created")
_LISTED_FROM = 16  # So many files in one folder are looked up by listing it.


def stamp_of(details: Mapping[str, Any]) -> str:
    for field in _VERSION_FIELDS:
        if details.get(field):
            return f"{details['size']}:{details[field]}"
    # Nothing says that the content is unchanged, so it is read and digested each time.
    return UNVERSIONED + os.urandom(8).hex()


def _time_of(details: Mapping[str, Any]) -> float:
    found = next(filter(None, map(details.get, ("mtime", "last_modified", "created"))), 0)
    return float(found.timestamp() if hasattr(found, "timestamp") else found if isinstance(found, int | float) else 0)


class RemoteStorage:
    is_remote = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

    def _resolve(self, url: str) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        # A remembered listing would hide what other processes have written since.
        filesystem, path = url_to_fs(url, **{**self._options, "use_listings_cache": False})
        return filesystem, path

    def _ask(self, action: str, url: str, send: Callable[[Any, str], Any]) -> Any:
        return request(action, url, lambda: send(*self._resolve(url)))

    def read(self, url: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._ask("read", url, self._get_latest))
        return None

    def _get_latest(self, filesystem: Any, path: str) -> Any:
        return filesystem.cat_file(path)

    def write(self, url: str, *parts: Any) -> None:
        self._publish(url, lambda filesystem, path: filesystem.pipe_file(path, b"".join(parts)))

    @contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        from tempfile import NamedTemporaryFile

        # fsspec's own files publish what they have so far when an error closes them.
        with NamedTemporaryFile() as draft:
            yield draft.file
            draft.flush()
            self._publish(url, partial(self._upload, draft.name))

    def _upload(self, file: str, filesystem: Any, path: str) -> None:
        filesystem.put_file(file, path)

    def write_new(self, url: str, data: bytes) -> bool:
        try:
            self._ask("write", url, lambda filesystem, path: filesystem.pipe_file(path, data, mode="create"))
        except FileExistsError:
            return False
        except (NotImplementedError, TypeError):
            raise StorageError(f"{public_url(url)} is on a store that has no exclusive writes.") from None
        return True

    def _publish(self, url: str, upload: Callable[[Any, str], object]) -> None:
        try:
            self._ask("write", url, upload)
        except FileNotFoundError as error:
            raise StorageError(str(error)) from None

    def exists(self, url: str) -> bool:
        return self._details(url) is not None

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._ask("remove", url, lambda filesystem, path: filesystem.rm_file(path))

    def find(self, pattern: str) -> list[FileVersion]:
        details = self._details(pattern)
        if details is not None and details["type"] == "file":
            return [FileVersion(pattern, details["size"], stamp_of(details))]
        if details is not None:
            return self._list(pattern, lambda filesystem, path: filesystem.find(path, detail=True))
        if has_magic(pattern):
            return self._list(pattern, lambda filesystem, path: filesystem.glob(path, detail=True))
        return []

    def find_all(self, folder: str) -> list[FileVersion]:
        return self.find(folder)

    def find_each(self, patterns: Sequence[str]) -> list[list[FileVersion]]:
        by_folder: dict[str, list[str]] = {}
        for pattern in patterns:
            by_folder.setdefault(pattern.rpartition("/")[0], []).append(pattern)
        known: dict[str, list[FileVersion]] = {}
        for names in by_folder.values():
            if len(names) >= _LISTED_FROM:
                # A policy may allow reading and not listing.
                with suppress(PermissionError):
                    known |= {file.url: [file] for file in self._neighbours(os.path.commonprefix(names))}
        others = [pattern for pattern in dict.fromkeys(patterns) if pattern not in known]
        known |= zip(others, at_once(self.find, others), strict=True)
        return [known[pattern] for pattern in patterns]

    def _neighbours(self, prefix: str) -> list[FileVersion]:
        """At least the files of one folder whose URLs begin so."""
        folder = prefix.rpartition("/")[0]
        return self._list(folder, lambda filesystem, path: filesystem.find(path, maxdepth=1, detail=True))

    def _list(self, url: str, listing: Callable[[Any, str], Mapping[str, Any]]) -> list[FileVersion]:
        found: Mapping[str, Any] = {}
        with suppress(FileNotFoundError):
            found = self._ask("list", url, listing)
        filesystem, path = self._resolve(url)
        # Keeps what the URL has before the path, such as a host.
        prefix = url.removesuffix(path) if url.endswith(path) else None
        return [
            FileVersion(
                filesystem.unstrip_protocol(name) if prefix is None else prefix + name,
                entry["size"],
                stamp_of(entry),
                modified=_time_of(entry),
            )
            for name, entry in sorted(found.items())
            if entry["type"] == "file" and not name.endswith("/")
        ]

    def fetch(self, files: Sequence[FileVersion]) -> list[bytes]:
        def whole(file: FileVersion) -> bytes:
            content = self._read_range(file, 0, file.size) if file.size else b""
            self._check(file)
            return content

        return at_once(whole, files)

    @contextmanager
    def open(self, file: FileVersion) -> Iterator[Any]:
        try:
            yield RangedFile(file.size, partial(self._read_range, file))
        except ValueError:
            # What looks malformed may be a mixture of two versions.
            self._check(file)
            raise
        self._check(file)

    def _read_range(self, file: FileVersion, start: int, stop: int) -> bytes:
        with suppress(FileNotFoundError):
            content: bytes = request("read", file.url, lambda: self._get_range(file, start, stop))
            if len(content) == stop - start:
                return content
        raise SourceChangedError.at(file.url)

    def _get_range(self, file: FileVersion, start: int, stop: int) -> Any:
        filesystem, path = self._resolve(file.url)
        return filesystem.cat_file(path, start=start, end=stop)

    def _check(self, file: FileVersion) -> None:
        """After reading. A store that pins each request to the version needs none."""
        if file.is_unversioned or ((details := self._details(file.url)) and stamp_of(details) == file.stamp):
            return
        # Some filesystems write a time in one way in a listing, and in another for one file.
        if file not in self._neighbours(file.url):
            raise SourceChangedError.at(file.url)

    def _details(self, url: str) -> dict[str, Any] | None:
        # Not `exists` or `isfile`, which take a refusal for absence.
        with suppress(FileNotFoundError):
            return dict(self._ask("read", url, lambda filesystem, path: filesystem.info(path)))
        return None
