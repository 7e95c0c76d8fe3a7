"""The members of zip files, as sources of their own."""

import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

from oncemap.cache.digest import key_of
from oncemap.cache.storage import FileVersion, Storage
from oncemap.cache.store import Cache
from oncemap.sources import streams
from oncemap.sources.format import MalformedFileError, Source

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the name and of the extra field
_READ_BYTES = 4 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, NotImplementedError)


class _Entry(NamedTuple):
    name: str
    offset: int
    size: int
    compressed_size: int
    method: int
    checksum: int


class ZipMember:
    """Opens one member, without the archive's directory. It has the part of `Storage` that readers use."""

    def __init__(self, archive: Source, entry: _Entry) -> None:
        self._archive, self._entry, self.is_remote = archive, entry, archive.storage.is_remote

    def fetch(self, files: Sequence[FileVersion]) -> list[bytes]:
        with self.open(files[0]) as member:
            return [member.read()] * len(files)

    @contextmanager
    def open(self, file: FileVersion) -> Iterator[Any]:
        archive, entry = self._archive, self._entry
        info = zipfile.ZipInfo(entry.name)
        info.file_size, info.compress_size, info.compress_type, info.CRC = entry[2:]
        with archive.storage.open(archive.file) as whole, _explained(archive):
            buffered = io.BufferedReader(whole, min(_READ_BYTES, entry.compressed_size + 1024))
            buffered.seek(entry.offset)
            mark, *lengths = _LOCAL_HEADER.unpack(buffered.read(_LOCAL_HEADER.size))
            if mark != b"PK\x03\x04":
                raise zipfile.BadZipFile(f"{entry.name!r} is not where the directory says")
            buffered.read(sum(lengths))
            yield zipfile.ZipExtFile(buffered, "r", info)


@contextmanager
def _explained(archive: Source, *others: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = (*_DAMAGE, *others)
    try:
        yield
    except caught as error:
        if streams.is_from_storage(error):
            raise
        raise MalformedFileError(f"Cannot read {archive.url} as a zip file: {error}") from None


def _entries(archive: Source) -> list[_Entry]:
    with archive.storage.open(archive.file) as file, _explained(archive, ValueError), zipfile.ZipFile(file) as opened:
        members = sorted((info for info in opened.infolist() if info.filename[-1:] != "/"), key=attrgetter("filename"))
        if not all(0 <= info.header_offset < archive.file.size for info in members):
            raise zipfile.BadZipFile("its directory points outside it")
    if any(info.flag_bits & 1 for info in members):
        raise MalformedFileError(f"{archive.url} is encrypted. Unpack it first.")
    if sum(info.file_size for info in members) > streams.most_from(archive.file.size):
        raise streams.too_expansive(archive.url)
    return [_Entry(i.filename, i.header_offset, i.file_size, i.compress_size, i.compress_type, i.CRC) for i in members]


def members_of(archives: Sequence[Source], cache: Cache) -> list[list[Source]]:
    """One record holds the directories of all, so that a warm run opens none."""
    key = key_of("zip", [archive.file.identity for archive in archives])
    directories = cache.get_record("sources", key, list[list[_Entry]])
    if directories is None:
        directories = list(map(_entries, archives))
        cache.prepare()
        cache.put_record("sources", key, directories)
    return [[_member(archive, entry) for entry in each] for archive, each in zip(archives, directories, strict=True)]


def _member(archive: Source, entry: _Entry) -> Source:
    storage: Storage = ZipMember(archive, entry)  # type: ignore[assignment]
    url = f"{streams.without_query(archive.url)}/{entry.name}"
    file = FileVersion(url, entry.size, f"{archive.file.identity}:{entry.offset}")
    return Source(storage, file, f"{archive.path}/{entry.name}", is_seekable=False)
