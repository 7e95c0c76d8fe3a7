"""Buckets, and anything else that fsspec can reach."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from glob import has_magic
from typing import IO, Any

from oncemap.cache.storage.base import UNVERSIONED, FileVersion, SourceChangedError, StorageError, public_url

# The first that a filesystem reports tells versions apart. S3's times differ between LIST and HEAD.
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5", "blob_id", "mtime", "Last-Modified", "created")
_CLIENT_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")


def _stamp(details: Mapping[str, Any]) -> str:
    for field in _VERSION_FIELDS:
        if details.get(field):
            return f"{details['size']}:{details[field]}"
    # Nothing says that the content is unchanged, so it is read and digested each time.
    return UNVERSIONED + os.urandom(8).hex()


@contextmanager
def _explained(action: str, url: str) -> Iterator[None]:
    """Names the URL in an error, and drops the client's own, whose request may hold credentials."""
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:
        kind = type(error)
        if kind.__name__ == "FileExpired":
            raise SourceChangedError.at(url) from None
        problem = public_url(f"Cannot {action} {url}: {error}")
        if kind is PermissionError or "Credentials" in kind.__name__:
            raise PermissionError(
                f"{problem}\nAccess was refused. Check storage_options, the AWS_* variables and the policy."
            ) from None
        if isinstance(error, OSError) or kind.__module__.startswith(_CLIENT_LIBRARIES):
            raise StorageError(problem) from None
        raise


class RemoteStorage:
    is_remote = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

    def _resolve(self, url: str) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        # A remembered listing would hide what other processes have written since.
        filesystem, path = url_to_fs(url, **{**self._options, "use_listings_cache": False})
        return filesystem, path

    def read(self, url: str) -> bytes | None:
        filesystem, path = self._resolve(url)
        # Otherwise s3fs asks for the size first, to split the download.
        one_request = {"max_concurrency": 1} if "s3" in filesystem.protocol else {}
        with suppress(FileNotFoundError), _explained("read", url):
            return bytes(filesystem.cat_file(path, **one_request))
        return None

    def write(self, url: str, data: Any) -> None:
        self._publish(url, lambda filesystem, path: filesystem.pipe_file(path, bytes(data)))

    @contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        from tempfile import NamedTemporaryFile

        # fsspec's own files publish what they have so far when an error closes them.
        with NamedTemporaryFile() as draft:
            yield draft.file
            draft.flush()
            self._publish(url, lambda filesystem, path: filesystem.put_file(draft.name, path))

    def _publish(self, url: str, upload: Callable[[Any, str], object]) -> None:
        try:
            with _explained("write", url):
                upload(*self._resolve(url))
        except FileNotFoundError as error:
            raise StorageError(public_url(f"Cannot write {url}: {error}")) from None

    def exists(self, url: str) -> bool:
        return self._details(url) is not None

    def remove(self, url: str) -> None:
        filesystem, path = self._resolve(url)
        with suppress(FileNotFoundError), _explained("remove", url):
            filesystem.rm_file(path)

    def find(self, pattern: str) -> list[FileVersion]:
        filesystem, path = self._resolve(pattern)
        details = self._details(pattern)
        if details is not None and details["type"] == "file":
            return [FileVersion(pattern, details["size"], _stamp(details))]
        found: dict[str, Any] = {}
        with suppress(FileNotFoundError), _explained("list", pattern):
            if details is not None:
                found = filesystem.find(path, detail=True)
            elif has_magic(path):
                found = filesystem.glob(path, detail=True)
        # Keeps what the URL has before the path, such as a host.
        prefix = pattern.removesuffix(path) if pattern.endswith(path) else None
        return [
            FileVersion(
                filesystem.unstrip_protocol(name) if prefix is None else prefix + name, entry["size"], _stamp(entry)
            )
            for name, entry in sorted(found.items())
            if entry["type"] == "file" and not name.endswith("/")
        ]

    @contextmanager
    def open(self, file: FileVersion) -> Iterator[Any]:
        filesystem, path = self._resolve(file.url)
        try:
            with _explained("read", file.url), filesystem.open(path, "rb", cache_type="none") as opened:
                # s3fs then sends this ETag with every range that it asks for.
                details = getattr(opened, "details", None) or filesystem.info(path)
                stamp = _stamp(details)
                if stamp != file.stamp and not stamp.startswith(UNVERSIONED):
                    raise SourceChangedError.at(file.url)
                yield opened
        except FileNotFoundError:
            raise SourceChangedError.at(file.url) from None

    def _details(self, url: str) -> dict[str, Any] | None:
        filesystem, path = self._resolve(url)
        # Not `exists` or `isfile`, which take a refusal for absence.
        with suppress(FileNotFoundError), _explained("read", url):
            return dict(filesystem.info(path))
        return None
