"""A file's content as a buffered stream: decompressed, in UTF-8 if it is text, and within the limits."""

import codecs
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from oncemap.sources.format import MalformedFileError

MAX_RECORD_BYTES = 256 << 20
MAX_EXPANSION = 1000  # of a compressed file, once it has given MAX_RECORD_BYTES
BUFFER_BYTES = 64 << 10
_PIECE_BYTES = 256 << 10

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".xz": "xz",
    ".zlib": "zlib",
}
# UTF-32's little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_SHARD_SUFFIX = re.compile(r"-\d+(-of-\d+)?$")  # as in train.tfrecord-00000-of-00010


class DamagedError(MalformedFileError):
    """The rest of a file cannot be decompressed."""


def without_query(url: str) -> str:
    """Elsewhere than on the web, a question mark is part of a name."""
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def _split_name(url: str) -> tuple[str, str]:
    stem, extension = os.path.splitext(without_query(url))
    return stem, extension.lower()


def compression_of(url: str) -> str | None:
    return COMPRESSIONS.get(_split_name(url)[1])


def extension_of(url: str) -> str:
    """Without that of the compression."""
    stem, extension = _split_name(url)
    if extension in COMPRESSIONS:
        extension = ".tar" if extension == ".tgz" else _split_name(stem)[1]
    return _SHARD_SUFFIX.sub("", extension) if "-" in extension else extension


def past_the_limit(what: str) -> str:
    return f"{what} has more than {MAX_RECORD_BYTES >> 20} MiB, the limit."


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._unread = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._unread or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(piece))
        buffer[:count], self._unread = piece[:count], piece[count:]
        return count


def stream_of(pieces: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Joined(pieces), BUFFER_BYTES)


def pieces_of(file: Any, size: int = _PIECE_BYTES) -> Iterator[Any]:
    return iter(lambda: file.read(size) or None, None)


def with_head(head: bytes, rest: Any) -> io.BufferedReader:
    """Puts back what was read."""
    return stream_of(chain([head], pieces_of(rest)))


def decompressed(file: Any, codec: str, size: int, url: str) -> Iterator[bytes]:
    import lzma

    pieces: Iterator[bytes]
    if codec == "zlib":
        pieces = _inflated(file)
    else:
        pieces = pieces_of(lzma.open(file) if codec == "xz" else pa.CompressedInputStream(file, codec))  # noqa: SIM115
    try:
        yield from _within_expansion(pieces, size, url)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if is_from_storage(error):
            raise
        raise DamagedError(f"Cannot decompress {url} as {codec}: {error}") from None


def _within_expansion(pieces: Iterable[bytes], size: int, url: str) -> Iterator[bytes]:
    left = most_from(size)
    for piece in pieces:
        left -= len(piece)
        if left < 0:
            raise too_expansive(url)
        yield piece


def most_from(compressed_bytes: int) -> int:
    return max(MAX_RECORD_BYTES, MAX_EXPANSION * compressed_bytes)


def too_expansive(url: str) -> MalformedFileError:
    return MalformedFileError(
        f"{url} expands to over {MAX_EXPANSION:,} times its size, the limit. If that is right, decompress it first."
    )


def is_from_storage(error: Exception) -> bool:
    """Arrow reports bad data as a bare OSError; those of a filesystem have a number or a subclass."""
    return isinstance(error, OSError) and bool(error.errno or type(error) is not OSError)


def _inflated(file: Any) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        data = inflater.unconsumed_tail or file.read(_PIECE_BYTES)
        yield (piece := inflater.decompress(data, _PIECE_BYTES))
        if not (data or piece or inflater.eof):
            raise EOFError("it ends too early")


def foreign_encoding(head: bytes, given: str | None) -> str | None:
    """None for UTF-8. A byte-order mark counts for more than the option."""
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    name = marked or (given and codecs.lookup(given).name)
    return None if name in (None, "", "utf-8", "utf-8-sig") else name


def as_utf8(stream: Any, encoding: str, errors: str, url: str) -> Iterator[bytes]:
    decode, line = codecs.getincrementaldecoder(encoding)(errors).decode, 1
    try:
        for piece in pieces_of(stream):
            text = decode(piece)
            line += text.count("\n")
            yield text.encode()
        yield decode(b"", True).encode()
    except UnicodeError as error:
        line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
        raise MalformedFileError(f"{url}, line {line:,}: the text is not {encoding}. Pass its encoding=.") from None


def without_mark(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8)
