"""Text files in stretches of whole lines: by byte range where they are plain, in one pass where compressed."""

import codecs
import lzma
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from oncemap.cache.storage import public_url
from oncemap.sources.format import MalformedFileError, Portion, Source

BLOCK_BYTES = 16 << 20
MAX_LINE_BYTES = 256 << 20
_PROBE_BYTES = 64 << 10

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".xz": "xz",
}


class LineError(Exception):
    """A problem at a line, counted from 0 at the start of the text in hand."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def compression_of(url: str) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(url.partition("?")[0] if "://" in url else url)[1].lower())


def line_portions(source: Source) -> list[Portion]:
    size = source.file.size
    if compression_of(source.file.url):
        return [Portion(source, 0, size)]
    return [Portion(source, start, min(start + BLOCK_BYTES, size)) for start in range(0, size, BLOCK_BYTES)]


def read_lines(portion: Portion) -> tuple[bytes, int]:
    """The lines that begin within a portion of a plain file, and where in the file the first begins."""
    source, start, stop = portion
    with source.storage.open(source.file) as file:
        # The byte before the portion tells whether a line begins right at its start.
        file.seek(max(start - 1, 0))
        text = file.read(stop - max(start - 1, 0))
        if start:
            skipped = text.find(b"\n") + 1
            if not skipped or skipped == len(text):
                return b"", stop
            text, start = text[skipped:], start - 1 + skipped
        return _to_end_of_line(text, file, source), start


def lines_before(source: Source, position: int) -> int:
    with source.storage.open(source.file) as file:
        sizes = (min(BLOCK_BYTES, position - start) for start in range(0, position, BLOCK_BYTES))
        return sum(file.read(size).count(b"\n") for size in sizes)


def stream_lines(source: Source) -> Iterator[bytes]:
    """A compressed file's lines, about a block at a time."""
    with source.storage.open(source.file) as file, _decompressed(file, source) as stream:
        buffered = _Pushback(stream)
        while text := buffered.read(BLOCK_BYTES):
            yield _to_end_of_line(text, buffered, source)


class _Pushback:
    def __init__(self, stream: Any) -> None:
        self._stream, self.unread = stream, b""

    def read(self, size: int) -> bytes:
        head, self.unread = self.unread[:size], self.unread[size:]
        return head + bytes(self._stream.read(size - len(head)))


def _to_end_of_line(text: bytes, file: Any, source: Source) -> bytes:
    parts, size = [text], 0
    while not parts[-1].endswith(b"\n") and (more := file.read(max(_PROBE_BYTES, size))):
        line, newline, rest = more.partition(b"\n")
        parts.append(line + newline)
        size += len(line)
        if isinstance(file, _Pushback):
            file.unread = rest + file.unread
        if size > MAX_LINE_BYTES:
            raise MalformedFileError(
                f"{public_url(source.file.url)} has a line of more than {MAX_LINE_BYTES >> 20} MiB, the limit."
            )
    return b"".join(parts)


@contextmanager
def _decompressed(file: Any, source: Source) -> Iterator[Any]:
    codec = compression_of(source.file.url)
    try:
        yield lzma.open(file) if codec == "xz" else pa.CompressedInputStream(file, codec)  # noqa: SIM115
    except (OSError, EOFError, lzma.LZMAError) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise MalformedFileError(f"Cannot decompress {public_url(source.file.url)} as {codec}: {error}") from None


def without_mark(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8)
