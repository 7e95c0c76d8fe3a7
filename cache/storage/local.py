"""Folders on this machine, or mounted on it."""

import glob
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import pyarrow as pa

from oncemap.cache.storage.base import FileVersion, SourceChangedError

_UNSEEN = (
    " If it is still there, a worker cannot see it: on a cluster, sources must be in a bucket or on a shared mount."
)
_MAX_ATTEMPTS = 4
_FOLDER_BITS = stat.S_IRWXG | stat.S_ISGID
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000


def stamp_of(status: os.stat_result) -> str:
    # ctime cannot be set by a program, so it shows an edit that keeps the size and mtime.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def unsettled_ns(status: os.stat_result) -> int:
    """For how much longer an edit could fall in the same clock tick as the last one, and keep the stamp."""
    tick = _FINE_TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    return max(0, min(tick, status.st_ctime_ns + tick - time.time_ns()))


def _draft_of(path: str) -> str:
    folder, name = os.path.split(path)
    # Process ids repeat across the machines that share a mount.
    return f"{folder}/.{name}.{os.urandom(8).hex()}.tmp"


def _status_of_file(path: str) -> os.stat_result | None:
    """None for a folder, and for a file that was removed since it was listed. A link to nothing is an error."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if os.path.islink(path):
            raise
        return None
    return status if stat.S_ISREG(status.st_mode) else None


class LocalStorage:
    is_remote = False

    def __init__(self, root: str | None = None, is_private: bool = False) -> None:
        """What is made below `root` gets the rights that the root gives its group, whatever the umask."""
        self._root, self._is_private = root, is_private
        self._group: tuple[int, int] | None = None  # its id and its bits of the root's mode
        self._folders_need_rights = True  # until one turns out to have them by itself

    def _share(self, path: str | int, bits: int) -> bool:
        """Whether it lacked any."""
        if self._root is None:
            return False
        if self._group is None:
            status = os.stat(self._root)
            self._group = status.st_gid, status.st_mode & (stat.S_IRWXG | stat.S_ISGID)
        group, wanted = self._group[0], self._group[1] & bits
        # Some mounts have no modes, and a user need not be in the group of a folder that is open to all.
        with suppress(OSError):
            if wanted and ((status := os.stat(path)).st_gid != group or status.st_mode & wanted != wanted):
                os.chown(path, -1, group)
                os.chmod(path, stat.S_IMODE(status.st_mode) | wanted)
                return True
        return False

    def _make_folder(self, folder: str) -> None:
        if os.path.isdir(folder):
            return None
        if self._root is None or not folder.startswith(f"{self._root}/"):
            return os.makedirs(folder, 0o700 if self._is_private else 0o777, exist_ok=True)
        self._make_folder(os.path.dirname(folder))
        if not self._folders_need_rights:
            with suppress(FileExistsError):
                os.mkdir(folder)
                self._folders_need_rights = self._share(folder, _FOLDER_BITS)
            return None
        # Another user must never find it before it has its rights.
        os.mkdir(draft := _draft_of(folder))
        self._folders_need_rights = self._share(draft, _FOLDER_BITS)
        try:
            if not os.path.isdir(folder):
                os.rename(draft, folder)
        except OSError:
            if not os.path.isdir(folder):
                raise
        finally:
            with suppress(FileNotFoundError):
                os.rmdir(draft)

    def _open_new(self, path: str) -> IO[bytes]:
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            try:
                file = open(path, "xb")  # noqa: SIM115
                break
            except FileNotFoundError:
                # Someone may replace or remove a folder while it is still empty.
                if not attempts_left:
                    raise
                with suppress(FileNotFoundError):
                    self._make_folder(os.path.dirname(path))
        self._share(file.fileno(), stat.S_IRGRP | stat.S_IWGRP)
        return file

    def read(self, url: str) -> bytes | None:
        try:
            with open(url, "rb", buffering=0) as file:
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, url: str, *parts: Any) -> None:
        with self.create(url) as file:
            file.writelines(parts)

    @contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        draft = _draft_of(url)
        try:
            with self._open_new(draft) as file:
                yield file
            os.replace(draft, url)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def write_new(self, url: str, data: bytes) -> bool:
        try:
            with self._open_new(url) as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def exists(self, url: str) -> bool:
        return os.path.exists(url)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(url)

    def find(self, pattern: str) -> list[FileVersion]:
        paths: Iterable[str]
        if os.path.isfile(pattern):
            paths = [pattern]
        else:
            folder = os.path.isdir(pattern)
            paths = glob.glob(f"{glob.escape(pattern)}/**" if folder else pattern, recursive=True)
        found = {path: status for path in sorted(paths) if (status := _status_of_file(path))}
        if wait_ns := max(map(unsettled_ns, found.values()), default=0):
            time.sleep(wait_ns / 1e9)
        return [FileVersion(path, status.st_size, stamp_of(status)) for path, status in found.items()]

    def find_all(self, folder: str) -> list[FileVersion]:
        # Links are not followed, since they may lead to what is not ours.
        paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        statuses = ((path, _status_of_file(path)) for path in paths if not os.path.islink(path))
        return [FileVersion(path, each.st_size, stamp_of(each), "", each.st_mtime) for path, each in statuses if each]

    def find_each(self, patterns: Sequence[str]) -> list[list[FileVersion]]:
        return list(map(self.find, patterns))

    def fetch(self, files: Sequence[FileVersion]) -> list[bytes]:
        contents = []
        for file in files:
            contents.append(self.read(file.url) or b"")
            self._check(file)
        return contents

    @contextmanager
    def open(self, file: FileVersion) -> Iterator[Any]:
        self._check(file)
        try:
            with pa.OSFile(file.url) as opened:
                yield opened
        finally:
            self._check(file)

    @staticmethod
    def _check(file: FileVersion) -> None:
        with suppress(FileNotFoundError):
            if stamp_of(os.stat(file.url)) == file.stamp:
                return
        raise SourceChangedError.at(file.url, _UNSEEN * (not os.path.exists(file.url)))
