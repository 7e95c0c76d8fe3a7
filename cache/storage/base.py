"""What every storage offers, and the errors that it raises."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, Protocol

from msgspec import Struct

from oncemap.cache.digest import key_of

UNVERSIONED = "unversioned:"  # begins the random stamp of a file whose store tells no version

_USER_INFO = re.compile(
    # An S3 secret may hold slashes.
    r"(?:(?<=s3://)|(?<=s3a://))(?!arn:)[^/@\s]*:[^@\s]*@|(?<=://)[^/@\s]*:[^/\s]*@|(?<=http://)[^/\s]*@|"
    r"(?<=https://)[^/\s]*@"
)
_SECRET_PARAMETER = re.compile(
    r"(?<=[?&])([\w-]*(?:sig|token|key|credential|secret|password)[\w-]*)=[^&\s]*", re.IGNORECASE
)


class StorageError(OSError):
    """A folder or a bucket could not be used."""


class SourceChangedError(RuntimeError):
    """A file is no longer the one that a dataset was loaded from."""

    @classmethod
    def at(cls, url: str, hint: str = "") -> "SourceChangedError":
        return cls(f"{public_url(url)} changed or was removed after it was loaded. Call load_dataset again.{hint}")


def public_url(text: str) -> str:
    """Removes the credentials from any URL in `text`, so that it may be shown or keyed."""
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub(r"\1=***", _USER_INFO.sub("", text))


class FileVersion(Struct, frozen=True):
    """A file as a listing saw it."""

    url: str
    size: int
    stamp: str  # Differs whenever the content does.
    revision: str = ""  # of the repository that it is to be read from
    modified: float = 0  # where the listing tells

    @property
    def identity(self) -> str:
        return key_of(public_url(self.url), self.stamp)

    @property
    def is_unversioned(self) -> bool:
        return self.stamp.startswith(UNVERSIONED)

    def __repr__(self) -> str:
        return f"FileVersion({public_url(self.url)!r})"


class Storage(Protocol):
    """Picklable, so that workers can use it. Its repr holds no credentials."""

    is_remote: bool

    def read(self, url: str) -> bytes | None:
        """The whole file, or None if there is none. A refusal is an error, never None."""

    def write(self, url: str, *parts: Any) -> None:
        """Publishes buffers as one file: readers see the old file or the new one, never a part."""

    def create(self, url: str) -> AbstractContextManager[IO[bytes]]:
        """Like `write`, bit by bit. The file is published when the block ends without an error."""

    def write_new(self, url: str, data: bytes) -> bool:
        """Of several that write one name at once, one gets True. Readers may see the file empty at first."""

    def exists(self, url: str) -> bool: ...

    def remove(self, url: str) -> None:
        """Does nothing if there is no such file."""

    def find(self, pattern: str) -> list[FileVersion]:
        """The file of that name, or else the files below that folder, or else those that match; sorted."""

    def find_all(self, folder: str) -> list[FileVersion]:
        """Hidden files too, and in any order."""

    def find_each(self, patterns: Sequence[str]) -> list[list[FileVersion]]:
        """`find` for each, in as few requests as it can."""

    def fetch(self, files: Sequence[FileVersion]) -> list[bytes]:
        """Whole files, several at once. Raises SourceChangedError unless they are those versions."""

    def open(self, file: FileVersion) -> AbstractContextManager[Any]:
        """A seekable binary file. Raises SourceChangedError unless what was read is that version."""
